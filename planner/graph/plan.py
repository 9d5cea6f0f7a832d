"""The layouts chosen for a graph, the reshards between them, and their printout."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from placements import Layout
from planner.graph.cuts import Cut, Move
from planner.graph.description import Value
from planner.graph.prices import move_bytes
from planner.graph.problem import Choice
from planner.graph.space import Space, is_matmul, own_moves, runs_of
from planner.plan.value import Plan
from planner.steps.kinds import KINDS
from planner.steps.step import Step
from planner.units import bytes_text, seconds_text, table_text

ROWS_SHOWN = 12


class Reshard(NamedTuple):
    """A conversion of a value, which runs `value.repeats` times."""

    value: Value
    plan: Plan


class GraphPlan:
    """A strategy for each op of a graph, and the moves that bring each operand to it.

    `shared[v]` has the moves whose results all readers of value v may use, in the order they run.
    `private[op, slot]` has those that are made for one operand and then dropped, to save memory.
    `cost` is the figure that was minimised, and `is_tied` says that repeated layers were cut alike.
    """

    def __init__(
        self, space: Space, choice: Choice, bound: float, peak_bytes: int, is_limited: bool
    ) -> None:
        graph, sizes = space.graph, space.sizes
        self.graph, self.topology, self.peak_bytes = graph, space.topology, peak_bytes
        self.strategies = [
            candidates.strategies[choice[node]]
            for candidates, node in zip(space.candidates, space.op_nodes)
        ]
        self.shared: list[list[Move]] = []
        self.private: dict[tuple[int, int], list[Move]] = {}
        for value in graph.values:
            self._route(space, choice, value, is_limited)
        self.cost = space.problem.cost(choice)
        self.gap = max(0.0, 1 - bound / self.cost) if self.cost else 0.0
        self.is_tied = space.is_tied
        self.notes: list[str] = []

        ways = list(zip(graph.ops, self.strategies))
        self._collectives = [
            (value, move) for value, moves in self._routes() for move in moves if _sends(move)
        ]
        self._collectives += [pair for op, way in ways for pair in own_moves(op, way)]
        self.traffic_bytes = round(
            sum([v.repeats * move_bytes(move, v.nbytes, sizes) for v, move in self._collectives])
        )
        self.matmul_flops = sum(
            [runs_of(op) * op.factors.flops // way.split for op, way in ways if is_matmul(op)]
        )
        self.estimated_seconds: float | None = None
        if space.topology is not None:
            price = space.mesh_prices.of_move
            times = [value.repeats * price(move, value.nbytes) for value, move in self._collectives]
            times += [runs_of(op) * space.arithmetic_seconds(op, way) for op, way in ways]
            self.estimated_seconds = sum(times)

    def _route(self, space: Space, choice: Choice, value: Value, is_limited: bool) -> None:
        """Find the moves from the Cut in which a value is made to those in which it is read.

        Each starts from the cheapest Cut that is held by then. Under a limit on memory only the
        kept Cut is held, and each reader's moves are its own.
        """
        tensor, made = space.tensors[value.index], self.cut_of(value)
        table, number = tensor.prices.table, tensor.number
        held = [number[made]]
        shared: list[Move] = []
        self.shared.append(shared)

        def route_to(end: int) -> list[Move]:
            return tensor.prices.route(min(held, key=lambda start: table[start, end]), end)

        if value.index in space.kept_nodes:
            kept = choice[space.kept_nodes[value.index]]
            shared += route_to(kept)
            if is_limited:
                is_input = self.graph.ops[self.graph.makers[value.index]].pin is not None
                held = [kept, *held] if is_input else [kept]
            else:
                held += [number[move.after] for move in shared]
        wanted = {(at, n): self.strategies[at].operands[n] for at, n in space.readers[value.index]}
        for reader, cut in wanted.items():
            moves = route_to(number[cut])
            if is_limited:
                first = next(r for r, c in wanted.items() if r[0] == reader[0] and c == cut)
                self.private[reader] = moves if first == reader else []
            else:
                shared += moves
                held += [number[move.after] for move in moves]
        # Drop the moves whose results nobody reads after all.
        needed = {own[0].before for r in wanted if (own := self.private.get(r))}
        needed |= {cut for r, cut in wanted.items() if not self._is_private(r, value)}
        for move in reversed(shared[:]):
            if move.after in needed:
                needed.add(move.before)
            else:
                shared.remove(move)

    def _is_private(self, reader: tuple[int, int], value: Value) -> bool:
        at, slot = reader
        cuts = self.strategies[at].operands
        return any(
            own is value and cuts[n] == cuts[slot] and self.private.get((at, n))
            for n, own in enumerate(self.graph.ops[at].operands)
        )

    def _routes(self) -> list[tuple[Value, list[Move]]]:
        ops = self.graph.ops
        private = [(ops[at].operands[slot], moves) for (at, slot), moves in self.private.items()]
        return [pair for pair in [*zip(self.graph.values, self.shared), *private] if pair[1]]

    def cut_of(self, value: Value) -> Cut:
        """Return the Cut in which a value is made."""
        at = self.graph.makers[value.index]
        return self.strategies[at].results[value.index - self.graph.ops[at].results[0].index]

    def layout(self, value: Value) -> Layout:
        """Return the layout in which a value is made."""
        return self._layout(value, self.cut_of(value))

    def _layout(self, value: Value, cut: Cut) -> Layout:
        return cut.layout(self.graph.mesh, value.shape, value.dtype)

    @property
    def reshards(self) -> list[Reshard]:
        """Every conversion, as a Plan. A value has several if its readers' layouts branch."""
        found = []
        for value, moves in self._routes():
            chains: list[list[Move]] = []
            for move in moves:
                if not chains or chains[-1][-1].after != move.before:
                    chains.append([])
                chains[-1].append(move)
            found += [Reshard(value, self._plan(value, chain)) for chain in chains]
        return found

    def _plan(self, value: Value, moves: Sequence[Move]) -> Plan:
        tiers = self.topology.units if self.topology else ()
        steps = tuple(
            Step(m.kind, self._layout(value, m.before), self._layout(value, m.after), tiers)
            for m in moves
        )
        return Plan(steps[0].before, steps[-1].layout, steps, topology=self.topology)

    def __str__(self) -> str:
        figures = [("traffic", f"{bytes_text(self.traffic_bytes)} a rank")]
        figures.append(("peak memory", f"about {bytes_text(self.peak_bytes)} a rank"))
        return "\n".join([*self._steps_text(), self._search_text(figures), *self.notes])

    def _steps_text(self) -> list[str]:
        graph = self.graph
        counts: Counter[tuple[str, ...]] = Counter()
        sent: dict[tuple[str, ...], float] = {}
        for value, move in self._collectives:
            row: tuple[str, ...] = (
                move.kind,
                ",".join(graph.mesh.dim_names[axis] for axis in move.axes),
                f"{value.dtype.name}{list(value.shape)}",
                graph.ops[graph.makers[value.index]].name,
            )
            counts[row] += value.repeats
            nbytes = move_bytes(move, value.nbytes, graph.mesh.shape) * value.repeats
            sent[row] = sent.get(row, 0) + nbytes
        order = sorted(sent, key=lambda row: -sent[row])
        rows = [(*row, str(counts[row]), bytes_text(round(sent[row]))) for row in order]
        lines = [f"{len(graph.ops)} ops on mesh {graph.mesh}", ""]
        if rows:
            header = ("step", "over", "tensor", "made by", "times", "traffic")
            lines.append(table_text([header, *rows[:ROWS_SHOWN]], right=(4, 5)))
            if len(rows) > ROWS_SHOWN:
                lines.append(f"and {len(rows) - ROWS_SHOWN} smaller")
            lines.append("")
        return lines

    def _search_text(self, first: Sequence[tuple[str, str]] = ()) -> str:
        space = "its space, with repeated layers cut alike" if self.is_tied else "its space"
        figures = list(first)
        if self.estimated_seconds is not None:
            figures.append(("estimated time", seconds_text(self.estimated_seconds)))
        figures.append(("gap", f"{self.gap:.2%} from the best choice in {space}"))
        return table_text(figures)

    def __repr__(self) -> str:
        return f"<GraphPlan of {len(self.graph.ops)} ops; {self.traffic_bytes} bytes>"


def _sends(move: Move) -> bool:
    return not KINDS[move.kind].is_local
