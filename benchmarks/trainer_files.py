"""Write the trainers' checkpoints that benchmarks/convert.py reads. It needs torch.

    python -m benchmarks.trainer_files dcp|zero MODEL.safetensors FOLDER
    python -m benchmarks.trainer_files wide FOLDER

The first two have half the model's rows as float32, so as many bytes, cut over 4 ranks.
torch's own `save` writes the first, from DTensors. The second has the layout of ZeRO stage 3 with
no Adam moments, which neither contender would read; it is written with `torch.save`, since
DeepSpeed would need several times the model's size in memory to train it.

`wide` is the .metadata of 1,000 tensors on 1,024 ranks, made of torch's own classes, beside empty
sparse files of the right sizes. It can be inspected, and not read.
"""

import gc
import os
import pickle
import sys
from collections import OrderedDict
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from torch.distributed.checkpoint import metadata as records
from torch.distributed.checkpoint.filesystem import _StorageInfo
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


def save_wide(folder, ranks=1024, tensors=1000, length=2**16):
    folder.mkdir()
    files = [f"__{rank}_0.distcp" for rank in range(ranks)]
    described, places = {}, {}
    for number in range(tensors):
        name, chunks = f"model.layers.{number}.weight", []
        for rank, file in enumerate(files):
            start = torch.Size([4 * rank, 0])
            chunks.append(records.ChunkStorageMetadata(start, torch.Size([4, 2048])))
            places[records.MetadataIndex(name, start, rank)] = _StorageInfo(
                file, number * length, length
            )
        size = torch.Size([4 * ranks, 2048])
        described[name] = records.TensorStorageMetadata(records.TensorProperties(), size, chunks)
    with open(folder / ".metadata", "wb") as out:
        pickle.dump(records.Metadata(described, storage_data=places), out)
    for file in files:
        with open(folder / file, "wb") as out:
            out.truncate(tensors * length)


if __name__ == "__main__":
    kind, *paths = sys.argv[1:]
    if kind == "dcp":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        torch.multiprocessing.start_processes(save_dcp, tuple(paths), RANKS, start_method="fork")
    elif kind == "zero":
        save_zero(paths[0], Path(paths[1]))
    else:
        gc.disable()  # millions of small objects, none of them garbage
        save_wide(Path(paths[0]))
