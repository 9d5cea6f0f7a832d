"""`reshard einsum`, and what is refused."""

import json
import random
import shlex

import numpy as np
import pytest

from placements import Layout, ProcessMesh
from planner import Plan, PlanError
from planner.cli import run
from planner.einsum import plan_einsum
from tests.support.data import ROOT

MESH = ProcessMesh.from_shape({"x": 2})
MATMUL = "einsum ij,jk->ik --mesh x=4 --shape 8,16 --src S(1) --shape 16,8 --src S(0)"


def test_json_holds_whole_plans_and_matches_the_stored_sample(capsys):
    assert run(shlex.split(f"{MATMUL} --dst R --format json")) == 0
    table = json.loads(capsys.readouterr().out)
    output = Plan.from_json(json.dumps(table["output"]))
    assert [step.kind for step in output.steps] == ["all_reduce"]
    assert table["traffic_bytes"] == 2 * 3 * (8 * 8 * 4) // 4
    stored = json.loads((ROOT / "tests/data/formats/einsum-1.json").read_text())
    assert stored.keys() <= table.keys()
    assert Plan.from_json(json.dumps(stored.pop("output"))) == output
    assert all(table[key] == value for key, value in stored.items() if key != "inputs")


def test_text_with_a_topology_and_another_mesh(capsys):
    assert run(shlex.split(f"{MATMUL} --dtype bf16 --dst R --dst-mesh y=1@3 --topology h100")) == 0
    text = capsys.readouterr().out
    assert all(words in text for words in ("bfloat16[8, 8]", "R on mesh y=1@3", "estimated time"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (f"{MATMUL} --src R", "--shape is given 2 times and --src 3"),
        (f"{MATMUL} --dst S(2)", "--dst 'S(2)'"),
        (f"{MATMUL} --dst-mesh y=2", "needs --dst"),
        (f"{MATMUL} --dtype bf16 --dtype f33", "--dtype 'f33'"),
        ("einsum ij,jk --mesh x=2 --shape 2,3 --src R --src R", "'j' has lengths 3 and 2"),
        ("einsum ij,jk --mesh x=2 --shape 2,2 --src R", "is for 2 operand(s), and got 1"),
        ("einsum i --mesh x=2 --src R", "shape"),
    ],
)
def test_bad_input_exits_2(arguments, words, capsys):
    assert run(shlex.split(arguments)) == 2
    assert words in capsys.readouterr().err


def test_bad_arguments():
    a = Layout(MESH, shape=(2, 2))
    for arguments, options, words in [
        ((a, a), {}, "must be text"),
        (("ij", "S(0)"), {}, "must be a Layout"),
        (("",), {}, "got 0"),
        (("ij->i", a), {"dst": a}, "the result is float32"),
        ((",".join(["ij"] * 32), *[a] * 32), {}, "at most 31"),
    ]:
        with pytest.raises(PlanError, match=words):
            plan_einsum(*arguments, **options)
    with pytest.raises(PlanError, match="not float32"):
        plan_einsum("ij", a).compute(0, np.zeros(3))


def test_subscripts_are_accepted_exactly_when_numpy_accepts_them():
    rng, one, accepted = random.Random(0), ProcessMesh([0]), 0
    pieces = ["i", "j", "i", "j", "K", "...", "...", ",", "->", " ", ".", "1"]
    for _ in range(2000):
        text = "".join(rng.choices(pieces, k=rng.randrange(7)))
        count = text.count(",") + 1
        shapes = [rng.choices([1, 2, 2, 3], k=rng.randrange(4)) for _ in range(count)]
        try:
            shape = np.einsum(text, *map(np.zeros, shapes)).shape
        except ValueError:
            shape = None
        try:
            found = plan_einsum(text, *[Layout(one, shape=s) for s in shapes]).layout.shape
        except PlanError:
            found = None
        assert found == shape, (text, shapes)
        accepted += shape is not None
    assert accepted > 100
