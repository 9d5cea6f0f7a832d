"""Decide which checkpoint a path means, and refuse a folder that has more than one.

Each format claims the names in a folder that are its own. Usually one does, and it is read. Of
several, none may hide another, so the folder is refused unless they are known to be one save:

    model.safetensors, pytorch_model.bin      a hub's snapshot: the safetensors are read
    model.safetensors, global_step2/,
    trainer_state.json                        Trainer with DeepSpeed: the master weights are read

Even then, `same_model.py` compares a sample of their values.
"""

from __future__ import annotations

import contextlib
import posixpath
import re
from typing import NamedTuple

from placements.errors import brief
from planner.checkpoint.budget import Budget
from planner.checkpoint.errors import CheckpointError, file_errors
from planner.checkpoint.folders.file_notes import missing_numbered
from planner.checkpoint.folders.names import (
    INDEX,
    INDEX_SUFFIX,
    MANIFEST,
    MERGED,
    SUFFIX,
    is_trainers_extra,
    read_index,
)
from planner.checkpoint.folders.run_folders import inner_folders, last_step
from planner.checkpoint.formats import FORMATS, Format
from planner.checkpoint.storage.claims import check_finished
from planner.checkpoint.storage.files import can_list, is_folder, listing, stamp_of
from planner.errors import PlanError

# What transformers looks for, in its order.
_STANDARD = (MERGED, INDEX, "pytorch_model.bin", "pytorch_model.bin" + INDEX_SUFFIX)
_OF_ONE_RANK = re.compile(r"(?i)rank[-_.]?[0-9].*\.safetensors$")
_ONE_OF_SEVERAL = re.compile(r"[0-9]-of-(?!0*1\.)[0-9].*\.safetensors$")
_NUMBERED = re.compile(r"[0-9]-of-[0-9]")
_SAYS_WEIGHTS = re.compile(r"(^|[-_])model[-_.]|\.json$")
# Trainer puts its last model above its checkpoints, and torch its joined files above their shards.
_EXPECTED_BELOW = re.compile(r"checkpoint-[0-9]+|last-checkpoint|sharded")
_OF_ORBAX = {"_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt"}
_MOST_NAMED = 4


class Found(NamedTuple):
    """What a path means. With no `format`, its files record no layout, or there are none."""

    path: str  # the file that was given, or else the folder that has the files
    format: Format | None
    start: str  # the file or folder that the format's reader is given
    twins: tuple[str, ...] = ()  # files of whole weights beside it, which should be the same model


class _Candidate(NamedTuple):
    """A checkpoint in a folder, and the path that a user gives to choose it."""

    path: str
    format: Format | None  # None for a folder below

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def is_whole(self) -> bool:
        """Whether it is one file of whole tensors, or an index of such files."""
        return self.format is not None and bool(self.format.suffixes)


def find(path: str) -> Found:
    """Return the one checkpoint that a file or a folder holds."""
    with file_errors(f"read {path}"):
        stamp_of(path)  # which says why, if nothing is there
        return _in_folder(path) if is_folder(path) else _of_file(path)


def weights_among(folder: str, names: list[str]) -> list[str]:
    """Return a name for each checkpoint that some entries of a folder make up."""
    return [it.name for it in _candidates(folder, names) if it.name in names and _has_weights(it)]


def _of_file(path: str) -> Found:
    found = next((it for it in FORMATS if it.reader().recognise(path)), None)
    folder, name = posixpath.dirname(path) or ".", posixpath.basename(path)
    # A rank's file is no checkpoint. But it chooses its set, in a folder that has another too.
    for each in FORMATS:
        if each is not found and not each.suffixes and each.reader().claim(folder, [name]):
            rivals = _rivals(folder, listing(folder))
            if len(rivals) > 1 and (name, each) in [(it.name, it.format) for it in rivals]:
                return Found(folder, each, folder)
    return Found(path, found, path)


def _in_folder(folder: str) -> Found:
    check_finished(folder, names := listing(folder))
    rivals = _rivals(folder, names)
    whole = [it for it in rivals if it.is_whole]
    sharded = [it for it in rivals if not it.is_whole]
    if not sharded:
        return _among_whole(folder, whole)
    first = sharded[0]
    if len(sharded) == 1 and whole and "trainer_state.json" in names and _is_deepspeed_step(first):
        return _of_trainer(folder, first.path, whole)
    if len(rivals) > 1:
        raise _several(folder, sharded + whole)
    return find(first.path) if first.format is None else Found(folder, first.format, folder)


def _rivals(folder: str, names: list[str]) -> list[_Candidate]:
    """Return the sets of weights that a folder might mean."""
    found = _candidates(folder, names)
    if len(found) > 1:
        found = list(filter(_has_weights, found)) or found
    if found and all(it.is_whole for it in found):  # which must not hide a trainer's folder either
        found += [_Candidate(path, None) for path in _folders_in(folder) if _has_rival_shards(path)]
    return found


def _has_rival_shards(folder: str) -> bool:
    """Tell whether a folder below some whole weights has a sharded checkpoint that rivals them."""
    if _EXPECTED_BELOW.fullmatch(posixpath.basename(folder)):
        return False
    with contextlib.suppress(PlanError):
        inside = _candidates(folder, listing(folder))
        return any(not it.is_whole and _has_weights(it) for it in inside)
    return False


def _is_deepspeed_step(step: _Candidate) -> bool:
    return step.format is None and any("_model_states." in name for name in listing(step.path))


def _of_trainer(folder: str, step: str, whole: list[_Candidate]) -> Found:
    """Choose between the two copies of a model that Trainer saves under DeepSpeed."""
    is_adapter = all(it.name.startswith("adapter_model.") for it in whole)
    if not is_adapter and not all(it.name in _STANDARD for it in whole):
        raise _several(folder, [_Candidate(step, None), *whole])
    # Only an adapter's own file has the names that PEFT loads.
    if is_adapter or not any(name.endswith("_optim_states.pt") for name in listing(step)):
        found = _among_whole(folder, whole)
        return found._replace(twins=(*found.twins, step))
    return find(step)._replace(twins=tuple(it.path for it in whole))


def _among_whole(folder: str, files: list[_Candidate]) -> Found:
    has_parts = bool(files) and _ONE_OF_SEVERAL.search(files[0].name)
    if not files or has_parts or any(_OF_ONE_RANK.search(it.name) for it in files):
        return Found(folder, None, folder)  # perhaps a file for each rank, which --from describes
    first, *others = files
    is_only_index = first.name.endswith(INDEX_SUFFIX) and not any(
        INDEX_SUFFIX in it.name for it in others
    )
    stem = _stem(first)  # the others may be its variants, as model.fp16.bin is of model.safetensors
    same_name = all(f"{_stem(it)}.".startswith(f"{stem}.") for it in others)
    if first.name in _STANDARD or is_only_index or same_name:
        return Found(folder, first.format, first.path, tuple(it.path for it in others))
    if all(it.format == first.format and INDEX_SUFFIX not in it.name for it in files):
        return Found(folder, None, folder)
    raise _several(folder, files)


def _stem(file: _Candidate) -> str:
    """Return what adapter_model.safetensors and adapter_model.bin have in common."""
    return posixpath.splitext(file.name.removesuffix(INDEX_SUFFIX))[0].replace("pytorch_", "")


def _several(folder: str, rivals: list[_Candidate]) -> PlanError:
    named = [it.path + (f" ({it.format.name})" if it.format else "") for it in rivals[:_MOST_NAMED]]
    if len(rivals) > _MOST_NAMED:
        named.append(f"{len(rivals) - _MOST_NAMED} more")
    return PlanError(
        f"{folder} holds more than one set of weights, and nothing says which is meant: "
        f"{' and '.join(named)}; give the path of the one to read"
    )


def _candidates(folder: str, names: list[str]) -> list[_Candidate]:
    found = [_Candidate(path, None) for path in inner_folders(folder, names)]
    for each in FORMATS:
        own = each.reader().claim(folder, names)
        chosen_by = _whole_files(folder, own) if each.suffixes else own[:1]
        found += [_Candidate(posixpath.join(folder, name), each) for name in chosen_by]
        if taken := set(own):
            names = [name for name in names if name not in taken]
    return found


def _whole_files(folder: str, names: list[str]) -> list[str]:
    """Return the indexes, and the files that are in none. Those with standard names go first."""
    indexes = [name for name in names if name.endswith(INDEX_SUFFIX)]
    listed: set[str] = set()
    for name in indexes:
        with contextlib.suppress(PlanError):  # if it is the one to read, its reader says why not
            listed.update(
                map(posixpath.basename, read_index(posixpath.join(folder, name), Budget()))
            )
    files = [
        name
        for name in names
        if name not in indexes
        and not (indexes and (name in listed or _NUMBERED.search(name)))
        and (name.endswith(SUFFIX) or not is_trainers_extra(name))
    ]
    files.sort(key=lambda name: name.count("."))  # model.bin before model.fp16.bin
    return sorted(indexes + files, key=lambda name: (*_STANDARD, name).index(name))


def _has_weights(candidate: _Candidate) -> bool:
    """Tell weights from the small files that trainers save beside them under any name."""
    if candidate.format is None or not candidate.format.may_be_anything:
        return not (candidate.is_whole and is_trainers_extra(candidate.name))
    from planner.checkpoint.formats.torch_save import has_matrices

    if is_trainers_extra(candidate.name):
        return False
    return bool(_SAYS_WEIGHTS.search(candidate.name)) or has_matrices(candidate.path)


def unrecognised(path: str) -> PlanError:
    """Return the error for a path that no format accepts."""
    if not is_folder(path):
        return PlanError(f"{path} is not a checkpoint by itself; give the folder that it is in")
    names = listing(path)
    if (step := last_step(path)) and not is_folder(step):
        return CheckpointError(f"{path} names {step} as its last step, and that folder is missing")
    suffixes = tuple(suffix for each in FORMATS for suffix in each.suffixes)
    files = [name for name in names if name.lower().endswith(suffixes)]
    if lacking := missing_numbered(posixpath.join(path, name) for name in files):
        return CheckpointError(f"{lacking}, and so is the index")
    if plain := [name for name in files if name.endswith(SUFFIX)]:
        return PlanError(
            f"{path} has {brief(plain)} but no {MANIFEST} or index, so it is not a finished "
            "checkpoint; if these are another tool's per-rank files, describe them with --from, "
            f"if they are the parts of one model, fetch its {INDEX}, and if each is "
            "whole, give the one to read"
        )
    below = _folders_in(path)
    if any(_OF_ORBAX.intersection(listing(it)) for it in _folders_down(path)):
        return PlanError(
            f"{path} is an Orbax checkpoint, which is not read; restore it with Orbax, and save "
            "its arrays as safetensors"
        )
    if saves := [it for it in below if weights_among(it, listing(it))]:
        return PlanError(
            f"{path} is not a checkpoint itself, and {len(saves)} of the folders in it "
            f"{'is' if len(saves) == 1 else 'are'}; give the one to read, such as {saves[-1]}, or "
            "if each has one rank's files, describe them with --from"
        )
    if files:
        return PlanError(
            f"{path} has {brief(files)}, which are not a whole checkpoint of any known format; "
            "give the one file to read, or describe per-rank files with --from"
        )
    return PlanError(f"{path} holds no checkpoint: no {MANIFEST}, index or file of tensors")


def _folders_in(folder: str) -> list[str]:
    """Return the first folders in a folder that may have weights, with numbers in their order."""
    names = [name for name in listing(folder) if not is_trainers_extra(name)]
    names.sort(key=lambda name: (len(name), name))
    paths = (posixpath.join(folder, name) for name in names if not name.startswith("."))
    return [it for it in paths if can_list(it)][:1000]


def _folders_down(folder: str) -> list[str]:
    """Return a folder and a few below it. Orbax has a folder for each step and each item."""
    steps = _folders_in(folder)[:_MOST_NAMED]
    return [folder, *steps, *(item for step in steps for item in _folders_in(step)[:_MOST_NAMED])]
