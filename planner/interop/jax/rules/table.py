"""The table of JAX primitives: the factors of each, and how a rank runs it on its shards."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

from planner.extras import load
from planner.interop.jax.rules import draws, inner_maps, lookups, ragged, slices, unpooling, windows
from planner.interop.jax.rules.calls import Call, Rule, Shards, is_a, linear_in_product
from planner.ops import families
from planner.ops.factors import Linear, OpFactors

_ELEMENTWISE = """abs acos acosh acospi and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex cos cosh cospi digamma eq eq_to erf erf_inv
    erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac integer_pow
    is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min ne nextafter not
    one_minus_square or polygamma population_count pow random_clone random_seed
    reduce_precision regularized_incomplete_beta rem round rsqrt shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square tan tanh tanpi threefry2x32 xor zeta"""
# Linear algebra on the last two dims of the first operand. All dims before those are a batch.
_ON_MATRICES = """cholesky eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd
    triangular_solve tridiagonal"""
_FIRST, _BOTH = Linear((0,)), Linear((0, 1))


def _elementwise(*linear: Linear) -> Rule:
    """Make the rule of an elementwise op."""
    return Rule(lambda call: families.elementwise(call.shapes, linear, len(call.result_shapes)))


def _divide(call: Call) -> OpFactors:
    """Addends may be divided one by one only by a constant that enlarges none: 0 / 0 is NaN."""
    divisors = call.constants[1]
    is_safe = is_a(call.dtypes[0], "inexact") and divisors and all(abs(n) >= 1 for n in divisors)
    return families.elementwise(call.shapes, [_FIRST] if is_safe else [])


def _convert(call: Call) -> OpFactors:
    """Addends may be widened one by one. To round each of them would not be to round their sum."""
    old, new = call.dtypes[0], call.params["new_dtype"]
    widens = is_a(old, "inexact") and is_a(new, "inexact") and new.itemsize > old.itemsize
    return families.elementwise(call.shapes, [_FIRST] if widens or old == new else [])


def _select(call: Call) -> OpFactors:
    return families.elementwise(call.shapes, [Linear(tuple(range(1, len(call.shapes))))])


def _dot(call: Call) -> OpFactors:
    (left_summed, right_summed), (left_batch, right_batch) = call.params["dimension_numbers"]
    left = list(range(len(call.shapes[0])))
    paired = dict(zip((*right_summed, *right_batch), (*left_summed, *left_batch)))
    right = [paired.get(at, len(left) + at) for at in range(len(call.shapes[1]))]
    own = [label for label in left + right if label not in paired.values()]
    op = families.contraction([left, right], [*left_batch, *own], call.shapes)
    return dataclasses.replace(op, linear=tuple(linear_in_product(call)))


def _reduce(op: str | None) -> Rule:
    def describe(call: Call) -> OpFactors:
        is_bitwise = op in ("any", "all") and call.dtypes[0].kind != "b"
        is_unordered = op != "sum" and call.dtypes[0].kind == "c"
        cut_by = None if is_bitwise or is_unordered else op
        return families.reduction(call.shapes[0], call.params["axes"], cut_by)

    def run(shards: Shards) -> Any:
        found, axes = shards.bind(), shards.strategy.finish
        return shards.rank.combine(found, op, axes) if op and axes else found

    return Rule(describe, run)


def _along(
    whole: Callable[[Call], Collection[int]],
    linear: int | None = 0,
    run: Callable[[Shards], Any] = Shards.bind,
) -> Rule:
    """Make the rule of an op that works along the dims that `whole` gives, which are not cut.

    The op is linear in its first `linear` operands together, or with None in all of them.
    """

    def describe(call: Call) -> OpFactors:
        group = tuple(range(len(call.shapes) if linear is None else linear))
        groups = [Linear(group)] if group else []
        return families.along(call.shapes, call.result_shapes, whole(call), groups)

    return Rule(describe, run)


def _dim_in(name: str) -> Callable[[Call], list[int]]:
    """Return a function that reads a dim from a call's parameter. Without that, it is the last."""
    return lambda call: [call.params.get(name, len(call.shapes[0]) - 1)]


def _resized(call: Call) -> list[int]:
    """Return the dims in which the operands and the result are not all of one length."""
    shapes = [shape for shape in call.shapes + call.result_shapes if shape]
    return [at for at, lengths in enumerate(zip(*shapes)) if len(set(lengths)) > 1]


def _padded(call: Call) -> list[int]:
    return [at for at, amounts in enumerate(call.params["padding_config"]) if any(amounts)]


def _stacking(call: Call) -> OpFactors:
    """Describe stack or unstack: the larger side has one more dim, which stays whole."""
    made, axis = families.FactorList(), call.params["axis"]
    count = max(len(call.shapes), len(call.result_shapes))
    dims = [made.new(length) for length in min(call.shapes[0], call.result_shapes[0], key=len)]
    rows, stack = [dims] * count, [[*dims[:axis], made.whole(count), *dims[axis:]]]
    operands, results = (rows, stack) if call.primitive.name == "stack" else (stack, rows)
    return made.op(operands, results, [Linear(tuple(range(len(operands))))])


def _reshape(call: Call) -> OpFactors:
    """A reshape may transpose its operand first."""
    (shape,), is_squeeze = call.shapes, call.primitive.name == "squeeze"
    order = list((None if is_squeeze else call.params["dimensions"]) or range(len(shape)))
    op = families.reshape(tuple(shape[at] for at in order), call.result_shapes[0])
    dims = tuple(op.operands[0][order.index(at)] for at in range(len(shape)))
    return dataclasses.replace(op, operands=(dims,))


def _broadcast(call: Call) -> OpFactors:
    places = call.params["broadcast_dimensions"]
    return families.broadcast(call.shapes[0], call.result_shapes[0], places)


def _iota(call: Call) -> OpFactors:
    """Whole numbers can be counted from a shard's start. Short floats would round differently."""
    made, is_exact = families.FactorList(), not is_a(call.params["dtype"], "inexact")
    lengths = enumerate(call.result_shapes[0])
    along = call.params["dimension"]
    return made.op([], [[made.new(n, whole=at == along and not is_exact) for at, n in lengths]])


def _run_iota(shards: Shards) -> Any:
    found, dim = shards.bind(shape=shards.result_shape), shards.call.params["dimension"]
    if found.shape[dim] == (length := shards.call.params["shape"][dim]):
        return found
    return found + shards.first_index(dim, length).astype(found.dtype)


def _batched(core: int) -> Rule:
    """Make the rule of an op that needs the last `core` dims of its first operand whole."""

    def describe(call: Call) -> OpFactors:
        made = families.FactorList()
        batch = [made.new(length) for length in call.shapes[0][:-core]]
        operands, results = (
            [batch + [made.whole(length) for length in shape[len(batch) :]] for shape in shapes]
            for shapes in (call.shapes, call.result_shapes)
        )
        return made.op(operands, results)

    return Rule(describe)


def _printing(call: Call) -> OpFactors:
    return families.replicated(call.shapes, ())


def _run_once(shards: Shards) -> Any:
    """Under `jax.jit` a print sees whole arrays, and runs on the first device alone."""
    is_first = shards.rank.index(tuple(range(len(shards.rank.sizes)))) == 0
    return load("jax.lax").cond(is_first, shards.bind, list)


_TABLE = {
    _ELEMENTWISE: _elementwise(),
    "add add_any sub": _elementwise(_BOTH),
    "conj imag neg real": _elementwise(_FIRST),
    "mul": Rule(lambda call: families.elementwise(call.shapes, linear_in_product(call))),
    "div": Rule(_divide),
    "convert_element_type": Rule(_convert),
    "select_n": Rule(_select),
    "bitcast_convert_type random_unwrap random_wrap": Rule(draws.leading),
    "dot_general": Rule(_dot),
    "reduce_sum": _reduce("sum"),
    "reduce_max": _reduce("max"),
    "reduce_min": _reduce("min"),
    "reduce_or": _reduce("any"),
    "reduce_and": _reduce("all"),
    "reduce_prod reduce_xor": _reduce(None),
    "cumsum": _along(_dim_in("axis"), linear=1),
    "cumlogsumexp cummax cummin cumprod top_k": _along(_dim_in("axis")),
    "sort": _along(_dim_in("dimension")),
    "rev": _along(lambda call: call.params["dimensions"], linear=1),
    "concatenate": _along(_dim_in("dimension"), linear=None),
    "split": _along(_dim_in("axis"), linear=1),
    "tile": _along(_resized, linear=1),
    "pad": _along(_padded, linear=2),
    "slice": _along(_resized, linear=1, run=windows.run_slice),
    "stack unstack": Rule(_stacking),
    "transpose": Rule(lambda call: families.transpose(call.shapes[0], call.params["permutation"])),
    "reshape": Rule(_reshape, lambda shards: shards.bind(new_sizes=shards.result_shape)),
    "squeeze": Rule(_reshape),
    "broadcast_in_dim": Rule(_broadcast, lambda shards: shards.bind(shape=shards.result_shape)),
    "iota": Rule(_iota, _run_iota),
    _ON_MATRICES: _batched(2),
    "lu_pivots_to_permutation tridiagonal_solve": _batched(1),
    "debug_callback debug_print": Rule(_printing, _run_once),
}
RULES = {name: rule for names, rule in _TABLE.items() for name in names.split()}
RULES |= draws.RULES | inner_maps.RULES | lookups.RULES | ragged.RULES | slices.RULES
RULES |= unpooling.RULES | windows.RULES

# These only label or place a value, and the plan decides where values are.
_LABELS = "copy device_put layout_constraint mesh_cast name reshard sharding_constraint"
UNCHANGING = frozenset([*_LABELS.split(), "stop_gradient"])


def factors_of(call: Call, result_dtype: Any) -> OpFactors | None:
    """Describe a call of a primitive in the table."""
    op = RULES[call.primitive.name].describe(call)
    if op is None:
        return None
    # Integer addends may have wrapped around, which cancels out only at their own width.
    widened = {at for at, own in enumerate(call.dtypes) if own != result_dtype}
    groups = [
        group
        for group in op.linear
        if all(at not in widened or is_a(call.dtypes[at], "inexact") for at in group.operands)
    ]
    return dataclasses.replace(op, linear=tuple(groups))


def run_whole(shards: Shards) -> Any:
    """Run a primitive that has no rule."""
    if shards.call.primitive.name != "fft":
        return shards.bind()
    # XLA's FFT for CPUs fails on the order in memory that a collective along a minor dim asks for.
    layouts, (array,) = load("jax.experimental.layout"), shards.arrays
    row_major = layouts.Layout(tuple(range(array.ndim)))
    made = shards.bind(layouts.with_layout_constraint(array, row_major))
    return layouts.with_layout_constraint(made, row_major)
