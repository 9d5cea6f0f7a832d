"""`audit`: what XLA moves for a function, beside what is needed, and how to close the gap."""

from __future__ import annotations

import contextlib
import functools
import numbers
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from placements.errors import brief
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.extras import load
from planner.graph import GraphPlan, plan_graph
from planner.interop.jax import advice, specs
from planner.interop.jax.hlo_traffic import Collective, Traffic
from planner.interop.jax.places import Place, keep_installed_lines
from planner.interop.jax.program import Program
from planner.interop.jax.sites import Sites
from planner.sections import Section, sections_text
from planner.units import bytes_text

ROWS_SHOWN = 8
# Only the module's text is read, so no time is spent on good machine code. Not every version of
# XLA has every option, and the first set that it takes is used.
_QUICK = {"xla_backend_optimization_level": 0, "xla_allow_excess_precision": False}
_OPTIONS = [_QUICK | {"xla_cpu_use_fusion_emitters": False}, _QUICK]


class Constraint(NamedTuple):
    """Advice to wrap the expression at a place in `with_sharding_constraint`."""

    place: Place
    spec: Any

    @property
    def code(self) -> str:
        """What to write in place of the expression."""
        spec = f"P({', '.join(map(repr, self.spec))})"
        value = self.place.source() or "..."
        return f"jax.lax.with_sharding_constraint({value}, NamedSharding(mesh, {spec}))"


@dataclass(frozen=True, repr=False)
class Report:
    """What `audit` found. Bytes are those that one rank sends in one step."""

    compiled_bytes: int
    advised_bytes: int
    plan: GraphPlan
    collectives: list[Collective]
    constraints: list[Constraint]
    takes_constraints: bool = True  # Explicit axes do not

    def __str__(self) -> str:
        return sections_text(self._sections())

    def to_html(self) -> str:
        """Return the printout as one self-contained page."""
        return self._html(whole_page=True)

    def _repr_html_(self) -> str:
        return self._html(whole_page=False)

    def _html(self, *, whole_page: bool) -> str:
        from planner.pictures.report import report_html

        return report_html(self._sections(), whole_page=whole_page)

    def _sections(self) -> list[Section]:
        needed = self.plan.traffic_bytes
        sizes = {"XLA moves": self.compiled_bytes}
        if self.constraints:
            sizes["with the constraints below"] = self.advised_bytes
        sizes["needed, by the best plan"] = needed
        rows = [("", "traffic", "over what is needed")] + [
            (name, bytes_text(nbytes), f"{nbytes / needed:.2f}x" if needed else "-")
            for name, nbytes in sizes.items()
        ]
        title = f"What a rank sends in one step, on mesh {self.plan.graph.mesh}"
        found = [Section(title, rows, (1, 2), list(sizes.values()))]
        if self.compiled_bytes:
            found.append(self._costliest())
        if self.constraints:
            code = [(str(constraint.place), constraint.code) for constraint in self.constraints]
            how = (
                "Each replaces the expression that it wraps. They need your `mesh`, `import jax` "
                "and `from jax.sharding import NamedSharding, PartitionSpec as P`."
            )
            title = "Constraints to paste, compiled and found to help"
            found.append(Section(title, code=code, notes=[how]))
        elif self.compiled_bytes * (1 - advice.WORTHWHILE) > needed:
            note = "None of the constraints that were tried helped."
            if not self.takes_constraints:
                note = "On Explicit axes the types decide the layouts, and no constraint is tried."
            found.append(Section(notes=[note]))
        elif self.compiled_bytes < needed * (1 - advice.WORTHWHILE):
            note = (
                "XLA beats the plan here, so autoshard would use jax.jit's own program. Print "
                "report.plan to see what the plan moves."
            )
            found.append(Section(notes=[note]))
        else:
            found.append(Section(notes=["There is nothing to gain."]))
        caveat = "These are bytes compiled on a CPU, not step times."
        return [*found, Section(notes=[*self.plan.notes, caveat])]

    def _costliest(self) -> Section:
        sent: dict[tuple[str, ...], float] = {}
        for kind, members, tensor, nbytes, place in self.collectives:
            key = (kind, str(members), tensor, str(place or "(no line)"))
            sent[key] = sent.get(key, 0) + nbytes
        order = sorted(filter(sent.get, sent), key=lambda key: -sent[key])[:ROWS_SHOWN]
        rows: list[tuple[str, ...]] = [("traffic", "step", "ranks", "result", "from")]
        rows += [(bytes_text(round(sent[key])), *key) for key in order]
        return Section("XLA's costliest collectives", rows, (0, 2), [sent[key] for key in order])

    def __repr__(self) -> str:
        return f"<Report: XLA moves {self.compiled_bytes} bytes for {self.plan.traffic_bytes}>"


def audit(
    fn: Callable[..., Any],
    *args: Any,
    mesh: Any = None,
    in_specs: Any,
    out_specs: Any,
    topology: Topology | None = None,
    max_compiles: int = 60,
) -> Report:
    """Compile `fn` with XLA's own layouts, and report its traffic beside that of the best plan.

    `args` may be arrays or `jax.ShapeDtypeStruct`s, and nothing is run. The specs are as for
    `autoshard`. Up to `max_compiles` further compiles look for constraints that help.
    """
    if not isinstance(max_compiles, numbers.Integral) or max_compiles < 0:
        raise PlanError(f"max_compiles must be a whole number, not {brief(max_compiles)}")
    jax, given = load("jax"), specs.mesh_of(mesh, in_specs, out_specs, may_be_abstract=True)
    ins, outs = (specs.without_mesh(own, given) for own in (in_specs, out_specs))
    mesh = _on_cpus(given)
    with _in_place_of_context(mesh):
        program = Program(fn, args, mesh, ins, outs)
        if program.is_typed:
            return _audited(program, topology, max_compiles)
    mesh = jax.sharding.Mesh(mesh.devices, mesh.axis_names)
    with _in_place_of_context(mesh):
        report = _audited(Program(fn, args, mesh, ins, outs), topology, max_compiles)
    report.plan.notes.append(
        "jax.jit cannot trace this function on Explicit axes, so the figures and constraints are "
        "for Auto ones, as in jax.sharding.Mesh(mesh.devices, mesh.axis_names)."
    )
    return report


def _in_place_of_context(mesh: Any) -> Any:
    """Where the user has set a mesh, set its stand-in."""
    is_set = not load("jax.sharding").get_abstract_mesh().empty
    return load("jax").set_mesh(mesh) if is_set else contextlib.nullcontext()


def _audited(program: Program, topology: Topology | None, max_compiles: int) -> Report:
    jax, described = load("jax"), program.described()
    plan, axis_names = plan_graph(described.graph, topology=topology), described.axis_names
    plan.notes += described.notes
    for obstacle in described.obstacles[:1]:
        plan.notes.append(f"autoshard would fall back to jax.jit's own program: {obstacle}.")
    keep_installed_lines(program.jaxpr)
    unadvised = compiled_traffic(program.lower(program.as_written))
    if program.mesh.explicit_axes:  # there a constraint only checks a type, and changes nothing
        return Report(unadvised.nbytes, unadvised.nbytes, plan, unadvised.collectives, [], False)
    sites = Sites(program.jaxpr)

    def spec_of(dims: advice.Dims) -> Any:
        """A spec cannot name a part of an axis, so an axis is left out unless it is whole."""
        counts = [Counter(axis_names[axis] for axis in axes) for axes in dims]
        names = [[name for name in own if own[name] == axis_names.count(name)] for own in counts]
        return jax.sharding.PartitionSpec(*[tuple(own) or None for own in names])

    def compile_with(lines: advice.Advice) -> Traffic:
        shardings = {at: jax.NamedSharding(program.mesh, spec_of(d)) for at, d in lines.items()}
        jaxpr = sites.constrained(shardings)
        run = functools.partial(jax.core.eval_jaxpr, jaxpr, (), *program.constants)
        with _quiet():
            return compiled_traffic(program.lower(run))

    proposed = advice.proposals(plan, described.values, sites.usable)
    search = advice.Search(compile_with, unadvised, sites.usable, proposed, plan.traffic_bytes)
    search.run(max_compiles)
    constraints = [Constraint(at, spec_of(dims)) for at, dims in sorted(search.advice.items())]
    return Report(unadvised.nbytes, search.best.nbytes, plan, unadvised.collectives, constraints)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hide XLA's warnings about constraints that are only being tried. It writes them from C++."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def _on_cpus(mesh: Any) -> Any:
    """Return a mesh of the same axes on CPU devices."""
    jax = load("jax")
    if isinstance(mesh, jax.sharding.Mesh) and mesh.devices.flat[0].platform == "cpu":
        return mesh
    if len(devices := jax.devices("cpu")) < mesh.size:
        raise PlanError(
            f"audit compiles for {mesh.size} CPU devices, and JAX has {len(devices)}; "
            f"start Python with JAX_NUM_CPU_DEVICES={mesh.size}"
        )
    grid = np.array(devices[: mesh.size]).reshape(mesh.axis_sizes)
    return jax.sharding.Mesh(grid, mesh.axis_names, axis_types=mesh.axis_types)


def compiled_traffic(lowered: Any) -> Traffic:
    """Compile a `jax.stages.Lowered` just far enough to read its collectives."""
    for options in _OPTIONS[:-1]:
        try:
            return Traffic(lowered.compile(options).as_text())
        except load("jax.errors").JaxRuntimeError:
            continue
    return Traffic(lowered.compile(_OPTIONS[-1]).as_text())
