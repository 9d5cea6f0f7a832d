"""The emulator's allocations. guards.py measures the same plans on MPI."""

import contextlib
import random

import numpy as np
import pytest

from planner import PlanError, plan_reshard
from planner.backends import Emulator
from planner.backends.local import Workspace
from planner.backends.lowering import Lowering
from tests.mpi import memory
from tests.support import problems

PLANS = dict(memory.plans())


@pytest.mark.parametrize("name", PLANS)
def test_the_emulator_allocates_only_results_and_each_ranks_scratch(name):
    plan = PLANS[name]
    shards = {
        rank: np.zeros(plan.src.local_shape(rank), plan.src.dtype, order="CF"[rank % 2])
        for rank in plan.src.mesh.process_ids
    }
    with memory.Peak() as peak:
        results = Emulator().run(plan, shards)
    extra = peak.bytes - sum(result.nbytes for result in results.values())
    assert 0 < extra <= 4 * plan.scratch_bytes + 2 * memory.INDEX_BYTES


def test_no_rank_of_a_random_plan_reserves_more_than_the_plan_says():
    for seed in range(40):
        rng = random.Random(seed)
        pair = problems.pair(rng, 8)
        plan = plan_reshard(*pair)
        with contextlib.suppress(PlanError):
            plan = plan_reshard(*pair, max_scratch=plan.scratch_bytes // rng.choice([1, 2, 3]))
        for rank in {*plan.src.mesh.process_ids, *plan.dst.mesh.process_ids}:
            space, orders = Workspace(plan.src.dtype), rng.choices([True, False], k=2)
            lowering = Lowering(plan, rank)
            for one in lowering.rounds(source_contiguous=orders[0], target_contiguous=orders[1]):
                space.reserve(one.scratch)
            assert sum(b.nbytes for b in space.buffers if b is not None) <= plan.scratch_bytes, seed
