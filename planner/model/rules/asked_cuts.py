"""The rules of `auto` for a family that transformers describes: its tp_plan, on saved tensors.

A plan speaks of the arrays in memory. A saved tensor is cut along whichever of its dims runs along
the array's cut dim. If q, k and v are each cut by rows, and are saved as one matrix, that is cut
in three parts.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from typing import NamedTuple

from planner.errors import PlanError
from planner.model.families.asked import AskedFamily
from planner.model.families.family import Family
from planner.model.names import HEAD, in_tower
from planner.model.pieces import Piece, whole_piece
from planner.model.rules.adapters import with_adapters
from planner.model.rules.tp_plan import Entry, TpStyle, entry, style_of

_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.|$)")


class _Cut(NamedTuple):
    """A dim, and the lengths of the parts in it that are each cut evenly."""

    dim: int
    parts: tuple[int, ...]


class AskedCuts:
    """Where each tensor goes. None is cut until `follow_plan` is called.

    layers        how many the language model has, or else the largest stack of layers
    saved_stack   what stands before the number of such a layer in the saved names
    outside       the patterns of what is around the language model, such as a vision tower
    """

    def __init__(self, family: Family) -> None:
        assert isinstance(family, AskedFamily)
        self._family, self.saved_stack = family, ""
        self._cuts: dict[str, _Cut] = {}
        self._styles: dict[str, TpStyle] = {}
        self._stages: dict[str, Entry] = {}
        self.outside: set[str] = set()
        self.layers = self._place()

    def follow_plan(self) -> str:
        """Cut the tensors as the model's tp_plan does. Return why that cannot be done, or ""."""
        try:
            self._cut_by_plan()
        except PlanError as error:
            return str(error)
        return ""

    def _place(self) -> int:
        """Give a stage to each tensor outside the layers, and return the number of layers.

        The layers are the largest set of numbered arrays. What comes before them in the
        `state_dict()` goes on the first stage, as does any tower, and the rest on the last.
        """
        family = self._family
        stems = {name: _NUMBER.split(name)[0] for name in family.arrays}
        sizes: Counter[str] = Counter()
        for name, stem in stems.items():
            if stem != name and not in_tower(name):
                sizes[stem] += math.prod(family.arrays[name])
        stack = max(sizes, key=sizes.__getitem__, default="")
        decoder = ".".join(stack.split(".")[:-2])
        layers, stage = {0}, "first"
        for array, stem in stems.items():
            names = [array, *family.saved_as(array)]
            is_outside = in_tower(array) or (
                family.is_wrapper and not array.startswith(decoder) and not array.endswith(HEAD)
            )
            if stem == stack:
                stage, self.saved_stack = "last", _NUMBER.split(names[-1])[0]
                layers.update(int(number) for it in names for number in _NUMBER.findall(it)[:1])
            else:
                self._stages |= {it: {"stage": "first" if is_outside else stage} for it in names}
                self.outside.update(_patterns(names) if is_outside else ())
        for name, origin in family.ties.items():  # the one that is saved serves both ends
            if origin in self._stages and self._stages.get(name) != self._stages[origin]:
                self._stages[origin] = {"stage": ["first", "last"]}
        return max(layers) + 1

    def _cut_by_plan(self) -> None:
        family, plan = self._family, self._family.tp_plan
        if not plan:
            raise PlanError("transformers has no tp_plan for it")
        along: dict[str, list[tuple[int, tuple[int, int]]]] = {}
        for array, shape in family.arrays.items():
            generic = _NUMBER.sub("*", array)
            module, _, leaf = generic.rpartition(".")
            key = next((it for it in (generic, module) if it in plan), None)
            style = TpStyle() if key is None else style_of(key, plan)
            # The styles for embeddings and for modules without weights leave the rest alone.
            dim = style.cut_of("bias" if len(shape) == 1 and leaf != "weight" else "weight")
            if dim is None or not -len(shape) <= dim < len(shape):
                continue
            dim, count = dim % len(shape), 2 if style.packed else 1
            self._cuts[array] = cut = _Cut(dim, (shape[dim] // count,) * count)
            self._styles[array] = style
            form = family.in_memory(array, shape)
            for piece in form.pieces if form else [whole_piece(array, shape)]:
                along.setdefault(piece.tensor, []).extend(_parts_in(piece, cut, array))
        for name, found in along.items():
            dims, runs = {dim for dim, _ in found}, sorted({run for _, run in found})
            parts = tuple([stop - start for start, stop in runs])
            if len(dims) > 1 or sum(parts) != family.tensors[name].shape[min(dims)]:
                raise PlanError(f"its tp_plan cuts the arrays that {name!r} is made of differently")
            self._cuts[name] = _Cut(dims.pop(), parts)

    def entries(self) -> dict[str, Entry]:
        """Return the table [tensors]. Tensors that differ only in their numbers share a pattern."""
        family = self._family
        alike: dict[str, dict[str, Entry]] = {}
        adapted: dict[str, Entry] = {}
        for name in {**family.arrays, **family.tensors}:
            dim, parts = self._cuts.get(name, (None, ()))
            keys: Entry = {"parts": [n // math.gcd(*parts) for n in parts]} if parts[1:] else {}
            place, (pattern,) = self._stages.get(name, {}), _patterns([name])
            if pattern not in alike and name in family.arrays:
                style = self._styles.get(name)
                side, is_table = style and style.side, name in family.embeddings
                for other, cut in with_adapters(pattern, dim, side, is_embedding=is_table):
                    adapted[other] = entry(cut, keys) | place
            alike.setdefault(pattern, {})[name] = entry(dim, keys) | place
        exact: dict[str, Entry] = {}
        shared = {}
        for pattern, entries in alike.items():
            shared[pattern] = first = next(iter(entries.values()))
            exact |= {name: it for name, it in entries.items() if it != first}
        # A * takes dots too, so a longer pattern must come before one that would take its names.
        ordered = sorted((shared | adapted).items(), key=lambda it: -it[0].count("."))
        return exact | dict(ordered)


def _patterns(names: list[str]) -> list[str]:
    """Return patterns that take any numbers, and any prefix such as PEFT's."""
    return ["*" + _NUMBER.sub("*", name) for name in names]


def _parts_in(piece: Piece, cut: _Cut, array: str) -> list[tuple[int, tuple[int, int]]]:
    """Return the dim of a saved tensor that an array's cut falls on, with each part's run in it."""
    part = cut.parts[0]
    for dim, (along, length, step) in enumerate(piece.along()):
        if along == cut.dim and step == 1 and not (length % part or piece.start[along] % part):
            return [(dim, (at, at + part)) for at in range(*piece.box[dim], part)]
    raise PlanError(f"its tp_plan cuts {array!r}, whose rows are in another order when it is saved")
