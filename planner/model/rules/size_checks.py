"""Check the sizes that a user or a rules file states against the model's own."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from placements.errors import brief
from placements.ranks import numbers_text
from planner.errors import PlanError, within
from planner.files import check_keys
from planner.model.names import in_tower
from planner.model.rules.rule import alternatives
from planner.model.rules.sizes import Sizes, as_list, setting_text
from planner.model.rules.stages import Stages
from planner.model.tensors import ON_PURPOSE, Spec


def kv_heads_in(specs: Mapping[str, Spec], sizes: Sizes) -> int | None:
    """Return the number of KV heads where only `heads` is known, from the rows of k and of q."""
    if not {"heads", "kv_heads"} <= set(sizes.names) or sizes.find("kv_heads"):
        return None
    if not (heads := sizes.find("heads")):
        return None
    found = set()
    for name, (shape, _) in specs.items():
        if name.endswith(".k_proj.weight") and not in_tower(name):
            query = specs.get(name.replace(".k_proj.", ".q_proj."), ((),))[0]
            if len(shape) == len(query) == 2 and query[0] and shape[1] == query[1]:
                found.add(heads * shape[0] / query[0])
    return int(count) if len(found) == 1 and (count := found.pop()).is_integer() else None


def check_heads(sizes: Sizes, config: Mapping[str, Any]) -> None:
    """Refuse a number of heads that would cut inside the model's. Whole groups of them will do."""
    for name in ("heads", "kv_heads"):
        if (real := sizes.in_config(name, config)) and (given := sizes.find(name)) and real % given:
            raise PlanError(
                f"{name}={given} would cut inside a head, as config.json says {real}; "
                f"give {name}={real}"
            )


def check_exact_heads(sizes: Sizes) -> None:
    """Refuse any number of heads but the config's. Fused parts would be laid out by it."""
    for name in ("heads", "kv_heads"):
        real = sizes.in_config(name, sizes.config) if name in sizes.names else None
        if real and (given := sizes.find(name)) != real:
            raise PlanError(f"{name}={given} is given, and config.json says {real}; give {real}")


def check_layer_count(stages: Stages, names: Iterable[str], config: Mapping[str, Any]) -> None:
    """Refuse stages for more layers than the config has, or than `names` have if any has one."""
    if (stated := stages.stated_layers()) is None:
        return
    held = {layer for name in names if (layer := stages.layer_of(name)) is not None}
    # Layers that predict further tokens come after those that the config counts.
    spare = config.get("num_nextn_predict_layers")
    real = stages.configured_layers(config)
    if real is not None and stated > real + (spare if type(spare) is int else 0):
        raise PlanError(f"{stated} layers are given, and config.json says {real}; give {real}")
    if held and max(held) + 1 < stated:
        raise PlanError(
            f"{stated} layers are given, and the model has only layers {numbers_text(held)}; "
            f"give the model's own number, or {ON_PURPOSE}"
        )


def check_model_type(listed: object, sizes: Sizes) -> None:
    """Refuse a model that some rules are not known to fit, though its names may match them."""
    if listed is None:
        return
    if not isinstance(listed, list) or not all(isinstance(it, str) for it in listed):
        raise PlanError(f"model_types is a list of names in quotes, not {brief(listed)}")
    model_type = sizes.config.get("wrapper_type") or sizes.config.get("model_type")
    if model_type and model_type not in listed:
        raise PlanError(
            f"these rules are known to fit only {', '.join(listed)}, and config.json describes a "
            f"{brief(model_type)} model, which may be held in another way under the same names; "
            "write the model with --hf for the system to load itself, or copy the rules, check "
            "them against that system, and add the model to their model_types"
        )


def check_settings(table: object, sizes: Sizes) -> None:
    """Refuse a config or a run that fails the [checks] table. A setting that is not there passes.

    "args.swiglu" = true                        the rules describe no other value
    "args.num_layers" = { equals = "layers" }   it must agree with a size, or another setting
    """
    if not isinstance(table, dict):
        raise PlanError(f"[checks] must be a table of settings and values, not {brief(table)}")
    for key, value in table.items():
        for entry in alternatives(value):
            with within(f"[checks] {brief(key)}"):
                written = entry if isinstance(entry, dict) else {"is": entry}
                fields = check_keys(written, "the entry", [], ["is", "equals", "when"])
                applies = sizes.holds(fields.get("when", 1))
            if applies and (found := sizes.setting(key.strip())) is not None:
                _check_setting(
                    f"{setting_text(key.strip())} is {brief(found)}", found, fields, sizes
                )


def _check_setting(said: str, found: object, fields: Mapping[str, Any], sizes: Sizes) -> None:
    if "is" in fields and found not in (allowed := as_list(fields["is"])):
        wanted = " or ".join(map(brief, allowed)) or "not set"
        where = f"with `{fields['when']}`, " if "when" in fields else ""
        raise PlanError(
            f"{said}, and {where}these rules describe only models in which it is {wanted}; the "
            "weights would mean something else to the model that the config describes"
        )
    for name in map(str, as_list(fields.get("equals", []))):
        is_size = name in sizes.names
        other = sizes.find(name, 0) if is_size else sizes.setting(name)
        if other is not None and not _agree(found, other):
            theirs = f"the size {name}" if is_size else setting_text(name)
            raise PlanError(
                f"{said}, and {theirs} is {brief(other)}; give the config of the model that was "
                "trained, and no size that contradicts the run"
            )


def _agree(first: object, second: object) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-6)  # one may have been through float32
    return first == second
