"""What it costs to take a tensor from any Cut to any other, and by which moves."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from placements import ProcessMesh
from planner.cost.estimate import TICKS_PER_SECOND, step_ticks
from planner.cost.topology import Topology
from planner.graph.cuts import Cut, CutDomain, Move, ranks_along
from planner.steps.kinds import KINDS
from planner.steps.step import Step

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

# Each move also costs this share of sending the tensor, so that of equal routes the shortest wins.
STEP_SHARE = 1e-12
MOST_FOR_LOCAL_MOVES = 100 * STEP_SHARE  # a route that sends anything costs more, for each byte


def shards_sent(kind: str, members: int) -> float:
    """Return what a rank sends in a step, in units of the shard that it starts with.

    >>> shards_sent("all_gather", 4), shards_sent("all_reduce", 4), shards_sent("slice", 4)
    (3.0, 1.5, 0.0)
    """
    traffic = KINDS[kind].even_traffic
    return 0.0 if traffic is None else traffic(members, members) / members


def move_bytes(move: Move, nbytes: int, sizes: tuple[int, ...]) -> float:
    """Return what a rank sends in one move of a tensor."""
    return nbytes / move.before.tiles(sizes) * shards_sent(move.kind, ranks_along(move.axes, sizes))


def move_seconds(move: Move, nbytes: int, mesh: ProcessMesh, topology: Topology) -> float:
    """Return the estimated time of one move of a tensor."""
    if KINDS[move.kind].is_local or not nbytes:
        return 0.0
    if move.kind == "permute" and move.before == move.after:
        # A halo goes between neighbours. So does a ring's all-gather, here of as many bytes.
        others = ranks_along(move.axes, mesh.shape) - 1
        return move_seconds(move._replace(kind="all_gather"), -(-nbytes // others), mesh, topology)
    # The time depends only on who sends how much to whom, so a small stand-in is priced.
    whole, first, second = Cut(((), ())), Cut((move.axes, ())), Cut(((), move.axes))
    addends = Cut(((), ()), move.axes)
    before, after = {
        "all_gather": (first, whole),
        "all_to_all": (first, second),
        "reduce_scatter": (addends, first),
        "all_reduce": (addends, whole),
        "permute": (Cut((move.before.axes, ())), Cut((move.after.axes, ()))),
    }[move.kind]
    shard = nbytes // move.before.tiles(mesh.shape)
    return _stand_in_seconds(move.kind, before, after, shard, mesh, topology)


@lru_cache(maxsize=1 << 14)
def _stand_in_seconds(
    kind: str, before: Cut, after: Cut, shard: int, mesh: ProcessMesh, topology: Topology
) -> float:
    rows, columns = (
        max(ranks_along(axes, mesh.shape) for axes in pair) for pair in zip(before.dims, after.dims)
    )
    total = shard * before.tiles(mesh.shape)
    shape = (rows, -(-total // (rows * columns)) * columns)
    step = Step(kind, before.layout(mesh, shape, "uint8"), after.layout(mesh, shape, "uint8"))
    return step_ticks(step, topology) / TICKS_PER_SECOND


class Moves:
    """The Cuts of a CutDomain, numbered, and the moves between them."""

    def __init__(self, domain: CutDomain) -> None:
        self.cuts = domain.cuts()
        self.number = {cut: at for at, cut in enumerate(self.cuts)}
        self.shares = 1 / np.array([cut.tiles(domain.sizes) for cut in self.cuts], float)
        self.between = {
            (self.number[move.before], self.number[move.after]): move for move in domain.moves()
        }


class Prices:
    """The cheapest routes between all the Cuts of a CutDomain, given each move's cost."""

    def __init__(self, moves: Moves, costs: list[float]) -> None:
        self.moves = moves
        count = len(moves.cuts)
        self._direct = np.full((count, count), np.inf)
        if costs:
            self._direct[tuple(zip(*moves.between))] = costs
        self.table: Floats = self._direct.copy()
        np.fill_diagonal(self.table, 0)
        for via in range(count):  # Floyd and Warshall's algorithm
            np.minimum(self.table, self.table[:, via, None] + self.table[via], out=self.table)

    def route(self, start: int, end: int) -> list[Move]:
        """Return the moves of a cheapest route between two Cuts, by their numbers."""
        found = []
        while start != end:
            step = int(np.argmin(self._direct[start] + self.table[:, end]))
            found.append(self.moves.between[start, step])
            start = step
        return found


_moves_of = lru_cache(maxsize=128)(Moves)


@lru_cache(maxsize=128)
def _prices_per_byte(domain: CutDomain) -> Prices:
    moves = _moves_of(domain)
    costs = [move_bytes(move, 1, domain.sizes) + STEP_SHARE for move in moves.between.values()]
    return Prices(moves, costs)


class MeshPrices:
    """Prices on one mesh: in bytes, or in seconds on a topology."""

    def __init__(self, mesh: ProcessMesh, topology: Topology | None) -> None:
        self.mesh, self.topology = mesh, topology
        self.per_byte = 1 / max(link.bytes_per_s for link in topology.links) if topology else 1.0
        self._timed: dict[Any, Prices] = {}

    def of_move(self, move: Move, nbytes: int) -> float:
        """Return the cost of one move of a tensor."""
        if self.topology is None:
            return move_bytes(move, nbytes, self.mesh.shape)
        return move_seconds(move, nbytes, self.mesh, self.topology)

    def of_tensor(self, domain: CutDomain, nbytes: int) -> tuple[Prices, float]:
        """Return a tensor's prices, and what to multiply them by."""
        if self.topology is None or not nbytes:
            return _prices_per_byte(domain), nbytes
        if (domain, nbytes) not in self._timed:
            moves = _moves_of(domain)
            costs = [self.of_move(move, nbytes) for move in moves.between.values()]
            least = STEP_SHARE * max(costs, default=0.0)
            self._timed[domain, nbytes] = Prices(moves, [cost + least for cost in costs])
        return self._timed[domain, nbytes], 1.0
