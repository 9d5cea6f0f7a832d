"""Match tensor names against the shell-style patterns of a rules file."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable

from placements.errors import brief
from planner.errors import PlanError
from planner.model.shapes import MAX_NAME

MAX_PATTERNS = 10_000  # with wildcards; plain names are not limited
_MOST_REMEMBERED = 4096
_NUMBER = re.compile(r"(?<![0-9])[0-9]{1,18}(?![0-9])")
_BETWEEN_DOTS = re.compile(r"(?<=\.)[0-9]{1,18}(?=\.)")
# A pattern with none of these treats "layers.0.up" and "layers.17.up" alike.
_TELLS_NUMBERS_APART = re.compile(r"\?|\[[^\]]*[!0-9-]|(?:^|[.*\]}])[0-9]+(?:$|[.*\[{])")


def unnumbered(name: str) -> str:
    """Return the name with 0 for each number between dots, which all its layers then share.

    >>> unnumbered("layers.12.experts.7.w1.weight")
    'layers.0.experts.0.w1.weight'
    """
    return _BETWEEN_DOTS.sub("0", name)


def tells_numbers_apart(pattern: str) -> bool:
    """Tell whether a pattern might match a name and not its `unnumbered` form, or the reverse."""
    return bool(_TELLS_NUMBERS_APART.search(pattern))


class Patterns:
    """A list of patterns that finds the first one to match a name."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self._count = 0
        self._exact: dict[str, int] = {}
        self._wild: list[tuple[int, re.Pattern[str]]] = []
        self._by_number = False
        self._found: dict[str, int] = {}
        for pattern in patterns:
            self.add(pattern)

    def add(self, pattern: str) -> None:
        """Put a pattern last."""
        if not isinstance(pattern, str):
            raise PlanError(f"a pattern is text, not {brief(pattern)}")
        if len(pattern) > MAX_NAME:
            raise PlanError(f"a pattern is past the limit, {MAX_NAME} characters")
        if not re.search(r"[*?\[]", pattern):
            self._exact.setdefault(pattern, self._count)
        elif len(self._wild) == MAX_PATTERNS:
            raise PlanError(f"patterns with wildcards are past the limit, {MAX_PATTERNS}")
        else:
            self._wild.append((self._count, re.compile(fnmatch.translate(pattern))))
            self._by_number |= tells_numbers_apart(pattern)
        self._count += 1
        self._found.clear()

    def find(self, name: str) -> int | None:
        """Return the position of the first pattern that matches."""
        if not self._count:
            return None
        key = name if self._by_number else unnumbered(name)
        if (wild := self._found.get(key)) is None:
            wild = next((index for index, each in self._wild if each.match(key)), self._count)
            if len(self._found) < _MOST_REMEMBERED:
                self._found[key] = wild
        first = min(wild, self._exact.get(name, wild))
        return first if first < self._count else None


class NumberPattern:
    """A pattern with a place for one number.

    >>> NumberPattern("*.experts.{expert}.*", "expert").number_in("layers.3.experts.7.weight")
    7
    """

    def __init__(self, pattern: object, word: str) -> None:
        place = rf"(?i)\{{\s*{word}\s*\}}"
        sides = re.split(place, pattern.strip()) if type(pattern) is str else []
        if len(sides) != 2:
            raise PlanError(
                f'pattern needs one {{{word}}}, as in "model.{word}s.{{{word}}}.*", '
                f"not {brief(pattern)}"
            )
        self._before, self._after = (re.compile(fnmatch.translate(side)) for side in sides)

    def number_in(self, name: str) -> int | None:
        """Return the first number in a name that stands in that place."""
        for number in _NUMBER.finditer(name):
            if self._before.match(name, 0, number.start()) and self._after.match(
                name, number.end()
            ):
                return int(number[0])
        return None
