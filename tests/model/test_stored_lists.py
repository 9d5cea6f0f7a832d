"""`reshard model` from megatron to vllm, on a tiny DeepSeek-V3 whose arrays are made by hand here.

No recording backs these two functions. They follow the sources: deepseek_v2.py in vLLM, and the
local layer spec, multi_latent_attention.py and shared_experts.py in megatron-core 0.16.1.
"""

import json

import numpy as np
import pytest

from planner.cli import run
from tests.model.test_auto import DEEPSEEK, random_state
from tests.support.data import ROOT

CONFIG = DEEPSEEK | {"num_key_value_heads": 4, "q_lora_rank": 6, "kv_lora_rank": 4}
CONFIG |= {"qk_nope_head_dim": 2, "qk_rope_head_dim": 2, "v_head_dim": 3, "vocab_size": 70}
STATE = {
    name: it + np.arange(it.size, dtype="f4").reshape(it.shape)
    for name, it in random_state(CONFIG).items()
}


def cut(name, t, dim=0):
    return np.split(STATE[f"{name}.weight"], 2, dim)[t]


def gate_up(mlp, t):
    return np.concatenate([cut(f"{mlp}.gate_proj", t), cut(f"{mlp}.up_proj", t)])


def vocabulary(name, t, rows):
    return np.split(np.pad(STATE[name], [(0, rows - 70), (0, 0)]), 2)[t]


def megatron_rank(stage, e, t):
    """pp=2,ep=2,tp=2,vocab_divisor=4. The first stage has the dense layer."""
    layer = f"model.layers.{stage}"
    attn, mlp = f"{layer}.self_attn", f"{layer}.mlp"
    own = {
        "input_layernorm.weight": STATE[f"{layer}.input_layernorm.weight"],
        "pre_mlp_layernorm.weight": STATE[f"{layer}.post_attention_layernorm.weight"],
        "self_attention.q_layernorm.weight": STATE[f"{attn}.q_a_layernorm.weight"],
        "self_attention.kv_layernorm.weight": STATE[f"{attn}.kv_a_layernorm.weight"],
        "self_attention.linear_q_down_proj.weight": cut(f"{attn}.q_a_proj", t),
        "self_attention.linear_q_up_proj.weight": cut(f"{attn}.q_b_proj", t),
        "self_attention.linear_kv_down_proj.weight": cut(f"{attn}.kv_a_proj_with_mqa", t),
        "self_attention.linear_kv_up_proj.weight": cut(f"{attn}.kv_b_proj", t),
        "self_attention.linear_proj.weight": cut(f"{attn}.o_proj", t, 1),
    }
    if stage:
        mlps = {f"mlp.experts.local_experts.{j}": f"{mlp}.experts.{2 * e + j}" for j in (0, 1)}
        mlps["mlp.shared_experts"] = f"{mlp}.shared_experts"
        own["mlp.router.weight"] = STATE[f"{mlp}.gate.weight"]
        own["mlp.router.expert_bias"] = STATE[f"{mlp}.gate.e_score_correction_bias"]
        ends = {"decoder.final_layernorm.weight": STATE["model.norm.weight"]}
        ends["output_layer.weight"] = vocabulary("lm_head.weight", t, 72)
    else:
        mlps = {"mlp": mlp}
        ends = {"embedding.word_embeddings.weight": vocabulary("model.embed_tokens.weight", t, 72)}
    for stored, logical in mlps.items():
        own[f"{stored}.linear_fc1.weight"] = gate_up(logical, t)
        own[f"{stored}.linear_fc2.weight"] = cut(f"{logical}.down_proj", t, 1)
    return ends | {f"decoder.layers.0.{name}": array for name, array in own.items()}


def vllm_rank(t):
    """tp=2."""
    own = {name: it for name, it in STATE.items() if "norm" in name or ".gate." in name}
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        own[name] = vocabulary(name, t, 128)
    for attn in ("model.layers.0.self_attn", "model.layers.1.self_attn"):
        latents = [STATE[f"{attn}.{it}.weight"] for it in ("q_a_proj", "kv_a_proj_with_mqa")]
        own[f"{attn}.fused_qkv_a_proj.weight"] = np.concatenate(latents)
        for name, dim in (("q_b_proj", 0), ("kv_b_proj", 0), ("o_proj", 1)):
            own[f"{attn}.{name}.weight"] = cut(f"{attn}.{name}", t, dim)
    for mlp in ("model.layers.0.mlp", "model.layers.1.mlp.shared_experts"):
        own[f"{mlp}.gate_up_proj.weight"] = gate_up(mlp, t)
        own[f"{mlp}.down_proj.weight"] = cut(f"{mlp}.down_proj", t, 1)
    stack = "model.layers.1.mlp.experts"
    experts = [f"{stack}.{n}" for n in range(4)]
    own[f"{stack}.routed_experts.w13_weight"] = np.stack([gate_up(it, t) for it in experts])
    own[f"{stack}.routed_experts.w2_weight"] = np.stack(
        [cut(f"{it}.down_proj", t, 1) for it in experts]
    )
    return own


def elements(places, arrays):
    """Yield each element of some places, in the tensor's row-major order, as (array, index)."""
    found = {}
    for place in places:
        starts = [start for start, _ in place["box"]]
        for index in np.ndindex(*[stop - start for start, stop in place["box"]]):
            at = place["offset"] + int(np.dot(index, place["strides"]))
            found[tuple(np.add(starts, index))] = arrays[place["array"]].reshape(-1), at
    return [found[index] for index in sorted(found)]


def follow(files, sources):
    """Be another transport: follow lists of version 2, as docs/reference/formats.md says to."""
    held = {}
    for rank, file in files.items():
        source = {n: np.ascontiguousarray(it) for n, it in sources.get(rank, {}).items()}
        assert {n: tuple(it["shape"]) for n, it in file["source_arrays"].items()} == {
            n: it.shape for n, it in source.items()
        }
        target = {
            name: np.full(it["shape"], 0 if it["padded"] else np.nan, it["dtype"])
            for name, it in file["target_arrays"].items()
        }
        held[rank] = {"source": source, "target": target}
        for kept in file["keep"]:
            pairs = zip(elements(kept["source"], source), elements(kept["target"], target))
            for (old, read), (new, written) in pairs:
                new[written] = old[read]
    for number in range(files[0]["rounds"]):
        wire = {}
        now = [(r, m) for r, f in files.items() for m in f["messages"] if m["round"] == number]
        for rank, message in sorted(now, key=lambda pair: pair[1]["action"] != "send"):
            arrays = held[rank][message["shard"]]
            places = [it for p in message["pieces"] for it in elements(p["places"], arrays)]
            assert 4 * len(places) == message["bytes"]
            if message["action"] == "send":
                wire[rank, message["peer"]] = [array[at] for array, at in places]
            else:
                for (array, at), value in zip(places, wire[message["peer"], rank], strict=True):
                    array[at] = value
    return {rank: both["target"] for rank, both in held.items() if both["target"]}


@pytest.mark.parametrize("backwards", [False, True])
def test_the_lists_turn_one_systems_arrays_into_the_others(tmp_path, capsys, backwards):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    trainer = {rank: megatron_rank(*at) for rank, at in enumerate(np.ndindex(2, 2, 2))}
    engine = {rank: vllm_rank(rank % 2) for rank in range(6, 10)}
    sides = [("megatron:pp=2,ep=2,tp=2,vocab_divisor=4", trainer)]
    sides.insert(not backwards, ("vllm:replicas=2,tp=2@6-9", engine))
    (src, before), (dst, after) = sides
    line = ["--src", src, "--dst", dst, "--lists", str(tmp_path / "lists"), "--max-scratch", "2KiB"]
    assert run(["model", str(tmp_path / "config.json"), *line, "--format", "json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["stored_forms"] == {"src": True, "dst": True}
    for key, arrays in (("source_bytes", before), ("target_bytes", after)):
        assert [it[key] for it in report["ranks"]] == [
            sum(array.nbytes for array in arrays.get(rank, {}).values()) for rank in range(10)
        ]
    files = [json.loads(path.read_text()) for path in (tmp_path / "lists").iterdir()]
    assert {file["version"] for file in files} == {2}
    np.testing.assert_equal(follow({file["rank"]: file for file in files}, before), after)


def test_the_stored_sample_still_runs():
    """Ranks 0 and 1 hold half of a and of b, fused. Rank 2 gets b, and a transposed."""
    paths = (ROOT / "tests/data/formats/lists-v2").iterdir()
    files = {file["rank"]: file for file in (json.loads(path.read_text()) for path in paths)}
    a, b = np.split(np.arange(18, dtype="f4").reshape(6, 3), [4])
    fused = {r: {"ab": np.concatenate([a[2 * r : 2 * r + 2], b[r : r + 1]])} for r in (0, 1)}
    np.testing.assert_equal(follow(files, fused), {2: {"a": a.T, "b": b}})
