"""Deal the experts of a tensor that holds all of a layer's, as transformers 5 does in memory."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from placements import Layout, ProcessMesh, Shard
from planner.model.rules.cuts import rebuilt
from planner.model.rules.experts import Experts

_STACK = re.compile(r"\.experts\.(?:base_layer\.)*(?:gate_up|down)_proj$")


def is_expert_stack(name: str, shape: Sequence[int]) -> bool:
    """Tell whether dim 0 of a tensor counts a layer's experts."""
    return len(shape) == 3 and bool(_STACK.search(name))


@lru_cache(maxsize=1024)  # so that equal stacks share one Layout
def dealt_stack(experts: Experts, stage: Layout, group: Layout) -> Layout:
    """Return a stack's layout, given those that its rule makes on a stage and on its first group.

    The groups become a leading axis that cuts dim 0. A rule that cuts dim 0 itself is left alone.
    """
    if stage.dim_splits[0].cuts:
        return stage
    meshes = [experts.mesh_of(stage.mesh, n).mesh for n in range(experts.groups)]
    mesh = ProcessMesh(np.stack(meshes), ("expert_group", *group.mesh.dim_names))
    counts = np.bincount(experts.dealt(stage.shape[0])).tolist()
    sizes = {**group.sizes, 0: counts} if min(counts) < max(counts) else group.sizes
    return rebuilt(group, mesh, [Shard(0), *group.placements], sizes)
