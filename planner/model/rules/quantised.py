"""Lay out the tensors of a quantised model that need no rule of their own.

Scales follow their weight. A *packed* weight, which has several values in each integer, is looked
up as the `.weight` that it stands for. With 4 bits and groups of 128, the rule S(0) on two ranks:

    up_proj.weight    [512, 256]   rows cut at 256      not in the model
    up_proj.qweight   [256, 64]    columns cut at 32    AWQ's tensors are [in, out]
    up_proj.qzeros    [2, 64]      columns cut at 32
    up_proj.scales    [2, 512]     columns cut at 256
"""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING

from placements import Layout
from planner.errors import PlanError, within
from planner.model.rules.misspellings import is_catch_all
from planner.model.rules.packing import ANY_WEIGHT, PACKINGS, Packing, cut_like, packing_for
from planner.model.rules.scales import (
    PACKED_WEIGHTS,
    SCALE_WORDS,
    check_beside,
    configured_block,
    following,
    weight_of,
)
from planner.model.tensors import Spec

if TYPE_CHECKING:
    from planner.model.rules.rules import Rules

_OWN_RULE = "if you know the stored dims of {!r}, which need not be [out, in], write a rule for it"


class Quantised:
    """Splits a model into the weights that rules lay out, and the tensors that follow those."""

    def __init__(self, rules: Rules, specs: Mapping[str, Spec]) -> None:
        self._rules, self._specs = rules, specs
        self._weights = {name: weight for name in specs if (weight := weight_of(name, specs))}
        self._packed: dict[str, tuple[str, Packing]] = {}  # for each tensor of a packed module
        modules: dict[str, list[str]] = {}
        packed = [name for name, spec in specs.items() if self._is_packed(name, spec)]
        if not packed:
            return
        for name in specs:
            modules.setdefault(_plain(name), []).append(name)
        packing_of = cache(lambda tensors: packing_for(tensors, rules.named_sizes.config))
        for name in packed:
            _check_can_follow(rules, name)
            held = [it for it in modules[_plain(name)] if _last(it) != "bias"]
            packing = packing_of(tuple([(_last(it), specs[it]) for it in held]))
            self._packed |= dict.fromkeys(held, (name, packing))

    def _is_packed(self, name: str, spec: Spec) -> bool:
        """Tell whether a tensor is a packed weight that takes the rule of its module's weight."""
        if _last(name) not in PACKED_WEIGHTS:
            # Other tools have other names. They show as integers where the rules expect a weight.
            if spec[1].kind not in "iu" or len(spec[0]) < 2 or name in self._weights:
                return False
            index = self._rules.find(_plain(name))
            if index is None or index == self._rules.find(name) or _plain(name) in self._specs:
                return False
            if is_catch_all(self._rules.patterns[index][0]):
                return False
        return _takes_weights_rule(self._rules, name)

    def names(self) -> Collection[str]:
        """Return the names that patterns may be meant for: also those of the unpacked weights."""
        packed = [
            name for name in self._specs if _last(name) in PACKED_WEIGHTS or name in self._packed
        ]
        plain = [_plain(name) for name in packed if not _has_own_rule(self._rules, name)]
        return [*self._specs, *plain]

    def weights(self) -> Iterator[tuple[str, Spec]]:
        """Yield the tensors to look up in the rules."""
        for name, spec in self._specs.items():
            if name in self._packed:
                if self._packed[name][0] == name:
                    yield _plain(name), self._packed[name][1].weight
            elif name not in self._weights:
                yield name, spec

    def layouts(
        self, weights: dict[str, Layout], by_own_rule: Callable[[str], Layout]
    ) -> dict[str, Layout]:
        """Return the layouts of all the model's tensors, given those of `weights()`."""
        if not self._weights and not self._packed:
            return weights
        found = dict(weights)
        for name in self._packed:
            found[name] = layout = self._of_packed(name, weights[_plain(name)])
            if _has_own_rule(self._rules, name) and not by_own_rule(name).equivalent(layout):
                raise PlanError(
                    f"{self._rules.origin}tensor {name!r} must be {layout} to go with its packed "
                    f"weight, and its rule gives {by_own_rule(name)}; remove that rule"
                )
        return {
            name: found.get(name) or self._of_scales(name, found[self._weights[name]], by_own_rule)
            for name in self._specs
        }

    def _of_packed(self, name: str, cut: Layout) -> Layout:
        """Return the layout of a packed module's tensor, whose `.weight` would be `cut`."""
        (packed, packing), spec = self._packed[name], self._specs[name]
        try:
            if not packing.axes and _cuts(cut):
                raise PlanError(
                    "its module's weight is cut, and how that is packed is not known. It takes a "
                    "quantization_config in config.json (config= in Python) that gives the module "
                    f"these shapes, by {' or '.join(PACKINGS)} in its usual format; otherwise keep "
                    f"the weight whole, or {_OWN_RULE.format(packed)}"
                )
            return cut_like(cut, spec, packing.axes.get(_last(name), (None,) * len(spec[0])))
        except PlanError:
            with within(f"{self._rules.origin}tensor {name!r}"):
                raise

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

    A rule that names scales is the user's word.
    """
    if (index := rules.find(scale)) is None:
        return True
    return not _is_blanket(rules, scale, weight) and not _names_scales(rules, index)


def check_not_packed(rules: Rules, names: Iterable[str]) -> None:
    """Refuse packed weights that have no rule, where their modules' whole shapes are not known."""
    for name in names:
        if _last(name) in PACKED_WEIGHTS and _takes_weights_rule(rules, name):
            index = rules.find(_plain(name))
            if index is None or rules.find(name) is None or _rule_cuts(rules, index):
                raise PlanError(
                    f"{rules.origin}{name!r} is packed, and takes the rule of {_plain(name)!r} "
                    "only in a model whose whole shapes are known. Read the ranks' files by their "
                    f"manifest.json, or {_OWN_RULE.format(name)}"
                )


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _plain(name: str) -> str:
    """Return the name that the weight of a tensor's module has when it is not packed."""
    return name.removesuffix(_last(name)) + "weight"


def _names_scales(rules: Rules, index: int) -> bool:
    return bool(SCALE_WORDS.search(rules.patterns[index][0]))


def _is_blanket(rules: Rules, name: str, weight: str) -> bool:
    """Tell whether one rule takes a tensor, its weight and whatever is beside them alike.

    That is FSDP's way to store tensors, which gathers them before use.
    """
    beside = ".".join([*weight.split(".")[:-2], "_", "_"])
    return rules.find(name) == rules.find(weight) == rules.find(beside) is not None


def _has_own_rule(rules: Rules, name: str) -> bool:
    """Tell whether a tensor's pattern is one that its module's `.weight` does not match."""
    index = rules.find(name)
    return index is not None and not fnmatch.fnmatchcase(_plain(name), rules.patterns[index][0])


def _takes_weights_rule(rules: Rules, name: str) -> bool:
    return not _has_own_rule(rules, name) and not _is_blanket(rules, name, _plain(name))


def _cuts(layout: Layout) -> bool:
    return any(dim.blocks > 1 for dim in layout.dim_splits)


def _rule_cuts(rules: Rules, index: int) -> bool:
    return _cuts(rules.layout_by_rule(index, ANY_WEIGHT, None))


def _check_can_follow(rules: Rules, name: str) -> None:
    """Refuse rules that do more to a weight than lay it out, or that leave its dims in doubt."""
    weight = _plain(name)
    index, stored = rules.rule_index(weight), rules.forms.form_of(weight)
    # A form that renames or stacks all of a module's tensors alike does not depend on their dims.
    if rules.padding_of(weight) or (
        stored
        and (stored != rules.forms.form_of(name) or stored[0].transpose or stored[0].parts[1:])
    ):
        raise PlanError(
            f"{rules.origin}{name!r} is packed, and these rules fuse, rename or pad {weight!r}, "
            "which each kernel does to a packed weight in its own way; let the system load the "
            "Hugging Face folder itself, or use rules that only cut, such as auto"
        )
    is_shared = index == rules.find(name) and _last(name) == "qweight" and not rules.is_shipped
    if is_shared and _rule_cuts(rules, index):
        raise PlanError(
            f"{rules.origin}{rules.patterns[index][0]!r} matches both {name!r}, which is "
            "[in, out], and the weight that it stands for, which is [out, in]; end the pattern "
            "with .weight or .qweight, for the one whose dims its rule means"
        )
