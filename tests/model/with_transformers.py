"""`auto`, tp_plans and shapes from a config, against models that transformers builds and runs.

.ci/checks/families runs this file. It needs torch and transformers, and skips nothing.
"""

import copy
import math
import re

import pytest
import torch
import transformers
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers.distributed.tensor_parallel import apply_tensor_parallelism
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

from planner.model import Rules, shard_state
from planner.model.from_config import config_specs
from tests.checkpoint import stores
from tests.checkpoint.with_frameworks import CASES, EXPERTS, LATENT, SIZES, built

ROUTING = {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "qk_nope_head_dim": 4}
BLOCK = re.compile(r".*\.[0-9]+\.(self_attn|attn|mlp|mlp\.experts|mlp\.shared_experts)")
VISION = {"hidden_size": 12, "num_attention_heads": 3, "num_hidden_layers": 2}
VISION |= {"intermediate_size": 8, "image_size": 8, "patch_size": 4}


def randomised(model_type, keys):
    torch.manual_seed(0)
    keys = keys | (ROUTING if model_type == "deepseek_v3" else {})
    model = built(model_type, **keys).eval().requires_grad_(False)
    model.config._experts_implementation = "eager"  # the grouped kernel needs aligned sizes
    for parameter in model.parameters():
        parameter.normal_(0, 0.3)  # biases start at zero, which would hide a wrong cut
    return model


def saved(model, folder):
    model.save_pretrained(folder)
    return stores.read(folder / "model.safetensors")


def blocks_called(model):
    """Run the model, and return each attention and MLP with its inputs and its output."""
    calls, hooks = {}, []
    for name, module in model.named_modules():
        if BLOCK.fullmatch(name) and not hasattr(module, "experts"):

            def record(module, args, kwargs, output, name=name):
                calls[name] = module, args, kwargs, first(output)

            hooks.append(module.register_forward_hook(record, with_kwargs=True))
    model(torch.arange(1, 8)[None], use_cache=False)
    for hook in hooks:
        hook.remove()
    return calls


def first(output):
    return output[0] if isinstance(output, tuple) else output


def on_one_rank(module, name, shards, adds_bias, tp):
    """Return a copy of a module that has only one rank's shards, as an engine would build it."""
    local = copy.deepcopy(module)
    for key, parameter in local.named_parameters():
        parameter.data = torch.tensor(shards[f"{name}.{key}"])
        if not adds_bias and re.search(r"(o|down|c)_proj\.bias", key):
            parameter.zero_()
    for inner in local.modules():
        if isinstance(inner, transformers.Conv1D):
            inner.nf = inner.weight.shape[1]
    if hasattr(local, "c_attn"):
        local.split_size //= tp
    elif hasattr(local, "qkv_proj"):
        local.config.num_attention_heads //= tp
        local.num_key_value_heads //= tp
    elif hasattr(local, "kv_b_proj"):
        local.num_heads //= tp
    elif hasattr(local, "k_proj"):
        local.num_key_value_groups = len(local.q_proj.weight) // len(local.k_proj.weight)
    return local


def experts_on_one_rank(module, name, shards):
    """Return a copy of the stacked experts, in which those of other ranks are zero."""
    mixtral = f"{name.replace('.mlp.', '.block_sparse_moe.')}.{{}}.w{{}}.weight"
    held = {}
    for expert in range(module.num_experts):
        usual = [f"{name}.{expert}.{it}_proj.weight" for it in ("gate", "up", "down")]
        for keys in (usual, [mixtral.format(expert, n) for n in (1, 3, 2)]):
            if keys[0] in shards:
                gate, up, down = (torch.tensor(shards[key]) for key in keys)
                held[expert] = torch.cat([gate, up]), down
    local, zeros = copy.deepcopy(module), [0 * it for it in next(iter(held.values()))]
    pairs = [held.get(expert, zeros) for expert in range(module.num_experts)]
    local.gate_up_proj.data, local.down_proj.data = map(torch.stack, zip(*pairs))
    return local, len(held)


@pytest.mark.parametrize(("model_type", "keys"), CASES)
def test_every_block_is_computed_from_the_shards_of_auto(tmp_path, model_type, keys):
    model = randomised(model_type, keys)
    whole, calls = saved(model, tmp_path), blocks_called(model)
    assert {name: it[0] for name, it in config_specs(tmp_path).items()} == {
        name: array.shape for name, array in whole.items()
    }
    assert len(calls) >= 6
    has_experts = any(name.endswith(".experts") for name in calls)
    # Four ranks are more than the two KV heads, which a fused QKV cannot express.
    degrees = [(2, 2, 1), *[(1, 4, 1)] * (model_type != "phi3")]
    for dp, tp, ep in degrees + [(2, 2, 2), (1, 2, 2)] * has_experts:
        rules = Rules.load(f"auto:pp=2,dp={dp},tp={tp},ep={ep}", config=tmp_path)
        ranks = shard_state(whole, rules)
        for name, (module, args, kwargs, expected) in calls.items():
            start = dp * tp * (".2." in name)  # the stages have two layers and one
            if name.endswith(".experts"):
                found = [
                    experts_on_one_rank(module, name, ranks[start + r]) for r in range(dp * tp)
                ]
                assert max(count for _, count in found) == -(-module.num_experts // ep)
                parts = [local for local, _ in found]
                copies = dp * tp // ep // math.gcd(tp, dp * tp // ep)
            else:
                seats = range(start, start + dp * tp)
                parts = [on_one_rank(module, name, ranks[r], r % tp == 0, tp) for r in seats]
                copies = dp
            total = sum(first(part(*args, **kwargs)) for part in parts) / copies
            torch.testing.assert_close(total, expected, rtol=1e-4, atol=1e-4, msg=name)


@pytest.mark.parametrize("head", [{}, {"vision_use_head": False}])
def test_gemma_3_with_its_vision_tower(tmp_path, head):
    config = transformers.Gemma3Config(
        text_config=SIZES, vision_config=VISION | head, mm_tokens_per_image=4
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    whole = saved(model, tmp_path)
    # The published files have "vision_model." in the tower's names. A new model is saved without.
    assert {n.replace("vision_model.", ""): it for n, it in config_specs(tmp_path).items()} == {
        n.replace("vision_model.", ""): (it.shape, it.dtype) for n, it in whole.items()
    }
    for state in (whole, {name: it.numpy() for name, it in model.state_dict().items()}):
        ranks = shard_state(state, Rules.load("auto:pp=2,tp=2", config=config))
        tower = {name: it for name, it in state.items() if re.search("vision|projector", name)}
        assert tower and stores.same_bits({name: ranks[1][name] for name in tower}, tower)
        query = next(name for name in state if name.endswith("l.layers.2.self_attn.q_proj.weight"))
        assert (ranks[3][query] == state[query][512:]).all()


def test_the_fp8_tensors_of_a_config_are_those_that_transformers_makes():
    model = built("qwen3", head_dim=6)
    fp8 = transformers.FineGrainedFP8Config(
        weight_block_size=(8, 8), modules_to_not_convert=["lm_head", "model.layers.1.mlp.up_proj"]
    )
    replace_with_fp8_linear(model, fp8.modules_to_not_convert, fp8, pre_quantized=True)
    specs = config_specs(model.config.to_dict() | {"quantization_config": fp8.to_dict()})
    assert {name: (shape, f"torch.{dtype}") for name, (shape, dtype) in specs.items()} == {
        name: (tuple(it.shape), str(it.dtype)) for name, it in model.state_dict().items()
    }


PACKED = {
    "model.layers.*.mlp.experts.gate_up_proj": "packed_colwise",
    "model.layers.*.mlp.experts.down_proj": "rowwise",
    "model.embed_tokens": "embedding_colwise",
}


@pytest.mark.parametrize(
    ("model_type", "keys", "more"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "vocab_size": 38}, {}),
        ("qwen2", {"vocab_size": 38}, {}),
        ("phi3", {"vocab_size": 38}, {}),
        ("qwen3_moe", EXPERTS | {"vocab_size": 38}, PACKED),
        ("deepseek_v3", LATENT | {"q_lora_rank": 7, "vocab_size": 38}, {}),
    ],
)
def test_a_tp_plan_gives_a_rank_what_transformers_does(model_type, keys, more):
    model = randomised(model_type, keys)
    plan, whole = model.tp_plan | more, {n: it.numpy() for n, it in model.state_dict().items()}
    ours = shard_state(whole, Rules(plan, sizes="tp=2", config=model.config), rank=1)
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        model._mesh_manager = None
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        apply_tensor_parallelism(model, mesh, model._expand_parallel_plan(plan))
        theirs = {
            name: (it.to_local() if isinstance(it, DTensor) else it).numpy()
            for name, it in model.state_dict().items()
        }
    finally:
        torch.distributed.destroy_process_group()
    assert any(theirs[name].shape != whole[name].shape for name in whole)
    assert stores.same_bits(ours, theirs)
