"""Routing for a permute: whole shards, at most one out of and one into each rank."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from placements import Layout
from placements.holdings import addend_counts, positions_in
from placements.mesh import Ints
from placements.split import DimSplit, overlay
from planner.steps.inference import Action
from planner.steps.routing import Grouping, Load, Message, Routing, in_unit


def _old_blocks(old: DimSplit, new: DimSplit) -> Ints | None:
    """Return the old block that equals each new one, or None if the blocks differ.

    On x=2,y=2, from a dim cut by (x, y) to one cut by (y, x), the four blocks are the same and only
    their holders change. From a dim cut by x to one cut by (x, y), no block has an equal.
    """
    _, first, second = overlay(old, new)
    backward, forward = np.zeros(new.blocks, np.int64), np.zeros(old.blocks, np.int64)
    backward[second], forward[first] = first, second
    one_to_one = (backward[second] == first).all() and (forward[first] == second).all()
    return backward if one_to_one else None


class Permute(Routing):
    """Each rank that lacks its new shard is paired with the nearest free rank that holds it.

    A rank is free until it has been given a receiver. Pairs are made inside nodes first:

        rank        0  1 | 2  3      two nodes of two ranks
        holds       A  B | A  B
        wants       B  A | B  A
        sent by     1  0 | 3  2      and not by 3, 2, 1 and 0, which hold the same
    """

    def __init__(
        self, before: Layout, after: Layout, tiers: tuple[int, ...], blocks: list[Ints]
    ) -> None:
        super().__init__(before, after, tiers)
        old, new = self.old, self.new
        # Number every array by its old block and addend, so that equal arrays get equal numbers.
        wanted = np.zeros(after.mesh.size, np.int64)
        for dim, old_block, new_block in zip(old.dims, blocks, new.dim_blocks):
            wanted = wanted * dim.blocks + old_block[new_block]
        wanted = wanted * new.addends + new.addend
        held = old.block * old.addends + old.addend
        here = positions_in(before.mesh, new.ranks)
        # These three are indexed by position, and have -1 where there is no such message.
        self._sender = np.where((here >= 0) & (held[here] == wanted), here, -1)
        self._receiver = np.full(before.mesh.size, -1)
        self._level = np.full(after.mesh.size, -1)
        for level, unit in enumerate((*tiers, None)):
            lacking, free = self.lacking(), np.flatnonzero(self._receiver < 0)
            if not (len(lacking) and len(free)):
                break
            holders = Grouping(in_unit(held, old.ranks, unit)[free], old.ranks[free])
            keys = in_unit(wanted, new.ranks, unit)[lacking]
            # The n-th rank of a unit that lacks an array takes it from the unit's n-th free holder.
            turn = Grouping(keys, new.ranks[lacking]).index
            starts, counts = holders.find(keys)
            paired = turn < counts
            receivers, senders = lacking[paired], free[holders.order[(starts + turn)[paired]]]
            self._sender[receivers], self._receiver[senders] = senders, receivers
            self._level[receivers] = level

    def lacking(self) -> Ints:
        """Return the positions of the new mesh that need a shard and have no sender."""
        return np.flatnonzero((self._sender < 0) & (self.new.size > 0))

    @staticmethod
    def between(before: Layout, after: Layout, tiers: tuple[int, ...]) -> Permute | None:
        """Return the permute that turns `before` into `after`, if there is one."""
        if addend_counts(before) != addend_counts(after):
            return None
        blocks = []
        for old, new in zip(before.dim_splits, after.dim_splits):
            if (found := _old_blocks(old, new)) is None:
                return None
            blocks.append(found)
        permute = Permute(before, after, tiers, blocks)
        return None if len(permute.lacking()) else permute

    @staticmethod
    def of_step(before: Layout, after: Layout, tiers: tuple[int, ...], action: Action) -> Permute:
        """Return the routing of a step that is known to be valid."""
        permute = Permute.between(before, after, tiers)
        assert permute is not None
        return permute

    def _message(self, position: int) -> Message:
        sender = self.old.ranks[self._sender[position]]
        return Message(int(sender), int(self.new.ranks[position]), 0, int(self.new.size[position]))

    def incoming(self, rank: int) -> list[Message]:
        position = self.after.mesh.position_of(rank)
        return [self._message(position)] if self.new.size[position] else []

    def outgoing(self, rank: int) -> list[Message]:
        position = self._receiver[self.before.mesh.position_of(rank)]
        return [self._message(position)] if position >= 0 else []

    def loads(self) -> list[Load]:
        sent_at = np.where(self._receiver >= 0, self._level[self._receiver], -1)
        return [
            Load(
                (self.old.size * (sent_at == level)).astype(self.exact),
                (self.new.size * (self._level == level)).astype(self.exact),
            )
            for level in range(len(self.tiers) + 1)
        ]

    def peers(self) -> int:
        return 1


@lru_cache(maxsize=64)
def permute_action(before: Layout, after: Layout) -> Action | None:
    """Return the action of a permute, which names no span and no op, if there is such a step."""
    if before.nbytes and before.largest_shape != after.largest_shape:
        return None
    dims = list(zip(before.dim_splits, after.dim_splits))
    if before.mesh.size == after.mesh.size and all(a.blocks == b.blocks for a, b in dims):
        # Each array then has as many holders as ranks that want it, so none goes without.
        same = addend_counts(before) == addend_counts(after)
        if not same or any(a != b and _old_blocks(a, b) is None for a, b in dims):
            return None
        return Action()
    return Action() if Permute.between(before, after, ()) else None
