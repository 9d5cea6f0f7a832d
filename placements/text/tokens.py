"""Cut text into tokens, and read bracketed values from them. Nothing is ever evaluated."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import NamedTuple

from placements.errors import PlacementError, brief
from placements.limits import MAX_NESTING, MAX_TEXT

_TOKEN = re.compile(
    r"""\s*+(?:(?P<number>[0-9]+)|(?P<word>[^\W\d]\w*+(?:\.[^\W\d]\w*+)*+)"""
    r"""|(?P<string>"(?:[^"\\]|\\.)*+"|'[^']*')|(?P<mark>.)|(?P<end>\Z))""",
    re.DOTALL,
)
# What word processors and chat programs turn typed characters into.
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2212\u2013\u00d7\ufeff", "''\"\"--x ")
# The apostrophe of "doesn't", in a pasted message, opens no string.
_STRING = re.compile(r"""(?<![a-zA-Z]{2})'[^']*+'?|"(?:[^"\\]|\\.)*+"|".*""", re.DOTALL)
MAX_VALUES = 4096
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


class Word(str):
    """A name that was typed without quotes."""


@dataclass(frozen=True)
class Group:
    """Bracketed values, as in `[0, 1]` or, with a name in front, `Shard(0, order=1)`."""

    name: str
    items: list[Value]
    options: dict[str, Value]


Value = int | str | Group


class Token(NamedTuple):
    """A number, word, string, mark or the end, and where it starts."""

    kind: str
    text: str
    at: int


def plain_text(text: object, what: str) -> str:
    """Check that `text` is a string of an acceptable length, and undo typography."""
    if not isinstance(text, str):
        raise PlacementError(f"{what} must be given as text, not {brief(text)}")
    if len(text) > MAX_TEXT:
        raise PlacementError(f"{what} of {len(text)} characters is past the limit, {MAX_TEXT}")
    return text if text.isascii() else text.translate(_TYPOGRAPHY)


def unquoted(text: str) -> str:
    """Blank out what is in quotes, so that an axis name is never taken for syntax."""
    if '"' not in text and "'" not in text:
        return text
    return _STRING.sub(lambda match: '"' * len(match[0]), text)


class Tokens:
    """A stream of tokens with one of lookahead."""

    def __init__(self, text: str, start: int = 0) -> None:
        self._text = text
        self._end = start
        self._values = 0
        self.next = self._scan()

    def _scan(self) -> Token:
        match = _TOKEN.match(self._text, self._end)
        assert match and match.lastgroup
        self._end = match.end()
        return Token(match.lastgroup, match[match.lastgroup], match.start(match.lastgroup))

    def take(self) -> Token:
        """Return the next token and move on."""
        token, self.next = self.next, self._scan()
        return token

    def sees(self, marks: str) -> bool:
        """Tell whether the next token is one of `marks`."""
        return self.next.kind == "mark" and self.next.text in marks

    def accept(self, marks: str) -> bool:
        """Move past the next token if it is one of `marks`."""
        return self.sees(marks) and bool(self.take())

    def expect(self, marks: str) -> None:
        """Move past one of `marks`, which must come next."""
        if not self.accept(marks):
            raise self.error(repr(marks[0]))

    @property
    def done(self) -> bool:
        """Whether the text has ended."""
        return self.next.kind == "end"

    def error(self, wanted: str) -> PlacementError:
        """Return the error for a token that is not what the grammar wants."""
        found = "the end" if self.done else brief(self.next.text)
        return PlacementError(f"expected {wanted} at character {self.next.at + 1}, found {found}")

    def number(self) -> int:
        """Read an integer."""
        sign = -1 if self.accept("-") else 1
        if self.next.kind != "number" or len(self.next.text) > 30:
            raise self.error("a number of up to 30 digits")
        return sign * int(self.take().text)

    def name(self) -> str:
        """Read a word, which comes back as a Word, or a quoted string."""
        if self.next.kind == "word":
            return Word(self.take().text)
        if self.next.kind != "string":
            raise self.error("a name")
        if self.next.text[0] == "'":
            return self.take().text[1:-1]
        try:
            name: str = json.loads(self.next.text)
        except ValueError:
            raise self.error("a string with valid escapes") from None
        self.take()
        return name

    def value(self, depth: int = 0) -> Value:
        """Read a number, a name, a bracketed group or a call."""
        self._values += 1
        if self._values > MAX_VALUES:
            raise PlacementError(f"the text is past the limit, {MAX_VALUES} placements and axes")
        if self.next.kind == "number" or self.sees("-"):
            return self.number()
        if self.sees("([{"):
            return self._group("", depth)
        if self.next.kind not in ("word", "string"):
            raise self.error("a placement, an axis or a bracket")
        name = self.name()
        return self._group(name, depth) if isinstance(name, Word) and self.sees("([") else name

    def _group(self, name: str, depth: int) -> Group:
        if depth >= MAX_NESTING:
            raise PlacementError(f"brackets are nested past the limit, {MAX_NESTING} deep")
        closer = _CLOSERS[self.take().text]
        group = Group(name, [], {})
        while not self.accept(closer):
            if self.done or self.sees(")]};"):
                raise self.error(repr(closer))
            item = self.value(depth + 1)
            if isinstance(item, Word) and self.accept("="):
                if item.lower() in group.options:
                    raise PlacementError(f"{brief(str(item))} is given twice")
                group.options[item.lower()] = self.value(depth + 1)
            else:
                group.items.append(item)
            self.accept(",")
        return group
