"""WeightSync beside the `full_tensor()` loop: SmolLM2-135M from FSDP2 to vLLM's fused bfloat16.

    python -m benchmarks.weight_sync           # both cases, about a minute
    python -m benchmarks.weight_sync same      # 3 ranks, each both trainer and engine
    python -m benchmarks.weight_sync other     # 3 trainers, and 3 other ranks for the engine

The model has 3 KV heads, hence tp=3. The loop is at its best: it casts each shard before the
gather, moves the tied weight once, and copies slices straight into the fused tensors. For other
ranks, one trainer broadcasts each whole tensor to the engine alone. The source is a state dict,
except in the row for the module. A sync into float16 looks for overflow at each call.

A figure is the median over the calls of the CPU time of all ranks, gloo's threads included, since
wall time means little with more ranks than cores. Extra memory is the most that any rank's resident
set grows in a call, which only Linux tells. It needs torch and transformers, and downloads 270 MB.
"""

import ctypes
import re
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaForCausalLM, logging

from planner.interop.torch import WeightSync
from tests.interop.forking import forked

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TP, CALLS, SMALL_SCRATCH = 3, 5, 2**23
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def sharded_trainer(folder, mesh):
    """The weights in float32, as fully_shard holds them."""
    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def engine_tensors(shapes):
    """Return an engine rank's tensors, and for each weight its view of them and the dim it cuts."""
    tensors, slots = {}, {}
    for name, shape in shapes.items():
        kind = name.split(".")[-2]
        fused = next((key for key, parts in FUSED.items() if kind in parts), kind)
        parts = [name.replace(kind, part) for part in FUSED.get(fused, [kind])]
        if name == parts[0]:
            dim = None if len(shape) == 1 else int(kind in ("o_proj", "down_proj"))
            rows = [shapes[part][0] // (TP if dim == 0 else 1) for part in parts]
            columns = [length // (TP if dim == 1 else 1) for length in shape[1:]]
            tensor = torch.zeros(sum(rows), *columns, dtype=torch.bfloat16)
            tensors[name.replace(kind, fused)] = tensor
            slots |= {part: (view, dim) for part, view in zip(parts, tensor.split(rows))}
    return tensors, slots


def full_tensor_loop(shapes, src, slots, group):
    rank = dist.get_rank()
    for name, shape in shapes.items():
        if src:
            whole = src[name].to(torch.bfloat16).full_tensor()
        else:
            whole = torch.empty(shape, dtype=torch.bfloat16)
        if group is not None and (rank == 0 or not src):
            dist.broadcast(whole, 0, group=group)
        if slots:
            view, dim = slots[name]
            view.copy_(whole if dim is None else whole.chunk(TP, dim)[rank % TP])


def cpu_seconds(call):
    dist.barrier()
    start = time.process_time()
    call()
    dist.all_reduce(total := torch.tensor(time.process_time() - start))
    return total.item()


def extra_mebibytes(call):
    def status(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed memory, unseen
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak anew
    before = status("VmRSS")
    call()
    dist.all_reduce(most := torch.tensor(status("VmHWM") - before), dist.ReduceOp.MAX)
    return most.item() / 1024


def worker(rank, case, folder):
    with safe_open(Path(folder, "model.safetensors"), "pt") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
    first = 0 if case == "same" else TP
    mesh, rules = DeviceMesh("cpu", list(range(TP))), f"vllm:tp={TP}@{first}-{first + TP - 1}"
    group = dist.new_group([0, *range(first, first + TP)]) if first else None
    trainer = sharded_trainer(folder, mesh) if rank < TP else None
    src = trainer.state_dict() if rank < TP else None
    ours, theirs, slots = None, {}, None
    if rank >= first:
        ours, (theirs, slots) = engine_tensors(shapes)[0], engine_tensors(shapes)
    halves = ours and {name: tensor.half() for name, tensor in ours.items()}
    options, syncs = {"dst_rules": rules, "config": folder}, []
    setup = cpu_seconds(lambda: syncs.append(WeightSync(src, ours, **options)))
    calls = {
        "full_tensor() loop": lambda: full_tensor_loop(shapes, src, slots, group),
        "WeightSync": syncs[0],
        "max_scratch=8MiB": WeightSync(src, ours, max_scratch=SMALL_SCRATCH, **options),
        "of the module": WeightSync(trainer, ours, **options),
        "into float16": WeightSync(src, halves, **options),
    }
    samples = {label: [] for label in calls}
    for _ in range(1 + CALLS):  # the first turn warms up
        for label, call in calls.items():
            samples[label].append(cpu_seconds(call))
    assert all(torch.equal(ours[name], tensor) for name, tensor in theirs.items())
    medians = {label: statistics.median(times[1:]) for label, times in samples.items()}
    lines = [f"{case + ' ranks':22}{'CPU s':>7}{'less':>7}{'extra MiB':>11}"]
    for label, call in calls.items():
        extra = extra_mebibytes(call) if sys.platform == "linux" else float("nan")
        ratio = medians["full_tensor() loop"] / medians[label]
        lines.append(f"{label:22}{medians[label]:7.3f}{ratio:6.1f}x{extra:11.1f}")
    if rank == 0:
        print(*lines, f"making a WeightSync took {setup:.2f} s of CPU", sep="\n", flush=True)


def main(cases):
    if not set(cases) <= {"same", "other"}:
        sys.exit(__doc__)
    logging.disable_progress_bar()
    folder = snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors"])
    for case in cases or ["same", "other"]:
        ranks = TP if case == "same" else 2 * TP
        if not forked(ranks, worker, case, folder):
            sys.exit("a rank failed")


if __name__ == "__main__":
    main(sys.argv[1:])
