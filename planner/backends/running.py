"""Check, agree, run: what every backend of real ranks does with a job, over its own Transport."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any, Self

from placements.errors import brief
from planner.backends.custom import functions_for, run_custom
from planner.backends.interpreter import SCRATCH, Batch, Calling, Program
from planner.backends.part import Bound, Part, checked_order
from planner.backends.transport import UNSHARED, Channel, Memory, Transport
from planner.cost.custom import CustomCollective, declared
from planner.errors import PlanError
from planner.plan.value import Plan
from planner.program.host import Host
from planner.program.jobs import Job, checked_plan, job_of

# Messages are in column-major order if all ranks' arrays are, which takes an agreement to find out.
# Without `check`, a prepared job of VOTE_ONCE_BYTES or more has that vote at its first call. From
# VOTE_ALWAYS_BYTES on it votes at every call, as the vote no longer shows in the time.
VOTE_ONCE_BYTES, VOTE_ALWAYS_BYTES = 2**14, 2**23


class Backend:
    """Runs plans over a transport. A backend may also have its own subclass of `Prepared`."""

    def __init__(
        self,
        transport: Transport,
        collectives: tuple[CustomCollective, ...],
        prepared_class: Callable[..., Prepared] | None = None,
    ) -> None:
        self.transport, self._collectives = transport, collectives
        self._prepared_class = prepared_class or Prepared
        self.rank: int = transport.rank
        self.size: int = transport.size

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def close(self) -> None:
        """Free what the backend holds. Its prepared plans stop working."""
        self.transport.close()

    def prepare(self, plan: Plan, *, check: bool = False, order: str = "C") -> Prepared:
        """Agree on the plan and do its index work. Return a function of `(local, *, out=None)`.

        The function checks its own rank's arrays, and raises on that rank alone. With `check`, it
        also agrees with the other ranks at each call, as `run` does, so that they all raise.
        """
        prepared = self.prepared(job_of(checked_plan(plan)), bool(check), order)
        prepared.get_ready()
        return prepared

    def run(self, plan: Plan, local: Any, *, out: Any = None, order: str = "C") -> Any:
        """Return this rank's target shard. A rank outside a mesh passes or gets None.

        The result is `out`, or else a new array in `order`, "C" or "F". If the ranks bring
        different plans, or one has a wrong array, all raise the same PlanError.
        """
        return self.prepared(job_of(checked_plan(plan)), True, order)(local, out=out)

    def prepared(self, job: Job, check: bool, order: str = "C") -> Prepared:
        """Return the function that runs any job. This sends nothing."""
        self.transport.check_open()
        return self._prepared_class(self.transport, job, self._collectives, check, order)

    def run_job(self, job: Job, given: Any, out: Any) -> Any:
        """Check, agree on and run any job."""
        return self.prepared(job, True)(given, out=out)


def checked_options(
    collectives: Iterable[CustomCollective], reductions: str
) -> tuple[tuple[CustomCollective, ...], bool]:
    """Return a backend's custom collectives, and whether it uses the library's reductions."""
    if not isinstance(reductions, str) or reductions not in ("ordered", "library"):
        raise PlanError(f"reductions must be 'ordered' or 'library', not {brief(reductions)}")
    return declared(collectives), reductions == "library"


def _part_and_channel(transport: Transport, job: Job) -> tuple[Part, Channel | None, str | None]:
    """Return a rank's part, its channel unless it has no part, and why the job cannot run."""
    known = job.by_transport
    if (found := known.get(transport)) is None:
        subject, fault = job.subject, None
        if (last := subject.ranks[-1]) >= transport.size:
            fault = f"the plan uses rank {last}, and there are only {transport.size} ranks"
            subject = subject._replace(ranks=[r for r in subject.ranks if r < transport.size])
        channel = transport.channel(subject) if transport.rank in subject.ranks else None
        if fault and channel is None:
            raise PlanError(fault)
        found = known[transport] = Part(job, transport.rank, transport.arrays), channel, fault
    return found


def carry_out(
    channel: Channel,
    program: Program,
    memory: Memory,
    custom: Callable[[Channel, Calling], None] | None = None,
) -> None:
    """Run a program, with its traffic on a channel. `custom` does its custom collectives."""
    for traffic in program.run(memory):
        if isinstance(traffic, Batch):
            channel.move(traffic.sends, traffic.receives)
        elif custom is not None and traffic.call.custom is not None:
            custom(channel, traffic)
        else:
            channel.call(*traffic)


class Prepared:
    """A job made ready on one rank. Call it with the local shard.

    On the host it holds its scratch until it is dropped. Those that need as much share it.
    """

    def __init__(
        self,
        transport: Transport,
        job: Job,
        collectives: tuple[CustomCollective, ...],
        check: bool,
        order: str,
    ) -> None:
        self._transport, self._job, self._order = transport, job, order
        self._part, self._channel, self._fault = _part_and_channel(transport, job)
        # Whether every call starts with an agreement, and whether the next one must in any case.
        self._always_agrees = check or bool(job.customs)
        self._must_vote = transport.on_host and job.order_bytes >= VOTE_ONCE_BYTES
        self._column_major = False  # the order of the messages, as the ranks last agreed
        self._scratch: Any = None
        self._last: tuple[Any, bool, Program] | None = None  # strides, order, and their program
        try:
            checked_order(order)
            self._functions = functions_for(job.customs, collectives) if job.customs else {}
        except PlanError as error:
            self._fault = self._fault or str(error)

    def get_ready(self) -> None:
        """Agree on the job, and do ahead of time what a call with C-contiguous arrays would."""
        if (channel := self._channel) is None:
            return
        complaint, wish = self._fault, self._order == "F" and self._job.order_bytes > 0
        try:
            if not (complaint or wish):
                if self._transport.on_host:
                    self._ready_program(channel, self._part.contiguous, False, None)
                else:  # the device of the scratch is not known yet
                    self._part.program(self._part.contiguous, channel.style)
        except Exception as error:
            complaint = self._complaint(error)
        option = " with check=True" if self._always_agrees else ""
        self._column_major = channel.agree(complaint, option, wish)

    def __call__(self, local: Any, *, out: Any = None) -> Any:
        """Return this rank's result: `out` if that is given, and else a new array."""
        self._transport.check_open()
        part, channel = self._part, self._channel
        if channel is None:
            return self._job.result([], [])
        if self._always_agrees or self._must_vote or self._fault:
            bound, program = self._agreed(channel, local, out)
        else:
            bound = part.bind(local, out, self._order)
            last = self._last
            if last and last[0] == bound.strides and last[1] == self._column_major:
                program = last[2]
            else:
                strides, column_major = bound.strides, self._column_major
                program = self._ready_program(channel, strides, column_major, bound.like)
                if self._transport.on_host:  # where the scratch is kept too
                    self._last = strides, column_major, program
        try:
            self._run(channel, program, bound)
        except BaseException:
            channel.abandon()
            raise
        return self._job.result(part.ports[1], bound.targets)

    def _run(self, channel: Channel, program: Program, bound: Bound) -> None:
        """Run a program, now that its arrays are checked and the ranks have agreed."""
        bound.memory[SCRATCH] = self._scratch
        if not self._transport.on_host:
            self._scratch = None
        carry_out(channel, program, bound.memory, self._run_custom)

    def _run_custom(self, channel: Channel, calling: Calling) -> None:
        move = functools.partial(channel.move, exactly=True)
        run_custom(calling, self._part.rank, self._functions[str(calling.call.custom)], move)

    def _agreed(self, channel: Channel, local: Any, out: Any) -> tuple[Bound, Program]:
        """Check the arrays, and agree on the job and on the order of its messages.

        The memory for either outcome is got first, so that nothing can fail once data moves.
        """
        try:
            if self._fault:
                raise PlanError(self._fault)
            bound = self._part.bind(local, out, self._order)
            wish = self._wishes_columns(bound)
            by_rows = by_columns = self._ready_program(channel, bound.strides, False, bound.like)
            if wish:
                by_columns = self._ready_program(channel, bound.strides, True, bound.like)
        except Exception as error:
            if self._always_agrees:
                channel.agree(self._complaint(error), "", False)
            raise
        self._before_agreeing(bound)
        self._vote(channel, wish)
        return bound, by_columns if self._column_major else by_rows

    def _wishes_columns(self, bound: Bound) -> bool:
        return self._job.order_bytes > 0 and self._part.suits_column_major(bound.strides)

    def _vote(self, channel: Channel, wish: bool) -> None:
        """Agree on a call, and on whether its messages are column-major."""
        option = "" if self._always_agrees else " once prepared"
        self._column_major = channel.agree(None, option, wish)
        if self._job.order_bytes < VOTE_ALWAYS_BYTES:
            self._must_vote = False

    def _before_agreeing(self, bound: Bound) -> None:
        """A backend may look at a call's arrays here, to agree on more than the job."""

    def _ready_program(
        self,
        channel: Channel,
        strides: Any,
        column_major: bool,
        like: Any,
        host: Host | None = None,
    ) -> Program:
        """Return the program for these strides, and see that the scratch is large enough for it."""
        program = self._part.program(strides, channel.style, column_major, host)
        needed = program.scratch_bytes
        if needed is not None and (self._scratch is None or len(self._scratch) < needed):
            self._scratch = None  # free the old one first
            # A custom function may run other plans on this backend while the scratch is in use.
            spare = UNSHARED if self._job.customs else max(0, self._job.spare_bytes(needed))
            self._scratch = self._part.arrays.scratch(needed, like, spare)
        return program

    def _complaint(self, error: Exception) -> str:
        if isinstance(error, PlanError):
            return str(error)
        is_memory = isinstance(error, MemoryError)
        cause = "ran out of memory" if is_memory else "could not start the plan"
        return f"rank {self._part.rank} {cause}: {type(error).__name__}: {error}"
