"""Shared memory on two hosts of two ranks, which are network namespaces. It needs root.

python -m tests.mpi.hosts mpich|openmpi
"""

import sys
from unittest import mock

from benchmarks.mpi.hosts import cluster


def on_each_rank():
    from planner.backends import MPIBackend
    from planner.backends.mpi import style
    from tests.mpi.common import RANK, WORLD, plan_of
    from tests.mpi.shared import LARGE, Counting, check_calls, conformance

    for least_group in (32, 2):  # as messages, and as MPI's collectives
        with mock.patch.object(style, "LEAST_GROUP", least_group), MPIBackend(timeout=60) as mpi:
            hosts = mpi.transport.wire.hosts
            assert hosts[0] == hosts[1] != hosts[2] == hosts[3], hosts
            counting = Counting(mpi)
            for src, dst in (("S0", "S1"), ("S1", "R"), ("P", "S1"), ("P", "R")):
                plan = plan_of(src, dst, shape=LARGE)
                local, out = mpi.empty(plan.src), mpi.empty(plan.dst)
                check_calls(mpi.prepare(plan), plan, local, out, range(2))
                if RANK < 2:  # this host now shares nothing, and the other cannot know
                    local, out = local.copy(), out.copy()
                peers = set(counting.peers)
                check_calls(mpi.prepare(plan), plan, local, out, [2])
                counting.peers = peers
            if least_group == 32:
                assert counting.peers == ({2, 3} if RANK < 2 else {0, 1}), counting.peers
            conformance(mpi, 10)
    if WORLD.gather(RANK):
        print("ok on two hosts, under", mpi.transport.wire.mpi.get_vendor()[0])


if __name__ == "__main__":
    if sys.argv[1] == "--as-rank":
        on_each_rank()
    else:
        with cluster(2, 2, 10_000, sys.argv[1]) as run:
            run("-m", "mpi4py", "-m", __spec__.name, "--as-rank", timeout=300)
