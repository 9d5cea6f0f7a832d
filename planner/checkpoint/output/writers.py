"""The three kinds of output: whole tensors, shards by layouts, and ranks' arrays by stored forms.

Making a writer checks all that can be checked before anything is written.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from placements import Layout, ProcessMesh
from placements.regions import Shape
from planner.checkpoint.budget import PER_ENTRY, PER_RUN, PER_SHARD, PER_TENSOR
from planner.checkpoint.chunks.slabs import holdings
from planner.checkpoint.chunks.source import Source
from planner.checkpoint.chunks.table import chunk_bytes
from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.folders.names import INDEX, MANIFEST, rank_file
from planner.checkpoint.formats.manifest import Tensor, manifest_lines
from planner.checkpoint.formats.save_id import id_of_rank, save_digest, with_room_for_id
from planner.checkpoint.formats.tensorfile import data_size, header_bytes
from planner.checkpoint.output.interface import Receipts, Sink, Writer
from planner.checkpoint.output.streaming import Progress, Stream
from planner.checkpoint.output.targets import held_by, in_file_order, layouts_for
from planner.checkpoint.storage.checksums import PER_STRETCH
from planner.errors import PlanError

if TYPE_CHECKING:
    from planner.model.pieces import StoredArray
    from planner.model.rules.rules import Rules
    from planner.model.stored.both_ways import StoredModel

MAX_FILES = 2**17
_PER_LISTED_SHARD = 60  # its checksum while the manifest is parsed, which is over PER_SHARD
_ENTRY_BYTES = 70  # about what a header has for a tensor, beside its name

Held = Iterable[tuple[str, str, Shape]]  # a file's tensors: the name, type and shape of each


class WholeWriter(Writer):
    """Writes whole tensors to the files that `names` deals them to. Several need an index."""

    def __init__(
        self, source: Source, names: Mapping[str, list[str]], progress: Progress | None
    ) -> None:
        self._source, self._names = source, names
        fullest = max(names.values(), key=len)
        _check_readable(source, fullest, 0)
        self._stream = Stream(source, 1, progress)
        self.files = {file: size_of(self._held(file)) for file in names}
        self.last = INDEX if len(names) > 1 else next(iter(names))

    def _held(self, file: str) -> Held:
        tensors = {name: self._source.tensors[name] for name in self._names[file]}
        return ((it, tensors[it].code, tensors[it].layout.shape) for it in in_file_order(tensors))

    def write(self, names: Collection[str], sink: Sink) -> Receipts:
        # transformers 4 opens only a file that says whose format it has.
        metadata = {"format": "pt"} | self._source.metadata
        for file in names:
            start_file(sink, file, self._held(file), metadata)
            for name, _, _ in self._held(file):
                self._stream.copy_whole(name, sink, file)
            sink.end(file)
        return {}


class _RankWriter(Writer):
    """Writes a file for each rank, whose receipt is the checksums of its arrays, end to end."""

    last = MANIFEST
    has_amendments = True
    _source: Source
    _ranks: list[int]

    def _held(self, rank: int) -> Held:
        raise NotImplementedError

    def _checksums(self, receipts: Receipts) -> Iterable[str]:
        """Yield the checksums as the manifest lists them."""
        raise NotImplementedError

    def _append(self, files: Mapping[int, str], sink: Sink) -> Iterable[tuple[int, bytes]]:
        """Write some ranks' arrays, and yield the rank and the checksum of each."""
        raise NotImplementedError

    def _declare_files(self) -> None:
        self.files = {rank_file(rank): size_of(self._held(rank)) for rank in self._ranks}

    def write(self, names: Collection[str], sink: Sink) -> Receipts:
        wanted = set(names)
        files = {rank: file for rank in self._ranks if (file := rank_file(rank)) in wanted}
        metadata = with_room_for_id(self._source.metadata)
        for rank, file in files.items():
            start_file(sink, file, self._held(rank), metadata)
        checksums = {rank: bytearray() for rank in files}
        for rank, checksum in self._append(files, sink):
            checksums[rank] += checksum
        for file in files.values():
            sink.end(file)
        return {file: checksums[rank] for rank, file in files.items()}

    def amendments(self, receipts: Receipts) -> Mapping[str, tuple[int, bytes]]:
        digest = save_digest(self._checksums(receipts))
        return {rank_file(rank): id_of_rank(digest, rank) for rank in self._ranks}


class ShardWriter(_RankWriter):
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
        self._source = source
        self._tensors = {}
        for name in in_file_order(source.tensors):
            if name not in layouts:
                raise PlanError(f"{tensor_named(name)} in {path} has no layout to go to")
            source.budget.keep(PER_SHARD // 2 * layouts[name].mesh.size, "the table of checksums")
            self._tensors[name] = Tensor(layouts[name], source.tensors[name].code)
        shards = sum(it.layout.mesh.size for it in self._tensors.values())
        _check_readable(source, self._tensors, _PER_LISTED_SHARD * shards)
        self._stream = Stream(source, len(self._ranks), progress)
        for name, tensor in self._tensors.items():
            self._stream.reserve(name, tensor.layout)
        self._declare_files()

    def _held(self, rank: int) -> Held:
        return held_by(rank, self._tensors.items())

    def _append(self, files: Mapping[int, str], sink: Sink) -> Iterable[tuple[int, bytes]]:
        for name, tensor in self._tensors.items():
            yield from self._stream.copy(name, tensor.layout, sink, files).items()

    def _checksums(self, receipts: Receipts) -> Iterable[str]:
        return shard_checksums(self._tensors, self._ranks, receipts)

    def describe(self, receipts: Receipts) -> dict[str, Iterable[bytes]]:
        for (name, tensor), checksums in zip(self._tensors.items(), self._checksums(receipts)):
            self._tensors[name] = tensor._replace(checksums=checksums)
        return {MANIFEST: manifest_lines(self._tensors, self._ranks, self._source.metadata)}


class FormsWriter(_RankWriter):
    """Writes each rank's arrays as a stored model has them."""

    def __init__(
        self, source: Source, model: StoredModel, mesh: ProcessMesh, progress: Progress | None
    ) -> None:
        self._source, self._ranks = source, _ranks({mesh})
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
        self._stream = Stream(source, 1, progress, arrays)
        self._stream.total = sum(
            data_size(source.array_code(array), array.shape) for array in arrays
        )
        self._arrays: dict[int, list[StoredArray]] = {rank: [] for rank in self._ranks}
        for array, ranks in self._listed():
            for rank in ranks:
                self._arrays[rank].append(array)
        self._declare_files()

    def _listed(self) -> Iterator[tuple[StoredArray, list[int]]]:
        return (item for group in self._groups for item in group.items())

    def _held(self, rank: int) -> Held:
        return ((it.name, self._source.array_code(it), it.shape) for it in self._arrays[rank])

    def _append(self, files: Mapping[int, str], sink: Sink) -> Iterable[tuple[int, bytes]]:
        for group in self._groups:
            wanted = {
                array: here
                for array, ranks in group.items()
                if (here := [rank for rank in ranks if rank in files])
            }
            work = [(array, [files[rank] for rank in ranks]) for array, ranks in wanted.items()]
            for ranks, checksum in zip(wanted.values(), self._stream.build(work, sink)):
                yield from ((rank, checksum) for rank in ranks)

    def _checksums(self, receipts: Receipts) -> Iterable[str]:
        holders = ((array.name, ranks) for array, ranks in self._listed())
        return _array_checksums(holders, self._ranks, receipts)

    def describe(self, receipts: Receipts) -> dict[str, Iterable[bytes]]:
        from planner.checkpoint.formats.forms_manifest import Listed, forms_manifest_lines

        listed = [
            Listed(it.name, self._source.array_code(it), it.shape, it.pieces, ranks, checksum)
            for (it, ranks), checksum in zip(self._listed(), self._checksums(receipts))
        ]
        tensors, metadata = self._source.tensors, self._source.metadata
        return {MANIFEST: forms_manifest_lines(tensors, listed, self._ranks, metadata)}


def shard_checksums(
    tensors: Mapping[str, Tensor], ranks: Iterable[int], receipts: Receipts
) -> Iterator[str]:
    """Yield each tensor's checksums as a manifest has them: one for each distinct shard."""
    holders = (
        (name, shard.ranks) for name, tensor in tensors.items() for shard in holdings(tensor.layout)
    )
    checksums = _array_checksums(holders, ranks, receipts)
    for tensor in tensors.values():
        yield " ".join([next(checksums) for _ in holdings(tensor.layout)])


def _array_checksums(
    holders: Iterable[tuple[str, list[int]]], ranks: Iterable[int], receipts: Receipts
) -> Iterator[str]:
    """Yield each array's checksum, and refuse replicas that differ.

    `holders` has each array's name and the ranks that hold it, in the order of their files. A
    file's receipt has 8 bytes for each of its arrays.
    """
    of_rank = {rank: receipts[rank_file(rank)] for rank in ranks}
    at = dict.fromkeys(of_rank, 0)
    for name, (first, *others) in holders:
        checksum = of_rank[first][at[first] : at[first] + 8]
        at[first] += 8
        for rank in others:
            if not of_rank[rank].startswith(checksum, at[rank]):
                raise CheckpointError(
                    f"the replicas of {tensor_named(name)} disagree: it differs between "
                    f"ranks {first} and {rank}, so nothing was saved"
                )
            at[rank] += 8
        yield checksum.hex()


def size_of(held: Held) -> int:
    """Return about how large a safetensors file is."""
    return sum(_ENTRY_BYTES + len(name) + data_size(code, shape) for name, code, shape in held)


def start_file(sink: Sink, file: str, held: Held, metadata: Mapping[str, str]) -> None:
    """Write the header of a safetensors file."""
    header, data_bytes = header_bytes(held, metadata)
    sink.create(file, 8 + len(header) + data_bytes)
    sink.append(file, len(header).to_bytes(8, "little"))
    sink.append(file, header)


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
