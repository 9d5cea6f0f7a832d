"""Model plans read shared memory too."""

import random

import numpy as np
import pytest

from planner.backends import Emulator
from planner.model import Rules, plan_model, shard_state
from planner.model.plans.lowering import ModelJob
from tests.engine.test_hosts import STYLE, sharing
from tests.model import models
from tests.support import problems
from tests.support.hosts import run_on_hosts


@pytest.mark.thorough
def test_random_models():
    relayed = 0
    for seed in range(60):
        rng = random.Random(seed)
        src, dst = models.random_model(rng, most=6, partial=0.2 * (seed % 3 == 0))
        topology = problems.topology(rng) if seed % 2 else None
        plan = plan_model(src, src, dst, topology=topology, max_scratch=4096)
        (wholes, shards), (host_of, is_shared, share) = models.filled(src), sharing(rng)
        emulated = plan.run(Emulator(), shards)
        results, between, _ = run_on_hosts(ModelJob(plan), shards, STYLE, host_of, is_shared, rng)
        models.check_results(src, dst, wholes, results)
        for rank, arrays in emulated.items():
            assert all(it.tobytes() == results[rank][name].tobytes() for name, it in arrays.items())
        if share == 1 and (not plan.stacks or len(set(map(host_of, plan.ranks))) == 1):
            assert all(host_of(sender) != host_of(receiver) for sender, receiver in between)
        relayed += plan.relayed_bytes
    assert relayed


def test_fused_and_cast_arrays():
    model = {f"{name}.weight": np.random.default_rng(0).normal(size=(8, 6)) for name in "ab"}
    fused = {"stored": {"ab": ["a.weight", "b.weight"]}}
    src = Rules({"mesh": "x=2", "tensors": {"*": "S(0)"}} | fused)
    dst = Rules({"mesh": "x=3", "tensors": {"*": "S(1)"}, "cast": {"*": "float16"}} | fused)
    job, everything = ModelJob(plan_model(model, src, dst)), lambda *_: True
    results, between, _ = run_on_hosts(
        job, shard_state(model, src), STYLE, everything, everything, random.Random(0)
    )
    whole = np.concatenate(list(model.values())).astype("float16")
    assert all(np.array_equal(results[r]["ab"], whole[:, 2 * r : 2 * r + 2]) for r in range(3))
    assert not between
