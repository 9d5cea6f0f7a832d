"""Run one rank's calls. Each is a generator that yields what it must wait for."""

from __future__ import annotations

import dataclasses
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Any, NamedTuple

from placements import PlacementError
from placements.ranks import ranks_text
from planner.backends.numpy_arrays import Array, overlap
from planner.errors import PlanError
from planner.spmd.errors import DeadlockError
from planner.spmd.link import Link, Message

_BACKGROUND_PAUSES = (0.0001, 0.005)  # seconds: while messages flow, and at most
abandoned: list[object] = []  # messages cut short, whose memory a backend may still write to


class NoteFrom(NamedTuple):
    """Wait for a note, which becomes the value of the yield."""

    peer: int
    key: Hashable


class Moving(NamedTuple):
    """Wait for messages."""

    finished: Callable[[], bool]
    messages: Sequence[Message]  # those whose peers it waits for


class Blocking(NamedTuple):
    """Have the caller's thread run a function, which may make calls. Only a sync call can ask."""

    function: Callable[[], None]


Work = Generator[NoteFrom | Moving | Blocking, Any, Any]


@dataclasses.dataclass(eq=False, slots=True)
class Pending:
    """A call as the scheduler sees it. Those of one lane run one at a time, in order."""

    lane: Hashable
    work: Work | None  # None once it has ended
    describe: Callable[[], str]
    timeout: float
    reads: Sequence[Array] = ()
    writes: Sequence[Array] = ()
    after: list[Pending] = dataclasses.field(default_factory=list)
    need: NoteFrom | Moving | Blocking | None = None
    error: BaseException | None = None
    result: Any = None

    def end(self) -> None:
        """Let go of the caller's arrays."""
        self.work, self.need, self.reads, self.writes = None, None, (), ()

    def conflicts(self, other: Pending) -> bool:
        """Tell whether one of the two writes to an array that the other uses."""
        return any(
            overlap(a, b) for a in self.writes for b in (*other.reads, *other.writes)
        ) or any(overlap(a, b) for a in self.reads for b in other.writes)

    def __str__(self) -> str:
        if isinstance(need := self.need, NoteFrom | Moving):
            peers = [need.peer] if isinstance(need, NoteFrom) else [m[0] for m in need.messages]
            return f"{self.describe()}, waiting for {ranks_text(peers)}"
        return f"{self.describe()}, behind an earlier call on the same group or array"


class Task:
    """A call that may still be under way. Leave its arrays alone until it has completed."""

    def __init__(self, scheduler: Scheduler, call: Pending) -> None:
        self._scheduler, self._call = scheduler, call

    def wait(self) -> bool:
        """Return True once the call has completed, or raise its error."""
        self._scheduler.finish(self._call)
        return True

    def is_completed(self) -> bool:
        """Tell, without waiting, whether the call has completed. A failed call raises."""
        if self._call.work is not None:
            self._scheduler.advance()
        return self._call.work is None and self.wait()

    def __repr__(self) -> str:
        return f"<Task {'ended' if self._call.work is None else self._call.describe()}>"


class Scheduler:
    """Advances all of a rank's tasks together, so they can be waited for in any order."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self._unreported: dict[Pending, None] = {}  # failed, and not yet waited for
        self._lanes: dict[Hashable, deque[Pending]] = {}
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

    def submit(self, call: Pending, *, sync: bool) -> None:
        """Start a call; with `sync`, also finish it."""
        with self._lock:
            if self._broken is not None:
                raise PlanError(f"this rank cannot communicate any more, after {self._broken}")
            for lane, calls in self._lanes.items():
                if lane != call.lane:
                    call.after += filter(call.conflicts, calls)
            self._lanes.setdefault(call.lane, deque()).append(call)
            if sync:
                self.finish(call)
            else:
                self.advance()
                if self._lanes and self._helper is None and self.link.allows_threads:
                    self._helper = threading.Thread(target=self._help, daemon=True)
                    self._helper.start()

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
                self.link.poll()
                moved = [self._step(calls[0]) for calls in list(self._lanes.values())]
                return any(moved)
            except BaseException as error:
                self._break(error)
                raise

    def _step(self, call: Pending) -> bool:
        work, notes, moved = call.work, self.link.notes, False
        assert work is not None
        while call.after:
            if call.after[-1].work is not None:
                return False
            call.after.pop()
        try:
            while True:
                need, value = call.need, None
                if isinstance(need, NoteFrom):
                    if need not in notes:
                        if self.link.has_left(need.peer):
                            raise DeadlockError(
                                f"rank {self.link.rank} is in {call}, "
                                "which has finished or destroyed its process group"
                            )
                        return moved
                    value = notes.take(need)
                elif need is not None and (isinstance(need, Blocking) or not need.finished()):
                    return moved
                call.need, moved = work.send(value), True
        except StopIteration as end:
            call.result = end.value
        except (PlanError, PlacementError) as error:  # raised only while no message is under way
            call.error, self._unreported[call] = error, None
        call.end()
        self._leave_lane(call)
        return True

    def _leave_lane(self, call: Pending) -> None:
        self._lanes[call.lane].popleft()
        if not self._lanes[call.lane]:
            del self._lanes[call.lane]

    def finish(self, call: Pending) -> None:
        """Wait for a call, and raise its error if it has one."""
        with self._lock:
            try:
                self._wait(call)
            finally:
                self._unreported.pop(call, None)
        if call.error is not None:
            raise call.error

    def _wait(self, call: Pending) -> None:
        """Advance every call until this one has ended."""
        since = None
        try:
            while call.work is not None:
                if isinstance(call.need, Blocking):
                    self._leave_lane(call)  # or the function's own calls would queue behind it
                    try:
                        call.need.function()
                    finally:
                        call.lane, call.need, self._lanes[call] = call, None, deque([call])
                if self.advance():
                    since = None
                    continue
                now = time.monotonic()
                since = since or now
                if self.link.times_out and now - since > call.timeout:
                    raise DeadlockError(
                        f"rank {self.link.rank} timed out after {call.timeout:g} s "
                        f"in {self._waiting_for(call)}"
                    )
                self.link.idle(now - since, lambda: self._waiting_for(call))
        except BaseException as error:
            self._break(error)
            raise

    def _waiting_for(self, call: Pending) -> str:
        others = [calls[0] for calls in self._lanes.values() if calls[0] is not call]
        return "; also in ".join(map(str, [call, *others[:4]]))

    def _break(self, error: BaseException) -> None:
        """Fail every call. With one cut short, later ones could meet the wrong partner."""
        self._broken = self._broken or f"{type(error).__name__}: {error}"
        for call in itertools.chain.from_iterable(self._lanes.values()):
            abandoned.append(call.need)
            call.error, self._unreported[call] = error, None
            call.end()
        self._lanes.clear()

    def settle(self, array: Array) -> None:
        """Wait for the calls that write to an array."""
        with self._lock:
            for call in list(itertools.chain.from_iterable(self._lanes.values())):
                if any(overlap(array, written) for written in call.writes):
                    self._wait(call)

    def finish_using(self, array: Array) -> None:
        """Wait for the calls that use an array, then raise the first error that nobody has seen.

        A call that has failed has let go of its arrays, so it may have been for this one.
        """
        with self._lock:
            for call in list(itertools.chain.from_iterable(self._lanes.values())):
                if any(overlap(array, used) for used in (*call.reads, *call.writes)):
                    self._wait(call)
            failed = list(self._unreported)
        if failed:
            self.finish(failed[0])

    def drain(self) -> None:
        """Wait for every call, then raise the first error that nobody has seen."""
        with self._lock:
            while self._lanes:
                self._wait(next(iter(self._lanes.values()))[0])
            failed, self._unreported = list(self._unreported), {}
        if failed and self._broken is None:
            self.finish(failed[0])

    def close(self) -> None:
        """Finish what is under way, and stop."""
        try:
            self.drain()
        finally:
            self.link.close(cleanly=self._broken is None)
