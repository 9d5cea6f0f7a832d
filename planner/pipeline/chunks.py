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


def even_shares(total: int, parts: int) -> list[int]:
    """Deal `total` things to `parts` takers in turn.

    >>> even_shares(7, 3)
    [3, 2, 2]
    """
    return [total // parts + (part < total % parts) for part in range(parts)]


def dealt_segments(layers: Sequence[int], vpp: int) -> list[int]:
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
    return list(itertools.chain(*zip(*(even_shares(count, vpp) for count in counts))))


def chunks_of(segments: Sequence[int], pp: int) -> tuple[Chunk, ...]:
    """Return the chunks in layer order, given each segment's length."""
    spans = itertools.pairwise(itertools.accumulate(segments, initial=0))
    return tuple(Chunk(j % pp, j // pp, span) for j, span in enumerate(spans))
