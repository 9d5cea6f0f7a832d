"""The table of step kinds. A row says what the rest of the code needs to know of its kind.

To add a kind, write its Routing in a file of its own and add a row to `KINDS`. Plans can then
hold it, store it, price it and run it on every backend, as the messages of that Routing. The
search picks it only once a move offers it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from placements import Layout
from planner.steps import inference, staging
from planner.steps.all_reduce import AllReduce, busiest_in_all_reduce
from planner.steps.dim_by_dim import Comparison
from planner.steps.direct import Direct, Exchange
from planner.steps.inference import Action, RoleChange
from planner.steps.permute import Permute, permute_action
from planner.steps.routing import MakeRouting, cached_routing

Scope = Literal["local", "grouped", "free"]


@dataclass(frozen=True, slots=True)
class Kind:
    """One kind of step. Plans, pages, stored JSON and topology files all call it by `name`."""

    name: str
    # A local step sends nothing. A grouped step is a collective along some spans of the mesh.
    # In a free step any rank may send to any other.
    scope: Scope
    _: KW_ONLY

    # When it is valid. Most kinds change the role of some spans: "PS" is Partial to Shard.
    changes: tuple[str, ...] = ()
    # Whether such a change leaves the tensor's value as it was.
    keeps_value: Callable[[RoleChange], bool] = lambda change: True
    # What the step does between layouts that `changes` does not describe, or None if it cannot.
    otherwise: Callable[[Layout, Layout], Action | None] = lambda before, after: None

    # What it sends.
    routing: MakeRouting = Direct
    reduces: bool = False  # whether a receiver may combine addends
    scatters: bool = False  # whether each member is sent a different piece of a shard
    gathers: bool = False  # whether a new shard is joined from a piece of each member
    returns: bool = False  # whether each message is then answered by one of the same size
    shares_sending: bool = False  # whether replicas each send a part of one piece
    # The elements that the busiest rank sends, given the elements in a shard and the members in
    # a group, if shards are even. None if those two figures do not settle it.
    even_traffic: Callable[[int, int], int] | None = None
    # The same for any shards, given the largest old one, the largest new one, and the members. In
    # an all_gather, the rank with the largest shard sends more than any rank receives.
    uneven_traffic: Callable[[int, int, int], int] | None = None

    # What memory it needs.
    scratch: Callable[[staging.Sizes], staging.Need] = staging.pieces
    is_view: bool = False  # whether its result is a part of its input, where that lies
    grows_in_place: bool = False  # whether its input can lie inside its result

    @property
    def is_local(self) -> bool:
        return self.scope == "local"

    @property
    def is_grouped(self) -> bool:
        return self.scope == "grouped"

    @property
    def is_free(self) -> bool:
        return self.scope == "free"

    @property
    def passes(self) -> int:
        """How many times the bytes of the routing's messages travel."""
        return 2 if self.returns else 1

    def action(self, before: Layout, after: Layout) -> Action | None:
        """Return what a step of this kind does between two layouts, or None if it is not valid."""
        change = inference.role_change(before, after) if self.changes else None
        if change and self.makes(change):
            return change.action
        return self.otherwise(before, after)

    def makes(self, change: RoleChange) -> bool:
        """Tell whether one step of this kind makes the whole change, and makes it correctly."""
        return change.letters.issubset(self.changes) and self.keeps_value(change)


def needs_no_message(before: Layout, after: Layout) -> bool:
    """Tell whether every rank already holds all of its new shard."""
    if not before.nbytes:
        return True
    if after.largest_size > before.largest_size:
        return False
    pair = Comparison.of(before, after, ())
    if pair and pair.most_lacked():
        return False
    if before.equivalent(after):
        return True
    action = inference.exchange_action(before, after)
    if action is None or action.op:
        return False
    return pair is not None or not cached_routing(Exchange, before, after, (), action).busiest()


def _all_but_own_piece(shard: int, members: int) -> int:
    return shard - shard // members


_ROWS = (
    Kind(
        "slice",
        "local",
        changes=("RS", inference.UNCHANGED),
        otherwise=lambda before, after: Action() if needs_no_message(before, after) else None,
        scratch=staging.nothing,
        is_view=True,
    ),
    Kind(
        "to_partial",
        "local",
        changes=("RP", "SP"),
        keeps_value=inference.has_one_fill,
        scratch=staging.nothing,
    ),
    Kind(
        "scale",
        "local",
        changes=("PP",),
        keeps_value=inference.turns_avg_into_sum,
        scratch=staging.quotients,
    ),
    Kind(
        "all_gather",
        "grouped",
        changes=("SR",),
        gathers=True,
        even_traffic=lambda shard, members: shard * (members - 1),
        uneven_traffic=lambda old, new, members: old * (members - 1),
        scratch=staging.padded_pieces,
        grows_in_place=True,
    ),
    Kind(
        "reduce_scatter",
        "grouped",
        changes=("PS",),
        keeps_value=inference.reduces_in_order,
        reduces=True,
        scatters=True,
        even_traffic=_all_but_own_piece,
        uneven_traffic=lambda old, new, members: new * (members - 1),
    ),
    Kind(
        "all_reduce",
        "grouped",
        changes=("PR",),
        keeps_value=inference.reduces_in_order,
        routing=AllReduce,
        reduces=True,
        returns=True,
        even_traffic=busiest_in_all_reduce,
        uneven_traffic=lambda old, new, members: busiest_in_all_reduce(old, members),
        scratch=staging.one_share,
    ),
    Kind(
        "all_to_all",
        "grouped",
        changes=("SS",),
        scatters=True,
        gathers=True,
        even_traffic=_all_but_own_piece,
    ),
    Kind(
        "permute",
        "free",
        otherwise=permute_action,
        routing=Permute.of_step,
        even_traffic=lambda shard, members: shard,
    ),
    Kind(
        "exchange",
        "free",
        otherwise=inference.exchange_action,
        routing=Exchange,
        reduces=True,
        shares_sending=True,
        scratch=staging.whole_pieces,
    ),
)
KINDS = {kind.name: kind for kind in _ROWS}


def kind_names(*scopes: Scope) -> tuple[str, ...]:
    """Return the names of the kinds of some scopes, in the table's order."""
    return tuple([name for name, kind in KINDS.items() if kind.scope in scopes])


LOCAL_KINDS = frozenset(kind_names("local"))  # a set, for the inner loop of the search


def group_action(before: Layout, after: Layout) -> tuple[Kind, Action] | None:
    """Return the local step or the collective that turns `before` into `after`, if there is one."""
    if change := inference.role_change(before, after):
        for kind in KINDS.values():
            if kind.makes(change):
                return kind, change.action
    return None
