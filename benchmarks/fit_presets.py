"""Fit the topology presets to NCCL timings, and print how far off they are.

    python -m benchmarks.fit_presets TIMINGS.json      (needs scipy)

The file is {"tables": [{"id", "op", "nodes", "ranks", "rows": [[size_bytes, time_us], ...]}]}, with
sizes as nccl-tests prints them, and each id starting with its system's name. The timings are
others' work and are not shipped; planner/cost/presets.py says where they are published.
"""

import json
import statistics
import sys
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from placements import ProcessMesh, parse_layout
from planner import Topology, plan_reshard
from planner.cost.presets import INSIDE_A_NODE, Figures, node_link
from planner.plan.value import Plan
from planner.steps.step import regular_step
from planner.units import table_text

ENDS = {
    "all_gather": ("S(0)", "R"),
    "reduce_scatter": ("P", "S(0)"),
    "all_reduce": ("P", "R"),
    "all_to_all": ("S(0)", "S(1)"),
}


def kind_of(table: dict) -> str:
    return table["op"].replace("alltoall", "all_to_all")


def errors(table: dict, topology: Topology) -> list[float]:
    """Return the product's own estimate over the measured time, for each size.

    On one node that is the one collective. Across nodes NCCL picks its own algorithm, so it is
    the best plan for the same job.
    """
    kind, ranks = kind_of(table), table["ranks"]
    mesh = ProcessMesh.from_shape([ranks])
    found = []
    for size, us in table["rows"]:
        each = max(1, size // ranks)
        shape = (ranks, ranks, each) if kind == "all_to_all" else (ranks, 1, each)
        src, dst = (parse_layout(end, mesh=mesh, shape=shape, dtype="int8") for end in ENDS[kind])
        if table["nodes"] == 1:
            plan = Plan(src, dst, (regular_step(src, dst, topology.units),), topology=topology)
        else:
            plan = plan_reshard(src, dst, topology=topology)
        found.append(plan.estimated_seconds * 1e6 / us)
    return found


def median_error(ratios: list[float]) -> str:
    return f"{statistics.median(abs(ratio - 1) for ratio in ratios):.1%}"


def fit(tables: list[dict], kind: str) -> Figures:
    """Fit latency, latency for each further peer, and bandwidth, to the log of the time."""
    passes = 2 if kind == "all_reduce" else 1
    rows = [(t["ranks"], *row) for t in tables if kind_of(t) == kind for row in t["rows"]]
    ranks, size, us = np.array(rows).T
    moved = passes * size * (ranks - 1) / ranks

    def misfit(p: np.ndarray) -> np.ndarray:
        return np.log((p[0] + p[1] * (ranks - 2) + moved / p[2] / 1e3) / us)

    best = least_squares(misfit, [10, 1, 200], bounds=(0, np.inf), loss="soft_l1", f_scale=0.1).x
    return round(float(best[0]), 1), round(float(best[1]), 2), round(float(best[2]))


def main(path: str) -> None:
    tables = json.loads(Path(path).read_text())["tables"]
    rows = [["median error", "as shipped", "4 ranks left out", "8 ranks left out"]]
    for name in INSIDE_A_NODE:
        own = [table for table in tables if table["id"].startswith(name)]
        print(name, {kind: fit(own, kind) for kind in ENDS})
        row = [name, median_error([e for t in own for e in errors(t, Topology.preset(name))])]
        for left_out in (4, 8):
            rest = [table for table in own if table["ranks"] != left_out]
            topology = Topology([node_link({kind: fit(rest, kind) for kind in ENDS})])
            unseen = [table for table in own if table["ranks"] == left_out]
            row.append(median_error([e for table in unseen for e in errors(table, topology)]))
        rows.append(row)
    print(f"\n{table_text(rows, right=range(1, 4))}\n")
    rows, everything = [["across nodes", "median error", "estimate / measured"]], []
    for table in tables:
        if table["nodes"] > 1:
            gpu = "h100" if "H100" in table["gpu"] else "a100"
            ratios = errors(table, Topology.preset(gpu, table["ranks"] // table["nodes"]))
            rows.append([table["id"], median_error(ratios), f"{statistics.median(ratios):.2f}"])
            everything += ratios
    rows.append(["all", median_error(everything), f"{statistics.median(everything):.2f}"])
    print(table_text(rows, right=(1, 2)))


if __name__ == "__main__":
    main(*sys.argv[1:])
