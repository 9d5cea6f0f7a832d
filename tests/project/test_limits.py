"""Past a limit the answer is a quick refusal. Each command runs with its memory and CPU capped."""

import json
import os
import resource
import signal
import subprocess
import sys

import pytest

from tests.support.data import ROOT

RESHARD = [sys.executable, "-m", "planner"]
PLAN = ["plan", "--shape", "4096,4096", "--src", "S0", "--dst", "S1"]


def capped(command, seconds=10):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))

    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    return subprocess.run(command, preexec_fn=cap, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--mesh", "x=1000000000000"], "past the limit"),
        (["--mesh", f"x={2**61 - 1}"], "past the limit"),
        (["--mesh", "x=2@0-99999999999"], "past the limit"),
        (["--mesh", "x=2", "--src", "[" * 50_000], "nested past the limit"),
        (["--mesh", "x=2", "--src", "S(0,factor=999999999999)"], "past the limit"),
        (["--mesh", "x=2", "--shape", "9" * 5000], "--shape"),
        (["--mesh", "x=2", "--topology", "/dev/zero"], "past the limit"),
        (["--mesh", "x=4096", "--verify"], "too large to emulate"),
        (["--mesh", "x=700", "--shape", "700,700", "--verify"], "too large to emulate"),
        (
            ["--mesh", "x=4", "--shape", "1048576,4", "--src", "S(0,factor=262144)", "--verify"],
            "split factors",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(arguments, message):
    done = capped([*RESHARD, *PLAN, *arguments])
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert message in done.stderr and len(done.stderr) < 400


@pytest.mark.parametrize(
    "arguments",
    [
        ["--mesh", "x=1048573"],
        ["--mesh", "8x8x8x8x4x4x4x4", "--shape", "x".join(["4096"] * 2 + ["2"] * 30)],
    ],
    ids=["a prime near 2**20", "2**20 ranks on 8 axes, 32 dims"],
)
def test_what_users_bring_is_within_the_limits(arguments):
    done = capped([*RESHARD, *PLAN, *arguments], seconds=60)
    assert done.returncode == 0 and "all_to_all" in done.stdout, done.stderr


def test_a_huge_split_factor_on_a_short_dim_is_planned_at_once():
    arguments = ["--mesh", "x=4", "--src", "S(0,factor=4000000)", "--dst", "R"]
    done = capped([*RESHARD, *PLAN, *arguments], seconds=5)
    assert "all_gather" in done.stdout and "48 MiB a rank" in done.stdout, done.stderr


def test_a_plan_that_claims_too_many_ranks_and_an_emulation_too_large_for_memory():
    table = json.loads((ROOT / "tests/data/formats/plan-v1-regular.json").read_text())
    table["src"]["mesh"] = f"x={2**30},y={2**30}"
    script = f"""
import numpy as np
from placements import parse_layout
from planner import Plan, PlanError, plan_reshard
from planner.backends import Emulator
src, dst = (parse_layout(text, mesh="x=256", shape=(2**26,)) for text in ("S0", "R"))
shards = dict.fromkeys(range(256), np.zeros(2**18, np.float32))
for attempt in (
    lambda: Plan.from_json({json.dumps(table)!r}),
    lambda: Emulator().run(plan_reshard(src, dst), shards),
):
    try:
        attempt()
    except PlanError as error:
        print(error)
"""
    first, second = capped([sys.executable, "-c", script]).stdout.splitlines()
    assert "past the limit" in first and "needs at least 64 GiB" in second


@pytest.mark.parametrize(("how", "status"), [("interrupt", 130), ("close", 141)])
def test_ctrl_c_and_a_closed_pipe_end_quietly(how, status):
    command = [*RESHARD, "table", "--mesh", "2x2x2x2", "--shape", "16,16,16", "--format", "csv"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        if how == "interrupt":
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", status)
