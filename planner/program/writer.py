"""Write the instructions of one round, and keep count of the scratch that they use."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from placements.reductions import working_dtype
from placements.regions import Region, region_size
from planner.program.gathers import Move, with_gathers
from planner.program.instructions import (
    Buffer,
    Communicate,
    Copy,
    Fill,
    Instruction,
    Reduce,
    Round,
    View,
)
from planner.program.views import Holder, aligned, row_major

Messages = Sequence[tuple[int, View]]  # (peer rank, a flat view)

# Scratch that holds nothing from one step to the next, so that no other rank has cause to read it.
PASSING_BUFFERS = ("staging", "wide")


class Writer:
    """One round of one rank's program, for a tensor that travels as `dtype`."""

    def __init__(self, rank: int, dtype: np.dtype[Any]) -> None:
        self.rank, self.dtype = rank, dtype
        self.round = Round([], {})
        self.staging = Buffer("staging", dtype)
        self.staged = 0  # bytes of staging in use; set it back to reuse those above

    def add(self, instruction: Instruction) -> None:
        """Append an instruction."""
        self.round.instructions.append(instruction)

    def reserve(self, buffer: Buffer, nbytes: int) -> None:
        """Make sure that a scratch buffer has at least this many bytes."""
        self.round.scratch[buffer] = max(nbytes, self.round.scratch.get(buffer, 0))

    def scratch(self, name: str, region: Region) -> Holder:
        """Return a holder for a region at the start of the scratch buffer of this name."""
        buffer = Buffer(name, self.dtype)
        self.reserve(buffer, region_size(region) * self.dtype.itemsize)
        return Holder.packed(buffer, region)

    def stage(self, count: int) -> View:
        """Return the next `count` elements of staging, where messages are packed and unpacked."""
        view = View.flat(self.staging, self.staged, count)
        self.staged += view.nbytes
        self.reserve(self.staging, self.staged)
        return view

    def staged_since(self, mark: int) -> View:
        """Return all the staging that was handed out since `staged` was `mark`."""
        return View.flat(self.staging, mark, (self.staged - mark) // self.dtype.itemsize)

    def stage_piece(self, piece: Region) -> tuple[Holder, View]:
        """Return room in staging for a piece, both in its own shape and flat."""
        flat = self.stage(region_size(piece))
        return Holder.packed(flat.buffer, piece, flat.offset), flat

    def copy(self, piece: Region, out: Holder, source: Holder) -> None:
        """Copy a piece, unless it is in its place already."""
        if out is not source and region_size(piece):
            for there, here in aligned(piece, [out, source]):
                if there != here:
                    self.add(Copy(there, here))

    def copy_all(self, moves: Sequence[Move], idle: View | None) -> None:
        """Pack or unpack several pieces. If there is `idle` scratch, Gathers may do that."""
        for task in moves if idle is None else with_gathers(moves, idle):
            if isinstance(task, Move):
                self.copy(*task)
            else:
                self.add(task)

    def fill(self, piece: Region, out: Holder, value: complex) -> None:
        """Set every element of a piece."""
        for [view] in aligned(piece, [out]):
            self.add(Fill(view, value))

    def reduce(
        self, piece: Region, out: Holder, addends: Sequence[Holder], op: str, count: int
    ) -> None:
        """Combine addends in order. An `avg` divides by `count`."""
        for result, *operands in aligned(piece, [out, *addends]):
            wide = None
            if (work := working_dtype(self.dtype)) != self.dtype:
                wide = View(Buffer("wide", work), 0, result.shape, row_major(result.shape, 4))
                self.reserve(wide.buffer, wide.nbytes)
            self.add(Reduce(result, tuple(operands), op, count if op == "avg" else 1, wide))

    def signals(self, peers: Iterable[int]) -> Messages:
        """Return a message of no bytes for each of these ranks. See host.py."""
        return [(peer, self.stage(0)) for peer in sorted(set(peers))]

    def communicate(self, step: int, sends: Messages, receives: Messages) -> None:
        """Add a batch. Each rank starts with the next one up, so they do not all queue for one."""
        if sends or receives:
            first, second = (
                tuple(sorted(messages, key=lambda item: (item[0] < self.rank, item[0])))
                for messages in (sends, receives)
            )
            self.add(Communicate(step, first, second))
