"""What each framework can say, checked against the oracle. These need no framework."""

import pytest
from hypothesis import given

from placements import PlacementError, ProcessMesh, StridedShard, parse_layout, parse_mesh
from planner.interop.dialects import for_jax, for_paddle, for_torch
from tests.interop.cases import any_layout, holdings
from tests.support import problems


def layout(text, mesh="x=2,y=2", shape=(8, 8), dtype="float32"):
    return parse_layout(text, mesh=parse_mesh(mesh), shape=shape, dtype=dtype)


@given(problems.drawn(any_layout))
def test_a_restated_layout_holds_the_same_and_uses_only_what_the_framework_has(ours):
    for dialect in (for_paddle, for_torch, for_jax):
        try:
            theirs = dialect(ours)
        except PlacementError as error:
            assert "cannot express" in str(error)
            continue
        assert holdings(theirs) == holdings(ours)
        assert theirs.partial_status == ours.partial_status
        assert (theirs.split, theirs.sizes) == ("chunk", {})
        shards = [p for p in theirs.placements if p.is_shard()]
        strided = [p for p in shards if p.split_factor > 1]
        if dialect is for_torch:
            assert all(p.shard_order is None for p in shards)
            assert all(isinstance(p, StridedShard) for p in strided)
        elif dialect is for_paddle:
            assert len(strided) <= 1
            assert not any(isinstance(p, StridedShard) or p.shard_order for p in strided)
        else:
            assert not strided


@given(problems.drawn(lambda rng: problems.layout(rng, problems.mesh(rng), (720, 720), plain=True)))
def test_every_even_shard_order_survives_the_trip_through_strided_shards(ours):
    if set(ours.partial_status.values()) <= {"sum"}:
        assert holdings(for_jax(for_torch(ours))) == holdings(ours)


@pytest.mark.parametrize(
    ("dialect", "ours", "theirs"),
    [
        (for_torch, "[[1,0],[]]", "_S(0,2),S(0)"),
        (for_jax, "_S(0,2),S(0)", "[[1,0],[]]"),
        (for_paddle, "_S(0,2),R", "S(0,factor=2),R"),
        (for_paddle, "[[1,0],[]]", "[[1,0],[]]"),
        (for_torch, "S(0),R; sizes=0:4/4", "S(0),R"),
        (for_jax, "S(0),P; split=balanced", "S(0),P"),
    ],
)
def test_examples(dialect, ours, theirs):
    assert dialect(layout(ours)) == layout(theirs)


@pytest.mark.parametrize(
    ("dialect", "ours", "reason"),
    [
        (for_torch, layout("S(0)", "x=4", (10,)), None),
        (for_torch, layout("S(0); split=balanced", "x=4", (10,)), "'chunk' rule cuts dim 0"),
        (for_paddle, layout("S(0),R; sizes=0:3/5"), "no explicit sizes"),
        (for_torch, layout("S(0,factor=2)", "x=2", (9,)), "cuts dim 0, of length 9, elsewhere"),
        (for_torch, layout("P(sum),P(avg)"), None),
        (for_torch, layout("P(sum),P(max)"), "max and sum"),
        (for_paddle, layout("S(0,factor=2),S(1,factor=2)"), "only one mesh axis"),
        (for_jax, layout("S(0,factor=2),R"), "no split factors"),
        (for_jax, layout("P(max),R"), "not of max"),
        (for_jax, layout("S(0)", "x=4", (10,)), "length 10, which 4 does not divide"),
    ],
)
def test_refusals_give_the_reason(dialect, ours, reason):
    if reason is None:
        assert dialect(ours) == ours
    else:
        with pytest.raises(PlacementError, match=reason):
            dialect(ours)


def test_inside_jit_jax_pads():
    assert for_jax(layout("S(0)", "x=4", (10,)), padded=True).split == "padded"
    with pytest.raises(PlacementError, match="'padded' rule"):
        for_jax(layout("S(0),S(0)", shape=(10,)), padded=True)


@pytest.mark.parametrize("dialect", [for_paddle, for_torch, for_jax])
def test_a_layout_moves_between_a_mesh_and_its_refinement(dialect):
    coarse, fine = "x=2,y=4", "x=2,a=2,b=2"
    for whole, parts in [("P,S(1)", "P,S(1),S(1)"), ("S(0),P", "S(0),P,P"), ("R,R", "R,R,R")]:
        assert dialect(layout(parts, fine), parse_mesh(coarse)) == layout(whole, coarse)
        assert dialect(layout(whole, coarse), parse_mesh(fine)) == layout(parts, fine)
    for parts in ["R,S(0),R", "R,S(0),S(1)", "R,P,R", "R,P,S(0)", "[[2,1],[]]"]:
        with pytest.raises(PlacementError, match="use a mesh like the layout's own"):
            dialect(layout(parts, fine), parse_mesh(coarse))
    transposed = ProcessMesh([[0, 2], [1, 3]])
    assert str(dialect(layout("S(0),P"), transposed)) == "P(sum),S(0)"
    with pytest.raises(PlacementError, match="other ranks"):
        dialect(layout("R,R"), parse_mesh("x=2,y=2@4-7"))


@given(problems.drawn(any_layout), problems.drawn(problems.mesh))
def test_on_another_mesh_the_answer_is_right_or_a_refusal(ours, other):
    if other.size != ours.mesh.size:
        other = ProcessMesh(ours.mesh.mesh.T)
    for dialect in (for_paddle, for_torch, for_jax):
        try:
            theirs = dialect(ours, other)
        except PlacementError:
            continue
        assert theirs.mesh == other
        assert holdings(theirs) == holdings(ours)
