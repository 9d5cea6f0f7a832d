"""numpy arrays as a program's memory. The emulator, MPI and planner.spmd all use these."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from placements import Layout
from placements.reductions import REDUCTIONS
from planner.backends.transport import UNSHARED, Memory, Plain, Viewer
from planner.errors import PlanError
from planner.program.instructions import BYTE, Buffer, Copy, Sizes, View
from planner.program.jobs import Port

Array = NDArray[Any]

_OVERLAP_WORK: Any = 10**6  # candidates that numpy may try: the exact question is NP-complete
_IN_ROWS = (None, None)  # the strides of two C-contiguous arrays
HUGE_PAGE = 2**21
_LEAST_POOLED_BYTES = 2**14  # a smaller block of scratch is quicker to make than to look up


def checked_shard(layout: Layout, rank: int, array: object, what: str = "shard") -> Array:
    """Return a rank's array if it has the layout's shape and dtype. Nothing is ever cast."""
    return _checked(Port.of(layout, rank, what), array, what)


def _checked(port: Port, array: object, what: str) -> Array:
    dtype, rank = port.buffer.dtype, port.rank
    if type(array) is np.ndarray and array.shape == port.shape and array.dtype == dtype:
        return array
    wanted = f"{dtype.name}{list(port.shape)}"
    if array is None:
        raise PlanError(f"rank {rank} has no {what}; it needs one of {wanted}")
    if not isinstance(array, np.ndarray | np.generic) or hasattr(array, "mask"):
        raise PlanError(
            f"rank {rank}'s {what} must be a plain numpy array of {wanted}, "
            f"not a {type(array).__name__}"
        )
    if array.shape != port.shape or array.dtype != dtype:
        raise PlanError(f"rank {rank}'s {what} is {array.dtype}{list(array.shape)}, not {wanted}")
    return np.asarray(array)


def overlaps_itself(shape: Sizes, strides: Sizes, itemsize: int) -> bool:
    """Tell whether an array's elements may share memory, as those of a broadcast array do."""
    reach = itemsize
    for stride, length in sorted(zip(map(abs, strides), shape)):
        if length > 1 and stride < reach:
            return 0 not in shape
        reach += (length - 1) * stride
    return False


def overlap(a: Array, b: Array) -> bool:
    """Tell whether two arrays share memory, erring toward yes if that is very hard to decide."""
    if a.flags.owndata and b.flags.owndata:
        return a is b and a.size > 0
    try:
        return bool(np.shares_memory(a, b, _OVERLAP_WORK))
    except np.exceptions.TooHardError:
        return True


def repeats_memory(array: Array) -> bool:
    """Tell whether two elements of an array do share memory. Interleaved strides need not."""
    if not overlaps_itself(array.shape, array.strides, array.itemsize):
        return False
    # If two elements coincide, so do two that first differ on some dim, one of them at index 0.
    leading = (array[(0,) * dim] for dim in range(array.ndim))
    return any(overlap(part[:1], part[1:]) for part in leading)


def address_of(array: Array) -> int:
    """Return the address of an array's first element."""
    return int(array.__array_interface__["data"][0])


def bytes_at(address: int, nbytes: int) -> Array:
    """Return a view of some memory that does not keep it alive. Its owner must outlast its use."""
    if not nbytes:
        return np.empty(0, BYTE)
    return np.frombuffer(memoryview((ctypes.c_char * nbytes).from_address(address)), BYTE)


class NumpyArrays:
    """The `Arrays` of numpy.

    With `shares_scratch`, runs that need as much get the same block. That is for one rank's
    prepared plans, which run one at a time.
    """

    def __init__(self, *, shares_scratch: bool = False) -> None:
        self._pool = weakref.WeakValueDictionary[int, Array]() if shares_scratch else None

    def source(self, port: Port, array: object, like: Any) -> Array:
        return _checked(port, array, "shard")

    def target(self, port: Port, array: object, source: Array | None, like: Any) -> Array:
        out, rank = _checked(port, array, "out"), port.rank
        if out is not array or not out.flags.carray:
            if isinstance(array, np.generic) or not out.flags.writeable:
                raise PlanError(f"rank {rank}'s out is read-only; pass a writable array, or no out")
            if repeats_memory(out):
                raise PlanError(
                    f"rank {rank}'s out has strides {out.strides}, so its elements may overlap; "
                    "pass an ordinary array or a slice of one"
                )
        if source is not None and overlap(source, out):  # it would change while it is being sent
            raise PlanError(
                f"rank {rank}'s out overlaps its input; pass a copy of the input, or another out"
            )
        return out

    def plain_memory(self, ports: tuple[Port, Port], shard: Any, out: Any) -> Plain | None:
        ((name, dtype), had, _, _), ((out_name, out_type), has, _, _) = ports
        if (
            type(shard) is type(out) is np.ndarray
            and (shard.shape, out.shape, shard.dtype, out.dtype) == (had, has, dtype, out_type)
            and not np.may_share_memory(shard, out)
        ):
            if shard.flags.c_contiguous and out.flags.carray:
                return {name: shard.ravel().view(BYTE), out_name: out.ravel().view(BYTE)}, _IN_ROWS
            if shard.flags.fnc and out.flags.fnc and out.flags.behaved:  # Fortran's order, not C's
                memory = {name: shard.ravel("F").view(BYTE), out_name: out.ravel("F").view(BYTE)}
                return memory, (shard.strides, out.strides)
        return None

    def empty(self, port: Port, order: Any, like: Any) -> Array:
        return np.empty(port.shape, port.buffer.dtype, order)

    def memory_of(self, array: Array) -> tuple[Array, Sizes | None]:
        """Return the bytes from an array's lowest address to its highest."""
        if array.flags.c_contiguous:
            return array.ravel().view(BYTE), None
        strides = array.strides
        if array.flags.f_contiguous:
            return array.T.ravel().view(BYTE), strides
        lowest = array[tuple([slice(-1, None) if stride < 0 else slice(1) for stride in strides])]
        span = sum([(n - 1) * abs(stride) for n, stride in zip(array.shape, strides)])
        return as_strided(lowest.ravel().view(BYTE), (span + array.itemsize,), (1,)), strides

    def scratch(self, nbytes: int, like: Any, spare: int) -> Array:
        """MPI pins a large message page by page, so scratch on huge pages is faster."""
        pool = None if spare == UNSHARED or nbytes < _LEAST_POOLED_BYTES else self._pool
        if pool is not None and (block := pool.get(nbytes)) is not None:
            return block
        padded = max(nbytes, HUGE_PAGE) + HUGE_PAGE  # numpy asks for them from 4 MiB on
        if nbytes >= HUGE_PAGE // 2 and 2 * padded <= nbytes + spare:
            block = np.empty(padded, BYTE)
            block = block[-block.ctypes.data % HUGE_PAGE :][:nbytes]
        else:
            block = np.empty(nbytes, BYTE)
        if pool is not None:
            pool[nbytes] = block
        return block

    def viewer(self, view: View) -> Viewer:
        (name, dtype), _, shape, strides = view
        return lambda memory, offset: np.ndarray(shape, dtype, memory[name], offset, strides)

    def bytes_viewer(self, view: View) -> Viewer:
        name, nbytes = view.buffer.name, view.nbytes
        return lambda memory, offset: memory[name][offset : offset + nbytes]

    def copier(self, copy: Copy) -> Callable[[Memory, int, int], None]:
        casts = copy.out.buffer.dtype != copy.source.buffer.dtype
        out, source = copy if casts else by_rows(copy)
        (out_name, out_type), _, shape, out_strides = out
        (name, dtype), _, _, strides = source

        def plain(memory: Memory, to: int, at: int) -> None:
            there = np.ndarray(shape, out_type, memory[out_name], to, out_strides)
            there[...] = np.ndarray(shape, dtype, memory[name], at, strides)

        return np.errstate(all="ignore")(plain) if casts else plain

    @np.errstate(all="ignore")
    def overflows(self, array: Array, dtype: np.dtype[Any]) -> bool:
        extremes = np.array([array.min(initial=0), array.max(initial=0)])
        if np.isfinite(extremes.astype(dtype)).all():
            return False
        return bool((np.isinf(array.astype(dtype)) & np.isfinite(array)).any())

    def fill(self, out: Array, value: complex) -> None:
        out.fill(value)

    @np.errstate(all="ignore")  # a warning made an error would strand the other ranks
    def reduce(
        self, out: Array, operands: list[Array], op: str, divisor: int, wide: Array | None
    ) -> None:
        total, work, ufunc = operands[0], out if wide is None else wide, REDUCTIONS[op].ufunc
        for operand in operands[1:]:
            total = ufunc(total, operand, out=work, dtype=work.dtype)
        if divisor > 1:
            total = np.divide(total, divisor, out=work, dtype=work.dtype)
        if total is not out:
            np.copyto(out, total, casting="unsafe")


ARRAYS = NumpyArrays()


def by_rows(copy: Copy) -> list[View]:
    """Restate a copy in the fewest dims, with a short contiguous row as one element.

    numpy is slow to start on each row. A 4096x8 float32 box becomes 4096 elements of 32 bytes.
    """
    dims: list[tuple[int, Sizes]] = []  # (length, the stride in each view), outermost first
    steps = zip(copy.out.strides, copy.source.strides)
    for strides, length in sorted(zip(steps, copy.out.shape), key=lambda dim: -abs(dim[0][0])):
        if length > 1:
            if dims and dims[-1][1] == (length * strides[0], length * strides[1]):
                length *= dims.pop()[0]
            dims.append((length, strides))
    size = copy.out.buffer.dtype.itemsize
    if dims and dims[-1][0] * size <= 1024 and dims[-1][1] == (size, size):
        size *= dims.pop()[0]
    shape, element = tuple([length for length, _ in dims]), np.dtype((np.void, size))
    return [
        View(Buffer(view.buffer.name, element), 0, shape, tuple([both[at] for _, both in dims]))
        for at, view in enumerate(copy)
    ]
