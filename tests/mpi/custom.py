"""On 4 ranks: custom collectives on MPIBackend."""

import numpy as np
import pytest
from mpi4py import MPI

from planner import CustomCollective, PlanError
from planner.backends import MPIBackend
from tests.support.custom import check_on_ranks, planned


def run_all_reduce(function, match):
    custom = CustomCollective("mine", "all_reduce", function=function, cost=lambda step: 0)
    plan, local = planned("all_reduce", [custom]), np.ones((4, 12), np.float32)
    with MPIBackend(collectives=[custom], timeout=30) as backend:
        for text in (match, "make a new one"):
            with pytest.raises((PlanError, ZeroDivisionError), match=text):
                backend.run(plan, local)


def swap(sent, received):
    return lambda send, out, group: group.exchange(
        {1 - group.index: send[:sent]}, {1 - group.index: out[:received]}
    )


run_all_reduce(swap(4, 8), r"expects 32 bytes from rank \d, which sends 16")
run_all_reduce(swap(8, 4), r"expects 16 bytes from rank \d, which sends more")
run_all_reduce(lambda send, out, group: 1 / 0, "division")
check_on_ranks(lambda collectives: MPIBackend(collectives=collectives), MPI.COMM_WORLD.allgather)
