"""DeepSpeed's ZeRO checkpoints, whose master weights lie in flat buffers cut over the ranks."""

from __future__ import annotations

import posixpath
import re
from functools import partial
from typing import Any

from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.errors import CheckpointError
from planner.checkpoint.folders.names import in_folder
from planner.checkpoint.formats.deepspeed_buffers import Partition, add_buffers
from planner.checkpoint.formats.deepspeed_states import (
    INNER_OPTIMIZERS,
    MASTERS,
    MASTERS_OF_3,
    MODEL_FILE,
    OPTIMIZER_FILE,
    add_frozen_fragments,
    add_model_states,
    open_rank,
    parameter_groups,
    zero_state,
)
from planner.checkpoint.formats.flat_buffers import flat_buffer
from planner.checkpoint.formats.optimizers.deepspeed import add_moments
from planner.checkpoint.formats.pickled import (
    add_other,
    note_missing_ranks,
)
from planner.checkpoint.formats.unpickling.torch_file import is_tensor
from planner.checkpoint.formats.unpickling.values import count, fields, sequence
from planner.checkpoint.storage.files import listing
from planner.errors import PlanError
from planner.model.names import is_step
from planner.units import counted

_ANY = ("_optim_states.pt", "model_states.pt")
_NOT_DATA_PARALLEL = (
    "{}, so it was trained with tensor, pipeline or expert parallelism, and its files do not say "
    "how the parts join; if it used ZeRO and not deepspeed.moe, run DeepSpeed's "
    "ds_to_universal.py on it, and give the folder that it writes"
)


def recognise(path: str) -> bool:
    """One such file alone is for the reader of torch.save, which refuses it as one rank's."""
    return False


def claim(folder: str, names: list[str]) -> list[str]:
    """Take the files of one step."""
    is_one_step = any("zero_pp_rank_" in name or MODEL_FILE.fullmatch(name) for name in names)
    own = [name for name in names if name.endswith(_ANY)] if is_one_step else []
    return sorted(own, key=lambda name: not MODEL_FILE.fullmatch(name))


def read(folder: str, contents: Contents) -> None:
    """Describe the master weights, the frozen parameters, the buffers and the ties."""
    optimizers, models = rank_files(folder)
    if not optimizers:
        _read_without_zero(folder, models, contents)
        return
    parts = {rank: _partition(file, rank, contents) for rank, file in optimizers.items()}
    first = parts[min(parts)]
    for rank, part in parts.items():
        is_alike = (part.stage, part.ranks) == (first.stage, first.ranks)
        if not is_alike or len(part.buffers) != len(first.buffers) or rank >= first.ranks:
            raise CheckpointError(
                f"{optimizers[rank]} does not belong with {optimizers[min(parts)]}, which is of "
                f"stage {first.stage} on {first.ranks} ranks, in {len(first.buffers)} buffers"
            )
    contents.parallelism = f"ZeRO stage {first.stage} on {counted(first.ranks, 'rank')}"
    pattern = re.sub("zero_pp_rank_[0-9]+(?=[^/]*$)", "zero_pp_rank_{rank}", optimizers[min(parts)])
    note_missing_ranks(contents, parts, first.ranks, pattern)
    # In stage 3 each rank has a file of model states. In the others there is just one.
    prefix = "zero_pp_rank_{rank}_" if first.stage == 3 else ""
    pattern = posixpath.join(folder, f"{prefix}mp_rank_00_model_states.pt")
    note_missing_ranks(contents, models, first.ranks if prefix else 1, pattern)
    if not models:
        raise CheckpointError(contents.missing[-1])
    file, saved = open_rank(models[min(models)], min(models), contents)
    state = fields(saved.value, saved.what)
    _check_data_parallel(state, saved.what)
    groups = parameter_groups(state.get("param_shapes"), saved.what)
    if not first.buffers:
        raise CheckpointError(f"{optimizers[min(parts)]} has no master weights")
    if contents.missing:
        for name, shape in (item for group in groups for item in group.items()):
            contents.add_tensor(name, first.buffers[0].code, shape)
    else:
        add_buffers(contents, groups, parts, saved.what)
    if first.stage == 3:
        add_frozen_fragments(contents, state, saved.what, models, first.ranks)
    add_model_states(contents, file, saved, first.stage)
    contents.add_optimizer = partial(add_moments, contents, optimizers, parts, groups)


def _read_without_zero(folder: str, models: dict[int, str], contents: Contents) -> None:
    """With no ZeRO, the one file of model states has the whole module."""
    lost = f"{folder} has no zero_pp_rank_*_optim_states.pt, so ZeRO's master weights are missing"
    if list(models) != [0] or "zero_pp_rank" in posixpath.basename(models[0]):
        raise CheckpointError(lost)
    file, saved = open_rank(models[0], 0, contents)
    state = fields(saved.value, saved.what)
    _check_data_parallel(state, saved.what)
    if state.get("param_shapes"):  # only ZeRO lists them
        raise CheckpointError(lost)
    contents.format, contents.parallelism = "DeepSpeed", "whole tensors, with no ZeRO"
    add_model_states(contents, file, saved, 0)


def rank_files(folder: str) -> tuple[dict[int, str], dict[int, str]]:
    """Return each rank's file of optimizer states, and of model states."""
    optimizers: dict[int, str] = {}
    models: dict[int, str] = {}
    for name in listing(folder):
        if match := OPTIMIZER_FILE.fullmatch(name) or MODEL_FILE.fullmatch(name):
            files, rank = optimizers if match.re is OPTIMIZER_FILE else models, int(match[1] or 0)
            if rank in files:
                raise CheckpointError(f"{files[rank]} and {name} are both rank {rank}'s file")
            files[rank] = in_folder(folder, name)
        elif name.endswith(_ANY):
            raise PlanError(_NOT_DATA_PARALLEL.format(f"{folder} has {name}"))
    return dict(sorted(optimizers.items())), dict(sorted(models.items()))


def _partition(path: str, rank: int, contents: Contents) -> Partition:
    file, saved = open_rank(path, rank, contents)
    state = zero_state(saved.value, path)
    stage = state.get("zero_stage", 1)  # the optimizer for bfloat16 cuts as stage 1 does
    if hasattr(stage, "args"):  # a member of an enum, which is pickled as a call with its value
        stage = sequence(stage.args, path, 1)[0]
    stage = count(stage, path)
    if stage not in (1, 2, 3):
        raise PlanError(f"{path} is of ZeRO stage {stage}, and only stages 1 to 3 are read")
    ranks, what = state.get("partition_count"), f"partition_count in {path}"
    degrees = {count(it, what) for it in (ranks if isinstance(ranks, list) else [ranks])}
    if len(degrees) != 1:
        raise PlanError(_NOT_DATA_PARALLEL.format(f"the groups of {path} differ in their ranks"))
    key = MASTERS_OF_3 if stage == 3 else MASTERS
    buffers = [
        flat_buffer(file, saved, it, key) for it in sequence(state.get(key), f"{key} in {path}")
    ]
    for inner in filter(state.get, INNER_OPTIMIZERS):
        for name, leaf in saved.leaves(state[inner], inner):
            add_other(contents, name, leaf, path)  # moments are named, and the learning rate kept
            if is_tensor(leaf) and is_step(name):
                contents.add_step(name, saved.number(leaf, name), path)
    if type(step := state.get("base_optimizer_state_step")) is int:  # in an elastic checkpoint
        contents.add_step("base_optimizer_state_step", step, path)
    return Partition(stage, degrees.pop(), buffers, state.get("param_alignment_paddings"))


def _check_data_parallel(state: dict[Any, Any], path: str) -> None:
    if (degree := count(state.get("mp_world_size", 1), f"mp_world_size in {path}")) > 1:
        raise PlanError(_NOT_DATA_PARALLEL.format(f"{path} has mp_world_size {degree}"))
    for key in ("ds_autoep_layers", "autoep_layers", "num_experts"):
        if state.get(key):
            raise PlanError(_NOT_DATA_PARALLEL.format(f"{path} has {key}"))
    if state.get("module") is None:
        raise PlanError(_NOT_DATA_PARALLEL.format(f"{path} has no module"))
