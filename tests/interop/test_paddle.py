"""Conversions, against the shards that Paddle itself cuts. It reads its rank at each call."""

import os
from unittest import mock

import numpy as np
import pytest
from hypothesis import given

from placements import Layout, Partial, PlacementError, ProcessMesh, Shard, parse_layout
from planner.interop.paddle import from_mesh, from_placements, layout_of, to_mesh, to_placements
from tests.interop.cases import any_layout, holdings, numbered, part_of
from tests.support import problems

paddle = pytest.importorskip("paddle")
theirs = pytest.importorskip("paddle.distributed")


def check_shards(layout, placements):
    """Have Paddle cut a tensor for each rank, and compare with the oracle's reading of `layout`."""
    whole, mesh = numbered(layout.shape), to_mesh(layout.mesh)
    assert from_mesh(mesh) == layout.mesh
    plain = [theirs.Replicate() if p.is_partial() else p for p in placements]
    for rank, indices in holdings(layout).items():
        try:
            with mock.patch.dict(os.environ, PADDLE_TRAINER_ID=str(rank)):
                local = theirs.shard_tensor(paddle.to_tensor(whole), mesh, plain)._local_value()
        except ValueError as error:  # Paddle fails on a chunk that starts past the end, as 5 over 4
            assert "Expected start <= end" in str(error)
            assert layout.split_factors or not all(indices)
            continue
        expected = part_of(whole, indices)
        if expected.size:
            np.testing.assert_array_equal(local.numpy(), expected, strict=True)
        else:
            assert 0 in local.shape


@given(problems.drawn(any_layout))
def test_paddle_cuts_a_converted_layout_as_we_do(layout):
    try:
        placements = to_placements(layout)
    except PlacementError as error:
        assert "Paddle cannot express" in str(error)
        return
    check_shards(layout, placements)
    back = from_placements(layout.mesh, placements, shape=layout.shape, dtype=layout.dtype)
    assert back.equivalent(layout)


def paddle_case(rng):
    mesh, shape = problems.mesh(rng, 12, 12), problems.shape(rng) or (5,)
    placements = []
    for _ in mesh.shape:
        dim = rng.randrange(len(shape))
        ordered = theirs.Shard(dim, shard_order=rng.randrange(3))
        placements.append(rng.choice([theirs.Replicate(), theirs.Shard(dim), ordered]))
    if (chosen := rng.choice(placements)).is_shard():
        chosen.set_split_factor(rng.randint(1, 3))
    return mesh, placements, shape


@given(problems.drawn(paddle_case))
def test_we_read_paddles_placements_as_paddle_cuts_them(case):
    mesh, placements, shape = case
    check_shards(from_placements(to_mesh(mesh), placements, shape=shape), placements)


@pytest.mark.parametrize("op", ["sum", "avg", "max", "min", "prod", "any", "all"])
def test_partial_ops_have_paddles_names(op):
    dtype = paddle.bfloat16 if op == "avg" else paddle.bool
    layout = Layout(ProcessMesh([0, 1]), [Partial(op)], shape=(2,), dtype=dtype)
    name = "PRODUCT" if op == "prod" else op.upper()
    assert repr(to_placements(layout)) == f"[Partial(reduce_type={name})]"
    assert from_placements(layout.mesh, to_placements(layout), shape=(2,), dtype=dtype) == layout


@pytest.mark.parametrize("text", ["S(1),R", "[[1,0],[]]", "S(0,factor=2),S(1)", "P,S(0)"])
def test_the_layout_of_a_live_tensor(text):
    mesh = ProcessMesh([[0, 2], [3, 1]], ["x", "y"])
    layout = parse_layout(text, mesh=mesh, shape=(8, 6), dtype="float64")
    whole = paddle.zeros([8, 6], "float64")
    assert layout_of(theirs.shard_tensor(whole, to_mesh(mesh), to_placements(layout))) == layout


@pytest.mark.parametrize(
    "text",
    [
        "S(0,factor=2),S(0),R",
        "S(0),S(0,factor=3),P",
        "S(0),S(0),S(1,factor=2)",
        "S(1),S(0),S(1,factor=2)",
        "S(0),S(0),S(0)",
    ],
)
def test_a_split_factor_that_a_tensor_does_not_report(text):
    layout = parse_layout(text, mesh="x=2,y=2,z=2", shape=(24, 8))
    tensor = theirs.shard_tensor(paddle.zeros([24, 8]), to_mesh(layout.mesh), to_placements(layout))
    assert layout_of(tensor) == layout


def test_bad_input():
    mesh = ProcessMesh([0, 1])
    with pytest.raises(PlacementError, match="is not one of Paddle's"):
        from_placements(mesh, [Shard(0)], shape=(4,))
    with pytest.raises(PlacementError, match="expected a Paddle ProcessMesh"):
        from_mesh([0, 1])
    with pytest.raises(PlacementError, match="shard_tensor makes one"):
        layout_of(paddle.zeros([2]))


def test_partial_takes_paddles_and_torchs_enums():
    from placements import Partial

    theirs = pytest.importorskip("paddle.distributed").ReduceType
    for op in ("sum", "avg", "max", "min", "prod", "any", "all"):
        assert Partial(getattr(theirs, f"kRed{op.capitalize()}")).op == op
    theirs = pytest.importorskip("torch.distributed").ReduceOp
    members = [theirs.SUM, theirs.AVG, theirs.MAX, theirs.PRODUCT, theirs.BOR, theirs(theirs.MIN)]
    assert [Partial(op).op for op in members] == ["sum", "avg", "max", "prod", "any", "min"]
    for op in (theirs.BXOR, theirs.PREMUL_SUM):
        with pytest.raises(PlacementError, match="unknown Partial op"):
            Partial(op)
