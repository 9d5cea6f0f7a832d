"""Write the trainers' checkpoints that benchmarks/convert.py reads. It needs torch.

    python -m benchmarks.trainer_files dcp|zero MODEL.safetensors FOLDER

Both have the model's tensors as float32 of half the rows, so as many bytes, cut over 4 ranks.
torch's own `save` writes the first, from DTensors. The second has the layout of ZeRO stage 3 with
no Adam moments, which neither contender would read; it is written with `torch.save`, since
DeepSpeed would need several times the model's size in memory to train it.
"""

import os
import sys
from collections import OrderedDict
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from torch.distributed.tensor import DTensor, Shard

RANKS = 4


def shards(model, rank):
    """Yield each tensor's name and one rank's rows of it."""
    with safe_open(model, "pt") as file:
        for name in file.keys():  # noqa: SIM118
            rows = (whole := file.get_slice(name)).get_shape()[0] // (2 * RANKS)
            yield name, whole[rank * rows : (rank + 1) * rows].float()


def save_dcp(rank, model, folder):
    store = dist.FileStore(f"{folder}.store", RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    mesh = dist.init_device_mesh("cpu", (RANKS,))
    state = {name: DTensor.from_local(it, mesh, [Shard(0)]) for name, it in shards(model, rank)}
    dcp.save(state, checkpoint_id=folder)
    dist.destroy_process_group()


def save_zero(model, folder):
    (step := folder / "global_step1").mkdir(parents=True)
    (folder / "latest").write_text(step.name)
    for rank in range(RANKS):
        held = dict(shards(model, rank))
        shapes = OrderedDict(
            (n, torch.Size([RANKS * len(t), *t.shape[1:]])) for n, t in held.items()
        )
        module = {"module": {}, "buffer_names": [], "shared_params": {}, "param_shapes": [shapes]}
        torch.save(module, step / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        flat = torch.cat([tensor.flatten() for tensor in held.values()])
        state = {"zero_stage": 3, "partition_count": RANKS, "fp32_flat_groups": [flat]}
        name = f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        torch.save({"optimizer_state_dict": state}, step / name)


if __name__ == "__main__":
    kind, model, folder = sys.argv[1:]
    if kind == "dcp":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        torch.multiprocessing.start_processes(save_dcp, (model, folder), RANKS, start_method="fork")
    else:
        save_zero(model, Path(folder))
