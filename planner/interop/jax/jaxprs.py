"""Reading a jaxpr, in the ways that differ between JAX's versions."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from placements import PlacementError
from placements.dtypes import as_dtype
from planner.extras import load

# The primitives that only call a jaxpr on their operands, and the parameter that holds it. The
# function is traced with its derivatives taken, so a custom rule has done its work already.
_CALLS = {
    "jit": "jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
    "call": "call_jaxpr",
    "core_call": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "composite": "jaxpr",
}
MATMULS = ("dot_general", "conv_general_dilated")
CONTROL_FLOW = ("scan", "while", "cond", "checkpoint", "remat2")


def opened(closed: Any) -> tuple[Any, Sequence[Any]]:
    """Return a jaxpr and the values of its constants, whether or not it is a ClosedJaxpr."""
    return getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())


def called(eqn: Any) -> Any:
    """Return the jaxpr that an equation merely calls, or None."""
    return eqn.params.get(_CALLS.get(eqn.primitive.name))


def bodies(eqn: Any) -> list[Any]:
    """Return every jaxpr in an equation's parameters."""
    return list(load("jax.extend.core").jaxprs_in_params(eqn.params))


def is_literal(atom: Any) -> bool:
    """Tell whether an operand is written into its equation, as the 2 of `x * 2` is."""
    return hasattr(atom, "val")


def literal_array(literal: Any) -> np.ndarray[Any, Any]:
    """Return a literal's value, without the mesh that JAX keeps in its type."""
    return np.asarray(literal.val, literal.aval.dtype)


def bind_on_shards(primitive: Any, arrays: Sequence[Any], params: dict[str, Any]) -> Any:
    """Apply a primitive. A sharding that it asks of its result is of the whole array, and goes."""
    params = params | dict.fromkeys(params.keys() & {"sharding", "out_sharding"})
    return primitive.bind(*arrays, **primitive.get_bind_params(params))


def scan_counts(eqn: Any) -> tuple[int, int]:
    """Return how many of a scan's operands are constants, and how many are carries."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carries, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carries)


def call_stack(eqn: Any) -> Hashable:
    """Return something that is equal for the equations of one line, reached by the same calls."""
    if (traceback := eqn.source_info.traceback) is None:
        return None
    codes, offsets = traceback.raw_frames()
    return (*map(id, codes), *offsets)


def source_of(eqn: Any) -> Any:
    """Return a context in which what is traced gets an equation's source line."""
    sources, source = load("jax.extend.source_info_util"), eqn.source_info
    return sources.user_context(source.traceback, name_stack=source.name_stack)


@contextlib.contextmanager
def context_of(eqn: Any) -> Iterator[None]:
    """Take on an equation's source line, and the settings that it was traced under.

    The numbers depend on some, such as `threefry_partitionable`. Only the mesh stays ours.
    """
    known = load("jax.sharding")
    ours = known.get_abstract_mesh()
    with source_of(eqn), eqn.ctx.manager, known.use_abstract_mesh(ours):
        yield


def bare(aval: Any) -> Any:
    """Return a type as a shape and a dtype alone. A token, which has neither, is a scalar."""
    shape, dtype = getattr(aval, "shape", ()), getattr(aval, "dtype", bool)
    return load("jax").ShapeDtypeStruct(shape, dtype, weak_type=getattr(aval, "weak_type", False))


@functools.lru_cache(maxsize=64)
def stand_in_dtype(dtype: Any) -> np.dtype[Any]:
    """Return a dtype, or for one that layouts lack, such as a random key's, one of its size."""
    try:
        return as_dtype(dtype)
    except PlacementError:
        sizes = {8: "uint64", 16: "complex128"}
        return np.dtype(sizes.get(dtype.itemsize, "bool"))
