import pytest

from planner import PlanError
from planner.measure.calibration import Point, fitted_link, ranks_in_a_node


@pytest.mark.parametrize(("hosts", "size"), [("aaaa", 4), ("aabb", 2), ("abc", 1), ("aaab", 3)])
def test_nodes_follow_from_host_names(hosts, size):
    assert ranks_in_a_node(hosts) == size


@pytest.mark.parametrize("hosts", ["abab", "abb", "aabcc", "aabbaa"])
def test_ranks_that_no_topology_describes_are_refused(hosts):
    with pytest.raises(PlanError, match="--ranks-per-node"):
        ranks_in_a_node(hosts)


def test_the_fit_finds_the_constants_that_made_the_timings():
    rates = {"permute": 4e9, "all_to_all": 2e9, "reduce_scatter": 1e9, "all_reduce": 5e8}
    points = {}
    for kind, rate in rates.items():
        waiting = 1e-5 + (0 if kind == "permute" else 6 * 2e-6)
        points[kind] = tuple(Point(size, waiting + size / rate) for size in (0, 1e7))
    link = fitted_link(points, peers=7)
    assert (link.latency_s, link.peer_latency_s, link.bytes_per_s) == (1e-5, 2e-6, 5e8)
    assert {kind: own.bytes_per_s for kind, own in link.collectives} == rates
