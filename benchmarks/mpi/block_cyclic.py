"""Change a matrix's block size, beside ScaLAPACK's own pdgemr2d.

    python -m benchmarks.mpi.block_cyclic      (needs Open MPI and Debian's libscalapack-openmpi2.2)

Both get the same Fortran-ordered float64 arrays, in the same processes, and must give the same
bits. Ours runs again on copies of them from `MPIBackend.empty`. A time is the median over the
turns of the slowest rank's.

pdgemr2d allocates its buffers in every call, and faulting them in can take longer than its copies.
So the ranks' malloc keeps freed memory and asks for huge pages, unless --default-malloc is given.
"""

import argparse
import ctypes
import ctypes.util
import functools
import os
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

from benchmarks.mpi.launching import start
from placements import Layout, ProcessMesh, Shard
from planner import plan_reshard
from planner.backends import MPIBackend
from planner.backends.mpi.wire import finish
from planner.units import table_text

CASES = [(362, 3, 7), (1448, 3, 7), (2896, 3, 7), (2896, 64, 48), (2896, 32, 128), (2896, 1, 64)]
BEST_MALLOC = {"mmap_threshold": 2**30, "trim_threshold": 2**32, "hugetlb": 1}


class ScaLAPACK:
    """The library, and a grid of all the ranks in row-major order."""

    def __init__(self, grid: tuple[int, int]) -> None:
        if (path := ctypes.util.find_library("scalapack-openmpi")) is None:
            sys.exit("ScaLAPACK is missing: apt install libscalapack-openmpi2.2")
        self.library, self.context = ctypes.CDLL(path), ctypes.c_int()
        self.library.Cblacs_get(-1, 0, ctypes.byref(self.context))
        self.library.Cblacs_gridinit(ctypes.byref(self.context), b"R", *grid)

    def redistribute(self, n: int, arrays: list[np.ndarray], blocks: tuple[int, int]) -> Callable:
        def number(value: int) -> object:
            return ctypes.byref(ctypes.c_int(value))

        arguments = [number(n), number(n)]
        for array, block in zip(arrays, blocks):
            fields = (1, self.context.value, n, n, block, block, 0, 0, max(1, len(array)))
            descriptor = (ctypes.c_int * 9)(*fields)
            arguments += [ctypes.c_void_p(array.ctypes.data), number(1), number(1), descriptor]
        return lambda: self.library.pdgemr2d_(*arguments, ctypes.byref(self.context))


def on_each_rank(grid: tuple[int, int], turns: int) -> None:
    from mpi4py import MPI

    world, backend, theirs = MPI.COMM_WORLD, MPIBackend(), ScaLAPACK(grid)
    mesh = ProcessMesh.from_shape(grid)
    rows = [["matrix", "blocks", "set-up, ms of CPU", "plain, ms", "empty, ms", "pdgemr2d, ms"]]
    rows[0] += ["pdgemr2d/plain", "pdgemr2d/empty"]
    for n, *blocks in CASES:
        began = time.process_time()
        src, dst = (
            Layout(mesh, [Shard(dim, block_size=b) for dim in (0, 1)], shape=(n, n), dtype="f64")
            for b in blocks
        )
        prepared = backend.prepare(plan_reshard(src, dst), order="F")
        set_up = time.process_time() - began
        local = np.random.default_rng(world.rank).random(src.local_shape(world.rank)[::-1]).T
        outs = [np.zeros(dst.local_shape(world.rank), order="F") for _ in range(2)]
        began = time.process_time()
        prepared(local, out=outs[0])  # the first call compiles for these strides
        set_up += time.process_time() - began
        shared, shared_out = (backend.empty(end, order="F") for end in (src, dst))
        shared[...] = local
        calls = [
            functools.partial(prepared, local, out=outs[0]),
            functools.partial(prepared, shared, out=shared_out),
            theirs.redistribute(n, [local, outs[1]], blocks),
        ]
        times: list[list[float]] = [[], [], []]
        for _ in range(turns):
            for call, own in zip(calls, times):
                finish(world.Ibarrier())
                began = time.perf_counter()
                call()
                own.append(world.allreduce(time.perf_counter() - began, MPI.MAX))
        assert outs[0].tobytes() == outs[1].tobytes() == shared_out.tobytes(), "the results differ"
        plain, empty, peer = (statistics.median(own) * 1e3 for own in times)
        size, change = f"{n}x{n}, {n * n / 2**17:.0f} MiB", f"{blocks[0]} to {blocks[1]}"
        figures = [f"{it:.2f}" for it in (plain, empty, peer, peer / plain, peer / empty)]
        rows.append([size, change, f"{set_up * 1e3:.0f}", *figures])
    if world.rank == 0:
        print(f"grid {grid[0]}x{grid[1]}\n{table_text(rows, right=range(2, 8))}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=11)
    parser.add_argument("--default-malloc", action="store_true")
    parser.add_argument("--as-rank", nargs=2, type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        on_each_rank(tuple(options.as_rank), options.turns)
        return
    if not options.default_malloc:
        settings = [f"glibc.malloc.{name}={value}" for name, value in BEST_MALLOC.items()]
        os.environ["GLIBC_TUNABLES"] = ":".join(settings)
    for grid in ((1, 2), (2, 2)):
        arguments = ["--turns", str(options.turns), "--as-rank", *map(str, grid)]
        start("openmpi", grid[0] * grid[1], "benchmarks.mpi.block_cyclic", arguments)


if __name__ == "__main__":
    main()
