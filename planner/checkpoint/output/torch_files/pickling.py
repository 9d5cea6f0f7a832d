"""Write values as a pickle of protocol 2, with no class at hand.

Python's pickler has to import whatever it names. Here a class or a call is a `Record`: one that we
made, or one that was read from a trainer's file and is copied without being understood or run.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import cache
from typing import Any

from planner.checkpoint.errors import CheckpointError
from planner.checkpoint.formats.unpickling.exact import Size
from planner.checkpoint.formats.unpickling.values import STORED, Record, Span, described
from planner.errors import PlanError

_REDUCE, _NEW_OBJECT = 0x52, 0x81
_CONSTANTS = {None: b"N", True: b"\x88", False: b"\x89"}
_SHORT_TUPLES = (b")", b"\x85", b"\x86", b"\x87")


@cache
def named(name: str) -> Record:
    """Return a class, a function or a constant, by its dotted name."""
    return Record(name)


def call(name: str, *args: Any) -> Record:
    """Return what is loaded as `name(*args)`."""
    return Record(name, args)


def instance(name: str, state: Any) -> Record:
    """Return an object of the class `name`. Its state is usually a dict of its attributes."""
    record = Record(name, ())
    record.made_by, record.state = (named(name), _NEW_OBJECT), state
    return record


def ordered(items: dict[Any, Any]) -> Record:
    """Return an OrderedDict."""
    record = call("collections.OrderedDict")
    record.items = items
    return record


def pickled(value: Any, outside: Callable[[Any], Any] | None = None) -> bytes:
    """Return the pickle of a value.

    `outside` is given whatever is not in the value itself. For a `Span`, it returns the bytes of
    that text. For a reference to stored data, or any other object, it returns the persistent id.
    """
    pickler = _Pickler(outside)
    try:
        pickler.add(value)
    except RecursionError:
        raise CheckpointError("a saved object is nested too deeply to be copied") from None
    return bytes(pickler.out + b".")


class _Pickler:
    def __init__(self, outside: Callable[[Any], Any] | None) -> None:
        self.out, self._outside = bytearray(b"\x80\x02"), outside
        # By a text, or by the id of an object: the opcode that fetches it. The object is kept too,
        # so that no other can take its id.
        self._memo: dict[object, tuple[bytes, object]] = {}

    def add(self, value: Any) -> None:
        kind = type(value)
        if value is None or kind is bool:
            self.out += _CONSTANTS[value]
        elif kind is int:
            self.out += _integer(value)
        elif kind is float:
            self.out += b"G" + struct.pack(">d", value)
        elif known := self._memo.get(value if kind is str else id(value)):
            self.out += known[0]
        elif kind is str:
            self._text(value.encode())
            self._remember(value, value)
        elif kind is Size:
            self.add(call("torch.Size", tuple(value)))
        elif kind is tuple:
            self._tuple(value)
        elif kind is list or kind is dict:
            self.out += b"]" if kind is list else b"}"
            self._remember(id(value), value)
            self._items(value)
        elif kind is Record and value.name != STORED:
            self._record(value)
        elif self._outside is None:
            raise PlanError(f"{described(value)} cannot be written to a pickle")
        elif kind is Span:
            self._text(self._outside(value))
            self._remember(id(value), value)
        else:
            self.add(self._outside(value))
            self.out += b"Q"

    def _remember(self, key: object, value: object) -> None:
        number = len(self._memo)
        index = bytes([number]) if number < 256 else struct.pack("<I", number)
        put, get = (b"q", b"h") if number < 256 else (b"r", b"j")
        self.out += put + index
        self._memo[key] = get + index, value

    def _text(self, raw: bytes) -> None:
        self.out += b"X" + struct.pack("<I", len(raw)) + raw

    def _check_is_new(self, value: object) -> None:
        if id(value) in self._memo:
            raise PlanError("a saved object is made from itself, and cannot be copied")

    def _tuple(self, items: tuple[Any, ...]) -> None:
        is_short = len(items) < len(_SHORT_TUPLES)
        if not is_short:
            self.out += b"("
        for item in items:
            self.add(item)
        self.out += _SHORT_TUPLES[len(items)] if is_short else b"t"
        # Shared tuples must stay shared, or a few bytes of them could swell without limit.
        if len(items) > 16 or any(type(item) is tuple for item in items):
            self._check_is_new(items)
            self._remember(id(items), items)

    def _items(self, items: list[Any] | dict[Any, Any] | None) -> None:
        if not items:
            return
        self.out += b"("
        for item in items:
            self.add(item)
            if isinstance(items, dict):
                self.add(items[item])
        self.out += b"u" if isinstance(items, dict) else b"e"

    def _record(self, record: Record) -> None:
        if record.args is None:
            module, _, name = record.name.rpartition(".")
            self.out += f"c{module}\n{name}\n".encode()
        else:
            function, op = record.made_by or (named(record.name), _REDUCE)
            self.add(function)
            self.add(record.args)
            self.out.append(op)
            self._check_is_new(record)
        self._remember(id(record), record)
        self._items(record.items)
        if record.state is not None:
            self.add(record.state)
            self.out += b"b"


def _integer(value: int) -> bytes:
    if 0 <= value < 2**8:
        return b"K" + bytes([value])
    if -(2**31) <= value < 2**31:
        return b"J" + struct.pack("<i", value)
    raw = value.to_bytes(
        (value if value > 0 else ~value).bit_length() // 8 + 1, "little", signed=True
    )
    return b"\x8a" + bytes([len(raw)]) + raw
