"""The states of the search: what each prime factor of a mesh does.

Think of the index into a dim as a number with several digits. The digit (dim, lo, hi) cuts the dim
into `lo` equal blocks, and each of those into hi / lo parts, and says which part an index is in.
hi / lo is its radix. On a dim of 8, a rank with value 0 of the digit (0, 1, 2) holds rows 0 to 3,
and one with value 0 of (0, 2, 4) holds rows 0, 1, 4 and 5.

A state gives each prime factor of the mesh one digit, or makes it replicated or Partial. Shard
order and split factors then need no special cases. Comments in this folder write states as on the
right, for an 8x8 tensor on the mesh x=2,y=2 unless they say otherwise:

    S(0),S(0)               [(0,1,2) (0,2,4)]
    S(0,factor=2),R         [(0,2,4) R]
    S(1),P(sum)             [(1,1,2) sum]
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from placements import Layout, ProcessMesh
from placements.limits import MAX_BLOCKS
from placements.mesh import Ranks
from placements.reductions import OPS, has_headroom, has_short_range
from placements.spans import Span, common_spans, edges_of, prime_spans, refined
from placements.split import Cut, DimSplit

State = tuple[int, ...]  # for each factor: 0 if replicated, a digit's number, or an op's code
REPLICATED = 0
OP_CODES = {op: -1 - index for index, op in enumerate(OPS)}
NOT_DIGITS = {held: held for held in (REPLICATED, *OP_CODES.values())}  # no renaming changes these
_ANY_OP = frozenset(OP_CODES.values())


class Digit(NamedTuple):
    """Part of the index into a dim: which of hi / lo parts it is in, within one of `lo` blocks."""

    dim: int
    lo: int
    hi: int


_NO_DIGIT = Digit(-1, 1, 1)
Atom = tuple[Span, Digit]  # a span of the mesh, and the digit of the same radix that it holds


def nest(a: Digit, b: Digit) -> bool:
    """Tell whether two digits can be held at once, so that all the shards are of one size.

    On one dim, the blocks of the finer digit must subdivide the parts of the coarser.

    >>> nest(Digit(0, 1, 2), Digit(0, 2, 6))  # halves, then thirds of each half
    True
    >>> nest(Digit(0, 1, 2), Digit(0, 1, 3))  # halves and thirds of the whole dim
    False
    """
    return a.dim != b.dim or b.lo % a.hi == 0 or a.lo % b.hi == 0


def most_met(old: Sequence[Digit], new: Sequence[Digit]) -> int:
    """Return about how many of the blocks that `old` cuts are met by one that `new` cuts.

    >>> most_met([Digit(0, 1, 2), Digit(0, 2, 4)], [Digit(0, 1, 2)])  # quarters in a half
    2
    >>> most_met([Digit(0, 1, 5)], [Digit(0, 1, 3)])  # the middle third meets three fifths
    3
    """
    met = 1
    overlapping: dict[int, tuple[set[Digit], set[Digit]]] = {}
    for digit in old:
        if digit in new:
            continue
        if others := [other for other in new if not nest(digit, other)]:
            ours, theirs = overlapping.setdefault(digit.dim, (set(), set()))
            ours.add(digit)
            theirs.update(others)
        else:
            met *= digit.hi // digit.lo
    for sides in overlapping.values():
        parts, wanted = (math.prod([hi // lo for _, lo, hi in side]) for side in sides)
        if min(sides[0]).lo == min(sides[1]).lo:  # they cut the same block, each in its own way
            parts = 1 - (math.gcd(parts, wanted) - parts) // wanted
        met *= parts
    return met


@lru_cache(maxsize=1024)
def dim_atoms(index: int, cuts: tuple[Cut, ...], edges: tuple[int, ...]) -> tuple[Atom, ...] | None:
    """Return the digits that a dim's cuts take, or None if its split factors do not nest.

    Each cut skips as many of the coarsest free digits as its split factor says, and takes the next.
    A later cut may take what an earlier one skipped. For S(0,factor=2),S(0), x skips (0,1,2) and
    takes (0,2,4), and then y takes (0,1,2).
    """
    free = [(1, 0)]  # the (lo, hi) that no cut has taken, coarsest first; a hi of 0 has no end
    atoms = []
    for cut in cuts:
        skipped: list[tuple[int, int]] = []
        taken: list[tuple[int, int]] = []
        for count, into in ((cut.factor, skipped), (cut.size, taken)):
            while count > 1:
                lo, hi = free.pop(0)
                if hi == 0 or hi // lo % count == 0:
                    if lo * count != hi:
                        free.insert(0, (lo * count, hi))
                    hi = lo * count
                elif count % (hi // lo):
                    return None
                count //= hi // lo
                into.append((into.pop()[0] if into and into[-1][1] == lo else lo, hi))
        if skipped and free[0][0] == skipped[-1][1]:
            free[0] = (skipped.pop()[0], free[0][1])
        free[:0] = skipped
        start = edges[cut.axis]
        for lo, hi in taken:
            atoms.append(((start, start * hi // lo), Digit(index, lo, hi)))
            start = start * hi // lo
    return tuple(atoms)


def atoms_of(layout: Layout) -> list[Atom] | None:
    """Return all the digits of a layout, or None if it is not even."""
    edges = edges_of(layout.mesh)
    atoms: list[Atom] = []
    for index, dim in enumerate(layout.dim_splits):
        if dim.cuts:
            if not dim.is_even or (found := dim_atoms(index, dim.cuts, edges)) is None:
                return None
            atoms += found
    return atoms


def digit_cuts(held: Iterable[tuple[Digit, int]]) -> tuple[Cut, ...]:
    """Undo `dim_atoms`: return the cuts of one dim, given its digits as (digit, axis)."""
    cuts = []
    above = 1
    for (_, lo, hi), axis in sorted(held):
        cuts.append(Cut(axis, hi // lo, lo // above))
        above *= hi // lo
    return tuple(cuts)


@lru_cache(maxsize=1024)
def factors_at(
    edges: frozenset[int], ranks: Ranks, tiers: tuple[int, ...]
) -> tuple[Span, ...] | None:
    """Return the prime spans that respect all of a mesh's `edges`, or None if there are none.

    Smaller primes come first, except that the last factors fill as much of a node as they can. So
    with 8 ranks in a node, the 6 of x=6,y=4 is 3 and then 2, and that 2 stays inside a node with y.

    >>> factors_at(frozenset([1, 6, 24]), range(24), tiers=(8,))
    ((1, 3), (3, 6), (6, 12), (12, 24))
    """
    if (spans := common_spans(edges)) is None:
        return None
    size = len(ranks)
    for unit in tiers if isinstance(ranks, range) else ():
        for lo, hi in spans:
            if unit % (size // hi) == 0 and unit % (size // lo):  # a unit ends inside this span
                edges |= {size // math.gcd(size // lo, unit)}
        spans = common_spans(edges) or spans
    return tuple(prime_spans(spans))


def shared_factors(
    layouts: Sequence[Layout], atoms: Sequence[list[Atom] | None], tiers: tuple[int, ...] = ()
) -> tuple[Span, ...] | None:
    """Return the factors of a space for layouts with these digits, if they are even on one mesh."""
    edges: set[int] = set()
    for layout, found in zip(layouts, atoms):
        if layout.mesh.rank_ids != layouts[0].mesh.rank_ids or found is None:
            return None
        edges.update(edges_of(layout.mesh), [span[1] for span, _ in found])
    return factors_at(frozenset(edges), layouts[0].mesh.rank_ids, tiers)


class Space:
    """The states of one tensor on one mesh.

    A digit gets a number when it is first used, so a state is a tuple of ints, and a set of digits
    is a bit mask. Testing a digit against a whole state is then `clashes[digit] & mask`.
    """

    is_model = False  # whether any two digits nest, as in the models of renaming.py

    def __init__(self, like: Layout, mesh: ProcessMesh, spans: tuple[Span, ...]) -> None:
        self.mesh, self.spans = mesh, spans
        self.shape, self.dtype = like.shape, like.dtype
        self.elements = math.prod(self.shape)
        self.headroom = has_headroom(like.dtype)
        self.short_range = has_short_range(like.dtype)
        self.radices = [hi // lo for lo, hi in spans]
        self._factor_at = {hi: after for after, (_, hi) in enumerate(spans, 1)} | {1: 0}  # by edge
        self.digits = [_NO_DIGIT]  # number 0 is no digit, since it means replicated
        self.clashes = [0]  # for each digit, those that do not nest with it, itself included
        self._numbers: dict[tuple[int, int, int], int] = {}
        self._on_dim: list[list[tuple[int, int, int]]] = [[] for _ in self.shape]  # number, lo, hi
        self._edges = edges_of(mesh)
        self._shards: dict[State, int] = {}
        self._layouts: dict[State, Layout] = {}

    @classmethod
    def around(cls, *layouts: Layout) -> tuple[Space, list[State]] | None:
        """Return a space and the layouts' states in it, if they are even and on one mesh."""
        atoms = [atoms_of(layout) for layout in layouts]
        if (spans := shared_factors(layouts, atoms)) is None:
            return None
        space = cls(layouts[0], layouts[0].mesh, spans)
        return space, [space.state(layout, found or []) for layout, found in zip(layouts, atoms)]

    def state(self, layout: Layout, atoms: list[Atom]) -> State:
        """Share out a layout's digits among prime factors: (0,1,4) becomes (0,1,2) and (0,2,4)."""
        state, edges = [REPLICATED] * len(self.spans), edges_of(layout.mesh)
        for span, (dim, above, _) in atoms:
            for factor in self.factors_of(span):
                lo, hi = self.spans[factor]
                state[factor] = self.number(dim, above * lo // span[0], above * hi // span[0])
        for axis, op in layout.partial_axes:
            for factor in self.factors_of((edges[axis], edges[axis + 1])):
                state[factor] = OP_CODES[op]
        return tuple(state)

    def factors_of(self, span: Span) -> range:
        """Return the factors that make up a span of the mesh, such as an axis."""
        return range(self._factor_at[span[0]], self._factor_at[span[1]])

    def number(self, dim: int, lo: int, hi: int) -> int:
        """Return a digit's number, giving it one if it is new."""
        found = self._numbers.get((dim, lo, hi))
        if found is None:
            digit, neighbours = Digit(dim, lo, hi), self._on_dim[dim]
            found = self._numbers[digit] = len(self.digits)
            clashing = 1 << found
            for other, other_lo, other_hi in neighbours:
                if other_lo % hi and lo % other_hi:
                    clashing |= 1 << other
                    self.clashes[other] |= 1 << found
            neighbours.append((found, lo, hi))
            self.digits.append(digit)
            self.clashes.append(clashing)
        return found

    @property
    def has_spares(self) -> bool:
        """Whether the tensor can be cut so finely that spare digits seldom run out."""
        return self.elements % self.mesh.size**2 == 0

    def has_room(self, dim: int, hi: int) -> bool:
        """Tell whether a dim can be cut evenly into `hi` blocks."""
        is_remainder = self.is_model and dim == len(self.shape) - 1  # it only makes up the size
        return self.shape[dim] % hi == 0 and hi <= MAX_BLOCKS and not is_remainder

    def digits_in(self, mask: int) -> list[Digit]:
        """Return the digits of a mask."""
        found = []
        while mask:
            found.append(self.digits[(mask & -mask).bit_length() - 1])
            mask &= mask - 1
        return found

    def lined_up(self, state: State, mask: int) -> bool:
        """Tell whether each digit of a state is either in a mask, or nests with all that are."""
        clashes = self.clashes
        return not any(held > 0 and clashes[held] & mask & ~(1 << held) for held in state)

    def group_size(self, factors: Iterable[int]) -> int:
        """Return the number of ranks in a group over `factors`."""
        return math.prod([self.radices[factor] for factor in factors])

    def shard(self, state: State) -> int:
        """Return the elements that each rank holds."""
        if (found := self._shards.get(state)) is None:
            found = self.elements
            for radix, held in zip(self.radices, state):
                if held > 0:
                    found //= radix
            self._shards[state] = found
        return found

    def layout(self, state: State) -> Layout:
        """Return a state as a Layout, splitting an axis only if its factors do different things.

        On the mesh x=4, [(0,1,2) (0,2,4)] is S(0). [(0,1,2) R] is S(0),R on the mesh x_0=2,x_1=2.
        """
        if (found := self._layouts.get(state)) is None:
            found = self._layouts[state] = self._layout(state)
        return found

    def _layout(self, state: State) -> Layout:
        starts: list[int] = []
        roles: list[Digit | int] = []
        for (lo, _), held in zip(self.spans, state):
            role = self.digits[held] if held > 0 else held
            if lo not in self._edges:
                last = roles[-1]
                if isinstance(role, int) or isinstance(last, int):
                    if role == last:
                        continue
                elif last.dim == role.dim and last.hi == role.lo:
                    roles[-1] = Digit(role.dim, last.lo, role.hi)
                    continue
            starts.append(lo)
            roles.append(role)
        mesh = refined(self.mesh, starts)
        axes = [axis for axis, size in enumerate(mesh.shape) if size > 1]
        on_dim: list[list[tuple[Digit, int]]] = [[] for _ in self.shape]
        partials = []
        for axis, role in zip(axes, roles):
            if not isinstance(role, int):
                on_dim[role.dim].append((role, axis))
            elif role:
                partials.append((axis, OPS[-1 - role]))
        dims = [DimSplit(length, digit_cuts(held)) for length, held in zip(self.shape, on_dim)]
        return Layout.from_splits(mesh, self.dtype, tuple(dims), tuple(partials))


def has_mixed_ops(state: State) -> bool:
    """Tell whether a state is Partial in more than one op."""
    return len(_ANY_OP.intersection(state)) > 1


def mask_of(state: Iterable[int]) -> int:
    """Return the set of digits that a state holds."""
    mask = 0
    for held in state:
        if held > 0:
            mask |= 1 << held
    return mask
