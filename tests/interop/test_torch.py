"""Conversions, against the shards that torch itself cuts. A fake group plays each rank in turn."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings

from placements import Layout, Partial, PlacementError, ProcessMesh, Shard, parse_layout
from planner import PlanError
from planner.backends import TorchBackend
from planner.interop.torch import (
    from_mesh,
    from_placements,
    layout_of,
    redistribute,
    to_mesh,
    to_placements,
)
from tests.interop.cases import any_layout, holdings, numbered, part_of
from tests.support import problems

torch = pytest.importorskip("torch")
dist = pytest.importorskip("torch.distributed")
theirs = pytest.importorskip("torch.distributed.tensor")
fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
StridedShard = theirs.placement_types._StridedShard


@contextlib.contextmanager
def playing(rank, size=12):
    dist.init_process_group("fake", rank=rank, world_size=size, store=fake.FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def check_shards(layout, placements):
    """Have torch cut a tensor for each rank, and compare with the oracle's reading of `layout`."""
    whole = numbered(layout.shape)
    plain = [theirs.Replicate() if p.is_partial() else p for p in placements]
    for rank, indices in holdings(layout).items():
        with playing(rank):
            mesh = to_mesh(layout.mesh)
            assert from_mesh(mesh) == layout.mesh
            cut = theirs.distribute_tensor(torch.tensor(whole), mesh, plain, src_data_rank=None)
            np.testing.assert_array_equal(cut.to_local(), part_of(whole, indices), strict=True)
            assert holdings(layout_of(cut)) == holdings(layout)


@settings(max_examples=50)
@given(problems.drawn(any_layout))
def test_torch_cuts_a_converted_layout_as_we_do(layout):
    try:
        placements = to_placements(layout)
    except PlacementError as error:
        assert "PyTorch cannot express" in str(error)
        return
    check_shards(layout, placements)
    back = from_placements(layout.mesh, placements, shape=layout.shape, dtype=layout.dtype)
    assert back.equivalent(layout)


def torch_case(rng):
    mesh, shape = problems.mesh(rng, 12, 12), problems.shape(rng) or (5,)
    dims = [rng.randrange(-len(shape), len(shape)) for _ in mesh.shape]
    choices = [
        [theirs.Replicate(), theirs.Shard(dim), StridedShard(dim, split_factor=rng.randint(1, 4))]
        for dim in dims
    ]
    return mesh, [rng.choice(options) for options in choices], shape


@settings(max_examples=50)
@given(problems.drawn(torch_case))
def test_we_read_torchs_placements_as_torch_cuts_them(case):
    mesh, placements, shape = case
    check_shards(from_placements(mesh, placements, shape=shape), placements)


def test_partial_ops_have_torchs_names():
    mesh = ProcessMesh([0, 1])
    names = {"sum": "sum", "avg": "avg", "max": "max", "min": "min", "prod": "product"}
    for ours, name in (names | {"any": "bor", "all": "band"}).items():
        dtype = torch.float16 if ours in names else torch.bool
        layout = Layout(mesh, [Partial(ours)], shape=(2,), dtype=dtype)
        assert to_placements(layout) == (theirs.Partial(name),)
        assert from_placements(mesh, [theirs.Partial(name)], shape=(2,), dtype=dtype) == layout
    for name in ("bor", "bxor"):
        with pytest.raises(PlacementError, match="redistribute that axis to Replicate"):
            from_placements(mesh, [theirs.Partial(name)], shape=(2,), dtype=torch.int32)


def test_a_shard_order_in_the_spec_is_read():
    specs = theirs._dtensor_spec
    with playing(1, 4):
        mesh = theirs.init_device_mesh("cpu", (2, 2))
        x = theirs.DTensor.from_local(torch.zeros(2), mesh, [theirs.Shard(0)] * 2)
        x._spec.shard_order = (specs.ShardOrderEntry(0, (1, 0)),)
        assert layout_of(x).owned(1) == (((4, 6),),)


def test_a_slice_and_a_refinement_of_a_live_mesh():
    with playing(5, 8):
        mesh = theirs.init_device_mesh("cpu", (2, 4), mesh_dim_names=("dp", "tp"))
        assert from_mesh(mesh["tp"]) == ProcessMesh([4, 5, 6, 7], ["tp"])
        fine = from_mesh(mesh).split_axis("tp", {"kv": 2, "rep": 2})
        whole_axis, half_axis = (
            parse_layout(text, mesh=fine, shape=(8,)) for text in ("R,S(0),S(0)", "R,S(0),R")
        )
        assert to_placements(whole_axis, mesh) == (theirs.Replicate(), theirs.Shard(0))
        with pytest.raises(PlacementError, match="use a mesh like the layout's own"):
            to_placements(half_axis, mesh)


def test_redistribute_follows_a_new_process_group():
    for rank in (0, 1):
        with playing(rank, 2):
            x = theirs.DTensor.from_local(torch.arange(2), theirs.init_device_mesh("cpu", (2,)))
            assert redistribute(x, placements=[theirs.Shard(0)]).to_local().tolist() == [rank]


def test_bad_input():
    mesh = ProcessMesh([0, 1])
    with pytest.raises(PlanError, match="init_process_group first"):
        TorchBackend()
    with pytest.raises(PlacementError, match="init_process_group first"):
        to_mesh(mesh)
    with pytest.raises(PlacementError, match=r"from placements\.placement, is not one of torch's"):
        from_placements(mesh, [Shard(0)], shape=(4,))
    with pytest.raises(PlacementError, match="expected a DTensor"):
        layout_of(torch.zeros(2))
    with playing(0, 1):
        with pytest.raises(PlacementError, match="only 1 ranks"):
            to_mesh(mesh)
        with pytest.raises(PlanError, match="is not a device"):
            TorchBackend(device="gpu")
