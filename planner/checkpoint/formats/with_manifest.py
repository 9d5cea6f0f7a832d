"""Our own format: a safetensors file for each rank, and a manifest that describes them."""

from __future__ import annotations

import posixpath
from collections import Counter
from collections.abc import Iterable
from functools import cache, partial

from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.chunks.laid_out import LaidOut, type_text, wrong_shard
from planner.checkpoint.errors import (
    CheckpointError,
    absent_shard,
    missing_file,
    one_rank_alone,
    stray_tensor,
)
from planner.checkpoint.folders.file_notes import shared_metadata
from planner.checkpoint.folders.names import MANIFEST, RANK_FILE, has_manifest
from planner.checkpoint.formats.manifest import Manifest, manifest_document, read_manifest
from planner.checkpoint.formats.save_id import check_id, save_digest
from planner.checkpoint.formats.tensorfile import read_header
from planner.checkpoint.formats.values import read_values
from planner.checkpoint.storage.checksums import RangeChecksum
from planner.checkpoint.storage.files import exists, is_folder


def recognise(path: str) -> bool:
    """Accept a manifest, or one of the rank files beside it."""
    folder, name = posixpath.split(path)
    return name == MANIFEST or bool(RANK_FILE.fullmatch(name) and has_manifest(folder))


def claim(folder: str, names: list[str]) -> list[str]:
    """Take a manifest that is ours or lies beside our rank files, and those files."""
    if MANIFEST not in names:
        return []
    ranks = list(filter(RANK_FILE.fullmatch, names))
    return [MANIFEST, *ranks] if ranks or has_manifest(folder) else []


def read(path: str, contents: Contents) -> None:
    """Read the manifest. A rank's header is read when that rank is first needed."""
    if RANK_FILE.fullmatch(posixpath.basename(path)):
        raise one_rank_alone(path)
    file = posixpath.join(path, MANIFEST) if is_folder(path) else path
    document = manifest_document(file, contents.budget)
    read_values(posixpath.dirname(file), contents)
    if document["version"] > 1:
        from planner.checkpoint.formats.forms_manifest import read_forms_manifest

        read_forms_manifest(file, document, contents)
        return
    manifest = read_manifest(file, document)
    contents.metadata = shared_metadata(manifest.metadata)
    files = _RankFiles(contents, manifest)
    contents.unread = {rank: partial(files.attach, rank, it) for rank, it in manifest.files.items()}
    contents.parallelism = files.parallelism()


class _RankFiles:
    def __init__(self, contents: Contents, manifest: Manifest) -> None:
        self._contents = contents
        self._tensors = {name: LaidOut(*tensor) for name, tensor in manifest.tensors.items()}
        for name, tensor in self._tensors.items():
            tensor.add_to(contents, name)
        self._digest = save_digest(tensor.checksums for tensor in manifest.tensors.values())
        self._tensors_on = Counter(tensor.layout.mesh for tensor in self._tensors.values())

    def parallelism(self) -> str:
        meshes = [str(mesh) for mesh, _ in self._tensors_on.most_common(4)]
        if len(meshes) > 3:
            meshes[3] = "others"
        return "mesh " + " and ".join(meshes) if meshes else ""

    def _held_by(self, rank: int) -> Iterable[str]:
        return (name for name, tensor in self._tensors.items() if rank in tensor.layout.mesh)

    def attach(self, rank: int, path: str, wanted: str | None) -> None:
        """Read a rank's header, and compare it with the manifest."""
        if not exists(path):
            names = self._held_by(rank) if wanted is None else [wanted]
            raise CheckpointError(missing_file(path, names))
        header = read_header(path, self._contents.budget)
        file = self._contents.add_file(path, header.stamp)
        expected = cache(lambda layout: layout.local_shape(rank))
        for name, entry in header.entries.items():
            tensor = self._tensors.get(name)
            if tensor is None or rank not in tensor.layout.mesh:
                raise stray_tensor(name, path)
            if (entry.code, entry.shape) != (tensor.code, expected(tensor.layout)):
                raise wrong_shard(name, tensor, rank, path, type_text(entry.code, entry.shape))
            tensor.put(rank, file, entry.start)
        if len(header.entries) < sum(n for mesh, n in self._tensors_on.items() if rank in mesh):
            name = next(name for name in self._held_by(rank) if name not in header.entries)
            raise absent_shard(name, rank, path)
        has_id = check_id(path, header.metadata, self._digest, rank)
        if not has_id and wanted is not None:  # a rank is loading, and may read parts of shards
            self._contents.inputs.doubted.add(file)
            for name, entry in header.entries.items():
                checksum = self._tensors[name].checksum_of(rank)
                self._contents.add_checksum(
                    file, RangeChecksum(name, entry.start, entry.stop, checksum)
                )
