import codecs
import json
import random
import tomllib

import numpy as np
import pytest

from placements import PlacementError
from planner import PlanError
from planner.model import Rules, shard_state
from tests.support.data import ROOT

SAMPLE = ROOT / "tests/data/formats/rules-v1.toml"
SMOL = {"num_attention_heads": 9, "num_key_value_heads": 3, "num_hidden_layers": 4}


def rules_of(mesh, rule, **tables):
    return Rules({"mesh": mesh, "tensors": {"*": rule}, **tables})


def rows(rule, mesh, length):
    """The indices of a vector that each rank holds."""
    shards = shard_state({"w": np.arange(length)}, rules_of(mesh, rule))
    return [arrays["w"].tolist() for arrays in shards.values()]


def test_the_first_pattern_that_matches_wins_plain_or_wild():
    tensors = {"a.b": "S(0)", "a.*": "S(1)", "a.c": "R", "?": "R"}
    rules = Rules({"mesh": "x=2", "tensors": tensors})
    assert [str(rules.layout(n, (4, 4))) for n in ("a.b", "a.c", "z")] == ["S(0)", "S(1)", "R"]
    with pytest.raises(PlanError, match=r"no pattern in \[tensors\] matches 'A.b'"):
        rules.layout("A.b", (4, 4))


@pytest.mark.parametrize(
    ("rule", "ranks", "length", "expected"),
    [
        ({"heads": 3}, 2, 6, [[0, 1, 2, 3], [4, 5]]),
        ({"heads": 5}, 4, 5, [[0, 1], [2], [3], [4]]),
        ({"heads": 9, "kv_heads": 3}, 2, 9, [[0, 1, 2, 3, 4, 5], [6, 7, 8]]),
        ({"heads": 6, "kv_heads": 2}, 4, 6, [[0, 1], [2], [3, 4], [5]]),
        ({"kv_heads": 2}, 4, 4, [[0, 1], [0, 1], [2, 3], [2, 3]]),
        ({"kv_heads": 1}, 2, 2, [[0, 1], [0, 1]]),
        ({"kv_heads": 2, "parts": "kv"}, 4, 4, [[0, 2], [0, 2], [1, 3], [1, 3]]),
        ({"heads": 4, "kv_heads": 2, "parts": "qkv"}, 2, 8, [[0, 1, 4, 6], [2, 3, 5, 7]]),
        ({"heads": 3, "parts": "qkv"}, 2, 9, [[0, 1, 3, 4, 6, 7], [2, 5, 8]]),
        ({"parts": [1, 1]}, 2, 6, [[0, 1, 3, 4], [2, 5]]),
        ({"parts": [4, 2]}, 2, 6, [[0, 1, 4], [2, 3, 5]]),
        ({"block": 4}, 2, 10, [[0, 1, 2, 3, 4, 5, 6, 7], [8, 9]]),
        ({"block": 4}, 3, 5, [[0, 1, 2, 3], [4], []]),
        ({"block": 2, "parts": [1, 1]}, 2, 12, [[0, 1, 2, 3, 6, 7, 8, 9], [4, 5, 10, 11]]),
    ],
)
def test_cuts_fall_on_heads_blocks_and_parts(rule, ranks, length, expected):
    assert rows({"layout": "S(0)", **rule}, f"tp={ranks}", length) == expected


def test_heads_over_two_axes():
    both = {"layout": "S(0),S(0)", "kv_heads": 2}
    assert rows(both, "a=2,b=2", 4) == [[0, 1], [0, 1], [2, 3], [2, 3]]
    then_anywhere = {"layout": "[[tp, dp]]", "heads": 3, "axis": "tp"}
    assert rows(then_anywhere, "dp=2,tp=2", 6) == [[0, 1], [4], [2, 3], [5]]
    copied = {"layout": "[[tp, dp]]", "kv_heads": 1, "axis": "tp"}
    assert rows(copied, "dp=2,tp=2", 4) == [[0, 1], [0, 1], [2, 3], [2, 3]]
    fused = {"layout": "[[tp, dp]]", "parts": [2, 1], "axis": "tp"}
    assert rows(fused, "dp=2,tp=2", 12) == [[0, 1, 8], [4, 5, 10], [2, 3, 9], [6, 7, 11]]


def test_blocks_line_up_with_their_scales():
    tensors = {"w": {"layout": "S(0),S(1)", "block": 128}, "scale": "S(0),S(1)"}
    rules = Rules({"mesh": "x=3,y=2", "tensors": tensors})
    weight, scale = rules.layout("w", (576, 300)), rules.layout("scale", (5, 3))
    for rank in range(6):
        for [(start, stop)], [blocks] in zip(weight.owned(rank), scale.owned(rank)):
            assert (start / 128, -(-stop // 128)) == blocks


@pytest.mark.parametrize(
    ("stages", "expected"),
    [
        ({}, [0, 0, 0, 0, 1, 1, 1]),
        ({"layers": [2, 5]}, [0, 0, 1, 1, 1, 1, 1]),
        ({"layers": 7, "vpp": 2}, [0, 0, 1, 1, 0, 0, 1]),
        ({"segments": [1, 3, 2, 1]}, [0, 1, 1, 1, 0, 0, 1]),
        ({"pattern": "net.2.b{layer}.*"}, [0, 0, 0, 0, 1, 1, 1]),
    ],
)
def test_a_layer_lives_on_its_stage(stages, expected):
    rules = rules_of("tp=2,pp=2@7,5,3,1", "S(0)", stages={"axis": "pp", **stages})
    layouts = rules.layouts(
        {f"net.2.b{i}.w" if "pattern" in stages else f"h.{i}.w": ((4,), "f32") for i in range(7)}
    )
    assert [lay.mesh.process_ids for lay in layouts.values()] == [
        [(7, 3), (5, 1)][s] for s in expected
    ]


def test_part_of_a_model_does_not_show_how_many_layers_there_are():
    rules = rules_of("pp=2", "R", stages={"axis": "pp"})
    for ask in (lambda: rules.layout("h.0.w", ()), lambda: rules.layouts({"h.3.w": ((), "f32")})):
        with pytest.raises(PlanError, match="number of layers is not known"):
            ask()


def attention(x, q, k, v, out, width):
    """Grouped-query attention with [out, in] weights, for however many heads they have."""
    q, k, v = ((x @ w.T).reshape(len(x), -1, width).transpose(1, 0, 2) for w in (q, k, v))
    k, v = (np.repeat(a, len(q) // len(a), axis=0) for a in (k, v))
    scores = np.exp(q @ k.transpose(0, 2, 1) / 50)
    mixed = scores / scores.sum(-1, keepdims=True) @ v
    return mixed.transpose(1, 0, 2).reshape(len(x), -1) @ out.T


def weights(shapes):
    rng = np.random.default_rng(0)
    return rng.normal(size=(5, 18)), {name: rng.normal(size=s) for name, s in shapes.items()}


@pytest.mark.parametrize("tp", [1, 2, 3, 6, 9])
def test_a_llama_block_adds_up_over_its_shards(tp):
    shapes = {"q": (18, 18), "k": (6, 18), "v": (6, 18), "o": (18, 18)}
    shapes |= {"gate_up": (28, 18), "down": (18, 14)}
    x, state = weights({f"model.layers.0.m.{n}_proj.weight": s for n, s in shapes.items()})

    def block(arrays):
        *heads, gate_up, down = arrays.values()
        gate, up = np.split(x @ gate_up.T, 2, axis=1)
        return attention(x, *heads, 2) + np.tanh(gate) * up @ down.T

    shards = shard_state(state, Rules.load(f"llama-tp:tp={tp}", config=SMOL))
    np.testing.assert_allclose(sum(map(block, shards.values())), block(state))


@pytest.mark.parametrize("tp", [2, 3, 4])
def test_a_gpt2_block_adds_up_over_its_shards(tp):
    shapes = {"attn.c_attn": (18, 54), "attn.c_proj": (18, 18)}
    shapes |= {"mlp.c_fc": (18, 30), "mlp.c_proj": (30, 18)}
    x, state = weights({f"h.0.{name}.weight": shape for name, shape in shapes.items()})

    def block(arrays):
        qkv, out, up, down = arrays.values()
        return attention(x, *np.split(qkv.T, 3), out.T, 3) + np.tanh(x @ up) @ down

    shards = shard_state(state, Rules.load(f"gpt2:tp={tp},heads=6"))
    np.testing.assert_allclose(sum(map(block, shards.values())), block(state))


@pytest.mark.parametrize("name", ["llama-tp:pp=2,tp=2", "llama-fsdp:pp=2,dp=2"])
def test_shipped_rules_put_each_end_on_its_stage_and_tied_embeddings_on_both(name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMOL | {"tie_word_embeddings": True}))
    tied, untied = (
        Rules.load(name, config=tmp_path / "m.safetensors"),
        Rules.load(name, config=SMOL),
    )
    expected = {
        "model.embed_tokens.weight": (0, 1),
        "model.layers.1.input_layernorm.weight": (0, 1),
        "model.layers.2.mlp.up_proj.weight": (2, 3),
        "model.norm.weight": (2, 3),
        "lm_head.weight": (2, 3),
    }
    assert {n: untied.layout(n, (8, 8)).mesh.process_ids for n in expected} == expected
    embedding = tied.layout("model.embed_tokens.weight", (8, 8))
    assert [embedding.owned(rank)[0] for rank in range(4)] == [((0, 4),), ((4, 8),)] * 2


def test_ranks_follow_the_order_in_which_the_sizes_are_given():
    assert Rules.load("gpt2:pp=2,tp=3").mesh.groups("tp") == ((0, 1, 2), (3, 4, 5))
    assert Rules.load("gpt2:tp=3,pp=2@10-15").mesh.groups("tp") == ((10, 12, 14), (11, 13, 15))


def shouted(text):
    for word in (
        "mesh",
        "[tensors]",
        "[stages]",
        "layout",
        "kv_heads =",
        '"first"',
        '"pp"',
        'qkv"',
    ):
        text = text.replace(word, word.upper())
    return text.replace("S(", "s( ").replace(" = ", "\t=  ")


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode(),
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("= 1", '= "1"').replace(" = ", " =\xa0").encode(),
        lambda text: shouted(text).encode(),
        lambda text: json.dumps(tomllib.loads(text)).encode(),
    ],
)
def test_the_stored_sample_reads_the_same_however_it_is_saved(saved, tmp_path):
    (tmp_path / "rules").write_bytes(saved(SAMPLE.read_text()))
    rules = Rules.load(tmp_path / "rules")
    fused = rules.layout("layers.2.qkv.weight", (20, 4))
    assert fused.mesh.process_ids == (6, 7)
    assert fused.owned(7)[0] == ((6, 12), (14, 16), (18, 20))
    assert rules.layout("embed.weight", (8, 4)).mesh.process_ids == (4, 5, 6, 7)
    assert rules.layout("layers.0.down.weight", (4, 10)).local_shape(5) == (4, 2)


def test_the_stored_sample_of_a_flat_buffer_opens():
    state = {"model.embed_tokens.weight": np.arange(576.0).reshape(24, 24)}
    shards = shard_state(state, Rules.load(SAMPLE.with_name("rules-v1-flat.toml")))
    assert shards[4]["flat"].tolist() == [*range(4 * 116, 576), 0, 0, 0, 0]


def test_the_stored_sample_of_stored_forms_opens():
    """Every tensor is filled with the number of its layer. Rank 4 has layers 2 and 3."""
    names = [f"self_attn.{part}_proj" for part in "qkv"]
    names += [f"mlp.experts.{e}.{part}_proj" for e in range(4) for part in ("gate", "up")]
    state = {"model.embed_tokens.weight": np.ones((24, 8))} | {
        f"model.layers.{layer}.{name}.weight": np.full((12, 8), float(layer))
        for layer in range(4)
        for name in names
    }
    held = shard_state(state, Rules.load(SAMPLE.with_name("rules-v1-stored.toml")))
    assert held[0]["model.embed_tokens.weight"].dtype.name == "bfloat16"
    assert held[4]["h.1.qkv.weight"].tolist() == [[3] * 8] * 18
    assert held[4]["model.layers.w13"].shape == (2, 2, 8, 12)


@pytest.mark.parametrize(
    ("mesh", "rule", "reason"),
    [
        ("x=2", "S(2)", r"\[tensors\] '\*', for tensor 'h.9.w': .*3 dims"),
        ("x=2", 7, r"\[tensors\] '\*': a layout is text"),
        ("x=2", {"weight": "R"}, "a pattern with dots needs quotes"),
        ("x=2", {"layout": "R", "head": 2}, "unknown key 'head'"),
        ("x=2", {"layout": "S(0)", "heads": "n"}, r"heads must be a number or a name from \[sizes"),
        ("x=2", {"layout": "S(0)", "heads": 5}, "24 is not 5 equal heads"),
        ("x=2", {"layout": "R", "heads": 2}, "cuts 0 dims"),
        ("x=2,y=2", {"layout": "S(0),S(1)", "heads": 2}, "name the axis"),
        ("x=4", {"layout": "S(0)", "heads": 2}, "2 heads cannot be shared among 4 ranks"),
        ("x=4", {"layout": "S(0)", "kv_heads": 3}, "or a multiple of 3"),
        ("x=4", {"layout": "S(0)", "heads": 8, "kv_heads": 2, "parts": "qkv"}, "store q apart"),
        ("x=2", {"layout": "S(0)", "parts": [3, 2]}, r"parts in the ratio \[3, 2\]"),
        ("x=2", {"layout": "R", "stage": 0}, r"need a \[stages\] table"),
        ("x=two", "R", "^mesh: "),
    ],
)
def test_errors_name_the_key(mesh, rule, reason):
    with pytest.raises(PlanError, match=reason):
        rules_of(mesh, rule).layout("h.9.w", (24, 4))


@pytest.mark.parametrize(
    ("name", "tensor", "reason"),
    [
        ("llama:tp=2", "", "shipped rules are auto, gpt2, llama-fsdp, llama-tp"),
        ("llama-tp:ep=2", "", "no size 'ep'; theirs are pp, dp, tp, heads"),
        ("llama-tp:tp=2", "layers.0.a.k_proj.weight", "add kv_heads=N"),
        ("llama-tp:tp=\x1e2,heads=\x1e1", "layers.0.a.q_proj.weight", "add kv_heads=N"),
        ("llama-tp:pp=2,layers=4", "layers.4.a.up_proj.weight", "layers 0 to 3, and no layer 4"),
        ("llama-tp:pp=2,layers=3,vpp=2", "layers.0.a.up_proj.weight", "stage 1 has 1 layer"),
        ("llama-tp:pp=2,layers=4", "a.up_proj.weight", "give the rule a stage"),
        ("llama-tp:tp=2@0-2", "", "needs 2 ranks"),
    ],
)
def test_errors_of_shipped_rules_say_what_to_do(name, tensor, reason):
    with pytest.raises(PlanError, match=reason):
        Rules.load(name).layout(tensor, (8, 8))


def damaged(value, rng):
    odd = [0, -1, 3, 10**30, 2.5, True, None, "", "qkv", "pp", "last", "²", [], [0], [[1]], {}]
    if rng.random() < 0.04:
        return rng.choice(odd)
    if isinstance(value, dict):
        return {k: damaged(v, rng) for k, v in value.items() if rng.random() > 0.03}
    return [damaged(v, rng) for v in value] if isinstance(value, list) else value


def test_only_our_own_errors_come_out_of_damaged_rules(count=300):
    document = tomllib.loads(SAMPLE.read_text())
    model = {
        "embed.weight": (8, 4),
        "layers.0.qkv.weight": (20, 4),
        "layers.1.down.weight": (4, 10),
    }
    refused = 0
    for seed in range(count):
        try:
            Rules(damaged(document, random.Random(seed))).layouts(
                {n: (s, "f32") for n, s in model.items()}
            )
        except (PlanError, PlacementError):
            refused += 1
    assert count // 4 < refused < count
