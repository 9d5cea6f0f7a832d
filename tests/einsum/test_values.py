"""Planned einsums run on the emulator, and give what numpy.einsum gives."""

import numpy as np
import pytest
from hypothesis import given, settings

from placements import Layout, Partial, ProcessMesh, Shard, parse_layout
from placements.reductions import OPS
from planner.backends import Emulator
from planner.einsum import plan_einsum
from tests.einsum import einsums
from tests.support import oracle, problems

LINE = ProcessMesh.from_shape({"x": 3})
GRID = ProcessMesh.from_shape({"x": 2, "y": 2})


def run(equation, operands, dst=None, **options):
    plan = plan_einsum(equation, *operands, dst=dst, **options)
    wholes, shards = zip(*[oracle.make(layout, seed) for seed, layout in enumerate(operands)])
    fitted = [Emulator().run(reshard, held) for reshard, held in zip(plan.inputs, shards)]
    computed = {}
    for rank in plan.output.src.mesh.process_ids:
        arrays = [held[rank] for held in fitted]
        computed[rank] = plan.compute(rank, *arrays)
        assert not any(np.shares_memory(computed[rank], array) for array in arrays)
    assert plan.layout.dtype == np.result_type(*[layout.dtype for layout in operands])
    expected = einsums.expected(equation, wholes, plan.layout.dtype)
    result = Emulator().run(plan.output, computed)
    oracle.check(dst or plan.layout, result, expected, tolerance=einsums.tolerance(operands))
    for layout in [plan.output.src, *(reshard.dst for reshard in plan.inputs)]:
        assert layout == parse_layout(
            str(layout), mesh=layout.mesh, shape=layout.shape, dtype=layout.dtype
        )
    return plan


@settings(max_examples=50)
@given(problems.drawn(einsums.problem))
def test_random_einsums(problem):
    run(*problem)


@pytest.mark.parametrize("op", OPS)
def test_only_a_linear_partial_passes_through_a_product(op):
    dtype = "bool" if op in ("any", "all") else "float64"
    a, b = Layout(LINE, [Partial(op)], shape=(4, 5), dtype=dtype), {"shape": (5, 2), "dtype": dtype}
    linear = op in ("sum", "avg", "any")
    assert (run("ij,jk", [a, Layout(LINE, **b)]).traffic_bytes == 0) == linear
    assert (run("ij->i", [a]).traffic_bytes == 0) == linear
    assert run("ij,jk", [a, Layout(LINE, [Partial(op)], **b)]).traffic_bytes > 0
    assert run("ij->ji", [a]).layout.placements == (Partial(op),)


def test_a_partial_that_wraps_is_reduced_before_it_is_widened():
    narrow = Layout(LINE, [Partial()], shape=(4,), dtype="int8")
    plan = run("i,i", [narrow, Layout(LINE, shape=(4,), dtype="int64")])
    assert not plan.inputs[0].dst.partial_status


@pytest.mark.parametrize(
    ("equation", "sources", "result"),
    [
        ("ij,jk->ik", ["R,R", "R,R"], "R,R"),
        ("ij,jk->ik", ["S(0),R", "R,S(1)"], "S(0),S(1)"),
        ("ij,jk->ik", ["S(1),R", "R,R"], "P(sum),R"),
        ("ij,jk->ik", ["P(sum),R", "R,P(avg)"], "P(sum),P(avg)"),
        ("ij,jk->ik", ["_S(1,2),S(1)", "R,R"], "P(sum),P(sum)"),
        ("ij,jk->ik", ["S(0),R; sizes=0:1/8", "R,R"], "S(0),R; sizes=0:1/8"),
        ("ij,ij->ij", ["[(y,x),None]; split=padded", "R,R"], "[(y,x),None]; split=padded"),
        ("ij->ji", ["S(0),P(max)"], "S(1),P(max)"),
        ("ii->i", ["S(1),R"], "S(0),R"),
        ("ii", ["S(0),S(0)"], "P(sum),P(sum)"),
    ],
)
def test_operands_that_fit_move_nothing(equation, sources, result):
    plan = run(equation, [parse_layout(text, mesh=GRID, shape=(9, 9)) for text in sources])
    assert plan.traffic_bytes == 0
    assert plan.layout == parse_layout(result, mesh=GRID, shape=plan.layout.shape)


def test_two_split_rules_meet_in_one_result():
    mesh = ProcessMesh.from_shape({"x": 3, "y": 3})
    a = parse_layout("S(0),R; split=balanced", mesh=mesh, shape=(7,))
    plan = run("i,j", [a, parse_layout("R,S(0)", mesh=mesh, shape=(7,))])
    assert plan.traffic_bytes == 0
    assert plan.layout.local_shape(8) == (2, 1)


def test_a_mesh_and_its_refinement_work_together():
    coarse = ProcessMesh.from_shape({"x": 4})
    fine = coarse.split_axis("x", {"a": 2, "b": 2})
    operands = [Layout(mesh, [Shard(0)], shape=(8,)) for mesh in (coarse, fine)]
    assert run("i,i->i", operands).traffic_bytes == 0


def test_regular_collectives_only():
    operands = [parse_layout(text, mesh=GRID, shape=(5, 5)) for text in ("S(0),S(1)", "S(0),S(0)")]
    plan = run("ij,jk", operands, Layout(GRID, [Shard(1)], shape=(5, 5)), ops="regular")
    assert all(step.kind != "exchange" for p in (*plan.inputs, plan.output) for step in p.steps)
