"""Put a machine's matrix and its timings together as the levels of a topology."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from planner.cost.algorithms import spread_of
from planner.cost.cluster.fitting import (
    KindFit,
    Sample,
    fastest,
    fit_of,
    link_bytes,
    protocols_of,
    rounded,
)
from planner.cost.cluster.nccl_tests import Timings, is_nccl_output, read_timings
from planner.cost.cluster.nvidia_smi import Node, is_topo_matrix, read_node
from planner.cost.cluster.pasted import bare
from planner.cost.cluster.untimed import level_from, outside_of
from planner.cost.link import Link
from planner.cost.presets import CARD_GB_PER_S, INSIDE_A_NODE, network_link, node_link, pcie_link
from planner.errors import PlanError
from planner.steps.kinds import KINDS

Levels = tuple[list[Link], list[int]]

_BULK_BYTES = 2**25  # NCCL sends smaller messages at less than a link's whole bandwidth


def is_tool_output(text: str) -> bool:
    """Tell whether a text is from one of the two tools. A topology file may quote them."""
    if re.search(r'\[\[\s*level\s*\]\]|"level"\s*[:=]\s*\[', text, re.IGNORECASE):
        return False
    text = bare(text)
    return is_nccl_output(text) or is_topo_matrix(text)


def levels_in(text: str) -> Levels:
    """Return the links and units that the tools' output describes."""
    text = bare(text)
    node = read_node(text) if is_topo_matrix(text) else None
    gpus = node.units[-1] if node else None
    return levels_of(node, read_timings(text, gpus) if is_nccl_output(text) else [])


def levels_of(node: Node | None, timings: Sequence[Timings]) -> Levels:
    """Start from the machine's assumed figures, and replace all that the timings cover."""
    node = node or _usual_node(timings)
    links = [*node.links, node.network]
    runs = _fullest_runs(timings, node.units)
    fits: dict[int, dict[str, KindFit]] = {}
    for (level, kind), own in runs.items():
        fits.setdefault(level, {})[kind] = _fit(own, level, links[level], node.units)
    for level, guess in enumerate(links):
        if level in fits:
            links[level] = level_from(guess, fits[level])
        elif any(timed < level for timed in fits):
            links[level] = outside_of(links[level - 1], guess)
    for (level, kind), own in runs.items():
        bulk = fits[level][kind].links[-1].algorithm
        samples = _samples(own, node.units)
        for inner in set(range(level)) - set(fits):
            links[inner] = _no_slower_than(links[inner], inner, kind, bulk, samples)
    if timings:
        _say_what_is_assumed(node, runs, fits)
    return links, node.units


def _samples(runs: Sequence[Timings], units: Sequence[int]) -> list[Sample]:
    samples: list[Sample] = []
    for kind, per_host, rows, _ in runs:
        ranks = np.concatenate([host * units[-1] + np.arange(n) for host, n in enumerate(per_host)])
        spread = spread_of(np.zeros_like(ranks), ranks, units)
        # The bytes that a rank sends for each byte of the size that nccl-tests prints.
        share = KINDS[kind].passes * (len(ranks) - 1) / len(ranks)
        samples += [Sample(spread, max(1, round(size * share)), seconds) for size, seconds in rows]
    return samples


def _fullest_runs(
    timings: Sequence[Timings], units: Sequence[int]
) -> dict[tuple[int, str], list[Timings]]:
    """Sort the runs by the outermost level that they cross, and by kind.

    A few ranks on each node may not fill its link, so only those with the most are kept.
    """
    found: dict[tuple[int, str], list[Timings]] = {}
    for run in sorted(timings, key=lambda run: -max(run.per_host)):
        if max(run.per_host) > units[-1]:
            raise PlanError(
                f"nccl-tests ran {max(run.per_host)} ranks on one host, and the matrix has "
                f"{units[-1]} GPUs; they must be of the same kind of machine"
            )
        if len(run.per_host) > 1:
            level = len(units)
        else:
            level = sum(run.per_host[0] > unit for unit in units)
        own = found.setdefault((level, run.kind), [])
        if not level or not own or max(run.per_host) == max(own[0].per_host):
            own.append(run)
    return found


def _unused_cards(link: Link, run: Timings) -> float:
    """Return a link's bandwidth over what a run could use: 4 for two ranks and eight cards."""
    usable = (link.rank_bytes_per_s or link.bytes_per_s) * max(run.per_host)
    return max(1.0, rounded(link.bytes_per_s / usable))


def _fit(runs: Sequence[Timings], level: int, guess: Link, units: Sequence[int]) -> KindFit:
    kind, scale = runs[0].kind, _unused_cards(guess, runs[0])
    guesses = [link.faster(1 / scale) for link in protocols_of(guess, kind)]
    if kind == "all_reduce" and level and len({len(run.per_host) for run in runs}) == 1:
        # On one number of nodes, a ring and a tree fit alike. For 1 GiB on two nodes of 8, a ring
        # sends 1.9 GiB out of each and a tree 1 GiB, so only the tree's bandwidth is proven. NCCL
        # often does use a tree there: https://github.com/NVIDIA/nccl-tests/issues/196
        guesses = [replace(link, algorithm="tree") for link in guesses]
    sizes = [size for run in runs for size, _ in run.rows]
    fit = fit_of(_samples(runs, units), sizes, level, guesses)
    return fit._replace(links=[link.faster(scale) for link in fit.links])


def _say_what_is_assumed(
    node: Node, runs: dict[tuple[int, str], list[Timings]], fits: dict[int, dict[str, KindFit]]
) -> None:
    """Name each gap in the timings that another run would fill."""
    gaps = []
    network, gpus = len(node.units), node.units[-1]
    if network not in fits:
        gaps.append(f"no run crosses nodes, so the link between nodes of {gpus} GPUs is assumed")
    for (level, kind), own in runs.items():
        sizes = [size for run in own for size, _ in run.rows]
        if level == network and _unused_cards(node.network, own[0]) > 1:
            gaps.append(
                f"{kind} crosses nodes on no more than {max(own[0].per_host)} of a node's {gpus} "
                "GPUs, so the others' network cards are assumed to be alike"
            )
        if max(sizes) < _BULK_BYTES:
            doubt = "may be too low" if fits[level][kind].shows_bandwidth else "is assumed"
            gaps.append(
                f"{kind} ends at {max(sizes):,} bytes, so its bandwidth {doubt}; run it with -e 1G"
            )
        if not fits[level][kind].shows_latency:
            gaps.append(
                f"{kind} starts at {min(sizes):,} bytes, so its latency is assumed; "
                "run it with -b 8"
            )
    for gap in dict.fromkeys(gaps):
        warnings.warn(gap, stacklevel=2)


def _no_slower_than(link: Link, level: int, kind: str, algorithm: str, run: list[Sample]) -> Link:
    """Speed up an assumed inner link, if a run across it was quicker than it would allow."""
    needed = max(link_bytes(sample, level, algorithm) / sample.seconds for sample in run)
    return link.faster(max(1.0, needed / fastest(link.protocols(kind))))


def _usual_node(timings: Sequence[Timings]) -> Node:
    """Return a machine like the preset of the same GPU, or one with only PCIe.

    Only a matrix shows a node's network cards. Without one, each rank of a run across nodes is
    taken to have had a card of its own, and the node to have no more.
    """
    gpus = max(max(run.per_host) for run in timings)
    across = max((max(run.per_host) for run in timings if len(run.per_host) > 1), default=0)
    gpu = timings[0].gpu.lower()
    for name, figures in INSIDE_A_NODE.items():
        # The presets are of boards with NVLink all round, which "H100 PCIe" and "H200 NVL" lack.
        if re.search(rf"{name}\b", gpu) and not re.search("pcie|nvl", gpu):
            card = CARD_GB_PER_S[name]
            return Node([node_link(figures)], [gpus], network_link(card * (across or gpus), card))
    return Node([pcie_link()], [gpus], network_link(25, 25 / (across or 1)))
