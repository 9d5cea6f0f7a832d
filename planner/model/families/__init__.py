"""Say which tensors a model has, from its Hugging Face config.

config.py    reads the config
family.py    `Family`, the answer
shipped.py   gives it for the families that we ship, each a TOML file here that files.py reads
asked.py     gives it for any other, by asking transformers
"""

from __future__ import annotations

import contextlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from placements.errors import brief
from planner.model.families.config import Config, ModelConfig, checked_config, read_config
from planner.model.families.family import Family
from planner.model.families.files import model_types, tables
from planner.model.families.shipped import ShippedFamily, Task
from planner.model.names import HEAD, in_tower, is_embedding, is_training_state, unwrapped
from planner.model.tensors import Spec

__all__ = ["Config", "ModelConfig", "checked_config", "families_of", "family_of", "read_config"]

NO_CONFIG = "there is no config.json"
_TASKS: dict[Task, str] = {
    "wrapped": "ForConditionalGeneration",
    "generation": "ForCausalLM|LMHeadModel",
    "classification": "ForSequenceClassification",
    "base": "(?<!Head)(?<!Heads)Model",
}
_BEFORE_LAYERS = re.compile(r"(|.*?\.)(?:layers|h)\.[0-9]+\.")
# These steer a router by small differences between large numbers, in any family that has them.
_ROUTER_BIASES = ("e_score_correction_bias", "expert_bias", r"ffn\.gate\.bias")


def family_of(config: Config) -> Family:
    """Return the model that a config describes. Its `unknown` says why, if nothing knows it."""
    return next(families_of(config))


def families_of(config: Config, specs: Mapping[str, Spec] | None = None) -> Iterator[Family]:
    """Yield the model of the class that a config names, and then those of its type's other classes.

    For a model that nothing describes, yield what little its tensors, `specs`, show.
    """
    keys = read_config(config)
    file = model_types().get(str(keys.get("model_type")))
    tasks = _shipped_tasks(file, keys) if file else []
    shipped = (ShippedFamily(file, keys, task) for task in tasks) if file else iter(())
    model_type = keys.document.get("model_type")
    # A config that only borrows a shipped family's class may be of a type that transformers knows.
    if tasks and model_type in (keys.get("wrapper_type"), keys["model_type"]):
        yield from shipped
        return
    why = "config.json has no model_type" if keys else NO_CONFIG
    if model_type:
        from planner.model.families.asked import Unbuildable, classes_of

        try:
            first, *others = classes_of(keys.document)
            family = _asked(text := json.dumps(keys.document, default=str), first)
        except Unbuildable as error:
            why = f"config.json's {brief(model_type)} model is not of a known family: {error}"
        else:
            yield family
            for other in others:
                with contextlib.suppress(Unbuildable):
                    yield _asked(text, other)
            return
    yield from shipped
    if not tasks:
        yield _partly_known(file if keys.get("model_type") else "untyped", keys, specs or {}, why)


@lru_cache(maxsize=4)
def _asked(document: str, class_name: str) -> Family:
    from planner.model.families.asked import AskedFamily

    return AskedFamily(json.loads(document), class_name)


def _shipped_tasks(file: str, config: Mapping[str, Any]) -> list[Task]:
    """Return the classes that a family's file describes, the config's first, or [] if not that."""
    tasks = [task for task in _TASKS if task != "wrapped" or "wrapper_type" in config]
    wrapper = tables(file).get("wrapper", {}).get("model_type")
    if "wrapper_type" in config and (wrapper is None or config["wrapper_type"] != wrapper):
        return []
    if not (classes := config.get("architectures")):
        return tasks
    stated = [task for task in tasks if re.search(rf"({_TASKS[task]})\b", str(classes))]
    if "wrapped" in tasks and stated[:1] not in (["wrapped"], ["generation"]):
        return []
    return list(dict.fromkeys([*stated, *tasks])) if stated else []


def _partly_known(
    file: str | None, config: ModelConfig, specs: Mapping[str, Spec], why: str
) -> Family:
    """Return the language model inside a model that is not known, or else only its tie."""
    names = {unwrapped(name): it for name, it in specs.items() if not is_training_state(name)}
    starts = (_BEFORE_LAYERS.match(name) for name in names if not in_tower(name))
    prefixes = Counter(match[1] for match in starts if match)
    prefix = max(prefixes, key=prefixes.__getitem__, default=None)
    head = next((name for name in names if name.endswith(HEAD)), None)
    # An embedding of the config's width shows that this size is that of the layers.
    widths = [shape[1:] for name, (shape, _) in names.items() if is_embedding(name)]
    if file is not None:
        family: Family = ShippedFamily(file, config, "generation", prefix, head)
    elif widths == [(config.get("hidden_size"),)] and "model." in str(prefix):
        family = ShippedFamily("any", config, "base", prefix)
    else:
        family = Family(config)
    family.unknown, family.ties = why, {}
    if config.document.get("tie_word_embeddings") is not False or head is None:
        family.tie_by_usual_names(config, names)
    return family


def kept_wide(config: Config, dtype: np.dtype[Any]) -> Callable[[str], object]:
    """Return a test for the names of the tensors that a model in `dtype` keeps in float32."""
    if dtype.itemsize > 2:
        return lambda name: False
    float32 = family_of(config).float32
    in_this_type = float32["float16"] if dtype == np.float16 else []
    return re.compile("|".join([*_ROUTER_BIASES, *float32["always"], *in_this_type])).search
