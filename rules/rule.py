"""Sharding rules as data, and their one-line notation."""

from __future__ import annotations

import re
import string
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, count, islice
from typing import NamedTuple

from .placements import REDUCE_OPS

UNIT = "1"
_ELLIPSIS = "..."
_TERM = r"(?:[^\W\d_]|1)*(?:\.\.\.)?(?:[^\W\d_]|1)*"
_LINE = re.compile(rf"\s*({_TERM}(?:\s*,\s*{_TERM})*)\s*->\s*?({_TERM})((?:\s+\w+\(\w*\))*)\s*")


class Rule(NamedTuple):
    """Which axes of an operation pass through, are reduced, or must be whole on a rank.

    A letter names an axis, as in `einsum`; `1` is an axis of length one and `...` stands for axes that
    broadcast. `"ij,jk->ik sum(j)"` is a matrix product and `"ij->ij whole(j)"` sorts rows. An input axis
    that neither reaches the output nor is reduced must be whole.

    Parameters
    ----------
    inputs
        The letters of each operand's axes.
    output
        The letters of the result's axes.
    op
        The reduction, as for `Partial`, if there is one.
    reduced
        The letters that `op` reduces.
    whole
        The letters that must not be sharded.

    Examples
    --------
    >>> str(spmd.rules.Rule(("ij", "jk"), "ik", "sum", "j"))
    'ij,jk->ik sum(j)'
    """

    inputs: tuple[str, ...]
    output: str
    op: str | None = None
    reduced: str = ""
    whole: str = ""

    def __str__(self) -> str:
        reduction = f" {self.op}({self.reduced})" if self.reduced else ""
        whole = f" whole({self.whole})" if self.whole else ""
        return f"{','.join(self.inputs)}->{self.output}{reduction}{whole}"

    def for_ranks(self, ndims: Sequence[int]) -> Rule:
        """This rule with `...` spelled out as letters.

        Parameters
        ----------
        ndims
            How many axes each operand has.

        Examples
        --------
        >>> str(spmd.rules.parse("...i,...i->... sum(i)").for_ranks([3, 2]))
        'abi,bi->ab sum(i)'
        """
        if len(ndims) != len(self.inputs):
            raise ValueError(f"rule '{self}' takes {len(self.inputs)} operands, not {len(ndims)}")
        spans = [ndim - len(term.replace(_ELLIPSIS, "")) for term, ndim in zip(self.inputs, ndims)]
        for term, ndim, span in zip(self.inputs, ndims, spans):
            if span < 0 or (span > 0 and _ELLIPSIS not in term):
                raise ValueError(f"'{term}' in rule '{self}' does not describe a {ndim}-D operand")
        taken = "".join(self.inputs)
        fresh = "".join(islice((letter for letter in _letters() if letter not in taken), max(spans)))
        inputs = (term.replace(_ELLIPSIS, fresh[len(fresh) - span :]) for term, span in zip(self.inputs, spans))
        return self._replace(inputs=tuple(inputs), output=self.output.replace(_ELLIPSIS, fresh))


@lru_cache(maxsize=1024)
def parse(rule: str | Rule) -> Rule:
    """The rule that a line describes.

    Parameters
    ----------
    rule
        A line such as `"ij->i sum(j)"`. A `Rule` is returned as it is.

    Examples
    --------
    >>> spmd.rules.parse("ij->i sum(j)")
    Rule(inputs=('ij',), output='i', op='sum', reduced='j', whole='')
    """
    if isinstance(rule, Rule):
        return rule
    match = _LINE.fullmatch(re.sub(r"->\s+(?!\s*\w+\()", "->", rule))
    if not match:
        raise ValueError(f"cannot read the rule {rule!r}: write it like 'ij,jk->ik sum(j)'")
    parsed = Rule(tuple(term.strip() for term in match[1].split(",")), match[2])
    for name, axes in re.findall(r"(\w+)\((\w*)\)", match[3]):
        if name == "whole":
            parsed = parsed._replace(whole=parsed.whole + axes)
        elif name in REDUCE_OPS and parsed.op is None:
            parsed = parsed._replace(op=name, reduced=axes)
        else:
            raise ValueError(f"rule {rule!r}: allowed are whole(...) and one of {', '.join(REDUCE_OPS)}")
    _check(parsed)
    return parsed


def _check(rule: Rule) -> None:
    for term in (*rule.inputs, rule.output):
        letters = term.replace(_ELLIPSIS, "").replace(UNIT, "")
        if len(set(letters)) < len(letters):
            raise ValueError(f"rule '{rule}' repeats a letter in '{term}': name each axis once")
    if unknown := set(rule.output + rule.reduced + rule.whole) - set("".join(rule.inputs)) - {UNIT}:
        raise ValueError(f"rule '{rule}' uses '{min(unknown)}', which no input has")
    if kept := set(rule.reduced) & set(rule.output):
        raise ValueError(f"rule '{rule}' reduces '{min(kept)}', so the output cannot have it")


def _letters() -> Iterator[str]:
    # NumPy allows more axes than ASCII has letters.
    return chain(string.ascii_letters, map(chr, count(ord("\N{LATIN CAPITAL LETTER A WITH MACRON}"))))


def axis_names(ndim: int) -> str:
    return "".join(islice(_letters(), ndim))
