"""Walk a pickle's opcodes, and build only containers, numbers, text and inert records.

Python's own unpickler can be kept from importing, but it reads every byte string into memory,
allocates whatever a length or a memo index claims, and hashes nested tuples without limit.
The opcodes are those that the `pickletools` module documents, for protocols 2 to 5.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

from planner.checkpoint.budget import Budget
from planner.checkpoint.errors import CheckpointError
from planner.checkpoint.formats.unpickling.values import STORED, FileRange, Record, Span, described

MAX_OPCODES = 2**27
MAX_MEMO = 2**26
MAX_OPEN_CONTAINERS = 1000
MAX_TEXT = 2**20  # longer text is left in the file, as byte strings are
MAX_NAME = 1000  # of a module or a class

_PER_OPCODE = 80  # bytes of memory: an empty dict and its place on the stack, or a memo entry
_WINDOW = 2**16
LOOKAHEAD = 2**12  # so many bytes past the current opcode are in the window, if the file has them

_U16, _I32, _U32, _F64 = (struct.Struct(form).unpack_from for form in ("<H", "<i", "<I", ">d"))
_CONSTANTS = {0x4E: None, 0x88: True, 0x89: False}
# Opcodes that are followed by a length and then data: the length's size, and whether it is text.
_SIZED = {0x8C: (1, True), 0x58: (4, True), 0x8D: (8, True), 0x55: (1, True), 0x54: (4, True)}
_SIZED |= {0x43: (1, False), 0x42: (4, False), 0x8E: (8, False), 0x96: (8, False)}
_DICTS = ("collections.OrderedDict", "collections.defaultdict")
_TUPLES = ("torch.Size", "builtins.tuple", "__builtin__.tuple")


class Malformed(Exception):
    """Says what is wrong with the current opcode."""


class Machine:
    """The state of reading one pickle.

    A subclass may take runs of opcodes at once in `after_build`, and then supplies the memo entries
    that it passed over in `recall`.
    """

    def __init__(self, region: FileRange, budget: Budget) -> None:
        self.region, self.budget = region, budget
        self.memo: dict[int, Any] = {}
        self.memoized = 0  # the index that the next MEMOIZE takes
        self.end = region.start  # where the last run ended
        self.references: list[Record] = []  # to data outside the pickle, in order
        self.opcodes = 0
        self.extra_bytes = 0  # of memory, beyond what each opcode is charged

    def after_build(self, window: bytes, at: int, base: int, stack: list[Any]) -> int:
        """Return where to go on after a BUILD. The window starts at byte `base` of the file."""
        return at

    def called(self, function: Any, args: Any, op: int) -> Any:
        """Return what stands for the result of a REDUCE or a NEWOBJ."""
        return _instead_of_calling(function, args)

    def recall(self, index: int) -> Any:
        """Return a memo entry that is not in `memo`."""
        raise Malformed(f"it refers to memo entry {index}, which it never made")

    def load(self) -> Any:
        """Return the value of the pickle that starts where the last one ended."""
        if self._read(self.end, 1) != b"\x80":
            raise CheckpointError(f"{self.region.what} is not a pickle of protocol 2 to 5")
        self.memo, self.memoized = {}, 0
        return self.run(self.end, self.region.stop)

    def _read(self, start: int, length: int) -> bytes:
        return self.region.read(start, max(min(length, self.region.stop - start), 0))

    def _check_size(self) -> None:
        what = self.region.what
        if self.opcodes > MAX_OPCODES or len(self.memo) > MAX_MEMO:
            raise CheckpointError(
                f"{what} is past the limit of {MAX_OPCODES} opcodes or {MAX_MEMO} memo entries"
            )
        self.budget.borrow(self.opcodes * _PER_OPCODE + self.extra_bytes, f"the pickle in {what}")

    def run(self, base: int, stop: int, until_build: int = 0) -> Any:
        """Follow opcodes from byte `base` to a STOP, or else through `until_build` BUILDs."""
        stack: list[Any] = []
        outer: list[list[Any]] = []  # the stacks below each open MARK
        memo, window, at, refill_at, opcodes = self.memo, b"", 0, 0, 0
        try:
            while True:  # the commonest opcodes come first
                if at >= refill_at:
                    self.opcodes += opcodes
                    self._check_size()
                    base, at, opcodes = base + at, 0, 0
                    window = self._read(base, min(_WINDOW + LOOKAHEAD, stop - base))
                    refill_at = _WINDOW
                op = window[at]
                at += 1
                opcodes += 1
                if op == 0x94:  # MEMOIZE
                    memo[self.memoized] = stack[-1]
                    self.memoized += 1
                elif op == 0x68 or op == 0x6A:  # BINGET, LONG_BINGET
                    index = window[at] if op == 0x68 else _U32(window, at)[0]
                    at += 1 if op == 0x68 else 4
                    stack.append(memo[index] if index in memo else self.recall(index))
                elif op == 0x72:  # LONG_BINPUT
                    memo[_U32(window, at)[0]] = stack[-1]
                    at += 4
                elif op == 0x4B:  # BININT1
                    stack.append(window[at])
                    at += 1
                elif op == 0x71:  # BINPUT
                    memo[window[at]] = stack[-1]
                    at += 1
                elif op == 0x28:  # MARK
                    if len(outer) == MAX_OPEN_CONTAINERS:
                        raise Malformed(f"it nests more than {MAX_OPEN_CONTAINERS} deep")
                    outer.append(stack)
                    stack = []
                elif op == 0x85:  # TUPLE1
                    stack[-1] = (stack[-1],)
                elif op == 0x86:  # TUPLE2
                    stack[-2:] = [(stack[-2], stack[-1])]
                elif op == 0x29:  # EMPTY_TUPLE
                    stack.append(())
                elif op == 0x52 or op == 0x81:  # REDUCE, NEWOBJ
                    args = stack.pop()
                    stack[-1] = self.called(stack[-1], args, op)
                elif op == 0x7D:  # EMPTY_DICT
                    stack.append({})
                elif op == 0x62:  # BUILD
                    state = stack.pop()
                    if type(stack[-1]) is Record:  # a dict's attributes are not its entries
                        stack[-1].state = state
                    if not until_build:
                        at = self.after_build(window, at, base, stack)
                    elif not (until_build := until_build - 1):
                        break
                elif op in _AFTER_MARK:
                    items, stack = stack, outer.pop()
                    _AFTER_MARK[op](stack, items)
                elif op in _CONSTANTS:
                    stack.append(_CONSTANTS[op])
                elif op == 0x4D:  # BININT2
                    stack.append(_U16(window, at)[0])
                    at += 2
                elif op == 0x2E:  # STOP
                    break
                else:
                    at = self._rarer(op, window, at, base, stack)
            self.opcodes += opcodes
            self.end = base + at
            return stack[-1]
        except (IndexError, struct.error):
            if base + at + 8 > self.region.stop and window[-1:] != b".":
                raise CheckpointError(
                    f"{self.region.what} is truncated: it ends inside its pickle"
                ) from None
            fault = "an opcode lacks its operands"
        except Malformed as error:
            fault = str(error)
        raise CheckpointError(f"{self.region.what} is damaged near byte {base + at}: {fault}")

    def _rarer(self, op: int, window: bytes, at: int, base: int, stack: list[Any]) -> int:
        """Follow one of the remaining opcodes, and return where the next one is."""
        if op in _SIZED:
            size, is_text = _SIZED[op]
            length = int.from_bytes(window[at : at + size], "little")
            at += size
            if base + at + length > self.region.stop:
                raise CheckpointError(
                    f"{self.region.what} is truncated: it ends at byte {self.region.stop}, in a "
                    f"string that runs to byte {base + at + length}"
                )
            if is_text and length <= MAX_TEXT:
                whole = at + length <= len(window)
                raw = window[at : at + length] if whole else self._read(base + at, length)
                stack.append(_decoded(raw))
                self.extra_bytes += length if raw.isascii() else 4 * length
            else:
                stack.append(Span(base + at, length))
            return at + length
        if op == 0x4A or op == 0x47:  # BININT, BINFLOAT
            stack.append((_I32 if op == 0x4A else _F64)(window, at)[0])
            return at + (4 if op == 0x4A else 8)
        if op == 0x8A:  # LONG1
            stop = at + 1 + window[at]
            stack.append(int.from_bytes(window[at + 1 : stop], "little", signed=True))
            return stop
        if op == 0x63:  # GLOBAL
            lines = window[at : at + LOOKAHEAD].split(b"\n", 2)
            stack.append(_named(_decoded(lines[0]), _decoded(lines[1])))
            return at + len(lines[0]) + len(lines[1]) + 2
        if op == 0x95:  # FRAME, which only helps a reader to buffer
            return at + 8
        if op == 0x80:  # PROTO
            if not 2 <= window[at] <= 5:
                raise Malformed(f"it has protocol {window[at]}, and only 2 to 5 are read")
            return at + 1
        if op == 0x87:  # TUPLE3
            stack[-3:] = [(stack[-3], stack[-2], stack[-1])]
        elif op == 0x5D or op == 0x8F:  # EMPTY_LIST, and EMPTY_SET, whose items are never hashed
            stack.append([] if op == 0x5D else Record("builtins.set", ()))
        elif op == 0x61:  # APPEND
            _append(stack, [stack.pop()])
        elif op == 0x73:  # SETITEM
            _set_items(stack, [stack.pop(-2), stack.pop()])
        elif op == 0x51:  # BINPERSID
            stack[-1] = Record(STORED, (stack[-1],))
            self.references.append(stack[-1])
        elif op == 0x93:  # STACK_GLOBAL
            stack[-2:] = [_named(stack[-2], stack[-1])]
            self.extra_bytes += 4 * len(stack[-1].name)
        elif op == 0x92:  # NEWOBJ_EX
            stack[-3:] = [_instead_of_calling(stack[-3], stack[-2])]
        elif op == 0x30:  # POP
            stack.pop()
        elif op != 0x98:  # READONLY_BUFFER
            raise Malformed(f"it has the opcode {op:#04x}, which no checkpoint uses")
        return at


def _decoded(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        raise Malformed("it has text that is not UTF-8") from None


def _named(module: object, name: object) -> Record:
    if type(module) is not str or type(name) is not str or len(module) + len(name) > MAX_NAME:
        raise Malformed(f"it names a class by {described(module)} and {described(name)}")
    return Record(f"{module}.{name}")


def _instead_of_calling(function: object, args: object) -> Any:
    """Return what stands for a call's result: a record, or a plain dict or tuple."""
    if type(function) is not Record or type(args) is not tuple:
        raise Malformed(f"it calls {described(function)} with {described(args)}")
    name = function.name
    if name in _TUPLES and len(args) == 1 and type(args[0]) is tuple:
        return args[0]
    if name in _DICTS and (not args or name == _DICTS[1]):
        return {}
    return Record(name, args)


def _contents(target: Any, kind: type) -> Any:
    """Return the list or the dict to which a value's items go."""
    if type(target) is Record:
        if target.items is None:
            target.items = kind()
        target = target.items
    if type(target) is not kind:
        raise Malformed(f"it treats {described(target)} as a {kind.__name__}")
    return target


def _append(stack: list[Any], items: list[Any]) -> None:
    _contents(stack[-1], list).extend(items)


def _set_items(stack: list[Any], items: list[Any]) -> None:
    table = _contents(stack[-1], dict)
    for at in range(0, len(items), 2):
        key = items[at]
        kind = type(key)
        # A tuple's hash can take forever, and tuples and long integers can be made to collide.
        if kind is not str and (kind in (tuple, list, dict) or (kind is int and abs(key) >= 2**60)):
            key = Record(f"builtins.{kind.__name__}", (key,))
        table[key] = items[at + 1]


# What each opcode does with the items since the last MARK.
_AFTER_MARK: dict[int, Callable[[list[Any], list[Any]], None]] = {
    0x75: _set_items,  # SETITEMS
    0x65: _append,  # APPENDS
    0x90: _append,  # ADDITEMS
    0x74: lambda stack, items: stack.append(tuple(items)),  # TUPLE
    0x91: lambda stack, items: stack.append(Record("builtins.frozenset", (items,))),  # FROZENSET
    0x31: lambda stack, items: None,  # POP_MARK
}
