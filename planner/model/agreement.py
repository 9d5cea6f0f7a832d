"""Compare the tensors that files hold with those that the model's config says it has."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from placements import Layout
from placements.errors import brief
from placements.ranks import numbers_text
from planner.model.disagreement import OTHER_TOWER, Disagreement, lacking, shape_text
from planner.model.families import Expected, Family, family_of, template_of
from planner.model.names import HEAD, is_adapter
from planner.model.rules.scales import block_counts, configured_block, weight_of
from planner.model.tensors import MAX_TENSORS, Spec
from planner.model.towers import check_tower
from planner.model.usual_names import check_counts, check_embedding, lacks_head, usual_prefix

_IN_LAYER = re.compile(r"(|.*?\.)((?:layers|h)\.[0-9].*)")
_WRAPPER = re.compile(
    r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|base_layer|original_module)\."
)
_NO_WEIGHT = re.compile(r"(bias|inv_freq|_scale|_scale_inv|_cached|_extra_state)$|\.lora_")
NO_CONFIG = "there is no config.json, so nothing shows whether this is a whole model"
_ADAPTER = re.compile(r"\.(lora|ia3)_|^base_model\.model\.|^prompt_embeddings$")
_UNSAID = "config.json lacks some sizes, which were not checked"
_PADDINGS = (8, 16, 32, 64, *range(128, 8193, 128))
_Value = TypeVar("_Value")
Cuts = Callable[[], Sequence[Mapping[str, Layout]]]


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
        return NO_CONFIG
    # An adapter's file has only what was trained, beside the config of the whole model.
    allow_partial = allow_partial or (bool(specs) and all(".lora_" in name for name in specs))
    specs = _unwrapped(specs)

    def cuts_by_plain_name() -> list[Mapping[str, Layout]]:
        return [_unwrapped(layouts) for layouts in cuts()]

    family = family_of(config)
    may_lack_all = allow_partial or is_adapter(specs)
    if family is None:
        layers = config.get("num_hidden_layers") if "model_type" in config else None
        if layers and not may_lack_all and not any(re.search("[0-9]", name) for name in specs):
            raise _none_of_it(config["model_type"], specs)
        note = _check_unknown(specs, config, cuts_by_plain_name, allow_partial, from_rules)
    elif (comparison := _Comparison(family, specs, config, from_rules)).recognised:
        comparison.check_numbers()
        comparison.check_shapes(cuts_by_plain_name)
        if not allow_partial:
            comparison.check_whole()
        note = comparison.note()
    elif not may_lack_all:
        raise _none_of_it(family.name, specs)
    else:
        note = f"the tensors' names are not those of a {family.name} model, so none was checked"
    return "; ".join(filter(None, [note, check_tower(specs, config, allow_partial=allow_partial)]))


def _none_of_it(model_type: str, specs: Mapping[str, Spec]) -> Disagreement:
    held = f"names such as {next(iter(specs))!r}" if specs else "only an optimizer's state"
    return Disagreement(
        f"config.json describes a {model_type} model, and the files have none of its tensors, but "
        f"{held}. If those are another system's names, give its rules with --from; otherwise a "
        "file is probably missing. To take the tensors as they are, add --allow-partial "
        "(allow_partial=True)"
    )


def _unwrapped(named: Mapping[str, _Value]) -> dict[str, _Value]:
    return {_WRAPPER.sub("", name): value for name, value in named.items()}


def _check_unknown(
    specs: Mapping[str, Spec],
    config: Mapping[str, Any],
    cuts: Cuts,
    allow_partial: bool,
    from_rules: bool,
) -> str:
    """Check what the usual names imply of a model whose family is not known."""
    prefix = usual_prefix(specs)
    if not allow_partial:
        check_counts(specs, config, prefix)
    if "model_type" not in config:  # written by hand, with Llama's keys if any
        _Comparison(Family("llama", config), specs, config, from_rules).check_shapes(cuts)
    if check_embedding(specs, config, prefix):
        stack = {n: it for n, it in specs.items() if n.startswith(prefix) and HEAD not in n}
        _Comparison(Family("usual", config), stack, config, from_rules).check_shapes(cuts)
    named = "no model_type"
    if "model_type" in config:
        named = f"the model_type {brief(config['model_type'])}, which is not a known family"
    return f"config.json has {named}, so nothing shows whether this is a whole model"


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
        wrong, turned_integers, upright = [], [], 0
        for name, expected in self._present():
            shape = self._specs[name][0]
            if None in expected.shape:
                self._notes[_UNSAID] = None
            if self._fits(shape, expected):
                upright += "{layer}" in expected.template and len(set(shape)) > 1
                self._check_scales(name)
            elif self._is_packed(name, expected):
                self._notes["the shapes of packed quantised weights were not checked"] = None
                if shape[::-1] == expected.shape:  # EETQ stores them so
                    turned_integers.append((name, expected))
            else:
                wrong.append((name, expected))
        if turned_integers and self._cut_upright(turned_integers, cuts):
            wrong += turned_integers
        if not wrong:
            return
        turned = [it for it in wrong if self._fits(self._specs[it[0]][0][::-1], it[1])]
        if turned == wrong and not upright and not self._cut_upright(turned, cuts):
            self._notes["the linear weights are stored transposed from config.json's order"] = None
            return
        name, expected = wrong[0]
        raise Disagreement(
            f"tensor {name!r} should be {shape_text(expected.shape)} by config.json "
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

    def _is_packed(self, name: str, expected: Expected) -> bool:
        """Tell whether a weight may hold several values in each of its elements.

        Some tools declare that outside config.json, so too few integers are a sign too.
        """
        shape, dtype = self._specs[name]
        declared = self._config.get("quantization_config") or self._config.get("quantization")
        fewer = None in expected.shape or math.prod(shape) < math.prod(filter(None, expected.shape))
        return (dtype.kind in "iu" and bool(declared or fewer)) or f"{name}.absmax" in self._specs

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
        embedding = self._prefix + self._family.embedding
        if self._family.tied and self._head is not None:  # either name of the pair will do
            missing = [name for name in missing if name != embedding]
        if (
            not self._family.tied
            and self._prefix
            and lacks_head(self._specs, self._config, embedding)
        ):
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
        raise lacking(what)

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
        yield from self._absent_stacks()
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

    def _absent_stacks(self) -> Iterable[Expected]:
        """Yield the stacks of experts that a layer lacks, where it has another of them."""
        stacks: dict[str, list[Expected]] = {}
        for expected in self._family.tensors(self._count):
            if expected.optional and len(expected.dims) == 3:
                stacks.setdefault(expected.name.rpartition(".")[0], []).append(expected)
        for module, group in stacks.items():
            if any(it.name in self._held for it in group):
                # A packed stack has a longer name, such as down_proj_blocks.
                held = [n for n in self._held if n.startswith(module) and not _NO_WEIGHT.search(n)]
                yield from (it for it in group if not any(n.startswith(it.name) for n in held))

    def _absent_scales(self) -> list[str]:
        if configured_block(self._config) is None:
            return []
        return [
            f"{name}_scale_inv"
            for name, _ in self._present()
            if self._specs[name][1].name.startswith("float8")
            and not {f"{name}_scale_inv", f"{name}_scale"} & self._specs.keys()
        ]
