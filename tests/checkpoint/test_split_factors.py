"""Large split factors are converted within the memory limit, or refused at once."""

import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from placements import parse_layout
from planner import PlanError
from planner.checkpoint import convert, verify


def dealt(array, axis, factor, rank):
    """Every second one of 2 * factor chunks."""
    chunk = np.arange(array.shape[axis]) // -(-array.shape[axis] // (2 * factor))
    return array.compress(chunk % 2 == rank, axis)


@pytest.mark.parametrize(("shape", "factors"), [((1301, 37), (600, 9)), ((90, 9000), (40, 3))])
def test_many_short_runs_keep_their_values(tmp_path, shape, factors):
    whole = np.arange(np.prod(shape), dtype="float32").reshape(shape)
    save_file({"w": whole}, tmp_path / "in.safetensors")
    text = "S(0,factor={}),S(1,factor={})".format(*factors)
    layout = parse_layout(text, mesh="x=2,y=2", shape=shape)
    convert(tmp_path / "in.safetensors", tmp_path / "cut", to={"w": layout}, max_memory="2MiB")
    for rank in range(4):
        expected = dealt(dealt(whole, 0, factors[0], rank // 2), 1, factors[1], rank % 2)
        found = load_file(tmp_path / "cut" / f"rank-0000{rank}.safetensors")["w"]
        assert np.array_equal(found, expected)
    convert(tmp_path / "cut", tmp_path / "merged", merge=True)
    assert np.array_equal(load_file(tmp_path / "merged" / "model.safetensors")["w"], whole)


def test_a_factor_that_does_not_fit_is_refused_with_a_limit_that_does(tmp_path):
    save_file({"w": np.zeros(2**16, "uint8")}, path := tmp_path / "in.safetensors")
    to = {"w": parse_layout("S(0,factor=16384)", mesh="x=4", shape=(2**16,), dtype="uint8")}
    with pytest.raises(PlanError, match="split factor of tensor 'w'") as refusal:
        convert(path, tmp_path / "out", to=to, max_memory="32MiB")
    assert [file.name for file in tmp_path.iterdir()] == ["in.safetensors"]
    needed = re.search(r"at least (.*?) of memory", str(refusal.value))[1]
    convert(path, tmp_path / "out", to=to, max_memory=needed)
    with pytest.raises(PlanError, match="split factor"):
        verify(tmp_path / "out", max_memory="32MiB")
