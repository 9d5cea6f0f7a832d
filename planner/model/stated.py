"""Check the sizes that a user or a rules file states against the model's own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from placements.ranks import numbers_text
from planner.errors import PlanError
from planner.model.disagreement import ON_PURPOSE, OTHER_TOWER
from planner.model.shapes import Spec
from planner.model.sizes import Sizes
from planner.model.stages import Stages


def kv_heads_in(specs: Mapping[str, Spec], sizes: Sizes) -> int | None:
    """Return the number of KV heads where only `heads` is known, from the rows of k and of q."""
    if not {"heads", "kv_heads"} <= set(sizes.names) or sizes.find("kv_heads"):
        return None
    heads, found = sizes.find("heads"), set()
    for name, (shape, _) in specs.items() if heads else ():
        if name.endswith(".k_proj.weight") and not OTHER_TOWER.search(name):
            query = specs.get(name.replace(".k_proj.", ".q_proj."), ((),))[0]
            if heads and len(shape) == len(query) == 2 and query[0] and shape[1] == query[1]:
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
