"""Measure a Topology, by timing the backend's own collectives at each level of the network."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from placements import Layout, Partial, ProcessMesh, Replicate, Shard
from placements.errors import brief
from placements.mesh import Ints
from planner.backends.mpi.backend import MPIBackend
from planner.backends.mpi.wire import load_mpi
from planner.cost.cluster.fitting import rounded
from planner.cost.estimate import TICKS_PER_SECOND, step_ticks
from planner.cost.link import Link
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.measure.timing import blank_run, timed
from planner.plan.value import Plan
from planner.steps.kinds import KINDS
from planner.steps.step import Step

LONG_ENOUGH_S = 0.1  # sizes grow until a call takes this long
_ENDS: dict[str, tuple[Any, Any]] = {
    "all_gather": (Shard(0), Replicate()),
    "reduce_scatter": (Partial(), Shard(0)),
    "all_reduce": (Partial(), Replicate()),
    "all_to_all": (Shard(0), Shard(1)),
    "permute": (Shard(0), Shard(0)),
}


class Point(NamedTuple):
    """A timing, and the bytes that the estimate counts on the busiest link."""

    link_bytes: float
    seconds: float


def ranks_in_a_node(hosts: Sequence[str]) -> int:
    """Return the size of a node, given each rank's host. The last node may be short."""
    runs = [(host, len(list(ranks))) for host, ranks in itertools.groupby(hosts)]
    sizes = [size for _, size in runs]
    if len(runs) != len(set(hosts)) or set(sizes[:-1]) - {sizes[0]} or sizes[-1] > sizes[0]:
        raise PlanError(
            f"a topology needs consecutive ranks on each host, and as many on each, not "
            f"{brief(list(hosts))}; launch with -ppn N (MPICH) or --map-by ppr:N:node (Open MPI). "
            "Give --ranks-per-node only if the ranks are placed so and the host names mislead"
        )
    return sizes[0]


def fitted_link(points: dict[str, tuple[Point, Point]], peers: int) -> Link:
    """Return the Link through each kind's smallest and largest timing.

    A permute has one peer and the others have `peers`, which gives the cost of a further one.
    What was not timed never looks better than what was: an exchange gets the worst figures of all,
    and a small group waits as long as the quickest call did.
    """
    extra = points["all_to_all"][0].seconds - points["permute"][0].seconds
    per_peer = max(extra, 0) / (peers - 1) if peers > 1 else 0.0
    figures = {}
    for kind, (small, large) in points.items():
        others = 0 if KINDS[kind].is_free else per_peer * (peers - 1)
        figures[kind] = (max(small.seconds - others, 0), _rate(small, large))

    quickest = min(small.seconds for small, _ in points.values())

    def link(latency: float, rate: float, **more: Any) -> Link:
        return Link(
            latency_s=rounded(latency),
            bytes_per_s=max(rounded(rate), 1),
            peer_latency_s=rounded(per_peer),
            min_latency_s=rounded(quickest) if rounded(quickest) > rounded(latency) else 0,
            **more,
        )

    latencies, rates = zip(*figures.values())
    return link(max(latencies), min(rates), collectives={k: link(*f) for k, f in figures.items()})


def with_one_ranks_share(link: Link, alone: tuple[Point, Point], ranks: int) -> Link:
    """Limit each of the ranks that share a link to what one of them sent alone.

    Eight ranks together may fill eight network cards, where one alone can fill only its own. The
    limit is never less than an equal share of what they sent together.
    """
    together = max(own.bytes_per_s for _, own in link.collectives)
    return replace(link, rank_bytes_per_s=max(rounded(max(_rate(*alone), together / ranks)), 1))


def _rate(small: Point, large: Point) -> float:
    """Return bytes a second, less the latency, which counts for at most half of the time."""
    return large.link_bytes / max(large.seconds - small.seconds, large.seconds / 2)


def _plan(kind: str, groups: Ints, elements: int, units: tuple[int, ...]) -> Plan:
    """Return one collective in every row of `groups` at once, on about `elements` a rank."""
    members = groups.shape[1]
    if KINDS[kind].is_free:
        # Each rank has a shard of its own. Were the rows replicas, it could fetch a nearer one.
        src, dst = (
            Layout(ProcessMesh(ranks), [Shard(0), Shard(0)], shape=(groups.size, elements))
            for ranks in (groups, np.roll(groups, 1, axis=1))
        )
    else:
        whole = elements * members if all(end.is_shard() for end in _ENDS[kind]) else elements
        shape = (members, members * max(1, whole // members**2))
        src, dst = (
            Layout(ProcessMesh(groups), [Replicate(), placement], shape=shape)
            for placement in _ENDS[kind]
        )
    return Plan(src, dst, (Step(kind, src, dst, units),))


def _link_bytes(plan: Plan, units: tuple[int, ...], level: int) -> float:
    """Return the bytes that the estimate charges to a level, by pricing them at 1 s each."""
    links = [Link(latency_s=0, bytes_per_s=1 if at == level else 1e18) for at in (0, 1)]
    topology = Topology(links[: len(units) + 1], units=units)
    return step_ticks(plan.steps[0], topology) / TICKS_PER_SECOND


def calibrate(
    comm: Any, ranks_per_node: int | None, max_bytes: int, progress: Callable[[str], None]
) -> Topology:
    """Measure the links inside the nodes and between them. This is collective over `comm`."""
    size = comm.Get_size()
    if size < 2:
        raise PlanError("measuring links needs 2 ranks or more: mpiexec -n N reshard calibrate")
    hosts = comm.allgather(load_mpi().Get_processor_name())
    node = min(size, ranks_per_node or ranks_in_a_node(hosts))
    units = (node,) if 1 < node < size else ()
    starts = np.arange(0, size, node)
    levels = {"inside a node": np.arange(size - size % node).reshape(-1, node)} if node > 1 else {}
    if node < size:
        levels["between nodes"] = np.arange(size - starts[-1])[:, None] + starts

    def point(kind: str, level: int, groups: Ints, elements: int) -> Point:
        plan = _plan(kind, groups, elements, units)
        call = blank_run(backend, plan)
        seconds = timed(comm, call, 6 if elements > 1 else 32)[1:]
        return Point(_link_bytes(plan, units, level), statistics.median(seconds))

    def both_ends(kind: str, level: int, groups: Ints) -> tuple[Point, Point]:
        small, elements = point(kind, level, groups, 1), min(2**14, max_bytes // 4)
        large = point(kind, level, groups, elements)
        while large.seconds < LONG_ENOUGH_S and elements < max_bytes // 4:
            growth = min(16, 1.5 * LONG_ENOUGH_S / large.seconds)
            elements = min(int(elements * growth), max_bytes // 4)
            large = point(kind, level, groups, elements)
        return small, large

    links = []
    with MPIBackend(comm) as backend:
        for level, (name, groups) in enumerate(levels.items()):
            points = {}
            for kind in _ENDS:
                progress(f"{name}: {kind}")
                points[kind] = both_ends(kind, level, groups)
            link = fitted_link(points, groups.shape[1] - 1)
            if level == 1:  # the links between nodes, which the ranks of a node share
                progress(f"{name}: one rank a node")
                alone = both_ends("permute", level, groups[:1])
                link = with_one_ranks_share(link, alone, len(groups))
            links.append(link)
    return Topology(links, units=units)
