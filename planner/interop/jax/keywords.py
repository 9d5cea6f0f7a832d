"""Turn one way of calling a step, with or without keywords, into a call by position alone.

`jax.jit` takes no keywords once it has `in_shardings`, so each way of calling gets its own jit.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from placements.errors import brief
from planner.errors import PlanError
from planner.extras import load


class Marked(NamedTuple):
    """The arguments that are static, or those that are donated."""

    numbers: tuple[int, ...]
    names: tuple[str, ...]

    @classmethod
    def of(cls, what: str, numbers: Any, names: Any) -> Marked:
        """Read options such as `static_argnums` and `static_argnames`."""
        found = []
        for option, given, kind in (("argnums", numbers, int), ("argnames", names, str)):
            if isinstance(given, Iterable) and not isinstance(given, str):
                listed = tuple(given)
            else:
                listed = () if given is None else (given,)
            if not all(isinstance(own, kind) for own in listed):
                raise PlanError(
                    f"{what}_{option} must be one {kind.__name__} or several, not {brief(given)}"
                )
            found.append(listed)
        return cls(*found)


class Signature:
    """A function's parameters, with what `autoshard` was told about them."""

    def __init__(self, fn: Callable[..., Any], static: Marked, donated: Marked) -> None:
        try:
            every = list(inspect.signature(fn).parameters.values())
        except ValueError:  # a builtin may not tell
            every = list(inspect.signature(lambda *args, **kwargs: None).parameters.values())
        self._positional = [own for own in every if own.kind < own.VAR_POSITIONAL]
        self._names = [own.name for own in self._positional]
        self._static, self._donated = static, donated
        kinds = {own.kind for own in every}
        for what, (numbers, names) in (("static", static), ("donate", donated)):
            count = len(self._names)
            if inspect.Parameter.VAR_POSITIONAL not in kinds:
                for number in numbers:
                    if not -count <= number < count:
                        raise PlanError(
                            f"{what}_argnums has {number}, and the function takes {count} "
                            "argument(s) by position"
                        )
            unknown = set(names) - {own.name for own in every}
            if unknown and inspect.Parameter.VAR_KEYWORD not in kinds:
                raise PlanError(f"{what}_argnames has {min(unknown)!r}, which the function lacks")

    def _name_at(self, place: int) -> str:
        """Return the name of a positional parameter. One of `*args` has none."""
        return self._names[place] if place < len(self._names) else ""

    def form(self, count: int, keywords: Sequence[str], in_specs: Any) -> Form:
        """Describe a call with `count` arguments by position, and then some keywords.

        Take `f(x, y, n, *, z)` with `n` static and `in_specs=(A, B)`. The call
        `f(x, n=2, y=y, z=z)` has its arguments in the order x, n, y, z, and so gives
        `Form(static=(1,), donated=(), pinned={0: A, 2: B}, loose=(3,))`.
        """
        # Each argument's place among the function's positional parameters, and its name.
        places: list[int | None] = [*range(count)]
        places += [self._names.index(name) if name in self._names else None for name in keywords]
        names = [*map(self._name_at, range(count)), *keywords]

        def has(marked: Marked, place: int | None, name: str) -> bool:
            numbers = [number + count if number < 0 else number for number in marked.numbers]
            return place in numbers or name in marked.names

        static, donated = (
            tuple(at for at, own in enumerate(zip(places, names)) if has(marked, *own))
            for marked in (self._static, self._donated)
        )
        if both := set(static) & set(donated):
            raise PlanError(f"argument {min(both)} cannot be both static and donated")
        dynamic = [at for at in range(len(places)) if at not in static]
        if not keywords:
            return Form(static, donated, {}, ())
        # As for jit, `in_specs` has no entry for a static argument.
        listed = [
            place
            for place in range(max(count, len(self._names)))
            if not has(self._static, place, self._name_at(place))
        ]
        if type(in_specs) in (list, tuple):
            by_place = dict(zip(listed, in_specs))
            if missing := [at for at in dynamic if at < count and at not in by_place]:
                raise PlanError(f"in_specs has no entry for the function's argument {missing[0]}")
        else:  # one spec for all, which does not reach a keyword that has a default
            required = [at for at, own in enumerate(self._positional) if own.default is own.empty]
            by_place = dict.fromkeys([*range(count), *required], in_specs)
        pinned = {at: by_place[place] for at in dynamic if (place := places[at]) in by_place}
        return Form(static, donated, pinned, tuple(at for at in dynamic if at not in pinned))


class Form(NamedTuple):
    """One way of calling. Arguments are numbered as they come, with the keywords last."""

    static: tuple[int, ...]
    donated: tuple[int, ...]
    pinned: dict[int, Any]  # the specs of a call with keywords
    loose: tuple[int, ...]  # the keywords that `in_specs` says nothing of


def own_specs(argument: Any, mesh: Any) -> tuple[Any, tuple[Any, ...]]:
    """Return an argument's tree, and each leaf's sharding on the mesh or None for a replica."""
    leaves, tree = load("jax").tree.flatten(argument)
    shardings = [getattr(leaf, "sharding", None) for leaf in leaves]
    return tree, tuple([own if getattr(own, "mesh", None) == mesh else None for own in shardings])
