"""Plan quality: against an exhaustive search, against the frameworks, and against the floor."""

import os
import re
import statistics
import subprocess
import sys

import networkx as nx
import pytest

from placements import Layout, ProcessMesh, Shard, parse_layout
from planner import Link, PlanError, Topology, plan_alternatives, plan_reshard, reshard_graph
from planner.plan.baseline_steps import paddle_layouts
from planner.plan.baselines import paddle_rule
from planner.search.even import astar
from planner.search.even.move_table import PricedSpace, Tables
from planner.search.even.pair_search import EvenSearch
from planner.search.even.states import OP_CODES, REPLICATED, Space
from planner.search.request import Request
from planner.search.reshard import CACHE_SIZE, cached_plan
from planner.steps.kinds import KINDS
from tests.support import checks, data
from tests.support.reference import Reference, merit

PEERS = data.load("peer_plans")["cases"]


@pytest.mark.parametrize("ops", ["regular", "any"])
@pytest.mark.parametrize(
    ("radices", "shape", "partials"),
    [
        ((2, 2), (8, 8), ["sum"]),
        ((2, 2), (4,), ["sum", "max", "avg"]),
        ((2, 3), (12, 6), ["sum"]),
        pytest.param((2, 2, 2), (4, 2), ["sum"], marks=pytest.mark.thorough),
    ],
)
def test_dijkstra_over_the_documented_moves_agrees_on_every_pair(radices, shape, partials, ops):
    reference = Reference(radices, shape, partials, exchange=ops == "any")
    states = reference.unstrided()
    layouts = {state: reference.layout(state) for state in states}
    for src, dst, best in reference.pairs(states):
        plan = plan_reshard(layouts[src], layouts[dst], ops=ops)
        assert not plan.stopped_early
        # On these tiny shapes an uneven scatter, which the reference lacks, can do better still.
        even = all(dim.is_even for step in plan.steps for dim in step.layout.dim_splits)
        assert merit(plan) == best if even else merit(plan) < best, (src, dst)


@pytest.mark.parametrize(("ops", "target"), [("any", 1.03), ("regular", 1.10)])
def test_recorded_problems(ops, target):
    ratios = []
    for case in PEERS:
        src, dst = data.peer_pair(case)
        plan = plan_reshard(src, dst, ops=ops)
        assert plan.traffic_bytes <= min(peer["traffic"] for peer in case["peers"].values())
        assert case["floor"] <= plan.floor_bytes <= plan.traffic_bytes
        assert plan.largest_shard_bytes == max(
            plan_reshard(e, e).largest_shard_bytes for e in (src, dst)
        )
        if ops == "any" and not case["src_partial"]:
            assert plan.traffic_bytes == case["floor"]
        ratios += [plan.traffic_bytes / case["floor"]] if case["floor"] else []
    assert statistics.geometric_mean(ratios) <= target


def test_paddles_rule_takes_the_recorded_steps():
    traces = data.load("paddle_traces")
    mesh = ProcessMesh.from_shape(traces["mesh_shape"])

    def short(placement):
        return f"S({placement.dim})" if placement.is_shard() else str(placement)[0]

    for case in traces["cases"]:
        src, dst = (
            Layout(mesh, map(data.placement, case[end]), shape=traces["shape"])
            for end in ("src", "dst")
        )
        stops = [list(map(short, layout.placements)) for layout in paddle_layouts(src, dst)]
        steps = [
            [axis, was, now]
            for before, after in zip(stops, stops[1:])
            for axis, (was, now) in enumerate(zip(before, after))
            if was != now
        ]
        assert (steps if case["status"] == "ok" else steps[: len(case["steps"])]) == case["steps"]


@pytest.mark.parametrize(
    ("src", "dst", "kinds"),
    [
        ("S(0)", "P", ["all_gather", "to_partial"]),  # Paddle 3.3.1 was seen to send the shards
        ("S(0)", "S(1)", ["all_to_all"]),
        ("P", "S(1)", ["reduce_scatter"]),
        ("R", "P", ["to_partial"]),
    ],
)
def test_paddles_rule_on_one_axis(src, dst, kinds):
    plan = paddle_rule(*(parse_layout(text, mesh="x=2", shape=(8, 8)) for text in (src, dst)))
    assert [step.kind for step in plan.steps] == kinds


def test_paddles_rule_costs_what_was_recorded():
    for case in PEERS[::5]:
        assert (
            paddle_rule(*data.peer_pair(case)).traffic_bytes
            == case["peers"]["paddle_model"]["traffic"]
        )


def test_the_public_graph_is_the_reference_graph():
    reference = Reference((2, 3), (6, 6))
    graph = reshard_graph(reference.mesh, (6, 6))
    layouts = {state: reference.layout(state) for state in reference.states}
    expected = {
        (layouts[a], layouts[b]): weight // 1000 * 4
        for a, b, weight in reference.graph.edges(data="weight")
    }
    assert isinstance(graph, nx.DiGraph)
    assert {(a, b): traffic for a, b, traffic in graph.edges(data="traffic_bytes")} == expected
    with pytest.raises(PlanError, match="past the limit"):
        reshard_graph(ProcessMesh.from_shape([16, 16]), (4096, 4096))


@pytest.mark.parametrize("latency", [0, 1e-8])
def test_dijkstra_agrees_on_a_topology(latency):
    links = [Link(latency_s=latency * n, bytes_per_s=1e10 / n**2) for n in (1, 3)]
    topology = Topology(links, units=[2])
    graph = reshard_graph(ProcessMesh.from_shape([2, 2]), (4, 4), topology=topology)
    shard = dict(graph.nodes(data="shard_bytes"))
    for dst in (node for node in graph if not node.partial_status and not node.split_factors):
        for src in (node for node in graph if not node.split_factors):

            def weight(_, after, edge, limit=max(shard[src], shard[dst])):  # noqa: B008
                allowed = shard[after] <= limit and edge["kind"] != "to_partial"
                return edge["weight"] if allowed else None

            plan = plan_reshard(src, dst, ops="regular", topology=topology)
            best = nx.dijkstra_path_length(graph, src, dst, weight)
            assert plan.estimated_seconds == pytest.approx(best, rel=1e-9, abs=0)


def pair(src, dst, mesh="x=4,y=2", shape=(16, 16)):
    return [parse_layout(text, mesh=mesh, shape=shape) for text in (src, dst)]


@pytest.mark.parametrize("shape", [(16, 16), (13, 11)])
def test_alternatives_differ_rise_in_cost_and_are_right(shape):
    ends = pair("S0,P", "S1,R", shape=shape)
    plans = plan_alternatives(*ends, 5)
    assert plans[0] == plan_reshard(*ends) and len(set(plans)) == 5
    assert [p.traffic_bytes for p in plans] == sorted(p.traffic_bytes for p in plans)
    for plan in plans:
        checks.check_run(plan)


def test_the_search_page_shows_a_true_move_of_each_kind():
    page = (data.ROOT / "docs/internals/search.md").read_text()
    rows = re.findall(r"^\|" + r" `(.+?)` \|" * 5 + r" (\d+) \|$", page, re.MULTILINE)
    assert sorted(row[0] for row in rows) == sorted(KINDS)
    names = {code: op for op, code in OP_CODES.items()} | {REPLICATED: "R"}
    for kind, src, dst, *written, traffic in rows:
        ends = pair(src, dst, "x=2,y=2", (8, 8))
        space, states = Space.around(*ends)
        for state, text in zip(states, written):
            roles = [names.get(held) or "({},{},{})".format(*space.digits[held]) for held in state]
            assert f"[{' '.join(roles)}]" == text
        priced = PricedSpace(space, Request(exchange=True))
        moves = [move for move, *_ in Tables(priced).of(*states).moves_from(states[0], True).each]
        [move] = [move for move in moves if move[:2] == (kind, states[1])]
        assert priced.step(states[0], move, ends).traffic_bytes == int(traffic)


def test_a_search_gives_the_same_answers_after_a_second_look():
    ends = pair("S0,P", "S1,R", "x=2,y=3", (6, 6))
    fresh, used = (EvenSearch.between(*ends, Request(exchange=True)) for _ in range(2))
    assert used.best() == used.best()
    assert list(used.routes(visits=2)) == list(fresh.routes(visits=2))


def test_a_search_that_stops_early_says_so(monkeypatch):
    monkeypatch.setattr(astar, "BUDGET", 1)
    plan = plan_reshard(*pair("S0,S1", "S1,S0", "early=4,y=2"), ops="regular")
    assert plan.stopped_early and "stopped early" in str(plan)
    checks.check_run(plan)


def test_the_cache_answers_repeats_and_is_bounded():
    assert plan_reshard(*pair("S0", "S1")) is plan_reshard(*pair("S0", "S1"))
    mesh = ProcessMesh([0, 1])
    for length in range(CACHE_SIZE + 10):
        plan_reshard(*[Layout(mesh, [Shard(0)], shape=(length,))] * 2)
    assert cached_plan.cache_info().currsize == CACHE_SIZE


@pytest.mark.thorough
def test_plans_do_not_depend_on_the_hash_seed():
    script = (
        "import random; from tests.support import problems; from planner import plan_reshard\n"
        "for seed in range(40): print(plan_reshard(*problems.pair(random.Random(seed))).to_json())"
    )
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", script], cwd=data.ROOT, env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in ("1", "2")
    }
    assert len(outputs) == 1
