"""Time planner.spmd beside MPI's own calls and MPIBackend.

mpiexec -n 2 python -m benchmarks.spmd          # time a call, at 4 KiB and 64 MiB
mpiexec -n 2 python -m benchmarks.spmd huge     # one array past 2 GiB and 2**31 elements
mpiexec -n 2 python -m benchmarks.spmd leaks    # memory over 10,000 groups and reshards
python -m benchmarks.spmd emulator              # time to start, and to report a deadlock
"""

import resource
import statistics
import sys
import time

import numpy as np

import planner.spmd as dist
from planner import plan_reshard
from planner.backends import MPIBackend
from planner.units import bytes_text, seconds_text, table_text


def medians(comm, calls, repeats):
    """Take turns between the calls, and count each time's slowest rank."""
    times = np.zeros((repeats + 2, len(calls)))
    for row in times:
        for at, call in enumerate(calls):
            comm.Barrier()
            start = time.perf_counter()
            call()
            row[at] = time.perf_counter() - start
    return np.median(np.max(comm.allgather(times[2:]), axis=0), axis=0)


def contests(mpi, backend, side):
    comm = mpi.COMM_WORLD
    x, mesh = np.zeros((side, side), np.float32), dist.ProcessMesh(range(comm.size))
    x += 0  # touch the pages
    part = x[: side // comm.size].copy()
    yield (
        "all_reduce",
        lambda: dist.all_reduce(x),
        "Allreduce",
        lambda: comm.Allreduce(mpi.IN_PLACE, x),
    )
    yield (
        "reduce_scatter",
        lambda: dist.reduce_scatter(part, x),
        "Reduce_scatter_block",
        lambda: comm.Reduce_scatter_block(x, part),
    )
    yield (
        "all_gather",
        lambda: dist.all_gather(x, part),
        "Allgather",
        lambda: comm.Allgather(part, x),
    )
    yield "broadcast", lambda: dist.broadcast(x, 0), "Bcast", lambda: comm.Bcast(x)
    rows = dist.shard_tensor(x, mesh, "S(0)")
    columns = dist.reshard(rows, mesh, "S(1)")
    prepared = backend.prepare(plan_reshard(rows.layout, columns.layout))
    yield (
        "reshard S(0) to S(1)",
        lambda: dist.reshard(rows, columns.layout, out=columns.local),
        "MPIBackend.prepare",
        lambda: prepared(rows.local, out=columns.local),
    )


def speed():
    from mpi4py import MPI

    dist.init_parallel_env()
    lines = [["call", "tensor", "time", "peer", "peer's time", "ratio"]]
    with MPIBackend() as backend:
        for side, repeats in ((32, 500), (4096, 11)):
            for name, ours, peer, theirs in contests(MPI, backend, side):
                a, b = medians(MPI.COMM_WORLD, [ours, theirs], repeats)
                size = bytes_text(4 * side * side)
                lines.append([name, size, seconds_text(a), peer, seconds_text(b), f"{a / b:.2f}"])
    if dist.get_rank() == 0:
        print(MPI.Get_library_version().splitlines()[0].split(",")[0], table_text(lines), sep="\n")


def huge():
    dist.init_parallel_env()
    rank, repeats = dist.get_rank(), 2**31 // 251 + 1000
    pattern = np.arange(251, dtype=np.uint8)  # a prime period shows any misplaced part
    x = np.tile(pattern * (rank == 0), repeats)

    def check(name, array):
        rows = array.reshape(-1, 251)
        assert all((rows[at : at + 2**16] == pattern).all() for at in range(0, repeats, 2**16))
        print(f"{name}: {array.size} elements arrived intact")

    dist.broadcast(x, 0)
    if rank == 1:
        check("broadcast", x)
    first = dist.ProcessMesh([0])
    held = dist.dtensor_from_local(x, first, [], shape=x.shape)
    if rank == 1:
        x[:] = 0
    moved = dist.reshard(held, dist.ProcessMesh([1]), [], out=x if rank == 1 else None)
    if rank == 1:
        check("reshard", moved.local)


def leaks():
    mesh = dist.ProcessMesh(range(dist.get_world_size()))
    tensor = dist.shard_tensor(np.ones((32, 32)), mesh, "S(0)")
    for done in range(1, 10_001):
        group = dist.new_group()
        dist.all_reduce(dist.reshard(tensor, mesh, "S(1)").local, group=group)
        dist.destroy_process_group(group)
        if done in (1000, 10_000) and dist.get_rank() == 0:
            print(f"after {done}: peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss} KiB")


def _meet():
    dist.init_parallel_env()
    dist.all_reduce(np.ones(4))


def _stick():
    dist.init_parallel_env()
    dist.recv(np.ones(4), (dist.get_rank() + 1) % dist.get_world_size())


def _whole_run(main, ranks):
    start = time.perf_counter()
    try:
        dist.spawn(main, nprocs=ranks)
    except dist.DeadlockError:
        assert main is _stick
    return time.perf_counter() - start


def emulator():
    lines = [["ranks", "start, all_reduce, end", "start, deadlock, report"]]
    for ranks in (4, 16, 64):
        times = [statistics.median(_whole_run(f, ranks) for _ in range(3)) for f in (_meet, _stick)]
        lines.append([str(ranks), *map(seconds_text, times)])
    print(table_text(lines))


if __name__ == "__main__":
    {"speed": speed, "huge": huge, "leaks": leaks, "emulator": emulator}[[*sys.argv, "speed"][1]]()
