"""Save a state dict from running ranks: each writes its own file, and one adds the manifest."""

from __future__ import annotations

import importlib
import posixpath
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from placements import Layout
from placements.dtypes import as_dtype
from placements.regions import box_index
from planner.backends.numpy_arrays import checked_shard
from planner.checkpoint.chunks.slabs import Array, bits, slabs
from planner.checkpoint.delivery.ranks import Ranks
from planner.checkpoint.delivery.steps import Delivery
from planner.checkpoint.errors import tensor_named
from planner.checkpoint.folders.leftovers import check_leftovers
from planner.checkpoint.folders.names import MANIFEST, rank_file
from planner.checkpoint.formats.manifest import Tensor, manifest_lines
from planner.checkpoint.formats.save_id import id_of_rank, save_digest, with_room_for_id
from planner.checkpoint.formats.tensorfile import check_name, checked_metadata, code_of
from planner.checkpoint.live_shards import LiveShards, has_dtensors
from planner.checkpoint.output.interface import Receipts, Sink, Writer
from planner.checkpoint.output.targets import checked_layouts, held_by, in_file_order
from planner.checkpoint.output.writers import shard_checksums, size_of, start_file
from planner.checkpoint.storage.checksums import Checksum
from planner.checkpoint.storage.files import PathLike, absolute, is_url, one_view, path_text
from planner.errors import PlanError

_SLAB_BYTES = 2**22


def save_sharded(
    path: PathLike,
    shards: Mapping[Any, Any],
    layouts: Mapping[str, Layout] | None = None,
    *,
    comm: Any = None,
    metadata: Mapping[str, str] | None = None,
    force: bool = False,
) -> None:
    """Save a sharded state dict as the folder or URL `path`, which every rank must reach.

    With `comm`, an mpi4py communicator or a torch process group, all its ranks call this with the
    same layouts, and `shards` is the caller's {name: array}. Without, one process saves for all,
    and `shards` is {rank: {name: array}}.

    DTensors describe themselves, so a state dict of them needs no `layouts`, and `comm` is then
    the world by default. A plain tensor with no layout is whole on each rank that has it.
    """
    if comm is None and has_dtensors(shards):
        comm = importlib.import_module("torch.distributed").group.WORLD
    ranks = Ranks(comm, "save")
    with one_view(), ranks.together():
        if ranks.are_torch:
            state = LiveShards(comm)
            state.settle(ranks.exchange(state.describe(shards, layouts)))
            shards, layouts = state.shards, state.layouts
        out = path_text(path)
        writer = _ArraysWriter(ranks, shards, layouts, metadata, alone=comm is None)
        # Hosts may mount one folder at different places, and rank 0's path is the one used.
        place = out if is_url(out) else posixpath.basename(absolute(out))
        ranks.agree(
            {
                "paths or layouts": {None: place}
                | {n: it.layout for n, it in writer.tensors.items()}
            },
            "every rank needs the layouts of all the tensors, also those that it does not hold",
        )
        if not writer.tensors:
            raise PlanError(f"there are no tensors to save in {out}")
        check_kept = partial(check_leftovers, out, tensors=writer.tensors, config={})
        Delivery(writer, out, ranks, force, check_kept).run(list(writer.own))


class _ArraysWriter(Writer):
    """Writes arrays that are in memory. `own` has this process's files, with the rank of each."""

    last = MANIFEST
    has_amendments = True

    def __init__(
        self, ranks: Ranks, shards: Any, layouts: Any, metadata: Any, *, alone: bool
    ) -> None:
        self._metadata = checked_metadata(metadata, "metadata")
        tensors = {}
        for name, layout in checked_layouts(layouts).items():
            check_name(name, "layouts")
            tensors[name] = Tensor(layout, code_of(layout.dtype, name))
        tensors = dict(sorted(tensors.items()))
        self.tensors = {name: tensors[name] for name in in_file_order(tensors)}
        meshes = {tensor.layout.mesh for tensor in tensors.values()}
        self._holders = {rank for mesh in meshes for rank in mesh.process_ids}
        self._shards = shards if alone else {ranks.rank: shards}
        if not isinstance(shards, Mapping) or not all(
            isinstance(rank, int | np.integer) and isinstance(held, Mapping)
            for rank, held in self._shards.items()
        ):
            raise PlanError(
                "shards must be {name: array} with comm, or {rank: {name: array}} without it"
            )
        if not alone and max(self._holders, default=0) >= ranks.size:
            raise PlanError(
                f"the layouts use rank {max(self._holders)}, and comm has {ranks.size} ranks"
            )
        mine = sorted(self._holders if alone else self._holders & {ranks.rank})
        for rank, held in self._shards.items():
            for name, array in held.items():
                if array is not None and not (
                    name in tensors and rank in tensors[name].layout.mesh
                ):
                    raise PlanError(
                        f"rank {rank} has {tensor_named(name)}, and no layout puts it there"
                    )
        self.own = {rank_file(rank): rank for rank in mine}
        self.files = dict.fromkeys(map(rank_file, sorted(self._holders)), 0)
        for file, rank in self.own.items():  # another process's sizes are of no use here
            self.files[file] = size_of(held_by(rank, self.tensors.items()))

    def write(self, names: Collection[str], sink: Sink) -> Receipts:
        """Write some of this process's files. A receipt is a file's checksums, end to end."""
        receipts = {}
        for file in names:
            rank = self.own[file]
            held = held_by(rank, self.tensors.items())
            start_file(sink, file, held, with_room_for_id(self._metadata))
            receipts[file] = b"".join(
                _append(sink, file, self._array(rank, name, tensor.layout))
                for name, tensor in self.tensors.items()
                if rank in tensor.layout.mesh
            )
            sink.end(file)
        return receipts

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

    def amendments(self, receipts: Receipts) -> Mapping[str, tuple[int, bytes]]:
        """Check that replicas agree, and return the ids of this process's files."""
        checksums = list(shard_checksums(self.tensors, self._holders, receipts))
        for (name, tensor), of_shards in zip(self.tensors.items(), checksums):
            self.tensors[name] = tensor._replace(checksums=of_shards)
        digest = save_digest(checksums)
        return {file: id_of_rank(digest, rank) for file, rank in self.own.items()}

    def describe(self, receipts: Receipts) -> dict[str, Iterable[bytes]]:
        """Return the manifest, with the checksums that `amendments` noted."""
        return {MANIFEST: manifest_lines(self.tensors, sorted(self._holders), self._metadata)}


def _append(sink: Sink, file: str, array: Array) -> bytes:
    """Write an array of any strides without copying all of it, and return its checksum."""
    checksum, values = Checksum(), bits(array)
    for slab in slabs(values.shape, _SLAB_BYTES // values.itemsize):
        data = np.ascontiguousarray(values[box_index(slab)])
        checksum.update(data.data)
        sink.append(file, data)
    return checksum.digest()
