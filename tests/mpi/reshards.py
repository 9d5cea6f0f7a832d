"""On 8 ranks: the field cases, then random reshards. Arguments: COUNT [FIRST_SEED].

Each runs twice: as messages, and with every group of two or more using MPI's collectives.
"""

import itertools
import random
import sys
import time
from unittest import mock

import numpy as np
from mpi4py import MPI

from planner.backends import Emulator, MPIBackend
from planner.backends.mpi import style
from planner.measure.pattern import Pattern
from tests.support import checks, oracle

WORLD = MPI.COMM_WORLD
BATCH = 100


def plans(count, first):
    from tests.support import conformance  # slow to import, and only rank 0 plans

    yield from conformance.plans(WORLD.size, count, first)


def backwards(array):
    """A writable array of the same values, with gaps and with negative strides."""
    if not array.ndim:
        return array.copy()
    return np.repeat(np.flip(array), 2, axis=-1)[..., ::2][(slice(None, None, -1),) * array.ndim]


def run(mpi, plan, local, rng):
    """Run a plan in one of the ways that a caller may. Each rank picks its own memory orders."""
    if local is not None:
        local = rng.choice([np.array, checks.awkward, backwards])(local)
    before = None if local is None else local.tobytes()
    out = None
    if WORLD.rank in plan.dst.mesh and rng.random() < 0.6:
        blank = np.full(plan.dst.local_shape(WORLD.rank), 77).astype(plan.dst.dtype)
        out = rng.choice([blank, blank.copy(order="F"), backwards(blank)])
    if len(plan.steps) % 2:
        result = mpi.run(plan, local, out=out)
    else:
        result = mpi.prepare(plan)(local, out=out)
    assert out is None or result is out
    assert local is None or local.tobytes() == before
    return result


def nap_until_all_arrive():
    arrived = WORLD.Ibarrier()
    while not arrived.Test():
        time.sleep(0.005)


def main(count, first=0):
    rng, waiting = random.Random(WORLD.rank), plans(count, first)
    with MPIBackend(timeout=200) as mpi, MPIBackend(timeout=200) as grouped:
        while True:
            batch = None
            if WORLD.rank == 0:
                batch = [(n, p, *oracle.make(p.src)) for n, p in itertools.islice(waiting, BATCH)]
            nap_until_all_arrive()
            if not (batch := WORLD.bcast(batch)):
                return
            mine = [run(mpi, plan, shards.get(WORLD.rank), rng) for _, plan, _, shards in batch]
            with mock.patch.object(style, "LEAST_GROUP", 2):
                for (name, plan, _, shards), sent in zip(batch, mine):
                    result = run(grouped, plan, shards.get(WORLD.rank), rng)
                    assert result is sent is None or result.tobytes() == sent.tobytes(), name
            for name, plan, _, _ in batch[::10]:  # the check of `reshard run` raises no false alarm
                pattern = Pattern(plan)
                assert not pattern.fault(WORLD, mpi.run(plan, pattern.shard(WORLD.rank))), name
            everyone = WORLD.gather(mine) or []
            for (name, plan, expected, shards), arrays in zip(batch, zip(*everyone)):
                results = {rank: array for rank, array in enumerate(arrays) if array is not None}
                oracle.check(plan.dst, results, expected, tolerance=oracle.tolerance(plan.src))
                for rank, emulated in Emulator().run(plan, shards).items():
                    assert emulated.tobytes() == results[rank].tobytes(), name
                print("ok", name)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
