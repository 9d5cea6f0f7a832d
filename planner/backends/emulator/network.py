"""Carry the messages and collectives of emulated ranks, by the rules of MPI."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from placements.ranks import ranks_text
from planner.backends.emulator.threads import Meeting
from planner.backends.interpreter import Batch, Calling, Traffic
from planner.backends.numpy_arrays import Array
from planner.program.instructions import Slots

_NOTHING = np.empty(0)


class Network:
    """Runs each rank until it must wait, and wakes it when its messages have met their partners.

    A message is copied only once both ends have posted it, and a collective only once all members
    have. So a program that would deadlock on MPI, or touch a buffer too early, fails here too.
    """

    def __init__(self, steps: int, functions: Mapping[str, Any]) -> None:
        self.sent: list[Counter[int]] = [Counter() for _ in range(steps)]
        self.received: list[Counter[int]] = [Counter() for _ in range(steps)]
        self._functions = functions
        self._ready: deque[int] = deque()
        self._unmet: dict[int, int] = {}  # the number of messages that each rank waits for
        self._posted: dict[tuple[int, int, bool], list[Array]] = {}  # (sender, receiver, is a send)
        self._arrived: dict[tuple[int, ...], dict[int, Calling]] = {}

    def run(self, programs: dict[int, Iterator[Traffic]]) -> None:
        """Run every rank's program to its end."""
        self._ready.extend(programs)
        while self._ready:
            rank = self._ready.popleft()
            match traffic := next(programs[rank], None):
                case Batch():
                    self._post(rank, traffic)
                case Calling():
                    self._arrive(rank, traffic)
                case None:
                    del programs[rank]
        if programs:
            raise AssertionError(f"{ranks_text(programs)} would wait for ever")

    def _post(self, rank: int, batch: Batch) -> None:
        self._unmet[rank] = len(batch.sends) + len(batch.receives)
        for sending, messages in ((True, batch.sends), (False, batch.receives)):
            for peer, data in messages:
                sender, receiver = (rank, peer) if sending else (peer, rank)
                if not (queue := self._posted.get((sender, receiver, not sending))):
                    self._posted.setdefault((sender, receiver, sending), []).append(data)
                    continue
                other = queue.pop(0)
                if not queue:
                    del self._posted[sender, receiver, not sending]
                self._carry(
                    batch.step, sender, receiver, *((data, other) if sending else (other, data))
                )
                for end in (rank, peer):
                    self._unmet[end] -= 1
                    if not self._unmet[end]:
                        self._ready.append(end)

    def _carry(self, step: int, sender: int, receiver: int, data: Array, place: Array) -> None:
        if data.shape != place.shape:
            raise AssertionError(f"ranks {sender} and {receiver} disagree on a message")
        place[...] = data
        if sender != receiver and data.size:
            self.sent[step][sender] += data.nbytes
            self.received[step][receiver] += data.nbytes

    def _arrive(self, rank: int, calling: Calling) -> None:
        step, kind, ranks, *_, custom = calling.call
        members = self._arrived.setdefault(ranks, {})
        members[rank] = calling
        if len(members) < len(ranks):
            return
        del self._arrived[ranks]
        if any(other.call[:2] != (step, kind) for other in members.values()):
            raise AssertionError(f"{ranks_text(ranks)} disagree on a collective")
        if custom is not None:
            Meeting(members, self._functions[custom], self.sent[step], self.received[step]).run()
        else:  # an all_to_all or an all_gather: the emulator never asks for a library's reductions
            places = {
                rank: _slots(members[rank].receive, members[rank].call.received, ranks)
                for rank in ranks
            }
            for sender, (call, send, _) in members.items():
                for receiver, data in _slots(send, call.sent, ranks).items():
                    self._carry(
                        step, sender, receiver, data, places[receiver].pop(sender, _NOTHING)
                    )
            if any(places.values()):
                raise AssertionError(f"{ranks_text(ranks)} disagree on a collective")
        self._ready.extend(ranks)


def _slots(array: Array, slots: Slots | None, ranks: tuple[int, ...]) -> dict[int, Array]:
    """Return the part of an array that is for each rank, or from it, unless that is empty."""
    if slots is None:
        return dict.fromkeys(ranks if array.size else (), array)
    return {rank: array[at : at + count] for rank, at, count in zip(ranks, *slots) if count}
