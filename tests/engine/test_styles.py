"""Every style of program gives the plan's result and traffic, within the plan's scratch."""

import contextlib
import random
from collections import Counter
from unittest import mock

import numpy as np
import pytest

from placements import parse_layout
from planner import PlanError, plan_reshard
from planner.backends import Emulator
from planner.backends.numpy_arrays import ARRAYS
from planner.backends.part import Part
from planner.model import plan_model
from planner.model.plans.lowering import ModelJob
from planner.program import chunks
from planner.program.instructions import Buffer, Collective, Communicate, Style
from planner.program.jobs import PlanJob
from tests import stress
from tests.support import oracle, problems

STYLES = {
    "messages": Style(),
    "as MPI": Style(2, free_steps_too=True, chunked=True, gathers=True),
    "as torch": Style(2, dense=True),
    "as redistribute": Style(2, free_steps_too=True, dense=True),
}


def random_plan(rng):
    ends = stress.problem(rng)
    options = {"topology": problems.topology(rng) if rng.random() < 0.2 else None}
    plan = plan_reshard(*ends, **options)
    with contextlib.suppress(PlanError):  # no regular plan, or a limit that cannot be met
        plan = plan_reshard(*ends, **options, ops=rng.choice(["any", "regular"]))
        if rng.random() < 0.3:
            plan = plan_reshard(*ends, **options, max_scratch=plan.scratch_bytes // 2)
    return plan


def check_style(name, rng):
    plan, emulator = random_plan(rng), Emulator()
    emulator.style = style = STYLES[name]
    expected, shards = oracle.make(plan.src)
    orders = rng.choice(["C", "F", "CF"])
    shards = {rank: np.array(shard, order=rng.choice(orders)) for rank, shard in shards.items()}
    with mock.patch.multiple(chunks, ROUND_BYTES=64, LEAST_MESSAGE_BYTES=8):
        results = emulator.run(plan, shards, order=orders[-1])
    oracle.check(plan.dst, results, expected, tolerance=oracle.tolerance(plan.src))
    assert all(result.flags[f"{orders[-1]}_CONTIGUOUS"] for result in results.values())
    plain = Emulator().run(plan, {rank: shard.copy() for rank, shard in shards.items()})
    assert all(results[rank].tobytes() == plain[rank].tobytes() for rank in results)
    if not style.dense:  # there, an uneven gather is padded
        assert emulator.traffic_bytes == plan.traffic_bytes
    if name != "as redistribute":  # there, a piece is packed once for each rank that wants it
        job = PlanJob(plan)
        for rank in job.subject.ranks:
            part = Part(job, rank, ARRAYS)
            program = part.program(part.bind(shards.get(rank), None, orders[-1]).strides, style)
            assert (program.scratch_bytes or 0) <= plan.scratch_bytes


@pytest.mark.parametrize("name", STYLES)
def test_random_plans(name):
    for seed in range(60):
        check_style(name, random.Random(f"{name} {seed}"))


def instructions(src, dst, mesh, style, strides=None, **options):
    ends = (parse_layout(text, mesh=mesh, shape=(2048, 1024), **options) for text in (src, dst))
    rounds = PlanJob(plan_reshard(*ends)).rounds(
        1, strides or {"source": None, "target": None}, style
    )
    return [instruction for one in rounds for instruction in one.instructions]


@pytest.mark.parametrize(
    ("src", "dst", "calls"),
    [
        ("S0", "R", ["all_gather"]),
        ("S0", "S1", ["all_to_all"]),
        ("P", "S1", ["all_to_all"]),
        ("P", "R", ["all_to_all", "all_gather"]),
    ],
)
def test_a_large_group_makes_a_call_or_two_and_no_messages(src, dst, calls):
    code = instructions(src, dst, "x=512", Emulator().style._replace(chunked=False))
    assert [i.call.kind for i in code if isinstance(i, Collective)] == calls
    assert not any(isinstance(i, Communicate) for i in code)


def test_a_library_never_holds_part_of_a_float16_sum():
    style = Style(2, library_reduces=lambda op, dtype: True)
    for dtype, first in (("bfloat16", "all_reduce"), ("float16", "all_to_all")):
        code = instructions("P", "R", "x=4", style, dtype=dtype)
        assert next(i.call.kind for i in code if isinstance(i, Collective)) == first


def test_fortran_arrays_are_packed_no_more_than_their_transposes():
    strides = {"source": (4, 4 * 512), "target": (4, 4 * 2048)}
    fortran = instructions("S0", "R", "x=4", Style(column_major=True), strides)
    plain = instructions("S1", "R", "x=4", Style())
    assert Counter(map(type, fortran)) == Counter(map(type, plain))


def test_a_buffer_of_another_dtype_is_cast_on_the_way():
    class Widening(ModelJob):
        def ports(self, rank):
            sources, targets = super().ports(rank)
            wide = np.dtype("float64")
            return sources, [p._replace(buffer=Buffer(p.buffer.name, wide)) for p in targets]

    src, dst = (
        {name: parse_layout(text, mesh="x=2", shape=(4, 6)) for name, text in zip("ab", texts)}
        for texts in (("S0", "P"), ("S1", "S1"))
    )
    plan = plan_model(dict.fromkeys("ab", ((4, 6), "float32")), src, dst)
    whole = np.arange(24, dtype="float32").reshape(4, 6) / 7
    shards = {rank: {"a": whole[2 * rank : 2 * rank + 2], "b": whole} for rank in range(2)}
    result = Emulator().run_job(Widening(plan), shards, None)[1]
    assert result["a"].dtype == result["b"].dtype == np.float64
    assert (result["a"] == whole[:, 3:]).all() and (result["b"] == 2 * whole[:, 3:]).all()


def test_an_out_with_interleaved_strides_is_written_and_one_that_repeats_is_refused():
    src, dst = (parse_layout(text, mesh="x=1", shape=(3, 2)) for text in ("S0", "S1"))
    job, whole = PlanJob(plan_reshard(src, dst)), np.arange(6, dtype="float32").reshape(3, 2)
    out = np.lib.stride_tricks.as_strided(np.zeros(8, "float32"), (3, 2), (8, 12))
    Emulator().run_job(job, {0: whole}, {0: out})
    assert (out == whole).all()
    repeating = np.lib.stride_tricks.as_strided(np.zeros(9, "float32"), (3, 2), (8, 16))
    with pytest.raises(PlanError, match="may overlap"):
        Emulator().run_job(job, {0: whole}, {0: repeating})
