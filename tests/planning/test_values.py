"""Element types, and the values that Partials take."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from placements import Layout, Partial, ProcessMesh, Replicate, Shard, parse_layout
from planner import PlanError, plan_reshard
from planner.backends import Emulator
from tests.support import checks

LINE, SQUARE = ProcessMesh.from_shape([4]), ProcessMesh.from_shape([2, 2])
DTYPES = "bool int8 uint8 int16 uint32 int64 uint64 float16 bfloat16 float8_e4m3fn float8_e5m2"
DTYPES += " float32 float64 longdouble complex64 complex128"


def planned(src, dst, shape=(4,), dtype="float32", mesh=LINE, **options):
    ends = (parse_layout(text, mesh=mesh, shape=shape, dtype=dtype) for text in (src, dst))
    return plan_reshard(*ends, **options)


@pytest.mark.parametrize("dtype", DTYPES.split())
def test_every_dtype(dtype):
    dtype = np.longdouble if dtype == "longdouble" else dtype
    for src, dst in (("S0,S1", "S1,S0"), ("P,S0", "R,R"), ("S0,R", "P,P")):
        checks.check_run(planned(src, dst, (7, 5), dtype, SQUARE), strided=True)
    if "complex" not in str(dtype):
        checks.check_run(planned("S0,S1", "P(max),P(min)", (7, 5), dtype, SQUARE))


@pytest.mark.parametrize("dtype", ["int8", pytest.param("float32", marks=pytest.mark.thorough)])
def test_every_mix_of_ops_on_either_side(dtype):
    ops = ["sum", "max", "prod"] + ["avg"] * (dtype == "float32")
    kinds = [Replicate(), Shard(0), *map(Partial, ops)]
    layouts = [Layout(SQUARE, p, shape=(6,), dtype=dtype) for p in itertools.product(kinds, kinds)]
    for src, dst in itertools.product(layouts, layouts):
        if dst.partial_status:
            checks.check_run(plan_reshard(src, dst))


def test_sum_keeps_the_value_on_coordinate_zero_and_max_everywhere():
    value = np.array([3, -5, 7, 1], np.int32)
    shards = dict.fromkeys(range(4), value)
    summed = Emulator().run(planned("R", "P(sum)", dtype="int32"), shards)
    assert [shard.tolist() for shard in summed.values()] == [value.tolist()] + [[0] * 4] * 3
    largest = Emulator().run(planned("R", "P(max)", dtype="int32"), shards)
    assert [shard.tolist() for shard in largest.values()] == [value.tolist()] * 4


def test_values_are_never_scaled_up():
    assert [s.kind for s in planned("S0", "P(avg)").steps] == ["all_gather", "to_partial"]
    assert [s.kind for s in planned("P(avg)", "P(sum)").steps] == ["scale"]
    big = dict.fromkeys(range(4), np.full(4, 60000, np.float16))
    assert (Emulator().run(planned("P(avg)", "R", dtype="float16"), big)[0] == 60000).all()


@pytest.mark.parametrize("length", [3, 4])
def test_narrow_floats_are_not_scaled_down(length):
    tiny = dict.fromkeys(range(4), np.full(length, 6e-8, np.float16))
    results = Emulator().run(planned("P(avg)", "P(sum)", (length,), "float16"), tiny)
    assert (sum(results.values()) == tiny[0]).all()


@pytest.mark.parametrize("length", [63, 64])
def test_a_narrow_sum_waits_for_an_earlier_avg(length):
    shards = {rank: np.full(length, 20000 if rank < 4 else -19008, np.float16) for rank in range(8)}
    plan = planned("P(avg),P(sum)", "R,R", (length,), "float16", "x=2,y=4")
    assert (Emulator().run(plan, shards)[0] == 1984).all()


@pytest.mark.parametrize("dst", ["R", "S0"])
def test_narrow_floats_accumulate_in_float32(dst):
    addends = [256, 1, 1, 0]  # in bfloat16, 256 + 1 is 256
    shards = {rank: np.full(4, addends[rank], ml_dtypes.bfloat16) for rank in range(4)}
    assert (Emulator().run(planned("P", dst, dtype="bfloat16"), shards)[3] == 258).all()


@pytest.mark.parametrize("ranks", [[2, 0, 3, 1], [[2, 0], [3, 1]]])
@pytest.mark.parametrize("dst", ["R", "S0"])
def test_addends_combine_in_coordinate_order(dst, ranks):
    mesh = ProcessMesh(ranks)
    addends = np.random.default_rng(0).standard_normal((4, 400)).astype(np.float32) * 1e3
    shards = dict(zip(mesh.process_ids, addends))
    results = Emulator().run(
        planned("P " * mesh.ndim, f"{dst} " * mesh.ndim, (400,), mesh=mesh), shards
    )
    expected = ((addends[0] + addends[1]) + addends[2]) + addends[3]
    assert results[1].tobytes() == (expected if dst == "R" else expected[300:]).tobytes()


def test_a_cyclic_layout_of_many_runs():
    src = Layout(SQUARE, [Shard(0, split_factor=100), Shard(1, split_factor=50)], shape=(200, 100))
    checks.check_run(plan_reshard(src, Layout(SQUARE, [Shard(1), Shard(0)], shape=(200, 100))))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({2: None}, r"rank 2 has no shard.*float32\[1\]"),
        ({2: np.zeros(2, np.float32)}, r"rank 2's shard is float32\[2\], not float32\[1\]"),
        ({2: np.zeros(1)}, "float64"),
        ({2: [0.0]}, "numpy array"),
        ({9: np.zeros(1, np.float32)}, "rank 9"),
    ],
)
def test_bad_shards(change, message):
    shards = dict.fromkeys(range(4), np.zeros(1, np.float32))
    with pytest.raises(PlanError, match=message):
        Emulator().run(planned("S0", "R"), shards | change)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dst": Layout(LINE, shape=(5,))}, r"\(4,\) and \(5,\)"),
        ({"dst": Layout(LINE, shape=(4,), dtype="int8")}, "float32 and int8"),
        ({"dst": "R"}, "must be a Layout"),
        ({"ops": "all"}, "'any' or 'regular'"),
        ({"topology": "h100"}, "Topology.preset"),
        ({"max_scratch": -1}, "whole number"),
        ({"max_scratch": "lots"}, "not a size"),
    ],
)
def test_bad_requests(options, message):
    whole = Layout(LINE, shape=(4,))
    with pytest.raises(PlanError, match=message):
        plan_reshard(**{"src": whole, "dst": whole} | options)
