"""Estimated time on a topology.

Times are whole ticks, so that sums are exact and equal plans tie in every process.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from placements.mesh import Ints
from placements.spans import Span
from planner.cost.algorithms import Loads, Spread, spread_of
from planner.cost.topology import Topology
from planner.steps.routing import Grouping, busiest
from planner.steps.seating import Seating, seating_of
from planner.steps.step import Step, loads_and_peers

TICKS_PER_SECOND = 10**21


class Rate(NamedTuple):
    """A Link in ticks. `per_rank_byte` is 0 where a rank may use all of the link."""

    latency: int
    per_peer: int
    per_byte: int
    per_rank_byte: int
    algorithm: str
    min_latency: int


@lru_cache(maxsize=256)
def protocols(topology: Topology, kind: str) -> tuple[tuple[Rate, ...], ...]:
    """Return, for each level, the figures of each protocol that a kind of step may run with."""
    return tuple(
        tuple(
            Rate(
                round(link.latency_s * TICKS_PER_SECOND),
                round(link.peer_latency_s * TICKS_PER_SECOND),
                round(TICKS_PER_SECOND / link.bytes_per_s),
                round(TICKS_PER_SECOND / (level.rank_bytes_per_s or math.inf)),
                link.algorithm,
                round(max(link.min_latency_s, link.latency_s) * TICKS_PER_SECOND),
            )
            for link in level.protocols(kind)
        )
        for level in topology.links
    )


@lru_cache(maxsize=256)
def rates(topology: Topology, kind: str) -> tuple[Rate, ...]:
    """Return each level's best figures for one kind of step, over all its protocols."""
    return tuple(Rate(*map(min, zip(*level))) for level in protocols(topology, kind))


def ticks(
    topology: Topology,
    kind: str,
    loads: Loads,
    peers: int,
    rounds: int = 1,
    spread: Spread | None = None,
    traffic: int = 0,
) -> int:
    """Return a step's time from the loads of its direct messages. Levels work at once.

    So the step waits for the longest latency, and then for the slowest transfer. If the links
    inside a node need 5 us and then 10 us, and the network 40 us and then 8 us, it takes 50 us.
    Each round pays the latency again. The outermost level that the step uses picks the fastest of
    its protocols. For a ring or a tree, the loads follow from `spread` and the step's `traffic`.
    """
    links = loads.links
    top = len(links) - 1
    while not links[top]:
        if (top := top - 1) < 0:
            return 0
    inner, best = rates(topology, kind)[:top], None
    for outer in protocols(topology, kind)[top]:
        latency, per_peer, _, _, algorithm, least = outer
        if algorithm == "direct":
            (on_link, by_rank), waiting = loads, max(least, latency + per_peer * (peers - 1))
            for (latency, per_peer, _, _, _, least), load in zip(inner, links):
                if load:
                    waiting = max(waiting, least, latency + per_peer * (peers - 1))
        else:  # its hops inside the nodes are part of its own figures
            assert spread is not None
            on_link, by_rank = spread.loads(algorithm, traffic)
            waiting = max(least, latency + per_peer * (spread.hops(algorithm) - 1))
        moving = 0  # on the busiest link, or on the busiest rank's share of it
        for (_, _, per_byte, per_rank_byte, _, _), link, rank in zip(
            (*inner, outer), on_link, by_rank
        ):
            moving = max(moving, per_byte * link, per_rank_byte * rank)
        if best is None or waiting * rounds + moving < best:
            best = waiting * rounds + moving
    return best or 0


def busiest_links(levels: Sequence[Ints], ranks: Ints, units: Sequence[int]) -> Loads:
    """Return the most on one link of each level, from each rank's traffic at each level.

    What leaves a rack also leaves its node, but does not use the links inside the node. With two
    nodes of 2 ranks, where each rank sends 10 inside its node and 20 out of it, the links carry
    [10, 40]: a rank has an inner link of its own, and the ranks of a node share the outer one.
    """
    links, each = [int(levels[0].max())], [int(levels[0].max())]
    for level, unit in enumerate(units, 1):
        leaving = sum(levels[level + 1 :], levels[level])
        links.append(int(Grouping(ranks // unit, ranks).total(leaving).max()))
        each.append(int(leaving.max()))
    return Loads(links, each)


def step_ticks(step: Step, topology: Topology, rounds: int = 1) -> int:
    """Return the estimated time of a step. Local steps count as free."""
    if step.is_local:
        return 0
    if step.custom is not None:
        return round(step.custom_seconds * TICKS_PER_SECOND)
    units, spread, traffic = topology.units, None, 0
    by_rank, peers = loads_and_peers(step, units, peers=True)
    old, new = (seating_of(side.mesh.rank_ids, units) for side in (step.before, step.layout))
    sent, received = zip(*by_rank)
    loads = _busiest_seats(sent, old).or_more(_busiest_seats(received, new))
    itemsize = step.layout.dtype.itemsize
    if step.traits.is_grouped and any(loads.links[1:]):
        spread, traffic = old.remembered(spread_along, step.action.over), busiest(by_rank)
    return ticks(
        topology, step.kind, loads.times(itemsize), peers, rounds, spread, traffic * itemsize
    )


def _busiest_seats(levels: Sequence[Ints], seating: Seating) -> Loads:
    """Return `busiest_links`, using the seating's tables in place of sorting the ranks."""
    links, each = [int(levels[0].max())], [int(levels[0].max())]
    for tier in range(len(levels) - 1):
        leaving = sum(levels[tier + 2 :], levels[tier + 1])
        links.append(most_in_a_unit(leaving, seating, tier))
        each.append(int(leaving.max()))
    return Loads(links, each)


def most_in_a_unit(by_rank: Ints, seating: Seating, tier: int) -> int:
    """Return the largest total of a figure over the ranks of one unit, such as a node."""
    if tier >= len(seating.units):  # one unit has all the ranks
        return int(by_rank.sum())
    return int(seating.units[tier].totals(by_rank).max())


def spread_along(seating: Seating, spans: tuple[Span, ...]) -> Spread:
    """Return how the groups along some spans of a mesh lie on the network."""
    return spread_of(seating.positions(spans)[0], seating.ranks, seating.tiers)


def step_cost(step: Step, topology: Topology | None) -> int:
    """Return what "cheapest" counts: ticks on a topology, and bytes without one."""
    return step.traffic_bytes if topology is None else step_ticks(step, topology)
