"""The choices that a graph leaves open, as a Problem.

Each op is a node whose states are its strategies. A value with several readers gets a node too,
whose state is the layout that it is *kept* in: it is converted to that once, and each reader's
layout is made from there. So three matmuls that read one gathered value pay for one gather.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from planner.cost.topology import Topology
from planner.graph import structure
from planner.graph.cuts import Axes, Cut, CutDomain, Move, ranks_along
from planner.graph.description import Graph, Op, Value
from planner.graph.prices import MOST_FOR_LOCAL_MOVES, Floats, MeshPrices, Prices
from planner.graph.problem import Problem
from planner.graph.strategies import Strategy, strategies_of

# Holding a byte costs this share of sending it. It only breaks ties, in favour of small shards.
HOLDING_SHARE = 1e-10
# Also only for ties: starting a collective costs as much as holding this many bytes. So a small
# sum is one all-reduce, not a reduce-scatter and an all-gather with a little less work in between.
START_BYTES = 100_000
# In a graph of more ops than this, repeated layers are all cut alike.
MAX_UNTIED_OPS = 700
# On a mesh of more axes than this, an axis cuts only the dims that it reaches from a pin.
MAX_FREE_AXES = 3


class TensorCuts:
    """What all values of one shape and dtype share: their Cuts, with sizes and prices."""

    def __init__(self, domain: CutDomain, nbytes: int, mesh_prices: MeshPrices) -> None:
        self.prices: Prices
        self.prices, self.scale = mesh_prices.of_tensor(domain, nbytes)
        self.cuts, self.number = self.prices.moves.cuts, self.prices.moves.number
        self.shard_bytes: Floats = np.rint(nbytes * self.prices.moves.shares)


class Candidates:
    """The strategies of an op. `reads[k]` has operand k's Cut in each, by its number."""

    def __init__(
        self, strategies: list[Strategy], operands: list[TensorCuts], results: list[TensorCuts]
    ) -> None:
        self.strategies = strategies
        self.reads = [
            np.array([tensor.number[way.operands[at]] for way in strategies], np.intp)
            for at, tensor in enumerate(operands)
        ]
        self.writes = [
            np.array([tensor.number[way.results[at]] for way in strategies], np.intp)
            for at, tensor in enumerate(results)
        ]
        sides = zip(operands + results, self.reads + self.writes)
        self.working_bytes: Floats = sum(
            [tensor.shard_bytes[cuts] for tensor, cuts in sides], np.zeros(len(strategies))
        )
        self.costs: Floats = np.zeros(len(strategies))


class Space:
    """A graph's Problem, and which node stands for each op and value.

    With `keep_all`, a value with one reader gets a node as well, as a limit on memory needs.
    Each byte that an op reads or writes costs `holding_share` of sending one.
    """

    def __init__(
        self,
        graph: Graph,
        topology: Topology | None,
        keep_all: bool = False,
        holding_share: float = HOLDING_SHARE,
    ) -> None:
        self.graph, self.topology = graph, topology
        self.mesh_prices = MeshPrices(graph.mesh, topology)
        self._holding = holding_share * self.mesh_prices.per_byte
        self.sizes = graph.mesh.shape
        self._live = tuple(axis for axis, size in enumerate(self.sizes) if size > 1)
        self._known: dict[Hashable, Any] = {}
        by_factor, by_dim = structure.reach(graph)
        self.tensors = [self._tensor(*pair) for pair in zip(graph.values, by_dim)]
        self.candidates: list[Candidates] = []
        for op, reached in zip(graph.ops, by_factor):
            if op.like is None:
                self.candidates.append(self._candidates(op, reached))
            else:
                self.candidates.append(self.candidates[op.like])
        self.readers = graph.readers()
        self.is_tied = len(graph.ops) > MAX_UNTIED_OPS
        self._number_nodes(keep_all)
        self.problem = self._problem()

    def _allowed(self, reached: tuple[Axes, ...]) -> tuple[Axes, ...]:
        return reached if len(self._live) > MAX_FREE_AXES else (self._live,) * len(reached)

    def _tensor(self, value: Value, reached: tuple[Axes, ...]) -> TensorCuts:
        key = (value.shape, value.dtype, self._allowed(reached))
        if key not in self._known:
            most = tuple([math.gcd(length, self.graph.mesh.size) for length in value.shape])
            domain = CutDomain(self.sizes, most, key[2], value.dtype != np.bool_)
            self._known[key] = TensorCuts(domain, value.nbytes, self.mesh_prices)
        found: TensorCuts = self._known[key]
        return found

    def _candidates(self, op: Op, reached: tuple[Axes, ...]) -> Candidates:
        operands = [self.tensors[value.index] for value in op.operands]
        results = [self.tensors[value.index] for value in op.results]
        key = (op.factors, op.pin, op.only, op.sends, reached, *operands, *results)
        if key not in self._known:
            strategies = self._strategies(op, reached, operands + results)
            candidates = Candidates(strategies, operands, results)
            if op.factors.scratch:
                elements = np.array([way.scratch for way in candidates.strategies])
                candidates.working_bytes += elements * op.operands[0].dtype.itemsize
            candidates.costs = candidates.working_bytes * self._holding
            for at, way in enumerate(candidates.strategies):
                candidates.costs[at] += self.arithmetic_seconds(op, way)
                for value, move in own_moves(op, way):
                    candidates.costs[at] += self.mesh_prices.of_move(move, value.nbytes)
            self._known[key] = candidates
        found: Candidates = self._known[key]
        return found

    def _strategies(
        self, op: Op, reached: tuple[Axes, ...], sides: list[TensorCuts]
    ) -> list[Strategy]:
        if op.pin is not None:
            return [Strategy((op.pin,) * len(op.operands), (op.pin,) * len(op.results))]
        if op.only is not None:
            return [op.only]
        found = [
            way
            for way in strategies_of(op.factors, self.sizes, self._allowed(reached))
            if all(cut in side.number for cut, side in zip(way.operands + way.results, sides))
        ]
        if not is_matmul(op) or self._flops_per_s(op):
            return found
        # Arithmetic has no price here, so repeating it would be a free way to save traffic.
        # A matmul must be split as many ways as the axes that reach it can split it.
        axes = {axis for own in reached for axis in own}
        needed = ranks_along(sorted(axes), self.sizes)
        if not any(way.split >= needed for way in found):
            needed = max(way.split for way in found if axes.issuperset(_cutting_axes(way)))
        return [way for way in found if way.split >= needed]

    def _flops_per_s(self, op: Op) -> float | None:
        tensors = op.operands + op.results
        return self.topology.flops_for(tensors[0].dtype) if self.topology and tensors else None

    def arithmetic_seconds(self, op: Op, way: Strategy) -> float:
        """Return the time of one run of an op, or 0 if there is no rate of arithmetic."""
        rate = self._flops_per_s(op)
        return op.factors.flops / way.split / rate if rate else 0.0

    def _number_nodes(self, keep_all: bool) -> None:
        graph = self.graph
        kinds = list(range(len(graph.ops)))
        if self.is_tied:
            looks = [(op.name if op.pin is None else "", op.site) for op in graph.ops]
            kinds = structure.alike_across_layers(graph, list(zip(self.candidates, looks)))
        # Nodes are numbered in the order of the ops, which is the order that the solver sweeps in.
        nodes: dict[tuple[int, int], int] = {}
        self.op_nodes: list[int] = []
        self.kept_nodes: dict[int, int] = {}
        for at, op in enumerate(graph.ops):
            own = nodes.setdefault((kinds[at], -1), len(nodes))
            self.op_nodes.append(own if op.like is None else self.op_nodes[op.like])
            for slot, value in enumerate(op.results):
                if keep_all or len(self.distinct_readers(value)) > 1:
                    self.kept_nodes[value.index] = nodes.setdefault((kinds[at], slot), len(nodes))

    def distinct_readers(self, value: Value) -> list[tuple[int, int]]:
        """Return the ops and slots that read a value. `x * x` reads it once."""
        found = self.readers[value.index]
        if len(found) < 2:
            return found
        distinct = {(at, self.candidates[at].reads[n].tobytes()): (at, n) for at, n in found}
        return list(distinct.values())

    def _problem(self) -> Problem:
        graph, problem = self.graph, Problem()
        own: Counter[tuple[int, Candidates | TensorCuts]] = Counter()
        # A conversion: its tensor, and for each end the node, its candidates and the slot in that.
        pairs: Counter[Any] = Counter()
        for op, node, candidates in zip(graph.ops, self.op_nodes, self.candidates):
            own[node, candidates] += runs_of(op)
            for slot, value in enumerate(op.results):
                tensor, start = self.tensors[value.index], (node, candidates, slot)
                pinned = None
                if (kept := self.kept_nodes.get(value.index)) is not None:
                    own[kept, tensor] += value.repeats
                    pairs[tensor, start, (kept, None, 0), None] += value.repeats
                    start, pinned = (kept, None, 0), op.pin  # type: ignore[assignment]
                for at, place in self.distinct_readers(value):
                    end = (self.op_nodes[at], self.candidates[at], place)
                    pairs[tensor, start, end, pinned] += value.repeats
        for (node, owner), count in own.items():
            if isinstance(owner, Candidates):
                problem.add_node(node, owner.costs * count)
            else:
                problem.add_node(node, owner.shard_bytes * self._holding * count)
        for (tensor, (a, maker, slot), (b, reader, place), pinned), count in pairs.items():
            table = tensor.prices.table
            if pinned is not None:  # an input stays as it came, so readers may start from that
                table = np.minimum(table, table[tensor.number[pinned]])
            table = table if maker is None else table[maker.writes[slot]]
            table = table if reader is None else table[:, reader.reads[place]]
            costs = table * (tensor.scale * count)
            if self.topology is None:  # a topology has latencies of its own
                costs += (table > MOST_FOR_LOCAL_MOVES) * (START_BYTES * self._holding * count)
            problem.add_pair(a, b, costs)
        return problem


def runs_of(op: Op) -> int:
    """Return how often an op runs in one step."""
    return max([value.repeats for value in op.operands + op.results], default=1)


def is_matmul(op: Op) -> bool:
    """Tell whether an op sums products, and so does more arithmetic than it has elements."""
    elements = max([math.prod(value.shape) for value in op.operands + op.results], default=0)
    return op.factors.flops > elements


def own_moves(op: Op, way: Strategy) -> Iterator[tuple[Value, Move]]:
    """Yield an op's own collectives: those inside it, and the all-reduces with which it ends."""
    for kind, axes, shape, dtype, times in op.sends(way) if op.sends else ():
        sent = Value((op.results + op.operands)[0].index, shape, dtype, runs_of(op) * times)
        yield sent, Move(kind, axes, Cut(((),) * len(shape)), Cut(((),) * len(shape)))
    for value, cut in zip(op.results, way.results if way.finish else ()):
        yield value, Move("all_reduce", way.finish, cut, cut)


def _cutting_axes(way: Strategy) -> set[int]:
    cuts: tuple[Cut, ...] = way.operands + way.results
    return {axis for cut in cuts for axis in cut.axes}
