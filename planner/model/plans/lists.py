"""Each rank's sends and receives as a JSON file, for another transport to run.

Version 1 is for ranks that hold plain shards. Where either side has stored forms, a reader of
version 1 would put bytes in the wrong places, so those lists are version 2.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from placements.regions import Region, c_strides, intersect, region_shape, relative_box, stored_runs
from planner.model.pieces import Piece, StoredArray, boxes_of
from planner.model.plans.ends import SIDES
from planner.model.sync.phases import Message
from planner.outputs import Outputs

if TYPE_CHECKING:
    from planner.model.plans.value import ModelPlan


def write_lists(plan: ModelPlan, folder: str | os.PathLike[str]) -> None:
    """Write rank-00000.json and so on. The folder gets its name only when all are written."""
    with Outputs() as outputs:
        outputs.folder(folder, "the lists folder", list_files(plan))


def list_files(plan: ModelPlan) -> Iterator[tuple[str, Iterator[str]]]:
    """Return the name of each rank's file, with its text in pieces."""
    plan.check_listable()
    return ((f"rank-{rank:05d}.json", _rank_text(plan, rank)) for rank in plan.ranks)


@lru_cache(maxsize=2**14)
def _local(piece: Region, held: Region) -> list[list[list[int]]]:
    return list(map(stored_runs, piece, held))


class _InShards:
    """Says where a region lies in one rank's plain shards. A side is an index into SIDES."""

    version, key = 1, "local"

    def __init__(self, plan: ModelPlan, rank: int) -> None:
        self._owned: tuple[dict[str, Region], dict[str, Region]] = ({}, {})
        tensors: dict[str, dict[str, Any]] = {}
        for src, dst, names in plan.problems:
            entry: dict[str, Any] = {"dtype": src.dtype.name, "shape": src.shape}
            for side, layout, owned in zip(SIDES, (src, dst), self._owned):
                entry[f"{side}_shape"] = None
                if rank in layout.mesh:
                    owned.update(dict.fromkeys(names, region := layout.owned(rank)))
                    entry[f"{side}_shape"] = region_shape(region)
            if rank in src.mesh or rank in dst.mesh:
                tensors.update(dict.fromkeys(names, entry))
        self.tables: dict[str, Any] = {"tensors": tensors}

    def where(self, side: int, name: str, region: Region) -> list[Any]:
        return _local(region, self._owned[side][name])


class _InArrays:
    """Says where a region lies in one rank's stored arrays."""

    version, key = 2, "places"

    def __init__(self, plan: ModelPlan, rank: int) -> None:
        self._origins = plan.ends.origins
        self._pieces: list[dict[str, list[tuple[StoredArray, Piece]]]] = [{}, {}]
        self.tables: dict[str, Any] = {"tensors": {}}
        for src, dst, names in plan.problems:
            if rank in src.mesh or rank in dst.mesh:
                entry = {"dtype": src.dtype.name, "shape": src.shape}
                self.tables["tensors"].update(dict.fromkeys(names, entry))
        for side, model, pieces in zip(SIDES, (plan.ends.src, plan.ends.dst), self._pieces):
            arrays = model.arrays(rank).values()
            self.tables[f"{side}_arrays"] = {
                it.name: {"dtype": it.dtype.name, "shape": it.shape, "padded": it.is_padded}
                for it in arrays
            }
            for array in arrays:
                for piece in array.pieces:
                    pieces.setdefault(piece.tensor, []).append((array, piece))

    def where(self, side: int, name: str, region: Region) -> list[Any]:
        """Return each box of the region, with its offset and strides in a row-major array."""
        places = []
        for array, piece in self._pieces[side][name if side else self._origins[name]]:
            first, strides = piece.strided(c_strides(array.shape))
            for box, _ in boxes_of(intersect(region, piece.region)):
                skipped = relative_box(box, piece.box)
                offset = first + sum(run[0] * stride for run, stride in zip(skipped, strides))
                places.append(
                    {"array": array.name, "box": box, "offset": offset, "strides": strides}
                )
        return places


def _rank_text(plan: ModelPlan, rank: int) -> Iterator[str]:
    """Yield one file, with a line for each message, so that none is ever whole in memory."""
    held = _InShards(plan, rank) if plan.ends.is_plain else _InArrays(plan, rank)
    kept = [
        {"name": name, "region": piece}
        | {key: held.where(side, name, piece) for side, key in enumerate(SIDES)}
        for names, _, _, piece in plan.kept_pieces(rank)
        for name in names
    ]

    def described(message: Message) -> dict[str, Any]:
        sending = message.sender == rank
        side = int(message.relayed or not sending)
        return {
            "round": message.round,
            "action": "send" if sending else "receive",
            "peer": message.receiver if sending else message.sender,
            "bytes": message.nbytes,
            "shard": SIDES[side],
            "pieces": [
                {"name": name, "region": region, held.key: held.where(side, name, region)}
                for name, region in message.pieces
            ],
        }

    text = json.JSONEncoder(separators=(",", ":")).encode
    yield f'{{"version":{held.version},"rank":{rank},"rounds":{plan.rounds},\n'
    for key, table in (held.tables | {"keep": kept}).items():
        yield f'"{key}":{text(table)},\n'
    yield '"messages":['
    for index, message in enumerate(plan.messages(rank)):
        yield (",\n" if index else "\n") + text(described(message))
    yield "\n]}\n"
