"""The safetensors files of torch's HuggingFaceStorageWriter, one or more for each rank.

Each header says where its shards start. Nothing records the whole shapes or the number of ranks,
so a tensor is taken to end where its last shard does.
"""

from __future__ import annotations

import posixpath
import re

from placements.regions import Shape
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.errors import CheckpointError, missing_rank_file, tensor_named
from planner.checkpoint.folders.file_notes import missing_numbered, recorded_offsets
from planner.checkpoint.folders.names import in_folder
from planner.checkpoint.formats.tensorfile import Entry, read_header, written_shape
from planner.checkpoint.storage.files import listing
from planner.units import counted

_SHARD_FILE = re.compile(r"shard-([0-9]{1,9})-(model-[0-9]+-of-[0-9]+\.safetensors)")


def recognise(path: str) -> bool:
    """One such file alone is for the reader of safetensors, which sees whether it is whole."""
    return False


def claim(folder: str, names: list[str]) -> list[str]:
    """Take every rank's files."""
    return list(filter(_SHARD_FILE.fullmatch, names))


def read(path: str, contents: Contents) -> None:
    """Describe every rank's shards."""
    matches = list(filter(None, map(_SHARD_FILE.fullmatch, listing(path))))
    files = [in_folder(path, match[0]) for match in matches]
    wholes: dict[str, tuple[str, Shape]] = {}
    for file in files:  # headers are read twice, so that only one is in memory at a time
        for name, entry, start in _shards(file, contents):
            code, whole = wholes.get(name, (entry.code, (0,) * len(start)))
            if (code, len(whole)) != (entry.code, len(start)):
                raise CheckpointError(
                    f"the files disagree on {tensor_named(name)}: {file} has a part of it as "
                    f"{entry.code}{list(entry.shape)}, and another as {code} of {len(whole)} dims"
                )
            # An empty shard may start anywhere, so it tells only of the dims that it has in part.
            ends = [at + length if length else 0 for at, length in zip(start, entry.shape)]
            wholes[name] = code, tuple(map(max, whole, ends))
    for name, (code, whole) in wholes.items():
        contents.add_tensor(name, code, written_shape(code, whole))
    for file in files:
        for name, entry, start in _shards(file, contents):
            contents.add_box(name, contents.add_file(file), entry.start, start, entry.shape)
    numbers = {int(match[1]) for match in matches}
    contents.parallelism = f"{counted(max(numbers), 'rank')} or more"
    contents.shapes_recorded = False
    for number in sorted(numbers - {0, 1}):
        if number - 1 not in numbers:
            lost = posixpath.join(path, f"shard-{number - 1:05d}-{matches[0][2]}")
            contents.missing.append(missing_rank_file(lost, number - 2))  # files count from 1
    if lacking := missing_numbered(files):
        contents.missing.append(lacking)


def _shards(path: str, contents: Contents) -> list[tuple[str, Entry, list[int]]]:
    """Return a file's shards, each with where it starts in its tensor."""
    header = read_header(path, contents.budget, need_data=contents.need_data)
    contents.add_file(path, header.stamp)
    contents.add_metadata(path, header.metadata)
    starts = recorded_offsets(path, header.metadata)
    for name, entry in header.entries.items():
        start = starts.get(name)
        if start is None or len(start) != len(entry.shape) or min(start, default=0) < 0:
            raise CheckpointError(f"{path} does not say where its {tensor_named(name)} starts")
    return [(name, entry, starts[name]) for name, entry in header.entries.items()]
