"""Where the tests of several ranks run: on gloo, or with TEST_DEVICE=cuda on NCCL and one GPU."""

import datetime
import os

DEVICE = os.environ.get("TEST_DEVICE", "cpu")
LIBRARY = {"cpu": "gloo", "cuda": "nccl"}[DEVICE]


def join(rank, library=LIBRARY, seconds=120, **meeting):
    """Join the default group. New tensors are then on DEVICE."""
    import torch
    import torch.distributed as dist

    if DEVICE == "cuda":
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
        os.environ.update(NCCL_MAX_NCHANNELS="1", NCCL_RAS_ENABLE="0")
        torch.cuda.set_device(0)
        torch.set_default_device("cuda")
    dist.init_process_group(
        library, rank=rank, timeout=datetime.timedelta(seconds=seconds), **meeting
    )
