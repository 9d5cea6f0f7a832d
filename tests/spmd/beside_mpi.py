"""On 2 ranks: live beside the caller's own use of MPI, then end in the way that is asked for."""

import sys

import numpy as np
from mpi4py import MPI

import planner.spmd as dist

WORLD = MPI.COMM_WORLD
RANK = WORLD.rank


def shares_the_communicator():
    dist.init_parallel_env()
    mine = np.zeros(2)
    anything = WORLD.Irecv(mine, MPI.ANY_SOURCE, MPI.ANY_TAG)
    dist.all_reduce(x := np.ones(2))
    assert x.tolist() == [2, 2] and not anything.Test()
    dist.barrier()
    WORLD.Send(np.full(2, 7.0), 1 - RANK)
    anything.Wait()
    unread = [WORLD.Isend(mine, 1 - RANK, tag) for tag in range(3)]
    dist.all_reduce(x)
    assert x.tolist() == [4, 4]
    for tag, request in enumerate(unread):
        WORLD.Recv(x, 1 - RANK, tag)
        request.Wait()
        assert x.tolist() == [7, 7]

    task = dist.all_reduce(x, sync_op=False)  # must finish while rank 0 is inside MPI's barrier
    if RANK:
        task.wait()
    WORLD.Barrier()
    task.wait()
    assert dist.spawn(dist.get_rank) == [0, 1]
    dist.destroy_process_group()


def frees_its_communicators():
    def next_handle():
        probe = WORLD.Dup()
        handle = probe.py2f()
        probe.Free()
        return handle

    backwards, handles = WORLD.Split(0, -RANK), set()
    for _ in range(30):
        assert dist.init_parallel_env(comm=backwards).rank == 1 - RANK
        dist.barrier(dist.new_group())
        dist.destroy_process_group()
        handles.add(next_handle())
    assert len(handles) < 8, handles


def main(ending):
    if ending == "finalize":
        shares_the_communicator()
        frees_its_communicators()
    dist.init_parallel_env(timeout=0.2 if ending == "timeout" else None)
    if ending == "finalize":
        dist.all_reduce(x := np.ones(1), sync_op=False)
        MPI.Finalize()
        assert x == 2
    elif ending == "timeout":
        dist.recv(np.ones(1), 1 - RANK)
    elif RANK == 0:
        dist.barrier()
    elif ending == "raise":
        try:
            raise KeyError("lost")
        finally:
            dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
