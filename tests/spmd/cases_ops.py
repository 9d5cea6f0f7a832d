"""numpy's functions and operators on DistTensor, and Paddle's spellings, run on every rank."""

import random

import numpy as np

import planner.spmd as dist
from planner import PlanError
from tests.ops.calls import CALLS, FORMULAS, Case
from tests.spmd.cases_tensors import GRID, LINE, check
from tests.spmd.kit import SETTINGS, SIZE, raises, same, values
from tests.support import problems


def case_ops_match_numpy(rank):
    for name in random.Random(0).sample(
        list(CALLS), min(SETTINGS["random_cases"] // 2, len(CALLS))
    ):
        rng = random.Random(name)
        case = Case(name, rng, problems.mesh(rng, SIZE))
        args, kwargs = case.converted(lambda at, _, shards: dist.DistTensor(shards.get(rank), at))
        if case.dst or name in FORMULAS:
            found = dist.apply(name, *args, placements=case.dst, **kwargs)
        else:
            found = getattr(np, name)(*args, **kwargs)
        for result, expected in zip(found if type(found) is tuple else [found], case.expected):
            yield check(result, result.layout, expected, case.tolerance)


def case_operators_and_methods(rank):
    whole = values(0, (6, 5), "int32")
    tensor = dist.shard_tensor(whole, GRID, "S(0),P(sum)")
    for expression in (
        lambda t: (1 - t) * 2 + t,
        lambda t: (np.arange(5) + t > 40) & (t != 7) | (t <= 3),
        lambda t: -t.T[1:4].reshape(2, -1) // 3,
        lambda t: t[[4, 0]].astype("float32").max(0, keepdims=True) / 2,
        lambda t: np.sum(t[2], axis=0),
    ):
        yield same(expression(tensor).numpy(), np.asarray(expression(whole)))
    assert (tensor.ndim, len(tensor), np.size(tensor), int(tensor.sum())) == (2, 6, 30, whole.sum())
    assert (tensor == tensor).all() and tensor in {tensor}


def case_an_op_with_no_rule_raises(rank):
    tensor = dist.shard_tensor(np.ones((4, 4)), LINE, "S(0)")
    for attempt in (np.median, np.linalg.inv, np.emath.sqrt, np.add.reduce, lambda t: t[t > 0]):
        with raises(PlanError, "there is no rule for"):
            attempt(tensor)
    with raises(PlanError, "is not an array"):
        np.asarray(tensor)
    with raises(PlanError, "has no single value"):
        bool(tensor == tensor)


def case_a_fault_in_an_op_on_one_rank_is_raised_on_all(rank):
    table = dist.shard_tensor(np.arange(5.0), LINE, "R")
    with raises(dist.MismatchError, "index 5 is out of bounds"):
        np.take(table, dist.shard_tensor(np.array([0, 1, 5, 2]), LINE, "S(0)"))
    for differs in (rank, np.full(5, rank)):
        with raises(dist.MismatchError, "add"):
            table + differs
    yield same((table + 1).local, np.arange(1.0, 6))


def case_paddles_spellings(rank):
    whole = values(0, (4, 6))
    tensor = dist.shard_tensor(whole, dist_attr=dist.DistAttr(GRID, [None, "x"]))
    same(tensor.local, np.split(whole, 2, axis=1)[rank // 2])
    same(dist.reshard(tensor, LINE, dist.Shard(0)).local, whole[rank : rank + 1])
    assert dist.dtensor_from_local(whole, dist.DistAttr(GRID, ["y", None])).shape == (8, 6)
    assert dist.Partial(dist.ReduceType.kRedAvg) == dist.Partial("avg")
    with raises(PlanError, "one bare placement"):
        dist.reshard(tensor, GRID, dist.Shard(0))

    out = np.empty(SIZE * rank)  # rank r gets r elements from each
    dist.alltoall_single(
        out, np.arange(6.0) + 10 * rank, [0, 1, 2, 3], [rank] * SIZE, sync_op=False
    )
    dist.wait(out)
    first = rank * (rank - 1) // 2
    same(out, np.add.outer(10.0 * np.arange(SIZE), np.arange(first, first + rank)).ravel())
    out = np.arange(4) + 4 * rank
    dist.alltoall_single(out, out)
    yield same(out, np.arange(rank, 16, 4))
    with raises(PlanError, "in_split_sizes must be 4 lengths"):
        dist.alltoall_single(out, out, [1, 1, 1, 2])
