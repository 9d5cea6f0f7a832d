"""On 3 ranks: `load` and WeightSync with torchtitan's DTensors, which FSDP cuts inside heads."""

import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from planner.checkpoint import convert
from planner.interop.torch import WeightSync, load
from tests.checkpoint.trainers import unpack
from tests.interop.devices import DEVICE
from tests.interop.forking import forked


def on_rank(rank, folder, rules):
    mesh = init_device_mesh(torch.device(DEVICE).type, (3,))
    theirs = load_file(folder / "theirs/model.safetensors", DEVICE)
    logical = load_file(folder / "expected.safetensors", DEVICE)

    def filled(fill, expected):
        state = {name: torch.zeros_like(whole) for name, whole in expected.items()}
        fill(state := sharded(state))
        assert all(state[name].full_tensor().equal(expected[name]) for name in expected)

    def sharded(state):  # a stack of gate and up is cut on its rows
        return {k: distribute_tensor(v, mesh, [Shard(v.ndim // 3)]) for k, v in state.items()}

    config = folder / "in"
    filled(lambda dst: WeightSync(sharded(theirs), dst, rules, config=config)(), logical)
    filled(lambda dst: WeightSync(logical, dst, dst_rules=rules, config=config)(), theirs)
    filled(lambda dst: load(folder / "in", dst, source=rules), logical)
    filled(lambda dst: load(folder / "hf", dst, rules=rules), theirs)


if __name__ == "__main__":
    for case in ("torchtitan", "torchtitan_fused"):
        with tempfile.TemporaryDirectory() as scratch:
            saved = unpack(case, Path(scratch))
            convert(saved, f"{scratch}/theirs", merge=True, allow_partial=True)
            convert(saved, f"{scratch}/hf", hf=True, source="torchtitan")
            if not forked(3, on_rank, Path(scratch), "torchtitan"):
                sys.exit(f"{case} failed")
