"""Equations that are planned as the simpler ones that they stand for."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from planner.extras import load
from planner.interop.jax import jaxprs
from planner.interop.jax.rules.lookups import Lookup

Function = Callable[..., Any]


def rewritten(eqn: Any, constants: Sequence[tuple[Any, ...] | None]) -> Any:
    """Return a jaxpr of the same operands and results as an equation, or None to keep it."""
    name, params = eqn.primitive.name, eqn.params
    function: Function | None = None
    if name in ("argmax", "argmin"):
        how = {"axis": params["axes"][0], "dtype": params["index_dtype"]}
        function = functools.partial(_first_extreme, **how, largest=name == "argmax")
    elif name == "while":
        function = _with_one_test(params)
    elif name in ("gather", "scatter", "scatter-add") and (index := constants[1]):
        function = _on_one_block(eqn, index)
    if function is None:
        return None
    return load("jax").make_jaxpr(function)(*[jaxprs.bare(var.aval) for var in eqn.invars])


def only_body(eqn: Any, platform: str) -> tuple[Any, list[int]] | None:
    """Return the only one of an equation's jaxprs that runs, and which operands it takes."""
    params, every = eqn.params, list(range(len(eqn.invars)))
    if eqn.primitive.name == "custom_linear_solve":  # the other jaxprs are for derivatives
        counts = params["const_lengths"]
        own = every[counts.matvec + counts.vecmat :][: counts.solve]
        return params["jaxprs"].solve, own + every[sum(counts) :]
    for at, platforms in enumerate(params.get("branches_platforms") or ()):
        if platforms is None or platform in platforms:
            return params["branches"][at], every[1:]
    return None


def _first_extreme(array: Any, axis: int, dtype: Any, largest: bool) -> Any:
    """Compute argmax or argmin from two plain reductions, so that the dim may stay cut."""
    jnp, lax = load("jax.numpy"), load("jax.lax")
    extreme = (jnp.max if largest else jnp.min)(array, axis, keepdims=True)
    places = lax.broadcasted_iota("int32", array.shape, axis)
    is_hit = (array == extreme) | (array != array)  # a NaN wins, as in numpy
    return jnp.where(is_hit, places, array.shape[axis]).min(axis).astype(dtype)


def _on_one_block(eqn: Any, index: Sequence[int]) -> Function | None:
    """Return a lookup at one known place, such as `u.at[1:-1].set(v)`, as a slice or an update."""
    lax, name, lookup = load("jax.lax"), eqn.primitive.name, Lookup.of(eqn.params)
    table, indices = (var.aval.shape for var in eqn.invars[:2])
    rows = (eqn.outvars if name == "gather" else eqn.invars)[-1].aval.shape
    # `u.at[1:-1].apply(f)` is a plain scatter too, with f in its parameters and no true update.
    if len(indices) != 1 or (name == "scatter" and eqn.params["update_jaxpr"] is not None):
        return None
    lengths = {own: rows[at] for at, own in lookup.along_table(table).items()}
    block = [lengths.get(dim, 1) for dim in range(len(table))]
    places = dict(zip(lookup.index_map, itertools.cycle(index)))
    starts = [places.get(dim, 0) for dim in range(len(table))]
    limits = [start + length for start, length in zip(starts, block)]
    is_inside = all(0 <= a < b <= length for a, b, length in zip(starts, limits, table))
    if not is_inside or all(length == table[dim] for dim, length in lengths.items()):
        return None  # whole rows are well served by the rules for lookups

    def function(array: Any, _: Any, update: Any = None) -> Any:
        if name == "gather":
            return lax.slice(array, starts, limits).reshape(rows)
        update = update.reshape(block)
        if name == "scatter-add":
            update += lax.slice(array, starts, limits)
        return lax.dynamic_update_slice(array, update, starts)

    return function


def _with_one_test(params: dict[str, Any]) -> Function | None:
    """Return a `while` under `vmap` as a plain loop, or None if it is plain already.

    Such a loop has a test for each example. It runs while any is true, and the others stand still.
    """
    jax, lax = load("jax"), load("jax.lax")
    (test, test_own), (body, body_own) = map(
        jaxprs.opened, (params["cond_jaxpr"], params["body_jaxpr"])
    )
    if not test.outvars[0].aval.shape:
        return None
    tested, fixed = params["cond_nconsts"], params["body_nconsts"]

    def loop(*arrays: Any) -> Any:
        def goes_on(carries: list[Any]) -> Any:
            return jax.core.eval_jaxpr(test, test_own, *arrays[:tested], *carries)[0]

        def once(carries: list[Any]) -> list[Any]:
            made = jax.core.eval_jaxpr(body, body_own, *arrays[tested : tested + fixed], *carries)
            mask = goes_on(carries)
            return [
                lax.select(lax.broadcast_in_dim(mask, new.shape, range(mask.ndim)), new, old)
                for new, old in zip(made, carries)
            ]

        return lax.while_loop(lambda it: goes_on(it).any(), once, [*arrays[tested + fixed :]])

    return loop
