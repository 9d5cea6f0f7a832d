"""Call the function given to `dtensor_from_fn`, for the whole tensor or for one shard."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from placements import PlacementError
from placements.errors import brief, is_sequence
from placements.reading import read_shape
from placements.regions import Shape
from planner.backends.numpy_arrays import Array
from planner.errors import PlanError
from planner.spmd.arguments import readable


class TensorFunction:
    """The call `fn(*args, **kwargs)`. `known` is the whole shape, if a Layout gave one."""

    def __init__(
        self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], known: Shape | None
    ) -> None:
        if not callable(fn):
            raise PlanError(f"fn must be a function, such as numpy.ones, not {brief(fn)}")
        self._keyword = next((name for name in ("shape", "size") if name in kwargs), None)
        names = _parameters(fn)
        if known is not None and not (self._keyword or args) and (names is None or names):
            args = [known]
        self._fn, self._args, self._kwargs = fn, args, kwargs
        self._wants_index = "index" in (names or ()) and "index" not in kwargs
        self.makes_shards = self._wants_index or _is_constant_fill(fn, args, kwargs)

    @property
    def shape(self) -> Shape:
        """The argument `shape` or `size`, or else the first, read as a shape."""
        if not (self._keyword or self._args):
            raise PlanError("give the whole shape as shape=, size= or fn's first argument")
        shape = self._kwargs[self._keyword] if self._keyword else self._args[0]
        return read_shape(shape if is_sequence(shape) else [shape], 1)

    def whole(self) -> Array:
        """Return the whole tensor, which may be an array that the caller also holds."""
        try:
            return _as_array(self._fn(*self._args, **self._kwargs))
        except TypeError as error:
            try:  # a shape given as 8 or [8] suits a function that needs (8,)
                return _as_array(self._call(self.shape))
            except (TypeError, PlacementError, PlanError):
                raise PlanError(f"fn failed with the arguments given: {error}") from error

    def shard(self, shape: Shape, index: Callable[[], tuple[Array, ...]]) -> Array:
        """Return a new array of the values that have this shape and these global indices."""
        try:
            array = _as_array(self._call(shape, **{"index": index()} if self._wants_index else {}))
        except TypeError as error:
            where = f"{self._keyword}=" if self._keyword else "first argument"
            raise PlanError(
                f"fn failed with the shard's shape, {shape}, as its {where}: {error}"
            ) from error
        if array.shape != shape:
            raise PlanError(f"fn was asked for shape {shape}, and returned {array.shape}")
        # An array that the caller also holds must not change, and a new one need not be copied.
        fresh = object()
        alone = sys.getrefcount(array) <= sys.getrefcount(fresh)
        return array if alone and array.flags.owndata and array.flags.writeable else array.copy()

    def _call(self, shape: Shape, **more: Any) -> Any:
        if self._keyword:
            return self._fn(*self._args, **{**self._kwargs, self._keyword: shape, **more})
        return self._fn(shape, *self._args[1:], **self._kwargs, **more)


def _as_array(result: Any) -> Array:
    scalar = isinstance(result, int | float | complex)
    return readable(np.array(result) if scalar else result, "the result of fn")


def _parameters(fn: Any) -> list[str] | None:
    try:
        return list(inspect.signature(fn).parameters)
    except (TypeError, ValueError):  # built in, with no signature
        return None


def _is_constant_fill(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Tell whether every element is the same, so that a smaller shape gives a shard."""
    if isinstance(fn, functools.partial) and not fn.args and "shape" not in fn.keywords:
        fn, kwargs = fn.func, {**fn.keywords, **kwargs}
    if fn is np.full:
        return np.ndim(args[1] if len(args) > 1 else kwargs.get("fill_value", 0)) == 0
    return any(fn is fill for fill in (np.zeros, np.ones, np.empty))
