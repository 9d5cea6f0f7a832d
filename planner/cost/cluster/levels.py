"""Put a machine's matrix and its timings together as the levels of a topology."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from planner.cost.algorithms import spread_of
from planner.cost.cluster.fitting import Sample, fitted, link_bytes
from planner.cost.cluster.nccl_tests import Timings, is_nccl_output, read_timings
from planner.cost.cluster.nvidia_smi import Node, is_topo_matrix, read_node
from planner.cost.link import Link
from planner.cost.presets import INSIDE_A_NODE, network_link, pcie_link, preset_links
from planner.errors import PlanError
from planner.steps.kinds import KINDS

Levels = tuple[list[Link], list[int]]

# What mpirun, srun, pdsh and job logs put before each line.
_PREFIX = re.compile(
    r"^(?:\[[0-9,]+\]<stdout>:| *[\w.-]{1,64}: |[0-9-]{10}T[0-9:.+Z]{8,30} ){1,3}", re.MULTILINE
)
_BULK_BYTES = 2**25  # smaller messages say more about latency than about bandwidth


def is_tool_output(text: str) -> bool:
    """Tell whether a text is from one of the two tools. A topology file may quote them."""
    is_file = re.search(r'\[\[\s*level\s*\]\]|"level"', text, re.IGNORECASE)
    text = _PREFIX.sub("", text)
    return not is_file and (is_topo_matrix(text) or is_nccl_output(text))


def levels_in(text: str) -> Levels:
    """Return the links and units that the tools' output describes."""
    text = _PREFIX.sub("", text)
    node = read_node(text) if is_topo_matrix(text) else None
    return levels_of(node, read_timings(text) if is_nccl_output(text) else [])


def levels_of(node: Node | None, timings: Sequence[Timings]) -> Levels:
    """Start from the machine's assumed figures, and replace all that the timings cover."""
    node = node or _usual_node(timings)
    gpus = node.units[-1]
    samples: dict[tuple[int, str], dict[int, list[Sample]]] = {}
    for kind, per_host, rows, _ in timings:
        if max(per_host) > gpus:
            raise PlanError(
                f"nccl-tests ran {max(per_host)} ranks on one host, and the matrix has {gpus} "
                "GPUs; they must be of the same kind of machine"
            )
        ranks = np.concatenate([host * gpus + np.arange(n) for host, n in enumerate(per_host)])
        spread = spread_of(np.zeros_like(ranks), ranks, node.units)
        level = sum(crossing.units > 1 for crossing in spread.crossings)
        share = KINDS[kind].passes * (len(ranks) - 1) / len(ranks)
        # A few ranks on each node may not fill its link, so the fullest runs decide.
        own = samples.setdefault((level, kind), {}).setdefault(max(per_host) * (level > 0), [])
        own += [(spread, max(1, round(size * share)), seconds) for size, seconds in rows]
    links = [*node.links, node.network]
    for level, guess in enumerate(links):
        found = {
            kind: _fitted_to_full_nodes(runs, level, guess, kind)
            for (at, kind), runs in samples.items()
            if at == level
        }
        if found:
            links[level] = _refitted(guess, found)
    timed = {level for level, _ in samples}
    for (level, kind), runs in samples.items():
        for inner in set(range(level)) - timed:
            bulk = links[level].protocols(kind)[-1].algorithm
            links[inner] = _no_slower_than(links[inner], inner, kind, bulk, runs[max(runs)])
    if timings:
        _say_what_is_assumed(timings, gpus)
    return links, node.units


def _fitted_to_full_nodes(
    runs: dict[int, list[Sample]], level: int, guess: Link, kind: str
) -> list[Link]:
    """Fit the runs with the most ranks on a node. Two ranks measure two cards, not all eight."""
    used = (guess.rank_bytes_per_s or guess.bytes_per_s) * max(runs)
    scale = max(1.0, guess.bytes_per_s / used) if used else 1.0
    guesses = [link.faster(1 / scale) for link in guess.protocols(kind)]
    return [link.faster(scale) for link in fitted(runs[max(runs)], level, guesses)]


def _say_what_is_assumed(timings: Sequence[Timings], gpus: int) -> None:
    across = max([max(run.per_host) for run in timings if len(run.per_host) > 1], default=0)
    largest = min(max(size for size, _ in run.rows) for run in timings)
    doubts = {
        f"no run crosses nodes, so the link between nodes of {gpus} GPUs is assumed": not across,
        f"no run across nodes has more than {across} of a node's {gpus} GPUs, so the others' "
        "network cards are assumed to be alike": 0 < across < gpus,
        f"a run ends at {largest:,} bytes, so its bandwidth is mostly assumed; "
        "run it with -e 1G": largest < _BULK_BYTES,
    }
    for doubt in filter(doubts.get, doubts):
        warnings.warn(doubt, stacklevel=2)


def _no_slower_than(link: Link, level: int, kind: str, algorithm: str, run: list[Sample]) -> Link:
    """Speed up an assumed inner link, if a run across it was quicker than it would allow."""
    needed = max(link_bytes(sample, level, algorithm) / sample[2] for sample in run)
    return link.faster(max(1.0, needed / _fastest(link.protocols(kind))))


def _usual_node(timings: Sequence[Timings]) -> Node:
    """Return a machine like the preset of the same GPU, or one with only PCIe."""
    gpus = max(max(run.per_host) for run in timings)
    for name in INSIDE_A_NODE:
        if name in timings[0].gpu.lower():
            inside, network = preset_links(name, gpus)
            return Node([inside], [gpus], network)
    return Node([pcie_link()], [gpus], network_link(25, 25))


def _refitted(guess: Link, found: dict[str, list[Link]]) -> Link:
    """Return a level with fitted protocols. Kinds with no timings keep their share of its speed."""
    for kind, twin in (("all_gather", "reduce_scatter"), ("reduce_scatter", "all_gather")):
        if twin in found:  # one is the other run backwards
            found.setdefault(kind, found[twin])
    speed = max(_fastest(own) / _fastest(guess.protocols(kind)) for kind, own in found.items())
    scaled = guess.faster(speed)
    # A permute and an exchange are sends and receives, as an all_to_all is.
    plain = found["all_to_all"][0] if "all_to_all" in found else scaled
    special = {kind: scaled.protocols(kind) for kind, _ in guess.collectives} | found
    return replace(plain, rank_bytes_per_s=scaled.rank_bytes_per_s, collectives=special)  # type: ignore[arg-type]


def _fastest(protocols: Sequence[Link]) -> float:
    return max(protocol.bytes_per_s for protocol in protocols)
