"""The trainer's ranks and one engine's workers, joined for the length of one update.

Trainer rank 0 is the leader, and every other member has a link to it for JSON. The workers are
numbered after the trainer's ranks. The members that swap tensor bytes have a second link for those.
Nothing outlives an update, so a failure leaves nothing to repair.

A member that fails tells the leader why, and hangs up. The leader then tells all the others.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from placements import PlacementError
from planner.errors import PlanError
from planner.interop.vllm.links import Deadline, Link, Listener, Lost, dial, readable

LEADER = 0
_FAILURE_SECONDS = 1.0  # how long to try to send or to read the cause of a failure


class Failed(Exception):
    """Another member has failed, and has said why."""


def cause_of(error: BaseException) -> str:
    """Word an error for the other members."""
    is_ours = isinstance(error, Failed | Lost | PlanError | PlacementError)
    return str(error) if is_ours else f"{type(error).__name__}: {error}"


class Member:
    """One member's links. `check` is called during every wait, and may end it by raising."""

    def __init__(self, rank: int, trainers: int, secret: bytes, timeout: float) -> None:
        self.rank, self.trainers, self.timeout, self._secret = rank, trainers, timeout, secret
        self.check: Callable[[], None] = lambda: None
        self.host = ""  # the address at which the others reach this one
        self.links: dict[int, Link] = {}  # for JSON
        self.data_links: dict[int, Link] = {}
        self._listener: Listener | None = None

    def name(self, rank: int) -> str:
        """Return what errors call a member."""
        return f"trainer rank {rank}" if rank < self.trainers else f"worker {rank - self.trainers}"

    def deadline(self, steps: int = 1) -> Deadline:
        """Return the deadline of a wait that begins now, with the timeout for each of `steps`."""
        return Deadline(self.timeout * steps, self.check)

    def data_deadline(self) -> Deadline:
        """Return the deadline of a wait for tensor bytes. It also ends if some member fails."""

        def check() -> None:
            self.check()
            self._look_for_failures()

        return Deadline(self.timeout, check)

    def _look_for_failures(self) -> None:
        """Raise if another member has said that it failed, or has hung up. This does not wait."""
        raise NotImplementedError

    def listen(self, peers: Collection[int]) -> tuple[str, int] | None:
        """Return where the higher ones among these peers are to dial, if there are any."""
        if any(peer > self.rank for peer in peers):
            self._listener = Listener(self.host, self._secret, self.timeout)
        return self._listener.address if self._listener else None

    def connect(self, peers: Collection[int], addresses: Sequence[Any]) -> None:
        """Make the links for tensor bytes. `addresses` are what `listen` gave on each member."""
        for peer in (it for it in peers if it < self.rank):
            where, label = addresses[peer], f"data {self.rank}"
            self.data_links[peer] = dial(where, self._secret, label, self.name(peer), self.timeout)
        awaited = {f"data {peer}": peer for peer in peers if peer > self.rank}
        deadline = self.data_deadline()
        while awaited and self._listener:
            label, link = self._listener.accept(deadline, self.name(min(awaited.values())))
            if label in awaited:
                peer = awaited.pop(label)
                link.peer, self.data_links[peer] = self.name(peer), link
            else:
                link.close()
        self._stop_listening()

    def _stop_listening(self) -> None:
        if self._listener:
            self._listener.close()
            self._listener = None

    def close_data_links(self) -> None:
        """Hang up on the peers, so that none of them waits for this member's bytes."""
        self._stop_listening()
        while self.data_links:
            self.data_links.popitem()[1].close()

    def close(self) -> None:
        """Leave the meeting."""
        self.close_data_links()
        while self.links:
            self.links.popitem()[1].close()


class Follower(Member):
    """Any member but the leader."""

    def join(self, address: tuple[str, int], label: str) -> None:
        """Dial the leader."""
        link = dial(address, self._secret, label, self.name(LEADER), self.timeout)
        self.links[LEADER], self.host = link, link.own_host

    def report(self, value: Any = None) -> None:
        """Give the leader's `gather` this member's value."""
        self.links[LEADER].send({"value": value}, self.deadline())

    def hear(self) -> Any:
        """Return what the leader says next. Before it does, it may itself wait for someone."""
        return _value(self.links[LEADER].receive(self.deadline(steps=2)))

    def _look_for_failures(self) -> None:
        # The leader says nothing else while bytes move, since it waits for this member's report.
        if readable(self.links.values()):
            self.hear()

    def fail(self, error: Exception) -> None:
        """Tell the leader why this member stops."""
        if LEADER in self.links and not isinstance(error, Failed):
            cause = f"{self.name(self.rank)}: {cause_of(error)}"
            message = {"failure": cause, "is_lost": isinstance(error, Lost)}
            with contextlib.suppress(Lost):
                self.links[LEADER].send(message, Deadline(_FAILURE_SECONDS))
        self.close_data_links()

    def verdict(self, error: Exception) -> str:
        """Fail, and return the cause that the leader gives all the trainer's ranks."""
        self.fail(error)
        self.check = lambda: None
        if isinstance(error, Failed) or LEADER not in self.links:
            return cause_of(error)
        try:
            deadline = Deadline(_FAILURE_SECONDS if _is_about_leader(error) else self.timeout)
            while True:
                _value(self.links[LEADER].receive(deadline))
        except Failed as told:
            return str(told)
        except (Lost, PlanError):
            return cause_of(error)


def _is_about_leader(error: Exception) -> bool:
    return isinstance(error, Lost) and str(error).endswith(f"trainer rank {LEADER}")


class Leader(Member):
    """Trainer rank 0."""

    def __init__(self, trainers: int, secret: bytes, timeout: float, host: str) -> None:
        super().__init__(LEADER, trainers, secret, timeout)
        self.host = host
        self._early: dict[int, Any] = {}  # reports that came while bytes were moving

    def tell(self, ranks: Iterable[int], value: Any = None) -> None:
        """Give a value to the `hear` of some members."""
        self.tell_each(dict.fromkeys(ranks, value))

    def tell_each(self, values: Mapping[int, Any]) -> None:
        """Give some members a value each."""
        deadline = self.deadline()
        for rank, value in values.items():
            self.links[rank].send({"value": value}, deadline)

    def gather(self, ranks: Iterable[int]) -> dict[int, Any]:
        """Return what some members report next, by rank."""
        ranks, deadline = list(ranks), self.deadline()
        while awaited := {self.links[it]: it for it in ranks if it not in self._early}:
            for link in readable(awaited, deadline.next_wait(next(iter(awaited)).peer)):
                self._early[awaited[link]] = _value(link.receive(deadline))
        return {rank: self._early.pop(rank) for rank in ranks}

    def _look_for_failures(self) -> None:
        ranks = {link: rank for rank, link in self.links.items() if rank not in self._early}
        for link in readable(ranks):
            self._early[ranks[link]] = _value(link.receive(self.deadline()))

    def cause(self, error: Exception) -> str:
        """Return the first cause of a failure. A lost connection is mostly only an effect."""
        if isinstance(error, _Reported) and not error.is_lost:
            return str(error)
        if not isinstance(error, Failed | Lost):
            return cause_of(error)
        gone = []
        for link in readable(it for rank, it in self.links.items() if rank not in self._early):
            try:
                _value(link.receive(Deadline(_FAILURE_SECONDS)))
            except _Reported as reported:
                if not reported.is_lost:
                    return str(reported)
            except (Lost, PlanError) as lost:
                gone.append(str(lost))
        return gone[0] if gone and isinstance(error, Failed) else str(error)

    def fail(self, cause: str, ranks: Iterable[int]) -> None:
        """Tell those of some members who still listen that the update has failed."""
        deadline = Deadline(_FAILURE_SECONDS)
        for link in (self.links[rank] for rank in ranks if rank in self.links):
            with contextlib.suppress(Lost):
                link.send({"failure": cause, "is_lost": False}, deadline)


class _Reported(Failed):
    """`is_lost` tells that the member only lost a connection, which some other failure explains."""

    def __init__(self, cause: str, is_lost: bool) -> None:
        super().__init__(cause)
        self.is_lost = is_lost


def _value(message: Mapping[str, Any]) -> Any:
    if "failure" in message:
        raise _Reported(message["failure"], message["is_lost"])
    return message["value"]
