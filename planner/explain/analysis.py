"""Work out one warning: its two layouts, what replicating costs, and what to do instead."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from placements import Layout, Partial, PlacementError, ProcessMesh
from placements.errors import brief
from placements.reading import read_shape
from placements.regions import Shape
from placements.text.description import Description
from placements.text.frameworks import fields, hlo, shardy
from placements.text.pairs import borrowed_mesh
from planner.errors import PlanError
from planner.explain import groups
from planner.explain.chain import Chain, find_chain
from planner.explain.counts import TooLarge
from planner.explain.log import Reshard
from planner.plan.baselines import replicate_then_slice
from planner.plan.value import Plan
from planner.search.reshard import plan_reshard

_SILENCES = "a constraint to P() only silences the warning"
_NEEDS_MESH = (
    "XLA seems to have reshaped the tensor and printed just one group of the devices; "
    "pass --mesh for the shardings to constrain to."
)


class Settings(NamedTuple):
    """What the user says that the log does not."""

    mesh: ProcessMesh | None = None
    shape: Shape | None = None
    dtype: Any = None
    printed_is_local: bool = True
    ends: tuple[Description, Description] | None = None
    shape_everywhere: bool = True  # or only for the warnings whose printed shape it fits
    dtype_everywhere: bool = True  # or only for those with no known dtype


@dataclass(frozen=True)
class Analysis:
    """One warning, explained.

    `shape_from` is "local" or "global" (how the log's was read), "flag" or "stand-in". `devices`
    is "log", "mesh" (the user's), "groups" (the user's, with both ends) or "guessed groups".
    """

    plan: Plan
    replicating: Plan
    printed_shape: Shape | None
    shape_from: str
    devices: str
    chain: Chain | None
    no_chain: str | None


def _describe(text: str) -> Description:
    if re.match(shardy.START, text):
        return shardy.read(text)
    # Each manual group does the same reshard by itself.
    return hlo.read(text, one_manual_group=True)


def _ndim(sides: list[Description], printed: Shape | None) -> int:
    counts = {
        len(shape) for shape in (sides[0].shape, sides[1].shape, printed) if shape is not None
    }
    if len(counts) > 1:
        raise PlanError(
            f"the shardings and the operation have {' and '.join(map(str, sorted(counts)))} dims, "
            "so this is a step inside XLA's handling of that operation; constrain its operands "
            "and its result to one sharding"
        )
    return counts.pop() if counts else 1


def _meshes(sides: list[Description], given: ProcessMesh | None) -> list[ProcessMesh | None]:
    sizes = [side.implied.size for side in sides if side.implied and side.implied.size > 1]
    # XLA may be resharding within groups of devices, and then it numbers those of one group.
    if given and all(size == given.size for size in sizes):
        return [given, given]
    return [borrowed_mesh(*sides), borrowed_mesh(*reversed(sides))]


def _fits(src: Layout, printed: Shape, settings: Settings) -> bool:
    """Tell whether XLA would print this shape for a tensor of --shape."""
    shape = settings.shape or ()
    local = tuple(-(-n // dim.blocks) for n, dim in zip(shape, src.dim_splits))
    return len(shape) == src.ndim and printed == (local if settings.printed_is_local else shape)


def _shape(probes: list[Layout], printed: Shape | None, settings: Settings) -> tuple[Shape, str]:
    ndim = probes[0].ndim
    if (
        settings.shape is not None
        and len(settings.shape) == ndim
        and (settings.shape_everywhere or printed is None or _fits(probes[0], printed, settings))
    ):
        return settings.shape, "flag"
    if printed is None:
        counts = [math.lcm(a.blocks, b.blocks) for a, b in zip(*(p.dim_splits for p in probes))]
        devices = max(probe.mesh.size for probe in probes)
        roomy = tuple(1 if count == 1 else devices for count in counts)
        return roomy if math.prod(roomy) < 2**50 else tuple(counts), "stand-in"
    if settings.printed_is_local:
        return tuple(n * dim.blocks for n, dim in zip(printed, probes[0].dim_splits)), "local"
    return printed, "global"


def _advice(src: Layout, dst: Layout) -> tuple[Chain | None, str | None]:
    if src.mesh.size != dst.mesh.size:
        end = "source" if src.mesh.size < dst.mesh.size else "target"
        return None, (
            f"No chain of constraints avoids this: the {end} is on one device, and XLA reaches "
            f"that only through a whole copy on every device; {_SILENCES}. Move the array with "
            "jax.device_put outside jit, or keep it out of host callbacks."
        )
    if src.partial_status or dst.partial_status:
        return None, "No chain is offered for unreduced axes; reduce them first."
    if not all(any(dim.blocks > 1 for dim in end.dim_splits) for end in (src, dst)):
        return None, "No chain of constraints avoids this: one end is itself replicated."
    # An end that lies on no mesh of devices in order has a mesh of its own, in another order.
    in_order = [end.mesh for end in (src, dst) if isinstance(end.mesh.rank_ids, range)]
    mesh = max(in_order or [src.mesh, dst.mesh], key=lambda mesh: mesh.ndim)
    if not in_order and src.mesh.rank_ids != dst.mesh.rank_ids:
        mesh = ProcessMesh.from_shape(mesh.shape, ranks=sorted(mesh.process_ids))
    try:
        chain = find_chain(src, dst, mesh)
    except TooLarge:
        return None, "The search for a chain of constraints stopped at its limit; one may exist."
    if chain is None:
        return None, (
            "No chain of constraints was found: every way that XLA is known to have for this shape "
            f"leads through a whole copy on every device; {_SILENCES}. Pad the uneven dims."
        )
    return chain, None


def _group_count(ends: list[Layout], mesh: ProcessMesh | None) -> int:
    """Return how many groups like the warning's make up the job's mesh, or 1."""
    size = ends[0].mesh.size
    if mesh is None or size == 1 or size != ends[1].mesh.size or mesh.size % size:
        return 1
    return mesh.size // size if groups.uncut_dims(*ends) else 1


def _given_ends(group: list[Layout], settings: Settings) -> list[Layout] | None:
    """Return --src and --dst, if a warning about them could show this group."""
    if (given := settings.ends) is None:
        return None

    def ends(shape: Shape) -> list[Layout]:
        return [end.layout(settings.mesh, shape, group[0].dtype) for end in given]

    try:
        cuts = groups.cuts_between(group, ends((1,) * group[0].ndim))
    except PlacementError:  # they are for a tensor with other dims
        return None
    return ends(tuple(n * cut for n, cut in zip(group[0].shape, cuts))) if cuts else None


def _whole_job(
    group: list[Layout], count: int, added: list[int], settings: Settings
) -> tuple[list[Layout], str]:
    """Return the two ends on all the devices, and whether they are known or guessed."""
    merged = [groups.without(end, added) for end in group]
    if known := _given_ends(merged, settings) or _given_ends(group, settings):
        return known, "groups"
    if settings.shape is not None and len(settings.shape) == group[0].ndim:
        merged, added = group, []
    parted = [dim - dropped for dropped, dim in enumerate(added)]
    cuts = groups.guessed_cuts(merged[0], merged[1], count, parted, settings.shape)
    return [groups.widened(end, cuts) for end in merged], "guessed groups"


def _replicating(src: Layout, dst: Layout) -> Plan:
    if src.mesh.size == 1:  # XLA broadcasts by an all-reduce, to which the others add zeros
        src = Layout(dst.mesh, [Partial()] * dst.mesh.ndim, shape=src.shape, dtype=src.dtype)
    return replicate_then_slice(src, dst)


def _dtype(reshard: Reshard, settings: Settings) -> Any:
    own = _own_dtype(reshard)
    if settings.dtype is not None and (own is None or settings.dtype_everywhere):
        return settings.dtype
    if own is None and reshard.dtype is not None:
        raise PlanError(
            f"the dtype {brief(reshard.dtype)} is not known here; pass a --dtype of about its size"
        )
    return fields.printed_dtype("f32") if own is None else own


def _own_dtype(reshard: Reshard) -> Any:
    try:
        return fields.printed_dtype(reshard.dtype or "")
    except PlacementError:
        return None


def _printed_shape(reshard: Reshard) -> Shape | None:
    if reshard.shape is None:
        return None
    return read_shape(fields.number_list(reshard.shape.replace("<=", ""), "the lengths"), 1)


def narrowed(settings: Settings, reshards: Collection[Reshard]) -> Settings:
    """Keep --shape and --dtype to the warnings that they answer, if the log has any such.

    A user who passes --shape for one padded tensor does not mean it for the log's other tensors.
    """
    if any(_own_dtype(reshard) is None for reshard in reshards):
        settings = settings._replace(dtype_everywhere=False)
    for reshard in reshards if settings.shape is not None else ():
        with contextlib.suppress(PlacementError, PlanError):  # `analyse` reports these
            sides = [_describe(reshard.src), _describe(reshard.dst)]
            printed, mesh = _printed_shape(reshard), _meshes(sides, settings.mesh)[0]
            src = sides[0].layout(mesh, (1,) * _ndim(sides, printed), None)
            if printed is None or _fits(src, printed, settings):
                return settings._replace(shape_everywhere=False)
    return settings


def analyse(reshard: Reshard, settings: Settings) -> Analysis:
    """Explain one warning, or raise the reason why it cannot be."""
    sides = [_describe(reshard.src), _describe(reshard.dst)]
    meshes, dtype = _meshes(sides, settings.mesh), _dtype(reshard, settings)
    printed = _printed_shape(reshard)

    def layouts(shape: Shape) -> list[Layout]:
        return [side.layout(mesh, shape, dtype) for side, mesh in zip(sides, meshes)]

    probes = layouts((1,) * _ndim(sides, printed))
    count = _group_count(probes, settings.mesh)
    # A group holds only a part of the tensor that --shape describes.
    shape, shape_from = _shape(
        probes, printed, settings._replace(shape=None) if count > 1 else settings
    )
    if count > 1 and printed is None and settings.shape and len(settings.shape) == len(shape):
        dim = groups.uncut_dims(*probes)[0]
        shape = tuple(-(-n // count) if at == dim else n for at, n in enumerate(settings.shape))
        shape_from = "flag"
    src, dst = ends = layouts(shape)
    replicating = _replicating(src, dst)
    added = groups.added_dims(src, dst) if reshard.reshaped else []
    devices = "mesh" if settings.mesh and meshes[0] is settings.mesh else "log"
    if count > 1:
        (src, dst), devices = _whole_job(ends, count, added, settings)
    chain, no_chain = (None, _NEEDS_MESH) if added and not settings.mesh else _advice(src, dst)
    if chain and devices == "guessed groups":
        # The axes are made up, so the ends are not pinned, and each may take a permute to reach.
        permutes = sum(end.largest_size for end in (src, dst)) * dtype.itemsize
        chain = replace(chain, ends=(None, None), traffic_bytes=chain.traffic_bytes + permutes)
    plan = plan_reshard(src, dst)
    return Analysis(plan, replicating, printed, shape_from, devices, chain, no_chain)
