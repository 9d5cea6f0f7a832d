"""What a function may do that a plan cannot do in the same way. `jax.jit` runs such a function."""

from __future__ import annotations

from typing import Any

from planner.extras import load
from planner.interop.jax import jaxprs

_PRINTS = ("debug_callback", "debug_print")


def obstacle(eqn: Any, mesh: Any) -> str | None:
    """Return what keeps an equation from being run on shards, or None.

    It is asked about each equation but the loops, branches and calls, whose bodies are looked at.
    """
    name, params = eqn.primitive.name, eqn.params
    avals = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    if any(type(aval).__name__ != "ShapedArray" for aval in avals):
        return f"{name} works on something other than plain arrays, such as a mutable reference"
    if _uses_host_memory(eqn):
        return f"{name} works on an array in the host's memory"
    if name == "shard_map":
        return _in_shard_map(eqn, mesh)
    is_ordered = params.get("ordered") or "Ordered" in str(params.get("effect"))
    if name in _PRINTS and not is_ordered and not params["partitioned"]:
        return None
    # `rng_uniform` has no key, so each rank would draw other numbers.
    if eqn.effects or name.endswith("callback") or name == "rng_uniform":
        return f"{name} would run on every rank, and must run once"
    return None


def is_wrong_under_jit(jaxpr: Any, mesh: Any) -> bool:
    """Tell whether XLA is known to split a part of a jaxpr wrongly, so that only a plan will do.

    In JAX 0.10.2, on a mesh of 2 x 2, the gradient of a grouped convolution's kernel comes out
    twice too large. In 0.12.2 it is right.
    """
    if load("jax").__version_info__ >= (0, 12, 2) or sum(n > 1 for n in mesh.axis_sizes) < 2:
        return False
    return any(
        eqn.params.get("batch_group_count", 1) > 1
        or any(is_wrong_under_jit(body, mesh) for body in jaxprs.bodies(eqn))
        for eqn in jaxpr.eqns
        if eqn.primitive.name != "shard_map"  # there the user has done the splitting
    )


def _uses_host_memory(eqn: Any) -> bool:
    """Tell whether an equation reads or writes outside the devices' memory, as offloading does."""
    device = load("jax").memory.Space.Device
    spaces = [getattr(var.aval, "memory_space", device) for var in (*eqn.invars, *eqn.outvars)]
    targets = [*eqn.params.get("devices", ()), eqn.params.get("sharding")]
    return any(space != device for space in spaces) or any(map(is_in_host_memory, targets))


def is_in_host_memory(sharding: Any) -> bool:
    """Tell whether a sharding asks for the host's memory."""
    return getattr(sharding, "memory_kind", None) not in (None, "device")


def _in_shard_map(eqn: Any, mesh: Any) -> str | None:
    params, own = eqn.params, eqn.params["mesh"]
    is_concrete = isinstance(own, load("jax.sharding").Mesh)
    if own.shape_tuple != mesh.shape_tuple or (is_concrete and (own.devices != mesh.devices).any()):
        return "a shard_map is on another mesh"
    if any(spec.unreduced or spec.reduced for spec in (*params["in_specs"], *params["out_specs"])):
        return "a shard_map has unreduced or reduced specs"
    manual = params.get("newly_manual_axes", params.get("manual_axes"))
    if eqn.effects and set(manual) != set(mesh.axis_names):
        return "a shard_map over only some axes has effects"
    return None
