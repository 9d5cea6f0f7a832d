"""Whole tensors from torch.save: one file, or pytorch_model.bin in parts with an index."""

from __future__ import annotations

from contextlib import closing
from typing import Any

from planner.checkpoint.budget import DEFAULT_MAX_MEMORY, Budget
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.errors import tensor_named
from planner.checkpoint.folders.names import TORCH_SUFFIXES
from planner.checkpoint.formats.dtensors import add_shards, is_sharded
from planner.checkpoint.formats.megatron import saved_args
from planner.checkpoint.formats.pickled import add_other, add_view, open_torch_file
from planner.checkpoint.formats.unpickling.archive import MAGIC
from planner.checkpoint.formats.unpickling.torch_file import TorchFile, View, is_tensor
from planner.checkpoint.formats.unpickling.values import described
from planner.checkpoint.formats.whole_files import read_indexed, refuse_one_rank
from planner.checkpoint.storage.files import read_range
from planner.errors import PlanError
from planner.model.names import is_optimizer_state

_INDEX = ".bin.index.json"


def recognise(path: str) -> bool:
    """Accept a file by its suffix or its first bytes."""
    if path.lower().endswith((*TORCH_SUFFIXES, _INDEX)):
        return True
    return not path.endswith((".safetensors", ".json", ".distcp")) and _is_zip(path)


def _is_zip(path: str) -> bool:
    try:
        return read_range(path, 0, len(MAGIC)) == MAGIC
    except PlanError:
        return False


def claim(folder: str, names: list[str]) -> list[str]:
    """Take the files by their suffixes, and their indexes."""
    return [name for name in names if name.lower().endswith((*TORCH_SUFFIXES, _INDEX))]


def has_matrices(path: str) -> bool:
    """Tell whether a file looks like a model's weights, and not like a counter or a seed."""
    contents = Contents(Budget(DEFAULT_MAX_MEMORY))
    try:
        with closing(contents.inputs):
            saved = open_torch_file(path, contents)[1]
            return any(_is_matrix(name, leaf, saved) for name, leaf in saved.leaves(saved.value))
    except PlanError:
        return _is_zip(path)  # damaged weights must not be passed over


def _is_matrix(name: str, leaf: Any, saved: TorchFile) -> bool:
    if not is_tensor(leaf) or is_optimizer_state(name):
        return False
    if is_sharded(leaf, saved):
        return True
    view = saved.view(leaf, name)
    return len(view.shape) > 1 and view.code.startswith(("F", "BF"))


def read(path: str, contents: Contents) -> None:
    """Describe a file, or the files of an index."""
    if path.endswith(_INDEX):
        read_indexed(
            path, contents, lambda file: _add_file(file, contents, shards_allowed=False)[0]
        )
        return
    ranks = _add_file(path, contents, shards_allowed=True)[1]
    if ranks > 1:
        contents.missing.append(
            f"{path} holds the shards of one of {ranks} ranks, and the others are missing; give "
            "the folder that has every rank's file"
        )
    elif not ranks:
        refuse_one_rank(path)


def read_file(path: str, contents: Contents) -> None:
    """Describe the plain tensors of one file."""
    _add_file(path, contents, shards_allowed=False)


def _add_file(path: str, contents: Contents, *, shards_allowed: bool) -> tuple[list[str], int]:
    """Note a file's leaves. Return the tensors' names, and the size of its largest mesh, or 0."""
    file, saved = open_torch_file(path, contents)
    contents.args = contents.args or saved_args(saved)
    first_names: dict[View, str] = {}
    names, ranks = [], 0
    for name, leaf in saved.leaves(saved.value):
        if not is_tensor(leaf):
            add_other(contents, name, leaf, path)
            continue
        names.append(name)
        if is_sharded(leaf, saved):
            if not shards_allowed:
                raise PlanError(
                    f"{tensor_named(name)} in {path} records its own layout; give the folder of "
                    "all the ranks' files, with no --from and no index"
                )
            ranks = max(ranks, add_shards(contents, name, file, saved, leaf).ranks)
            continue
        view = saved.view(leaf, name)
        tied_to = name if 0 in view.shape else first_names.setdefault(view, name)
        if tied_to == name or name in contents.tensors:
            add_view(contents, name, file, view)
        else:
            contents.add_alias(name, tied_to)
    if not names and shards_allowed:
        raise PlanError(
            f"{path} holds {described(saved.value)}, with no tensor in its dicts and lists; "
            "objects are never rebuilt, so save a model's state_dict()"
        )
    return names, ranks
