"""Start a benchmark's ranks under MPICH (the wheel) or the system's Open MPI."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

LIBRARIES = ("mpich", "openmpi")
ROOT = Path(__file__).resolve().parents[2]


def launcher(library: str, ranks: int) -> tuple[list[str], dict[str, str]]:
    """Return the command and the environment. With too few cores, waiting ranks give way."""
    crowded = ranks > len(os.sched_getaffinity(0))
    env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    if library == "mpich":
        program = shutil.which("mpiexec", path=Path(sys.executable).parent)
        options = []
        if crowded:
            env["MPIR_CVAR_CH4_PROGRESS_THROTTLE"] = "1"
            env["MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT"] = "256"
    else:
        program = shutil.which("mpirun.openmpi")
        options = ["--oversubscribe", "--bind-to", "none", "-x", "MPI4PY_LIBMPI"]
        options += ["--mca", "mpi_yield_when_idle", str(int(crowded))]
        options += ["--allow-run-as-root"] * (os.geteuid() == 0)
        env["MPI4PY_LIBMPI"] = "libmpi.so.40"
    if program is None:
        sys.exit(f"{library} is missing: pip install mpich, or apt install openmpi-bin")
    return [program, *options, "-n", str(ranks)], env


def start(library: str, ranks: int, module: str, arguments: Sequence[str]) -> None:
    """Run a module on every rank, and exit if that fails."""
    command, env = launcher(library, ranks)
    command += [sys.executable, "-m", "mpi4py", "-m", module, *arguments]
    if status := subprocess.run(command, env=env, cwd=ROOT, stdin=subprocess.DEVNULL).returncode:
        sys.exit(status)


def library_name() -> str:
    """Return the name of the library that this rank has loaded."""
    from mpi4py import MPI

    name, version = MPI.get_vendor()
    return f"{name} {'.'.join(map(str, version))} (MPI {MPI.VERSION}.{MPI.SUBVERSION})"
