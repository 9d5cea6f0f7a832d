"""Pass tensors from a checkpoint to new files a slab at a time, checking all that is read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from placements import Layout
from placements.regions import Region, box_shape, hull, whole_box
from planner.checkpoint.budget import PER_RUN
from planner.checkpoint.chunks.addends import filler
from planner.checkpoint.chunks.laid_out import LaidOut
from planner.checkpoint.chunks.reading import Buffers
from planner.checkpoint.chunks.slabs import (
    Array,
    Slab,
    bits,
    copy_spans,
    extra_runs,
    holdings,
    part_of,
    shaped,
    slabs,
    slabs_of_box,
)
from planner.checkpoint.chunks.source import PieceReader, Source
from planner.checkpoint.errors import tensor_named
from planner.checkpoint.output.interface import Sink
from planner.checkpoint.storage.checksums import Checksum
from planner.model.fill import filled_parts
from planner.model.pieces import Piece, StoredArray

Progress = Callable[[int, int], object]
_GAP = 2**14  # copying this many unwanted bytes from the page cache takes about as long as a call
_TRANSPOSED_SHARDS = 128  # a transposed slab is as large as if there were this many shards


class Stream:
    """The buffers that one conversion or check uses for all its tensors.

    `arrays` are those that will be built from pieces. If one of them transposes a tensor, a slab
    takes a few columns from every row, and only a large slab makes those reads long.
    """

    def __init__(
        self,
        source: Source,
        ranks: int,
        progress: Progress | None,
        arrays: Iterable[StoredArray] = (),
    ) -> None:
        stored = {
            n: it.layout for n, it in source.contents.tensors.items() if isinstance(it, LaidOut)
        }
        layouts = set(stored.values())
        depth = max((len(layout.partial_status) for layout in layouts), default=0)
        shards = max([ranks, *(layout.mesh.size for layout in layouts)])
        shards = max([shards, *map(len, source.contents.tensors.values())])
        is_read_transposed = any(it.is_transposed() for it in source.contents.tensors.values())
        if is_read_transposed or any(map(_transposes, arrays)):
            shards = max(shards, _TRANSPOSED_SHARDS)
        # Each Partial axis has a running total, up to 4 times as wide as the data.
        source.buffers = Buffers(source.budget.slab_bytes(4 + 6 * depth, shards), _GAP)
        self._slab = np.empty(source.buffers.size, np.uint8)
        source.inputs.thorough = True
        self._source, self._progress = source, progress
        self._done = 0
        self.total = sum(tensor.layout.nbytes for tensor in source.tensors.values())
        self._counted: set[Layout] = set()
        for name, layout in stored.items():
            self.reserve(name, layout)

    def reserve(self, name: str, layout: Layout) -> None:
        """Set memory aside for the runs of a layout's shards, which a split factor multiplies."""
        if layout not in self._counted:
            self._counted.add(layout)
            if runs := extra_runs(layout):
                what = f"the split factor of {tensor_named(name)}, which makes about {runs} runs,"
                self._source.budget.keep(PER_RUN * runs, what)

    def _advance(self, count: int) -> None:
        self._done += count
        if self._progress:
            self._progress(self._done, self.total)

    def check(self, name: str) -> None:
        """Read every copy of a tensor. A bad one raises CheckpointError."""
        self._source.reader(name).finish(untouched=True)
        self._advance(self._source.tensors[name].layout.nbytes)

    def _read_array(self, array: StoredArray, read: PieceReader) -> Iterator[tuple[Slab, Array]]:
        """Yield each slab of an array with its bits, which last until the next is asked for."""
        if self._source.rehearsed is not None:
            self._source.rehearsed.append(array)
            return
        stored = {self._source.stored_dtype(piece.tensor) for piece in array.pieces}
        widest = max(dtype.itemsize for dtype in (array.dtype, *stored))
        parts = slabs(array.shape, self._slab.size // widest)
        for slab, values in filled_parts(array, parts, read, self._slab):
            yield slab, bits(values)
            self._advance(values.nbytes)

    def values(self, array: StoredArray, read: PieceReader) -> Iterator[Array]:
        """Yield an array's bits in order. Each slab lasts until any other is asked for."""
        return (values for _, values in self._read_array(array, read))

    def _read_box(self, name: str, box: Slab, read: PieceReader) -> Iterator[tuple[Slab, Array]]:
        """Yield each slab of a box of a tensor with its bits, as `_read_array` does."""
        if self._source.rehearsed is not None:
            self._source.rehearsed.append(Piece(name, box, (), ()))
            return
        dtype = self._source.tensors[name].layout.dtype
        widest = max(dtype.itemsize, self._source.stored_dtype(name).itemsize)
        for slab in slabs_of_box(box, self._slab.size // widest):
            values = np.ndarray(box_shape(slab), dtype, self._slab)
            read(Piece(name, slab, (), ()), values)
            yield slab, bits(values)
            self._advance(values.nbytes)

    def copy(
        self, name: str, layout: Layout, sink: Sink, files: Mapping[int, str]
    ) -> dict[int, bytes]:
        """Append their shards of a tensor to some ranks' files, and return each rank's checksum."""
        self.reserve(name, layout)
        every = holdings(layout)
        shards = [
            (shard, filler(layout, shard.addend), Checksum(), ranks)
            for shard in every
            if (ranks := [rank for rank in shard.ranks if rank in files])
        ]
        passes = [(whole_box(layout.shape), shards)]
        if len(shards) < len(every):  # read each by itself, and so nothing of the others
            passes = [(hull(it[0].region), [it]) for it in shards if 0 not in it[0].shape]
        read = PieceReader(self._source, None)
        for box, together in passes:
            for slab, values in self._read_box(name, box, read):
                for shard, fill, checksum, ranks in together:
                    if (data := self._part(slab, values, shard.region, fill)) is not None:
                        checksum.update(data.data)
                        for rank in ranks:
                            sink.append(files[rank], data)
        read.finish()
        return {rank: checksum.digest() for _, _, checksum, ranks in shards for rank in ranks}

    def _part(self, slab: Slab, values: Array, region: Region, fill: Any) -> Array | None:
        """Return what a region has of a slab, packed, or else as much of `fill`."""
        if not (piece := part_of(slab, region)):
            return None
        if fill is not None or (data := piece.view(values)) is None:
            data = shaped(self._source.buffers.packed, piece.shape, values.itemsize)
            if fill is None:
                copy_spans(data, values, piece.spans)
            else:
                data[...] = fill
        return data

    def copy_whole(self, name: str, sink: Sink, file: str) -> None:
        """Append a whole tensor to a file."""
        read = PieceReader(self._source, None)
        whole = whole_box(self._source.tensors[name].layout.shape)
        for _, values in self._read_box(name, whole, read):
            sink.append(file, values)
        read.finish()

    def build(self, arrays: Iterable[tuple[StoredArray, Sequence[str]]], sink: Sink) -> list[bytes]:
        """Append each array to its files, and return the checksums.

        Give all ranks' arrays of one name together, as they are made from the same few tensors.
        """
        read, checksums = PieceReader(self._source, None), []
        for array, files in arrays:
            checksum = Checksum()
            for _, values in self._read_array(array, read):
                checksum.update(values.data)
                for file in files:
                    sink.append(file, values)
            checksums.append(checksum.digest())
        read.finish()
        return checksums


def _transposes(array: StoredArray) -> bool:
    return any(piece.dims and list(piece.dims) != sorted(piece.dims) for piece in array.pieces)
