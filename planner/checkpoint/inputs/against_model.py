"""The one check of a checkpoint against its model, made before anything is written or loaded."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from placements import Layout
from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.folders.file_notes import missing_numbered
from planner.checkpoint.folders.run_folders import model_folder
from planner.model.agreement import NO_CONFIG, check_model
from planner.model.disagreement import ON_PURPOSE, Disagreement
from planner.model.families import Config, read_config
from planner.model.names import is_optimizer_state
from planner.model.tensors import Spec

if TYPE_CHECKING:
    from planner.checkpoint.chunks.source import Source
    from planner.model.rules.rules import Rules

_FLAT_PARAMETER = re.compile(r"(^|\.)_?flat_param(_[0-9]+)?$")
_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks?)\.([0-9]{1,9})\.")


def check_source(
    path: str,
    source: Source,
    *,
    to: Rules | Mapping[str, Layout] | None = None,
    described_by: Rules | None = None,
    allow_partial: bool,
    config: Config = None,
) -> str:
    """Check an open checkpoint as `check_files` does. `to` is where its tensors will go."""
    rules = [it for it in (described_by, to) if it is not None and not isinstance(it, Mapping)]
    note = check_files(
        path,
        source.specs(),
        source.inputs.paths,
        rules,
        allow_partial=allow_partial,
        from_rules=described_by is not None,
        config=config,
    )
    if note and not source.contents.shapes_recorded:
        note += "; this format records no whole shapes, so a lost last rank would not show"
    return note


def check_files(
    path: str,
    specs: Mapping[str, Spec],
    files: Iterable[str],
    rules: Sequence[Rules],
    *,
    allow_partial: bool,
    from_rules: bool = False,
    config: Config = None,
) -> str:
    """Compare tensors with their files' names, the config beside `path`, and the rules' sizes.

    `config` takes the place of that config. Raise CheckpointError, or return one line on what
    could not be checked, which may be "".
    """
    if not allow_partial and (lacking := missing_numbered(files)):
        # Without one of the ranks, what is left is no part of a model but pieces of its tensors.
        whole = f"give a folder that has them all, or {ON_PURPOSE}"
        advice = "--from must describe all of them" if from_rules else whole
        raise CheckpointError(f"{lacking}; {advice}")
    _check_weights(path, specs, allow_partial)
    config = read_config(model_folder(path) or "." if config is None else config)
    for each in rules:  # rules that were loaded with a config of their own know the model too
        config = config or each.named_sizes.config
    weights = {name: spec for name, spec in specs.items() if not is_optimizer_state(name)}
    try:
        note = check_model(
            weights,
            config,
            allow_partial=allow_partial,
            cuts=lambda: [it.layouts_of_specs(specs, allow_partial=True) for it in rules],
            from_rules=from_rules,
        )
    except Disagreement as error:
        raise CheckpointError(f"{path}: {error}") from None
    for each in rules:
        each.check_sizes(weights, config, allow_partial=allow_partial)
    return note


def _check_weights(path: str, specs: Mapping[str, Spec], allow_partial: bool) -> None:
    """Refuse files that hold no weights, or what a trainer has in place of them."""
    if not specs:
        raise CheckpointError(f"{path} holds no tensors")
    for name, (shape, _) in () if allow_partial else specs.items():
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


def worth_saying(unchecked: str, names: Iterable[str], *, from_rules: bool) -> str:
    """Return what `check_source` left unchecked, or "" if that is nothing to worry about.

    Most checkpoints have no config.json. That matters only if their whole shapes are guessed, or
    if their layers are not numbered from 0 on.
    """
    if unchecked != NO_CONFIG or from_rules:
        return unchecked
    layers = {int(match[1]) for match in map(_LAYER.search, names) if match}
    return "" if len(layers) == max(layers, default=-1) + 1 else unchecked
