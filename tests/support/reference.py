"""The documented move set as an explicit networkx graph, built without the planner.

A layout is a tuple with one entry for each prime factor of the mesh: "R", an op such as "sum", or
a digit (dim, blocks above). Permutes and exchanges are found and priced from sets of elements.
"""

import functools
import itertools
import math

import networkx as nx
import numpy as np

from placements import Layout, Partial, ProcessMesh, Replicate, Shard

STEP, EXCHANGE = 1, 100  # added to 1000 times the traffic, these break ties as documented


class Reference:
    def __init__(self, radices, shape, ops=("sum",), exchange=False):
        self.radices, self.shape = radices, shape
        self.mesh = ProcessMesh.from_shape(radices)
        self.coords = list(itertools.product(*map(range, radices)))
        choices = [["R", *ops, *self._digits(radix)] for radix in radices]
        self.states = [s for s in itertools.product(*choices) if self._nest(self._held(s))]
        self.elements = {s: [self._elements(s, c) for c in self.coords] for s in self.states}
        self._contents = {
            s: (set(self.elements[s]), sorted((op, radices[i]) for i, op in self._ops(s).items()))
            for s in self.states
        }
        self.graph = nx.DiGraph()
        for a, b in itertools.permutations(self.states, 2):
            weights = list(self._weights(a, b, exchange))
            if weights:
                self.graph.add_edge(a, b, weight=min(weights))

    def _digits(self, radix):
        sizes = enumerate(self.shape)
        return [(d, lo) for d, n in sizes for lo in range(1, n + 1) if n % (lo * radix) == 0]

    def _held(self, state):
        return [(*e, e[1] * r) for e, r in zip(state, self.radices) if isinstance(e, tuple)]

    @staticmethod
    def _nest(digits):
        pairs = itertools.combinations(digits, 2)
        return all(a[0] != b[0] or b[1] % a[2] == 0 or a[1] % b[2] == 0 for a, b in pairs)

    def _elements(self, state, coords):
        index = np.indices(self.shape)
        mine = np.ones(self.shape, bool)
        for entry, radix, coord in zip(state, self.radices, coords):
            if isinstance(entry, tuple):
                dim, above = entry
                mine &= index[dim] // (self.shape[dim] // above // radix) % radix == coord
        return frozenset(np.flatnonzero(mine).tolist())

    def shard(self, state):
        return len(self.elements[state][0])

    @staticmethod
    @functools.cache
    def _ops(state):
        return {i: e for i, e in enumerate(state) if isinstance(e, str) and e != "R"}

    def _may_reduce(self, state, factors):
        ops = self._ops(state)
        op = ops[factors[0]]
        earlier = {other for i, other in ops.items() if i < factors[-1]}
        linear = earlier | {op} == {"sum", "avg"}
        return all(ops[i] == op for i in factors) and (earlier <= {op} or linear)

    def _weights(self, a, b, exchange):
        if (traffic := self._collective(a, b)) is not None:
            yield 1000 * traffic + STEP * bool(traffic)
        in_order = len(set(self._ops(a).values())) < 2 or self._ops(a) == self._ops(b)
        if self._contents[a] == self._contents[b] and in_order:
            yield 1000 * self.shard(a) + STEP
        if exchange and (traffic := self._exchange(a, b)):
            yield 1000 * traffic + STEP + EXCHANGE

    def _collective(self, a, b):
        moved = [i for i in range(len(a)) if a[i] != b[i]]
        letter = lambda e: "S" if isinstance(e, tuple) else "R" if e == "R" else "P"  # noqa: E731
        changes = {letter(a[i]) + letter(b[i]) for i in moved}
        n, size = math.prod(self.radices[i] for i in moved), self.shard(a)
        if changes == {"RS"}:
            return 0
        if changes == {"SR"}:
            return (n - 1) * size
        if changes == {"SS"}:
            new = [(*b[i], b[i][1] * self.radices[i]) for i in moved]
            return size - size // n if self._nest(self._held(a) + new) else None
        if changes == {"PS"} and self._may_reduce(a, moved):
            return size - size // n
        if changes == {"PR"} and self._may_reduce(a, moved):
            return size + (n - 2) * math.ceil(size / n)
        if changes <= {"RP", "SP"}:
            between = {op for i, op in self._ops(b).items() if moved[0] <= i <= moved[-1]}
            return 0 if len(between) == 1 and not ("SP" in changes and "avg" in between) else None
        if all((a[i], b[i]) == ("avg", "sum") for i in moved) and "prod" not in a[: moved[-1]]:
            return 0
        return None

    def _exchange(self, a, b):
        old, new = self._ops(a), self._ops(b)
        reduced = [i for i in old if i not in new]
        if not new.items() <= old.items() or (reduced and not self._may_reduce(a, reduced)):
            return None
        addends = math.prod(self.radices[i] for i in reduced)
        kept = min(len(had & has) for had, has in zip(self.elements[a], self.elements[b]))
        return addends * self.shard(b) - kept

    def best_from(self, src, largest, wanted):
        """Return {state: (traffic, uses an exchange, communicating steps)}, by Dijkstra.

        Shards stay within `largest`, and only the Partials in `wanted` are ever introduced.
        """

        too_large = {state for state in self.states if self.shard(state) > largest}

        def weight(a, b, edge):
            if b in too_large:
                return None
            if edge["weight"]:
                return edge["weight"]
            new = self._ops(b).items() - self._ops(a).items()
            scaled = all(a[i] == "avg" for i, _ in new) and "sum" in wanted.values()
            return 0 if new <= wanted.items() or scaled else None

        found = nx.single_source_dijkstra_path_length(self.graph, src, weight=weight)
        return {s: (w // 1000, w % 1000 >= EXCHANGE, w % EXCHANGE) for s, w in found.items()}

    def pairs(self, states):
        """Yield (src, dst, merit of the best plan) for every pair."""
        for src in states:
            known = {}
            for dst in states:
                wanted = self._ops(dst)
                limit = math.inf if wanted else max(self.shard(src), self.shard(dst))
                key = (limit, *wanted.items())
                if key not in known:
                    known[key] = self.best_from(src, limit, wanted)
                yield src, dst, known[key][dst]

    def layout(self, state):
        placements = []
        for entry in state:
            if isinstance(entry, tuple):
                dim, lo = entry
                above = [hi // low for d, low, hi in self._held(state) if d == dim and low < lo]
                factor = lo // math.prod(above)
                placements.append(Shard(dim, shard_order=len(above), split_factor=factor))
            else:
                placements.append(Replicate() if entry == "R" else Partial(entry))
        return Layout(self.mesh, placements, shape=self.shape, dtype="float32")

    def unstrided(self):
        return [s for s in self.states if not self.layout(s).split_factors]


def merit(plan):
    kinds = [step.kind for step in plan.steps if step.traffic_bytes]
    return plan.traffic_bytes // 4, "exchange" in kinds, len(kinds)
