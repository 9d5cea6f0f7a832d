"""Time and peak memory at a usual size and at ten times it: python -m benchmarks.scaling.

Each measurement is a fresh process. Time is its CPU time for the job, best of three, and memory is
tracemalloc's peak in one more run.
"""

import json
import multiprocessing
import random
import time
import tracemalloc
from collections.abc import Callable

import numpy as np

from placements import Layout, ProcessMesh, Shard, parse_layout
from planner import Plan, Topology, plan_reshard
from planner.backends import Emulator
from planner.model import plan_model
from planner.units import bytes_text, seconds_text, table_text

Job = Callable[[], object]


def pair(mesh: str, shape: tuple[int, ...], *texts: str) -> list[Layout]:
    return [parse_layout(text, mesh=mesh, shape=shape) for text in texts]


def uneven_plan(ranks: int) -> Job:
    ends = pair(f"x={ranks // 8},y=8", (1000003, 70001), "S0,S1", "S1,S0")
    return lambda: plan_reshard(*ends).floor_bytes


def plan_on_a_topology(ranks: int) -> Job:
    ends = pair(f"x={ranks // 8},y=8", (ranks * 8, ranks * 8), "S0,P", "S1,R")
    return lambda: plan_reshard(*ends, topology=Topology.preset("h100")).estimated_seconds


def loaded_plan(ranks: int) -> Job:
    mesh = ProcessMesh(random.Random(0).sample(range(ranks), ranks))
    ends = [Layout(mesh, [Shard(dim)], shape=(ranks, ranks)) for dim in (0, 1)]
    text = json.dumps(json.loads(plan_reshard(*ends).to_json()))
    return lambda: Plan.from_json(text)


def emulation(mebibytes: int) -> Job:
    plan = plan_reshard(*pair("x=2,y=4", (mebibytes * 256, 1024), "S0,S1", "S1,S0"))
    shards = {rank: np.ones(plan.src.local_shape(rank), np.float32) for rank in range(8)}
    return lambda: Emulator().run(plan, shards)


def whole_model(tensors: int) -> Job:
    src, dst = pair("x=4,y=2", (4096, 1024), "S0,S0", "R,S1")
    names = [f"layers.{index}.weight" for index in range(tensors)]
    sides = [dict.fromkeys(names, value) for value in ((src.shape, "float32"), src, dst)]
    return lambda: plan_model(*sides).busiest_bytes


JOBS = [
    ("an uneven plan", "ranks", uneven_plan, 8192),
    ("a plan on a topology", "ranks", plan_on_a_topology, 1280),
    ("loading a plan", "shuffled ranks", loaded_plan, 8192),
    ("an emulation", "MiB", emulation, 64),
    ("a model plan", "tensors", whole_model, 20_000),
]


def measure(make: Callable[[int], Job], size: int, memory: bool) -> float:
    make(size // 64 or 1)()  # imports and other first-call work
    job = make(size)
    if memory:
        tracemalloc.start()
    start = time.process_time()
    job()
    return tracemalloc.get_traced_memory()[1] if memory else time.process_time() - start


def main() -> None:
    rows = [["job", "usual size", "time", "at 10x", "growth", "memory", "at 10x", "growth"]]
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for name, unit, make, usual in JOBS:
            sizes = (usual, 10 * usual)
            t1, t10 = (min(pool.apply(measure, (make, n, False)) for _ in range(3)) for n in sizes)
            m1, m10 = (int(pool.apply(measure, (make, n, True))) for n in sizes)
            times = [seconds_text(t1), seconds_text(t10), f"{t10 / t1:.1f}x"]
            memory = [bytes_text(m1), bytes_text(m10), f"{m10 / m1:.1f}x"]
            rows.append([name, f"{usual:,} {unit}", *times, *memory])
    print(table_text(rows, right=range(2, 8)))


if __name__ == "__main__":
    main()
