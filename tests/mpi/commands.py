"""On 4 ranks, as cases of guards.py: `reshard run` and `reshard calibrate`."""

import contextlib
import io
import json
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from planner import Topology, cli
from planner.backends.numpy_arrays import NumpyArrays
from planner.measure.pattern import Pattern
from tests.mpi.common import RANK, WORLD, plan_of


def the_check_of_reshard_run_finds_damage(mpi):
    for src, dst, dtype in (
        ("S0,P", "R,S1", "bfloat16"),
        ("P(max),P(avg)", "_S(1,2),R", "float32"),
        ("S0,S1", "P,P", "uint8"),
        ("P(all),S0", "R,P(any)", "bool"),
    ):
        plan = plan_of(src, dst, "x=2,y=2", shape=(7, 10), dtype=dtype)
        pattern = Pattern(plan)
        result = mpi.run(plan, pattern.shard(RANK))
        assert pattern.fault(WORLD, result) is None
        if RANK == 3:
            result[...] = ~result if dtype == "bool" else np.roll(result, 1)
        assert "differ" in pattern.fault(WORLD, result)


def reshard(line):
    """Return a command's status, which all ranks must share, and all that any of them printed."""
    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
        status = cli.run(line.split())
    statuses, texts = zip(*WORLD.allgather((status, text.getvalue())))
    assert len(set(statuses)) == 1 and not any(texts[1:]), (statuses, texts)
    return status, texts[0]


def the_commands_run_check_and_refuse(_):
    with tempfile.TemporaryDirectory() as own:
        folder = Path(WORLD.bcast(own))
        Path(own, "plan.json").write_text(plan_of("P", "S1").to_json())
        Path(own, "old.toml").write_text("mine")
        calibrate = "calibrate --max-bytes 4KiB"
        assert reshard(f"{calibrate} --ranks-per-node 3 -o {folder}/cluster.toml")[0] == 0
        assert Topology.load(folder / "cluster.toml").units == (3,)
        status, text = reshard(calibrate)
        assert status == 0 and text.count("[[level]]") == 1
        run = "run --mesh x=2,y=2 --shape 9,8 --src S0,P --dst R,S1 --repeat 2"
        status, text = reshard(f"{run} --topology {folder}/cluster.toml --compare --format json")
        table = json.loads(text)
        assert status == 0 and table["run"]["ok"] and table["baselines"]["paddle"]["ok"]
        assert table["run"]["median_seconds"] > 0 and table["run"]["estimated_seconds"] > 0
        status, text = reshard(f"run --plan {folder}/plan.json --compare")
        assert status == 0 and "reduce_scatter" in text and "right on every rank" in text
        with mock.patch.object(NumpyArrays, "reduce", lambda *_: None):
            status, text = reshard(f"run --plan {folder}/plan.json")
        assert status == 1 and "check failed: rank 0" in text
        for line, words in (
            (run.replace("x=2", "x=3"), "mpiexec -n 6"),
            (f"{run} --nonsense", "No such option"),
            (f"{run} --plan {folder}/plan.json", "leave out --"),
            (f"run --plan {folder}/{'gone' if RANK == 2 else 'plan.json'}", "on rank 2: --plan"),
            ("run", "--src"),
            (f"{calibrate} -o {folder}/no/such.toml", "No such file"),
            (f"calibrate --max-bytes 1 -o {folder}/old.toml", "4KiB"),
        ):
            status, text = reshard(line)
            assert status == 2 and words in text and text.count("\n") == 1, text
        assert (folder / "old.toml").read_text() == "mine"
        WORLD.Barrier()
