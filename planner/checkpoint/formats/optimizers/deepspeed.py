"""ZeRO's optimizer state, whose moments lie in flat buffers just as the master weights do."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from placements.regions import Shape
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.errors import CheckpointError, UnknownState
from planner.checkpoint.formats.deepspeed_buffers import Partition, add_buffers
from planner.checkpoint.formats.deepspeed_states import INNER_OPTIMIZERS, open_rank, zero_state
from planner.checkpoint.formats.flat_buffers import flat_buffer
from planner.checkpoint.formats.optimizers.state_dicts import (
    add_groups,
    add_scalars,
    is_moment,
    named_entries,
    states_in_order,
)
from planner.checkpoint.formats.unpickling.values import fields
from planner.model.optimizer_state import state_name


def inner_optimizer(state: Mapping[Any, Any]) -> Any:
    """Return the state of the optimizer that ZeRO wraps. An elastic checkpoint has just a list."""
    return next((state[key] for key in INNER_OPTIMIZERS if key in state), None)


def buffer_states(state: Mapping[Any, Any], path: str) -> list[dict[str, Any]]:
    """Return the optimizer's state for each of a rank's buffers."""
    if (inner := inner_optimizer(state)) is None:
        raise UnknownState(f"{path} has no optimizer's state")
    if isinstance(inner, list):
        return [named_entries(each, path) for each in inner]
    return states_in_order(inner, path)


def moment_keys(states: list[dict[str, Any]], path: str) -> list[str]:
    """Return the moments that every buffer has, such as exp_avg."""
    keys = [[key for key, value in each.items() if is_moment(key, value)] for each in states]
    if any(set(each) != set(keys[0]) for each in keys):
        raise UnknownState(f"the groups in {path} have different kinds of optimizer state")
    return keys[0]


def add_moments(
    contents: Contents,
    paths: Mapping[int, str],
    parts: Mapping[int, Partition],
    groups: list[dict[str, Shape]],
) -> None:
    """Note each parameter's state. `groups` has the parameters in each buffer."""
    moments: dict[str, dict[int, Partition]] = {}
    for rank, path in reversed(list(paths.items())):  # so that rank 0's file is the one left open
        file, saved = open_rank(path, rank, contents)
        states = buffer_states(state := zero_state(saved.value, path), path)
        if not len(states) == len(parts[rank].buffers) == len(groups):
            raise UnknownState(f"the optimizer in {path} does not have a state for each buffer")
        for key in moment_keys(states, path):
            flats = [flat_buffer(file, saved, each[key], key) for each in states]
            for flat, weights, longest in zip(flats, parts[rank].buffers, parts[0].buffers):
                # Stages 1 and 2 save the weights without their padding, and the moments with it.
                if flat.length not in (weights.length, longest.length + longest.length % 2):
                    raise UnknownState(f"{key} in {path} does not have a value for each weight")
            moments.setdefault(key, {})[rank] = parts[rank]._replace(buffers=flats)
    inner = inner_optimizer(state)
    if not isinstance(inner, list) and any(
        fields(group, path).get("use_muon") for group in fields(inner, path)["param_groups"]
    ):
        raise UnknownState(f"{path} is of Muon, which keeps its momentum in another order")
    for key, of_ranks in moments.items():
        if lacking := paths.keys() - of_ranks.keys():
            raise CheckpointError(f"{paths[min(lacking)]} lacks {key}, which other ranks have")
        named = [{state_name(name, key): it for name, it in group.items()} for group in groups]
        add_buffers(contents, named, dict(sorted(of_ranks.items())), path)
    for each, group in zip(states, groups):
        add_scalars(contents, file, saved, each, group)
    if not isinstance(inner, list):
        add_groups(contents, saved, inner, [list(group) for group in groups])
    contents.unkept = [name for name in contents.unkept if not name.startswith(INNER_OPTIMIZERS)]
