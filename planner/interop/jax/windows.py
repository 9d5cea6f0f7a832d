"""Rules for convolutions and pooling. The dims that a window slides along stay whole."""

from __future__ import annotations

import math
from typing import Any

from planner.interop.jax.calls import Call, Rule, Shards
from planner.ops import families
from planner.ops.factors import Dim, Linear, OpFactors


def _convolution(call: Call) -> OpFactors:
    """Batch and output features are kept, and input features are summed.

    A grouped convolution has one more factor, the group. It is the major part of the output
    features, and of the input's features or, in a gradient of the kernel, of the input's batch.
    """
    made, params = families.FactorList(), call.params
    numbers, shapes = params["dimension_numbers"], (*call.shapes, call.result_shapes[0])
    feature_groups, batch_groups = params["feature_group_count"], params["batch_group_count"]
    groups = feature_groups * batch_groups  # at most one of them is over 1
    group: Dim = made.new(groups) if groups > 1 else ()
    batch = made.new(shapes[2][numbers.out_spec[0]])
    inputs = made.new(shapes[1][numbers.rhs_spec[1]], "sum")
    outputs = group + made.new(shapes[1][numbers.rhs_spec[0]] // groups)
    leading = [
        (group * (batch_groups > 1) + batch, group * (feature_groups > 1) + inputs),
        (outputs, inputs),
        (batch, outputs),
    ]
    dims = []
    for shape, spec, own in zip(shapes, numbers, leading):
        known = dict(zip(spec, own))
        dims.append([known.get(at) or made.whole(length) for at, length in enumerate(shape)])
    flops = 2 * math.prod(shapes[2]) * math.prod(shapes[1][at] for at in numbers.rhs_spec[1:])
    return made.op(dims[:2], dims[2:], [Linear((0,)), Linear((1,))], flops)


def _run_convolution(shards: Shards) -> Any:
    params, (image, kernel) = shards.call.params, shards.arrays
    numbers = params["dimension_numbers"]
    batch = max(shards.result_shape[numbers.out_spec[0]], 1)
    return shards.bind(
        feature_group_count=image.shape[numbers.lhs_spec[1]] // kernel.shape[numbers.rhs_spec[1]],
        batch_group_count=max(image.shape[numbers.lhs_spec[0]] // batch, 1),
    )


def _pooling(call: Call) -> OpFactors:
    lists = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    whole = {at for name in lists for at, n in enumerate(call.params.get(name, ())) if n != 1}
    whole |= {at for at, ends in enumerate(call.params["padding"]) if any(ends)}
    is_linear = call.primitive.name in ("reduce_window_sum", "select_and_scatter_add")
    return families.along(call.shapes, call.result_shapes, whole, [Linear((0,))] * is_linear)


_POOLS = """reduce_window reduce_window_sum reduce_window_max reduce_window_min
    select_and_scatter_add select_and_gather_add"""

RULES = {
    "conv_general_dilated": Rule(_convolution, _run_convolution),
    **dict.fromkeys(_POOLS.split(), Rule(_pooling)),
}
