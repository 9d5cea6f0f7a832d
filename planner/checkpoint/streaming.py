"""Pass a tensor from its stored shards to new ones a slab at a time, checking all that is read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from placements import Layout
from placements.regions import box_shape
from planner.checkpoint.addends import filler, reduced
from planner.checkpoint.budget import PER_RUN
from planner.checkpoint.descriptors import Outputs
from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.manifest import Checksum
from planner.checkpoint.slabs import (
    Array,
    Slab,
    copy_spans,
    extra_runs,
    holdings,
    piece_of,
    shaped,
    slabs,
)
from planner.checkpoint.source import Source

Progress = Callable[[int, int], object]


class Stream:
    """The buffers that one conversion or check uses for all its tensors."""

    def __init__(self, source: Source, ranks: int, progress: Progress | None) -> None:
        layouts = {tensor.layout for tensor in source.tensors.values()}
        depth = max((len(layout.partial_status) for layout in layouts), default=0)
        shards = max([ranks, *(layout.mesh.size for layout in layouts)])
        # Each Partial axis has a running total, up to 4 times as wide as the data.
        size = max(source.budget.slab_bytes(2 + 6 * depth, shards), 8)
        self._slab, self._packed = np.empty(size, np.uint8), np.empty(size, np.uint8)
        self._source, self._progress = source, progress
        self._done = 0
        self.total = sum(tensor.layout.nbytes for tensor in source.tensors.values())
        self._counted: set[Layout] = set()
        for name, tensor in source.tensors.items():
            self.reserve(name, tensor.layout)

    def reserve(self, name: str, layout: Layout) -> None:
        """Set memory aside for the runs of a layout's shards, which a split factor multiplies."""
        if layout not in self._counted:
            self._counted.add(layout)
            if runs := extra_runs(layout):
                what = f"the split factor of {tensor_named(name)}, which makes about {runs} runs,"
                self._source.budget.keep(PER_RUN * runs, what)

    def read(self, name: str, *, assemble: bool = True) -> Iterator[tuple[Slab, Array]]:
        """Yield each slab of a tensor with its bits, which last until the next is asked for.

        Every replica is read. A bad one raises CheckpointError after the last slab.
        """
        source = self._source
        layout = source.tensors[name].layout
        itemsize = layout.dtype.itemsize
        shards = holdings(layout)
        cursors = {rank: list(source.place(name, rank)) for s in shards for rank in s.ranks}
        checksums = {rank: Checksum() for rank in cursors}

        def fetch(addend: tuple[int, ...]) -> Array:
            values = shaped(self._slab, box_shape(slab), itemsize)
            for shard in shards:
                if shard.addend != addend or not (piece := piece_of(slab, shard.region)):
                    continue
                in_place = piece.view(values)
                data = shaped(self._packed, piece.shape, itemsize) if in_place is None else in_place
                for rank in shard.ranks:
                    file, offset = cursors[rank]
                    source.inputs.read(file, offset, data)
                    cursors[rank][1] += data.nbytes
                    checksums[rank].update(data.data)
                if in_place is None and assemble:
                    copy_spans(values, data, piece.spans, back=True)
            return values

        for slab in slabs(layout.shape, self._slab.size // itemsize):
            if assemble:
                values = reduced(layout, fetch)
            else:
                for addend in dict.fromkeys(shard.addend for shard in shards):
                    values = fetch(addend)
            yield slab, values
            self._done += values.nbytes
            if self._progress:
                self._progress(self._done, self.total)
        for number, shard in enumerate(shards):
            self._compare(name, number, {rank: checksums[rank].hexdigest() for rank in shard.ranks})

    def _compare(self, name: str, shard: int, found: dict[int, str]) -> None:
        source = self._source
        for rank, checksum in found.items():
            source.check(name, shard, rank, checksum)
        first = next(iter(found))
        for rank, checksum in found.items():
            if checksum != found[first]:
                raise CheckpointError(
                    f"the replicas of {tensor_named(name)} disagree: it differs between "
                    f"{source.path_of(name, first)} and {source.path_of(name, rank)}"
                )

    def copy(self, name: str, layout: Layout, outputs: Outputs, paths: Mapping[int, str]) -> str:
        """Append each rank's shard of a tensor to that rank's file, and return the checksums."""
        self.reserve(name, layout)
        shards = [(shard, filler(layout, shard.addend), Checksum()) for shard in holdings(layout)]
        for slab, values in self.read(name):
            for shard, fill, checksum in shards:
                if not (piece := piece_of(slab, shard.region)):
                    continue
                if fill is not None or (data := piece.view(values)) is None:
                    data = shaped(self._packed, piece.shape, values.itemsize)
                    if fill is None:
                        copy_spans(data, values, piece.spans)
                    else:
                        data[...] = fill
                checksum.update(data.data)
                for rank in shard.ranks:
                    outputs.append(paths[rank], data)
        return " ".join([checksum.hexdigest() for _, _, checksum in shards])
