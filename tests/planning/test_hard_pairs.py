"""No plan loses by more than 1% to two of our own that meet at a layout no larger than the ends."""

import itertools
import math
import random

import pytest

from placements import parse_layout
from planner import Link, Topology, plan_reshard
from planner.search import chains
from planner.search.request import Request
from planner.search.router import Router
from tests.support import checks

H100 = Topology.preset("h100")
SMALL_NODES = Topology.preset("h100", 4)


def plain_layouts(mesh, shape, **options):
    roles = ["R", *[f"S{dim}" for dim in range(len(shape))], "P"]
    texts = itertools.product(roles, repeat=mesh.count("="))
    return [parse_layout(",".join(text), mesh=mesh, shape=shape, **options) for text in texts]


def shard(layout):
    return math.prod(layout.largest_shape)


def losses(mesh, shape, topology, count=None):
    """Return the triples that break the rule, and the share of the plans that stopped early."""
    layouts = plain_layouts(mesh, shape, dtype="bfloat16")
    pairs = list(itertools.product(layouts, layouts))
    router, routes = Router(Request(True, topology)), {}

    def cost(src, dst):
        if (src, dst) not in routes:
            routes[src, dst] = router.best(src, dst)
        return routes[src, dst].cost

    found = [
        (str(src), str(third), str(dst))
        for src, dst in random.Random(0).sample(pairs, count or len(pairs))
        for third in layouts
        if shard(third) <= max(shard(src), shard(dst))
        and set(third.partial_axes) <= set(src.partial_axes + dst.partial_axes)
        and cost(src, dst) > 1.01 * (cost(src, third) + cost(third, dst))
    ]
    return found, sum(route.stopped_early for route in routes.values()) / len(routes)


@pytest.mark.parametrize(
    ("mesh", "shape", "topology", "count"),
    [
        ("x=4,y=8", (4096, 4096), H100, None),
        ("x=3,y=4", (1200, 1200), SMALL_NODES, 3),
        ("x=2,y=4", (5027, 1024), SMALL_NODES, 4),
        ("x=2,y=2,z=4", (4096, 4096), SMALL_NODES, 2),
        ("x=5,y=2", (12, 36), None, 10),
        ("x=2,y=3,z=2", (144, 144), None, 2),
        ("x=2,y=3,z=2", (50, 31), None, 2),
        *[
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in [
                ("x=16,y=8", (50257, 4096), H100, None),
                ("x=6,y=8", (6144, 12288), H100, None),
                ("x=6,y=8", (1200, 1200), None, None),
                ("x=4,y=8", (8, 1023, 768), H100, 60),
                ("x=4,y=8,z=8", (8192, 4096), H100, None),
                ("x=4,y=8,z=8", (512, 512, 256), H100, 30),
                ("x=3,y=2,z=8", (6144, 12288), H100, 5),
            ]
        ],
    ],
)
def test_no_plan_loses_to_two_through_a_third_layout(mesh, shape, topology, count):
    found, early = losses(mesh, shape, topology, count)
    assert not found and early < 0.01


@pytest.mark.parametrize(
    "topology",
    [
        H100,
        Topology.two_level(
            8,
            intra=H100.links[0],
            inter=Link(latency_s=2e-5, peer_latency_s=1e-5, bytes_per_s=4e11),
        ),
    ],
)
def test_a_detour_on_a_cluster(topology):
    src, third, dst = (
        parse_layout(text, mesh="dp=4,tp=8", shape=(4096, 4096), dtype="bfloat16")
        for text in ("S(0),R", "S(0),S(1)", "S(1),S(1)")
    )
    whole, *legs = (
        plan_reshard(*ends, topology=topology) for ends in ((src, dst), (src, third), (third, dst))
    )
    assert whole.estimated_seconds <= 1.01 * sum(leg.estimated_seconds for leg in legs)
    assert not whole.stopped_early


SLOW_INSIDE = Topology.two_level(
    2, intra=Link(latency_s=5e-6, bytes_per_s=1e10), inter=Link(latency_s=2e-6, bytes_per_s=1e11)
)


@pytest.mark.parametrize(
    ("mesh", "shape", "topology", "texts"),
    [
        ("x=5,y=2", (4096, 4096), SLOW_INSIDE, "P,R S1,S1 S0,R"),
        ("x=2,y=4", (50257, 4096), H100, "P,P S1,P P,R"),  # in one node, to a Partial
        ("x=8,y=4", (4096, 4096), H100, "S0,S1 S0,R P,S0"),
        ("x=16,y=8", (384, 384, 96), SMALL_NODES, "P,S0 S0,R R,S0"),  # even, with short dims
        ("x=2,y=4", (1, 4096), None, "P,S1 P,R P,S0"),  # a cut dim with empty shards
        ("x=5,y=2", (12, 36), H100, "S0,S0 S0,R R,S0"),
        ("x=2,y=12", (1024, 2048), H100, "P,S1 R,S1 R,R"),  # the mesh does not line up with nodes
    ],
)
def test_detours_that_bounds_or_rounding_could_hide(mesh, shape, topology, texts):
    src, third, dst = (
        parse_layout(text, mesh=mesh, shape=shape, dtype="bfloat16") for text in texts.split()
    )
    whole, *legs = (
        plan.estimated_seconds or plan.traffic_bytes
        for ends in ((src, dst), (src, third), (third, dst))
        for plan in [plan_reshard(*ends, topology=topology)]
    )
    assert whole <= 1.01 * sum(legs)


def test_a_stop_is_tried_again_when_a_cheaper_way_onward_turns_up():
    src, third, dst = (
        parse_layout(text, mesh="x=2,y=4,z=8", shape=(4096, 4096), dtype="bfloat16")
        for text in ("P,P,P", "S1,S1,R", "R,R,S1")
    )
    router = Router(Request(True, H100))
    legs = [router.best(src, third), router.best(third, dst)]
    assert router.best(src, dst).cost <= 1.01 * sum(leg.cost for leg in legs)


def tiny_pair(names="x=5,y=2"):
    texts = ("P,P; split=padded", "S1,S0; split=padded")
    return [parse_layout(text, mesh=names, shape=(12, 36)) for text in texts]


def test_a_detour_on_a_tiny_uneven_shape():
    """Scattering the rows first sends 864 bytes, and then 768. One step sends 1,728."""
    plan = plan_reshard(*tiny_pair())
    assert plan.traffic_bytes == 1632
    checks.check_run(plan)
    checks.check_figures(plan)


def test_a_detour_never_splits_a_float16_sum():
    for dtype, reductions in (("bfloat16", 2), ("float16", 1)):
        ends = (
            parse_layout(text, mesh="x=4,y=8", shape=(4096, 4096), dtype=dtype)
            for text in ("P,P", "S1,S0")
        )
        steps = plan_reshard(*ends, topology=H100).steps
        assert min(sum(bool(step.reduce) for step in steps), 2) == reductions


def test_a_search_for_detours_that_stops_early_says_so(monkeypatch):
    monkeypatch.setattr(chains, "MOST_LEGS", 0)
    assert plan_reshard(*tiny_pair("early=5,y=2")).stopped_early
