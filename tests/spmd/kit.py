"""Inputs that any rank can make for any other, and numpy's answers."""

import functools
from contextlib import contextmanager

import ml_dtypes
import numpy as np

SIZE = 4
SETTINGS = {}
DTYPES = [
    np.dtype(kind)
    for kind in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "float32", "float64", "longdouble", "complex64", "complex128"),
        *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
    )
]
UFUNCS = {
    "sum": np.add,
    "avg": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "prod": np.multiply,
    "any": np.logical_or,
    "all": np.logical_and,
}


def values(seed, shape, dtype="float32"):
    """Floats are not round, so adding them in another order gives other bits."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "biu":
        return np.array(rng.integers(0, 2 if dtype.kind == "b" else 100, shape)).astype(dtype)
    real = np.array(rng.uniform(-2, 2, shape))
    return np.array(real + 1j * rng.uniform(-2, 2, shape) if dtype.kind == "c" else real, dtype)


def ops_for(dtype):
    return {
        "b": ["any", "all", "max", "min"],
        "i": ["sum", "prod", "max", "min"],
        "u": ["sum", "prod", "max", "min"],
        "c": ["sum", "avg"],
    }.get(dtype.kind, ["sum", "prod", "max", "min", "avg"])


def reduced(arrays, op="sum"):
    """Left to right, in float32 for narrower floats."""
    dtype = arrays[0].dtype
    work = np.float32 if dtype.kind in "fV" and dtype.itemsize < 4 else dtype
    total = functools.reduce(UFUNCS[op], [array.astype(work) for array in arrays])
    return np.array(total / len(arrays) if op == "avg" else total).astype(dtype)


def strided(array):
    """The same values, backwards with gaps in memory."""
    room = np.zeros([2 * length for length in array.shape[::-1]], array.dtype).T
    view = room[(*[slice(None, None, -2)] * array.ndim, ...)]
    view[...] = array
    return view


FORMS = (np.array, strided)


def same(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), (found, expected)
    assert np.array_equal(found, expected), (found, expected)
    return found


@contextmanager
def raises(kind, *words):
    """Like pytest.raises, which is slow to import on every rank. Yields a list for the message."""
    caught = []
    try:
        yield caught
    except kind as error:
        assert all(word in str(error) for word in words), error
        caught.append(str(error))
    else:
        raise AssertionError(f"no {kind.__name__} was raised")
