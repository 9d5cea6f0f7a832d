"""Build the factors of the common kinds of op, from shapes. Dims are numbered from 0 upwards."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Mapping, Sequence

from placements.regions import Shape
from planner.errors import PlanError
from planner.ops.factors import ANY_PARTIAL, SUMS, Dim, Dims, Factor, Linear, OpFactors

MOVES = (Linear((0,), ANY_PARTIAL),)  # for an op that only moves its first operand's elements


class FactorList:
    """The factors of an op, while it is being described."""

    def __init__(self) -> None:
        self._factors: list[Factor] = []

    def new(
        self, length: int, reduced: str | None = None, whole: bool = False, positional: bool = False
    ) -> Dim:
        """Add a factor, and return the dim that consists of it."""
        self._factors.append(Factor(length, reduced, whole, positional))
        return (len(self._factors) - 1,)

    def whole(self, length: int) -> Dim:
        """Return a new dim that is never cut."""
        return self.new(length, whole=True)

    def within(self, dim: Dim, window: range) -> Dim:
        """Return a new dim that is an ascending range of the indices of a dim of one factor."""
        self._factors.append(Factor(len(window), positional=True, within=(dim[0], window)))
        return (len(self._factors) - 1,)

    def op(
        self,
        operands: Sequence[Sequence[Dim]],
        results: Sequence[Sequence[Dim]],
        linear: Sequence[Linear] = (),
        flops: int = 0,
        added: Sequence[int] = (),
    ) -> OpFactors:
        """Return the finished description."""
        ins, outs = tuple(map(tuple, operands)), tuple(map(tuple, results))
        return OpFactors(tuple(self._factors), ins, outs, tuple(linear), flops, tuple(added))


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    """Return the shape that numpy stretches these to. Unlike numpy's, it takes any size."""
    found = []
    for back in range(max(map(len, shapes), default=0), 0, -1):
        lengths = {shape[-back] for shape in shapes if len(shape) >= back} - {1}
        if len(lengths) > 1:
            raise PlanError(f"shapes {', '.join(map(str, shapes))} do not broadcast together")
        found.append(lengths.pop() if lengths else 1)
    return tuple(found)


def stretched(shape: Shape, to: Shape, dims: Sequence[Dim]) -> Dims:
    """Return the dims of an operand that numpy broadcasts to a tensor of shape `to` and `dims`."""
    skip = len(to) - len(shape)
    if skip < 0 or any(length not in (1, full) for length, full in zip(shape, to[skip:])):
        raise PlanError(f"shape {shape} does not broadcast to {to}")
    return tuple(dim if n == full else () for n, full, dim in zip(shape, to[skip:], dims[skip:]))


def elementwise(
    shapes: Sequence[Shape], linear: Sequence[Linear] = (), results: int = 1
) -> OpFactors:
    """Describe an op on each element, with numpy's broadcasting.

    >>> elementwise([(8, 4), (1, 4)]).operands
    (((0,), (1,)), ((), (1,)))
    """
    made, shape = FactorList(), broadcast_shape(shapes)
    dims = [made.new(length) for length in shape]
    operands = [stretched(own, shape, dims) for own in shapes]
    return made.op(operands, [dims] * results, linear, math.prod(shape))


def broadcast(shape: Shape, to: Shape, places: Sequence[int] | None = None) -> OpFactors:
    """Describe stretching to a shape. Dim d becomes dim `places[d]`; by default, the last ones."""
    made = FactorList()
    dims = [made.new(length) for length in to]
    if places is None:
        return made.op([stretched(shape, to, dims)], [dims], MOVES)
    own = stretched(shape, tuple(to[at] for at in places), [dims[at] for at in places])
    return made.op([own], [dims], MOVES)


def reduction(
    shape: Shape, axes: Collection[int], op: str | None, keepdims: bool = False
) -> OpFactors:
    """Describe reducing some dims by a Partial's op. With None, as for argmax, they stay whole."""
    made = FactorList()
    dims = [
        made.new(length, op, whole=op is None) if at in axes else made.new(length)
        for at, length in enumerate(shape)
    ]
    kept = [() if at in axes else dim for at, dim in enumerate(dims) if keepdims or at not in axes]
    linear = [Linear((0,), SUMS if op in SUMS else (op,))] if op else []
    return made.op([dims], [kept], linear, math.prod(shape))


def contraction(
    terms: Sequence[Sequence[Hashable]], result: Sequence[Hashable], shapes: Sequence[Shape]
) -> OpFactors:
    """Describe an einsum. Terms are strings, or lists of any labels; a dim of 1 is stretched.

    The label None marks a dim of 1 that belongs to no index.

    >>> contraction(["ij", "jk"], "ik", [(8, 4), (4, 6)]).flops
    384
    """
    lengths: dict[Hashable, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        for label, length in zip(term, shape, strict=True):
            if label is None:
                continue
            if lengths.get(label, 1) == 1:
                lengths[label] = length
            elif length not in (1, lengths[label]):
                raise PlanError(f"index {label!r} has lengths {lengths[label]} and {length}")
    made = FactorList()
    dims = {label: made.new(n, None if label in result else "sum") for label, n in lengths.items()}
    operands = [
        [dims[label] if length == lengths.get(label) else () for label, length in zip(term, shape)]
        for term, shape in zip(terms, shapes)
    ]
    kept = [dims[label] for label in result]
    steps = len(terms) - 1 + (len(result) < len(lengths))  # multiplications, and one addition
    linear = [Linear((at,), (*SUMS, "any")) for at in range(len(terms))] if steps else MOVES
    return made.op(operands, [kept], linear, steps * math.prod(lengths.values()))


def transpose(shape: Shape, order: Sequence[int]) -> OpFactors:
    """Describe a transpose: dim d of the result is dim `order[d]` of the operand."""
    return contraction([range(len(shape))], order, [shape])


def reshape(shape: Shape, to: Shape) -> OpFactors:
    """Describe a row-major reshape.

    Both shapes are walked from the front, and each common divisor becomes a factor. From (6, 4) to
    (4, 6) that is 2, since each half of one is a half of the other. What is left of the first dims,
    3 and 2, has nothing in common, so all stays whole until the two shapes meet again.

    >>> op = reshape((8, 6), (2, 4, 6))
    >>> op.operands, op.results
    ((((0, 1), (2,)),), (((0,), (1,), (2,)),))
    """
    if math.prod(shape) != math.prod(to):
        raise PlanError(f"cannot reshape {shape} to {to}: they differ in size")
    if not math.prod(shape):
        return replicated([shape], [to], MOVES)
    made = FactorList()
    left = [list(shape), list(to)]  # what has no factor yet, of each dim of each side
    dims: list[list[Dim]] = [[()] * len(shape), [()] * len(to)]

    def front(side: int) -> int:
        return next((length for length in left[side] if length > 1), 1)

    def take(side: int, length: int, factor: Dim) -> None:
        at = next(at for at, rest in enumerate(left[side]) if rest > 1)
        left[side][at] //= length
        dims[side][at] += factor

    while front(0) > 1:
        if (common := math.gcd(front(0), front(1))) > 1:
            factor = made.new(common)
            take(0, common, factor)
            take(1, common, factor)
            continue
        taken = [1, 1]
        while taken[0] != taken[1] or taken[0] == 1:
            side = int(taken[1] < taken[0])
            # Take no more of a dim than brings the two sides level, if some of it does.
            needed = taken[1 - side] // math.gcd(*taken)
            length = needed if needed > 1 and front(side) % needed == 0 else front(side)
            take(side, length, made.whole(length))
            taken[side] *= length
    return made.op([dims[0]], [dims[1]], MOVES)


def along(
    shapes: Sequence[Shape],
    results: Sequence[Shape],
    whole: Collection[int],
    linear: Sequence[Linear] = (),
    flops: int = 0,
) -> OpFactors:
    """Describe an op that works along the dims in `whole`, and treats the others as a batch.

    Sort, cumsum, softmax, slice, pad, concatenate and split are such ops. The tensors have the same
    number of dims, and may differ in the lengths of the whole ones. An operand may also be a
    scalar, like the value to pad with, or have a batch dim of 1 that is stretched.
    """
    made = FactorList()
    batch = {at: made.new(length) for at, length in enumerate(results[0]) if at not in whole}

    def dims(shape: Shape) -> list[Dim]:
        if shape and (
            len(shape) != len(results[0])
            or any(shape[at] not in (1, results[0][at]) for at in batch)
        ):
            raise PlanError(f"shapes {shape} and {results[0]} may differ only in dims {[*whole]}")
        return [
            made.whole(length) if at in whole else batch[at] if length == results[0][at] else ()
            for at, length in enumerate(shape)
        ]

    return made.op([dims(own) for own in shapes], [dims(own) for own in results], linear, flops)


def replicated(
    shapes: Sequence[Shape], results: Sequence[Shape], linear: Sequence[Linear] = ()
) -> OpFactors:
    """Describe an op of which nothing can be cut."""
    made = FactorList()
    dims = [[made.whole(length) for length in shape] for shape in (*shapes, *results)]
    return made.op(dims[: len(shapes)], dims[len(shapes) :], linear)


def _lookup(
    made: FactorList,
    table: Shape,
    indices: Shape,
    rows: Shape,
    indexed: Collection[int],
    from_table: Mapping[int, int],
    from_indices: Mapping[int, int],
    scatters: bool,
) -> tuple[list[Dim], list[Dim], list[Dim]]:
    """Return the dims of a table, of indices into it, and of the rows that they stand for."""
    row_dims = []
    for at, length in enumerate(rows):
        if at in from_table:
            row_dims.append(made.new(length))
        elif at in from_indices:
            row_dims.append(made.new(length, "sum" if scatters else None))
        else:
            row_dims.append(made.whole(length))
    of_table = {own: row_dims[at] for at, own in from_table.items() if table[own] == rows[at]}
    of_indices = {own: row_dims[at] for at, own in from_indices.items() if indices[own] == rows[at]}
    for own in indexed:
        of_table[own] = made.new(table[own], None if scatters else "sum", positional=True)
    return (
        [of_table.get(at) or made.whole(length) for at, length in enumerate(table)],
        [of_indices.get(at) or made.whole(length) for at, length in enumerate(indices)],
        row_dims,
    )


def gather(
    table: Shape,
    indices: Shape,
    result: Shape,
    *,
    indexed: Collection[int],
    from_table: Mapping[int, int],
    from_indices: Mapping[int, int],
) -> OpFactors:
    """Describe a lookup, whose operands are the table and the indices.

    `indexed` lists the table's dims of which an index picks one element. If they are cut, the
    result is a Partial sum. `from_table` maps dims of the result to the table's dims that they copy
    in full, and `from_indices` to those of the indices; a batch dim is in both. Other dims stay
    whole. An embedding of (8, 128) tokens in a (1000, 64) table is:

    >>> gather((1000, 64), (8, 128), (8, 128, 64), indexed=[0], from_table={2: 1},
    ...        from_indices={0: 0, 1: 1}).factors[-1]
    Factor(length=1000, reduced='sum', whole=False, positional=True, within=None)
    """
    made = FactorList()
    *operands, rows = _lookup(
        made, table, indices, result, indexed, from_table, from_indices, False
    )
    return made.op(operands, [rows], [Linear((0,))])


def scatter_add(
    table: Shape,
    indices: Shape,
    updates: Shape,
    *,
    indexed: Collection[int],
    from_table: Mapping[int, int],
    from_indices: Mapping[int, int],
) -> OpFactors:
    """Describe adding updates into a table. The operands are the table, indices and updates.

    It is the transpose of `gather`, and takes the same arguments, with the updates in place of the
    result. If the indices are cut, each rank adds its own updates, and the result is a Partial sum.
    """
    made = FactorList()
    operands = _lookup(made, table, indices, updates, indexed, from_table, from_indices, True)
    return made.op(operands, [operands[0]], [Linear((0, 2))], math.prod(updates), added=[0])
