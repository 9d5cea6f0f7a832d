"""Whole tensors in a safetensors file, or in several with a Hugging Face index."""

from __future__ import annotations

import posixpath

from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.chunks.laid_out import type_text
from planner.checkpoint.chunks.table import Chunks
from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.folders.file_notes import check_whole_tensors
from planner.checkpoint.folders.names import INDEX_SUFFIX, SUFFIX, is_pickle
from planner.checkpoint.formats.tensorfile import Header, read_header
from planner.checkpoint.formats.values import read_values
from planner.checkpoint.formats.whole_files import read_indexed


def recognise(path: str) -> bool:
    """Accept any file that is not named as another format's."""
    return not is_pickle(path.removesuffix(INDEX_SUFFIX))


def claim(folder: str, names: list[str]) -> list[str]:
    """Take the files and their indexes."""
    return [name for name in names if name.removesuffix(INDEX_SUFFIX).endswith(SUFFIX)]


def read(path: str, contents: Contents) -> None:
    """Describe a file, or those of an index. A tensor that is in several of them has copies."""
    contents.parallelism = "whole tensors"
    read_values(posixpath.dirname(path), contents)
    if path.endswith(".json"):
        read_indexed(path, contents, lambda file: _add_whole_tensors(file, contents))
    else:
        _add_whole_tensors(path, contents)


def _add_whole_tensors(path: str, contents: Contents) -> list[str]:
    """Note a file's tensors, unless it says that they are shards. Return their names."""
    header = read_header(path, contents.budget, need_data=contents.need_data)
    check_whole_tensors(path, header.metadata)
    _add(path, header, contents)
    return list(header.entries)


def read_file(path: str, contents: Contents) -> None:
    """Describe one file's arrays."""
    header = read_header(path, contents.budget, need_data=contents.need_data)
    _add(path, header, contents)
    contents.metadata = header.metadata


def _add(path: str, header: Header, contents: Contents) -> None:
    file = contents.add_file(path, header.stamp)
    contents.add_metadata(path, header.metadata)
    for name, (code, shape, start, _) in header.entries.items():
        known = contents.tensors.get(name)
        if known is not None and (known.code, known.shape) != (code, shape):
            other = next((contents.inputs.paths[chunk.file] for chunk in known), "another file")
            raise CheckpointError(
                f"the replicas of {tensor_named(name)} disagree: it is "
                f"{type_text(known.code, known.shape)} in {other} and {type_text(code, shape)} "
                f"in {path}"
            )
        if known is None:
            contents.add_checked(name, Chunks(code, shape))
        contents.add_box(name, file, start, (0,) * len(shape), shape)
