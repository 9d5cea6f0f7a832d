"""Find the tensors, layers and experts that a model lacks, and those that it has too many of."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from placements.ranks import numbers_text
from planner.model.check.finding import (
    GIVE_RULES,
    Finding,
    Kind,
    quantisation,
)
from planner.model.families.config import EXPERT_KEYS
from planner.model.logical import Model
from planner.model.names import HEAD, in_tower, is_adapter, is_embedding, is_remade
from planner.model.rules.documents import shipped_names
from planner.model.rules.scales import configured_block, weight_of

_NO_WEIGHT = re.compile(r"(bias|inv_freq|_scale|_scale_inv|_cached|_extra_state)$|\.lora_")
_NUMBER = re.compile(r"(?<=\.)[0-9]{1,9}(?=\.)")


def _lacking(what: str, or_else: str = "") -> Finding:
    return Finding(Kind.MISSING, f"{what}; a file or a pipeline stage is probably missing{or_else}")


def has_other_names(model: Model) -> bool:
    """Tell whether no tensor has a name of the family, or none in a layer, though there are layers.

    A name such as norm.weight is too common to show anything.
    """
    known = model.family.tensors.keys()
    in_layers = list(filter(_NUMBER.search, model.tensors))
    if in_layers and any(map(_NUMBER.search, known)) and not is_adapter(in_layers):
        kinds = {_NUMBER.sub("N", name) for name in known}
        return kinds.isdisjoint(_NUMBER.sub("N", name) for name in in_layers)
    return known.isdisjoint(model.tensors)


def none_of_it(model: Model) -> Finding:
    """Say that the tensors do not have the names of the config's model."""
    name, known = model.family.name, model.family.tensors
    example = next((held for held, it in model.renamed.items() if it not in known), None)
    what = "tensors" if known.keys().isdisjoint(model.tensors) else "layers"
    note = f"the tensors' names are not those of a {name} model, so none was checked"
    text = (
        f"config.json describes a {name} model, and the files have none of its {what}, but "
        + (f"names such as {example!r}" if example else "only an optimizer's state")
        + ". If those are another system's names, give its rules with --from (we ship "
        f"{', '.join(shipped_names())}); otherwise a file is probably missing"
        + model.family.if_renamed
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


def beyond_the_last(model: Model) -> Iterator[Finding]:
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


def missing_tensors(model: Model, config: Mapping[str, Any]) -> Iterator[Finding]:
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
        if name in packed and quantisation(config):
            yield Finding(Kind.UNCHECKED, note=note)
        elif name in packed or (
            _NUMBER.sub("N", name) not in kinds and any(name.startswith(f"{it}.") for it in fused)
        ):
            text = f"transformers would load this model without {name!r}; if it is fused or packed"
            yield Finding(Kind.UNLOADABLE, f"{text}, {GIVE_RULES}", note)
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
        yield _lacking(_missing_text(model, missing), family.if_renamed if others else "")


def unused_weights(model: Model, config: Mapping[str, Any]) -> Iterator[Finding]:
    """Find weights inside the model that its config has no place for, such as a bias.

    transformers would pass over them, and compute something else than the model that was trained.
    What stands beside the model, such as a value head, changes nothing in it.
    """
    family = model.family
    extra = [
        name
        for name in model.tensors
        if name not in family.tensors and not (family.is_spare(name) or is_remade(name))
    ]
    layers = tuple(_built_numbers(model)) if extra else ()
    for name in extra:
        is_of_module = f"{name.rpartition('.')[0]}.weight" in family.tensors
        # A quantiser adds tensors of its own to a module, and may pack its weight into them.
        may_be_packed = quantisation(config) and (is_of_module or not name.endswith(".weight"))
        if (is_of_module or name.startswith(layers)) and not may_be_packed:
            yield Finding(
                Kind.UNLOADABLE,
                f"the {family.class_name or family.name} that config.json describes has no place "
                f"for {name!r}, and transformers would run without it; give the config of the "
                "model that was trained, or if the tensor is of no use, leave it out with --drop",
            )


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


def by_usual_names(model: Model, config: Mapping[str, Any]) -> Iterator[Finding]:
    """Check a model that nothing describes, only by what every model with such names obeys."""
    specs = {n: it for n, it in model.tensors.items() if not in_tower(n) and ".lora_" not in n}
    held = {stem: it for stem, it in _numbers(specs).items() if "model.layers." in stem}
    layers = config.get("num_hidden_layers")
    has_numbers = any(re.search("[0-9]", name) for name in model.tensors)
    if layers and "model_type" in config and not has_numbers:
        yield none_of_it(model)
    if config.get("num_layers", layers) != layers:
        layers = None
    if type(layers) is int and isinstance(kinds := config.get("layer_types"), list):
        layers -= kinds.count("mlp")  # some configs count an MLP apart from its attention
    experts = min((config[key] for key in EXPERT_KEYS if type(config.get(key)) is int), default=0)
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
