"""Pair an optimizer's tensors with their parameters, so that both are named and cut alike.

They are named as by torch's `get_state_dict`, with any prefix before the optimizer or the model:

    app.model.layers.0.fc.weight                      the parameter
    app.optimizer.state.layers.0.fc.weight.exp_avg    a moment, which has its shape
    app.optimizer.state.layers.0.fc.weight.step       a scalar
"""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from placements import Layout
from planner.model.names import is_optimizer_state, unwrapped
from planner.model.tensors import Spec

if TYPE_CHECKING:
    from planner.model.rules.rules import Rules

_STATE = re.compile(r"((?:.*?\.)??state\.)(.+)(\.\w+)")


class Follower(NamedTuple):
    """An optimizer's tensor. Its name is `head`, then a name of `parameter`, and then `tail`."""

    parameter: str
    head: str
    tail: str


def state_name(parameter: str, key: str) -> str:
    """Return the name of a parameter's state, for formats that give it none.

    >>> state_name("fc.weight", "exp_avg")
    'optimizer.state.fc.weight.exp_avg'
    """
    return f"optimizer.state.{parameter}.{key}"


def followers(specs: Mapping[str, Spec]) -> dict[str, Follower]:
    """Return the optimizer's tensors that are scalars or have their parameter's shape."""
    likely = (name for name in specs if "state." in name and is_optimizer_state(name))
    if not (states := {name: match for name in likely if (match := _STATE.fullmatch(name))}):
        return {}
    wanted = {unwrapped(match[2]) for match in states.values()}
    exact: dict[str, str] = {}
    ending: dict[str, list[str]] = {}  # the tensors that have such a name after a prefix
    for name in specs.keys() - states.keys():
        if (plain := unwrapped(name)) in wanted:
            exact[plain] = name
        for dot in re.finditer(r"\.", plain):
            if plain[dot.end() :] in wanted:
                ending.setdefault(plain[dot.end() :], []).append(name)
    found = {}
    for name, match in states.items():
        key = unwrapped(match[2])
        choices = [exact[key]] if key in exact else ending.get(key, [])
        # "norm.weight" ends the name of every layer's norm too, but those are the longer names.
        shortest = min((it.count(".") for it in choices), default=0)
        choices = [it for it in choices if it.count(".") == shortest]
        if len(choices) == 1 and specs[name][0] in ((), specs[choices[0]][0]):
            found[name] = Follower(choices[0], match[1], match[3])
    return found


def with_no_rule(states: dict[str, Follower], rules: Rules) -> dict[str, Follower]:
    """Leave out those with a rule of their own: a pattern that their parameter does not fit."""
    return {
        name: state
        for name, state in states.items()
        if (index := rules.find(name)) is None
        or fnmatch.fnmatchcase(state.parameter, rules.patterns[index][0])
    }


def with_followers(
    layouts: Mapping[str, Layout], states: Mapping[str, Follower], specs: Mapping[str, Spec]
) -> dict[str, Layout]:
    """Cut each moment as its parameter is cut, and put each scalar whole on the same ranks."""
    found = dict(layouts)
    made: dict[tuple[int, Spec], Layout] = {}  # equal tensors share one Layout
    for name, state in states.items():
        cut, (shape, dtype) = layouts[state.parameter], specs[name]
        if (key := (id(cut), specs[name])) not in made:
            made[key] = Layout.from_splits(cut.mesh, dtype, cut.dim_splits if shape else (), ())
        found[name] = made[key]
    return {name: found[name] for name in specs}
