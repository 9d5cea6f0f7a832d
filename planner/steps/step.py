"""One step of a plan."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from placements import Layout
from placements.kept import kept
from placements.reductions import due_together, has_short_range
from placements.regions import Region, flat_range, intersect, region_size
from placements.spans import group_size, rank_groups, span_names
from planner.errors import PlanError
from planner.steps.dim_by_dim import Comparison, replica_spans
from planner.steps.direct import Direct, Exchange, exchange_peers
from planner.steps.inference import Action, is_true_all_to_all
from planner.steps.kinds import KINDS, Kind, group_action, needs_no_message
from planner.steps.permute import Permute, permute_action
from planner.steps.routing import Load, Routing, busiest, cached_routing


class Transfer(NamedTuple):
    """A message of `plan.steps[step]`. `reduce` is the op applied on arrival, or None."""

    step: int
    sender: int
    receiver: int
    region: Region
    reduce: str | None


@dataclass(frozen=True, repr=False)
class Step:
    """A local operation or a collective, which turns the layout `before` into `layout`.

    The groups and the messages are worked out from the two layouts, so they cannot disagree.
    """

    kind: str
    before: Layout
    layout: Layout
    tiers: tuple[int, ...] = ()  # the topology's `units`, so that routing prefers a near sender
    custom: str | None = None  # the name of the CustomCollective that does it, if one does
    custom_seconds: float = 0.0  # that collective's own estimate

    @property
    def traits(self) -> Kind:
        """The row of the table of kinds that describes this step."""
        try:
            return KINDS[self.kind]
        except KeyError:
            raise self._invalid() from None

    @kept
    def action(self) -> Action:
        """What the step does. Asking for this checks that the step is valid."""
        if (action := self.traits.action(self.before, self.layout)) is None:
            raise self._invalid()
        return action

    def _invalid(self) -> PlanError:
        return PlanError(
            f"no {self.kind} step turns {self.before} on mesh {self.before.mesh} "
            f"into {self.layout} on mesh {self.layout.mesh}"
        )

    @property
    def routing(self) -> Routing:
        """Who sends what to whom."""
        make = self.traits.routing
        return cached_routing(make, self.before, self.layout, self.tiers, self.action)

    @property
    def is_local(self) -> bool:
        """Whether the step is of a kind that sends no messages."""
        return self.traits.is_local

    @property
    def reduce(self) -> str | None:
        """The op by which the step combines addends, or None."""
        return self.action.op if self.traits.reduces else None

    @property
    def may_overflow(self) -> bool:
        """Whether the step stores part of a sum or product in a type that may not hold it.

        The search never picks such a step. It is valid all the same, as stored plans may have one.
        """
        before = self.before
        if not (before.partial_axes and has_short_range(before.dtype) and self.reduce):
            return False
        due = due_together([op for _, op in before.partial_axes], self.reduce)
        addends = math.prod(before.mesh.shape[axis] for axis, _ in before.partial_axes[:due])
        return group_size(self.action.over) < addends

    @property
    def axes(self) -> tuple[str, ...]:
        """The axes that the step acts over. Part of an axis is written y:(above)size."""
        over = () if self.traits.is_free else self.action.over
        return tuple(span_names(self.before.mesh, over))

    @kept
    def traffic_bytes(self) -> int:
        """The most bytes that any one rank sends or receives."""
        kind, before, after = self.traits, self.before, self.layout
        if kind.is_local:
            return 0
        if kind.uneven_traffic:
            members = group_size(self.action.over)
            elements = kind.uneven_traffic(before.largest_size, after.largest_size, members)
        elif kind.routing == Permute.of_step and (pair := Comparison.of(before, after, ())):
            elements = pair.largest_moved()
        else:
            # Only replicas that share the sending make the totals depend on where the nodes are.
            near = kind.shares_sending and replica_spans(before)
            elements = busiest(loads_and_peers(self, self.tiers if near else (), peers=False)[0])
        return elements * after.dtype.itemsize

    @property
    def shard_bytes(self) -> int:
        """The size of the largest array that a rank brings to the step."""
        return self.before.largest_size * self.before.dtype.itemsize

    @property
    def has_equal_pieces(self) -> bool:
        """Whether this is a collective in which every member trades pieces of one size."""
        ends = (self.before, self.layout)
        even = all(dim.is_even for end in ends for dim in end.dim_splits)
        if not (self.traits.is_grouped and even and self.before.nbytes):
            return False
        if not (self.traits.scatters and self.traits.gathers):
            return True
        group = self.groups()[0]
        had = self.before.owned(group[0])
        return len({region_size(intersect(had, self.layout.owned(rank))) for rank in group}) == 1

    def groups(self) -> tuple[tuple[int, ...], ...]:
        """Return the ranks that act together, each group in coordinate order.

        In a local step each rank is alone. A permute or an exchange has one group, of all ranks.
        """
        if self.traits.is_grouped:
            return tuple(map(tuple, rank_groups(self.before.mesh, self.action.over).tolist()))
        if self.is_local:
            return tuple((rank,) for rank in self.layout.mesh.rank_ids)
        return (tuple(dict.fromkeys([*self.before.mesh.rank_ids, *self.layout.mesh.rank_ids])),)

    def transfers_at(self, index: int) -> Iterator[Transfer]:
        """Yield the step's messages as regions of the tensor, given its index in its plan."""
        if self.is_local:
            return
        routing = self.routing
        for returning in (False, True) if self.traits.returns else (False,):
            op = None if returning else self.reduce
            for message in routing.messages():
                ends = message[1::-1] if returning else message[:2]
                for region in flat_range(routing.piece(message), message.start, message.stop):
                    yield Transfer(index, ends[0], ends[1], region, op)

    @property
    def label(self) -> str:
        """The kind, with the name of its custom collective if it has one."""
        return self.kind if self.custom is None else f"{self.kind} ({self.custom})"

    def __repr__(self) -> str:
        return f"<Step {self.label}: {self.before} -> {self.layout}, {self.traffic_bytes} bytes>"


def loads_and_peers(step: Step, tiers: tuple[int, ...], *, peers: bool) -> tuple[list[Load], int]:
    """Return what a step's routing would, without making one where dim by dim will do.

    Levels that none of the ranks can use may be left off the end of the loads. Unless `peers`, the
    second figure is not worked out, and means nothing.
    """
    make, ends, action = step.traits.routing, (step.before, step.layout), step.action
    if make in (Direct, Exchange) and (pair := Comparison.of(*ends, tiers)):
        loads, members = pair.loads(action, exchange=make is Exchange), group_size(action.over)
        return loads, exchange_peers(*ends, members) if peers and make is Exchange else members - 1
    routing = cached_routing(make, *ends, tiers, action)
    return routing.loads(), routing.peers() if peers else 0


def priced_step(
    kind: str, before: Layout, after: Layout, tiers: tuple[int, ...], traffic_bytes: int
) -> Step:
    """Return a step whose traffic is already known in closed form."""
    # The search makes many of these. Filling the cached property spares each of them a routing.
    step = object.__new__(Step)
    step.__dict__.update(
        kind=kind, before=before, layout=after, tiers=tiers, traffic_bytes=traffic_bytes
    )
    return step


def regular_step(before: Layout, after: Layout, tiers: tuple[int, ...]) -> Step | None:
    """Return the one step, other than an exchange, that turns `before` into `after`.

    A local step or a collective is tried first, and then a permute. Whichever fits, if it would
    send nothing then a slice is returned. That happens where a dim is too short to reach all
    ranks: S(0) to S(1) of a 1 x 1 tensor leaves the one element on rank 0.
    """
    kind, action = group_action(before, after) or (None, Action())
    all_trade = kind and kind.scatters and kind.gathers
    if kind and (not all_trade or is_true_all_to_all(before, after, action.over)):
        step = Step(kind.name, before, after, tiers)
    elif permute_action(before, after) and not (before.partial_axes and before.equivalent(after)):
        step = Step("permute", before, after, tiers)
    else:
        return Step("slice", before, after, tiers) if needs_no_message(before, after) else None
    if not step.is_local and not step.traffic_bytes and needs_no_message(before, after):
        return Step("slice", before, after, tiers)
    return step
