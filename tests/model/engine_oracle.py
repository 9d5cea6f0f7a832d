"""What the ranks of vLLM and of megatron-core hold, in plain numpy and with no rules."""

import itertools

import numpy as np

from planner.model.from_config import config_specs

EMBEDDING, NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"


def tiny_model(
    family, *, layers=2, heads=8, kv_heads=2, vocab=37, experts=4, tied=False, block=None, **more
):
    """A random model and its config. With `block`, its projections have block scales."""
    config = {"model_type": family, "hidden_size": 8, "head_dim": 4, "vocab_size": vocab}
    config |= {"intermediate_size": 16, "moe_intermediate_size": 8, "num_hidden_layers": layers}
    config |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    config |= {"tie_word_embeddings": tied, **more}
    if family in ("mixtral", "qwen3_moe"):
        config["num_local_experts"] = experts
    shapes = {name: shape for name, (shape, _) in config_specs(config).items()}
    if block:
        config["quantization_config"] = {"weight_block_size": [block, block]}
        for name in [name for name in shapes if name.endswith("_proj.weight")]:
            shapes[f"{name}_scale_inv"] = tuple(-(-n // block) for n in shapes[name])
    rng = np.random.default_rng(0)
    return {name: rng.random(shape, "float32") for name, shape in shapes.items()}, config


def cut(array, tp, t, axis=0):
    return np.split(array, tp, axis)[t]


def padded(array, multiple):
    return np.pad(array, [(0, -len(array) % multiple), (0, 0)])


def interleaved(array, heads):
    """The rows of each head, with its two halves taking turns."""
    return array.reshape(heads, 2, -1, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)


def layer_of(whole, layer):
    prefix = f"model.layers.{layer}."
    return {k.removeprefix(prefix): v for k, v in whole.items() if k.startswith(prefix)}


def mlp_names(config):
    if config["model_type"] == "mixtral":
        return "block_sparse_moe", "w1", "w3", "w2"
    return "mlp", "gate_proj", "up_proj", "down_proj"


def mlp(own, before, config, tp, t, kind="weight"):
    """A rank's gate rows and then its up rows, and its columns of down."""
    gate, up, down = (own[f"{before}.{name}.{kind}"] for name in mlp_names(config)[1:])
    return np.concatenate([cut(gate, tp, t), cut(up, tp, t)]), cut(down, tp, t, 1)


def vllm_ranks(whole, config, *, pp=1, tp=1, expert_parallel=0):
    layers, kv = config["num_hidden_layers"], config["num_key_value_heads"]
    counts = [layers // pp] * pp
    for leftover in range(layers % pp):
        counts[-2 - leftover] += 1
    tied, everywhere = config["tie_word_embeddings"], config["model_type"] == "mixtral"
    moe, experts = mlp_names(config)[0], config.get("num_local_experts", 0)
    ranks = {}
    for stage, t in itertools.product(range(pp), range(tp)):
        ranks[stage * tp + t] = mine = {}
        last = stage == pp - 1 or everywhere
        if stage == 0 or everywhere or (last and tied):
            mine[EMBEDDING] = cut(padded(whole[EMBEDDING], 64), tp, t)
        if last:
            mine[NORM] = whole[NORM]
        if last and not tied:
            mine[HEAD] = cut(padded(whole[HEAD], 64), tp, t)
        for layer in range(sum(counts[:stage]), sum(counts[: stage + 1])):
            own = layer_of(whole, layer)
            out = {k: v for k, v in own.items() if k.endswith(("norm.weight", ".gate.weight"))}
            for kind in ("weight", "bias", "weight_scale_inv"):
                if f"self_attn.q_proj.{kind}" not in own:
                    continue
                q, k, v = (own[f"self_attn.{x}_proj.{kind}"] for x in "qkv")
                share = (tp, t) if tp <= kv else (kv, t // (tp // kv))
                parts = [cut(q, tp, t), cut(k, *share), cut(v, *share)]
                out[f"self_attn.qkv_proj.{kind}"] = np.concatenate(parts)
                if kind == "bias":
                    continue
                out[f"self_attn.o_proj.{kind}"] = cut(own[f"self_attn.o_proj.{kind}"], tp, t, 1)
                if not experts:
                    names = f"mlp.gate_up_proj.{kind}", f"mlp.down_proj.{kind}"
                    out.update(zip(names, mlp(own, "mlp", config, tp, t, kind)))
                    continue
                held = np.array_split(range(experts), tp)[t] if expert_parallel else range(experts)
                share = (1, 0) if expert_parallel else (tp, t)
                pairs = [mlp(own, f"{moe}.experts.{e}", config, *share, kind) for e in held]
                for name, stack in zip(("w13", "w2"), zip(*pairs)):
                    out[f"{moe}.experts.routed_experts.{name}_{kind}"] = np.stack(stack)
            mine |= {f"model.layers.{layer}.{k}": v for k, v in out.items()}
    return ranks


def megatron_layer(own, config, ep, e, tp, t):
    out = {
        "input_layernorm.weight": own["input_layernorm.weight"],
        "pre_mlp_layernorm.weight": own["post_attention_layernorm.weight"],
        "self_attention.linear_proj.weight": cut(own["self_attn.o_proj.weight"], tp, t, 1),
    }
    for x in "qk" if "self_attn.q_norm.weight" in own else "":
        out[f"self_attention.{x}_layernorm.weight"] = own[f"self_attn.{x}_norm.weight"]
    for kind in ("weight", "bias")[: 1 + ("self_attn.q_proj.bias" in own)]:
        kv = config["num_key_value_heads"]
        groups = zip(*[np.split(own[f"self_attn.{x}_proj.{kind}"], kv) for x in "qkv"])
        fused = np.concatenate([rows for group in groups for rows in group])
        out[f"self_attention.linear_qkv.{kind}"] = cut(fused, tp, t)
    moe, each = mlp_names(config)[0], config.get("num_local_experts", 0) // ep
    mlps = {f"mlp.experts.local_experts.{j}": f"{moe}.experts.{e * each + j}" for j in range(each)}
    if mlps:
        out["mlp.router.weight"] = own[f"{moe}.gate.weight"]
    for name, source in (mlps or {"mlp": "mlp"}).items():
        names = f"{name}.linear_fc1.weight", f"{name}.linear_fc2.weight"
        out.update(zip(names, mlp(own, source, config, tp, t)))
    return out


def megatron_ranks(whole, config, *, pp=1, ep=1, tp=1, divisor=128):
    each, ranks = config["num_hidden_layers"] // pp, {}
    for stage, e, t in itertools.product(range(pp), range(ep), range(tp)):
        ranks[(stage * ep + e) * tp + t] = mine = {}
        embedding = cut(padded(whole[EMBEDDING], divisor * tp), tp, t)
        if stage == 0:
            mine["embedding.word_embeddings.weight"] = embedding
        if stage == pp - 1:
            mine["decoder.final_layernorm.weight"] = whole[NORM]
            if not config["tie_word_embeddings"]:
                mine["output_layer.weight"] = cut(padded(whole[HEAD], divisor * tp), tp, t)
            elif pp > 1:
                mine["output_layer.weight"] = embedding
        for n in range(each):
            out = megatron_layer(layer_of(whole, stage * each + n), config, ep, e, tp, t)
            mine |= {f"decoder.layers.{n}.{k}": v for k, v in out.items()}
    return ranks


def megatron_whole(whole, config, rows=1):
    """The tensors of a torch_dist checkpoint, whose vocabulary is padded to `rows`."""
    renamed = {
        "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
        "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
    }
    found, stacks = {}, {}
    for name, array in megatron_ranks(whole, config, divisor=rows)[0].items():
        if not name.startswith("decoder.layers."):
            found[name] = array
            continue
        _, _, layer, rest = name.split(".", 3)
        if "local_experts" in rest:
            rest = "mlp.experts.experts." + rest.split(".", 4)[4]
        stacks.setdefault(renamed.get(rest, rest), {}).setdefault(layer, []).append(array)
    for rest, layers in stacks.items():
        stack = np.array(list(layers.values()))
        found[f"decoder.layers.{rest}"] = stack if "experts" in rest else stack[:, 0]
    return found
