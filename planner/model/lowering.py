"""Lower a model plan to the program of one rank: what it keeps, packs, sends and unpacks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from placements.errors import brief
from placements.regions import Region, region_size
from planner.backends.emulator.backend import Emulator, check_memory
from planner.backends.running import Backend
from planner.errors import PlanError
from planner.model.base_plan import BaseModelPlan
from planner.model.sync.phases import Message
from planner.model.sync.reductions import Stack
from planner.program.instructions import BYTE, Buffer, Round, Style, View
from planner.program.jobs import Job, Port, Strides, Subject
from planner.program.lowering import lowered, styled
from planner.program.views import Holder
from planner.program.writer import Writer

# A piece this large travels by itself, straight from and into the shards where it can.
ALONE_BYTES = 2**17

Holders = Mapping[str, Holder]  # where a rank has its shard of each tensor, on one side
_SIDES = ("source", "target")


class ModelJob(Job):
    """A model plan. A rank brings {name: array}, and gets the same."""

    def __init__(self, plan: BaseModelPlan) -> None:
        super().__init__()
        self.plan = plan
        self._layouts = (
            {name: cost.src for name, cost in plan.tensors.items()},
            {name: cost.dst for name, cost in plan.tensors.items()},
        )
        self.steps = plan.rounds + sum(len(s.plan.steps) * len(s.batches) for s in plan.stacks)

    @cached_property
    def subject(self) -> Subject:
        plan = self.plan
        return Subject(plan.digest, f"a model of {len(plan.tensors)} tensors", plan.ranks)

    def ports(self, rank: int) -> tuple[list[Port], list[Port]]:
        sources, targets = (
            [Port.of(end, rank, side, name) for name, end in ends.items() if rank in end.mesh]
            for side, ends in zip(_SIDES, self._layouts)
        )
        return sources, targets

    def arrays(
        self, ports: tuple[list[Port], list[Port]], rank: int, given: Any, out: Any
    ) -> tuple[Sequence[Any], Sequence[Any] | None]:
        shards = self._listed(ports[0], {} if given is None else given, f"rank {rank}'s shards")
        return shards, None if out is None else self._listed(ports[1], out, f"rank {rank}'s out")

    def _listed(self, ports: list[Port], arrays: object, what: str) -> list[Any]:
        if not isinstance(arrays, Mapping):
            raise PlanError(
                f"{what} must be a dict from name to array, not a {type(arrays).__name__}"
            )
        names = {port.tensor for port in ports}
        for name, array in arrays.items():
            if name not in names and array is not None:
                why = "is on other ranks" if name in self.plan.tensors else "is not in the plan"
                raise PlanError(f"{what} has {brief(name)}, which {why}")
        return [arrays.get(port.tensor) for port in ports]

    def result(self, ports: list[Port], targets: list[Any]) -> dict[str, Any]:
        return {port.tensor: target for port, target in zip(ports, targets)}

    def holders(self, rank: int, strides: Strides) -> tuple[Holders, Holders]:
        """Return where a rank has each tensor's shard, before and after.

        A holder may have another dtype than its tensor travels in. The copies then cast.
        """
        sources, targets = (
            {port.tensor: port.holder(ends[port.tensor].owned(rank), strides) for port in ports}
            for ports, ends in zip(self.ports(rank), self._layouts)
        )
        return sources, targets

    def rounds(self, rank: int, strides: Strides, style: Style) -> Iterator[Round]:
        plan, (sources, targets) = self.plan, self.holders(rank, strides)
        writer = Writer(rank, BYTE)
        for names, _, _, piece in plan.kept_pieces(rank):
            for name in names:
                writer.copy(piece, targets[name], sources[name])
        yield writer.round
        for number, messages in enumerate(plan.rounds_of(rank)):
            yield self._round(rank, number, messages, sources, targets)
        step = plan.rounds
        for stack in plan.stacks:
            stack = stack._replace(plan=styled(stack.plan, style))
            for names in stack.batches:
                yield from _stack_rounds(stack, names, rank, (sources, targets), style, step)
                step += len(stack.plan.steps)

    def _round(
        self, rank: int, number: int, messages: list[Message], sources: Holders, targets: Holders
    ) -> Round:
        """Pack the small pieces of each message together, and send each large one by itself."""
        writer, unpacking = Writer(rank, BYTE), []
        sends: list[tuple[int, View]] = []
        receives: list[tuple[int, View]] = []
        for message in messages:
            sending = message.sender == rank
            peer, parcels = (message.receiver, sends) if sending else (message.sender, receives)
            holders = sources if sending and not message.relayed else targets
            for pieces in self._parcels(message):
                name, region, dtype = pieces[0]
                is_alone = len(pieces) == 1 and holders[name].buffer.dtype == dtype
                if is_alone and (flat := holders[name].flat(region)) is not None:
                    parcels.append((peer, flat))
                    continue
                start = writer.staged = writer.staged + -writer.staged % dtype.itemsize
                for name, region, dtype in pieces:
                    at = writer.stage(region_size(region) * dtype.itemsize).offset
                    packed = Holder.packed(Buffer(writer.staging.name, dtype), region, at)
                    if sending:
                        writer.copy(region, packed, holders[name])
                    else:
                        unpacking.append((region, holders[name], packed))
                parcels.append((peer, View.flat(writer.staging, start, writer.staged - start)))
        writer.communicate(number, sends, receives)
        for region, holder, packed in unpacking:
            writer.copy(region, holder, packed)
        return writer.round

    def _parcels(self, message: Message) -> list[list[tuple[str, Region, Any]]]:
        """Group a message's pieces. The widest types come first, so each piece is aligned."""
        parcels: list[list[tuple[str, Region, Any]]] = []
        is_open = False
        for name, region in message.pieces:
            dtype = self.plan.tensors[name].src.dtype
            is_small = region_size(region) * dtype.itemsize < ALONE_BYTES
            if not (is_open and is_small):
                parcels.append([])
            parcels[-1].append((name, region, dtype))
            is_open = is_small
        return parcels


def _stack_rounds(
    stack: Stack,
    names: tuple[str, ...],
    rank: int,
    holders: tuple[Holders, Holders],
    style: Style,
    step: int,
) -> Iterator[Round]:
    """Yield the rounds of tensors that share one ordinary plan, stacked along a new first dim."""
    plan = stack.plan
    packing, unpacking = Writer(rank, plan.src.dtype), Writer(rank, plan.src.dtype)
    ends: list[Holder | None] = []
    for side, layout, held in zip(_SIDES, (plan.src, plan.dst), holders):
        ends.append(end := held.get(names[0]))
        if end is None or (len(names) == 1 and end.buffer.dtype == layout.dtype):
            continue
        ends[-1] = stacked = packing.scratch(f"stacked {side}s", layout.owned(rank))
        each = region_size(end.region) * layout.dtype.itemsize
        for index, name in enumerate(names):
            slot = Holder.packed(stacked.buffer, end.region, index * each)
            if side == "source":
                packing.copy(end.region, slot, held[name])
            else:
                unpacking.copy(end.region, held[name], slot)
    yield packing.round
    for one in chain(lowered(plan, rank, ends[0], ends[1], style, step), [unpacking.round]):
        yield Round(one.instructions, packing.round.scratch | one.scratch)


def run_model(job: ModelJob, backend: object, shards: Any, out: Any) -> dict[Any, Any]:
    """Return the target shards: by rank and name on the emulator, and elsewhere by name."""
    if isinstance(backend, Backend):
        return backend.run_job(job, shards, out)  # type: ignore[no-any-return]
    if not isinstance(backend, Emulator):
        raise PlanError(
            "a model plan runs on an Emulator(), an MPIBackend() or a TorchBackend(), not on "
            f"{brief(backend)}; for another transport, see messages and write_lists"
        )
    for what, arrays in (("shards", shards), ("out", {} if out is None else out)):
        form = f"on the emulator, {what} is {{rank: {{name: array}}}}"
        if not isinstance(arrays, Mapping):
            raise PlanError(f"{form}, not {brief(arrays)}")
        if strays := [rank for rank in arrays if rank not in job.plan.sent_bytes]:
            raise PlanError(
                f"{form}, and {brief(strays[0])} is not one of the plan's ranks, "
                f"{brief(job.plan.ranks)}"
            )
    check_memory(sum(job.plan.target_bytes.values()))
    return backend.run_job(job, shards, out)
