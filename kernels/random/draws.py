"""Fills a block with its own part of a random draw. `docs/random.md` specifies the stream."""

from __future__ import annotations

from functools import cache

import numpy as np

from ..backend.devices import Array, backend_of
from ..backend.shapes import Box, Shape
from ..backend.threads import in_threads
from ..compiler.intrinsics import Number, Pointer, lane, lanes, store_vector, team, teams, wide_vectors
from ..compiler.kernel import Kernel
from ..loops.runs import Runs, locate, runs_of
from .philox import Key, advance_of, strided_float32, words_of
from .samplers import Sampler, Values, picking

_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)
# A rejection makes a team redo this many calls.
_CALLS_AT_ONCE = 1 << 12
_LONG_RUN, _MANY = 1 << 11, 1 << 15
_pick_word = picking(4)


def _indexed(key: Key) -> tuple[int, int, int, int, int]:
    return key.seed, key.position, key.domain, key.subsequences, key.reciprocal


@cache
def draw_kernel(sampler: Sampler, is_long: bool = False) -> Kernel:
    values_of, element, rejects, applied = sampler.values, sampler.element, sampler.rejects, sampler.applied
    per_call, shift = sampler.per_call, sampler.per_call // 2
    is_vector = per_call * sampler.dtype.itemsize == 16

    def store_two(target: Pointer, source: Pointer, values: Values) -> None:
        pair = applied(values[0], source[0]), applied(values[1], source[1])
        if is_vector:
            store_vector(target, pair)
        else:
            target[0], target[1] = pair

    def store_four(target: Pointer, source: Pointer, values: Values) -> None:
        first, second = applied(values[0], source[0]), applied(values[1], source[1])
        four = first, second, applied(values[2], source[2]), applied(values[3], source[3])
        if is_vector:
            store_vector(target, four)
        else:
            target[0], target[1], target[2], target[3] = four

    store = store_two if per_call == 2 else store_four

    def draw(out: Pointer, x: Pointer, starts: Pointer, runs: Runs, stream: Key, p: Number, q: Number) -> None:
        wide_vectors()
        key = _indexed(stream)
        for job in range(team(), runs.runs * runs.stretches, teams()):
            offset, index, count = locate(runs, starts, job)
            target, source, stop = out + (offset - index), x + (offset - index), index + count
            while index < stop:
                advance = advance_of(key, index >> shift)
                subsequence = (index >> shift) - advance * stream.subsequences
                calls = min(min((stop - index) >> shift, stream.subsequences - subsequence), _CALLS_AT_ONCE)
                if calls == 0 or (index & (per_call - 1)) != 0:
                    # Part of a call, at either end of the run.
                    end = min(stop, (index | (per_call - 1)) + 1)
                    for own in range(index + lane(), end, lanes()):
                        target[own] = applied(element(key, own, p, q), source[own])
                    index = end
                    continue
                is_doubtful = False
                for call in range(lane(), calls, lanes()):
                    words = words_of(key, advance, subsequence + call, 0)
                    store(
                        target + (index + call * per_call), source + (index + call * per_call), values_of(words, p, q)
                    )
                    is_doubtful |= rejects(words, p, q)
                if is_doubtful:
                    for call in range(lane(), calls, lanes()):
                        for own in range(index + call * per_call, index + (call + 1) * per_call):
                            target[own] = applied(element(key, own, p, q), source[own])
                index += calls * per_call

    return Kernel(
        draw, sampler.dtype, sampler.dtype, _INT64, Runs, Key, sampler.parameter, sampler.parameter, interleaved=is_long
    )


def _draw_strided(out: Pointer, unused: Pointer, starts: Pointer, runs: Runs, stream: Key) -> None:
    """A call's four words lie `subsequences` apart. The first of them in a run writes the others too."""
    wide_vectors()
    gap = stream.subsequences
    for job in range(team(), runs.runs * runs.stretches, teams()):
        offset, first, count = locate(runs, starts, job)
        behind = offset % runs.length
        stop, run_start, run_stop = first + count, first - behind, first - behind + runs.length
        index = first
        while index < stop:
            row = index // gap
            end = min(stop, (row + 1) * gap)
            word = row & 3
            target = out + (offset + index - first - word * gap)
            room = run_stop - index + word * gap
            for step in range(lane(), (min(end, run_start + gap) if word else end) - index, lanes()):
                words = words_of(_indexed(stream), row >> 2, index - row * gap + step, 0)
                if word == 0:
                    target[step] = strided_float32(words[0])
                if word <= 1 and step + gap < room:
                    target[step + gap] = strided_float32(words[1])
                if word <= 2 and step + 2 * gap < room:
                    target[step + 2 * gap] = strided_float32(words[2])
                if step + 3 * gap < room:
                    target[step + 3 * gap] = strided_float32(words[3])
            index = end


STRIDED_KERNEL = Kernel(_draw_strided, _FLOAT32, _FLOAT32, _INT64, Runs, Key)


def strided_element(key: Key, index: int) -> Number:
    row = index // key[3]
    return strided_float32(_pick_word(words_of(key, row >> 2, index - row * key[3], 0), row))


def fill(sampler: Sampler | None, out: Array, x: Array, shape: Shape, box: Box, *arguments: Key | np.generic) -> None:
    """Fills the contiguous `out`, which sits at `box` in a draw of `shape`, as does `x`. No sampler means strided."""
    backend = backend_of(out)

    def fill_part(out: Array, x: Array, box: Box) -> None:
        runs, starts = runs_of(shape, box, backend.xp)
        is_long = not backend.is_gpu and runs.length >= _LONG_RUN and out.size >= _MANY
        kernel = draw_kernel(sampler, is_long) if sampler else STRIDED_KERNEL
        kernel.run(runs.jobs, out, x, out if starts is None else starts, runs, *arguments)

    def fill_share(part: Box) -> None:
        own_box = tuple(slice(own.start + cut.start, own.start + cut.stop) for own, cut in zip(box, part))
        fill_part(out[part], x[part], own_box)

    if out.size >= _MANY and (parts := backend.shares(out.shape, [0], cost=2)):
        in_threads(fill_share, parts)
    else:
        fill_part(out, x, box)
