"""Which tensors a model has, and their whole shapes, from its Hugging Face config.

A family is one TOML file in this folder:

    model_types        the values of `model_type` that it describes
    like, without      the family that it starts from, and patterns of tensors to take away
    prefix             what stands before every name but the output head's, as in "model."
    embedding          the tensor that a tied head shares, if not embed_tokens.weight
    inputs             other tensors that are used before the first layer
    transposed         true if the layers' weights are [in, out]
    wrapper            the multimodal model around it: its `model_type`, the `prefix` that it puts
                       before the names, and the file of its `tower`, which has a [projector] too
    [defaults]         what transformers assumes for a key that a config leaves out
    [nested_defaults]  the same for the main sizes, which only a `text_config` leaves out
    [sizes]            formulas over the config's keys and earlier sizes
    [layer_sizes]      formulas that may also use `layer`
    [tensors]          each on-disk name's dims, as formulas that say what the dim is made of.
                       `when` is a condition. `optional` marks another way to store the same
                       weights, such as fused. A sub-table's name is put before its keys.
                       `dtype` is for a tensor that does not have the model's.
    [cuts]             the formulas of the dims that tensor parallelism cuts, each with the keys
                       of a rule that say where. `auto` cuts every tensor that has such a dim.
"""

from __future__ import annotations

import fnmatch
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from placements.errors import brief
from planner.errors import PlanError
from planner.files import check_local, parse_document, read_text
from planner.model.families.config_keys import check_config, keys_in_formulas
from planner.model.families.formulas import evaluate
from planner.model.names import HEAD

Config = Mapping[str, Any] | str | os.PathLike[str] | None
_TABLES = ("defaults", "nested_defaults", "sizes", "layer_sizes", "tensors", "cuts")
_MAX_CONFIG_BYTES = 2**20


class Expected(NamedTuple):
    """A tensor of a model. A length is None where the config does not give it."""

    name: str
    template: str  # the name with {layer} and {expert} in place of numbers
    dims: tuple[str, ...]
    shape: tuple[int | None, ...]
    optional: bool


@cache
def _tables(name: str) -> dict[str, Any]:
    """Return a family's file, merged into that of the family that it is like."""
    own = tomllib.loads((Path(__file__).parent / f"{name}.toml").read_text(encoding="utf-8"))
    base = dict(_tables(own["like"])) if "like" in own else {}
    base["tensors"] = {
        template: entry
        for template, entry in base.get("tensors", {}).items()
        if not any(fnmatch.fnmatchcase(template, pattern) for pattern in own.get("without", ()))
    }
    own["tensors"] = dict(_flattened(own.get("tensors", {}), ""))
    return base | own | {key: base.get(key, {}) | own.get(key, {}) for key in _TABLES}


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
    return {model_type: name for name in names for model_type in _tables(name)["model_types"]}


def checked_config(config: Any) -> Config:
    """Return a config argument as a dict, a path or None. A transformers config becomes a dict."""
    if callable(getattr(config, "to_dict", None)):
        config = config.to_dict()
    if not isinstance(config, Mapping | str | os.PathLike | None):
        raise PlanError(
            f"config must be a dict, a transformers config or a path, not {brief(config)}"
        )
    return config


def is_config(document: object) -> bool:
    """Tell a model's config from a table of its tensors."""
    return isinstance(document, Mapping) and isinstance(document.get("model_type"), str)


def config_document(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return a config as its file has it."""
    where = f"model config {os.fspath(path)}"
    text = read_text(path, "model config")
    if where.lower().endswith(".json") and not text.lstrip().startswith("{"):
        start = f"it starts with {brief(text.strip()[:30])}" if text.strip() else "it is empty"
        raise PlanError(f"{where} is not a JSON object: {start}")
    document: dict[str, Any] = parse_document(text, where)
    return document


def _config_at(path: str | os.PathLike[str]) -> tuple[Mapping[str, Any], str]:
    """Return the config that a path leads to, or {}, and the file that has it."""
    check_local(path)
    beside = os.path.join(path if os.path.isdir(path) else os.path.dirname(path), "config.json")
    is_json = os.fspath(path).lower().endswith(".json")
    if not os.path.exists(path) and (is_json or not os.path.lexists(beside)):
        raise PlanError(f"there is no config, model or folder at {os.fspath(path)}")
    is_small = is_json and os.path.isfile(path) and os.path.getsize(path) <= _MAX_CONFIG_BYTES
    if is_small and is_config(document := config_document(path)):
        return document, os.fspath(path)
    return config_document(beside) if os.path.lexists(beside) else {}, beside


@cache
def _keys_of(family: str | None) -> dict[str, bool]:
    return {} if family is None else keys_in_formulas(_tables(family))


def read_config(config: Config) -> dict[str, Any]:
    """Return the language model's keys, with its family's defaults, or {} if there is no config.

    A path is that of a config, of the model's folder, or of any file beside its config.json.
    """
    found: Any = config
    where = "the config"
    if isinstance(config, str | os.PathLike):
        found, where = _config_at(config)
    if not isinstance(found, Mapping):
        return {}
    inner = found.get("text_config")  # where multimodal models keep their language model's
    keys = {**found, **inner} if isinstance(inner, Mapping) else dict(found)
    if isinstance(inner, Mapping):  # the wrapper is the class that was saved, and has the head
        keys["architectures"] = found.get("architectures")
        keys["wrapper_type"] = found.get("model_type")
        for key in ("dtype", "torch_dtype"):
            keys[key] = found.get(key) or inner.get(key)
        if found.get("tie_word_embeddings") is True:
            keys["tie_word_embeddings"] = True
    name = model_types().get(str(keys.get("model_type")))
    check_config(found, {}, where)
    check_config(inner if isinstance(inner, Mapping) else found, _keys_of(name), where)
    if isinstance(tower := found.get("vision_config"), Mapping):
        check_config(tower, {}, f"vision_config in {where}")
    if name is None:
        return keys
    tables = _tables(name)
    nested = tables["nested_defaults"] if isinstance(inner, Mapping) else {}
    if isinstance(inner, Mapping):  # a wrapper's own hidden_size is not its language model's
        keys = {key: value for key, value in keys.items() if key in inner or key not in nested}
    return {**nested, **tables["defaults"], **keys}


def family_of(config: Mapping[str, Any]) -> Family | None:
    """Return the family of a config from `read_config`, or None if it is not known."""
    name = model_types().get(str(config.get("model_type")))
    return None if name is None else Family(name, config)


class Family:
    """One model of a known family.

    >>> family = family_of(read_config({"model_type": "gpt2", "n_embd": 8, "n_layer": 1}))
    >>> family.shapes()["transformer.h.0.mlp.c_fc.weight"]
    (8, 32)
    """

    def __init__(self, name: str, config: Mapping[str, Any]) -> None:
        self.name, self._tables = name, _tables(name)
        self.prefix: str = self._tables["prefix"]
        self.embedding: str = self._tables.get("embedding", "embed_tokens.weight")
        self.templates: Mapping[str, Any] = self._tables["tensors"]
        self.formulas: Mapping[str, str] = self._tables["sizes"]
        self.cuts: Mapping[str, Mapping[str, Any]] = self._tables["cuts"]
        self.inputs: list[str] = self._tables.get("inputs", [])
        self.transposed: bool = self._tables.get("transposed", False)
        self.wrapper: Mapping[str, str] = self._tables.get("wrapper", {})
        self.default_sizes: Mapping[str, int] = self._tables["nested_defaults"]
        self.projector: Mapping[str, list[str]] = self._tables.get("projector", {})
        config = {**self._tables["defaults"], **config}
        # A key that is null, such as q_lora_rank, switches its feature off.
        self.sizes = {key: 0 if value is None else value for key, value in config.items()}
        self.sizes |= {"experts": 0, "spare_layers": 0}  # unless the family has them
        for size, formula in self._tables["sizes"].items():
            self.sizes[size] = evaluate(formula, self.sizes)
        self.tied = bool(config.get("tie_word_embeddings"))

    def tensors(self, layers: int | None = None) -> Iterator[Expected]:
        """Yield the tensors under `prefix`, by their names without it: all but the output head."""
        yield from self._of_layer(None)
        for layer in range(self.sizes["layers"] or 0 if layers is None else layers):
            yield from self._of_layer(layer)

    def spare_tensors(self) -> Iterator[Expected]:
        """Yield the tensors of the layers after the last, which a checkpoint may have."""
        if layers := self.sizes["layers"]:
            for layer in range(layers, layers + (self.sizes["spare_layers"] or 0)):
                yield from self._of_layer(layer)

    def config_keys(self, size: str) -> list[str]:
        """Return the keys to try for a size whose formula is a choice, as in "a or b"."""
        names = self.formulas[size].split(" or ")
        return [k for n in names for k in (self.config_keys(n) if n in self.formulas else [n])]

    def head(self) -> Expected:
        """Return the output head, which a model with tied embeddings need not store."""
        shape = (self.sizes["vocab"] or None, self.sizes["hidden"] or None)
        return Expected(HEAD, HEAD, ("vocab", "hidden"), shape, self.tied)

    def shapes(self) -> dict[str, tuple[int | None, ...]]:
        """Return {name: whole shape} as transformers saves the causal language model."""
        found = {self.prefix + it.name: it.shape for it in self.tensors() if not it.optional}
        return found if self.tied else found | {HEAD: self.head().shape}

    def _of_layer(self, layer: int | None) -> Iterator[Expected]:
        sizes = self.sizes | {"layer": layer}
        for size, formula in self._tables["layer_sizes"].items():
            sizes[size] = evaluate(formula, sizes)
        for template, entry in self.templates.items():
            in_layer = "{layer}" in template
            if in_layer == (layer is None) or not evaluate(entry.get("when", "1"), sizes):
                continue
            dims, optional = tuple(entry["dims"]), entry.get("optional", False)
            shape = tuple(evaluate(dim, sizes) or None for dim in dims)
            for expert in range(sizes["experts"] or 0 if "{expert}" in template else 1):
                name = template.format(layer=layer, expert=expert)
                yield Expected(name, template, dims, shape, optional)


_NUMBERED = re.compile(r"(?:layers|h)\.([0-9]{1,9})\.(?:.*experts\.([0-9]{1,9})\.)?")


def template_of(name: str) -> tuple[str, int | None, int | None]:
    """Return the template, the layer and the expert of a name that has no prefix.

    >>> template_of("layers.3.mlp.experts.7.up_proj.weight")
    ('layers.{layer}.mlp.experts.{expert}.up_proj.weight', 3, 7)
    """
    if not (match := _NUMBERED.match(name)):
        return name, None, None
    if match[2]:
        name = name[: match.start(2)] + "{expert}" + name[match.end(2) :]
    name = name[: match.start(1)] + "{layer}" + name[match.end(1) :]
    return name, int(match[1]), int(match[2]) if match[2] else None


def generates_text(config: Mapping[str, Any]) -> bool:
    """Tell whether a config is of a model with a head for tokens. One that names no class is."""
    classes = config.get("architectures")
    return not classes or re.search("CausalLM|LMHead|Generation", str(classes)) is not None
