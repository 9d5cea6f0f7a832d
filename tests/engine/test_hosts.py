"""Programs that read shared memory give the emulator's bits, and send only between hosts."""

import random
from unittest import mock

import numpy as np
import pytest

from placements import parse_layout
from planner import plan_reshard
from planner.backends import Emulator
from planner.program import chunks, interleaving
from planner.program.host import Host, SharedBuffers
from planner.program.instructions import Communicate, Copy, Gather, Reduce
from planner.program.jobs import PlanJob, program_of
from tests.engine.test_gathers import GUARD, cyclic, dealt, stored
from tests.engine.test_styles import random_plan
from tests.support import oracle
from tests.support.hosts import run_on_hosts

STYLE = Emulator().style


def sharing(rng):
    """Return a random way to put ranks on hosts, and which arrays they share."""
    count, size, share = rng.choice([1, 1, 2, 3]), rng.randint(1, 4), rng.choice([1, 1, 0.6])
    return (lambda rank: rank // size % count), (lambda rank, name: rng.random() < share), share


def check_random_plan(rng):
    plan, (host_of, is_shared, share) = random_plan(rng), sharing(rng)
    expected, shards = oracle.make(plan.src)
    emulated, orders = Emulator().run(plan, shards), rng.choice(["C", "F", "CF"])
    shards = {rank: np.array(shard, order=rng.choice(orders)) for rank, shard in shards.items()}
    style = STYLE._replace(least_group=rng.choice([2, 32]))
    with mock.patch.multiple(chunks, ROUND_BYTES=64, READ_ROUND_BYTES=16, LEAST_MESSAGE_BYTES=8):
        results, between, scratch = run_on_hosts(
            PlanJob(plan), shards, style, host_of, is_shared, rng, orders[-1]
        )
    oracle.check(plan.dst, results, expected, tolerance=oracle.tolerance(plan.src))
    assert all(results[rank].tobytes() == emulated[rank].tobytes() for rank in emulated)
    assert scratch <= plan.scratch_bytes
    is_one_host = len({host_of(rank) for rank in plan.rank_ids}) == 1
    # Across hosts, an all_reduce of shards with gaps works in staging, which is private.
    if share == 1 and (is_one_host or all(step.kind != "all_reduce" for step in plan.steps)):
        assert all(host_of(sender) != host_of(receiver) for sender, receiver in between)


def test_random_plans():
    for seed in range(40):
        check_random_plan(random.Random(seed))


@pytest.mark.thorough
def test_many_more():
    for seed in range(40, 600):
        check_random_plan(random.Random(seed))


def on_one_host(plan):
    offer = SharedBuffers(frozenset(["source", "target"]))
    host = Host(tuple((rank, offer) for rank in plan.rank_ids))
    rounds = list(program_of(PlanJob(plan), 0, {"source": None, "target": None}, STYLE, host))
    scratch = max(sum(one.scratch.values()) for one in rounds)
    return [type(it) for one in rounds for it in one.instructions], scratch


@pytest.mark.parametrize(
    ("src", "dst", "mesh", "work"),
    [
        ("S0", "S1", "x=2", [Copy, Copy]),
        ("S0", "R", "x=64", [Copy] * 64),
        ("P", "S1", "x=4", [Reduce]),
        ("P", "R", "x=2", [Reduce]),
        ("P", "R", "x=4", [Reduce, Communicate, Copy, Copy, Copy]),
    ],
)
def test_a_rank_needs_no_buffer_and_waits_as_seldom_as_it_can(src, dst, mesh, work):
    plan = plan_reshard(*(parse_layout(text, mesh=mesh, shape=(64, 64)) for text in (src, dst)))
    assert on_one_host(plan) == ([*work, Communicate], 0)


def test_an_all_reduce_across_hosts_sends_nothing_inside_them():
    src, dst = (parse_layout(text, mesh="x=6", shape=(7, 5)) for text in ("P", "R"))
    (expected, shards), job = oracle.make(src), PlanJob(plan_reshard(src, dst))
    results, between, _ = run_on_hosts(
        job, shards, STYLE, lambda rank: rank // 3, lambda *_: True, random.Random(0)
    )
    oracle.check(dst, results, expected)
    assert {(sender // 3, receiver // 3) for sender, receiver in between} == {(0, 1), (1, 0)}


def test_short_runs_are_taken_from_a_table():
    src, dst = (cyclic((200, 200), (2, 2), (block, block)) for block in (3, 7))
    assert Gather in on_one_host(plan_reshard(src, dst))[0]


def check_block_cyclic(rng):
    shape = (*rng.choice([(), (), (3,)]), rng.randint(20, 70), rng.randint(20, 70))
    dtype, order = rng.choice(["int8", "float64"]), rng.choice("CF")
    grids = rng.choice([[(2, 2)] * 2, [(1, 3)] * 2, [(3, 2), (2, 3)]])
    ends = [(grid, [rng.choice([1, 2, 3, 4, 7]) for _ in grid]) for grid in grids]
    whole = np.random.default_rng(rng.getrandbits(32)).integers(-90, 90, shape).astype(dtype)
    plan = plan_reshard(*(cyclic(shape, *end, dtype) for end in ends))
    padding = [rng.choice([0, 3]) for _ in shape]
    shards, wanted = ({r: dealt(whole, *end, r) for r in plan.rank_ids} for end in ends)
    shards = {rank: stored(shard, order, padding)[0] for rank, shard in shards.items()}
    out = {rank: stored(np.full_like(it, GUARD), order, padding)[0] for rank, it in wanted.items()}
    with mock.patch.object(interleaving, "LEAST_BAND_BYTES", 1):
        results, _, scratch = run_on_hosts(
            PlanJob(plan), shards, STYLE, *sharing(rng)[:2], rng, out=out
        )
    assert all(np.array_equal(results[rank], wanted[rank]) for rank in wanted)
    assert scratch <= plan.scratch_bytes


@pytest.mark.parametrize("count", [6, pytest.param(80, marks=pytest.mark.thorough)])
def test_block_cyclic_arrays_in_any_memory(count):
    for seed in range(count):
        check_block_cyclic(random.Random(seed))
