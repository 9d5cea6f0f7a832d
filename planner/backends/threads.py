"""Run the members of a custom collective side by side on the emulator, one thread each."""

from __future__ import annotations

import functools
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from planner.backends.custom import Messages, run_custom
from planner.backends.local import Array
from planner.errors import PlanError
from planner.steps.step import Step


class Meeting:
    """One custom step. `sent` and `received` count the bytes that pass through `group.exchange`."""

    def __init__(self, step: Step, function: Any) -> None:
        self._step, self._function = step, function
        self.sent: Counter[int] = Counter()
        self.received: Counter[int] = Counter()
        self._changed = threading.Condition()
        self._mail: dict[tuple[int, int], deque[Array]] = defaultdict(deque)
        self._running: dict[int, int | None] = {}  # each member, and whom it waits for
        self._errors: list[BaseException] = []

    def run(self, shards: Mapping[int, Array]) -> dict[int, Array]:
        """Return every rank's result. The first exception in any member is raised here."""
        results: dict[int, Array] = {}
        for group in self._step.groups():
            self._running = dict.fromkeys(group)
            for rank in group:
                arguments = (rank, shards[rank], results)
                threading.Thread(target=self._member, args=arguments, daemon=True).start()
            with self._changed:
                self._changed.wait_for(lambda: self._errors or not self._running)
            if self._errors:
                raise self._errors[0]
        if stray := [pair for pair, queue in self._mail.items() if queue]:
            raise self._fault(f"rank {stray[0][1]} never received what rank {stray[0][0]} sent")
        return results

    def _fault(self, what: str) -> PlanError:
        return PlanError(f"in the custom {self._step.kind} {self._step.custom!r}, {what}")

    def _member(self, rank: int, shard: Array, results: dict[int, Array]) -> None:
        empty = functools.partial(np.empty, dtype=shard.dtype)
        try:
            move = functools.partial(self._move, rank)
            results[rank] = run_custom(self._step, rank, shard, self._function, empty, move)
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
