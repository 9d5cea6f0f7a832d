"""Work out a model's logical tensors from the names and shapes of the arrays that ranks hold.

Nothing here is trusted: the caller stores the answer again by the same rules, and compares.
"""

from __future__ import annotations

import contextlib
import difflib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from placements import Layout, PlacementError
from planner.errors import PlanError, within
from planner.model.families import family_of
from planner.model.names import HEAD
from planner.model.rules.dealing import Dealing
from planner.model.rules.forms import Slot
from planner.model.rules.quantised import check_not_packed, follows_weight
from planner.model.rules.rules import Rules
from planner.model.rules.scales import configured_block, following, weight_of
from planner.model.stored.model import StoredModel
from planner.model.tensors import MAX_TENSORS, Spec

Shape = tuple[int, ...]
Held = Mapping[int, Mapping[str, Spec]]
_MOST_GUESSES = 20_000


class HeldArray(NamedTuple):
    """One array, as the ranks that have the same tensors in it hold it."""

    where: str
    slot: Slot | None
    tensors: list[tuple[str, ...]]  # the parts at each place of the stack
    dtype: np.dtype[Any]
    shapes: list[Shape]  # on each rank, of one place, before it is transposed


class Recognition:
    """Finds `specs`, the logical tensors."""

    def __init__(self, held: Held, rules: Rules, shapes: Mapping[str, Sequence[int]]) -> None:
        self._held, self._rules, self._forms = held, rules, rules.forms
        self._given = self._forms.shapes | {name: tuple(it) for name, it in shapes.items()}
        self._slot_of = cache(self._forms.slot_of_stored)
        self._dealing = Dealing(
            rules.mesh, rules.pipeline_stages, rules.experts, local_counts=self._local_counts
        )
        self.specs: dict[str, Spec] = {}
        arrays = self._held_arrays()
        names = {name: None for it in arrays for parts in it.tensors for name in parts}
        check_not_packed(rules, names)
        scalars = {parts[0] for it in arrays if not it.shapes[0] for parts in it.tensors}
        self._weights = {
            name: weight
            for name in names
            if (weight := weight_of(name, names))
            and (name in scalars or follows_weight(rules, name, weight))
        }
        known: dict[object, list[Shape]] = {}
        for it in sorted(arrays, key=lambda it: it.tensors[0][0] in self._weights):
            parts = it.tensors[0]
            with within(it.where):
                key = self._likeness(it)
                if key not in known:
                    is_scale = all(name in self._weights for name in parts)
                    known[key] = self._scale_shapes(it) if is_scale else self._whole_shapes(it)
            for parts in it.tensors:
                self.specs.update({k: (v, it.dtype) for k, v in zip(parts, known[key])})
        self.specs = {name: self.specs[name] for name in names} | self._in_flat_buffers()

    def _likeness(self, it: HeldArray) -> object:
        """Return what the answer depends on, so that equal layers are worked out once."""
        owners = [self._weights.get(name, name) for name in it.tensors[0]]
        return (
            it.slot and (it.slot.form, it.slot.kind),
            it.tensors[0][0].rpartition(".")[2],
            tuple(it.shapes),
            tuple([(self._rules.rule_index(k), self._group(k), self.specs.get(k)) for k in owners]),
            tuple([self._stated(name) for name in owners]) if self._needs_stating(it) else None,
        )

    def _needs_stating(self, it: HeldArray) -> bool:
        owner = self._weights.get(it.tensors[0][0], it.tensors[0][0])
        return len(it.tensors[0]) > 1 or self._rules.padding_of(owner) is not None

    def _arrays(self) -> Iterator[tuple[int, str, Spec, Slot | None]]:
        flat = {form.name for form in self._forms.flat}
        drops = cache(self._forms.drops)
        for rank in sorted(self._held):
            for name, spec in self._held[rank].items():
                if name not in flat and not drops(name):
                    if rank not in self._rules.mesh:
                        raise PlanError(
                            f"rank {rank} has {name!r}, and is not in the rules' mesh "
                            f"{self._rules.mesh}"
                        )
                    yield rank, name, spec, self._slot_of(name)

    def _local_counts(self, word: str) -> Iterator[tuple[int, int]]:
        """Yield ranks, each with a number of layers or of experts that it has at least."""
        for rank, _, (shape, _), slot in self._arrays():
            if slot is not None and word in slot.form.name.local:
                yield rank, dict(slot.numbers)[word] + 1
            elif slot is not None and word in slot.form.stacked[: len(shape)]:
                yield rank, shape[slot.form.stacked.index(word)]

    def _held_arrays(self) -> list[HeldArray]:
        found: dict[object, HeldArray] = {}
        for rank, name, (shape, dtype), slot in self._arrays():
            where = f"array {name!r} of rank {rank}"
            key: object = name
            stack: list[Sequence[int]] = []
            if slot is None and self._forms.is_closed:
                raise PlanError(f"{self._rules.origin}no entry of [stored] names {where}")
            if slot is not None:
                with within(where):
                    slot, stack = self._in_global_numbers(slot, rank, shape)
                shape, key = shape[len(stack) :], (slot, *stack)
                if slot.form.transpose:
                    shape = (*shape[:-2], *reversed(shape[-2:]))
            if key not in found:
                found[key] = HeldArray(
                    where, slot, _tensors(slot, stack) if slot else [(name,)], dtype, []
                )
            if (first := found[key]).shapes and len(first.shapes[0]) != len(shape):
                raise PlanError(f"{where} and {first.where} have different numbers of dims")
            first.shapes.append(shape)
        names = {it.tensors[0][0] for it in found.values()}
        tied = self._rules.tied_embedding(names) if self._forms.is_given else None
        return [it for it in found.values() if tied not in names or it.tensors[0] != (HEAD,)]

    def _in_global_numbers(
        self, slot: Slot, rank: int, shape: Shape
    ) -> tuple[Slot, list[Sequence[int]]]:
        """Return the slot with the model's own numbers, and those along each stacked dim."""
        numbers = []
        for word, number in slot.numbers:
            if word in slot.form.name.local and (own := self._dealing.on_rank(word, rank)):
                if number >= len(own):
                    raise PlanError(f"the rules give that rank only {len(own)} {word}s")
                number = own[number]
            numbers.append((word, number))
        lengths = shape[: len(slot.form.stacked)]
        if len(lengths) < len(slot.form.stacked) or not 0 < math.prod(lengths) <= MAX_TENSORS:
            raise PlanError(f"{list(shape)} is not a stack of {'s and '.join(slot.form.stacked)}s")
        stack: list[Sequence[int]] = []
        for word, length in zip(slot.form.stacked, lengths):
            stack.append(self._dealing.on_rank(word, rank) or range(length))
            if len(stack[-1]) != length:
                raise PlanError(
                    f"it stacks {length} {word}s, and the rules give that rank {len(stack[-1])}"
                )
        return slot._replace(numbers=tuple(numbers)), stack

    @cached_property
    def _configured(self) -> Mapping[str, tuple[int | None, ...]]:
        family = family_of(self._rules.named_sizes.config)
        return {name: expected.shape for name, expected in family.tensors.items()}

    def _stated(self, name: str) -> tuple[int | None, ...]:
        """Return the shape that the caller or the config gives a tensor, or ()."""
        return self._given.get(name) or self._configured.get(name, ())

    def _group(self, name: str) -> int | None:
        experts = self._rules.experts
        dealt = experts is not None and experts.groups > 1 and experts.expert_of(name) is not None
        return 0 if dealt else None

    def _layout(self, name: str, spec: Spec) -> Layout:
        """Return a tensor's layout on some stage, which shows how it is cut on its own."""
        rules = self._rules
        return rules.layout_by_rule(rules.rule_index(name), spec, None, self._group(name))

    def _blocks(self, name: str, guesses: Sequence[Sequence[int]], dtype: np.dtype[Any]) -> Shape:
        """Return how many shards each dim is cut into. Any shape that its rule accepts shows it."""
        shapes = list(itertools.islice(itertools.product(*guesses), _MOST_GUESSES))
        for shape in shapes[:-1]:
            with contextlib.suppress(PlacementError, PlanError):
                return tuple(dim.blocks for dim in self._layout(name, (shape, dtype)).dim_splits)
        return tuple(dim.blocks for dim in self._layout(name, (shapes[-1], dtype)).dim_splits)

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
            blocks.append(self._blocks(name, guesses, it.dtype))
        found = []
        for name, share, counts in zip(names, ratio, blocks):
            shape = [
                n * sum(each) // len(each) if n > 1 else max(each, key=each.count)
                for n, each in zip(counts, lengths)
            ]
            if fused is not None:
                on_a_rank = sum(Fraction(r, n[fused]) for r, n in zip(ratio, blocks))
                shape[fused] = int(share * _mean(lengths[fused]) / on_a_rank)
            if self._rules.padding_of(name) is not None:
                shape[0] = self._unpadded(name)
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
        """Return the shapes of scales that follow their weights: one for all, or for each block."""
        names, lengths = it.tensors[0], list(zip(*it.shapes))
        owners = [self._weights[name] for name in names]
        weights = [self._layout(name, self.specs[name]) for name in owners]
        kind, configured = (
            names[0].rpartition(".")[2],
            configured_block(self._rules.named_sizes.config),
        )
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
            for block in (
                *(configured or ())[dim - len(lengths) :][:1],
                *[2**n for n in range(13)],
            ):
                counts = tuple([-(-split.length // block) for split in splits])
                if padding is not None:
                    share = padding.share(splits[0].length, splits[0].blocks)
                    options += [counts] * (-(-share // block) == each[0] or padding.is_any)
                elif fused:
                    mean = sum(Fraction(n, split.blocks) for n, split in zip(counts, splits))
                    options += [counts] * (mean == _mean(each))
            joined = int(splits[0].blocks * _mean(each)) // (len(names) if fused else 1)
            choices.append([*options, (joined,) * len(names), (max(each),) * len(names)])
        guesses = [
            [tuple([counts[part] for counts in choice]) for part in range(len(names))]
            for choice in itertools.islice(itertools.product(*choices), _MOST_GUESSES)
        ]
        for guess in guesses:
            with contextlib.suppress(PlacementError, PlanError):
                for shape, weight in zip(guess, weights):
                    following(kind, (shape, it.dtype), weight, configured)
                return guess
        return guesses[0]

    def _in_flat_buffers(self) -> dict[str, Spec]:
        found: dict[str, Spec] = {}
        for form in self._forms.flat:
            if held := [it[form.name] for it in self._held.values() if form.name in it]:
                names = [name for name in self._given if self._forms.flat_of(name) is form]
                if not names:
                    raise PlanError(
                        f"the flat buffer {form.name!r} does not show its tensors; list them in "
                        "order in the [shapes] table of the rules"
                    )
                found |= {name: (self._given[name], held[0][1]) for name in names}
        return found


def _tensors(slot: Slot, stack: Sequence[Sequence[int]]) -> list[tuple[str, ...]]:
    return [
        slot.logical_names(dict([*slot.numbers, *zip(slot.form.stacked, place)]))
        for place in itertools.product(*stack)
    ]


def _mean(lengths: Sequence[int]) -> Fraction:
    return Fraction(sum(lengths), len(lengths))


def _multiples(lengths: Sequence[int]) -> list[int]:
    """Return lengths that a dim with these shards might have, or multiples of it."""
    total, count = sum(lengths), len(lengths)
    exact = [total // n for n in range(1, count + 1) if count % n == 0 and total % n == 0]
    return list(dict.fromkeys([max(lengths) * count, *reversed(exact)]))


def check_held(held: Held, model: StoredModel, rules: Rules) -> None:
    """Refuse arrays that are not those of `model`. Where padding may differ, the model takes it."""
    for rank in sorted({*held, *model.ranks}):
        wanted, has = model.array_specs(rank), held.get(rank, {})
        extra = [
            name
            for name in has
            if name not in wanted and name not in model.aliases and not model.ignores(name)
        ]
        for name, spec in wanted.items():
            if name not in has:
                near = difflib.get_close_matches(name, extra, 3)
                raise PlanError(
                    f"{rules.origin}rank {rank} lacks {name!r}, which the rules give it as "
                    f"{_text(spec)}" + f"; it has {', '.join(map(repr, near))}" * bool(near)
                )
            if tuple(has[name]) != spec:
                if not _only_padding_differs(model, rules, rank, name, has[name]):
                    raise PlanError(
                        f"{rules.origin}rank {rank} has {name!r} as {_text(has[name])}, and by the "
                        f"rules, their sizes and the other ranks' arrays it is {_text(spec)}"
                    )
                model.repadded[rank, name] = has[name][0]
        if extra:
            raise PlanError(
                f"{rules.origin}rank {rank} has {extra[0]!r}, which the rules do not give it; "
                "check their sizes, or list it in drop to leave it alone"
            )


def _only_padding_differs(
    model: StoredModel, rules: Rules, rank: int, name: str, spec: Spec
) -> bool:
    """Tell whether a flat buffer lacks some padding, or a tensor with pad = "any" has more."""
    array, (shape, dtype) = model.arrays(rank)[name], spec
    if dtype != array.dtype or len(shape) != len(array.shape) or shape[1:] != array.shape[1:]:
        return False
    if any(form.name == name for form in rules.forms.flat):
        return sum(math.prod(it.shape) for it in array.pieces) <= shape[0] <= array.shape[0]
    if len(array.pieces) != 1 or array.pieces[0].dims != tuple(range(len(shape))):
        return False
    tensor = array.pieces[0].tensor
    padding = rules.padding_of(tensor)
    whole = model.layouts[tensor].local_shape(rank) == model.specs[tensor][0]
    return padding is not None and padding.is_any and whole and shape[0] > array.shape[0]


def _text(spec: Spec) -> str:
    return f"{spec[1]}{list(spec[0])}"
