"""Every call starts with the ranks comparing what they were asked, so no array meets a mismatch."""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Callable, Sequence
from types import GeneratorType
from typing import Any, NamedTuple

import numpy as np

from placements import PlacementError
from placements.errors import brief
from planner.backends.numpy_arrays import Array
from planner.errors import PlanError
from planner.spmd.tasks import NoteFrom, Pending, Task, Work
from planner.spmd.team import Claim, Team, mismatch
from planner.spmd.world import Group, Members, resolve

_PACKAGE = os.path.dirname(__file__) + os.sep


class Side(NamedTuple):
    """One rank's side of a call, from arguments that are valid by themselves."""

    terms: str  # what every rank must have the same
    body: Callable[[Team], Work | Any]  # runs once they agree; a generator if it communicates
    detail: Any = None  # what may differ; every rank learns all of them
    reads: Sequence[Array] = ()
    writes: Sequence[Array] = ()


Prepare = Callable[[Members], Side]


def _call_site() -> tuple[str, int]:
    """Return the file and line from which this package was called, and that frame's depth."""
    frame: Any = inspect.currentframe()
    depth = 0
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, depth = frame.f_back, depth + 1
    return f"{frame.f_code.co_filename.rpartition(os.sep)[2]}:{frame.f_lineno}", depth


def _gather_claims(group: Members, claim: Claim) -> Work:
    """Bruck's all-gather: in each round a member passes on all that it has heard."""
    ranks, count, link = group.ascending, group.size, group.scheduler.link
    me = ranks.index(link.rank) if group.order else group.me
    heard: list[Any] = [tuple(claim)]
    while (have := len(heard)) < count:
        link.post(ranks[me - have], group.key, heard[: count - have])
        heard += yield NoteFrom(ranks[(me + have) % count], group.key)
    claims = {ranks[(me + at) % count]: Claim(*fields) for at, fields in enumerate(heard)}
    return [claims[rank] for rank in group.ranks]


def _swap_claims(group: Members, claim: Claim, peer: int, me: int) -> Work:
    """Meet the other end of a message. The sender is member 0, and the receiver member 1."""
    group.scheduler.link.post(peer, (group.key, me), tuple(claim))
    theirs = Claim(*(yield NoteFrom(peer, (group.key, 1 - me))))
    return [theirs, claim] if me else [claim, theirs]


def submit(
    group: Members, name: str, prepare: Prepare, sync: bool = True, peer: int | None = None
) -> Pending:
    """Start a call that all the members of a group make, or with `peer`, a "send" or a "recv"."""
    scheduler, (site, depth) = group.scheduler, _call_site()
    if group.me < 0:
        message = f"{name} does nothing on rank {scheduler.link.rank}, which is not among {group}"
        warnings.warn(message, stacklevel=depth)
        return Pending(None, None, str, 0)
    fault = None
    try:
        if not isinstance(given := sync, bool | np.bool_):
            sync = True
            raise PlanError(f"sync_op must be True or False, not {brief(given)}")
        side = prepare(group)
    except Exception as error:  # a fault in one rank's arguments is kept, to be raised on all
        side, fault = Side("", lambda team: None), error
    ours = isinstance(fault, PlanError | PlacementError)
    text = None
    if fault is not None:
        text = str(fault) if ours else f"{type(fault).__name__}: {fault}"
    claim = Claim(name, side.terms, group.order, text, side.detail, site)
    ranks, me = group.ranks, group.me
    if peer is not None:
        ranks, me = ((peer, ranks[me]), 1) if name == "recv" else ((ranks[me], peer), 0)

    def work() -> Work:
        own = Claim(*claim[:-1], scheduler.take_tag())
        try:
            claims = yield from (
                _gather_claims(group, own) if peer is None else _swap_claims(group, own, peer, me)
            )
            first = 0 if peer is None else 1  # a send meets a recv, so their names differ
            if len({other[first:4] for other in claims}) > 1:
                why = ""
                if len({other.order for other in claims}) > 1:
                    why = ": they put the group's ranks in different orders"
                raise mismatch(ranks, claims, why) from fault
            if fault is not None:
                if ours:
                    raise fault
                raise PlanError(f"{name} failed with {text}") from fault
            result = side.body(Team(group, ranks, me, claims))
            return (yield from result) if isinstance(result, GeneratorType) else result
        finally:
            scheduler.return_tag(own.tag)

    def describe() -> str:
        return f"{claim} on {group}" if peer is None else str(claim)

    lane = group.key if peer is None else (group.key, me, peer)
    call = Pending(lane, work(), describe, group.timeout, side.reads, side.writes)
    scheduler.submit(call, sync=bool(sync))
    return call


def collective(
    group: Group | None, name: str, prepare: Prepare, sync: bool = True, peer: int | None = None
) -> Task:
    """Do `submit` on a user's group, and return the user's Task."""
    members = resolve(group)
    return Task(members.scheduler, submit(members, name, prepare, sync, peer))


def share(name: str, value: Any) -> list[Any]:
    """Return every rank's value."""
    side = Side("", lambda team: team.details, value)
    return list(submit(resolve(None), name, lambda _: side).result)
