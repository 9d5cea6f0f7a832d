"""The quick ways to price a step, and the floors, against counts that go rank by rank."""

import math
import random
from collections import Counter

import numpy as np
import pytest

from placements import ProcessMesh, parse_layout
from placements.spans import split_positions
from planner import Link, Topology, plan_reshard
from planner.cost.algorithms import spread_of
from planner.cost.estimate import busiest_links, step_ticks, ticks
from planner.cost.floor import floor_bytes
from planner.plan.baselines import replicate_then_slice
from planner.search.even.pair_search import EvenSearch
from planner.search.even.states import mask_of
from planner.search.request import Request
from planner.steps.inference import exchange_action
from planner.steps.step import Step
from tests.support import oracle, problems


def network(rng):
    """A preset, with its rings and trees, or plain links; on two levels or three."""
    node = rng.choice([2, 4, 4, 3, 8])
    inner, outer = Topology.preset("h100", node).links
    if rng.random() < 0.5:
        inner, outer = (
            Link(latency_s=1e-9 * n, peer_latency_s=1e-10 * n, bytes_per_s=rng.choice([1e10, 1e9]))
            for n in (1, 3)
        )
    if rng.random() < 0.3:
        return Topology([inner, outer, outer.faster(0.5)], units=[node, 2 * node])
    return Topology([inner, outer], units=[node])


def counted_ticks(step, topology):
    routing, units, itemsize = step.routing, topology.units, step.layout.dtype.itemsize
    sent, received = zip(*routing.loads())
    loads = busiest_links(sent, routing.old.ranks, units)
    loads = loads.or_more(busiest_links(received, routing.new.ranks, units)).times(itemsize)
    group, _ = split_positions(step.before.mesh.size, step.action.over)
    spread = spread_of(group, routing.old.ranks, units)
    traffic = routing.busiest() * itemsize
    return ticks(topology, step.kind, loads, routing.peers(), 1, spread, traffic)


@pytest.mark.parametrize("seed", range(2))
def test_dim_by_dim_prices_as_rank_by_rank_does(seed):
    rng = random.Random(seed)
    for _ in range(25):
        (src, dst), topology = problems.pair(rng, 16), network(rng)
        steps = list(plan_reshard(src, dst).steps)
        steps += [Step("exchange", src, dst)] if exchange_action(src, dst) else []
        for step in (Step(s.kind, s.before, s.layout, topology.units) for s in steps):
            if not step.is_local:
                assert step.traffic_bytes == step.routing.busiest() * src.dtype.itemsize
                assert step_ticks(step, topology) == counted_ticks(step, topology)


@pytest.mark.parametrize("seed", range(2))
def test_digits_price_each_move_as_rank_by_rank_does(seed):
    """Walk toward random targets. A final price must be exact, and any other no more than that.

    Where the mesh does not line up with the nodes, or digits overlap, prices are only estimates.
    The route's cost must then still be that of its steps.
    """
    rng, exact = random.Random(seed), Counter()
    for _ in range(20):
        sizes = rng.choice([(2, 2, 2, 2), (4, 2, 2), (3, 2, 4), (2, 8), (2, 3, 2)])
        ids = np.arange(math.prod(sizes)).reshape(sizes)
        mesh, topology = ProcessMesh(ids.T if rng.random() < 0.2 else ids), network(rng)
        ends = [problems.layout(rng, mesh, (96, 48), plain=True, partial=p) for p in (0.2, 0.1)]
        search = EvenSearch.between(*ends, Request(True, topology))
        tensor, state = search.tensor, search.start
        table, layout = tensor.tables.of(state, search.target), tensor.space.layout
        route = search.best()
        real = [step for step in route.steps if not step.is_local]
        assert route.cost == sum(counted_ticks(step, topology) for step in real)
        for _ in range(3 if table.priced.pricing.is_exact else 0):
            moves = table.moves_from(state, True).each
            for move, cost, final, _, is_collective, _ in moves:
                step = table.priced.step(state, move, (layout(state), layout(move.state)))
                nests = tensor.space.lined_up(state, mask_of(move.state))
                if is_collective and nests and (not move.factors or rng.random() < 0.2):
                    counted = counted_ticks(step, topology)
                    assert cost == counted if final else cost <= counted
                    assert step.traffic_bytes == step.routing.busiest() * step.layout.dtype.itemsize
                    assert table.priced.exact_cost(state, move, False) == counted
                    exact[step.kind] += final
            state = rng.choice(moves)[0].state if moves else state
    assert exact["exchange"] > 5 and exact["permute"]


def test_the_floor_counts_one_more_message_for_each_element_away_from_home():
    rng, checked = random.Random(0), 0
    for _ in range(120):
        src, dst = rng.choice([problems.pair, problems.even_pair])(rng, 12)
        if not src.partial_status or dst.partial_status or not src.nbytes:
            continue
        held, wanted = (
            {r: set(oracle.flat_indices(end, at)) for r, at in oracle.coordinates(end.mesh).items()}
            for end in (src, dst)
        )
        at_home = set().union(*(need & held.get(rank, set()) for rank, need in wanted.items()))
        addends = math.prod(src.mesh.shape[axis] for axis in src.partial_status)
        messages = math.prod(src.shape) * (addends - 1) + sum(map(len, wanted.values()))
        mean = math.ceil((messages - len(at_home)) / len(held | wanted)) * src.dtype.itemsize
        plan = plan_reshard(src, dst)
        assert mean <= floor_bytes(src, dst) == plan.floor_bytes <= plan.traffic_bytes
        checked += 1
    assert checked > 20


def test_the_floor_meets_a_plan_that_reduces_away_from_home():
    """Of 512 elements, 384 have no addend on a rank that wants them: (2 * 512 + 384) / 8."""
    ends = ("S(0),S(0),P(sum)", "S(1),S(2),R")
    plan = plan_reshard(*(parse_layout(t, mesh="x=2,y=2,z=2", shape=(8, 8, 8)) for t in ends))
    assert plan.floor_bytes == plan.traffic_bytes == 176 * 4


def test_no_plan_beats_the_time_floor():
    rng = random.Random(0)
    for _ in range(30):
        pair, topology = rng.choice([problems.pair, problems.even_pair])(rng, 8), network(rng)
        best = plan_reshard(*pair, topology=topology)
        for plan in filter(None, [best, replicate_then_slice(*pair, topology=topology)]):
            assert plan.floor_seconds <= plan.estimated_seconds
            assert bool(plan.floor_seconds) == bool(plan.floor_bytes)


def test_the_time_floor_by_hand():
    inner, outer = Link(latency_s=1e-6, bytes_per_s=1e11), Link(latency_s=1e-5, bytes_per_s=1e9)
    topology = Topology.two_level(2, intra=inner, inter=outer)

    def planned(src, dst, mesh):
        ends = (parse_layout(text, mesh=mesh, shape=(1000,)) for text in (src, dst))
        return plan_reshard(*ends, topology=topology)

    # Each of two nodes must take in the other's 2,000 bytes.
    gather = planned("S0", "R", "x=4")
    assert gather.floor_seconds == pytest.approx(1e-5 + 2000 / 1e9)
    assert "the floor of 12" in str(gather) and '"floor_seconds": 1.2e-05' in gather.to_json()
    # Among four nodes, an element crosses 3 times to be summed and 3 times to be handed out.
    assert planned("P", "R", "x=8").floor_seconds == pytest.approx(1e-5 + 6 * 4000 / 4 / 1e9)
    inside = planned("S0", "R", "x=2")
    assert inside.floor_seconds == inside.estimated_seconds == pytest.approx(1e-6 + 2000 / 1e11)
    assert plan_reshard(inside.src, inside.dst).floor_seconds is None
