"""What a compiled program asks of one rank, and when one program is worse than another."""

from __future__ import annotations

from typing import Any, NamedTuple

from planner.interop.jax.hlo_traffic import Traffic

# For each figure: its name in a printout, how many times jit's it may be, and an allowance on top.
LIMITS = {
    "traffic_bytes": ("traffic", 1.0, 0),
    "matmul_flops": ("matmul flops", 1.02, 0),
    "flops": ("flops", 1.3, 4096),
    "looped_flops": ("flops over all trips of loops", 1.3, 4096),
    "temporary_bytes": ("temporaries", 1.25, 4096),
}


class Footprint(NamedTuple):
    """The figures of a program that XLA has compiled, for one rank and one step."""

    traffic_bytes: int
    matmul_flops: int
    flops: int  # XLA's own count, in which the body of a loop runs once
    looped_flops: int  # the same, with the further trips of each loop
    temporary_bytes: int
    peak_bytes: int  # the arguments, the results and the temporaries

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
        )

    def excesses(self, jit: Footprint) -> list[str]:
        """Return the fields in which this program is too much worse than jit's."""
        return [
            field
            for field, (_, times, allowance) in LIMITS.items()
            if getattr(self, field) > getattr(jit, field) * times + allowance
        ]
