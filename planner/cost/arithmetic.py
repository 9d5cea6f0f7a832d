"""How fast one rank multiplies matrices, for each dtype.

The presets are the peak rates for dense matrices in NVIDIA's data sheets: "A100 Tensor Core GPU"
(SXM), "H100 Tensor Core GPU" (SXM), "H200 Tensor Core GPU" (SXM) and "Blackwell" (HGX B200, for one
GPU). Where a sheet gives a rate "with sparsity", it is halved. float32 is the rate without TF32.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from placements.dtypes import as_dtype
from placements.errors import brief, is_number
from planner.errors import PlanError, within

Rates = tuple[tuple[str, float], ...]  # (a dtype's name or DEFAULT, flops a second), sorted
GivenRates = float | Mapping[str, float] | Rates | None
DEFAULT = "default"

_COLUMNS = ("float64", "float32", "float16", "bfloat16", "int8", "float8_e4m3fn", "float8_e5m2")
_TERAFLOPS = {
    "a100": (19.5, 19.5, 312, 312, 624, 312, 312),  # it has no float8, and would widen it
    "h100": (67, 67, 989, 989, 1979, 1979, 1979),
    "h200": (67, 67, 989, 989, 1979, 1979, 1979),
    "b200": (37, 75, 2250, 2250, 4500, 4500, 4500),
}


def preset_rates(name: str) -> dict[str, float]:
    """Return the flops a second of a preset's GPU, by dtype."""
    return {dtype: rate * 1e12 for dtype, rate in zip(_COLUMNS, _TERAFLOPS[name.strip().lower()])}


def read_rates(given: Any) -> Rates:
    """Check one rate for all dtypes, or a rate for each of some.

    >>> read_rates({"bf16": 3e14, "default": 2e13})
    (('bfloat16', 300000000000000.0), ('default', 20000000000000.0))
    """
    if given is None:
        return ()
    pairs: Iterable[tuple[Any, Any]]
    if isinstance(given, Mapping):
        pairs = given.items()
    elif isinstance(given, tuple) and all(type(p) is tuple and len(p) == 2 for p in given):
        pairs = given  # as this function returns them
    else:
        pairs = [(DEFAULT, given)]
    found: dict[str, float] = {}
    for key, rate in pairs:
        with within("flops_per_s"):
            name = DEFAULT if key == DEFAULT else as_dtype(key).name
            if name in found:
                raise PlanError(f"{name} is given twice")
            if not is_number(rate) or not 1 <= rate <= 1e20:
                raise PlanError(f"a rate must be a number from 1 to 1e20, not {brief(rate)}")
        found[name] = float(rate)
    return tuple(sorted(found.items()))
