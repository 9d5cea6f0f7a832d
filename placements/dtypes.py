"""Element types: their names as people write them."""

import re
from typing import Any

import numpy as np

from placements.errors import PlacementError, brief

_NUMPY = frozenset(
    ["bool", "float16", "float32", "float64", "complex64", "complex128"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    + [np.dtype(np.longdouble).name, np.dtype(np.clongdouble).name]
)
# "float" and "int" are 32 bits as in PyTorch and C, and the digits of "i8" or "f16" count bits as
# in XLA. numpy reads those otherwise, so whatever follows numpy uses `as_numpy_dtype`.
_ALIASES = {
    "bf16": "bfloat16",
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "int": "int32",
    "long": "int64",
    "pred": "bool",
    "float8": "float8_e4m3fn",
    "f8_e4m3": "float8_e4m3fn",
    "fp8": "float8_e4m3fn",
}
_PREFIXES = {"f": "float", "fp": "float", "i": "int", "s": "int", "u": "uint", "c": "complex"}


def as_dtype(value: Any) -> np.dtype[Any]:
    """Return the numpy dtype for a dtype, a scalar type or a name such as "bf16"."""
    try:
        name = _standard_name(value) if isinstance(value, str) else _name_of(value)
        if name in _NUMPY:
            return np.dtype(name)
        if name.startswith(("bfloat16", "float8_")):
            import ml_dtypes

            scalar: type[np.generic] = getattr(ml_dtypes, name)
            return np.dtype(scalar)
    except (TypeError, ValueError, AttributeError):
        pass
    numpys = _numpys_reading(value) if isinstance(value, str) else None
    if numpys is not None and numpys.name in _NUMPY:
        raise PlacementError(
            f"unknown dtype {brief(value)}: such names differ between numpy, PyTorch and XLA, so "
            f"write the type in full; numpy's is {numpys.name}"
        )
    raise PlacementError(
        f"unknown dtype {brief(value)}; use a numeric type such as float32, bfloat16, "
        "float8_e4m3fn, int64, complex64 or bool (in a short name such as f32, digits count bits)"
    )


def as_numpy_dtype(value: Any) -> np.dtype[Any]:
    """Return the dtype as numpy reads it. A name that numpy lacks is read by `as_dtype`.

    >>> [as_numpy_dtype(name).name for name in ("i8", "float", "f4", "f32", "bf16")]
    ['int64', 'float64', 'float32', 'float32', 'bfloat16']
    """
    if (dtype := _numpys_reading(value)) is None:
        return as_dtype(value)
    if not dtype.isnative:
        raise PlacementError(
            f"dtype {dtype.str} is not in this machine's byte order; use {dtype.name}"
        )
    return as_dtype(dtype)


def _numpys_reading(value: Any) -> np.dtype[Any] | None:
    try:
        dtype: np.dtype[Any] = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        return None
    return dtype


def _name_of(value: Any) -> str:
    if type(value).__module__.startswith(("torch", "paddle")):
        return _standard_name(str(value))
    return "" if value is None else str(np.dtype(value).name)


def _standard_name(text: str) -> str:
    name = re.sub(r"^(numpy|np|torch|paddle|jnp|ml_dtypes)\.", "", text.strip().lower())
    if name in _ALIASES:
        return _ALIASES[name]
    if match := re.fullmatch(r"(?:float|fp?)8_?(e\dm\d\w*)", name):
        return f"float8_{match[1]}"
    if match := re.fullmatch(r"(fp|[fisuc])(\d+)", name):
        return _PREFIXES[match[1]] + match[2]
    return name


def is_float(dtype: np.dtype[Any]) -> bool:
    """Tell whether `dtype` is a real float. numpy's own test misses bfloat16 and float8."""
    return dtype.kind in "fV"


def float_limits(dtype: np.dtype[Any]) -> Any:
    """Return `numpy.finfo`, for bfloat16 and float8 too."""
    if dtype.name in _NUMPY:  # ml_dtypes takes 8 MiB to import
        return np.finfo(dtype)
    import ml_dtypes

    finfo: Any = ml_dtypes.finfo
    return finfo(dtype)
