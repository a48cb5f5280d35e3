"""One exact sum over many calls."""

from __future__ import annotations

import operator
from functools import reduce
from typing import NamedTuple

import numpy as np

from ..core.array import ShardedArray
from ..core.family import NO_FAMILY, Resident
from ..core.mesh import Mesh, common_mesh
from ..core.operands import all_sharded, block_of, form_on, from_block, layout_of, lineage_of
from ..core.pending import with_value
from ..core.types import ArrayLike, AxisLike
from ..engine.alignment import aligned
from ..engine.moves import moved
from ..engine.reduces import checked_axes
from ..engine.specs import operation
from ..engine.teams import Team, sharing_ranks
from ..kernels.floats.digits import Window
from ..kernels.linalg.matmul import matmul_tally
from ..kernels.reduce import terms
from ..kernels.reduce.dispatch import reducer_for, sum_dtype
from ..kernels.reduce.reducer import Tally
from ..kernels.reduce.sums import ExactSum
from ..rules import Layout, catalog
from .axes import expand_dims
from .products import matmul, matmul_rule, real_rows


class Words(NamedTuple):
    """Unrounded float sums as integers, with a last axis for the words of each element."""

    words: ShardedArray
    window: Window
    dtype: np.dtype


class Accumulator(Resident):
    """A sum that is rounded only in `result()`, so it does not matter how its terms were split into calls.

    All terms have one result shape and dtype. `add` sends nothing. A float result takes about 100 bytes an element
    until then.

    Examples
    --------
    >>> total = spmd.Accumulator()
    >>> total.add(spmd.distribute([1e16, 1.0]))
    >>> total.add(spmd.distribute([1.0, -1e16]))
    >>> spmd.print(total.result())
    2.0
    """

    def __init__(self) -> None:
        self._mesh, self._family = None, NO_FAMILY
        self._kind: tuple[tuple[int, ...], np.dtype] | None = None
        #: This rank's unrounded floats, for each layout in which results have come.
        self._tallies: dict[Layout, Tally] = {}
        self._lineage = 0
        self._integers: ShardedArray | None = None

    def __repr__(self) -> str:
        return f"Accumulator(shape={self._kind[0]}, dtype={self._kind[1]})" if self._kind else "Accumulator(empty)"

    def _check(self, mesh: Mesh, shape: tuple[int, ...], dtype: np.dtype) -> None:
        common_mesh(self._mesh or mesh, mesh)
        if self._kind and self._kind != (shape, dtype):
            raise (ValueError if dtype == self._kind[1] else TypeError)(
                f"this accumulator holds {self._kind[1]} sums of shape {self._kind[0]}, not {dtype} of shape {shape}"
            )
        self._mesh, self._kind = mesh, (shape, dtype)

    def _add_tally(self, layout: Layout, tally: Tally, lineage: int) -> None:
        self._tallies[layout] = self._tallies[layout].plus(tally) if layout in self._tallies else tally
        self._lineage = hash((self._lineage, lineage))

    def _add_integers(self, sums: ShardedArray) -> None:
        self._check(sums.mesh, sums.shape, sums.dtype)
        self._integers = sums if self._integers is None else self._integers + sums

    @operation(guarantee="device", moves="ab->b sum(a)", waits=True)
    def add(self, x: ShardedArray, axis: AxisLike = None) -> None:
        """Adds the terms of `x.sum(axis)`, without rounding them.

        Parameters
        ----------
        x
            The terms.
        axis
            The axes to sum over, by default all. With `()` it adds `x` element by element.

        Examples
        --------
        >>> total, x = spmd.Accumulator(), spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
        >>> total.add(x, axis=0)
        >>> total.add(x[0], axis=())
        >>> spmd.print(total.result())
        [ 7.  7. 17.]
        """
        (x,) = all_sharded(x)
        axes, dtype = checked_axes(axis, x.ndim), sum_dtype(x.dtype)
        if dtype.kind not in "fc":
            return self._add_integers(x.sum(axes))
        site, (block,), lineage = aligned(catalog.reduction("sum", (x.ndim,), axes), [x])
        self._check(x.mesh, site.output.shape, dtype)
        tally = reducer_for("sum", dtype, dtype, axes).absorb([block], full=False)
        self._add_tally(site.output, tally, hash((lineage, axes)))

    @operation(guarantee="device", moves=str(catalog.MATMUL), waits=True)
    def add_matmul(self, a: ArrayLike, b: ArrayLike) -> None:
        """Adds the products that make up `a @ b`, without rounding them.

        Parameters
        ----------
        a, b
            As in `numpy.matmul`. One of them may be a plain array.

        Examples
        --------
        >>> gram, batch = spmd.Accumulator(), spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
        >>> gram.add_matmul(batch, batch.T)
        >>> spmd.print(gram.result())
        [[ 26.  44.]
         [ 44. 107.]]
        """
        a, b = all_sharded(a, b)
        dtype = np.result_type(a.dtype, b.dtype)
        if dtype.kind not in "fc":
            return self._add_integers(matmul(a, b))
        matrices = expand_dims(a, 0) if a.ndim == 1 else a, expand_dims(b, 1) if b.ndim == 1 else b
        matmul_rule(a, b)
        site, (left, right), lineage = aligned(catalog.MATMUL, matrices)
        kept = list(range(len(site.output.shape)))
        if a.ndim == 1:
            del kept[-2]
        if b.ndim == 1:
            del kept[-1]
        output = site.output.with_axes(kept)
        self._check(a.mesh, output.shape, dtype)
        self._add_tally(output, matmul_tally(*real_rows(site, left, right, dtype), np.finfo(dtype).dtype), lineage)

    def _words(self) -> Words:
        """Those of all ranks."""
        assert self._mesh and self._kind
        mesh, dtype = self._mesh, self._kind[1]
        window = reduce(Window.union, (each.window for each in self._tallies.values()))
        with Team(mesh, repr(self), range(mesh.size), self._lineage) as team:
            window = team.in_common_window(Tally(np.zeros((0, window.words), np.int64), window)).window
        parts = []
        for layout, tally in self._tallies.items():
            call, ndim = f"the words of {self} in {layout}", len(layout.shape)
            with Team(mesh, call, sharing_ranks(layout, mesh.rank), self._lineage) as team:
                words = team.combine(tally.widened(window).words.reshape(-1), lambda pieces: pieces.sum(axis=0))
            count = window.words * (2 if dtype.kind == "c" else 1)
            wide = layout.resolved().with_axes([*range(ndim), None]).with_cuts({ndim: (0, count)})
            parts.append(from_block(mesh, wide, words.reshape(wide.block_shape(mesh.rank)), self._lineage))
        return Words(reduce(operator.add, parts), window, dtype)

    def _add_words(self, words: ShardedArray, window: Window, dtype: np.dtype) -> None:
        words = moved(words, layout_of(words).unsharded([words.ndim - 1]))
        self._check(words.mesh, words.shape[:-1], dtype)
        tally = Tally(block_of(words).reshape(-1, window.words), window).carried()
        self._add_tally(layout_of(words).with_axes(range(words.ndim - 1)), tally, lineage_of(words))

    def _saved(self) -> Words | ShardedArray | None:
        """A collective: what a checkpoint holds of it, which is the same on any layout."""
        return self._words() if self._tallies else self._integers

    def _restore(self, state: Words | ShardedArray | None) -> None:
        if isinstance(state, Words):
            self._add_words(*state)
        elif state is not None:
            self._add_integers(state)

    @operation(guarantee="device", waits=True)
    def result(self) -> ShardedArray:
        """The sum so far, rounded once. More may be added afterwards.

        Examples
        --------
        >>> total, x = spmd.Accumulator(), spmd.distribute([1e16, 1.0])
        >>> total.add(x)
        >>> spmd.print(total.result())
        1e+16
        >>> total.add(-x[:1])
        >>> spmd.print(total.result())
        1.0
        """
        if not self._mesh or not self._kind:
            raise ValueError("nothing has been added to this accumulator, so its result has no shape yet")
        if self._integers is not None:
            return self._integers.copy()
        mesh, dtype = self._mesh, self._kind[1]
        if len(self._tallies) > 1:
            words = self._words()
            self._tallies.clear()
            self._add_words(*words)
        ((layout, tally),) = self._tallies.items()
        summing = ExactSum(terms.elements(np.dtype(np.float64)), dtype, ())
        call = f"the result of {self} in {layout}"
        with Team(mesh, call, sharing_ranks(layout, mesh.rank), self._lineage) as team:
            tally = team.in_common_window(tally)
            values = summing.finish_among(team.combine, tally)
        form = form_on(mesh, layout, dtype, is_scalar=True)
        return with_value(mesh, form, summing.shaped(values, form.block_shape), self._lineage)


def saved_form(accumulator: Accumulator) -> Words | ShardedArray | None:
    return accumulator._saved()  # noqa: SLF001


def restored_accumulator(state: Words | ShardedArray | None) -> Accumulator:
    (accumulator := Accumulator())._restore(state)  # noqa: SLF001
    return accumulator
