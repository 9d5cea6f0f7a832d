"""Reshards of values near the limits of their types."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from placements import Layout, Partial, ProcessMesh, parse_layout
from planner import Plan, Topology, plan_alternatives, plan_reshard, reshard_graph
from planner.backends import Emulator
from tests import stress
from tests.support import oracle
from tests.support.data import ROOT


@settings(max_examples=250)
@given(st.randoms(use_true_random=True))
def test_limits_signed_zeros_infinities_and_nan_come_through(rng):
    stress.extreme(rng)


def cancelling(src, large):
    """Shards whose first half of addends is `large`, and whose second half is `-large`."""
    counts = [src.mesh.shape[axis] for axis in src.partial_status]
    signs = np.repeat([1, -1], np.prod(counts) // 2).reshape(*counts, *[1] * src.ndim)
    addends = np.broadcast_to((signs * large).astype(src.dtype), (*counts, *src.shape))
    return oracle.shards_of(src, addends)


@pytest.mark.parametrize(("dtype", "large"), [("float16", 4e4), ("float8_e4m3fn", 448)])
@pytest.mark.parametrize(
    ("mesh", "shape", "src", "dst", "topology"),
    [
        ("x=4", (2097152,), "P", "R", Topology.preset("h100", 2)),
        ("x=6,y=2", (1000, 1024), "P,R", "R,S1", None),
        ("x=2,y=2", (6,), "P,P", "P,R", None),
        ("x=2,y=2", (7,), "P(avg),P", "S0,R", None),
        ("x=2,y=2,z=2", (7,), "P,P(avg),P", "R,S0,R", Topology.preset("h100", 2)),
    ],
)
def test_a_sum_that_fits_in_the_end_does_not_overflow(
    mesh, shape, src, dst, topology, dtype, large
):
    src, dst = (parse_layout(text, mesh=mesh, shape=shape, dtype=dtype) for text in (src, dst))
    plan, emulator = plan_reshard(src, dst, topology=topology), Emulator()
    for shard in emulator.run(plan, cancelling(src, large)).values():
        assert not shard.astype(np.float32).any()
    assert emulator.traffic_bytes == plan.traffic_bytes


def test_alternatives_and_the_graph_keep_a_float16_sum_in_one_step():
    src, dst = (parse_layout(t, mesh="x=2,y=2", shape=(8,), dtype="f16") for t in ("P,P", "R,R"))
    for plan in plan_alternatives(src, dst, 6):
        assert sum(step.reduce is not None for step in plan.steps) == 1
    after = reshard_graph(src.mesh, (8,), dtype="f16").successors(src)
    assert not any(layout.partial_status for layout in after)


def test_bfloat16_has_the_range_to_reduce_inside_nodes_first():
    src, dst = (parse_layout(text, mesh="x=4", shape=(2**21,), dtype="bf16") for text in "PR")
    plan = plan_reshard(src, dst, topology=Topology.preset("h100", 2))
    assert sum(step.reduce is not None for step in plan.steps) == 2


def test_a_stored_plan_that_reduces_float16_in_two_steps_still_runs():
    plan = Plan.from_json((ROOT / "tests/data/formats/plan-v1-two-reductions.json").read_text())
    assert sum(step.reduce is not None for step in plan.steps) == 2
    expected, shards = oracle.make(plan.src)
    oracle.check(plan.dst, Emulator().run(plan, shards), expected)


@pytest.mark.parametrize(
    ("dtype", "text"), list(itertools.product(["float32", "bfloat16", "complex64"], ["S0", "R"]))
)
def test_negative_zero_survives_a_trip_through_a_sum(dtype, text):
    mesh = ProcessMesh.from_shape({"x": 2})
    plain = parse_layout(text, mesh=mesh, shape=(4,), dtype=dtype)
    partial = Layout(mesh, [Partial()], shape=(4,), dtype=dtype)
    shards = dict.fromkeys(range(2), -np.zeros(plain.local_shape(0), plain.dtype))
    there = Emulator().run(plan_reshard(plain, partial), shards)
    assert (there[0] + there[1]).tobytes() == (-np.zeros(4, plain.dtype)).tobytes()
    assert Emulator().run(plan_reshard(partial, plain), there)[1].tobytes() == shards[1].tobytes()
