"""Write layouts as code for Paddle, PyTorch or JAX. No framework is imported."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from placements import Layout, Partial, Placement, PlacementError, ProcessMesh, Shard, StridedShard
from planner.interop.dialects import PADDLE_OPS, TORCH_OPS, for_jax, for_paddle
from planner.interop.torch.strided_order import spelt_for_torch


class _Writer(NamedTuple):
    restate: Callable[[Layout, ProcessMesh | None], Layout]
    header: Callable[[Sequence[Layout]], str]
    mesh: Callable[[ProcessMesh, Sequence[Layout]], str]
    layout: Callable[[Layout, str], str]


def _ids(mesh: ProcessMesh, library: str) -> str:
    """Return an expression for the rank ids, as nested lists unless they are many and in order."""
    ranks = mesh.rank_ids
    if isinstance(ranks, range) and mesh.size > 16:
        return f"{library}.arange({ranks.start}, {ranks.stop}).reshape({mesh.shape})"
    return str(mesh.mesh.tolist())


def _paddle_placement(placement: Placement) -> str:
    match placement:
        case Shard(dim, split_factor=factor) if factor > 1:
            return f"dist.Shard({dim}, split_factor={factor})"
        case Shard(dim, shard_order=order):
            return f"dist.Shard({dim}{'' if order is None else f', shard_order={order}'})"
        case Partial(op):
            return f"dist.Partial(dist.ReduceType.{PADDLE_OPS[op]})"
    return "dist.Replicate()"


def _paddle_header(layouts: Sequence[Layout]) -> str:
    header = "import paddle.distributed as dist\n"
    if any("np." in _ids(layout.mesh, "np") for layout in layouts):
        header = "import numpy as np\n" + header
    return header


def _for_dtensor(layout: Layout, mesh: ProcessMesh | None) -> Layout:
    """Return a layout whose placements, as a DTensor reads them, hold `layout`."""
    placements = spelt_for_torch(layout, mesh)
    return Layout(mesh or layout.mesh, placements, shape=layout.shape, dtype=layout.dtype)


def _torch_placement(placement: Placement) -> str:
    match placement:
        case StridedShard(dim, split_factor=factor):
            return f"_StridedShard({dim}, split_factor={factor})"
        case Shard(dim):
            return f"Shard({dim})"
        case Partial(op):
            return f"Partial({TORCH_OPS[op]!r})"
    return "Replicate()"


def _torch_header(layouts: Sequence[Layout]) -> str:
    used = {type(placement).__name__ for layout in layouts for placement in layout.placements}
    names = ", ".join(sorted(used - {"StridedShard"} | {"DeviceMesh"}))
    header = f"import torch\nfrom torch.distributed.tensor import {names}\n"
    if "StridedShard" in used:
        header += "from torch.distributed.tensor.placement_types import _StridedShard\n"
    return header + "\ndevice = 'cuda' if torch.cuda.is_available() else 'cpu'"


def _jax_mesh(mesh: ProcessMesh, layouts: Sequence[Layout]) -> str:
    kinds = ""
    if any(layout.partial_status for layout in layouts):  # only an Explicit axis may be unreduced
        kinds = f", axis_types=(jax.sharding.AxisType.Explicit,) * {mesh.ndim}"
    return f"Mesh(devices[np.array({_ids(mesh, 'np')})], {mesh.dim_names!r}{kinds})"


def spec_code(layout: Layout) -> str:
    """Return the PartitionSpec of a layout that JAX can express."""
    entries = [repr(entry) for entry in layout.sharding_specs]
    if unreduced := [repr(layout.mesh.dim_names[axis]) for axis in layout.partial_status]:
        entries.append(f"unreduced={{{', '.join(unreduced)}}}")
    return f"P({', '.join(entries)})"


_WRITERS = {
    "paddle": _Writer(
        for_paddle,
        _paddle_header,
        lambda mesh, _: f"dist.ProcessMesh({_ids(mesh, 'np')}, dim_names={list(mesh.dim_names)!r})",
        lambda layout, _: f"[{', '.join(map(_paddle_placement, layout.placements))}]",
    ),
    "torch": _Writer(
        _for_dtensor,
        _torch_header,
        lambda mesh, _: (
            f"DeviceMesh(device, {_ids(mesh, 'torch')}, mesh_dim_names={mesh.dim_names!r})"
        ),
        lambda layout, _: f"[{', '.join(map(_torch_placement, layout.placements))}]",
    ),
    "jax": _Writer(
        for_jax,
        lambda _: (
            "import jax\nimport numpy as np\n"
            "from jax.sharding import Mesh, NamedSharding, PartitionSpec as P\n\n"
            "devices = np.array(jax.devices())"
        ),
        _jax_mesh,
        lambda layout, mesh: f"NamedSharding({mesh}, {spec_code(layout)})",
    ),
}


def _restated(writer: _Writer, src: Layout, dst: Layout) -> list[Layout]:
    """Return both layouts in the framework's terms, on one mesh if either mesh holds both."""
    if src.mesh != dst.mesh and src.mesh.rank_ids == dst.mesh.rank_ids:
        for mesh in (src.mesh, dst.mesh):
            with contextlib.suppress(PlacementError):
                return [writer.restate(layout, mesh) for layout in (src, dst)]
    return [writer.restate(layout, None) for layout in (src, dst)]


def pair_code(framework: str, src: Layout, dst: Layout) -> str:
    """Return code that defines `shape`, `src`, `dst`, and `mesh` or `src_mesh` and `dst_mesh`."""
    writer = _WRITERS[framework]
    layouts = _restated(writer, src, dst)
    names = ["mesh"] * 2 if layouts[0].mesh == layouts[1].mesh else ["src_mesh", "dst_mesh"]
    lines = [writer.header(layouts)]
    for name, layout in dict(zip(names, layouts)).items():
        lines.append(f"{name} = {writer.mesh(layout.mesh, layouts)}")
    lines.append(f"shape = {src.shape}")
    for side, name, layout in zip(("src", "dst"), names, layouts):
        lines.append(f"{side} = {writer.layout(layout, name)}")
    return "\n".join(lines) + "\n"
