"""DeepSpeed's ZeRO checkpoints, whose master weights lie in flat buffers cut over the ranks.

With parameters a = a0 a1 a2 and b = b0 b1 b2 on two ranks, and . for padding:

    stages 1 and 2, which cut a whole group     rank 0: a0 a1 a2 b0     rank 1: b1 b2 . .
    stage 3, which cuts each parameter          rank 0: a0 a1 b0 b1     rank 1: a2 . b2 .
"""

from __future__ import annotations

import math
import os
import re
from typing import Any, NamedTuple

from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.formats.chunks import in_c_order
from planner.checkpoint.formats.contents import Contents
from planner.checkpoint.formats.pickled import (
    add_other,
    add_view,
    has_safetensors,
    in_folder,
    note_missing_ranks,
    open_file,
    open_torch_file,
)
from planner.checkpoint.input_files import listing
from planner.checkpoint.tensorfile import Shape, byte_count
from planner.checkpoint.unpickling.torch_file import TorchFile, is_tensor
from planner.checkpoint.unpickling.trees import OPAQUE
from planner.checkpoint.unpickling.values import count, counts, described, fields, sequence, text
from planner.errors import PlanError

_OPTIMIZER = re.compile(r"(?:bf16_)?zero_pp_rank_([0-9]{1,9})_?mp_rank_00_optim_states\.pt")
_MODEL = re.compile(r"(?:zero_pp_rank_([0-9]{1,9})_?)?mp_rank_00_model_states\.pt")
_ANY = ("_optim_states.pt", "model_states.pt")
# The entries of a file of model states that describe the weights. The others are kept as values.
_STRUCTURE = ("module", "buffer_names", "param_shapes", "shared_params")
_STRUCTURE_OF_FROZEN = ("frozen_param_shapes", "frozen_param_fragments")
_NOT_DATA_PARALLEL = (
    "{}, so it was trained with tensor, pipeline or expert parallelism, and its flat buffers do "
    "not say how the parts join; convert it with DeepSpeed's ds_to_universal.py"
)


class _Flat(NamedTuple):
    """Consecutive elements in a file."""

    file: int
    offset: int
    code: str
    length: int


class _Partition(NamedTuple):
    """What a rank's file of optimizer states says."""

    stage: int
    ranks: int
    buffers: list[_Flat]
    paddings: Any  # after each parameter of each group, if the file has any


def recognise(path: str, names: list[str]) -> bool:
    """Accept the folder of one step, or the folder above it, whose `latest` names the step."""
    is_above = "latest" in names and os.path.isfile(os.path.join(path, "latest"))
    is_step = any("zero_pp_rank_" in name or _MODEL.fullmatch(name) for name in names)
    return (is_above or is_step) and not has_safetensors(names)


def read(path: str, contents: Contents) -> None:
    """Describe the master weights, the frozen parameters, the buffers and the ties."""
    folder = _step_folder(path, contents)
    optimizers, models = _rank_files(folder)
    parts = {rank: _partition(file, rank, contents) for rank, file in optimizers.items()}
    first = parts[min(parts)]
    for rank, part in parts.items():
        if part[:2] != first[:2] or len(part.buffers) != len(first.buffers) or rank >= first.ranks:
            raise CheckpointError(
                f"{optimizers[rank]} does not belong with {optimizers[min(parts)]}, which is of "
                f"stage {first.stage} on {first.ranks} ranks, in {len(first.buffers)} buffers"
            )
    contents.parallelism = f"ZeRO stage {first.stage} on {first.ranks} ranks"
    pattern = re.sub("zero_pp_rank_[0-9]+(?=[^/]*$)", "zero_pp_rank_{rank}", optimizers[min(parts)])
    note_missing_ranks(contents, parts, first.ranks, pattern)
    prefix = "zero_pp_rank_{rank}_" * (first.stage == 3)
    pattern = os.path.join(folder, f"{prefix}mp_rank_00_model_states.pt")
    note_missing_ranks(contents, models, first.ranks if prefix else 1, pattern)
    if not models:
        raise CheckpointError(contents.missing[-1])
    file, saved = _open_rank(models[min(models)], min(models), contents)
    state = fields(saved.value, saved.what)
    _check_data_parallel(state, saved.what)
    groups = _groups(state.get("param_shapes"), saved.what)
    if not first.buffers:
        raise CheckpointError(f"{optimizers[min(parts)]} has no master weights")
    if contents.missing:
        for name, shape in (item for group in groups for item in group.items()):
            contents.add_tensor(name, first.buffers[0].code, shape)
    elif first.stage == 3:
        for rank, part in parts.items():
            _add_cut_parameters(contents, groups, part, rank)
    else:
        _add_cut_groups(contents, groups, [parts[rank] for rank in range(first.ranks)], saved.what)
    if first.stage == 3:
        _add_frozen_fragments(contents, state, saved.what, models, first.ranks)
    _add_the_rest(contents, file, saved, first.stage)


def _step_folder(path: str, contents: Contents) -> str:
    if not os.path.isfile(latest := in_folder(path, "latest")):
        return path
    region = open_file(latest, contents)[1]
    tag = os.fsdecode(region.read(0, min(region.stop, 256)).strip())
    folder = in_folder(path, tag)
    if not os.path.isdir(folder):
        raise CheckpointError(f"{latest} names the step {described(tag)}, whose folder is missing")
    return folder


def _rank_files(folder: str) -> tuple[dict[int, str], dict[int, str]]:
    """Return each rank's file of optimizer states, and of model states."""
    optimizers: dict[int, str] = {}
    models: dict[int, str] = {}
    for name in listing(folder):
        if match := _OPTIMIZER.fullmatch(name) or _MODEL.fullmatch(name):
            files, rank = optimizers if match.re is _OPTIMIZER else models, int(match[1] or 0)
            if rank in files:
                raise CheckpointError(f"{files[rank]} and {name} are both rank {rank}'s file")
            files[rank] = in_folder(folder, name)
        elif name.endswith(_ANY):
            raise PlanError(_NOT_DATA_PARALLEL.format(f"{folder} has {name}"))
    if not optimizers:
        raise CheckpointError(
            f"{folder} has no zero_pp_rank_*_optim_states.pt, so ZeRO's master weights are missing"
        )
    return dict(sorted(optimizers.items())), dict(sorted(models.items()))


def _open_rank(path: str, rank: int, contents: Contents) -> tuple[int, TorchFile]:
    """Open a rank's file. Only its name says whose it is, and the zip has its original name."""
    file, saved = open_torch_file(path, contents)
    original = _OPTIMIZER.match(f"{saved.saved_as}.pt") or _MODEL.match(f"{saved.saved_as}.pt")
    if original and int(original[1] or 0) != rank:
        raise CheckpointError(f"{path} is not rank {rank}'s file: it was saved as {original[0]}")
    return file, saved


def _flat(file: int, saved: TorchFile, value: Any, name: str) -> _Flat:
    view = saved.view(value, name)
    if 0 not in view.shape and not in_c_order(view.shape, view.strides):
        raise CheckpointError(f"{tensor_named(name)} in {saved.what} is not a flat buffer")
    return _Flat(file, view.offset, view.code, math.prod(view.shape))


def _partition(path: str, rank: int, contents: Contents) -> _Partition:
    file, saved = _open_rank(path, rank, contents)
    state = fields(fields(saved.value, path).get("optimizer_state_dict"), f"the state in {path}")
    stage = state.get("zero_stage", 1)  # the optimizer for bfloat16 cuts as stage 1 does
    stage = count(sequence(stage.args, path, 1)[0] if hasattr(stage, "args") else stage, path)
    if stage not in (1, 2, 3):
        raise PlanError(f"{path} is of ZeRO stage {stage}, and only stages 1 to 3 are read")
    ranks, what = state.get("partition_count"), f"partition_count in {path}"
    degrees = {count(it, what) for it in (ranks if isinstance(ranks, list) else [ranks])}
    if len(degrees) != 1:
        raise PlanError(_NOT_DATA_PARALLEL.format(f"the groups of {path} differ in their ranks"))
    key = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
    buffers = [_flat(file, saved, it, key) for it in sequence(state.get(key), f"{key} in {path}")]
    for other in ("base_optimizer_state", "optimizer_state_dict"):
        for name, leaf in saved.leaves(state.get(other), other) if state.get(other) else ():
            add_other(contents, name, leaf)  # the moments are named, and the learning rate is kept
    return _Partition(stage, degrees.pop(), buffers, state.get("param_alignment_paddings"))


def _check_data_parallel(state: dict[Any, Any], path: str) -> None:
    if (degree := count(state.get("mp_world_size", 1), f"mp_world_size in {path}")) > 1:
        raise PlanError(_NOT_DATA_PARALLEL.format(f"{path} has mp_world_size {degree}"))
    for key in ("ds_autoep_layers", "autoep_layers", "num_experts"):
        if state.get(key):
            raise PlanError(_NOT_DATA_PARALLEL.format(f"{path} has {key}"))
    if state.get("module", {}) is None:
        raise PlanError(_NOT_DATA_PARALLEL.format(f"{path} has no module"))


def _shapes(table: Any, what: str) -> dict[str, Shape]:
    return {text(name, what): counts(shape, what) for name, shape in fields(table, what).items()}


def _groups(tables: Any, path: str) -> list[dict[str, Shape]]:
    """Return the names and shapes of each optimizer group's parameters, in their buffer's order."""
    groups, seen = [], set[str]()
    for table in sequence(tables, what := f"param_shapes in {path}"):
        groups.append(group := _shapes(table, what))
        if twice := seen.intersection(group):
            raise CheckpointError(f"{what} lists {tensor_named(min(twice))} twice")
        seen.update(group)
    return groups


def _add_part(contents: Contents, name: str, flat: _Flat, at: int, first: int, size: int) -> None:
    """Note that `size` elements of a buffer, from `at` on, are a tensor's from `first` on."""
    if size > 0:
        contents.add_stretch(
            name, flat.file, flat.offset + byte_count(flat.code, (at,)), first, size
        )


def _add_cut_groups(
    contents: Contents, groups: list[dict[str, Shape]], parts: list[_Partition], path: str
) -> None:
    """Stages 1 and 2: a group's parameters lie end to end in its buffers, joined over the ranks."""
    if len(groups) != len(parts[0].buffers):
        raise CheckpointError(
            f"{path} has {len(groups)} groups, and the optimizer has {len(parts[0].buffers)}"
        )
    what = f"param_alignment_paddings beside {path}"
    for number, group in enumerate(groups):
        flats = [part.buffers[number] for part in parts]
        gaps = [0] * len(group)
        if parts[0].paddings is not None:
            recorded = sequence(parts[0].paddings, what, len(groups))[number]
            gaps = [count(gap, what) for gap in sequence(recorded, what, len(group))]
        needed = sum(map(math.prod, group.values())) + sum(gaps)
        held, unit = sum(flat.length for flat in flats), 2 * len(parts)
        share = -(-needed // unit) * 2  # a group is padded to a multiple of twice the ranks
        for rank, flat in enumerate(flats):
            least = min(max(needed - (gaps or [0])[-1] - rank * share, 0), share)
            if not least <= flat.length <= share:
                raise CheckpointError(
                    f"{contents.inputs.paths[flat.file]} has {flat.length} elements of group "
                    f"{number}, whose parameters have {needed} in all, and the ranks {held}"
                )
        start = 0
        for (name, shape), gap in zip(group.items(), gaps):
            stop = start + math.prod(shape)
            contents.add_tensor(name, flats[0].code, shape)
            for rank in range(start // share, -(-stop // share)) if stop > start else ():
                low, high = max(start, rank * share), min(stop, (rank + 1) * share)
                contents.add_tensor(name, flats[rank].code, shape)
                _add_part(contents, name, flats[rank], low - rank * share, low - start, high - low)
            start = stop + gap


def _add_share(
    contents: Contents, name: str, shape: Shape, flat: _Flat, at: int, rank: int, ranks: int
) -> int:
    """Note a rank's equal share of a parameter, less any padding. Return where the share ends."""
    share = -(-math.prod(shape) // ranks)
    if at + share > flat.length:
        raise CheckpointError(
            f"{contents.inputs.paths[flat.file]} lacks its part of {tensor_named(name)}"
        )
    contents.add_tensor(name, flat.code, shape)
    size = min(share, math.prod(shape) - rank * share)
    _add_part(contents, name, flat, at, rank * share, size)
    return at + share


def _add_cut_parameters(
    contents: Contents, groups: list[dict[str, Shape]], part: _Partition, rank: int
) -> None:
    """Stage 3: a rank's buffers, one for each sub-group, have its share of every parameter."""
    number = at = 0
    for name, shape in (item for group in groups for item in group.items()):
        while at == part.buffers[number].length and number + 1 < len(part.buffers):
            number, at = number + 1, 0
        at = _add_share(contents, name, shape, part.buffers[number], at, rank, part.ranks)
    if spare := sum(flat.length for flat in part.buffers[number:]) - at:
        path = contents.inputs.paths[part.buffers[0].file]
        raise CheckpointError(f"{path} has {spare} elements that belong to no parameter")


def _add_frozen_fragments(
    contents: Contents, state: dict[Any, Any], first: str, models: dict[int, str], ranks: int
) -> None:
    """Stage 3: each rank's file of model states has its share of the frozen parameters."""
    shapes = _shapes(state.get("frozen_param_shapes") or {}, f"frozen_param_shapes in {first}")
    for rank, path in models.items():
        file, saved = _open_rank(path, rank, contents)
        own = fields(saved.value, path)
        steps = [count(it.get("global_steps", 0), f"the step in {path}") for it in (own, state)]
        if steps[0] != steps[1] or rank >= ranks:
            raise CheckpointError(
                f"{path}, of step {steps[0]}, does not belong with {first}, of step {steps[1]} on "
                f"{ranks} ranks"
            )
        fragments = fields(own.get("frozen_param_fragments") or {}, f"the fragments in {path}")
        for name, shape in shapes.items():
            if name not in fragments:
                raise CheckpointError(f"{path} lacks its part of the frozen {tensor_named(name)}")
            flat = _flat(file, saved, fragments[name], name)
            if _add_share(contents, name, shape, flat, 0, rank, ranks) != flat.length:
                raise CheckpointError(f"{path} has more than its part of {tensor_named(name)}")


def _add_the_rest(contents: Contents, file: int, saved: TorchFile, stage: int) -> None:
    """Note what rank 0's model states have whole: buffers, frozen parameters, ties and values."""
    state, path = fields(saved.value, saved.what), saved.what
    ties = state.get("shared_params") or {}
    if isinstance(ties, list):  # pairs, before DeepSpeed 0.9.3
        ties = {text(sequence(it, path, 2)[0], path): it[1] for it in ties}
    ties = {text(alias, path): text(source, path) for alias, source in fields(ties, path).items()}
    buffers = {text(name, path) for name in sequence(state.get("buffer_names", ()), path)}
    whole = dict(fields(state.get("module"), f"the module in {path}"))
    if stage < 3:
        whole |= fields(state.get("frozen_param_fragments") or {}, f"the fragments in {path}")
    for name, leaf in saved.leaves(whole) if whole else ():
        if name in contents.tensors or name in ties:
            continue
        if is_tensor(leaf) and (stage < 3 or name in buffers):
            add_view(contents, name, file, saved.view(leaf, name))
        else:  # in stage 3 the module has only placeholders for its parameters
            add_other(contents, name, leaf)
    for alias, source in ties.items():
        if source in contents.tensors and alias not in contents.tensors:
            contents.add_alias(alias, source)
        elif alias not in contents.tensors:
            add_other(contents, alias, OPAQUE)
    rest = {key: it for key, it in state.items() if key not in _STRUCTURE + _STRUCTURE_OF_FROZEN}
    for name, leaf in saved.leaves(rest) if rest else ():
        add_other(contents, name, leaf)
