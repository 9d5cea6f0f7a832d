import itertools
import json
import random

import numpy as np
import pytest

from placements import parse_layout
from planner import PlanError
from planner.backends import Emulator
from planner.cli import run
from planner.model import Rules, shard_state
from planner.pipeline import balance, plan_pipeline
from tests.support.data import load


def loads(costs, edges, pp):
    segments = [sum(costs[a:b]) for a, b in itertools.pairwise(edges)]
    return [sum(segments[stage::pp]) for stage in range(pp)]


def checked_loads(pipeline, costs):
    edges = [0, *(chunk.layers[1] for chunk in pipeline.chunks)]
    assert [chunk.layers for chunk in pipeline.chunks] == list(itertools.pairwise(edges))
    assert edges == sorted(set(edges)) and edges[-1] == len(costs)
    assert len(edges) == pipeline.pp * pipeline.vpp + 1
    assert list(pipeline.stage_costs) == loads(costs, edges, pipeline.pp)
    return pipeline.stage_costs


def test_each_stage_deals_its_layers_to_its_chunks_in_turn():
    for layers, vpp in itertools.product(itertools.product([3, 4, 8], repeat=3), [1, 2, 3]):
        dealt = [[len(range(count)[chunk::vpp]) for count in layers] for chunk in range(vpp)]
        stop = 0
        for j, chunk in enumerate(plan_pipeline(layers, vpp=vpp).chunks):
            start, stop = stop, stop + dealt[j // 3][j % 3]
            assert chunk == (j % 3, j // 3, (start, stop))
        assert stop == sum(layers)


@pytest.mark.parametrize("quick_steps", [20_000, 0])
def test_costs_are_balanced_as_well_as_by_brute_force(quick_steps, monkeypatch):
    monkeypatch.setattr(balance, "_QUICK_SEARCH_STEPS", quick_steps)
    monkeypatch.setattr(balance, "ANNEALING_STEPS", 200)
    rng = random.Random(quick_steps)
    for _ in range(150):
        pp, vpp = rng.randint(1, 3), rng.randint(1, 3)
        values = rng.choice([range(4), range(1, 100), [2, 2, 2, 14], [0.25, 1.5, 2]])
        costs = rng.choices(values, k=rng.randint(pp * vpp, 12))
        cuts = itertools.combinations(range(1, len(costs)), pp * vpp - 1)
        best = min(max(loads(costs, [0, *inner, len(costs)], pp)) for inner in cuts)
        pipeline = plan_pipeline(costs=costs, pp=pp, vpp=vpp)
        assert max(checked_loads(pipeline, costs)) == best == pipeline.floor_cost
        assert pipeline.optimal


def test_what_cannot_be_proven_is_not_claimed(monkeypatch, capsys):
    monkeypatch.setattr(balance, "SEARCH_STEPS", 1000)
    monkeypatch.setattr(balance, "ANNEALING_STEPS", 5000)
    costs = random.Random(0).choices(range(10**5, 10**6), k=120)
    pipeline = plan_pipeline(costs=costs, pp=8, vpp=4)
    assert pipeline.optimal is False
    assert sum(costs) / 8 <= pipeline.floor_cost < max(checked_loads(pipeline, costs))
    assert run(["pipeline", "--costs", str(costs), "--pp", "8", "--vpp", "4"]) == 0
    assert "not proven to be the least" in capsys.readouterr().out


def test_a_seven_layer_mlp_through_the_pipeline_equals_the_plain_one():
    rng = np.random.default_rng(0)
    weights = {f"mlp.{layer}.weight": rng.normal(size=(6, 6)) for layer in range(7)}
    expected = x = rng.normal(size=(5, 6))
    for weight in weights.values():
        expected = np.tanh(expected @ weight)

    stages = {"axis": "pp", "layers": [4, 3], "vpp": 2}
    rules = Rules({"mesh": "pp=2,dp=2", "stages": stages, "tensors": {"*": "R"}})
    held = shard_state(weights, rules)
    outputs = [
        parse_layout(text, mesh=rules.mesh[stage], shape=(5, 6), dtype="float64")
        for stage, text in enumerate(["S(0)", "S(0); sizes=0:1/4"])
    ]
    pipeline = plan_pipeline([4, 3], vpp=2)
    boundaries = pipeline.boundaries(outputs)
    assert [b[:3] for b in boundaries] == [(2, 0, 1), (4, 1, 0), (6, 0, 1)]
    shards = {0: x[:3], 1: x[3:]}
    for chunk, boundary in itertools.zip_longest(pipeline.chunks, boundaries):
        for layer in range(*chunk.layers):
            shards = {r: np.tanh(a @ held[r][f"mlp.{layer}.weight"]) for r, a in shards.items()}
        if boundary:
            shards = Emulator().run(boundary.plan, shards)
    assert [len(shards[rank]) for rank in (2, 3)] == [1, 4]
    np.testing.assert_allclose(np.concatenate([shards[2], shards[3]]), expected)


def test_the_json_of_the_command(capsys):
    assert run(["pipeline", "--layers", "4,3", "--vpp", "2", "--format", "json"]) == 0
    assert json.loads(capsys.readouterr().out)["chunks"] == [
        {"stage": 0, "chunk": 0, "layers": [0, 2]},
        {"stage": 1, "chunk": 0, "layers": [2, 4]},
        {"stage": 0, "chunk": 1, "layers": [4, 6]},
        {"stage": 1, "chunk": 1, "layers": [6, 7]},
    ]


def test_boundaries_between_unlike_meshes(capsys):
    line = "pipeline --costs 3,1x4 --pp 2 --vpp 2 --mesh tp=2 --mesh tp=4@2-5 --shape 8,8 "
    line += "--src P(sum) --dst S(0)"
    assert run([*line.split(), "--format", "json"]) == 0
    table = json.loads(capsys.readouterr().out)
    assert (table["stage_costs"], table["optimal"]) == ([4, 3], True)
    assert [(b["src_stage"], b["dst_stage"]) for b in table["boundaries"]] == [
        (0, 1),
        (1, 0),
        (0, 1),
    ]
    assert run(line.split()) == 0
    assert "1 -> 0  P(sum) on tp=4@2-5  S(0) on tp=2" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("--layers 4,1,3 --vpp 2", "stage 1 has 1 layer"),
        ("--layers 4,3 --vpp 0", "vpp must be at least 1"),
        ("--layers 4,,3", "'' is not a number"),
        ("--layers 4.5,3", "must be an integer"),
        ("--layers 4,3 --pp 3", "pp is 3"),
        ("--layers 999999999999", "past the limit"),
        ("--layers 2,2 --costs 1,1,1", "4 layers, and there are 3 costs"),
        ("--costs 1,2", "--costs and --pp"),
        ("--costs 1,-2 --pp 2", "'-2' is not a number from 0 up"),
        ("--costs 1,1e999 --pp 2", "not inf"),
        ("--costs 1x999999999 --pp 2", "past the limit"),
        ("--costs 1,2,3 --pp 2 --vpp 2", "at least 4 layers"),
        ("--layers 1,1 --mesh pp=2", "--shape"),
        ("--layers 1,1 --shape 4 --mesh pp=3", "the axis pp=2"),
        (
            "--layers 1,1 --shape 4 --mesh x=2 --mesh x=2",
            "rank 0 is in the meshes of stages 0 and 1",
        ),
        ("--layers 1,1 --shape 4 --src S(1)", "--src 'S(1)'"),
    ],
)
def test_bad_input_is_one_line(line, reason, capsys):
    assert run(["pipeline", *line.split()]) == 2
    [message] = capsys.readouterr().err.splitlines()
    assert reason in message


@pytest.mark.parametrize("cost", [float("nan"), -1, "1", True, None])
def test_a_cost_is_a_number_from_zero_up(cost):
    with pytest.raises(PlanError, match="a layer's cost"):
        plan_pipeline(costs=[1, cost], pp=1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_costs_may_be_narrow_floats(dtype):
    assert plan_pipeline(costs=np.array([1, 1, 2], dtype), pp=2).stage_costs == (2, 2)
    with pytest.raises(PlanError, match="a layer's cost"):
        plan_pipeline(costs=np.array([1, np.inf], dtype), pp=2)


def test_a_v_goes_down_the_stages_and_back_up_as_zbv_needs():
    case = load("stored_forms")["torchtitan-774"]
    pipeline = plan_pipeline([2] * 4, vpp=2, order="v")
    held = {str(s): [c.layers[0] for c in pipeline.chunks if c.stage == s] for s in range(4)}
    assert held == case["expected_layers_by_rank"]
    outputs = [parse_layout("R", mesh=f"x=1@{rank}", shape=(2,)) for rank in range(4)]
    crossings = [list(boundary[:3]) for boundary in pipeline.boundaries(outputs)]
    assert crossings == case["expected_other"]["boundaries"]

    ends = {"embedding": "first", "final_norm": "last", "lm_head": "last"}
    tensors = {name: {"layout": "R", "stage": stage} for name, stage in ends.items()}
    for stages in ({"layers": 8, "vpp": 2}, {"segments": [1] * 8}):
        table = {"axis": "pp", "order": "v", **stages}
        rules = Rules({"mesh": "pp=4", "stages": table, "tensors": tensors | {"*": "R"}})
        for rank, layers in held.items():
            for layer in layers:
                assert rules.layout(f"h.{layer}.w", (2,)).mesh.process_ids == (int(rank),)
        for name in ends:
            assert rules.layout(name, (2,)).mesh.process_ids == (case["expected_other"][name],)


def test_a_v_gives_each_stage_its_own_number_of_layers():
    chunks = plan_pipeline([5, 2], vpp=2, order="v").chunks
    assert list(chunks) == [(0, 0, (0, 3)), (1, 0, (3, 4)), (1, 1, (4, 5)), (0, 1, (5, 7))]


@pytest.mark.parametrize("stages", [[0, 1, 1, 0], [0, 1, 2, 2, 1, 0], [0, 1, 1, 0, 0, 1]])
def test_costs_in_a_v_are_balanced_as_well_as_by_brute_force(stages):
    def heaviest(edges):
        spans = list(zip(stages, itertools.pairwise(edges)))
        return max(sum(sum(costs[a:b]) for s, (a, b) in spans if s == each) for each in stages)

    rng, pp = random.Random(0), max(stages) + 1
    for _ in range(15):
        costs = [rng.randrange(12) for _ in range(9)]
        cuts = itertools.combinations(range(1, 9), len(stages) - 1)
        best = min(heaviest([0, *inner, 9]) for inner in cuts)
        found = plan_pipeline(costs=costs, pp=pp, vpp=len(stages) // pp, order="v")
        assert [chunk.stage for chunk in found.chunks] == stages
        assert heaviest([0, *(c.layers[1] for c in found.chunks)]) == best == found.floor_cost
