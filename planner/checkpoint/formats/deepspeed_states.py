"""What the readers of DeepSpeed's formats share: the ranks' files, and their model states."""

from __future__ import annotations

import math
import re
from typing import Any

from placements.regions import Shape
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.formats.flat_buffers import Flat, add_part, flat_buffer, share_of
from planner.checkpoint.formats.pickled import (
    add_other,
    add_values,
    add_view,
    open_torch_file,
)
from planner.checkpoint.formats.unpickling.torch_file import TorchFile, is_tensor
from planner.checkpoint.formats.unpickling.trees import OPAQUE
from planner.checkpoint.formats.unpickling.values import count, counts, fields, sequence, text

OPTIMIZER_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_([0-9]{1,9})_?mp_rank_00_optim_states\.pt")
MODEL_FILE = re.compile(r"(?:zero_pp_rank_([0-9]{1,9})_?)?mp_rank_00_model_states\.pt")
# Keys of a file of optimizer states, in stages 1 and 2 and in stage 3: the master weights, and the
# state of the optimizer that ZeRO wraps.
MASTERS, MASTERS_OF_3 = "single_partition_of_fp32_groups", "fp32_flat_groups"
INNER_OPTIMIZERS = ("base_optimizer_state", "optimizer_state_dict")
# The entries of a file of model states that describe the weights. The others are kept as values.
_STRUCTURE = ("module", "buffer_names", "param_shapes", "shared_params")
_STRUCTURE_OF_FROZEN = ("frozen_param_shapes", "frozen_param_fragments")


def open_rank(path: str, rank: int, contents: Contents) -> tuple[int, TorchFile]:
    """Open a rank's file. Only its name says whose it is, and the zip has its original name."""
    file, saved = open_torch_file(path, contents)
    name = f"{saved.saved_as}.pt"
    original = OPTIMIZER_FILE.match(name) or MODEL_FILE.match(name)
    if original and int(original[1] or 0) != rank:
        raise CheckpointError(f"{path} is not rank {rank}'s file: it was saved as {original[0]}")
    return file, saved


def zero_state(value: Any, path: str) -> dict[Any, Any]:
    """Return what ZeRO's optimizer saved, given all of a rank's file."""
    return fields(fields(value, path).get("optimizer_state_dict"), f"the state in {path}")


def _shapes(table: Any, what: str) -> dict[str, Shape]:
    return {text(name, what): counts(shape, what) for name, shape in fields(table, what).items()}


def parameter_groups(tables: Any, path: str) -> list[dict[str, Shape]]:
    """Return the names and shapes of each optimizer group's parameters, in their buffer's order."""
    groups, seen = [], set[str]()
    for table in sequence(tables, what := f"param_shapes in {path}"):
        groups.append(group := _shapes(table, what))
        if twice := seen.intersection(group):
            raise CheckpointError(f"{what} lists {tensor_named(min(twice))} twice")
        seen.update(group)
    return groups


def add_share(
    contents: Contents, name: str, shape: Shape, flat: Flat, at: int, rank: int, ranks: int
) -> int:
    """Note a rank's equal share of a parameter, less any padding. Return where the share ends."""
    share = share_of([shape], ranks)
    if at + share > flat.length:
        raise CheckpointError(
            f"{contents.inputs.paths[flat.file]} lacks its part of {tensor_named(name)}"
        )
    contents.add_tensor(name, flat.code, shape)
    size = min(share, math.prod(shape) - rank * share)
    add_part(contents, name, flat, at, rank * share, size)
    return at + share


def add_frozen_fragments(
    contents: Contents, state: dict[Any, Any], first: str, models: dict[int, str], ranks: int
) -> None:
    """Stage 3: each rank's file of model states has its share of the frozen parameters."""
    shapes = _shapes(state.get("frozen_param_shapes") or {}, f"frozen_param_shapes in {first}")
    for rank, path in models.items():
        file, saved = open_rank(path, rank, contents)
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
            flat = flat_buffer(file, saved, fragments[name], name)
            if add_share(contents, name, shape, flat, 0, rank, ranks) != flat.length:
                raise CheckpointError(f"{path} has more than its part of {tensor_named(name)}")


def ties_in(state: dict[Any, Any], path: str) -> dict[str, str]:
    """Return, for each parameter that shares another's memory, the name of that other."""
    ties = state.get("shared_params") or {}
    if isinstance(ties, list):  # pairs, before DeepSpeed 0.9.3
        ties = {text(sequence(it, path, 2)[0], path): it[1] for it in ties}
    return {text(alias, path): text(source, path) for alias, source in fields(ties, path).items()}


def add_model_states(contents: Contents, file: int, saved: TorchFile, stage: int) -> None:
    """Note what rank 0's model states have whole: buffers, frozen parameters, ties and values."""
    state, path = fields(saved.value, saved.what), saved.what
    ties = ties_in(state, path)
    buffers = {text(name, path) for name in sequence(state.get("buffer_names", ()), path)}
    whole = dict(fields(state.get("module") or {}, f"the module in {path}"))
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
    add_values(contents, saved, rest)
