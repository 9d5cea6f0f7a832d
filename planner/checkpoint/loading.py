"""Load one rank's shards from a checkpoint in any other layout, reading only what it needs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import closing

import numpy as np

from placements import Layout
from placements.errors import whole
from placements.regions import Region, Stretch, box_shape, common_stretches, region_shape
from planner.checkpoint.addends import filler, reduced
from planner.checkpoint.budget import Budget
from planner.checkpoint.input_files import PathLike, path_text
from planner.checkpoint.manifest import Checksum
from planner.checkpoint.slabs import Array, Slab, copy_spans, holdings, shaped, slabs
from planner.checkpoint.source import Source, open_source
from planner.checkpoint.targets import Layouts, as_rules, layouts_for
from planner.checkpoint.wholeness import check_source

_SLAB_BYTES = 2**20
_SECTOR = 512  # a smaller gap is read through: no disk could skip it, and a call costs more


def load_sharded(
    path: PathLike,
    layouts: Layouts,
    *,
    rank: int,
    check_all: bool = False,
    allow_partial: bool = False,
) -> dict[str, Array]:
    """Return `rank`'s shard of each tensor whose mesh it is in. Ranks do not communicate.

    `layouts` is a dict from name to Layout, for some or all of the tensors, or rules. A stored
    shard's checksum is checked when all of it is read; `check_all` reads whole every stored shard
    that this rank needs any of. With rules, a part of a model is refused without `allow_partial`.
    """
    path, rank = path_text(path), whole(rank, "rank", 0)
    wanted = layouts if isinstance(layouts, Mapping) else as_rules(layouts, path)
    source = open_source(path, Budget())
    reader = _Reader(source, rank, check_all)
    with closing(source.inputs):
        by_name = isinstance(wanted, Mapping)  # the caller says which tensors there must be
        check_source(path, source, to=wanted, allow_partial=allow_partial or by_name)
        found = {
            name: reader.load(name, layout)
            for name, layout in layouts_for(wanted, source.tensors, path).items()
            if rank in layout.mesh
        }
        source.inputs.check_unchanged()
    return found


class _Reader:
    def __init__(self, source: Source, rank: int, check_all: bool) -> None:
        self._source, self._rank, self._check_all = source, rank, check_all
        self._buffer = np.empty(_SLAB_BYTES, np.uint8)

    def load(self, name: str, layout: Layout) -> Array:
        region, coords = layout.owned(self._rank), layout.mesh.coords(self._rank)
        fill = filler(layout, tuple([coords[axis] for axis in layout.partial_status]))
        if fill is not None:
            return np.full(region_shape(region), fill).view(layout.dtype)
        stored = self._source.tensors[name].layout
        return reduced(stored, lambda addend: self._addend(name, addend, region)).view(layout.dtype)

    def _addend(self, name: str, addend: tuple[int, ...], region: Region) -> Array:
        stored = self._source.tensors[name].layout
        out = np.empty(region_shape(region), f"u{stored.dtype.itemsize}")
        for number, shard in enumerate(holdings(stored)):
            if shard.addend == addend and all(
                spans := list(map(common_stretches, shard.region, region))
            ):
                spread = shard.ranks[self._rank % len(shard.ranks)]
                holder = self._rank if self._rank in shard.ranks else spread
                if checksum := self._read(
                    self._source.place(name, holder), shard.shape, spans, out
                ):
                    self._source.check(name, number, holder, checksum)
        return out

    def _read(
        self, place: tuple[int, int], shape: tuple[int, ...], spans: list[list[Stretch]], out: Array
    ) -> str | None:
        """Copy spans of a stored shard to `out`, and return its checksum if all of it was read."""
        file, offset = place
        checksum, complete = Checksum(), True
        for slab in slabs(shape, _SLAB_BYTES // out.itemsize):
            values = shaped(self._buffer, box_shape(slab), out.itemsize)
            needed = _clipped(spans, slab)
            everything = [(0, values.nbytes)]
            ranges = everything if self._check_all else list(_byte_ranges(needed, values))
            for start, stop in ranges:
                self._source.inputs.read(file, offset + start, self._buffer[start:stop])
            if complete := complete and ranges == everything:
                checksum.update(values.data)
            copy_spans(out, values, needed)
            offset += values.nbytes
        return checksum.hexdigest() if complete else None


def _clipped(spans: list[list[Stretch]], slab: Slab) -> list[list[Stretch]]:
    """Return the parts of spans that are in a slab, counted from its corner."""
    found: list[list[Stretch]] = []
    for on_dim, (low, high) in zip(spans, slab):
        found.append([])
        for at, to, length in on_dim:
            start, stop = max(at, low), min(at + length, high)
            if start < stop:
                found[-1].append((start - low, to + start - at, stop - start))
    return found


def _byte_ranges(spans: list[list[Stretch]], slab: Array) -> Iterator[tuple[int, int]]:
    """Yield the [start, stop) bytes of a slab that hold some spans."""
    if not all(spans):
        return
    cut = [d for d, on_dim in enumerate(spans) if on_dim[0][2] < slab.shape[d]]
    if not cut:
        yield 0, slab.nbytes
        return
    rows = np.zeros(1, np.int64)
    for dim in range(cut[-1]):
        indices = np.concatenate([np.arange(at, at + length) for at, _, length in spans[dim]])
        rows = np.add.outer(rows * slab.shape[dim], indices).ravel()
    at, _, length = np.array(spans[cut[-1]]).T
    unit = math.prod(slab.shape[cut[-1] + 1 :]) * slab.itemsize
    starts, stops = (
        np.add.outer(rows * slab.shape[cut[-1]], edge).ravel() * unit for edge in (at, at + length)
    )
    starts[0] = 0 if starts[0] < _SECTOR else starts[0]
    stops[-1] = slab.nbytes if slab.nbytes - stops[-1] < _SECTOR else stops[-1]
    breaks = starts[1:] - stops[:-1] >= _SECTOR
    yield from zip(
        starts[np.append(True, breaks)].tolist(), stops[np.append(breaks, True)].tolist()
    )
