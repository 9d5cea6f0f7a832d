"""Read the files of the families that we ship.

A family is one TOML file in this folder:

    model_types        the values of `model_type` that it describes
    like, without      the family that it starts from, and patterns of tensors to take away
    prefix             what stands before every name but the output head's, as in "model."
    embedding          the tensor that a tied head shares, if not embed_tokens.weight
    head               the output head, if not lm_head.weight
    generator          the class that generates text, if it is not the type's name and ForCausalLM
    optional           true if a model need not have any of its tensors
    inputs             other tensors that are used before the first layer
    transposed         true if the layers' weights are [in, out]
    wrapper            the multimodal model around it: its `model_type` and `generator`, the
                       `prefix` that it puts before the names, the file of its `tower`, which has a
                       [projector] too, and `starts`, the other ways in which a name may start
    [defaults]         what transformers assumes for a key that a config leaves out
    [nested_defaults]  the same for the main sizes, which only a `text_config` leaves out
    [sizes]            formulas over the config's keys and earlier sizes
    [layer_sizes]      formulas that may also use `layer`
    [tensors]          each on-disk name's dims, as formulas that say what the dim is made of.
                       `when` is a condition. `optional` marks another way to store the same
                       weights, such as fused. A sub-table's name is put before its keys.
                       `dtype` is for a tensor that does not have the model's.
    [in_memory]        the arrays that transformers makes of other tensors as it loads them. Those
                       in a list are joined by rows, and experts are stacked.
    [cuts]             the formulas of the dims that tensor parallelism cuts, each with the keys
                       of a rule that say where. `auto` cuts every tensor that has such a dim.
"""

from __future__ import annotations

import fnmatch
import re
import tomllib
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

_MERGED = ("defaults", "nested_defaults", "sizes", "layer_sizes", "tensors", "cuts")


@cache
def tables(name: str) -> dict[str, Any]:
    """Return a family's file, merged into that of the family that it is like."""
    own = tomllib.loads((Path(__file__).parent / f"{name}.toml").read_text(encoding="utf-8"))
    base = dict(tables(own["like"])) if "like" in own else {}
    base["tensors"] = {
        template: entry
        for template, entry in base.get("tensors", {}).items()
        if not any(fnmatch.fnmatchcase(template, pattern) for pattern in own.get("without", ()))
    }
    own["tensors"] = dict(_flattened(own.get("tensors", {}), ""))
    return base | own | {key: base.get(key, {}) | own.get(key, {}) for key in _MERGED}


def _flattened(table: dict[str, Any], before: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for key, value in table.items():
        if isinstance(value, dict) and "dims" not in value:
            yield from _flattened(value, f"{before}{key}.")
        else:
            yield before + key, value if isinstance(value, dict) else {"dims": value}


@cache
def model_types() -> dict[str, str]:
    """Return the family of each `model_type` that is known."""
    names = sorted(path.stem for path in Path(__file__).parent.glob("*.toml"))
    return {model_type: name for name in names for model_type in tables(name)["model_types"]}


def type_of_classes(config: Mapping[str, Any]) -> str | None:
    """Return the known `model_type` whose class a config of another type names as its own.

    Engines choose their code by that class, so many a new model borrows one.
    """
    if str(config.get("model_type")) in model_types():
        return None
    known = {f"{it.replace('_', '')}forcausallm": it for it in model_types()}
    classes = config.get("architectures")
    return known.get(str(classes[0]).lower()) if isinstance(classes, list) and classes else None


@cache
def keys_in_formulas(family: str) -> dict[str, bool]:
    """Return the config's keys that a family's file uses, and whether each is a list."""
    own = tables(family)
    formulas = [*own["sizes"].values(), *own["layer_sizes"].values()]
    for entry in own["tensors"].values():
        formulas += [*entry["dims"], entry.get("when", "")]
    text = " ".join(formulas)
    names = set(re.findall(r"[a-z]\w*", text)) - {*own["sizes"], *own["layer_sizes"]}
    names |= {name for name, formula in own["sizes"].items() if name in formula.split()}
    names -= {"and", "or", "not", "in", "layer"}
    return {name: f" in {name}" in text for name in sorted(names)}
