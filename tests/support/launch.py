"""Start a module under a real mpiexec. A missing MPI is a failure, not a skip."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.data import ROOT

# There are more ranks than cores, so one that waits inside MPI must give up its own.
SHARE_THE_CORES = {
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1",
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT": "256",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


def mpiexec():
    """The launcher: $RESHARD_TEST_MPIEXEC, else the one beside this Python, else that on PATH."""
    if chosen := os.environ.get("RESHARD_TEST_MPIEXEC"):
        return shlex.split(chosen)
    found = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    assert found, "the MPI tests need mpiexec; install the test extra"
    return [found]


def start(ranks, *arguments, timeout=300):
    """Run `python arguments` on `ranks` ranks, and return the finished process."""
    return subprocess.run(
        [*mpiexec(), "-n", str(ranks), sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | SHARE_THE_CORES,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def launch(ranks, module, *arguments, timeout=300):
    """Run `python -m mpi4py -m module` on `ranks` ranks, and return what it printed."""
    done = start(ranks, "-m", "mpi4py", "-m", module, *arguments, timeout=timeout)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
