"""On 4 ranks: custom collectives on MPIBackend."""

from mpi4py import MPI

from planner.backends import MPIBackend
from tests.support.custom import check_on_ranks

check_on_ranks(lambda collectives: MPIBackend(collectives=collectives), MPI.COMM_WORLD.allgather)
