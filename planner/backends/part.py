"""One rank's part in a job: check its arrays, and find the program that suits them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from placements.errors import brief
from planner.backends.interpreter import Program
from planner.backends.transport import Arrays
from planner.errors import PlanError
from planner.program.host import Host
from planner.program.instructions import Sizes, Style
from planner.program.jobs import Job, program_of

_CACHED_PROGRAMS = 8

_Value = TypeVar("_Value")


@dataclass(slots=True)
class Bound:
    """A rank's arrays for one run, once they are checked."""

    memory: dict[str, Any]  # by buffer name; the scratch is still to be added
    strides: tuple[Sizes | None, ...]  # port by port
    targets: list[Any]
    like: Any  # one of the arrays, which tells the device


class Part:
    """What a rank works out about a job. It holds no array, so it is cheap to keep."""

    def __init__(self, job: Job, rank: int, arrays: Arrays) -> None:
        self.job, self.rank, self.arrays = job, rank, arrays
        self.ports = job.ports(rank)
        self._programs: dict[tuple[Any, ...], Program] = {}
        self.names = [port.buffer.name for ports in self.ports for port in ports]
        shapes = [port.shape for ports in self.ports for port in ports]
        self.contiguous: tuple[None, ...] = (None,) * len(shapes)
        sources, targets = self.ports  # a single plan has one of each, under no tensor's name
        is_pair = len(sources) == len(targets) == 1 and not sources[0].tensor
        self._pair = (sources[0], targets[0]) if is_pair else None
        self._matrices = []  # for each port whose order matters, its first and last long dim
        for at, shape in enumerate(shapes):
            long = [dim for dim, length in enumerate(shape) if length > 1]
            if len(long) > 1 and 0 not in shape:
                self._matrices.append((at, long[0], long[-1]))

    def bind(self, given: Any, out: Any, order: str = "C") -> Bound:
        """Check the caller's arrays, and make any that are missing for the results."""
        if self._pair and (plain := self.arrays.plain_memory(self._pair, given, out)):
            return Bound(*plain, [out], out)
        arrays, (source_ports, target_ports) = self.arrays, self.ports
        shards, outs = self.job.arrays(self.ports, self.rank, given, out)
        memory, strides, targets, sources, like = {}, [], [], {}, None
        try:
            for at, port in enumerate(source_ports):
                like = sources[port.tensor] = arrays.source(port, shards[at], like)
                memory[port.buffer.name], steps = arrays.memory_of(like)
                strides.append(steps)
            for at, port in enumerate(target_ports):
                if outs is None:
                    targets.append(like := arrays.empty(port, order, like))
                else:
                    like = arrays.target(port, outs[at], sources.get(port.tensor), like)
                    targets.append(outs[at])
                memory[port.buffer.name], steps = arrays.memory_of(like)
                strides.append(steps)
        except PlanError as error:
            if port.tensor:
                raise PlanError(f"tensor {brief(port.tensor)}: {error}") from None
            raise error from None
        self.job.check_values(self.rank, sources, arrays.overflows)
        return Bound(memory, tuple(strides), targets, like)

    def program(
        self,
        strides: tuple[Sizes | None, ...],
        style: Style,
        column_major: bool = False,
        host: Host | None = None,
    ) -> Program:
        """Return the program for arrays with these strides."""
        if (program := self._programs.get(key := (strides, style, column_major, host))) is None:
            style = style._replace(column_major=column_major)
            by_name = dict(zip(self.names, strides))
            rounds = functools.partial(program_of, self.job, self.rank, by_name, style, host)
            program = keep(self._programs, key, Program(rounds, self.arrays), _CACHED_PROGRAMS)
        return program

    def suits_column_major(self, strides: Sequence[Sizes | None]) -> bool:
        """Tell whether none of these arrays has its last dim nearer in memory than its first."""
        for at, first, last in self._matrices:
            if (steps := strides[at]) is None or abs(steps[first]) >= abs(steps[last]):
                return False
        return True


def keep(cache: dict[Any, _Value], key: Any, value: _Value, most: int) -> _Value:
    """Store a value, and return it. If the cache then has more than `most`, the oldest goes."""
    cache[key] = value
    if len(cache) > most:
        del cache[next(iter(cache))]
    return value


def checked_order(order: object) -> str:
    """Return the memory order that new results are to have."""
    if not isinstance(order, str) or order not in ("C", "F"):
        raise PlanError(f"order must be 'C' or 'F', not {brief(order)}")
    return order
