"""A folder of torch.distributed.checkpoint, which Megatron's torch_dist also is.

`.metadata` lists each tensor's chunks, and for each a stretch of a `.distcp` file. That stretch is
a whole output of torch.save, which is opened only when the chunk's data is wanted.

Two options of torch's change that. With `use_collectives=False`, each rank writes a `__R.metadata`
of its own chunks. With safetensors as the serialization format, a file's tensors are one
safetensors file at its end, and every one of their stretches starts at that header.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from placements.regions import Shape
from planner.checkpoint.budget import PER_TENSOR
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.chunks.table import Chunk
from planner.checkpoint.errors import (
    CheckpointError,
    missing_rank_file,
    one_rank_alone,
    tensor_named,
)
from planner.checkpoint.folders.file_notes import recorded_offsets
from planner.checkpoint.folders.names import DCP_METADATA, MEGATRON_VALUES, in_folder, inside
from planner.checkpoint.formats.megatron import saved_args
from planner.checkpoint.formats.pickled import (
    add_other,
    add_values,
    note_missing_ranks,
    open_file,
    open_torch_file,
    stretch_of,
)
from planner.checkpoint.formats.tensorfile import Entry, data_size, read_header, written_shape
from planner.checkpoint.formats.unpickling.archive import MAGIC
from planner.checkpoint.formats.unpickling.chunk_lists import ChunkRun, MetadataMachine, Places
from planner.checkpoint.formats.unpickling.torch_file import TorchFile, code_named
from planner.checkpoint.formats.unpickling.trees import OPAQUE
from planner.checkpoint.formats.unpickling.values import (
    count,
    counts,
    described,
    fields,
    is_a,
    sequence,
    text,
)
from planner.checkpoint.storage.files import absolute, exists, is_folder, listing
from planner.errors import PlanError
from planner.units import counted

_RANK_METADATA = re.compile(r"__([0-9]{1,9})\.metadata")
_DATA_FILE = re.compile(r"__([0-9]{1,9})_[0-9]+\.distcp")
# A field that `--as megatron` adds to .metadata, since Megatron would give common.pt to the model.
IS_INTERLEAVED = "reshard_rotary_interleaved"

KeyPath = tuple[str | int, ...]  # the way to an entry through nested dicts and lists
_File = tuple[int, int] | None  # a file's number and its size, unless it is missing
# By a file's number and a header's offset in it: its entries, and where each starts in its tensor.
_Headers = dict[tuple[int, int], tuple[dict[str, Entry], dict[str, list[int]]]]


def recognise(path: str) -> bool:
    """Accept the path of any of the folder's files."""
    return bool(claim("", [posixpath.basename(path)]))


def claim(folder: str, names: list[str]) -> list[str]:
    """Take the metadata, and the ranks' files."""
    own = [name for name in names if name == DCP_METADATA or _RANK_METADATA.fullmatch(name)]
    return own + list(filter(_DATA_FILE.fullmatch, names))


def read(path: str, contents: Contents) -> None:
    """Describe the checkpoint from its metadata, and read the values that are not tensors."""
    folder = _folder_of(path)
    if _DATA_FILE.fullmatch(posixpath.basename(path)):
        raise one_rank_alone(path)
    if posixpath.basename(absolute(folder)).startswith("pytorch_model_fsdp"):
        contents.outer_prefix = "model."  # accelerate saves {"model": state_dict}
    contents.locate = partial(_locate, contents, {})
    ranks = [_add_listed(it, contents) for it in _metadata_files(path, folder, contents)]
    contents.parallelism = counted(max(ranks), "rank")
    if exists(common := in_folder(folder, MEGATRON_VALUES)):
        saved = open_torch_file(common, contents)[1]
        contents.args |= saved_args(saved)
        add_values(contents, saved, saved.value)


def key_paths(path: str, contents: Contents) -> dict[str, KeyPath]:
    """Return the keys that each name was joined from. Few need them, so they are read anew."""
    folder = _folder_of(path)
    found: dict[str, KeyPath] = {}
    for file in _metadata_files(path, folder, contents):
        machine = MetadataMachine(open_file(file, contents)[1], contents.budget)
        table = fields(machine.load(), file).get("planner_data")
        if not isinstance(table, dict):
            continue
        for name, keys in table.items():
            if type(keys) is tuple and all(type(key) in (str, int) for key in keys):
                found[name] = keys
    contents.budget.keep(PER_TENSOR * len(found), f"the keys in {path}")
    return found


def _folder_of(path: str) -> str:
    if is_folder(path):
        return path
    return posixpath.dirname(path) or "."


def _metadata_files(path: str, folder: str, contents: Contents) -> list[str]:
    """Return the one .metadata, or else each rank's."""
    names, common = listing(folder), in_folder(folder, DCP_METADATA)
    matches = filter(None, map(_RANK_METADATA.fullmatch, names))
    own = {int(match[1]): in_folder(folder, match[0]) for match in matches}
    if not own or posixpath.basename(path) == DCP_METADATA:
        if DCP_METADATA not in names:
            raise CheckpointError(
                f"{common} is missing: the save never finished, or a copy left out hidden files"
            )
        return [common]
    if DCP_METADATA in names and path == folder:
        raise PlanError(
            f"{folder} has both {common} and {own[min(own)]}, which different saves wrote; give "
            "the path of the later one"
        )
    ranks = [*own, *(int(match[1]) for match in map(_DATA_FILE.fullmatch, names) if match)]
    note_missing_ranks(contents, own, max(ranks) + 1, posixpath.join(folder, "__{rank}.metadata"))
    return [own[rank] for rank in sorted(own)]


def _add_listed(metadata: str, contents: Contents) -> int:
    """Note all that one file of metadata lists. Return how many ranks it shows."""
    entries, places, names = _load(metadata, contents)
    files = [_add_file(inside(metadata, name), contents) for name in names]
    ranks = [int(match[1]) for match in map(_DATA_FILE.fullmatch, names) if match]
    first_at: dict[tuple[int, ...], str] = {}  # by the place of a tensor's first chunk
    while entries:
        key, entry = entries.pop()
        name = text(key, f"a name in {metadata}")
        stored = places.pop(name, None) or Places()
        if is_a(entry, "BytesStorageMetadata"):
            _add_value(contents, name, stored, files, metadata)
        else:
            _add_tensor(contents, name, entry, stored, files, metadata)
            if stored.starts:
                _tie_if_same(contents, name, first_at.setdefault(tuple(stored.numbers[:2]), name))
    if places:
        raise CheckpointError(
            f"{metadata} stores {tensor_named(min(places))}, but does not list it"
        )
    return max(ranks, default=0) + 1


def _tie_if_same(contents: Contents, name: str, first: str) -> None:
    """Take two names for the same bytes as one tensor. `--as dcp` writes a tied head that way."""
    if name == first or first not in contents.tensors:
        return
    one, other = contents.tensors[name], contents.tensors[first]
    # Chunks in safetensors have no room for a zip, and all have the place of their file's header.
    are_zips = len(one) > 0 and all(it.length != data_size(one.code, it.shape) for it in one)
    if are_zips and (one.code, one.shape, list(one)) == (other.code, other.shape, list(other)):
        del contents.tensors[name]
        contents.add_alias(name, first)


def _load(path: str, contents: Contents) -> tuple[list[Any], dict[str, Places], list[str]]:
    """Return the entries from last to first, the places of each one's chunks, and files' names."""
    machine = MetadataMachine(open_file(path, contents)[1], contents.budget)
    metadata = fields(machine.load(), path)
    if metadata.get(IS_INTERLEAVED) is True:
        contents.args["rotary_interleaved"] = True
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
    if exists(path):
        file, region = open_file(path, contents)
        return file, region.stop
    match = _DATA_FILE.fullmatch(posixpath.basename(path))
    contents.missing.append(missing_rank_file(path, int(match[1]) if match else None))
    return None


def _boxes(chunks: Any, what: str) -> Iterator[tuple[Shape, Shape]]:
    for chunk in sequence(chunks, f"the chunks of {what}"):
        if type(chunk) is ChunkRun:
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
        contents.saved_values.setdefault(name, (file[0], offset, offset + length))
        if region.read(offset, min(length, len(MAGIC))) == MAGIC:
            saved = TorchFile(region, contents.budget, partial(contents.add_checksum, file[0]))
            for key, leaf in saved.leaves(saved.value, name):
                add_other(contents, key, leaf, region.what)
            return
    elif file and contents.need_data:
        raise _cut_short(contents, file, described(name), offset, length)
    add_other(contents, name, OPAQUE)


def _locate(contents: Contents, headers: _Headers, name: str, chunk: Chunk) -> Chunk:
    """Find a chunk's elements in the output of torch.save that holds them."""
    if chunk.length == data_size(contents.tensors[name].code, chunk.shape):  # no room for a zip
        return _locate_in_safetensors(contents, headers, name, chunk)
    region = stretch_of(contents, chunk.file, chunk.offset, chunk.offset + chunk.length)
    what = f"{region.what} (the chunk of {tensor_named(name)} at byte {chunk.offset})"
    # The CRC is forgotten once the chunk is read, so it is not charged to the budget.
    expect = partial(contents.inputs.expect, chunk.file)
    saved = TorchFile(region._replace(what=what), contents.budget, expect)
    view, code = saved.view(saved.value, name), contents.tensors[name].code
    if (view.code, view.shape) != (code, chunk.shape):
        raise CheckpointError(
            f"{what} is {view.code}{list(view.shape)}, not {code}{list(chunk.shape)} as listed"
        )
    return chunk._replace(offset=view.offset, strides=view.strides)


def _locate_in_safetensors(contents: Contents, headers: _Headers, name: str, chunk: Chunk) -> Chunk:
    path, key = contents.inputs.paths[chunk.file], (chunk.file, chunk.offset)
    if key not in headers:
        header = read_header(path, contents.budget, at=chunk.offset)
        contents.budget.keep(PER_TENSOR * len(header.entries), f"the header in {path}")
        headers[key] = header.entries, recorded_offsets(path, header.metadata)
    entries, starts = headers[key]
    entry, code = entries.get(name), contents.tensors[name].code
    # A file has room for one chunk of each name, so torch loses the others of a rank with several.
    if not entry or (entry[:2], starts.get(name)) != ((code, chunk.shape), list(chunk.start)):
        raise CheckpointError(
            f"{path} lacks the chunk of {tensor_named(name)} that is listed as "
            f"{code}{list(chunk.shape)} at {list(chunk.start)}"
        )
    return chunk._replace(offset=entry.start)
