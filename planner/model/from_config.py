"""A model's names, shapes and dtypes from its config alone, as transformers would save it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from placements.errors import brief
from placements.regions import Shape
from planner.errors import PlanError
from planner.model.families import ModelConfig, checked_config, family_of, read_config
from planner.model.families.config import is_config
from planner.model.families.family import Expected
from planner.model.names import in_tower
from planner.model.rules.scales import block_counts, configured_block
from planner.model.tensors import Spec, model_specs

_INSTEAD = "give the model's safetensors files, or a JSON of its tensors' shapes"
_EXEMPT = ("modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore")


def as_config(model: Any) -> ModelConfig | None:
    """Return the config that a `model` argument is, or None if it is a dict of tensors."""
    is_object = not isinstance(model, Mapping) and hasattr(model, "model_type")
    is_path = isinstance(model, str | os.PathLike) and os.path.exists(model)
    if is_path and not os.path.isdir(model) and not os.fspath(model).lower().endswith(".json"):
        raise PlanError(f"{brief(model)} is no config; planner.checkpoint.read_shapes reads it")
    return _existing_config(model) if is_object or is_path or is_config(model) else None


def _existing_config(source: Any) -> ModelConfig:
    if not (config := read_config(checked_config(source))):
        raise PlanError(f"there is no config.json at {brief(source)}")
    return config


def config_specs(source: Any) -> dict[str, Spec]:
    """Return the tensors that a config describes. `source` is as `config=` is for rules."""
    config = _existing_config(source)
    if (family := family_of(config)).unknown:
        raise PlanError(f"{family.unknown}; {_INSTEAD}")
    if not any(re.search(r"\.0\.", name) for name in family.tensors) and not family.class_name:
        raise PlanError("config.json does not give the number of layers")
    dtype = config.get("dtype") or config.get("torch_dtype") or "float32"
    quantiser = _Quantiser(config)
    found: dict[str, tuple[Shape, str]] = {}
    for name, expected in family.tensors.items():
        if name not in family.ties and not expected.is_other_form and not family.is_spare(name):
            shape = _known_shape(name, expected)
            if expected.is_linear and quantiser.takes(name):
                found.update(quantiser.tensors(name, shape))
            else:
                found[name] = shape, expected.dtype or dtype
    return model_specs(found)


def _known_shape(name: str, expected: Expected) -> Shape:
    if None in expected.shape:
        raise PlanError(
            f"config.json lacks a size of {name!r}: "
            f"{expected.dims[expected.shape.index(None)]} cannot be worked out from it"
        )
    return expected.shape_or_zeros


class _Quantiser:
    """What a config's quantisation makes of a linear weight. Only e4m3 FP8 is known."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._table = table = config.get("quantization_config") or {}
        self._block = configured_block(config)
        is_table = isinstance(table, Mapping)
        self._is_per_tensor = is_table and table.get("quant_algo") == "FP8"  # as ModelOpt says it
        is_in_blocks = (
            self._block is not None
            and table.get("quant_method") == "fp8"
            and table.get("activation_scheme", "dynamic") == "dynamic"
            and table.get("fmt", "e4m3") == "e4m3"
        )
        if table and not (is_in_blocks or self._is_per_tensor):
            where = table.get("file", "this") if is_table else "this"
            raise PlanError(
                "of quantised models, a config gives only the tensors of those in e4m3 FP8, by "
                f"ModelOpt or with a weight_block_size, and {where} has {brief(table)}; {_INSTEAD}"
            )
        modules = [str(module) for key in _EXEMPT for module in table.get(key) or ()]
        names = "|".join(re.escape(module).replace(r"\*", ".*") for module in modules)
        self._exempt = re.compile(rf"(?:^|\.)(?:{names})(?:\.|$)" if modules else "(?!)")

    def takes(self, name: str) -> bool:
        """Tell whether a linear weight is quantised."""
        if not self._table or self._exempt.search(name):
            return False
        if in_tower(name) and not re.search("vis|audio", self._exempt.pattern):
            raise PlanError(f"the config does not say how its tower is quantised; {_INSTEAD}")
        return not in_tower(name)

    def tensors(self, name: str, shape: Shape) -> Iterator[tuple[str, tuple[Shape, str]]]:
        """Yield a quantised weight and its scales."""
        yield name, (shape, "float8_e4m3fn")
        if self._block is not None:
            block = (*[1] * (len(shape) - 2), *self._block)
            yield f"{name}_scale_inv", (block_counts(shape, block), "float32")
        else:
            yield f"{name}_scale", ((), "float32")
            yield f"{name.removesuffix('weight')}input_scale", ((), "float32")
