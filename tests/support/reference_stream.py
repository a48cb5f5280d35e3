"""The random stream as docs/random.md specifies it, in plain NumPy."""

import math

import numpy as np

LOW = 2**32 - 1


def reference_philox(counter, key):
    """The paper's description, on Python integers or uint64 arrays."""
    (a, b, c, d), (k0, k1) = counter, key
    for _ in range(10):
        first, second = 0xD2511F53 * a, 0xCD9E8D57 * c
        a, b, c, d = (second >> 32) ^ b ^ k0, second & LOW, (first >> 32) ^ d ^ k1, first & LOW
        k0, k1 = (k0 + 0x9E3779B9) & LOW, (k1 + 0xBB67AE85) & LOW
    return a, b, c, d


def reference_words(seed, positions, subsequences, high=0):
    counter = (positions & LOW, positions >> 32, subsequences, subsequences * 0 + high)
    return np.stack(reference_philox(counter, (seed & LOW, seed >> 32)), axis=-1)


def reference_draw(seed, grid, position, shape, dtype, order="C", high=0):
    """The stream as docs/random.md specifies it, and the position after the draw."""
    count, threads = math.prod(shape), 256 * grid
    if order == "strided":
        threads, index = 256 * max(1, min(-(-count // 256), grid)), np.arange(count, dtype=np.uint64)
        words = reference_words(seed, position + index // (4 * threads), index % threads)[index, index // threads % 4]
        drawn = words.astype(np.float32) * np.float32(2**-32) + np.float32(2**-33)
        return np.where(drawn == 1, 0, drawn).reshape(shape), position + -(-count // (4 * threads))
    calls = np.arange(-(-count * np.dtype(dtype).itemsize // 16), dtype=np.uint64)
    words = reference_words(seed, position + calls // threads, calls % threads, high).ravel()
    drawn = (words >> 8) * 2.0**-24 if dtype == np.float32 else ((words[1::2] << 32 | words[::2]) >> 11) * 2.0**-53
    return drawn[:count].astype(dtype).reshape(shape), position + -(-len(calls) // threads)
