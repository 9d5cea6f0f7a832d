"""What the readers of ZeRO's and verl's optimizers share. Both hold torch's `state_dict()`:

    {"state": {0: {"step": ..., "exp_avg": ...}}, "param_groups": [{"lr": 0.1, "params": [0]}]}

Its numbers stand for parameters, or for flat buffers of several. A reader finds out which, and
gives each parameter's state the name that `state_name` makes.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.formats.pickled import add_other, add_view
from planner.checkpoint.formats.unpickling.torch_file import TorchFile, is_tensor, plain_shape
from planner.checkpoint.formats.unpickling.values import count, fields, sequence, text
from planner.model.names import is_step
from planner.model.optimizer_state import state_name


def numbers_by_group(optimizer: Any, what: str) -> list[list[int]]:
    """Return the numbers in each of an optimizer's groups."""
    groups = sequence(fields(optimizer, what).get("param_groups"), f"param_groups in {what}")
    return [
        [count(it, what) for it in sequence(fields(of, what).get("params"), what)] for of in groups
    ]


def states_in_order(optimizer: Any, what: str) -> list[dict[str, Any]]:
    """Return the state for each number, which is empty for one that never had a gradient."""
    states = fields(fields(optimizer, what).get("state"), f"the optimizer's state in {what}")
    numbers = (number for group in numbers_by_group(optimizer, what) for number in group)
    return [named_entries(states.get(number, {}), what) for number in numbers]


def named_entries(state: Any, what: str) -> dict[str, Any]:
    """Return one parameter's state, whose keys are text."""
    for key in (entries := fields(state, f"a parameter's state in {what}")):
        text(key, f"a key of the optimizer's state in {what}")
    return entries


def is_moment(key: str, value: Any) -> bool:
    """Tell whether an entry of a state has a value for each element, unlike a step or a rate."""
    if not is_tensor(value):
        return False
    shape = plain_shape(value)
    return shape is None or (shape != () and not (is_step(key) and math.prod(shape) == 1))


def add_scalars(
    contents: Contents, file: int, saved: TorchFile, state: dict[str, Any], names: Iterable[str]
) -> None:
    """Give each of some parameters what a state has besides its moments, such as the step."""
    scalars = {key: value for key, value in state.items() if not is_moment(key, value)}
    views = {key: saved.view(value, key) for key, value in scalars.items() if is_tensor(value)}
    others = {key: value for key, value in scalars.items() if key not in views}
    leaves = list(saved.leaves(others)) if others else []
    for name in names:
        for key, view in views.items():
            add_view(contents, state_name(name, key), file, view)
        for key, leaf in leaves:
            add_other(contents, state_name(name, key), leaf)


def add_groups(
    contents: Contents, saved: TorchFile, optimizer: Any, names: Sequence[Sequence[str]]
) -> None:
    """Keep each group's settings, such as its learning rate. `names` has each number's tensors."""
    groups, left = sequence(fields(optimizer, saved.what)["param_groups"], saved.what), iter(names)
    for at, (group, numbers) in enumerate(zip(groups, numbers_by_group(optimizer, saved.what))):
        settings = fields(group, saved.what) | {
            "params": [it for _ in numbers for it in next(left)]
        }
        for name, leaf in saved.leaves(settings, f"optimizer.param_groups.{at}"):
            add_other(contents, name, leaf)
