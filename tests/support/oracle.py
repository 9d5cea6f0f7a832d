"""The oracle: who holds what by plain list slicing, and reductions by plain numpy.

It reads only a layout's description, and shares no code with the packages.
"""

import itertools
import math

import numpy as np

from placements import Partial, Shard, StridedShard

REDUCERS = {
    "sum": np.sum,
    "avg": np.mean,
    "max": np.max,
    "min": np.min,
    "prod": np.prod,
    "any": np.any,
    "all": np.all,
}


def _chunks(items, count, rule, which=slice(None)):
    if rule == "balanced":
        return [list(part) for part in np.array_split(np.array(items, int), count)][which]
    step = math.ceil(len(items) / count)
    return [items[i * step : (i + 1) * step] for i in range(count)[which]]


def _take(items, cuts, rule):
    for shard, size, coord in cuts:
        mine = slice(coord, None, size)
        if shard.block_size:
            parts = [
                [item for i, item in enumerate(items) if i // shard.block_size % size == coord]
            ]
        elif isinstance(shard, StridedShard):
            chunks = _chunks(items, shard.split_factor, rule)
            parts = [part for chunk in chunks for part in _chunks(chunk, size, rule, mine)]
        else:
            parts = _chunks(items, shard.split_factor * size, rule, mine)
        items = [item for part in parts for item in part]
    return items


def coordinates(mesh):
    return dict(zip(mesh.process_ids, itertools.product(*map(range, mesh.shape))))


def indices(layout, coords):
    """For each dim, the global indices at mesh coordinates `coords`."""
    found = []
    for dim, length in enumerate(layout.shape):
        cuts = [c for c in zip(layout.placements, layout.mesh.shape, coords) if c[0].is_shard(dim)]
        cuts.sort(key=lambda cut: cut[0].shard_order or 0)
        everything = range(length)
        if dim in layout.sizes:
            ends = itertools.accumulate(layout.sizes[dim], initial=0)
            cells = [everything[a:b] for a, b in itertools.pairwise(ends)]
        elif layout.split == "padded" and not any(cut[0].block_size for cut in cuts):
            above = itertools.accumulate([size for _, size, _ in cuts], lambda a, b: a * b)
            count = math.lcm(*[n * cut[0].split_factor for n, cut in zip(above, cuts)])
            cells = _chunks(everything, count, "chunk")
        else:
            found.append(_take(everything, cuts, layout.split))
            continue
        found.append([i for c in _take(list(range(len(cells))), cuts, "chunk") for i in cells[c]])
    return found


def _index(layout, coords):
    return np.ix_(*[np.array(i, int) for i in indices(layout, coords)])


def flat_indices(layout, coords):
    """The row-major numbers of the elements at mesh coordinates `coords`."""
    whole = np.arange(math.prod(layout.shape)).reshape(layout.shape)
    return np.ravel(whole[_index(layout, coords)]).tolist()


def partials(layout):
    return [(axis, p.op) for axis, p in enumerate(layout.placements) if isinstance(p, Partial)]


def _wide(array):
    return array.astype(np.float64) if array.dtype.kind in "fV" else array


def reduced(layout, addends):
    """Reduce the leading dims, one for each Partial axis, first axis first."""
    total = _wide(addends)
    for _, op in partials(layout):
        keep_type = {"dtype": total.dtype} if op in ("sum", "prod") else {}
        total = np.asarray(REDUCERS[op](total, axis=0, **keep_type))
    return total


def make(layout, seed=0):
    """Return (whole tensor, {rank: shard}) with addends that differ from rank to rank.

    The values are small enough that every order of reduction is exact, or nearly so for avg.
    """
    rng = np.random.default_rng(seed)
    full = [layout.mesh.shape[axis] for axis, _ in partials(layout)] + list(layout.shape)
    ops = {op for _, op in partials(layout)}
    if layout.dtype == bool:
        values = rng.random(full) < (0.8 if ops & {"all", "min", "prod"} else 0.3)
    elif "prod" in ops:
        values = rng.choice([1, 1, 1, 1, 1, -1, -1, 2], full)
    else:
        high = (2 if layout.dtype.itemsize == 1 else 6) if ops else 100
        values = rng.integers(0 if layout.dtype.kind == "u" else -high, high + 1, full)
    if layout.dtype.kind == "c":
        values = values * rng.choice([1, 1j], full)
    addends = np.asarray(values).astype(layout.dtype)
    return reduced(layout, addends), shards_of(layout, addends)


def shards_of(layout, addends):
    """Cut an array that has a leading dim for each Partial axis into {rank: shard}."""
    axes = [axis for axis, _ in partials(layout)]
    return {
        rank: np.array(addends[(*[coords[axis] for axis in axes], ...)][_index(layout, coords)])
        for rank, coords in coordinates(layout.mesh).items()
    }


def addends_of(layout, shards):
    """Put shards together, with a leading dim for each Partial axis. Replicas must be equal."""
    assert set(shards) == set(layout.mesh.process_ids)
    axes = [axis for axis, _ in partials(layout)]
    full = [layout.mesh.shape[axis] for axis in axes] + list(layout.shape)
    addends = np.zeros(full, layout.dtype)
    first = {}
    for rank, coords in coordinates(layout.mesh).items():
        shard = shards[rank]
        assert shard.dtype == layout.dtype
        assert shard.shape == tuple(map(len, indices(layout, coords)))
        key = [c for c, p in zip(coords, layout.placements) if isinstance(p, Shard | Partial)]
        twin = first.setdefault(tuple(key), shard)
        if layout.dtype.itemsize <= 8:  # long doubles have padding bytes
            assert twin.tobytes() == shard.tobytes()
        addends[(*[coords[axis] for axis in axes], ...)][_index(layout, coords)] = shard
    return addends


def check(layout, shards, expected, *, tolerance=0.0):
    """Assert that `shards` are `expected` in `layout`, with replicas equal to the bit."""
    found = reduced(layout, addends_of(layout, shards))
    if tolerance:
        scale = max(1, np.abs(expected).max(initial=0))
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance * scale)
    else:
        np.testing.assert_array_equal(found, expected)


def tolerance(src):
    """How far a result may be off: only rounding in a float reduction excuses anything."""
    ops = [op for _, op in partials(src)]
    if src.dtype.kind not in "fVc" or not {"avg", "prod"} & set(ops):
        return 0.2 if ops and src.dtype.kind in "fV" and src.dtype.itemsize == 1 else 0.0
    return {1: 0.5, 2: 0.05}.get(src.dtype.itemsize, 1e-5)


def traffic(plan):
    """Add up `plan.transfers()` as the definition of traffic says."""
    steps = [{} for _ in plan.steps]
    for transfer in plan.transfers():
        assert transfer.sender != transfer.receiver
        size = math.prod(sum(b - a for a, b in runs) for runs in transfer.region)
        assert size > 0
        for key in (("out", transfer.sender), ("in", transfer.receiver)):
            steps[transfer.step][key] = steps[transfer.step].get(key, 0) + size
    return [max(step.values(), default=0) * plan.src.dtype.itemsize for step in steps]
