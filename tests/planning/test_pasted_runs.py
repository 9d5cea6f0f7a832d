"""The output of nccl-tests and nvidia-smi as people paste it gives what the clean output does."""

import json
import re

import pytest

from planner import PlanError
from planner.cost.cluster.nccl_tests import read_timings
from planner.cost.cluster.pasted import bare
from tests.support.clusters import ENDS, PAIRS, loaded, nccl_table, switched

TIMES = {2**16: 60.25, 2**24: 97.5, 2**33: 19148.75}
ROWS = [(size, us / 1e6) for size, us in TIMES.items()]
TIME = "Thu May  7 10:39:20 2020"
TAGS = {
    "mpirun --tag-output": "[1,0]<stdout>:",
    "mpirun --timestamp-output": f"{TIME}<stdout>:",
    "mpirun with both": f"{TIME}[1,0]<stdout>:",
    "Open MPI 5": f"[{TIME}][prterun-n1-100629@1,0]<stdout>: ",
    "a tag shown as HTML": "[1,0]:",
    "mpiexec -l": "[0] ",
}
PREFIXES = TAGS | {
    "srun -l": " 0: ",
    "pdsh": "gpu-1: ",
    "Ray": "\x1b[2m\x1b[36m(RayTrainWorker pid=812, ip=10.0.0.7)\x1b[0m ",
    "SkyPilot": "(head, rank=0, pid=8313) ",
    "torchrun": "[default0]:",
    "kubectl": "[pod/nccl-0/main] 2025-01-01T10:00:00.123456789Z ",
    "containerd": "2025-01-01T10:00:00.1Z stdout F ",
    "docker compose": "\x1b[32mworker-1  |\x1b[m ",
    "ts and mpiexec -l": "Jan 31 13:25:21 [0] ",
    "a quote": "> > ",
    "cat -n": "    12\t",
    "colours with no escape": "[1;32m",
}


def table(name="all_reduce", nodes=2, per_node=4, **form):
    return nccl_table(name, TIMES, nodes, per_node, **form)


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def read(text, gpus=None):
    (run,) = read_timings(bare(text), gpus)
    assert run.rows == ROWS
    return run.per_host


def keeping(text, ranks, mark="...\n"):
    """Put one mark in the place of each stretch of Rank lines that is not kept."""
    text = re.sub(r"# +Rank +(\d+).*\n", lambda it: it[0] if int(it[1]) in ranks else "\0", text)
    return re.sub("\0+", mark, text)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("prefix", PREFIXES.values(), ids=PREFIXES)
def test_what_comes_before_a_line_is_passed_over(tmp_path, prefix):
    assert loaded(tmp_path, f"```text\n{prefixed(prefix, PAIRS)}\n```") == loaded(tmp_path, PAIRS)
    assert read(prefixed(prefix, table())) == (4, 4)
    log = "node-1:77:80 [3] NCCL INFO Connected all rings\n"
    broken = table(row=log.join(["{}", "", "{}", "{}", ""]))
    assert read(prefixed(prefix, keeping(broken, (0, 3, 4)))) == (4, 4)
    assert read(prefixed(prefix, keeping(broken.replace("node-1:", "gpu9:"), (0, 7)))) == (4, 4)


@pytest.mark.parametrize("tag", TAGS.values(), ids=TAGS)
def test_a_tag_before_each_part_of_a_row(tag):
    assert read(prefixed(tag, table(row=tag.join(["{}"] * 3)))) == (4, 4)


def test_colours_inside_lines_and_json_logs(tmp_path):
    text = f"{PAIRS}\n{table()}"
    clean = loaded(tmp_path, text)
    coloured = re.sub(r"Rank|float|node-\d|NV4|busbw", "\x1b[01;31m\x1b[K\\g<0>\x1b[m\x1b[K", text)
    assert loaded(tmp_path, coloured) == clean
    records = [json.dumps({"level": "info", "log": line}) for line in text.splitlines(True)]
    assert loaded(tmp_path, "\n".join(records)) == clean


@pytest.mark.parametrize("name", ENDS)
@pytest.mark.parametrize("mark", ["", "...\n", "#  \u22ee\n", "<snip>\n", "# [56 lines omitted]\n"])
def test_rank_lines_that_are_cut_out(name, mark):
    text = table(name, 16, 4)
    for ranks in ((0, 1, 62, 63), (0, 63), range(5), (60, 61, 62, 63), set(range(64)) - {9}):
        assert read(keeping(text, ranks, mark)) == (4,) * 16


def test_other_ways_to_place_the_ranks():
    assert read(keeping(table(nodes=1, per_node=8), (0, 7))) == (8,)
    assert read(keeping(table(nodes=8, per_node=1), (0, 1, 7))) == (1,) * 8
    assert read(keeping(table(nodes=48, per_node=8), range(9))) == (8,) * 48
    assert read(keeping(table(), range(4)), gpus=4) == (4, 4)

    def dealt(line):
        device, node = divmod(int(line[1]), 4)
        return f"Rank {line[1]} Pid 7 on node-{node} device {device}"

    by_node = re.sub(r"Rank +(\d+).*", dealt, table(nodes=4, per_node=2))
    assert read(keeping(by_node, (0, 1, 6, 7))) == (2,) * 4


def test_a_matrix_settles_the_size_of_a_host(tmp_path):
    matrix, text = switched("NV18", 4), table()
    assert loaded(tmp_path, matrix, keeping(text, range(4))) == loaded(tmp_path, matrix, text)


@pytest.mark.parametrize(
    "text", ["", re.sub(".*(place|busbw).*", "", table())], ids=["empty", "cut"]
)
def test_a_text_with_no_heading_is_refused(tmp_path, text):
    with pytest.raises(PlanError, match="no heading of a table of nccl-tests"):
        loaded(tmp_path, text)


ONE_VISIBLE = re.sub(r"device +\d", "device  0", table(nodes=4))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (keeping(table(), ()), "which say where it ran"),
        (keeping(table(), range(4), ""), "hosts of 4 and of 8 alike"),
        (keeping(table("all_gather"), (0,), ""), "hosts of 1 and of 2 alike"),
        (keeping(ONE_VISIBLE, (0, 1, 14, 15)), "hosts of 2 and of 4 alike"),
        (keeping(table(nodes=3), (0, 1, 10), "").replace("device  2", "device  5"), "no equal"),
        (keeping(nccl_table("all_reduce", {8: 60.0}, 4), range(8)), "how many more"),
    ],
    ids=["none", "one host", "one rank", "one GPU visible", "unequal", "small messages"],
)
def test_ranks_are_never_guessed(text, words):
    with pytest.raises(PlanError, match=f"lacks some of the '#  Rank' lines.*{words}"):
        read_timings(text)
