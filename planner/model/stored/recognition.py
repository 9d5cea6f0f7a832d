"""Work out a model's logical tensors from the names and shapes of the arrays that ranks hold.

Nothing here is trusted: the caller stores the answer again by the same rules, and compares.
"""

from __future__ import annotations

import difflib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from placements.regions import Shape
from planner.errors import PlanError, within
from planner.model.names import HEAD
from planner.model.rules.dealing import Dealing
from planner.model.rules.forms import Slot
from planner.model.rules.quantised import check_not_packed
from planner.model.rules.rules import Rules
from planner.model.stored.model import StoredModel
from planner.model.stored.whole_shapes import HeldArray, WholeShapes
from planner.model.tensors import MAX_TENSORS, Spec

Held = Mapping[int, Mapping[str, Spec]]


class Recognition:
    """Undoes the names, stacks and local numbers of the arrays in `held`."""

    def __init__(self, held: Held, rules: Rules) -> None:
        self._held, self._rules, self._forms = held, rules, rules.forms
        self._read_name = cache(self._chunk_and_slot)
        self._dealing = Dealing(
            rules.mesh, rules.pipeline_stages, rules.experts, local_counts=self._local_counts
        )

    def specs(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Spec]:
        """Return the logical tensors. `shapes` has those that the caller knows."""
        given = self._forms.shapes | {name: tuple(it) for name, it in shapes.items()}
        arrays = self._held_arrays()
        names = {name: None for it in arrays for parts in it.tensors for name in parts}
        check_not_packed(self._rules, names)
        return WholeShapes(arrays, names, self._rules, given).specs | self._in_flat_buffers(given)

    def _chunk_and_slot(self, name: str) -> tuple[int, Slot | str]:
        """Return an array's chunk, and its slot or else the name of the tensor that it is."""
        stages = self._rules.pipeline_stages
        with within(self._rules.name):
            chunk, name = stages.without_prefix(name) if stages else (0, name)
        return chunk, self._forms.slot_of_stored(name) or name

    def _arrays(self) -> Iterator[tuple[int, str, Spec]]:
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
                    yield rank, name, spec

    def _local_counts(self, word: str) -> Iterator[tuple[int, int, int]]:
        """Yield ranks and chunks, each with a number of layers or experts that it has at least."""
        for rank, name, (shape, _) in self._arrays():
            chunk, slot = self._read_name(name)
            if isinstance(slot, str):
                continue
            if word in slot.form.name.local:
                yield rank, chunk, dict(slot.numbers)[word] + 1
            elif word in slot.form.stacked[: len(shape)]:
                yield rank, chunk, shape[slot.form.stacked.index(word)]

    def _held_arrays(self) -> list[HeldArray]:
        found: dict[object, HeldArray] = {}
        for rank, name, (shape, dtype) in self._arrays():
            where = f"array {name!r} of rank {rank}"
            chunk, slot = self._read_name(name)
            key: object = slot
            if isinstance(slot, Slot):
                with within(where):
                    slot, stack = self._in_global_numbers(slot, rank, chunk, shape)
                    shape, key = _fused_shape(slot, shape[len(stack) :]), (slot, *stack)
                if key not in found:
                    found[key] = HeldArray(where, slot, _tensors(slot, stack), dtype, [])
            elif self._forms.is_closed:
                raise PlanError(
                    f"{self._rules.origin}no entry of [stored] names {where}; to leave it out, "
                    "list it in drop, in a file that is `like` these rules or a copy of them"
                )
            elif key not in found:
                found[key] = HeldArray(where, None, [(slot,)], dtype, [])
            if (first := found[key]).shapes and len(first.shapes[0]) != len(shape):
                raise PlanError(f"{where} and {first.where} have different numbers of dims")
            first.shapes.append(shape)
        names = {it.tensors[0][0] for it in found.values()}
        tied = self._rules.tied_embedding(names) if self._forms.is_given else None
        return [it for it in found.values() if tied not in names or it.tensors[0] != (HEAD,)]

    def _in_global_numbers(
        self, slot: Slot, rank: int, chunk: int, shape: Shape
    ) -> tuple[Slot, list[Sequence[int]]]:
        """Return the slot with the model's own numbers, and those along each stacked dim."""
        numbers = []
        for word, number in slot.numbers:
            if word in slot.form.name.local and (own := self._dealing.on_rank(word, rank, chunk)):
                if number >= len(own):
                    raise PlanError(f"the rules give that rank only {len(own)} {word}s")
                number = own[number]
            numbers.append((word, number))
        lengths = shape[: len(slot.form.stacked)]
        if len(lengths) < len(slot.form.stacked) or not 0 < math.prod(lengths) <= MAX_TENSORS:
            raise PlanError(f"{list(shape)} is not a stack of {'s and '.join(slot.form.stacked)}s")
        stack: list[Sequence[int]] = []
        for word, length in zip(slot.form.stacked, lengths):
            stack.append(self._dealing.on_rank(word, rank, chunk) or range(length))
            if len(stack[-1]) != length:
                raise PlanError(
                    f"it stacks {length} {word}s, and the rules give that rank {len(stack[-1])}"
                )
        return slot._replace(numbers=tuple(numbers)), stack

    def _in_flat_buffers(self, given: Mapping[str, Shape]) -> dict[str, Spec]:
        found: dict[str, Spec] = {}
        for form in self._forms.flat:
            if held := [it[form.name] for it in self._held.values() if form.name in it]:
                names = [name for name in given if self._forms.flat_of(name) is form]
                if not names:
                    raise PlanError(
                        f"the flat buffer {form.name!r} does not show its tensors; list them in "
                        "order in the [shapes] table of the rules"
                    )
                found |= {name: (given[name], held[0][1]) for name in names}
        return found


def _tensors(slot: Slot, stack: Sequence[Sequence[int]]) -> list[tuple[str, ...]]:
    return [
        slot.logical_names(dict([*slot.numbers, *zip(slot.form.stacked, place)]))
        for place in itertools.product(*stack)
    ]


def _fused_shape(slot: Slot, shape: Shape) -> Shape:
    """Return the shape that an array would have, if its parts were only joined."""
    if slot.form.transpose:
        shape = (*shape[:-2], *reversed(shape[-2:]))
    if slot.form.stacks_parts:
        if len(shape) < 2 or shape[0] != len(slot.form.parts):
            raise PlanError(f"{list(shape)} is not a stack of {len(slot.form.parts)} parts")
        shape = (shape[0] * shape[1], *shape[2:])
    return shape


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
                near = ", ".join(map(repr, difflib.get_close_matches(name, extra, 3)))
                raise PlanError(
                    f"{rules.origin}rank {rank} lacks {name!r}, which the rules give it as "
                    f"{_text(spec)}" + (f"; it has {near}" if near else "")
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
