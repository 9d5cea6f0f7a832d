"""Run a function while MPI can still be called, however the program ends."""

import atexit
from collections.abc import Callable
from typing import Any


def call_before_finalize(mpi: Any, function: Callable[[], None]) -> None:
    """Have `function` called by MPI.Finalize, and as Python exits. It may be called by both.

    MPI.Finalize starts by deleting COMM_SELF's attributes. If the program never calls it, mpi4py
    does, but only once Python can no longer run.
    """
    key = mpi.Comm.Create_keyval(delete_fn=lambda *_: function())
    mpi.COMM_SELF.Set_attr(key, None)
    atexit.register(function)
