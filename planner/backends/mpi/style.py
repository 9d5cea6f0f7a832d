"""The programs that suit MPI. The emulator runs the same, so this needs no mpi4py."""

from typing import Any

import numpy as np

from planner.program.instructions import Style

LEAST_GROUP = 32  # where a collective first breaks even with messages: see docs/benchmarks.md
MAX_MESSAGE_BYTES = 2**30  # MPI 3 counts are C ints
# Under this traffic, a plan's messages are quicker than the signals around a read of shared memory.
LEAST_SHARED_BYTES = 2**13

LIBRARY_OPS = {"sum": "SUM", "prod": "PROD", "max": "MAX", "min": "MIN"}


def _library_reduces(op: str, dtype: np.dtype[Any]) -> bool:
    """Tell whether every MPI library can be trusted with a reduction.

    MPI's max and min need not pass a NaN on. Open MPI 4.1 saturates sums of short integers, which
    must wrap, and compares 64-bit unsigned ones as if they had a sign.
    """
    if dtype.kind == "i":
        return op in LIBRARY_OPS and dtype.itemsize >= 4
    return op in ("sum", "avg", "prod") and dtype.char in "fdFD"


def mpi_style(*, one_host: bool, library_reductions: bool = False) -> Style:
    """Return the style for ranks that all share a host, or that do not."""
    style = Style(
        LEAST_GROUP,
        free_steps_too=True,
        most_bytes=MAX_MESSAGE_BYTES,
        chunked=one_host,
        gathers=True,
    )
    return style._replace(library_reduces=_library_reduces) if library_reductions else style
