"""One rank's part in a model plan: what it keeps, packs, sends, receives and unpacks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from placements import Layout
from placements.errors import brief
from placements.split import Region
from planner.backends import views
from planner.backends.local import Array, check_apart, checked_out, checked_shard
from planner.backends.program import View
from planner.cost.scratch import Buffer
from planner.errors import PlanError
from planner.model.sizes import within
from planner.model.sync.schedule import Message
from planner.steps.regions import intersect, region_size

if TYPE_CHECKING:
    from planner.model.plan import ModelPlan

# A piece this large travels by itself, straight from and into the shards where it can.
ALONE_BYTES = 2**17
_ONE: Region = (((0, 1),),)  # stands for a 0-d tensor

Shards = dict[str, Array]
Parcels = list[tuple[int, Array]]  # (peer, bytes); a peer's arrive in order


class _Access(NamedTuple):
    """Where a piece is in a shard: as boxes beside their packed places, and flat if it can be."""

    boxes: list[list[View]]
    offset: int | None
    elements: int


class _Parcel(NamedTuple):
    """Pieces that are packed together, at `start` in the scratch."""

    peer: int
    start: int
    nbytes: int
    pieces: list[tuple[str, _Access]]


class _Round(NamedTuple):
    relayed: bool
    sends: list[_Parcel]
    receives: list[_Parcel]


def _boxes(piece: Region, first: Region, second: Region, where: Buffer) -> list[list[View]]:
    ends = [views.Array(Buffer.SOURCE, first or _ONE), views.Array(where, second or _ONE)]
    return [pair for _, pair in views.aligned(piece or _ONE, ends)]


def _access(piece: Region, held: Region) -> _Access:
    flat = views.Array(Buffer.SOURCE, held or _ONE).flat(piece or _ONE)
    boxes = _boxes(piece, held, piece, Buffer.STAGING)
    return _Access(boxes, None if flat is None else flat.offset, region_size(piece))


class RankProgram:
    """The index work of one rank, done once."""

    def __init__(self, plan: ModelPlan, rank: int) -> None:
        self.rank, self._tensors = rank, plan.tensors
        self._layouts: tuple[dict[str, Layout], dict[str, Layout]] = ({}, {})
        self._regions: tuple[dict[str, Region], dict[str, Region]] = ({}, {})
        self._shapes: dict[str, tuple[int, ...]] = {}
        for src, dst, names in plan._problems:
            for layout, layouts, regions in zip((src, dst), self._layouts, self._regions):
                if rank in layout.mesh:
                    layouts.update(dict.fromkeys(names, layout))
                    regions.update(dict.fromkeys(names, layout.owned(rank)))
            if rank in dst.mesh:
                self._shapes.update(dict.fromkeys(names, dst.local_shape(rank)))
        self._kept = [
            (names, _boxes(piece, src.owned(rank), dst.owned(rank), Buffer.TARGET))
            for names, src, dst, piece in kept_pieces(plan, rank)
        ]
        self._scratch_bytes, self._alignment = 0, int(plan._flows.itemsize.max(initial=1))
        access = cache(_access)
        self._rounds = [self._round(batch, access) for batch in plan._rounds_of(rank)]

    def _round(self, batch: list[Message], access: Callable[[Region, Region], _Access]) -> _Round:
        found = _Round(any(message.relayed for message in batch), [], [])
        at = 0
        for message in batch:
            sending = message.sender == self.rank
            parcels = found.sends if sending else found.receives
            regions = self._regions[message.relayed or not sending]
            at += -at % self._alignment
            is_open = False
            for name, region in message.pieces:
                where = access(region, regions[name])
                nbytes = where.elements * self._tensors[name].src.dtype.itemsize
                if not is_open or nbytes >= ALONE_BYTES:
                    parcels.append(
                        _Parcel(message.receiver if sending else message.sender, at, 0, [])
                    )
                parcels[-1].pieces.append((name, where))
                parcels[-1] = parcels[-1]._replace(nbytes=parcels[-1].nbytes + nbytes)
                at, is_open = at + nbytes, nbytes < ALONE_BYTES
        self._scratch_bytes = max(self._scratch_bytes, at)
        return found

    def bind(self, shards: object, out: object) -> tuple[Shards, Shards]:
        """Check this rank's arrays, and return them with those for its results."""
        given, outs = self._named(shards, 0, "shards"), self._named(out, 1, "out")
        sources, targets = {}, {}
        for name in self._tensors:
            try:
                if layout := self._layouts[0].get(name):
                    sources[name] = checked_shard(layout, self.rank, given.get(name))
                if (layout := self._layouts[1].get(name)) and out is None:
                    targets[name] = np.empty(self._shapes[name], layout.dtype)
                elif layout:
                    targets[name] = checked_out(layout, self.rank, outs.get(name))
                    if name in sources:
                        check_apart(self.rank, sources[name], targets[name])
            except PlanError:
                with within(f"tensor {brief(name)}"):
                    raise
        return sources, targets

    def _named(self, arrays: object, end: int, what: str) -> Mapping[str, Any]:
        if arrays is None:
            return {}
        if not isinstance(arrays, Mapping):
            raise PlanError(
                f"rank {self.rank}'s {what} must be a dict from name to array, "
                f"not a {type(arrays).__name__}"
            )
        for name, array in arrays.items():
            if name not in self._layouts[end] and array is not None:
                known = name in self._tensors
                why = "which is on other ranks" if known else "which is not in the plan"
                raise PlanError(f"rank {self.rank}'s {what} has {brief(name)}, {why}")
        return arrays

    def scratch(self) -> Array:
        """Return a buffer for `rounds`."""
        return np.empty(self._scratch_bytes, np.uint8)

    def rounds(
        self, sources: Shards, targets: Shards, scratch: Array
    ) -> Iterator[tuple[Parcels, Parcels]]:
        """Yield each round's sends and receives. The caller moves them before it asks for more."""
        sources, targets = (
            {name: np.atleast_1d(array) for name, array in arrays.items()}
            for arrays in (sources, targets)
        )
        for names, boxes in self._kept:
            for name in names:
                both = sources[name], targets[name]
                for old, new in boxes:
                    np.copyto(new.of(both), old.of(both))
        for relayed, outgoing, incoming in self._rounds:
            arrays = targets if relayed else sources
            sends, receives, packed = [], [], []
            for parcel in outgoing:
                if (data := _in_place(parcel, arrays)) is None:
                    data = scratch[parcel.start : parcel.start + parcel.nbytes]
                    for in_shard, in_parcel in _views(parcel, arrays, data):
                        np.copyto(in_parcel, in_shard)
                sends.append((parcel.peer, data))
            for parcel in incoming:
                if (data := _in_place(parcel, targets)) is None:
                    data = scratch[parcel.start : parcel.start + parcel.nbytes]
                    packed.append((parcel, data))
                receives.append((parcel.peer, data))
            yield sends, receives
            for parcel, data in packed:
                for in_shard, in_parcel in _views(parcel, targets, data):
                    np.copyto(in_shard, in_parcel)


def kept_pieces(
    plan: ModelPlan, rank: int
) -> Iterator[tuple[tuple[str, ...], Layout, Layout, Region]]:
    """Yield the tensors, the two layouts and the region of all that a rank holds and wants."""
    for src, dst, names in plan._flows.problems:
        if rank in src.mesh and rank in dst.mesh:
            piece = intersect(src.owned(rank), dst.owned(rank))
            if region_size(piece):
                yield names, src, dst, piece


def _in_place(parcel: _Parcel, arrays: Shards) -> Array | None:
    """Return a parcel's bytes as part of a shard, if they lie side by side in one."""
    name, (_, offset, elements) = parcel.pieces[0]
    if len(parcel.pieces) > 1 or offset is None or not arrays[name].flags.c_contiguous:
        return None
    return arrays[name].reshape(-1)[offset : offset + elements].view(np.uint8)


def _views(parcel: _Parcel, arrays: Shards, data: Array) -> Iterator[tuple[Array, Array]]:
    """Yield each box of a parcel as it is in its shard, and as it is in the parcel's bytes."""
    at = 0
    for name, (boxes, _, elements) in parcel.pieces:
        shard = arrays[name]
        packed = data[at : (at := at + elements * shard.itemsize)].view(shard.dtype)
        both = {Buffer.SOURCE: shard, Buffer.STAGING: packed}
        for in_shard, in_parcel in boxes:
            yield in_shard.of(both), in_parcel.of(both)
