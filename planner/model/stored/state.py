"""Cut a state dict of whole arrays into the shards that ranks hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, overload

import numpy as np

from placements.errors import brief, whole
from placements.regions import box_index
from planner.backends.numpy_arrays import Array
from planner.errors import PlanError
from planner.model.casts import cast_into
from planner.model.fill import filled
from planner.model.pieces import Piece
from planner.model.rules.rules import Placing
from planner.model.stored.both_ways import stored_model
from planner.model.tensors import model_specs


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
    """Return what ranks store, as {rank: {name: array}}, or as {name: array} for one `rank`.

    `rules` is Rules, or a dict from name to Layout. A rank has only the tensors of its stage.
    The arrays are new, and are renamed, fused, stacked, padded and cast as the rules say.
    """
    model = stored_model(model_specs(state), rules, allow_partial=allow_partial)
    only = None if rank is None else whole(rank, "a rank", 0)
    for name in model.specs:
        array, layout = state[name], model.layouts[name]
        if not isinstance(array, np.ndarray | np.generic) or hasattr(array, "mask"):
            raise PlanError(f"{brief(name)} must be a numpy array, not a {type(array).__name__}")
        if layout.partial_axes:
            raise PlanError(
                f"{brief(name)} has the layout {layout}, and one array does not say what its "
                "addends are; shard it without the Partial, and reshard it with plan_model"
            )

    def read(piece: Piece, out: Array) -> None:
        cast_into(out, np.asarray(state[piece.tensor])[box_index(piece.box)], piece.tensor)

    shards = {
        holder: {name: filled(array, read) for name, array in model.arrays(holder).items()}
        for holder in (model.ranks if only is None else [only])
    }
    return shards if only is None else shards[only]
