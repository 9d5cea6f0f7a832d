"""What torch moves in one training step of a transformers Llama, beside our plans for the same.

python -m benchmarks.planning.llama

One process stands for 8 ranks, on torch's fake process group. It needs torch and transformers.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaForCausalLM

from placements import parse_layout
from planner import plan_reshard
from planner.interop.torch import record_redistributions
from planner.units import bytes_text, table_text

RANKS = 8


def llama() -> Any:
    sizes = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 768}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=8))


def step(model: Any) -> None:
    model(torch.zeros((2, 128), dtype=torch.long), use_cache=False).logits.sum().backward()


def tensor_parallel(mesh: DeviceMesh, *, sequence: bool) -> tuple[int, int]:
    """Return DTensor's bytes and ours, with each layer cut as torch's tutorial cuts it."""
    between = Shard(1) if sequence else Replicate()
    layer: dict[str, Any] = {
        "self_attn.[qkv]_proj": ColwiseParallel(),
        "mlp.gate_proj": ColwiseParallel(),
        "mlp.up_proj": ColwiseParallel(),
        "self_attn.o_proj": RowwiseParallel(output_layouts=between),
        "mlp.down_proj": RowwiseParallel(output_layouts=between),
    }
    model = llama()
    if sequence:
        whole = Replicate()
        layer["*layernorm"] = SequenceParallel()
        layer["mlp"] = PrepareModuleInput(input_layouts=between, desired_input_layouts=whole)
        layer["self_attn"] = PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": between},
            desired_input_kwarg_layouts={"hidden_states": whole},
        )
        first = PrepareModuleInput(
            input_layouts=whole, desired_input_layouts=between, use_local_output=True
        )
        parallelize_module(model.model.layers[0], mesh, first)
        parallelize_module(model.model.norm, mesh, SequenceParallel())
        parallelize_module(model.lm_head, mesh, ColwiseParallel(input_layouts=between))
    for each in model.model.layers:
        parallelize_module(each, mesh, layer)
    with record_redistributions(quiet=True) as recording:
        step(model)
    return recording.moved_bytes, recording.planned_bytes


class FsdpTraffic(TorchDispatchMode):
    """Adds up what a rank moves in FSDP2's all-gathers and reduce-scatters."""

    moved = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ in ("_allgather_base_", "_reduce_scatter_base_"):
            self.moved += min(args[0].nbytes, args[1].nbytes) * (RANKS - 1)
        return func(*args, **kwargs or {})


def fully_sharded(mesh: DeviceMesh) -> tuple[int, int]:
    """Return FSDP2's bytes, and ours for gathering each weight and reducing its gradient."""
    model = llama()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    shapes = [tuple(weight.shape) for weight in model.parameters()]
    with FsdpTraffic() as traffic:
        step(model)

    def planned(shape: tuple[int, ...]) -> Iterator[int]:
        for ends in (("S(0)", "R"), ("P", "S(0)")):
            src, dst = (parse_layout(end, mesh=f"dp={RANKS}", shape=shape) for end in ends)
            yield plan_reshard(src, dst).traffic_bytes

    return traffic.moved, sum(sum(planned(shape)) for shape in shapes)


def main() -> None:
    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    mesh = DeviceMesh("cpu", list(range(RANKS)))
    found = {
        "TP": tensor_parallel(mesh, sequence=False),
        "TP with SP": tensor_parallel(mesh, sequence=True),
        "FSDP2": fully_sharded(mesh),
    }
    rows = [
        [name, bytes_text(theirs), bytes_text(ours), f"{theirs / ours:.3f}"]
        for name, (theirs, ours) in found.items()
    ]
    print(table_text([["", "torch", "ours", "ratio"], *rows], right=(1, 2, 3)))


if __name__ == "__main__":
    main()
