"""Kill a real conversion before each of its changes to the file system, in turn.

Run as `python -m tests.checkpoint.doomed IN OUT RULES [no-exchange]`. Run n writes to OUT.n, which
starts as a copy of OUT if that exists. It prints the number of the first run that finished.
"""

import itertools
import os
import shutil
import signal
import sys

from planner.checkpoint import convert
from planner.checkpoint.storage import staging
from planner.model import Rules

CHANGES = ("mkdir", "open", "pwrite", "fsync", "rename", "link", "unlink", "rmdir")


def die_at(moment):
    calls = itertools.count()

    def counted(function):
        def call(*args, **kwargs):
            if next(calls) == moment:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return call

    os.fsync = lambda descriptor: None  # a kill, unlike a power cut, loses nothing that it saves
    for name in CHANGES:
        setattr(os, name, counted(getattr(os, name)))


def main(path, out, rules, *flags):
    rules = Rules.load(rules)
    if "no-exchange" in flags:
        staging._exchange = lambda first, second: False
    for moment in itertools.count():
        if os.path.exists(out):
            shutil.copytree(out, f"{out}.{moment}")
        if (child := os.fork()) == 0:
            die_at(moment)
            convert(path, f"{out}.{moment}", to=rules, force=True)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status != -signal.SIGKILL:
            print(moment)
            return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
