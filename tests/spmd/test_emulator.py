"""What the emulator adds: deadlock reports, tracebacks, logs and clean ends."""

import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import planner.spmd as dist
from planner import PlanError, cli
from tests.support.data import ROOT


def run(main, ranks=2, **options):
    def started():
        dist.init_parallel_env()
        return main(dist.get_rank())

    return dist.spawn(started, nprocs=ranks, start_method="fork", **options)


@pytest.mark.parametrize("size", [1, 3, 7, 13])
def test_worlds_that_are_not_a_power_of_two(size):
    def main(rank):
        total, roots, gathered = np.arange(9000) * rank, [], []
        dist.all_reduce(total)
        for root in range(size):
            dist.broadcast(x := np.array(rank), root)
            roots.append(int(x))
        dist.all_gather(gathered, np.array(rank))
        return total, roots, gathered

    results = run(main, size)
    assert len(results) == size
    for total, roots, gathered in results:
        assert (total == np.arange(9000) * sum(range(size))).all()
        assert roots == gathered == list(range(size))


def test_a_deadlock_report_says_what_each_rank_waits_for():
    def main(rank):
        if rank < 2:
            dist.recv(np.zeros(3), 1 - rank)
        elif rank == 2:
            dist.all_reduce(np.zeros(2, "int8"), group=dist.new_group([2, 3]))

    line = main.__code__.co_firstlineno
    with pytest.raises(dist.DeadlockError) as caught:
        run(main, 4)
    here = "at test_emulator.py"
    assert str(caught.value).splitlines()[1:] == [
        f"  rank 0: in recv(float64[3], from 1 to 0) {here}:{line + 2}, waiting for rank 1",
        f"  rank 1: in recv(float64[3], from 0 to 1) {here}:{line + 2}, waiting for rank 0",
        f"  rank 2: in all_reduce(int8[2], op=sum) {here}:{line + 4} on group 1 (ranks 2-3), "
        "waiting for rank 3",
        "  rank 3: has finished",
    ]


@pytest.mark.parametrize(
    "main",
    [
        lambda rank: (dist.send(np.ones(1), 1 - rank), dist.recv(np.ones(1), 1 - rank)),
        lambda rank: rank or (dist.irecv(np.ones(1), 1) and None),
        lambda rank: dist.barrier([None, dist.new_group()][rank]),
        lambda rank: dist.barrier() if rank else dist.destroy_process_group(),
    ],
    ids=["both send first", "never waited for", "two groups", "one destroys"],
)
def test_deadlocks(main):
    with pytest.raises(dist.DeadlockError, match="waiting for rank"):
        run(main)


def test_a_slow_rank_is_not_a_deadlock():
    def main(rank):
        for pause in (0.15, 0.02, 0.021, 0.03):
            time.sleep(pause * rank)
            dist.barrier()
        return rank

    assert run(main) == [0, 1]


def test_an_exception_ends_the_run_even_while_another_rank_computes():
    def main(rank):
        dist.barrier()
        if rank == 0:
            time.sleep(600)
        if rank == 1:
            raise KeyError("lost")
        dist.barrier()

    with pytest.raises(dist.RankError, match=r'(?s)rank 1 failed.*raise KeyError\("lost"\)') as e:
        run(main, 3)
    assert e.value.rank == 1 and repr(e.value.__cause__) == "KeyError('lost')"


@pytest.mark.parametrize(
    ("fail", "words"),
    [
        (lambda: os._exit(3), "rank 1 exited with status 3"),
        (lambda: sys.exit(4), "rank 1 exited with status 4"),
        (lambda: sys.exit("no data"), "rank 1 exited: no data"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "rank 1 was ended by signal 9"),
        (lambda: threading.Lock(), "cannot pickle"),
    ],
)
def test_other_ways_for_a_rank_to_fail(fail, words):
    with pytest.raises(dist.RankError, match=words):
        run(lambda rank: fail() if rank else dist.barrier())


def test_a_mismatch_that_nobody_waits_for_still_fails_the_run():
    with pytest.raises(dist.RankError, match=r"(?s)MismatchError.*float64\[2\]"):
        run(lambda rank: dist.all_reduce(np.ones(1 + rank), sync_op=False) and None)


def test_each_rank_has_a_log_with_all_of_its_output(tmp_path):
    def main(rank):
        print("out", rank)
        os.write(2, b"raw\n")
        dist.barrier()
        return 1 // (1 - rank)

    with pytest.raises(dist.RankError):
        run(main, log_dir=tmp_path / "logs")
    first, second = (path.read_text() for path in sorted((tmp_path / "logs").iterdir()))
    assert first == "out 0\nraw\n"
    assert second.startswith("out 1\nraw\nTraceback") and "ZeroDivisionError" in second


def test_ranks_share_no_random_state():
    def main(rank):
        unseeded = np.random.random()
        np.random.seed(5)
        dist.barrier()
        return unseeded, np.random.random()

    np.random.random()
    (a, b), (c, d) = run(main)
    assert a != c and b == d == np.random.RandomState(5).random()


def test_a_rank_refuses_to_go_on_after_a_call_was_cut_short(tmp_path):
    def wait_for(path):
        while not path.exists():
            time.sleep(0.01)

    def main(rank):
        if rank:
            return wait_for(tmp_path / "done")
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            dist.barrier()
        with pytest.raises(PlanError, match="any more, after KeyboardInterrupt"):
            dist.barrier()
        dist.destroy_process_group()
        with pytest.raises(PlanError, match="cut short"):
            dist.init_parallel_env()
        (tmp_path / "done").touch()
        time.sleep(0.3)  # it outlives rank 1, and is no longer waiting for it
        return "refused"

    assert run(main) == ["refused", None]


def test_runs_leave_no_process_or_file_open():
    before = os.listdir("/dev/fd"), multiprocessing.active_children()
    run(lambda rank: dist.barrier())
    with pytest.raises(dist.DeadlockError):
        run(lambda rank: rank or dist.barrier())
    assert (os.listdir("/dev/fd"), multiprocessing.active_children()) == before


def test_spawn_inside_a_rank_uses_the_ranks_that_exist():
    assert run(lambda rank: dist.spawn(dist.get_rank)) == [[0, 1], [0, 1]]
    with pytest.raises(dist.RankError, match="this run has 2 ranks"):
        run(lambda rank: dist.spawn(dist.get_rank, nprocs=3))


def test_the_spawn_start_method():
    assert dist.spawn(dist.get_rank, nprocs=2, start_method="spawn") == [0, 1]
    with pytest.raises(PlanError, match="pickle"):
        dist.spawn(lambda: 0, nprocs=2, start_method="spawn")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (functools.partial(dist.spawn, "train.py"), "use launch"),
        (functools.partial(dist.spawn, print, nprocs=0), "1 to 1024"),
        (functools.partial(dist.spawn, print, nprocs=10**6), "1 to 1024"),
        (functools.partial(dist.spawn, print, start_method="x"), "'fork' or"),
        (functools.partial(dist.spawn, print, log_dir=__file__), "cannot write logs"),
        (functools.partial(dist.launch, "missing.py"), "no script"),
        (functools.partial(dist.launch, print), "must be a path"),
        (dist.barrier, "init_parallel_env"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(PlanError, match=words):
        call()


WITHOUT_MPI = """
import sys
sys.modules["mpi4py"] = None
import numpy as np
import planner.spmd as dist
dist.init_parallel_env()
dist.all_reduce(x := np.ones(1))
"""


def test_the_command_runs_a_script_as_python_would_with_no_mpi(tmp_path):
    (tmp_path / "beside.py").write_text("WORD = 'found'")
    script = tmp_path / "main.py"
    script.write_text(
        f"{WITHOUT_MPI}import beside\n"
        "print(dist.get_rank(), x, __name__, sys.argv[1:], beside.WORD)\n"
        "unclosed = open(f'{__file__}.{dist.get_rank()}', 'w')\nunclosed.write('kept')\n"
    )
    words = ["launch", "-n", "2", "--log-dir", str(tmp_path), str(script), "-n", "--help"]
    assert cli.run(words) == 0
    for rank in range(2):
        log = (tmp_path / f"rank-0000{rank}.log").read_text()
        assert log == f"{rank} [2.] __main__ ['-n', '--help'] found\n"
        assert (tmp_path / f"main.py.{rank}").read_text() == "kept"


def test_the_command_reports_failures(tmp_path, capsys):
    script = tmp_path / "main.py"
    script.write_text("raise OSError('\\x1b[2J')")
    assert cli.run(["launch", "-n", "1", str(script)]) == 1
    assert capsys.readouterr().err.splitlines() == [
        "error: rank 0 failed:",
        "Traceback (most recent call last):",
        f'  File "{script}", line 1, in <module>',
        "    raise OSError('\\x1b[2J')",
        "OSError: \\x1b[2J",
    ]
    assert cli.run(["launch", "-n", "0", str(script)]) == 2


def test_a_lone_process_with_no_mpi_is_a_world_of_one():
    script = f"{WITHOUT_MPI}print(x, dist.get_backend())\ndist.recv(x, 0)"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "[1.] emulator\n" and "DeadlockError" in done.stderr
