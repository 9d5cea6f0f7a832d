"""Pairs whose best route leads away from the target first, and the limits on a search's work."""

import itertools
import random

import pytest

from placements import parse_layout
from planner import Link, Topology, plan_reshard
from planner.search.even import astar, move_table
from planner.search.request import Request
from planner.search.router import Router
from planner.search.uneven import shortest_path, single_steps
from tests.support import checks, problems

H100 = Topology.preset("h100")
SMALL_NODES = Topology.preset("h100", 4)
SLOW_INSIDE = Topology.two_level(
    2, intra=Link(latency_s=5e-6, bytes_per_s=1e10), inter=Link(latency_s=2e-6, bytes_per_s=1e11)
)


def layouts(mesh, shape, texts, dtype="bfloat16"):
    return [parse_layout(text, mesh=mesh, shape=shape, dtype=dtype) for text in texts.split()]


def cost(src, dst, topology, ops="any"):
    route = Router(Request(ops == "any", topology)).best(src, dst)
    return route.cost if route else float("inf")


def over_two_plans(src, third, dst, topology):
    return cost(src, dst, topology) / (cost(src, third, topology) + cost(third, dst, topology))


@pytest.mark.parametrize("count", [25, pytest.param(1500, marks=pytest.mark.thorough)])
def test_exchanges_never_make_a_plan_dearer(count):
    rng = random.Random(count)
    for _ in range(count):
        if rng.random() < 0.3:
            pair, topology = problems.pair(rng), problems.topology(rng)
        else:
            mesh = rng.choice(["3x2", "2x4", "4x6", "4x8", "2x3x2", "2x2x4", "5x2"])
            shape = rng.choice([(4096,), (4096, 4096), (1200, 1200), (50, 31), (12, 36), (8, 8)])
            roles = ["R", "P", *[f"S{dim}" for dim in range(len(shape))] * 2]
            texts = [",".join(rng.choice(roles) for _ in mesh.split("x")) for _ in range(2)]
            pair = layouts(mesh, shape, " ".join(texts))
            topology = rng.choice([H100, SMALL_NODES, SLOW_INSIDE, None])
        assert cost(*pair, topology) <= cost(*pair, topology, "regular"), (pair, topology)


def test_one_gather_beats_an_exchange_inside_a_node():
    """The gather leaves the cuts that the target needs, and takes its latency of 6.2 us."""
    plan = plan_reshard(*layouts("x=3,y=2", (4096,), "R,S0 S0,S0", "float32"), topology=H100)
    assert plan.estimated_seconds == pytest.approx(6.2e-6, rel=0.01)
    checks.check_run(plan)


def test_addends_change_places_with_replicas_to_be_summed_inside_a_node():
    plan = plan_reshard(*layouts("x=4,y=4", (64,), "P,R R,S0"), topology=SMALL_NODES)
    assert [step.kind for step in plan.steps] == ["permute", "reduce_scatter"]
    checks.check_run(plan)


def test_an_axis_is_factored_so_that_part_of_it_stays_inside_a_node():
    """On 8 ranks a node, the last 4 of an axis of 12 never leave one."""
    plan = plan_reshard(*layouts("x=2,y=12", (48,), "R,S0 R,R"), topology=H100)
    inside = [group for step in plan.steps for group in step.groups() if len(group) == 4]
    assert inside and all(len({rank // 8 for rank in group}) == 1 for group in inside)
    checks.check_run(plan)


def test_one_element_is_summed_a_prime_at_a_time():
    """One rank sends 11 messages in one step over 12 ranks, and 1 + 1 + 2 in three."""
    plan = plan_reshard(*layouts("x=12", (1,), "P S0", "int8"))
    assert plan.traffic_bytes == 4
    checks.check_run(plan)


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
def test_a_slice_before_a_step_across_nodes(topology):
    src, third, dst = (
        parse_layout(text, mesh="dp=4,tp=8", shape=(4096, 4096), dtype="bfloat16")
        for text in ("S(0),R", "S(0),S(1)", "S(1),S(1)")
    )
    whole, *halves = (
        plan_reshard(*ends, topology=topology) for ends in ((src, dst), (src, third), (third, dst))
    )
    assert whole.estimated_seconds <= 1.01 * sum(half.estimated_seconds for half in halves)
    assert not whole.stopped_early


@pytest.mark.parametrize(
    ("mesh", "shape", "topology", "texts"),
    [
        ("x=5,y=2", (4096, 4096), SLOW_INSIDE, "P,R S1,S1 S0,R"),
        ("x=2,y=4", (50257, 4096), H100, "P,P S1,P P,R"),  # in one node, to a Partial
        ("x=8,y=4", (4096, 4096), H100, "S0,S1 S0,R P,S0"),
        ("x=16,y=8", (384, 384, 96), SMALL_NODES, "P,S0 S0,R R,S0"),  # even, with short dims
        ("x=2,y=4", (1, 4096), None, "P,S1 P,R P,S0"),  # a cut dim with empty shards
        ("x=5,y=2", (12, 36), H100, "S0,S0 S0,R R,S0"),
        ("x=2,y=4,z=8", (4096, 4096), H100, "P,P,P S1,S1,R R,R,S1"),
        ("x=4,y=8,z=8", (1000003,), H100, "S0,P,R S0,R,P S0,R,S0"),
        ("x=6,y=4,z=8", (8, 1023, 768), H100, "S0,S1,R S1,S1,S0 S1,S1,S1"),
    ],
)
def test_a_plan_is_as_cheap_as_two_through_a_third_layout(mesh, shape, topology, texts):
    assert over_two_plans(*layouts(mesh, shape, texts), topology) <= 1.01


def test_estimates_lose_little_on_a_mesh_that_does_not_line_up():
    """A* picks the digits to gather by estimated prices, and its choice here is 7% slower."""
    assert over_two_plans(*layouts("x=2,y=12", (1024, 2048), "P,S1 R,S1 R,R"), H100) <= 1.07


def test_a_shortcut_is_priced_even_if_its_guess_is_high():
    """Once x is gathered, each node happens to hold all that its ranks want."""
    texts = ("S(0,order=1),S(0),S(0)", "S(0),R,R; split=balanced")
    plan = plan_reshard(*(parse_layout(t, mesh="2x2x3", shape=(97,)) for t in texts), topology=H100)
    assert plan.estimated_seconds == pytest.approx(31.1e-6, rel=0.01)
    checks.check_run(plan)


def test_an_end_with_no_cut_points_is_guessed_well_enough_to_exchange_and_then_gather():
    src = parse_layout("R,S(1,order=1),S(1,factor=3)", mesh="3x3x3", shape=(210, 420))
    dst = parse_layout("S(0),S(1),R", mesh="17x8x2", shape=(210, 420))
    third = parse_layout("S(0),S(1),S(1)", mesh="17x8x2", shape=(210, 420))
    assert over_two_plans(src, third, dst, H100) <= 1


def test_moves_that_float16_forbids_are_not_built(monkeypatch):
    """They would be dropped before the budget counted them, and this pair has 68,000."""
    built, real = [], move_table.MoveTable._priced
    monkeypatch.setattr(
        move_table.MoveTable, "_priced", lambda *given: (built.extend(given[2]), real(*given))[1]
    )
    cost(*layouts("64x6x5", (5040, 5040), "P,S0,S0 P,S1,R", "float16"), None)
    assert 0 < len(built) < astar.GIVE_UP


def tiny_pair(names="x=5,y=2"):
    texts = ("P,P; split=padded", "S1,S0; split=padded")
    return [parse_layout(text, mesh=names, shape=(12, 36)) for text in texts]


def test_two_steps_on_a_tiny_uneven_shape():
    """Scattering the rows first sends 864 bytes, and then 768. One step sends 1,728."""
    plan = plan_reshard(*tiny_pair())
    assert plan.traffic_bytes == 1632
    checks.check_run(plan)
    checks.check_figures(plan)


def test_no_route_splits_a_float16_sum():
    for dtype, reductions in (("bfloat16", 2), ("float16", 1)):
        ends = (
            parse_layout(text, mesh="x=4,y=8", shape=(4096, 4096), dtype=dtype)
            for text in ("P,P", "S1,S0")
        )
        steps = plan_reshard(*ends, topology=H100).steps
        assert min(sum(bool(step.reduce) for step in steps), 2) == reductions


def test_a_search_through_waypoints_that_stops_early_says_so(monkeypatch):
    assert not plan_reshard(*tiny_pair()).stopped_early
    monkeypatch.setattr(shortest_path, "BUDGET", 0)
    monkeypatch.setattr(shortest_path, "GIVE_UP", 0)
    plan = plan_reshard(*tiny_pair("early=5,y=2"))
    assert plan.stopped_early
    checks.check_run(plan)


@pytest.mark.parametrize("ops", ["any", "regular"])
@pytest.mark.parametrize("shape", [(48, 48), (47, 49)])
def test_a_plan_says_so_if_a_star_gave_up_with_no_path(monkeypatch, ops, shape):
    def plan(axis):
        ends = layouts(f"{axis}=4,y=3", shape, "S0,P S1,R")
        return plan_reshard(*ends, ops=ops, topology=H100)

    assert not plan("patient").stopped_early
    monkeypatch.setattr(astar, "GIVE_UP", 0)
    assert plan("hasty").stopped_early
    checks.check_run(plan("hasty"))


@pytest.mark.parametrize(
    ("mesh", "shape", "texts", "most_us"),
    [
        ("96x12x6", (50257, 12288), "P,S0,S1 S1,S0,R", 910),
        ("12x12x12", (1000, 1000), "P,S1,P S1,S0,S0", 136.5),
        ("6x6x6", (1, 77), "P,S1,P S1,S0,S0", 90.1),
    ],
)
def test_the_hardest_pairs_take_few_moves_and_prices(monkeypatch, mesh, shape, texts, most_us):
    """Work is counted and not timed. `most_us` keeps it from being saved by a worse plan."""
    calls = {"_extend": itertools.count(), "_priced": itertools.count()}

    def counted(real):
        return lambda *arguments: (next(calls[real.__name__]), real(*arguments))[1]

    for owner, name in ((astar.Pass, "_extend"), (single_steps.SingleSteps, "_priced")):
        monkeypatch.setattr(owner, name, counted(getattr(owner, name)))
    assert cost(*layouts(mesh, shape, texts, "float32"), H100) <= most_us * 1e15
    assert 0 < next(calls["_extend"]) < 250 and 0 < next(calls["_priced"]) < 250
