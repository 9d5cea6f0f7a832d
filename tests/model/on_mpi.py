"""Run under mpiexec -n 4 by test_on_mpi.py. Every rank checks its own results."""

import random
from unittest import mock

import numpy as np
from mpi4py import MPI

from planner import PlanError
from planner.backends import Emulator, MPIBackend
from planner.backends.mpi import style
from planner.model import Rules, plan_model
from tests.model import models
from tests.support import problems


def random_models(mpi):
    relayed = 0
    for seed in range(12):
        rng = random.Random(seed)
        src, dst = models.random_model(rng, most=4, partial=0.2 * (seed % 3 == 0))
        topology = problems.topology(rng) if seed % 2 else None
        plan = plan_model(src, src, dst, topology=topology, max_scratch=4096)
        wholes, shards = models.filled(src)
        own, out = shards.get(mpi.rank), None
        if seed % 4 < 2:  # in shared memory
            own, out = mpi.empty(src), mpi.empty(dst)
            for name, array in own.items():
                array[...] = shards[mpi.rank][name]
        with mock.patch.object(style, "LEAST_SHARED_BYTES", 1):
            results = MPI.COMM_WORLD.gather(plan.run(mpi, own, out=out))
        relayed += plan.relayed_bytes
        if mpi.rank == 0:
            models.check_results(src, dst, wholes, dict(enumerate(results)))
            for rank, arrays in plan.run(Emulator(), shards).items():
                assert all(a.tobytes() == results[rank][n].tobytes() for n, a in arrays.items())
    assert relayed


def refusal(call):
    try:
        call()
    except PlanError as error:
        return str(error)
    raise AssertionError("no error")


def large_pieces_and_faults(mpi):
    model = {"a": np.arange(2.0**18).reshape(512, 512), "b": np.arange(3, dtype="int8")}
    src, dst = (Rules({"mesh": mesh, "tensors": {"*": "R"}}) for mesh in ("x=1", "y=3@1-3"))
    plan = plan_model(model, src, dst, max_scratch="1MiB")
    own = None if mpi.rank else model
    wrong = {"a": model["a"]} if mpi.rank == 0 else None
    assert "tensor 'b': rank 0 has no shard" in refusal(lambda: plan.run(mpi, wrong))
    other = plan_model({"a": model["a"]}, src, dst) if mpi.rank == 2 else plan
    assert "different plans" in refusal(lambda: other.run(mpi, own))
    out = {name: np.empty_like(array) for name, array in model.items() if mpi.rank}
    for _ in range(2):
        for array in out.values():
            array.fill(-1)
        assert plan.run(mpi, own, out=out).keys() == out.keys()
        assert all(np.array_equal(out[name], model[name]) for name in out)


if __name__ == "__main__":
    with MPIBackend(timeout=120) as backend:
        random_models(backend)
        with mock.patch.object(style, "LEAST_GROUP", 2):
            random_models(backend)
        large_pieces_and_faults(backend)
        passed = MPI.COMM_WORLD.gather(backend.rank)
        if passed:
            print("passed", *passed)
