"""Move one message of more than 2^31 elements and 2 GiB, and check every element.

python -m benchmarks.mpi.large      (needs 5 GiB of memory)
"""

import sys

import numpy as np

from benchmarks.mpi.launching import LIBRARIES, library_name, start
from placements import parse_layout
from planner import plan_reshard
from planner.backends import MPIBackend
from planner.measure.timing import timed
from planner.units import bytes_text, seconds_text

PERIOD = 1_000_003  # a prime, so a part that lands in the wrong place shows
ROWS = 2**31 // PERIOD + 100


def measure() -> None:
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    options = {"shape": (ROWS * PERIOD,), "dtype": "uint8"}
    plan = plan_reshard(*(parse_layout("R", mesh=f"x=1@{rank}", **options) for rank in (0, 1)))
    row = np.random.default_rng(0).integers(1, 256, PERIOD, np.uint8)
    local = np.tile(row, ROWS) if comm.rank == 0 else None
    out = np.zeros(ROWS * PERIOD, np.uint8) if comm.rank == 1 else None
    with MPIBackend() as backend:
        seconds = timed(comm, lambda: backend.run(plan, local, out=out), 2)[1]
    if out is not None:
        assert all(np.array_equal(found, row) for found in out.reshape(ROWS, PERIOD))
        size = f"{out.size:,} elements ({bytes_text(out.nbytes)})"
        print(f"{library_name()}: {size} arrived right in {seconds_text(seconds)}")


if __name__ == "__main__":
    if "--as-rank" in sys.argv:
        measure()
    else:
        for library in LIBRARIES:
            start(library, 2, __spec__.name, ["--as-rank"])
