"""What a compiled program asks of one rank, and when one program is worse than another."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from planner.interop.jax.hlo_traffic import Flow, Traffic, Work


class Limit(NamedTuple):
    """A figure may be so many `times` jit's, and an `allowance` more. `label` is for printouts."""

    label: str
    times: float
    allowance: int


LIMITS = {
    "traffic_bytes": Limit("traffic", 1.0, 0),
    "matmul_flops": Limit("matmul flops", 1.02, 0),
    "flops": Limit("flops", 1.3, 4096),
    "looped_flops": Limit("flops over all trips of loops", 1.3, 4096),
    "temporary_bytes": Limit("temporaries", 1.25, 4096),
}


class Footprint(NamedTuple):
    """The figures of a program that XLA has compiled, for one rank and one step."""

    traffic_bytes: int
    matmul_flops: int
    flops: int  # XLA's own count, in which the body of a loop runs once
    looped_flops: int  # the same, with the further trips of each loop
    temporary_bytes: int
    peak_bytes: int  # the arguments, the results and the temporaries
    work: Work = Work()  # the first figures again, apart for each loop and branch

    @classmethod
    def of(cls, compiled: Any) -> Footprint:
        """Read a `jax.stages.Compiled`."""
        traffic, memory = Traffic(compiled.as_text()), compiled.memory_analysis()
        flops = max(round(compiled.cost_analysis().get("flops", 0)), 0)
        ends = memory.argument_size_in_bytes + memory.output_size_in_bytes
        return cls(
            traffic.nbytes,
            traffic.matmul_flops,
            flops,
            flops + traffic.repeated_flops,
            memory.temp_size_in_bytes,
            ends - memory.alias_size_in_bytes + memory.temp_size_in_bytes,
            traffic.work(),
        )

    def excesses(self, jit: Footprint) -> list[str]:
        """Return the fields in which this program is too much worse than jit's, for any data."""
        return [
            field
            for field in LIMITS
            if self._exceeds_in_total(jit, field) or self._may_exceed(jit, field)
        ]

    def excesses_text(self, jit: Footprint) -> str:
        """Return the excesses in words, such as "traffic and temporaries"."""
        return " and ".join(
            LIMITS[field].label
            if self._exceeds_in_total(jit, field)
            else f"{LIMITS[field].label} for some trips of a while_loop or branch of a cond"
            for field in self.excesses(jit)
        )

    def _exceeds_in_total(self, jit: Footprint, field: str) -> bool:
        _, times, allowance = LIMITS[field]
        return bool(getattr(self, field) > getattr(jit, field) * times + allowance)

    def _may_exceed(self, jit: Footprint, field: str) -> bool:
        if field not in Work._fields or not (self.work.flows or jit.work.flows):
            return False
        return _most_over(self.work, jit.work, field) > LIMITS[field].allowance


def _most_over(ours: Work, jit: Work, field: str) -> float:
    """Return the most by which a figure can pass its multiple of jit's, whatever the data.

    10 bytes and 3 for each trip are less than 100 and 2 for each, but only up to 90 trips. So a
    loop that is worse in one trip is worse without bound, and one that is better may never run.
    """
    _, times, allowance = LIMITS[field]
    over: float = getattr(ours, field) - getattr(jit, field) * times
    for flow in ours.flows:
        worst = max(
            _most_over(body, jits_body, field)
            for other in _counterparts(flow, ours, jit)
            for body, jits_body in zip(flow.bodies, other.bodies)
        )
        if not flow.is_loop:
            over += worst
        elif worst > allowance:
            return math.inf
    return over


def _counterparts(flow: Flow, ours: Work, jit: Work) -> list[Flow]:
    """Return each of jit's flows that one of ours may be, or one of no work if jit may lack it.

    They are told apart by their places in the source, or only by their kinds if XLA lost a place.
    """

    def kind(own: Flow) -> tuple[Any, ...]:
        return own.is_loop, len(own.bodies)

    def kind_and_place(own: Flow) -> tuple[Any, ...]:
        return kind(own), own.place

    for key in (kind_and_place, kind):
        alike, found = (
            [own for own in work.flows if key(own) == key(flow)] for work in (ours, jit)
        )
        if len(found) >= len(alike):
            return found
    return [flow._replace(bodies=(Work(),) * len(flow.bodies))]
