"""Text as it comes in error messages and from several releases of each framework."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from placements import Layout, Partial, PlacementError, ProcessMesh, parse_layout, parse_mesh
from planner import Plan
from planner.cli import run
from planner.interop.dialects import for_jax
from planner.spmd import ReduceOp

SPEC = "Spec(f32[8, 6](S(0)R))"
ON = "on DeviceMesh((x=2, y=2), 'cuda', stride=(2, 1)))"
# The text, the mesh that it is read on or that it holds, and what it means.
WITHOUT_MESH = [
    ("Spec((Shard(dim=0), Replicate()) on (8, 6))", "S0,R"),
    ("Spec((Partial(max), Shard(dim=1)) on (8, 6))", "P(max),S1"),
    ("Spec(S(0)R on (8, 6))", "S0,R"),
    ("Spec(RS(1) on torch.Size([8, 6]))", "R,S1"),
    ("Spec(PR on unknown shape)", "P,R"),
    ("P('x', unreduced={'y'}, unreduced_kind=sum)", "S0,P"),
    ("P('x', unreduced={'y'}, unreduced_kind=max)", "S0,P(max)"),
    ("P(unreduced={'y', 'x'}, unreduced_kind=jax.sharding.UnreducedKind.min)", "P(min),P(min)"),
    ("float32[8@x,6]{U_max:y}", "S0,P(max)"),
    ("float32[8,6]{U_min:y, R:x}", "R,P(min)"),
    ("ShapedArray(float32[8,6]{U_max:(x,y)})", "P(max),P(max)"),
    ('#sdy.sharding<@mesh, [{"x"}, {}], unreduced=min{"y"}>', "S0,P(min)"),
    ("{mesh[], replicated}", "R,R"),
    ("[Shard(0), Partial(ReduceOp.MAX)]", "S0,P(max)"),
]
WITH_MESH = [
    (f"{SPEC}) {ON}", "x=2,y=2", "S0,R"),
    (f"it doesn't propagate for aten.view.default({SPEC}, [48]) {ON}", "x=2,y=2", "S0,R"),
    ("Op(op=aten.t.default, args_schema=Spec(RS(1) on (8, 6)) @ mesh: (2, 3))", "2x3", "R,S1"),
    ("{devices=[4,1]<=[4]} on Mesh('a': 2, 'b': 2)", "a=2,b=2", "S0,S0"),
    ("{single_device[device_id=3]}", "1@3", "R"),
    ("{maximal_mesh[device_id=0]}", "1", "R"),
    ("{mesh['a'=2], replicated}", "a=2", "R"),
    ("{mesh['a'=2,'b'=2], unreduced=max}", "a=2,b=2", "P(max),P(max)"),
    ("{mesh['a'=2,'b'=2], [{'a'}, {}], unreduced=max{'b'}}", "a=2,b=2", "S0,P(max)"),
    ("{mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0)), [{'a'}, {}]}", "a=2,b=2@0,2,1,3", "S0"),
    (
        "NamedSharding(mesh=Mesh('x': 2), spec=P(unreduced={'x'}, unreduced_kind=min))",
        "x=2",
        "P(min)",
    ),
]
REFUSED = [
    (f"aten.add.Tensor({SPEC}, Spec(f32[8, 6](RS(1)))) {ON}", "one layout at a time"),
    ("Spec(S(0)R on (8, 6)), Spec(RR on (8, 6))", "one layout at a time"),
    (f"{SPEC} isn't DTensorSpec(placements=(R, R))", "one layout at a time"),
    (f"{SPEC} and {{replicated}}", "one layout at a time"),
    ("{devices=[4,1]<=[4]} for P(None, 'x')", "one layout at a time"),
    ("NamedSharding(mesh=Mesh('x': 2, 'y': 2), spec=P()) f32[8@x,6]", "one layout at a time"),
    ("SingleDeviceSharding(id=0), SingleDeviceSharding(id=1)", "one layout at a time"),
    (f"{SPEC} on DeviceMesh((x=4, y=1), 'cuda', stride=(1, 1))", "the text has the mesh"),
    (f"{SPEC} @ mesh: (4, 1)", "the text has the mesh"),
    (f"{SPEC} {ON} or DeviceMesh((x=4, y=1), 'cuda')", "two meshes"),
    ("float32[8,6]{V:x, U:y}", "inside shard_map"),
    ("float32[8,6]{U_prod:y, R:x}", "is neither"),
    ("P(unreduced={'y'}, unreduced_kind=avg)", "one of sum, max, min"),
    ("P('x', unreduced_kind=max)", "goes with unreduced axes"),
    ("{mesh['x'=2,'y'=2], manual}", "inside shard_map"),
]


@pytest.mark.parametrize(("text", "short"), WITHOUT_MESH)
def test_wordings(text, short):
    given = {"mesh": "x=2,y=2", "shape": (8, 6)}
    assert parse_layout(text, **given) == parse_layout(short, **given)


@pytest.mark.parametrize(("text", "mesh", "short"), WITH_MESH)
def test_the_mesh_in_a_text_is_used(text, mesh, short):
    assert parse_layout(text, shape=(8, 6)) == parse_layout(short, mesh=mesh, shape=(8, 6))


@pytest.mark.parametrize(("text", "reason"), REFUSED)
def test_no_part_of_a_text_is_ignored(text, reason):
    with pytest.raises(PlacementError, match=re.escape(reason)):
        parse_layout(text, mesh="x=2,y=2", shape=(8, 6))


def test_a_message_on_the_command_line(capsys):
    text = "Spec(i64[16, 64](S(0)R))) on DeviceMesh((dp=2, tp=4), 'cuda', stride=(4, 1)))"
    assert run(["plan", "--src", text, "--dst", "R,S1"]) == 0
    assert "int64[16, 64] (8 KiB) on mesh dp=2,tp=4" in capsys.readouterr().out
    assert run(["plan", "--src", text, "--dst", "R,S1", "--mesh", "x=4,y=1"]) == 2
    assert "has the mesh 'dp=2,tp=4', and 'x=4,y=1' was given" in capsys.readouterr().err


def test_partial_takes_an_enum_and_no_bare_number():
    assert [Partial(op).op for op in ReduceOp] == ["sum", "max", "min", "prod", "avg", "any", "all"]
    with pytest.raises(PlacementError, match="different op in each framework"):
        Partial(1)


def test_a_name_in_any_script_prints_as_typed(capsys):
    flags = ["--mesh", "数据=2,modèle=2", "--shape", "4,4", "--src", "[(modèle, 数据), None]"]
    assert run(["plan", *flags, "--dst", "R"]) == 0
    out = capsys.readouterr().out
    assert "on mesh 数据=2,modèle=2\nfrom  [(modèle, 数据), None]" in out and "\\u" not in out
    head, row = (line.replace("数据", "wide") for line in out.split("\n\n")[1].splitlines()[:2])
    assert head.index("layout after") == row.index("R,R")
    assert run(["plan", *flags, "--dst", "R", "--format", "json"]) == 0
    assert Plan.from_json(capsys.readouterr().out).src.mesh.dim_names == ("数据", "modèle")
    assert str(parse_mesh('"डेटा"=2,"a\\u001b\\u00d7"=2')) == '"डेटा"=2,"a\\u001b\\u00d7"=2'
    assert parse_mesh(json.dumps("数据") + "=2") == parse_mesh("数据=2")


@given(st.text(min_size=1, max_size=4).filter(lambda name: name != "other"))
def test_any_name_parses_back(name):
    mesh = ProcessMesh.from_shape({name: 2, "other": 2})
    layout = Layout.from_dims_mapping(mesh, [["other", name]], shape=[4])
    assert str(layout).isprintable()
    assert parse_layout(str(layout), mesh=str(mesh), shape=[4]) == layout


def test_advice_is_given_only_where_it_works():
    fused = parse_layout("S(0,factor=3),S1", mesh="x=2,y=2", shape=(12, 4))
    with pytest.raises(PlacementError, match="no split factors"):  # on its own mesh too
        for_jax(fused, parse_mesh("z=4"))
    strided = parse_layout("_S(0,2)", mesh="x=2", shape=(7,))
    with pytest.raises(PlacementError, match=r"use placements$"):
        _ = strided.dims_mapping
