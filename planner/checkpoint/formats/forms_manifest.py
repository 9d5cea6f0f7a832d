"""Version 2 of manifest.json, for ranks whose arrays are fused, stacked, transposed or padded.

It lists each distinct array with its pieces, so it is read without the rules that it came from.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from placements.errors import brief
from placements.regions import Shape
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.chunks.laid_out import type_text
from planner.checkpoint.chunks.pieces import add_pieces
from planner.checkpoint.chunks.table import Chunk
from planner.checkpoint.errors import (
    CheckpointError,
    absent_shard,
    missing_file,
    stray_tensor,
    tensor_named,
)
from planner.checkpoint.folders.file_notes import shared_metadata
from planner.checkpoint.folders.names import read_json_at
from planner.checkpoint.formats.manifest import FORMS_VERSION, Tensor, are_checksums, section_lines
from planner.checkpoint.formats.save_id import check_id, save_digest
from planner.checkpoint.formats.tensorfile import Header, held_type, read_header, written_shape
from planner.checkpoint.storage.checksums import RangeChecksum
from planner.checkpoint.storage.files import exists
from planner.files import check_keys
from planner.model.pieces import Piece, place_of, without_steps
from planner.units import counted


class Listed(NamedTuple):
    """An array, and the ranks that have it alike."""

    name: str
    code: str
    shape: Shape
    pieces: Sequence[Piece]
    ranks: Sequence[int]
    checksum: str


def forms_manifest_lines(
    tensors: Mapping[str, Tensor],
    arrays: Sequence[Listed],
    ranks: Iterable[int],
    metadata: Mapping[str, str],
) -> Iterator[bytes]:
    """Yield the manifest, given the logical tensors. One that is cast has its arrays' type."""
    codes = {name: tensor.code for name, tensor in tensors.items()}
    shapes = {name: tensor.layout.shape for name, tensor in tensors.items()}
    codes |= {piece.tensor: array.code for array in arrays for piece in array.pieces}
    listed = (
        {
            "name": array.name,
            "dtype": array.code,
            "shape": written_shape(array.code, array.shape),
            "ranks": array.ranks,
            "checksum": array.checksum,
            "pieces": [part[:4] for piece in array.pieces for part in without_steps(piece)],
        }
        for array in arrays
    )
    entries = (
        json.dumps({name: {"dtype": code, "shape": written_shape(code, shapes[name])}})[1:-1]
        for name, code in codes.items()
    )
    return section_lines(FORMS_VERSION, metadata, ranks, ("arrays", listed), entries)


def read_forms_manifest(path: str, document: dict[str, Any], contents: Contents) -> None:
    """Describe the logical tensors, given the `manifest_document`."""
    files = document["files"]
    contents.metadata = shared_metadata(document["metadata"])
    contents.parallelism = f"stored forms on {counted(len(files), 'rank')}"
    for name, entry in document["tensors"].items():
        fields = check_keys(entry, what := f"{tensor_named(name)} in {path}", ["dtype", "shape"])
        held_type(fields["dtype"], fields["shape"], what)
        contents.add_tensor(name, fields["dtype"], fields["shape"])
    # A large model's pieces would not fit in memory as objects, so arrays are parsed twice: here
    # to learn who holds each, and then one at a time as each rank's file is read.
    held: dict[int, dict[str, int]] = {rank: {} for rank in files}
    checksums = []
    for number, entry in enumerate(document["arrays"]):
        fields = _array_fields(path, number, entry, contents)
        checksums.append(fields["checksum"])
        for rank in fields["ranks"]:
            if type(rank) is not int or rank not in held or fields["name"] in held[rank]:
                raise CheckpointError(f"array {number} in {path} cannot be on rank {brief(rank)}")
            held[rank][fields["name"]] = number
        contents.array_counts[fields["name"]] += len(fields["ranks"])
    digest = save_digest(checksums)
    for rank, file in files.items():
        arrays = (_listed(path, n, document["arrays"][n], contents) for n in held[rank].values())
        if exists(file):
            header = read_header(file, contents.budget, need_data=contents.need_data)
            _add_file(file, header, rank, arrays, contents)
            if not check_id(file, header.metadata, digest, rank):
                contents.inputs.doubted.add(contents.add_file(file))
        elif contents.need_data:
            contents.missing.append(missing_file(file, held[rank]))
        else:  # shapes come from the manifest alone
            for array in arrays:
                add_pieces(contents, array.pieces, [_whole(contents.add_file(path), 0, array)])


def _whole(file: int, offset: int, array: Listed) -> Chunk:
    return Chunk(file, offset, (0,) * len(array.shape), array.shape)


def _add_file(
    path: str, header: Header, rank: int, arrays: Iterable[Listed], contents: Contents
) -> None:
    file, entries = contents.add_file(path, header.stamp), dict(header.entries)
    for array in arrays:
        if (entry := entries.pop(array.name, None)) is None:
            raise absent_shard(array.name, rank, path)
        if (entry.code, entry.shape) != (array.code, array.shape):
            raise CheckpointError(
                f"{tensor_named(array.name)} in {path} is {type_text(entry.code, entry.shape)}, "
                f"and the manifest has {type_text(array.code, array.shape)}"
            )
        add_pieces(contents, array.pieces, [_whole(file, entry.start, array)])
        checksum = int(array.checksum, 16)
        contents.add_checksum(file, RangeChecksum(array.name, entry.start, entry.stop, checksum))
    if entries:
        raise stray_tensor(min(entries), path)


def _array_fields(path: str, number: int, entry: Any, contents: Contents) -> dict[str, Any]:
    """Return an entry of `arrays`, which `manifest_document` may have left in the file."""
    what = f"array {number} in {path}"
    if isinstance(entry, list) and [type(it) for it in entry] == [int, int] and min(entry) >= 0:
        entry = read_json_at(path, entry[0], entry[1], contents.budget)
    fields = check_keys(entry, what, ["name", "dtype", "shape", "ranks", "checksum", "pieces"])
    for key, kind in (("name", str), ("ranks", list), ("pieces", list)):
        if not isinstance(fields[key], kind):
            raise CheckpointError(f"{key} of {what} must be a {kind.__name__}")
    if not are_checksums(fields["checksum"], 1):
        raise CheckpointError(f"{what} needs a checksum, not {brief(fields['checksum'])}")
    return fields


def _listed(path: str, number: int, entry: Any, contents: Contents) -> Listed:
    fields, what = _array_fields(path, number, entry, contents), f"array {number} in {path}"
    code, shape = held_type(fields["dtype"], fields["shape"], what)
    pieces = []
    for item in fields["pieces"]:
        if (piece := _piece(item, code, shape, contents)) is None:
            raise CheckpointError(f"{what} cannot have the piece {brief(item)}")
        pieces.append(piece)
    return Listed(fields["name"], code, shape, pieces, fields["ranks"], fields["checksum"])


def _piece(item: Any, code: str, shape: Shape, contents: Contents) -> Piece | None:
    """Return a piece, if it is well formed and lies within both its tensor and its array."""
    try:
        name, box, start, dims = item
        tensor = contents.tensors[name]
        runs = tuple([(low, high) for low, high in box])
        piece = Piece(name, runs, tuple(start), None if dims is None else tuple(dims))
    except (TypeError, ValueError, KeyError):
        return None
    numbers = [*piece.start, *(piece.dims or ()), *(end for run in runs for end in run)]
    if not all(type(number) is int and number >= 0 for number in numbers) or tensor.code != code:
        return None
    if len(piece.start) != len(shape) or len(runs) != len(tensor.shape):
        return None
    if piece.dims is None:
        placed = len(shape) == 1
    else:
        placed = len(piece.dims) == len(set(piece.dims) & {*range(len(shape))}) == len(runs)
    if not placed:
        return None
    ends = zip((*runs, *place_of(piece)), (*tensor.shape, *shape))
    return piece if all(low < high <= length for (low, high), length in ends) else None
