"""The one check of a checkpoint against its model, made before anything is written or loaded."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from placements import Layout
from planner.checkpoint.errors import CheckpointError
from planner.checkpoint.input_files import model_folder
from planner.checkpoint.pieces import missing_numbered
from planner.errors import PlanError
from planner.model.agreement import check_model
from planner.model.disagreement import ON_PURPOSE, Disagreement
from planner.model.families import Config, read_config
from planner.model.shapes import Spec

if TYPE_CHECKING:
    from planner.checkpoint.source import Source
    from planner.model.rules import Rules


_OPTIMIZER = re.compile(r"(^|\.)(optim|optimizers?|opt_state|exp_avg|exp_avg_sq)(\.|$)")


def is_optimizer_state(name: str) -> bool:
    """Tell whether a tensor is an optimizer's, whose name may hold that of its weight."""
    return bool(_OPTIMIZER.search(name))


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
    unreadable = ""
    try:
        config = read_config(model_folder(path) or "." if config is None else config)
    except PlanError as error:
        config, unreadable = {}, f"nothing was checked against the model: {error}"
    # Rules that were loaded with a config of their own know the model too.
    for each in () if unreadable else rules:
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
    return unreadable or note
