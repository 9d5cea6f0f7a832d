"""An open checkpoint of any format: its tensors, and a way to read any region of each."""

from __future__ import annotations

import os
from functools import lru_cache
from typing import Any

import numpy as np

from placements import Layout, ProcessMesh
from placements.regions import Region, region_shape
from planner.checkpoint.budget import Budget
from planner.checkpoint.coverage import check_complete
from planner.checkpoint.errors import file_errors
from planner.checkpoint.formats import FORMATS, Format
from planner.checkpoint.formats.chunks import Chunks
from planner.checkpoint.formats.contents import Contents
from planner.checkpoint.formats.laid_out import LaidOut
from planner.checkpoint.input_files import listing, unrecognised
from planner.checkpoint.manifest import Checksum, Tensor
from planner.checkpoint.reading import Buffers, TensorReader, failed_checksum
from planner.checkpoint.slabs import Array, bits
from planner.checkpoint.tensorfile import Shape, dtype_of

_SLAB_BYTES = 2**20


class Source:
    """A checkpoint to read. Close `inputs` when done, after `inputs.check_unchanged()`.

    `tensors` has a tied tensor under each of its names. A tensor's layout is the one that it is
    stored in if there is such a Layout, and else has it whole on rank 0. `origins` gives the name
    in `contents` of each tensor that is there under another.
    """

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self.budget, self.inputs = contents.budget, contents.inputs
        self.metadata = contents.metadata
        self.tensors = {name: _described(it) for name, it in contents.tensors.items()}
        self.origins = {n: it for n, it in contents.aliases.items() if n not in self.tensors}
        self.tensors |= {name: self.tensors[target] for name, target in self.origins.items()}
        self.buffers = Buffers(_SLAB_BYTES)

    def specs(self) -> dict[str, tuple[Shape, np.dtype[Any]]]:
        """Return each tensor's whole shape and dtype."""
        return {name: (it.layout.shape, it.layout.dtype) for name, it in self.tensors.items()}

    def attach_all(self) -> None:
        """Read and check every header that was left until it is needed."""
        while self.contents.unread:
            self.contents.unread.pop(next(iter(self.contents.unread)))(None)

    def reader(self, name: str, rank: int | None = None) -> TensorReader:
        """Return a reader, which is quicker than `read` for many regions of one tensor."""
        return TensorReader(self.contents, self.origins.get(name, name), self.buffers, rank)

    def read(
        self,
        name: str,
        region: Region,
        *,
        rank: int = 0,
        out: Array | None = None,
        check_all: bool = False,
    ) -> Array:
        """Return a region of a tensor, in the form of `Layout.owned`, reading only its own bytes.

        Of a shard's copies, `rank` picks one, so that many ranks spread over them. A checksum is
        checked if all of its shard is needed, or with `check_all` if any is. `out` is an array to
        fill, of the region's shape and the tensor's dtype, with any strides.
        """
        reader = self.reader(name, rank)
        out = np.empty(region_shape(region), reader.dtype) if out is None else out
        reader.read(region, bits(out))
        if check_all:
            reader.finish()
        return out

    def check_arrays(self) -> None:
        """Check the checksums that cover whole stored arrays, and not shards of one tensor."""
        buffer = self.buffers.window
        for name, file, start, stop, expected in self.contents.checksums:
            checksum = Checksum()
            for at in range(start, stop, buffer.size):
                self.inputs.read(file, at, part := buffer[: stop - at])
                checksum.update(part.data)
            if (found := checksum.hexdigest()) != expected:
                raise failed_checksum(name, self.inputs.paths[file], found, expected)


@lru_cache(maxsize=2**10)
def whole_tensor(code: str, shape: Shape, copies: int = 1) -> Tensor:
    """Describe a tensor that is whole on rank 0, or on each of several ranks."""
    return Tensor(Layout(ProcessMesh.from_shape([copies]), shape=shape, dtype=dtype_of(code)), code)


def _described(chunks: Chunks) -> Tensor:
    if isinstance(chunks, LaidOut):
        return Tensor(chunks.layout, chunks.code, chunks.checksums)
    replicated = len(chunks) > 1 and next(iter(chunks)).shape == chunks.shape
    return whole_tensor(chunks.code, chunks.shape, len(chunks) if replicated else 1)


def format_of(path: str) -> Format | None:
    """Return the first format that recognises a path."""
    with file_errors(f"read {path}"):
        os.stat(path)
        names = listing(path) if os.path.isdir(path) else []
        return next((it for it in FORMATS if it.reader().recognise(path, names)), None)


def read_contents(path: str, budget: Budget, *, need_data: bool = True) -> Contents:
    """Describe a checkpoint that records its layout, whether or not it is complete."""
    if (found := format_of(path)) is None:
        raise unrecognised(path)
    contents = Contents(budget, need_data=need_data)
    contents.format = found.name
    try:
        with file_errors(f"read {path}"):
            found.reader().read(path, contents)
    finally:
        contents.inputs.close()
    return contents


def open_source(path: str, budget: Budget, *, need_data: bool = True) -> Source:
    """Open a checkpoint that records its layout, and refuse it unless it is complete."""
    contents = read_contents(path, budget, need_data=need_data)
    check_complete(contents)
    return Source(contents)
