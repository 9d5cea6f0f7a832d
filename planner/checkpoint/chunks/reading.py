"""Read any region of one tensor, whatever its format, and check what is read.

A *shard* here is a distinct part of the tensor, and a *copy* is one place that holds it. Each
copy has a running checksum, which advances whenever a read takes up just where the last one
ended. Reading a tensor in order therefore checks it at no extra cost, and `finish` reads again
only the shards that were visited in some other order.
"""

from __future__ import annotations

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from placements.regions import (
    Region,
    Run,
    Runs,
    Shape,
    Stretch,
    box_index,
    box_shape,
    c_strides,
    hull,
    region_shape,
)
from planner.checkpoint.chunks.addends import reduced
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.chunks.coverage import check_in_file
from planner.checkpoint.chunks.laid_out import LaidOut, Place
from planner.checkpoint.chunks.slabs import Array, copy_spans, holdings, shaped, slabs
from planner.checkpoint.chunks.strided import extent, read_spans
from planner.checkpoint.chunks.table import Chunk, in_c_order
from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.formats.tensorfile import dtype_of
from planner.checkpoint.storage.checksums import Checksum, failed_checksum
from planner.model.pieces import Boxes

_SECTOR = 512  # a smaller gap is read through: no disk could skip it, and a call costs more
_WINDOW_BYTES = 2**20
_FORESEEN_BYTES, _ZIP_END = 2**23, 2**12


class Buffers:
    """Memory that the readers of one checkpoint share. No read handles over `size` bytes at once.

    Pages that are never used are never resident.
    """

    def __init__(self, size: int, gap: int | None = None) -> None:
        self.size, self.gap = max(size, 16), _SECTOR if gap is None else gap
        self.packed = np.empty(self.size, np.uint8)
        self.window = np.empty(min(self.size, _WINDOW_BYTES), np.uint8)


@dataclass(slots=True)
class _Shard:
    region: Region
    shape: Shape
    addend: tuple[int, ...]
    copies: Sequence[Chunk | int]  # chunks, or the ranks of a layout
    expected: str = ""
    places: list[Place] = field(default_factory=list)
    sums: list[Checksum] = field(default_factory=list)
    checked: int = 0  # how many of its first elements the sums cover
    stored_at: list[list[int]] | None = None  # where each run of each dim starts in the shard


class TensorReader:
    """Reads the tensor `name` of a checkpoint.

    With a `rank`, only one copy of each shard is read: the rank's own if it has one. With None,
    all copies are read and compared.
    """

    def __init__(self, contents: Contents, name: str, buffers: Buffers, rank: int | None) -> None:
        self._contents, self._name, self._buffers = contents, name, buffers
        self._tensor = tensor = contents.tensors[name]
        self.dtype = dtype_of(tensor.code)
        self._partial = None
        if isinstance(tensor, LaidOut):
            sums = tensor.checksums.split(" ") if tensor.checksums else itertools.repeat("")
            self._shards = [_Shard(*it, each) for it, each in zip(holdings(tensor.layout), sums)]
            self._partial = tensor.layout if tensor.layout.partial_status else None
        else:
            copies: dict[tuple[Shape, Shape], list[Chunk]] = {}
            for chunk in tensor:
                copies.setdefault((chunk.start, chunk.shape), []).append(chunk)
            self._shards = [
                _Shard(tuple([((at, at + n),) for at, n in zip(*box)]), box[1], (), chunks)
                for box, chunks in copies.items()
            ]
        self._shards = [shard for shard in self._shards if 0 not in shard.shape]
        if rank is not None:
            for shard in self._shards:
                spread = shard.copies[rank % len(shard.copies)]
                shard.copies = [rank if rank in shard.copies else spread]
        self._hulls = Boxes([hull(shard.region) for shard in self._shards])

    def read(self, region: Region, out: Array) -> None:
        """Fill `out`, which has the region's shape and any strides, with the region's bits."""
        most = self._buffers.size // out.itemsize
        if out.size <= most:
            if out.size:
                self._read_slab(region, out)
            return
        stored_at = [_stored_at(runs) for runs in region]
        for slab in slabs(region_shape(region), most):
            part = tuple(map(_runs_between, region, stored_at, slab))
            self._read_slab(part, out[box_index(slab)])

    def _read_slab(self, region: Region, out: Array) -> None:
        near = [self._shards[number] for number in self._hulls.meeting(hull(region))]

        def fetch(addend: tuple[int, ...]) -> Array:
            for shard in near:
                if shard.addend == addend and all(spans := _shared_spans(shard, region)):
                    self._read_shard(shard, spans, out)
            return out

        if self._partial is None:
            fetch(())
        else:
            out[...] = reduced(self._partial, fetch)

    def _read_shard(self, shard: _Shard, spans: list[list[Stretch]], out: Array) -> None:
        """Copy some spans of a shard to `out`.

        If they are consecutive in the shard, they take one read, which the checksums can follow.
        It goes straight into `out` where that is consecutive too, and otherwise through a buffer.
        Spans that are scattered in the shard are gathered, and left for `finish` to check.
        """
        places = shard.places or self._locate(shard)
        first, shape, is_one_box = 0, [], True
        for on_dim, length in zip(spans, shard.shape):
            first = first * length + on_dim[0][0]
            shape.append(on_dim[-1][0] + on_dim[-1][2] - on_dim[0][0])
            if len(on_dim) > 1:
                is_one_box = False
                if shape[-1] != sum([count for _, _, count in on_dim]):
                    return self._gather(places[0], shard, spans, out)
        if not _is_consecutive(shape, shard.shape):
            return self._gather(places[0], shard, spans, out)
        if is_one_box:
            target = out[box_index([(to, to + count) for ((_, to, count),) in spans])]
            if target.flags.c_contiguous:
                return self._read_run(shard, first, spans, target)
        data = shaped(self._buffers.packed, tuple(shape), out.itemsize)
        self._read_run(shard, first, spans, data)
        packed = [[(at - on_dim[0][0], to, n) for at, to, n in on_dim] for on_dim in spans]
        return copy_spans(out, data, packed)

    def _read_run(self, shard: _Shard, first: int, spans: list[list[Stretch]], data: Array) -> None:
        """Read consecutive elements of a shard, from number `first` on."""
        checking = shard.sums and first == shard.checked
        for number, place in enumerate(shard.places if checking else shard.places[:1]):
            if place[2] is None:
                self._contents.inputs.read(place[0], place[1] + first * data.itemsize, data)
            else:
                box = [[(on_dim[0][0], 0, count)] for on_dim, count in zip(spans, data.shape)]
                self._gather(place, shard, box, data)
            if checking:
                shard.sums[number].update(data.data)
        if first == shard.checked:
            shard.checked += data.size
            if checking and shard.checked == math.prod(shard.shape):
                self._compare(shard)

    def _gather(self, place: Place, shard: _Shard, spans: list[list[Stretch]], out: Array) -> None:
        file, offset, strides = place
        read_spans(
            lambda at, into: self._contents.inputs.read(file, offset + at, into),
            strides or c_strides(shard.shape),
            spans,
            out,
            self._buffers.window,
            self._buffers.gap,
        )

    def _locate(self, shard: _Shard) -> list[Place]:
        for copy in shard.copies:
            if isinstance(copy, Chunk):
                chunk = located(self._contents, self._name, copy)
                shard.places.append((chunk.file, chunk.offset, chunk.strides))
            else:
                shard.places.append(self._place_of_rank(copy))
        if shard.expected or len(shard.places) > 1:
            shard.sums = [Checksum() for _ in shard.places]
        return shard.places

    def _place_of_rank(self, rank: int) -> Place:
        assert isinstance(self._tensor, LaidOut)
        if attach := self._contents.unread.pop(rank, None):
            attach(self._name)
        return self._tensor.place(rank)

    def _compare(self, shard: _Shard) -> None:
        found = [each.hexdigest() for each in shard.sums]
        paths = [self._contents.inputs.paths[place[0]] for place in shard.places]
        for checksum, path in zip(found, paths):
            if shard.expected and checksum != shard.expected:
                raise failed_checksum(self._name, path, checksum, shard.expected)
        for checksum, path in zip(found, paths):
            if checksum != found[0]:
                raise CheckpointError(
                    f"the replicas of {tensor_named(self._name)} disagree: it differs between "
                    f"{paths[0]} and {path}"
                )

    def finish(self, *, untouched: bool = False) -> None:
        """Check all of each shard that some read touched. With `untouched`, read the rest too."""
        itemsize = self.dtype.itemsize
        for number, shard in enumerate(self._shards):
            if shard.checked == math.prod(shard.shape) or not (shard.sums or untouched):
                continue
            if (owed := self._contents.owed) is not None:  # see delivery/debts.py
                owed[self._name] = owed.get(self._name, 0) | 1 << number
                continue
            if not shard.places:
                self._locate(shard)
            shard.checked, shard.sums = 0, [Checksum() for _ in shard.sums]
            for slab in slabs(shard.shape, self._buffers.size // itemsize):
                data = shaped(self._buffers.packed, box_shape(slab), itemsize)
                spans = [[(low, 0, high - low)] for low, high in slab]
                self._read_run(shard, shard.checked, spans, data)

    def shard_bytes(self) -> list[int]:
        """Return how much it takes to check each shard, with all its copies."""
        return [math.prod(it.shape) * self.dtype.itemsize * len(it.copies) for it in self._shards]

    def only(self, numbers: Sequence[int]) -> TensorReader:
        """Forget all shards but some, which `finish` will then check."""
        self._shards = [self._shards[number] for number in numbers]
        self._hulls = Boxes([hull(shard.region) for shard in self._shards])
        return self

    def byte_ranges(self, region: Region) -> Iterator[tuple[int, int, int]]:
        """Yield the file, start and stop of the bytes that hold a region, with the gaps in them."""
        for number in self._hulls.meeting(hull(region)):
            if all(spans := _shared_spans(shard := self._shards[number], region)):
                box = [(on_dim[0][0], on_dim[-1][0] + on_dim[-1][2]) for on_dim in spans]
                yield from self._ranges_of(shard, box)

    def all_byte_ranges(self) -> Iterator[tuple[int, int, int]]:
        """Yield what `byte_ranges` does, for all that `finish` would read."""
        for shard in self._shards:
            for slab in slabs(shard.shape, _FORESEEN_BYTES // self.dtype.itemsize):
                yield from self._ranges_of(shard, slab)

    def _ranges_of(self, shard: _Shard, box: Sequence[Run]) -> Iterator[tuple[int, int, int]]:
        itemsize = self.dtype.itemsize
        for copy in shard.copies:
            slack = 0
            if isinstance(copy, Chunk):
                file, offset, strides = copy.file, copy.offset, copy.strides
                if copy.length:  # the data is somewhere in a small zip, both ends of which are read
                    slack = min(copy.length - math.prod(shard.shape) * itemsize, _ZIP_END)
                    yield file, offset, offset + slack
                    yield file, offset + copy.length - slack, offset + copy.length
            else:
                file, offset, strides = self._place_of_rank(copy)
            strides = strides or c_strides(shard.shape)
            start = offset + itemsize * sum([low * it for (low, _), it in zip(box, strides)])
            yield file, start, start + itemsize * extent(box_shape(box), strides) + slack


def located(contents: Contents, name: str, chunk: Chunk) -> Chunk:
    """Return a chunk with the offset and strides of its data, which may mean opening it."""
    if chunk.length and contents.locate is not None and contents.need_data:
        chunk = contents.locate(name, chunk)._replace(length=0)
        if chunk.strides is not None and in_c_order(chunk.shape, chunk.strides):
            chunk = chunk._replace(strides=None)
        check_in_file(contents, name, chunk)
    return chunk


def _is_consecutive(box: Sequence[int], whole: Shape) -> bool:
    """Tell whether a box of this shape is one stretch of an array in C order."""
    dim = next((d for d, length in enumerate(box) if length > 1), len(box))
    return tuple(box[dim + 1 :]) == whole[dim + 1 :]


def _stored_at(runs: Runs) -> list[int]:
    return list(itertools.accumulate([stop - start for start, stop in runs], initial=0))


def _runs_between(runs: Runs, stored_at: list[int], between: tuple[int, int]) -> Runs:
    """Return the indices in the tensor of a range of indices in the array that holds `runs`."""
    low, high = between
    return tuple(
        [
            (
                runs[n][0] + max(low - stored_at[n], 0),
                min(runs[n][0] + high - stored_at[n], runs[n][1]),
            )
            for n in range(bisect_right(stored_at, low) - 1, bisect_right(stored_at, high - 1))
        ]
    )


def _shared_spans(shard: _Shard, region: Region) -> list[list[Stretch]]:
    """Return, for each dim, what a shard and a region share, by position in the array of each."""
    found = []
    for dim, (held, wanted) in enumerate(zip(shard.region, region)):
        if len(held) == 1 == len(wanted):
            (first, last), (low, high) = held[0], wanted[0]
            start, stop = max(first, low), min(last, high)
            found.append([(start - first, start - low, stop - start)] if start < stop else [])
        else:
            shard.stored_at = shard.stored_at or [_stored_at(runs) for runs in shard.region]
            found.append(list(_stretches(held, shard.stored_at[dim], wanted)))
    return found


def _stretches(held: Runs, stored_at: list[int], wanted: Runs) -> Iterator[Stretch]:
    """Yield what `common_stretches` returns, without a walk over all of `held` for every slab."""
    to = 0
    for low, high in wanted:
        for n in range(max(bisect_right(held, (low, low)) - 1, 0), len(held)):
            if held[n][0] >= high:
                break
            start, stop = max(held[n][0], low), min(held[n][1], high)
            if start < stop:
                yield stored_at[n] + start - held[n][0], to + start - low, stop - start
        to += high - low
