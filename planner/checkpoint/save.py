"""Save a state dict from running ranks: each writes its own file, and one adds the manifest."""

from __future__ import annotations

import importlib
import posixpath
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from typing import Any, TypeVar

import numpy as np

from placements import Layout, PlacementError
from placements.dtypes import as_dtype
from placements.errors import brief
from placements.regions import box_index
from planner.backends.numpy_arrays import checked_shard
from planner.checkpoint.chunks.slabs import Array, bits, holdings, slabs
from planner.checkpoint.errors import CheckpointError, file_errors, tensor_named
from planner.checkpoint.folders.leftovers import check_leftovers
from planner.checkpoint.folders.names import MANIFEST, rank_file
from planner.checkpoint.formats.manifest import Tensor, write_manifest
from planner.checkpoint.formats.save_id import save_digest, write_ids
from planner.checkpoint.formats.tensorfile import check_name, checked_metadata, code_of
from planner.checkpoint.live_shards import LiveShards, has_dtensors
from planner.checkpoint.output.targets import checked_layouts, in_file_order, start_file
from planner.checkpoint.storage.checksums import Checksum
from planner.checkpoint.storage.descriptors import Outputs
from planner.checkpoint.storage.files import PathLike, absolute, is_folder, path_text
from planner.checkpoint.storage.staging import Staging
from planner.errors import PlanError

_SLAB_BYTES = 2**22
Result = TypeVar("Result")


class _Ranks:
    """The processes that save together."""

    def __init__(self, comm: Any) -> None:
        self.rank, self.size = 0, 1
        self._allgather: Callable[[Any], list[Any]] = lambda value: [value]
        if type(comm).__module__.startswith("torch"):
            dist = importlib.import_module("torch.distributed")
            self.rank, self.size = dist.get_rank(comm), dist.get_world_size(comm)

            def allgather(value: Any) -> list[Any]:
                values = [None] * self.size
                dist.all_gather_object(values, value, group=comm)
                return values

            self._allgather = allgather
        elif all(hasattr(comm, name) for name in ("rank", "size", "allgather")):
            self.rank, self.size, self._allgather = comm.rank, comm.size, comm.allgather
        elif comm is not None:
            raise PlanError(
                f"comm must be an mpi4py communicator or a torch process group, not {brief(comm)}"
            )

    def each(self, work: Callable[[], Result]) -> list[Result]:
        """Return every process's result. If one fails, all raise, so that none is left waiting."""
        result, failure, report = None, None, None
        try:
            result = work()
        except Exception as error:
            failure = error
            ours = isinstance(error, PlanError | PlacementError)
            report = type(error) if ours else PlanError, str(error) if ours else repr(error)
        outcomes = self._allgather((result, report))
        if failure is not None:
            raise failure
        for rank, (_, report) in enumerate(outcomes):
            if report is not None:
                raise report[0](f"rank {rank} could not save: {report[1]}")
        return [result for result, _ in outcomes]


def save_sharded(
    path: PathLike,
    shards: Mapping[Any, Any],
    layouts: Mapping[str, Layout] | None = None,
    *,
    comm: Any = None,
    metadata: Mapping[str, str] | None = None,
    force: bool = False,
) -> None:
    """Save a sharded state dict as the folder `path`, which every rank must be able to reach.

    With `comm`, an mpi4py communicator or a torch process group, all its ranks call this with the
    same layouts, and `shards` is the caller's {name: array}. Without, one process saves for all,
    and `shards` is {rank: {name: array}}.

    DTensors describe themselves, so a state dict of them needs no `layouts`, and `comm` is then
    the world by default. A plain tensor with no layout is whole on each rank that has it.
    """
    if comm is None and has_dtensors(shards):
        comm = importlib.import_module("torch.distributed").group.WORLD
    ranks = _Ranks(comm)
    if type(comm).__module__.startswith("torch"):
        state = LiveShards(comm)
        own = ranks.each(lambda: state.describe(shards, layouts))
        ranks.each(lambda: state.settle(own))
        shards, layouts = state.shards, state.layouts
    with ExitStack() as cleanup:
        save = _Save(ranks, cleanup)
        asked = ranks.each(lambda: save.check(path, shards, layouts, metadata, comm is None))
        if odd := [rank for rank, digest in enumerate(asked) if digest != asked[0]]:
            raise PlanError(
                f"ranks 0 and {odd[0]} were given different paths or layouts; every rank needs "
                "the layouts of all the tensors, also those that it does not hold"
            )
        folder = ranks.each(lambda: save.start(force))[0]
        written = ranks.each(lambda: save.write(folder))
        checksums = {rank: sums for each in written for rank, sums in each.items()}
        digest = ranks.each(lambda: save.compare_replicas(checksums))[0]
        ranks.each(lambda: save.close_files(digest))
        ranks.each(save.commit)


class _Save:
    """The steps of a save, between which the processes wait for each other."""

    def __init__(self, ranks: _Ranks, cleanup: ExitStack) -> None:
        self._ranks, self._cleanup = ranks, cleanup
        self._staging: Staging | None = None

    def check(self, path: Any, shards: Any, layouts: Any, metadata: Any, alone: bool) -> str:
        """Check the arguments, and return a digest of those that must be the same everywhere."""
        self._path = path_text(path)
        self._metadata = checked_metadata(metadata, "metadata")
        tensors = {}
        for name, layout in checked_layouts(layouts).items():
            check_name(name, "layouts")
            tensors[name] = Tensor(layout, code_of(layout.dtype, name))
        tensors = dict(sorted(tensors.items()))
        self._tensors = {name: tensors[name] for name in in_file_order(tensors)}
        meshes = {tensor.layout.mesh for tensor in tensors.values()}
        self._holders = {rank for mesh in meshes for rank in mesh.process_ids}
        self._shards = shards if alone else {self._ranks.rank: shards}
        if not isinstance(shards, Mapping) or not all(
            isinstance(rank, int | np.integer) and isinstance(held, Mapping)
            for rank, held in self._shards.items()
        ):
            raise PlanError(
                "shards must be {name: array} with comm, or {rank: {name: array}} without it"
            )
        if not alone and max(self._holders, default=0) >= self._ranks.size:
            raise PlanError(
                f"the layouts use rank {max(self._holders)}, and comm has {self._ranks.size} ranks"
            )
        self._mine = sorted(self._holders if alone else self._holders & {self._ranks.rank})
        for rank, held in self._shards.items():
            for name, array in held.items():
                if array is not None and not (
                    name in tensors and rank in tensors[name].layout.mesh
                ):
                    raise PlanError(
                        f"rank {rank} has {tensor_named(name)}, and no layout puts it there"
                    )
        digest = Checksum(ascii(posixpath.basename(absolute(self._path))).encode())
        for name, (layout, code, _) in self._tensors.items():
            digest.update(f"{name} {code} {layout.shape} {layout} {layout.mesh}\n".encode())
        return digest.hexdigest()

    def start(self, force: bool) -> str:
        """On rank 0, make the hidden folder and return its path."""
        if not self._tensors:
            raise PlanError(f"there are no tensors to save in {self._path}")
        if self._ranks.rank:
            return ""
        with file_errors(f"write {self._path}"):
            self._staging = self._cleanup.enter_context(closing(Staging(self._path, force=force)))
            check_leftovers(self._path, self._staging.kept_beside([MANIFEST]), self._tensors, {})
        return self._staging.path

    def write(self, folder: str) -> dict[int, bytes]:
        """Write this process's files, and return each rank's checksums end to end."""
        if self._mine and not is_folder(folder):
            raise PlanError(f"{self._path} must be on a file system that all the ranks share")
        self._outputs = outputs = self._cleanup.enter_context(closing(Outputs()))
        self._paths = {rank: posixpath.join(folder, rank_file(rank)) for rank in self._mine}
        checksums = {}
        for rank, path in self._paths.items():
            with file_errors(f"write {self._path}"):
                start_file(outputs, path, rank, self._tensors.items(), self._metadata)
                checksums[rank] = b"".join(
                    _append(outputs, path, self._array(rank, name, tensor.layout))
                    for name, tensor in self._tensors.items()
                    if rank in tensor.layout.mesh
                )
        return checksums

    def _array(self, rank: int, name: str, layout: Layout) -> Array:
        value = self._shards.get(rank, {}).get(name)
        if hasattr(value, "to_local"):  # its own placements might not be those of the layout
            raise PlanError(f"{tensor_named(name)} is a DTensor; pass its to_local()")
        if hasattr(value, "untyped_storage"):
            torch = importlib.import_module("torch")
            local = value.detach().cpu()
            same_size = getattr(torch, f"int{8 * local.element_size()}", local.dtype)
            plain = local.resolve_conj().resolve_neg().view(same_size)
            value = plain.numpy().view(as_dtype(local.dtype))
        return checked_shard(layout, rank, value, f"shard of {tensor_named(name)}")

    def compare_replicas(self, checksums: dict[int, bytes]) -> str:
        """On rank 0, check that replicas agree, and return the digest of the whole save."""
        if self._staging is None:
            return ""
        unread = {rank: memoryview(sums) for rank, sums in checksums.items()}
        for name, tensor in self._tensors.items():
            found = []
            for shard in holdings(tensor.layout):
                found.append(unread[shard.ranks[0]][:8].hex())
                for rank in shard.ranks:
                    if unread[rank][:8].hex() != found[-1]:
                        raise CheckpointError(
                            f"the replicas of {tensor_named(name)} disagree: it differs between "
                            f"ranks {shard.ranks[0]} and {rank}, so nothing was saved"
                        )
                    unread[rank] = unread[rank][8:]
            self._tensors[name] = tensor._replace(checksums=" ".join(found))
        return save_digest(tensor.checksums for tensor in self._tensors.values())

    def close_files(self, digest: str) -> None:
        """Give this process's files their ids, and wait until they are on the disk."""
        with file_errors(f"write {self._path}"), closing(self._outputs):
            write_ids(self._outputs, self._paths, digest)
            self._outputs.finish()

    def commit(self) -> None:
        """On rank 0, write the manifest and put the folder in place."""
        if self._staging is None:
            return
        with file_errors(f"write {self._path}"):
            manifest = posixpath.join(self._staging.path, MANIFEST)
            write_manifest(manifest, self._tensors, sorted(self._holders), self._metadata)
            self._staging.commit()


def _append(outputs: Outputs, path: str, array: Array) -> bytes:
    """Write an array of any strides without copying all of it, and return its checksum."""
    checksum, values = Checksum(), bits(array)
    for slab in slabs(values.shape, _SLAB_BYTES // values.itemsize):
        data = np.ascontiguousarray(values[box_index(slab)])
        checksum.update(data.data)
        outputs.append(path, data)
    return checksum.digest()
