"""What was not timed never looks better than what was. The timings here are made up."""

import pytest

from placements import parse_layout
from planner import Link, Plan, Topology, plan_reshard
from planner.measure.calibration import Point, fitted_link, with_one_ranks_share
from tests.support.clusters import ENDS, GIB, MIB, loaded, nccl_table, seconds


def run_of(name, latency_us, gb_per_s, nodes=2, per_node=8, powers=range(10, 31, 2)):
    times = {2**power: latency_us + 2**power / gb_per_s / 1e3 for power in powers}
    return nccl_table(name, times, nodes, per_node, gpu="NVIDIA H100 80GB HBM3", year=2025)


def send(topology, to, size):
    src, dst = (parse_layout("R", mesh=f"x=1@{r}", shape=(size,), dtype="int8") for r in (0, to))
    return plan_reshard(src, dst, topology=topology).estimated_seconds


@pytest.mark.parametrize("nodes", [1, 2, 8])
@pytest.mark.filterwarnings("ignore:no run crosses nodes")
def test_no_plan_beats_the_all_reduce_that_was_timed(tmp_path, nodes):
    topology = loaded(tmp_path, run_of("all_reduce", 123, 18, nodes))
    for size in (1024, MIB, GIB):
        src, dst = (
            parse_layout(end, mesh=f"x={8 * nodes}", shape=(size,), dtype="int8") for end in "PR"
        )
        plan = plan_reshard(src, dst, topology=topology)
        assert plan.estimated_seconds == pytest.approx(123e-6 + size / 18e9, rel=0.03)
        assert 123e-6 <= plan.floor_seconds <= plan.estimated_seconds


@pytest.mark.parametrize("timed", ENDS)
def test_every_step_between_nodes_waits_as_long_as_the_timed_one(tmp_path, timed):
    topology = loaded(tmp_path, run_of(timed, 500, 10))
    assert send(topology, 8, 8) > 490e-6
    for name in ENDS:
        assert seconds(topology, name, 2, 64, "x=2@0,8") > 490e-6


def test_an_untimed_kind_follows_the_slowest_timed_one(tmp_path):
    """An all_gather is quick here, and an all_reduce has a slow protocol for small messages."""
    times = {4**n: min(200 + 4**n / 1e3, 2000 + 4**n / 2e4) for n in range(5, 16)}
    reduce = nccl_table("all_reduce", times, 2, 1, gpu="H100")
    topology = loaded(tmp_path, reduce, run_of("all_gather", 30, 100, per_node=1))
    for size, us in times.items():  # two ranks' all_reduce sends the size each way
        assert send(topology, 1, size) > 0.98 * us / 1e6
    assert seconds(topology, "all_gather", 2, 1024) == pytest.approx(30e-6, rel=0.02)


@pytest.mark.parametrize("gpu", ["H100", "L40S"])
def test_one_rank_gets_its_share_of_what_eight_sent(tmp_path, gpu):
    topology = loaded(tmp_path, run_of("all_reduce", 50, 80).replace("H100", gpu))
    assert send(topology, 8, GIB) == pytest.approx(GIB / 10e9, rel=0.02)


def test_an_untimed_network_is_no_better_than_the_node(tmp_path):
    with pytest.warns(UserWarning, match="no run crosses nodes"):
        topology = loaded(tmp_path, run_of("all_gather", 300, 2, nodes=1))
    for size in (8, GIB):
        assert send(topology, 8, size) >= send(topology, 1, size) > 295e-6 + size / 2e9


@pytest.mark.filterwarnings("ignore:.*; run it with")
@pytest.mark.parametrize("name", ENDS)
def test_sizes_that_a_run_left_out(tmp_path, name):
    slow = loaded(tmp_path, run_of(name, 100, 0.1, powers=range(10, 19)))
    assert seconds(slow, name, 16, GIB) == pytest.approx(GIB / 0.1e9, rel=0.1)
    far = loaded(tmp_path, run_of(name, 5000, 10, powers=range(22, 31, 2)))
    assert seconds(far, name, 16, 1024) == pytest.approx(5000e-6, rel=0.1)


@pytest.mark.filterwarnings("ignore:.*; run it with")
def test_a_figure_that_one_run_does_not_show_comes_from_another(tmp_path):
    whole = run_of("all_reduce", 900, 2)
    large = loaded(tmp_path, whole, run_of("all_gather", 900, 2, powers=[28, 30]))
    assert seconds(large, "all_gather", 16, 1024) > 890e-6
    small = loaded(tmp_path, whole, run_of("all_gather", 900, 2, powers=[10, 12]))
    assert seconds(small, "all_gather", 16, GIB) > 0.9 * GIB / 2e9


def test_a_latency_far_under_the_assumed_one_is_fitted(tmp_path):
    noisy = {2**n: (123 + 2**n / 5e3) * (1 + 0.03 * (n % 3 - 1)) for n in range(10, 31)}
    topology = loaded(tmp_path, nccl_table("reduce_scatter", noisy, 16, 8, gpu="H100"))
    assert seconds(topology, "reduce_scatter", 128, 1024) == pytest.approx(123e-6, rel=0.05)


def test_the_least_latency_is_priced_and_stored(tmp_path):
    figures = {"latency_s": 1e-5, "peer_latency_s": 1e-5, "bytes_per_s": 1e18}
    link = Link(**figures, min_latency_s=4e-5, collectives={"all_reduce": Link(**figures)})
    topology = Topology([link])
    found = [seconds(topology, "all_gather", ranks, 64) for ranks in (2, 4, 8)]
    assert found == pytest.approx([4e-5, 4e-5, 7e-5])
    assert seconds(topology, "all_reduce", 2, 64) == pytest.approx(1e-5)
    assert loaded(tmp_path, topology.to_toml()) == topology
    src, dst = (parse_layout(end, mesh="x=2", shape=(8,)) for end in ("S0", "R"))
    assert Plan.from_json(plan_reshard(src, dst, topology=topology).to_json()).topology == topology


def test_what_calibration_does_not_time():
    def timings(latency, rate):
        return Point(0, latency), Point(1e8, latency + 1e8 / rate)

    points = {
        "permute": timings(20e-6, 8e9),
        "all_to_all": timings(80e-6, 8e9),
        "all_gather": timings(50e-6, 8e9),
        "all_reduce": timings(200e-6, 4e9),
    }
    link = fitted_link(points, peers=7)
    (exchange,) = link.protocols("exchange")
    assert exchange.latency_s + 6 * exchange.peer_latency_s == pytest.approx(200e-6)
    assert exchange.bytes_per_s == 4e9
    assert seconds(Topology([link]), "all_gather", 2, 2) == pytest.approx(20e-6, rel=0.01)
    assert with_one_ranks_share(link, timings(20e-6, 3e9), 8).rank_bytes_per_s == 3e9
    assert with_one_ranks_share(link, timings(20e-6, 1e8), 8).rank_bytes_per_s == 1e9
