"""Random reshards. Each generator takes a `random.Random`, so Hypothesis or a seed can drive it."""

import math

from hypothesis import strategies as st

from placements import Layout, Partial, ProcessMesh, Replicate, Shard, StridedShard
from planner import Link, Topology

DTYPES = ["float32"] * 4 + ["int32", "float64", "float16", "bfloat16", "int8", "uint8", "int64"]
DTYPES += ["bool", "complex64", "uint16"]


def ops_for(dtype):
    if dtype == "bool":
        return ["any", "all", "max", "min"]
    ops = ["sum", "sum", "sum", "prod"]
    ops += [] if "complex" in dtype else ["max", "min"]
    return ops + ([] if "int" in dtype else ["avg"])


def mesh(rng, most=12, world=None):
    """A mesh of up to `most` ranks, with ids drawn from range(world) if that is given."""
    shape = []
    for _ in range(rng.randint(1, 3)):
        sizes = [n for n in (2, 2, 2, 3, 4, 1, 6, 5) if math.prod(shape) * n <= most]
        shape.append(rng.choice(sizes))
    count = math.prod(shape)
    ranks = range(count)
    if world:
        first = rng.randint(0, world - count)
        shuffled = rng.sample(range(world), count)
        ranks = shuffled if rng.random() < 0.5 else range(first, first + count)
    return ProcessMesh.from_shape(shape, ranks=ranks)


def layout(rng, on, shape, dtype="float32", *, plain=False, partial=0.2):
    """Any layout; with `plain`, one with no split factor, split rule or sizes."""
    placements = []
    for _ in on.shape:
        if rng.random() < partial:
            placements.append(Partial(rng.choice(ops_for(dtype))))
        elif shape and rng.random() < 0.7:
            factor = 1 if plain else rng.choice([1, 1, 1, 1, 1, 2, 3])
            kind = rng.choice([Shard, StridedShard])
            order = rng.choice([None, 0, 1, 2])
            options = {"split_factor": factor}
            if not plain and rng.random() < 0.15:
                kind, options = Shard, {"block_size": rng.choice([1, 2, 2, 3, 5, 20])}
            placements.append(kind(rng.randrange(len(shape)), shard_order=order, **options))
        else:
            placements.append(Replicate())
    split = "chunk" if plain else rng.choice(["chunk", "chunk", "balanced", "padded"])
    sizes = {}
    for dim, length in enumerate(shape):
        cuts = [(p, size) for p, size in zip(placements, on.shape) if p.is_shard(dim)]
        if cuts and not plain and rng.random() < 0.15 and not any(p.block_size for p, _ in cuts):
            blocks = math.prod(p.split_factor * size for p, size in cuts)
            points = sorted(rng.randint(0, length) for _ in range(blocks - 1))
            sizes[dim] = [b - a for a, b in zip([0, *points], [*points, length])]
    return Layout(on, placements, shape=shape, dtype=dtype, split=split, sizes=sizes)


def shape(rng):
    lengths = rng.choice([[12, 24, 6, 8], [7, 8, 9, 5, 13, 12, 1, 2, 3, 4] * 3 + [0]])
    return tuple(rng.choice(lengths) for _ in range(rng.choice([2, 2, 2, 1, 1, 3, 3, 0])))


def pair(rng, most=12):
    """Two layouts of one tensor: on one mesh, a refinement of it, or two meshes in range(most)."""
    first = second = mesh(rng, most, rng.choice([None, most]))
    kind = rng.random()
    if kind < 0.25:
        second = mesh(rng, most, most)
    elif kind < 0.35:
        ranks = rng.choice([first.process_ids, rng.sample(range(most), first.size)])
        second = ProcessMesh.from_shape(first.shape[::-1], ranks=ranks)
    elif kind < 0.45 and first.shape[0] in (4, 6):
        second = first.split_axis(0, {"a": first.shape[0] // 2, "b": 2})
    size, dtype, plain = shape(rng), rng.choice(DTYPES), rng.random() < 0.4
    src = layout(rng, first, size, dtype, plain=plain, partial=0.3)
    return src, layout(rng, second, size, dtype, plain=plain, partial=0.15)


def even_pair(rng, most):
    """Two plain layouts on one mesh, with dims that every cut divides."""
    on = mesh(rng, most)
    size = [on.size * rng.choice([1, 1, 2]) for _ in range(rng.randint(1, 2))]
    return [layout(rng, on, size, plain=True, partial=chance) for chance in (0.3, 0.1)]


def topology(rng):
    links = [
        Link(latency_s=rng.choice([0, 1e-9, 1e-6]) * 3**level, bytes_per_s=1e10 / 8**level)
        for level in range(3)
    ]
    node = rng.choice([2, 4, 3])
    if rng.random() < 0.3:
        return Topology(links, units=[node, 2 * node])
    return Topology.two_level(node, intra=links[0], inter=links[1])


def drawn(generator, *args):
    """A Hypothesis strategy for one of the generators above."""
    return st.randoms(use_true_random=True).map(lambda rng: generator(rng, *args))
