"""The cost against brute force, which knows no rule: it tries layouts on numbers."""

import itertools
import random
from functools import cache

import numpy as np
import pytest

from placements import Layout, Partial, ProcessMesh, Replicate, Shard
from planner import Link, Topology, plan_reshard
from planner.cost.estimate import step_cost
from planner.einsum import plan_einsum
from planner.ops import choose, inference
from planner.ops.bounds import least_cost
from planner.search.request import Request
from tests.support import oracle, problems

SLOW = Topology.two_level(
    2, intra=Link(latency_s=1e-8, bytes_per_s=1e10), inter=Link(latency_s=1e-7, bytes_per_s=1e9)
)


def layouts(mesh, shape):
    """Every layout of plain shards in any order, replicas and sums."""
    found = []
    for order in itertools.permutations(range(mesh.ndim)):
        choices = [
            [Replicate(), Partial(), *(Shard(dim, shard_order=at) for dim in range(len(shape)))]
            for at in order
        ]
        for placements in itertools.product(*choices):
            found.append(Layout(mesh, placements, shape=shape, dtype="int64"))
    return list(dict.fromkeys(found))


def right(layout, shards, expected):
    if any(shard.shape != layout.local_shape(rank) for rank, shard in shards.items()):
        return False
    try:
        oracle.check(layout, shards, expected)
    except AssertionError:
        return False
    return True


def fits(equation, mesh, shapes, results):
    """The layouts in which an einsum of each rank's own shards gives the right answer."""
    made = [
        [(layout, *oracle.make(layout, seed)) for layout in layouts(mesh, shape)]
        for seed, shape in enumerate(shapes)
    ]
    for choice in itertools.product(*made):
        operands, wholes, shards = zip(*choice)
        try:
            local = {r: np.einsum(equation, *[held[r] for held in shards]) for r in shards[0]}
        except ValueError:
            continue
        expected = np.einsum(equation, *wholes)
        yield from ((*operands, result) for result in results if right(result, local, expected))


@cache
def price(src, dst, ops, topology):
    plan = plan_reshard(src, dst, ops=ops, topology=topology)
    return plan.estimated_seconds if topology else plan.traffic_bytes


CASES = [
    ("ij,jk->ik", (2, 2), [(8, 4), (4, 12)], "any", None),
    ("ij,j->i", (2, 2), [(8, 12), (12,)], "regular", SLOW),
    ("ij,ij->j", (3,), [(7, 5), (7, 5)], "any", None),
    ("ij,jk,k->i", (2,), [(4, 6), (6, 8), (8,)], "any", None),
    ("ij->j", (2, 3), [(12, 6)], "any", None),
]


@pytest.mark.parametrize(("equation", "axes", "shapes", "ops", "topology"), CASES)
def test_no_fit_is_cheaper(equation, axes, shapes, ops, topology, samples=8):
    mesh, rng = ProcessMesh.from_shape(axes), random.Random(0)
    results = layouts(mesh, np.einsum(equation, *map(np.zeros, shapes)).shape)
    every = list(fits(equation, mesh, shapes, results))
    sources = [layouts(mesh, shape) for shape in shapes]
    for _ in range(samples):
        operands = [rng.choice(options) for options in sources]
        for dst in (None, rng.choice(results)):
            least = min(
                sum(
                    price(*pair, ops, topology)
                    for pair in [*zip(operands, fitted), (result, dst or result)]
                )
                for *fitted, result in every
                # No operand is made Partial, which would multiply its memory and work.
                if all({*b.partial_status} <= {*a.partial_status} for a, b in zip(operands, fitted))
            )
            plan = plan_einsum(equation, *operands, dst=dst, ops=ops, topology=topology)
            cost = plan.estimated_seconds if topology else plan.traffic_bytes
            assert cost == pytest.approx(least, rel=1e-9, abs=0), (operands, dst)
            assert not plan.stopped_early


def test_the_bound_that_prunes_is_never_above_the_cost(seeds=8):
    for rng in map(random.Random, range(seeds)):
        (src, dst), topology = problems.pair(rng, 8), problems.topology(rng)
        cost = sum(step_cost(s, topology) for s in plan_reshard(src, dst, topology=topology).steps)
        assert least_cost(src, dst, Request(True, topology)) <= cost, (src, dst, topology)


def test_ranks_share_the_work_where_that_is_free():
    whole = Layout(ProcessMesh.from_shape([4]), shape=(8, 8))
    plan = plan_einsum("ij,jk", whole, whole, dst=[Shard(0)])
    assert plan.inputs[0].dst.placements == (Shard(0),) and not plan.output.steps


@pytest.mark.parametrize("limit", ["MAX_FITS", "MAX_RESHARDS"])
def test_a_search_that_is_cut_short_says_so(limit, monkeypatch):
    monkeypatch.setattr(choose, limit, 2)
    monkeypatch.setattr(inference, "choose", choose.choose.__wrapped__)
    a = Layout(ProcessMesh.from_shape([2, 2]), [Shard(0), Shard(1)], shape=(8, 8))
    plan = plan_einsum("ij,jk", a, a, topology=SLOW)
    assert plan.stopped_early and "stopped early" in str(plan)
