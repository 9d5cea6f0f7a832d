"""What DeepSpeed's ds_to_universal.py writes: each parameter whole, as `zero/NAME/fp32.pt`.

The run's files of model states are copied beside `zero`. They have what was not trained, and the
shapes that stage 3 leaves out when it saves its parameters flattened.
"""

from __future__ import annotations

import math
import posixpath
import re
from typing import Any

from placements.regions import Shape
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.errors import CheckpointError, missing_file, tensor_named
from planner.checkpoint.folders.names import in_folder
from planner.checkpoint.formats.deepspeed_states import (
    add_frozen_fragments,
    add_model_states,
    parameter_groups,
    ties_in,
)
from planner.checkpoint.formats.flat_buffers import flat_buffer
from planner.checkpoint.formats.pickled import add_view, open_torch_file
from planner.checkpoint.formats.unpickling.torch_file import is_tensor
from planner.checkpoint.formats.unpickling.values import count, fields, sequence, text
from planner.checkpoint.storage.files import exists, is_folder, listing
from planner.errors import PlanError

_PARAMETERS = "zero"
_GATHER = "gather the model in DeepSpeed, and save its state_dict()"
_STATES = re.compile(r"(?:zero_pp_rank_([0-9]{1,9})_?)?mp_rank_([0-9]{1,9})_model_states\.pt")


def recognise(path: str) -> bool:
    """Only the folder is a checkpoint."""
    return False


def claim(folder: str, names: list[str]) -> list[str]:
    """Take the model states and the parameters, unless a ZeRO step's own files are here too."""
    states = list(filter(_STATES.fullmatch, names))
    has_parameters = states and is_folder(posixpath.join(folder, _PARAMETERS))
    if not has_parameters or any(name.endswith("_optim_states.pt") for name in names):
        return []
    return [*states, _PARAMETERS]


def read(folder: str, contents: Contents) -> None:
    """Describe the master weights, the frozen parameters, the buffers and the ties."""
    parts: dict[int, dict[int, str]] = {}  # by model-parallel rank, and then data-parallel rank
    is_stage_3 = False
    for match in filter(None, map(_STATES.fullmatch, listing(folder))):
        parts.setdefault(int(match[2]), {})[int(match[1] or 0)] = in_folder(folder, match[0])
        is_stage_3 |= match[1] is not None
    opened = [open_torch_file(files[min(files)], contents) for _, files in sorted(parts.items())]
    states = [(fields(saved.value, saved.what), saved.what) for _, saved in opened]
    first, what = states[0]
    if first.get("num_experts") and not first.get("ds_autoep_layers", first.get("autoep_layers")):
        raise PlanError(
            f"{what} is of a deepspeed.moe model, whose experts ds_to_universal.py does not join; "
            f"{_GATHER}"
        )
    contents.parallelism = "whole tensors"
    shapes: dict[str, Shape] = {}
    for state, path in states:
        for group in parameter_groups(state.get("param_shapes"), path):
            shapes |= group
    for name, shape in shapes.items():
        _add_parameter(folder, name, shape, contents)
    contents.unkept.append(f"{_PARAMETERS}/*/exp_avg*.pt")
    if contents.missing:
        return
    if len(parts) > 1:
        for state, path in states:
            _check_all_trained(state, path, contents)
    elif is_stage_3:
        ranks = count(first.get("dp_world_size"), f"dp_world_size in {what}")
        add_frozen_fragments(contents, first, what, parts[min(parts)], ranks)
    for file, saved in opened:
        add_model_states(contents, file, saved, 3 if is_stage_3 else 2)


def _add_parameter(folder: str, name: str, shape: Shape, contents: Contents) -> None:
    """Note a parameter. `shape` is that of one rank's part, if it was cut over several."""
    path = in_folder(folder, posixpath.join(_PARAMETERS, name, "fp32.pt"))
    if not exists(path):
        contents.missing.append(missing_file(path, [name]))
        return
    file, saved = open_torch_file(path, contents)
    if not is_tensor(saved.value):
        add_view(contents, name, file, saved.view(fields(saved.value, path).get("param"), name))
        return
    flat = flat_buffer(file, saved, saved.value, name)
    if flat.length != math.prod(shape):
        raise CheckpointError(f"{path} has {flat.length} elements, for a shape of {list(shape)}")
    contents.add_whole(name, flat.code, shape, file, flat.offset)


def _check_all_trained(state: dict[Any, Any], path: str, contents: Contents) -> None:
    """Refuse frozen parameters under model parallelism, since only trained ones are joined."""
    buffers = [text(name, path) for name in sequence(state.get("buffer_names") or (), path)]
    accounted_for = {*contents.tensors, *ties_in(state, path), *buffers}
    for key in ("module", "frozen_param_shapes"):
        for name, value in fields(state.get(key) or {}, f"{key} in {path}").items():
            if name not in accounted_for and (key != "module" or is_tensor(value)):
                raise PlanError(
                    f"{tensor_named(name)} in {path} was not trained, so ds_to_universal.py did "
                    f"not join its parts; {_GATHER}"
                )
