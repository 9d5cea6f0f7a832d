"""The inert values that a pickle is read into, and checks of what they hold.

A pickle that says `os.system("ls")` gives `Record("os.system", ("ls",))`. Containers may be shared
or cyclic, so a few hundred bytes can describe a tree of 2**100 leaves. Never hash, compare or print
a value from a pickle before one of the checks here has shown it to be small.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from placements.errors import brief
from placements.limits import MAX_DIMS
from planner.checkpoint.errors import CheckpointError

STORED = "(persistent id)"  # the name of a reference to data outside the pickle


class Record:
    """A class or function that a pickle names (`args` is None), or a call that it asks for."""

    __slots__ = ("args", "items", "made_by", "name", "state")

    def __init__(self, name: str, args: tuple[Any, ...] | None = None) -> None:
        self.name = name
        self.args = args
        self.state: Any = None  # what __setstate__ would be given
        self.items: Any = None  # the contents, if it is a subclass of dict or list
        self.made_by: tuple[Record, int] | None = None  # the callee and the opcode, if kept


class Span:
    """A byte string, or a very long text, that was left in its file."""

    __slots__ = ("length", "start")

    def __init__(self, start: int, length: int) -> None:
        self.start, self.length = start, length


class FileRange(NamedTuple):
    """A stretch of a file. `read` takes a file offset and a length; `what` is for errors."""

    read: Callable[[int, int], bytes]
    start: int
    stop: int
    what: str


def described(value: object) -> str:
    """Return a few words for any value, without looking inside it."""
    if isinstance(value, Record):
        return value.name[:200].encode("ascii", "backslashreplace").decode()
    if isinstance(value, Span):
        return f"{value.length} bytes"
    if isinstance(value, tuple | list | dict):
        return f"a {type(value).__name__} of {len(value)}"
    return brief(value)


def is_a(value: object, *names: str) -> bool:
    """Tell whether a value is a record of one of these names, in whichever module."""
    return isinstance(value, Record) and value.name.rpartition(".")[2] in names


def fields(value: object, what: str) -> dict[Any, Any]:
    """Return an object's attributes, or a dict's entries."""
    if isinstance(value, Record):
        value = value.state if value.items is None else value.items
        if isinstance(value, tuple) and len(value) == 2:  # a __dict__, and the __slots__
            value = value[1] or value[0]
    if not isinstance(value, dict):
        raise CheckpointError(f"{what} should be a table of fields, and is {described(value)}")
    return value


def sequence(value: object, what: str, least: int = 0) -> list[Any] | tuple[Any, ...]:
    """Return a list or a tuple that has at least so many items."""
    if not isinstance(value, list | tuple) or len(value) < least:
        size = f" of at least {least}" if least else ""
        raise CheckpointError(f"{what} should be a list{size}, and is {described(value)}")
    return value


def count(value: object, what: str) -> int:
    """Return a whole number that can be a length or an offset."""
    if type(value) is not int or not 0 <= value < 2**62:
        raise CheckpointError(f"{what} should be a count, and is {described(value)}")
    return value


def counts(value: object, what: str) -> tuple[int, ...]:
    """Return a shape, or offsets or strides: a count for each dim."""
    if len(items := sequence(value, what)) > MAX_DIMS:
        raise CheckpointError(f"{what} has {len(items)} dims, past the limit of {MAX_DIMS}")
    return tuple([count(item, what) for item in items])


def text(value: object, what: str) -> str:
    """Return a string."""
    if not isinstance(value, str):
        raise CheckpointError(f"{what} should be text, and is {described(value)}")
    return value
