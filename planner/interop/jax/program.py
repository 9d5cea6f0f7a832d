"""A function traced for some shapes, with a sharding for each argument and result."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from placements import Layout, ProcessMesh
from planner.errors import within
from planner.extras import load
from planner.graph import Graph
from planner.graph.cuts import cut_of
from planner.graph.description import Value
from planner.graph.structure import wanted_split
from planner.interop.jax import jaxprs, specs
from planner.interop.jax.objects import from_mesh, from_sharding
from planner.interop.jax.tracing.frames import Survey
from planner.interop.jax.tracing.instructions import Body
from planner.interop.jax.tracing.obstacles import is_in_host_memory
from planner.interop.jax.tracing.tracer import Tracer

FlatFunction = Callable[..., Sequence[Any]]  # from the leaves of the arguments to those of results


class Described(NamedTuple):
    """A program as a graph and its instructions."""

    graph: Graph
    body: Body
    axis_names: list[Any]  # JAX's name for each axis of the graph's mesh
    values: dict[Any, Value]  # by the variables of the jaxpr
    notes: list[str]
    obstacles: list[str]  # why no plan of the graph may be run


class Program:
    """`jaxpr` takes `constants`, which every rank holds, and then the leaves of the arguments.

    `as_written` is the function on those leaves, as `jax.jit` runs it. `is_typed` is False if it
    could not be traced with the Explicit axes of its arguments, so that jit itself would refuse it.
    """

    def __init__(
        self, fn: Callable[..., Any], args: Sequence[Any], mesh: Any, in_specs: Any, out_specs: Any
    ) -> None:
        self.mesh, self._fn, self._out_specs = mesh, fn, out_specs
        self.shapes, self.in_tree = specs.shapes_of(tuple(args))
        ins = specs.sharding_of_each(
            in_specs, self.in_tree.unflatten(self.shapes), mesh, "in_specs"
        )
        self.in_shardings = list(ins.values())
        self._inputs = _layouts(ins, self.shapes)
        self.as_written, closed = self._trace()
        outs = self._out_shardings()
        self.out_shardings = list(outs.values())
        self._outputs = _layouts(outs, closed.out_avals)
        self.out_avals = closed.out_avals
        jaxpr, self.constants = jaxprs.opened(closed)
        partial_eval = load("jax.interpreters.partial_eval")
        if self.constants:
            jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
        self.jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(outs), instantiate=True)

    def _flat(self, *leaves: Any) -> list[Any]:
        results, self.out_tree = load("jax").tree.flatten(self._fn(*self.in_tree.unflatten(leaves)))
        return list(results)

    def _out_shardings(self) -> dict[str, Any]:
        results = self.out_tree.unflatten([0] * self.out_tree.num_leaves)
        return specs.sharding_of_each(self._out_specs, results, self.mesh, "out_specs")

    def _trace(self) -> tuple[FlatFunction, Any]:
        """Return the function as jit runs it, and its jaxpr.

        On Explicit axes, the first of three ways that JAX can trace is taken: with the arguments'
        shardings in their types, with the axes made Auto, or with every argument replicated.
        """
        jax, function, traces = load("jax"), self._flat, []

        def flat(*leaves: Any) -> Any:
            traces.append(jax.make_jaxpr(function)(*leaves))
            return jax.jit(function)(*leaves)  # JAX keeps the trace, so the user's code runs once

        def with_types(*leaves: Any) -> Any:
            return flat(*map(specs.typed, leaves, self.in_shardings))

        def with_auto_axes(*leaves: Any) -> Any:
            auto = jax.sharding.AbstractMesh(self.mesh.axis_sizes, self.mesh.axis_names)
            with jax.sharding.use_abstract_mesh(auto):
                jax.eval_shape(function, *self.shapes)  # for the tree of its results
            ends = [specs.as_type(sharding) for sharding in self._out_shardings().values()]
            with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
                leaves = tuple(map(specs.typed, leaves, self.in_shardings))
                return jax.sharding.auto_axes(flat, out_sharding=ends)(*leaves)

        def with_whole_types(*leaves: Any) -> Any:
            whole = specs.sharding_of(None, self.mesh)
            return flat(*[specs.typed(leaf, whole) for leaf in leaves])

        def traced(way: FlatFunction) -> tuple[FlatFunction, Any]:
            self.is_typed = way is with_types
            jax.eval_shape(way, *self.shapes)
            return way, traces[-1]

        if not self.mesh.explicit_axes:
            return traced(with_types)
        # `jax.make_mesh` gives Explicit axes, also to those whose model was written for Auto ones.
        for way in (with_types, with_auto_axes):
            with contextlib.suppress(Exception):  # JAX has many, and a true fault is raised below
                return traced(way)
        return traced(with_whole_types)

    def lower(self, fn: FlatFunction, donated: Sequence[int] = ()) -> Any:
        """Lower a function of the same leaves, pinned as they are, with some of them donated."""
        pinned = load("jax").jit(
            lambda *leaves: list(fn(*leaves)),
            in_shardings=self.in_shardings,
            out_shardings=self.out_shardings,
            donate_argnums=donated,
        )
        return pinned.lower(*self.shapes)

    def described(self) -> Described:
        """Return the program as a graph.

        It is built again if halos pay, and once more if an axis is better split in two.
        """
        mesh, names = from_mesh(self.mesh), list(self.mesh.axis_names)
        tracer, body = self._build_graph(mesh, names, None)
        first_survey = tracer.surveyed()
        survey = first_survey if first_survey.has_halos else None
        if survey:
            tracer, body = self._build_graph(mesh, names, survey)
        if split := wanted_split(tracer.graph):
            axis, major = split
            name, size = mesh.dim_names[axis], mesh.shape[axis]
            mesh = mesh.split_axis(axis, {f"{name}_major": major, f"{name}_minor": size // major})
            names.insert(axis, names[axis])
            tracer, body = self._build_graph(mesh, names, survey)
        listed = [f"{name} ({n} times)" if n > 1 else name for name, n in tracer.no_rule.items()]
        notes = [f"These have no rule, and run replicated: {', '.join(listed)}"] if listed else []
        obstacles = tracer.obstacles
        if any(map(is_in_host_memory, self.in_shardings + self.out_shardings)):
            obstacles.append("an argument or a result lies in the host's memory")
        values = {var: own for var, own in tracer.values.items() if isinstance(own, Value)}
        return Described(tracer.graph, body, names, values, notes, obstacles)

    def _build_graph(
        self, mesh: ProcessMesh, names: list[Any], survey: Survey | None
    ) -> tuple[Tracer, Body]:
        """Build a graph on `mesh`. `names` has JAX's name for each axis, twice if it is split."""
        parts = [[at for at, own in enumerate(names) if own == n] for n in self.mesh.axis_names]

        def placed(like: Any, dims: Sequence[Sequence[int]]) -> Layout:
            mapping = [[part for axis in axes for part in parts[axis]] for axes in dims]
            dtype = jaxprs.stand_in_dtype(like.dtype)
            return Layout.from_dims_mapping(mesh, mapping, shape=like.shape, dtype=dtype)

        graph = Graph(mesh)
        inputs = [
            graph.input(placed(var.aval, [()] * var.aval.ndim), "constant")
            for var in self.jaxpr.invars[: len(self.constants)]
        ]
        for name, layout in self._inputs.items():
            inputs.append(graph.input(placed(layout, layout.multi_dims_mapping), name))
        tracer = Tracer(graph, self.mesh, names, survey)
        results = [tracer.builder.fit(own, own.shape) for own in tracer.inline(self.jaxpr, inputs)]
        exits = list(range(len(graph.ops), len(graph.ops) + len(results)))
        for value, (name, layout) in zip(results, self._outputs.items()):
            graph.output(value, placed(layout, layout.multi_dims_mapping), name)
        return tracer, Body(list(range(len(inputs))), tracer.builder.instructions, exits)


def _layouts(shardings: dict[str, Any], arrays: Sequence[Any]) -> dict[str, Layout]:
    found = {}
    for (name, sharding), array in zip(shardings.items(), arrays, strict=True):
        with within(name):
            dtype = jaxprs.stand_in_dtype(array.dtype)
            found[name] = from_sharding(sharding, shape=array.shape, dtype=dtype)
        cut_of(found[name], found[name].mesh, name)  # it refuses an uneven one
    return found
