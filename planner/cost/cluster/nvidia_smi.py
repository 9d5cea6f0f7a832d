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
_LINK = re.compile(r"\bX\b|NV[0-9]{1,3}|PIX|PXB|PHB|NODE|SYS|SOC|C2C")
# A terminal drops the tab at its right edge, so a pasted row can have NODENODE for two cells.
_ROW = re.compile(rf"(?<!\w)(\w++)\s((?:\s*+(?:{_LINK.pattern}))++)")
_VISIBLE = re.compile(r"CUDA_VISIBLE_DEVICES=[\"']?([0-9]{1,3}(?:,[0-9]{1,3})*)")
_PEER_ACCESS = re.compile(r"\s(OK|[CGT]?NS|DR|U)(\s|$)")  # the cells of nvidia-smi topo -p2p
_ON_ONE_SOCKET = ("PIX", "PXB", "PHB", "NODE")
_SWITCHED_LINKS = 8  # no GPU has as many NVLinks to each of several others but through a switch
_NO_CARD_GB_PER_S = 12.5

Matrix = list[list[str]]


class Node(NamedTuple):
    """One machine: its levels, innermost first, and the link out of it."""

    links: list[Link]
    units: list[int]  # the last is the number of GPUs
    network: Link


def is_topo_matrix(text: str) -> bool:
    """Tell whether a text has the first row of the matrix."""
    return re.search(r"GPU0[ \t]+X\b", text) is not None


def read_node(text: str) -> Node:
    """Return the machine that the text describes.

    GPUs are grouped at up to three sizes. In an `island`, NVLink joins each pair. Within `reach`,
    it joins them by way of others. Those of a `socket` need no link between the processors.
    """
    matrix, cards = _rows(text)
    advice = _better_order(matrix)
    matrix = _as_the_job_sees_it(matrix, text)
    count = len(matrix)
    island = _largest_block(matrix, "NV", 1)
    reach, between = _nvlink_reach(matrix, island)
    socket = _largest_block(matrix, ("NV", *_ON_ONE_SOCKET), reach)
    _say_what_is_unequal(matrix, reach, socket, advice)
    lanes = 0 if island == 1 else _nvlinks(matrix, island)
    links = [pcie_link() if island == 1 else _nvlink(lanes)]
    units = [next((size for size in (island, socket) if size > 1), count)]
    if reach > island:
        shared = pcie_link(slots=island)  # NCCL's rings, at the speed of those NVLinks
        links.append(shared.faster(_nvlink(between).bytes_per_s / shared.bytes_per_s))
        units.append(reach)
    if units[-1] < socket:  # each GPU has a PCIe slot of its own
        links.append(pcie_link(slots=reach))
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
    for line in text.splitlines():
        found = _ROW.search(line[:4000]) if "X" in line else None
        if not found or _PEER_ACCESS.search(line, found.start()):
            continue
        name, links = found[1], _LINK.findall(found[2])
        if "X" not in links:
            continue
        if not re.fullmatch("GPU[0-9]{1,3}", name):
            if len(links) > 1:  # "TITAN X" is no card
                cards.add(name)
        elif gpus.setdefault(name, links) != links:
            raise PlanError(f"there are two different rows for {name}; give one machine's matrix")
    count = len(gpus)
    if not count:
        raise PlanError("the matrix names no links; give that of nvidia-smi topo -m, not of -p2p")
    if count > MAX_GPUS:
        raise PlanError(f"a matrix of {count} GPUs is past the limit, {MAX_GPUS}")
    header = re.search(r"GPU0(?:[ \t]+GPU[0-9]+)+", text)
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
    # A card has a row and a column, and either may have been cut off.
    return matrix, max(len(cards), len(gpus["GPU0"]) - count)


def _largest_block(matrix: Matrix, kinds: str | tuple[str, ...], multiple_of: int) -> int:
    """Return the largest size of consecutive blocks inside which all links are of these kinds."""
    count = len(matrix)
    for size in range(count, multiple_of, -1):
        pairs = ((a, b) for a in range(count) for b in range(a - a % size, a))
        fits = count % size == 0 and size % multiple_of == 0
        if fits and all(matrix[a][b].startswith(kinds) for a, b in pairs):
            return size
    return multiple_of


def _say_what_is_unequal(matrix: Matrix, reach: int, socket: int, advice: str) -> None:
    """Warn of links that equal units leave out: sockets of 6 and 2 GPUs become four pairs."""

    def between_blocks(size: int, kinds: str | tuple[str, ...]) -> bool:
        earlier = (link for gpu, row in enumerate(matrix) for link in row[: gpu - gpu % size])
        return any(link.startswith(kinds) for link in earlier)

    if between_blocks(reach, "NV"):
        taken = "all are taken to have PCIe alone"
        if reach > 1:
            taken = f"only groups of {reach} are taken to have it"
        warnings.warn(
            f"NVLink does not join neighbouring GPUs in equal groups, so {taken}{advice}",
            stacklevel=2,
        )
    if between_blocks(socket, _ON_ONE_SOCKET):
        taken = "all are taken to be on one"
        if socket > 1:
            taken = f"the GPUs are taken to be in groups of {socket}, each on a socket of its own"
        warnings.warn(
            f"the sockets do not hold equal groups of neighbouring GPUs, so {taken}", stacklevel=2
        )


def _nvlink_reach(matrix: Matrix, island: int) -> tuple[int, int]:
    """Return how many GPUs NVLink joins by way of others, and the NVLinks out of an island of them.

    A DGX-1 has two islands of 4, and each GPU has NVLinks to one GPU of the other island: 6 in all.
    That gives (8, 6). With no such links, the size is the island's.
    """
    count = len(matrix)

    def leaving(size: int) -> list[int]:
        return [
            sum(
                int(link[2:])
                for row in matrix[start : start + size]
                for link in row[:start] + row[start + size :]
                if link.startswith("NV")
            )
            for start in range(0, count, size)
        ]

    if island == 1 or not (between := min(leaving(island))):
        return island, 0
    sizes = (size for size in range(island, count + 1, island) if count % size == 0)
    return next(size for size in sizes if not any(leaving(size))), between


def _reordered(matrix: Matrix, order: list[int]) -> Matrix:
    return [[matrix[a][b] for b in order] for a in order]


def _as_the_job_sees_it(matrix: Matrix, text: str) -> Matrix:
    """Renumber the GPUs, if the text has a CUDA_VISIBLE_DEVICES that lists them all."""
    listed = [list(map(int, each.split(","))) for each in sorted(set(_VISIBLE.findall(text)))]
    orders = [order for order in listed if sorted(order) == list(range(len(matrix)))]
    moved = [_reordered(matrix, order) for order in orders] or [matrix]
    if any(other != moved[0] for other in moved):
        raise PlanError("CUDA_VISIBLE_DEVICES gives the GPUs in two orders; leave in the job's")
    return moved[0]


def _better_order(matrix: Matrix) -> str:
    """Return advice on how to make neighbours of the GPUs that NVLink joins, if that helps."""
    order: list[int] = []
    for gpu, row in enumerate(matrix):
        partners = [other for other, link in enumerate(row) if link.startswith("NV")]
        order += [other for other in (gpu, *partners) if other not in order]
    if _largest_block(_reordered(matrix, order), "NV", 1) <= _largest_block(matrix, "NV", 1):
        return ""
    return (
        "; to plan with it, start the job with CUDA_DEVICE_ORDER=PCI_BUS_ID "
        f"CUDA_VISIBLE_DEVICES={','.join(map(str, order))}, and put that on a line above the matrix"
    )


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
