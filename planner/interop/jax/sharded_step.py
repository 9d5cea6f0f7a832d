"""`autoshard`: plan every layout of a JAX function, and run that plan as one `shard_map`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

from placements.errors import brief
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.extras import load
from planner.graph import GraphPlan
from planner.interop.jax.collectives import Rank
from planner.interop.jax.program import Program, check_mesh, shapes_of
from planner.interop.jax.running import Runner
from planner.search.reshard import checked_request
from planner.units import byte_count


def autoshard(
    fn: Callable[..., Any],
    *,
    mesh: Any,
    in_specs: Any,
    out_specs: Any,
    topology: Topology | None = None,
    max_memory: int | str | None = None,
) -> ShardedStep:
    """Return `fn` compiled for a mesh, with the cheapest layouts between its pinned ends.

    The specs are pytrees of PartitionSpecs, as in `jax.shard_map`, but `fn` sees whole arrays.
    The plan moves the fewest bytes, or takes the least time on `topology`, and a rank holds at
    most `max_memory`. It is made at the first call with each set of shapes.
    """
    if not callable(fn):
        raise PlanError(f"expected a function, not {brief(fn)}")
    check_mesh(mesh)
    checked_request("regular", topology)
    limit = None if max_memory is None else byte_count(max_memory, "max_memory")
    trace = functools.partial(Program, fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs)
    return ShardedStep(fn, trace, topology, limit)


class ShardedStep:
    """What `autoshard` returns. It is called and lowered as the result of `jax.jit` is."""

    def __init__(
        self,
        fn: Callable[..., Any],
        trace: Callable[[Any], Program],
        topology: Topology | None,
        limit: int | None,
    ) -> None:
        self._fn, self._trace, self._topology, self._limit = fn, trace, topology, limit
        self._known: dict[Hashable, tuple[GraphPlan, Any]] = {}

    def __call__(self, *args: Any) -> Any:
        return self._prepared(args)[1](*args)

    def lower(self, *args: Any) -> Any:
        """Return the `jax.stages.Lowered` for some arrays, or for their shapes."""
        return self._prepared(args)[1].lower(*args)

    def plan(self, *args: Any) -> GraphPlan:
        """Return the plan for some arrays, or for their shapes."""
        return self._prepared(args)[0]

    def _prepared(self, args: tuple[Any, ...]) -> tuple[GraphPlan, Any]:
        key = shapes_of(args)
        if key not in self._known:
            self._known[key] = self._build(self._trace(args))
        return self._known[key]

    def _build(self, program: Program) -> tuple[GraphPlan, Any]:
        jax = load("jax")
        plan, body, axis_names, _ = program.planned(self._topology, self._limit)
        rank = Rank(axis_names, plan.graph.mesh.shape)
        specs = (*[jax.sharding.PartitionSpec()] * len(program.constants), *program.in_specs)
        on_shards = jax.shard_map(
            lambda *shards: Runner(plan, rank).run_body(body, shards),
            mesh=program.mesh,
            in_specs=specs,
            out_specs=program.out_specs,
            check_vma=False,  # JAX has no type for a shard that is an addend along an Auto axis
        )

        def run(*args: Any) -> Any:
            arrays = zip([*program.constants, *jax.tree.leaves(args)], specs)
            typed = [_typed(array, spec, program.mesh) for array, spec in arrays]
            return program.out_tree.unflatten(on_shards(*typed))

        # The plan has no trace of the function's custom derivatives or of stop_gradient. So a
        # derivative that is taken from outside is that of the function itself, laid out by XLA.
        step = jax.custom_jvp(run)
        step.defjvp(lambda primals, tangents: jax.jvp(self._fn, primals, tangents))
        return plan, program.jit(step)


def _typed(array: Any, spec: Any, mesh: Any) -> Any:
    """Put the Explicit axes of a spec into an array's type, where `shard_map` looks for them."""
    if not mesh.explicit_axes:
        return array
    known = load("jax.sharding")
    entries = [entry if isinstance(entry, tuple) else (entry,) for entry in spec]
    explicit = [tuple(name for name in own if name in mesh.explicit_axes) for own in entries]
    return known.reshard(array, known.NamedSharding(mesh, known.PartitionSpec(*explicit)))
