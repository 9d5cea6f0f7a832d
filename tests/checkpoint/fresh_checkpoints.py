"""Write random checkpoints with the real torch or Paddle, and merge them to the bit.

    python -m tests.checkpoint.fresh_checkpoints torch|paddle [SEED]

Sizes and degrees come from the seed. The ranks are forked, so the framework is imported once.
Each case is a folder with `in` and `expected.safetensors`, made from the tensors before sharding.
"""

import multiprocessing
import os
import random
import socket
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors

from tests.checkpoint import stores


def on_ranks(ranks, work, *arguments):
    fork = multiprocessing.get_context("fork")
    jobs = [fork.Process(target=work, args=(rank, ranks, *arguments)) for rank in range(ranks)]
    for job in jobs:
        job.start()
    try:
        for job in jobs:
            job.join(80)
            assert job.exitcode == 0, f"a rank ended with {job.exitcode}"
    finally:
        for job in jobs:
            job.kill()


def case(root, name):
    (root / name / "in").mkdir(parents=True, exist_ok=True)
    return root / name / "in"


def expect_torch(folder, tensors):
    import safetensors.torch
    import torch

    copies = {
        name: it.detach().clone(memory_format=torch.contiguous_format)
        for name, it in tensors.items()
    }
    safetensors.torch.save_file(copies, folder.parent / "expected.safetensors")


def torch_whole(root, rng):
    import torch

    names = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool complex64 uint16"
    names += " uint32 uint64 float8_e4m3fn float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2"
    rows, columns = rng.randint(4, 40), rng.randint(4, 40)
    noise = torch.randint(0, 256, (rows, columns * 8), dtype=torch.uint8)
    base = torch.randn(rows, columns, 5)
    flat = {
        name: (noise % 2 if name == "bool" else noise).clone().view(getattr(torch, name))
        for name in names.split()
        if hasattr(torch, name)
    }
    views = {
        "permuted": base.permute(2, 0, 1),
        "window": base[1:, 2::2, 3],
        "tied": base,
        "tied_too": base,
        "expanded": base[0, :, :1].expand(columns, 7),
        "scalar": base[1, 1, 1],
        "empty": base[:0],
        "parameter": torch.nn.Parameter(torch.randn(rows)),
    }
    views["parameter"].note = "an attribute changes how it is pickled"
    nested = {"model": views, "list": [base + 1, {"deep": base + 2}], "step": 7}
    expected = {f"model.{name}": it for name, it in views.items()}
    expected |= {"list.0": base + 1, "list.1.deep": base + 2}
    torch.save(nested | flat, (folder := case(root, "whole")) / "model.pt")
    expect_torch(folder, expected | flat)
    folder = case(root, "before_zips")
    torch.save(nested, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    expect_torch(folder, expected)


def torch_rank(rank, ranks, root, seed):
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, parallel

    dist.init_process_group("gloo", f"file://{root}/meeting", rank=rank, world_size=ranks)
    rng = random.Random(seed)
    torch.manual_seed(seed)

    def save(name, state, whole, writers):
        for writer in writers:
            folder = case(root, f"{name}_{writer}")
            if writer == "ranks":
                torch.save(state, folder / f"model_world_size_{ranks}_rank_{rank}.pt")
            elif writer == "dcp":
                dcp.save(state | {"step": 3}, storage_writer=dcp.FileSystemWriter(folder))
            elif hasattr(dcp, "HuggingFaceStorageWriter"):
                hugging = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
                dcp.save(state, storage_writer=hugging)
            else:
                continue
            if rank == 0:
                expect_torch(folder, whole)

    tp = rng.choice([n for n in range(2, ranks) if ranks % n == 0])
    meshes = {
        "fsdp": {"fsdp": ranks},
        "hsdp": {"replicate": tp, "fsdp": ranks // tp},
        "tp": {"fsdp": ranks // tp, "tp": tp},
        "uneven_tp": {"fsdp": ranks // tp, "tp": tp},  # which dcp.save refuses
    }
    for name, axes in meshes.items():
        mesh = init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))
        width, hidden = rng.randint(1, 30), rng.randint(1, 9) * ranks
        hidden += {"tp": 0, "uneven_tp": tp}.get(name, 1)
        layers = [torch.nn.Linear(width, hidden), torch.nn.Linear(hidden, width)]
        layers += [torch.nn.Conv2d(2, rng.randint(1, 9), 3), torch.nn.BatchNorm1d(width)]
        model = torch.nn.Sequential(*layers).to(rng.choice([torch.float32, torch.bfloat16]))
        whole = {key: it.clone() for key, it in model.state_dict().items()}
        if "tp" in axes:
            plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
            parallel.parallelize_module(model, mesh["tp"], plan)
        fully_shard(model, mesh=mesh["fsdp"] if "tp" in axes else mesh)
        state = model.state_dict()
        assert isinstance(state["0.weight"], DTensor)
        save(name, state, whole, ["ranks"] if name == "uneven_tp" else ["ranks", "dcp", "hf"])

    from torch.distributed._shard.sharded_tensor import Shard, init_from_local_shards

    whole = torch.randn(3 * ranks, rng.randint(1, 9))
    mine = Shard.from_tensor_and_offsets(whole[3 * rank : 3 * rank + 3], [3 * rank, 0], rank)
    state = {"w": init_from_local_shards([mine], *whole.shape)}
    save("fsdp1", state, {"w": whole}, ["ranks", "dcp"])
    dist.barrier()


def write_torch(root, seed):
    import torch.distributed.checkpoint

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    on_ranks(random.Random(seed).choice([4, 6]), torch_rank, root, seed)
    torch.manual_seed(seed)
    torch_whole(root, random.Random(seed))


def paddle_arrays(seed):
    rng = np.random.default_rng(seed)
    dtypes = ["float32", ml_dtypes.bfloat16, "float16", "int64", "float32", "float64"]
    return {
        f"w{n}": (100 * rng.standard_normal(rng.integers(8, 30, 2))).astype(dtype)
        for n, dtype in enumerate(dtypes)
    }


def to_paddle(array):
    import paddle

    array = np.ascontiguousarray(array)
    return paddle.to_tensor(array.view("uint16") if array.dtype == ml_dtypes.bfloat16 else array)


def paddle_rank(rank, ranks, root, seed, ports):
    ends = [f"127.0.0.1:{port}" for port in ports]
    os.environ.update(
        PADDLE_TRAINER_ID=str(rank),
        PADDLE_TRAINERS_NUM=str(ranks),
        PADDLE_CURRENT_ENDPOINT=ends[rank],
        PADDLE_TRAINER_ENDPOINTS=",".join(ends),
        PADDLE_DISTRI_BACKEND="gloo",
        GLOO_SOCKET_IFNAME="lo",
    )
    import paddle.distributed as dist

    dist.init_parallel_env()
    arrays, rng = paddle_arrays(seed), random.Random(seed)
    mesh = dist.ProcessMesh(list(range(ranks)))
    state = {}
    for name, array in arrays.items():
        placement = rng.choice([dist.Shard(0), dist.Shard(1), dist.Replicate()])
        if array.dtype.itemsize == 2:  # Paddle cannot slice these on a CPU
            placement = dist.Replicate()
        state[name] = dist.shard_tensor(to_paddle(array), mesh, [placement])
    dist.save_state_dict(state, str(case(root, "sharded")))
    state = {}
    for name, array in arrays.items():  # as a sharded optimizer saves its flat buffers
        mine = slice(array.size * rank // ranks, array.size * (rank + 1) // ranks)
        part = to_paddle(array.reshape(-1)[mine])
        state[name] = dist.ShardedWeight(name, part, array.shape, array.shape, (0, 0), True, mine)
    dist.save_state_dict(state, str(case(root, "flattened")))
    dist.barrier()


def write_paddle(root, seed):
    import paddle

    ports = []
    for _ in range(random.Random(seed).choice([2, 3])):
        with socket.create_server(("127.0.0.1", 0)) as server:
            ports.append(server.getsockname()[1])
    on_ranks(len(ports), paddle_rank, root, seed, ports)
    arrays = paddle_arrays(seed)
    tensors = {name: to_paddle(array) for name, array in arrays.items()}
    paddle.save(tensors, str(case(root, "whole") / "model_state.pdparams"))
    for name in ("sharded", "flattened", "whole"):
        stores.write(root / name / "expected.safetensors", arrays)
    fortran = np.asfortranarray(arrays["w0"])
    nested = {"a": [{"b": tensors["w1"]}], "fortran": fortran, "step": 3}
    paddle.save(nested, str(case(root, "nested") / "state.pdparams"))
    expected = {"a.0.b": arrays["w1"], "fortran": fortran}
    stores.write(root / "nested/expected.safetensors", expected)


def check(root):
    cases = sorted(path.parent for path in root.glob("*/expected.safetensors"))
    assert len(cases) >= 4
    for folder in cases:
        assert stores.reshard("convert", folder / "in", folder / "out", "--merge") == 0, folder.name
        files = folder / "out/model.safetensors", folder / "expected.safetensors"
        found, expected = (dict(safetensors.deserialize(file.read_bytes())) for file in files)
        assert found == expected, folder.name
    return [folder.name for folder in cases]


if __name__ == "__main__":
    framework, chosen = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else random.randrange(2**31)
    print(f"{framework}, seed {chosen}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        {"torch": write_torch, "paddle": write_paddle}[framework](Path(scratch), chosen)
        print("merged to the bit:", *check(Path(scratch)))
