"""Rules for random numbers. Each rank draws only its part of an array, and gets jit's numbers.

With JAX's default generator, the bits at a place are a hash of the key and of that place's number
in the flattened array. So a rank needs only to number its own places as the whole array does.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from placements.regions import Shape
from planner.extras import load
from planner.interop.jax.rules.calls import Call, Rule, Shards
from planner.ops import families
from planner.ops.factors import OpFactors


def leading(call: Call) -> OpFactors:
    """Describe an op that adds or drops dims at the end, like the words of a random key."""
    made, (shape,), result = families.FactorList(), call.shapes, call.result_shapes[0]
    shared = [made.new(length) for length in min(shape, result, key=len)]
    dims = [shared + [made.whole(n) for n in own[len(shared) :]] for own in (shape, result)]
    return made.op(dims[:1], dims[1:] * len(call.result_shapes))


def part_of_draw(keys: Any, bits: int, whole: Shape, firsts: Sequence[Any], part: Shape) -> Any:
    """Return, for each key, the part from indices `firsts` of its random array of shape `whole`."""
    jax, lax = load("jax"), load("jax.lax")
    shape, is_huge = (*keys.shape, *part), math.prod(whole) > 2**32
    with jax.enable_x64(is_huge or bits == 64):
        dtype, modulus = ("uint64", 2**64) if is_huge else ("uint32", 2**32)
        terms = []
        for dim, first in enumerate(firsts):
            indices = lax.iota(dtype, part[dim]) + lax.convert_element_type(first, dtype)
            term = indices * lax.full((), math.prod(whole[dim + 1 :]) % modulus, dtype)
            terms.append(lax.broadcast_in_dim(term, shape, [keys.ndim + dim]))
        places = functools.reduce(lax.add, terms)
        high = (places >> 32).astype("uint32") if is_huge else lax.full(shape, 0, "uint32")
        # The key is not stretched to the full shape, or the hash's loop would carry it so.
        words = jax.random.key_data(keys)
        if keys.ndim:
            words = words.reshape(*keys.shape, *[1] * len(part), 2)
        halves = words[..., 0], words[..., 1]
        threefry = load("jax.extend.random").threefry2x32_p
        first, second = threefry.bind(*halves, high, places.astype("uint32"))
        if bits == 64:
            return (first.astype("uint64") << 32) | second.astype("uint64")
        return (first ^ second).astype(f"uint{bits}")


@functools.cache
def _draws_as_jax_does(bits: int) -> bool:
    """Ask this version of JAX, since the way it numbers places is not a promise."""
    jax = load("jax")

    def agrees() -> Any:
        key = jax.random.key(7, impl="threefry2x32")
        ours = part_of_draw(key, bits, (3, 5), (1, 2), (2, 3))
        return (ours == jax.random.bits(key, (3, 5), f"uint{bits}")[1:, 2:]).all()

    with (
        jax.core.eval_context(),  # this is asked in the middle of a trace
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        jax.enable_x64(bits == 64),
        jax.numpy_dtype_promotion("standard"),
        jax.transfer_guard("allow"),
    ):
        return bool(jax.jit(agrees)())


def _bits(call: Call) -> OpFactors:
    # The older generator pairs each place with one half an array away, and newer versions of JAX
    # can number the places in another order, or draw several arrays at once.
    is_plain = len(call.result_shapes) == 1 and call.params.get("order") is None
    is_plain &= load("jax").config.jax_threefry_partitionable
    if not (is_plain and _draws_as_jax_does(call.params["bit_width"])):
        return leading(call)
    made = families.FactorList()
    dims = [made.new(length) for length in call.result_shapes[0]]
    return made.op([dims[: len(call.shapes[0])]], [dims], flops=math.prod(call.result_shapes[0]))


def _run_bits(shards: Shards) -> Any:
    (keys,), whole = shards.arrays, tuple(shards.call.params["shape"])
    if (part := shards.result_shape[keys.ndim :]) == whole:
        return shards.bind()
    firsts = [shards.first_index(keys.ndim + dim, length) for dim, length in enumerate(whole)]
    drawn = part_of_draw(keys, shards.call.params["bit_width"], whole, firsts, part)
    return [drawn] if shards.call.primitive.multiple_results else drawn


def _key_by_key(
    describe: Callable[[Call], OpFactors], run: Callable[[Shards], Any] = Shards.bind
) -> Rule:
    """Only threefry draws from each key of an array by itself. The others use the first for all."""
    return Rule(lambda call: describe(call) if call.dtypes[0].name == "key<fry>" else None, run)


RULES = {
    "random_bits": _key_by_key(_bits, _run_bits),
    "random_split": _key_by_key(leading),
    "random_fold_in": _key_by_key(lambda call: families.elementwise(call.shapes)),
}
