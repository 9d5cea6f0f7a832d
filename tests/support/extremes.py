"""Values that small random ones cannot stand in for: limits, signed zeros, infinities and NaN.

Like the oracle, this shares no code with the packages. Addends are chosen so that the result does
not depend on their order, provided that no part of the way is stored in too narrow a type.
"""

import functools

import ml_dtypes
import numpy as np

from tests.support import oracle

DTYPES = ["float16"] * 3 + ["float8_e4m3fn", "float8_e5m2", "bfloat16", "float32", "float64"]
DTYPES += ["int8", "uint8", "int64"]
COMBINE = {"sum": np.add, "avg": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def _float_addends(rng, op, count, dtype):
    """Return `count` addends of one element."""
    limits = ml_dtypes.finfo(dtype)
    top = 2.0 ** (limits.maxexp - 1)
    if op in ("sum", "avg") and limits.maxexp >= 128:
        top /= 32  # these types are added in their own range, as numpy adds them
    specials = [-0.0, 0.0, np.nan] + [np.inf, -np.inf] * ("e4m3" not in dtype.name)
    if op in (None, "max", "min"):
        edges = [float(limits.max), float(limits.min), float(limits.smallest_subnormal), 1.0]
        return rng.choice(specials + edges, count)
    if rng.random() < 0.2:
        return np.full(count, -0.0)
    if op == "prod":
        large = 2.0 ** min(limits.maxexp // 2, 8)
        values = [large, 1 / large] * (count // 2) + [-1.0] * (count % 2)
    else:
        values = [top, -top] * (count // 2) + [0.0] * (count % 2)
    if rng.random() < 0.2:
        values[0] = rng.choice(specials[2:])
    return sorted(values, key=lambda v: -v) if rng.random() < 0.5 else rng.permutation(values)


def make(layout, seed=0):
    """Return (whole tensor, {rank: shard}) for a layout whose Partials all have one op."""
    rng, dtype = np.random.default_rng(seed), layout.dtype
    partials = oracle.partials(layout)
    counts = [layout.mesh.shape[axis] for axis, _ in partials]
    count, size = int(np.prod(counts)), int(np.prod(layout.shape))
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        edges = np.array([limits.min, limits.min + 1, 0, 1, limits.max - 1, limits.max], dtype)
        values = rng.choice(edges, (count, size))
    else:
        op = partials[0][1] if partials else None
        kinds = np.array([_float_addends(rng, op, count, dtype) for _ in range(16)])
        values = kinds[rng.integers(0, 16, size)].T.astype(dtype)
    addends = values.reshape([*counts, *layout.shape])
    return reduced(layout, addends), oracle.shards_of(layout, addends)


def reduced(layout, addends):
    """Reduce pair by pair, as `numpy.sum` starts from +0.0. Floats are exact in long doubles."""
    with np.errstate(all="ignore"):
        is_float = addends.dtype.kind in "fV"
        total = addends.astype(np.float64).astype(np.longdouble) if is_float else addends
        for _, op in oracle.partials(layout):
            count, total = len(total), np.asarray(functools.reduce(COMBINE[op], total))
            total = np.asarray(total / count) if op == "avg" else total
        return total


def check(src, dst, shards, expected):
    """Assert that `shards` are `expected` in `dst`, the signs of zeros too."""
    found = reduced(dst, oracle.addends_of(dst, shards))
    np.testing.assert_array_equal(found, expected)
    ops = {op for end in (src, dst) for _, op in oracle.partials(end)}
    if not ops & {"max", "min"}:  # these may return either of two zeros
        zeros = expected == 0
        np.testing.assert_array_equal(np.signbit(found)[zeros], np.signbit(expected)[zeros])
