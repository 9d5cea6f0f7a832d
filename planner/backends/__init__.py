"""Run plans. A backend supplies a Transport, and `planner.program` decides everything else."""

from planner.backends.emulator.backend import Emulator
from planner.backends.mpi.backend import MPIBackend
from planner.backends.paddle.backend import PaddleBackend
from planner.backends.torch.backend import TorchBackend

__all__ = ["Emulator", "MPIBackend", "PaddleBackend", "TorchBackend"]
