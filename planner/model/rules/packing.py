"""How quantisers pack a weight into integers, and where its tensors are cut if it is."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from placements import Layout
from placements.split import DimSplit
from planner.errors import PlanError
from planner.model.families import family_of
from planner.model.tensors import Spec

_OUT, _IN = 0, 1  # the dims of a linear module's weight
# For each quant_method, the dims of a module's tensors: which of the weight's each runs along, and
# what one element holds of it. The packed weight comes first.
PACKINGS: dict[str, dict[str, tuple[tuple[int, str], ...]]] = {
    "awq": {
        "qweight": ((_IN, "one"), (_OUT, "pack")),
        "qzeros": ((_IN, "group"), (_OUT, "pack")),
        "scales": ((_IN, "group"), (_OUT, "one")),
    },
    "gptq": {
        "qweight": ((_IN, "pack"), (_OUT, "one")),
        "qzeros": ((_IN, "group"), (_OUT, "pack")),
        "scales": ((_IN, "group"), (_OUT, "one")),
        "g_idx": ((_IN, "one"),),
    },
    "compressed-tensors": {
        "weight_packed": ((_OUT, "one"), (_IN, "pack")),
        "weight_zero_point": ((_OUT, "pack"), (_IN, "group")),
        "weight_scale": ((_OUT, "one"), (_IN, "group")),
        "weight_g_idx": ((_IN, "one"),),
    },
}
# The formats that have those dims. Others, such as gemv and marlin, tile or pad the same names.
_FORMATS = {"gemm", "gptq", "gptq_v2", "mixed-precision"}
_FORMATS |= {"pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"}
ANY_WEIGHT: Spec = ((0, 0), np.dtype("int32"))  # a shape that suits any heads, parts or block
Tensors = tuple[tuple[str, Spec], ...]  # those of one module, by the last parts of their names
Axis = tuple[int, Fraction]  # a dim of the weight, and how many of its features an element has


class Packing(NamedTuple):
    """The weight that a module's tensors stand for, and what their dims count of it.

    A dim that stays whole has None. `axes` is empty if the packing is not known.
    """

    weight: Spec
    axes: Mapping[str, tuple[Axis | None, ...]]


def packing_for(tensors: Tensors, config: Mapping[str, Any]) -> Packing:
    """Return the one packing in a config that gives a module just the shapes that it has."""
    table, family = config.get("quantization_config"), family_of(config)
    fitting = []
    # The rules of a family whose weights are [in, out] name the other dim.
    if isinstance(table, Mapping) and not family.is_transposed:
        fitting = [it for scheme in _schemes(table) if (it := _fit(dict(tensors), scheme))]
    if not fitting or any(it != fitting[0] for it in fitting):
        return Packing(ANY_WEIGHT, {})
    return fitting[0]


class _Scheme(NamedTuple):
    method: str
    bits: int
    group: int  # 0 if all of an output's inputs share one scale
    may_scatter: bool  # whether g_idx may give any input any group, as activation order does


def _schemes(table: Mapping[str, Any]) -> Iterator[_Scheme]:
    """Yield the known schemes in a quantization_config. Some modules may have their own."""
    method = str(table.get("quant_method")).lower()
    format_keys = ("format", "version" if method == "awq" else "checkpoint_format")
    formats = {str(table[key]).lower() for key in format_keys if table.get(key)}
    if method not in PACKINGS or formats - _FORMATS or table.get("is_marlin_format"):
        return
    # compressed-tensors has packed 3 bits in two ways. GPTQ puts 32 of them in 3 integers.
    widths = (2, 3, 4, 8) if method == "gptq" else (2, 4, 8)
    groups = [it.get("weights") for it in _tables_in(table.get("config_groups"))]
    for own in [{}, *_tables_in(table.get("dynamic")), *groups]:
        keys = {**table, **own} if isinstance(own, Mapping) else {}
        bits, group = keys.get("num_bits", keys.get("bits")), keys.get("group_size") or 0
        if isinstance(bits, int) and isinstance(group, int) and bits in widths:
            yield _Scheme(method, bits, max(group, 0), keys.get("desc_act") is not False)


def _tables_in(table: object) -> list[Mapping[str, Any]]:
    values = table.values() if isinstance(table, Mapping) else ()
    return [it for it in values if isinstance(it, Mapping)]


def _fit(specs: Mapping[str, Spec], scheme: _Scheme) -> Packing | None:
    """Return how a module's tensors hold its weight, or None if they have other shapes."""
    dims = PACKINGS[scheme.method]
    packed = next(iter(dims))
    shape, dtype = specs.get(packed, ANY_WEIGHT)
    if len(shape) != 2 or 0 in shape:
        return None
    per = {"one": Fraction(1), "pack": Fraction(8 * dtype.itemsize, scheme.bits)}
    features = {side: int(length * per[unit]) for length, (side, unit) in zip(shape, dims[packed])}
    per["group"] = Fraction(scheme.group or features[_IN] or 1)
    # Where groups are scattered, every rank needs the scales of all, as in vLLM.
    is_scattered = scheme.may_scatter and any(name.endswith("g_idx") for name in specs)
    whole = "group" if is_scattered or not scheme.group else None
    axes = {}
    for name, (shape, _) in specs.items():
        if name == "weight_shape" or (name not in dims and math.prod(shape) == 1):
            continue
        own = dims.get(name, ())
        if list(shape) != [math.ceil(features[side] / per[unit]) for side, unit in own]:
            return None
        axes[name] = tuple([None if unit == whole else (side, per[unit]) for side, unit in own])
    return Packing(((features[_OUT], features[_IN]), dtype), axes)


@lru_cache(maxsize=4096)  # so that equal tensors share one Layout
def cut_like(weight: Layout, spec: Spec, axes: tuple[Axis | None, ...]) -> Layout:
    """Return the layout that gives each rank the elements for the features that `weight` does."""
    splits = [DimSplit(length, (), weight.split) for length in spec[0]]
    for at, axis in enumerate(axes):
        if axis is None:
            continue
        split, each = weight.dim_splits[axis[0]], axis[1]
        if (bounds := split.cell_bounds()) is None or split.block_sizes or weight.partial_axes:
            raise PlanError(f"a packed weight cannot be summed or dealt in turn, as in {weight}")
        if inside := [n for n in bounds.tolist() if n % each and n < split.length]:
            raise PlanError(
                f"its weight's {('output', 'input')[axis[0]]} features are cut at {inside[0]}, "
                f"inside a pack or a group of {each.numerator}; use a number of ranks that leaves "
                f"each a multiple of {each.numerator}"
            )
        sizes = np.diff([math.ceil(n / each) for n in bounds.tolist()]).tolist()
        splits[at] = splits[at]._replace(cuts=split.cuts)
        if min(sizes) < max(sizes):
            splits[at] = splits[at].with_sizes(sizes)
    return Layout.from_splits(weight.mesh, spec[1], tuple(splits), ())
