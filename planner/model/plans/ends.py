"""The two ends of a model plan, and the type in which each tensor travels between them."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from functools import cached_property

from placements import Layout
from placements.errors import brief
from planner.errors import PlanError
from planner.model.casts import check_cast
from planner.model.rules.rules import Placing, Rules
from planner.model.rules.scales import weight_of
from planner.model.stored.both_ways import StoredModel
from planner.model.stored.model import FlattenedModel
from planner.model.sync.flows import Problem
from planner.model.tensors import DType

SIDES = ("source", "target")


class Ends:
    """How the source and the target store one model. The plan fills every tensor of the target.

    `placings` are the rules that the two were made by, which may cast. A tensor that a flat buffer
    cuts inside a row counts as flattened at both ends, so that its layouts and pieces agree.
    """

    def __init__(
        self,
        src: StoredModel,
        dst: StoredModel,
        placings: tuple[Placing | None, Placing | None] = (None, None),
    ) -> None:
        self.placings = placings
        self._dtypes = stored_dtypes(src, placings[0]), stored_dtypes(dst, placings[1])
        self.src, self.dst = src, dst
        if flat := {*src.flattened_shapes(), *dst.flattened_shapes()}:
            self.src = FlattenedModel(src, flat & src.specs.keys())
            self.dst = FlattenedModel(dst, flat & dst.specs.keys())
        # A flat buffer may cut a tied tensor, which the other end has under another name.
        old, new = self.src.layouts, self.dst.layouts
        while odd := {n: of for n, of in self.origins.items() if old[of].ndim != new[n].ndim}:
            self.src = FlattenedModel(self.src, set(odd.values()))
            self.dst = FlattenedModel(self.dst, odd)
            old, new = self.src.layouts, self.dst.layouts

    @cached_property
    def origins(self) -> dict[str, str]:
        """The source's tensor for each of the target's. Only a tied one has another name."""
        src, found = self.src, {}
        for name in self.dst.specs:
            found[name] = name if name in src.specs else src.aliases.get(name, "")
            if not found[name]:
                raise PlanError(
                    f"nothing fills the target's {brief(name)}, which the source lacks or its "
                    "rules drop; drop it in the target's rules too"
                )
        return found

    @cached_property
    def is_plain(self) -> bool:
        """Whether ranks bring and get just the shards of the plan's tensors, and none is cast."""
        src, dst = self.src, self.dst
        return src.is_plain and dst.is_plain and src.specs == dst.specs

    def problems(self) -> list[Problem]:
        """Return each distinct pair of layouts, in the type that travels, with its tensors."""
        old, new, origins = self.src.layouts, self.dst.layouts, self.origins
        before, after = self._dtypes
        same: dict[tuple[int, int, DType, DType], list[str]] = {}
        # Sorted, so that ranks whose dicts are in different orders still make the same plan.
        for name in sorted(origins):
            origin = origins[name]
            key = id(old[origin]), id(new[name]), before[origin], after[name]
            same.setdefault(key, []).append(name)
        equal: dict[tuple[Layout, Layout], list[str]] = {}
        for (_, _, held, wanted), names in same.items():
            src, dst = old[origins[names[0]]], new[names[0]]
            check_cast(names[0], held, wanted)
            dtype = travelling(held, wanted, bool(src.partial_axes))
            equal.setdefault((retyped(src, dtype), retyped(dst, dtype)), []).extend(names)
        return [Problem(*pair, tuple(sorted(names))) for pair, names in equal.items()]


def travelling(held: DType, wanted: DType, reduces: bool) -> DType:
    """Return the narrower type, so that the cast is on the side where fewer bytes travel.

    Of two equally wide types it is the target's. A target can then relay exactly what it got.
    Addends travel as they are held, since rounding each one would change their sum.
    """
    return held if reduces or held.itemsize < wanted.itemsize else wanted


def retyped(layout: Layout, dtype: DType) -> Layout:
    """Return the same layout for elements of another type."""
    if layout.dtype == dtype:
        return layout
    return Layout.from_splits(layout.mesh, dtype, layout.dim_splits, layout.partial_axes)


def stored_dtypes(model: StoredModel, placing: Placing | None) -> dict[str, DType]:
    """Return the type of the arrays that hold each logical tensor. Scales are never cast."""
    specs = model.specs
    found = {name: dtype for name, (_, dtype) in specs.items()}
    if isinstance(placing, Rules) and placing.has_forms:
        for name, dtype in found.items():
            if (cast := placing.forms.cast_of(name, dtype)) != dtype and not weight_of(name, specs):
                found[name] = cast
    return found


def nearest(name: str, known: Iterable[str]) -> str:
    """Return the end of an error that suggests the names most like `name`, or "" if none is."""
    close = difflib.get_close_matches(name, sorted(known), n=3, cutoff=0.4)
    return f"; the nearest names are {', '.join(map(repr, close))}" if close else ""
