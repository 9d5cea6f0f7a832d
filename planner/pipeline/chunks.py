"""Segments of consecutive layers, and the stage and chunk that runs each."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from placements.errors import brief, listed, whole
from planner.errors import PlanError

MAX_LAYERS = 100_000


class Chunk(NamedTuple):
    """Layers [start, stop), which `stage` runs as its chunk number `chunk`."""

    stage: int
    chunk: int
    layers: tuple[int, int]


def check_layers(count: int) -> int:
    """Refuse a number of layers past the limit."""
    if count > MAX_LAYERS:
        raise PlanError(f"{brief(count)} layers are past the limit, {MAX_LAYERS}")
    return count


def checked_order(order: object) -> str:
    """Return "loop" or "v": how the segments of a pipeline visit its stages."""
    if not isinstance(order, str) or order.strip().lower() not in ("loop", "v"):
        raise PlanError(f'order is "loop" or "v", not {brief(order)}')
    return order.strip().lower()


def stage_of_segment(segment: int, pp: int, order: str = "loop") -> int:
    """Return the stage that runs a segment. A V goes down the stages and then back up.

    >>> [stage_of_segment(segment, 3, "v") for segment in range(6)]
    [0, 1, 2, 2, 1, 0]
    """
    chunk, place = divmod(segment, pp)
    return pp - 1 - place if order == "v" and chunk % 2 else place


def even_shares(total: int, parts: int) -> list[int]:
    """Deal `total` things to `parts` takers in turn.

    >>> even_shares(7, 3)
    [3, 2, 2]
    """
    return [total // parts + (part < total % parts) for part in range(parts)]


def dealt_segments(layers: Sequence[int], vpp: int, order: str = "loop") -> list[int]:
    """Return the segment lengths when each stage deals its layers to its chunks in turn.

    >>> dealt_segments([4, 3], 2)
    [2, 2, 2, 1]
    """
    vpp = whole(vpp, "vpp", 1)
    counts = [whole(n, "the layers of a stage") for n in listed(layers, "the layers of the stages")]
    if not counts:
        raise PlanError("a pipeline needs at least one stage")
    for stage, count in enumerate(counts):
        if count < vpp:
            raise PlanError(
                f"stage {stage} has {brief(count)} layer{'s' * (count != 1)}, and "
                f"vpp={brief(vpp)} needs at least one for each chunk"
            )
    check_layers(sum(counts))
    pp, shares = len(counts), [even_shares(count, vpp) for count in counts]
    return [shares[stage_of_segment(j, pp, order)][j // pp] for j in range(pp * vpp)]


def chunks_of(segments: Sequence[int], pp: int, order: str = "loop") -> tuple[Chunk, ...]:
    """Return the chunks in layer order, given each segment's length."""
    spans = itertools.pairwise(itertools.accumulate(segments, initial=0))
    return tuple(
        Chunk(stage_of_segment(j, pp, order), j // pp, span) for j, span in enumerate(spans)
    )
