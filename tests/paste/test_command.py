"""`reshard plan` with pasted text, and with --emit."""

import ast
import json

import pytest

from planner import Plan
from planner.cli import run

NAMED = "NamedSharding(mesh=Mesh('x': 4, 'y': 2), spec=P('y', None))"
PIR = "pd_dist.tensor<8x8xbf16, mesh_shape:[2],process_ids:[4,5],dims_mappings:[0,-1]>"
SHAPE = ["--shape", "8,8"]


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        (["--src", PIR, "--dst", "S1"], "bfloat16 S(0) d0=2@4,5 S(1) d0=2@4,5"),
        (["--src", "R", "--dst", PIR], "bfloat16 R d0=2@4,5 S(0) d0=2@4,5"),
        (["--src", NAMED, "--dst", PIR], "bfloat16 R,S(0) x=4,y=2 S(0) d0=2@4,5"),
        (["--src", NAMED, "--dst", "int8[8,8@x]"], "int8 R,S(0) x=4,y=2 S(1),R x=4,y=2"),
        (
            ["--src", "{devices=[2,4]<=[4,2]T(1,0)}", "--dst", "{devices=[1,8]<=[8]}", *SHAPE],
            "float32 S(1),S(0) d0=4,d1=2 S(1),S(1) d0=4,d1=2",
        ),
        (
            ["--src", "{maximal device=0}", "--dst", "{devices=[4,1]<=[4]}", *SHAPE],
            "float32 R d0=1 S(0) d0=4",
        ),
        (
            ["--src", "PP->S(0)S(0)", "--mesh", "[[0,1], [2,3]] --> [[4,5], [6,7]]", *SHAPE],
            "float32 P(sum),P(sum) d0=2,d1=2 S(0),S(0) d0=2,d1=2@4-7",
        ),
    ],
)
def test_one_text_supplies_what_the_other_lacks(flags, wanted, capsys):
    assert run(["plan", *flags, "--format", "json"]) == 0
    plan = Plan.from_json(capsys.readouterr().out)
    assert f"{plan.src.dtype} {plan.src} {plan.src.mesh} {plan.dst} {plan.dst.mesh}" == wanted


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--src", "S0", "--dst", "R", *SHAPE], "pass --mesh"),
        (["--src", NAMED, "--dst", "P()"], "pass --shape"),
        (["--src", PIR], "--dst is missing"),
        (["--src", PIR, "--dst", "R", "--dtype", "f32"], "bfloat16, and float32 was given"),
        (["--src", PIR, "--dst", "bfloat16[8,4]"], "[8, 4], and [8, 8] was given"),
        (["--src", "R", "--dst", PIR, "--mesh", "x=4"], "--dst-mesh gives the target"),
        (["--src", PIR, "--dst", "P(max)", "--emit", "jax"], "JAX cannot express 'P(max)'"),
        (["--src", PIR, "--dst", "S0; sizes=0:1/7", "--emit", "torch"], "no explicit sizes"),
        (["--src", PIR, "--dst", "S0; sizes=0:1/7", "--emit", "paddle"], "no explicit sizes"),
    ],
)
def test_refusals_are_one_line(flags, reason, capsys):
    assert run(["plan", *flags]) == 2
    out, error = capsys.readouterr()
    assert not out and reason in error and error.count("\n") == 1


@pytest.mark.parametrize(
    ("framework", "line"),
    [
        ("paddle", "dst = [dist.Shard(1, shard_order=1), dist.Shard(1, shard_order=0)]"),
        ("torch", "dst = [_StridedShard(1, split_factor=4), Shard(1)]"),
        ("jax", "dst = NamedSharding(mesh, P(None, ('y', 'x')))"),
    ],
)
def test_emit_prints_a_script(framework, line, capsys):
    flags = ["plan", "--mesh", "x=2,y=4", *SHAPE, "--src", "S0,P", "--dst", "[None, (y, x)]"]
    assert run([*flags, "--emit", framework, "--verify"]) == 0
    script = capsys.readouterr().out
    assert line in script.splitlines() and "# verified" in script
    assert run([*flags, "--emit", framework, "--format", "json"]) == 0
    code = json.loads(capsys.readouterr().out)["code"]
    assert ast.dump(ast.parse(code)) == ast.dump(ast.parse(script))


@pytest.mark.parametrize("framework", ["paddle", "torch", "jax"])
def test_an_axis_name_stays_text_in_emitted_code(framework, capsys):
    name = "a')\nboom()\r#"
    flags = ["--mesh", f"{json.dumps(name)}=2", *SHAPE, "--src", "S0", "--dst", "R"]
    assert run(["plan", *flags, "--emit", framework]) == 0
    nodes = list(ast.walk(ast.parse(capsys.readouterr().out)))
    assert name in [node.value for node in nodes if isinstance(node, ast.Constant)]
    assert "boom" not in [node.id for node in nodes if isinstance(node, ast.Name)]


def test_html_is_written_beside_the_usual_output(tmp_path, capsys):
    flags = ["plan", "--src", PIR, "--dst", "R", "--html"]
    assert run([*flags, str(tmp_path / "plan.html")]) == 0
    assert "all_gather" in capsys.readouterr().out
    assert "all_gather" in (tmp_path / "plan.html").read_text(encoding="utf-8")
    assert run([*flags, str(tmp_path / "missing" / "plan.html")]) == 2
