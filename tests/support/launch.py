"""Start a module under a real mpiexec. A missing MPI is a failure, not a skip."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.data import ROOT


def mpiexec():
    """The launcher: $RESHARD_TEST_MPIEXEC, else the one beside this Python, else that on PATH."""
    if chosen := os.environ.get("RESHARD_TEST_MPIEXEC"):
        return shlex.split(chosen)
    found = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    assert found, "the MPI tests need mpiexec; install the test extra"
    return [found]


def launch(ranks, module, *arguments, timeout=300):
    """Run `python -m mpi4py -m module` on `ranks` ranks, and return what it printed."""
    command = [*mpiexec(), "-n", str(ranks), sys.executable, "-m", "mpi4py", "-m", module]
    done = subprocess.run(
        [*command, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
