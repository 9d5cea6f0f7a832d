"""A function traced for some shapes, with a PartitionSpec for each argument and result."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from placements import Layout, PlacementError, ProcessMesh
from placements.errors import brief
from planner.cost.topology import Topology
from planner.errors import PlanError, within
from planner.extras import load
from planner.graph import Graph, GraphPlan, plan_graph
from planner.graph.description import Value
from planner.graph.structure import wanted_split
from planner.interop.jax import jaxprs, tracing
from planner.interop.jax.objects import from_mesh, from_sharding


def check_mesh(mesh: Any) -> None:
    """Refuse anything but a Mesh of devices."""
    if not isinstance(mesh, load("jax.sharding").Mesh):
        raise PlacementError(f"mesh must be a jax.sharding.Mesh, not {brief(mesh)}")


def shapes_of(args: Any) -> tuple[tuple[Any, ...], Any]:
    """Return the bare shape and dtype of each leaf of the arguments, and their tree."""
    jax = load("jax")
    leaves, tree = jax.tree.flatten(args)
    try:
        avals = [jax.typeof(leaf) for leaf in leaves]
    except TypeError as error:
        raise PlanError(
            f"arguments must be arrays or their shapes ({str(error).splitlines()[0]}); "
            "bind any others with functools.partial"
        ) from None
    return tuple(jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals), tree


def _spec_of_each(specs: Any, tree: Any, what: str) -> dict[str, Any]:
    """Return each leaf's spec by the leaf's name. One spec may stand for a whole subtree."""
    jax, spec_type = load("jax"), load("jax.sharding").PartitionSpec
    if type(specs) in (list, tuple) and type(tree) in (list, tuple):
        specs = type(tree)(specs)
    found = {}

    def spread(path: Any, spec: Any, subtree: Any) -> None:
        for rest, _ in jax.tree.leaves_with_path(subtree):
            found[what + jax.tree_util.keystr(path + rest)] = spec_type() if spec is None else spec

    try:
        jax.tree.map_with_path(spread, specs, tree, is_leaf=lambda spec: spec is None)
    except (ValueError, TypeError) as error:
        side = "arguments" if what == "in_specs" else "results"
        raise PlanError(f"{what} does not match the function's {side}: {error}") from None
    for name, spec in found.items():
        if not isinstance(spec, spec_type):
            raise PlanError(f"{name} must be a PartitionSpec, not {brief(spec)}")
    return found


class Planned(NamedTuple):
    """A plan, its instructions, JAX's name for each axis of its mesh, and each variable's value."""

    plan: GraphPlan
    body: tracing.Body
    axis_names: list[Any]
    values: dict[Any, Value]


class Program:
    """`jaxpr` takes `constants`, which every rank holds, and then the leaves of the arguments."""

    def __init__(
        self, fn: Callable[..., Any], args: Sequence[Any], mesh: Any, in_specs: Any, out_specs: Any
    ) -> None:
        jax = load("jax")
        self.mesh = mesh
        self.shapes, self.in_tree = shapes_of(tuple(args))
        self.arguments = self.in_tree.unflatten(self.shapes)
        ins = _spec_of_each(in_specs, self.arguments, "in_specs")
        closed, results = jax.make_jaxpr(fn, return_shape=True)(*self.arguments)
        outs = _spec_of_each(out_specs, results, "out_specs")
        result_shapes, self.out_tree = jax.tree.flatten(results)
        self.in_specs, self.out_specs = list(ins.values()), list(outs.values())
        self._inputs = dict(zip(ins, map(self._layout, ins.items(), self.shapes), strict=True))
        self._outputs = dict(zip(outs, map(self._layout, outs.items(), result_shapes), strict=True))
        jaxpr, self.constants = jaxprs.opened(closed)
        partial_eval = load("jax.interpreters.partial_eval")
        if self.constants:
            as_arguments = jax.make_jaxpr(functools.partial(jax.core.eval_jaxpr, jaxpr))
            jaxpr, _ = jaxprs.opened(as_arguments(list(self.constants), *self.shapes))
        self.jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(outs), instantiate=True)

    def _layout(self, named: tuple[str, Any], array: Any) -> Layout:
        name, spec = named
        with within(name):
            try:
                sharding = load("jax.sharding").NamedSharding(self.mesh, spec)
            except Exception as error:  # JAX has a private class for an axis that is used twice
                raise PlanError(str(error)) from None
            if spec.unreduced or spec.reduced:
                raise PlanError(f"{spec} is unreduced or reduced; give a plain PartitionSpec")
            dtype = tracing.stand_in_dtype(array.dtype)
            return from_sharding(sharding, shape=array.shape, dtype=dtype)

    def jit(self, fn: Callable[..., Any]) -> Any:
        """Return `jax.jit` of a function of the same arguments and results, pinned as they are."""
        jax = load("jax")
        ins, outs = (
            tree.unflatten([jax.NamedSharding(self.mesh, spec) for spec in specs])
            for tree, specs in [(self.in_tree, self.in_specs), (self.out_tree, self.out_specs)]
        )
        return jax.jit(fn, in_shardings=ins, out_shardings=outs)

    def planned(self, topology: Topology | None, max_memory: int | None) -> Planned:
        """Return the plan, and what is needed to run it."""
        mesh, names = from_mesh(self.mesh), list(self.mesh.axis_names)
        tracer, body = self._traced(mesh, names)
        if split := wanted_split(tracer.graph):
            axis, major = split
            name, size = mesh.dim_names[axis], mesh.shape[axis]
            mesh = mesh.split_axis(axis, {f"{name}_major": major, f"{name}_minor": size // major})
            names.insert(axis, names[axis])
            tracer, body = self._traced(mesh, names)
        plan = plan_graph(tracer.graph, topology=topology, max_memory=max_memory)
        if tracer.no_rule:
            listed = [name + f" ({n} times)" * (n > 1) for name, n in tracer.no_rule.items()]
            plan.notes.append(f"These have no rule, and run replicated: {', '.join(listed)}")
        return Planned(plan, body, names, tracer.values)

    def _traced(self, mesh: ProcessMesh, names: list[Any]) -> tuple[tracing.Tracer, tracing.Body]:
        parts = [[at for at, own in enumerate(names) if own == n] for n in self.mesh.axis_names]

        def placed(like: Any, dims: Sequence[Sequence[int]]) -> Layout:
            mapping = [[part for axis in axes for part in parts[axis]] for axes in dims]
            dtype = tracing.stand_in_dtype(like.dtype)
            return Layout.from_dims_mapping(mesh, mapping, shape=like.shape, dtype=dtype)

        graph = Graph(mesh)
        inputs = [
            graph.input(placed(var.aval, [()] * var.aval.ndim), "constant")
            for var in self.jaxpr.invars[: len(self.constants)]
        ]
        for name, layout in self._inputs.items():
            inputs.append(graph.input(placed(layout, layout.multi_dims_mapping), name))
        tracer = tracing.Tracer(graph)
        results = tracer.inline(self.jaxpr, inputs)
        exits = list(range(len(graph.ops), len(graph.ops) + len(results)))
        for value, (name, layout) in zip(results, self._outputs.items()):
            graph.output(value, placed(layout, layout.multi_dims_mapping), name)
        return tracer, tracing.Body(list(range(len(inputs))), tracer.instructions, exits)
