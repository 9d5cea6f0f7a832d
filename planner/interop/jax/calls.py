"""What a rule for a JAX primitive is given, and what it supplies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from planner.graph.strategies import Strategy
from planner.interop.jax.collectives import Rank
from planner.ops.factors import OpFactors, Shape


class Call(NamedTuple):
    """One use of a primitive, with the shapes of the whole arrays."""

    primitive: Any
    params: dict[str, Any]
    shapes: tuple[Shape, ...]
    dtypes: tuple[Any, ...]
    result_shapes: tuple[Shape, ...]


class Shards(NamedTuple):
    """A call as one rank runs it."""

    call: Call
    arrays: list[Any]
    strategy: Strategy
    rank: Rank

    @property
    def result_shape(self) -> Shape:
        """The shape of this rank's shard of the first result."""
        return self.strategy.results[0].local_shape(self.call.result_shapes[0], self.rank.sizes)

    def bind(self, *arrays: Any, **changes: Any) -> Any:
        """Apply the primitive to this rank's shards or to other arrays, with other parameters."""
        primitive, params = self.call.primitive, self.call.params | changes
        # A sharding that the program asks of a result is about the whole array, not a shard.
        params |= dict.fromkeys(params.keys() & {"sharding", "out_sharding"})
        return primitive.bind(*(arrays or self.arrays), **primitive.get_bind_params(params))


class Rule(NamedTuple):
    """How a primitive may be cut (None if this use of it cannot be), and how a rank runs it."""

    describe: Callable[[Call], OpFactors | None]
    run: Callable[[Shards], Any] = Shards.bind
