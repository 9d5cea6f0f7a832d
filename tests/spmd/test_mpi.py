"""Under a plain `mpiexec python script.py`, no way of ending leaves a rank hanging."""

import os
import subprocess
import sys

import pytest

import planner.spmd as dist
from tests.spmd import cases_custom
from tests.support.data import ROOT
from tests.support.launch import mpiexec


def run(*command, **variables):
    return subprocess.run(
        command,
        cwd=ROOT,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )


def ending(name):
    return run(*mpiexec(), "-n", "2", sys.executable, "-m", "tests.spmd.beside_mpi", name)


def test_the_callers_own_messages_and_communicators_are_left_alone():
    done = ending("finalize")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("raise", "KeyError: 'lost'"),
        ("return", "waiting for rank 1, which has finished"),
        ("timeout", "timed out after 0.2 s in recv(float64[1]"),
    ],
)
def test_a_rank_that_stops_early_ends_the_run(name, words):
    done = ending(name)
    assert done.returncode != 0 and words in done.stderr


@pytest.mark.parametrize(
    "script",
    [
        "import planner.spmd as dist; dist.init_parallel_env()",
        "from planner.backends import MPIBackend; MPIBackend()",
    ],
    ids=["spmd", "backend"],
)
def test_ranks_that_cannot_see_each_other_do_not_run_as_worlds_of_one(script):
    done = run(sys.executable, "-c", script, MV2_COMM_WORLD_SIZE="4")
    assert done.returncode and "MPI sees only this one" in done.stderr


def test_a_custom_message_of_the_wrong_size_is_named_on_both_backends():
    words = "rank 0 expects 8 bytes from rank 1, which sends 16"
    with pytest.raises(dist.RankError, match=words):
        dist.spawn(cases_custom.misfit, nprocs=2)
    script = "from tests.spmd.cases_custom import misfit; misfit()"
    done = run(*mpiexec(), "-n", "2", sys.executable, "-c", script)
    assert done.returncode != 0 and words in done.stderr
