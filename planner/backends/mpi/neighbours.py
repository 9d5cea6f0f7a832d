"""At the start of a run, the job's ranks on one host tell each other where their arrays lie.

Any rank may bring any array to any call, so this happens every time. To keep it quick, a rank
writes a *note* of its arrays' places into shared memory, and sends only a *receipt* of 32 bytes,
which says where the note is and has its digest. Receipts that were seen before need no more work.

A note is JSON: each shared buffer's start and length in the rank's region, and then the strides of
those that are not C-contiguous.

    [{"source": [0, 65536], "target": [65536, 65536]}, [["source", [4, 512]]]]
"""

from __future__ import annotations

import hashlib
import json
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from placements.ranks import ranks_text
from planner.backends.mpi.arena import Arena
from planner.backends.mpi.shared import SharedMemory
from planner.backends.mpi.wire import Wire
from planner.backends.numpy_arrays import Array
from planner.backends.part import keep
from planner.backends.transport import Memory
from planner.errors import PlanError
from planner.program.host import Host, SharedBuffers, remote_name
from planner.program.instructions import BYTE, Sizes
from planner.program.writer import PASSING_BUFFERS

KEPT_HOSTS = 16

_RECEIPT = struct.Struct("qq16s")  # the note's start, length and digest


class Note(NamedTuple):
    """What one rank shares in a run. Its blocks must be held until the run ends."""

    receipt: bytes
    text: Array | None  # the block that holds its JSON
    scratch: Memory  # the scratch buffers that other ranks may read, by name


NOTHING_SHARED = Note(bytes(_RECEIPT.size), None, {})


class HostMemory(NamedTuple):
    """Who shares which buffers in one run. If no rank shares anything, `host` is None."""

    host: Host | None
    memory: Memory  # the other ranks' buffers


class Neighbours:
    """One rank's exchange of receipts with the other ranks of its host, for one job."""

    def __init__(
        self, wire: Wire, shared: SharedMemory, arena: Arena, tag: int, ranks: Sequence[int]
    ) -> None:
        self._shared, self._arena, self._rank = shared, arena, wire.rank
        self.ranks = [rank for rank in arena.present() if rank in ranks]
        self._receipts = np.zeros((len(self.ranks), _RECEIPT.size), BYTE)
        slots = dict(zip(self.ranks, self._receipts))
        own = slots.pop(wire.rank)
        self._own_receipt = own.data
        self._swap = wire.mover(tag, [(rank, own) for rank in slots], list(slots.items()))
        self._by_receipts: dict[bytes, HostMemory] = {}

    def note(
        self, memory: Memory, strides: Mapping[str, Sizes | None], scratch: Mapping[str, int]
    ) -> Note:
        """Return the note for a rank's arrays, and for scratch buffers of these sizes.

        A rank with no shared array keeps its scratch to itself, and so does one that finds no room.
        What it does not share then travels in messages.
        """
        find = self._arena.find
        buffers = {name: memory[name] for name in strides if find(memory[name]) is not None}
        if not buffers:
            return NOTHING_SHARED
        try:
            names = [name for name in scratch if name not in PASSING_BUFFERS]
            blocks = {name: self._shared.scratch(name, scratch[name]) for name in names}
        except OSError:
            blocks = {}
        places = {name: (find(it), len(it)) for name, it in (buffers | blocks).items()}
        strided = [(name, steps) for name, steps in strides.items() if steps is not None]
        text = json.dumps([places, strided]).encode()
        try:
            posted = self._shared.note_block(text)
        except OSError:
            return NOTHING_SHARED
        digest = hashlib.blake2b(text, digest_size=16).digest()
        return Note(_RECEIPT.pack(find(posted), len(text), digest), posted, blocks)

    def swap(self, note: Note) -> bytes:
        """Say that this rank's sources are ready, and wait for the others. Return all receipts."""
        self._own_receipt[:] = note.receipt
        self._swap()
        return self._receipts.tobytes()

    def host_memory(self, receipts: bytes) -> HostMemory:
        """Return what the host shares, given the receipts from `swap`."""
        if (found := self._by_receipts.get(receipts)) is None:
            found = keep(self._by_receipts, receipts, self._read(receipts), KEPT_HOSTS)
        return found

    def _read(self, receipts: bytes) -> HostMemory:
        if not any(receipts):
            return HostMemory(None, {})
        read, shared_by, memory = self._arena.read, [], {}
        for rank, (start, length, _) in zip(self.ranks, _RECEIPT.iter_unpack(receipts)):
            text = read(rank, start, length).tobytes() if length else b"[{}, []]"
            self.check()  # a rank that gave up may have freed its note
            places, strides = json.loads(text)
            listed = tuple([(name, tuple(steps)) for name, steps in strides])
            shared_by.append((rank, SharedBuffers(frozenset(places), listed)))
            if rank != self._rank:
                for name, place in places.items():
                    memory[remote_name(rank, name)] = read(rank, *place)
        return HostMemory(Host(tuple(shared_by)), memory)

    def check(self) -> None:
        """Refuse what was read from a rank that stopped waiting for this one."""
        if (gone := self._arena.gave_up()) and (ranks := set(gone) & set(self.ranks)):
            raise PlanError(
                f"{ranks_text(ranks)} left the plan, after a timeout or an interrupt, while rank "
                f"{self._rank} was reading from shared memory; the result is not to be trusted"
            )
