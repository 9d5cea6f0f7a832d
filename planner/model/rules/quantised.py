"""Lay out the tensors of a quantised model that need no rule of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from placements import Layout
from planner.errors import within
from planner.model.rules.scales import (
    SCALE_WORDS,
    check_beside,
    configured_block,
    following,
    weight_of,
)
from planner.model.tensors import Spec

if TYPE_CHECKING:
    from planner.model.rules.rules import Rules


class Quantised:
    """Splits a model into the weights that rules lay out, and the scales that follow those."""

    def __init__(self, rules: Rules, specs: Mapping[str, Spec]) -> None:
        self._rules, self._specs = rules, specs
        self._weights = {name: weight for name in specs if (weight := weight_of(name, specs))}

    def weights(self) -> Iterator[tuple[str, Spec]]:
        """Yield the tensors to look up in the rules."""
        return ((name, it) for name, it in self._specs.items() if name not in self._weights)

    def layouts(
        self, weights: dict[str, Layout], by_own_rule: Callable[[str], Layout]
    ) -> dict[str, Layout]:
        """Return the layouts of all the model's tensors, given those of `weights()`."""
        if not self._weights:
            return weights
        return {
            name: self._of_scales(name, weights[self._weights[name]], by_own_rule)
            if name in self._weights
            else weights[name]
            for name in self._specs
        }

    def _of_scales(self, name: str, cut: Layout, by_own_rule: Callable[[str], Layout]) -> Layout:
        """Return the layout of the scales of a weight whose layout is `cut`."""
        rules, spec = self._rules, self._specs[name]
        module, _, kind = name.rpartition(".")
        what, block = f"{rules.origin}tensor {name!r}", configured_block(rules.named_sizes.config)
        if follows_weight(rules, name, self._weights[name]) or not spec[0]:
            with within(what):
                return following(kind, spec, cut, block)
        own = by_own_rule(name)
        # With GPTQ's g_idx, any row may use any group's scales, so engines keep those whole.
        indexed = f"{module}.g_idx" in self._specs and cut.dim_splits[0].blocks > 1
        if _names_scales(rules, rules.rule_index(name)) and not indexed:
            with within(what):
                check_beside(kind, own, cut, block)
        return own


def follows_weight(rules: Rules, scale: str, weight: str) -> bool:
    """Tell whether scales take their layout from their weight, and not from a rule.

    A rule that names scales is the user's word. One that takes the weight, its scales and
    whatever is beside them alike is FSDP's way to store tensors, which gathers before use.
    """
    if (index := rules.find(scale)) is None:
        return True
    beside = ".".join([*weight.split(".")[:-2], "_", "_"])
    blanket = index == rules.find(weight) == rules.find(beside)
    return not blanket and not _names_scales(rules, index)


def _names_scales(rules: Rules, index: int) -> bool:
    return bool(SCALE_WORDS.search(rules.patterns[index][0]))
