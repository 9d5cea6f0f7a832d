"""The slowest planning time beside the typical one: python -m benchmarks.planning.slowest."""

import argparse
import random
import statistics
import time

from benchmarks.planning.problems import recorded
from placements import Layout, parse_layout
from planner import Topology, plan_reshard
from planner.units import table_text

Job = tuple[Layout, Layout, Topology | None]
H100 = Topology.preset("h100")
MESHES = [
    *["4x8x8", "8x16x8", "2x4x8", "16x4x4", "2x2x4x8", "4x4x4x4", "6x4x8", "3x5x8", "12x2x2x4"],
    *["10x6x4", "48x6x4", "6x6x6", "12x12x12", "96x12x6", "5x3x2", "7x4x6", "2x3x4x5", "3x2x6x4"],
]
SHAPES = [
    *[(4096, 4096), (6144, 12288), (8192, 28672), (32, 2048, 4096)],  # large
    *[(50257, 12288), (50257, 4096), (1000, 1000), (8, 1023, 768)],  # uneven on any mesh
    *[(4096,), (1000003,)],
    *[(1, 77), (12, 36), (7, 5)],
]
HUGE = [("S0,S1,S2", "S1,S2,S0"), ("S0,S1,P", "S1,R,S0"), ("S0,R,S0", "R,S1,S2")]


def job(
    mesh: str, shape: tuple[int, ...], src: str, dst: str, topology: Topology | None, dtype: str
) -> Job:
    first, last = (parse_layout(text, mesh=mesh, shape=shape, dtype=dtype) for text in (src, dst))
    return first, last, topology


def peer_problems(topology: Topology | None, longer_by: int) -> list[Job]:
    """Return the 300 recorded problems. Adding 1 to every length makes them uneven."""
    jobs = []
    for src, dst, _ in recorded():
        shape = tuple(length + longer_by for length in src.shape)
        jobs.append(job(str(src.mesh), shape, str(src), str(dst), topology, "int8"))
    return jobs


def on_65536_ranks(topology: Topology | None, longer_by: int) -> list[Job]:
    shape = (2**16 + longer_by,) * 3
    return [job("x=32,y=32,z=64", shape, src, dst, topology, "int8") for src, dst in HUGE]


def awkward_pairs(seed: int, count: int) -> list[Job]:
    """Return random pairs in bfloat16. Four in five are on h100, and the rest in bytes."""
    rng = random.Random(seed)

    def layout(mesh: str, shape: tuple[int, ...], partial: float) -> str:
        shards = [f"S{dim}" for dim in range(len(shape))]
        roles = ["R", *shards, *shards[:2]]
        return ",".join(
            "P" if rng.random() < partial else rng.choice(roles) for _ in mesh.split("x")
        )

    jobs: list[Job] = []
    while len(jobs) < count:
        mesh, shape = rng.choice(MESHES), rng.choice(SHAPES)
        src, dst = layout(mesh, shape, 0.25), layout(mesh, shape, 0.08)
        topology = H100 if rng.random() < 0.8 else None
        if src != dst:
            jobs.append(job(mesh, shape, src, dst, topology, "bfloat16"))
    return jobs


def row(jobs: list[Job]) -> list[str]:
    """Plan each job once. The time includes reading the plan's figures."""
    times, stopped_early = [], 0
    for src, dst, topology in jobs:
        start = time.process_time()
        plan = plan_reshard(src, dst, topology=topology)
        _ = plan.estimated_seconds, plan.traffic_bytes, plan.floor_bytes
        times.append(1e3 * (time.process_time() - start))
        stopped_early += plan.stopped_early
    slow = sum(milliseconds > 100 for milliseconds in times)
    figures = [f"{statistics.median(times):.1f}", f"{max(times):.0f}"]
    return [str(len(jobs)), *figures, str(slow), str(stopped_early)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="draws the awkward pairs")
    parser.add_argument("--count", type=int, default=240, help="how many of them")
    options = parser.parse_args()
    suites = {
        "the peers' problems": peer_problems(None, 0),
        "on h100": peer_problems(H100, 0),
        "every dim uneven": peer_problems(None, 1),
        "65,536 ranks, on h100": on_65536_ranks(H100, 0),
        "65,536 ranks, uneven": on_65536_ranks(None, 1),
        "awkward pairs": awkward_pairs(options.seed, options.count),
    }
    for topology in (None, H100):  # the first plans also import the search
        row([job("a=2,b=8", (n, n), "S0,P", "S1,R", topology, "int8") for n in (64, 65)])
    rows = [["", "pairs", "median CPU ms", "slowest", "over 0.1 s", "stop early"]]
    rows += [[name, *row(jobs)] for name, jobs in suites.items()]
    print(table_text(rows, right=range(1, 6)))


if __name__ == "__main__":
    main()
