"""Start the gloo ranks of a Paddle job. Its store listens on every address, so the job runs in a
network namespace that has only loopback. Without root, that needs user namespaces.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PORT = 6100  # any is free in a new namespace


def launch(ranks: int, module: str, *arguments: object, timeout: int = 300, folder=ROOT) -> str:
    """Run `python -m module` on this many ranks in `folder`, and return what they printed."""
    apart = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    command = [*apart, sys.executable, __file__, timeout, ranks, module, *arguments]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"{module} failed on {ranks} ranks:\n{done.stdout}{done.stderr}")
    return done.stdout


def _start(timeout: str, ranks: str, *arguments: str) -> int:
    """Be the launcher, inside the namespace. If one rank fails, end the others."""
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    ends = [f"127.0.0.1:{PORT + 1 + rank}" for rank in range(int(ranks))]
    shared = os.environ | {
        "PADDLE_DISTRI_BACKEND": "gloo",
        "PADDLE_MASTER": f"127.0.0.1:{PORT}",
        "PADDLE_TRAINERS_NUM": ranks,
        "PADDLE_TRAINER_ENDPOINTS": ",".join(ends),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, "-u", "-m", *arguments],
            env=shared | {"PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": end},
        )
        for rank, end in enumerate(ends)
    ]
    deadline = time.monotonic() + int(timeout)
    try:
        while time.monotonic() < deadline:
            codes = [process.poll() for process in processes]
            if any(codes) or None not in codes:
                return int(any(codes))
            time.sleep(0.1)
        print(f"the ranks took more than {timeout} s", file=sys.stderr)
        return 1
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    sys.exit(_start(*sys.argv[1:]))
