"""A folder of torch.distributed.checkpoint, which any number of ranks can load.

Its loader opens every chunk that a rank needs any part of, so large tensors are cut into chunks of
moderate size. Each is an output of torch.save, and `.metadata` says where in which file it lies.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from placements.regions import Shape
from planner.checkpoint.budget import PER_RUN, PER_TENSOR
from planner.checkpoint.chunks.pieces import split_array
from planner.checkpoint.chunks.source import PieceReader, Source
from planner.checkpoint.folders.names import DCP_METADATA
from planner.checkpoint.formats.tensorfile import data_size
from planner.checkpoint.formats.torch_distributed import KeyPath
from planner.checkpoint.formats.unpickling.exact import Size
from planner.checkpoint.output.interface import Receipts, Sink, Writer
from planner.checkpoint.output.streaming import Progress, Stream
from planner.checkpoint.output.torch_files.pickling import call, instance, pickled
from planner.checkpoint.output.torch_files.zips import (
    Storage,
    TorchZip,
    tensor_in,
    tensor_of,
    torch_dtype,
)
from planner.model.pieces import StoredArray

CHUNK_BYTES = 2**26
FILE_BYTES = 2**30  # files are dealt to the ranks that share a conversion, so none is very large
PACKAGE = "torch.distributed.checkpoint"


class _Chunk(NamedTuple):
    """A box of a tensor, or with no `start` a value. A value is an array if it is only copied."""

    name: str
    start: Shape | None
    content: Any
    offset: int
    length: int


class DcpWriter(Writer):
    """Writes `arrays`, and `values`, which are not tensors.

    `aliases` gives more names to some arrays. Their bytes are written once. `key_paths` says
    where a name lies in a nested state dict, for torch's tools that build one from the files alone.
    """

    last = DCP_METADATA

    def __init__(
        self,
        source: Source,
        arrays: Collection[StoredArray],
        aliases: Mapping[str, str],
        values: Mapping[str, Any],
        progress: Progress | None,
        key_paths: Mapping[str, KeyPath] | None = None,
    ) -> None:
        self._key_paths = key_paths or {}
        self.more_fields: dict[str, Any] = {}  # of .metadata, which torch's loader passes over
        self._source, self._aliases, self.files = source, aliases, {}
        self._tensors: dict[str, tuple[str, Shape]] = {}
        self._chunks: dict[str, list[_Chunk]] = {}
        self._file = ""
        zip_size = cache(_zip_size)
        for array in arrays:
            code = source.array_code(array)
            self._tensors[array.name] = code, array.shape
            for start, part in _chunks_of(array):
                source.budget.keep(
                    3 * PER_TENSOR + PER_RUN * len(part.pieces), "the table of chunks"
                )
                self._add(array.name, start, part, zip_size(code, part.shape))
        for name, value in values.items():
            is_copy = isinstance(value, StoredArray)
            self._add(name, None, value, value.shape[0] if is_copy else TorchZip(value).size)
        self._stream = Stream(source, 1, progress, arrays)
        self._stream.total = sum(data_size(*it) for it in self._tensors.values()) + sum(
            it.shape[0] for it in values.values() if isinstance(it, StoredArray)
        )

    def _add(self, name: str, start: Shape | None, content: Any, length: int) -> None:
        if not self._file or self.files[self._file] + length > FILE_BYTES:
            self._file = f"__{len(self.files)}_0.distcp"
            self.files[self._file], self._chunks[self._file] = 0, []
        self._chunks[self._file].append(
            _Chunk(name, start, content, self.files[self._file], length)
        )
        self.files[self._file] += length

    def write(self, names: Collection[str], sink: Sink) -> Receipts:
        read, reading = PieceReader(self._source, None), ""
        for file in names:
            sink.create(file, self.files[file])
            for chunk in self._chunks[file]:
                if chunk.name != reading:
                    read.finish()
                    read, reading = PieceReader(self._source, None), chunk.name
                for part in self._bytes_of(chunk, read):
                    if part is not None:
                        sink.append(file, part)
            sink.end(file)
        read.finish()
        return {}

    def _bytes_of(self, chunk: _Chunk, read: PieceReader) -> Iterator[Any]:
        value = chunk.content
        if chunk.start is not None:
            value = tensor_of(value, self._tensors[chunk.name][0])
        elif isinstance(value, StoredArray):
            return self._stream.values(value, read)
        return TorchZip(value).parts(lambda array: self._stream.values(array, read))

    def describe(self, receipts: Receipts) -> dict[str, Iterable[bytes]]:
        placed: dict[str, list[tuple[str, _Chunk]]] = {}
        for file, chunks in self._chunks.items():
            for chunk in chunks:
                placed.setdefault(chunk.name, []).append((file, chunk))
        entries, places = {}, {}
        for name, origin in ({name: name for name in placed} | dict(self._aliases)).items():
            entries[name] = self._entry(origin, [chunk for _, chunk in placed[origin]])
            for number, (file, chunk) in enumerate(placed[origin]):
                index: dict[str, Any] = {"fqn": name, "index": None}
                if chunk.start is not None:
                    index |= {"index": number, "offset": Size(chunk.start)}
                place = {"relative_path": file, "offset": chunk.offset, "length": chunk.length}
                key = instance(f"{PACKAGE}.metadata.MetadataIndex", index)
                places[key] = instance(f"{PACKAGE}.filesystem._StorageInfo", place)
        fields = {"state_dict_metadata": entries, "storage_data": places, "version": "1.0.0"}
        paths = {name: self._key_paths.get(name, (name,)) for name in entries}
        metadata = fields | {"planner_data": paths} | self.more_fields
        return {DCP_METADATA: [pickled(instance(f"{PACKAGE}.metadata.Metadata", metadata))]}

    def _entry(self, name: str, chunks: list[_Chunk]) -> Any:
        if name not in self._tensors:
            return instance(f"{PACKAGE}.metadata.BytesStorageMetadata", None)
        code, shape = self._tensors[name]
        layout = call("torch.serialization._get_layout", "torch.strided")
        contiguous = call(f"{PACKAGE}.metadata._MEM_FORMAT_ENCODING", 0)
        properties = torch_dtype(code), layout, False, contiguous, False
        boxes = (
            {"offsets": Size(it.start or ()), "sizes": Size(it.content.shape)} for it in chunks
        )
        fields = {
            "properties": instance(f"{PACKAGE}.metadata.TensorProperties", properties),
            "size": Size(shape),
            "chunks": [instance(f"{PACKAGE}.metadata.ChunkStorageMetadata", box) for box in boxes],
        }
        return instance(f"{PACKAGE}.metadata.TensorStorageMetadata", fields)


def _zip_size(code: str, shape: Shape) -> int:
    """Return how many bytes torch.save makes of a tensor, which its values do not change."""
    return TorchZip(tensor_in(Storage(code, math.prod(shape), lambda: ()), shape)).size


def _chunks_of(array: StoredArray) -> Iterator[tuple[Shape, StoredArray]]:
    """Yield the start of each chunk of an array, and the chunk as an array of its own."""
    most = CHUNK_BYTES // array.dtype.itemsize
    if math.prod(array.shape) <= most:  # an empty array has no slab, and still needs a chunk
        yield (0,) * len(array.shape), array
    else:
        yield from split_array(array, most)
