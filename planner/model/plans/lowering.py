"""Lower a model plan to the program of one rank: what it keeps, packs, sends and unpacks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from placements.dtypes import is_float
from placements.errors import brief
from placements.regions import Region, box_index, region_size
from planner.backends.emulator.backend import Emulator, check_memory
from planner.backends.running import Backend
from planner.errors import PlanError
from planner.model.casts import may_overflow, overflow_error
from planner.model.pieces import place_of
from planner.model.plans.ends import SIDES, nearest
from planner.model.plans.holders import (
    Holders,
    copy_between,
    in_one_piece,
    padding,
    piece_holder,
    whole_array,
)
from planner.model.stored.both_ways import StoredModel
from planner.model.sync.phases import Message
from planner.model.sync.reductions import Stack
from planner.program.host import Host
from planner.program.instructions import BYTE, Buffer, Round, Style, View
from planner.program.jobs import Job, Overflows, Port, Strides, Subject
from planner.program.lowering import Ends, Peers, lowered, styled
from planner.program.views import Holder
from planner.program.writer import Writer

if TYPE_CHECKING:
    from planner.model.plans.value import ModelPlan

# A piece this large travels by itself, straight from and into the shards where it can.
ALONE_BYTES = 2**17

_HoldersOf = Callable[[int], tuple[Holders, Holders]]  # where a rank has its sources and targets


class Narrowing(NamedTuple):
    """A cast that can overflow: of the tensor at `index` in the source's array `array`."""

    tensor: str
    array: str
    index: Any
    old: np.dtype[Any]
    new: np.dtype[Any]


class ModelJob(Job):
    """A model plan. A rank brings the source's {name: array}, and gets the target's."""

    def __init__(self, plan: ModelPlan) -> None:
        super().__init__()
        self.plan, self._models = plan, (plan.ends.src, plan.ends.dst)
        self.steps = plan.rounds + sum(len(s.plan.steps) * len(s.batches) for s in plan.stacks)
        self.shared_bytes = plan.busiest_bytes
        self._narrowings: dict[int, list[Narrowing]] = {}

    @cached_property
    def subject(self) -> Subject:
        plan = self.plan
        return Subject(plan.digest, f"a model of {len(plan.tensors)} tensors", plan.ranks)

    def ports(self, rank: int) -> tuple[list[Port], list[Port]]:
        sources, targets = (_ports(*end, rank) for end in zip(self._models, SIDES))
        return sources, targets

    def arrays(
        self, ports: tuple[list[Port], list[Port]], rank: int, given: Any, out: Any
    ) -> tuple[Sequence[Any], Sequence[Any] | None]:
        src, dst = self._models
        shards = _listed(src, ports[0], {} if given is None else given, f"rank {rank}'s shards")
        return shards, None if out is None else _listed(dst, ports[1], out, f"rank {rank}'s out")

    def result(self, ports: list[Port], targets: list[Any]) -> dict[str, Any]:
        return {port.tensor: target for port, target in zip(ports, targets)}

    def check_values(self, rank: int, sources: Mapping[str, Any], overflows: Overflows) -> None:
        for cast in self.narrowings(rank):
            if overflows(sources[cast.array][cast.index], cast.new):
                raise overflow_error(cast.tensor, cast.new)

    def narrowings(self, rank: int) -> list[Narrowing]:
        """Return the casts of a rank's sources that must be checked."""
        if rank not in self._narrowings:
            arrays = self._models[0].arrays(rank) if self._travelling else {}
            self._narrowings[rank] = [
                Narrowing(piece.tensor, name, box_index(place_of(piece)), array.dtype, dtype)
                for name, array in arrays.items()
                for piece in array.pieces
                for dtype in self._travelling.get(piece.tensor, ())
                if is_float(array.dtype) and may_overflow(array.dtype, dtype)
            ]
        return self._narrowings[rank]

    @cached_property
    def _travelling(self) -> dict[str, list[np.dtype[Any]]]:
        """The types in which each of the source's tensors travels, unless nothing is cast."""
        ends = self.plan.ends
        found: dict[str, list[np.dtype[Any]]] = {}
        if ends.is_plain:
            return found
        for problem in self.plan.problems:
            for name in problem.names:
                found.setdefault(ends.origins[name], []).append(problem.src.dtype)
        return found

    def rounds(self, rank: int, strides: Strides, style: Style) -> Iterator[Round]:
        return self.rounds_on_host(rank, strides, style, Host(()))

    def rounds_on_host(
        self, rank: int, strides: Strides, style: Style, host: Host
    ) -> Iterator[Round]:
        """An array may have another dtype than its tensors travel in. The copies then cast."""
        plan, dst, writer = self.plan, self._models[1], Writer(rank, BYTE)

        @cache
        def holders_of(whose: int) -> tuple[Holders, Holders]:
            own = strides if whose == rank else host.strides(whose)
            ends = zip(self._models, self.ports(whose))
            held, targets = (_holders(*end, whose, own) for end in ends)
            return {name: held[of] for name, of in plan.ends.origins.items() if of in held}, targets

        sources, targets = holders_of(rank)
        if not dst.is_plain:
            for port, array in zip(self.ports(rank)[1], dst.arrays(rank).values()):
                for region in padding(array):
                    writer.fill(region, whole_array(port, strides), 0)
        for names, _, _, piece in plan.kept_pieces(rank):
            for name in names:
                copy_between(writer, piece, targets[name], sources[name])
        yield writer.round
        for number, messages in enumerate(plan.rounds_of(rank)):
            yield self._round(rank, number, messages, holders_of, host)
        step = plan.rounds
        for stack in plan.stacks:
            stack = stack._replace(plan=styled(stack.plan, style))
            for names in stack.batches:
                yield from _stack_rounds(stack, names, rank, holders_of, style, step, host)
                step += len(stack.plan.steps)

    def _round(
        self, rank: int, number: int, messages: list[Message], holders_of: _HoldersOf, host: Host
    ) -> Round:
        """Pack the small pieces of each message together, and send each large one by itself."""
        writer, (sources, targets) = Writer(rank, BYTE), holders_of(rank)
        unpacking: list[tuple[Region, Sequence[Holder], Sequence[Holder]]] = []
        sends: list[tuple[int, View]] = []
        receives: list[tuple[int, View]] = []
        for message in messages:
            sending = message.sender == rank
            peer, parcels = (message.receiver, sends) if sending else (message.sender, receives)
            holders = sources if sending and not message.relayed else targets
            if peer in host:  # a piece in shared memory is read where it lies, and not sent
                their_sources, their_targets = holders_of(message.sender)
                theirs = their_targets if message.relayed else their_sources
                read = host.remote_arrays(message.sender, theirs, [it[0] for it in message.pieces])
                if read and message.relayed:  # a source is ready from the start, and a target not
                    parcels += writer.signals([peer])
                for name, region in message.pieces:
                    if name in read and not sending:
                        unpacking.append((region, targets[name], read[name]))
                left = tuple([piece for piece in message.pieces if piece[0] not in read])
                message = message._replace(pieces=left)
            for pieces in self._parcels(message):
                name, region, dtype = pieces[0]
                flat = in_one_piece(region, holders[name]) if len(pieces) == 1 else None
                if flat is not None and flat.buffer.dtype == dtype:
                    parcels.append((peer, flat))
                    continue
                start = writer.staged = writer.staged + -writer.staged % dtype.itemsize
                for name, region, dtype in pieces:
                    at = writer.stage(region_size(region) * dtype.itemsize).offset
                    packed = Holder.packed(Buffer(writer.staging.name, dtype), region, at)
                    if sending:
                        copy_between(writer, region, [packed], holders[name])
                    else:
                        unpacking.append((region, holders[name], [packed]))
                parcels.append((peer, View.flat(writer.staging, start, writer.staged - start)))
        writer.communicate(number, sends, receives)
        for region, outs, arrived in unpacking:
            copy_between(writer, region, outs, arrived)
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


def _ports(model: StoredModel, side: str, rank: int) -> list[Port]:
    if model.is_plain:
        layouts = model.layouts.items()
        return [
            Port.of(layout, rank, side, name) for name, layout in layouts if rank in layout.mesh
        ]
    arrays = model.arrays(rank).items()
    return [Port(Buffer(f"{side} {name}", it.dtype), it.shape, rank, name) for name, it in arrays]


def _holders(model: StoredModel, ports: list[Port], rank: int, strides: Strides) -> Holders:
    """Return where a rank has each tensor's shard. A plain one is one holder, even if strided."""
    if model.is_plain:
        return {
            port.tensor: [port.holder(model.layouts[port.tensor].owned(rank), strides)]
            for port in ports
        }
    found: dict[str, list[Holder]] = {}
    for port, array in zip(ports, model.arrays(rank).values()):
        whole = whole_array(port, strides)
        for piece in array.pieces:
            found.setdefault(piece.tensor, []).append(piece_holder(whole, piece))
    return found


def _listed(model: StoredModel, ports: list[Port], arrays: object, what: str) -> list[Any]:
    """Return a rank's arrays port by port. Aliases, and what the rules drop, are left alone."""
    if not isinstance(arrays, Mapping):
        raise PlanError(f"{what} must be a dict from name to array, not a {type(arrays).__name__}")
    names = {port.tensor for port in ports}
    for name, array in arrays.items():
        if name in names or array is None or name in model.aliases:
            continue
        if model.is_plain and name in model.specs:
            raise PlanError(f"{what} has {brief(name)}, which is on other ranks")
        if not isinstance(name, str) or not model.ignores(name):
            close = nearest(str(name), names - arrays.keys())
            raise PlanError(f"{what} has {brief(name)}, which is not in the plan{close}")
    return [arrays.get(port.tensor) for port in ports]


def _stack_rounds(
    stack: Stack,
    names: tuple[str, ...],
    rank: int,
    holders_of: _HoldersOf,
    style: Style,
    step: int,
    host: Host,
) -> Iterator[Round]:
    """Yield the rounds of tensors that share one ordinary plan, stacked along a new first dim."""
    plan = stack.plan
    packing, unpacking = Writer(rank, plan.src.dtype), Writer(rank, plan.src.dtype)

    def end_of(whose: int, at: int) -> Holder | None:
        """Return a rank's source or target: its own array if that will do, and else scratch."""
        layout, own = (plan.src, plan.dst)[at], holders_of(whose)[at].get(names[0], ())
        if whose not in layout.mesh:
            return None
        if len(names) == len(own) == 1 and own[0].buffer.dtype == layout.dtype:
            return own[0]
        return Holder.packed(Buffer(f"stacked {SIDES[at]}s", layout.dtype), layout.owned(whose))

    def ends_of(whose: int) -> Ends:
        return end_of(whose, 0), end_of(whose, 1)

    ends, peers = ends_of(rank), Peers(host, ends_of, target_stays=False) if rank in host else None
    for side, layout, held, end in zip(SIDES, (plan.src, plan.dst), holders_of(rank), ends):
        if end is None or end.buffer.name != f"stacked {side}s":
            continue
        region = layout.owned(rank)
        if len(names) > 1:  # the first dim counts the stacked tensors
            region = region[1:]
        stacked = packing.scratch(end.buffer.name, layout.owned(rank))
        each = region_size(region) * layout.dtype.itemsize
        for index, name in enumerate(names):
            slot = [Holder.packed(stacked.buffer, region, index * each)]
            if side == "source":
                copy_between(packing, region, slot, held.get(name, ()))
            else:
                copy_between(unpacking, region, held.get(name, ()), slot)
    yield packing.round
    for one in chain(lowered(plan, rank, *ends, style, step, peers), [unpacking.round]):
        yield Round(one.instructions, packing.round.scratch | one.scratch)


def run_model(job: ModelJob, backend: object, shards: Any, out: Any) -> dict[Any, Any]:
    """Return the target shards: by rank and name on the emulator, and elsewhere by name."""
    if isinstance(backend, Backend):
        return backend.run_job(job, shards, out)  # type: ignore[no-any-return]
    if not isinstance(backend, Emulator):
        raise PlanError(
            "a model plan runs on an Emulator(), an MPIBackend(), a PaddleBackend() or a "
            f"TorchBackend(), not on {brief(backend)}; for another transport, see messages and "
            "write_lists"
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
