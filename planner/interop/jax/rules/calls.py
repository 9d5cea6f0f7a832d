"""What a rule for a JAX primitive is given, and what it supplies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from placements.regions import Shape
from planner.extras import load
from planner.graph.description import Sends
from planner.graph.strategies import Strategy
from planner.interop.jax import jaxprs
from planner.interop.jax.collectives import Rank
from planner.interop.jax.halos.patchwork import margin
from planner.ops.factors import Linear, OpFactors


class Call(NamedTuple):
    """One use of a primitive, with the shapes of the whole arrays.

    `constants` has the elements of each operand that is known when the function is traced, such as
    `(0.5,)` for an array that is 0.5 throughout, and None for each other operand.
    """

    primitive: Any
    params: dict[str, Any]
    shapes: tuple[Shape, ...]
    dtypes: tuple[Any, ...]
    result_shapes: tuple[Shape, ...]
    constants: tuple[tuple[Any, ...] | None, ...] = ()


class Shards(NamedTuple):
    """A call as one rank runs it."""

    call: Call
    arrays: Sequence[Any]
    strategy: Strategy
    rank: Rank

    @property
    def result_shape(self) -> Shape:
        """The shape of this rank's shard of the first result."""
        return self.strategy.results[0].local_shape(self.call.result_shapes[0], self.rank.sizes)

    def first_index(self, dim: int, true_length: int) -> Any:
        """Return the index at which this rank's shard of the result begins along a dim."""
        start = self.rank.index(self.strategy.results[0].dims[dim]) * self.result_shape[dim]
        return start - margin(true_length, self.call.result_shapes[0][dim])

    def bind(self, *arrays: Any, **changes: Any) -> Any:
        """Apply the primitive to this rank's shards or to other arrays, with other parameters."""
        params = self.call.params | changes
        return jaxprs.bind_on_shards(self.call.primitive, arrays or self.arrays, params)


class Rule(NamedTuple):
    """How a primitive may be cut (None if this use of it cannot be), and how a rank runs it.

    `sends` gives the collectives that `run` makes itself, and `pins` the only way in which it can
    run. Both also take JAX's name for each axis of the plan's mesh, and the sizes of those axes.
    """

    describe: Callable[[Call], OpFactors | None]
    run: Callable[[Shards], Any] = Shards.bind
    sends: Callable[[Call, Sequence[Any], Sequence[int]], Sends] | None = None
    pins: Callable[[Call, Sequence[Any], Sequence[int]], Strategy] | None = None


def is_a(dtype: Any, kind: str) -> bool:
    """Tell whether a dtype is of a kind such as "inexact", or "extended" as a random key's is."""
    kinds = load("jax.dtypes" if kind == "extended" else "jax.numpy")
    return bool(load("jax.dtypes").issubdtype(dtype, getattr(kinds, kind)))


def linear_in_product(call: Call) -> list[Linear]:
    """Return the operands of a product that may be addends: each, if they are integers.

    For floats the sum of the products is not the product of the sum. With addends 3 and 0,
    `x * inf` is inf and the products add up to NaN. Only a constant that enlarges nothing is safe.
    """
    if not any(is_a(dtype, "inexact") for dtype in call.dtypes[:2]):
        return [Linear((0,)), Linear((1,))]
    left, right = call.constants[:2]
    return [
        Linear((at,))
        for at, other in ((0, right), (1, left))
        if other and all(abs(n) <= 1 for n in other)
    ]


def identity(op: str, dtype: Any) -> Any:
    """Return the value that a sum, a maximum or the like ignores."""
    jnp = load("jax.numpy")
    if op == "sum" or dtype.kind == "b":
        return jnp.array(op in ("min", "all"), dtype)
    if is_a(dtype, "integer"):
        return jnp.array(jnp.iinfo(dtype).min if op == "max" else jnp.iinfo(dtype).max, dtype)
    has_inf = np.isinf(np.array(np.inf).astype(dtype))  # most float8s have none
    largest = jnp.inf if has_inf else jnp.finfo(dtype).max
    return jnp.array(-largest if op == "max" else largest, dtype)
