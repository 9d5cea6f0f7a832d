"""Compare the shapes and types of a model's tensors with its config."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from placements import Layout
from placements.regions import Shape
from planner.model.casts import is_quantised
from planner.model.check.finding import (
    GIVE_RULES,
    Finding,
    Kind,
    quantisation,
)
from planner.model.families.family import Expected
from planner.model.logical import Model
from planner.model.rules.patterns import numbers_apart
from planner.model.rules.scales import block_counts, configured_block

_PADDINGS = (8, 16, 32, 64, *range(128, 8193, 128))

# Returns the layouts that each of some rules give the logical tensors.
Cuts = Callable[[], Sequence[Mapping[str, Layout]]]


class ShapeCheck:
    """Compares the shape of each tensor that is there with the config's."""

    def __init__(self, model: Model, config: Mapping[str, Any], from_rules: bool) -> None:
        self._specs, self._expected = model.tensors, model.family.tensors
        self._config, self._from_rules = config, from_rules

    def findings(self, cuts: Cuts) -> Iterator[Finding]:
        """Yield what is odd, and then the first shape that is wrong."""
        wrong, turned_integers = [], []
        has_upright = False  # whether some layer's matrix is known not to be transposed
        for name, (shape, _) in self._specs.items():
            if (expected := self._expected.get(name)) is None:
                continue
            if None in expected.shape:
                yield Finding(
                    Kind.UNCHECKED, note="config.json lacks some sizes, which were not checked"
                )
            if self._fits(shape, expected):
                if len(set(shape)) > 1 and numbers_apart(name)[1]:
                    has_upright = True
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
        if is_turned and not has_upright and not self._cut_upright(wrong, cuts):
            note = "the linear weights are stored transposed from config.json's order"
            yield Finding(Kind.UNLOADABLE, f"{note}, which transformers needs; {GIVE_RULES}", note)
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
        declared = bool(quantisation(self._config))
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


def unloadable(model: Model, config: Mapping[str, Any]) -> Iterator[Finding]:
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
    if quantisation(config) and not quantised:
        yield Finding(
            Kind.UNLOADABLE,
            "the config says that the weights are quantised, and none is; remove its "
            "quantization_config, or any hf_quant_config.json beside it",
        )
    if not quantisation(config) and (name := next(filter(family.tensors.get, quantised), None)):
        yield Finding(
            Kind.UNLOADABLE,
            f"tensor {name!r} is {specs[name][1]}, and the config has no quantization_config, so "
            "transformers would load it without its scales",
        )
