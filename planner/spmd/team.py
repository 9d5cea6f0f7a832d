"""The ranks of a call that they agree on, and how a program runs on them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from planner.backends.custom import nonempty_bytes, run_custom, wrong_size
from planner.backends.interpreter import SCRATCH, Batch, Program
from planner.backends.numpy_arrays import ARRAYS
from planner.backends.transport import Messages, in_parts
from planner.spmd.errors import MismatchError, by_rank
from planner.spmd.tasks import Blocking, Moving, NoteFrom, Pending, Work, abandoned
from planner.spmd.world import Members


class Claim(NamedTuple):
    """What one rank tells the others about its call. They must agree on the first four fields."""

    name: str
    terms: str
    order: bytes
    fault: str | None
    detail: Any
    site: str
    tag: int = 0  # on which it receives this call's messages

    def __str__(self) -> str:
        terms = f"({self.terms})" if self.terms else ""
        return f"{self.name}{terms} at {self.site}" + (f": {self.fault}" if self.fault else "")


def mismatch(ranks: Sequence[int], claims: Sequence[Claim], why: str = "") -> MismatchError:
    """Return the error that lists every rank's claim."""
    lines = {rank: str(claim) for rank, claim in zip(ranks, claims)}
    if len(lines) < len(claims):  # a rank that sends to itself
        lines = {ranks[0]: "; ".join(map(str, claims))}
    return MismatchError(f"the ranks' calls do not match{why}{by_rank(lines)}")


class Team:
    """The members of one call, by index. `me` is this rank's."""

    def __init__(
        self, group: Members, ranks: Sequence[int], me: int, claims: Sequence[Claim]
    ) -> None:
        self.ranks, self.me, self.size = ranks, me, len(ranks)
        self._group, self._link, self._claims = group, group.scheduler.link, claims
        self.details = [claim.detail for claim in claims]

    @cached_property
    def index(self) -> dict[int, int]:
        """The index of each global rank."""
        return {rank: at for at, rank in enumerate(self.ranks)}

    def refuse(self, faults: Mapping[int, str | None]) -> None:
        """Raise if any member has a fault. All members must work out the same faults."""
        if any(faults.values()):
            claims = [c._replace(fault=faults.get(at)) for at, c in enumerate(self._claims)]
            raise mismatch(self.ranks, claims)

    def run(
        self,
        program: Program,
        memory: dict[str, Any],
        index: Mapping[int, int] | None = None,
        functions: Mapping[str, Any] | None = None,
    ) -> Work:
        """Run a program. A plan's peers are global ranks, which `index` turns into members."""
        if program.scratch_bytes is not None:
            memory[SCRATCH] = ARRAYS.scratch(program.scratch_bytes, None, 0)
        for traffic in program.run(memory):
            if isinstance(traffic, Batch):
                yield self._start(traffic.sends, traffic.receives, index or range(self.size))
            else:
                assert functions and traffic.call.custom, "a link has no collectives of its own"
                function, rank = functions[traffic.call.custom], self.ranks[self.me]
                yield Blocking(partial(run_custom, traffic, rank, function, self._exchange))

    def _start(
        self, sends: Messages, receives: Messages, index: Mapping[int, int] | range
    ) -> Moving:
        """Start the messages that are not empty, in parts as large as the link allows."""
        ranks, claims, most = self.ranks, self._claims, self._link.max_message_bytes
        outgoing, incoming, tag = [], [], claims[self.me].tag
        for peer, data in in_parts(sends, most):
            if len(data):
                outgoing.append((ranks[at := index[peer]], claims[at].tag, data))
        for peer, data in in_parts(receives, most):
            if len(data):
                incoming.append((ranks[index[peer]], tag, data))
        return Moving(self._link.start(outgoing, incoming), incoming or outgoing)

    def _exchange(self, sends: Messages, receives: Messages) -> None:
        """Move a custom function's arrays. It chose their sizes, so notes compare them first."""
        sends, receives = nonempty_bytes(sends), nonempty_bytes(receives)
        own = self._claims[self.me]

        def work() -> Work:
            for peer, data in sends:
                self._link.post(peer, self._claims[self.index[peer]].tag, len(data))
            abandoned.append(moving := self._start(sends, receives, self.index))
            for peer, data in receives:
                if (sent := (yield NoteFrom(peer, own.tag))) != len(data):
                    raise wrong_size(self._link.rank, peer, str(sent), len(data))
            abandoned.pop()
            yield moving

        pending = Pending(
            self, work(), lambda: f"a custom collective of {own}", self._group.timeout
        )
        self._group.scheduler.submit(pending, sync=True)
