"""Start emulated ranks. Each is a process, so no global or random seed is shared, as on MPI."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from placements.errors import brief, listed, whole
from planner.errors import PlanError
from planner.files import check_local
from planner.outputs import Outputs, PathLike
from planner.spmd import world
from planner.spmd.agreement import share
from planner.spmd.emulated_rank import run_function
from planner.spmd.hub import Hub, Line
from planner.spmd.link import flush_output

MAX_RANKS = 1024
_STOP_SECONDS = 2.0
_ROOT = str(Path(__file__).parents[2])
_BOOT = (
    f"import sys; sys.path.append({_ROOT!r}); from planner.spmd.emulated_rank import run_script; "
    "sys.path.pop(); run_script()"
)


class _Process(NamedTuple):
    status: Callable[[], int | None]
    terminate: Callable[[], None]
    kill: Callable[[], None]
    reap: Callable[[], object]


# Given a rank, its socket, the hub's sockets so far and its log file, start its process.
_Starter = Callable[[int, socket.socket, list[socket.socket], str | None], _Process]


def spawn(
    func: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int = -1,
    *,
    log_dir: PathLike | None = None,
    start_method: str | None = None,
) -> list[Any]:
    """Call `func(*args)` on `nprocs` emulated ranks, and return what each returned.

    In a process that is already a rank, under mpiexec or `launch`, it uses the ranks that exist.
    """
    if not callable(func):
        raise PlanError(f"spawn needs a function, not {brief(func)}; to run a script, use launch")
    args = listed(args, "args")
    if world.was_launched():
        if whole(nprocs, "nprocs") not in (-1, size := world.get_world_size()):
            raise PlanError(f"nprocs is {nprocs}, and this run has {size} ranks; pass {size} or -1")
        had_world, result = world.is_initialized(), func(*args)
        world.started()
        results = share("the end of spawn", result)
        if not had_world:
            world.destroy_process_group()
        return results
    count = _checked_count(1 if whole(nprocs, "nprocs") == -1 else nprocs)
    method = start_method or ("fork" if sys.platform == "linux" else "spawn")
    if method not in ("fork", "spawn"):
        raise PlanError(f"start_method must be 'fork' or 'spawn', not {brief(method)}")
    context: Any = multiprocessing.get_context(method)

    def start(rank: int, end: socket.socket, ours: list[Any], log: str | None) -> _Process:
        inherited = list(ours) if method == "fork" else []  # sockets for the child to close
        details = ((rank, count, os.getpid()), end, inherited, log, func, args)
        process = context.Process(target=run_function, args=details)
        try:
            process.start()
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise PlanError(
                f"start_method 'spawn' needs a function and arguments that pickle: {error}"
            ) from None

        def reap() -> None:
            process.join()
            process.close()

        return _Process(lambda: process.exitcode, process.terminate, process.kill, reap)

    return [line.result and pickle.loads(line.result) for line in _run(count, log_dir, start)]


def launch(
    script: PathLike,
    args: Sequence[str] = (),
    nprocs: int = 1,
    *,
    log_dir: PathLike | None = None,
    module: bool = False,
) -> None:
    """Run a script, or with `module` a module, on `nprocs` emulated ranks, as mpiexec would."""
    count, name = _checked_count(nprocs), _path_text(script, "script")
    words = [str(word) for word in listed(args, "args")]
    if not module and not os.path.isfile(name):
        raise PlanError(
            f"there is no script {brief(name)}; give the path of a Python file, or -m "
            "(module=True) with a module's name"
        )
    if any("\0" in word for word in words):
        raise PlanError("a script's arguments cannot hold a NUL character")
    threads = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // count, 1))}

    def start(rank: int, end: socket.socket, ours: list[Any], log: str | None) -> _Process:
        details = (rank, count, os.getpid(), end.fileno(), log is not None, bool(module))
        with ExitStack() as stack:
            output = None if log is None else stack.enter_context(open(log, "ab"))
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, *[f"{n:d}" for n in details], name, *words],
                stdin=subprocess.DEVNULL if rank else None,
                stdout=output,
                stderr=output,
                pass_fds=[end.fileno()],
                env=threads | dict(os.environ),
            )
        return _Process(process.poll, process.terminate, process.kill, process.wait)

    _run(count, log_dir, start, [name, *words])


def _path_text(path: object, what: str) -> str:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or "\0" in text:
        raise PlanError(f"{what} must be a path, not {brief(path)}")
    check_local(text)
    return text


def _checked_count(nprocs: int) -> int:
    if os.name != "posix":
        raise PlanError("emulated ranks need Linux or macOS; on Windows use WSL, or mpiexec")
    count = whole(nprocs, "nprocs")
    if not 1 <= count <= MAX_RANKS:
        raise PlanError(f"the emulator runs 1 to {MAX_RANKS} ranks, not {brief(count)}")
    return count


def _logs(log_dir: PathLike | None, count: int, inputs: Sequence[str]) -> Sequence[str | None]:
    """Start an empty log for each rank. None is emptied unless all can be written."""
    if log_dir is None:
        return [None] * count
    folder = Path(_path_text(log_dir, "log_dir"))
    paths = [folder / f"rank-{rank:05d}.log" for rank in range(count)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with Outputs(inputs) as outputs:
            for path in paths:
                outputs.file(str(path), "the log", "")
    except OSError as error:
        raise PlanError(f"cannot write logs to {brief(str(folder))}: {error.strerror}") from None
    return [str(path) for path in paths]


def _allow_files(count: int) -> None:
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard % 2**63), hard))


def _run(
    count: int, log_dir: PathLike | None, start: _Starter, inputs: Sequence[str] = ()
) -> list[Line]:
    logs = _logs(log_dir, count, inputs)
    _allow_files(3 * count + 200)
    flush_output()
    sockets: list[socket.socket] = []
    processes: list[_Process] = []
    try:
        for rank, log in enumerate(logs):
            try:
                ours, theirs = socket.socketpair()
                sockets.append(ours)
                with theirs:
                    processes.append(start(rank, theirs, sockets, log))
            except OSError as error:
                raise PlanError(f"cannot start rank {rank} of {count}: {error}") from None
        lines = [Line(rank, sockets[rank], p.status) for rank, p in enumerate(processes)]
        Hub(lines).serve()
        return lines
    finally:
        _stop(processes)
        for ours in sockets:
            ours.close()


def _stop(processes: Sequence[_Process]) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + _STOP_SECONDS
    for process in processes:
        while process.status() is None and time.monotonic() < deadline:
            time.sleep(0.002)
        process.kill()
        process.reap()
