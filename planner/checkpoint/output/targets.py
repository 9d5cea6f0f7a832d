"""The layouts that a caller asks for, and the order in which tensors go into a file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, TypeAlias

from placements import Layout
from placements.errors import brief
from placements.regions import Shape
from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.formats.manifest import Tensor
from planner.checkpoint.formats.tensorfile import CODES
from planner.checkpoint.storage.files import PathLike
from planner.errors import PlanError

if TYPE_CHECKING:
    from planner.model.families import ModelConfig
    from planner.model.rules.rules import Rules

RulesLike: TypeAlias = "Rules | PathLike"
Layouts: TypeAlias = "Mapping[str, Layout] | RulesLike"


def as_rules(rules: RulesLike, config: ModelConfig) -> Rules:
    """Return rules that follow the checkpoint's config, unless they have one of their own."""
    from planner.model.rules.rules import Rules

    if isinstance(rules, str) or hasattr(rules, "__fspath__"):
        return Rules.load(rules, config=config)
    if not isinstance(rules, Rules):
        raise PlanError(f"expected Rules, a rules file or a dict of Layouts, not {brief(rules)}")
    return rules.for_config(config)


def checked_layouts(layouts: object) -> dict[str, Layout]:
    """Return a dict from name to Layout."""
    if not isinstance(layouts, Mapping):
        raise PlanError(
            f"expected a dict from name to Layout, as from Rules.layouts, not {brief(layouts)}"
        )
    for name, layout in layouts.items():
        if not isinstance(layout, Layout):
            raise PlanError(f"{tensor_named(name)} needs a Layout, not {brief(layout)}")
    return dict(layouts)


def layouts_for(
    wanted: Mapping[str, Layout] | Rules, stored: Mapping[str, Tensor], path: str
) -> dict[str, Layout]:
    """Return the layouts that rules give a checkpoint's tensors, or check those given.

    Whether the checkpoint is a whole model is for `check_files` to say.
    """
    if not isinstance(wanted, Mapping):
        found = wanted.layouts({name: it.layout for name, it in stored.items()}, allow_partial=True)
    else:
        found = checked_layouts(wanted)
    for name, layout in found.items():
        if name not in stored:
            raise CheckpointError(f"{tensor_named(name)} is not in {path}")
        have = stored[name].layout
        if (layout.shape, layout.dtype) != (have.shape, have.dtype):
            raise PlanError(
                f"{tensor_named(name)} is {have.dtype}{list(have.shape)} in {path}, and its "
                f"layout is for {layout.dtype}{list(layout.shape)}; nothing is cast or reshaped"
            )
        check_packing(name, stored[name].code, have)
        check_packing(name, stored[name].code, layout)
    return found


def check_packing(name: str, code: str, layout: Layout) -> None:
    """Refuse a layout that would cut through or add up elements of under 8 bits."""
    width = CODES[code][0]
    if width >= 8:
        return
    if layout.partial_status:
        raise PlanError(f"{tensor_named(name)} is {code}, which cannot be Partial")
    if (layout.dim_splits[-1].segments().bounds * 8 % width).any():
        raise PlanError(
            f"{tensor_named(name)} is {code}, 4 elements to 3 bytes, and {layout} cuts its last "
            "dim inside such a group; add block = 3 to its rule"
        )


def in_file_order(tensors: Mapping[str, Tensor]) -> list[str]:
    """Return the names with the widest types first, so that every tensor is aligned."""
    return sorted(tensors, key=lambda name: -tensors[name].layout.dtype.itemsize)


def held_by(rank: int, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, str, Shape]]:
    """Yield the name, type and shape of each of a rank's shards."""
    shapes: dict[int, Shape | None] = {}  # by identity: rules give equal tensors one Layout
    for name, (layout, code, _) in tensors:
        if id(layout) not in shapes:
            shapes[id(layout)] = layout.local_shape(rank) if rank in layout.mesh else None
        if (shape := shapes[id(layout)]) is not None:
            yield name, code, shape
