"""Read the matrix that `nvidia-smi topo -m` prints, as levels of links.

            GPU0  GPU1  GPU2  GPU3  NIC0
    GPU0     X    NV4   SYS   SYS   PIX
    GPU1    NV4    X    SYS   SYS   PIX        two pairs joined by NVLink, then PCIe
    GPU2    SYS   SYS    X    NV4   SYS        between the pairs, then one network card
    GPU3    SYS   SYS   NV4    X    SYS

The matrix names links and gives no speeds, so those are assumed.
docs/guides/topology.md lists them.
"""

from __future__ import annotations

import re
import warnings
from typing import NamedTuple

from placements.errors import brief
from planner.cost.link import Link
from planner.cost.presets import INSIDE_A_NODE, network_link, node_link, pcie_link
from planner.errors import PlanError

MAX_GPUS = 256
_COLOURS = re.compile(r"(?:\x1b|\^\[)?\[[0-9;]{1,8}m")  # the header is underlined, even in a file
_LINK = re.compile(r"X|NV[0-9]{1,3}|PIX|PXB|PHB|NODE|SYS|SOC|C2C")
_SWITCHED_LINKS = 12  # no GPU has as many NVLinks to each of several others but through a switch
_NO_CARD_GB_PER_S = 12.5

Matrix = list[list[str]]


class Node(NamedTuple):
    """One machine: its levels, innermost first, and the link out of it."""

    links: list[Link]
    units: list[int]  # the last is the number of GPUs
    network: Link


def is_topo_matrix(text: str) -> bool:
    """Tell whether a text has the first row of the matrix."""
    return re.search(r"^[ \t]*GPU0[ \t]+X\b", _COLOURS.sub("", text), re.MULTILINE) is not None


def read_node(text: str) -> Node:
    """Return the machine that the text describes."""
    matrix, cards = _rows(text)
    matrix = _in_nvlink_order(matrix)
    count = len(matrix)
    island = _largest_block(matrix, "NV", 1)
    if island == 1 and any(link.startswith("NV") for row in matrix for link in row):
        warnings.warn(
            "NVLink does not join the GPUs in equal groups, so all are taken to have PCIe alone",
            stacklevel=2,
        )
    socket = _largest_block(matrix, ("NV", "PIX", "PXB", "PHB", "NODE"), island)
    lanes = 0 if island == 1 else _nvlinks(matrix, island)
    links = [pcie_link() if island == 1 else _nvlink(lanes)]
    units = [island if island > 1 else socket if socket > 1 else count]
    if units[-1] < socket:  # each GPU has a PCIe slot of its own
        links.append(pcie_link(slots=island))
        units.append(socket)
    if units[-1] < count:  # all that leaves a socket shares the link between the processors
        links.append(pcie_link(slots=1))
        units.append(count)
    card = (50 if lanes >= 18 else 25) if cards else _NO_CARD_GB_PER_S
    cards = min(max(cards, 1), count)  # further cards are for storage and management
    return Node(links, units, network_link(card * cards, card))


def _rows(text: str) -> tuple[Matrix, int]:
    """Return the links between GPUs, and the number of network cards."""
    gpus: dict[str, list[str]] = {}
    cards = set()
    for line in _COLOURS.sub("", text).splitlines():
        name, *cells = line.split() or [""]
        links = cells[: next((i for i, c in enumerate(cells) if not _LINK.fullmatch(c)), None)]
        if "X" not in links:
            continue
        if not re.fullmatch("GPU[0-9]{1,3}", name):
            cards.add(name)
        elif gpus.setdefault(name, links) != links:
            raise PlanError(f"there are two different rows for {name}; give one machine's matrix")
    count = len(gpus)
    if count > MAX_GPUS:
        raise PlanError(f"a matrix of {count} GPUs is past the limit, {MAX_GPUS}")
    header = re.search(r"^[ \t]*GPU0(?:[ \t]+GPU[0-9]+)+", _COLOURS.sub("", text), re.MULTILINE)
    for index in range(max(count, len(header[0].split()) if header else 0)):
        row = gpus.get(f"GPU{index}", [])
        if len(row) < count or row[index : index + 1] != ["X"]:
            raise PlanError(f"the row of GPU{index} is missing or cut short: {brief(row)}")
    matrix = [gpus[f"GPU{index}"][:count] for index in range(count)]
    for a in range(count):
        for b in range(a):
            if matrix[a][b] != matrix[b][a] or matrix[a][b] == "X":
                raise PlanError(
                    f"GPU{a} has {matrix[a][b]} to GPU{b}, which has {matrix[b][a]} back; "
                    "the matrix is damaged"
                )
    return matrix, len(cards)


def _largest_block(matrix: Matrix, kinds: str | tuple[str, ...], multiple_of: int) -> int:
    """Return the largest size of consecutive blocks inside which all links are of these kinds."""
    count = len(matrix)
    for size in range(count, multiple_of, -1):
        pairs = ((a, b) for a in range(count) for b in range(a - a % size, a))
        fits = count % size == 0 and size % multiple_of == 0
        if fits and all(matrix[a][b].startswith(kinds) for a, b in pairs):
            return size
    return multiple_of


def _in_nvlink_order(matrix: Matrix) -> Matrix:
    """Renumber the GPUs if those that NVLink joins are not neighbours, as units must be."""
    order: list[int] = []
    for gpu, row in enumerate(matrix):
        partners = [other for other, link in enumerate(row) if link.startswith("NV")]
        order += [other for other in (gpu, *partners) if other not in order]
    moved = [[matrix[a][b] for b in order] for a in order]
    if _largest_block(moved, "NV", 1) <= _largest_block(matrix, "NV", 1):
        return matrix
    warnings.warn(
        "the GPUs that NVLink joins are not neighbours, so the topology is for a job started with "
        f"CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES={','.join(map(str, order))}",
        stacklevel=2,
    )
    return moved


def _nvlinks(matrix: Matrix, island: int) -> int:
    """Return how many NVLinks a GPU can use at once inside its island."""
    counts = [int(link[2:]) for link in matrix[0][1:island]]
    return max(1, min(counts) if min(counts) >= _SWITCHED_LINKS or island >= 8 else sum(counts))


def _nvlink(lanes: int) -> Link:
    """Return the preset with as many NVLinks, or the A100's with its bandwidth in proportion."""
    if lanes >= 18:
        return node_link(INSIDE_A_NODE["h100"])
    a100 = INSIDE_A_NODE["a100"].items()
    return node_link({kind: (wait, peer, rate * lanes / 12) for kind, (wait, peer, rate) in a100})
