"""Find the group size from which MPI's collectives cost less than our own messages.

    python -m benchmarks.mpi.groups [--library mpich openmpi] [--ranks 4 8 16 32] [--turns 5]

With more ranks than cores, the clock mostly shows the wait for a core. So this compares CPU time,
summed over the ranks. Both ways run in the same processes, in turn, and their results are compared.
"""

import argparse
import statistics
import time
from unittest import mock

import numpy as np

from benchmarks.mpi.launching import LIBRARIES, library_name, start
from placements import parse_layout
from planner import plan_reshard
from planner.backends import MPIBackend
from planner.backends.mpi import style
from planner.backends.mpi.wire import finish
from planner.units import bytes_text

PAIRS = [("S(0)", "S(1)"), ("S(0)", "R"), ("P", "R")]
PIECES = {256: 8, 2**15: 2}  # the bytes between two ranks, and the calls in a sample


def ratio(comm, backends, src: str, dst: str, piece: int, turns: int) -> float:
    """Return the CPU time with collectives over that with messages."""
    shape = (comm.size, piece // 4 * (1 if dst == "R" else comm.size))
    plan = plan_reshard(*[parse_layout(t, mesh=f"x={comm.size}", shape=shape) for t in (src, dst)])
    local = np.random.default_rng(comm.rank).random(plan.src.local_shape(comm.rank), "float32")
    calls = []
    for backend, least in zip(backends, (2, comm.size + 1)):
        with mock.patch.object(style, "LEAST_GROUP", least):
            calls.append(backend.prepare(plan))
    out, other = (call(local) for call in calls)
    assert np.array_equal(out, other)
    seconds = np.zeros((turns, 2))
    for turn, way in np.ndindex(seconds.shape):
        finish(comm.Ibarrier())
        began = time.process_time()
        for _ in range(PIECES[piece]):
            calls[way](local, out=out)
        seconds[turn, way] = time.process_time() - began
    return statistics.median(ours / plain for ours, plain in comm.allreduce(seconds))


def measure(turns: int) -> None:
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    with MPIBackend() as first, MPIBackend() as second:
        for piece in PIECES:
            ratios = [ratio(comm, (first, second), *pair, piece, turns) for pair in PAIRS]
            if comm.rank == 0:
                cells = ", ".join(f"{a} to {b} {r:.2f}" for (a, b), r in zip(PAIRS, ratios))
                print(
                    f"{library_name()}, {comm.size} ranks, pieces of {bytes_text(piece)}: {cells}; "
                    f"geometric mean {statistics.geometric_mean(ratios):.2f}"
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--library", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--ranks", nargs="+", type=int, default=[4, 8, 16, 32])
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.as_rank:
        measure(given.turns)
    else:
        for ranks in given.ranks:
            for library in given.library:
                start(library, ranks, __spec__.name, ["--as-rank", "--turns", str(given.turns)])
