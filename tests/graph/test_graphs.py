"""Small graphs against brute force, with layouts listed by hand and priced by `plan_reshard`."""

import functools
import itertools
import math
import random
import re
import sys

import numpy as np
import pytest

from placements import Layout, ProcessMesh, parse_layout
from planner import Link, PlanError, Topology, plan_reshard
from planner.extras import load
from planner.graph import Graph, memory, plan_graph, space
from planner.ops import families
from planner.ops.factors import Linear

LINE, GRID = ProcessMesh.from_shape({"x": 3}), ProcessMesh.from_shape({"x": 2, "y": 3})
SLOW = Topology([Link(latency_s=1e-6, bytes_per_s=1e9)], flops_per_s=3e10)


def matmul(graph, a, b):
    return graph.add(
        "matmul", families.contraction(["ij", "jk"], "ik", [a.shape, b.shape]), [a, b]
    )[0]


def each(graph, *values, linear=()):
    return graph.add("each", families.elementwise([v.shape for v in values], linear), values)[0]


def on(mesh, text, shape):
    return parse_layout(text, mesh=mesh, shape=shape)


@functools.cache
def price(src, dst, topology):
    plan = plan_reshard(src, dst, ops="regular", topology=topology)
    return plan.traffic_bytes if topology is None else plan.estimated_seconds


def diamond(seed):
    """Return (h @ u) + (h @ v) with h = x @ w, on one axis, and its pins."""
    rng = random.Random(seed)
    b, d, f, g = (rng.choice([3, 12, 48, 96]) for _ in range(4))
    shapes = [(b, d), (d, f), (f, g), (f, g), (b, g)]
    pins = [on(LINE, rng.choice(["S0", "S1"]), shape) for shape in shapes]
    graph = Graph(LINE)
    x, w, u, v = map(graph.input, pins[:4])
    h = matmul(graph, x, w)
    total = each(graph, matmul(graph, h, u), matmul(graph, h, v), linear=[Linear((0, 1))])
    graph.output(total, pins[4])
    return graph, pins


def every_diamond(pins, topology):
    """Yield the cost of every choice."""
    ways = [("S0", "R", "S0"), ("R", "S1", "S1"), ("S1", "S0", "P")]
    ways += [("R", "R", "R"), ("P", "R", "P"), ("R", "P", "P")] * (topology is not None)
    x, w, u, v, out = pins
    like = functools.cache(lambda shape, text: on(LINE, text, shape))
    inner, texts = (x.shape[0], w.shape[1]), ["R", "S0", "S1", "P"]
    for first, left, right, kept, added in itertools.product(ways, ways, ways, texts, texts):
        moves = [(pin, like(pin.shape, t)) for pin, t in zip(pins, [*first[:2], left[1], right[1]])]
        moves += [(like(inner, first[2]), like(inner, kept)), (like(out.shape, added), out)]
        for way in (left, right):
            moves.append((like(inner, kept), like(inner, way[0])))
            moves.append((like(out.shape, way[2]), like(out.shape, added)))
        cost = sum(price(*move, topology) for move in moves)
        if topology is not None:
            work = [
                (2 * x.shape[0] * math.prod(m.shape), way)
                for m, way in zip((w, u, v), (first, left, right))
            ]
            work.append((math.prod(out.shape), [added]))
            cost += sum(n / (3 if "S" in "".join(way) else 1) for n, way in work) / 3e10
        yield cost


@pytest.mark.parametrize(
    ("seed", "topology"), [*((n, None) for n in range(8)), (1, SLOW), (2, SLOW)]
)
def test_a_diamond_costs_the_least_of_all_choices(seed, topology):
    graph, pins = diamond(seed)
    plan = plan_graph(graph, topology=topology)
    found = plan.traffic_bytes if topology is None else plan.estimated_seconds
    assert found == pytest.approx(min(every_diamond(pins, topology)))
    assert plan.gap < 1e-6
    assert sum(step.checked.traffic_bytes for _, step in plan.reshards) == plan.traffic_bytes


@pytest.mark.parametrize("seed", range(4))
def test_a_matmul_on_two_axes_costs_the_least_of_all_choices(seed):
    rng = random.Random(seed)
    i, j, k = (rng.choice([6, 36, 72]) for _ in range(3))
    texts = ["S0,S1", "S1,S0", "S0,S0", "S1,S1"]
    pins = [on(GRID, rng.choice(texts), shape) for shape in [(i, j), (j, k), (i, k)]]
    graph = Graph(GRID)
    graph.output(matmul(graph, *map(graph.input, pins[:2])), pins[2])
    costs = []
    for order, letters in itertools.product([(0, 1), (1, 0)], itertools.product("ijk", repeat=2)):
        i, j, k = ([axis for axis in order if letters[axis] == own] for own in "ijk")
        a, b, c = (
            Layout.from_dims_mapping(GRID, dims, shape=pin.shape, partial=partial)
            for pin, dims, partial in zip(pins, [(i, j), (j, k), (i, k)], [[], [], j])
        )
        costs.append(price(pins[0], a, None) + price(pins[1], b, None) + price(c, pins[2], None))
    plan = plan_graph(graph)
    assert plan.traffic_bytes == min(costs)
    assert sum(step.checked.traffic_bytes for _, step in plan.reshards) == plan.traffic_bytes


def layers(count, mesh=LINE):
    """Return FSDP's pattern: each weight is read on the way up, and again on the way down."""
    graph, rows = Graph(mesh), on(mesh, "S0", (48, 12))
    x = graph.input(rows)
    weights = [graph.input(on(mesh, "S0", (12, 12))) for _ in range(count)]
    for weight in weights + weights[::-1]:
        x = each(graph, matmul(graph, x, weight))
    graph.output(x, rows)
    return graph


GATHER = 12 * 12 * 4 * 2 // 3  # of one weight


def test_readers_share_a_gather():
    plan = plan_graph(layers(3))
    assert plan.traffic_bytes == 3 * GATHER
    assert [step.steps[0].kind for _, step in plan.reshards] == ["all_gather"] * 3
    assert str(plan.layout(plan.graph.values[-1])) == "S(0)"
    assert re.search(r"all_gather +x +float32\[12, 12\] +input +3 ", str(plan))


@pytest.mark.parametrize("exact", [True, False])
def test_a_limit_is_met_by_gathering_as_few_weights_twice_as_will_do(exact, monkeypatch):
    if not exact:
        monkeypatch.setattr(memory, "MAX_EXACT_VARIABLES", 0)
    graph, whole = layers(4), 12 * 12 * 4
    peak = plan_graph(graph).peak_bytes
    # The last weight's second gather is the least useful to drop, but any one frees as much.
    for dropped in range(4):
        plan = plan_graph(graph, max_memory=peak - dropped * whole)
        assert plan.peak_bytes <= peak - dropped * whole
        assert plan.traffic_bytes == (4 + dropped) * GATHER
        assert sum(step.checked.traffic_bytes for _, step in plan.reshards) == plan.traffic_bytes
        assert plan.gap < 1e-6 or not exact


@pytest.mark.parametrize("seed", range(3))
def test_every_limit_costs_the_least_of_the_choices_that_fit(seed):
    rng = random.Random(seed)
    i, j, k = rng.sample([3, 12, 48, 96], 3)
    graph = Graph(LINE)
    a, b = (graph.input(on(LINE, rng.choice(["S0", "S1"]), s)) for s in [(i, j), (j, k)])
    graph.output(each(graph, matmul(graph, a, b)), on(LINE, "S0", (i, k)))
    choices = space.Space(graph, None, keep_all=True)
    held, own = memory.Memory(choices), choices.problem.own
    cheapest = {}
    for states in itertools.product(*[range(len(costs)) for costs in own.values()]):
        choice = dict(zip(own, states))
        peak = int(held.held(choice).max())
        cheapest[peak] = min(cheapest.get(peak, np.inf), choices.problem.cost(choice))
    with pytest.raises(PlanError, match=f"the least that can be met is {min(cheapest)} "):
        plan_graph(graph, max_memory=min(cheapest) - 1)
    for limit in sorted(cheapest)[:6]:
        best = min(cost for peak, cost in cheapest.items() if peak <= limit)
        assert plan_graph(graph, max_memory=limit).traffic_bytes == round(best)


def test_tied_layers_cost_what_free_ones_do(monkeypatch):
    monkeypatch.setattr(space, "MAX_UNTIED_OPS", 10)
    graph = layers(20)
    plan = plan_graph(graph)
    assert plan.traffic_bytes == 20 * GATHER
    assert "repeated layers cut alike" in str(plan)
    assert len(space.Space(graph, None).problem.own) < len(graph.ops) / 2


def test_a_matmul_is_repeated_only_along_an_axis_that_no_pin_brings_to_it():
    graph = Graph(GRID)
    x, w = graph.input(on(GRID, "S0,R", (6, 6))), graph.input(on(GRID, "R,R", (6, 6)))
    graph.output(matmul(graph, x, w), on(GRID, "R,R", (6, 6)))
    plan = plan_graph(graph)
    assert (plan.matmul_flops, plan.traffic_bytes) == (2 * 6**3 // 2, 3 * 6 * 4)


def test_bad_input_is_refused():
    graph = Graph(LINE)
    x = graph.input(on(LINE, "S0", (6, 6)))
    stranger = Graph(LINE).input(on(LINE, "S0", (6, 6)))
    for call, message in [
        (lambda: graph.input(on(GRID, "R,R", (6,))), "is on mesh x=2"),
        (lambda: graph.input(on(LINE, "S0", (7,))), "cannot cut evenly"),
        (lambda: graph.input(on(LINE, "P(max)", (6,))), "takes plain Shard"),
        (lambda: graph.output(x, on(LINE, "R", (6,))), "its layout is for"),
        (lambda: each(graph, x, stranger), "not a value of this graph"),
        (lambda: graph.add("f", families.elementwise([(3,)]), [x]), "takes shapes"),
        (lambda: plan_graph(graph, max_memory="lots"), "not a size"),
        (lambda: plan_graph(graph, topology="h100"), "must be a Topology"),
    ]:
        with pytest.raises(PlanError, match=message):
            call()


def test_a_missing_solver_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "highspy", None)
    with pytest.raises(PlanError, match="the graph extra, run: pip install 'highspy"):
        load.__wrapped__("highspy")
