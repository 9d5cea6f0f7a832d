"""The life of an emulated rank's process: connect, run the user's code, report how it went."""

from __future__ import annotations

import io
import os
import pickle
import runpy
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from planner.spmd import world
from planner.spmd.hub_link import RAISED, RETURNED, HubLink
from planner.spmd.link import flush_output


def _watch(launcher: int) -> None:
    while os.getppid() == launcher:
        time.sleep(0.5)
    os._exit(1)


def _users_part(error: BaseException) -> str:
    """Return the traceback, from the first frame that is not the launcher's."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        trace = trace.tb_next
    return "".join(traceback.format_exception(type(error), error, trace)).rstrip()


def _live(link: HubLink, launcher: int, logged: bool, main: Callable[[], Any]) -> None:
    threading.Thread(target=_watch, args=(launcher,), daemon=True).start()
    world.become_emulated(link)
    for stream in (sys.stdout, sys.stderr):  # whole lines, so that ranks do not garble each other
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)
    process, result = os.getpid(), None
    try:
        try:
            result = main()
        except SystemExit as leaving:
            if leaving.code not in (None, 0):
                raise
        if os.getpid() == process:
            world.drain()
            link.tell_hub(RETURNED, pickle.dumps(result))
    except SystemExit as leaving:
        if isinstance(leaving.code, int):
            raise
        if logged:
            print(leaving.code, file=sys.stderr)
        flush_output()
        link.tell_hub(RAISED, (f"exited: {leaving.code}", None))
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except BaseException as error:
        text, pickled = _users_part(error), None
        with suppress(Exception):
            pickled = pickle.dumps(error)
        if logged:
            print(text, file=sys.stderr)
        flush_output()
        link.tell_hub(RAISED, (f"failed:\n{text}", pickled))
        raise SystemExit(1) from None


def run_function(
    place: tuple[int, int, int],
    hub: socket.socket,
    inherited: Sequence[socket.socket],
    log: str | None,
    func: Callable[..., Any],
    args: Sequence[Any],
) -> None:
    """Be one rank of `spawn`. `place` is the rank, the world size and the launcher's process id."""
    for other in inherited:
        other.close()
    if log is not None:
        with open(log, "ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        sys.stdout, sys.stderr = (
            os.fdopen(number, "w", errors="backslashreplace", closefd=False) for number in (1, 2)
        )
    if "numpy.random" in sys.modules:  # under mpiexec too, unseeded ranks draw different numbers
        sys.modules["numpy.random"].seed()
    rank, size, launcher = place
    _live(HubLink(rank, size, hub), launcher, log is not None, lambda: func(*args))


def run_script() -> None:
    """Be one rank of `launch`, which puts the details in sys.argv."""
    rank, size, launcher, descriptor, logged, is_module = map(int, sys.argv[1:7])
    sys.argv = sys.argv[7:]
    script = sys.argv[0]
    os.set_inheritable(descriptor, False)
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(script)))

    def main() -> None:
        if is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(script), run_name="__main__")

    link = HubLink(rank, size, socket.socket(fileno=descriptor))
    _live(link, launcher, bool(logged), main)
