"""Run plans. Each backend supplies only the messages; `lowering` decides everything else."""

from planner.backends.emulator import Emulator
from planner.backends.mpi import MPIBackend
from planner.backends.torch import TorchBackend

__all__ = ["Emulator", "MPIBackend", "TorchBackend"]
