"""Rings, trees and the limit for each rank, and clusters described by their own tools' output."""

import pytest

from placements import parse_layout
from planner import Link, Plan, PlanError, Topology, plan_reshard
from planner.cli import run
from tests.support.clusters import (
    ENDS,
    GIB,
    MIB,
    PAIRS,
    linked,
    loaded,
    matrix,
    nccl_output,
    nccl_table,
    seconds,
    switched,
    true_seconds,
)

FAST = Link(latency_s=0, bytes_per_s=1e18)


def network(algorithm, kind, **limit):
    own = Link(latency_s=1e-4, peer_latency_s=1e-5, bytes_per_s=1e9, algorithm=algorithm)
    inter = Link(latency_s=1, bytes_per_s=1, collectives={kind: own}, **limit)
    return Topology.two_level(4, intra=FAST, inter=inter)


def test_a_ring_leaves_each_node_once_and_waits_for_every_hop():
    direct, ring = (network(algorithm, "all_gather") for algorithm in ("direct", "ring"))
    assert seconds(direct, "all_gather", 8, 8 * MIB) == pytest.approx(16e-5 + 16 * MIB / 1e9)
    assert seconds(ring, "all_gather", 8, 8 * MIB) == pytest.approx(16e-5 + 7 * MIB / 1e9)
    # On x=4,y=2 a node has two members each of two groups, whose rings share its link.
    both = seconds(ring, "all_gather", 4, 4 * MIB, "x=4,y=2", ",R")
    assert both == pytest.approx(12e-5 + 2 * 3 * MIB / 1e9)
    limited = network("ring", "all_gather", rank_bytes_per_s=1e8)
    assert seconds(limited, "all_gather", 8, 8 * MIB) == pytest.approx(16e-5 + 7 * MIB / 4 / 1e8)


def test_a_tree_waits_for_the_logarithm_of_the_nodes():
    found = seconds(network("tree", "all_reduce"), "all_reduce", 64, 64 * MIB)
    assert found == pytest.approx(1e-4 + 3e-5 + 2 * 15 / 16 * 64 * MIB / 1e9)


def test_the_fastest_protocol_applies():
    eager, bulk = Link(latency_s=1e-6, bytes_per_s=1e6), Link(latency_s=1e-3, bytes_per_s=1e9)
    topology = Topology(
        [Link(latency_s=1, bytes_per_s=1, collectives={"all_gather": [eager, bulk]})]
    )
    assert seconds(topology, "all_gather", 2, 20) == pytest.approx(1e-6 + 10 / 1e6)
    assert seconds(topology, "all_gather", 2, 2 * GIB) == pytest.approx(1e-3 + GIB / 1e9)


@pytest.mark.parametrize("name", ["a100", "h100", "h200", "b200"])
def test_one_gpu_has_one_card(name):
    def send(to):
        src, dst = (parse_layout("R", mesh=f"x=1@{r}", shape=(GIB,), dtype="int8") for r in (0, to))
        return plan_reshard(src, dst, topology=Topology.preset(name)).estimated_seconds

    assert send(8) == pytest.approx(GIB / (25e9 if name == "a100" else 50e9), rel=0.01)
    assert send(8) > 4 * send(1)


def test_the_new_figures_survive_a_file_and_a_stored_plan(tmp_path):
    preset = Topology.preset("h100")
    (tmp_path / "t.toml").write_text(preset.to_toml())
    assert Topology.load(tmp_path / "t.toml") == preset
    src, dst = (parse_layout(text, mesh="x=16", shape=(4096,)) for text in "PR")
    plan = plan_reshard(src, dst, topology=preset)
    assert Plan.from_json(plan.to_json()).estimated_seconds == plan.estimated_seconds


@pytest.mark.parametrize(
    ("inner", "outer", "words"),
    [
        ("rank_bytes_per_s = 5", "", "one rank's own link"),
        ("", 'all_to_all = { algorithm = "ring" }', "a ring can carry"),
        ("", 'all_gather = [{ algorithm = "star" }]', "direct, ring or tree"),
        ("", "all_gather = []", "must be a table"),
        ("", "rank_bytes_per_s = 0", "rank_bytes_per_s must be from"),
    ],
)
def test_bad_figures_are_refused(tmp_path, inner, outer, words):
    level = "[[level]]\nlatency_s = 1\nbytes_per_s = 9\n"
    (tmp_path / "t.toml").write_text(f"{level}ranks = 2\n{inner}\n{level}{outer}\n")
    with pytest.raises(PlanError, match=words):
        Topology.load(tmp_path / "t.toml")


def test_a_switched_node_with_a_card_for_each_gpu_is_the_preset(tmp_path):
    cards = [f"mlx5_{index}" for index in range(10)]
    for name, links, gap in (("h100", "NV18", "\t"), ("a100", "NV12", "   ")):
        found = loaded(tmp_path, switched(links, cards=cards).replace("\t", gap))
        preset = Topology.preset(name)  # it also has a rate of arithmetic, which the matrix lacks
        assert (found.links, found.units) == (preset.links, preset.units)


def test_nvlink_in_pairs_is_a_level_of_its_own(tmp_path):
    topology = loaded(tmp_path, PAIRS)
    assert topology.units == (2, 4)
    times = [seconds(topology, "all_gather", 2, GIB, f"x=2@0,{other}") for other in (1, 2, 4)]
    assert 2 * times[0] < times[1] <= times[2]


def test_pairs_that_are_not_neighbours_are_renumbered_only_as_the_job_does(tmp_path):
    crossed = matrix("X SYS NV4 SYS", "SYS X SYS NV4", "NV4 SYS X SYS", "SYS NV4 SYS X")
    with pytest.warns(UserWarning, match="PCIe alone.*CUDA_VISIBLE_DEVICES=0,2,1,3, and put that"):
        assert loaded(tmp_path, crossed).links[0].bytes_per_s == 20e9
    job = "CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=0,2,1,3"
    assert loaded(tmp_path, f"{job}\n{crossed}") == loaded(tmp_path, PAIRS)
    with pytest.raises(PlanError, match="two orders"):
        loaded(tmp_path, f"{job}\n{crossed}\nCUDA_VISIBLE_DEVICES=0,1,2,3")


def test_a_node_without_nvlink_is_cut_by_socket(tmp_path):
    text = matrix("X PIX SYS SYS", "PIX X SYS SYS", "SYS SYS X PHB", "SYS SYS PHB X", cards=())
    assert loaded(tmp_path, text).units == (2, 4)
    assert loaded(tmp_path, matrix("X")).units == (1,)


@pytest.mark.parametrize("named", [True, False])
def test_timings_predict_a_size_of_cluster_that_was_not_timed(tmp_path, named):
    names = ["all_gather", "all_reduce", "alltoall"]
    texts = [nccl_output(name, nodes, named=named) for name in names for nodes in (1, 2, 8)]
    topology = loaded(tmp_path, *texts)
    assert topology == loaded(tmp_path, "".join(texts))
    for name in ENDS:
        for nodes, size in ((1, 4096), (1, GIB), (4, 4096), (4, 16 * MIB), (32, 4096), (32, GIB)):
            expected = true_seconds(name, nodes, size)
            assert seconds(topology, name, 4 * nodes, size) == pytest.approx(expected, rel=0.25)


def test_a_run_that_beats_an_assumed_inner_link_raises_it(tmp_path):
    """The run reaches 30 GB/s across nodes, and the PCIe that is assumed inside them only 20."""
    topology = loaded(tmp_path, nccl_output("all_reduce", 2))
    expected = true_seconds("all_reduce", 2, GIB)
    assert seconds(topology, "all_reduce", 8, GIB) == pytest.approx(expected, rel=0.02)


def test_a_run_with_one_gpu_a_node_measures_one_card(tmp_path):
    eight_cards = switched("NV18", cards=[f"NIC{n}" for n in range(8)])
    run_of_two = nccl_table("all_gather", {4**n: 80 + 4**n / 3e4 for n in range(3, 16)}, 2, 1)
    with pytest.warns(UserWarning, match="more than 1 of a node's 8 GPUs"):
        between = loaded(tmp_path, eight_cards, run_of_two).links[1]
    # Each of two ranks sends half of the size, and the whole size goes at 30 GB/s.
    assert between.rank_bytes_per_s == pytest.approx(1.5e10, rel=0.1)
    assert between.bytes_per_s > 7 * between.rank_bytes_per_s
    # With no matrix, nothing shows that the node has other cards.
    between = loaded(tmp_path, nccl_output("all_gather", 1), run_of_two).links[1]
    assert between.bytes_per_s == pytest.approx(1.5e10, rel=0.1)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (nccl_output("all_gather", 1), "no run crosses nodes"),
        ("\n".join(nccl_output("all_gather", 2).splitlines()[:21]), "bandwidth is assumed"),
        (matrix("X NV4 SYS", "NV4 X SYS", "SYS SYS X"), "PCIe alone"),
    ],
    ids=["one node", "cut short", "one pair"],
)
def test_what_stays_assumed_is_said(tmp_path, text, words):
    with pytest.warns(UserWarning, match=words):
        loaded(tmp_path, text)


@pytest.mark.parametrize(
    ("groups", "link", "units", "words"),
    [
        ("aaaaaabb", "NODE", (2, 8), "sockets .* taken to be in groups of 2"),
        ("aaab", "PIX", (4,), "sockets .* all are taken to be on one"),
        ("abab", "PHB", (4,), "sockets .* all are taken to be on one"),
        ("aaaabb", "NV4", (2, 6), "NVLink .* only groups of 2"),
    ],
)
def test_unequal_groups_are_made_equal_aloud(tmp_path, groups, link, units, words):
    text = linked(len(groups), lambda a, b: link if groups[a] == groups[b] else "SYS")
    with pytest.warns(UserWarning, match=words):
        assert loaded(tmp_path, text).units == units


@pytest.mark.filterwarnings("ignore:no run crosses nodes")
def test_the_command_joins_a_matrix_and_timings(tmp_path, capsys):
    (tmp_path / "topo.txt").write_text(PAIRS)
    (tmp_path / "run.log").write_text(nccl_output("all_gather", 1))
    files = [str(tmp_path / name) for name in ("topo.txt", "run.log")]
    assert run(["topology", *files, "-o", str(tmp_path / "t.toml")]) == 0
    topology = Topology.load(tmp_path / "t.toml")
    assert topology.units == (2, 4)
    assert seconds(topology, "all_gather", 4, 4096) == pytest.approx(9e-6, rel=0.1)
    assert run(["topology", *files, "-o", files[0]]) == 2
    assert (tmp_path / "topo.txt").read_text() == PAIRS


@pytest.mark.parametrize(
    ("texts", "words"),
    [
        ([PAIRS.replace("GPU3\tSYS", "GPU3\tPIX")], "the matrix is damaged"),
        (["\n".join(PAIRS.splitlines()[:4])], "GPU3 is missing"),
        ([PAIRS, switched("NV12")], "two different rows"),
        ([nccl_output("all_gather", 1, named=False, checked=False)], "could be of"),
        ([nccl_output("all_reduce", 2).replace("node-1", "node-0")], "several nodes have that"),
        ([nccl_output("all_reduce", 2).replace("3 Group  0", "3 Group  1")], "NCCL_TESTS_SPLIT"),
        ([nccl_output("broadcast", 2)], "there is no table"),
        ([matrix("X NV4", "NV4 X"), nccl_output("all_reduce", 2)], "same kind of machine"),
        ([PAIRS, Topology.preset("h100").to_toml()], "only those can be read together"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_output_is_refused(tmp_path, texts, words):
    with pytest.raises(PlanError, match=words):
        loaded(tmp_path, *texts)
