"""Packed weights under tensor parallelism: dequantise each rank's shards, and multiply them."""

import json

import numpy as np
import pytest

from planner import PlanError
from planner.checkpoint import convert
from planner.model import Rules, shard_state
from tests.checkpoint.stores import read, read_ranks, reshard, same_bits, write
from tests.support.packing import CONFIG, LAYER, LINEAR, Scheme

AWQ, GPTQ, W4A16 = Scheme("awq"), Scheme("gptq"), Scheme("compressed-tensors")
SCHEMES = [AWQ, GPTQ, W4A16, AWQ._replace(group=-1), W4A16._replace(bits=8, group=-1)]
SCHEMES += [GPTQ._replace(bits=bits) for bits in (2, 3, 8)]
SCHEMES += [it._replace(scattered=True, group=128) for it in (GPTQ, W4A16)]
UP, DOWN = f"{LAYER}mlp.up_proj", f"{LAYER}mlp.down_proj"
MLP = {"*.up_proj.weight": "S(0)", "*.down_proj.weight": "S(1)", "*": "R"}


def saved(folder, model, config):
    write(folder / "model.safetensors", model)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def own_rules(tensors, config, mesh="tp=2", **more):
    return Rules({"mesh": mesh, "tensors": tensors} | more, config=config)


def check_product(scheme, model, ranks, first, second):
    """The ranks' products of two modules must add up to that of the whole."""

    def product(tensors):
        return scheme.dequantised(tensors, second) @ (scheme.dequantised(tensors, first) @ x)

    x = np.random.default_rng(0).integers(1, 8, 128)
    assert np.array_equal(sum(map(product, ranks.values())), product(model))


def check_layer(scheme, model, ranks):
    check_product(scheme, model, ranks, UP, DOWN)
    check_product(scheme, model, ranks, f"{LAYER}mlp.gate_proj", DOWN)
    check_product(scheme, model, ranks, f"{LAYER}self_attn.q_proj", f"{LAYER}self_attn.o_proj")
    for module in (f"{LAYER}self_attn.k_proj", f"{LAYER}self_attn.v_proj"):
        heads = np.split(scheme.dequantised(model, module), 2)
        for rank, held in ranks.items():
            assert np.array_equal(scheme.dequantised(held, module), heads[2 * rank // len(ranks)])


@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda it: "-".join(map(str, it)))
def test_the_ranks_compute_what_the_whole_model_does(scheme):
    model = scheme.model()
    for rules in ("llama-tp:tp=2", "auto:tp=4"):  # on 4 ranks, KV heads are replicated
        check_layer(scheme, model, shard_state(model, Rules.load(rules, config=scheme.config())))


@pytest.mark.parametrize(("scheme", "rules"), [(AWQ, "llama-tp"), (W4A16, "auto")])
def test_a_checkpoint_is_cut_and_merged(tmp_path, fails, scheme, rules):
    folder, out = saved(tmp_path / "in", model := scheme.model(), scheme.config()), tmp_path / "out"
    assert reshard("convert", folder, out, "--to", f"{rules}:tp=2") == 0
    check_layer(scheme, model, ranks := read_ranks(out))
    if scheme is W4A16:
        assert [it[f"{UP}.weight_shape"].tolist() for it in ranks.values()] == [[256, 128]] * 2
    convert(out, tmp_path / "back", merge=True)
    assert same_bits(read(tmp_path / "back/model.safetensors"), model)
    (out / "manifest.json").unlink()
    for source, status in ((f"{rules}:tp=2", 2), ("vllm:tp=2", 1)):
        fails(status, ["is packed", "manifest.json"], "verify", out, "--from", source)


def test_a_users_rules_for_weights_come_before_the_catch_all():
    ranks = shard_state(model := AWQ.model(), own_rules(MLP, AWQ.config()))
    check_product(AWQ, model, ranks, UP, DOWN)
    assert ranks[1][f"{LAYER}mlp.gate_proj.qweight"].shape == (128, 32)
    with pytest.raises(PlanError, match="nearly matches"):
        own_rules({"*.up_porj.weight": "S(0)", "*": "R"}, AWQ.config()).layouts(model)
    with pytest.raises(PlanError, match=r"up_proj.scales' must be S\(1\).*remove that rule"):
        own_rules({"*.up_proj.scales": "S(0)"} | MLP, AWQ.config()).layouts(model)
    with pytest.raises(PlanError, match="is packed"):
        own_rules(MLP, AWQ.config()).layout(f"{UP}.qweight", (128, 32), "int32")


def test_a_fused_weight_is_cut_part_by_part():
    model, fused = GPTQ.model({"mlp.gate_up_proj": (512, 128)}), f"{LAYER}mlp.gate_up_proj"
    held = shard_state(model, Rules.load("llama-tp:tp=2", config=GPTQ.config()), rank=1)
    quarters = np.split(GPTQ.dequantised(model, fused), 4)
    assert np.array_equal(GPTQ.dequantised(held, fused), np.concatenate(quarters[1::2]))


def test_a_cut_inside_a_pack_or_a_group_is_refused_and_whole_groups_may_be_uneven():
    model = GPTQ.model({"mlp.up_proj": (144, 128), "mlp.down_proj": (128, 144)})  # 4.5 groups
    with pytest.raises(PlanError, match=r"down_proj.*input features are cut at 72.*multiple of 32"):
        own_rules(MLP, GPTQ.config()).layouts(model)
    with pytest.raises(PlanError, match=r"up_proj.*output features are cut at 36.*multiple of 8"):
        own_rules(MLP, GPTQ.config(), "tp=4").layouts(model)
    in_blocks = {k: {"layout": it, "block": 32} if it != "R" else it for k, it in MLP.items()}
    check_product(GPTQ, model, shard_state(model, own_rules(in_blocks, GPTQ.config())), UP, DOWN)


def test_modules_may_have_their_own_bits_and_groups():
    wide = Scheme("gptq", 8, 64)
    model = GPTQ.model() | wide.model({"mlp.down_proj": LINEAR["mlp.down_proj"]})
    config = GPTQ.config(dynamic={"+:.*down_proj": {"bits": 8, "group_size": 64}})
    held = shard_state(model, own_rules(MLP, config), rank=1)
    assert np.array_equal(wide.dequantised(held, DOWN), wide.dequantised(model, DOWN)[:, 128:])


def test_four_bit_floats_are_two_to_a_byte_and_keep_their_global_scale():
    shapes = {"weight_packed": (8, 32), "weight_scale": (8, 4), "weight_global_scale": (1,)}
    model = {f"{DOWN}.{name}": (shape, "uint8") for name, shape in shapes.items()}
    config = W4A16._replace(group=16).config(format="nvfp4-pack-quantized")
    layouts = own_rules(MLP, config).layouts(model)
    assert [it.local_shape(1) for it in layouts.values()] == [(8, 16), (8, 2), (1,)]


def test_packed_experts_are_dealt_and_cut():
    experts = [f"mlp.experts.{n}.{name}" for n in range(2) for name in ("up_proj", "down_proj")]
    model = W4A16.model(dict.fromkeys(experts, (128, 128)))
    config = W4A16.config() | {"model_type": "qwen3_moe", "num_experts": 2}
    ranks = shard_state(model, Rules.load("auto:tp=4,ep=2", config=config))
    assert not any(".experts.1." in name for name in ranks[1])
    check_product(W4A16, model, {r: ranks[r] for r in (2, 3)}, *[LAYER + it for it in experts[2:]])


def renamed(model, old, new):
    return {name.replace(old, new): array for name, array in model.items()}


@pytest.mark.parametrize(
    ("model", "config"),
    [
        (AWQ.model, CONFIG),
        (AWQ.model, GPTQ.config()),
        (AWQ.model, AWQ.config(version="gemv")),
        (AWQ.model, AWQ.config(group_size=64)),
        (AWQ.model, AWQ.config() | {"model_type": "gpt2"}),  # whose weights are [in, out]
        (GPTQ.model, GPTQ.config(checkpoint_format="marlin")),
        (W4A16.model, W4A16.config(format="marlin-24")),
        (lambda: renamed(AWQ.model(), "qzeros", "outliers"), AWQ.config()),
        (lambda: renamed(AWQ.model(), "qweight", "trellis"), CONFIG),
        (lambda: AWQ.model() | {f"{UP}.weight": np.ones((256, 128))}, AWQ.config()),
    ],
)
def test_an_unknown_packing_is_only_kept_whole(model, config):
    model = model()
    with pytest.raises(PlanError, match=r"up_proj.*how that is packed is not known"):
        own_rules(MLP, config).layouts(model)
    assert same_bits(shard_state(model, own_rules(MLP, config, "tp=1"), rank=0), model)


def test_a_pattern_for_both_orders_of_dims_is_refused_and_either_remedy_works():
    model = AWQ.model()
    with pytest.raises(PlanError, match=r"end the pattern with \.weight or \.qweight"):
        own_rules({"*.up_proj.*": "S(0)", "*": "R"}, AWQ.config()).layouts(model)
    as_stored = {"*.up_proj.qweight": "S(1)", "*.down_proj.qweight": "S(0)", "*": "R"}
    check_product(AWQ, model, shard_state(model, own_rules(as_stored, None)), UP, DOWN)


def test_fsdp_cuts_packed_weights_as_they_are_stored():
    held = shard_state(model := AWQ.model(), Rules.load("llama-fsdp:dp=2"), rank=1)
    assert same_bits(held, {name: np.split(it, 2)[1] for name, it in model.items()})


def test_stored_forms_may_only_rename_a_packed_module():
    model, config = AWQ.model(), AWQ.config()
    for rules in ("vllm:tp=2", "megatron:tp=2"):
        with pytest.raises(PlanError, match=r"qweight' is packed.*such as auto"):
            shard_state(model, Rules.load(rules, config=config))
    ranks = shard_state(model, own_rules(MLP, config, stored={"h.*": f"{LAYER}*"}))
    check_product(
        AWQ, model, {r: renamed(it, "h.mlp", f"{LAYER}mlp") for r, it in ranks.items()}, UP, DOWN
    )


@pytest.mark.parametrize("model_type", ["phi3", "glm", "glm4", "llama4_text"])
def test_vllm_refuses_a_family_that_it_was_not_compared_on(model_type):
    with pytest.raises(PlanError, match=f"known to fit only.*'{model_type}' model"):
        Rules.load("vllm:tp=2", config=CONFIG | {"model_type": model_type, "architectures": None})
