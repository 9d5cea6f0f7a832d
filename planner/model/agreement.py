"""Compare the tensors that files hold with those that the model's config says it has."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from placements import Layout
from placements.errors import brief
from placements.ranks import numbers_text
from planner.errors import PlanError
from planner.model.families import HEAD, Expected, Family, family_of, template_of
from planner.model.scales import block_counts, configured_block, weight_of
from planner.model.shapes import MAX_TENSORS, Spec

ON_PURPOSE = "if a part of the model is what you want, add --allow-partial (allow_partial=True)"
_IN_LAYER = re.compile(r"(|.*?\.)((?:layers|h)\.[0-9].*)")
OTHER_TOWER = re.compile("vision|visual|audio|image|encoder|projector|connector")
_NO_WEIGHT = re.compile(r"(bias|inv_freq|_scale|_scale_inv|_cached|_extra_state)$|\.lora_")
_UNSAID = "config.json lacks some sizes, which were not checked"
_PADDINGS = (8, 16, 32, 64, *range(128, 8193, 128))
Cuts = Callable[[], Sequence[Mapping[str, Layout]]]


class Disagreement(PlanError):
    """The tensors contradict the config."""


def check_model(
    specs: Mapping[str, Spec],
    config: Mapping[str, Any],
    *,
    allow_partial: bool = False,
    cuts: Cuts = list,
    from_rules: bool = False,
) -> str:
    """Raise Disagreement, or return what could not be checked, which is "" if all could.

    `config` is from `read_config`. `cuts` returns the layouts that rules give the tensors, and
    `from_rules` says that the whole shapes were worked out from shards by such rules.
    """
    if not config:
        return "there is no config.json, so nothing shows whether this is a whole model"
    # An adapter's file has only what was trained, beside the config of the whole model.
    allow_partial = allow_partial or any(".lora_" in name for name in specs)
    if (family := family_of(config)) is None:
        if not allow_partial:
            _check_layer_numbers(specs, config)
        if "model_type" not in config:  # written by hand, with Llama's keys if any
            _Comparison(Family("llama", config), specs, config, from_rules).check_shapes(cuts)
        _check_embedding(specs, config)
        return (
            f"config.json has the model_type {brief(config.get('model_type'))}, which is not a "
            "known family, so nothing shows whether this is a whole model"
        )
    comparison = _Comparison(family, specs, config, from_rules)
    if not comparison.recognised:
        return f"the tensors' names are not those of a {family.name} model, so none was checked"
    comparison.check_numbers()
    comparison.check_shapes(cuts)
    if not allow_partial:
        comparison.check_whole()
    return comparison.note()


def _check_layer_numbers(names: Iterable[str], config: Mapping[str, Any]) -> None:
    """Count the layers of an unknown family, where it names them as Llama does."""
    count = config.get("num_hidden_layers")
    matches = (re.match(r"model\.layers\.([0-9]{1,9})\.", name) for name in names)
    held = {int(match[1]) for match in matches if match}
    counted_otherwise = config.get("num_layers", count) != count
    if (
        held
        and type(count) is int
        and not counted_otherwise
        and sum(n < count for n in held) < count
    ):
        raise Disagreement(
            f"config.json says {count} layers, and the files hold layers {numbers_text(held)}; "
            f"a file or a pipeline stage is probably missing; {ON_PURPOSE}"
        )


def _check_embedding(specs: Mapping[str, Spec], config: Mapping[str, Any]) -> None:
    """Refuse an unknown family's embedding if it has a multiple or a fraction of its rows."""
    name, vocab = "model.embed_tokens.weight", config.get("vocab_size")
    shape = specs[name][0] if name in specs else ()
    if len(shape) != 2 or type(vocab) is not int or vocab < 1 or (rows := shape[0]) == vocab:
        return
    if rows % vocab == 0 or 2 * rows <= vocab + 1:
        raise Disagreement(
            f"tensor {name!r} should have {vocab} rows by config.json and is {list(shape)}; "
            "shards and replicas were probably confused, or some ranks' files are missing"
        )


def _prefix(family: Family, names: Iterable[str]) -> str:
    """Return what stands before the family's names: "model.", "" or "language_model.model."."""
    votes: Counter[str] = Counter()
    for name in names:
        if (match := _IN_LAYER.fullmatch(name)) and template_of(match[2])[0] in family.templates:
            votes[match[1]] += 1
    usual = [prefix for prefix in votes if not OTHER_TOWER.search(prefix)]
    return (
        family.prefix if family.prefix in votes or not usual else max(usual, key=votes.__getitem__)
    )


class _Comparison:
    """A family's tensors beside those of the files, whose names here have no prefix."""

    def __init__(
        self, family: Family, specs: Mapping[str, Spec], config: Mapping[str, Any], from_rules: bool
    ) -> None:
        self._family, self._specs, self._config = family, specs, config
        self._from_rules = from_rules
        self._prefix = prefix = _prefix(family, specs)
        self._held = {
            n[len(prefix) :]: template_of(n[len(prefix) :]) for n in specs if n.startswith(prefix)
        }
        self._layers = {layer for _, layer, _ in self._held.values() if layer is not None}
        known = [
            layer for template, layer, _ in self._held.values() if template in family.templates
        ]
        self.recognised = any(layer is not None for layer in known) if self._layers else bool(known)
        self._count = family.sizes["layers"] or max(self._layers, default=-1) + 1
        if (
            self._count * len(family.templates) * (family.sizes.get("experts") or 1)
            > 20 * MAX_TENSORS
        ):
            raise Disagreement(f"config.json describes more than {MAX_TENSORS} tensors, the limit")
        self._head = next((n for n in specs if n == HEAD or n.endswith(f".{HEAD}")), None)
        self._notes: dict[str, None] = {}
        if not family.sizes["layers"]:
            self._notes[_UNSAID] = None

    def note(self) -> str:
        """Return what was left unchecked."""
        return "; ".join(self._notes)

    def check_numbers(self) -> None:
        """Refuse layers and experts that the config has no place for."""
        sizes = self._family.sizes
        spare = sizes.get("spare_layers") or 0
        for name, (template, layer, expert) in self._held.items():
            for what, number, extra in (("layers", layer, spare), ("experts", expert, 0)):
                count = sizes.get(what)
                if count and (number or 0) >= count + extra and template in self._family.templates:
                    raise Disagreement(
                        f"config.json says {count} {what}, and the files have the tensor "
                        f"{self._prefix + name!r}; the config is probably another model's"
                    )

    def _present(self) -> Iterable[tuple[str, Expected]]:
        for expected in self._family.tensors(self._count):
            if expected.name in self._held:
                yield self._prefix + expected.name, expected
        if self._head is not None:
            yield self._head, self._family.head()

    def check_shapes(self, cuts: Cuts) -> None:
        """Refuse the first tensor whose shape is not the config's."""
        wrong, upright = [], 0
        for name, expected in self._present():
            shape = self._specs[name][0]
            if None in expected.shape:
                self._notes[_UNSAID] = None
            if self._fits(shape, expected):
                upright += "{layer}" in expected.template and len(set(shape)) > 1
                self._check_scales(name)
            elif self._is_packed(name):
                self._notes["the shapes of packed quantised weights were not checked"] = None
            else:
                wrong.append((name, expected))
        if not wrong:
            return
        turned = [it for it in wrong if self._fits(self._specs[it[0]][0][::-1], it[1])]
        if turned == wrong and not upright and not self._cut_upright(turned, cuts):
            self._notes["the linear weights are stored transposed from config.json's order"] = None
            return
        name, expected = wrong[0]
        raise Disagreement(
            f"tensor {name!r} should be {_shape_text(expected.shape)} by config.json "
            f"({', '.join(expected.dims)}) and is {list(self._specs[name][0])}; "
            + self._cause(self._specs[name][0], expected)
        )

    def _cut_upright(self, turned: list[tuple[str, Expected]], cuts: Cuts) -> bool:
        """Tell whether rules are written for the config's order of dims, and not the files'.

        Tensor parallelism never cuts the hidden size, and FSDP cuts only dim 0. So rules that cut
        dim 1 where the files have the hidden size take that dim for another.
        """
        telling = [name for name, expected in turned if expected.dims[0] == "hidden"]
        return any(
            not telling or any(layouts[name].dim_splits[1].blocks > 1 for name in telling)
            for layouts in cuts()
        )

    def _fits(self, shape: tuple[int, ...], expected: Expected) -> bool:
        return len(shape) == len(expected.shape) and all(
            length in (found, None) or (dim == "vocab" and self._is_padding(found, length or 0))
            for found, length, dim in zip(shape, expected.shape, expected.dims)
        )

    def _is_padding(self, rows: int, vocab: int) -> bool:
        if self._from_rules and rows % vocab == 0:
            return False  # copies of the embedding, laid end to end
        return any(rows == -(-vocab // multiple) * multiple for multiple in _PADDINGS)

    def _is_packed(self, name: str) -> bool:
        """Tell whether a weight may hold several values in each of its elements."""
        dtype = self._specs[name][1]
        quantised = self._config.get("quantization_config") or self._config.get("quantization")
        return (dtype.kind in "iu" and bool(quantised)) or f"{name}.absmax" in self._specs

    def _check_scales(self, name: str) -> None:
        block, scale = configured_block(self._config), f"{name}_scale_inv"
        weight = self._specs[name][0]
        if block is None or scale not in self._specs or len(weight) != 2:
            return
        if (found := self._specs[scale][0]) != (counts := block_counts(weight, block)):
            raise Disagreement(
                f"tensor {scale!r} should be {list(counts)} by config.json (blocks of "
                f"{list(block)}) and is {list(found)}; it was probably not cut with its weight"
            )

    def _cause(self, shape: tuple[int, ...], expected: Expected) -> str:
        if len(shape) == 2 and self._fits(shape[::-1], expected):
            return (
                "it is stored transposed, as PaddleNLP stores linear weights; such files need "
                "rules of their own, with S(0) and S(1) swapped for those weights"
            )
        size, wanted = math.prod(shape), math.prod(n or m for n, m in zip(expected.shape, shape))
        if self._from_rules:
            guess = (
                "replicas were taken for shards, as when dp=2,tp=2 files are read as tp=4"
                if size > wanted
                else "some ranks' files are missing, or shards were taken for replicas"
                if size < wanted
                else "the shards were joined on the wrong dim"
            )
            return f"--from probably does not describe these files: {guess}"
        if size < wanted:
            return "the file probably holds one rank's shards, or the config is another model's"
        return "the config is probably another model's, or shards were joined wrongly"

    def check_whole(self) -> None:
        """Refuse files that lack a tensor, unless they may hold it in another form."""
        missing = [self._prefix + it.name for it in self._absent()] + self._absent_scales()
        if self._head is None and self._needs_head():
            missing.append(HEAD)
        if not missing:
            return
        what = f"tensor {missing[0]!r} is missing"
        if len(missing) > 1:
            what += f", with {len(missing) - 1} more"
        if not self._layers >= set(range(self._count)):
            what += (
                f": config.json says {self._count} layers, and the files hold layers "
                f"{numbers_text(self._layers) or 'none'}"
            )
        elif missing == [HEAD]:
            what += ", and config.json does not tie it to the embedding"
        else:
            what += f", of the {self._family.name} model that config.json describes"
        raise Disagreement(f"{what}; a file or a pipeline stage is probably missing; {ON_PURPOSE}")

    def _absent(self) -> Iterable[Expected]:
        """Yield the tensors that are missing, and that no tensor under another name stands for."""
        templates = self._family.templates
        seen = {template for template, _, _ in self._held.values()}
        others = [
            name
            for name, (template, _, _) in self._held.items()
            if (template not in templates or templates[template].get("optional"))
            and not _NO_WEIGHT.search(name)
            and not weight_of(name, self._held)
        ]
        modules = {name.rpartition(".")[0] for name in others}
        layers = {self._held[name][1] for name in others} - {None}
        for expected in self._family.tensors(self._count):
            if expected.optional or expected.name in self._held:
                continue
            # q_proj.qweight stands for q_proj.weight, and qkv_proj for a q_proj that no layer has.
            renamed = expected.template not in seen and template_of(expected.name)[1] in layers
            if renamed or expected.name.removesuffix(".weight") in modules:
                self._notes["weights that are fused or packed were not all checked"] = None
            else:
                yield expected

    def _absent_scales(self) -> list[str]:
        if configured_block(self._config) is None:
            return []
        return [
            f"{name}_scale_inv"
            for name, _ in self._present()
            if self._specs[name][1].name.startswith("float8")
            and not {f"{name}_scale_inv", f"{name}_scale"} & self._specs.keys()
        ]

    def _needs_head(self) -> bool:
        """A base model has no head, and a classifier has its own beside the prefix."""
        classes = self._config.get("architectures")
        generates = not classes or re.search("CausalLM|LMHead|Generation", str(classes))
        other_head = any(not name.startswith(self._prefix) for name in self._specs)
        return bool(generates and self._prefix and not self._family.tied and not other_head)


def _shape_text(shape: tuple[int | None, ...]) -> str:
    return f"[{', '.join('any' if length is None else str(length) for length in shape)}]"
