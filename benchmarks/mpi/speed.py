"""Time a prepared plan beside DTensor on gloo, MPI's own calls and hand-written mpi4py.

    python -m benchmarks.mpi.speed [--library mpich openmpi] [--ranks 2 4] [--sizes 4KiB 64MiB]

All run in the same processes, in turn, and every result is checked first. A time is the median
over the turns of the slowest rank's. DTensor allocates its result; the rest are given theirs.
A second table sets Fortran-ordered arrays beside C-ordered ones; `--parts orders` needs no torch.
"""

import argparse
import contextlib
import functools
import math
import os
import random
import statistics
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.mpi.launching import LIBRARIES, library_name, start
from placements import parse_layout
from planner import plan_reshard
from planner.backends import MPIBackend
from planner.measure.timing import timed
from planner.units import bytes_text, parse_bytes, seconds_text, table_text

SIZES = ["4KiB", "64KiB", "1MiB", "16MiB", "64MiB", "256MiB"]
SAMPLE_S = 0.004  # short calls are repeated to fill this
HEADER = ["size", "reshard", "ours", "run()", "DTensor", "obvious", "Alltoallw", "best by hand"]
HEADER += ["DTensor/ours", "obvious/ours", "ours/best", "allocated", "scratch_bytes", "best way"]
ORDER_HEADER = ["size", "reshard", "F", "C", "C mirrored", "F/C", "F/mirrored"]
PARTS = ["peers", "orders"]


@contextlib.contextmanager
def dtensor(comm) -> Iterator[Callable]:
    """Start gloo on these ranks, and yield a function that sets up one redistribute."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh

    kinds = {"S(0)": Shard(0), "S(1)": Shard(1), "R": Replicate(), "P": Partial()}

    def redistribute(local: np.ndarray, src: str, dst: str) -> Callable:
        tensor = DTensor.from_local(torch.from_numpy(local), mesh, [kinds[src]], run_check=False)
        return lambda: tensor.redistribute(mesh, [kinds[dst]]).to_local()

    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        store = f"file://{comm.bcast(folder)}/store"
        dist.init_process_group("gloo", store, rank=comm.rank, world_size=comm.size)
        mesh = init_device_mesh("cpu", (comm.size,))
        yield redistribute
        dist.destroy_process_group()
        comm.Barrier()


def arrays(src: str, dst: str, side: int, rank: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a rank's input, and by plain numpy what it should end with."""
    whole = np.add.outer(*(np.arange(side, dtype="float32") * step for step in (3, 1)))
    local = whole + rank if src == "P" else np.vsplit(whole, size)[rank].copy()
    if src == "P":
        whole *= size
        whole += sum(range(size))
    return local, whole if dst == "R" else np.split(whole, size, int(dst[2]))[rank].copy()


def medians(comm, calls: dict[str, Callable], turns: int) -> dict[str, float]:
    """Time the calls in turn, so that a slow spell of the machine falls on all alike.

    Each sample follows an untimed call, so that none pays for what the one before left in cache.
    """
    counts = {n: math.ceil(SAMPLE_S / min(timed(comm, call, 2))) for n, call in calls.items()}
    samples = {name: [] for name in calls}
    for turn in range(turns):
        for name, call in random.Random(turn).sample(list(calls.items()), len(calls)):

            def several(call=call, count=counts[name]) -> None:
                for _ in range(count):
                    call()

            call()
            samples[name].append(timed(comm, several, 1)[0] / counts[name])
    return {name: statistics.median(times) for name, times in samples.items()}


def row(comm, backend, redistribute, size: int, src: str, dst: str, turns: int) -> list[str]:
    from benchmarks.mpi.by_hand import WAYS

    side = math.isqrt(size // 4) // comm.size * comm.size
    ends = [parse_layout(t, mesh=f"x={comm.size}", shape=(side, side)) for t in (src, dst)]
    plan = plan_reshard(*ends)
    local, expected = arrays(src, dst, side, comm.rank, comm.size)
    out = np.empty_like(expected)
    tracemalloc.start()
    prepared = backend.prepare(plan)
    prepared(local, out=out)
    allocated = max(comm.allgather(tracemalloc.get_traced_memory()[1]))
    tracemalloc.stop()
    by_hand = dict(WAYS[src, dst](local, out))
    calls = {
        "ours": lambda: prepared(local, out=out),
        "run()": lambda: backend.run(plan, local, out=out),
        **by_hand,
        "DTensor": redistribute(local, src, dst),
    }
    for name, call in calls.items():
        out.fill(-1)
        result = call()
        assert np.array_equal(result.numpy() if name == "DTensor" else out, expected), name
    times = medians(comm, calls, turns)
    best, ours = min(by_hand, key=times.__getitem__), times["ours"]
    shown = [seconds_text(times[name]) if name in times else "-" for name in [*HEADER[2:7], best]]
    ratios = [times["DTensor"] / ours, times["obvious"] / ours, ours / times[best]]
    return [
        bytes_text(4 * side * side),
        f"{src} to {dst}",
        *shown,
        *[f"{ratio:.2f}" for ratio in ratios],
        *map(bytes_text, (allocated, plan.scratch_bytes)),
        best,
    ]


def order_row(comm, backend, size: int, src: str, dst: str, turns: int) -> list[str]:
    """Time Fortran arrays, with no `order` given, beside C arrays.

    Rows of a Fortran array lie as columns of a C array do. So the C reshard that moves the same
    memory is the mirrored one, with S(0) and S(1) swapped.
    """
    side = math.isqrt(size // 4) // comm.size * comm.size
    mirrored = [text.translate(str.maketrans("01", "10")) for text in (src, dst)]
    local, expected = arrays(src, dst, side, comm.rank, comm.size)
    calls = {}
    for name, texts, turned in (
        ("F", (src, dst), np.asfortranarray),
        ("C", (src, dst), np.ascontiguousarray),
        ("mirrored", mirrored, lambda array: np.ascontiguousarray(array.T)),
    ):
        ends = [parse_layout(t, mesh=f"x={comm.size}", shape=(side, side)) for t in texts]
        prepared, out = backend.prepare(plan_reshard(*ends)), np.zeros_like(turned(expected))
        calls[name] = functools.partial(prepared, turned(local), out=out)
        assert np.array_equal(calls[name](), turned(expected)), name
    times = medians(comm, calls, turns)
    ratios = [f"{times['F'] / times[name]:.2f}" for name in ("C", "mirrored")]
    shown = map(seconds_text, times.values())
    return [bytes_text(4 * side * side), f"{src} to {dst}", *shown, *ratios]


def measure(sizes: list[str], turns: int, parts: list[str]) -> None:
    from mpi4py import MPI

    from benchmarks.mpi.by_hand import WAYS

    comm, tables = MPI.COMM_WORLD, []
    cases = [(size, *pair, turns) for size in map(parse_bytes, sizes) for pair in WAYS]
    with MPIBackend() as backend:
        if "peers" in parts:
            with dtensor(comm) as redistribute:
                rows = [row(comm, backend, redistribute, *case) for case in cases]
            tables.append(table_text([HEADER, *rows], right=range(2, 13)))
        if "orders" in parts:
            rows = [order_row(comm, backend, *case) for case in cases]
            tables.append(table_text([ORDER_HEADER, *rows], right=range(2, 7)))
    if comm.rank == 0:
        print(f"\n{library_name()}, {comm.size} ranks", *tables, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--library", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4])
    parser.add_argument("--sizes", nargs="+", default=SIZES)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--turns", type=int, default=11)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.as_rank:
        measure(given.sizes, given.turns, given.parts)
    else:
        passed = ["--as-rank", "--turns", str(given.turns), "--sizes", *given.sizes]
        passed += ["--parts", *given.parts]
        for ranks in given.ranks:
            for library in given.library:
                start(library, ranks, __spec__.name, passed)
