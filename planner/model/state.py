"""Cut a state dict of whole arrays into the shards that ranks hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, overload

import numpy as np

from placements.errors import brief, whole
from placements.regions import cut_out
from planner.backends.numpy_arrays import Array
from planner.errors import PlanError
from planner.model.rules import Placing, layouts_of
from planner.model.shapes import model_specs


@overload
def shard_state(
    state: Mapping[str, Any], rules: Placing, *, allow_partial: bool = False
) -> dict[int, dict[str, Array]]: ...


@overload
def shard_state(
    state: Mapping[str, Any], rules: Placing, *, rank: int, allow_partial: bool = False
) -> dict[str, Array]: ...


def shard_state(
    state: Mapping[str, Any],
    rules: Placing,
    *,
    rank: int | None = None,
    allow_partial: bool = False,
) -> Any:
    """Return copies of the shards, as {rank: {name: array}}, or as {name: array} for one `rank`.

    `rules` is Rules, or a dict from name to Layout. A rank has only the tensors of its stage.
    """
    layouts = layouts_of(model_specs(state), rules, "rules", allow_partial)
    only = None if rank is None else whole(rank, "a rank", 0)
    shards: dict[int, dict[str, Array]] = {}
    for name, array in state.items():
        layout = layouts[name]
        if not isinstance(array, np.ndarray | np.generic) or hasattr(array, "mask"):
            raise PlanError(f"{brief(name)} must be a numpy array, not a {type(array).__name__}")
        if layout.partial_axes:
            raise PlanError(
                f"{brief(name)} has the layout {layout}, and one array does not say what its "
                "addends are; shard it without the Partial, and reshard it with plan_model"
            )
        for holder in layout.mesh.rank_ids if only is None else [only] * (only in layout.mesh):
            shards.setdefault(holder, {})[name] = cut_out(np.asarray(array), layout.owned(holder))
    return dict(sorted(shards.items())) if only is None else shards.get(only, {})
