"""Choose the names under which rules see a checkpoint: the logical ones, or its own.

Shipped rules are written for logical names. A user's rules may be written for a trainer's, with
their prefix and their stacks, so they get whichever names more of their patterns match.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from planner.model.logical import Model
from planner.model.names import is_adapter, is_training_state
from planner.model.optimizer_state import Follower, followers
from planner.model.pieces import whole_piece
from planner.model.rules.rules import Placing, Rules
from planner.model.tensors import Spec


def named_for(
    placings: Collection[Placing],
    specs: Mapping[str, Spec],
    model: Model,
    *,
    with_optimizer: bool = False,
) -> Model | None:
    """Return the tensors that some rules are to lay out, or None if those are `specs` as they are.

    What is not the model's keeps its own name, if the rules take it, and is otherwise `aside`.
    With `with_optimizer`, an optimizer's tensors are taken wherever their parameters are.
    """
    if not any(_wants_logical(it, specs, model) for it in placings):
        return None
    model.refuse_if_unclear()
    rules = [it for it in placings if isinstance(it, Rules)]

    def are_taken(names: Iterable[str]) -> bool:
        return all(it.find(name) is not None for name in names for it in rules)

    set_aside = set(model.aside)
    found = replace(
        model,
        pieces=dict(model.pieces),
        tensors=dict(model.tensors),
        renamed=dict(model.renamed),
        aside=[],
    )
    # Stored forms are the arrays that some system holds, and say nothing of its optimizer's.
    has_room = with_optimizer and not any(it.has_forms for it in rules)
    following = followers(specs) if has_room and rules else {}
    following = {held: it for held, it in following.items() if it.parameter not in set_aside}
    # A part of an optimizer's state is of no use, so all of it is kept or none.
    keeps_state = are_taken(
        it for it in model.aside if is_training_state(it) and it not in following
    )
    for held in model.aside:
        if keeps_state and held in following:
            _keep_with_parameter(found, held, specs[held], following[held])
            continue
        is_kept = keeps_state if is_training_state(held) else are_taken([held])
        if is_kept:
            found.keep(held, specs[held], held)
        else:
            found.aside.append(held)
    # A system that builds its model from the config has no place for spare layers.
    builds_its_own = any(it.is_shipped and it.has_forms for it in rules)
    for name in filter(model.family.is_spare, model.tensors):
        if builds_its_own or not are_taken([name]):
            del found.tensors[name]
            found.aside.append(name)
    return found


def _keep_with_parameter(model: Model, held: str, spec: Spec, state: Follower) -> None:
    """Name an optimizer's tensor after its parameter's logical one, or take it apart like that."""
    if state.parameter in model.renamed:
        model.keep(held, spec, state.head + model.renamed[state.parameter] + state.tail)
        return
    pieces = []
    for piece in model.pieces[state.parameter]:
        name = state.head + piece.tensor + state.tail
        model.tensors[name] = model.tensors[piece.tensor][0] if spec[0] else (), spec[1]
        pieces.append(piece._replace(tensor=name) if spec[0] else whole_piece(name, ()))
    model.pieces[held] = tuple(dict.fromkeys(pieces))


def _wants_logical(placing: Placing, specs: Mapping[str, Spec], model: Model) -> bool:
    """Tell whether some rules or layouts fit the logical names better than those in `specs`."""
    if not isinstance(placing, Rules):
        names = placing.keys()
        return not names <= specs.keys() and names <= {*model.tensors, *model.aside}
    if placing.is_shipped and placing.has_forms:
        return True
    if is_adapter(specs) or model.rivals or model.obstacles:
        return False
    if placing.is_shipped and not model.family.unknown:
        # A base model's files lack a prefix, and are as good as logical without it.
        lack_prefix = all(name.endswith(f".{held}") for held, name in model.renamed.items())
        return bool(model.pieces) or not lack_prefix
    as_held, as_logical = set(map(placing.find, specs)), set(map(placing.find, model.tensors))
    if None in as_held or None in as_logical:
        return None not in as_logical
    return len(as_logical.union(map(placing.find, model.aside))) > len(as_held)
