"""Estimated time on a topology.

Times are whole ticks, so that sums are exact and equal plans tie in every process.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from placements.mesh import Ints
from planner.cost.topology import Topology
from planner.steps.routing import Grouping, Routing
from planner.steps.step import Step

TICKS_PER_SECOND = 10**21


class Rate(NamedTuple):
    """A Link in ticks."""

    latency: int
    per_peer: int
    per_byte: int


@lru_cache(maxsize=256)
def rates(topology: Topology, kind: str) -> tuple[Rate, ...]:
    """Return each level's figures for one kind of step."""
    links = [link.for_kind(kind) for link in topology.links]
    return tuple(
        Rate(
            round(link.latency_s * TICKS_PER_SECOND),
            round(link.peer_latency_s * TICKS_PER_SECOND),
            round(TICKS_PER_SECOND / link.bytes_per_s),
        )
        for link in links
    )


def ticks(
    topology: Topology, kind: str, link_bytes: Sequence[int], peers: int, rounds: int = 1
) -> int:
    """Return a step's time from the bytes on each level's busiest link. Levels work at once.

    So the step waits for the longest latency, and then for the slowest transfer. If the links
    inside a node need 5 us and then 10 us, and the network 40 us and then 8 us, it takes 50 us.
    Each round pays the latency again.
    """
    used = [(rate, load) for rate, load in zip(rates(topology, kind), link_bytes) if load]
    if not used:
        return 0
    waiting = max(rate.latency + rate.per_peer * (peers - 1) for rate, _ in used)
    return waiting * rounds + max(rate.per_byte * load for rate, load in used)


def busiest_links(levels: Sequence[Ints], ranks: Ints, units: Sequence[int]) -> list[int]:
    """Return the most on one link of each level, from each rank's traffic at each level.

    What leaves a rack also leaves its node, but does not use the links inside the node. With two
    nodes of 2 ranks, where each rank sends 10 inside its node and 20 out of it, the result is
    [10, 40]: a rank has an inner link of its own, and the ranks of a node share the outer one.
    """
    found = [int(levels[0].max())]
    for level, unit in enumerate(units, 1):
        leaving = sum(levels[level + 1 :], levels[level])
        found.append(int(Grouping(ranks // unit, ranks).total(leaving).max()))
    return found


def _link_elements(routing: Routing) -> list[int]:
    """Return the elements on each level's busiest link, in its busier direction."""
    sent, received = zip(*routing.loads())
    outward = busiest_links(sent, routing.old.ranks, routing.tiers)
    inward = busiest_links(received, routing.new.ranks, routing.tiers)
    return list(map(max, outward, inward))


def step_ticks(step: Step, topology: Topology, rounds: int = 1) -> int:
    """Return the estimated time of a step. Local steps count as free."""
    if step.is_local:
        return 0
    if step.custom is not None:
        return round(step.custom_seconds * TICKS_PER_SECOND)
    if step.tiers != topology.units:
        step = replace(step, tiers=topology.units)
    itemsize = step.layout.dtype.itemsize
    link_bytes = [elements * itemsize for elements in _link_elements(step.routing)]
    return ticks(topology, step.kind, link_bytes, step.routing.peers(), rounds)


def step_cost(step: Step, topology: Topology | None) -> int:
    """Return what "cheapest" counts: ticks on a topology, and bytes without one."""
    return step.traffic_bytes if topology is None else step_ticks(step, topology)
