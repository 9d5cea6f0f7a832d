"""The emulator's allocations. guards.py measures the same plans on MPI."""

import numpy as np
import pytest

from planner.backends import Emulator
from tests.mpi import memory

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
