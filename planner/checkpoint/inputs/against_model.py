"""Check a checkpoint against its model, before anything is written or loaded."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from placements import Layout
from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.folders.file_notes import missing_numbered
from planner.model.check import Disagreement, findings, judged
from planner.model.families import ModelConfig
from planner.model.logical import Model, logical
from planner.model.names import is_optimizer_state, without_adapters
from planner.model.tensors import ON_PURPOSE, Spec

if TYPE_CHECKING:
    from planner.model.families.family import Family
    from planner.model.rules.rules import Rules

_FLAT_PARAMETER = re.compile(r"(^|\.)_?flat_param(_[0-9]+)?$")
_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks?)\.([0-9]{1,9})\.")


class Checked(NamedTuple):
    """A checkpoint's model, and a sentence on what could not be checked, if anything.

    `doubt` is that sentence if the user should be shown it, and otherwise "".
    """

    model: Model
    unchecked: str = ""
    doubt: str = ""


def check_files(
    path: str,
    specs: Mapping[str, Spec],
    files: Iterable[str],
    config: ModelConfig,
    rules: Sequence[Rules],
    *,
    allow_partial: bool,
    from_rules: bool = False,
    last_resort: Family | None = None,
) -> Checked:
    """Compare tensors with their files' names, the config, and the sizes of some rules.

    `from_rules` says that the whole shapes were worked out from shards, by the first of the rules.
    """
    if not allow_partial and (lacking := missing_numbered(files)):
        # Without one of the ranks, what is left is no part of a model but pieces of its tensors.
        whole = f"give a folder that has them all, or {ON_PURPOSE}"
        advice = "--from must describe all of them" if from_rules else whole
        raise CheckpointError(f"{lacking}; {advice}")
    _check_weights(path, specs, allow_partial)
    for each in rules:  # rules that were loaded with a config of their own know the model too
        config = config or each.named_sizes.config
    plain = {without_adapters(name): spec for name, spec in specs.items()}
    model = logical(plain, config, last_resort=last_resort)

    def cuts() -> list[dict[str, Layout]]:
        found = (each.layouts_of_specs(specs, allow_partial=True) for each in rules)
        names = {held: model.renamed.get(without_adapters(held), held) for held in specs}
        return [{names[held]: it for held, it in layouts.items()} for layouts in found]

    try:
        found = findings(model, config, cuts, from_rules=from_rules)
        unchecked = judged(found, allow_partial=allow_partial)
    except Disagreement as error:
        raise CheckpointError(f"{path}: {error}") from None
    for each in rules:
        each.check_sizes(model.tensors, config, allow_partial=allow_partial)
    if plain.keys() != specs.keys():
        model = logical(specs, config, last_resort=last_resort)
    # Most checkpoints have no config.json. That matters only if their whole shapes are guessed, or
    # if their layers are not numbered from 0 on.
    is_harmless = not (config or from_rules or _skips_layers(specs))
    return Checked(model, unchecked, "" if is_harmless else unchecked)


def _skips_layers(names: Collection[str]) -> bool:
    layers = {int(match[1]) for match in map(_LAYER.search, names) if match}
    return len(layers) != max(layers, default=-1) + 1


def _check_weights(path: str, specs: Mapping[str, Spec], allow_partial: bool) -> None:
    """Refuse files that hold no weights, or what a trainer has in place of them."""
    if not specs:
        raise CheckpointError(f"{path} holds no tensors")
    if allow_partial:
        return
    for name, (shape, _) in specs.items():
        if _FLAT_PARAMETER.search(name) and not is_optimizer_state(name):
            raise CheckpointError(
                f"{tensor_named(name)} in {path} is a flat parameter of FSDP1, which does not say "
                "what weights lie in it; save the model with SHARDED_STATE_DICT, or list them "
                "for --from, in rules with a flat buffer"
            )
        if shape == (0,) and name.endswith(".weight"):
            raise CheckpointError(
                f"{tensor_named(name)} in {path} is an empty placeholder, as ZeRO-3 and FSDP1 "
                "leave when a model is saved without being gathered; give the trainer's own "
                "checkpoint"
            )
