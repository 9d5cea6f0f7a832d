"""Sizes, times and tables as people write and read them."""

import re
import unicodedata
from collections.abc import Container, Sequence
from fractions import Fraction

from placements.errors import brief, is_whole_number
from planner.errors import PlanError, within

_BINARY = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


def _three_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def bytes_text(count: int) -> str:
    """Return a size to three digits.

    >>> bytes_text(24 * 2**20), bytes_text(1536)
    ('24 MiB', '1.5 KiB')
    """
    power = min(max(count.bit_length() - 1, 0) // 10, len(_BINARY) - 1)
    return f"{_three_digits(count / 1024**power)} {_BINARY[power]}"


def seconds_text(seconds: float) -> str:
    """Return a time to three digits."""
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{_three_digits(seconds * scale)} {unit}"


def counted(count: int, noun: str) -> str:
    """Return a number with its noun, as in "1 rank" or "4,096 ranks"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def parse_bytes(text: str) -> int:
    """Read a size. KB and MB are powers of 1000; KiB, MiB and a bare K or M are powers of 1024.

    >>> parse_bytes("1.5 KiB"), parse_bytes("2MB")
    (1536, 2000000)
    """
    pattern = r"([0-9]{1,30}(?:\.[0-9]{1,30})?)\s*(?:([kmgtp])(i?b?)|b|bytes?)?"
    match = re.fullmatch(pattern, text.strip().lower().replace("_", ""))
    if not match:
        raise PlanError(f"{brief(text)} is not a size; write one as 4096, 512KiB, 1.5GiB or 2GB")
    base = 1000 if match[3] == "b" else 1024
    return int(Fraction(match[1]) * base ** " kmgtp".index(match[2] or " "))


def byte_count(size: object, what: str) -> int:
    """Return the bytes in the argument `what`, given as a whole number or as text with a unit.

    >>> byte_count("1GiB", "max_memory"), byte_count(2e9, "max_memory")
    (1073741824, 2000000000)
    """
    if isinstance(size, str):
        with within(what):
            return parse_bytes(size)
    if isinstance(size, float) and size.is_integer():
        size = int(size)
    if not is_whole_number(size) or size < 0:
        raise PlanError(
            f'{what} must be a whole number of bytes, or text such as "1GiB", not {brief(size)}'
        )
    return int(size)


def printable(text: str) -> str:
    """Return text with its control characters escaped, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _columns(text: str) -> int:
    """Return how wide a terminal draws a text: two for a Chinese character, none for an accent."""
    if text.isascii():
        return len(text)
    drawn = [c for c in text if unicodedata.category(c) not in ("Mn", "Me")]
    return len(drawn) + sum(unicodedata.east_asian_width(c) in "WF" for c in drawn)


def table_text(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> str:
    """Return rows in aligned columns. Those in `right` are aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_columns, column)) for column in zip(*cells)]
    return "\n".join(
        "  ".join(
            (cell.rjust if index in right else cell.ljust)(width + len(cell) - _columns(cell))
            for index, (cell, width) in enumerate(zip(row, widths))
        ).rstrip()
        for row in cells
    )
