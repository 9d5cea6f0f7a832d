"""The optimizer's files that verl keeps beside its model's. They number what the model's name.

Under FSDP2, the numbers follow the model's parameters, and each moment is a DTensor. Under FSDP1,
a number stands for a *unit*: all the parameters of one wrapped module, flattened end to end, padded
and cut into equal parts. No file lists the units, so they are taken to be verl's default ones, the
root and then each numbered layer, and every length has to confirm that.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.errors import CheckpointError, UnknownState
from planner.checkpoint.formats.dtensors import (
    add_shards,
    is_sharded,
    mesh_of,
    mesh_shape,
    whole_shape,
)
from planner.checkpoint.formats.flat_buffers import Flat, add_part, flat_buffer, share_of
from planner.checkpoint.formats.optimizers.state_dicts import (
    add_groups,
    add_scalars,
    is_moment,
    states_in_order,
)
from planner.checkpoint.formats.pickled import note_missing_ranks, open_torch_file
from planner.checkpoint.formats.unpickling.torch_file import TorchFile, inner_tensor, is_tensor
from planner.checkpoint.formats.unpickling.values import fields, is_a
from planner.model.names import HEAD
from planner.model.optimizer_state import state_name

_NUMBERED = re.compile(r"(.*?\.[0-9]+)\.(.*)")


class Numbering(NamedTuple):
    """The parameters that each of an optimizer's numbers stands for.

    `shards` is 0 if each has just one. Otherwise they are units, each cut into that many parts.
    """

    names: list[list[str]]
    shards: int = 0


def tied_parameters(model: TorchFile) -> dict[str, str]:
    """Return each DTensor's name, with the first name of the tensor whose memory it has."""
    first: dict[object, str] = {}
    found = {}
    for name, leaf in fields(model.value, model.what).items():
        if is_tensor(leaf) and is_a(tensor := inner_tensor(leaf, model.what), "DTensor"):
            place = model.place_of(fields(tensor, model.what).get("_local_tensor"))
            found[name] = first.setdefault(place, name)
    return found


def numbering(model: TorchFile, optimizer: TorchFile, contents: Contents) -> Numbering:
    """Work out what the numbers stand for, from rank 0's two files."""
    path = optimizer.what
    try:
        states = states_in_order(optimizer.value, path)
    except CheckpointError:  # such as one that has names in place of numbers
        raise UnknownState(f"{path} is not the state_dict() of one torch optimizer") from None
    moments = [[it for key, it in each.items() if is_moment(key, it)] for each in states]
    ties = tied_parameters(model)
    every = [name for name, first in ties.items() if name == first]
    if not every:
        raise UnknownState(f"{model.what} has no DTensors, which would show what is a parameter")
    # A tied head that was moved to the CPU to be saved no longer shares its memory.
    choices = [every, [name for name in every if not name.endswith(HEAD)]]
    shapes = {name: contents.tensors[name].shape for name in every}
    if all(is_sharded(it, optimizer) for each in moments for it in each):
        held = [{whole_shape(it, path) for it in each} for each in moments]
        is_one_group = len(fields(optimizer.value, path)["param_groups"]) == 1
        if is_one_group:
            for names in choices:
                if len(names) == len(held) and all(it <= {shapes[n]} for n, it in zip(names, held)):
                    return Numbering([[name] for name in names])
        # With several groups, nothing says which parameter is in which, so they keep their numbers.
        return Numbering([[str(number)] for number in range(len(states))])
    if any(is_sharded(it, optimizer) for each in moments for it in each):
        raise UnknownState(f"{path} has both DTensors and plain tensors for its moments")
    shards = _shards_of(fields(model.value, model.what)[every[0]], model)
    lengths = [{optimizer.view(it, "a moment").shape for it in each} for each in moments]
    for units in map(_units, choices):
        shares = [(share_of([shapes[name] for name in unit], shards),) for unit in units]
        if len(units) == len(lengths) and all(it <= {n} for n, it in zip(shares, lengths)):
            return Numbering(units, shards)
    raise UnknownState(
        f"{path} has FSDP1's flat parameters, and they are not those of verl's default wrapping, "
        "which has one for each layer and one for the rest (LoRA, min_num_params and "
        "use_orig_params all change that)"
    )


def _units(names: list[str]) -> list[list[str]]:
    """Return the root's parameters, and each layer's. A layer is numbered and has modules in it.

    >>> _units(["embed.weight", "h.0.scale", "h.0.fc.weight", "merger.0.weight"])
    [['embed.weight', 'merger.0.weight'], ['h.0.scale', 'h.0.fc.weight']]
    """
    matches = {name: _NUMBERED.fullmatch(name) for name in names}
    layers = {it[1] for it in matches.values() if it and "." in it[2]}
    units: dict[str, list[str]] = {"": []}
    for name, match in matches.items():
        units.setdefault(match[1] if match and match[1] in layers else "", []).append(name)
    return [unit for unit in units.values() if unit]


def _shards_of(leaf: Any, model: TorchFile) -> int:
    """Return how many ranks share a parameter: the length of the last axis of its mesh."""
    return mesh_shape(mesh_of(leaf, model.what), model, "the mesh", model.what)[-1]


def add_state(
    contents: Contents, model: str, pattern: str, paths: Mapping[int, str], ranks: int
) -> None:
    """Note each parameter's state. `model` is rank 0's file, and `paths` are the optimizer's."""
    note_missing_ranks(contents, paths, ranks, pattern)
    if contents.missing:
        raise CheckpointError(contents.missing[0])
    file, saved = open_torch_file(paths[0], contents)
    found = numbering(open_torch_file(model, contents)[1], saved, contents)
    first = states_in_order(saved.value, saved.what)
    for names, state in zip(found.names, first):
        add_scalars(contents, file, saved, state, names)
    add_groups(contents, saved, saved.value, found.names)
    for rank in range(ranks):
        file, saved = open_torch_file(paths[rank], contents) if rank else (file, saved)
        states = states_in_order(saved.value, saved.what)
        if [each.keys() for each in states] != [each.keys() for each in first]:
            raise CheckpointError(f"{paths[rank]} has another optimizer's state than {paths[0]}")
        for names, state in zip(found.names, states):
            for key, value in state.items():
                if is_moment(key, value) and found.shards:
                    flat = flat_buffer(file, saved, value, key)
                    _add_unit(contents, names, key, flat, rank % found.shards, found.shards)
                elif is_moment(key, value):
                    add_shards(contents, state_name(names[0], key), file, saved, value)


def _add_unit(
    contents: Contents, names: list[str], key: str, flat: Flat, shard: int, shards: int
) -> None:
    """Note one rank's part of a moment of a unit."""
    shapes = [contents.tensors[name].shape for name in names]
    if flat.length != share_of(shapes, shards):
        path = contents.inputs.paths[flat.file]
        raise CheckpointError(f"{path} has {flat.length} elements of {key}, unlike rank 0")
    start, low = 0, shard * flat.length
    for name, shape in zip(names, shapes):
        own, size = state_name(name, key), math.prod(shape)
        contents.add_tensor(own, flat.code, shape)
        first, stop = max(start, low), min(start + size, low + flat.length)
        add_part(contents, own, flat, first - low, first - start, stop - first)
        start += size
