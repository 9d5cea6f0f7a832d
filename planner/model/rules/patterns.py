"""Match tensor names against the shell-style patterns of a rules file."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

from placements.errors import brief
from planner.errors import PlanError
from planner.model.tensors import MAX_NAME

MAX_PATTERNS = 10_000  # with wildcards; plain names are not limited
_MOST_REMEMBERED = 4096
_MOST_SIEVED = 32
_NUMBER = re.compile(r"(?<![0-9])[0-9]{1,18}(?![0-9])")
_BETWEEN_DOTS = re.compile(r"\.([0-9]{1,18})(?=\.)")
# A pattern with none of these treats "layers.0.up" and "layers.17.up" alike.
_TELLS_NUMBERS_APART = re.compile(
    r"\?|(?<![A-Za-z_])\[[^\]]*[!0-9-]|(?:^|[.*\]}])[0-9]+(?:$|[.*\[{])"
)


@lru_cache(maxsize=1)  # several patterns ask about one name in turn
def numbers_apart(name: str) -> tuple[str, list[str]]:
    """Return the name with 0 for each number between dots, and those numbers.

    All the layers and experts of a model share a few such names, so few are ever matched.

    >>> numbers_apart("layers.12.experts.7.w1.weight")
    ('layers.0.experts.0.w1.weight', ['12', '7'])
    """
    parts = _BETWEEN_DOTS.split(name)
    return ".0".join(parts[::2]), parts[1::2]


def with_numbers(name: str, numbers: Sequence[str]) -> str:
    """Return a name with these in place of its numbers between dots.

    >>> with_numbers("layers.0.experts.0.w1.weight", ["12", "7"])
    'layers.12.experts.7.w1.weight'
    """
    first, *words = _BETWEEN_DOTS.split(name)[::2]
    return first + "".join(f".{number}{word}" for number, word in zip(numbers, words, strict=True))


def one_of_each_kind(names: Iterable[str]) -> list[str]:
    """Return one name for all those that differ only in their numbers between dots.

    >>> one_of_each_kind(["h.0.fc", "h.1.fc", "norm"])
    ['h.1.fc', 'norm']
    """
    return list({numbers_apart(name)[0]: name for name in names}.values())


def tells_numbers_apart(pattern: str) -> bool:
    """Tell whether a pattern might match a name and not the same with other numbers."""
    return bool(_TELLS_NUMBERS_APART.search(pattern))


def sieve(patterns: Collection[str]) -> re.Pattern[str]:
    """Return a quick test that every name passes if a pattern matches it, and few others do.

    It looks for the longest plain stretch of each pattern.

    >>> likely = sieve(["*.attn.[kv]_scale"]).search
    >>> bool(likely("h.0.attn.bias")), bool(likely("h.0.mlp.bias"))
    (True, False)
    """
    if len(patterns) > _MOST_SIEVED:
        return re.compile("")
    stretches = [max(re.split(r"[*?]|\[.*\]|\{\w*\}", it), key=len) for it in patterns]
    return re.compile("|".join(map(re.escape, dict.fromkeys(stretches))) if patterns else "(?!)")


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
        key = name if self._by_number else numbers_apart(name)[0]
        if (wild := self._found.get(key)) is None:
            wild = next((index for index, each in self._wild if each.match(key)), self._count)
            if len(self._found) < _MOST_REMEMBERED:
                self._found[key] = wild
        first = min(wild, self._exact[name]) if name in self._exact else wild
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
        self._by_number = any(map(tells_numbers_apart, sides))
        self._places: dict[str, int | None] = {}  # which of the numbers between dots it is

    def number_in(self, name: str) -> int | None:
        """Return the first number in a name that stands in that place."""
        key, numbers = numbers_apart(name)
        if key in self._places:
            place = self._places[key]
            return None if place is None else int(numbers[place])
        found = next((it for it in _NUMBER.finditer(name) if self._fits(name, it)), None)
        if not self._by_number and len(self._places) < _MOST_REMEMBERED:
            starts = [it.start(1) for it in _BETWEEN_DOTS.finditer(name)]
            if found is None or found.start() in starts:
                self._places[key] = starts.index(found.start()) if found else None
        return int(found[0]) if found else None

    def _fits(self, name: str, number: re.Match[str]) -> bool:
        return bool(
            self._before.match(name, 0, number.start()) and self._after.match(name, number.end())
        )
