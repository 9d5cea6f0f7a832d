"""Run DTensor's and XLA's planners, and price their steps as we price ours."""

import math
import os
import re
import time
from collections.abc import Sequence

from benchmarks.planning.problems import Outcome, Problem
from placements import Layout


def _priced(shard: int, steps: Sequence[tuple[str, int]], ms: float) -> Outcome:
    traffic, largest = 0, shard
    for kind, members in steps:
        if kind == "all_gather":
            traffic += shard * (members - 1)
            shard *= members
        elif kind != "slice":
            traffic += (shard - shard // members) * (2 if kind == "all_reduce" else 1)
        if kind in ("slice", "reduce_scatter"):
            shard //= members
        largest = max(largest, shard)
    return Outcome(traffic, largest, ms)


class DTensor:
    """DTensor's planner, on its fake process group. It moves no data."""

    def __init__(self) -> None:
        import torch.distributed as dist
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", rank=0, world_size=256, store=FakeStore())
        self._meshes: dict[tuple[int, ...], object] = {}

    def _spec(self, layout: Layout) -> object:
        import torch
        from torch.distributed import tensor
        from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry, TensorMeta

        shape = layout.mesh.shape
        if shape not in self._meshes:
            self._meshes[shape] = tensor.DeviceMesh("cpu", torch.tensor(layout.mesh.mesh))
        placements = tuple(
            tensor.Shard(p.dim) if p.is_shard() else getattr(tensor, type(p).__name__)()
            for p in layout.placements
        )
        whole = torch.empty(layout.shape, device="meta")
        order = [
            ShardOrderEntry(d, axes) for d, axes in enumerate(layout.multi_dims_mapping) if axes
        ]
        meta = TensorMeta(whole.shape, whole.stride(), whole.dtype)
        return DTensorSpec(self._meshes[shape], placements, meta, shard_order=tuple(order))

    def plan(self, problem: Problem, *, min_cost: bool) -> Outcome:
        """Plan past DTensor's cache of answers. Its planner objects stay warm."""
        from torch.distributed.tensor._redistribute import _gen_transform_infos_non_cached

        src, dst = self._spec(problem.src), self._spec(problem.dst)
        start = time.perf_counter()
        infos = _gen_transform_infos_non_cached(src, dst, min_cost)
        ms = (time.perf_counter() - start) * 1e3
        kinds = {"RS": "slice", "SR": "all_gather", "SS": "all_to_all"}
        kinds |= {"PS": "reduce_scatter", "PR": "all_reduce"}
        steps: list[tuple[str, int]] = []
        for info in infos:
            kind = kinds["".join(type(p).__name__[0] for p in info.src_dst_placements)]
            members = problem.src.mesh.shape[info.mesh_dim]
            if steps and kind == steps[-1][0] == "all_reduce":  # DTensor can merge these
                members *= steps.pop()[1]
            steps.append((kind, members))
        return _priced(math.prod(problem.src.local_shape(0)), steps, ms)


_COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)\((.*)"
)


def _members(text: str) -> int:
    """Read a group size from any of the three ways that XLA prints replica groups."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", text):
        return listed[1].count(",") + 1
    if iota := re.search(r"replica_groups=\[\d+,(\d+)\]", text):
        return int(iota[1])
    named = re.search(r"replica_groups=mesh\[(.*?)\].*?\{('.*?)\}", text)
    assert named, text
    sizes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
    axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", named[2])
    return math.prod(int(part or sizes[name]) for name, part in axes)


def xla(problem: Problem) -> Outcome:
    """Compile jax.reshard for CPU devices, and read the collectives. The time is the compile's."""
    os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=256")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    import jax
    import numpy as np
    from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

    ours = problem.src.mesh
    devices = np.array(jax.devices("cpu")[: ours.size]).reshape(ours.shape)
    mesh = Mesh(devices, ours.dim_names, axis_types=(AxisType.Explicit,) * ours.ndim)

    def sharding(layout: Layout) -> NamedSharding:
        unreduced = {ours.dim_names[axis] for axis in layout.partial_status}
        return NamedSharding(mesh, PartitionSpec(*layout.sharding_specs, unreduced=unreduced))

    given = jax.ShapeDtypeStruct(problem.src.shape, "float32", sharding=sharding(problem.src))
    start = time.perf_counter()
    with jax.set_mesh(mesh):
        text = (
            jax.jit(lambda x: jax.reshard(x, sharding(problem.dst)))
            .lower(given)
            .compile()
            .as_text()
        )
    ms = (time.perf_counter() - start) * 1e3
    traffic, largest = 0, max(math.prod(end.local_shape(0)) for end in problem[:2])
    for shapes, kind, rest in _COLLECTIVE.findall(text):
        dims = re.findall(r"f32\[([\d,]*)\]", shapes)
        result = sum(math.prod(map(int, filter(None, shape.split(",")))) for shape in dims)
        largest = max(largest, result)
        if kind == "collective-permute":
            traffic += result
        elif kind == "reduce-scatter":
            traffic += result * (_members(rest) - 1)
        else:
            traffic += (result - result // _members(rest)) * (2 if kind == "all-reduce" else 1)
    return Outcome(traffic, largest, ms)
