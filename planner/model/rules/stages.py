"""The [stages] table of a rules file: which pipeline stage holds each layer."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from placements import ProcessMesh
from placements.errors import brief
from planner.errors import PlanError
from planner.files import check_keys
from planner.model.rules.patterns import NumberPattern
from planner.model.rules.sizes import Count, Sizes
from planner.pipeline.chunks import (
    check_layers,
    checked_order,
    chunks_of,
    dealt_segments,
    even_shares,
)

_KEYS = ("pattern", "layers", "vpp", "segments", "order", "leftovers", "prefix")


def axis_named(mesh: ProcessMesh, name: object) -> int:
    """Return the index of the axis with this name, in another case if none has it exactly."""
    if not isinstance(name, str):
        raise PlanError(f"an axis is given by its name, not as {brief(name)}")
    alike = [axis for axis in mesh.dim_names if axis.lower() == name.strip().lower()]
    return mesh.axis_index(alike[0] if len(alike) == 1 else name.strip())


def stage_mesh(mesh: ProcessMesh, axis: int, stages: tuple[int, ...]) -> ProcessMesh:
    """Return the ranks of some stages. With several, the stage axis stays, as the first."""
    if len(stages) == 1:
        return mesh.get_mesh_with_dim(axis, stages[0])
    moved = mesh.get_mesh_with_dim(axis)
    return ProcessMesh(np.take(moved.mesh, stages, axis=0), moved.dim_names)


class Stages:
    """Finds a tensor's layer from its name, and the stage of that layer."""

    def __init__(self, table: object, mesh: ProcessMesh, sizes: Sizes) -> None:
        fields = check_keys(table, "the table", ["axis"], _KEYS)
        self.axis = axis_named(mesh, fields["axis"])
        self.count = mesh.shape[self.axis]
        self._sizes = sizes
        self.takes_only_axis = mesh.ndim == 1
        self._pattern = NumberPattern(fields.get("pattern", "*.{layer}.*"), "layer")
        self._order = checked_order(fields.get("order", "loop"))
        self._leftovers = fields.get("leftovers", "first")
        if self._leftovers not in ("first", "before_last"):
            raise PlanError(f'leftovers is "first" or "before_last", not {brief(self._leftovers)}')
        self._vpp = sizes.count(fields.get("vpp", 1), "vpp")
        self._total: Count | None = None
        self._chunks = 0  # on each stage, where segments gives them
        self._stage_of_layer: list[int] | None = None
        if "segments" in fields:
            if fields.keys() & {"layers", "vpp"}:
                raise PlanError("give segments, or layers and vpp, not both")
            segments = self._numbers(fields["segments"], "segments")
            if not segments or len(segments) % self.count:
                raise PlanError(
                    f"segments needs the same number for each of the {self.count} stages, "
                    f"and has {len(segments)} in all"
                )
            self._chunks = len(segments) // self.count
            self._stage_of_layer = self._spread(segments)
        elif isinstance(layers := fields.get("layers"), list):
            if len(layers) != self.count:
                raise PlanError(f"layers needs {self.count} numbers, one a stage: {brief(layers)}")
            self._stage_of_layer = self._dealt(self._numbers(layers, "layers"))
        elif layers is not None:
            self._total = sizes.count(layers, "layers")
        self.has_prefix, self._prefix = "prefix" in fields, str(fields.get("prefix", ""))
        if self.has_prefix and (self._prefix.count("{chunk}") != 1 or self._order != "loop"):
            raise PlanError(
                f'prefix needs order = "loop" and one {{chunk}}, as in "model{{chunk}}.", not '
                f"{brief(self._prefix)}"
            )
        before, _, after = map(re.escape, self._prefix.partition("{chunk}"))
        self._prefix_regex = re.compile(f"{before}(0|[1-9][0-9]{{0,8}})?{after}")

    def _numbers(self, values: object, what: str) -> list[int]:
        if not isinstance(values, list):
            raise PlanError(f"{what} must be a list of numbers, not {brief(values)}")
        return [
            self._sizes.get(self._sizes.count(value, f"each of {what}", 0), 0) for value in values
        ]

    def _dealt(self, layers: list[int]) -> list[int]:
        return self._spread(dealt_segments(layers, self._sizes.get(self._vpp), self._order))

    def _spread(self, segments: list[int]) -> list[int]:
        check_layers(sum(segments))
        chunks = chunks_of(segments, self.count, self._order)
        return [chunk.stage for chunk in chunks for _ in range(*chunk.layers)]

    def dealt_evenly(self, total: int) -> list[int]:
        """Return the stage of each of `total` layers. Leftovers go as the table says."""
        shares = even_shares(total, self.count)
        if self._leftovers == "before_last":  # 6 layers on 4 stages are 1, 2, 2, 1
            shares = [*reversed(shares[:-1]), shares[-1]]
        return self._dealt(shares)

    @property
    def last(self) -> int:
        """The stage of the last layer. A V with an even number of chunks ends where it began."""
        if self._order == "loop":
            return self.count - 1
        chunks = self._chunks or self._sizes.get(self._vpp)
        return self.count - 1 if chunks % 2 else 0

    @property
    def named_chunks(self) -> int:
        """How many chunks of a stage have a prefix of their own, and count their layers from 0."""
        if not self.has_prefix or self.count == 1:
            return 1
        return self._chunks or self._sizes.get(self._vpp)

    def prefixes(self, chunk: int) -> list[str]:
        """Return what may stand before the names of a chunk's arrays. The first is written."""
        if self.named_chunks > 1:
            return [self._prefix.replace("{chunk}", str(chunk))]
        return ["", self._prefix.replace("{chunk}", "")]

    def without_prefix(self, name: str) -> tuple[int, str]:
        """Return an array's chunk and the rest of its name: 1 and "fc" for "model1.fc"."""
        match = self._prefix_regex.match(name) if self.has_prefix else None
        chunk = int(match[1]) if match and match[1] else None
        if (chunk is None) != (self.named_chunks == 1) or (chunk or 0) >= self.named_chunks:
            raise PlanError(
                f"with vpp={self.named_chunks} there is no array {name!r}; give the run's own pp "
                f"and vpp, and put {self._prefix!r} before the names of each of several chunks"
            )
        return chunk or 0, name[match.end() :] if match else name

    def is_known(self) -> bool:
        """Tell whether the number of layers is known without a model's names."""
        total = self._total
        return self._stage_of_layer is not None or bool(total and self._sizes.find(total))

    def stated_layers(self) -> int | None:
        """Return the number of layers, if the user or the rules give it and not the config."""
        if self._total is None:
            return len(self._stage_of_layer) if self._stage_of_layer else None
        return None if self._sizes.from_config(self._total) else self._sizes.find(self._total)

    def configured_layers(self, config: Mapping[str, Any]) -> int | None:
        """Return the config's number of layers, if the rules say which key has it."""
        return None if self._total is None else self._sizes.in_config(self._total, config)

    def layer_of(self, name: str) -> int | None:
        """Return the first number in a name that stands where the pattern has {layer}."""
        return self._pattern.number_in(name)

    def stage_of_layer(self, names: Iterable[str]) -> list[int]:
        """Return each layer's stage. If no total is known, count the layers in a model's names."""
        if self._stage_of_layer is not None:
            return self._stage_of_layer
        if self._total is not None and (total := self._sizes.find(self._total)):
            self._stage_of_layer = self.dealt_evenly(total)
            return self._stage_of_layer
        layers = {self.layer_of(name) for name in names} - {None}
        if not layers or layers != set(range(len(layers))):
            raise PlanError(
                "the number of layers is not known, and only a whole model with layers from 0 up "
                "shows it; set layers in [stages], or add layers=N after the name of shipped rules"
            )
        return self.dealt_evenly(len(layers))
