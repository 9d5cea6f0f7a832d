"""The three kinds of output: whole tensors, shards by layouts, and ranks' arrays by stored forms.

Making a writer checks all that can be checked before anything is written.
"""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Protocol

from placements import Layout, ProcessMesh
from planner.checkpoint.budget import PER_ENTRY, PER_RUN, PER_SHARD, PER_TENSOR
from planner.checkpoint.chunks.source import Source
from planner.checkpoint.chunks.table import chunk_bytes
from planner.checkpoint.errors import tensor_named
from planner.checkpoint.folders.names import MANIFEST, rank_file
from planner.checkpoint.formats.manifest import Tensor, write_manifest
from planner.checkpoint.formats.save_id import save_digest, with_room_for_id, write_ids
from planner.checkpoint.formats.tensorfile import byte_count, code_of, header_bytes
from planner.checkpoint.output.streaming import Progress, Stream
from planner.checkpoint.output.targets import in_file_order, layouts_for, start_file
from planner.checkpoint.storage.checksums import PER_STRETCH
from planner.checkpoint.storage.descriptors import Outputs
from planner.errors import PlanError

if TYPE_CHECKING:
    from planner.model.pieces import StoredArray
    from planner.model.rules.rules import Rules
    from planner.model.stored.both_ways import StoredModel

MAX_FILES = 2**17
_PER_LISTED_SHARD = 60  # its checksum while the manifest is parsed, which is over PER_SHARD


class Writer(Protocol):
    """Writes `files` safetensors files to a folder."""

    files: int

    def write_tensors(self, folder: str, outputs: Outputs) -> None:
        """Write the data."""

    def write_manifest(self, folder: str) -> None:
        """Describe the finished files, if they need it."""


class WholeWriter:
    """Writes whole tensors to the files that `names` deals them to."""

    def __init__(
        self, source: Source, names: Mapping[str, list[str]], progress: Progress | None
    ) -> None:
        self._source, self._names, self.files = source, names, len(names)
        fullest = max(names.values(), key=len)
        _check_readable(source, fullest, 0)
        self._stream = Stream(source, 1, progress)

    def write_tensors(self, folder: str, outputs: Outputs) -> None:
        tensors = self._source.tensors
        # transformers 4 opens only a file that says whose format it has.
        metadata = {"format": "pt"} | self._source.metadata
        order = {}
        for file, names in self._names.items():
            order[path := posixpath.join(folder, file)] = in_file_order(
                {n: tensors[n] for n in names}
            )
            held = ((n, tensors[n].code, tensors[n].layout.shape) for n in order[path])
            outputs.create(path, *header_bytes(held, metadata))
        for path, names in order.items():
            for name in names:
                self._stream.copy_whole(name, outputs, path)

    def write_manifest(self, folder: str) -> None:
        """Whole tensors need none."""


class ShardWriter:
    """Writes each rank's shard of each tensor, under the tensor's name."""

    def __init__(
        self,
        source: Source,
        wanted: Mapping[str, Layout] | Rules,
        path: str,
        progress: Progress | None,
    ) -> None:
        layouts = layouts_for(wanted, source.tensors, path)
        meshes = {layout.mesh for layout in layouts.values()}
        self._ranks = _ranks(meshes if isinstance(wanted, Mapping) else {wanted.mesh})
        self._metadata, self.files = source.metadata, len(self._ranks)
        self._tensors = {}
        for name in in_file_order(source.tensors):
            if name not in layouts:
                raise PlanError(f"{tensor_named(name)} in {path} has no layout to go to")
            source.budget.keep(PER_SHARD // 2 * layouts[name].mesh.size, "the table of checksums")
            self._tensors[name] = Tensor(layouts[name], source.tensors[name].code)
        shards = sum(it.layout.mesh.size for it in self._tensors.values())
        _check_readable(source, self._tensors, _PER_LISTED_SHARD * shards)
        self._stream = Stream(source, self.files, progress)
        for name, tensor in self._tensors.items():
            self._stream.reserve(name, tensor.layout)

    def write_tensors(self, folder: str, outputs: Outputs) -> None:
        paths = {rank: posixpath.join(folder, rank_file(rank)) for rank in self._ranks}
        for rank, path in paths.items():
            start_file(outputs, path, rank, self._tensors.items(), self._metadata)
        for name, (layout, code, _) in self._tensors.items():
            checksums = self._stream.copy(name, layout, outputs, paths)
            self._tensors[name] = Tensor(layout, code, checksums)
        write_ids(outputs, paths, save_digest(it.checksums for it in self._tensors.values()))

    def write_manifest(self, folder: str) -> None:
        write_manifest(posixpath.join(folder, MANIFEST), self._tensors, self._ranks, self._metadata)


class FormsWriter:
    """Writes each rank's arrays as a stored model has them."""

    def __init__(
        self, source: Source, model: StoredModel, mesh: ProcessMesh, progress: Progress | None
    ) -> None:
        self._source, self._ranks = source, _ranks({mesh})
        self.files = len(self._ranks)
        # For each name, its distinct arrays and the ranks that have each.
        named: dict[tuple[int, str], dict[StoredArray, list[int]]] = {}
        for rank in self._ranks:
            for name, array in model.arrays(rank).items():
                ranks = named.setdefault((array.dtype.itemsize, name), {}).setdefault(array, [])
                cost = 0 if ranks else PER_TENSOR + PER_RUN * len(array.pieces)
                source.budget.keep(PER_SHARD + cost, "the table of the ranks' arrays")
                ranks.append(rank)
        # The widest types go first, so that every array is aligned.
        self._groups = [named[key] for key in sorted(named, key=lambda key: -key[0])]
        arrays = [array for group in self._groups for array in group]
        tables = sum(
            len(ranks) * (PER_STRETCH + sum(chunk_bytes(len(it.box)) for it in array.pieces))
            for group in self._groups
            for array, ranks in group.items()
        )
        _check_readable(source, [name for _, name in named], tables)
        pieces = (piece for array in arrays for piece in array.pieces)
        turning = any(it.dims and list(it.dims) != sorted(it.dims) for it in pieces)
        self._stream = Stream(source, 1, progress, turning=turning)
        self._stream.total = sum(byte_count(self._code(array), array.shape) for array in arrays)
        self._checksums: list[str] = []

    def _code(self, array: StoredArray) -> str:
        """Return an array's type. Those of under 8 bits share a numpy dtype, so ask a tensor."""
        for piece in array.pieces[:1]:
            if (tensor := self._source.tensors[piece.tensor]).layout.dtype == array.dtype:
                return tensor.code
        return code_of(array.dtype, array.name)

    def write_tensors(self, folder: str, outputs: Outputs) -> None:
        paths = {rank: posixpath.join(folder, rank_file(rank)) for rank in self._ranks}
        held: dict[int, list[StoredArray]] = {rank: [] for rank in self._ranks}
        for array, ranks in (item for group in self._groups for item in group.items()):
            for rank in ranks:
                held[rank].append(array)
        metadata = with_room_for_id(self._source.metadata)
        for rank, arrays in held.items():
            entries = ((array.name, self._code(array), array.shape) for array in arrays)
            outputs.create(paths[rank], *header_bytes(entries, metadata))
        for group in self._groups:
            work = [(array, [paths[rank] for rank in ranks]) for array, ranks in group.items()]
            self._checksums += self._stream.build(work, outputs)
        write_ids(outputs, paths, save_digest(self._checksums))

    def write_manifest(self, folder: str) -> None:
        from planner.checkpoint.formats.forms_manifest import Listed, write_forms_manifest

        arrays = (item for group in self._groups for item in group.items())
        listed = [
            Listed(array.name, self._code(array), array.shape, array.pieces, ranks, checksum)
            for (array, ranks), checksum in zip(arrays, self._checksums)
        ]
        path = posixpath.join(folder, MANIFEST)
        write_forms_manifest(path, self._source.tensors, listed, self._ranks, self._source.metadata)


def _check_readable(source: Source, in_one_file: Iterable[str], shard_tables: int) -> None:
    """Refuse an output that the same memory limit could not open again.

    A reader keeps a table of the tensors and one of their shards, and parses a header beside them.
    """
    tensors = sum(PER_ENTRY + 3 * len(name) for name in source.tensors)
    header = sum(PER_ENTRY + 3 * len(name) for name in in_one_file)
    source.budget.check_reading_back(tensors + shard_tables + header)


def _ranks(meshes: set[ProcessMesh]) -> list[int]:
    ranks: set[int] = set()
    for mesh in meshes:
        ranks.update(mesh.rank_ids[: MAX_FILES + 1])
        if len(ranks) > MAX_FILES:
            raise PlanError(f"a checkpoint has at most {MAX_FILES} ranks, with a file for each")
    return sorted(ranks)
