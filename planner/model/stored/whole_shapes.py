"""Work out the whole shapes of logical tensors from the shapes of the arrays that ranks hold.

Nothing here is trusted: the caller lays the answer out by the same rules, and compares. So where no
shape fits, the answer is the nearest, by which the caller can name the rank that is at fault.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from placements import Layout, PlacementError
from placements.regions import Shape
from planner.errors import PlanError, within
from planner.model.families import family_of
from planner.model.rules.forms import Slot
from planner.model.rules.quantised import follows_weight
from planner.model.rules.rules import Rules
from planner.model.rules.scales import BLOCK_LENGTHS, configured_block, following, weight_of
from planner.model.tensors import Spec

_MOST_GUESSES = 20_000


class HeldArray(NamedTuple):
    """One array, as the ranks that have the same tensors in it hold it."""

    where: str  # for errors, or "" if the array has the name of its tensor
    slot: Slot | None
    tensors: list[tuple[str, ...]]  # the parts at each place of the stack
    dtype: np.dtype[Any]
    shapes: list[Shape]  # on each rank, of one place, before it is transposed


class WholeShapes:
    """Finds `specs` for the logical tensors `names`, which are those in `arrays`.

    `given` has shapes that the caller knows. `arrays` is walked once, and only scales are kept.
    """

    def __init__(
        self,
        arrays: Iterable[HeldArray],
        names: Collection[str],
        rules: Rules,
        given: Mapping[str, Shape],
    ) -> None:
        self._rules, self._given = rules, given
        self._weights: dict[str, str] = {}  # the weight of each tensor of scales that follows one
        self._known: dict[object, list[Spec]] = {}
        self._specs: dict[str, Spec] = {}
        scales = []
        for it in arrays:
            for name in itertools.chain(*it.tensors):
                weight = weight_of(name, names)
                if weight and (not it.shapes[0] or follows_weight(rules, name, weight)):
                    self._weights[name] = weight
            if it.tensors[0][0] in self._weights:
                scales.append(it)
            else:
                self._add(it)
        for it in scales:
            self._add(it)
        self.specs = {name: self._specs[name] for name in names}

    def _add(self, it: HeldArray) -> None:
        with within(it.where) if it.where else contextlib.nullcontext():
            if (key := self._likeness(it)) not in self._known:
                is_scale = all(name in self._weights for name in it.tensors[0])
                shapes = self._scale_shapes(it) if is_scale else self._whole_shapes(it)
                self._known[key] = [(shape, it.dtype) for shape in shapes]
        for parts in it.tensors:
            self._specs.update(zip(parts, self._known[key]))

    def _likeness(self, it: HeldArray) -> object:
        """Return what the answer depends on, so that equal layers are worked out once."""
        owners = [self._weights.get(name, name) for name in it.tensors[0]]
        return (
            it.slot and (it.slot.form, it.slot.kind),
            it.tensors[0][0].rpartition(".")[2],
            tuple(it.shapes),
            it.dtype,
            tuple(
                [(self._rules.rule_index(k), self._group(k), self._specs.get(k)) for k in owners]
            ),
            tuple([self._stated(name) for name in owners]) if self._needs_stating(it) else None,
        )

    def _needs_stating(self, it: HeldArray) -> bool:
        owner = self._weights.get(it.tensors[0][0], it.tensors[0][0])
        return len(it.tensors[0]) > 1 or self._rules.padding_of(owner) is not None

    @cached_property
    def _configured(self) -> Mapping[str, tuple[int | None, ...]]:
        family = family_of(self._rules.named_sizes.config)
        return {name: expected.shape for name, expected in family.tensors.items()}

    def _stated(self, name: str) -> tuple[int | None, ...]:
        """Return the shape that the caller or the config gives a tensor, or ()."""
        return self._given.get(name) or self._configured.get(name, ())

    def _group(self, name: str) -> int | None:
        experts = self._rules.experts
        dealt = experts is not None and experts.are_apart and experts.expert_of(name) is not None
        return 0 if dealt else None

    def _layout(self, name: str, spec: Spec) -> Layout:
        """Return a tensor's layout on some stage, which shows how it is cut on its own."""
        rules = self._rules
        return rules.layout_by_rule(rules.rule_index(name), spec, None, self._group(name))

    def _accepted(self, name: str, shapes: Iterable[Shape], dtype: np.dtype[Any]) -> Layout | None:
        """Return a tensor's layout at the first of some shapes that its rule accepts."""
        for shape in itertools.islice(shapes, _MOST_GUESSES):
            with contextlib.suppress(PlacementError, PlanError):
                return self._layout(name, (shape, dtype))
        return None

    def _ratio(self, slot: Slot, names: Sequence[str]) -> list[int]:
        """Return the relative lengths of fused parts."""
        stated = [(*self._stated(name)[slot.dim :], None)[0] for name in names]
        if all(stated):
            return [length or 0 for length in stated]
        if slot.form.ratio:
            return [slot.form.sizes.get(count) for count in slot.form.ratio]
        heads = [self._rules.patterns[self._rules.rule_index(k)][1].head_count() for k in names]
        if not all(heads):
            raise PlanError(
                "nothing says how long its parts are; give the model's config.json, or their "
                "relative lengths in its entry of [stored], as in parts = [1, 1]"
            )
        return [count or 0 for count in heads]

    def _whole_shapes(self, it: HeldArray) -> list[Shape]:
        """Return the shape of each part.

        Every shard of a dim is held equally often, so the dim is as many times as long as its mean
        shard as it has shards. Fused parts share that mean by their relative lengths.
        """
        names, lengths = it.tensors[0], list(zip(*it.shapes))
        fused = it.slot.dim if it.slot and len(names) > 1 else None
        if fused is not None and fused >= len(lengths):
            raise PlanError(f"it has no dim {fused} for its parts to be joined along")
        ratio = self._ratio(it.slot, names) if it.slot and fused is not None else [1]
        blocks = []
        for name, share in zip(names, ratio):
            guesses = [_multiples(each) for each in lengths]
            if fused is not None:
                guesses[fused] = [share * n for n in (1, sum(lengths[fused]), 2**12)]
            # Any shape that the rule accepts shows how many shards it cuts each dim into.
            layout = self._accepted(name, itertools.product(*guesses), it.dtype)
            blocks.append(
                [dim.blocks for dim in layout.dim_splits] if layout else [1] * len(lengths)
            )
        found = []
        for name, share, counts in zip(names, ratio, blocks):
            # Where a shard is absent or misshapen, the usual length is the best sign of which one.
            usual = [n * max(each, key=each.count) for n, each in zip(counts, lengths)]
            shape = [
                int(n * _mean(each)) if n > 1 else length
                for n, each, length in zip(counts, lengths, usual)
            ]
            if fused is not None:
                on_a_rank = sum(Fraction(r, n[fused]) for r, n in zip(ratio, blocks))
                shape[fused] = int(share * _mean(lengths[fused]) / on_a_rank)
            elif not self._accepted(name, [tuple(shape)], it.dtype):
                shape = usual
            if self._rules.padding_of(name) is not None:
                shape[:1] = [self._unpadded(name)]
            found.append(tuple(shape))
        return found

    def _unpadded(self, name: str) -> int:
        padding, sizes = self._rules.padding_of(name), self._rules.named_sizes
        count = padding.length if padding else None
        length = (*self._given.get(name, ()), None)[0] or (count and sizes.find(count))
        if not (length := length or (*self._stated(name), None)[0]):
            remedy = f"add {count}=N after the rules' name" if count else "give its rule a length"
            raise PlanError(
                f"it is padded, and nothing says how many rows {name!r} has; give the model's "
                f"config.json, or {remedy}"
            )
        return int(length)

    def _scale_shapes(self, it: HeldArray) -> list[Shape]:
        """Return the shapes of scales that follow their weights: one for all, or for each block.

        The block need not be known. For each dim we list the lengths that some block would give,
        and take the first guess that can follow the weight. If 256 rows on two ranks have one row
        of scales on each, the scales have 2 rows, for blocks of 128.
        """
        names, lengths = it.tensors[0], list(zip(*it.shapes))
        owners = [self._weights[name] for name in names]
        weights = [self._layout(name, self._specs[name]) for name in owners]
        kind = names[0].rpartition(".")[2]
        configured = configured_block(self._rules.named_sizes.config)
        rows = sum(weight.largest_shape[0] for weight in weights if weight.ndim)
        if len(names) > 1 and it.shapes[0] == (len(names),) and rows != len(names):
            return [()] * len(names)
        if len(lengths) > min(weight.ndim for weight in weights):
            return [it.shapes[0]] * len(names)
        choices: list[list[Shape]] = []  # for each dim, the lengths that the parts might have
        for dim, each in enumerate(lengths):
            splits = [weight.dim_splits[dim] for weight in weights]
            fused = len(names) > 1 and it.slot is not None and dim == it.slot.dim
            padding = self._rules.padding_of(owners[0]) if dim == 0 else None
            options: list[Shape] = []
            if max(each) == 1 < splits[0].largest and not kind.endswith("_inv"):
                options.append((1,) * len(names))
            for block in [*(configured or ())[dim - len(lengths) :][:1], *BLOCK_LENGTHS]:
                counts = tuple([-(-split.length // block) for split in splits])
                if padding is not None:
                    share = padding.share(splits[0].length, splits[0].blocks)
                    if padding.is_any or -(-share // block) == each[0]:
                        options.append(counts)
                elif fused:
                    mean = sum(Fraction(n, split.blocks) for n, split in zip(counts, splits))
                    if mean == _mean(each):
                        options.append(counts)
            joined = int(splits[0].blocks * _mean(each)) // (len(names) if fused else 1)
            choices.append([*options, (joined,) * len(names), (max(each),) * len(names)])
        guesses = [
            [tuple([counts[part] for counts in choice]) for part in range(len(names))]
            for choice in itertools.islice(itertools.product(*choices), _MOST_GUESSES)
        ]
        is_shard = len(names) == 1 and self._rules.padding_of(owners[0]) is None
        for guess in guesses:
            with contextlib.suppress(PlacementError, PlanError):
                for shape, weight in zip(guess, weights):
                    layout = following(kind, (shape, it.dtype), weight, configured)
                if not is_shard or layout.largest_shape == tuple(map(max, lengths)):
                    return guess
        return guesses[0]


def _mean(lengths: Sequence[int]) -> Fraction:
    return Fraction(sum(lengths), len(lengths))


def _multiples(lengths: Sequence[int]) -> list[int]:
    """Return lengths that a dim with these shards might have, or multiples of it."""
    total, count = sum(lengths), len(lengths)
    exact = [total // n for n in range(1, count + 1) if count % n == 0 and total % n == 0]
    return list(dict.fromkeys([max(lengths) * count, *reversed(exact)]))
