"""Find the tensors in ZeRO's flat buffers, whether those hold master weights or a moment.

With parameters a = a0 a1 a2 and b = b0 b1 b2 on two ranks, and . for padding:

    stages 1 and 2, which cut a whole group     rank 0: a0 a1 a2 b0     rank 1: b1 b2 . .
    stage 3, which cuts each parameter          rank 0: a0 a1 b0 b1     rank 1: a2 . b2 .
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from placements.regions import Shape
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.errors import CheckpointError
from planner.checkpoint.formats.deepspeed_states import add_share
from planner.checkpoint.formats.flat_buffers import Flat, ZeroGroup, add_part
from planner.checkpoint.formats.unpickling.values import count, sequence


class Partition(NamedTuple):
    """What a rank's file of optimizer states says."""

    stage: int
    ranks: int
    buffers: list[Flat]
    paddings: Any  # after each parameter of each group, if the file has any


def add_buffers(
    contents: Contents, groups: list[dict[str, Shape]], parts: dict[int, Partition], path: str
) -> None:
    """Note the tensors in the flat buffers of all the ranks."""
    if parts[0].stage == 3:
        for rank, part in parts.items():
            _add_cut_parameters(contents, groups, part, rank)
    else:
        _add_cut_groups(contents, groups, list(parts.values()), path)


def _add_cut_groups(
    contents: Contents, groups: list[dict[str, Shape]], parts: list[Partition], path: str
) -> None:
    """Stages 1 and 2: a group's parameters lie end to end in its buffers, joined over the ranks."""
    if len(groups) != len(parts[0].buffers):
        raise CheckpointError(
            f"{path} has {len(groups)} groups, and the optimizer has {len(parts[0].buffers)}"
        )
    what = f"param_alignment_paddings beside {path}"
    for number, group in enumerate(groups):
        flats = [part.buffers[number] for part in parts]
        gaps = [0] * len(group)
        if parts[0].paddings is not None:
            recorded = sequence(parts[0].paddings, what, len(groups))[number]
            gaps = [count(gap, what) for gap in sequence(recorded, what, len(group))]
        laid_out = ZeroGroup(group, gaps, len(parts))
        needed, share = laid_out.used, laid_out.share
        held = sum(flat.length for flat in flats)
        last_gap = gaps[-1] if gaps else 0
        for rank, flat in enumerate(flats):
            # A rank's share may be saved without the padding at its end.
            least = min(max(needed - last_gap - rank * share, 0), share)
            if not least <= flat.length <= share:
                raise CheckpointError(
                    f"{contents.inputs.paths[flat.file]} has {flat.length} elements of group "
                    f"{number}, whose parameters have {needed} in all, and the ranks {held}"
                )
        for name, start in laid_out.starts():
            shape = group[name]
            stop = start + math.prod(shape)
            contents.add_tensor(name, flats[0].code, shape)
            if stop == start:
                continue
            for rank in range(start // share, -(-stop // share)):
                low, high = max(start, rank * share), min(stop, (rank + 1) * share)
                contents.add_tensor(name, flats[rank].code, shape)  # which refuses another type
                add_part(contents, name, flats[rank], low - rank * share, low - start, high - low)


def _add_cut_parameters(
    contents: Contents, groups: list[dict[str, Shape]], part: Partition, rank: int
) -> None:
    """Stage 3: a rank's buffers, one for each sub-group, have its share of every parameter."""
    number = at = 0
    for name, shape in (item for group in groups for item in group.items()):
        while at == part.buffers[number].length and number + 1 < len(part.buffers):
            number, at = number + 1, 0
        at = add_share(contents, name, shape, part.buffers[number], at, rank, part.ranks)
    if spare := sum(flat.length for flat in part.buffers[number:]) - at:
        path = contents.inputs.paths[part.buffers[0].file]
        raise CheckpointError(f"{path} has {spare} elements that belong to no parameter")
