"""Under a real mpiexec, the ranks share one conversion."""

import os
import sys

import pytest

from planner.checkpoint.delivery.dealing import deal
from tests.checkpoint import deliveries, stores
from tests.support.launch import launch, start

RESHARD = ("-m", "planner")
# Runs the command after some lines of Python.
AFTER = "import os, sys\n{}\nfrom planner.cli import main\nmain()"


def test_two_ranks_write_the_bytes_of_one_or_fail_together(tmp_path):
    launch(2, "tests.checkpoint.sharing_ranks", tmp_path, "shards to forms")


@pytest.mark.thorough
@pytest.mark.parametrize("ranks", [2, 3])
def test_every_kind_of_conversion_can_be_shared(tmp_path, ranks):
    launch(ranks, "tests.checkpoint.sharing_ranks", tmp_path, *deliveries.CASES)


def test_files_are_dealt_by_bytes():
    sizes = {"large": 60, **{f"small{n}": 10 for n in range(12)}}
    assert [sum(map(sizes.get, share)) for share in deal(sizes, 3)] == [60, 60, 60]


@pytest.mark.parametrize("variable", ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "PMIX_RANK"])
def test_a_launch_with_no_mpi4py_is_refused(tmp_path, plain, monkeypatch, fails, variable):
    monkeypatch.setenv(variable, "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    fails(2, ["several ranks", "mpi4py"], "convert", plain, tmp_path / "out", "--merge")
    assert not (tmp_path / "out").exists()
    if variable != "PMIX_RANK":
        monkeypatch.setenv(variable, "1")
        assert stores.reshard("convert", plain, tmp_path / "out", "--merge") == 0


@pytest.mark.thorough
def test_the_command_speaks_once(tmp_path, plain, sharded):
    rules, out = stores.small_rules(tmp_path, 2), tmp_path / "out"
    done = start(2, *RESHARD, "convert", plain, out, "--to", rules)
    assert (done.returncode, done.stdout.count("wrote"), done.stderr) == (0, 1, "")
    assert stores.snapshot(out) == stores.snapshot(sharded)

    stores.flip_last_bit(sharded / "rank-00001.safetensors")
    first = [*RESHARD, "convert", plain, tmp_path / "new", "--merge"]
    second = [":", "-n", 1, sys.executable, *first]
    for ranks, arguments, status, words in [
        (2, [*RESHARD, "convert", sharded, tmp_path / "new", "--to", rules], 1, "checksum"),
        (1, [*first, *second, "--dtype", "bf16"], 2, "different values of dtype"),
        (1, [*first, *second, "--nonesuch"], 2, "on rank 1"),
    ]:
        done = start(ranks, *arguments)
        assert (done.returncode, done.stderr.count("error: ")) == (status, 1), done.stderr
        assert words in done.stderr and not (tmp_path / "new").exists()


@pytest.mark.thorough
def test_if_a_rank_is_killed_nothing_is_committed(tmp_path, plain, sharded):
    dies = """
from mpi4py.MPI import COMM_WORLD
if COMM_WORLD.rank == 1:
    os.fsync = lambda descriptor: os.kill(os.getpid(), 9)
"""
    out = tmp_path / "outputs/out"
    arguments = "convert", plain, out, "--to", stores.small_rules(tmp_path, 2)
    assert start(2, "-c", AFTER.format(dies), *arguments).returncode != 0
    assert not out.exists() and os.listdir(out.parent)
    assert start(2, *RESHARD, *arguments).returncode == 0
    assert os.listdir(out.parent) == ["out"] and stores.snapshot(out) == stores.snapshot(sharded)


@pytest.mark.thorough
def test_real_ranks_with_no_mpi4py_write_nothing(tmp_path, plain):
    hidden = AFTER.format("sys.modules['mpi4py'] = None")
    done = start(2, "-c", hidden, "convert", plain, tmp_path / "out", "--merge")
    assert done.returncode == 2 and "mpi4py" in done.stderr and not (tmp_path / "out").exists()
