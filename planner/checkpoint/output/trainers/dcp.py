"""Choose what `--as dcp` writes, and under which names.

torch's loader looks each key of a state dict up by name. So a model as `save_pretrained` wrote it
gets the keys of its `state_dict()`: experts are stacked again, and a tied head has its own key.
A trainer's state keeps the names that it has.
"""

from __future__ import annotations

import re
from typing import Any

from placements.regions import Shape
from planner.checkpoint.chunks.source import Source
from planner.checkpoint.folders.finding import find
from planner.checkpoint.formats.torch_distributed import KeyPath, key_paths
from planner.checkpoint.inputs.selection import keep_only, names_text
from planner.checkpoint.inputs.translation import left_out_notes, store_tied_once, translate
from planner.checkpoint.output.interface import Writer
from planner.checkpoint.output.torch_files.zips import (
    bytes_in_file,
)
from planner.checkpoint.output.trainers import Job
from planner.checkpoint.output.trainers.dcp_files import PACKAGE, DcpWriter
from planner.errors import PlanError
from planner.model.logical import Model, logical
from planner.model.names import is_training_state
from planner.model.pieces import Piece, StoredArray, whole_piece


def writer_for(job: Job) -> Writer:
    """Write a model as its `state_dict()`, and a trainer's state under the names that it has."""
    source = job.source
    model = logical(source.specs(), job.given.config)
    is_only_a_model = not (model.prefix or any(map(is_training_state, source.tensors)))
    is_as_loaded = source.contents.format == PACKAGE and job.given.rules is None
    values = _values(job) if job.given.rules is None else {}
    if is_only_a_model and not is_as_loaded and not job.settings.get("keep_names"):
        arrays, aliases = _state_dict(job, model)
    else:
        held = {name: held for held, name in model.renamed.items()}
        ties = {} if is_as_loaded else model.ties
        arrays = [_whole(source, name, name) for name in source.tensors]
        aliases = {
            model.prefix + name: held[origin]
            for name, origin in ties.items()
            if name not in held and origin in held
        }
    taken = {*aliases, *(array.name for array in arrays)}
    values = {name: value for name, value in values.items() if name not in taken}
    paths = _key_paths(job, [*taken, *values])
    # No entry can lie inside another. DeepSpeed saves an "optimizer" of None beside the real one.
    parents = {_name_of(keys[:end]) for keys in paths.values() for end in range(1, len(keys))}
    values = {name: it for name, it in values.items() if it is not None or name not in parents}
    if not parents.isdisjoint([*taken, *values]):
        paths = {}
    return DcpWriter(source, arrays, aliases, values, job.progress, paths)


def _key_paths(job: Job, names: list[str]) -> dict[str, KeyPath]:
    """Return where names lie in the state dict: as they were saved, or as in `get_state_dict`."""
    source = job.source
    if source.contents.format != PACKAGE:
        return {name: keys for name in names if (keys := _in_optimizer(name))}
    saved = key_paths(find(job.given.path).start, source.contents)
    found: dict[str, KeyPath] = {}
    for name in names:
        keys = saved.get(source.origin(name), ())
        while keys and (type(keys[0]) is int or _name_of(keys) != name):
            keys = keys[1:]  # which --strip-prefix took off
        if keys:
            found[name] = keys
    return found


def _name_of(keys: KeyPath) -> str:
    return ".".join(map(str, keys))


def _in_optimizer(name: str) -> KeyPath:
    """Return the keys of an optimizer's entry.

    >>> _in_optimizer("optimizer.state.fc.bias.step"), _in_optimizer("optimizer.param_groups.0.lr")
    (('optimizer', 'state', 'fc.bias', 'step'), ('optimizer', 'param_groups', 0, 'lr'))
    """
    if match := re.fullmatch(r"optimizer\.state\.(.+)\.(\w+)", name):
        return "optimizer", "state", match[1], match[2]
    if match := re.fullmatch(r"optimizer\.param_groups\.(0|[1-9][0-9]{0,5})\.(.+)", name):
        return "optimizer", "param_groups", int(match[1]), match[2]
    return ()


def _whole(source: Source, name: str, tensor: str) -> StoredArray:
    layout = source.tensors[tensor].layout
    pieces = () if 0 in layout.shape else (whole_piece(tensor, layout.shape),)
    return StoredArray(name, layout.shape, layout.dtype, pieces)


def _values(job: Job) -> dict[str, Any]:
    """Return what is not a tensor. That of a checkpoint in this format is copied as it lies."""
    contents = job.source.contents
    if contents.saved_values:
        return {name: bytes_in_file(contents, *at) for name, at in contents.saved_values.items()}
    if contents.unkept:
        job.notes.append(
            f"left out what is neither a tensor nor plain data: {names_text(contents.unkept)}"
        )
    return contents.values


def _state_dict(job: Job, model: Model) -> tuple[list[StoredArray], dict[str, str]]:
    """Return the arrays of the model's `state_dict()`, and the other names of tied ones."""
    source, family = job.source, model.family
    if family.unknown and job.given.config:
        job.notes.append(f"{family.unknown}. So the tensors keep the names that they have")
    if not family.unknown:
        model.refuse_if_unclear()
        translate(source, model)
        spare = {
            it: None for it in source.tensors if family.is_spare(it) and it not in family.unsaved
        }
        job.notes.extend(left_out_notes(spare))
        keep_only(source, [name for name in source.tensors if name not in spare])
    store_tied_once(source, family.ties, may_differ=True)
    ties = {
        it: to
        for it, to in family.ties.items()
        if it not in source.tensors and to in source.tensors
    }
    arrays, names = [], {name: name for name in [*source.tensors, *ties]}
    joined: set[str] = set()
    forms = {} if family.unknown else family.arrays_in_memory()
    for name, form in forms.items():
        tensors = {piece.tensor for piece in form.pieces}
        if form.obstacle:
            raise PlanError(
                f"{name!r} of the model's state_dict() cannot be made from what is saved, as "
                f"{form.obstacle}; --as dcp:keep_names=1 writes the saved tensors"
            )
        if form.only_tensor in names:
            names[form.only_tensor] = name
        elif not form.only_tensor and tensors <= source.tensors.keys():
            arrays.append(_joined(source, name, form.shape, form.pieces))
            joined |= tensors
    modules = {name.rpartition(".")[0] for name in joined}
    rest = [name for name in source.tensors if name not in joined]
    if strays := [
        it for it in rest if it.rpartition(".")[0] in modules and it not in family.tensors
    ]:
        raise PlanError(
            f"the model's state_dict() joins the weights of {names_text(strays)}, and has no place "
            "for those; --as dcp:keep_names=1 writes the saved tensors"
        )
    arrays += [_whole(source, names[name], name) for name in rest]
    return arrays, {names[it]: names[to] for it, to in ties.items() if to not in joined}


def _joined(source: Source, name: str, shape: Shape, pieces: tuple[Piece, ...]) -> StoredArray:
    dtypes = {source.tensors[piece.tensor].layout.dtype for piece in pieces}
    if len(dtypes) > 1:
        raise PlanError(f"{name!r} would be made of tensors of several types; give --dtype")
    return StoredArray(name, shape, dtypes.pop(), pieces)
