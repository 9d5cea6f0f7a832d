"""Run plans. Each backend supplies only the messages; `lowering` decides everything else."""

from planner.backends.emulator import Emulator
from planner.backends.mpi import MPIBackend

__all__ = ["Emulator", "MPIBackend"]
