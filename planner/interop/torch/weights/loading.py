"""Fill a live state dict from a checkpoint of any format, each rank reading only its own bytes."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from placements.regions import box_index, box_shape
from planner import extras
from planner.backends.torch.arrays import Tensor, torch_dtype
from planner.backends.torch.values import checksum, overflows
from planner.checkpoint.chunks.slabs import slabs
from planner.checkpoint.chunks.source import Source
from planner.checkpoint.inputs.given import Input
from planner.checkpoint.inputs.selection import names_text
from planner.checkpoint.inputs.vocabulary import check_padding
from planner.checkpoint.output.targets import RulesLike
from planner.errors import PlanError
from planner.interop.torch.weights.state import (
    State,
    config_as_dict,
    piece_of,
    rules_from,
    unwrapped,
)
from planner.model.casts import barely_narrows, check_cast, may_overflow, overflow_error
from planner.model.families import read_config
from planner.model.live.source import Offer, configured_ties
from planner.model.live.spelling import Spelling
from planner.model.live.target import Target
from planner.model.names import is_optimizer_state
from planner.model.pieces import Piece, StoredArray
from planner.model.plans.holders import padding
from planner.model.tensors import Spec

_SLAB_BYTES = 2**23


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
    state, config = State(state_dict, "state_dict", written=True), config_as_dict(config)
    given = Input(path, source if config is None else rules_from(source, config, "source"))
    config = given.config if config is None else config
    stored = given.open(lazily=True)
    with closing(stored.inputs):
        if not trim_vocab:
            check_padding(stored)
        keys = read_config(config)
        files = _Files(stored, rank, state.held, keys, prefix)
        ties = configured_ties(files.specs, keys) | files.ties
        # A trainer saves tied weights under both names, and need not say that they are one.
        twins = {name: it.twin for name, it in state.held.items() if it.twin and name not in ties}
        doubted = {name: to for name, to in twins.items() if {name, to} <= files.specs.keys()}
        offer = Offer(files.specs, ties | doubted, given.path)
        target = Target(
            {rank: state.held}, rules_from(rules, config, "rules"), keys, offer, "state"
        )
        arrays = [_from_origins(array, offer) for array, _ in target.arrays(rank)]
        pieces = [piece for array in arrays for piece in array.pieces]
        # A head that the config ties may be in the files too, and then must not be a real one.
        unread = files.specs.keys() - files.ties.keys() - {piece.tensor for piece in pieces}
        dropped = {name: ties[name] for name in unread & ties.keys() if not target.ignores(name)}
        for name, twin in (doubted | dropped).items():
            files.check_equal(name, [piece for piece in pieces if piece.tensor == twin])
        for array in arrays:
            files.check_range(array)
        tensors = state.tensors([array.name for array in arrays])
        for array, tensor in zip(arrays, tensors):
            files.fill(tensor, array)
        stored.inputs.finish()
    return stored.contents.values


def _from_origins(array: StoredArray, offer: Offer) -> StoredArray:
    """Name each piece as the files do, and check that it can be cast."""
    pieces = [it._replace(tensor=offer.origin(it.tensor) or it.tensor) for it in array.pieces]
    for piece in pieces:
        check_cast(array.name, offer.specs[piece.tensor][1], array.dtype)
    return array._replace(pieces=tuple(pieces))


class _Files:
    """A checkpoint's logical tensors. A trainer's own files have its wrappers and its stacks."""

    def __init__(
        self,
        stored: Source,
        rank: int,
        wanted: Collection[str],
        config: Mapping[str, Any],
        prefix: str,
    ) -> None:
        self._stored, self._rank = stored, rank
        self.specs: dict[str, Spec] = {}
        self._places: dict[str, tuple[str, Piece]] = {}  # the stored tensor, and where in it
        spelling, specs = Spelling(wanted, config), stored.specs()
        prefix = prefix.removesuffix(".") + "." * bool(prefix)
        if not (inner := [key.removeprefix(prefix) for key in specs if key.startswith(prefix)]):
            raise PlanError(f"no name starts with {prefix!r}; they are {names_text(specs)}")
        names = {name: prefix + key for name, key in unwrapped(inner, "the checkpoint").items()}
        for name, key in names.items():
            if name in wanted or not is_optimizer_state(name):
                contents = spelling.contents(name, specs[key][0])
                self.specs |= {it: (shape, specs[key][1]) for it, shape in contents.shapes.items()}
                self._places |= {piece.tensor: (key, piece) for piece in contents.pieces}
        clean = {key: name for name, key in names.items() if name in self.specs}
        pairs = stored.origins.items()
        self.ties = {clean[key]: clean[to] for key, to in pairs if {key, to} <= clean.keys()}

    def _slabs(self, name: str, piece: Piece) -> Iterator[tuple[Any, Tensor]]:
        """Read a piece's box of a tensor. Yield each slab with its index in the box."""
        torch, (key, place) = extras.load("torch"), self._places[name]
        reader, dtype = self._stored.reader(key, self._rank), self.specs[name][1]
        for slab in slabs(piece.shape, _SLAB_BYTES // dtype.itemsize):
            runs = [(at, at + 1) for at in place.start]
            for dim, (first, _), (low, high) in zip(place.dims or (), piece.box, slab):
                runs[dim] = place.start[dim] + first + low, place.start[dim] + first + high
            values = np.empty(box_shape(runs), f"u{dtype.itemsize}")
            reader.read(tuple([(run,) for run in runs]), values)
            data = torch.from_numpy(values.reshape(-1).view(np.uint8))
            yield box_index(slab), data.view(torch_dtype(dtype)).view(box_shape(slab))

    def fill(self, tensor: Tensor, array: StoredArray) -> None:
        """Write all of one array."""
        for region in padding(array):
            tensor[box_index([runs[0] for runs in region])].zero_()
        for piece in array.pieces:
            view = piece_of(tensor, piece)
            for index, values in self._to_cast(piece, array):
                view[index].copy_(values)

    def check_range(self, array: StoredArray) -> None:
        """Refuse an overflow before anything is written, where it is worth a second reading."""
        for piece in array.pieces:
            old = self.specs[piece.tensor][1]
            if may_overflow(old, array.dtype) and not barely_narrows(old, array.dtype):
                for _ in self._to_cast(piece, array):
                    pass

    def _to_cast(self, piece: Piece, array: StoredArray) -> Iterator[tuple[Any, Tensor]]:
        """Yield a piece's slabs, and refuse one that would overflow in the array."""
        is_narrowed = may_overflow(self.specs[piece.tensor][1], array.dtype)
        for index, values in self._slabs(piece.tensor, piece):
            if is_narrowed and overflows(values, torch_dtype(array.dtype)):
                raise overflow_error(piece.tensor, array.dtype)
            yield index, values

    def check_equal(self, name: str, pieces: list[Piece]) -> None:
        """Refuse a tensor that differs from these pieces of the one that it is tied to."""
        for piece in pieces:
            both = zip(self._slabs(name, piece), self._slabs(piece.tensor, piece))
            (shape, dtype), (other_shape, other_dtype) = self.specs[name], self.specs[piece.tensor]
            narrow = torch_dtype(min(dtype, other_dtype, key=lambda it: it.itemsize))
            if shape != other_shape or not all(
                checksum(ours, narrow) == checksum(theirs, narrow)
                for (_, ours), (_, theirs) in both
            ):
                raise PlanError(
                    f"{name!r} and {piece.tensor!r} differ in the checkpoint, and share their "
                    "memory in the state or are tied by the config; give the state a head of its "
                    "own, with a config whose tie_word_embeddings is false"
                )
