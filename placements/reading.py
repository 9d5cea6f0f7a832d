"""Check the arguments of a Layout and bring them to its canonical form."""

import itertools
import math
import operator
from collections.abc import Mapping
from typing import Any

from placements.errors import PlacementError, brief, is_sequence, keyed, listed, whole
from placements.limits import MAX_BLOCKS, MAX_BYTES, MAX_DIMS
from placements.mesh import ProcessMesh
from placements.placement import Partial, Placement, Replicate, Shard, StridedShard
from placements.regions import Shape
from placements.split import RULES, Cut, DimSplit

Partials = tuple[tuple[int, str], ...]  # (axis, op), in mesh order
Cuts = tuple[tuple[Cut, int], ...]  # each with its block size, or 0


def read_shape(shape: Any, itemsize: int) -> Shape:
    """Check a tensor's shape."""
    lengths = tuple(whole(length, "the length of a dim", 0) for length in listed(shape, "shape"))
    check_ndim(len(lengths))
    if math.prod(length or 1 for length in lengths) * itemsize > MAX_BYTES:
        raise PlacementError(f"shape {brief(lengths)} is past the limit, 2**60 bytes")
    return lengths


def check_ndim(ndim: int) -> None:
    """Refuse a tensor of too many dims."""
    if ndim > MAX_DIMS:
        raise PlacementError(f"a tensor has at most {MAX_DIMS} dims, not {ndim}")


def check_mesh(mesh: object) -> None:
    """Refuse anything but a ProcessMesh."""
    if not isinstance(mesh, ProcessMesh):
        raise PlacementError(f"mesh must be a ProcessMesh, not {brief(mesh)}")


def dim_index(dim: int, shape: Shape, what: str) -> int:
    """Return a dim counted from the front. `what` is the thing that names it."""
    if not -len(shape) <= dim < len(shape):
        needed = dim + 1 if dim >= 0 else -dim
        raise PlacementError(
            f"{what} needs a tensor of at least {brief(needed)} dim{'s' * (needed > 1)}, "
            f"and shape {shape} has {len(shape)}"
        )
    return dim % len(shape)


def read_placements(
    mesh: ProcessMesh, placements: Any, shape: Shape
) -> tuple[list[Cuts], Partials]:
    """Return the cuts on each dim, major first, and the Partial axes."""
    check_mesh(mesh)
    given = listed(placements, "placements")
    if len(given) > mesh.ndim:
        raise PlacementError(
            f"{len(given)} placements are too many for the mesh {brief(str(mesh))}: "
            f"give one for each axis, so at most {mesh.ndim}"
        )
    ordered: list[list[tuple[int, Cut, int]]] = [[] for _ in shape]
    partials = []
    for axis, item in enumerate(given):
        if isinstance(item, Shard):
            strided = isinstance(item, StridedShard) and item.split_factor > 1
            cut = Cut(axis, mesh.shape[axis], item.split_factor, strided)
            entry = item.shard_order or 0, cut, item.block_size or 0
            ordered[dim_index(item.dim, shape, brief(item))].append(entry)
        elif isinstance(item, Partial):
            partials.append((axis, item.op))
        elif not isinstance(item, Replicate):
            raise PlacementError(
                f"{brief(item)} is not a placement; use Shard(dim), Replicate() or Partial(op), "
                "or parse_layout for text"
            )
    return [tuple(cut[1:] for cut in sorted(cuts)) for cuts in ordered], tuple(partials)


def read_splits(shape: Shape, cuts: list[Cuts], rule: str, sizes: Any) -> tuple[DimSplit, ...]:
    """Combine the cuts with the split rule and any explicit sizes."""
    if not isinstance(rule, str) or rule not in RULES:
        raise PlacementError(f"unknown split rule {brief(rule)}; the rules are {', '.join(RULES)}")
    dims = [_dim_split(length, on_dim, rule) for length, on_dim in zip(shape, cuts)]
    for index, dim in enumerate(dims):
        if (blocks := _finest(dim)) > MAX_BLOCKS:
            raise PlacementError(
                f"dim {index} is cut into {brief(blocks)} blocks, past the limit of {MAX_BLOCKS}"
            )
    seen = set()
    for key, given in keyed(sizes, "sizes").items():
        index = dim_index(whole(key, "a dim in sizes"), shape, f"sizes for dim {brief(key)}")
        if index in seen:
            raise PlacementError(f"sizes are given twice for dim {index}")
        seen.add(index)
        dims[index] = _with_sizes(dims[index], index, given)
    return tuple(dims)


def _finest(dim: DimSplit) -> int:
    """Return into how many pieces a dim is cut, for the limit on that.

    Block sizes deal what the cut before left, in turns that need have no common multiple.
    """
    if not dim.block_sizes:
        return dim.cells
    above = itertools.accumulate([cut.size for cut in dim.cuts], operator.mul)
    return max([blocks * cut.factor for blocks, cut in zip(above, dim.cuts)], default=1)


def _dim_split(length: int, cuts: Cuts, rule: str) -> DimSplit:
    """Return a dim with its cuts. A block-cyclic cut gets its number of turns as its factor.

    Dealing 100 rows to 2 ranks in blocks of 8 takes 7 turns. A later cut deals the longest array
    that the cuts before it leave.
    """
    if not any(block for _, block in cuts):
        return DimSplit(length, tuple([cut for cut, _ in cuts]), rule)
    blocks = [block for _, block in cuts]
    while not blocks[-1]:
        blocks.pop()
    dim = DimSplit(length, (), rule, None, tuple(blocks))
    for cut, block in cuts:
        if block and _finest(dim) <= MAX_BLOCKS:  # past that, the caller refuses the dim
            cut = cut._replace(factor=max(1, -(-dim.largest // (block * cut.size))))
        dim = dim._replace(cuts=(*dim.cuts, cut))
    return dim


def _with_sizes(dim: DimSplit, index: int, given: Any) -> DimSplit:
    what = f"sizes for dim {index}"
    if dim.block_sizes:
        raise PlacementError(f"dim {index} has a block size, so it cannot have sizes as well")
    sizes = [whole(size, f"each of the {what}", 0) for size in listed(given, what)]
    # With split factors on several axes, f*k blocks for each axis may be finer than the cells.
    if len(sizes) not in (dim.cells, math.prod(cut.size * cut.factor for cut in dim.cuts)):
        raise PlacementError(
            f"{what} must list one size a block, {dim.cells} here, and {brief(sizes)} has "
            f"{len(sizes)}" + ("" if dim.cuts else "; no axis cuts that dim")
        )
    if sum(sizes) != dim.length:
        raise PlacementError(
            f"{what} must add up to its length, {dim.length}, and {brief(sizes)} adds up to "
            f"{brief(sum(sizes))}"
        )
    if (step := len(sizes) // dim.cells) > 1:
        sizes = [sum(sizes[at : at + step]) for at in range(0, len(sizes), step)]
    return dim._replace(sizes=tuple(sizes)) if dim.cuts else dim


def read_mapping(
    mesh: ProcessMesh,
    mapping: Any,
    shape: Shape,
    partial: Any = None,
    split_factor: Any = None,
    strided: bool = False,
) -> list[Placement]:
    """Turn a dims_mapping and its companions into placements."""
    check_mesh(mesh)
    entries = listed(mapping, "dims_mapping")
    if len(entries) != len(shape):
        raise PlacementError(
            f"a dims_mapping has one entry a dim: shape {shape} has {len(shape)}, "
            f"and {brief(entries)} has {len(entries)}"
        )
    factors = {mesh.axis_index(a): f for a, f in keyed(split_factor, "split_factor").items()}
    found: dict[int, Placement] = {}

    def put(axis: int, placement: Placement) -> None:
        if axis in found:
            raise PlacementError(
                f"mesh axis {mesh.dim_names[axis]!r} is used twice, as {found[axis]!r} and as "
                f"{placement!r}; an axis cuts one dim or is Partial"
            )
        found[axis] = placement

    kind = StridedShard if strided else Shard
    for dim, entry in enumerate(entries):
        axes = _axes_of(mesh, entry)
        for order, axis in enumerate(axes):
            position = order if len(axes) > 1 else None
            put(axis, kind(dim, shard_order=position, split_factor=factors.pop(axis, 1)))
    if factors:
        name = mesh.dim_names[next(iter(factors))]
        raise PlacementError(f"split_factor names axis {name!r}, which cuts no dim")
    for axis, op in _partial_items(partial):
        put(mesh.axis_index(axis), Partial(op))
    return [found.get(axis, Replicate()) for axis in range(mesh.ndim)]


def _axes_of(mesh: ProcessMesh, entry: Any) -> list[int]:
    if is_sequence(entry):
        return [mesh.axis_index(axis) for axis in entry]
    if entry is None or (not isinstance(entry, str) and whole(entry, "a mesh axis") == -1):
        return []
    return [mesh.axis_index(entry)]


def _partial_items(partial: Any) -> list[tuple[Any, str]]:
    if partial is None or isinstance(partial, Mapping):
        return list((partial or {}).items())
    axes = list(partial) if isinstance(partial, set | frozenset) else listed(partial, "partial")
    return [(axis, "sum") for axis in axes]
