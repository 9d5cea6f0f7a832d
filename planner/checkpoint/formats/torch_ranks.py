"""A file of torch.save for each rank, with DTensors in it, as verl and plain FSDP scripts write."""

from __future__ import annotations

import contextlib
import posixpath
import re

from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.errors import CheckpointError
from planner.checkpoint.folders.names import in_folder, is_trainers_extra
from planner.checkpoint.formats.dtensors import Spread, add_shards, is_sharded
from planner.checkpoint.formats.pickled import (
    add_other,
    add_view,
    note_missing_ranks,
    open_torch_file,
)
from planner.checkpoint.formats.unpickling.torch_file import is_tensor
from planner.checkpoint.storage.files import listing
from planner.errors import PlanError
from planner.model.names import is_step
from planner.units import counted

_RANK_FILE = re.compile(r"(.*rank[-_.]?)([0-9]{1,9})((?:[^0-9].*)?\.(?:pt|pth|bin))", re.IGNORECASE)
_MOST_STEPS = 8  # an optimizer has one for each parameter
_WORLD = re.compile(r"(?:world_size_|-of-)([0-9]{1,9})")


def recognise(path: str) -> bool:
    """One such file alone is for the reader of torch.save, which sees whether it is whole."""
    return False


def claim(folder: str, names: list[str]) -> list[str]:
    """Take the files that have a rank in their names, the model's first."""
    return sorted(filter(_RANK_FILE.fullmatch, names), key=_preference)


def _preference(name: str) -> int:
    """Return 0 for a name of a model's file, 2 for a trainer's extra one, and 1 for any other."""
    if "model" in name:
        return 0
    return 2 if is_trainers_extra(name) else 1


def read(path: str, contents: Contents) -> None:
    """Describe the model's files. verl's files of optimizer state are read only on demand."""
    sets: dict[str, dict[int, str]] = {}  # by a pattern like "model_rank_{rank}.pt", and the rank
    for match in filter(None, map(_RANK_FILE.fullmatch, listing(path))):
        files = sets.setdefault(f"{match[1]}{{rank}}{match[3]}", {})
        if (other := files.setdefault(int(match[2]), match[0])) != match[0]:
            raise CheckpointError(f"{path} has two files for one rank, {other} and {match[0]}")
    chosen = [it for it in sets if _preference(it) == min(map(_preference, sets))]
    if len(chosen) > 1:
        raise PlanError(
            f"{path} has several sets of per-rank files, such as {chosen[0]} and {chosen[1]}; keep "
            "one set in a folder, or describe files that record no layout with --from"
        )
    pattern, files = chosen[0], sets.pop(chosen[0])
    contents.unkept += [f"the files {other}" for other in sets]
    if contents.need_data:
        for other, of_ranks in sets.items():
            for name in of_ranks.values():
                _add_steps(in_folder(path, name), other, contents)
    named = _WORLD.search(pattern)
    ranks, widest = int(named[1]) if named else max(files) + 1, Spread(0, "")
    for rank in sorted(files):
        widest = max(widest, _add_rank(in_folder(path, files[rank]), contents))
        if not widest.ranks and ranks > 1:
            raise PlanError(
                f"the files {posixpath.join(path, pattern)} hold plain tensors, which record no "
                "layout; describe them with --from"
            )
    ranks = max(ranks, widest.ranks)
    if max(files) >= ranks:
        raise CheckpointError(f"{path} has {files[max(files)]}, in a checkpoint of {ranks} ranks")
    note_missing_ranks(contents, files, ranks, posixpath.join(path, pattern))
    contents.parallelism = counted(ranks, "rank") + (
        f", mesh {widest.mesh}" if widest.ranks else ""
    )
    if (of_optimizer := pattern.replace("model", "optim", 1)) in sets:

        def add_optimizer() -> None:
            from planner.checkpoint.formats.optimizers.verl import add_state

            paths = {rank: in_folder(path, name) for rank, name in sets[of_optimizer].items()}
            model = in_folder(path, files[0])
            add_state(contents, model, posixpath.join(path, of_optimizer), paths, ranks)
            contents.unkept.remove(f"the files {of_optimizer}")

        contents.add_optimizer = add_optimizer


def _add_steps(path: str, pattern: str, contents: Contents) -> None:
    """Note the steps in a file beside the model's, such as verl's optimizer and scheduler."""
    own = Contents(contents.budget)
    steps: dict[str, object] = {}
    with contextlib.closing(own.inputs), contextlib.suppress(PlanError):  # it is not needed
        saved = open_torch_file(path, own)[1]
        for name, leaf in saved.leaves(saved.value):
            if is_step(f"{pattern}.{name}") and len(steps) < _MOST_STEPS:
                steps[name] = saved.number(leaf, name) if is_tensor(leaf) else leaf
    for name, step in steps.items():
        if isinstance(step, int | float):
            contents.add_step(name, step, path)


def _add_rank(path: str, contents: Contents) -> Spread:
    """Note a rank's shards, and its plain tensors as copies. Return its largest mesh."""
    file, saved = open_torch_file(path, contents)
    widest = Spread(0, "")
    for name, leaf in saved.leaves(saved.value):
        if not is_tensor(leaf):
            add_other(contents, name, leaf, path)
        elif is_sharded(leaf, saved):
            widest = max(widest, add_shards(contents, name, file, saved, leaf))
        else:
            add_view(contents, name, file, saved.view(leaf, name))
    return widest
