"""Hosts on one machine: network namespaces on a switch, each behind a rate-limited link."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.mpi.launching import ROOT, launcher

NETWORK = "10.77.0"  # seen only inside the namespaces
# The launcher calls this in place of ssh. Ranks with different host names talk over TCP.
AGENT = """#!/bin/sh
[ "$1" = -x ] && shift
name={prefix}${{1##*.}}; shift
exec ip netns exec "$name" unshare --uts sh -c "hostname $name; $*"
"""


def _run(line: str) -> None:
    subprocess.run(line.split(), check=True)


@contextlib.contextmanager
def cluster(
    hosts: int, ranks_per_host: int, mbit: int, library: str = "openmpi"
) -> Iterator[Callable[..., None]]:
    """Yield a function that runs Python with some arguments on every rank of every host."""
    prefix = f"reshard-{os.getpid()}-"
    with contextlib.ExitStack() as undo:
        switch, *names = (f"{prefix}{number}" for number in range(hosts + 1))
        for name in (switch, *names):
            _run(f"ip netns add {name}")
            undo.callback(_run, f"ip netns delete {name}")
        _run(f"ip -n {switch} link add switch up type bridge")
        for number, name in enumerate(names, 1):
            _run(f"ip -n {name} link add eth0 type veth peer name port{number} netns {switch}")
            _run(f"ip -n {switch} link set port{number} master switch up")
            _run(f"ip -n {name} address add {NETWORK}.{number}/24 dev eth0")
            for device in ("lo", "eth0"):
                _run(f"ip -n {name} link set {device} up")
            # Linux's usual congestion control, whatever this machine's default is.
            _run(f"ip -n {name} route replace {NETWORK}.0/24 dev eth0 congctl cubic")
            for space, device in ((name, "eth0"), (switch, f"port{number}")):
                limit = f"tbf rate {mbit}mbit burst 32kb limit 8mb"
                _run(f"tc -n {space} qdisc add dev {device} root {limit}")
        agent = Path(undo.enter_context(tempfile.TemporaryDirectory())) / "agent"
        agent.write_text(AGENT.format(prefix=prefix))
        agent.chmod(0o700)
        command, env = launcher(library, hosts * ranks_per_host)
        slots = ",".join(f"{NETWORK}.{n}:{ranks_per_host}" for n in range(1, hosts + 1))
        if library == "mpich":
            command += ["-hosts", slots, "-launcher", "ssh", "-launcher-exec", str(agent)]
            command += ["-iface", "eth0"]
        else:
            command += ["--host", slots, "--mca", "plm_rsh_agent", str(agent)]
            command += ["--mca", "plm_rsh_no_tree_spawn", "1", "--mca", "rtc", "^hwloc"]
            command += ["--mca", "pml", "ob1", "--mca", "btl", "self,vader,tcp"]

        def run(*arguments: str, timeout: int = 0) -> None:
            # A timeout of 0 is none. On its signal, the launcher ends the ranks.
            limit = ["timeout", str(timeout)]
            inside = [*limit, "ip", "netns", "exec", names[0], *command, sys.executable, *arguments]
            subprocess.run(inside, env=env, cwd=ROOT, stdin=subprocess.DEVNULL, check=True)

        yield run
