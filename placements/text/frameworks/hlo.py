"""XLA's shardings, such as `{devices=[2,1,4]<=[4,2]T(1,0) last_tile_dim_replicate}`."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from placements.errors import PlacementError, brief
from placements.limits import MAX_DIMS, MAX_RANKS
from placements.mesh import Ints, ProcessMesh
from placements.placement import Partial
from placements.reading import read_mapping
from placements.regions import Shape
from placements.spans import Span, axes_within, refined_for
from placements.text.description import Description, Placed, joined_shape
from placements.text.frameworks import fields

START = (
    r"\{\s*+(?:devices\s*+=|(?:single_device|maximal_mesh)\["
    r"|(?:maximal|replicated|unreduced|manual|unknown)\b)"
)
_ONE_DEVICE = (
    r"\{\s*+(?:maximal\s++device|(?:single_device|maximal_mesh)\[\s*+device_id)"
    r"\s*+=\s*+([0-9]{1,9})\b"
)
_LIST = r"([\s,0-9]*+)"
_TILED = re.compile(
    rf"\{{\s*+devices\s*+=\s*+\[{_LIST}\]\s*+(?:<=\s*+\[{_LIST}\]\s*+(?:T\({_LIST}\))?|{_LIST})\s*+"
    r"(?:(last_tile_dim_replicate)|last_tile_dims\s*+=\s*+\{([^{}]*+)\})?\s*+"
    r"(?:\}|metadata=|shard_as\b|shard_like\b)"
)
MANUAL = (
    "a manual sharding is that of code inside shard_map, and says nothing about the whole array; "
    "pass the sharding from outside it"
)


@dataclass(frozen=True, eq=False)
class Tiling:
    """Mesh positions on a grid: the tensor's dims, then the addends, then the replicas."""

    grid: Ints

    @property
    def ndim(self) -> int:
        """The number of dims of the tensor."""
        return self.grid.ndim - 2

    @cached_property
    def spans(self) -> list[list[Span]] | None:
        """The mesh spans that number the tiles of each dim, and last the addends, if any do."""
        grid = np.sort(self.grid, axis=-1)
        found = []
        rebuilt = np.zeros([1] * grid.ndim, np.int64)
        for dim in range(grid.ndim):
            line = grid[tuple(slice(None) if d == dim else slice(1) for d in range(grid.ndim))]
            if (spans := _spans(line.ravel(), grid.size)) is None:
                return None
            found.append(spans)
            rebuilt = rebuilt + line
        return found[:-1] if np.array_equal(rebuilt, grid) else None

    def _refined(self, mesh: ProcessMesh) -> ProcessMesh | None:
        if self.spans is None:
            return None
        return refined_for(mesh, [span for of_dim in self.spans for span in of_dim])

    def implied_mesh(self) -> ProcessMesh:
        """Return the coarsest mesh of devices 0..n-1 that the tiles lie on."""
        line = ProcessMesh.from_shape([self.grid.size])
        return ProcessMesh.from_shape((self._refined(line) or line).shape)

    def place(self, mesh: ProcessMesh, shape: Shape) -> Placed:
        """Put the tiles on the mesh or a refinement of it, or else on a mesh of their own."""
        if mesh.size != self.grid.size:
            raise PlacementError(
                f"the sharding is over {self.grid.size} devices, and the mesh "
                f"{brief(str(mesh))} has {mesh.size}"
            )
        if self.spans is not None and (fine := self._refined(mesh)):
            axes = [axes_within(fine, spans) for spans in self.spans]
        else:
            kept = [dim for dim, size in enumerate(self.grid.shape) if size > 1]
            fine = ProcessMesh(mesh.mesh.ravel()[self.grid].squeeze())
            axes = [[kept.index(dim)] if dim in kept else [] for dim in range(self.ndim + 1)]
        return fine, read_mapping(fine, axes[:-1], shape, axes[-1])


def _spans(line: Ints, devices: int) -> list[Span] | None:
    """Return the spans along which some positions count up, major first, if there are any.

    Of 8 positions, 0, 4, 1, 5 count slowly by 1 and quickly by 4:

    >>> _spans(np.array([0, 4, 1, 5]), 8)
    [(4, 8), (1, 2)]
    """
    found: list[Span] = []
    if line[0]:
        return None
    while len(line) > 1:
        stride = int(line[1])
        breaks = np.flatnonzero(line != np.arange(len(line)) * stride)
        size = int(breaks[0]) if len(breaks) else len(line)
        if len(line) % size or (line.reshape(-1, size) - line[::size, None] != line[:size]).any():
            return None
        found.insert(0, (devices // (stride * size), devices // stride))
        line = line[::size]
    return found


def _devices(match: re.Match[str], count: int) -> Ints:
    if match[2] is None:
        devices = np.array(fields.number_list(match[4], "the devices"), np.int64)
        if len(devices) != count or (np.sort(devices) != np.arange(count)).any():
            raise PlacementError(f"the sharding must list the devices 0 to {count - 1} once each")
        return devices
    return iota_devices(match[2], match[3], count)


def iota_devices(lengths: str, transpose: str | None, count: int) -> Ints:
    """Read `[2,2]T(1,0)`: count up on a grid of those lengths, and transpose it, for 0, 2, 1, 3."""
    sizes = fields.number_list(lengths, "the sizes after <=")
    if len(sizes) > MAX_DIMS or math.prod(sizes) != count:
        raise PlacementError(f"the sizes after <= must multiply to the number of tiles, {count}")
    order = list(range(len(sizes))) if transpose is None else fields.number_list(transpose, "T()")
    if sorted(order) != list(range(len(sizes))):
        raise PlacementError(f"T() must list 0 to {len(sizes) - 1} once each, not {brief(order)}")
    return np.arange(count).reshape(sizes).transpose(order).ravel()


def read_tiling(text: str, *, one_manual_group: bool = False) -> Tiling:
    """Read a sharding that begins with `{devices=`."""
    match = _TILED.match(text)
    if not match:
        raise PlacementError(
            "an XLA sharding looks like {devices=[2,1,4]<=[4,2]T(1,0)} or {devices=[2,2]0,2,1,3}"
        )
    tiles = fields.number_list(match[1], "the tile counts")
    kinds = ["replicated"] if match[5] else re.findall(r"\w+", match[6] or "")
    ndim = len(tiles) - len(kinds)
    if not 0 <= ndim <= MAX_DIMS or len(kinds) > 3 or not 1 <= math.prod(tiles) <= MAX_RANKS:
        raise PlacementError(
            f"the tile counts {brief(tiles)} must be one for each of up to {MAX_DIMS} dims and "
            f"each kind of last dim, and multiply to 1 to {MAX_RANKS} devices"
        )
    grid = _devices(match, math.prod(tiles)).reshape(tiles)
    for kind in kinds:
        if kind not in ("replicated", "unreduced", "manual"):
            raise PlacementError(f"a last tile dim is replicated or unreduced, not {brief(kind)}")
        if kind == "manual" and not one_manual_group:
            raise PlacementError(MANUAL)
    order = ("unreduced", "replicated", "manual")
    last = [[ndim + at for at, kind in enumerate(kinds) if kind == wanted] for wanted in order]
    counts = [math.prod(tiles[dim] for dim in dims) for dims in last]
    grid = grid.transpose([*range(ndim), *last[0], *last[1], *last[2]])
    grid = grid.reshape(tiles[:ndim] + counts)[..., 0]
    return Tiling(np.searchsorted(np.sort(grid, axis=None), grid) if counts[2] > 1 else grid)


def read(text: str, *, one_manual_group: bool = False) -> Description:
    """Read the sharding in a text. It numbers positions in the mesh, not rank ids."""
    starts = re.finditer(rf"(?<!dims=){START}", text)
    start = next(starts, None)
    if start is None or next(starts, None):
        raise PlacementError("the text must have exactly one XLA sharding; pass one at a time")
    rest = text[start.start() :]
    shape, dtype = fields.tensor_type(text)
    if "devices" in start[0]:
        tiling = read_tiling(rest, one_manual_group=one_manual_group)
        shape = joined_shape(shape, (None,) * tiling.ndim)
        found = Description(tiling.place, implied=tiling.implied_mesh(), xla=True)
    elif device := re.match(_ONE_DEVICE, rest):
        found = _on_one_device(int(device[1]))
    elif "replicated" in start[0]:
        found = Description(lambda mesh, _: (mesh, []))
    elif re.match(r"\{\s*+unreduced\s*+(?:\}|metadata=)", rest):
        found = Description(lambda mesh, _: (mesh, [Partial()] * mesh.ndim))
    elif "manual" in start[0]:
        raise PlacementError(MANUAL)
    else:
        raise PlacementError(
            "the sharding is left to the compiler or names no device; pass the compiled array's"
        )
    found.shape, found.dtype = shape, dtype
    return found


def _on_one_device(position: int) -> Description:
    def place(mesh: ProcessMesh, shape: Shape) -> Placed:
        if mesh.size == 1 and position in (0, *mesh.process_ids):
            return mesh, []
        if position >= mesh.size:
            raise PlacementError(
                f"the sharding is on device {position}, and the mesh {brief(str(mesh))} has "
                f"{mesh.size}"
            )
        return ProcessMesh([mesh.rank_ids[position]]), []

    return Description(place, implied=ProcessMesh([position]))
