"""Run the members of a custom collective side by side on the emulator, one thread each."""

from __future__ import annotations

import functools
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from planner.backends.custom import run_custom
from planner.backends.interpreter import Calling
from planner.backends.numpy_arrays import Array
from planner.backends.transport import Messages
from planner.errors import PlanError


class Meeting:
    """One group's call. `sent` and `received` count the bytes that `group.exchange` moves."""

    def __init__(
        self,
        members: Mapping[int, Calling],
        function: Any,
        sent: Counter[int],
        received: Counter[int],
    ) -> None:
        self._members, self._function, self.sent, self.received = members, function, sent, received
        self._changed = threading.Condition()
        self._mail: dict[tuple[int, int], deque[Array]] = defaultdict(deque)
        # Each member that has not returned, and whom it waits for.
        self._running: dict[int, int | None] = dict.fromkeys(members)
        self._errors: list[BaseException] = []

    def run(self) -> None:
        """Return once all members have. The first exception in any of them is raised here."""
        for rank in self._members:
            threading.Thread(target=self._member, args=(rank,), daemon=True).start()
        with self._changed:
            self._changed.wait_for(lambda: self._errors or not self._running)
        if self._errors:
            raise self._errors[0]
        if stray := [pair for pair, queue in self._mail.items() if queue]:
            raise self._fault(f"rank {stray[0][1]} never received what rank {stray[0][0]} sent")

    def _fault(self, what: str) -> PlanError:
        call = next(iter(self._members.values())).call
        return PlanError(f"in the custom {call.kind} {call.custom!r}, {what}")

    def _member(self, rank: int) -> None:
        try:
            move = functools.partial(self._move, rank)
            run_custom(self._members[rank], rank, self._function, move)
        except BaseException as error:
            self._errors.append(error)
        with self._changed:
            del self._running[rank]
            self._changed.notify_all()

    def _stuck(self) -> bool:
        waits = self._running.items()
        return all(peer is not None and not self._mail[peer, rank] for rank, peer in waits)

    def _move(self, rank: int, sends: Messages, receives: Messages) -> None:
        with self._changed:
            for peer, array in sends:
                self._mail[rank, peer].append(array.copy())
                self.sent[rank] += array.nbytes
            self._changed.notify_all()
            for peer, array in receives:
                self._running[rank] = peer
                while not self._mail[peer, rank]:
                    if self._errors or self._stuck():
                        raise self._fault(f"rank {rank} waits for rank {peer}, which sends no more")
                    self._changed.wait()
                self._running[rank] = None
                message = self._mail[peer, rank].popleft()
                if message.nbytes != array.nbytes:
                    sizes = f"{message.nbytes} bytes to rank {rank}, which expects {array.nbytes}"
                    raise self._fault(f"rank {peer} sends {sizes}")
                array.view(np.uint8)[...] = message.view(np.uint8)
                self.received[rank] += array.nbytes
