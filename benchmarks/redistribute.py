"""Time `redistribute` beside DTensor.redistribute, on gloo with 4 ranks on a 2x2 mesh.

    python -m benchmarks.redistribute                       # every pair, about 4 minutes
    python -m benchmarks.redistribute --part 1/4 --save a   # a quarter of them
    python -m benchmarks.redistribute --report a b c d
    python -m benchmarks.redistribute --compiled            # a compiled tensor-parallel step

The pairs are all those of Shard(0), Shard(1), Replicate and Partial that DTensor accepts. DTensor
gets the best, pair by pair, of its greedy and least-cost planners, with and without a flattened
mesh. Contenders take turns, and allocate their results. A sample is the slowest rank's time.
"""

import argparse
import itertools
import json
import logging
import math
import statistics
import sys
import time
from pathlib import Path

from tests.interop.torchrun import torchrun, world

SAMPLES = 5
CLOSE_SAMPLES = 25  # for a pair that the first samples leave within CLOSE of a tie, or worse
CLOSE = 1.25
SAMPLE_SECONDS = 0.004  # quicker calls are repeated within a sample


def pairs():
    from torch.distributed.tensor import Partial, Replicate, Shard

    layouts = list(itertools.product([Shard(0), Shard(1), Replicate(), Partial()], repeat=2))
    return [
        (src, dst)
        for src, dst in itertools.product(layouts, repeat=2)
        if all(a == b or not b.is_partial() for a, b in zip(src, dst))
    ]


def dtensor_settings():
    """Return (mesh, least_cost) for each. The axis names keep DTensor's caches apart."""
    from torch.distributed.device_mesh import init_device_mesh

    settings = []
    for number, (least_cost, flat) in enumerate(itertools.product([False, True], repeat=2)):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=(f"x{number}", f"y{number}"))
        if flat:
            mesh._flatten()
        settings.append((mesh, least_cost))
    return settings


def contenders(settings, src, dst, side):
    """Return our call, then one of DTensor's for each different sequence of collectives."""
    import torch
    from torch.distributed.tensor import DTensor, _redistribute

    from planner.interop.torch import redistribute

    local = torch.rand([side // 2 ** sum(p.is_shard(dim) for p in src) for dim in (0, 1)])
    calls = {}
    for mesh, least_cost in settings:
        x = DTensor.from_local(local, mesh, src)
        calls.setdefault("ours", lambda x=x, mesh=mesh: redistribute(x, mesh, dst))
        target = type(x._spec)(mesh, dst, tensor_meta=x._spec.tensor_meta)
        with _redistribute.use_min_cost_redistribution_plan(least_cost):
            # DTensor caches these steps, so the timed calls follow them too.
            steps = _redistribute._gen_transform_infos(x._spec, target, None)
        merged = _redistribute._optimize_transform_infos(steps, mesh, src, dst)
        outline = tuple((type(s), s.mesh_dim, s.src_dst_placements) for s in merged)
        calls.setdefault(outline, lambda x=x, mesh=mesh: x.redistribute(mesh, dst))
    return list(calls.values())


def sample(call, repeats):
    import torch
    import torch.distributed as dist

    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    seconds = torch.tensor((time.perf_counter() - start) / repeats, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def measure(calls):
    """Return our samples, and those of DTensor's best setting."""
    for call in calls:
        call()
    repeats = math.ceil(SAMPLE_SECONDS / sample(calls[1], 1))
    samples = [[] for _ in calls]

    def take(count, indices):
        for turn in range(count):
            for index in indices[:: (-1) ** turn]:
                samples[index].append(sample(calls[index], repeats))

    take(SAMPLES, range(len(calls)))
    best = min(range(1, len(calls)), key=lambda index: statistics.median(samples[index]))
    if statistics.median(samples[best]) < CLOSE * statistics.median(samples[0]):
        take(CLOSE_SAMPLES - SAMPLES, [0, best])
    return samples[0], samples[best]


def compiled_step(width):
    """Time an MLP forward and backward, with sequence and tensor parallelism on 4 ranks."""
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Replicate, Shard

    from planner.interop.torch import redistribute

    def contender(move):
        def forward(x, up, down):
            hidden = torch.relu(move(x, mesh, [Replicate()]) @ up)
            return move(hidden @ down, mesh, [Shard(0)]).to_local().sum()

        compiled = torch.compile(forward, fullgraph=True)
        return lambda: torch.autograd.grad(compiled(*tensors), tensors)

    with world() as rank:
        mesh = init_device_mesh("cpu", (4,))
        shards = [(width // 4, width, 0), (width, width, 1), (width, width, 0)]
        tensors = [
            DTensor.from_local(torch.rand(rows, columns), mesh, [Shard(dim)]).requires_grad_()
            for rows, columns, dim in shards
        ]
        moves = redistribute, lambda x, mesh, placements: x.redistribute(mesh, placements)
        ours, theirs = measure([contender(move) for move in moves])
        if rank == 0:
            row = {"pair": "compiled step", "moves": True, "ours": ours, "theirs": theirs}
            print(json.dumps(row))


def worker(part, parts, side):
    with world() as rank:
        settings = dtensor_settings()
        logging.disable(logging.WARNING)  # DTensor's advice to flatten, which a setting follows
        for src, dst in pairs()[part - 1 :: parts]:
            ours, theirs = measure(contenders(settings, src, dst, side))
            name = " -> ".join(",".join(map(str, end)) for end in (src, dst))
            moves = any(a != b and not a.is_replicate() for a, b in zip(src, dst))
            if rank == 0:
                print(json.dumps({"pair": name, "moves": moves, "ours": ours, "theirs": theirs}))


def report(rows):
    for row in rows:
        ours, theirs = (statistics.quantiles(row[side], n=4) for side in ("ours", "theirs"))
        row |= {"ratio": theirs[1] / ours[1], "slower": ours[0] > theirs[2]}
        row["line"] = f"{row['pair']:32}{theirs[1] * 1e3:11.3f}{ours[1] * 1e3:11.3f}"
    print(f"{'pair':32}{'DTensor ms':>11}{'ours ms':>11}  ratio")
    for row in sorted(rows, key=lambda row: row["ratio"]):
        print(f"{row['line']}{row['ratio']:7.2f}{'  slower' * row['slower']}")
    for label, chosen in [
        ("all pairs", rows),
        ("an axis leaves Shard or Partial", [row for row in rows if row["moves"]]),
        ("the rest", [row for row in rows if not row["moves"]]),
    ]:
        if ratios := [row["ratio"] for row in chosen]:
            print(
                f"{label}: {len(ratios)}, geometric mean {statistics.geometric_mean(ratios):.2f}x, "
                f"from {min(ratios):.2f}x to {max(ratios):.2f}x"
            )
    print(
        "slower beyond the noise (the quartile ranges are apart):", sum(r["slower"] for r in rows)
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--side", type=int, default=2048, help="of the float32 matrix (16 MiB)")
    parser.add_argument("--part", default="1/1", help="K/N: every Nth pair, from the Kth")
    parser.add_argument("--save", type=Path, help="keep the samples in this file")
    parser.add_argument("--report", type=Path, nargs="+", help="report on saved samples")
    parser.add_argument("--compiled", type=int, nargs="?", const=256, metavar="WIDTH")
    options = parser.parse_args()
    if options.report:
        text = "".join(path.read_text() for path in options.report)
    elif options.compiled:
        text = torchrun(4, "benchmarks.redistribute", "step", options.compiled, timeout=3600)
    else:
        arguments = ["worker", *options.part.split("/"), options.side]
        text = torchrun(4, "benchmarks.redistribute", *arguments, timeout=3600)
    if options.save:
        options.save.write_text(text)
    report([json.loads(line) for line in text.splitlines() if line.startswith("{")])


if __name__ == "__main__":
    if sys.argv[1:2] in (["worker"], ["step"]):
        {"worker": worker, "step": compiled_step}[sys.argv[1]](*map(int, sys.argv[2:]))
    else:
        main()
