"""Random models, and checks on their plans that share no code with the planner."""

import math
from collections import Counter

import numpy as np

from placements import Layout
from tests.support import oracle, problems


def random_model(rng, most=8, partial=0.0):
    """Return (src layouts, dst layouts), on a few meshes, with some problems repeated."""
    meshes = [[problems.mesh(rng, most, most) for _ in range(rng.randint(1, 3))] for _ in "ab"]
    src, dst = {}, {}
    for number in range(rng.randint(1, 6)):
        shape, dtype, plain = problems.shape(rng), rng.choice(problems.DTYPES), rng.random() < 0.5
        pair = [
            problems.layout(rng, rng.choice(side), shape, dtype, plain=plain, partial=partial)
            if rng.random() < 0.8
            else Layout(rng.choice(side), shape=shape, dtype=dtype)
            for side in meshes
        ]
        for copy in range(rng.choice([1, 1, 2, 5])):
            src[f"t{number}.{copy}"], dst[f"t{number}.{copy}"] = pair
    return src, dst


def filled(layouts):
    """Return ({name: whole tensor}, {rank: {name: shard}})."""
    wholes, shards = {}, {}
    for seed, (name, layout) in enumerate(layouts.items()):
        wholes[name], by_rank = oracle.make(layout, seed)
        for rank, shard in by_rank.items():
            shards.setdefault(rank, {})[name] = shard
    return wholes, shards


def check_results(src, dst, wholes, results):
    assert {name for arrays in results.values() for name in arrays} == set(dst)
    for name, layout in dst.items():
        shards = {rank: arrays[name] for rank, arrays in results.items() if name in arrays}
        oracle.check(layout, shards, wholes[name], tolerance=oracle.tolerance(src[name]))


def _elements(layout):
    places = oracle.coordinates(layout.mesh).items()
    return {rank: set(oracle.flat_indices(layout, coords)) for rank, coords in places}


def lacking(src, dst):
    """Return the bytes that each rank wants and does not hold, and the same by tensor."""
    by_rank, by_name = Counter(), Counter()
    for name in src:
        held = _elements(src[name])
        for rank, wanted in _elements(dst[name]).items():
            nbytes = len(wanted - held.get(rank, set())) * src[name].dtype.itemsize
            by_rank[rank] += nbytes
            by_name[name] += nbytes
    return by_rank, by_name


def run_lists(files, shards):
    """Be another transport: follow the parsed list files, as docs/reference/formats.md says to."""

    def index(runs_by_dim):
        return np.ix_(*[[i for a, b in runs for i in range(a, b)] for runs in runs_by_dim])

    arrays = {}
    for rank, file in files.items():
        source = shards.get(rank, {})
        target = {
            name: np.full(entry["target_shape"], 77).astype(entry["dtype"])
            for name, entry in file["tensors"].items()
            if entry["target_shape"] is not None
        }
        for kept in file["keep"]:
            name = kept["name"]
            target[name][index(kept["target"])] = source[name][index(kept["source"])]
        arrays[rank] = {"source": source, "target": target}
    wire = {}
    for number in range(max(file["rounds"] for file in files.values())):
        now = [(r, m) for r, f in files.items() for m in f["messages"] if m["round"] == number]
        for rank, message in now:
            if message["action"] == "send":
                assert (rank, message["peer"]) not in wire
                own = arrays[rank][message["shard"]]
                parts = [own[p["name"]][index(p["local"])].tobytes() for p in message["pieces"]]
                wire[rank, message["peer"]] = b"".join(parts)
        for rank, message in now:
            if message["action"] == "receive":
                data = wire.pop((message["peer"], rank))
                assert len(data) == message["bytes"]
                for piece in message["pieces"]:
                    array = arrays[rank]["target"][piece["name"]]
                    shape = [sum(b - a for a, b in runs) for runs in piece["region"]]
                    part = np.frombuffer(data, array.dtype, math.prod(shape)).reshape(shape)
                    array[index(piece["local"])], data = part, data[part.nbytes :]
                assert not data
        assert not wire
    return {rank: both["target"] for rank, both in arrays.items()}
