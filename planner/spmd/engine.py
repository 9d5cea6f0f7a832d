"""Run one rank's calls. Each is a generator that yields what it must wait for."""

from __future__ import annotations

import itertools
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from placements import PlacementError
from placements.ranks import ranks_text
from planner.backends.numpy_arrays import Array
from planner.errors import PlanError
from planner.spmd.buffers import overlap
from planner.spmd.errors import DeadlockError
from planner.spmd.transport import Message, Transport

_PACKAGE = os.path.dirname(__file__) + os.sep
_BACKGROUND_PAUSES = (0.0001, 0.005)  # seconds: while messages flow, and at most
_abandoned: list[object] = []  # messages cut short, whose memory a backend may still write to


class NoteFrom(NamedTuple):
    """Wait for a note, which becomes the value of the yield."""

    peer: int
    key: Hashable


class Moving(NamedTuple):
    """Wait for messages."""

    finished: Callable[[], bool]
    peers: list[int]


Work = Generator[NoteFrom | Moving, Any, Any]


def call_site() -> str:
    """Return the file and line from which this package was called."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition(os.sep)[2]}:{frame.f_lineno}"


class Job(NamedTuple):
    """A call as the engine sees it. Jobs of one lane run one at a time, in order."""

    lane: Hashable
    work: Work
    describe: Callable[[], str]
    timeout: float
    reads: Sequence[Array]
    writes: Sequence[Array]


class Task:
    """A call that may still be under way. Leave its arrays alone until it has completed."""

    def __init__(self) -> None:
        self._engine: Engine | None = None
        self._job: Job | None = None  # dropped at the end, and the caller's arrays with it
        self._after: list[Task] = []
        self._need: NoteFrom | Moving | None = None
        self._error: BaseException | None = None
        self._result: Any = None

    def wait(self) -> bool:
        """Return True once the call has completed, or raise its error."""
        if self._engine is not None:
            self._engine.wait(self)
            self._engine.unreported.pop(self, None)
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        """Tell, without waiting, whether the call has completed. A failed call raises."""
        if self._engine is not None and self._job is not None:
            self._engine.advance()
        return self._job is None and self.wait()

    def __repr__(self) -> str:
        return f"<Task {'ended' if (job := self._job) is None else job.describe()}>"


class Engine:
    """Advances all of a rank's tasks together, so they can be waited for in any order."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.unreported: dict[Task, None] = {}  # failed, and not yet waited for
        self._lanes: dict[Hashable, deque[Task]] = {}
        self._lock = threading.RLock()
        self._helper: threading.Thread | None = None
        self._broken: str | None = None
        self._free_tags: list[int] = []
        self._new_tags = itertools.count(1)

    def take_tag(self) -> int:
        """Return a tag on which no other running call of this rank receives."""
        return self._free_tags.pop() if self._free_tags else next(self._new_tags)

    def return_tag(self, tag: int) -> None:
        """Let a later call use a tag."""
        self._free_tags.append(tag)

    def move(self, sends: Sequence[Message], receives: Sequence[Message]) -> Work:
        """Send and receive C-contiguous arrays, in parts as large as the backend allows."""
        outgoing, incoming = self._parts(sends), self._parts(receives)
        if outgoing or incoming:
            peers = [message[0] for message in incoming or outgoing]
            yield Moving(self.transport.start(outgoing, incoming), peers)

    def _parts(self, messages: Sequence[Message]) -> list[Message]:
        limit, parts = self.transport.max_message_bytes, []
        for peer, tag, array in messages:
            if array.size:
                data = array.reshape(-1).view(np.uint8)
                for at in range(0, len(data), limit):
                    parts.append((peer, tag, data[at : at + limit]))
        return parts

    def submit(self, job: Job, *, sync: bool) -> Task:
        """Start a job; with `sync`, also wait for it."""
        task = Task()
        task._engine, task._job = self, job
        with self._lock:
            if self._broken is not None:
                raise PlanError(f"this rank cannot communicate any more, after {self._broken}")
            for lane, tasks in self._lanes.items():
                if lane != job.lane:
                    task._after += [other for other in tasks if _conflict(job, other._job)]
            self._lanes.setdefault(job.lane, deque()).append(task)
            if sync:
                task.wait()
            else:
                self.advance()
                if self._lanes and self._helper is None and self.transport.allows_threads:
                    self._helper = threading.Thread(target=self._help, daemon=True)
                    self._helper.start()
        return task

    def _help(self) -> None:
        """Keep tasks moving while the caller computes."""
        shortest, longest = _BACKGROUND_PAUSES
        pause = shortest
        while True:
            time.sleep(pause)
            with self._lock:
                try:
                    moved = self.advance()
                except Exception:  # every task now holds it, for its wait() to raise
                    moved = False
                if not self._lanes:
                    self._helper = None
                    return
            pause = shortest if moved else min(pause * 1.2, longest)

    def advance(self) -> bool:
        """Do all that needs no waiting, and tell whether there was anything."""
        with self._lock:
            if not self._lanes:
                return False
            try:
                self.transport.poll()
                moved = [self._step(tasks[0]) for tasks in list(self._lanes.values())]
                return any(moved)
            except BaseException as error:
                self._break(error)
                raise

    def _step(self, task: Task) -> bool:
        job, notes, moved = task._job, self.transport.notes, False
        assert job is not None
        while task._after:
            if task._after[-1]._job is not None:
                return False
            task._after.pop()
        try:
            while True:
                need, value = task._need, None
                if isinstance(need, NoteFrom):
                    if need not in notes:
                        if self.transport.has_left(need.peer):
                            raise DeadlockError(
                                f"rank {self.transport.rank} is in {_state(task)}, "
                                "which has finished or destroyed its process group"
                            )
                        return moved
                    value = notes.take(need)
                elif need is not None and not need.finished():
                    return moved
                task._need, moved = job.work.send(value), True
        except StopIteration as end:
            task._result = end.value
        except (PlanError, PlacementError) as error:  # raised only while no message is under way
            task._error, self.unreported[task] = error, None
        task._job = task._need = None
        self._lanes[job.lane].popleft()
        if not self._lanes[job.lane]:
            del self._lanes[job.lane]
        return True

    def wait(self, task: Task) -> None:
        """Advance every task until this one has ended."""
        with self._lock:
            since = None
            try:
                while (job := task._job) is not None:
                    if self.advance():
                        since = None
                        continue
                    now = time.monotonic()
                    since = since or now
                    if self.transport.times_out and now - since > job.timeout:
                        raise DeadlockError(
                            f"rank {self.transport.rank} timed out after {job.timeout:g} s "
                            f"in {self._waiting_for(task)}"
                        )
                    self.transport.idle(now - since, lambda: self._waiting_for(task))
            except BaseException as error:
                self._break(error)
                self.unreported.pop(task, None)
                raise

    def _waiting_for(self, task: Task) -> str:
        others = [tasks[0] for tasks in self._lanes.values() if tasks[0] is not task]
        return "; also in ".join(map(_state, [task, *others[:4]]))

    def _break(self, error: BaseException) -> None:
        """Fail every task. With a call cut short, later ones could meet the wrong partner."""
        self._broken = self._broken or f"{type(error).__name__}: {error}"
        for task in itertools.chain.from_iterable(self._lanes.values()):
            _abandoned.append(task._need)
            task._job, task._error, self.unreported[task] = None, error, None
        self._lanes.clear()

    def settle(self, array: Array) -> None:
        """Wait for the tasks that write to an array."""
        with self._lock:
            for task in list(itertools.chain.from_iterable(self._lanes.values())):
                if task._job is not None and any(overlap(array, a) for a in task._job.writes):
                    self.wait(task)

    def drain(self) -> None:
        """Wait for every task, then raise the first error that nobody has seen."""
        with self._lock:
            while self._lanes:
                self.wait(next(iter(self._lanes.values()))[0])
            failed, self.unreported = list(self.unreported), {}
        if failed and self._broken is None:
            failed[0].wait()

    def close(self) -> None:
        """Finish what is under way, and stop."""
        try:
            self.drain()
        finally:
            self.transport.close(cleanly=self._broken is None)


def _conflict(job: Job, other: Job | None) -> bool:
    return other is not None and (
        any(overlap(a, b) for a in job.writes for b in (*other.reads, *other.writes))
        or any(overlap(a, b) for a in job.reads for b in other.writes)
    )


def _state(task: Task) -> str:
    assert task._job is not None
    need, call = task._need, task._job.describe()
    if need is None:
        return f"{call}, behind an earlier call on the same group or array"
    peers = [need.peer] if isinstance(need, NoteFrom) else need.peers
    return f"{call}, waiting for {ranks_text(peers)}"
