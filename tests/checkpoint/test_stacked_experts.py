"""Checkpoints with experts as transformers 5 stacks them in memory, and stripped vocabularies."""

import numpy as np
import pytest

from placements import parse_layout
from planner.checkpoint import CheckpointError, convert
from tests.checkpoint.stores import read
from tests.checkpoint.test_wholeness import saved
from tests.model.test_auto import LLAMA, MOE, random_state

MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 4}


def in_memory(state):
    found = {name.replace("block_sparse_moe", "mlp"): it for name, it in state.items()}
    for layer in range(2):
        at = f"model.layers.{layer}.mlp.experts"
        gate, up, down = (
            np.stack([found.pop(f"{at}.{expert}.{part}.weight") for expert in range(4)])
            for part in ("gate_proj", "up_proj", "down_proj", "w1", "w3", "w2")
            if f"{at}.0.{part}.weight" in found
        )
        found |= {f"{at}.gate_up_proj": np.concatenate([gate, up], 1), f"{at}.down_proj": down}
    return found


def files_in(folder):
    return {path.name: read(path) for path in folder.glob("*.safetensors")}


def cut(folder, out, stacks):
    def layout(array):
        text = "R,S(1,factor=2)" if array.ndim == 3 else "R,R"
        return parse_layout(text, mesh="dp=2,tp=2", shape=array.shape, dtype=array.dtype)

    convert(folder, out, to={name: layout(array) for name, array in stacks.items()})
    return out


@pytest.mark.parametrize("config", [MOE, MIXTRAL], ids=["qwen3_moe", "mixtral"])
@pytest.mark.parametrize("goal", [{"to": "vllm:tp=2"}, {"to": "megatron:ep=2"}, {"hf": True}])
def test_stacks_give_what_single_experts_give(tmp_path, config, goal):
    state = random_state(config)
    convert(saved(tmp_path / "single", state, config), tmp_path / "expected", **goal)
    stacks = in_memory(state)
    whole = saved(tmp_path / "whole", stacks, config)
    nested = saved(tmp_path / "nested", {f"app.{n}": it for n, it in stacks.items()}, config)
    inputs = {whole: None, nested: "app.", cut(whole, tmp_path / "cut", stacks): None}
    for folder, prefix in inputs.items():
        convert(folder, out := tmp_path / f"from-{folder.name}", strip_prefix=prefix, **goal)
        np.testing.assert_equal(files_in(out), files_in(tmp_path / "expected"))


def test_a_stack_is_still_held_to_its_checksums(tmp_path):
    stacks = in_memory(random_state(MOE))
    stacks["model.layers.1.mlp.experts.down_proj"][...] = 1234
    folder = cut(saved(tmp_path / "whole", stacks, MOE), tmp_path / "cut", stacks)
    for path in folder.glob("*.safetensors"):
        path.write_bytes(path.read_bytes().replace(np.float32(1234).tobytes(), bytes(4), 1))
    with pytest.raises(CheckpointError, match="fails its checksum"):
        convert(folder, tmp_path / "out", hf=True)


def test_stacks_of_an_unknown_family_are_never_guessed_at(tmp_path):
    stacks = in_memory(random_state(MOE))
    folder = saved(tmp_path / "in", stacks, MOE | {"model_type": "novel"})
    convert(folder, tmp_path / "out", hf=True, unchecked=True)
    np.testing.assert_equal(read(tmp_path / "out/model.safetensors"), stacks)
