"""Rules for ops that slide a window: convolutions, pooling, and slices and pads with a stride.

In `RULES` the dims that the window slides along stay whole. Where the pinned layouts cut one,
`WINDOWS` says how the window moves, so that each rank can fetch the halo that it needs.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from planner.interop.jax.halos.assembly import Slide
from planner.interop.jax.rules.calls import Call, Rule, Shards, identity, linear_in_product
from planner.ops import families
from planner.ops.factors import Dim, Linear, OpFactors

Paddings = dict[int, tuple[int, int]]  # what takes the place of the op's own padding, in some dims


class WindowRule(NamedTuple):
    """How an op's window moves, what lies beyond the array, and how a rank runs it on its part."""

    slides: Callable[[Call], list[Slide]]
    fill: Callable[[Shards], Any]
    run: Callable[[Shards, Paddings], Any]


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
        (group + batch, inputs) if batch_groups > 1 else (batch, group + inputs),
        (outputs, inputs),
        (batch, outputs),
    ]
    dims = []
    for shape, spec, own in zip(shapes, numbers, leading):
        known = dict(zip(spec, own))
        dims.append([known.get(at) or made.whole(length) for at, length in enumerate(shape)])
    flops = 2 * math.prod(shapes[2]) * math.prod(shapes[1][at] for at in numbers.rhs_spec[1:])
    return made.op(dims[:2], dims[2:], linear_in_product(call), flops)


def _run_convolution(shards: Shards, paddings: Paddings | None = None) -> Any:
    params, (image, kernel) = shards.call.params, shards.arrays
    numbers = params["dimension_numbers"]
    batch = max(shards.result_shape[numbers.out_spec[0]], 1)
    along = zip(numbers.lhs_spec[2:], params["padding"])
    return shards.bind(
        padding=tuple((paddings or {}).get(dim, own) for dim, own in along),
        feature_group_count=image.shape[numbers.lhs_spec[1]] // kernel.shape[numbers.rhs_spec[1]],
        batch_group_count=max(image.shape[numbers.lhs_spec[0]] // batch, 1),
    )


def _convolution_slides(call: Call) -> list[Slide]:
    """In the gradient of a kernel the roles are swapped: the "kernel" is as long as the image."""
    params, (image, kernel, result) = call.params, call.params["dimension_numbers"]
    found = []
    for at, (dim, kernel_dim, result_dim) in enumerate(zip(image[2:], kernel[2:], result[2:])):
        taps, outputs = call.shapes[1][kernel_dim], call.result_shapes[0][result_dim]
        stride, spacing = params["window_strides"][at], params["rhs_dilation"][at]
        edge = (params["padding"][at][0], params["lhs_dilation"][at])
        if taps > outputs:
            found.append(Slide(dim, kernel_dim, spacing, (outputs - 1) * stride + 1, *edge, True))
        else:
            found.append(Slide(dim, result_dim, stride, (taps - 1) * spacing + 1, *edge))
    return found


def pooling_slides(call: Call) -> list[Slide]:
    """Return how a pooling's window moves, in the dims where it is more than each element."""
    params, ones = call.params, [1] * len(call.params["padding"])
    spacings, dilations = (params.get(name, ones) for name in ("window_dilation", "base_dilation"))
    found = []
    for dim, (before, after) in enumerate(params["padding"]):
        width = (params["window_dimensions"][dim] - 1) * spacings[dim] + 1
        slide = Slide(dim, dim, params["window_strides"][dim], width, before, dilations[dim])
        if after or slide != Slide(dim, dim):
            found.append(slide)
    return found


def _pooling(call: Call) -> OpFactors:
    whole = [slide.dim for slide in pooling_slides(call)]
    linear = [Linear((0,))] if call.primitive.name == "reduce_window_sum" else []
    return families.along(call.shapes, call.result_shapes, whole, linear)


def _run_pooling(shards: Shards, paddings: Paddings) -> Any:
    along = enumerate(shards.call.params["padding"])
    return shards.bind(padding=tuple(paddings.get(dim, own) for dim, own in along))


def _slice_slides(call: Call) -> list[Slide]:
    along = enumerate(zip(call.params["start_indices"], call.params["strides"]))
    slides = [Slide(dim, dim, stride, before=-start) for dim, (start, stride) in along]
    return [own for own in slides if call.shapes[0][own.dim] != call.result_shapes[0][own.dim]]


def run_slice(shards: Shards, paddings: Paddings | None = None) -> Any:
    """Run a slice on a rank's shard, or on its windows along the dims in `paddings`."""
    params, (array,) = shards.call.params, shards.arrays
    starts = [
        0 if dim in (paddings or ()) else at for dim, at in enumerate(params["start_indices"])
    ]
    along = zip(starts, shards.result_shape, params["strides"] or [1] * array.ndim)
    limits = [start + (n - 1) * stride + 1 if n else start for start, n, stride in along]
    return shards.bind(start_indices=tuple(starts), limit_indices=tuple(limits))


def _pad_slides(call: Call) -> list[Slide]:
    along = enumerate(call.params["padding_config"])
    return [Slide(dim, dim, before=own[0], dilation=own[2] + 1) for dim, own in along if any(own)]


def _run_pad(shards: Shards, paddings: Paddings) -> Any:
    along = enumerate(shards.call.params["padding_config"])
    amounts = [(*paddings.get(dim, own[:2]), own[2]) for dim, own in along]
    return shards.bind(padding_config=tuple(amounts))


def _filled_for(op: str) -> Callable[[Shards], Any]:
    return lambda shards: identity(op, shards.call.dtypes[0])


_POOLS = "reduce_window reduce_window_sum reduce_window_max reduce_window_min select_and_gather_add"

RULES = {
    "conv_general_dilated": Rule(_convolution, _run_convolution),
    **dict.fromkeys(_POOLS.split(), Rule(_pooling)),
}
WINDOWS = {
    "conv_general_dilated": WindowRule(_convolution_slides, _filled_for("sum"), _run_convolution),
    "slice": WindowRule(_slice_slides, lambda shards: None, run_slice),
    "pad": WindowRule(_pad_slides, lambda shards: shards.arrays[0], _run_pad),
    **{
        f"reduce_window_{op}": WindowRule(pooling_slides, _filled_for(op), _run_pooling)
        for op in ("sum", "max", "min")
    },
}
