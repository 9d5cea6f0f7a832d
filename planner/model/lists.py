"""Each rank's sends and receives as a JSON file, for another transport to run."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from placements.regions import Region, region_shape, stored_runs
from planner.model.base_plan import BaseModelPlan
from planner.model.sync.phases import Message
from planner.outputs import Outputs

FORMAT_VERSION = 1


def write_lists(plan: BaseModelPlan, folder: str | os.PathLike[str]) -> None:
    """Write rank-00000.json and so on. The folder gets its name only when all are written."""
    with Outputs() as outputs:
        outputs.folder(folder, "the lists folder", list_files(plan))


def list_files(plan: BaseModelPlan) -> Iterator[tuple[str, Iterator[str]]]:
    """Return the name of each rank's file, with its text in pieces."""
    plan.check_listable()
    return ((f"rank-{rank:05d}.json", _rank_text(plan, rank)) for rank in plan.ranks)


@lru_cache(maxsize=2**14)
def _local(piece: Region, held: Region) -> list[list[list[int]]]:
    return list(map(stored_runs, piece, held))


def _rank_text(plan: BaseModelPlan, rank: int) -> Iterator[str]:
    """Yield one file, with a line for each message, so that none is ever whole in memory."""
    regions: tuple[dict[str, Region], dict[str, Region]] = ({}, {})
    tensors: dict[str, dict[str, Any]] = {}
    for src, dst, names in plan.problems:
        entry: dict[str, Any] = {"dtype": src.dtype.name, "shape": src.shape}
        for key, layout, owned in zip(("source_shape", "target_shape"), (src, dst), regions):
            entry[key] = None
            if rank in layout.mesh:
                owned.update(dict.fromkeys(names, region := layout.owned(rank)))
                entry[key] = region_shape(region)
        if rank in src.mesh or rank in dst.mesh:
            tensors.update(dict.fromkeys(names, entry))
    kept = [
        {"name": name, "region": piece}
        | {key: _local(piece, owned[name]) for key, owned in zip(("source", "target"), regions)}
        for names, _, _, piece in plan.kept_pieces(rank)
        for name in names
    ]

    def described(message: Message) -> dict[str, Any]:
        sending = message.sender == rank
        end = int(message.relayed or not sending)
        return {
            "round": message.round,
            "action": "send" if sending else "receive",
            "peer": message.receiver if sending else message.sender,
            "bytes": message.nbytes,
            "shard": ("source", "target")[end],
            "pieces": [
                {"name": name, "region": region, "local": _local(region, regions[end][name])}
                for name, region in message.pieces
            ],
        }

    text = json.JSONEncoder(separators=(",", ":")).encode
    yield f'{{"version":{FORMAT_VERSION},"rank":{rank},"rounds":{plan.rounds},\n'
    yield f'"tensors":{text(tensors)},\n"keep":{text(kept)},\n"messages":['
    for index, message in enumerate(plan.messages(rank)):
        yield f"{',' * (index > 0)}\n{text(described(message))}"
    yield "\n]}\n"
