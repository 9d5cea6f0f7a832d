"""The one check of a model against its config: `findings`, which `judged` raises or notes."""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from placements import Layout
from placements.ranks import numbers_text
from planner.errors import PlanError
from planner.model.casts import is_quantised
from planner.model.families.family import Expected, Shape
from planner.model.logical import Model
from planner.model.names import HEAD, in_tower, is_adapter, is_embedding
from planner.model.rules.documents import shipped_names
from planner.model.rules.scales import block_counts, configured_block, weight_of
from planner.model.tensors import ON_PURPOSE

_NO_WEIGHT = re.compile(r"(bias|inv_freq|_scale|_scale_inv|_cached|_extra_state)$|\.lora_")
_NUMBER = re.compile(r"(?<=\.)[0-9]{1,9}(?=\.)")
_PADDINGS = (8, 16, 32, 64, *range(128, 8193, 128))
_EXPERT_KEYS = ("num_local_experts", "n_routed_experts", "num_experts")
_GIVE_RULES = "give --from with rules that say so"

# Returns the layouts that each of some rules give the logical tensors.
Cuts = Callable[[], Sequence[Mapping[str, Layout]]]


class Kind(enum.Enum):
    """What a finding means for the model."""

    WRONG = "it contradicts its config"
    MISSING = "it is only a part of a model, which --allow-partial accepts"
    UNLOADABLE = "it may be whole, but not in a form that transformers loads"
    UNCHECKED = "nothing shows whether it is whole"


class Finding(NamedTuple):
    """`text` is the error, if the finding is one. `note` is what is said of it otherwise."""

    kind: Kind
    text: str = ""
    note: str = ""


class Disagreement(PlanError):
    """The tensors contradict the config."""


def judged(findings: Iterable[Finding], *, allow_partial: bool, to_load: bool = False) -> str:
    """Raise Disagreement, or return what could not be checked, which is "" if all could.

    `to_load` asks for a model that transformers loads as it is.
    """
    notes: dict[str, None] = {}
    for kind, text, note in findings:
        if kind is Kind.MISSING and to_load:
            raise Disagreement(
                f"transformers would load this model without some weights: {text}; --hf writes "
                "only whole models, so for a part use --merge --allow-partial"
            )
        if kind is Kind.MISSING and not allow_partial:
            raise Disagreement(f"{text}; {ON_PURPOSE}")
        if kind is Kind.WRONG or (kind is Kind.UNLOADABLE and to_load):
            raise Disagreement(text)
        notes[note] = None
    return "; ".join(filter(None, notes))


def findings(
    model: Model, config: Mapping[str, Any], cuts: Cuts = list, *, from_rules: bool = False
) -> Iterator[Finding]:
    """Compare a model with its family. `from_rules` says that its shapes came from shards."""
    family = model.family
    yield from (Finding(Kind.WRONG, text) for text in model.misshapen if config)
    if family.unknown:
        yield from _by_usual_names(model, config)
    if not family.unknown and family.tensors.keys().isdisjoint(model.tensors):
        yield _none_of_it(model)
    elif config:
        yield from _beyond_the_last(model)
        yield from _Shapes(model, config, from_rules).findings(cuts)
        # An adapter's file has only what was trained, beside the config of the whole model.
        if model.untraced:
            note = "some tensors are computed as they are saved, so their presence was not checked"
            yield Finding(Kind.UNLOADABLE, model.untraced[0], note)
        elif not all(".lora_" in name for name in model.tensors):
            yield from _missing(model, config)
        yield from _unloadable(model, config)
    if family.unknown:
        note = f"{family.unknown}, so nothing shows whether this is a whole model"
        yield Finding(Kind.UNCHECKED, note=note)


def _lacking(what: str) -> Finding:
    return Finding(Kind.MISSING, f"{what}; a file or a pipeline stage is probably missing")


def _none_of_it(model: Model) -> Finding:
    name, example = model.family.name, next(iter(model.renamed), None)
    note = f"the tensors' names are not those of a {name} model, so none was checked"
    text = (
        f"config.json describes a {name} model, and the files have none of its tensors, but "
        + (f"names such as {example!r}" if example else "only an optimizer's state")
        + ". If those are another system's names, give its rules with --from (we ship "
        f"{', '.join(shipped_names())}); otherwise a file is probably missing"
    )
    return Finding(Kind.UNLOADABLE if is_adapter(model.renamed) else Kind.MISSING, text, note)


def _numbers(names: Iterable[str]) -> dict[str, set[int]]:
    """Return the numbers that follow each stem, in which earlier numbers are written as N.

    >>> _numbers(["h.0.experts.2.w", "h.1.experts.5.w"])
    {'h.': {0, 1}, 'h.N.experts.': {2, 5}}
    """
    found: dict[str, set[int]] = {}
    for name in names:
        parts = _NUMBER.split(name)
        for at, number in enumerate(_NUMBER.findall(name), 1):
            found.setdefault("N".join(parts[:at]), set()).add(int(number))
    return found


def _counted(stem: str, numbers: Iterable[int]) -> tuple[str, str]:
    """Return words such as "4 layers", and the noun alone."""
    noun = "experts" if stem.endswith("experts.") else "layers"
    return f"{len(list(numbers))} {noun}{' in its tower' if in_tower(stem) else ''}", noun


def _built_numbers(model: Model) -> dict[str, set[int]]:
    family = model.family
    return _numbers(name for name in family.tensors if not family.is_spare(name))


def _beyond_the_last(model: Model) -> Iterator[Finding]:
    """Find layers and experts that the config has no place for."""
    family = model.family
    extra = [name for name in model.tensors if name not in family.tensors]
    extra = [name for name in extra if not _NO_WEIGHT.search(name) and not family.is_spare(name)]
    if extra:
        built, kinds = _built_numbers(model), {_NUMBER.sub("N", name) for name in family.tensors}
        for name in (name for name in extra if _NUMBER.sub("N", name) in kinds):
            for stem, (number,) in _numbers([name]).items():
                if stem in built and number > max(built[stem]):
                    yield Finding(
                        Kind.WRONG,
                        f"config.json says {_counted(stem, built[stem])[0]}, and the files have "
                        f"the tensor {name!r}; the config is probably another model's",
                    )


class _Shapes:
    """Compares the shape of each tensor that is there with the config's."""

    def __init__(self, model: Model, config: Mapping[str, Any], from_rules: bool) -> None:
        self._specs, self._expected = model.tensors, model.family.tensors
        self._config, self._from_rules = config, from_rules

    def findings(self, cuts: Cuts) -> Iterator[Finding]:
        """Yield what is odd, and then the first shape that is wrong."""
        wrong, turned_integers, upright = [], [], 0
        for name, (shape, _) in self._specs.items():
            if (expected := self._expected.get(name)) is None:
                continue
            if None in expected.shape:
                yield Finding(
                    Kind.UNCHECKED, note="config.json lacks some sizes, which were not checked"
                )
            if self._fits(shape, expected):
                upright += len(set(shape)) > 1 and bool(_NUMBER.search(name))
                yield from self._of_fitting(name, shape, expected)
            elif self._is_packed(name, expected):
                note = "the shapes of packed quantised weights were not checked"
                yield Finding(Kind.UNCHECKED, note=note)
                if shape[::-1] == expected.shape:  # EETQ stores them so
                    turned_integers.append(name)
            else:
                wrong.append(name)
        if turned_integers and self._cut_upright(turned_integers, cuts):
            wrong += turned_integers
        if not wrong:
            return
        is_turned = all(self._fits(self._specs[it][0][::-1], self._expected[it]) for it in wrong)
        if is_turned and not upright and not self._cut_upright(wrong, cuts):
            note = "the linear weights are stored transposed from config.json's order"
            yield Finding(Kind.UNLOADABLE, f"{note}, which transformers needs; {_GIVE_RULES}", note)
        else:
            yield Finding(Kind.WRONG, f"{self._mismatch(wrong[0])}; {self._cause(wrong[0])}")

    def _of_fitting(self, name: str, shape: Shape, expected: Expected) -> Iterator[Finding]:
        if shape != expected.shape and not self._fits(shape, expected._replace(dims=())):
            yield Finding(
                Kind.UNLOADABLE,
                f"{self._mismatch(name)}: it is padded, or another model's; give the right "
                "--config, or cut the rows off with --trim-vocab",
            )
        scale, block = f"{name}_scale_inv", configured_block(self._config)
        if block and scale in self._specs and len(shape) == 2:
            found, counts = self._specs[scale][0], block_counts(shape, block)
            if found != counts:
                yield Finding(
                    Kind.WRONG,
                    f"tensor {scale!r} should be {list(counts)} by config.json (blocks of "
                    f"{list(block)}) and is {list(found)}; it was probably not cut with its weight",
                )

    def _cut_upright(self, turned: list[str], cuts: Cuts) -> bool:
        """Tell whether rules are written for the config's order of dims, and not the files'.

        Tensor parallelism never cuts the hidden size, and FSDP cuts only dim 0. So rules that cut
        dim 1 where the files have the hidden size take that dim for another.
        """
        hidden = self._config.get("hidden_size")
        telling = [
            name
            for name in turned
            if (it := self._expected[name]).dims[:1] == ("hidden",)
            or (not it.dims and it.shape[0] == hidden)
        ]
        return any(
            not telling or any(layouts[name].dim_splits[1].blocks > 1 for name in telling)
            for layouts in cuts()
        )

    def _fits(self, shape: Shape, expected: Expected) -> bool:
        if shape == expected.shape:
            return True
        if len(shape) != len(expected.shape):
            return False
        if expected.dims[:1] == ("vocab",) and self._is_padding(shape[0], expected.shape[0] or 0):
            shape = (expected.shape[0] or 0, *shape[1:])
        return all(length in (found, None) for found, length in zip(shape, expected.shape))

    def _is_padding(self, rows: int, vocab: int) -> bool:
        if not vocab or (self._from_rules and rows % vocab == 0):
            return False  # the second is copies of the embedding, laid end to end
        return any(rows == -(-vocab // multiple) * multiple for multiple in _PADDINGS)

    def _is_packed(self, name: str, expected: Expected) -> bool:
        """Tell whether a weight may hold several values in each of its elements.

        Some tools declare that outside config.json, so too few integers are a sign too.
        """
        shape, dtype = self._specs[name]
        fewer = None in expected.shape or math.prod(shape) < math.prod(filter(None, expected.shape))
        is_integer = dtype.kind in "iu" and not expected.dtype.startswith(("int", "uint"))
        declared = bool(_quantisation(self._config))
        return (is_integer and (declared or fewer)) or f"{name}.absmax" in self._specs

    def _mismatch(self, name: str) -> str:
        expected = self._expected[name]
        lengths = ", ".join("any" if length is None else str(length) for length in expected.shape)
        made_of = f" ({', '.join(expected.dims)})" if expected.dims else ""
        found = list(self._specs[name][0])
        return f"tensor {name!r} should be [{lengths}] by config.json{made_of} and is {found}"

    def _cause(self, name: str) -> str:
        shape, expected = self._specs[name][0], self._expected[name]
        if expected.dims[:1] == ("num_labels",) and shape[1:] == expected.shape[1:]:
            return f'if it has {shape[0]} labels, say so with "num_labels" or "id2label" there'
        if len(shape) == 2 and self._fits(shape[::-1], expected):
            return (
                "it is stored transposed, as PaddleNLP stores linear weights; such files need "
                "rules of their own, with S(0) and S(1) swapped for those weights"
            )
        size, wanted = math.prod(shape), math.prod(n or m for n, m in zip(expected.shape, shape))
        if not self._from_rules:
            if size < wanted:
                return "the file probably holds one rank's shards, or the config is another model's"
            return "the config is probably another model's, or shards were joined wrongly"
        if size > wanted:
            guess = "replicas were taken for shards, as when dp=2,tp=2 files are read as tp=4"
        elif size < wanted:
            guess = "some ranks' files are missing, or shards were taken for replicas"
        else:
            guess = "the shards were joined on the wrong dim"
        return f"--from probably does not describe these files: {guess}"


def _quantisation(config: Mapping[str, Any]) -> Any:
    return config.get("quantization_config") or config.get("quantization")


def _missing(model: Model, config: Mapping[str, Any]) -> Iterator[Finding]:
    """Find the tensors that are not there, and that no tensor under another name stands for."""
    family, specs = model.family, model.tensors
    absent = [name for name in model.absent() if not (family.unknown and name.endswith(HEAD))]
    others = [
        name
        for name in (specs if absent else ())
        if (name not in family.tensors or family.tensors[name].is_optional)
        and not (_NO_WEIGHT.search(name) or weight_of(name, specs) or family.is_spare(name))
    ]
    # q_proj.qweight stands for q_proj.weight, and down_proj_blocks for down_proj.
    packed = {f"{name.rpartition('.')[0]}.weight" for name in others}
    packed |= {name.rpartition("_")[0] for name in others}
    # qkv_proj stands for a q_proj beside it, if no layer has one of those.
    fused = {".".join(name.split(".")[:-2]) for name in others if _NUMBER.search(name)}
    kinds = {_NUMBER.sub("N", name) for name in specs} if others else set()
    missing, note = [], "weights that are fused or packed were not all checked"
    for name in absent:
        if name in packed and _quantisation(config):
            yield Finding(Kind.UNCHECKED, note=note)
        elif name in packed or (
            _NUMBER.sub("N", name) not in kinds and any(name.startswith(f"{it}.") for it in fused)
        ):
            text = f"transformers would load this model without {name!r}; if it is fused or packed"
            yield Finding(Kind.UNLOADABLE, f"{text}, {_GIVE_RULES}", note)
        else:
            missing.append(name)
    if configured_block(config):
        missing += [
            f"{name}_scale_inv"
            for name, (_, dtype) in specs.items()
            if name in family.tensors
            and dtype.name.startswith("float8")
            and not {f"{name}_scale_inv", f"{name}_scale"} & specs.keys()
        ]
    if missing:
        yield _lacking(_missing_text(model, missing))


def _missing_text(model: Model, missing: list[str]) -> str:
    what = f"tensor {missing[0]!r} is missing"
    if len(missing) > 1:
        what += f", with {len(missing) - 1} more"
    built, held = _built_numbers(model), _numbers(model.tensors)
    for stem in _numbers(missing):
        if not held.get(stem, set()) >= built.get(stem, set()):
            count, noun = _counted(stem, built[stem])
            numbers = numbers_text(held.get(stem, ())) or "none"
            return f"{what}: config.json says {count}, and the files hold {noun} {numbers}"
    if len(missing) == 1 and missing[0].endswith(HEAD):
        return f"{what}, and config.json does not tie it to the embedding"
    return (
        f"{what}, of the {model.family.class_name or model.family.name} that config.json describes"
    )


def _unloadable(model: Model, config: Mapping[str, Any]) -> Iterator[Finding]:
    """Find what else would make transformers fail, or load other values than were meant."""
    specs, family = model.tensors, model.family
    if not model.is_stated_class:
        yield Finding(
            Kind.UNLOADABLE,
            f"the tensors are those of {family.class_name or 'another class'}, and config.json "
            f'has "architectures": {config["architectures"]}; correct that',
        )
    quantised = [
        name
        for name, (_, dtype) in specs.items()
        if is_quantised(dtype) and not (name in family.tensors and family.tensors[name].dtype)
    ]
    if _quantisation(config) and not quantised:
        yield Finding(
            Kind.UNLOADABLE,
            "the config says that the weights are quantised, and none is; remove its "
            "quantization_config, or any hf_quant_config.json beside it",
        )
    if not _quantisation(config) and (name := next(filter(family.tensors.get, quantised), None)):
        yield Finding(
            Kind.UNLOADABLE,
            f"tensor {name!r} is {specs[name][1]}, and the config has no quantization_config, so "
            "transformers would load it without its scales",
        )


def _by_usual_names(model: Model, config: Mapping[str, Any]) -> Iterator[Finding]:
    """Check a model that nothing describes, only by what every model with such names obeys."""
    specs = {n: it for n, it in model.tensors.items() if not in_tower(n) and ".lora_" not in n}
    held = {stem: it for stem, it in _numbers(specs).items() if "model.layers." in stem}
    layers = config.get("num_hidden_layers")
    has_numbers = any(re.search("[0-9]", name) for name in model.tensors)
    if layers and "model_type" in config and not has_numbers:
        yield _none_of_it(model)
    if config.get("num_layers", layers) != layers:
        layers = None
    if type(layers) is int and isinstance(kinds := config.get("layer_types"), list):
        layers -= kinds.count("mlp")  # some configs count an MLP apart from its attention
    experts = min((config[key] for key in _EXPERT_KEYS if type(config.get(key)) is int), default=0)
    for ending, count in ((".layers.", layers), (".experts.", experts)):
        numbers = {n for stem, it in held.items() if stem.endswith(ending) for n in it}
        if numbers and type(count) is int and sum(n < count for n in numbers) < count:
            noun, found = ending.strip("."), numbers_text(numbers)
            yield _lacking(f"config.json says {count} {noun}, and the files hold {noun} {found}")
    vocab, embeddings = config.get("vocab_size"), list(filter(is_embedding, specs))
    if len(embeddings) != 1 or type(vocab) is not int or vocab < 1 or not held:
        return
    rows = (*specs[embeddings[0]][0], 0)[0]
    if rows != vocab and (rows % vocab == 0 or 2 * rows <= vocab + 1):
        yield Finding(
            Kind.WRONG,
            f"tensor {embeddings[0]!r} should have {vocab} rows by config.json and is "
            f"{list(specs[embeddings[0]][0])}; shards and replicas were probably confused, or some "
            "ranks' files are missing",
        )
    generates = re.search("CausalLM|Generation", str(config.get("architectures")))
    ends = [name for name in specs if name != embeddings[0] and not _NUMBER.search(name)]
    has_head = any(rows in specs[name][0] or re.search("head|out", name) for name in ends)
    if generates and config.get("tie_word_embeddings") is False and not has_head:
        yield _lacking(
            f"tensor {HEAD!r} is missing, and config.json does not tie it to the embedding"
        )
