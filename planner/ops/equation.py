"""Read an einsum's subscripts, by numpy's rules."""

from __future__ import annotations

import re
from collections.abc import Sequence
from string import ascii_letters
from typing import NamedTuple

from placements.errors import brief
from placements.regions import Shape
from planner.errors import PlanError

MAX_OPERANDS = 31  # what numpy.einsum takes in every version
BROADCAST = "1"
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class Equation(NamedTuple):
    """An einsum with a letter for every dim, or BROADCAST for a dim of 1 that is stretched."""

    terms: tuple[str, ...]
    result: str
    lengths: dict[str, int]

    @property
    def shape(self) -> Shape:
        """The shape of the result."""
        return tuple(self.lengths[index] for index in self.result)


def read_equation(text: str, shapes: Sequence[Shape]) -> Equation:
    """Return the equation for operands of these shapes.

    >>> read_equation("...j,jk", [(5, 1), (3, 2)])
    Equation(terms=('a1', 'jk'), result='ak', lengths={'a': 5, 'j': 3, 'k': 2})
    """
    left, arrow, right = text.replace(" ", "").partition("->")
    if (count := left.count(",") + 1) != len(shapes):
        raise PlanError(f"{brief(text)} is for {count} operand(s), and got {len(shapes)}")
    if count > MAX_OPERANDS:
        raise PlanError(f"an einsum takes at most {MAX_OPERANDS} operands, not {count}")
    written = left.split(",")
    hidden = [_hidden_dims(term, shape) for term, shape in zip(written, shapes)]
    spare = "".join(letter for letter in ascii_letters if letter not in text)[: max(hidden)]
    if len(spare) < max(hidden):
        raise PlanError(f"an einsum takes at most {len(ascii_letters)} indices, '...' included")
    terms = [term.replace("...", spare[len(spare) - n :]) for term, n in zip(written, hidden)]
    lengths = _lengths(terms, shapes, spare)
    if arrow:
        result = _explicit_result(right, spare, lengths)
    else:
        result = spare + "".join(sorted(i for i in lengths if left.count(i) == 1))
    marked = (
        "".join(i if length == lengths[i] else BROADCAST for i, length in zip(term, shape))
        for term, shape in zip(terms, shapes)
    )
    return Equation(tuple(marked), result, lengths)


def _letters(term: str) -> str:
    if not (match := _TERM.fullmatch(term)):
        raise PlanError(
            f"cannot read the subscripts {brief(term)}; use letters and at most one '...' for "
            "each tensor, as in '...ij,jk->...ik'"
        )
    return match[1] + match[3]


def _hidden_dims(term: str, shape: Shape) -> int:
    """Return how many dims the term's ellipsis stands for."""
    named = len(_letters(term))
    if named > len(shape) or (named < len(shape) and "..." not in term):
        raise PlanError(f"{brief(term)} names {named} dim(s), and shape {shape} has {len(shape)}")
    return len(shape) - named


def _lengths(terms: Sequence[str], shapes: Sequence[Shape], spare: str) -> dict[str, int]:
    lengths: dict[str, int] = {}
    for term, shape in zip(terms, shapes):
        for index, length in zip(term, shape):
            if length != shape[term.index(index)]:
                raise PlanError(f"the dims of repeated index {index!r} differ in shape {shape}")
            if lengths.get(index, 1) == 1:
                lengths[index] = length
            elif length not in (1, lengths[index]):
                name = "a dim under '...'" if index in spare else f"index {index!r}"
                raise PlanError(
                    f"{name} has lengths {lengths[index]} and {length}; they must be equal, or 1"
                )
    return lengths


def _explicit_result(term: str, spare: str, lengths: dict[str, int]) -> str:
    for index in _letters(term):
        if index not in lengths:
            raise PlanError(f"the result has index {index!r}, which no operand has")
        if term.count(index) > 1:
            raise PlanError(f"the result has index {index!r} more than once")
    if spare and "..." not in term:
        raise PlanError("the result needs a '...' too; to sum over those dims, give them letters")
    return term.replace("...", spare)


def matmul_subscripts(left: Shape, right: Shape) -> str:
    """Return the einsum that `@` stands for. Unlike einsum, it never stretches the summed dim."""
    if not left or not right or left[-1] != right[-min(2, len(right))]:
        raise PlanError(
            f"cannot multiply shapes {left} @ {right}: the first's last dim must equal the "
            "second's next to last, or its only one"
        )
    row = "i" if len(left) > 1 else ""
    column = "k" if len(right) > 1 else ""
    return f"...{row}j,...j{column}->...{row}{column}"
