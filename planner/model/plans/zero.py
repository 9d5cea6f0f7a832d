"""Group-sharded (ZeRO) training: the layouts of parameters, gradients and optimizer state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

from placements import Layout
from placements.dtypes import as_dtype, is_float
from placements.errors import brief, listed
from placements.spans import axis_spans
from planner.cost.topology import Topology
from planner.errors import PlanError, within
from planner.model.plans.ends import retyped
from planner.model.plans.plan import plan_model
from planner.model.plans.value import ModelPlan
from planner.model.sync.bounds import held_bytes
from planner.model.tensors import checked_name
from planner.search.uneven.recutting import scattered

LEVELS = ("os", "os_g", "p_g_os")
Layouts = dict[str, Layout]


class Memory(NamedTuple):
    """The bytes that a rank keeps from step to step."""

    params: int
    grads: int
    optimizer: int


@dataclass(frozen=True, repr=False)
class GroupSharded:
    """The layouts of one level, each a dict by tensor name. Get one from `group_sharded`.

    compute    the parameters as forward and backward use them
    addends    the gradients as backward makes them: a Partial along the axis
    owned      the part of each parameter, and of its reduced gradient, that a rank updates
    params     the parameters as kept: `compute`, or `owned` at p_g_os
    grads      the gradients as kept: `addends` at os, or else `owned`
    optimizer  each state of each parameter, under "parameter.state", cut as `owned` is
    """

    level: str
    compute: Layouts
    addends: Layouts
    owned: Layouts
    params: Layouts
    grads: Layouts
    optimizer: Layouts
    _topology: Topology | None = field(compare=False)

    @cached_property
    def memory_bytes(self) -> dict[int, Memory]:
        """What each rank keeps. Activations, and whole tensors while in use, come on top."""
        ranks = self.gather_params.rank_ids
        held = cache(lambda layout: held_bytes(layout, ranks))
        columns = [
            sum(map(held, layouts.values()), 0 * ranks).tolist()
            for layouts in (self.params, self.grads, self.optimizer)
        ]
        return {rank: Memory(*row) for rank, *row in zip(ranks.tolist(), *columns)}

    def _plan(self, src: Layouts, dst: Layouts) -> ModelPlan:
        return plan_model(src, src, dst, topology=self._topology)

    @cached_property
    def reduce_grads(self) -> ModelPlan:
        """The plan from `addends` to `owned`: a reduce-scatter."""
        return self._plan(self.addends, self.owned)

    @cached_property
    def gather_params(self) -> ModelPlan:
        """The plan from `owned` to `compute`: an all-gather."""
        return self._plan(self.owned, self.compute)

    @cached_property
    def slice_params(self) -> ModelPlan:
        """The plan from `compute` to `owned`, which sends nothing."""
        return self._plan(self.compute, self.owned)

    @property
    def reshards(self) -> tuple[tuple[str, ModelPlan], ...]:
        """One training step's reshards in order, each with when it runs."""
        if self.level == "p_g_os":
            return (
                ("before forward", self.gather_params),
                ("before backward", self.gather_params),
                ("after backward", self.reduce_grads),
            )
        return (
            ("before the update" if self.level == "os" else "after backward", self.reduce_grads),
            ("before the update", self.slice_params),
            ("after the update", self.gather_params),
        )

    def __repr__(self) -> str:
        return f"<GroupSharded {self.level}: {len(self.params)} tensors>"


def group_sharded(
    layouts: Mapping[str, Layout],
    level: str,
    *,
    axis: str = "dp",
    reduce: str = "avg",
    states: Sequence[str] = ("moment1", "moment2"),
    state_dtype: Any = "float32",
    topology: Topology | None = None,
) -> GroupSharded:
    """Derive a level's layouts from those of the parameters, which `axis` must replicate.

    The levels shard the optimizer state (os), also the gradients (os_g), and also the parameters
    (p_g_os). Integer and bool tensors have no gradient or state.
    """
    if not isinstance(level, str) or level not in LEVELS:
        raise PlanError(f"level must be one of {', '.join(LEVELS)}, not {brief(level)}")
    if not isinstance(reduce, str) or reduce not in ("avg", "sum"):
        raise PlanError(f"gradients are reduced by 'avg' or 'sum', not {brief(reduce)}")
    if not isinstance(layouts, Mapping) or not layouts:
        raise PlanError(f"expected a dict of Layouts, as from Rules.layouts, not {brief(layouts)}")
    dtype, suffixes = as_dtype(state_dtype), list(map(checked_name, listed(states, "states")))
    derive = cache(lambda layout: _derived(layout, axis, reduce))
    addends, owned, optimizer = {}, {}, {}
    for name, layout in layouts.items():
        with within(f"tensor {brief(checked_name(name))}"):
            if not isinstance(layout, Layout):
                raise PlanError(f"expected a Layout, as from Rules.layouts, not {brief(layout)}")
            partial, part = derive(layout)
        owned[name] = part
        if is_float(layout.dtype) or layout.dtype.kind == "c":
            addends[name] = partial
            kept = layout.dtype if layout.dtype.kind == "c" else dtype
            for key in (f"{name}.{suffix}" for suffix in suffixes):
                if key in layouts or key in optimizer:
                    raise PlanError(f"the state {brief(key)} needs another name: that one is taken")
                optimizer[key] = retyped(part, kept)
    if not addends:
        raise PlanError("no tensor has a float dtype, so there is nothing to train")
    compute = dict(layouts)
    params = owned if level == "p_g_os" else compute
    grads = addends if level == "os" else {name: owned[name] for name in addends}
    return GroupSharded(level, compute, addends, owned, params, grads, optimizer, topology)


def _derived(layout: Layout, axis: str, op: str) -> tuple[Layout, Layout]:
    """Return the layout with the axis Partial, and with it cutting the dim that it cuts best."""
    index = layout.mesh.axis_index(axis)
    if layout.partial_axes or not layout.placements[index].is_replicated():
        raise PlanError(
            f"its layout, {layout}, must replicate it along {brief(axis)} and have no Partial; "
            "give the layouts that forward uses"
        )
    if layout.mesh.shape[index] == 1:
        return layout, layout
    partial = Layout.from_splits(layout.mesh, layout.dtype, layout.dim_splits, ((index, op),))
    return partial, scattered(layout, [*axis_spans(layout.mesh, [index])], None) or layout
