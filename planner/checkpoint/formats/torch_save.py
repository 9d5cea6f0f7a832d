"""Whole tensors from torch.save: one file, or pytorch_model.bin in parts with an index."""

from __future__ import annotations

import os
import re

from planner.checkpoint.errors import tensor_named
from planner.checkpoint.formats.contents import Contents
from planner.checkpoint.formats.dtensors import add_shards, is_sharded
from planner.checkpoint.formats.pickled import (
    add_other,
    add_view,
    has_safetensors,
    open_torch_file,
)
from planner.checkpoint.formats.whole_files import read_indexed, refuse_one_rank, the_only_one
from planner.checkpoint.input_files import TORCH_SUFFIXES, listing
from planner.checkpoint.unpickling.archive import MAGIC
from planner.checkpoint.unpickling.torch_file import View, is_tensor
from planner.checkpoint.unpickling.values import described
from planner.errors import PlanError

_INDEX = ".bin.index.json"
# A trainer leaves these beside the weights.
_NOT_WEIGHTS = re.compile(r"optimizer|scheduler|training_args|rng_state|scaler")


def recognise(path: str, names: list[str]) -> bool:
    """Accept a file by its suffix or its first bytes, and a folder that has such files."""
    if os.path.isdir(path):
        return not has_safetensors(names) and bool(_candidates(names))
    if path.lower().endswith((*TORCH_SUFFIXES, _INDEX)):
        return True
    if path.endswith((".safetensors", ".json", ".distcp")) or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def _candidates(names: list[str]) -> list[str]:
    """Return the files of a folder that may be the weights, as transformers would choose."""
    if "pytorch_model.bin" in names:
        return ["pytorch_model.bin"]
    files = [name for name in names if name.lower().endswith(TORCH_SUFFIXES)]
    indexes = [name for name in names if name.endswith(_INDEX)]
    return indexes or [name for name in files if not _NOT_WEIGHTS.match(name)]


def read(path: str, contents: Contents) -> None:
    """Describe a file, the files of an index, or the one of these that a folder has."""
    if os.path.isdir(path):
        path = the_only_one(path, _candidates(listing(path)))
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
    first_names: dict[View, str] = {}
    names, ranks = [], 0
    for name, leaf in saved.leaves(saved.value):
        if not is_tensor(leaf):
            add_other(contents, name, leaf)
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
