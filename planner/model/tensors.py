"""A model as its tensors' names, shapes and dtypes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from placements.dtypes import as_dtype
from placements.errors import brief
from placements.reading import read_shape
from placements.regions import Shape
from planner.errors import PlanError, within
from planner.files import check_keys

MAX_TENSORS = 2_000_000
MAX_NAME = 4096
ON_PURPOSE = (
    "if a part of the model is what you want, add --allow-partial (allow_partial=True), and "
    "replace any --hf by --merge"
)
DType = np.dtype[Any]
Spec = tuple[Shape, DType]


def checked_name(name: object) -> str:
    """Refuse anything but a string of a sensible length."""
    if not isinstance(name, str) or len(name) > MAX_NAME:
        raise PlanError(f"a tensor's name is up to {MAX_NAME} characters, not {brief(name)}")
    return name


def checked_spec(shape: Any, dtype: Any) -> Spec:
    """Return a shape and a dtype in their standard forms."""
    found = as_dtype(dtype)
    return read_shape(shape, found.itemsize), found


def model_specs(model: Mapping[str, Any]) -> dict[str, Spec]:
    """Read a dict whose values are arrays, (shape, dtype) pairs or {"shape", "dtype"} tables."""
    if not isinstance(model, Mapping):
        raise PlanError(f"a model is a dict from name to (shape, dtype), not {brief(model)}")
    if len(model) > MAX_TENSORS:
        raise PlanError(f"{len(model)} tensors are past the limit, {MAX_TENSORS}")
    specs = {}
    seen: dict[object, Spec] = {}
    for name, value in model.items():
        checked_name(name)
        try:
            shape, dtype = _pair(value)
            # (1,) equals (True,) and (1.0,), which are not shapes, so only plain ones are shared.
            if isinstance(dtype, str | np.dtype) and _is_plain(shape):
                if (key := (tuple(shape), dtype)) not in seen:
                    seen[key] = checked_spec(shape, dtype)
                specs[name] = seen[key]
            else:
                specs[name] = checked_spec(shape, dtype)
        except ValueError:
            with within(f"tensor {brief(name)}"):
                raise
    return specs


def _is_plain(shape: object) -> bool:
    return isinstance(shape, tuple | list) and all(type(length) is int for length in shape)


def _pair(value: Any) -> tuple[Any, Any]:
    if isinstance(value, tuple | list) and len(value) == 2:
        return value[0], value[1]
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return value.shape, value.dtype
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        fields = check_keys(value, "the entry", ["shape", "dtype"], ["data_offsets"])
        return fields["shape"], fields["dtype"]
    raise PlanError(f"expected a shape and a dtype, not {brief(value)}")
