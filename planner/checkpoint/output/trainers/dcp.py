"""A folder of torch.distributed.checkpoint, which any number of ranks can load.

Its loader opens every chunk that a rank needs any part of, so large tensors are cut into chunks of
moderate size. Each is an output of torch.save, and `.metadata` says where in which file it lies.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from placements.regions import box_shape
from planner.checkpoint.budget import PER_RUN, PER_TENSOR
from planner.checkpoint.chunks.slabs import slabs
from planner.checkpoint.chunks.source import PieceReader, Source
from planner.checkpoint.formats.tensorfile import Shape, byte_count, code_of
from planner.checkpoint.formats.unpickling.exact import Size
from planner.checkpoint.inputs.selection import names_text, rename
from planner.checkpoint.inputs.translation import left_out_notes, store_tied_once, translate
from planner.checkpoint.output.interface import Receipts, Sink, Writer
from planner.checkpoint.output.streaming import Progress, Stream
from planner.checkpoint.output.torch_files.pickling import call, instance, pickled
from planner.checkpoint.output.torch_files.zips import (
    Storage,
    TorchZip,
    bytes_in_file,
    tensor_in,
    tensor_of,
    torch_dtype,
)
from planner.checkpoint.output.trainers import Job
from planner.errors import PlanError
from planner.model.logical import Model, logical
from planner.model.names import is_training_state
from planner.model.pieces import Boxes, Piece, StoredArray, pieces_within, place_of, whole_piece

METADATA = ".metadata"
CHUNK_BYTES = 2**26
FILE_BYTES = 2**30  # files are dealt to the ranks that share a conversion, so none is very large
_DCP = "torch.distributed.checkpoint"


class _Chunk(NamedTuple):
    """A box of a tensor, or with no `start` a value. A value is an array if it is only copied."""

    name: str
    start: Shape | None
    content: Any
    offset: int
    length: int


class DcpWriter(Writer):
    """Writes `arrays`, and `values`, which are not tensors.

    `aliases` gives more names to some arrays. Their bytes are written once.
    """

    last = METADATA

    def __init__(
        self,
        source: Source,
        arrays: Iterable[StoredArray],
        aliases: Mapping[str, str],
        values: Mapping[str, Any],
        progress: Progress | None,
    ) -> None:
        self._source, self._aliases, self.files = source, aliases, {}
        self._tensors: dict[str, tuple[str, Shape]] = {}
        self._chunks: dict[str, list[_Chunk]] = {}
        self._file = ""
        zip_size = cache(
            lambda code, shape: (
                TorchZip(tensor_in(Storage(code, math.prod(shape), list), shape)).size
            )
        )
        turning = False
        for array in arrays:
            code = self._code(array)
            self._tensors[array.name] = code, array.shape
            turning |= any(it.dims and list(it.dims) != sorted(it.dims) for it in array.pieces)
            for start, part in _chunks_of(array):
                source.budget.keep(
                    3 * PER_TENSOR + PER_RUN * len(part.pieces), "the table of chunks"
                )
                self._add(array.name, start, part, zip_size(code, part.shape))
        for name, value in values.items():
            is_copy = isinstance(value, StoredArray)
            self._add(name, None, value, value.shape[0] if is_copy else TorchZip(value).size)
        self._stream = Stream(source, 1, progress, turning=turning)
        self._stream.total = sum(byte_count(*it) for it in self._tensors.values()) + sum(
            it.shape[0] for it in values.values() if isinstance(it, StoredArray)
        )

    def _code(self, array: StoredArray) -> str:
        for piece in array.pieces[:1]:
            if (tensor := self._source.tensors[piece.tensor]).layout.dtype == array.dtype:
                return tensor.code
        return code_of(array.dtype, array.name)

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
                key = instance(f"{_DCP}.metadata.MetadataIndex", index)
                places[key] = instance(f"{_DCP}.filesystem._StorageInfo", place)
        fields = {"state_dict_metadata": entries, "storage_data": places, "version": "1.0.0"}
        metadata = fields | {"planner_data": {name: (name,) for name in entries}}
        return {METADATA: [pickled(instance(f"{_DCP}.metadata.Metadata", metadata))]}

    def _entry(self, name: str, chunks: list[_Chunk]) -> Any:
        if name not in self._tensors:
            return instance(f"{_DCP}.metadata.BytesStorageMetadata", None)
        code, shape = self._tensors[name]
        layout = call("torch.serialization._get_layout", "torch.strided")
        contiguous = call(f"{_DCP}.metadata._MEM_FORMAT_ENCODING", 0)
        properties = torch_dtype(code), layout, False, contiguous, False
        boxes = (
            {"offsets": Size(it.start or ()), "sizes": Size(it.content.shape)} for it in chunks
        )
        fields = {
            "properties": instance(f"{_DCP}.metadata.TensorProperties", properties),
            "size": Size(shape),
            "chunks": [instance(f"{_DCP}.metadata.ChunkStorageMetadata", box) for box in boxes],
        }
        return instance(f"{_DCP}.metadata.TensorStorageMetadata", fields)


def _chunks_of(array: StoredArray) -> Iterator[tuple[Shape, StoredArray]]:
    """Yield the start of each chunk of an array, and the chunk as an array of its own."""
    most = CHUNK_BYTES // array.dtype.itemsize
    if math.prod(array.shape) <= most:
        yield (0,) * len(array.shape), array
        return
    boxes = Boxes([place_of(piece) for piece in array.pieces])
    for box in slabs(array.shape, most):
        pieces = (it for n in boxes.meeting(box) for it in pieces_within(array.pieces[n], box))
        part = array._replace(shape=box_shape(box), pieces=tuple(pieces))
        yield tuple([low for low, _ in box]), part


def writer_for(job: Job) -> Writer:
    """Write a model as its `state_dict()`, and a trainer's state under the names that it has."""
    source = job.source
    model = logical(source.specs(), job.given.config)
    is_only_a_model = not (model.prefix or any(map(is_training_state, source.tensors)))
    is_as_loaded = source.contents.format == _DCP and job.given.rules is None
    values = _values(job) if job.given.rules is None else {}
    if is_only_a_model and not is_as_loaded and not job.settings.get("keep_names"):
        arrays, aliases = _state_dict(job, model)
    else:
        held = {name: held for held, name in model.renamed.items()}
        ties = {} if is_as_loaded else model.ties
        arrays = [_whole(source, name, name) for name in source.tensors]
        aliases = {
            model.prefix + name: held[origin]
            for name, origin in ties.items()
            if name not in held and origin in held
        }
    taken = {*aliases, *(array.name for array in arrays)}
    values = {name: value for name, value in values.items() if name not in taken}
    return DcpWriter(source, arrays, aliases, values, job.progress)


def _whole(source: Source, name: str, tensor: str) -> StoredArray:
    layout = source.tensors[tensor].layout
    pieces = () if 0 in layout.shape else (whole_piece(tensor, layout.shape),)
    return StoredArray(name, layout.shape, layout.dtype, pieces)


def _values(job: Job) -> dict[str, Any]:
    """Return what is not a tensor. That of a checkpoint in this format is copied as it lies."""
    contents = job.source.contents
    if contents.saved_values:
        return {name: bytes_in_file(contents, *at) for name, at in contents.saved_values.items()}
    if contents.unkept:
        job.notes.append(
            f"left out the values that are no plain data: {names_text(contents.unkept)}"
        )
    return contents.values


def _state_dict(job: Job, model: Model) -> tuple[list[StoredArray], dict[str, str]]:
    """Return the arrays of the model's `state_dict()`, and the other names of tied ones."""
    source, family = job.source, model.family
    if family.unknown and job.given.config:
        job.notes.append(f"{family.unknown}. So the tensors keep the names that they have")
    if not family.unknown:
        model.refuse_if_unclear()
        translate(source, model)
        spare = {
            it: None for it in source.tensors if family.is_spare(it) and it not in family.unsaved
        }
        job.notes.extend(left_out_notes(spare))
        rename(source, {name: name for name in source.tensors if name not in spare})
    store_tied_once(source, family.ties, may_differ=True)
    ties = {
        it: to
        for it, to in family.ties.items()
        if it not in source.tensors and to in source.tensors
    }
    arrays, names = [], {name: name for name in [*source.tensors, *ties]}
    joined: set[str] = set()
    for name, form in ({} if family.unknown else family.arrays_in_memory()).items():
        tensors = {piece.tensor for piece in form.pieces}
        if form.obstacle:
            raise PlanError(
                f"{name!r} of the model's state_dict() cannot be made from what is saved, as "
                f"{form.obstacle}; --as dcp:keep_names=1 writes the saved tensors"
            )
        if form.only_tensor in names:
            names[form.only_tensor] = name
        elif not form.only_tensor and tensors <= source.tensors.keys():
            arrays.append(_joined(source, name, form.shape, form.pieces))
            joined |= tensors
    modules = {name.rpartition(".")[0] for name in joined}
    rest = [name for name in source.tensors if name not in joined]
    if strays := [
        it for it in rest if it.rpartition(".")[0] in modules and it not in family.tensors
    ]:
        raise PlanError(
            f"the model's state_dict() joins the weights of {names_text(strays)}, and has no place "
            "for those; --as dcp:keep_names=1 writes the saved tensors"
        )
    arrays += [_whole(source, names[name], name) for name in rest]
    return arrays, {names[it]: names[to] for it, to in ties.items() if to not in joined}


def _joined(source: Source, name: str, shape: Shape, pieces: tuple[Piece, ...]) -> StoredArray:
    dtypes = {source.tensors[piece.tensor].layout.dtype for piece in pieces}
    if len(dtypes) > 1:
        raise PlanError(f"{name!r} would be made of tensors of several types; give --dtype")
    return StoredArray(name, shape, dtypes.pop(), pieces)
