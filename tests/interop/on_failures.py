"""One of 3 ranks, of which the first two make a group and then rank 1 fails.

Arguments: a folder to meet in, the rank, and how it goes on. torchrun would end the survivors.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from placements import parse_layout
from planner import plan_reshard
from planner.backends import TorchBackend
from tests.interop.devices import join


def wait_for(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline, f"rank 0 is stuck before {path.name}"
        time.sleep(0.01)


def main(folder, rank, ending):
    join(rank, seconds=30, store=dist.FileStore(f"{folder}/store", 3), world_size=3)
    plan = plan_reshard(*[parse_layout(it, mesh="x=2", shape=(2, 2)) for it in ("S(0)", "R")])
    backend, local = TorchBackend(), torch.ones(1, 2)
    if rank < 2:
        again = backend.prepare(plan)
        assert again(local).tolist() == [[1, 1], [1, 1]]
        (folder / f"ran-{rank}").touch()
        wait_for(folder / f"ran-{1 - rank}")
    if rank == 1 and ending.startswith("dead"):
        os._exit(0)
    if rank:  # alive, and of no help
        wait_for(folder / "ended")
        os._exit(0)

    if ending == "dead peer":
        with backend:
            backend.run(plan, local)
    elif ending in ("close", "dead peer and close"):
        backend.close()
    elif ending == "exception":
        with backend:
            if local.is_cuda:
                again(local)  # it is queued, and waits for rank 1
            raise KeyError("the caller's own")
    elif ending == "exit" and local.is_cuda:
        again(local)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
