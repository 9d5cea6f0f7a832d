"""A model's names, shapes and dtypes from its config alone, as transformers would save it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from placements.errors import brief
from planner.errors import PlanError
from planner.model.families import (
    Expected,
    Family,
    checked_config,
    family_of,
    generates_text,
    is_config,
    model_types,
    read_config,
)
from planner.model.families.formulas import evaluate
from planner.model.rules.scales import Block, block_counts, configured_block
from planner.model.tensors import MAX_TENSORS, Spec, model_specs

_INSTEAD = "give the model's safetensors files, or a JSON of its tensors' shapes"
_Entry = tuple[str, tuple[tuple[int, ...], str]]  # a name, with its shape and dtype


def specs_of(model: Any) -> dict[str, Spec]:
    """Return the tensors of a model, which is a dict as `model_specs` takes, or a config."""
    is_object = not isinstance(model, Mapping) and hasattr(model, "model_type")
    is_path = isinstance(model, str | os.PathLike) and os.path.exists(model)
    if is_path and not os.path.isdir(model) and not os.fspath(model).lower().endswith(".json"):
        raise PlanError(f"{brief(model)} is no config; planner.checkpoint.read_shapes reads it")
    return config_specs(model) if is_object or is_path or is_config(model) else model_specs(model)


def config_specs(source: Any) -> dict[str, Spec]:
    """Return the tensors that a config describes. `source` is as `config=` is for rules.

    >>> sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 4, "vocab_size": 9}
    >>> config_specs({"model_type": "gpt2", "dtype": "float16"} | sizes)["transformer.wte.weight"]
    ((9, 8), dtype('float16'))
    """
    if not (config := read_config(checked_config(source))):
        raise PlanError(f"there is no config.json at {brief(source)}")
    if (family := family_of(config)) is None:
        raise PlanError(
            f"the tensors of the model_type {brief(config.get('model_type'))} are not known from "
            f"a config alone, as those of {', '.join(model_types())} are; {_INSTEAD}"
        )
    classes = config.get("architectures")
    if not generates_text(config):
        raise PlanError(
            f"a config gives the tensors of a model that generates text, and this one is for "
            f"{brief(classes)}; {_INSTEAD}"
        )
    if not family.sizes["layers"]:
        raise PlanError("config.json does not give the number of layers")
    dtype = config.get("dtype") or config.get("torch_dtype") or "float32"
    if "wrapper_type" not in config:
        return model_specs(dict(_language_model(family, config, dtype, "")))
    if config["wrapper_type"] != family.wrapper.get("model_type"):
        raise PlanError(
            f"what a {brief(config['wrapper_type'])} model has around its language model is not "
            f"known from a config alone; {_INSTEAD}"
        )
    text = _language_model(family, config, dtype, family.wrapper["prefix"])
    return model_specs(dict(text) | dict(_tower(family, config, dtype)))


def _language_model(
    family: Family, config: Mapping[str, Any], dtype: str, outer: str
) -> Iterator[_Entry]:
    block, skipped = _quantisation(config)
    for expected in _stored(family):
        name, shape = outer + family.prefix + expected.name, _known_shape(expected)
        if block and _is_linear(family, expected) and not (skipped and skipped.search(name)):
            yield name, (shape, "float8_e4m3fn")
            yield f"{name}_scale_inv", (block_counts(shape, block), "float32")
        else:
            yield name, (shape, family.templates[expected.template].get("dtype", dtype))
    if not family.tied:
        yield outer + family.head().name, (_known_shape(family.head()), dtype)


def _tower(family: Family, config: Mapping[str, Any], dtype: str) -> Iterator[_Entry]:
    if config.get("quantization_config"):
        raise PlanError(f"a config does not say how a vision tower is quantised; {_INSTEAD}")
    tower = Family(family.wrapper["tower"], config.get("vision_config") or {})
    for expected in _stored(tower):
        yield tower.prefix + expected.name, (_known_shape(expected), dtype)
    sizes = tower.sizes | {"text_hidden": family.sizes["hidden"]}
    for name, dims in tower.projector.items():
        yield name, (tuple(evaluate(dim, sizes) or 0 for dim in dims), dtype)


def _stored(family: Family) -> Iterator[Expected]:
    count = family.sizes["layers"] * (len(family.templates) + 3 * (family.sizes["experts"] or 0))
    if count > MAX_TENSORS:
        raise PlanError(f"config.json describes more than {MAX_TENSORS} tensors, the limit")
    return (expected for expected in family.tensors() if not expected.optional)


def _known_shape(expected: Expected) -> tuple[int, ...]:
    if None in expected.shape:
        raise PlanError(
            f"config.json lacks a size of {expected.name!r}: "
            f"{expected.dims[expected.shape.index(None)]} cannot be worked out from it"
        )
    return tuple(length or 0 for length in expected.shape)


def _is_linear(family: Family, expected: Expected) -> bool:
    """Tell whether a tensor is the weight of a layer's nn.Linear, other than a router."""
    return (
        len(expected.dims) == 2
        and "{layer}" in expected.template
        and "norm" not in expected.template
        and expected.dims[0] != "experts"
        and not family.transposed
    )


def _quantisation(config: Mapping[str, Any]) -> tuple[Block | None, re.Pattern[str] | None]:
    """Return the block of FP8 weights, and a pattern for the modules that are left as they are."""
    if not (table := config.get("quantization_config")):
        return None, None
    block = configured_block(config)
    if (
        block is None
        or table.get("quant_method") != "fp8"
        or table.get("activation_scheme", "dynamic") != "dynamic"
        or table.get("fmt", "e4m3") != "e4m3"
    ):
        raise PlanError(
            "of quantised models, a config gives only the tensors of those in e4m3 FP8 with a "
            f"weight_block_size and dynamic activations, and this has {brief(table)}; {_INSTEAD}"
        )
    modules = [*(table.get("modules_to_not_convert") or ()), *(table.get("ignored_layers") or ())]
    names = "|".join(re.escape(str(module)).replace(r"\*", ".*") for module in modules)
    return block, re.compile(rf"(?:^|\.)(?:{names})(?:\.|$)") if modules else None
