"""One entry of a rules file's [tensors] table."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np

from placements import Layout, ProcessMesh, Replicate
from placements.errors import brief
from placements.text.layouts import describe
from planner.errors import PlanError
from planner.files import check_keys
from planner.model.rules.cuts import Structure, dims_to_fit, fitted, rebuilt
from planner.model.rules.padding import Padding
from planner.model.rules.sizes import Count, Sizes, read_number
from planner.model.rules.stages import Stages, axis_named

_COUNTS = ("heads", "kv_heads", "block")
_PADDING = ("pad", "pad_each", "length")
_OPTIONS = (*_COUNTS, "parts", "axis", "stage", "tied", "when", *_PADDING)
MAX_PARTS = 1024


def alternatives(value: object) -> list[object]:
    """Return the entries under one key: a list of tables that differ in `when`, or just one."""
    several = isinstance(value, list) and all(isinstance(item, dict) for item in value)
    return value if several and isinstance(value, list) and value else [value]


class Rule:
    """A layout as text, with what the tensor is made of and which stages hold it."""

    def __init__(
        self, value: object, mesh: ProcessMesh, stages: Stages | None, sizes: Sizes
    ) -> None:
        if isinstance(value, dict) and not any(key.strip().lower() == "layout" for key in value):
            raise PlanError("the rule lacks the key 'layout'; a pattern with dots needs quotes")
        table = value if isinstance(value, dict) else {"layout": value}
        fields = check_keys(table, "the rule", ["layout"], _OPTIONS)
        self._sizes = sizes
        self._stage_count, self._last = (stages.count, stages.last) if stages else (1, 0)
        self.applies = sizes.holds(fields.get("when", 1))
        self._text = fields["layout"]
        if not isinstance(self._text, str):
            raise PlanError(f'a layout is text, such as "R,S(0)", not {brief(self._text)}')
        self._counts = {key: sizes.count(fields[key], key) for key in _COUNTS if key in fields}
        self._parts = self._read_parts(fields["parts"]) if "parts" in fields else None
        self._axis = mesh.dim_names[axis_named(mesh, fields["axis"])] if "axis" in fields else None
        self.padding = Padding(fields, sizes) if fields.keys() & set(_PADDING) else None
        if self.padding and (self._counts or self._parts):
            raise PlanError("a padded tensor is cut evenly, so it has no heads, parts or block")
        if stages is None and fields.keys() & {"stage", "tied"}:
            raise PlanError("stage and tied need a [stages] table")
        self.fixed_stages = self._read_stages(fields["stage"]) if "stage" in fields else None
        tied = fields.get("tied", 0)
        self._tied = sizes.count(int(tied) if isinstance(tied, bool) else tied, "tied", 0)

    def _read_parts(self, value: object) -> tuple[Count, ...] | str:
        if isinstance(value, list) and 0 < len(value) <= MAX_PARTS:
            return tuple(self._sizes.count(item, "each of parts") for item in value)
        letters = value.strip().lower() if isinstance(value, str) else ""
        if not re.fullmatch("[qkv]{1,3}", letters):
            raise PlanError(
                f'parts must be "qkv", "kv" or 1 to {MAX_PARTS} relative lengths such as [1, 1], '
                f"not {brief(value)}"
            )
        if "heads" not in self._counts and ("q" in letters or "kv_heads" not in self._counts):
            raise PlanError(f"parts = {letters!r} needs heads, and kv_heads if there are fewer")
        return letters

    def _read_stages(self, value: object) -> set[int]:
        count = self._stage_count
        named = {"first": [0], "last": [self._last], "all": range(count)}
        found: set[int] = set()
        for item in value if isinstance(value, list) and value else [value]:
            if isinstance(item, str) and item.strip().lower() in named:
                found.update(named[item.strip().lower()])
                continue
            stage = read_number(item, 'a stage other than "first", "last" or "all"', None)
            if not -count <= stage < count:
                raise PlanError(f"there is no stage {brief(stage)}; they are 0 to {count - 1}")
            found.add(stage % count)
        return found

    @property
    def has_stage(self) -> bool:
        """Whether the rule names its stages, so that the tensor's layer does not matter."""
        return self.fixed_stages is not None

    @property
    def has_config_heads(self) -> bool:
        """Whether the rule takes a number of heads from the model's config."""
        return any(self._sizes.from_config(n) for key, n in self._counts.items() if key != "block")

    def is_tied(self, *, has_one_end: bool) -> bool:
        """Tell whether this is an embedding that the output head shares.

        transformers 4 leaves tie_word_embeddings out of a config where it is true. So where the
        config is silent, a model that stores only one of its embedding and its head is tied.
        """
        return bool(self._sizes.get(self._tied, 0)) or (
            has_one_end and self._sizes.tie_is_unsaid(self._tied)
        )

    def stages(self, of_layer: int, *, has_one_end: bool = False) -> tuple[int, ...]:
        """Return the stages that hold the tensor. The last has a copy of a tied embedding."""
        last = {self._last} if self.is_tied(has_one_end=has_one_end) else set()
        return tuple(sorted((self.fixed_stages or {of_layer}) | last))

    def head_count(self) -> int | None:
        """Return the number of heads that the tensor is made of, if the rule gives one."""
        count = self._counts.get("heads") or self._counts.get("kv_heads")
        return None if count is None else self._sizes.get(count)

    def layout(self, shape: tuple[int, ...], dtype: np.dtype[Any], mesh: ProcessMesh) -> Layout:
        """Return the layout on a mesh with the axes that the rule is written for."""
        # In a rules file, a strided shard is ours however it is spelt.
        layout = replace(describe(self._text), torch=False).layout(mesh, shape, dtype)
        if self.padding:
            return self.padding.fitted(layout)
        if not (self._counts or self._parts):
            return layout
        only_block = self._parts is None and set(self._counts) == {"block"}
        for index in dims_to_fit(layout, self._axis, only_block):
            dim = layout.dim_splits[index]
            # On one rank nothing is cut, so the number of heads need not be known.
            if (dim.blocks if self._axis is None else dim.cuts[0].size) > 1:
                layout = fitted(layout, index, self._structure(), self._axis is not None)
        return layout

    def _structure(self) -> Structure:
        parts = self._parts or (1,)
        heads, kv_heads, block = (
            self._sizes.get(self._counts[key]) if key in self._counts else None for key in _COUNTS
        )
        lengths = parts if isinstance(parts, str) else tuple(map(self._sizes.get, parts))
        return Structure(heads, kv_heads, block, lengths)


def moved_to(layout: Layout, ranks: ProcessMesh) -> Layout:
    """Put a stage's layout on one stage's ranks, or replicate it over those of several."""
    if ranks.size == layout.mesh.size:
        mesh = ranks.regridded(layout.mesh.shape, layout.mesh.dim_names)
        return Layout.from_splits(mesh, layout.dtype, layout.dim_splits, layout.partial_axes)
    mesh = ranks.regridded(
        (ranks.shape[0], *layout.mesh.shape), (ranks.dim_names[0], *layout.mesh.dim_names)
    )
    return rebuilt(layout, mesh, [Replicate(), *layout.placements], layout.sizes)
