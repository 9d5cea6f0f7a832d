"""Real models through `reshard convert`. This downloads, so .ci/checks/real-weights runs it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from tests.checkpoint.stores import read, read_ranks, reshard, same_bits

LLAMA, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
TOKENS = 11


def causal_attention(q, k, v, head_dim, rotate=lambda heads: heads):
    q, k, v = (a.reshape(TOKENS, -1, head_dim).swapaxes(0, 1) for a in (q, k, v))
    k, v = (np.repeat(a, len(q) // len(a), axis=0) for a in (rotate(k), v))
    scores = rotate(q) @ k.swapaxes(1, 2) / np.sqrt(head_dim)
    scores = np.where(np.tri(TOKENS, dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(TOKENS, -1)


def llama_block(ranks, config, x):
    """A decoder layer. Each rank works on its own weights, and a sum stands for the all-reduce."""
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    rates = config["rope_theta"] ** (-np.arange(0, head_dim, 2) / head_dim)
    angles = np.tile(np.outer(np.arange(TOKENS), rates), 2)

    def rotate(heads):
        low, high = np.split(heads, 2, axis=-1)
        return heads * np.cos(angles) + np.concatenate([-high, low], -1) * np.sin(angles)

    def norm(x, weight):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weight

    def attention(w, x):
        h = norm(x, w["input_layernorm.weight"])
        q, k, v = (h @ w[f"self_attn.{letter}_proj.weight"].T for letter in "qkv")
        return causal_attention(q, k, v, head_dim, rotate) @ w["self_attn.o_proj.weight"].T

    def mlp(w, x):
        h = norm(x, w["post_attention_layernorm.weight"])
        gate, up = h @ w["mlp.gate_proj.weight"].T, h @ w["mlp.up_proj.weight"].T
        return gate / (1 + np.exp(-gate)) * up @ w["mlp.down_proj.weight"].T

    for part in (attention, mlp):
        x = x + sum(part(w, x) for w in ranks)
    return x


def gpt2_block(ranks, config, x):
    def linear(w, name, norm, x):
        centred = x - x.mean(-1, keepdims=True)
        h = centred / np.sqrt(x.var(-1, keepdims=True) + config["layer_norm_epsilon"])
        h = h * w[f"{norm}.weight"] + w[f"{norm}.bias"]
        return h @ w[f"{name}.weight"] + w[f"{name}.bias"]

    def attention(w, x):
        q, k, v = np.split(linear(w, "attn.c_attn", "ln_1", x), 3, axis=-1)
        heads = causal_attention(q, k, v, config["n_embd"] // config["n_head"])
        return heads @ w["attn.c_proj.weight"]

    def mlp(w, x):
        h = linear(w, "mlp.c_fc", "ln_2", x)
        gelu = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        return gelu @ w["mlp.c_proj.weight"]

    for part, name in ((attention, "attn"), (mlp, "mlp")):
        x = x + sum(part(w, x) for w in ranks) + ranks[-1][f"{name}.c_proj.bias"]
    return x


def layer(tensors, prefix):
    return {
        name.removeprefix(prefix): array.astype(np.float64)
        for name, array in tensors.items()
        if name.startswith(prefix)
    }


@pytest.fixture
def scratch(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(
    ("model", "rules", "block", "prefix", "cut", "local"),
    [
        (LLAMA, "llama-tp", llama_block, "model.layers.1.", "self_attn.k_proj.weight", (64, 576)),
        (GPT2, "gpt2", gpt2_block, "transformer.h.1.", "attn.c_attn.weight", (768, 768)),
    ],
    ids=["SmolLM2", "distilgpt2"],
)
def test_real_weights(scratch, model, rules, block, prefix, cut, local):
    plain = Path(snapshot_download(model, allow_patterns=["model.safetensors", "config.json"]))
    tp3, pp2tp2, merged = (scratch / name for name in ("tp3", "pp2tp2", "merged"))
    assert reshard("convert", plain, tp3, "--to", f"{rules}:tp=3") == 0
    assert reshard("convert", tp3, pp2tp2, "--to", f"{rules}:pp=2,tp=2") == 0
    assert reshard("verify", pp2tp2) == 0
    assert reshard("convert", pp2tp2, merged, "--merge") == 0
    original = read(plain / "model.safetensors")
    assert same_bits(read(merged / "model.safetensors"), original)

    config = json.loads((plain / "config.json").read_text())
    whole = layer(original, prefix)
    x = np.random.default_rng(0).standard_normal((TOKENS, config.get("n_embd") or 576))
    expected = block([whole], config, x)
    for folder, count in ((tp3, 3), (pp2tp2, 2)):
        ranks = [w for held in read_ranks(folder).values() if (w := layer(held, prefix))]
        assert len(ranks) == count and (count == 2 or all(w[cut].shape == local for w in ranks))
        error = np.abs(block(ranks, config, x) - expected).max() / np.abs(expected).max()
        print(f"{model}, {folder.name}: a block from the shards is off by {error:.1e}")
        assert error < 1e-12
        # The comparison can fail: one weight in the wrong order gives another result.
        ranks[0][cut] = ranks[0][cut][::-1]
        assert not np.allclose(block(ranks, config, x), expected, rtol=1e-3)
