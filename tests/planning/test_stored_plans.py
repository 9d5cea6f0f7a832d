"""Plan JSON: the stored samples open, and damage is refused."""

import dataclasses
import json

import pytest

from placements import parse_layout
from planner import Plan, PlanError, Topology, plan_reshard
from planner.backends import Emulator
from tests.support import checks, data

SAMPLES = data.ROOT / "tests" / "data" / "formats"


def sample():
    return json.loads((SAMPLES / "plan-v1-regular.json").read_text())


@pytest.mark.parametrize("name", ["regular", "exchange", "block-cyclic"])
def test_version_1_plans_open_and_run(name):
    text = (SAMPLES / f"plan-v1-{name}.json").read_text()
    plan, stored = Plan.from_json(text), json.loads(text)
    assert [step.kind for step in plan.steps] == [step["kind"] for step in stored["steps"]]
    assert plan.traffic_bytes == stored["traffic_bytes"]
    checks.check_run(plan)


def test_version_1_topologies_open():
    topology = Topology.load(SAMPLES / "topology-v1.toml")
    assert topology.units == (8, 32)
    assert [link.bytes_per_s for link in topology.links] == [2e11, 5e10, 1e11]
    assert dict(topology.links[0].collectives)["all_reduce"].bytes_per_s == 2.5e11


def test_a_topology_with_rings_and_trees_opens():
    topology = Topology.load(SAMPLES / "topology-v1-algorithms.toml")
    between = topology.links[1]
    assert between.rank_bytes_per_s == 1.25e10
    assert [(kind, it.algorithm, it.peer_latency_s) for kind, it in between.collectives] == [
        ("all_reduce", "tree", 2e-5),
        ("all_reduce", "ring", 4e-5),
    ]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p: p.update(version=2), "version 2 is unknown"),
        (lambda p: p.pop("steps"), "'steps'"),
        (lambda p: p["steps"].pop(), "not at the target"),
        (lambda p: p["steps"].pop(0), "step 1: no all_to_all"),
        (lambda p: p["steps"].reverse(), "step 1"),
        (lambda p: p["steps"][0].update(kind="slice"), "no slice step"),
        (lambda p: p["steps"][0].update(kind="teleport"), "the kinds are"),
        (lambda p: p["steps"][0].update(reduce="max"), "states reduce"),
        (lambda p: p["steps"][0].update(layout="S(7)"), "step 1.*8 dims"),
        (lambda p: p["src"].update(mesh=f"x={2**60}"), "past the limit"),
        (lambda p: p.update(traffic_bytes=1), "states traffic_bytes 1"),
        (lambda p: p.update(shape=[32, 16]), "states traffic_bytes"),
        (lambda p: p.update(shape="16"), "'shape'"),
        (lambda p: p.update(dtype="object"), "unknown dtype"),
        (lambda p: p.update(tiling=[[0, 1], [1, 1]]), "tiling"),
    ],
)
def test_damage_is_refused(damage, message):
    table = sample()
    damage(table)
    with pytest.raises(PlanError, match=message):
        Plan.from_json(json.dumps(table))


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1', "[" * 10**5, b"\xff\x00", None])
def test_what_is_no_plan_is_refused(text):
    with pytest.raises(PlanError):
        Plan.from_json(text)


def test_a_collective_over_cuts_that_do_not_nest_is_refused():
    """Gathering the minor axis of 2,2,1,0 does not give 3,2: a row would be lost."""
    flat, nested, half = (
        parse_layout(text, mesh="a=2,b=2", shape=(5, 3))
        for text in ("S0,S0; split=padded", "S0,S0", "S0,R")
    )
    plan = plan_reshard(nested, half, ops="regular")
    assert [step.kind for step in plan.steps] == ["all_gather"]
    wrong = Plan(flat, half, (dataclasses.replace(plan.steps[0], before=flat),))
    with pytest.raises(PlanError, match="no all_gather step"):
        Emulator().run(wrong, {})
