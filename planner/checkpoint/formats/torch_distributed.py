"""A folder of torch.distributed.checkpoint, which Megatron's torch_dist also is.

`.metadata` lists each tensor's chunks, and for each a stretch of a `.distcp` file. That stretch is
a whole output of torch.save, which is opened only when the chunk's data is wanted.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.formats.chunks import Chunk
from planner.checkpoint.formats.contents import Contents
from planner.checkpoint.formats.pickled import (
    add_other,
    has_safetensors,
    in_folder,
    open_file,
    open_torch_file,
    stretch_of,
)
from planner.checkpoint.input_files import inside
from planner.checkpoint.tensorfile import Shape, written_shape
from planner.checkpoint.unpickling.archive import MAGIC
from planner.checkpoint.unpickling.chunk_lists import Boxes, MetadataMachine, Places
from planner.checkpoint.unpickling.torch_file import TorchFile, code_named
from planner.checkpoint.unpickling.trees import OPAQUE
from planner.checkpoint.unpickling.values import (
    count,
    counts,
    described,
    fields,
    is_a,
    sequence,
    text,
)
from planner.errors import PlanError

_METADATA = ".metadata"
_DATA_FILE = re.compile(r"__([0-9]{1,9})_[0-9]+\.distcp")
_MEGATRON_VALUES = "common.pt"

_File = tuple[int, int] | None  # a file's number and its size, unless it is missing


def recognise(path: str, names: list[str]) -> bool:
    """Accept a folder with a .metadata or with ranks' files, or the path of one of those."""
    if not os.path.isdir(path):
        names = [os.path.basename(path)]
    found = _METADATA in names or any(map(_DATA_FILE.fullmatch, names))
    return found and not has_safetensors(names)


def read(path: str, contents: Contents) -> None:
    """Describe the checkpoint from its .metadata, and read the values that are not tensors."""
    folder = path if os.path.isdir(path) else os.path.dirname(path) or os.curdir
    if _DATA_FILE.fullmatch(os.path.basename(path)):
        raise PlanError(f"{path} holds only one rank's shards; give its folder, {folder}")
    if not os.path.exists(metadata := in_folder(folder, _METADATA)):
        raise CheckpointError(
            f"{metadata} is missing: the save never finished, or a copy left out hidden files"
        )
    entries, places, names = _load(metadata, contents)
    files = [_add_file(inside(metadata, name), contents) for name in names]
    ranks = [int(match[1]) for match in map(_DATA_FILE.fullmatch, names) if match]
    contents.parallelism = f"{max(ranks, default=0) + 1} ranks"
    contents.locate = partial(_locate, contents)
    while entries:
        key, entry = entries.pop()
        name = text(key, f"a name in {metadata}")
        stored = places.pop(name, None) or Places()
        if is_a(entry, "BytesStorageMetadata"):
            _add_value(contents, name, stored, files, metadata)
        else:
            _add_tensor(contents, name, entry, stored, files, metadata)
    if places:
        raise CheckpointError(
            f"{metadata} stores {tensor_named(min(places))}, but does not list it"
        )
    if os.path.exists(common := in_folder(folder, _MEGATRON_VALUES)):
        saved = open_torch_file(common, contents)[1]
        for name, leaf in saved.leaves(saved.value) if saved.value else ():
            add_other(contents, name, leaf)


def _load(path: str, contents: Contents) -> tuple[list[Any], dict[str, Places], list[str]]:
    """Return the entries from last to first, the places of each one's chunks, and files' names."""
    machine = MetadataMachine(open_file(path, contents)[1], contents.budget)
    metadata = fields(machine.load(), path)
    what = f"an entry of storage_data in {path}"
    for key, value in fields(metadata.get("storage_data"), f"storage_data in {path}").items():
        index, info = fields(key, what), fields(value, what)
        name = text(index.get("fqn"), what)
        if info.get("transform_descriptors"):
            raise PlanError(
                f"{tensor_named(name)} in {path} is compressed or otherwise transformed; save it "
                "without the writer's _extensions"
            )
        start = None if index.get("offset") is None else counts(index["offset"], what)
        stretch = count(info.get("offset"), what), count(info.get("length"), what)
        machine.add_place(name, start, text(info.get("relative_path"), what), *stretch)
    entries = fields(metadata.get("state_dict_metadata"), f"state_dict_metadata in {path}")
    return list(reversed(entries.items())), machine.places, list(machine.files)


def _add_file(path: str, contents: Contents) -> _File:
    if os.path.exists(path):
        file, region = open_file(path, contents)
        return file, region.stop
    match = _DATA_FILE.fullmatch(os.path.basename(path))
    whose = f"rank {int(match[1])}'s file, {path}," if match else path
    contents.missing.append(f"{whose} is missing")
    return None


def _boxes(chunks: Any, what: str) -> Iterator[tuple[Shape, Shape]]:
    for chunk in sequence(chunks, f"the chunks of {what}"):
        if type(chunk) is Boxes:
            yield from zip(chunk[::2], chunk[1::2])
        else:
            box = fields(chunk, f"a chunk of {what}")
            yield counts(box.get("offsets"), what), counts(box.get("sizes"), what)


def _add_tensor(
    contents: Contents, name: str, entry: Any, stored: Places, files: list[_File], metadata: str
) -> None:
    what = f"{tensor_named(name)} in {metadata}"
    table = fields(entry, what)
    properties = getattr(table.get("properties"), "state", None)
    if isinstance(properties, dict):  # before torch 2.3
        properties = [properties.get("dtype")]
    code = code_named(sequence(properties, f"the properties of {what}", 1)[0], what)
    whole = counts(table.get("size"), f"the shape of {what}")
    contents.add_tensor(name, code, written_shape(code, whole) if whole else ())
    rows = {start: 3 * row for row, start in enumerate(stored.starts)}
    for start, shape in _boxes(table.get("chunks"), what):
        if 0 in shape:
            continue
        # Each place serves one chunk, so a list that many tensors share cannot swell.
        if (row := rows.pop(start, None)) is None:
            raise CheckpointError(f"{what} has a gap: no file has its chunk at {list(start)}")
        number, offset, length = stored.numbers[row : row + 3]
        if file := files[number]:
            if not length or (offset + length > file[1] and contents.need_data):
                raise _cut_short(contents, file, tensor_named(name), offset, length)
            contents.add_box(name, file[0], offset, start, shape, None, length)


def _cut_short(
    contents: Contents, file: tuple[int, int], what: str, offset: int, length: int
) -> CheckpointError:
    return CheckpointError(
        f"{contents.inputs.paths[file[0]]} is truncated: it ends at byte {file[1]}, and {what} "
        f"should have {length} bytes from byte {offset}"
    )


def _add_value(
    contents: Contents, name: str, stored: Places, files: list[_File], metadata: str
) -> None:
    if not stored.starts:
        raise CheckpointError(f"{metadata} lists {described(name)}, and no file that has it")
    number, offset, length = stored.numbers[:3]
    if (file := files[number]) and offset + length <= file[1]:
        region = stretch_of(contents, file[0], offset, offset + length)
        if region.read(offset, min(length, len(MAGIC))) == MAGIC:
            saved = TorchFile(region, contents.budget)
            for key, leaf in saved.leaves(saved.value, name):
                add_other(contents, key, leaf)
            return
    elif file and contents.need_data:
        raise _cut_short(contents, file, described(name), offset, length)
    add_other(contents, name, OPAQUE)


def _locate(contents: Contents, name: str, chunk: Chunk) -> Chunk:
    """Find a chunk's elements in the output of torch.save that holds them."""
    region = stretch_of(contents, chunk.file, chunk.offset, chunk.offset + chunk.length)
    what = f"{region.what} (the chunk of {tensor_named(name)} at byte {chunk.offset})"
    saved = TorchFile(region._replace(what=what), contents.budget)
    view, code = saved.view(saved.value, name), contents.tensors[name].code
    if (view.code, view.shape) != (code, chunk.shape):
        raise CheckpointError(
            f"{what} is {view.code}{list(view.shape)}, not {code}{list(chunk.shape)} as listed"
        )
    return chunk._replace(offset=view.offset, strides=view.strides)
