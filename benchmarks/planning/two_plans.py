"""How often a plan loses to two of ours, or stops early: python -m benchmarks.planning.two_plans.

Each case is a random mesh, shape and network. Some of its pairs are compared with the two plans
through every plain layout that is no larger than the ends.
"""

import argparse
import functools
import itertools
import random
from collections import Counter, defaultdict

from placements import parse_layout
from planner import Topology
from planner.search.request import Request
from planner.search.router import Router
from planner.units import table_text

MESHES = ["4x8", "2x4", "8x4", "16x8", "6x8", "3x4", "5x2", "2x12", "2x2x2", "2x4x8", "2x3x2"]
SHAPES = {
    "large": [(4096, 4096), (50257, 4096), (6144, 12288), (1200, 1200), (32, 2048, 4096)],
    "tiny": [(12, 36), (50, 31), (1, 4096), (7, 5)],
}
TOPOLOGIES = [None, Topology.preset("h100"), Topology.preset("a100", 4)]


def compare(rng: random.Random, shapes: list, topology: Topology | None) -> tuple[list, Counter]:
    """Return each pair's cost over that of its best two plans, and a count of `stopped_early`."""
    mesh, shape = rng.choice(MESHES), rng.choice(shapes)
    roles, axes = ["R", "P", *[f"S{dim}" for dim in range(len(shape))]], mesh.count("x") + 1
    texts = map(",".join, itertools.product(roles, repeat=axes))
    layouts = [parse_layout(text, mesh=mesh, shape=shape, dtype="bfloat16") for text in texts]
    best, early, ratios = Router(Request(True, topology)).best, Counter(), []

    @functools.cache
    def plan(src, dst):
        route = best(src, dst)
        early[route.stopped_early] += 1
        return route.cost

    for src, dst in rng.sample(list(itertools.permutations(layouts, 2)), 40 if axes == 2 else 2):
        two = min(
            plan(src, third) + plan(third, dst)
            for third in layouts
            if third.largest_size <= max(src.largest_size, dst.largest_size)
            and set(third.partial_axes) <= set(src.partial_axes + dst.partial_axes)
        )
        ratios.append(plan(src, dst) / two if two else 1 + plan(src, dst))
    return ratios, early


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=12, help="for each size and network")
    rng, ratios, early = random.Random(0), defaultdict(list), defaultdict(Counter)
    cases = range(parser.parse_args().cases)
    for size, topology, _ in itertools.product(SHAPES, TOPOLOGIES, cases):
        found, stopped = compare(rng, SHAPES[size], topology)
        row = f"{size}, {'on a preset' if topology else 'in bytes'}"
        ratios[row] += found
        early[row] += stopped
    rows = [["shapes", "lose by over 1%", "worst", "stop early"]]
    for row, found in ratios.items():
        lost = f"{sum(ratio > 1.01 for ratio in found)} of {len(found)}"
        rows.append([row, lost, f"{max(found):.3f}", f"{early[row][True]} of {early[row].total()}"])
    print(table_text(rows, right=range(1, 4)))


if __name__ == "__main__":
    main()
