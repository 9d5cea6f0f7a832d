"""The recorded problems, and fresh ones of the same kind on other meshes."""

import json
import math
import random
from pathlib import Path
from typing import NamedTuple

from placements import Layout, ProcessMesh
from planner import plan_reshard

RECORDED = Path(__file__).resolve().parents[2] / "tests" / "data" / "peer_plans.json"
MESHES = [
    (16,),
    (4, 4),
    (3, 8),
    (32, 2),
    (2, 4, 2),
    (8, 2, 4),
    (3, 2, 2),
    (4, 2, 2, 2),
    (2, 2, 2, 8),
]
SHAPES = [(12288, 6144), (384, 768, 384), (384, 384, 384, 384)]


class Problem(NamedTuple):
    """A pair in int8, so that bytes are elements, and the floor that ratios use."""

    src: Layout
    dst: Layout
    floor: int


class Outcome(NamedTuple):
    """One planner's answer to one problem."""

    traffic: int
    largest_shard: int
    ms: float


def _pair(mesh: ProcessMesh, shape: list[int], src: list, partial: list, dst: list) -> list[Layout]:
    return [
        Layout.from_dims_mapping(mesh, dims, shape=shape, dtype="int8", partial=axes)
        for dims, axes in ((src, partial), (dst, []))
    ]


def recorded() -> list[Problem]:
    """Return the 300 recorded problems, with their simple floors."""
    return [
        Problem(
            *_pair(
                ProcessMesh.from_shape(c["mesh"]), c["shape"], c["src"], c["src_partial"], c["dst"]
            ),
            c["floor"],
        )
        for c in json.loads(RECORDED.read_text())["cases"]
    ]


def fresh(seed: int, count: int) -> list[Problem]:
    """Return random problems, with their simple floors."""
    rng = random.Random(seed)

    def dims(axes: list[int], ndim: int) -> list[list[int]]:
        found: list[list[int]] = [[] for _ in range(ndim)]
        for axis in rng.sample(axes, len(axes)):
            if rng.random() < 0.75:
                found[rng.randrange(ndim)].append(axis)
        return found

    problems: list[Problem] = []
    while len(problems) < count:
        mesh, shape = ProcessMesh.from_shape(rng.choice(MESHES)), list(rng.choice(SHAPES))
        axes = list(range(mesh.ndim))
        partial = [axis for axis in axes if rng.random() < 0.12]
        rest = [axis for axis in axes if axis not in partial]
        src, dst = _pair(mesh, shape, dims(rest, len(shape)), partial, dims(axes, len(shape)))
        floor = plan_reshard(src, dst).floor_bytes
        if partial:
            shard, addends = (
                math.prod(dst.local_shape(0)),
                math.prod(mesh.shape[a] for a in partial),
            )
            floor = max(shard, shard + dst.nbytes * (addends - 2) // mesh.size)
        if floor:
            problems.append(Problem(src, dst, floor))
    return problems
