"""Pairs of one pattern share a search, and what searches keep never changes an answer."""

import itertools
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from placements import ProcessMesh, parse_layout
from planner import Link, Topology, plan_reshard
from planner.search.even import pricing, renaming
from planner.search.even.pair_search import EvenSearch
from planner.search.memory import WeighedCache
from planner.search.request import Request
from planner.search.reshard import cached_plan
from planner.search.router import Router
from tests.planning.test_closed_forms import counted_ticks
from tests.support import checks, problems

H100 = Topology.preset("h100", 4)
ONE_CARD = Topology.two_level(
    4, intra=H100.links[0], inter=Link(latency_s=2e-5, peer_latency_s=1e-6, bytes_per_s=2e10)
)


def forget():
    for cache in (cached_plan, renaming.model_tables, pricing._known):
        cache.cache_clear()


def random_pairs(count, shape):
    rng = random.Random(0)
    for _ in range(count):
        mesh = ProcessMesh.from_shape(rng.choice([(4, 4), (2, 2, 4), (8, 2), (2, 4)]))
        yield [problems.layout(rng, mesh, shape, plain=True, partial=p) for p in (0.25, 0.1)]


@pytest.mark.parametrize("topology", [H100, ONE_CARD])
@pytest.mark.parametrize("shape", [(4096, 1024), (16, 48)])
def test_a_renamed_search_costs_what_its_real_steps_do(topology, shape):
    for src, dst in random_pairs(15, shape):
        search = EvenSearch.between(src, dst, Request(True, topology))
        route = search.best()
        assert search.priced.space.is_model
        real = [step for step in route.steps if not step.is_local]
        assert route.cost == sum(counted_ticks(step, topology) for step in real)
        assert all(s.traffic_bytes == s.routing.busiest() * src.dtype.itemsize for s in real)
        assert search.least_cost <= route.cost


def test_a_path_is_named_back_to_steps_that_move_the_right_data():
    slow = Link(latency_s=1e-9, peer_latency_s=1e-6, bytes_per_s=1e9)
    topology = Topology.two_level(4, intra=Link(latency_s=0, bytes_per_s=1e11), inter=slow)
    for src, dst in random_pairs(6, (16, 16)):
        checks.check_run(plan_reshard(src, dst, topology=topology))


def test_pairs_that_differ_only_in_their_dims_share_an_answer():
    forget()
    first, second = (
        EvenSearch.between(
            *(parse_layout(text, mesh="x=4,y=4", shape=(256,) * 3) for text in texts),
            Request(True, H100),
        )
        for texts in (("S0,S1", "S1,R"), ("S2,S0", "S0,R"))
    )
    assert first.answer() is second.answer()
    assert str(second.best().steps[-1].layout) == "S(0),R"


def test_a_split_factor_of_another_prime_is_not_renamed():
    ends = (parse_layout(t, mesh="x=2,y=4", shape=(96, 64)) for t in ("S(0,factor=3),R", "S0,S1"))
    search = EvenSearch.between(*ends, Request(True, H100))
    assert not search.priced.space.is_model and search.best().cost


def test_plans_are_the_same_alone_in_any_order_and_from_threads():
    pairs = [*random_pairs(12, (4096, 1024)), *random_pairs(3, (4099, 24))]

    def planned(ends, alone=False):
        if alone:
            forget()
        return plan_reshard(*ends, topology=H100).to_json()

    expected = [planned(ends, alone=True) for ends in pairs]
    forget()
    assert [planned(ends) for ends in pairs[::-1]] == expected[::-1]
    forget()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(planned, pairs)) == expected
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("mesh", ["3x3x3", "6x6", "2x2x4"])
def test_a_bound_that_was_kept_is_the_one_that_a_new_search_would_work_out(mesh):
    """Nodes of 8 do not line up with 3x3x3, so its last factor is not like the other two."""
    rng, request = random.Random(0), Request(True, Topology.preset("h100"))
    for _ in range(150):
        texts = [
            ",".join(rng.choice(["R", "S0", "S1", "P"]) for _ in mesh.split("x")) for _ in "ab"
        ]
        ends = [parse_layout(text, mesh=mesh, shape=(6**5, 6**5)) for text in texts]
        search = EvenSearch.between(*ends, request)
        table, start = search.table, search._start
        assert table.remaining[start][0] == search.priced.pricing.bounds.remaining(
            table.goal, start
        )


def test_a_regular_search_finds_the_same_route_alone_and_after_one_with_exchanges():
    rng = random.Random(0)
    for _ in range(6):
        mesh = ProcessMesh.from_shape(rng.choice([(2, 6), (3, 2, 2), (4, 4)]))
        ends = [problems.layout(rng, mesh, (144, 72), plain=True, partial=p) for p in (0.25, 0)]
        for topology in (H100, None):
            forget()
            alone = Router(Request(False, topology)).best(*ends)
            forget()
            (router := Router(Request(True, topology))).best(*ends)
            assert router._regular.best(*ends) == alone


def test_a_weighed_cache_starts_afresh_once_its_tables_have_grown():
    cache = WeighedCache(lambda name: [], len, most=10)
    for name, count in itertools.product("ab", range(5)):
        cache(name).append(count)
    assert len(cache("a")) == len(cache("b")) == 5
    cache("a").append(5)
    assert cache("b") == []
