"""On the cases that Paddle infers soundly, we never move more than its choice does."""

import json
import math
import os

import numpy as np

from placements import Layout, ProcessMesh
from planner import plan_reshard
from planner.ops import infer
from tests.support.data import ROOT

CASES = json.loads((ROOT / "tests/data/paddle_spmd_rules.json").read_text())["cases"]
STRIDE = 1 if os.environ.get("RESHARD_TEST_OP_CASES") else 13  # .ci/checks/ops tries them all
RENAMED = {"unsqueeze": "expand_dims", "unbind": "unstack", "concat": "concatenate"}


def matmul_equation(a, b, attrs):
    left = "j" if a.ndim == 1 else "...ji" if attrs["trans_x"] else "...ij"
    right = "j" if b.ndim == 1 else "...kj" if attrs["trans_y"] else "...jk"
    return f"{left},{right}->...{'i' * (a.ndim > 1)}{'k' * (b.ndim > 1)}"


def in_numpys_words(op, attrs, tensors):
    """Return our name, arguments and options for one of Paddle's calls."""
    x, axis = tensors[0], attrs.get("axis")
    match op:
        case "matmul":
            return "einsum", [matmul_equation(*tensors, attrs), *tensors], {}
        case "einsum":
            return op, [attrs["equation"], *tensors], {}
        case "sum" | "max" | "min" | "prod" | "logsumexp" | "argmax":
            return op, [x, axis], {"keepdims": attrs.get("keep_dim", attrs.get("keepdims"))}
        case "reshape" | "transpose" | "tile" | "triu":
            return op, [x, *attrs.values()], {}
        case "flatten":
            start, stop = (attrs[end] % x.ndim for end in ("start_axis", "stop_axis"))
            middle = math.prod(x.shape[start : stop + 1])
            return "reshape", [x, (*x.shape[:start], middle, *x.shape[stop + 1 :])], {}
        case "layer_norm":
            return op, tensors, {"axis": attrs["begin_norm_axis"]}
        case "concat" | "stack":
            return RENAMED.get(op, op), [tensors, axis], {}
        case "split" | "split_with_num":
            return "split", [x, attrs.get("num") or np.cumsum(attrs["sections"])[:-1], axis], {}
        case "slice" | "strided_slice":
            steps = attrs.get("strides") or [1] * x.ndim
            cuts = dict(zip(attrs["axes"], map(slice, attrs["starts"], attrs["ends"], steps)))
            return "getitem", [x, tuple(cuts.get(dim, slice(None)) for dim in range(x.ndim))], {}
        case "expand_as":
            return "broadcast_to", [x, attrs["target_shape"]], {}
        case "topk":
            return op, [x, attrs["k"], axis], {}
        case "roll":
            return op, [x, attrs["shifts"], axis], {}
        case "pad":
            return op, [x, np.reshape(attrs["paddings"], (-1, 2))], {}
    return RENAMED.get(op, op), tensors, {} if axis is None else {"axis": axis}


def test_no_more_traffic_than_paddles_choice():
    assert len(CASES) == 555
    cheaper = 0
    for op, attrs, axes, operands, results in CASES[::STRIDE]:
        mesh = ProcessMesh.from_shape(axes)

        def layout(shape, mapping, partial, dtype="float32", mesh=mesh):
            return Layout.from_dims_mapping(
                mesh, mapping, shape=shape, partial=partial, dtype=dtype
            )

        given = [layout(*operand[:3]) for operand in operands]
        name, args, options = in_numpys_words(op, attrs, given)
        ours = infer(name, *args, **options)
        # Only the operands that we have count: `expand_as` takes a second one just for its shape.
        theirs = sum(
            plan_reshard(src, layout(shape, *inferred)).traffic_bytes
            for src, (shape, _, _, *inferred) in zip(given[: len(ours.inputs)], operands)
        )
        assert ours.traffic_bytes <= theirs, (op, attrs, axes, operands)
        cheaper += ours.traffic_bytes < theirs
        # Nor do we if the results must end where Paddle leaves them.
        # Paddle marks a cut `prod` as a Partial sum, where the ranks' results must be multiplied.
        dst = [
            layout(
                end.shape,
                mapping,
                {int(a): op if op == "prod" else kind for a, kind in partial.items()},
                end.dtype,
            )
            for end, (mapping, partial) in zip(ours.layouts, results)
        ]
        backwards = infer(name, *args, dst=dst, **options)
        assert backwards.traffic_bytes <= theirs, (op, attrs, axes, operands)
    print(f"{cheaper} of {len(CASES[::STRIDE])} cases move less than Paddle's choice")
    assert cheaper
