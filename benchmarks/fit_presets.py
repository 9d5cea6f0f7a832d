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
from planner import Topology
from planner.cost.cluster.levels import levels_of
from planner.cost.cluster.nccl_tests import Timings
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
    """Return the product's own estimate of the one collective over its measured time, by size."""
    kind, ranks = kind_of(table), table["ranks"]
    mesh = ProcessMesh.from_shape([ranks])
    found = []
    for size, us in table["rows"]:
        each = max(1, size // ranks)
        shape = (ranks, ranks, each) if kind == "all_to_all" else (ranks, 1, each)
        src, dst = (parse_layout(end, mesh=mesh, shape=shape, dtype="int8") for end in ENDS[kind])
        plan = Plan(src, dst, (regular_step(src, dst, topology.units),), topology=topology)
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
    across_nodes([table for table in tables if table["nodes"] > 1])


def cluster_fit(tables: list[dict]) -> Topology:
    """Return what `Topology.load` makes of the output of nccl-tests with these timings."""
    timings = [
        Timings(
            kind_of(table),
            (table["ranks"] // table["nodes"],) * table["nodes"],
            [(size, us / 1e6) for size, us in table["rows"]],
            table["gpu"],
        )
        for table in tables
    ]
    links, units = levels_of(None, timings)
    return Topology(links, units=units)


def across_nodes(tables: list[dict]) -> None:
    """Score each table on a fit to the other tables of its cluster, and on the preset."""
    rows = [["median error across nodes", "left out of the fit", "preset"]]
    left_out, as_preset = [], []
    for table in tables:
        cluster = table["id"].split("-")[0]
        rest = [other for other in tables if other is not table and other["id"].startswith(cluster)]
        gpu = "h100" if "H100" in table["gpu"] else "a100"
        preset = errors(table, Topology.preset(gpu, table["ranks"] // table["nodes"]))
        own = errors(table, cluster_fit(rest)) if rest else preset  # a lone table has no fit
        rows.append([table["id"], median_error(own), median_error(preset)])
        left_out += own
        as_preset += preset
    rows.append(["all", median_error(left_out), median_error(as_preset)])
    print(table_text(rows, right=(1, 2)))


if __name__ == "__main__":
    main(*sys.argv[1:])
