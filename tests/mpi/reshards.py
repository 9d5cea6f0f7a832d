"""On 8 ranks: the field cases, then random reshards. Arguments: COUNT [FIRST_SEED]."""

import random
import sys

from mpi4py import MPI

from planner import PlanError, plan_reshard
from planner.backends import Emulator, MPIBackend
from tests.support import checks, data, oracle, problems

WORLD = MPI.COMM_WORLD


def plans(count, first):
    for case in data.load("field_cases")["cases"]:
        src, dst = data.small_field_pair(case)
        if max(src.mesh.process_ids + dst.mesh.process_ids) < WORLD.size:
            yield case["id"], plan_reshard(src, dst)
    for seed in range(first, first + count):
        rng = random.Random(seed)
        src, dst = problems.pair(rng, WORLD.size)
        plan = plan_reshard(src, dst, topology=problems.topology(rng) if seed % 5 == 0 else None)
        try:
            if seed % 4 == 1:
                plan = plan_reshard(src, dst, ops="regular")
            elif seed % 8 == 2:
                plan = plan_reshard(src, dst, max_scratch=plan.scratch_bytes // 2)
        except PlanError:
            pass
        yield f"seed-{seed}", plan


def main(count, first=0):
    with MPIBackend() as mpi:
        for number, (name, plan) in enumerate(plans(count, first)):
            expected, shards = oracle.make(plan.src)
            local = shards.get(WORLD.rank)
            if local is not None and number % 2:
                local = checks.awkward(local)
            everyone = WORLD.gather(mpi.run(plan, local))
            if everyone is not None:
                results = {rank: r for rank, r in enumerate(everyone) if r is not None}
                oracle.check(plan.dst, results, expected, tolerance=oracle.tolerance(plan.src))
                for rank, emulated in Emulator().run(plan, shards).items():
                    assert emulated.tobytes() == results[rank].tobytes(), name
                print("ok", name)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
