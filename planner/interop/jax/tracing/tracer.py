"""Add a jaxpr's equations to a graph, one by one. Calls are inlined."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from placements.regions import Shape
from planner.graph.description import Graph, Value
from planner.graph.structure import DimPair
from planner.interop.jax import jaxprs
from planner.interop.jax.halos.patchwork import Traced
from planner.interop.jax.places import place_of
from planner.interop.jax.rules import table
from planner.interop.jax.rules.calls import Call, Rule, is_a
from planner.interop.jax.tracing import frames, rewrites, sliding
from planner.interop.jax.tracing.builder import Builder, all_whole, holding, on_shards
from planner.interop.jax.tracing.control_flow import ControlFlow
from planner.interop.jax.tracing.frames import Survey
from planner.interop.jax.tracing.obstacles import obstacle
from planner.ops.factors import OpFactors

_REPLICATED = Rule(lambda call: None, table.run_whole)
Elements = tuple[Any, ...]


class Tracer:
    """Adds jaxprs to a graph. `axis_names` has JAX's name for each axis of the graph's mesh.

    Without a `survey`, dims that ops slide along stay whole, and `surveyed()` then makes one.
    """

    def __init__(
        self, graph: Graph, mesh: Any, axis_names: Sequence[Any], survey: Survey | None = None
    ) -> None:
        self.graph, self.builder = graph, Builder(graph)
        self.no_rule: Counter[str] = Counter()  # the primitives that must run replicated
        self.obstacles: list[str] = []  # why a plan of this graph must not be run
        self.values: dict[Any, Traced] = {}  # of each variable, when its jaxpr was last inlined
        self._mesh, self._axis_names, self._survey = mesh, axis_names, survey
        self._flow = ControlFlow(self.builder, self.inline)
        self._enclosing: list[Any] = []  # the equation being added, after those that it is inside
        self._uses: list[Sequence[Any]] = []  # the operands and results of each call, in turn
        self._links: list[DimPair] = []
        self._literals: dict[Traced, Hashable] = {}
        self._known: dict[Traced, Elements] = {}  # see `Call.constants`
        self._fixed: set[Traced] = set()  # the values that depend on no input
        self._seen: dict[Hashable, Sequence[Traced]] = {}  # the results of each expression
        self._factors: dict[Hashable, OpFactors | None] = {}
        device = mesh.devices.flat[0]
        is_gpu = device.platform == "gpu"  # JAX's branches for a platform say "cuda" or "rocm"
        self._platform = str(device).partition(":")[0] if is_gpu else device.platform

    def surveyed(self) -> Survey:
        """Return what a second trace needs to know."""
        return Survey(self.graph, self._uses, self._links)

    def inline(self, closed: Any, operands: Sequence[Traced]) -> list[Traced]:
        """Add the equations of a jaxpr, and return its results."""
        jaxpr, consts = jaxprs.opened(closed)
        values: dict[Any, Traced] = dict(zip(jaxpr.invars, operands, strict=True))
        values |= {var: self._constant(own, var.aval) for var, own in zip(jaxpr.constvars, consts)}

        def read(var: Any) -> Traced:
            if not jaxprs.is_literal(var):
                return values[var]
            made = self._constant(array := jaxprs.literal_array(var), var.aval)
            self._literals[made] = (array.dtype, array.shape, array.tobytes())
            if array.size == 1 and is_a(array.dtype, "number"):
                self._known[made] = (array.item(),)
            return made

        for eqn in jaxpr.eqns:
            self._enclosing.append(eqn)
            results = self._equation(eqn, [read(var) for var in eqn.invars])
            self._enclosing.pop()
            values.update(zip(eqn.outvars, results))
        self.values |= values
        return [read(var) for var in jaxpr.outvars]

    def _constant(self, array: Any, aval: Any) -> Value:
        made = self.builder.constant(array, aval.shape, aval.dtype)
        self._fixed.add(made)
        return made

    def _equation(self, eqn: Any, operands: list[Traced]) -> Sequence[Traced]:
        """Add one equation, and return its results."""
        name, params = eqn.primitive.name, eqn.params
        if (called := jaxprs.called(eqn)) is not None:
            if params.get("differentiated") and params.get("prevent_cse"):  # it is recomputed
                operands = self._flow.barrier(eqn, operands)
            return self.inline(called, operands)
        if only := rewrites.only_body(eqn, self._platform):
            body, taken = only
            return self.inline(body, [operands[at] for at in taken])
        constants = tuple([self._known.get(traced) for traced in operands])
        if (simpler := rewrites.rewritten(eqn, constants)) is not None:
            return self.inline(simpler, operands)
        if name == "scan":
            return self._flow.scan(eqn, operands)
        if name == "while":
            return self._flow.while_loop(self._at_users_line(eqn), operands)
        if name == "cond":
            return self._flow.switch(self._at_users_line(eqn), operands)
        if reason := obstacle(eqn, self._mesh):
            place = place_of(eqn)
            self.obstacles.append(f"{reason} ({place})" if place else reason)
        if name in table.UNCHANGING:
            return operands
        if name == "optimization_barrier":
            return self._flow.barrier(eqn, operands)
        ins, outs = ([var.aval for var in own] for own in (eqn.invars, eqn.outvars))
        if reason:
            ins, outs = [*map(jaxprs.bare, ins)], [*map(jaxprs.bare, outs)]
        shapes, results = (tuple([aval.shape for aval in own]) for own in (ins, outs))
        dtypes = tuple([aval.dtype for aval in ins])
        call = Call(eqn.primitive, params, shapes, dtypes, results, constants)
        rule = _REPLICATED if reason else table.RULES.get(name, _REPLICATED)
        made = self._primitive(eqn, call, rule, operands)
        self._uses.append([*operands, *made])
        if elements := _folded(call):
            self._known[made[0]] = elements
        return made

    def _at_users_line(self, eqn: Any) -> Any:
        """Give a library's loop or branch the line that called it, as it has in jit's program.

        The comparison with that program tells by their lines which two are the same.
        """
        placed = next(filter(place_of, reversed(self._enclosing)), eqn)
        return eqn.replace(source_info=placed.source_info)

    def _primitive(
        self, eqn: Any, call: Call, rule: Rule, operands: list[Traced]
    ) -> Sequence[Traced]:
        """Add a call, unless an equal one has been added."""
        if rule is _REPLICATED or not eqn.outvars or eqn.effects:
            return self._add(eqn, call, rule, operands, None)
        kind = (call.primitive, tuple(call.params.items()), *call[2:], eqn.ctx)
        # XLA computes equal expressions once, so the plan must not pay for them twice.
        expression = (kind, *[self._literals.get(traced, traced) for traced in operands])
        if expression in self._seen:
            return self._seen[expression]
        results = self._add(eqn, call, rule, operands, kind)
        if all(traced in self._fixed for traced in operands):
            self._fixed.update(results)  # free to make again
        else:
            self._seen[expression] = results
        return results

    def _add(
        self, eqn: Any, call: Call, rule: Rule, operands: list[Traced], kind: Hashable
    ) -> Sequence[Traced]:
        """Add a call. Those of one `kind` have the same factors, unless that is None.

        The first trace adds the op as it is, and notes the dims between which it moves elements.
        The second gives such an op halos if its dims may be cut, and puts any other op in frames.
        """
        builder, survey, name = self.builder, self._survey, call.primitive.name
        slid = list(sliding.slid_dims(call)) if rule is not _REPLICATED else []
        ranks: Sequence[Shape] = survey.ranks[len(self._uses)] if survey else ()
        if survey and any(ranks[tensor][dim] > 1 for tensor, dim, *_ in slid):
            return sliding.add(builder, survey, eqn, call, operands, ranks)
        if (op := self._described(eqn, call, rule, kind)) is None:
            rule, op = _REPLICATED, all_whole(call.shapes, call.result_shapes)
            self.no_rule[name] += 1
        mesh = (self._axis_names, self.graph.mesh.shape)
        if rule.pins or rule.sends:  # such an op knows nothing of frames
            only = rule.pins(call, *mesh) if rule.pins else None
            sends = rule.sends(call, *mesh) if rule.sends else None
            values = [builder.fit(traced, traced.shape) for traced in operands]
            return builder.apply(eqn, op, values, on_shards(call, rule.run), None, only, sends)
        if survey is None:
            values = [builder.stored(traced) for traced in operands]
            made = builder.apply(eqn, op, values, on_shards(call, rule.run))
            tensors = (*values, *made)
            self._links += [(tensors[a], dim, tensors[b], other) for a, dim, b, other in slid]
            return made
        framed = frames.in_frames(call, op, ranks, survey)
        values = [builder.fit(*own, eqn) for own in zip(operands, framed.operand_shapes, ranks)]
        in_frames = call._replace(shapes=framed.operand_shapes, result_shapes=framed.result_shapes)
        compute = on_shards(in_frames, frames.masking(rule.run, op, framed))
        made = builder.apply(eqn, framed, values, compute)
        return [holding(*own, eqn) for own in zip(made, call.result_shapes, ranks[len(values) :])]

    def _described(self, eqn: Any, call: Call, rule: Rule, kind: Hashable) -> OpFactors | None:
        if kind is None:
            return rule.describe(call)
        if kind not in self._factors:
            with eqn.ctx.manager:
                self._factors[kind] = table.factors_of(call, eqn.outvars[0].aval.dtype)
        return self._factors[kind]


def _folded(call: Call) -> Elements | None:
    """Return the elements of a result that is one known number throughout, or a known index."""
    name, known = call.primitive.name, [own for own in call.constants if own]
    if not known or len(known) < len(call.constants):
        return None
    if name == "broadcast_in_dim" and len(known[0]) == 1:
        return known[0]
    if name == "convert_element_type" and is_a(new := call.params["new_dtype"], "number"):
        # Rounding leaves a float on its side of 1, and a small index is the same at any width.
        if all(is_a(dtype, "floating") for dtype in (new, call.dtypes[0])):
            return known[0]
        return known[0] if all(type(n) is int and 0 <= n < 128 for n in known[0]) else None
    if name == "concatenate" and [(len(own),) for own in known] == list(call.shapes):
        return sum(known, ())
    return None
