"""Lower a plan to the program of one rank."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from placements import Layout
from placements.split import Region
from planner.backends.fills import partial_fill
from planner.backends.program import (
    Communicate,
    Copy,
    Fill,
    Instruction,
    Reduce,
    Reshape,
    Round,
    View,
)
from planner.backends.views import Array, Flat, aligned
from planner.cost.rounds import tiles
from planner.cost.scratch import Buffer, accumulates_wide, homes
from planner.errors import PlanError
from planner.plan import Plan
from planner.steps.regions import elements_before, intersect, region_size
from planner.steps.routing import Message, share_start
from planner.steps.spans import group_size
from planner.steps.step import Step

_SCALAR: Region = (((0, 1),),)  # backends hand over a 0-d tensor as one of shape (1,)
_Pieces = dict[Region, list[Message]]


class _Traffic(NamedTuple):
    """A rank's messages in one step, by the piece that they are part of."""

    outgoing: _Pieces
    incoming: _Pieces


class Lowering:
    """One rank's part in a plan. A rank in neither mesh has none.

    By `plan.transfers()` each member of an all_reduce reduces one stretch of the shard, so in
    rounds they would take turns. With `share_rounds`, on all ranks, they share each round instead.
    The bits are the same, and the traffic differs by at most an element a message.
    """

    def __init__(self, plan: Plan, rank: int, *, share_rounds: bool = False) -> None:
        if plan._is_custom:  # the backends lower only its built-in parts
            raise PlanError("a plan with custom collectives needs a backend that declares them")
        self.plan, self.rank = plan._checked, rank
        self.owned = [self._owned(layout) for layout in plan._layouts]
        self.homes = homes(plan.steps)
        self.traffic = [self._traffic(step) for step in plan.steps]
        self.sharing = {
            index: group
            for index, step in enumerate(plan.steps)
            if share_rounds and plan.rounds > 1 and step.kind == "all_reduce"
            for group in step.groups()
            if rank in group
        }
        self.fills = {
            index: partial_fill(step, rank)
            for index, step in enumerate(plan.steps)
            if step.kind == "to_partial" and rank in step.layout.mesh
        }

    def _owned(self, layout: Layout) -> Region:
        if self.rank in layout.mesh:
            return layout.owned(self.rank) or _SCALAR
        return ((),) * max(layout.ndim, 1)

    def _traffic(self, step: Step) -> _Traffic:
        traffic = _Traffic({}, {})
        if not step.is_local:
            routing, rank = step._routing, self.rank
            outgoing = routing.outgoing(rank) if rank in step.before.mesh else []
            incoming = routing.incoming(rank) if rank in step.layout.mesh else []
            for pieces, messages in zip(traffic, (outgoing, incoming)):
                for message in messages:
                    pieces.setdefault(routing.piece(message) or _SCALAR, []).append(message)
        return traffic

    def rounds(
        self, *, source_contiguous: bool = True, target_contiguous: bool = True
    ) -> Iterator[Round]:
        """Yield the rounds, for shards that are or are not C-contiguous."""
        plan = self.plan
        for tile in tiles(plan._layouts, plan._rounds) if plan.rounds > 1 else [None]:
            yield _RoundWriter(self, tile, (source_contiguous, target_contiguous)).write()


class _RoundWriter:
    """Writes the instructions of one round."""

    def __init__(self, lowering: Lowering, tile: Region | None, contiguous: tuple[bool, bool]):
        self._lowering, self._tile = lowering, tile
        self._contiguous = contiguous
        self._wide = accumulates_wide(lowering.plan.src.dtype)
        self._code: list[Instruction] = []
        self._scratch: dict[Buffer, int] = {}
        self._staged = 0

    def write(self) -> Round:
        lowering = self._lowering
        steps = lowering.plan.steps
        arrays = [self._home(buffer, stage) for buffer, stage in lowering.homes]
        if not steps:
            self._copy(self._in_tile(lowering.owned[0]), self._home(Buffer.TARGET, 0), arrays[0])
        for index, (step, old, new) in enumerate(zip(steps, arrays, arrays[1:])):
            self._staged = 0
            if step.is_local:
                self._local(index, step, old, new)
            elif step.kind == "all_reduce":
                self._all_reduce(index, step, old, new)
            else:
                self._pieces(index, step, old, new)
        return Round(tuple(self._code), self._scratch)

    def _in_tile(self, region: Region) -> Region:
        return region if self._tile is None else intersect(region, self._tile)

    def _reserve(self, buffer: Buffer, elements: int) -> None:
        if elements > self._scratch.get(buffer, 0):
            self._scratch[buffer] = elements

    def _home(self, buffer: Buffer, stage: int) -> Array:
        region = self._lowering.owned[stage]
        if buffer <= Buffer.TARGET:
            return Array(buffer, region, 0, self._contiguous[buffer])
        region = self._in_tile(region)
        self._reserve(buffer, region_size(region))
        return Array(buffer, region)

    def _stage(self, elements: int) -> Flat:
        self._staged += elements
        self._reserve(Buffer.STAGING, self._staged)
        return Flat(Buffer.STAGING, self._staged - elements)

    def _stage_piece(self, piece: Region) -> tuple[Array, Flat]:
        flat = self._stage(region_size(piece))
        return Array(flat.buffer, piece, flat.offset), flat

    def _copy(self, piece: Region, out: Array, source: Array) -> None:
        if out != source:
            self._code += [Copy(*views) for _, views in aligned(piece, [out, source])]

    def _reduction(self, shape: tuple[int, ...], views: list[View], op: str, count: int) -> Reduce:
        wide = None
        if self._wide:
            self._reserve(Buffer.WIDE, math.prod(shape))
            wide = View(Buffer.WIDE, ((slice(0, math.prod(shape)),), Reshape(shape)))
        return Reduce(views[0], tuple(views[1:]), op, count if op == "avg" else 1, wide)

    def _reduce(self, piece: Region, arrays: Sequence[Array], op: str, count: int) -> None:
        """Combine all the arrays but the first into the first."""
        self._code += [self._reduction(*box, op, count) for box in aligned(piece, arrays)]

    def _local(self, index: int, step: Step, old: Array, new: Array) -> None:
        had, has = map(self._in_tile, self._lowering.owned[index : index + 2])
        if not region_size(has):
            return
        if step.kind == "slice":
            self._copy(has, new, old)
        elif step.kind == "scale":
            self._reduce(has, [new, old], "avg", group_size(step._action.over))
        else:
            keeps, value = self._lowering.fills[index]
            if not keeps or had != has:
                self._code += [Fill(view, value) for _, [view] in aligned(has, [new])]
            if keeps and region_size(had):
                self._copy(had, new, old)

    def _tiled(self, pieces: _Pieces) -> Iterator[tuple[Region, list[Message]]]:
        """Yield the pieces and messages that have a part in this tile, cut down to it."""
        for whole, messages in pieces.items():
            if not (size := region_size(piece := self._in_tile(whole))):
                continue
            if self._tile is not None:
                at = {0: 0, region_size(whole): size}
                for index in {end for m in messages for end in (m.start, m.stop)} - at.keys():
                    at[index] = elements_before(whole, index, piece)
                messages = [Message(*m[:2], at[m.start], at[m.stop], m.operand) for m in messages]
            if cut := [message for message in messages if message.start < message.stop]:
                yield piece, cut

    def _pieces(self, index: int, step: Step, old: Array, new: Array) -> None:
        """Pack what is not contiguous, send and receive, then unpack or reduce."""
        traffic = self._lowering.traffic[index]
        sends, receives, finishing = [], [], []
        for piece, messages in self._tiled(traffic.outgoing):
            if (flat := old.flat(piece)) is None:
                packed, flat = self._stage_piece(piece)
                self._copy(piece, packed, old)
            sends += [(m.receiver, flat.view(m.start, m.stop)) for m in messages]
        for piece, messages in self._tiled(traffic.incoming):
            operands: dict[int, Array] = {}
            places: dict[int, Flat] = {}
            direct = new.flat(piece)
            for sender, receiver, start, stop, operand in sorted(messages, key=lambda m: m.operand):
                if sender == receiver:
                    operands[operand] = old
                    continue
                if operand not in operands:
                    if direct is not None and operand < 2:
                        operands[operand], places[operand], direct = new, direct, None
                    else:
                        operands[operand], places[operand] = self._stage_piece(piece)
                receives.append((sender, places[operand].view(start, stop)))
            finishing.append((piece, list(operands.values())))
        self._code.append(Communicate(index, tuple(sends), tuple(receives)))
        for piece, arrays in finishing:
            if step.reduce:
                self._reduce(piece, [new, *arrays], step.reduce, len(arrays))
            else:
                self._copy(piece, new, arrays[0])

    def _shares(self, index: int, size: int) -> list[list[Message]]:
        """Return the messages out and in of an all_reduce's first half, on `size` elements."""
        lowering = self._lowering
        if (group := lowering.sharing.get(index)) is None:
            return [
                [message for _, messages in self._tiled(pieces) for message in messages]
                for pieces in lowering.traffic[index]
            ]
        rank, me = lowering.rank, group.index(lowering.rank)
        cuts = [share_start(size, len(group), member) for member in range(len(group) + 1)]
        theirs = [Message(rank, peer, cuts[i], cuts[i + 1], me) for i, peer in enumerate(group)]
        mine = [Message(peer, rank, cuts[me], cuts[me + 1], i) for i, peer in enumerate(group)]
        del theirs[me]
        return [[m for m in messages if m.start < m.stop] for messages in (theirs, mine)]

    def _all_reduce(self, index: int, step: Step, old: Array, new: Array) -> None:
        """Reduce one share of the flattened shard, then swap it for the others' shares."""
        assert step.reduce is not None
        shard = self._in_tile(self._lowering.owned[index])
        theirs, mine = self._shares(index, region_size(shard))
        if not region_size(shard):
            self._code += [Communicate(index, (), ())] * 2
            return
        source, result, gathered = old.flat(shard), new.flat(shard), new
        if result is None:
            gathered, result = self._stage_piece(shard)
        if source is None:
            self._copy(shard, gathered, old)
            source = result
        operands, receives = [], []
        vacant = source != result
        for sender, receiver, start, stop, operand in mine:
            view = source.view(start, stop)
            if sender != receiver and vacant and operand < 2:
                view, vacant = result.view(start, stop), False
            elif sender != receiver or (source == result and operand >= 2):
                own, view = view, self._stage(stop - start).view(0, stop - start)
                self._code += [Copy(view, own)] * (sender == receiver)
            operands.append(view)
            receives += [(sender, view)] * (sender != receiver)
        sends = tuple([(m.receiver, source.view(m.start, m.stop)) for m in theirs])
        self._code.append(Communicate(index, sends, tuple(receives)))
        replies = []
        if mine:
            _, _, start, stop, _ = mine[0]
            out = result.view(start, stop)
            self._code.append(
                self._reduction((stop - start,), [out, *operands], step.reduce, len(operands))
            )
            replies = [(peer, out) for peer, _ in receives]
        shares = tuple([(m.receiver, result.view(m.start, m.stop)) for m in theirs])
        self._code.append(Communicate(index, tuple(replies), shares))
        self._copy(shard, new, gathered)
