"""On 4 ranks: custom collectives on MPIBackend."""

from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI

from placements import parse_layout
from planner import CustomCollective, PlanError, Topology, plan_reshard
from planner.backends import MPIBackend
from planner.backends.numpy_arrays import NumpyArrays
from tests.support.custom import check_on_ranks, planned

SCRATCH = NumpyArrays.scratch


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


def a_function_may_run_other_plans_on_the_backend():
    """All plans are given scratch of one size here, which other prepared plans would share."""

    def inner(send, out, group):
        out[...] = backend.run(plain, np.asfortranarray(2 * send.reshape(4, -1))).ravel() / 2
        assert (send == 1 + backend.rank).all()

    custom = CustomCollective("mine", "all_reduce", function=inner, cost=lambda step: 0)
    ends = [parse_layout(text, mesh="x=2,y=2", shape=(4, 4096)) for text in ("P,R", "R,R")]
    plan = plan_reshard(*ends, topology=Topology.preset("h100"), collectives=[custom])
    plain = plan_reshard(*ends)
    assert plan.steps[0].custom
    with MPIBackend(collectives=[custom], timeout=30) as backend:
        local = np.full((4, 4096), 1 + backend.rank, np.float32)
        again = backend.prepare(plan, check=backend.rank == 1)  # such a plan is always checked
        result = again(local) if backend.rank % 2 else backend.run(plan, local)
        assert (result == 4 + 2 * (backend.rank % 2)).all()


with mock.patch.object(NumpyArrays, "scratch", lambda self, n, *rest: SCRATCH(self, 2**20, *rest)):
    a_function_may_run_other_plans_on_the_backend()
check_on_ranks(lambda collectives: MPIBackend(collectives=collectives), MPI.COMM_WORLD.allgather)
