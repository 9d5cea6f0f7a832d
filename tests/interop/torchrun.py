"""Start a module under torchrun, with every socket bound to loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from tests.interop.devices import join

ROOT = Path(__file__).resolve().parents[2]


def torchrun(ranks, module, *arguments, timeout=300, folder=ROOT):
    """Run `python -m module` on `ranks` ranks in `folder`, and return what it printed."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", __name__, listener.fileno(), ranks, module, *arguments]
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env=os.environ
            | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": path}
            | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
            pass_fds=[listener.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
    try:
        printed, errors = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGTERM)  # on which torchrun ends its workers
        printed, errors = process.communicate()
    assert process.returncode == 0, printed + errors
    return printed


@contextlib.contextmanager
def world():
    """Join the job that torchrun started, and yield this process's rank."""
    import torch.distributed as dist

    join(int(os.environ["RANK"]), seconds=60)
    yield dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()


def _serve(descriptor, ranks, module, *arguments):
    """Be torchrun. Its store would listen on every address, so it shares one that does not."""
    from torch.distributed import TCPStore, run

    with socket.socket(fileno=os.dup(int(descriptor))) as listener:
        host, port = listener.getsockname()
    shared = {"is_master": True, "multi_tenant": True, "master_listen_fd": int(descriptor)}
    store = TCPStore(host, port, **shared, use_libuv=False)  # torch 2.6's libuv takes no socket
    address = [f"--master-addr={host}", f"--master-port={store.port}", f"--local-addr={host}"]
    run.main([f"--nproc-per-node={ranks}", *address, "-m", module, *arguments])


if __name__ == "__main__":
    _serve(*sys.argv[1:])
