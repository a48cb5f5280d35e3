"""Right answers from rational arithmetic, and values that are hard to add."""

import math
from fractions import Fraction

import numpy as np

FLOATS = [np.float16, np.float32, np.float64]
KINDS = ["ordinary", "cancelling", "ties", "wide", "tiny", "huge", "special"]


def rounded(value, dtype):
    """A Fraction rounded to the nearest `dtype`, ties to even."""
    info = np.finfo(dtype)
    if value == 0:
        return info.dtype.type(0)
    size = abs(value)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    result = round(size / unit) * unit
    magnitude = math.inf if result >= 2**info.maxexp else float(result)
    return info.dtype.type(-magnitude if value < 0 else magnitude)


def exact(number):
    """A Fraction, or the float itself if it is not finite."""
    number = number.item() if isinstance(number, np.generic) else number
    return Fraction(number) if not isinstance(number, float) or math.isfinite(number) else number


def exact_total(terms, dtype, divisor=1):
    terms = [exact(term) for term in terms]
    special = [term for term in terms if isinstance(term, float)]
    if divisor <= 0 or special:
        return np.dtype(dtype).type(sum(special) if divisor > 0 else math.nan)
    return rounded(sum(terms, Fraction(0)) / divisor, dtype)


def over_axes(function, axes, dtype, *arrays):
    """`function` of each result's elements, as 1-D arrays."""
    arrays = np.broadcast_arrays(*arrays)
    ndim = arrays[0].ndim
    axes = tuple(range(ndim)) if axes is None else np.lib.array_utils.normalize_axis_tuple(axes, ndim)
    moved = [np.moveaxis(array, sorted(axes), range(ndim - len(axes), ndim)) for array in arrays]
    out = np.empty(moved[0].shape[: ndim - len(axes)], dtype)
    for index in np.ndindex(out.shape):
        out[index] = function(*(np.ravel(array[index]) for array in moved))
    return out


def from_parts(real, imag):
    out = np.empty(np.shape(real), np.result_type(real, np.complex64))
    out.real, out.imag = real, imag
    return out


def exact_sum(array, axes=None, dtype=None, mean=False):
    dtype = np.dtype(dtype or array.dtype)
    if dtype.kind == "c":
        return from_parts(*(exact_sum(part, axes, np.finfo(dtype).dtype, mean) for part in (array.real, array.imag)))
    return over_axes(lambda row: exact_total(row, dtype, len(row) if mean else 1), axes, dtype, array)


def extreme(array, axes, largest):
    """NumPy's max or min, with -0 below +0."""

    def of_row(row):
        if np.isnan(row).any():
            return np.nan
        return (max if largest else min)(row, key=lambda value: (value, not np.signbit(value)))

    return over_axes(of_row, axes, array.dtype, array)


def host(array):
    return array.get() if hasattr(array, "get") else np.asarray(array)


def assert_same_bits(actual, expected):
    """All NaNs count as one value."""
    actual, expected = host(actual), host(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    for got, wanted in ((actual.real, expected.real), (actual.imag, expected.imag)):
        np.testing.assert_array_equal(got, wanted)
        if wanted.dtype.kind == "f":
            np.testing.assert_array_equal(np.signbit(got) & ~np.isnan(got), np.signbit(wanted) & ~np.isnan(wanted))


def values(seed, shape, dtype, kind="ordinary"):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "c":
        return from_parts(*(values([seed, part], shape, np.finfo(dtype).dtype, kind) for part in (0, 1)))
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < rng.choice([0.03, 0.5, 0.97]))
    if dtype.kind in "iu":
        low, high = (
            (max(np.iinfo(dtype).min, -9), 9) if kind == "ordinary" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        )
        return np.asarray(rng.integers(low, high, shape, dtype, endpoint=True))
    info = np.finfo(dtype)
    least, signs = info.minexp - info.nmant, rng.choice([-1.0, 1.0], shape)
    spans = {"wide": (least, info.maxexp), "tiny": (least, info.minexp + 3), "huge": (info.maxexp - 2, info.maxexp)}
    if kind in spans:
        drawn = signs * np.ldexp(rng.uniform(0.5, 0.999, shape), rng.integers(*spans[kind], shape, endpoint=True))
    elif kind == "ties":
        half_units = [0, 0, -info.nmant, -info.nmant - 1, -info.nmant - 1, -2 * info.nmant - 2, least]
        drawn = signs * np.ldexp(1.0, rng.choice(half_units, shape))
    elif kind == "cancelling":
        few = np.ldexp(rng.uniform(0.5, 0.999, 3), rng.integers(least // 2, info.maxexp, 3))
        drawn = signs * rng.choice([*few, 1.0], shape)
    else:
        drawn = rng.normal(size=shape)
    if kind == "special":
        odd = rng.choice([np.inf, -np.inf, np.nan, 0.0, -0.0, 0.0, -0.0], shape)
        drawn = np.where(rng.random(shape) < rng.choice([0.05, 0.6]), odd, drawn)
    return np.asarray(drawn).astype(dtype)


def product_terms(a, b):
    """Exact products, or floats where one is not finite."""
    pairs = zip(map(exact, a), map(exact, b))
    return [
        float(np.sign(p) if isinstance(p, Fraction) else p) * float(np.sign(q) if isinstance(q, Fraction) else q)
        if float in (type(p), type(q))
        else p * q
        for p, q in pairs
    ]


def exact_dot(a, b, axes, conjugate=False):
    """The sum of the broadcast product."""
    dtype = np.result_type(a, b)
    a, b = a.astype(dtype), b.astype(dtype)
    if dtype.kind != "c":
        return over_axes(lambda p, q: exact_total(product_terms(p, q), dtype), axes, dtype, a, b)
    real, a = np.finfo(dtype).dtype, np.conj(a) if conjugate else a

    def part(p, q, r, s):
        return exact_total(product_terms(p, q) + product_terms(r, s), real)

    return from_parts(
        over_axes(part, axes, real, a.real, b.real, -a.imag, b.imag),
        over_axes(part, axes, real, a.real, b.imag, a.imag, b.real),
    )


def exact_matmul(a, b):
    return exact_dot(a[..., None, :], b.mT[..., None, :, :], -1)
