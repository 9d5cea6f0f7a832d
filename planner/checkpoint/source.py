"""A checkpoint to read: its tensors' layouts, and where in which file each rank's shard is."""

from __future__ import annotations

import os
from array import array
from collections import Counter
from collections.abc import Iterable
from functools import cache

from placements import Layout, ProcessMesh
from planner.checkpoint.budget import PER_SHARD, PER_TENSOR, Budget
from planner.checkpoint.descriptors import Inputs
from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.input_files import find, read_index
from planner.checkpoint.manifest import Tensor, read_manifest
from planner.checkpoint.pieces import check_whole_tensors, shared_metadata
from planner.checkpoint.tensorfile import Shape, dtype_of, read_header, written_shape


def type_text(code: str, shape: Shape) -> str:
    """Return a type and a shape as in BF16[4, 8]."""
    return f"{code}{written_shape(code, shape)}"


class Source:
    """An open checkpoint. A rank's header is read when that rank is first needed."""

    def __init__(self, budget: Budget, *, need_data: bool = True) -> None:
        self.budget = budget
        self.need_data = need_data
        self.inputs = Inputs()
        self.tensors: dict[str, Tensor] = {}
        self.metadata: dict[str, str] = {}
        # For each tensor, a file's number and an offset for each position in its mesh. Objects
        # would take ten times the memory, and there can be millions of shards.
        self.places: dict[str, array[int]] = {}
        self.unread: dict[int, str] = {}
        self._tensors_on: Counter[ProcessMesh] = Counter()

    def add(self, name: str, tensor: Tensor) -> None:
        """Note a tensor, whose shards are yet to be found."""
        mesh = tensor.layout.mesh
        cost = PER_TENSOR + len(name) + PER_SHARD * mesh.size
        self.budget.keep(cost, "the checkpoint's table of tensors")
        self.tensors[name] = tensor
        self._tensors_on[mesh] += 1

    def put(self, name: str, rank: int, file: int, offset: int) -> None:
        """Note where a rank's shard of a tensor is."""
        mesh = self.tensors[name].layout.mesh
        if name not in self.places:
            self.places[name] = array("q", [0, 0]) * mesh.size
        places, at = self.places[name], 2 * mesh.position_of(rank)
        places[at], places[at + 1] = file, offset

    def place(self, name: str, rank: int) -> tuple[int, int]:
        """Return the number of the file that has a rank's shard, and the offset there."""
        if rank in self.unread:
            self._attach(rank, name)
        places, at = self.places[name], 2 * self.tensors[name].layout.mesh.position_of(rank)
        return places[at], places[at + 1]

    def path_of(self, name: str, rank: int) -> str:
        """Return the path of the file that has a rank's shard."""
        return self.inputs.paths[self.place(name, rank)[0]]

    def attach_all(self) -> None:
        """Read and check every header."""
        for rank in list(self.unread):
            self._attach(rank)

    def _held_by(self, rank: int) -> Iterable[str]:
        return (name for name, tensor in self.tensors.items() if rank in tensor.layout.mesh)

    def _attach(self, rank: int, wanted: str | None = None) -> None:
        path = self.unread.pop(rank)
        if not os.path.exists(path):
            raise missing_file(path, self._held_by(rank) if wanted is None else [wanted])
        header = read_header(path, self.budget)
        file = self.inputs.add(path, header.stamp)
        expected = cache(lambda layout: layout.local_shape(rank))
        for name, entry in header.entries.items():
            tensor = self.tensors.get(name)
            if tensor is None or rank not in tensor.layout.mesh:
                raise CheckpointError(
                    f"{path} has {tensor_named(name)}, which the manifest does not put there"
                )
            if (entry.code, entry.shape) != (tensor.code, expected(tensor.layout)):
                raise wrong_shard(name, tensor, rank, path, type_text(entry.code, entry.shape))
            self.put(name, rank, file, entry.start)
        if len(header.entries) < sum(n for mesh, n in self._tensors_on.items() if rank in mesh):
            name = next(name for name in self._held_by(rank) if name not in header.entries)
            raise absent_shard(name, rank, path)

    def check(self, name: str, shard: int, rank: int, found: str) -> None:
        """Compare the checksum of a rank's shard with the manifest's, if there is one."""
        expected = self.tensors[name].checksum(shard)
        if expected and found != expected:
            raise CheckpointError(
                f"{tensor_named(name)} in {self.path_of(name, rank)} fails its checksum: the data "
                f"gives {found} and the manifest has {expected}"
            )


def missing_file(path: str, names: Iterable[str]) -> CheckpointError:
    """Return the error for a file that is not there, given the tensors that belong in it."""
    name = next(iter(names), None)
    lost = "" if name is None else f", and {tensor_named(name)} needs it"
    return CheckpointError(f"{path} is missing{lost}")


def absent_shard(name: str, rank: int, path: str) -> CheckpointError:
    """Return the error for a file that lacks a tensor."""
    return CheckpointError(f"{tensor_named(name)} has a gap: rank {rank}'s shard is not in {path}")


def wrong_shard(name: str, tensor: Tensor, rank: int, path: str, found: str) -> CheckpointError:
    """Return the error for a shard that does not fit its layout."""
    layout, code, _ = tensor
    return CheckpointError(
        f"{tensor_named(name)} in {path} is {found}, but {type_text(code, layout.shape)} as "
        f"{layout} on mesh {layout.mesh} gives rank {rank} "
        f"{type_text(code, layout.local_shape(rank))}, so its shards do not cover it exactly"
    )


def open_source(path: str, budget: Budget, *, need_data: bool = True) -> Source:
    """Open a safetensors file, a folder with an index, or a folder with a manifest."""
    source = Source(budget, need_data=need_data)
    kind, first = find(path)
    if kind == "manifest":
        tensors, source.unread, metadata = read_manifest(first, budget)
        source.metadata = shared_metadata(metadata)
        for name, tensor in tensors.items():
            source.add(name, tensor)
    else:
        _add_whole_tensors(source, read_index(first, budget) if kind == "index" else {first: []})
    return source


def _add_whole_tensors(source: Source, files: dict[str, list[str]]) -> None:
    """Add files that hold whole tensors. A tensor that is in several files has replicas."""

    @cache
    def replicated(code: str, shape: Shape, copies: int) -> Tensor:
        mesh = ProcessMesh.from_shape([copies])
        return Tensor(Layout(mesh, shape=shape, dtype=dtype_of(code)), code)

    for path, promised in files.items():
        if not os.path.exists(path):
            raise missing_file(path, promised)
        header = read_header(path, source.budget, need_data=source.need_data)
        file = source.inputs.add(path, header.stamp)
        check_whole_tensors(path, header.metadata)
        source.metadata = source.metadata or shared_metadata(header.metadata)
        for name in promised:
            if name not in header.entries:
                raise CheckpointError(f"{tensor_named(name)} is not in {path}, as the index says")
        for name, (code, shape, start, _) in header.entries.items():
            if (known := source.tensors.get(name)) is None:
                source.add(name, replicated(code, shape, 1))
                source.put(name, 0, file, start)
            elif (known.code, known.layout.shape) == (code, shape):
                source.tensors[name] = replicated(code, shape, known.layout.mesh.size + 1)
                source.places[name].extend([file, start])
            else:
                raise CheckpointError(
                    f"the replicas of {tensor_named(name)} disagree: it is "
                    f"{type_text(known.code, known.layout.shape)} in {source.path_of(name, 0)} "
                    f"and {type_text(code, shape)} in {path}"
                )
