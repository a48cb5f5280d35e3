"""Fills a block with its own part of a random draw. `docs/random.md` specifies the stream."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .compiler import Kernel
from .devices import Array, module_of
from .intrinsics import Number, Pointer, lane, lanes, store_vector, team, teams, wide_vectors
from .philox import Words, philox, strided_float32, unit_float32, unit_float64
from .runs import Runs, locate, runs_of

_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)


class Stream(NamedTuple):
    """Where a draw starts. The 64-bit numbers are in two's complement."""

    key: int
    position: int
    #: The high half of every subsequence number, already shifted.
    domain: int
    subsequences: int


def _call(stream: Stream, advance: int, subsequence: int) -> Words:
    position = np.uint64(stream.position) + np.uint64(advance)
    return philox(np.uint64(stream.key), position, np.uint64(stream.domain | np.int64(np.uint32(subsequence))))


def _unscaled(value: Number, low: Number, span: Number) -> Number:
    return value


def _scaled(value: Number, low: Number, span: Number) -> Number:
    return low + span * value


@cache
def _uniform_values(dtype: np.dtype, scaled: bool) -> Callable[..., Any]:
    scale = _scaled if scaled else _unscaled

    def four_values(words: Words, low: Number, span: Number) -> Any:
        first, second = scale(unit_float32(words[0]), low, span), scale(unit_float32(words[1]), low, span)
        return (first, second, scale(unit_float32(words[2]), low, span), scale(unit_float32(words[3]), low, span))

    def two_values(words: Words, low: Number, span: Number) -> Any:
        first = scale(unit_float64(words[0], words[1]), low, span)
        return first, scale(unit_float64(words[2], words[3]), low, span)

    return four_values if dtype == _FLOAT32 else two_values


@cache
def draw_kernel(dtype: np.dtype, values_of: Callable[..., Any]) -> Kernel:
    """`values_of(words, p, q)` turns one call's words into 16 bytes of consecutive elements."""
    per_call = 16 // dtype.itemsize
    shift = per_call.bit_length() - 1

    def draw_edge(out: Pointer, stream: Stream, call: int, first: int, stop: int, p: Number, q: Number) -> None:
        advance = call // stream.subsequences
        values = values_of(_call(stream, advance, call - advance * stream.subsequences), p, q)
        for index in range(max(first, call << shift), min(stop, (call + 1) << shift)):
            value = values[1] if index & 1 else values[0]
            if index & (per_call - 2):
                value = values[per_call - 1] if index & 1 else values[per_call - 2]
            out[index - first] = value

    def draw(out: Pointer, starts: Pointer, runs: Runs, stream: Stream, p: Number, q: Number) -> None:
        wide_vectors()
        for job in range(team(), runs.runs * runs.stretches, teams()):
            offset, first, count = locate(runs, starts, job)
            call, stop_call = (first + per_call - 1) >> shift, (first + count) >> shift
            if lane() == 0 and (first & (per_call - 1)) != 0:
                draw_edge(out + offset, stream, call - 1, first, first + count, p, q)
            if lane() == lanes() - 1 and ((first + count) & (per_call - 1)) != 0:
                draw_edge(out + offset, stream, stop_call, first, first + count, p, q)
            advance = call // stream.subsequences
            while call < stop_call:
                subsequence = call - advance * stream.subsequences
                calls = min(stop_call - call, stream.subsequences - subsequence)
                target = out + (offset + (call << shift) - first)
                for index in range(lane(), calls, lanes()):
                    store_vector(
                        target + index * per_call, values_of(_call(stream, advance, subsequence + index), p, q)
                    )
                call += calls
                advance += 1

    return Kernel(draw, dtype, _INT64, Runs, Stream, dtype.type, dtype.type)


def _draw_strided(out: Pointer, starts: Pointer, runs: Runs, stream: Stream) -> None:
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
                words = _call(stream, row >> 2, index - row * gap + step)
                if word == 0:
                    target[step] = strided_float32(words[0])
                if word <= 1 and step + gap < room:
                    target[step + gap] = strided_float32(words[1])
                if word <= 2 and step + 2 * gap < room:
                    target[step + 2 * gap] = strided_float32(words[2])
                if step + 3 * gap < room:
                    target[step + 3 * gap] = strided_float32(words[3])
            index = end


STRIDED_KERNEL = Kernel(_draw_strided, _FLOAT32, _INT64, Runs, Stream)


def uniform_kernel(dtype: np.dtype, scaled: bool) -> Kernel:
    """Takes `low` and `span`, and if `scaled` gives `low + span * u`."""
    return draw_kernel(dtype, _uniform_values(dtype, scaled))


def fill(kernel: Kernel, out: Array, shape: tuple[int, ...], box: tuple[slice, ...], *arguments: Any) -> None:
    """Runs a draw's kernel for the contiguous block `out`, which sits at `box` in an array of `shape`."""
    runs, starts = runs_of(shape, box, module_of(out))
    kernel.run(runs.jobs, out, out if starts is None else starts, runs, *arguments)
