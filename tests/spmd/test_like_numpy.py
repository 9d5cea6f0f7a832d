"""Where a DistTensor could part from numpy: dtype names, writes in place, inf, and plain arrays."""

import copy
import operator

import numpy as np

import planner.spmd as dist
from placements import PlacementError
from planner import PlanError
from tests.spmd.cases_tensors import GRID, LINE
from tests.spmd.kit import raises, same

WHOLE = np.arange(-4.0, 11).reshape(5, 3)  # five rows leave one of four ranks empty
WILD = np.array([np.inf, -np.inf, 0.0])
IN_PLACE = ["add", "mul", "sub", "pow", "floordiv", "lshift", "or", "xor", "rshift", "mod", "and"]


def agrees(tensor, expected):
    """Like `same`, where NaN equals NaN."""
    np.testing.assert_array_equal(tensor.numpy(), np.asarray(expected), strict=True)


def case_dtype_names_are_numpys(rank):
    whole = np.array([1, 200, 70_000])
    tensor = dist.shard_tensor(whole, LINE, "S(0)")
    for name in ("i8", "u8", "int", "float", "f4", "<i2", "c8", "B", "?", "intc", float, None):
        same(tensor.astype(name).local, tensor.local.astype(name))
    assert [tensor.astype(name).dtype.name for name in ("bf16", "f32")] == ["bfloat16", "float32"]
    for call in (np.sum, np.cumsum, np.mean, np.var, np.negative):
        agrees(call(tensor, dtype="float"), call(whole, dtype="float"))
    assert dist.apply("one_hot", tensor, 2, "i8").dtype == np.int64
    assert dist.shard_tensor([300], LINE, "R", dtype="i8").item() == 300
    assert dist.dtensor_from_local(whole, LINE, "R", dtype="i8").dtype == np.int64
    for name in ("U8", "S32", np.dtype("f4").newbyteorder()):
        with raises((PlanError, PlacementError), "dtype"):
            tensor.astype(name)


def case_operators_work_in_place(rank):
    whole, other = np.arange(1, 16, dtype="int32").reshape(5, 3), np.array([1, 2, 3])
    tensor = dist.shard_tensor(whole, GRID, "S(0),P(sum)")
    layout, shard = tensor.layout, tensor.local
    for name in IN_PLACE:
        update = getattr(operator, f"i{name}")
        assert update(tensor, other) is tensor
        same(tensor.numpy(), update(whole, other))
    assert tensor.layout == layout and tensor.local is shard

    whole = WHOLE.astype("float32")
    params = [dist.shard_tensor(whole, GRID, at) for at in ("S(1),S(0)", "P(avg),R")]
    kept, step = copy.copy(params[0]), dist.shard_tensor(WHOLE, LINE, "P(sum)")
    for param in [*params, whole]:
        param -= step * 3
        param /= 2
        param @= np.tri(3)
    for param in params:
        same(param.numpy(), (-WHOLE @ np.tri(3)).astype("float32"))
    same(whole, params[0].numpy())
    same(kept.numpy(), WHOLE.astype("float32"))


def case_a_write_that_numpy_refuses_changes_nothing(rank):
    whole = np.arange(4)
    tensor = dist.shard_tensor(whole, LINE, "S(0)")
    with raises(TypeError, "does not cast to int64"):
        tensor /= 2
    with raises(PlanError, "gives shape (2, 4)"):
        tensor += np.ones((2, 4), int)
    tensor.local.flags.writeable = rank != 2
    with raises(dist.MismatchError, "read-only"):
        tensor += 1
    same(tensor.numpy(), whole)


def case_views_and_scalars_never_part_from_numpy(rank):
    tensor = dist.shard_tensor(WHOLE, LINE, "S(0)")
    views = [next(iter(tensor)), tensor.T[1:], np.split(tensor, [2])[0], tensor[0, 0, ...]]
    for view in [*views, np.einsum("ii->i", tensor[:3]), tensor.astype(float, copy=False)]:
        with raises(PlanError, "cannot pass a change on"):
            view += 1
    old, picked, alone = tensor[0].copy(), tensor[[0]], (tensor + 0).ravel()
    picked += 1
    alone += 1
    tensor -= tensor[0]
    for use in (np.negative, dist.unshard_dtensor):
        with raises(PlanError, "has since changed in place"):
            use(view)
    same(tensor.numpy(), WHOLE - WHOLE[0])
    same(old.numpy(), WHOLE[0])
    same(picked.numpy(), WHOLE[[0]] + 1)
    same(alone.numpy(), WHOLE.ravel() + 1)

    real = tensor.conj()
    real *= -1
    same(tensor.numpy(), WHOLE[0] - WHOLE)
    same((tensor * 1j).conj().numpy(), ((WHOLE[0] - WHOLE) * 1j).conj())
    real *= -1

    count = half = (tensor > 0).sum()
    half /= 8
    assert (count.item(), half.item()) == (12, 1.5)


def case_a_partial_meets_inf_as_its_total_would(rank):
    def results(table, addends, wild):
        yield table[3] * np.inf
        yield table[[3, 0]] / 0
        yield addends * wild
        yield addends / wild
        yield addends[:, :1] @ wild[None]
        yield table[3] * wild
        yield np.einsum("ij,->", table[1:], wild[0])

    table = dist.shard_tensor(WHOLE, GRID, "S(0),R")
    addends = dist.dtensor_from_local(WHOLE * [3, -2][rank // 2], GRID, "P(sum),R")
    with np.errstate(all="ignore"):
        expected = list(results(WHOLE, WHOLE, WILD))
        for wild in (WILD, dist.shard_tensor(WILD, GRID, "R,S(0)")):
            for found, right in zip(results(table, addends, wild), expected, strict=True):
                agrees(found, right)
    finite = addends * dist.shard_tensor(WHOLE, GRID, "R,R")
    same(finite.local, addends.local * WHOLE)  # these pass, so nothing has moved


def case_an_addend_that_overflows_does_not_spoil_the_sum(rank):
    halves = dist.shard_tensor(np.repeat(np.float16([4e4, 4e4, -4e4, -4e4]), 2), LINE, "S(0)")
    agrees(halves.sum(), np.float16(0))
    addends = dist.dtensor_from_local(np.float32([3, -2, 0, 0])[[rank]], LINE, "P(sum)")
    agrees(addends * 2.0**127, np.float32([2.0**127]))


def case_a_rank_outside_the_mesh_knows_the_layout_after_an_inf(rank):
    pair = dist.ProcessMesh([0, 1])
    row = dist.shard_tensor(WHOLE, pair, "S(0)")[4] * dist.shard_tensor(WILD, pair, "R")
    same(dist.reshard(row, LINE, "R").local, WHOLE[4] * WILD)


def case_plain_arrays_go_on_either_side(rank):
    whole = WHOLE[2:]
    tensor = dist.shard_tensor(whole, GRID, "S(1),P(sum)")
    for other in (whole.T, [1, 2, 3]):
        same((tensor @ other).numpy(), whole @ other)
        same((other @ tensor).numpy(), other @ whole)
    same(dist.einsum("ij,j", tensor, whole[0]).numpy(), whole @ whole[0])
    same((np.float32(2) ** tensor).numpy(), 2**whole)
    total = kept = np.ones((3, 3))
    total += tensor
    assert total is kept and np.add(tensor, 1, out=tensor) is tensor
    same(total, whole + 1)
    assert 7 in tensor and 2 not in tensor


def run_cases():
    dist.init_parallel_env()
    cases = [case for name, case in globals().items() if name.startswith("case_")]
    for case in cases:
        case(dist.get_rank())
    return len(cases)


def test_every_case_on_four_ranks():
    assert dist.spawn(run_cases, nprocs=4) == [8] * 4
