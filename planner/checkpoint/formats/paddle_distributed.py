"""A folder of paddle.distributed.save_state_dict: N.metadata, and RANK_N.distcp for each rank.

N counts the saves into one folder, and the last is read, as Paddle does. A rank's file is a file of
paddle.save, or of safetensors, with one array for each tensor of which it stores a shard.
"""

from __future__ import annotations

import math
import posixpath
import re
from typing import Any, NamedTuple

from placements.regions import Shape, c_strides
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.chunks.table import boxes_of_stretch, in_c_order
from planner.checkpoint.errors import (
    CheckpointError,
    missing_rank_file,
    one_rank_alone,
    tensor_named,
)
from planner.checkpoint.folders.names import in_folder, inside
from planner.checkpoint.formats.paddle_save import leaves
from planner.checkpoint.formats.pickled import open_file
from planner.checkpoint.formats.tensorfile import CODES, data_size, read_header
from planner.checkpoint.formats.unpickling.machine import Machine
from planner.checkpoint.formats.unpickling.torch_file import CODE_OF_DTYPE, View
from planner.checkpoint.formats.unpickling.values import counts, described, fields, sequence, text
from planner.checkpoint.storage.files import exists, is_folder, listing
from planner.errors import PlanError
from planner.units import counted

_METADATA = re.compile(r"([0-9]{1,9})\.metadata")
_DATA_FILE = re.compile(r"([0-9]{1,9})_([0-9]{1,9})\.(distcp|safetensors)")


class _Shard(NamedTuple):
    """A box of a tensor. With a `stretch`, only those elements of the flattened box are held."""

    name: str
    start: Shape
    stretch: Shape | None


def recognise(path: str) -> bool:
    """Accept the path of any of the folder's files."""
    folder, name = posixpath.split(path)
    return bool(claim(folder, [name]))


def claim(folder: str, names: list[str]) -> list[str]:
    """Take each save's .metadata, the last first, and the ranks' files."""
    saves = sorted(filter(_METADATA.fullmatch, names), key=lambda it: -int(it.partition(".")[0]))
    return saves + [
        match[0]
        for match in filter(None, map(_DATA_FILE.fullmatch, names))
        if match[3] == "distcp" or exists(posixpath.join(folder, f"{match[2]}.metadata"))
    ]


def read(path: str, contents: Contents) -> None:
    """Describe the last save in a folder, or the save whose .metadata is given."""
    metadata = _metadata_file(path)
    table = fields(Machine(open_file(metadata, contents)[1], contents.budget).load(), metadata)
    shapes = _add_tensors(table.get("state_dict_metadata"), metadata, contents)
    by_file: dict[str, list[_Shard]] = {}
    what = f"storage_metadata in {metadata}"
    for key, name in fields(table.get("storage_metadata"), what).items():
        index = fields(key, what)
        shard = _shard(text(index.get("tensor_key"), what), index, what)
        if shard not in shapes:
            raise CheckpointError(f"{what} has a shard of {tensor_named(shard.name)} of no shape")
        by_file.setdefault(text(name, what), []).append(shard)
    ranks = 1
    for name, shards in sorted(by_file.items()):
        file, match = inside(metadata, name), _DATA_FILE.fullmatch(name)
        ranks = max(ranks, int(match[1]) + 1 if match else 1)
        if not exists(file):
            contents.missing.append(missing_rank_file(file, int(match[1]) if match else None))
            continue
        views = _views(file, contents)
        for shard in shards:
            if shard.name not in views:
                raise CheckpointError(
                    f"{tensor_named(shard.name)} is not in {file}, as {metadata} says"
                )
            _add_shard(contents, shard, shapes[shard], file, views[shard.name])
    contents.parallelism, contents.transposed = counted(ranks, "rank"), True


def _metadata_file(path: str) -> str:
    if not is_folder(path):
        if _METADATA.fullmatch(posixpath.basename(path)):
            return path
        raise one_rank_alone(path)
    names = listing(path)
    saves = [int(match[1]) for match in map(_METADATA.fullmatch, names) if match]
    saves += [int(match[2]) for match in map(_DATA_FILE.fullmatch, names) if match]
    if not exists(metadata := in_folder(path, f"{max(saves)}.metadata")):
        raise CheckpointError(f"{metadata} is missing, and only it says where the shards belong")
    return metadata


def _shard(name: str, entry: dict[Any, Any], what: str) -> _Shard:
    stretch = entry.get("flattened_range") if entry.get("is_flattened") else None
    start = counts(entry.get("global_offset"), what)
    return _Shard(name, start, None if stretch is None else counts(stretch, what))


def _add_tensors(table: Any, path: str, contents: Contents) -> dict[_Shard, Shape]:
    """Note every tensor, and return the shape of each shard's box."""
    shapes: dict[_Shard, Shape] = {}
    for key, entries in fields(table, f"state_dict_metadata in {path}").items():
        name = text(key, f"a name in {path}")
        what = f"{tensor_named(name)} in {path}"
        contents.budget.borrow(300 * (len(shapes) + len(sequence(entries, what, 1))), what)
        reach: Shape = ()
        for entry in (fields(it, what) for it in entries):
            shard, shape = _shard(name, entry, what), counts(entry.get("local_shape"), what)
            if 0 not in shape or shard not in shapes:  # an empty one may start where another does
                shapes[shard] = shape
            ends = [at + length for at, length in zip(shard.start, shape)]
            reach = tuple(map(max, reach or ends, ends))
        for entry in (fields(it, what) for it in entries):
            dtype = text(entry.get("dtype"), what)
            code = CODE_OF_DTYPE.get(dtype)
            if code is None or code == "F4":
                raise PlanError(f"{what} is {described(dtype)}, which safetensors cannot store")
            whole = entry.get("global_shape")  # older versions of Paddle do not record it
            contents.add_tensor(name, code, reach if whole is None else counts(whole, what))
    return shapes


def _views(path: str, contents: Contents) -> dict[str, View]:
    if not path.endswith(".safetensors"):
        return {name: leaf for name, leaf in leaves(path, contents) if isinstance(leaf, View)}
    header = read_header(path, contents.budget, need_data=contents.need_data)
    contents.add_file(path, header.stamp)
    return {
        name: View(entry.code, entry.shape, c_strides(entry.shape), entry.start)
        for name, entry in header.entries.items()
    }


def _add_shard(contents: Contents, shard: _Shard, shape: Shape, path: str, view: View) -> None:
    name, code, file = shard.name, contents.tensors[shard.name].code, contents.add_file(path)
    if 0 in view.shape:  # it may be filed under the start of another rank's shard
        return
    # NumPy has no bfloat16 or float8, so those are stored as integers of their size.
    stand_in = code.startswith(("BF", "F8", "U16")) and CODES[code][0] == CODES[view.code][0]
    if shard.stretch is None:
        fits = view.shape == shape
    else:
        first, stop = (*shard.stretch, 0, 0)[:2]
        fits = stop - first == math.prod(view.shape) and stop <= math.prod(shape)
        fits = fits and in_c_order(view.shape, view.strides) and len(shape) == len(shard.start)
    if not fits or not (view.code == code or stand_in):
        elements = f", elements {shard.stretch}" if shard.stretch else ""
        raise CheckpointError(
            f"{tensor_named(name)} in {path} is {view.code}{list(view.shape)}, and the metadata "
            f"says {code}{list(shape)}{elements}"
        )
    if shard.stretch is None:
        contents.add_box(name, file, view.offset, shard.start, shape, view.strides)
        return
    offset = view.offset
    for within, lengths in boxes_of_stretch(shape, first, stop):
        contents.add_box(name, file, offset, list(map(sum, zip(shard.start, within))), lengths)
        offset += data_size(code, lengths)
