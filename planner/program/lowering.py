"""Lower a plan to the program of one rank."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from placements import Layout
from placements.reductions import REDUCTIONS, has_short_range
from placements.regions import Region, elements_before, intersect, region_size
from placements.spans import group_of, group_size
from planner.cost.rounds import tiles
from planner.cost.scratch import homes
from planner.plan.value import Plan
from planner.program.all_reduce import AllReduceWriter
from planner.program.chunks import in_chunks
from planner.program.fills import partial_fill
from planner.program.host import Host
from planner.program.instructions import Buffer, Call, Round, Sizes, Style
from planner.program.trading import Segment, Sharing, Trader, Turn
from planner.program.views import Holder
from planner.program.writer import Writer
from planner.steps.step import Step

Ends = tuple[Holder | None, Holder | None]  # a rank's source and target, or None outside that mesh


class Peers(NamedTuple):
    """The other ranks of a host, and where each has the two ends of a plan."""

    host: Host
    ends_of: Callable[[int], Ends]
    target_stays: bool = True  # False if a target may be scratch, which later rounds use again


def styled(plan: Plan, style: Style, reads_sources: bool = False) -> Plan:
    """Return the plan as it runs in a style. Neither its traffic nor its result changes.

    `reads_sources` says that every rank reads the others' sources from shared memory.
    """
    if style.column_major:
        plan = plan.with_layouts([*map(_transposed, plan.layouts)], plan.tiling[::-1])
    return in_chunks(plan, reads_sources) if style.chunked else plan


def _transposed(layout: Layout) -> Layout:
    return Layout.from_splits(
        layout.mesh, layout.dtype, layout.dim_splits[::-1], layout.partial_axes
    )


def lowered(
    plan: Plan,
    rank: int,
    source: Holder | None,
    target: Holder | None,
    style: Style,
    first_step: int = 0,
    peers: Peers | None = None,
) -> Iterator[Round]:
    """Yield a rank's rounds, given its two shards. A rank outside a mesh has None for that one.

    The plan must be `styled` already. Its steps are numbered from `first_step`.
    """
    layouts, places = plan.layouts, homes(plan.steps)
    nothing: Region = ((),) * plan.src.ndim

    @functools.cache
    def shards_of(whose: int) -> tuple[list[Region], dict[str, Holder]]:
        """Return what a rank owns at each stage, and its two ends."""
        given = peers.ends_of(whose) if peers and whose != rank else (source, target)
        ends = {}
        for name, end in zip(("source", "target"), given):
            end = end or Holder.packed(Buffer(name, plan.src.dtype), nothing)
            ends[name] = end.transposed() if style.column_major else end
        return [it.owned(whose) if whose in it.mesh else nothing for it in layouts], ends

    def array_of(tile: Region | None, at: int, whose: int) -> Holder:
        """Return where a rank has its data after `at` steps."""
        (name, stage), (owned, ends) = places[at], shards_of(whose)
        buffer = Buffer(name, plan.src.dtype)
        return ends.get(name) or Holder.packed(buffer, _within(owned[stage], tile))

    (owned, ends), host = shards_of(rank), peers.host if peers else None
    if plan.rounds > 1:  # the indices of all the rounds together could outweigh the scratch
        style = style._replace(gathers=False)
    steps = [
        _RankStep(step, first_step + at, rank, style, host) for at, step in enumerate(plan.steps)
    ]
    for tile in tiles(layouts, plan.tiling) if plan.rounds > 1 else [None]:
        writer = Writer(rank, plan.src.dtype)
        arrays = [
            ends.get(name) or writer.scratch(name, _within(owned[stage], tile))
            for name, stage in places
        ]
        if not steps and source:
            writer.copy(_within(owned[0], tile), ends["target"], ends["source"])
        for at, step in enumerate(steps):
            writer.staged = 0
            before = after = None
            if peers is not None:
                # Nothing writes the target after the last step, so no rank waits for its readers.
                new_stays = at == len(steps) - 1 and peers.target_stays
                old_stays = new_stays and places[at].buffer == "target"
                before = Sharing(peers.host, functools.partial(array_of, tile, at), old_stays)
                after = Sharing(peers.host, functools.partial(array_of, tile, at + 1), new_stays)
            step.write(writer, tile, (arrays[at], arrays[at + 1]), (before, after))
        yield writer.round


def _within(region: Region, tile: Region | None) -> Region:
    return region if tile is None else intersect(region, tile)


class _RankStep:
    """One rank's part in one step. What is the same in every round is worked out once."""

    def __init__(self, step: Step, number: int, rank: int, style: Style, host: Host | None) -> None:
        self._step, self._number, self._rank, self._style = step, number, rank, style
        self._host = host
        ends = step.before, step.layout
        self._ends = [end.owned(rank) if rank in end.mesh else None for end in ends]
        self._members: Sizes = ()  # in coordinate order
        if step.traits.is_grouped and rank in step.before.mesh:
            self._members = group_of(step.before.mesh, step.action.over, rank)
        self._group = self._library_group()
        self._write = self._lowering()
        self._segments = self._routed() if self._write is None else ([], [])

    def _library_group(self) -> Sizes | None:
        """Return the ranks of the step's collective, if it is to be one of the library's.

        All its ranks must decide alike, so only figures of the whole step or group may count.
        """
        step, style = self._step, self._style
        if step.is_local or self._ends == [None, None] or not step.traffic_bytes:
            return None
        if step.traits.is_grouped:
            ranks, size = self._members, len(self._members)
        elif style.free_steps_too:
            ranks, size = step.groups()[0], step.routing.peers() + 1
        else:
            return None
        largest = max(end.largest_size for end in (step.before, step.layout))
        fits = largest * step.layout.dtype.itemsize + step.traffic_bytes <= style.most_bytes
        on_one_host = self._host is not None and self._host.has_all(ranks)
        wanted = (size >= style.least_group and not on_one_host) or self._library_reduces()
        return tuple(sorted(ranks)) if fits and wanted else None

    def _library_reduces(self) -> bool:
        """A library stores its partial results in the tensor's type, where float16 may overflow."""
        op, dtype = self._step.reduce, self._step.layout.dtype
        if op is None or not self._members or not self._style.library_reduces(op, dtype):
            return False
        if self._step.kind == "reduce_scatter" and not self._style.library_scatters:
            return False
        grows = op == "avg" or (REDUCTIONS[op].accumulates and len(self._members) > 2)
        return not (grows and has_short_range(dtype))

    def _lowering(self) -> Callable[[Turn], None] | None:
        """Return what writes the step, or None if it is just the messages of its routing."""
        if self._step.custom or (self._group and self._library_reduces()):
            return self._one_call
        if self._step.kind == "all_reduce":
            return AllReduceWriter(self._step, self._members, self._group).write
        return {
            "slice": self._slice,
            "scale": self._scale,
            "to_partial": self._to_partial,
            "all_gather": self._all_gather,
        }.get(self._step.kind)

    def _routed(self) -> tuple[list[Segment], list[Segment]]:
        routing, rank = self._step.routing, self._rank
        outgoing = [] if self._ends[0] is None else routing.outgoing(rank)
        incoming = [] if self._ends[1] is None else routing.incoming(rank)
        return (
            [Segment(m.receiver, routing.piece(m), m.start, m.stop) for m in outgoing],
            [Segment(m.sender, routing.piece(m), m.start, m.stop, m.operand) for m in incoming],
        )

    def write(
        self,
        writer: Writer,
        tile: Region | None,
        arrays: tuple[Holder, Holder],
        shared: tuple[Sharing | None, Sharing | None],
    ) -> None:
        """Add the step's instructions for one tile. Each pair is for before the step and after."""
        trader = Trader(writer, self._style, self._number, self._group)
        had, has = self._ends
        if self._write is None:
            outgoing, incoming = (_tiled(segments, tile) for segments in self._segments)
            trader.trade(*arrays, outgoing, incoming, self._step.reduce, sharing=shared[0])
        elif had is not None and has is not None:
            regions = _within(had, tile), _within(has, tile)
            self._write(Turn(writer, trader, *arrays, *regions, tile, *shared))

    def _slice(self, turn: Turn) -> None:
        turn.writer.copy(turn.has, turn.new, turn.old)

    def _scale(self, turn: Turn) -> None:
        count = group_size(self._step.action.over)
        turn.writer.reduce(turn.has, turn.new, [turn.old], "avg", count)

    def _to_partial(self, turn: Turn) -> None:
        keeps, value = partial_fill(self._step, self._rank)
        if not keeps or turn.had != turn.has:
            turn.writer.fill(turn.has, turn.new, value)
        if keeps:
            turn.writer.copy(turn.had, turn.new, turn.old)

    def _all_gather(self, turn: Turn) -> None:
        before = self._step.before
        pieces = {member: _within(before.owned(member), turn.tile) for member in self._members}
        turn.trader.gather(turn.old, turn.new, pieces, turn.old_shared)

    def _one_call(self, turn: Turn) -> None:
        """Hand the whole step to a custom function, or to the library's own reduction."""
        step, ranks = self._step, self._members if self._step.custom else self._group
        assert ranks is not None
        sent, received = [turn.had], [turn.has]
        if step.traits.scatters:
            sent = [intersect(turn.had, step.layout.owned(member)) for member in ranks]
        if step.traits.gathers:
            received = [intersect(step.before.owned(member), turn.has) for member in ranks]
        if not region_size(turn.had):
            return
        divides = step.reduce == "avg" and not step.custom  # not every library can average
        in_place = step.traits.returns and not step.custom
        op = "sum" if divides else step.reduce
        call = Call(self._number, step.kind, ranks, op=op, in_place=in_place, custom=step.custom)
        turn.trader.slotted(call, turn.old, turn.new, sent, received)
        if divides:
            turn.writer.reduce(turn.has, turn.new, [turn.new], "avg", len(ranks))


def _tiled(segments: Sequence[Segment], tile: Region | None) -> Sequence[Segment]:
    """Return the segments that reach into a tile, cut down to it."""
    if tile is None:
        return segments
    found = []
    for peer, whole, start, stop, operand in segments:
        piece = intersect(whole, tile)
        if stop - start == region_size(whole):
            stop = region_size(piece)
        else:
            start, stop = (elements_before(whole, end, piece) for end in (start, stop))
        if start < stop:
            found.append(Segment(peer, piece, start, stop, operand))
    return found
