"""A job is anything that lowers to a program for each rank: a plan here, a model plan elsewhere."""

from __future__ import annotations

import hashlib
import json
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from placements import Layout
from placements.errors import brief
from placements.regions import Region
from placements.text.writing import cut_short
from planner.errors import PlanError
from planner.plan.value import Plan
from planner.program.host import Host
from planner.program.instructions import BYTE, Buffer, Round, Sizes, Style
from planner.program.lowering import Ends, Peers, lowered, styled
from planner.program.views import Holder
from planner.program.writer import Writer

CACHED_PLANS = 256
Strides = Mapping[str, Sizes | None]  # of the caller's arrays by buffer name; None is C-contiguous
Overflows = Callable[[Any, Any], bool]  # whether a cast of an array to a dtype would overflow


class Port(NamedTuple):
    """An array that a rank brings to a job, or gets from it. `tensor` is its name in a model."""

    buffer: Buffer
    shape: Sizes
    rank: int
    tensor: str = ""

    @staticmethod
    def of(layout: Layout, rank: int, side: str, tensor: str = "") -> Port:
        """Return the port for a rank's shard. `side` is "source" or "target"."""
        name = f"{side} {tensor}" if tensor else side
        return Port(Buffer(name, layout.dtype), layout.local_shape(rank), rank, tensor)

    def holder(self, region: Region, strides: Strides) -> Holder:
        """Return the port's array as the lowering sees it."""
        return Holder.strided(self.buffer, region, strides[self.buffer.name])


class Subject(NamedTuple):
    """What the ranks of a job agree on: a digest of all that decides its messages, and its ranks.

    `text` names the job in errors.
    """

    digest: bytes
    text: str
    ranks: Sequence[int]


class Job(ABC):
    """What a backend needs to know of the thing that it runs."""

    steps: int  # instructions that communicate are numbered below this
    customs: frozenset[tuple[str, str]] = frozenset()  # (name, kind) of its custom collectives
    # The traffic that can go in column-major order, which is faster between Fortran's arrays.
    order_bytes: int = 0
    # The traffic that `rounds_on_host` could read from shared memory, in place of messages.
    shared_bytes: int = 0
    # Whether a backend may keep every view of a run, to use them again: see backends/replay.py.
    can_replay: bool = False

    def __init__(self) -> None:
        # Backends keep their index work here, so that it goes when the job or the transport does.
        self.by_transport = weakref.WeakKeyDictionary[Any, Any]()

    @property
    @abstractmethod
    def subject(self) -> Subject:
        """What the ranks agree on. It is the same in every process."""

    @abstractmethod
    def ports(self, rank: int) -> tuple[list[Port], list[Port]]:
        """Return the arrays that a rank brings, and those that it gets."""

    @abstractmethod
    def arrays(
        self, ports: tuple[list[Port], list[Port]], rank: int, given: Any, out: Any
    ) -> tuple[Sequence[Any], Sequence[Any] | None]:
        """Return the caller's arguments port by port. Without `out`, the second is None."""

    @abstractmethod
    def result(self, ports: list[Port], targets: list[Any]) -> Any:
        """Return a rank's results in the form that the caller expects."""

    @abstractmethod
    def rounds(self, rank: int, strides: Strides, style: Style) -> Iterator[Round]:
        """Yield a rank's program, for arrays with these strides."""

    def rounds_on_host(
        self, rank: int, strides: Strides, style: Style, host: Host
    ) -> Iterator[Round]:
        """The same, but reading what the host's other ranks share. A job need not do that."""
        return self.rounds(rank, strides, style)

    def check_values(self, rank: int, sources: Mapping[str, Any], overflows: Overflows) -> None:
        """Refuse values that the job would spoil. `sources` are a rank's arrays, by name."""
        return

    def spare_bytes(self, used: int) -> int:
        """Return how much more scratch than `used` a rank may take."""
        return 0


class PlanJob(Job):
    """One plan. A rank brings one array or None, and gets one or None."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan, self.steps = plan, len(plan.steps)
        self.customs = frozenset((step.custom, step.kind) for step in plan.steps if step.custom)
        # A custom function is promised its pieces in row-major order.
        if sum(length > 1 for length in plan.src.shape) > 1 and not self.customs:
            self.order_bytes = plan.traffic_bytes
        # Such a function may also run other plans, which would use the same shared scratch.
        self.shared_bytes = 0 if self.customs else plan.traffic_bytes
        self.can_replay = plan.rounds == 1 and not self.customs  # in rounds, memory is short
        self._styled: dict[tuple[Style, bool], Plan] = {}

    @cached_property
    def subject(self) -> Subject:
        plan = self.plan
        parts = [
            plan.src.shape,
            plan.src.dtype.name,
            [(str(layout.mesh), str(layout)) for layout in plan.layouts],
            [(step.kind, step.tiers, step.custom) for step in plan.steps],
            plan.tiling,
        ]
        digest = hashlib.blake2b(json.dumps(parts).encode(), digest_size=16).digest()
        return Subject(digest, _plan_text(plan), plan.rank_ids)

    def ports(self, rank: int) -> tuple[list[Port], list[Port]]:
        src, dst = self.plan.src, self.plan.dst
        return (
            [Port.of(src, rank, "source")] if rank in src.mesh else [],
            [Port.of(dst, rank, "target")] if rank in dst.mesh else [],
        )

    def arrays(
        self, ports: tuple[list[Port], list[Port]], rank: int, given: Any, out: Any
    ) -> tuple[Sequence[Any], Sequence[Any] | None]:
        if given is not None and not ports[0]:
            raise PlanError(
                f"rank {rank} is not in the source mesh {brief(str(self.plan.src.mesh))}, "
                "so it must pass None"
            )
        return (given,), None if out is None else (out,)

    def result(self, ports: list[Port], targets: list[Any]) -> Any:
        return targets[0] if targets else None

    def rounds(self, rank: int, strides: Strides, style: Style) -> Iterator[Round]:
        return lowered(self._plan_in(style), rank, *self._ends(rank, strides), style)

    def rounds_on_host(
        self, rank: int, strides: Strides, style: Style, host: Host
    ) -> Iterator[Round]:
        plan, source = self.plan, Buffer("source", self.plan.src.dtype)
        peers = Peers(host, lambda peer: self._ends(peer, host.strides(peer)))
        # If all is read from the sources, smaller chunks pay. A plan of more steps keeps its
        # chunks, as its shared scratch was sized for them before the host was known.
        reads_sources = (
            len(plan.steps) == 1
            and host.has_all(plan.rank_ids)
            and all(host.shares(owner, source) for owner in plan.src.mesh.rank_ids)
        )
        ends = self._ends(rank, strides)
        return lowered(self._plan_in(style, reads_sources), rank, *ends, style, peers=peers)

    def _plan_in(self, style: Style, reads_sources: bool = False) -> Plan:
        if (style, reads_sources) not in self._styled:
            self._styled[style, reads_sources] = styled(self.plan, style, reads_sources)
        return self._styled[style, reads_sources]

    def _ends(self, rank: int, strides: Strides) -> Ends:
        source, target = (
            ports[0].holder(end.owned(rank), strides) if ports else None
            for ports, end in zip(self.ports(rank), (self.plan.src, self.plan.dst))
        )
        return source, target

    def spare_bytes(self, used: int) -> int:
        return self.plan.scratch_bytes - used if self.plan.rounds == 1 else 0


def program_of(
    job: Job, rank: int, strides: Strides, style: Style, host: Host | None
) -> Iterator[Round]:
    """Yield a rank's whole program. With a host, it ends when no other rank reads its arrays."""
    if host is None:
        yield from job.rounds(rank, strides, style)
        return
    for instructions, scratch in job.rounds_on_host(rank, strides, style, host):
        private = {it: nbytes for it, nbytes in scratch.items() if not host.shares(rank, it)}
        yield Round(instructions, private)
    writer = Writer(rank, BYTE)
    signals = writer.signals(host.peers(rank))
    writer.communicate(0, signals, signals)
    yield writer.round


def checked_plan(plan: object) -> Plan:
    """Return a plan whose steps are known to be valid."""
    if not isinstance(plan, Plan):
        raise PlanError(f"expected a Plan, from plan_reshard or Plan.from_json, not {brief(plan)}")
    return plan.checked


job_of = lru_cache(maxsize=CACHED_PLANS)(PlanJob)


@lru_cache(maxsize=256)
def full_layout_text(layout: Layout) -> str:
    """Return a tensor's dtype, shape, placements and mesh, which differ for any two layouts."""
    return f"{layout.dtype.name}{list(layout.shape)} as {layout} on {layout.mesh}"


def _plan_text(plan: Plan) -> str:
    src, dst = plan.src, plan.dst
    ends = [f"{layout} on {layout.mesh}" for layout in (src, dst)]
    ends = [cut_short(text, 100) for text in ends]
    kinds = ", ".join(step.kind for step in plan.steps) or "no steps"
    rounds = f" in {plan.rounds} rounds" if plan.rounds > 1 else ""
    return f"{src.dtype.name}{list(src.shape)} from {ends[0]} to {ends[1]} by {kinds}{rounds}"
