"""The forms that nccl-tests and nvidia-smi print on real machines.

The tests write all the text. The times and the links between GPUs are figures that others
measured and published, at the address above each.
"""

import re

import pytest

from planner import PlanError
from tests.support.clusters import GIB, MIB, linked, loaded, nccl_table, seconds, switched

# Microseconds for each size, on two nodes of four A100s of Argonne's Polaris:
# https://github.com/argonne-lcf/alcf-nccl-tests/tree/1922bfd67aaeb297d588abb518fd701a9c70ce7f/results_polaris/nccl_2_21/n2.g4.2024-04-29-19-08-14
GATHER_US = {0: 0.25, 4096: 66.95, 65536: 113.9, MIB: 248.0, 64 * MIB: 1777.2, GIB: 25755}
ALLTOALL_US = {0: 29.48, 4096: 60.76, 65536: 71.11, MIB: 169.9, 64 * MIB: 6957.3, GIB: 110914}
# On two nodes of eight H100s, AWS p5:
# https://github.com/KeitaW/p5-nccl-test-2024-07-19/blob/eadc0a6ba26c7733fcf83da6624ac3c413355da3/nccl-test-output.log
REDUCE_US = {
    1024: 65.74,
    MIB: 138.1,
    4 * MIB: 170.0,
    64 * MIB: 600.4,
    GIB: 4575.2,
    4 * GIB: 17232,
    16 * GIB: 66023,
}
# On two nodes of one A40: https://github.com/NVIDIA/nccl-tests/issues/214
SENDRECV_US = {256: 34.24, 4096: 30.74}
# On two nodes of one GB10: https://github.com/NVIDIA/dgx-spark-playbooks/pull/103
GB10_US = {8192: 35.15, 16384: 31.67, 32768: 39.56, 65536: 67.93}
# On one node of two RTX 2080 Tis: https://github.com/tensorflow/tensorflow/issues/40027
RTX_US = {8: 7.18, 32: 7.28}

TAG = "[1,0]<stdout>:"
LOG = "node-1:77:80 [3] NCCL INFO Connected all rings in /opt/all_reduce_perf\n"


def alltoall(gpu="NVIDIA A100-SXM4-40GB", **form):
    return nccl_table("alltoall", ALLTOALL_US, gpu=gpu, **form)


def tagged_all_reduce(microseconds):
    """Open MPI tags each line, and each part of a row. NCCL's log is above the table and below."""
    row = TAG.join(["{}"] * 3)
    text = nccl_table("all_reduce", microseconds, 2, 8, gpu="NVIDIA H100 80GB HBM3", row=row)
    text = re.sub(r"(?=# +out-of-place)", LOG, text) + LOG
    return "".join(TAG + line for line in text.splitlines(keepends=True))


GATHER = nccl_table("all_gather", GATHER_US, gpu="NVIDIA A100-SXM4-40GB")
ALLTOALL, TAGGED = alltoall(), tagged_all_reduce(REDUCE_US)
SENDRECV = nccl_table("sendrecv", SENDRECV_US, 2, 1, gpu="NVIDIA A40")
GB10 = nccl_table("all_reduce", GB10_US, 2, 1, gpu="NVIDIA GB10", year=2025)
RTX = nccl_table("all_reduce", RTX_US, 1, 2, gpu="GeForce RTX 2080 Ti", year=2020)


def pasted(text):
    """A copy from a terminal has spaces for tabs, and no underline."""
    return re.sub(r"\x1b\[\dm", "", text).expandtabs()


def nics(count, name="NIC"):
    return [f"{name}{index}" for index in range(count)]


def dgx_h100():
    """A terminal dropped the tab at its right edge, which joins two cells of some rows."""
    text = switched("NV18", cards=nics(12), near=lambda g, c: "NODE" if g // 4 == c // 6 else "SYS")
    return re.sub(r"^((?:[^\t\n]*\t){17}(?:NIC8|NODE))\t", r"\1", text, flags=re.MULTILINE)


def dgx1_link(a, b):
    pair = f"{a}{b}"
    if pair in ("03", "04", "12", "15", "23", "47", "56", "67"):
        return "NV2"
    return "NV1" if a // 4 == b // 4 or pair in ("26", "37") else "SYS"


PEER_ACCESS = " \tGPU0\tGPU1\t\n" + "".join(
    f" GPU{a}\t" + "".join("X\t" if a == b else "OK\t" for b in range(2)) + "\n" for a in range(2)
)
MATRICES = {
    # https://github.com/vllm-project/vllm/issues/13855
    "dgx-h100": dgx_h100(),
    # Four H100s with no switch: https://github.com/NVIDIA/nccl/issues/1617
    "h100-4": pasted(switched("NV6", 4, cards=nics(4))),
    # https://github.com/rapidsai/ucx-py/blob/116f978a70b54234271e359b04e6028d6bc6c5c1/docs/source/ucx-debug.rst
    "dgx1-v100": pasted(linked(8, dgx1_link, cards=nics(4, "mlx5_"), numa=False)),
    # https://github.com/vllm-project/vllm/issues/29070
    "a30-pairs": pasted(linked(4, lambda a, b: "NV4" if a // 2 == b // 2 else "SYS")),
    # The output of topo -p2p follows: https://github.com/noonghunna/club-3090/issues/922
    "3090-p2p": f"{switched('PHB', 2, cards=())}\n\n{PEER_ACCESS}",
}


@pytest.mark.parametrize(
    ("text", "name", "ranks", "microseconds"),
    [
        (GATHER, "all_gather", 8, GATHER_US),
        (ALLTOALL, "alltoall", 8, ALLTOALL_US),
        (TAGGED, "all_reduce", 16, REDUCE_US),
    ],
    ids=["all_gather", "alltoall", "all_reduce"],
)
def test_estimates_are_near_the_table(tmp_path, text, name, ranks, microseconds):
    topology = loaded(tmp_path, text)
    assert topology.units == (ranks // 2,)
    for size in filter(None, microseconds):
        found = seconds(topology, name, ranks, size) * 1e6
        assert found == pytest.approx(microseconds[size], rel=0.15)


@pytest.mark.filterwarnings("error")
def test_an_all_reduce_on_two_nodes_does_not_overstate_the_network(tmp_path):
    """These nodes' cards carry 400 GB/s. A ring would need 488 for 16 GiB, and a tree 260."""
    assert loaded(tmp_path, TAGGED).links[1].bytes_per_s == pytest.approx(260e9, rel=0.03)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("nodes", "per_node"), [(4, 8), (2, 1)])
def test_other_all_reduces_do_not_overstate_it_or_warn(tmp_path, nodes, per_node):
    """These times are made up: a ring, at 45 GB/s for each card."""
    ranks, rate = nodes * per_node, 45e9 * per_node
    sizes = [4**power for power in range(5, 18)]
    times = {size: 60 + size * 2 * (ranks - 1) / ranks / rate * 1e6 for size in sizes}
    topology = loaded(tmp_path, nccl_table("all_reduce", times, nodes, per_node, gpu="H100"))
    assert topology.links[1].bytes_per_s < 1.02 * rate
    assert seconds(topology, "all_reduce", ranks, GIB) * 1e6 == pytest.approx(times[GIB], rel=0.02)


FORMS = {
    "tags": alltoall(row=f"{TAG}{{}}" * 3),
    "log inside rows": alltoall(row=LOG.join(["{}", "", "{}", "{}", ""])),
    "timestamps": alltoall(row="{}{}{}  2025-11-03 10:00:00"),
    "MPICH": re.sub("^", "[0] ", ALLTOALL, flags=re.MULTILINE),
    "Markdown": ALLTOALL.replace("\n#", "\n"),
    "another run's name": f"$ ls build/all_reduce_perf\n{ALLTOALL}",
    "after a failed run": TAGGED[: TAGGED.index("out-of-place")] + "\n" + ALLTOALL,
    "no checks": f"$ mpirun alltoall_perf -c 0\n{alltoall(checked=False)}",
}


@pytest.mark.parametrize("form", FORMS)
def test_the_same_run_in_another_form(tmp_path, form):
    topology = loaded(tmp_path, FORMS[form])
    assert topology.units == (4,)
    # Each node sends the other half of four buffers: 2 GiB in 110.9 ms.
    assert topology.links[1].bytes_per_s == pytest.approx(2 * GIB / 0.110914, rel=0.03)
    assert seconds(topology, "alltoall", 8, MIB) == pytest.approx(169.9e-6, rel=0.1)


def test_a_sendrecv_is_not_taken_for_an_all_reduce(tmp_path):
    with pytest.raises(PlanError, match="only a run of sendrecv"):
        loaded(tmp_path, SENDRECV)
    with pytest.raises(PlanError, match="all_reduce_perf or of sendrecv_perf"):
        loaded(tmp_path, nccl_table("sendrecv", SENDRECV_US, 2, 1, checked=False))
    with pytest.warns(UserWarning, match="left out of the fit: a run of sendrecv"):
        assert loaded(tmp_path, SENDRECV, ALLTOALL) == loaded(tmp_path, ALLTOALL)


@pytest.mark.filterwarnings("ignore:no run crosses nodes")
def test_times_that_stay_level_leave_the_bandwidth_assumed(tmp_path):
    with pytest.warns(UserWarning, match="bandwidth is assumed"):
        topology = loaded(tmp_path, RTX)
    assert seconds(topology, "all_reduce", 2, 32) == pytest.approx(7.28e-6, rel=0.1)
    assert seconds(topology, "all_reduce", 2, GIB) == pytest.approx(GIB / 20e9, rel=0.02)


def test_small_messages_whose_times_rise_bound_the_bandwidth(tmp_path):
    """The last 48 KiB took 36 us more, which is 1.36 GB/s."""
    with pytest.warns(UserWarning, match="bandwidth may be too low"):
        topology = loaded(tmp_path, GB10)
    assert seconds(topology, "all_reduce", 2, 65536) == pytest.approx(67.93e-6, rel=0.15)
    assert seconds(topology, "all_reduce", 2, GIB) == pytest.approx(GIB / 1.36e9, rel=0.1)


def test_large_messages_leave_the_latency_assumed(tmp_path):
    large = tagged_all_reduce({size: us for size, us in REDUCE_US.items() if size >= GIB})
    with pytest.warns(UserWarning, match="starts at 1,073,741,824 bytes"):
        topology = loaded(tmp_path, large)
    assert seconds(topology, "all_reduce", 16, 4 * GIB) == pytest.approx(17232e-6, rel=0.05)
    assert seconds(topology, "all_reduce", 16, 1024) == pytest.approx(65.74e-6, rel=0.5)


def test_a_damaged_row_is_left_out_aloud(tmp_path):
    with pytest.warns(UserWarning, match="1 of a table's 6 rows"):
        topology = loaded(tmp_path, ALLTOALL[: ALLTOALL.index("110914") + 3])
    assert seconds(topology, "alltoall", 8, GIB) == pytest.approx(0.110914, rel=0.03)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (re.sub(r"Rank  (\d)", lambda rank: f"Rank  {int(rank[1]) % 4}", GATHER), "MPI=1"),
        (GATHER.replace("   time", "cputime"), "without -C 1"),
        (GATHER.replace("#wrong", "res"), "times in ms"),
        (PEER_ACCESS, "not of -p2p"),
    ],
    ids=["no MPI", "CPU time", "2018", "peer access"],
)
def test_output_that_measures_something_else_is_refused(tmp_path, text, words):
    with pytest.raises(PlanError, match=words):
        loaded(tmp_path, text)


@pytest.mark.parametrize("gpu", ["A100-PCIE-40GB", "H200 NVL", "RTX A1000"])
def test_a_card_in_a_slot_does_not_get_the_nvlink_of_a_preset(tmp_path, gpu):
    topology = loaded(tmp_path, alltoall(f"NVIDIA {gpu}"))
    assert topology.links[0].bytes_per_s == 20e9


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "units", "gb_per_s"),
    [  # The A100 preset has 140 GB/s on 12 NVLinks, and the H100's 242 on 18.
        ("dgx-h100", (8,), [242, 8 * 50]),
        ("h100-4", (4,), [242, 4 * 50]),
        ("dgx1-v100", (4, 8), [140 * 4 / 12, 140 * 6 / 12, 4 * 25]),
        ("a30-pairs", (2, 4), [140 * 4 / 12, 20, 25]),
        ("3090-p2p", (2,), [20, 12.5]),
    ],
)
def test_a_matrix_gives_the_levels(tmp_path, name, units, gb_per_s):
    topology = loaded(tmp_path, MATRICES[name])
    assert loaded(tmp_path, MATRICES[name].replace(" ", "\xa0")) == topology
    assert topology.units == units
    assert [link.bytes_per_s / 1e9 for link in topology.links] == pytest.approx(gb_per_s, rel=0.01)


def test_half_of_a_switched_node_has_the_nvlinks_of_the_whole(tmp_path):
    """An A800 has 8 NVLinks to a switch, and not 8 to each of the others."""
    inside = loaded(tmp_path, switched("NV8", 4)).links[0]
    assert inside.bytes_per_s == pytest.approx(140e9 * 8 / 12, rel=0.01)
