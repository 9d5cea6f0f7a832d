"""`autoshard`: a stand-in for `jax.jit` that plans every layout between the pinned ends."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from placements.errors import brief
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.extras import load
from planner.interop.jax import specs
from planner.interop.jax.choosing import Chosen, choose
from planner.interop.jax.keywords import Form, Marked, Signature, own_specs
from planner.interop.jax.program import Program
from planner.interop.jax.step_plan import StepPlan
from planner.search.reshard import checked_request
from planner.units import byte_count


def autoshard(
    fn: Callable[..., Any],
    *,
    mesh: Any = None,
    in_specs: Any,
    out_specs: Any,
    topology: Topology | None = None,
    max_memory: int | str | None = None,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Sequence[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
    donate_argnames: str | Sequence[str] | None = None,
) -> ShardedStep:
    """Return `fn` compiled for a mesh, with the cheapest layouts between its pinned ends.

    The specs are pytrees of PartitionSpecs or NamedShardings, and `fn` sees whole arrays. The plan
    moves the fewest bytes, or takes the least time on `topology`, and a rank holds at most
    `max_memory`. It is compiled beside `jax.jit`'s own program, which is used if the plan's is
    worse. The other options are `jax.jit`'s.
    """
    if not callable(fn):
        raise PlanError(f"expected a function, not {brief(fn)}")
    checked_request("regular", topology)
    limit = None if max_memory is None else byte_count(max_memory, "max_memory")
    options = Options(
        specs.mesh_of(mesh, in_specs, out_specs), in_specs, out_specs, topology, limit
    )
    static = Marked.of("static", static_argnums, static_argnames)
    donated = Marked.of("donate", donate_argnums, donate_argnames)
    return ShardedStep(fn, options, Signature(fn, static, donated))


class Options(NamedTuple):
    """What every plan of a step has in common."""

    mesh: Any
    in_specs: Any
    out_specs: Any
    topology: Topology | None
    limit: int | None


class ShardedStep:
    """What `autoshard` returns. It is called and lowered as the result of `jax.jit` is."""

    def __init__(self, fn: Callable[..., Any], options: Options, signature: Signature) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._options, self._signature = fn, options, signature
        self._forms: dict[Hashable, Form] = {}
        self._steps: dict[Hashable, PositionalStep] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        step, every = self._step(args, kwargs)
        return step.jitted(every)(*every)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """As a method, a step is given its instance first, which is usually marked as static."""
        return self if instance is None else types.MethodType(self, instance)

    def clear_cache(self) -> None:
        """Forget every plan and program, so that the next call traces the function again."""
        self._steps.clear()

    def plan(self, /, *args: Any, **kwargs: Any) -> StepPlan:
        """Return the plan for some arrays, or for their shapes."""
        step, every = self._step(args, kwargs)
        return step.chosen(every).plan

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return the `jax.stages.Lowered` for some arrays, or for their shapes."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return the shapes and shardings of the results."""
        return self.trace(*args, **kwargs).out_info

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return the `jax.stages.Traced` for some arrays, or for their shapes."""
        step, every = self._step(args, kwargs)
        if not kwargs:
            return step.jitted(every).trace(*every)
        return step.trace_with_keywords(every, sorted(kwargs))

    def _step(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[PositionalStep, tuple[Any, ...]]:
        """Return the step for this way of calling, and all the arguments by position."""
        count, names, options = len(args), sorted(kwargs), self._options
        if (form := self._forms.get((count, *names))) is None:
            form = self._forms[count, *names] = self._signature.form(count, names, options.in_specs)
        every = (*args, *[kwargs[name] for name in names])
        loose = {at: own_specs(every[at], options.mesh) for at in form.loose}
        if (key := (count, *names, *loose.values())) not in self._steps:

            def by_position(*every: Any) -> Any:
                return self._fn(*every[:count], **dict(zip(names, every[count:])))

            if names:
                pinned = form.pinned | {
                    at: tree.unflatten(own) for at, (tree, own) in loose.items()
                }
                options = options._replace(in_specs=tuple(pinned[at] for at in sorted(pinned)))
            name = getattr(self._fn, "__name__", "step")
            self._steps[key] = PositionalStep(by_position, name, options, form)
        return self._steps[key], every


class PositionalStep:
    """One `jax.jit`, whose trace is the program that was chosen.

    So a call costs what jit's does, and jit decides when to plan again: for new shapes, for new
    static arguments, and under new settings such as `default_matmul_precision`.
    """

    def __init__(self, fn: Callable[..., Any], name: str, options: Options, form: Form) -> None:
        self._fn, self._name, self._options, self._form = fn, name, options, form
        self._jitted: Any = None
        # This jit only serves as a cache that knows JAX's settings. Nothing of it is compiled.
        self._cache = load("jax").jit(self._choose, static_argnums=0)

    def _dynamic(self, args: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([arg for at, arg in enumerate(args) if at not in self._form.static])

    def chosen(self, args: Sequence[Any]) -> Chosen:
        """Return the program for some arrays or shapes, and choose it if they are new."""
        static = tuple([(at, type(args[at]), args[at]) for at in self._form.static])
        for at, _, arg in static:
            try:
                hash(arg)
            except TypeError:
                raise PlanError(
                    f"static argument {at} must be hashable, not {brief(arg)}"
                ) from None
        with load("jax").disable_jit(False):
            shapes, tree = specs.shapes_of(self._dynamic(args))
            found: Chosen = self._cache.eval_shape((shapes, tree, static))()
        return found

    def _choose(self, request: tuple[Any, ...]) -> Any:
        """Plan for new shapes or static arguments. Calling the result gives the Chosen."""
        jax, options = load("jax"), self._options
        shapes, tree, static = request

        def with_static(*dynamic: Any) -> Any:
            args = list(dynamic)
            for at, _, arg in static:
                args.insert(at, arg)
            return self._fn(*args)

        program = Program(
            with_static, tree.unflatten(shapes), options.mesh, options.in_specs, options.out_specs
        )
        # Whole arguments are marked as donated, and the program needs the numbers of their leaves.
        numbers = tree.unflatten(range(len(shapes)))
        places = self._dynamic(range(len(numbers) + len(static)))
        donated = jax.tree.leaves(
            [own for at, own in zip(places, numbers) if at in self._form.donated]
        )
        chosen = choose(program, donated, options.topology, options.limit)
        # This is a pytree with no arrays, so jit can return it.
        return jax.tree_util.Partial(lambda: chosen)

    def _traced(self, *args: Any) -> Any:
        """Run the chosen program. This is the function that the jit traces."""
        jax = load("jax")
        leaves = jax.tree.leaves(self._dynamic(args))
        if leaves and not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            # We are under `disable_jit`, or `debug_nans` is looking for the source of a NaN.
            return self._fn(*args)
        chosen = self.chosen(args)
        return chosen.program.out_tree.unflatten(chosen.run(*leaves))

    def _out_shardings(self, program: Program) -> Any:
        results = program.out_tree.unflatten(program.out_shardings)
        return specs.shardings_of(specs.shaped_like(self._options.out_specs, results), program.mesh)

    def jitted(self, args: Sequence[Any]) -> Any:
        """Return the jit. The first call is planned beforehand, for our errors about its specs."""
        if self._jitted is None:
            program, traced = self.chosen(args).program, functools.partial(self._traced)
            traced.__name__ = self._name  # type: ignore[attr-defined]
            self._jitted = load("jax").jit(
                traced,
                in_shardings=specs.shardings_of(self._options.in_specs, program.mesh),
                out_shardings=self._out_shardings(program),
                static_argnums=self._form.static,
                donate_argnums=self._form.donated,
            )
        return self._jitted

    def trace_with_keywords(self, args: Sequence[Any], names: Sequence[str]) -> Any:
        """Trace a jit that takes the last arguments by name. Their shapes carry the shardings."""
        jax, program, count = load("jax"), self.chosen(args).program, len(args) - len(names)
        pairs = zip(program.shapes, program.in_shardings)
        shapes = list(program.in_tree.unflatten([a.update(sharding=b) for a, b in pairs]))
        for at in self._form.static:
            shapes.insert(at, args[at])
        options: dict[str, Any] = {"out_shardings": self._out_shardings(program)}
        for what, marked in (("static", self._form.static), ("donate", self._form.donated)):
            options[f"{what}_argnums"] = [at for at in marked if at < count]
            options[f"{what}_argnames"] = [names[at - count] for at in marked if at >= count]
        by_name = jax.jit(lambda *a, **k: self._traced(*a, *[k[name] for name in names]), **options)
        return by_name.trace(*shapes[:count], **dict(zip(names, shapes[count:])))
