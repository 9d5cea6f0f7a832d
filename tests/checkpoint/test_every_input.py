"""Each form in which a model is held, through each entry point. All give the same logical tensors.

The forms are written out by hand. tests/families/ has those that transformers itself makes.
"""

import json

import numpy as np
import pytest

from planner.checkpoint import convert, load_sharded
from planner.model.from_config import config_specs
from tests.checkpoint.stores import read, read_ranks, reshard, same_bits
from tests.checkpoint.test_stacked_experts import MIXTRAL, in_memory
from tests.checkpoint.test_wholeness import saved, without
from tests.model.test_auto import LLAMA, MOE

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TOWER = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "image_size": 4}
TOWER |= {"patch_size": 2, "vision_use_head": False}
TEXT = LLAMA | {"model_type": "gemma3_text", "head_dim": 2}
GEMMA = {"model_type": "gemma3", "text_config": TEXT, "vision_config": TOWER}


def renamed(state, change):
    return {change(name): array for name, array in state.items()}


def wrapped(name):
    inner = name.replace(".self_attn.", "._checkpoint_wrapped_module._orig_mod.self_attn.")
    return f"_orig_mod.{inner}"


def turned(state):
    return {n: a.swapaxes(1, 2).copy() if a.ndim == 3 else a for n, a in in_memory(state).items()}


def multimodal(state):
    live = renamed(
        state, lambda name: f"model.{name}".replace("language_model.model.", "language_model.")
    )
    live = renamed(live, lambda name: name.replace("vision_model.", ""))
    return live | {HEAD: live["model.language_model.embed_tokens.weight"]}


def with_optimizer(state):
    moments = {f"app.optimizer.state.{name}.exp_avg": 2 * it for name, it in state.items()}
    return renamed(state, "app.model.{}".format) | moments | {"app.step": np.array(7)}


FORMS = {
    "plain": (LLAMA, dict),
    "wrapped": (LLAMA, lambda state: renamed(state, wrapped)),
    "prefixed": (LLAMA, lambda state: renamed(state, "model.{}".format)),
    "stacked": (MOE, in_memory),
    "stacked under other names": (MIXTRAL, in_memory),
    "stacked and transposed": (MOE | {"moe_intermediate_size": 6}, turned),
    "transposed, with a square stack": (MOE, turned),
    "tied": (LLAMA | {"tie_word_embeddings": True}, lambda it: it | {HEAD: it[EMBEDDING]}),
    "multimodal": (GEMMA, multimodal),
    "with optimizer state": (MOE, lambda state: with_optimizer(in_memory(state))),
}


class Case:
    """A model's logical `state`, the same as it is `held`, and a folder of each."""

    def __init__(self, form, home):
        self.config, change = FORMS[form]
        rng, self.home = np.random.default_rng(0), home
        specs = config_specs(self.config)
        self.state = {name: rng.random(shape, "float32") for name, (shape, _) in specs.items()}
        self.held = change(self.state)
        self.folder = saved(home / "held", self.held, self.config)
        self.clean = saved(home / "clean", self.state, self.config)
        # Rules with stored forms take a tied head for the embedding, and `auto` keeps it.
        self.rules = "auto:tp=2" if self.config is GEMMA else "vllm:tp=2"

    def untied(self, tensors):
        return tensors if HEAD in self.state else without(tensors, HEAD)


def to_transformers(case, _):
    convert(case.folder, case.home / "out", hf=True)
    assert same_bits(read(case.home / "out/model.safetensors"), case.state)


def merged(case, _):
    convert(case.folder, case.home / "out", merge=True)
    assert same_bits(read(case.home / "out/model.safetensors"), case.held)


def to_ranks(case, _):
    for rules in {case.rules, "auto:pp=2,tp=2"}:
        convert(case.folder, case.home / "out", to=rules, force=True)
        convert(case.clean, case.home / "expected", to=rules, force=True)
        found, expected = read_ranks(case.home / "out"), read_ranks(case.home / "expected")
        assert all(same_bits(case.untied(found[rank]), it) for rank, it in expected.items())


def loaded_by_a_rank(case, _):
    found, expected = (load_sharded(it, case.rules, rank=1) for it in (case.folder, case.clean))
    assert same_bits(case.untied(found), expected)


def planned(case, capsys):
    def tensors(folder):
        options = ["--src", "auto:dp=2", "--dst", f"{case.rules}@2-3", "--top", 999]
        assert reshard("model", folder, *options, "--format", "json") == 0
        found = json.loads(capsys.readouterr().out)["costliest"]
        return case.untied({it["name"]: it for it in found})

    assert tensors(case.folder) == tensors(case.clean)


def live(case):
    """Return empty tensors under the names that transformers has in memory, and their values."""
    torch = pytest.importorskip("torch")
    change = {"qwen3_moe": in_memory, "mixtral": in_memory, "gemma3": multimodal}
    expected = change.get(case.config["model_type"], dict)(case.state)
    return {name: torch.zeros(it.shape) for name, it in expected.items()}, expected


def loaded_live(case, _):
    tensors, expected = live(case)
    from planner.interop.torch import load

    load(case.folder, tensors)
    assert same_bits({name: it.numpy() for name, it in tensors.items()}, expected)


def synced(case, _):
    tensors, expected = live(case)
    import torch

    from planner.interop.torch import WeightSync
    from tests.interop.forking import forked

    def sync(rank):
        source = {name: torch.from_numpy(it.copy()) for name, it in case.held.items()}
        whole = {"mesh": "x=2", "tensors": {"*": "R"}}
        WeightSync(source if rank == 0 else None, tensors, None, whole, case.config)()
        assert same_bits({name: it.numpy() for name, it in tensors.items()}, expected)

    assert forked(2, sync)


@pytest.mark.parametrize(
    "entry", [to_transformers, merged, to_ranks, loaded_by_a_rank, planned, loaded_live, synced]
)
@pytest.mark.parametrize("form", FORMS)
def test_every_entry_point_takes_every_form(form, entry, tmp_path, capsys):
    entry(Case(form, tmp_path), capsys)
