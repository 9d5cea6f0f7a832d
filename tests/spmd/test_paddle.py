"""Arguments have the names, order and defaults of paddle.distributed's."""

import inspect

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
