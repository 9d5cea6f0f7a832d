"""Everything that must hold of any plan."""

import numpy as np

from planner import Plan
from planner.backends import Emulator
from tests.support import oracle


def awkward(array):
    """The same values, read-only and not contiguous."""
    if array.ndim:
        array = np.repeat(array.T, 2, axis=0)[::2].T
    array.flags.writeable = False
    return array


def check_run(plan, *, strided=False):
    """Run a plan on the emulator, and compare values and bytes with the oracle."""
    expected, shards = oracle.make(plan.src)
    if strided:
        shards = {rank: awkward(shard) for rank, shard in shards.items()}
    before = {rank: shard.copy() for rank, shard in shards.items()}
    emulator = Emulator()
    results = emulator.run(plan, shards)
    oracle.check(plan.dst, results, expected, tolerance=oracle.tolerance(plan.src))
    assert emulator.traffic_bytes == plan.traffic_bytes
    for rank, shard in shards.items():
        assert shard.tobytes() == before[rank].tobytes()
        assert rank not in results or not np.shares_memory(shard, results[rank])
    return results


def check_figures(plan):
    """Compare a plan's closed-form figures with its messages and with its loaded copy."""
    assert oracle.traffic(plan) == [step.traffic_bytes for step in plan.steps]
    assert plan.floor_bytes <= plan.traffic_bytes
    loaded = Plan.from_json(plan.to_json())
    assert loaded == plan
    assert loaded.to_json() == plan.to_json()
