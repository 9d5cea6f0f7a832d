"""Arguments have the names, order and defaults of paddle.distributed's."""

import inspect

import numpy as np
import pytest

import planner.spmd as dist

# Paddle's arguments for devices, gradients and NCCL, and two of spawn's.
LEFT_OUT = {"place", "stop_gradient", "nccl_comm_init_option", "nccl_config", "join", "daemon"}


def positional(function):
    parameters = inspect.signature(function).parameters.values()
    return [p for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD and p.name not in LEFT_OUT]


def test_signatures_follow_paddles():
    theirs = pytest.importorskip("paddle.distributed")
    functions = {name for name in dist.__all__ if name.islower()} - {
        "launch",
        "get_mesh_group",
        "einsum",
        "apply",
    }
    for name in functions:
        model = getattr(theirs, name, None) or getattr(theirs.auto_parallel.api, name)
        ours, paddles = positional(getattr(dist, name)), positional(model)
        assert [p.name for p in ours] == [p.name for p in paddles], name
        for mine, other in zip(ours, paddles):
            if other.default is not other.empty and (name, mine.name) not in (
                ("new_group", "timeout"),
                ("irecv", "src"),
            ):
                assert mine.default == other.default, (name, mine.name)
    for op in ("SUM", "MAX", "MIN", "PROD", "AVG"):
        assert dist.ReduceOp[op] == getattr(theirs.ReduceOp, op)


def with_paddles_objects():
    import paddle.distributed as theirs

    mesh, whole = theirs.ProcessMesh([0, 1], dim_names=["x"]), np.arange(6.0).reshape(2, 3)
    rank = dist.get_rank()
    rows = dist.shard_tensor(whole, mesh, [theirs.Shard(0)])
    assert rows.local.tolist() == [whole[rank].tolist()]
    assert dist.reshard(rows, mesh, theirs.Replicate()).local.tolist() == whole.tolist()
    columns = dist.reshard(rows, dist_attr=theirs.DistAttr(mesh, [None, "x"]))
    assert columns.placements == (dist.Shard(1),)
    assert dist.apply("exp", rows, placements=[theirs.Shard(1)]).layout == columns.layout
    for largest in (theirs.Partial, dist.Partial):
        placements = [largest(theirs.ReduceType.kRedMax)]
        tensor = dist.dtensor_from_local(whole + rank, mesh, placements)
        assert tensor.numpy().tolist() == (whole + 1).tolist()
    total = np.array([rank + 2.0])
    for op, expected in ((theirs.ReduceOp.PROD, 6), (theirs.ReduceType.kRedSum, 12)):
        dist.all_reduce(total, op, dist.get_mesh_group(mesh, "x"))
        assert total == expected


def test_paddles_own_objects_are_accepted():
    pytest.importorskip("paddle.distributed")
    dist.spawn(with_paddles_objects, nprocs=2)
