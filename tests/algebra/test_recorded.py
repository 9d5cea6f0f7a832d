"""Agreement with what Paddle, PyTorch and JAX were recorded doing."""

import json

import pytest

from placements import Layout, PlacementError, ProcessMesh, Shard, StridedShard
from tests.support import data

PADDLE = data.load("paddle_dims_mapping")


def plain(value):
    return json.loads(json.dumps(value))


def by_axis(table):
    return {int(axis): value for axis, value in table.items()}


def mesh_of(case):
    names = "xyz"[: len(case["mesh_shape"])]
    return ProcessMesh.from_shape(dict(zip(names, case["mesh_shape"])), ranks=case.get("mesh_ids"))


def placed(case, placements, ndim):
    dtype = "bool" if {"P(any)", "P(all)"} & set(map(str, placements)) else "float32"
    return Layout(mesh_of(case), map(data.placement, placements), shape=[24] * ndim, dtype=dtype)


def mapped(case):
    return Layout.from_dims_mapping(
        mesh_of(case),
        case["dims_mapping"],
        shape=[24] * len(case["dims_mapping"]),
        partial=case["partial_dims"],
        split_factor=by_axis(case["split_factor"]),
    )


@pytest.mark.parametrize("framework", ["paddle", "torch", "jax"])
def test_ownership(framework):
    kind = StridedShard if framework == "torch" else Shard
    for case in data.load(f"{framework}_layouts")["cases"]:
        mesh, ranks = mesh_of(case), case["mesh_ids"]
        placements = [data.placement(entry, kind) for entry in case["placements"]]
        layout = Layout(mesh, placements, shape=case["shape"])
        assert plain([layout.owned(rank) for rank in ranks]) == case["owned"], case
        assert plain([layout.local_shape(rank) for rank in ranks]) == case["local_shapes"], case
        if "spec" in case:
            assert Layout.from_dims_mapping(mesh, case["spec"], shape=case["shape"]) == layout


def test_paddle_placements_to_mappings():
    for case in PADDLE["from_placements"]:
        layout = placed(case, case["placements"], case["ndim"])
        multi = case["multi"]
        assert plain(layout.multi_dims_mapping) == multi["dims_mapping"], case
        assert layout.partial_status == by_axis(multi["partial_status"]), case
        assert layout.split_factors == by_axis(multi["split_factor"]), case
        if layout.split_factors or any(len(axes) > 1 for axes in multi["dims_mapping"]):
            with pytest.raises(PlacementError):  # Paddle's flat form drops an axis or a factor
                _ = layout.dims_mapping
        else:
            assert list(layout.dims_mapping) == case["flat"]["dims_mapping"], case
            assert list(layout.sharding_specs) == case["shard_spec"], case


def test_paddle_odd_placements():
    refused = ("out of range", "too long", "split factor 0")
    for case in PADDLE["odd_placements"]:
        if any(words in case["note"] for words in refused):
            with pytest.raises(PlacementError):
                placed(case, case["placements"], case["ndim"])
        elif case["note"] == "two split factors":
            assert placed(case, case["placements"], 2).split_factors == {0: 2, 1: 2}
        else:
            layout = placed(case, case["placements"], case["ndim"])
            assert plain(layout.multi_dims_mapping) == case["multi"]["dims_mapping"], case


def test_paddle_mappings_to_placements():
    for case in PADDLE["to_placements"]:
        layout = mapped(case)
        answers = [case[key] for key in ("python", "cpp_reshard") if isinstance(case[key], list)]
        if case["split_factor"] and "error" in case["python"]:  # Paddle fails, or drops it
            assert layout.split_factors == by_axis(case["split_factor"]) != {}
            assert plain(layout.multi_dims_mapping) == case["dims_mapping"]
            continue
        assert layout in [placed(case, answer, layout.ndim) for answer in answers], case


def test_paddle_invalid_mappings():
    for case in PADDLE["invalid_mappings"]:
        if case["why"] == "two split factors":
            assert mapped(case).split_factors == by_axis(case["split_factor"])
        else:
            with pytest.raises(PlacementError):
                mapped(case)
