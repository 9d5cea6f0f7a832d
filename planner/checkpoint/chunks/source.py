"""An open checkpoint of any format: its tensors, and a way to read any region of each."""

from __future__ import annotations

import copy
import math
from contextlib import closing
from functools import lru_cache
from typing import Any

import numpy as np

from placements import Layout, ProcessMesh
from placements.regions import Shape
from planner.checkpoint.budget import Budget
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.chunks.coverage import check_complete
from planner.checkpoint.chunks.laid_out import LaidOut
from planner.checkpoint.chunks.reading import Buffers, TensorReader, located
from planner.checkpoint.chunks.slabs import Array, bits
from planner.checkpoint.chunks.table import Chunks
from planner.checkpoint.errors import CheckpointError, file_errors
from planner.checkpoint.folders.finding import Found, find, unrecognised
from planner.checkpoint.folders.same_model import check_same_model
from planner.checkpoint.formats.manifest import Tensor
from planner.checkpoint.formats.tensorfile import code_of, dtype_of
from planner.checkpoint.storage.files import is_url
from planner.errors import PlanError
from planner.model.casts import cast_into
from planner.model.names import is_step
from planner.model.pieces import Piece, StoredArray

_SLAB_BYTES = 2**20


class Source:
    """A checkpoint to read. Close `inputs` when done, after `inputs.finish()`.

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
        # While this is a list, a Stream reads nothing, and notes here what it would have read.
        self.rehearsed: list[StoredArray | Piece] | None = None

    def specs(self) -> dict[str, tuple[Shape, np.dtype[Any]]]:
        """Return each tensor's whole shape and dtype."""
        return {name: (it.layout.shape, it.layout.dtype) for name, it in self.tensors.items()}

    def origin(self, name: str) -> str:
        """Return a tensor's name in `contents`, from before it was renamed or tied."""
        return self.origins.get(name, name)

    def array_code(self, array: StoredArray) -> str:
        """Return the safetensors type of an array that is made of these tensors.

        Types of under 8 bits share one numpy dtype, so only a tensor can tell them apart.
        """
        if array.pieces:
            tensor = self.tensors[array.pieces[0].tensor]
            if tensor.layout.dtype == array.dtype:
                return tensor.code
        return code_of(array.dtype, array.name)

    def stored_dtype(self, name: str) -> np.dtype[Any]:
        """Return a tensor's type in the files, before any cast."""
        return dtype_of(self.contents.tensors[self.origin(name)].code)

    def attach_all(self) -> None:
        """Read and check every header that was left until it is needed."""
        while self.contents.unread:
            self.contents.unread.pop(next(iter(self.contents.unread)))(None)

    def reader(self, name: str, rank: int | None = None) -> TensorReader:
        """Return a reader, of any region of one tensor. `rank` is as for a PieceReader."""
        return TensorReader(self.contents, self.origin(name), self.buffers, rank)

    def stored_reader(self, name: str) -> TensorReader:
        """Return a reader of all copies of a tensor, by its name in `contents`."""
        return TensorReader(self.contents, name, self.buffers, None)


class PieceReader:
    """Reads pieces of a checkpoint's tensors into arrays, and casts where the types differ.

    Of a shard's copies, `rank` picks one, so that many ranks spread over them. With None, all are
    read and compared. A checksum is checked if all of its shard is read, or else by `finish`.
    """

    def __init__(self, source: Source, rank: int | None) -> None:
        self._source, self._rank = source, rank
        self._readers: dict[str, TensorReader] = {}

    def __call__(self, piece: Piece, out: Array) -> None:
        if (reader := self._readers.get(piece.tensor)) is None:
            reader = self._readers[piece.tensor] = self._source.reader(piece.tensor, self._rank)
        values = out if out.dtype == reader.dtype else np.empty(out.shape, reader.dtype)
        reader.read(piece.region, bits(values))
        if values is not out:
            cast_into(out, values, piece.tensor)

    def finish(self) -> None:
        """Check all of each shard that was touched."""
        for reader in self._readers.values():
            reader.finish()


@lru_cache(maxsize=2**10)
def whole_tensor(code: str, shape: Shape, copies: int = 1) -> Tensor:
    """Describe a tensor that is whole on rank 0, or on each of several ranks."""
    return Tensor(Layout(ProcessMesh.from_shape([copies]), shape=shape, dtype=dtype_of(code)), code)


def _described(chunks: Chunks) -> Tensor:
    if isinstance(chunks, LaidOut):
        return Tensor(chunks.layout, chunks.code, chunks.checksums)
    replicated = len(chunks) > 1 and next(iter(chunks)).shape == chunks.shape
    return whole_tensor(chunks.code, chunks.shape, len(chunks) if replicated else 1)


def read_contents(found: Found, budget: Budget, *, need_data: bool = True) -> Contents:
    """Describe a checkpoint that records its layout, whether or not it is complete."""
    instead = f"; or give {found.twins[0]}, to read that in its place" if found.twins else ""
    try:
        contents = _read(found, budget, need_data)
    except CheckpointError as error:
        raise CheckpointError(f"{error}{instead}") from None
    if contents.missing:
        contents.missing[0] += instead
    elif need_data:
        with closing(contents.inputs):
            note_steps(contents, copies=2)
            for path in found.twins:
                _compare_with_twin(contents, found.start, path)
    return contents


def _read(found: Found, budget: Budget, need_data: bool) -> Contents:
    if found.format is None:
        raise unrecognised(found.path)
    contents = Contents(budget, need_data=need_data)
    contents.format, contents.inputs.is_remote = found.format.name, is_url(found.start)
    with closing(contents.inputs), file_errors(f"read {found.start}"):
        found.format.reader().read(found.start, contents)
    return contents


def _compare_with_twin(contents: Contents, path: str, twin_path: str) -> None:
    try:
        twin = _read(find(twin_path), copy.copy(contents.budget), True)
        for each in (contents, twin):
            check_complete(each)
    except PlanError:
        return  # people fetch one format of a snapshot, and have mere pointers for the others
    with closing(twin.inputs):
        check_same_model(contents, path, twin, twin_path)


def note_steps(contents: Contents, *, copies: int) -> None:
    """Read the steps that are saved as tensors, where there are at least so many copies."""
    for name, chunks in contents.tensors.items():
        if len(chunks) >= copies and math.prod(chunks.shape) == 1 and is_step(name):
            value = np.empty(1, dtype_of(chunks.code))
            for chunk in chunks:
                contents.inputs.read(chunk.file, located(contents, name, chunk).offset, bits(value))
                contents.add_step(name, value.item(), contents.inputs.paths[chunk.file])


def open_source(path: str, budget: Budget, *, need_data: bool = True) -> Source:
    """Open a checkpoint that records its layout, and refuse it unless it is complete."""
    contents = read_contents(find(path), budget, need_data=need_data)
    check_complete(contents)
    return Source(contents)
