"""What an op does to the dims of its operands and results. It knows no framework and no mesh.

A *factor* is one loop of the op, like a letter of an einsum; the idea is Shardy's
(github.com/openxla/shardy). Each dim is a product of factors, major first:

    op                           operands         result      factors
    (8, 4) @ (4, 6)              [i, j], [j, k]   [i, k]      j is reduced by sum
    (8, 4) + (1, 4)              [i, j], [-, j]   [i, j]      "-" is a dim of 1: it has no factor
    reshape (8, 6) to (2, 4, 6)  [ij, k]          [i, j, k]   i = 2 and j = 4
    sort (8, 4) along dim 1      [i, j]           [i, j]      j stays whole

Each rank can run the op on its own shards if every mesh axis takes one of these *roles*:

    role                   operands                             results
    none                   Replicate                            Replicate
    a factor that is       cut where they have the factor,      cut where they have the factor,
      kept                 else Replicate                       else Replicate
    a factor that is       cut where they have the factor,      cut where they have the factor,
      reduced by `op`      Partial(op) if `added`, else         else Partial(op)
                           Replicate
    a `Linear` and an op   Partial(op) if they are in the       Partial(op)
                           group, else Replicate

Several axes may cut one factor, in the same order wherever it appears. A factor that is a dim by
itself everywhere may be cut unevenly. One that shares a dim must be cut evenly, and the ranks'
blocks of that dim are plain ranges only if all the factors before it are cut down to length 1.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from placements.reductions import OPS
from placements.regions import Shape
from planner.errors import PlanError

Dim = tuple[int, ...]  # positions in `OpFactors.factors`, major first; () is a dim of length 1
Dims = tuple[Dim, ...]  # one tensor

SUMS = ("sum", "avg")  # the Partials that pass through a linear op
ANY_PARTIAL = OPS  # and those that pass through an op that only moves elements


class Factor(NamedTuple):
    """One loop of an op.

    `reduced` is the op ("sum", "max", ...) that combines the ranks' results if the factor is cut.
    `whole` forbids cutting it. `positional` means that a rank must know which of its indices it
    holds, as for the rows of an embedding table: it looks up its own rows, and gives 0 for others.

    `within` is for a slice, `x[2:5]`. Its result has a factor of length 3 that is within
    (the operand's factor, range(2, 5)). No axis takes that as its role: each rank keeps those of
    its own indices that are in the range, so the result's shards may be ragged.
    """

    length: int
    reduced: str | None = None
    whole: bool = False
    positional: bool = False
    within: tuple[int, range] | None = None


class Linear(NamedTuple):
    """Operands that may all stay Partial along an axis, by one of `ops`. The results then are too.

    `a + b` has one group, (0, 1): both must be Partial, and a replica becomes one for free.
    `a * b` has two, (0,) and (1,): either may be Partial while the other is replicated.
    """

    operands: tuple[int, ...]
    ops: tuple[str, ...] = SUMS


@dataclass(frozen=True)
class OpFactors:
    """An op on tensors of known shapes. Equal ops compare and hash as equal.

    `flops` is the arithmetic of the whole op on one rank, where a multiply-add counts as two.
    Cutting any factor k ways divides it by k. `added` lists the operands that go into a reduction
    once, like the array that a scatter adds to; see the table above. `scratch` has the factors of
    a tensor that the op makes on its way, if that is large.

    >>> i, j, k = (0,), (1,), (2,)
    >>> factors = (Factor(8), Factor(4, reduced="sum"), Factor(6))
    >>> OpFactors(factors, ((i, j), (j, k)), ((i, k),), flops=2 * 8 * 4 * 6).result_shapes
    ((8, 6),)
    """

    factors: tuple[Factor, ...]
    operands: tuple[Dims, ...]
    results: tuple[Dims, ...]
    linear: tuple[Linear, ...] = ()
    flops: int = 0
    added: tuple[int, ...] = ()
    scratch: Dim = ()

    def __post_init__(self) -> None:
        used = {at for dims in (*self.operands, *self.results) for dim in dims for at in dim}
        if unknown := used - set(range(len(self.factors))):
            raise PlanError(f"a dim has factor {min(unknown)}, of only {len(self.factors)}")
        named = {at for group in self.linear for at in group.operands} | set(self.added)
        if unknown := named - set(range(len(self.operands))):
            raise PlanError(f"there is no operand {min(unknown)}, of only {len(self.operands)}")
        for at, factor in enumerate(self.factors):
            if factor.reduced not in (None, *OPS):
                raise PlanError(f"factor {at} is reduced by {factor.reduced!r}, not one of {OPS}")
            kept = any(at in dim for dims in self.results for dim in dims)
            kept |= any(other.within and other.within[0] == at for other in self.factors)
            if not (kept or factor.reduced or factor.whole):
                raise PlanError(f"no result has factor {at}, so it must be reduced or stay whole")

    def shape_of(self, dims: Dims) -> Shape:
        """Return the shape of one operand or result."""
        return tuple(math.prod(self.factors[at].length for at in dim) for dim in dims)

    @property
    def operand_shapes(self) -> tuple[Shape, ...]:
        """The shape of each operand."""
        return tuple(map(self.shape_of, self.operands))

    @property
    def result_shapes(self) -> tuple[Shape, ...]:
        """The shape of each result."""
        return tuple(map(self.shape_of, self.results))
