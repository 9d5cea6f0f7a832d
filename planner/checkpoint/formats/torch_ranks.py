"""A file of torch.save for each rank, with DTensors in it, as verl and plain FSDP scripts write."""

from __future__ import annotations

import os
import re

from planner.checkpoint.errors import CheckpointError
from planner.checkpoint.formats.contents import Contents
from planner.checkpoint.formats.dtensors import Spread, add_shards, is_sharded
from planner.checkpoint.formats.pickled import (
    add_other,
    add_view,
    has_safetensors,
    in_folder,
    note_missing_ranks,
    open_torch_file,
)
from planner.checkpoint.input_files import listing
from planner.checkpoint.unpickling.torch_file import is_tensor
from planner.errors import PlanError

_RANK_FILE = re.compile(r"(.*rank[-_.]?)([0-9]{1,9})((?:[^0-9].*)?\.(?:pt|pth|bin))", re.IGNORECASE)
_WORLD = re.compile(r"(?:world_size_|-of-)([0-9]{1,9})")


def recognise(path: str, names: list[str]) -> bool:
    """Accept a folder whose files have a rank in their names, unless it has the whole model too."""
    whole = has_safetensors(names) or any(name.startswith("pytorch_model.bin") for name in names)
    return not whole and any(map(_RANK_FILE.fullmatch, names))


def read(path: str, contents: Contents) -> None:
    """Describe the model's files. verl's files of optimizer state are named, and not read."""
    sets: dict[str, dict[int, str]] = {}
    for match in filter(None, map(_RANK_FILE.fullmatch, listing(path))):
        files = sets.setdefault(f"{match[1]}{{rank}}{match[3]}", {})
        if (other := files.setdefault(int(match[2]), match[0])) != match[0]:
            raise CheckpointError(f"{path} has two files for one rank, {other} and {match[0]}")
    chosen = [pattern for pattern in sets if pattern.startswith("model")] or list(sets)
    if len(chosen) > 1:
        raise PlanError(
            f"{path} has several sets of per-rank files, such as {chosen[0]} and {chosen[1]}; keep "
            "one set in a folder, or describe files that record no layout with --from"
        )
    pattern, files = chosen[0], sets.pop(chosen[0])
    contents.unkept += [f"the files {other}" for other in sets]
    named = _WORLD.search(pattern)
    ranks, widest = int(named[1]) if named else max(files) + 1, Spread(0, "")
    for rank in sorted(files):
        widest = max(widest, _add_rank(in_folder(path, files[rank]), contents))
        if not widest.ranks and ranks > 1:
            raise PlanError(
                f"the files {os.path.join(path, pattern)} hold plain tensors, which record no "
                "layout; describe them with --from"
            )
    ranks = max(ranks, widest.ranks)
    if max(files) >= ranks:
        raise CheckpointError(f"{path} has {files[max(files)]}, in a checkpoint of {ranks} ranks")
    note_missing_ranks(contents, files, ranks, os.path.join(path, pattern))
    contents.parallelism = f"{ranks} ranks" + f", mesh {widest.mesh}" * bool(widest.ranks)


def _add_rank(path: str, contents: Contents) -> Spread:
    """Note a rank's shards, and its plain tensors as copies. Return its largest mesh."""
    file, saved = open_torch_file(path, contents)
    widest = Spread(0, "")
    for name, leaf in saved.leaves(saved.value):
        if not is_tensor(leaf):
            add_other(contents, name, leaf)
        elif is_sharded(leaf, saved):
            widest = max(widest, add_shards(contents, name, file, saved, leaf))
        else:
            add_view(contents, name, file, saved.view(leaf, name))
    return widest
