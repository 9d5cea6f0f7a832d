"""Version 2 of manifest.json, for ranks whose arrays are fused, stacked, transposed or padded.

It lists each distinct array with its pieces, so it is read without the rules that it came from.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from placements.errors import brief
from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.formats.chunks import Chunk
from planner.checkpoint.formats.contents import Contents
from planner.checkpoint.formats.laid_out import absent_shard, missing_file, type_text
from planner.checkpoint.manifest import FORMS_VERSION, Tensor, write_sections
from planner.checkpoint.pieces import shared_metadata
from planner.checkpoint.stored_forms import add_pieces
from planner.checkpoint.tensorfile import Shape, held_type, read_header, written_shape
from planner.files import check_keys
from planner.model.pieces import Piece, place_of


class Listed(NamedTuple):
    """An array, and the ranks that have it alike."""

    name: str
    code: str
    shape: Shape
    pieces: Sequence[Piece]
    ranks: Sequence[int]
    checksum: str


def write_forms_manifest(
    path: str,
    tensors: Mapping[str, Tensor],
    arrays: Sequence[Listed],
    ranks: Iterable[int],
    metadata: Mapping[str, str],
) -> None:
    """Write the manifest, given the logical tensors. One that is cast has its arrays' type."""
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
            "pieces": array.pieces,
        }
        for array in arrays
    )
    entries = (
        json.dumps({name: {"dtype": code, "shape": written_shape(code, shapes[name])}})[1:-1]
        for name, code in codes.items()
    )
    write_sections(path, FORMS_VERSION, metadata, ranks, ("arrays", listed), entries)


def read_forms_manifest(path: str, document: dict[str, Any], contents: Contents) -> None:
    """Describe the logical tensors, given the `manifest_document`."""
    files = document["files"]
    contents.metadata = shared_metadata(document["metadata"])
    contents.parallelism = f"stored forms on {len(files)} rank{'s' * (len(files) != 1)}"
    for name, entry in document["tensors"].items():
        fields = check_keys(entry, what := f"{tensor_named(name)} in {path}", ["dtype", "shape"])
        held_type(fields["dtype"], fields["shape"], what)
        contents.add_tensor(name, fields["dtype"], fields["shape"])
    held: dict[int, dict[str, Listed]] = {rank: {} for rank in files}
    for number, entry in enumerate(document["arrays"]):
        array = _listed(entry, what := f"array {number} in {path}", contents)
        for rank in array.ranks:
            if type(rank) is not int or rank not in held or array.name in held[rank]:
                raise CheckpointError(f"{what} cannot be on rank {brief(rank)}")
            held[rank][array.name] = array
    for rank, file in files.items():
        if os.path.exists(file):
            _add_file(file, rank, held[rank], contents)
        elif contents.need_data:
            contents.missing.append(missing_file(file, held[rank]))
        else:  # shapes come from the manifest alone
            for array in held[rank].values():
                add_pieces(contents, array.pieces, [_whole(contents.add_file(path), 0, array)])


def _whole(file: int, offset: int, array: Listed) -> Chunk:
    return Chunk(file, offset, (0,) * len(array.shape), array.shape)


def _add_file(path: str, rank: int, arrays: dict[str, Listed], contents: Contents) -> None:
    header = read_header(path, contents.budget, need_data=contents.need_data)
    file = contents.add_file(path, header.stamp)
    for name in header.entries.keys() - arrays.keys():
        raise CheckpointError(
            f"{path} has {tensor_named(name)}, which the manifest does not put there"
        )
    for name, array in arrays.items():
        if (entry := header.entries.get(name)) is None:
            raise absent_shard(name, rank, path)
        if (entry.code, entry.shape) != (array.code, array.shape):
            raise CheckpointError(
                f"{tensor_named(name)} in {path} is {type_text(entry.code, entry.shape)}, and the "
                f"manifest has {type_text(array.code, array.shape)}"
            )
        add_pieces(contents, array.pieces, [_whole(file, entry.start, array)])
        contents.checksums.append((name, file, entry.start, entry.stop, array.checksum))


def _listed(entry: object, what: str, contents: Contents) -> Listed:
    fields = check_keys(entry, what, ["name", "dtype", "shape", "ranks", "checksum", "pieces"])
    code, shape = held_type(fields["dtype"], fields["shape"], what)
    for key, kind in (("name", str), ("checksum", str), ("ranks", list), ("pieces", list)):
        if not isinstance(fields[key], kind):
            raise CheckpointError(f"{key} of {what} must be a {kind.__name__}")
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
    ends = zip((*runs, *place_of(piece)), (*tensor.shape, *shape)) if placed else ()
    return piece if placed and all(low < high <= length for (low, high), length in ends) else None
