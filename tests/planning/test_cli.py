import csv
import io
import json
import shlex
import subprocess
import sys

import pytest

from placements import parse_layout
from planner import Plan, plan_reshard
from planner.cli import command_names, run

PLAN = "plan --mesh x=2,y=4 --shape 64,64 --src 'S(0),P(sum)' --dst '[None, (y, x)]'"


@pytest.fixture
def reshard(capsys):
    return lambda line: (run(shlex.split(line)), *capsys.readouterr())


def test_text(reshard):
    status, out, _ = reshard(PLAN.replace("64,64", "4096x4096"))
    assert status == 0
    assert out.splitlines()[:9] == [
        "float32[4096, 4096] (64 MiB) on mesh x=2,y=4",
        "from  S(0),P(sum)",
        "to    [None, (y, x)]",
        "",
        "#  step            over  layout after    local      traffic",
        "1  reduce_scatter  y     S(0),S(1)       2048x1024   24 MiB",
        "2  all_to_all      x     [None, (y, x)]  4096x512     4 MiB",
        "",
        "traffic        28 MiB a rank (no plan can do with less)",
    ]
    assert "replicating first would move 80 MiB (2.9x)" in out


def test_json_is_a_plan_whatever_else_was_asked_for(reshard):
    extras = "--topology h100:4 --max-scratch 4KiB --compare --alternatives 2 --verify"
    status, out, _ = reshard(f"{PLAN} --format JSON {extras}")
    table, plan = json.loads(out), Plan.from_json(out)
    assert status == 0 and table["verified"]["ok"] and len(table["alternatives"]) == 2
    assert table["estimated_seconds"] == plan.estimated_seconds > 0
    assert table["scratch_bytes"] <= 4096
    assert table["baselines"]["replicate_then_slice"]["traffic_bytes"] == 64 * 64 * 5


def test_times_are_labelled_as_estimates(reshard):
    out = reshard(f"{PLAN} --topology h100 --compare --alternatives 1")[1]
    assert "estimated time" in out and "est. time" in out and "Paddle's n-d rule" in out


@pytest.mark.parametrize(
    "problem",
    [
        "--mesh p=32 --shape 6505535,363,7,7 --src S1 --dst S0",
        "--mesh x=2,y=2 --shape 4000001,1000003 --src '_S(0,2),S0' --dst S1,P --max-scratch 1GiB",
        "--mesh x=2,y=2 --shape 1000000,1000000 --dtype bf16 --src 'P(avg),S1' --dst S0,R",
    ],
)
def test_verify_shrinks_a_large_tensor_and_says_so(reshard, problem):
    status, out, _ = reshard(f"plan {problem} --verify")
    assert status == 0 and "verified on the emulator with a smaller tensor" in out


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--dst 'S(2),R'", "--dst 'S(2),R': Shard(2) needs a tensor of at least 3 dims"),
        ("--mesh x=2,x=2", "'x' is used twice"),
        ("--mesh x=2,y=2@0,1,1,2", "rank 1 is repeated"),
        ("--shape 8,a", "--shape '8,a'"),
        ("--dtype float33", "unknown dtype"),
        ("--topology v100", "the presets are"),
        ("--max-scratch 1", "the least that can is"),
        ("--ops some", "'any', 'regular'"),
        ("--frobnicate", "--frobnicate"),
        ("--dst-mesh z=32 --dst S0 --ops regular", 'ops="any"'),
    ],
)
def test_bad_input_is_one_line_and_status_2(reshard, extra, message):
    status, out, err = reshard(f"{PLAN} {extra}")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("error: ") and message in err


def test_table(reshard):
    line = "table --mesh x=2,y=2 --shape 8,8"
    rows = list(csv.DictReader(io.StringIO(reshard(f"{line} --format csv")[1])))
    pairs = json.loads(reshard(f"{line} --format json")[1])["pairs"]
    assert len(rows) == len(pairs) == 16 * 16
    for row, entry in zip(rows, pairs):
        ends = (parse_layout(row[end], mesh="x=2,y=2", shape=(8, 8)) for end in ("src", "dst"))
        assert (
            int(row["traffic_bytes"]) == entry["traffic_bytes"] == plan_reshard(*ends).traffic_bytes
        )
    assert reshard("table --mesh x=4 --shape 8")[1].splitlines()[-1].split() == (
        ["P(sum)", "48", "B", "24", "B", "0"]
    )


@pytest.mark.parametrize("name", command_names())
def test_help_has_an_example(reshard, name):
    status, out, _ = reshard(f"{name} --help")
    assert status == 0 and f"reshard {name} " in out.partition("Example")[2]


def test_a_plain_plan_loads_nothing_heavy():
    script = (
        f"import sys; from planner.cli import run; assert run({shlex.split(PLAN)}) == 0\n"
        "assert not {'networkx', 'mpi4py', 'torch', 'ml_dtypes', 'tqdm'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_a_huge_mesh_is_not_compared_with_a_baseline_unasked(capsys):
    for ranks, compared in ((1021, True), (4194301, False)):
        pair = f"--mesh x={ranks} --shape {ranks},{ranks} --src S0 --dst S1"
        assert run(["plan", *pair.split()]) == 0
        assert ("replicating first" in capsys.readouterr().out) == compared


def test_help_puts_every_command_under_a_job(reshard):
    out = reshard("--help")[1]
    assert "Convert a checkpoint:" in out and "Other commands" not in out
    assert all(f"\n  {name} " in out for name in command_names())
