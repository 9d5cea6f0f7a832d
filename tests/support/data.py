"""The recorded cases in tests/data, as layouts."""

import json
from pathlib import Path

from placements import Layout, Partial, ProcessMesh, Replicate, Shard

ROOT = Path(__file__).resolve().parents[2]


def load(name):
    return json.loads((ROOT / "tests" / "data" / f"{name}.json").read_text())


def placement(entry, kind=Shard):
    """A placement as the data files write it."""
    if isinstance(entry, dict):
        factor = entry.get("split_factor", 1)
        return kind(entry["shard"], shard_order=entry.get("order"), split_factor=factor)
    if entry[0] == "S":
        return Shard(int(entry[2:-1]))
    return Replicate() if entry == "R" else Partial(entry[2:-1] or "sum")


def field_pair(case, shape=None):
    """The source and target of a field case."""
    return tuple(
        Layout.from_dims_mapping(
            ProcessMesh.from_shape(side["mesh"], ranks=side.get("ranks")),
            side["dims"],
            shape=shape or case["shape"],
            dtype=case["dtype"],
            partial=side.get("partial"),
            split_factor=side.get("strided"),
            strided=True,
            split=side.get("split", "chunk"),
            sizes={int(dim): sizes for dim, sizes in side.get("sizes", {}).items()},
        )
        for side in (case["src"], case["dst"])
    )


def small_field_pair(case):
    """The same on a shape that is quick to run. Each dim keeps its remainders."""
    src, dst = field_pair(case)
    shape = []
    for dim, length in enumerate(src.shape):
        period = 1
        for side in (src, dst):
            blocks = 1
            for axis in side.multi_dims_mapping[dim]:
                blocks *= side.mesh.shape[axis]
            period = max(period, blocks)
        period *= 8 if period < 8 else 1
        fixed = dim in src.sizes or dim in dst.sizes
        shape.append(length if fixed else min(length, length % period + period))
    return field_pair(case, shape)


def peer_pair(case):
    """The source and target of a case in peer_plans.json. With int8, bytes are elements."""
    mesh, options = ProcessMesh.from_shape(case["mesh"]), {"shape": case["shape"], "dtype": "int8"}
    src = Layout.from_dims_mapping(mesh, case["src"], partial=case["src_partial"], **options)
    return src, Layout.from_dims_mapping(mesh, case["dst"], **options)
