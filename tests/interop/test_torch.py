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
    to_dtensor,
    to_mesh,
    to_placements,
)
from tests.interop.cases import any_layout, holdings, numbered, part_of
from tests.support import problems

torch = pytest.importorskip("torch")
dist = pytest.importorskip("torch.distributed")
theirs = pytest.importorskip("torch.distributed.tensor")
fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
real = pytest.importorskip("tests.interop.torch_cases")
StridedShard = theirs.placement_types._StridedShard


@contextlib.contextmanager
def playing(rank, size=12):
    dist.init_process_group("fake", rank=rank, world_size=size, store=fake.FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def cut_as_dtensor_reads(whole, mesh, placements):
    """Cut a tensor axis by axis, in the order that torch itself finds in the placements."""
    decode = theirs._dtensor_spec.DTensorSpec._maybe_convert_StridedShard_to_shard_order
    if (order := decode(tuple(placements), mesh)) is None:
        return real.cut(whole, mesh, placements)
    for dim, axes in order:
        for axis in axes:
            alone = [
                theirs.Shard(dim) if a == axis else theirs.Replicate() for a in range(mesh.ndim)
            ]
            whole = real.cut(whole, mesh, alone)
    return whole


def check_shards(layout, placements):
    """Have torch cut a tensor for each rank, and compare with the oracle's reading of `layout`."""
    whole = torch.tensor(numbered(layout.shape))
    plain = [theirs.Replicate() if p.is_partial() else p for p in placements]
    plain = [p if p.is_replicate() else from_the_front(p, whole.ndim) for p in plain]
    is_even = all(n and not n % dim.cells for n, dim in zip(whole.shape, layout.dim_splits))
    if not (real.ORDER_FLAG or is_even) and any(type(p) is StridedShard for p in plain):
        return  # this torch is no oracle for uneven strides
    cut = cut_as_dtensor_reads if real.ORDER_FLAG else real.cut
    for rank, indices in holdings(layout).items():
        with playing(rank):
            mesh = to_mesh(layout.mesh)
            assert from_mesh(mesh) == layout.mesh
            local = cut(whole, mesh, plain)
            np.testing.assert_array_equal(local, part_of(whole.numpy(), indices), strict=True)
            x = theirs.DTensor.from_local(
                local, mesh, plain, shape=whole.shape, stride=whole.stride()
            )
            assert holdings(layout_of(x)) == holdings(layout)


def from_the_front(shard, ndim):
    if type(shard) is StridedShard:
        return StridedShard(shard.dim % ndim, split_factor=shard.split_factor)
    return theirs.Shard(shard.dim % ndim)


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
    try:
        layout = from_placements(mesh, placements, shape=shape)
    except PlacementError as error:  # only what FSDP2 could have made over a strided weight
        assert "in only one way" in str(error)
        strided = [p.dim % len(shape) for p in placements if type(p) is StridedShard]
        assert len(set(strided)) < len(strided)
        return
    check_shards(layout, placements)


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
        assert layout_of(x).owned(1) == (((2, 4),),)
        x._spec.shard_order = (getattr(specs, "ShardOrderEntry", lambda *e: e)(0, (1, 0)),)
        assert layout_of(x).owned(1) == (((4, 6),),)


@pytest.mark.parametrize(
    "sizes",
    [{"dp": 3, "tp": 2}, {"dp": 2, "tp": 3}, {"tp": 2, "dp": 3}, {"r": 2, "dp": 3, "tp": 2}],
    ids=str,
)
def test_every_rank_finds_the_one_true_layout_of_real_parameters(sizes):
    parent, seen = ProcessMesh.from_shape(sizes), {}
    for rank in range(parent.size):
        with playing(rank, parent.size):
            mesh = real.grid(**sizes)
            for rows in (1, 7, 12, 13):
                for name, whole, weight in real.parallel_weights(mesh, rows):
                    layout, own = layout_of(weight), weight.device_mesh
                    assert layout.mesh == parent and seen.setdefault((name, rows), layout) == layout
                    shard = weight.detach().to_local()
                    expected = part_of(whole.numpy(), holdings(layout)[rank])
                    np.testing.assert_array_equal(shard, expected, strict=True, err_msg=name)
                    assert from_placements(own, weight.placements, shape=whole.shape) == layout
                    assert layout_of(to_dtensor(shard, layout, own)).equivalent(layout)


def test_fsdp_cuts_by_tp_and_then_by_dp():
    mesh, placements = (
        ProcessMesh.from_shape([3, 2]),
        (StridedShard(0, split_factor=2), theirs.Shard(0)),
    )
    layout = from_placements(mesh, placements, shape=(50257,))
    assert [layout.owned(rank) for rank in (4, 5)] == [(((16754, 25129),),), (((41881, 50257),),)]
    assert str(to_placements(layout)) == str(placements)
    with pytest.raises(PlacementError, match="reshard to that layout first") as caught:
        to_placements(parse_layout("_S(0,2),S(0)", mesh=mesh, shape=(50257,)))
    assert str(layout) in str(caught.value)


def test_a_tensor_on_a_slice_is_replicated_as_far_as_one_asks():
    with playing(7):
        mesh, whole = real.grid(pp=2, dp=3, tp=2), real.numbered_weight(7)
        weight = real.linear(whole, dp=mesh["dp"]).weight
        for over, text in [(mesh, "R,S0,R"), (mesh["dp", "tp"], "S0,R"), (mesh["dp"], "S0")]:
            expected = parse_layout(text, mesh=from_mesh(over), shape=(7, 6))
            assert layout_of(weight, over) == expected
        with pytest.raises(PlacementError, match="is not made of the tensor's mesh"):
            layout_of(weight, mesh["tp"])

        by_columns = parse_layout("R,S0,S1", mesh=from_mesh(mesh), shape=(7, 6))
        with pytest.raises(PlacementError, match="use a mesh like the layout's own"):
            to_placements(by_columns, mesh["dp"])
        assert to_placements(by_columns, mesh)[1:] == (theirs.Shard(0), theirs.Shard(1))

        flat = layout_of(real.linear(whole, dp=mesh["dp", "tp"]._flatten("both")).weight)
        rows = [held[0] for _, held in sorted(holdings(flat).items())]
        assert rows == [[0, 1], [2, 3], [4, 5], [6], [], []] * 2


def test_a_shard_that_contradicts_its_spec_is_refused():
    with playing(1, 2):
        mesh, shard = real.grid(x=2), [theirs.Shard(0)]
        x = theirs.DTensor.from_local(torch.ones(3), mesh, shard, shape=(5,), stride=(1,))
        with pytest.raises(PlacementError, match=r"must have the shape \[2\].*torch.chunk"):
            layout_of(x)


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
