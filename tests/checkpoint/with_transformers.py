"""Folders from `--hf` give the logits of the trained model, in transformers 5 and in 4.

.ci/checks/hf-folders runs this file, with TRANSFORMERS_4 as the folder that has that version.
"""

import copy
import os
import subprocess
import sys
import tomllib

import peft
import pytest
import safetensors.torch
import tokenizers
import torch
import torch.distributed.checkpoint as dcp
import transformers

from planner.checkpoint import convert
from tests.checkpoint import kept_by_transformers
from tests.checkpoint.with_frameworks import EXPERTS, built
from tests.support.data import ROOT

ROPE = {"rope_type": "linear", "factor": 2.0, "rope_theta": 5.0}
CASES = {
    "llama": ("llama", {"rope_parameters": ROPE, "initializer_range": 0.5}, None),
    "tied": ("qwen2", {"tie_word_embeddings": True}, "bfloat16"),
    "gpt2": ("gpt2", {"n_positions": 9}, None),
    "mixtral": ("mixtral", EXPERTS, None),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"num_experts": 3, "moe_intermediate_size": 12}, None),
    "unknown": ("olmo2", {}, None),
}
CHECK = """
import sys, torch, transformers
assert transformers.__version__[0] == sys.argv[1]
for folder in sys.argv[2:]:
    ids, logits, dtype = torch.load(folder + ".pt")
    kind = transformers.AutoModelForCausalLM
    model, report = kind.from_pretrained(folder, dtype="auto", output_loading_info=True)
    assert not any(report.values()) and model.dtype == dtype, (folder, report, model.dtype)
    torch.testing.assert_close(model.float()(ids).logits, logits, rtol=1e-4, atol=1e-5)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "b"}], tokenize=False) == "b"
    assert tokenizer.encode("b") == [1] and model.generation_config.max_new_tokens == 7
"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Save each model beside its optimizer as a trainer does, and convert it."""
    home = tmp_path_factory.mktemp("hf")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(assets := home / "assets")
    transformers.GenerationConfig(max_new_tokens=7).save_pretrained(assets)
    for name, (model_type, keys, dtype) in CASES.items():
        torch.manual_seed(0)
        model, ids = built(model_type, **keys).eval(), torch.tensor([[3, 1, 4, 1, 5]])
        moments = {key: {"exp_avg": torch.ones_like(it)} for key, it in model.named_parameters()}
        state = {"model": model.state_dict(), "optimizer": {"state": moments}, "step": 3}
        dcp.save({"app": state}, checkpoint_id=(folder := home / f"{name}-in"), no_dist=True)
        model.config.save_pretrained(folder)
        convert(folder, home / name, hf=True, assets=assets, dtype=dtype, max_shard_size="8kB")
        for parameter in model.parameters():
            parameter.data = parameter.data.to(kind := getattr(torch, dtype or "float32")).float()
        torch.save((ids, model(ids).logits.detach(), kind), home / f"{name}.pt")
    return [str(home / name) for name in CASES]


def test_transformers_5_loads_them(folders, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", "5", *folders])
    exec(CHECK, {})


def test_transformers_4_loads_them(folders):
    environment = os.environ | {"PYTHONPATH": os.environ["TRANSFORMERS_4"]}
    command = [sys.executable, "-c", CHECK, "4", *folders]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("new", ["float16", "bfloat16", "float32", "float64"])
def test_casts_round_as_torch_does(tmp_path, new):
    torch.manual_seed(0)
    state = {}
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        anything = torch.randint(0, 256, (2**16,), dtype=torch.uint8).view(dtype)
        halfway = 1 + torch.arange(2**12, dtype=torch.float64) * 2**-11
        near = torch.cat([halfway, halfway + 2**-40, halfway - 2**-40]).to(dtype)
        fits = anything.to(getattr(torch, new)).isfinite() | anything.isinf()
        state[str(dtype)] = torch.cat([anything[fits], near])
    safetensors.torch.save_file(state, tmp_path / "in.safetensors")
    convert(tmp_path / "in.safetensors", tmp_path / "out", merge=True, dtype=new)
    expected = {name: tensor.to(getattr(torch, new)) for name, tensor in state.items()}
    found = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_the_table_of_float32_tensors_is_what_transformers_keeps():
    table = tomllib.loads((ROOT / "planner/model/float32.toml").read_text())
    theirs = kept_by_transformers.kept()
    for kind, entries in table.items():
        # A later transformers has more families. The table is made anew to take those in.
        shared = entries.keys() & theirs[kind].keys()
        assert len(shared) > len(entries) // 2
        assert {it: entries[it] for it in shared} == {it: theirs[kind][it] for it in shared}


def test_peft_loads_a_merged_adapter(tmp_path):
    torch.manual_seed(0)
    base, ids = built("llama").eval(), torch.tensor([[3, 1, 4, 1, 5]])
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    trained = peft.get_peft_model(copy.deepcopy(base), config)
    trained.save_pretrained(tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "out", merge=True)
    assert not torch.equal(base(ids).logits, trained(ids).logits)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "out")
    assert torch.equal(loaded(ids).logits, trained(ids).logits)
