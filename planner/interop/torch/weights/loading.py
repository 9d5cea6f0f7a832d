"""Fill a live state dict from a checkpoint of any format, each rank reading only its own bytes."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from placements.regions import box_index
from planner import extras
from planner.backends.torch.arrays import Tensor, torch_dtype
from planner.checkpoint.chunks.foresight import foresee
from planner.checkpoint.chunks.slabs import slabs
from planner.checkpoint.chunks.source import PieceReader, Source
from planner.checkpoint.inputs.given import Input
from planner.checkpoint.inputs.selection import names_text, rename
from planner.checkpoint.inputs.translation import have_same_values, translate
from planner.checkpoint.inputs.vocabulary import check_padding
from planner.checkpoint.output.targets import RulesLike
from planner.checkpoint.storage.files import one_view
from planner.errors import PlanError
from planner.interop.torch.weights.arguments import (
    config_as_dict,
    config_of,
    rules_for_module,
    rules_from,
    settings_of,
)
from planner.interop.torch.weights.state import State, bare_names
from planner.model.casts import barely_narrows, check_cast, may_overflow
from planner.model.fill import filled_parts
from planner.model.live.source import naming_of
from planner.model.live.target import Target
from planner.model.logical import Model
from planner.model.pieces import StoredArray

_SLAB_BYTES = 2**23


@one_view()
def load(
    path: str | os.PathLike[str],
    state_dict: Any,
    *,
    rules: Any = None,
    source: RulesLike | None = None,
    config: Any = None,
    prefix: str = "",
    trim_vocab: bool = False,
) -> dict[str, Any]:
    """Fill a module, or a dict of this rank's tensors, in place. Ranks do not communicate.

    `rules` say how the plain tensors are stored, as for WeightSync, and each keeps its own dtype.
    `source` describes files that record no layout. `config` replaces the config.json beside the
    files. With a `prefix`, only the tensors under it are read, as if their names lacked it.
    `trim_vocab` leaves out the rows that `source` takes for padding, even if they are not zero.
    Return the checkpoint's values that are not tensors, such as the step.
    """
    dist = extras.load("torch.distributed")
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    state = State(state_dict, "state_dict", written=True)
    config = Input(path, config=config_as_dict(config)).config  # given, or beside the files
    if not config:
        config = config_of(state_dict) or config
    given = Input(path, rules_from(source, config, "source"), config=config)
    rules = rules_for_module(rules, config, settings_of(state_dict), "rules")
    side = {rank: state.held}
    stored = given.open(lazily=True)
    with closing(stored.inputs):
        if not trim_vocab:
            check_padding(stored)
        _keep_under(stored, prefix)
        naming = naming_of(config, stored.specs(), side, rules)
        model = naming.read(stored.specs(), given.path)
        translate(stored, model)
        # A trainer saves tied weights under both names, and need not say that they are one.
        names = naming.read(_whole(state), "the state", are_shards=True).renamed
        for name, held in state.held.items():
            pair = [names.get(it, it) for it in (name, held.twin)]
            if held.twin and all(map(model.origin, pair)):
                model.tie(*pair)
        model.ties = {name: to for name, to in model.ties.items() if to in model.tensors}
        target = Target(side, rules, naming, model, "state", given.path)
        arrays = [_from_origins(array, model) for array, _ in target.arrays(rank)]
        _check_ties(stored, model, target, arrays)
        risky = [array for array in arrays if _may_overflow(array, model)]
        foresee(stored, [*risky, *arrays], rank)
        for array in risky:
            for _ in _slabs(stored, array, rank):
                pass  # an overflow is refused before anything is written
        for array, tensor in zip(arrays, state.tensors([array.name for array in arrays])):
            for index, values in _slabs(stored, array, rank):
                tensor[index].copy_(values)
        stored.inputs.finish()
    return stored.contents.values


def _whole(state: State) -> dict[str, Any]:
    return {name: (held.whole, held.dtype) for name, held in state.held.items()}


def _keep_under(stored: Source, prefix: str) -> None:
    """Keep the tensors under a prefix, and take that and any wrappers off their names."""
    prefix = f"{prefix.removesuffix('.')}." if prefix else ""
    inner = [key.removeprefix(prefix) for key in stored.tensors if key.startswith(prefix)]
    if not inner:
        raise PlanError(f"no name starts with {prefix!r}; they are {names_text(stored.tensors)}")
    rename(stored, {prefix + key: it for it, key in bare_names(inner, "the checkpoint").items()})


def _from_origins(array: StoredArray, model: Model) -> StoredArray:
    """Name each piece as the files do, and check that it can be cast."""
    pieces = [it._replace(tensor=model.origin(it.tensor) or it.tensor) for it in array.pieces]
    for piece in pieces:
        check_cast(array.name, model.tensors[piece.tensor][1], array.dtype)
    return array._replace(pieces=tuple(pieces))


def _check_ties(
    stored: Source, model: Model, target: Target, arrays: Sequence[StoredArray]
) -> None:
    """Refuse a tensor that is left unread as tied, and differs from the one that is read."""
    pieces = [piece for array in arrays for piece in array.pieces]
    read = {piece.tensor for piece in pieces}
    for name, origin in model.ties.items():
        if (
            name in model.tensors
            and (name in read) != (origin in read)
            and not target.ignores(name)
        ):
            boxes = [piece.box for piece in pieces if piece.tensor in (name, origin)]
            if not have_same_values(stored, name, origin, boxes):
                raise PlanError(
                    f"{name!r} and {origin!r} differ in the checkpoint, and share their memory in "
                    "the state or are tied by the config; give the state a head of its own, with a "
                    "config whose tie_word_embeddings is false"
                )


def _may_overflow(array: StoredArray, model: Model) -> bool:
    """Tell whether an array is cast in a way that is worth a second reading."""
    dtypes = {model.tensors[piece.tensor][1] for piece in array.pieces}
    return any(
        may_overflow(it, array.dtype) and not barely_narrows(it, array.dtype) for it in dtypes
    )


def _slabs(stored: Source, array: StoredArray, rank: int) -> Iterator[tuple[Any, Tensor]]:
    """Yield an array's values a slab at a time, each with its index."""
    parts = slabs(array.shape, _SLAB_BYTES // array.dtype.itemsize)
    for slab, values in filled_parts(array, parts, PieceReader(stored, rank)):
        data = extras.load("torch").from_numpy(values.reshape(-1).view(np.uint8))
        yield box_index(slab), data.view(torch_dtype(array.dtype)).view(values.shape)
