"""Every call starts with the ranks comparing what they were asked, so no array meets a mismatch."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from types import GeneratorType
from typing import Any, NamedTuple

import numpy as np

from placements import PlacementError
from placements.errors import brief
from planner.backends.numpy_arrays import Array
from planner.errors import PlanError
from planner.spmd.engine import Engine, Job, NoteFrom, Task, Work, call_site
from planner.spmd.errors import MismatchError, by_rank
from planner.spmd.world import Group

Pieces = Sequence[tuple[int, Array]]  # a member's index, and a C-contiguous array


class Part(NamedTuple):
    """One rank's side of a call, from arguments that are valid by themselves."""

    terms: str  # what every rank must have the same
    body: Callable[[Team], Work | Any]  # runs once they agree; a generator if it communicates
    detail: Any = None  # what may differ; every rank learns all of them
    reads: Sequence[Array] = ()
    writes: Sequence[Array] = ()


class _Claim(NamedTuple):
    name: str
    terms: str
    order: bytes
    fault: str | None
    detail: Any
    tag: int
    site: str

    def __str__(self) -> str:
        terms = f"({self.terms})" if self.terms else ""
        return f"{self.name}{terms} at {self.site}" + (f": {self.fault}" if self.fault else "")


class Team:
    """The members of a call that they agree on, by index."""

    def __init__(
        self, engine: Engine, ranks: Sequence[int], me: int, claims: Sequence[_Claim]
    ) -> None:
        self.ranks, self.me, self.size = ranks, me, len(ranks)
        self._engine, self._claims = engine, claims
        self.details = [claim.detail for claim in claims]

    @cached_property
    def index(self) -> dict[int, int]:
        """The index of each global rank."""
        return {rank: at for at, rank in enumerate(self.ranks)}

    @property
    def others(self) -> list[int]:
        """The other members, from the next one on, so that they do not all start on one."""
        return [*range(self.me + 1, self.size), *range(self.me)]

    def move(self, sends: Pieces = (), receives: Pieces = ()) -> Work:
        """Send and receive."""
        ranks, claims = self.ranks, self._claims
        return self._engine.move(
            [(ranks[at], claims[at].tag, array) for at, array in sends],
            [(ranks[at], claims[self.me].tag, array) for at, array in receives],
        )

    def refuse(self, faults: Mapping[int, str | None]) -> None:
        """Raise if any member has a fault. All members must work out the same faults."""
        if any(faults.values()):
            claims = [c._replace(fault=faults.get(at)) for at, c in enumerate(self._claims)]
            raise _mismatch(self.ranks, claims)


def _mismatch(ranks: Sequence[int], claims: Sequence[_Claim], why: str = "") -> MismatchError:
    lines = {rank: str(claim) for rank, claim in zip(ranks, claims)}
    if len(lines) < len(claims):  # a rank that sends to itself
        lines = {ranks[0]: "; ".join(map(str, claims))}
    return MismatchError(f"the ranks' calls do not match{why}{by_rank(lines)}")


def _gather_claims(group: Group, engine: Engine, claim: _Claim) -> Work:
    """Bruck's all-gather: in each round a member passes on all that it has heard."""
    ranks, count = group._sorted, group.nranks
    me = ranks.index(engine.transport.rank) if group._order else group.rank
    heard: list[Any] = [tuple(claim)]
    while (have := len(heard)) < count:
        engine.transport.post(ranks[me - have], group._key, heard[: count - have])
        heard += yield NoteFrom(ranks[(me + have) % count], group._key)
    claims = {ranks[(me + at) % count]: _Claim(*fields) for at, fields in enumerate(heard)}
    return [claims[rank] for rank in group.rank_ids]


def _prepared(prepare: Callable[[], Part], sync: object) -> tuple[Part, Exception | None]:
    """A fault in one rank's arguments is kept, to be raised on all."""
    try:
        if not isinstance(sync, bool | np.bool_):
            raise PlanError(f"sync_op must be True or False, not {brief(sync)}")
        return prepare(), None
    except Exception as error:
        return Part("", lambda team: None), error


def _submit(
    group: Group,
    name: str,
    prepare: Callable[[], Part],
    sync: bool,
    lane: Hashable,
    meet: Callable[[_Claim], Work],
    pair: tuple[tuple[int, int], int] | None = None,
) -> Task:
    engine, site = group._world.engine, call_site()
    part, fault = _prepared(prepare, sync)
    ours = isinstance(fault, PlanError | PlacementError)
    text = None if fault is None else str(fault) if ours else f"{type(fault).__name__}: {fault}"
    claim = _Claim(name, part.terms, group._order, text, part.detail, 0, site)
    ranks, me = pair or (group.rank_ids, group.rank)

    def work() -> Work:
        tag = engine.take_tag()
        try:
            claims = yield from meet(_Claim(*claim[:5], tag, site))
            first = 0 if pair is None else 1  # a send meets a recv
            if len({other[first:4] for other in claims}) > 1:
                orders = len({other.order for other in claims}) > 1
                why = ": they put the group's ranks in different orders" * orders
                raise _mismatch(ranks, claims, why) from fault
            if fault is not None:
                if ours:
                    raise fault
                raise PlanError(f"{name} failed with {text}") from fault
            result = part.body(Team(engine, ranks, me, claims))
            return (yield from result) if isinstance(result, GeneratorType) else result
        finally:
            engine.return_tag(tag)

    def describe() -> str:
        return f"{claim} on {group}" if pair is None else str(claim)

    job = Job(lane, work(), describe, group._timeout, part.reads, part.writes)
    return engine.submit(job, sync=not isinstance(sync, bool | np.bool_) or bool(sync))


def _outsider(group: Group, name: str) -> Task:
    message = f"{name} does nothing on rank {group._world.rank}, which is not among {group}"
    warnings.warn(message, stacklevel=4)
    return Task()


def collective(group: Group, name: str, prepare: Callable[[], Part], sync: bool = True) -> Task:
    """Run a call that all the members of a group make."""
    if not group.is_member():
        return _outsider(group, name)
    engine = group._world.engine
    return _submit(
        group, name, prepare, sync, group._key, lambda claim: _gather_claims(group, engine, claim)
    )


def point_to_point(
    group: Group, name: str, peer: int, prepare: Callable[[], Part], sync: bool
) -> Task:
    """Run a "send" or a "recv". In its team, the sender is member 0 and the receiver member 1."""
    if not group.is_member():
        return _outsider(group, name)
    transport, me = group._world.engine.transport, int(name == "recv")
    ranks = (peer, transport.rank) if me else (transport.rank, peer)

    def meet(claim: _Claim) -> Work:
        transport.post(peer, (group._key, me), tuple(claim))
        theirs = _Claim(*(yield NoteFrom(peer, (group._key, 1 - me))))
        return [theirs, claim] if me else [claim, theirs]

    return _submit(group, name, prepare, sync, (group._key, me, peer), meet, (ranks, me))


def share(group: Group, name: str, value: Any) -> list[Any]:
    """Return every member's value."""
    task = collective(group, name, lambda: Part("", lambda team: team.details, value))
    values: list[Any] = task._result
    return values
