"""Layouts from a rule. Nothing here knows any operation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

from .layout import Cuts, Layout
from .placements import Partial, Placement, Replicate, Shard
from .planner import elements_moved
from .rule import UNIT, Rule, parse

#: For each mesh axis, the letter that it shards, or None.
Assignment = tuple[str | None, ...]

# An exact accumulator takes about this many bytes an element on the wire.
_PENDING_BYTES = 80


class Inference(NamedTuple):
    """The layouts with which a rule runs on each rank's blocks.

    Parameters
    ----------
    inputs
        The layouts to which the operands must move.
    output
        The layout that the result then has.
    """

    inputs: tuple[Layout, ...]
    output: Layout


@lru_cache(maxsize=4096)
def infer(rule: str | Rule, *layouts: Layout, itemsizes: tuple[int, ...] | None = None) -> Inference:
    """How to run a rule on operands in given layouts. Where they disagree, the fewest bytes move.

    Parameters
    ----------
    rule
        A `Rule`, or its line.
    *layouts
        The layout of each operand. A `Partial` counts as resolved.
    itemsizes
        The bytes in an element of each operand; by default 8.

    Examples
    --------
    >>> rows = spmd.rules.Layout((6, 4), (2,), [spmd.Shard(0)])
    >>> spmd.rules.infer("ij->j sum(i)", rows).output
    Layout((4,), (2,), [Partial("sum")])
    """
    layouts = tuple(layout.resolved() for layout in layouts)
    problem = _Problem(rule, [layout.shape for layout in layouts], _common_mesh(layouts))
    options = list(problem.options(layouts))
    if len(options) == 1:
        return options[0]

    def bytes_moved(option: Inference) -> int:
        output = option.output
        sharers = prod(output.mesh[axis] for axis in output.partial_axes)
        moves = zip(layouts, option.inputs, itemsizes or (8,) * len(layouts))
        operands = sum(elements_moved(source, target) * itemsize for source, target, itemsize in moves)
        return operands + (sharers - 1) * prod(output.shape) * _PENDING_BYTES

    return min(options, key=bytes_moved)


def infer_reverse(rule: str | Rule, output: Layout, *shapes: Sequence[int]) -> Inference:
    """The layouts from which operands give a result in a chosen layout, with no message sent.

    Parameters
    ----------
    rule
        A `Rule`, or its line.
    output
        The layout that the result should have.
    *shapes
        The shape of each operand.

    Returns
    -------
    Inference
        Where the rule cannot give `output`, its `.output` is the nearest layout that the rule can give.

    Examples
    --------
    >>> rows = spmd.rules.Layout((6, 4), (2,), [spmd.Shard(0)])
    >>> spmd.rules.infer_reverse("ij->ji", rows, (4, 6)).inputs
    (Layout((4, 6), (2,), [Shard(1)]),)
    """
    return _infer_reverse(rule, output, tuple(map(tuple, shapes)))


@lru_cache(maxsize=4096)
def _infer_reverse(rule: str | Rule, output: Layout, shapes: tuple[tuple[int, ...], ...]) -> Inference:
    problem = _Problem(rule, shapes, output.mesh)
    rule = problem.rule
    if output.shape != problem.output_shape:
        raise ValueError(f"rule '{rule}' gives shape {problem.output_shape} here, not {output.shape}")
    longest_reduced = max(filter(problem.can_shard, rule.reduced), key=problem.lengths.__getitem__, default=None)

    def letter_for(placement: Placement) -> str | None:
        if isinstance(placement, Shard):
            letter = rule.output[placement.axis]
            return letter if problem.can_shard(letter) else None
        return longest_reduced if isinstance(placement, Partial) and placement.op == rule.op else None

    assignment = tuple(map(letter_for, output.placements))
    return problem.solution(assignment, dict(zip(rule.output, output.cuts)))


def infer_grad(rule: str | Rule, *layouts: Layout) -> Inference:
    """The layouts of the backward pass of `infer(rule, *layouts)`.

    An operand that was replicated among ranks with different shares of the work has a `Partial("sum")` gradient.

    Parameters
    ----------
    rule
        A `Rule`, or its line.
    *layouts
        The layout of each operand in the forward pass.

    Returns
    -------
    Inference
        From the result's gradient in `.output`, ranks compute the operands' gradients in `.inputs`.

    Examples
    --------
    >>> batch = spmd.rules.Layout((6, 4), (2,), [spmd.Shard(0)])
    >>> weights = spmd.rules.Layout((4, 3), (2,), [spmd.Replicate()])
    >>> spmd.rules.infer_grad("ij,jk->ik sum(j)", batch, weights).inputs[1]
    Layout((4, 3), (2,), [Partial("sum")])
    """
    inputs, output = infer(rule, *layouts)
    is_split = [any(isinstance(each, Shard) for each in along) for along in zip(*(each.placements for each in inputs))]
    gradients = (
        layout.with_placements(
            [
                Partial("sum") if split and each == Replicate() else each
                for each, split in zip(layout.placements, is_split)
            ]
        )
        for layout in inputs
    )
    return Inference(tuple(gradients), output.resolved())


def _common_mesh(layouts: Sequence[Layout]) -> tuple[int, ...]:
    meshes = sorted({layout.mesh for layout in layouts})
    if len(meshes) != 1:
        raise ValueError(f"a rule needs operands on one mesh: got mesh shapes {meshes}")
    return meshes[0]


class _Problem:
    """A rule applied to operands of known shapes."""

    def __init__(self, rule: str | Rule, shapes: Sequence[tuple[int, ...]], mesh: tuple[int, ...]) -> None:
        self.rule = parse(rule).for_ranks([len(shape) for shape in shapes])
        self.shapes, self.mesh = shapes, mesh
        self.lengths = {UNIT: 1}
        for term, shape in zip(self.rule.inputs, shapes):
            for letter, length in zip(term, shape):
                known = self.lengths.setdefault(letter, length)
                if known == 1 and letter != UNIT:
                    self.lengths[letter] = length
                elif length not in (1, known):
                    listed = " ".join(map(str, shapes))
                    raise ValueError(f"operands could not be broadcast together with shapes {listed}")
        self.output_shape = tuple(self.lengths[letter] for letter in self.rule.output)
        # A broadcast axis is whole on every rank, whatever happens to its letter.
        self.terms = [
            "".join(letter if length == self.lengths[letter] else UNIT for letter, length in zip(term, shape))
            for term, shape in zip(self.rule.inputs, shapes)
        ]

    def can_shard(self, letter: str) -> bool:
        rule = self.rule
        return letter != UNIT and letter not in rule.whole and letter in rule.output + rule.reduced

    def options(self, layouts: Sequence[Layout]) -> Iterator[Inference]:
        """Every solution that keeps, on each mesh axis, the sharding and cuts of some operand."""
        for assignment in product(*(self._letters(layouts, axis) for axis in range(len(self.mesh)))):
            letters = [letter for letter in dict.fromkeys(assignment) if letter]
            for cuts in product(*(self._cuts(layouts, assignment, letter) for letter in letters)):
                yield self.solution(assignment, dict(zip(letters, cuts)))

    def _letters(self, layouts: Sequence[Layout], mesh_axis: int) -> Sequence[str | None]:
        letters: list[str] = []
        for term, layout in zip(self.terms, layouts):
            placement = layout.placements[mesh_axis]
            if not isinstance(placement, Shard) or term[placement.axis] == UNIT:
                continue
            if self.can_shard(term[placement.axis]):
                letters.append(term[placement.axis])
            else:
                # Trade the axis that must be whole for another, so that no rank holds everything.
                letters += sorted(filter(self.can_shard, term), key=self.lengths.__getitem__, reverse=True)[:1]
        return list(dict.fromkeys(letters)) or [None]

    def _cuts(self, layouts: Sequence[Layout], assignment: Assignment, letter: str) -> Sequence[Cuts | None]:
        mesh_axes = tuple(axis for axis, assigned in enumerate(assignment) if assigned == letter)
        found = [
            layout.cuts[term.index(letter)]
            for term, layout in zip(self.terms, layouts)
            if letter in term and layout.sharded_by[term.index(letter)] == mesh_axes
        ]
        return list(dict.fromkeys(found)) or [None]

    def solution(self, assignment: Assignment, cuts: dict[str, Cuts | None]) -> Inference:
        def layout(term: str, shape: tuple[int, ...], if_reduced: Placement) -> Layout:
            placements: list[Placement] = []
            for letter in assignment:
                if letter and letter in term:
                    placements.append(Shard(term.index(letter)))
                else:
                    placements.append(if_reduced if letter and letter in self.rule.reduced else Replicate())
            term_cuts = [cuts.get(letter) if letter in assignment else None for letter in term]
            return Layout(shape, self.mesh, placements, term_cuts)

        inputs = tuple(layout(term, shape, Replicate()) for term, shape in zip(self.terms, self.shapes))
        return Inference(inputs, layout(self.rule.output, self.output_shape, Partial(self.rule.op or "sum")))
