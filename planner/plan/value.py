"""`Plan`: the steps of a reshard, what they cost, and the check that they are valid."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property

from placements import Layout
from placements.kept import kept
from planner.cost.estimate import TICKS_PER_SECOND, step_ticks
from planner.cost.floor import floor_bytes
from planner.cost.rounds import Rounds
from planner.cost.scratch import scratch_bytes
from planner.cost.time_floor import floor_ticks
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.plan.json_format import read_plan, write_plan
from planner.plan.pair import check_pair
from planner.plan.printout import plan_text
from planner.steps.step import Step, Transfer


@dataclass(frozen=True, repr=False)
class Plan:
    """The steps that turn `src` into `dst`. Get one from `plan_reshard` or `Plan.from_json`.

    `stopped_early` is true if the search ran out of its budget, so a cheaper plan may exist.
    """

    src: Layout
    dst: Layout
    steps: tuple[Step, ...]
    _: KW_ONLY
    topology: Topology | None = None
    stopped_early: bool = False
    tiling: Rounds = ()  # how each dim is cut into rounds to fit max_scratch; empty for one

    @property
    def layouts(self) -> list[Layout]:
        """The source, and then the layout after each step."""
        return [self.src, *(step.layout for step in self.steps)]

    @property
    def rank_ids(self) -> list[int]:
        """The ranks of both meshes, in order."""
        return sorted({*self.src.mesh.rank_ids, *self.dst.mesh.rank_ids})

    @property
    def is_custom(self) -> bool:
        """Whether a custom collective does any step."""
        return any(step.custom for step in self.steps)

    @property
    def traffic_bytes(self) -> int:
        """The sum, over the steps, of the most bytes that any one rank sends or receives."""
        return sum([step.traffic_bytes for step in self.steps])

    @kept
    def floor_bytes(self) -> int:
        """A proven lower bound on the traffic of any plan that uses only these ranks."""
        return floor_bytes(self.src, self.dst)

    @kept
    def largest_shard_bytes(self) -> int:
        """The biggest array that a rank holds between steps, the two ends included."""
        largest = max([layout.largest_size for layout in self.layouts])
        return largest * self.src.dtype.itemsize

    @kept
    def scratch_bytes(self) -> int:
        """The most memory that a rank needs beyond its two shards, in any memory order."""
        return scratch_bytes(self.src, self.steps, self.tiling)

    @property
    def rounds(self) -> int:
        """The most rounds that the plan runs in: 1 unless `max_scratch` asked for more."""
        return math.prod(parts * batches for parts, batches in self.tiling)

    @kept
    def estimated_seconds(self) -> float | None:
        """An estimate of the time on the plan's topology, or None without one."""
        if self.topology is None:
            return None
        total = sum(step_ticks(step, self.topology, self.rounds) for step in self.steps)
        return total / TICKS_PER_SECOND

    @kept
    def floor_seconds(self) -> float | None:
        """A proven lower bound on the estimate of any plan of built-in steps on these ranks."""
        if self.topology is None:
            return None
        return floor_ticks(self.src, self.dst, self.topology, self.floor_bytes) / TICKS_PER_SECOND

    def transfers(self) -> Iterator[Transfer]:
        """Yield the direct messages between different ranks, step by step."""
        for index, step in enumerate(self.steps):
            yield from step.transfers_at(index)

    def with_layouts(self, layouts: Sequence[Layout], tiling: Rounds) -> Plan:
        """Return the same steps between other layouts, such as those of a smaller tensor."""
        between = zip(self.steps, layouts, layouts[1:])
        steps = tuple([replace(step, before=old, layout=new) for step, old, new in between])
        return replace(self, src=layouts[0], dst=layouts[-1], steps=steps, tiling=tiling)

    @cached_property
    def checked(self) -> Plan:
        """This plan, once it is known that valid steps lead from `src` to `dst`."""
        check_pair(self.src, self.dst)
        current = self.src
        for number, step in enumerate(self.steps, 1):
            if step.before != current:
                raise PlanError(f"step {number} starts from {step.before}, not from {current}")
            check_pair(current, step.layout)
            try:
                _ = step.action
            except PlanError as error:
                raise PlanError(f"step {number}: {error}") from None
            if step.custom and not (step.has_equal_pieces and self.topology and self.rounds == 1):
                raise PlanError(
                    f"step {number} cannot be custom without equal pieces, a topology and one round"
                )
            current = step.layout
        if current != self.dst:
            raise PlanError(f"the steps end at {current}, not at the target, {self.dst}")
        return self

    def to_json(self) -> str:
        """Return the plan as versioned JSON, which `from_json` reads."""
        return write_plan(self)

    @staticmethod
    def from_json(text: str | bytes) -> Plan:
        """Read a plan and check every step of it."""
        return read_plan(text, Plan)

    def _repr_html_(self) -> str:
        from planner.pictures.plan import plan_fragment  # only a notebook needs it

        return plan_fragment(self)

    def __str__(self) -> str:
        return plan_text(self)

    def __repr__(self) -> str:
        kinds = ", ".join(step.kind for step in self.steps) or "no steps"
        return f"<Plan {self.src} -> {self.dst}: {kinds}; {self.traffic_bytes} bytes>"
