import dataclasses
import json

import numpy as np
import pytest

from placements import parse_layout
from planner import CustomCollective, Link, Plan, PlanError, Topology, plan_reshard
from planner.backends import Emulator
from tests.support import custom, data, oracle
from tests.support.launch import launch


def declare(function=print, **options):
    return CustomCollective(
        "mine", "all_reduce", function=function, **{"cost": lambda s: 0} | options
    )


@pytest.mark.parametrize("kind", custom.PAIRS)
def test_it_is_named_stored_and_called(kind):
    calls = []
    mine = custom.through_member_zero(kind, calls)
    plan = Plan.from_json(custom.planned(kind, [mine]).to_json())
    assert plan == custom.planned(kind, [mine]) and f"{kind} ({mine.name})" in str(plan)
    assert plan.estimated_seconds < custom.planned(kind, []).estimated_seconds
    expected, shards = oracle.make(plan.src)
    with pytest.raises(PlanError, match=f"needs the custom {kind} '{mine.name}'"):
        Emulator().run(plan, shards)
    oracle.check(plan.dst, Emulator(collectives=[mine]).run(plan, shards), expected)
    groups = [group for step in plan.steps if step.custom for group in step.groups()]
    assert sorted(ranks for _, ranks, _ in calls) == sorted(g for g in groups for _ in g)


def test_it_is_picked_only_where_it_applies_and_is_cheaper():
    def picked(shape=(8, 12), limit=None, **options):
        plan = custom.planned("all_reduce", [declare(**options)], shape, max_scratch=limit)
        return [step.custom for step in plan.steps if step.custom]

    def small(step):
        return step.shard_bytes <= 4096

    built_in = custom.planned("all_reduce", []).estimated_seconds
    assert picked(applies=small) == picked(cost=lambda step: built_in * 0.99) == ["mine"]
    assert picked(cost=lambda step: built_in * 1.01) == picked(applies=lambda step: False) == []
    assert picked((7, 12)) == picked(limit=200) == []
    large = custom.planned("all_reduce", [declare(applies=small)], (800, 12))
    assert not any(step.custom for step in large.steps)


def test_it_changes_the_plan_and_not_only_one_step():
    links = [Link(latency_s=1e-6, bytes_per_s=rate) for rate in (1e11, 1e9)]
    ends = [parse_layout(text, mesh="x=8", shape=(2**20,)) for text in ("P", "R")]
    options = {"topology": Topology(links, units=[4])}
    assert len(plan_reshard(*ends, **options).steps) == 3
    whole = declare(applies=lambda step: len(step.groups()) == 1)
    assert [s.custom for s in plan_reshard(*ends, collectives=[whole], **options).steps] == ["mine"]


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda send, out, group: 1 / group.index, ZeroDivisionError, "division"),
        (lambda send, out, g: g.exchange({}, {1 - g.index: out}), PlanError, "sends no more"),
        (lambda send, out, g: g.exchange({1 - g.index: send}, {}), PlanError, "never received"),
        (lambda send, out, g: g.exchange({5: send}, {}), PlanError, "not the index"),
    ],
)
def test_a_faulty_function_ends_the_emulation(function, error, message):
    plan = custom.planned("all_reduce", [declare(function)])
    with pytest.raises(error, match=message):
        Emulator(collectives=[declare(function)]).run(plan, oracle.make(plan.src)[1])


def test_bad_declarations():
    plan = custom.planned("all_reduce", [declare()])
    for attempt, message in [
        (lambda: dataclasses.replace(declare(), kind="permute"), "one of all_gather"),
        (lambda: declare(cost=1e-6), "must be callable"),
        (lambda: custom.planned("all_reduce", [declare(cost=lambda s: -1)]), "0 or more seconds"),
        (lambda: Emulator(collectives=[declare(), declare()]), "different names"),
        (lambda: plan_reshard(plan.src, plan.dst, collectives=[declare()]), "need a topology"),
        (
            lambda: Plan.from_json(json.dumps(json.loads(plan.to_json()) | {"topology": None})),
            "custom",
        ),
    ]:
        with pytest.raises(PlanError, match=message):
            attempt()


def test_a_stored_plan_with_one_opens():
    plan = Plan.from_json((data.ROOT / "tests/data/formats/plan-v1-custom.json").read_text())
    assert [step.custom for step in plan.steps] == ["my_all_reduce"]
    assert plan.estimated_seconds == pytest.approx(1e-7)


@pytest.mark.thorough
def test_on_mpi():
    assert launch(4, "tests.mpi.custom").count("custom collectives ran") == 4


def test_a_function_may_return_out_but_no_other_array():
    def run(function):
        mine = CustomCollective("mine", "all_reduce", function=function, cost=lambda step: 0)
        plan = custom.planned("all_reduce", [mine])
        shards = {rank: np.ones((4, 12), np.float32) for rank in range(4)}
        return Emulator(collectives=[mine]).run(plan, shards)

    assert (run(lambda send, out, group: np.multiply(send, 2, out=out[:]))[0] == 2).all()
    with pytest.raises(PlanError, match="'mine' returned a new array"):
        run(lambda send, out, group: send * 2)
