"""A `shard_map` inside the function: an op whose specs pin its operands and results."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from planner.extras import load
from planner.graph.cuts import Axes, Cut
from planner.graph.strategies import Send, Strategy
from planner.interop.jax import jaxprs
from planner.interop.jax.rules.calls import Call, Rule, Shards
from planner.ops import families
from planner.ops.factors import OpFactors

_KINDS = {
    **dict.fromkeys(["psum", "psum_invariant", "pmax", "pmin"], "all_reduce"),
    **dict.fromkeys(["all_gather", "all_gather_invariant"], "all_gather"),
    "reduce_scatter": "reduce_scatter",
    "all_to_all": "all_to_all",
    "ppermute": "permute",
}


def _axes(names: Any, axis_names: Sequence[Any], sizes: Sequence[int]) -> Axes:
    """Return the axes of a plan's mesh for one of JAX's names, or several, or None."""
    return tuple(
        axis
        for name in (names if isinstance(names, tuple | list) else [names])
        for axis, own in enumerate(axis_names)
        if own == name and sizes[axis] > 1
    )


def _pins(call: Call, axis_names: Sequence[Any], sizes: Sequence[int]) -> Strategy:
    """Return the Cuts that the specs ask for. Axes that the map leaves to XLA cut nothing."""

    def cuts(specs: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> tuple[Cut, ...]:
        entries = [
            [*spec, *[None] * len(shape)][: len(shape)] for spec, shape in zip(specs, shapes)
        ]
        return tuple(Cut(tuple(_axes(it, axis_names, sizes) for it in own)) for own in entries)

    operands = cuts(call.params["in_specs"], call.shapes)
    return Strategy(operands, cuts(call.params["out_specs"], call.result_shapes))


@dataclass(frozen=True)
class OwnCollectives:
    """The collectives that the user wrote in the body. They are the same whatever we choose."""

    sends: tuple[Send, ...]

    @classmethod
    def of(cls, call: Call, axis_names: Sequence[Any], sizes: Sequence[int]) -> OwnCollectives:
        """Read them from a `shard_map`."""

        def walk(closed: Any, times: int) -> Iterator[Send]:
            for eqn in jaxprs.opened(closed)[0].eqns:
                names = eqn.params.get("axis_name", eqn.params.get("axes"))
                if (kind := _KINDS.get(eqn.primitive.name)) and (
                    axes := _axes(names, axis_names, sizes)
                ):
                    for aval in [var.aval for var in eqn.invars]:
                        yield Send(kind, axes, aval.shape, jaxprs.stand_in_dtype(aval.dtype), times)
                trips = eqn.params["length"] if eqn.primitive.name == "scan" else 1
                for body in jaxprs.bodies(eqn):
                    yield from walk(body, times * trips)

        return cls(tuple(walk(call.params["jaxpr"], 1)))

    def __call__(self, way: Strategy) -> tuple[Send, ...]:
        return self.sends


def _describe(call: Call) -> OpFactors:
    made = families.FactorList()
    operands = [[made.new(length, "sum") for length in shape] for shape in call.shapes]
    results = [[made.new(length) for length in shape] for shape in call.result_shapes]
    return made.op(operands, results)


def _evaluate(closed: Any, *arrays: Any) -> list[Any]:
    """Run a body whose types say which values vary by rank, in our map, whose types do not."""
    jax, (jaxpr, constants) = load("jax"), jaxprs.opened(closed)
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arrays), strict=True))

    def read(var: Any) -> Any:
        return jaxprs.literal_array(var) if jaxprs.is_literal(var) else values[var]

    for eqn in jaxpr.eqns:
        name, params, operands = eqn.primitive.name, eqn.params, [*map(read, eqn.invars)]
        with jaxprs.context_of(eqn):
            if name in jaxprs.CONTROL_FLOW:
                params = {key: _traced_again(value) for key, value in params.items()}
            if name in ("pvary", "sharding_constraint"):
                made = operands
            elif name == "psum_invariant":
                made = jax.lax.psum(operands, params["axes"])
            elif name == "all_gather_invariant":
                how = {"axis": params["all_gather_dimension"], "tiled": params["tiled"]}
                made = jax.lax.all_gather(operands, params["axis_name"], **how)
            elif name not in jaxprs.CONTROL_FLOW and (called := jaxprs.called(eqn)) is not None:
                made = _evaluate(called, *operands)
            else:
                made = jaxprs.bind_on_shards(eqn.primitive, operands, params)
                made = made if eqn.primitive.multiple_results else [made]
        values.update(zip(eqn.outvars, made))
    return [*map(read, jaxpr.outvars)]


def _traced_again(param: Any) -> Any:
    """Return a parameter of a loop or a branch, with the types of our map in its jaxprs."""
    if type(param) is tuple:
        return tuple(map(_traced_again, param))
    jax, (jaxpr, _) = load("jax"), jaxprs.opened(param)
    if not hasattr(jaxpr, "eqns"):
        return param
    shapes = [jaxprs.bare(var.aval) for var in jaxpr.invars]
    again = jax.make_jaxpr(functools.partial(_evaluate, param))(*shapes)
    return jaxprs.opened(again)[0] if jaxpr is param else again


def _run(shards: Shards) -> Any:
    return _evaluate(shards.call.params["jaxpr"], *shards.arrays)


RULES = {"shard_map": Rule(_describe, _run, OwnCollectives.of, _pins)}
