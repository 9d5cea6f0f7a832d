"""Write what a rank does in one communicating step: pack, send and receive, unpack or reduce.

A piece that is contiguous where it starts or ends travels straight from or into its array. Any
other passes through staging. With a group, the messages become one collective of the library.
A piece that another rank of the host has in shared memory is read where it lies: see host.py.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from placements.regions import Region, flat_range, region_size
from planner.program.gathers import Move
from planner.program.host import Host, is_source
from planner.program.instructions import Call, Collective, Copy, Sizes, Slots, Style, View
from planner.program.interleaving import interleave
from planner.program.views import Holder
from planner.program.writer import Messages, Writer


class Segment(NamedTuple):
    """Elements `start` to `stop`, row-major, of a piece that goes to or comes from `peer`.

    A received segment whose peer is the rank itself is the piece that it keeps.
    """

    peer: int
    piece: Region
    start: int
    stop: int
    operand: int = 0  # its place among the addends that the receiver combines

    @staticmethod
    def whole(peer: int, piece: Region, operand: int = 0) -> Segment:
        """Return the segment that is all of a piece."""
        return Segment(peer, piece, 0, region_size(piece), operand)


class Sharing(NamedTuple):
    """What lets the ranks of a host read the array that a step starts from."""

    host: Host
    array_of: Callable[[int], Holder | None]  # that array on a rank of the host, in its own names
    stays: bool = False  # whether the rest of the run leaves alone what is read of it


class Turn(NamedTuple):
    """One step in one round, for a rank that is in the meshes both before and after it."""

    writer: Writer
    trader: Trader
    old: Holder  # the rank's array before the step
    new: Holder  # and after it
    had: Region  # what the rank owns of the tile before the step
    has: Region  # and after it
    tile: Region | None  # the round's part of the tensor, or None for all of it
    old_shared: Sharing | None  # how the host's other ranks have `old`
    new_shared: Sharing | None


class Trader:
    """Writes one step. `group` lists the ranks of its collective, or is None for plain messages."""

    def __init__(self, writer: Writer, style: Style, step: int, group: Sizes | None) -> None:
        self.writer, self._style, self._step, self._group = writer, style, step, group

    def trade(
        self,
        old: Holder,
        new: Holder,
        outgoing: Sequence[Segment],
        incoming: Sequence[Segment],
        op: str | None = None,
        more_sends: Messages = (),
        sharing: Sharing | None = None,
    ) -> None:
        """Send segments of `old`, and fill `new` from those that arrive, combining them by `op`.

        `new` may be `old` itself, as when a shard is reduced in place. Without a group,
        `more_sends`, which may lie in any buffers, join the same batch. The order of work is:

            pack what leaves and is not contiguous
            send and receive, with the signals that shared buffers are ready
            unpack or reduce: from staging, from `old`, and from the peers' shared buffers
            signal that those buffers have been read
        """
        writer, rank = self.writer, self.writer.rank
        kept = [segment for segment in incoming if segment.peer == rank]
        outgoing, incoming = sorted(outgoing), sorted(p for p in incoming if p.peer != rank)
        readers = self._readers(old, outgoing, sharing)
        theirs, unready = _readable_arrays(incoming, sharing)
        reads = [segment for segment in incoming if segment.peer in theirs]
        outgoing = [segment for segment in outgoing if segment.peer not in readers]
        incoming = [segment for segment in incoming if segment.peer not in theirs]
        # Whether messages may leave straight from `old`, and arrive straight in `new`.
        from_place, to_place = True, old is not new or op is None
        if self._group is not None:
            # One collective has one array on each side, so all its pieces lie there or none does.
            to_place &= op is None or (len(incoming) == 1 and incoming[0].operand < 2)
            if self._fills_a_gap(old, outgoing, kept) or (
                to_place and op is None and self._fills_a_gap(new, incoming, kept)
            ):
                outgoing, incoming, kept = sorted(outgoing + kept), sorted(incoming + kept), []
                to_place &= op is None
            from_place = self._lie_together(old, outgoing)
            to_place = to_place and self._lie_together(new, incoming)
        # Packing may work where messages will later arrive, and unpacking where they left from.
        mark = writer.staged
        sends, packing = self._packed(old, outgoing, from_place)
        outbox, mark = writer.staged_since(mark), writer.staged
        receives, addends = self._landings(new, incoming, to_place)
        self._copy_all(packing, idle=writer.staged_since(mark))
        for _, piece, _, _, operand in kept:
            own = old
            if old is new and operand >= 2:  # the running total would overwrite it before its turn
                own, _ = writer.stage_piece(piece)
                writer.copy(piece, own, old)
            addends.setdefault(piece, {})[operand] = own
        # Whoever reads anything but a source must hear that it is ready, and say when it is done.
        told = writer.signals(() if is_source(old.buffer) else readers)
        heard = writer.signals(unready)
        if self._group is None:
            writer.communicate(self._step, [*sends, *more_sends, *told], [*receives, *heard])
        else:
            writer.communicate(self._step, told, heard)
            self._all_to_all(self._group, sends, receives)
        for segment in reads:
            self._read(segment, theirs[segment.peer], addends, None if op else new)
        unpacking = []
        for piece, by_operand in addends.items():
            holders = [by_operand[operand] for operand in sorted(by_operand)]
            if op is None:
                unpacking.append(Move(piece, new, holders[0]))
            else:
                writer.reduce(piece, new, holders, op, len(holders))
        if reads and self._style.gathers:  # a table fits where those pieces would have landed
            unpacking = interleave(writer, unpacking, sum([p.stop - p.start for p in reads]))
        self._copy_all(unpacking, idle=outbox)
        if sharing is not None and not sharing.stays:
            writer.communicate(self._step, heard, told)

    def _readers(
        self, old: Holder, outgoing: Sequence[Segment], sharing: Sharing | None
    ) -> set[int]:
        """Return the ranks that read their segments of `old` from shared memory."""
        if sharing is None or not sharing.host.shares(self.writer.rank, old.buffer):
            return set()
        return {segment.peer for segment in outgoing if segment.peer in sharing.host}

    def _read(
        self,
        segment: Segment,
        remote: Holder,
        addends: dict[Region, dict[int, Holder]],
        place: Holder | None,
    ) -> None:
        """Note where a peer's segment lies, so that a whole piece is used in place.

        A segment that is only some of its piece is copied next to the others: where a message has
        brought them, or else into `place`, or without that into staging.
        """
        _, piece, start, stop, operand = segment
        landed = addends.setdefault(piece, {})
        if stop - start == region_size(piece):
            landed[operand] = remote
            return
        if operand not in landed:
            landed[operand] = place or self.writer.stage_piece(piece)[0]
        for box in flat_range(piece, start, stop):
            self.writer.copy(box, landed[operand], remote)

    def _copy_all(self, moves: Sequence[Move], idle: View | None = None) -> None:
        self.writer.copy_all(moves, idle if self._style.gathers else None)

    def _packed(
        self, old: Holder, segments: Sequence[Segment], from_place: bool
    ) -> tuple[Messages, list[Move]]:
        """Return the messages to send, and the copies that pack them.

        A piece that goes to several ranks is packed once.
        """
        flats: dict[Region, View] = {}
        packing = []
        for piece in dict.fromkeys([segment.piece for segment in segments]):
            if not from_place or (flat := old.flat(piece)) is None:
                packed, flat = self.writer.stage_piece(piece)
                packing.append(Move(piece, packed, old))
            flats[piece] = flat
        sends = [(peer, flats[piece].part(start, stop)) for peer, piece, start, stop, _ in segments]
        return sends, packing

    def _landings(
        self, new: Holder, segments: Sequence[Segment], to_place: bool
    ) -> tuple[Messages, dict[Region, dict[int, Holder]]]:
        """Return the messages to receive, and where each addend of each piece will then lie.

        One of a piece's first two addends may land in the result, as Reduce reads those first.
        """
        addends: dict[Region, dict[int, Holder]] = {}
        flats: dict[tuple[Region, int], View] = {}
        receives = []
        for peer, piece, start, stop, operand in segments:
            landed = addends.setdefault(piece, {})
            if operand not in landed:
                vacant = to_place and operand < 2 and landed.get(1 - operand) is not new
                if vacant and (flat := new.flat(piece)) is not None:
                    landed[operand], flats[piece, operand] = new, flat
                else:
                    landed[operand], flats[piece, operand] = self.writer.stage_piece(piece)
            receives.append((peer, flats[piece, operand].part(start, stop)))
        return receives, addends

    def _lie_together(self, holder: Holder, segments: Sequence[Segment]) -> bool:
        """Tell whether a collective can use the segments where they are."""
        views = []
        for _, piece, start, stop, _ in segments:
            if (flat := holder.flat(piece)) is None:
                return False
            views.append(flat.part(start, stop))
        return not self._style.dense or _back_to_back(views)

    def _fills_a_gap(self, holder: Holder, segments: list[Segment], kept: list[Segment]) -> bool:
        """Tell whether it pays to send the kept piece to oneself, so the rest need no packing."""
        return (
            sum(p.stop - p.start for p in kept) <= sum(p.stop - p.start for p in segments)
            and not self._lie_together(holder, segments)
            and self._lie_together(holder, sorted(segments + kept))
        )

    def _all_to_all(self, group: Sizes, sends: Messages, receives: Messages) -> None:
        """Turn a batch, whose messages each way lie in one buffer, into one collective."""
        writer, sides = self.writer, []
        for messages in (sends, receives):
            # In an exchange, a piece may go to several ranks, or come from several in shares.
            if self._style.dense and not _back_to_back([view for _, view in messages]):
                messages = [(peer, writer.stage(view.size)) for peer, view in messages]
            sides.append(messages)
        for (_, slot), (_, view) in zip(sides[0], sends):
            if slot != view:
                writer.add(Copy(slot, view))
        (send, sent), (receive, received) = (self._covering(group, side) for side in sides)
        writer.add(Collective(Call(self._step, "all_to_all", group, sent, received), send, receive))
        for (_, slot), (_, view) in zip(sides[1], receives):
            if slot != view:
                writer.add(Copy(view, slot))

    def _covering(self, group: Sizes, messages: Messages) -> tuple[View, Slots]:
        """Return the least flat view that holds all the messages, and each member's slot in it."""
        views, itemsize = dict(messages), self.writer.dtype.itemsize
        if not views:
            return self.writer.stage(0), Slots((0,) * len(group), (0,) * len(group))
        low = min(view.offset for view in views.values())
        high = max(view.offset + view.nbytes for view in views.values())
        starts = [(views[rank].offset - low) // itemsize if rank in views else 0 for rank in group]
        counts = [views[rank].size if rank in views else 0 for rank in group]
        cover = View.flat(messages[0][1].buffer, low, (high - low) // itemsize)
        return cover, Slots(tuple(starts), tuple(counts))

    def gather(
        self, old: Holder, new: Holder, pieces: dict[int, Region], sharing: Sharing | None = None
    ) -> None:
        """Give every member each member's piece. `old` may be `new`, with its own piece filled."""
        if not any(map(region_size, pieces.values())):
            return
        if self._group is not None and sharing is None:
            self._library_gather(old, new, pieces, self._group)
            return
        writer, rank = self.writer, self.writer.rank
        own = pieces[rank]
        outgoing = [Segment.whole(to, own) for to in pieces if to != rank and region_size(own)]
        incoming = [Segment.whole(*item) for item in pieces.items() if region_size(item[1])]
        if sharing is not None:
            self.trade(old, new, outgoing, incoming, sharing=sharing)
            return
        sends, packing = self._packed(old, outgoing, True)
        self._copy_all(packing)
        receives, landed = self._landings(new, [p for p in incoming if p.peer != rank], True)
        writer.communicate(self._step, sends, receives)
        writer.copy(own, new, old)
        for piece, by_operand in landed.items():
            writer.copy(piece, new, by_operand[0])

    def _library_gather(
        self, old: Holder, new: Holder, pieces: dict[int, Region], group: Sizes
    ) -> None:
        """Do `gather` by the library's all_gather."""
        writer, rank = self.writer, self.writer.rank
        own = pieces[rank]
        listed = [pieces[member] for member in group]
        receive, slots, holders = self._in_slots(new, listed, equal=self._style.dense)
        me = group.index(rank)
        send = receive.part(slots.starts[me], slots.starts[me] + slots.counts[me])
        flat = old.flat(own) if send.size and send.size == region_size(own) else None
        if flat is None:
            writer.copy(own, holders[me], old)
        call = Call(self._step, "all_gather", group, None, slots, in_place=flat in (None, send))
        writer.add(Collective(call, flat or send, receive))
        for index, (piece, holder) in enumerate(zip(listed, holders)):
            writer.copy(piece, new, old if index == me and holder is not new else holder)

    def slotted(
        self, call: Call, old: Holder, new: Holder, sent: list[Region], received: list[Region]
    ) -> None:
        """Make a call on pieces of one size: a custom collective, or the library's reduction.

        A custom function may overwrite what it sends, so it never gets the caller's own array.
        """
        writer = self.writer
        receive, into, landed = self._in_slots(new, received, least=max(map(region_size, sent)))
        if call.in_place:
            send, slots, packed = receive, into, landed
        else:
            send, slots, packed = self._in_slots(None if call.custom else old, sent)
        for piece, holder in zip(sent, packed):
            writer.copy(piece, holder, old)
        call = call._replace(
            sent=slots if sent[1:] else None, received=into if received[1:] else None
        )
        writer.add(Collective(call, send, receive))
        for piece, holder in zip(received, landed):
            writer.copy(piece, new, holder)

    def _in_slots(
        self, holder: Holder | None, pieces: list[Region], *, equal: bool = True, least: int = 0
    ) -> tuple[View, Slots, list[Holder]]:
        """Lay pieces back to back: where they are in `holder` if they lie so, and else in staging.

        With `equal`, every slot is as long as the longest piece, and at least `least`.
        """
        sizes = [region_size(piece) for piece in pieces]
        counts = [max(least, *sizes)] * len(sizes) if equal else sizes
        *starts, total = itertools.accumulate(counts, initial=0)
        slots = Slots(tuple(starts), tuple(counts))
        if holder is not None and total and counts == sizes:
            flats = [holder.flat(piece) for piece, size in zip(pieces, sizes) if size]
            views = [flat for flat in flats if flat is not None]
            if len(views) == len(flats) and _back_to_back(views):
                return (
                    View.flat(holder.buffer, views[0].offset, total),
                    slots,
                    [holder] * len(sizes),
                )
        strip = self.writer.stage(total)
        offsets = [strip.part(start, start).offset for start in starts]
        return strip, slots, [Holder.packed(strip.buffer, *item) for item in zip(pieces, offsets)]


def _readable_arrays(
    incoming: Sequence[Segment], sharing: Sharing | None
) -> tuple[dict[int, Holder], list[int]]:
    """Return the senders' arrays that lie in shared memory, and the senders to wait for.

    Those are the ones whose array is not a source, and so is not ready from the start.
    """
    if sharing is None:
        return {}, []
    arrays, unready = {}, []
    for peer in {segment.peer for segment in incoming if segment.peer in sharing.host}:
        if (own := sharing.array_of(peer)) and (remote := sharing.host.remote(peer, own)):
            arrays[peer] = remote
            if not is_source(own.buffer):
                unready.append(peer)
    return arrays, unready


def _back_to_back(views: Sequence[View]) -> bool:
    return all(
        a.buffer == b.buffer and a.offset + a.nbytes == b.offset
        for a, b in itertools.pairwise(views)
    )
