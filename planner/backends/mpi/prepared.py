"""What MPI adds to "check, agree, run": shared memory, and a short cut for arrays seen before."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from planner.backends.interpreter import SCRATCH, Program
from planner.backends.mpi import style
from planner.backends.mpi.arena import Arena
from planner.backends.mpi.channel import MPIChannel
from planner.backends.mpi.neighbours import NOTHING_SHARED, Neighbours, Note
from planner.backends.numpy_arrays import address_of, bytes_at
from planner.backends.part import Bound, keep
from planner.backends.replay import Action, actions
from planner.backends.running import Prepared, carry_out
from planner.backends.transport import Channel

KEPT_PAIRS = 16  # of a caller's input and out
KEPT_REPLAYS = 4  # for one pair, as other ranks may bring other arrays to go with it


@dataclass(slots=True)
class _SeenPair:
    """An input and an out that passed the checks, and the calls that run the plan on them."""

    local: weakref.ref[Any]
    out: weakref.ref[Any]
    state: tuple[Any, ...]  # all that the checks found and that can change, as in `a.shape = ...`
    arena: Arena | None
    # The rest is filled in when the pair comes a second time. `bound` has views by address, which
    # do not keep the caller's arrays alive.
    bound: Bound | None = None
    column_major: bool | None = None
    neighbours: Neighbours | None = None
    note: Note = NOTHING_SHARED
    replays: dict[bytes, list[Action]] = field(default_factory=dict)  # by the host's receipts


def _state(local: Any, out: Any) -> tuple[Any, ...]:
    return local.shape, local.strides, local.dtype, out.shape, out.strides, out.dtype, out.flags.num


class MPIPrepared(Prepared):
    """Arrays that come a second time skip the checks, and replay a list of ready calls.

        first call     checked and run by `Prepared`; the pair of arrays is remembered
        second call    the list of calls is made for them, and run
        later calls    that list is run, unless a neighbour has brought other shared arrays

    That sends just what `Prepared` does, so one rank may replay while another does not.
    """

    _channel: MPIChannel | None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._pairs: dict[tuple[int, int], _SeenPair] = {}
        self._note = NOTHING_SHARED  # the last one, which holds the shared scratch

    def __call__(self, local: Any, *, out: Any = None) -> Any:
        pair, channel = self._pairs.get((id(local), id(out))), self._channel
        if (
            pair is None
            or channel is None
            or channel.wire.unusable
            or pair.local() is not local
            or pair.out() is not out
            or pair.arena is not channel.shared.arena
            or pair.state != _state(local, out)
        ):
            result = super().__call__(local, out=out)
            if type(local) is type(out) is np.ndarray:
                self._remember(local, out)
            return result
        if self._always_agrees or self._must_vote:
            self._vote(channel, self._wishes_columns(pair.bound or self._part.bind(local, out)))
        try:
            if pair.column_major is not self._column_major:
                self._set_up(channel, pair, self._part.bind(local, out))
            receipts = b"" if pair.neighbours is None else pair.neighbours.swap(pair.note)
            replay = pair.replays.get(receipts) or self._new_replay(channel, pair, receipts)
            for action in replay:
                action()
        except BaseException:
            channel.abandon(local, out)
            raise
        return out

    def _remember(self, local: Any, out: Any) -> None:
        if self._job.can_replay and all(self._part.ports):
            assert self._channel is not None
            references = weakref.ref(local), weakref.ref(out)
            pair = _SeenPair(*references, _state(local, out), self._channel.shared.arena)
            keep(self._pairs, (id(local), id(out)), pair, KEPT_PAIRS)

    def _set_up(self, channel: MPIChannel, pair: _SeenPair, bound: Bound) -> None:
        """Make ready all that does not depend on the other ranks' arrays."""
        pair.column_major, pair.replays = self._column_major, {}
        pair.neighbours = self._neighbours()
        if pair.neighbours is not None:
            program = self._ready_program(channel, bound.strides, self._column_major, None)
            pair.note = self._post_note(pair.neighbours, program, bound)
        memory = {name: bytes_at(address_of(own), len(own)) for name, own in bound.memory.items()}
        pair.bound = Bound(memory, bound.strides, [], None)

    def _new_replay(self, channel: MPIChannel, pair: _SeenPair, receipts: bytes) -> list[Action]:
        """Return the calls for a pair, given what the other ranks of the host have brought."""
        bound, neighbours = pair.bound, pair.neighbours
        assert bound is not None
        host, theirs = (None, {}) if neighbours is None else neighbours.host_memory(receipts)
        program = self._ready_program(channel, bound.strides, self._column_major, None, host)
        memory = {**bound.memory, **pair.note.scratch, **theirs, SCRATCH: self._scratch}
        found = actions(program, memory, channel.carrier, self._job.shared_bytes)
        if found is None:  # the program is too long to list, so the interpreter runs it
            found = [partial(carry_out, channel, program, memory)]
        if neighbours is not None and host is not None:
            found.append(neighbours.check)
        return keep(pair.replays, receipts, found, KEPT_REPLAYS)

    def _neighbours(self) -> Neighbours | None:
        """Return the job's ranks on this host, if they are to look for shared arrays."""
        assert self._channel is not None
        is_large = self._job.shared_bytes >= style.LEAST_SHARED_BYTES
        return self._channel.neighbours() if is_large else None

    def _post_note(self, neighbours: Neighbours, program: Program, bound: Bound) -> Note:
        """Write down where this rank's shared arrays lie, for its neighbours to read."""
        strides = dict(zip(self._part.names, bound.strides))
        self._note = neighbours.note(bound.memory, strides, program.buffer_bytes)
        return self._note

    def _run(self, channel: Channel, program: Program, bound: Bound) -> None:
        """`program` uses messages alone. If the host shares arrays, run one that reads those."""
        if (neighbours := self._neighbours()) is None:
            super()._run(channel, program, bound)
            return
        note = self._post_note(neighbours, program, bound)
        host, theirs = neighbours.host_memory(neighbours.swap(note))
        program = self._ready_program(channel, bound.strides, self._column_major, None, host)
        bound.memory.update(note.scratch)
        bound.memory.update(theirs)
        super()._run(channel, program, bound)
        if host is not None:
            neighbours.check()
