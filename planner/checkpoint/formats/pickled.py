"""What the readers of pickled formats share: opening files, and noting what is found in them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.errors import missing_rank_file
from planner.checkpoint.formats.tensorfile import written_shape
from planner.checkpoint.formats.unpickling.torch_file import TorchFile, View, is_tensor
from planner.checkpoint.formats.unpickling.trees import OPAQUE
from planner.checkpoint.formats.unpickling.values import FileRange
from planner.checkpoint.storage.files import is_file
from planner.errors import PlanError

_MOST_NAMED = 8


def stretch_of(contents: Contents, file: int, start: int, stop: int) -> FileRange:
    """Return a stretch of one of the checkpoint's files."""
    read = partial(contents.inputs.read_bytes, file)
    return FileRange(read, start, stop, contents.inputs.paths[file])


def open_file(path: str, contents: Contents) -> tuple[int, FileRange]:
    """Return a file's number, and the range of all its bytes."""
    file = contents.add_file(path)
    if not is_file(path):
        raise PlanError(f"{path} is not a regular file")
    return file, stretch_of(contents, file, 0, contents.inputs.size(file))


def open_torch_file(
    path: str, contents: Contents, *, exactly: bool = False
) -> tuple[int, TorchFile]:
    """Return the number of a file of torch.save, and what it holds."""
    file, region = open_file(path, contents)
    saved = TorchFile(
        region, contents.budget, partial(contents.add_checksum, file), exactly=exactly
    )
    contents.inputs.keep(file, saved.member_headers())
    return file, saved


def add_view(contents: Contents, name: str, file: int, view: View) -> None:
    """Note a whole tensor."""
    shape = written_shape(view.code, view.shape)
    contents.add_whole(name, view.code, shape, file, view.offset, view.strides)


def add_other(contents: Contents, name: str, leaf: Any, path: str = "") -> None:
    """Keep a leaf that is plain data, and name any other. `path` is as in `add_value`."""
    contents.add_value(name, OPAQUE if is_tensor(leaf) else leaf, path)


def add_values(contents: Contents, saved: TorchFile, value: Any) -> None:
    """Give `add_other` each leaf of a part of a file that has none of the model's tensors."""
    if value:
        for name, leaf in saved.leaves(value):
            add_other(contents, name, leaf)


def note_missing_ranks(contents: Contents, found: Iterable[int], ranks: int, pattern: str) -> None:
    """Note the ranks below `ranks` that have no file. `pattern` is a path with {rank} in it."""
    present = {rank for rank in found if rank < ranks}
    lost = [rank for rank in range(min(ranks, len(present) + _MOST_NAMED)) if rank not in present]
    for rank in lost:
        path = pattern.replace("{rank}", str(rank))
        contents.missing.append(missing_rank_file(path, rank))
    if more := ranks - len(present) - len(lost):
        contents.missing.append(f"the files of {more} more of the {ranks} ranks are missing")
