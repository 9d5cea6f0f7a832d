"""The rules and the config of a live model: read from arguments or from its modules, and as JSON.

A rank may leave either out, and then takes that of another. So ranks send them to each other.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from placements.errors import brief
from planner.checkpoint.folders.configs import config_at
from planner.checkpoint.storage.files import exists, is_url, one_view, path_text
from planner.errors import PlanError, within
from planner.extras import load
from planner.model.families import ModelConfig, checked_config, read_config
from planner.model.live.messages import document_text
from planner.model.rules.rules import Rules

_DEEPEST_WRAPPER = 8  # how many modules may come before the model, such as DDP's, FSDP's and PEFT's

_Value = TypeVar("_Value")


def first_given(values: Iterable[_Value | None]) -> _Value | None:
    """Return the first value that is neither None nor empty, if there is one."""
    return next(filter(None, values), None)


def config_as_dict(config: Any) -> ModelConfig | None:
    """Return the keys of a config argument, or None if there is none."""
    if not isinstance(config := checked_config(config), str | os.PathLike):
        return None if config is None else read_config(config)
    with one_view():
        read = config_at if is_url(path := path_text(config)) else read_config
        if not exists(path) or not (found := read(path)):
            raise PlanError(f"there is no config.json at {brief(path)}")
    return found


def rules_from(rules: Any, config: Any, what: str) -> Rules | None:
    """Return a rules argument as Rules, which follow the config unless they have their own."""
    if rules is None:
        return None
    with within(what):
        if isinstance(rules, Rules):
            return rules.for_config(read_config(config))
        if isinstance(rules, Mapping):
            return Rules(rules, config=config)
        return Rules.load(rules, config=config)


def rules_for_module(
    rules: Any, config: Any, settings: Mapping[str, Any] | None, what: str
) -> Rules | None:
    """Return a rules argument as Rules that follow the `settings_of` the module they describe."""
    found = rules_from(rules, config, what)
    return None if found is None else found.for_args(settings or {})


def config_of(given: Any) -> ModelConfig | None:
    """Return the config of a model of transformers, or of one in a dict. Others have none."""
    configs = (it for it in _configs(given) if getattr(it, "model_type", None))
    return config_as_dict(next(configs, None))


def settings_of(given: Any) -> dict[str, Any]:
    """Return the settings that a trainer's module has as a dataclass, as Megatron's does."""
    config = next((it for it in _configs(given) if dataclasses.is_dataclass(it)), None)
    if config is None or hasattr(config, "model_type"):
        return {}
    return {
        key: value if isinstance(value, int | float | str) else type(value).__name__
        for key, value in vars(config).items()
        if value is not None
    }


def _configs(given: Any) -> Iterator[Any]:
    """Yield the `config` of each module that was given, and of those that it may wrap."""
    for module in given.values() if isinstance(given, Mapping) else [given]:
        if isinstance(module, load("torch").nn.Module):
            outermost = itertools.islice(module.modules(), _DEEPEST_WRAPPER)
            yield from (vars(it).get("config") for it in outermost)


def rules_text(rules: Any) -> str | None:
    """Return a rules argument as JSON, for the ranks that were given none."""
    if isinstance(rules, Rules):
        return document_text({"made_of": rules.arguments(), "origin": rules.origin})
    return None if rules is None else document_text({"given": rules})


def rules_in(text: str | None) -> Any:
    """Return the argument that `rules_text` was given."""
    table = json.loads(text or "{}")
    if "made_of" not in table:
        return table.get("given")
    rules = Rules(**table["made_of"])
    rules.origin = table["origin"]
    return rules


def config_text(config: ModelConfig | None) -> str | None:
    """Return a config as JSON."""
    return document_text(config.document) if config else None


def config_in(text: str | None) -> ModelConfig | None:
    """Return the config that `config_text` was given."""
    return None if text is None else read_config(json.loads(text))
