"""The expressions of the user's source at which a constraint can be pasted, and its effect there.

A constraint that is pasted into a model binds the value, and JAX then binds the value's gradient
as well. A traced function has its gradients taken already, so both are found in the jaxpr: an
equation of the backward pass keeps the source position of the expression that it came from.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from planner.extras import load
from planner.interop.jax import jaxprs
from planner.interop.jax.places import Place, is_users, place_of

_ANCHORS = {*jaxprs.MATMULS, "gather", "scatter-add"}  # where layouts change, if they must


class Run(NamedTuple):
    """Consecutive equations that came from one expression, in one direction."""

    place: Place | None
    is_backward: bool
    eqns: list[Any]


@dataclass
class Site:
    """An expression. `results` has the variable of its value, for each time that it is reached."""

    results: list[Any] = field(default_factory=list)
    neighbours: set[Place] = field(default_factory=set)
    is_clear: bool = True  # whether the jaxpr shows all that a constraint here would bind
    has_gradient: bool = False
    is_anchor: bool = False  # whether a matmul or a lookup makes or reads the value
    is_lookup: bool = False
    is_weight: bool = False  # whether it is the `w` of `x @ w`, and has no equation of its own


def _is_transparent(eqn: Any) -> bool:
    """Tell whether the user wrote what is inside an equation. `jax.nn.silu` is a single value."""
    if eqn.primitive.name == "jit":
        file = jaxprs.opened(eqn.params["jaxpr"])[0].debug_info.func_filename
        return bool(file) and is_users(file)
    return eqn.primitive.name in jaxprs.CONTROL_FLOW


def _runs(jaxpr: Any, inside_backward: bool) -> list[Run]:
    def key(eqn: Any) -> tuple[Place | None, bool]:
        names = str(eqn.source_info.name_stack)
        is_backward = inside_backward or "transpose(" in names
        place = None if _is_transparent(eqn) else place_of(eqn)
        return place, is_backward and "rematted_computation" not in names

    return [Run(*both, list(eqns)) for both, eqns in itertools.groupby(jaxpr.eqns, key)]


def _variables(atoms: Any) -> list[Any]:
    return [atom for atom in atoms if not jaxprs.is_literal(atom)]


class Sites:
    """The sites of a jaxpr, by their places."""

    def __init__(self, jaxpr: Any) -> None:
        self._jaxpr = jaxpr
        self._sites: dict[Place, Site] = {}
        self._runs: dict[tuple[int, bool], list[Run]] = {}
        self._weights: dict[Place | None, Place] = {}  # the place of `w`, by that of `x @ w`
        self._is_differentiated = False
        self._find(jaxpr, False)
        self.usable = {
            place: site
            for place, site in self._sites.items()
            if site.is_clear
            and len({var.aval.ndim for var in site.results}) == 1
            and (site.has_gradient or not self._is_differentiated)
            and place.is_expression()
        }

    def _find(self, jaxpr: Any, inside_backward: bool) -> None:
        """Add the sites of a jaxpr, and those of the user's own bodies in it."""
        if (id(jaxpr), inside_backward) in self._runs:
            return
        runs = self._runs[id(jaxpr), inside_backward] = _runs(jaxpr, inside_backward)
        readers: dict[Any, list[Run]] = {}
        for run in runs:
            self._is_differentiated |= run.is_backward
            for eqn in run.eqns:
                for body in jaxprs.bodies(eqn) if _is_transparent(eqn) else ():
                    self._find(body, run.is_backward)
                for var in _variables(eqn.invars):
                    readers.setdefault(var, []).append(run)
        arguments, returned = set(jaxpr.invars), set(_variables(jaxpr.outvars))
        for run in runs:
            if run.place is None:
                continue
            site = self._sites.setdefault(run.place, Site())
            if run.is_backward:
                site.has_gradient = True
                continue
            # What else the expression makes is a step on its way, or is kept for the gradient.
            results = {}
            for eqn in run.eqns:
                for var in eqn.outvars:
                    after = [r for r in readers.get(var, ()) if r is not run and not r.is_backward]
                    if after or (
                        var in returned and eqn.primitive.name in (*jaxprs.MATMULS, "gather")
                    ):
                        results[var] = eqn.primitive.name
                    site.is_anchor |= any(
                        own.primitive.name in _ANCHORS for r in (run, *after) for own in r.eqns
                    )
                    for other in filter(None, [reader.place for reader in after]):
                        site.neighbours.add(other)
                        self._sites.setdefault(other, Site()).neighbours.add(run.place)
            names = [eqn.primitive.name for eqn in run.eqns]
            # A sum hands its gradient on with no equation, and a chain of one line hides its links.
            is_sum = {*results.values()} & {"add", "sub"} and not {*names} & {*jaxprs.MATMULS}
            is_hidden = (is_sum and "jvp(" in str(run.eqns[0].source_info.name_stack)) or any(
                names.count(name) > 1 for name in jaxprs.MATMULS
            )
            site.is_clear &= len(results) <= 1 and not is_hidden
            site.is_lookup |= "gather" in names
            site.results += results
            if names == ["dot_general"] and (right := run.place.right_of_matmul()):
                weight = run.eqns[0].invars[1]
                # Inside a loop, the backward pass knows the weight by another variable.
                is_plain = jaxpr is self._jaxpr and weight.aval.ndim == 2
                if is_plain and _variables([weight]) and weight in arguments:
                    self._weights[run.place] = right
                    own = Site([], {run.place}, has_gradient=True, is_anchor=True, is_weight=True)
                    self._sites.setdefault(right, own).results.append(weight)

    def constrained(self, shardings: Mapping[Place, Any]) -> Any:
        """Return the jaxpr that the function would give with constraints at some places."""
        return self._rewritten(self._jaxpr, False, shardings)

    def _rewritten(self, jaxpr: Any, inside_backward: bool, shardings: Mapping[Place, Any]) -> Any:
        """Return a jaxpr with an equation added for each value and gradient that is constrained.

        forward    y = f(x)       becomes   y = f(x); z = constrain(y), and all readers take z
        backward   dx = df(dy)    becomes   dz = constrain(dy); dx = df(dz)
        """
        eqns: list[Any] = []
        renamed: dict[Any, Any] = {}
        made_backward: set[Any] = set()
        made_forward: set[Any] = set()

        def with_names(atoms: Any, names: Mapping[Any, Any]) -> list[Any]:
            return [atom if jaxprs.is_literal(atom) else names.get(atom, atom) for atom in atoms]

        def constrain(var: Any, run: Run, place: Any) -> dict[Any, Any]:
            eqn = _constraint(var.aval, shardings[place])
            source = run.eqns[0].source_info
            eqns.append(eqn.replace(invars=with_names([var], renamed), source_info=source))
            return {var: eqn.outvars[0]}

        for run in self._runs[id(jaxpr), inside_backward]:
            results = self._sites[run.place].results if run.place and run.place in shardings else []
            bound: dict[Any, Any] = {}  # what this run alone reads through a constraint
            if results and run.is_backward:
                shapes = {var.aval.shape for var in results}
                read = [v for e in run.eqns if e.primitive.name != "add_any" for v in e.invars]
                own = {var for eqn in run.eqns for var in eqn.outvars} | made_forward
                alike = [v for v in _variables(read) if v.aval.shape in shapes and v not in own]
                if alike := [var for var in alike if var in made_backward] or alike:
                    bound = constrain(alike[0], run, run.place)
            made = [var for eqn in run.eqns for var in eqn.outvars if var in results]
            if (right := self._weights.get(run.place)) is not None and right in shardings:
                for weight in self._sites[right].results:
                    if any(var is weight for eqn in run.eqns for var in eqn.invars):
                        bound |= constrain(weight, run, right)
            for eqn in run.eqns:
                params = eqn.params
                if _is_transparent(eqn):
                    params = {
                        name: self._rewritten_in(value, run.is_backward, shardings)
                        for name, value in params.items()
                    }
                invars = with_names(with_names(eqn.invars, bound), renamed)
                eqns.append(eqn.replace(invars=invars, params=params))
                (made_backward if run.is_backward else made_forward).update(eqn.outvars)
                # The gradient of `w` in `x @ w` is a product that is then transposed.
                if right in shardings and run.is_backward and eqn.primitive.name == "transpose":
                    renamed |= constrain(eqn.outvars[0], run, right)
            for var in made:
                renamed |= constrain(var, run, run.place)
        return jaxpr.replace(eqns=eqns, outvars=with_names(jaxpr.outvars, renamed))

    def _rewritten_in(self, param: Any, is_backward: bool, shardings: Mapping[Place, Any]) -> Any:
        if type(param) is tuple:
            return tuple(self._rewritten_in(part, is_backward, shardings) for part in param)
        jaxpr, _ = jaxprs.opened(param)
        if (id(jaxpr), is_backward) not in self._runs:
            return param
        rewritten = self._rewritten(jaxpr, is_backward, shardings)
        return rewritten if jaxpr is param else param.replace(jaxpr=rewritten)


def _constraint(aval: Any, sharding: Any) -> Any:
    """Return a new equation that constrains a value."""
    jax = load("jax")
    trace = jax.make_jaxpr(lambda value: jax.lax.with_sharding_constraint(value, sharding))
    return jaxprs.opened(trace(jaxprs.bare(aval)))[0].eqns[-1]
