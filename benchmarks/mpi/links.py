"""Calibrate rate-limited links, then see how good the estimates and the choices are on them.

    sudo python -m benchmarks.mpi.links [--hosts 2] [--ranks-per-host 2] [--mbit 200] [--cases 24]

It needs root, iproute2 and Open MPI. The reshards are drawn at random; only those that move
nothing are left out. Each runs beside its next cheapest plans, the plan that is chosen without
a topology, replicate-then-slice and Paddle's rule.
"""

import argparse
import os
import random
import signal
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.mpi.hosts import cluster
from placements import Layout, Partial, ProcessMesh, Replicate, Shard
from planner import Plan, Topology, plan_alternatives, plan_reshard
from planner.backends import MPIBackend
from planner.measure.pattern import Pattern
from planner.measure.timing import blank_run, timed
from planner.plan.baselines import paddle_rule, replicate_then_slice
from planner.units import bytes_text, seconds_text, table_text

ALTERNATIVES = 3
TURNS = 5
SHAPES = [(384, 768), (768, 768), (1152, 384), (701, 999)]


def pairs(hosts: int, each: int, count: int, seed: int) -> Iterator[tuple[Layout, Layout]]:
    """Yield reshards on the whole cluster, and about one in five from one host to another."""
    rng, seen = random.Random(seed), set()
    whole = ProcessMesh.from_shape({"host": hosts, "local": each})
    while len(seen) < count:
        meshes = (whole[0], whole[hosts - 1]) if rng.random() < 0.2 else (whole, whole)
        shape, kinds = rng.choice(SHAPES), [Shard(0), Shard(1), Replicate()]
        src, dst = (
            Layout(mesh, rng.choices(choices, k=mesh.ndim), shape=shape)
            for mesh, choices in zip(meshes, ([*kinds, Partial()], kinds))
        )
        if (src, dst) not in seen and plan_reshard(src, dst).traffic_bytes:
            seen.add((src, dst))
            yield src, dst


def seconds_of(comm, backend: MPIBackend, plans: list[Plan]) -> list[float]:
    """Time plans in turn. Those with the same steps are one plan, and are timed once."""
    calls = {plan.steps: blank_run(backend, plan) for plan in plans}
    samples = {steps: [] for steps in calls}
    for turn in range(100):
        for steps, call in calls.items():
            samples[steps] += timed(comm, call, 1)
        if turn + 1 >= TURNS and sum(map(sum, samples.values())) > 0.3:
            break
    return [statistics.median(samples[plan.steps]) for plan in plans]


def measure(given: argparse.Namespace) -> None:
    from mpi4py import MPI

    comm, topology = MPI.COMM_WORLD, Topology.load(given.topology)
    rows = [["reshard", "size", "steps", "estimate", "measured", "error", "/fastest"]]
    errors, behind, gains = [], [], {"no topology": [], "replicate": [], "Paddle": []}
    rows[0] += gains
    with MPIBackend() as backend:
        for src, dst in pairs(given.hosts, given.ranks_per_host, given.cases, given.seed):
            plan, *others = plan_alternatives(src, dst, 1 + ALTERNATIVES, topology=topology)
            pattern = Pattern(plan)
            assert not pattern.fault(comm, backend.run(plan, pattern.shard(comm.rank)))
            rules = [
                rule(src, dst, topology=topology) for rule in (replicate_then_slice, paddle_rule)
            ]
            rivals = {name: p for name, p in zip(gains, [plan_reshard(src, dst), *rules]) if p}
            own, *times = seconds_of(comm, backend, [plan, *rivals.values(), *others])
            ratios = {name: seconds / own for name, seconds in zip(rivals, times)}
            for name, ratio in ratios.items():
                gains[name].append(ratio)
            errors.append(plan.estimated_seconds / own - 1)
            behind.append(own / min(own, *times))
            rows.append(
                [
                    f"{src} to {dst}{' on another host' * (src.mesh != dst.mesh)}",
                    bytes_text(src.nbytes),
                    ",".join(step.kind for step in plan.steps if not step.is_local),
                    *map(seconds_text, (plan.estimated_seconds, own)),
                    f"{errors[-1]:+.0%}",
                    f"{behind[-1]:.2f}",
                    *[f"{ratios[name]:.2f}x" if name in ratios else "-" for name in gains],
                ]
            )
    if comm.rank == 0:
        print(table_text(rows, right=range(3, 10)))
        sizes = [abs(error) for error in errors]
        print(
            f"\nerror of the estimate: median {statistics.median(sizes):.1%}, most {max(sizes):.0%}"
        )
        close = sum(ratio <= 1.1 for ratio in behind)
        print(f"within 10% of the fastest plan: {close} of {len(behind)}, worst {max(behind):.2f}x")
        for name, ratios in gains.items():
            print(
                f"speed-up over {name}, {len(ratios)} cases: "
                f"median {statistics.median(ratios):.2f}x, "
                f"geometric mean {statistics.geometric_mean(ratios):.2f}x, "
                f"from {min(ratios):.2f}x to {max(ratios):.2f}x"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    defaults = {"hosts": 2, "ranks-per-host": 2, "mbit": 200, "cases": 24, "seed": 0}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--topology", help=argparse.SUPPRESS)  # given only to the ranks
    given = parser.parse_args()
    if given.topology:
        return measure(given)
    if os.geteuid():
        sys.exit("making network namespaces needs root")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the namespaces are removed
    hosts = cluster(given.hosts, given.ranks_per_host, given.mbit)
    with hosts as run, tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "cluster.toml"
        run("-m", "planner", "calibrate", "-o", str(path))
        print(f"\n{path.read_text()}", flush=True)
        run("-m", "mpi4py", "-m", __spec__.name, *sys.argv[1:], "--topology", str(path))


if __name__ == "__main__":
    main()
