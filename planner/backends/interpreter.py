"""Run a rank's program on any kind of array. Every backend, the emulator too, runs it through this.

A program is compiled once, so that a run does no index work. The rounds of a plan mostly differ
only in where their views start. So each instruction becomes an operation that takes its offsets
from a list: equal operations are stored once, and a round adds just one number for each view.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from planner.backends.gathering import gatherer
from planner.backends.transport import Arrays, Memory, Messages
from planner.program.instructions import (
    Buffer,
    Call,
    Collective,
    Communicate,
    Copy,
    Fill,
    Gather,
    Instruction,
    Reduce,
    Round,
    View,
)

SCRATCH = "scratch"  # the name of the one block that holds all of a round's scratch buffers
MAX_STORED_ROUNDS = 4096  # with more, each round is compiled as it runs
MAX_LISTED_OPERATIONS = 4096  # a longer program keeps no instructions for replay.py


@dataclass(slots=True)  # quicker to make than a NamedTuple, which shows in a small plan
class Batch:
    """Messages of bytes, for the backend to start together and wait for."""

    step: int
    sends: Messages
    receives: Messages


class Calling(NamedTuple):
    """A collective and its two arrays, for the backend to do."""

    call: Call
    send: Any
    receive: Any


Traffic = Batch | Calling
Offset = Callable[[], int]  # gives the offset of each view in turn
Operation = Callable[[Memory, Offset], Traffic | None]


class Program:
    """One rank's compiled program. `rounds` lowers it, and is called again if it is not stored."""

    def __init__(self, rounds: Callable[[], Iterator[Round]], arrays: Arrays) -> None:
        self._lower, self._arrays = rounds, arrays
        self.scratch_bytes: int | None = None  # None if it needs none
        self.buffer_bytes: dict[str, int] = {}  # the most that each buffer in the scratch takes
        self._offsets = array("q")
        stored: list[tuple[Operation, ...]] | None = []
        seen: dict[tuple[Operation, ...], tuple[Operation, ...]] = {}  # equal rounds share a tuple
        compiler = _Compiler(arrays, self._offsets)
        for one in rounds():
            if one.scratch:
                self.scratch_bytes = max(_laid_out(one)[1], self.scratch_bytes or 0)
            for (name, _), nbytes in one.scratch.items():
                self.buffer_bytes[name] = max(nbytes, self.buffer_bytes.get(name, 0))
            if stored is not None and len(stored) < MAX_STORED_ROUNDS:
                operations = compiler.operations(one)
                stored.append(seen.setdefault(operations, operations))
            else:
                stored = None
                del self._offsets[:]
        self._rounds = stored
        self._instructions: dict[Operation, Instruction] | None = None  # for `listed`
        if stored is not None and sum(map(len, stored)) <= MAX_LISTED_OPERATIONS:
            self._instructions = {made: _outline(key[1]) for key, made in compiler.made.items()}

    def listed(self) -> tuple[list[tuple[Instruction, Operation]], Offset] | None:
        """Return a short program's instructions with their operations, and the offsets to come.

        A longer program gives None.
        """
        if self._rounds is None or (instructions := self._instructions) is None:
            return None
        pairs = [(instructions[it], it) for operations in self._rounds for it in operations]
        return pairs, iter(self._offsets).__next__

    def run(self, memory: Memory) -> Iterator[Traffic]:
        """Do the local instructions, and yield the others for the caller to finish in turn."""
        if self._rounds is not None:
            offset = iter(self._offsets).__next__
            for operations in self._rounds:
                for operation in operations:
                    if (traffic := operation(memory, offset)) is not None:
                        yield traffic
            return
        for one in self._lower():
            offsets = array("q")
            operations = _Compiler(self._arrays, offsets).operations(one)
            offset = iter(offsets).__next__
            yield from filter(None, (operation(memory, offset) for operation in operations))


def _outline(instruction: Instruction) -> Instruction:
    """Leave out a Gather's lists, which are long, and which its operation has as arrays."""
    return Gather(instruction.views, (), ()) if isinstance(instruction, Gather) else instruction


def _laid_out(one: Round) -> tuple[dict[str, int], int]:
    """Return where each scratch buffer of a round starts in the block, and where the last ends."""
    starts, end = {}, 0
    for (name, dtype), nbytes in one.scratch.items():
        starts[name] = end + -end % dtype.itemsize
        end = starts[name] + nbytes
    return starts, end


class _Compiler:
    """Turns instructions into operations, and lists their offsets in the order of use."""

    def __init__(self, arrays: Arrays, offsets: array[int]) -> None:
        self._arrays, self._offsets = arrays, offsets
        self._starts: dict[str, int] = {}
        self.made: dict[tuple[type, Instruction], Operation] = {}

    def operations(self, one: Round) -> tuple[Operation, ...]:
        self._starts, _ = _laid_out(one)
        found = []
        for instruction in one.instructions:
            key = type(instruction), self._without_offsets(instruction)
            if (operation := self.made.get(key)) is None:
                operation = self.made[key] = _operation(key[1], self._arrays)
            found.append(operation)
        return tuple(found)

    def _without_offsets(self, instruction: Instruction) -> Instruction:
        box = self._box
        match instruction:
            case Copy(out, source):
                return Copy(box(out), box(source))
            case Gather(views, columns, picks):
                return Gather((*map(box, views),), columns, picks)
            case Fill(out, value):
                return Fill(box(out), value)
            case Reduce(out, operands, op, divisor, wide):
                return Reduce(box(out), (*map(box, operands),), op, divisor, wide and box(wide))
            case Communicate(step, sends, receives):
                both = [tuple([(peer, box(v)) for peer, v in side]) for side in (sends, receives)]
                return Communicate(step, *both)
            case Collective(call, send, receive):
                return Collective(call, box(send), box(receive))

    def _box(self, view: View) -> View:
        """Note a view's offset, and return the rest of it."""
        buffer, offset, shape, strides = view
        if (start := self._starts.get(buffer.name)) is not None:
            buffer, offset = Buffer(SCRATCH, buffer.dtype), offset + start
        self._offsets.append(offset)
        return View(buffer, 0, shape, strides)


def _operation(instruction: Instruction, arrays: Arrays) -> Operation:
    match instruction:
        case Copy():
            copy = arrays.copier(instruction)
            return lambda memory, offset: copy(memory, offset(), offset())
        case Gather():
            return gatherer(instruction)
        case Fill(out, value):
            view = arrays.viewer(out)
            return lambda memory, offset: arrays.fill(view(memory, offset()), value)
        case Reduce():
            return _reducing(instruction, arrays)
        case Communicate():
            return _communicating(instruction, arrays)
        case Collective(call, send, receive):
            sent, received = arrays.viewer(send), arrays.viewer(receive)
            return lambda memory, at: Calling(call, sent(memory, at()), received(memory, at()))


def _reducing(instruction: Reduce, arrays: Arrays) -> Operation:
    out, operands, op, divisor, wide = instruction
    viewers = [arrays.viewer(view) for view in (out, *operands, wide) if view is not None]

    def operation(memory: Memory, offset: Offset) -> None:
        result, *addends = [viewer(memory, offset()) for viewer in viewers]
        work = None if wide is None else addends.pop()
        arrays.reduce(result, addends, op, divisor, work)

    return operation


def _communicating(instruction: Communicate, arrays: Arrays) -> Operation:
    step = instruction.step
    sends, receives = (
        [(peer, arrays.bytes_viewer(view)) for peer, view in side] for side in instruction[1:]
    )

    def operation(memory: Memory, offset: Offset) -> Batch:
        outgoing, incoming = [], []
        for peer, viewer in sends:
            outgoing.append((peer, viewer(memory, offset())))
        for peer, viewer in receives:
            incoming.append((peer, viewer(memory, offset())))
        return Batch(step, outgoing, incoming)

    return operation
