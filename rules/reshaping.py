"""The layouts of slices, squeezes and reshapes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from .grid import even_cuts
from .layout import Layout
from .placements import Replicate, Shard


def sliced(layout: Layout, ranges: Sequence[range]) -> Layout:
    """Each element of these rising ranges stays on its rank."""
    return layout.with_cuts(
        {
            axis: [len(range(chosen.start, min(cut, chosen.stop), chosen.step)) for cut in layout.cuts[axis]]
            for axis, chosen in enumerate(ranges)
        }
    )


@lru_cache(maxsize=1024)
def squeezed(layout: Layout, axes: tuple[int, ...]) -> Layout:
    """Each element stays on its rank. Mesh axes that sharded one of `axes` shard the first axis that is left."""
    kept = [axis for axis in range(len(layout.shape)) if axis not in axes]
    plain = layout.with_axes(kept)
    if not any(layout.sharded_by[axis] for axis in axes):
        return plain
    shapes = []
    for rank in range(prod(layout.mesh)):
        held = prod(layout.block_shape(rank)[axis] for axis in axes)
        first, *others = plain.block_shape(rank)
        shapes.append((first * held, *others))
    placements = [
        Shard(0) if new == Replicate() != old else new for new, old in zip(plain.placements, layout.placements)
    ]
    return Layout.from_blocks(shapes, layout.mesh, placements)


class Reshape(NamedTuple):
    """A move to `aligned`, whose blocks reshape to those of `flat`; then to `recut`, whose do to those of `output`."""

    aligned: Layout
    flat: Layout
    recut: Layout
    output: Layout


def _groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """For each run of old axes that becomes a run of new ones: the first of each that is over 1, and their size."""
    old_axes, new_axes = (iter([axis for axis, length in enumerate(shape) if length > 1]) for shape in (old, new))
    for first_old, first_new in zip(old_axes, new_axes):
        old_size, new_size = old[first_old], new[first_new]
        while old_size != new_size:
            if old_size < new_size:
                old_size *= old[next(old_axes)]
            else:
                new_size *= new[next(new_axes)]
        yield first_old, first_new, old_size


@lru_cache(maxsize=1024)
def plan_reshape(layout: Layout, shape: tuple[int, ...]) -> Reshape:
    """For more than one element. A block is a flat range in each run of axes if only the run's first is sharded."""
    old_axes, new_axes, sizes = zip(*_groups(layout.shape, shape))
    aligned = layout.with_placements(
        [
            Shard(max((axis for axis in old_axes if axis <= each.axis), default=old_axes[0]))
            if isinstance(each, Shard)
            else each
            for each in layout.placements
        ]
    )
    leading = aligned.with_axes(old_axes)
    flat_cuts, recuts, output_cuts = {}, {}, {}
    for group, (size, cuts, axis) in enumerate(zip(sizes, leading.cuts, new_axes)):
        flat_cuts[group], row = [cut * (size // cuts[-1]) for cut in cuts], size // shape[axis]
        fits = not any(cut % row for cut in flat_cuts[group])
        output_cuts[axis] = [cut // row for cut in flat_cuts[group]] if fits else even_cuts(shape[axis], len(cuts) - 1)
        recuts[group] = [cut * row for cut in output_cuts[axis]]
    spread = leading.with_axes([new_axes.index(axis) if axis in new_axes else None for axis in range(len(shape))])
    output = spread.with_cuts({axis: output_cuts.get(axis, (0, length)) for axis, length in enumerate(shape)})
    return Reshape(aligned, leading.with_cuts(flat_cuts), leading.with_cuts(recuts), output)


def along_longest_axis(layout: Layout, shape: Sequence[int]) -> Layout:
    """A layout for another shape, in which the mesh axes that shard anything shard its longest axis."""
    longest = Shard(max(range(len(shape)), key=shape.__getitem__)) if shape else Replicate()
    return Layout(shape, layout.mesh, [longest if isinstance(each, Shard) else each for each in layout.placements])
