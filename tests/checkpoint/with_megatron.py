"""Let megatron-core judge the `megatron` rules. .ci/checks/megatron runs this, or the cases named.

In each case a random transformers model is converted, and Megatron's ranks load the result. Their
logits must be transformers'. They then save what they hold, in both of Megatron's formats, and each
must convert back to the same bits. Last, they load `--as megatron` with Megatron's own loader.
Process groups are real, on gloo; only calls to CUDA are faked.
"""

import argparse
import contextlib
import multiprocessing
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

from planner import PlanError
from planner.checkpoint import convert
from planner.interop.torch import WeightSync, load
from planner.model import Rules
from tests.checkpoint.stores import read, same_bits
from tests.interop.forking import forked

with warnings.catch_warnings(action="ignore"):  # of each GPU library that it lacks
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer import (
        MLATransformerConfig,
        TransformerConfig,
        multi_latent_attention,
    )
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.moe import moe_utils

VOCAB, HIDDEN, DIVISOR, THETA = 45, 32, 4, 100.0
TOKENS = torch.tensor([[3, 44, 17, 0, 9, 28, 31, 5]])
CLOSE, FAR = 1e-4, 1e-1
SIZES = {"vocab_size": VOCAB, "hidden_size": HIDDEN, "intermediate_size": 48, "rms_norm_eps": 1e-5}
SIZES |= {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"rope_parameters": {"rope_type": "default", "rope_theta": THETA}}
SPARSE = {"moe_intermediate_size": 12, "num_experts_per_tok": 2, "norm_topk_prob": True}
LATENT = SPARSE | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
LATENT |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6, "kv_lora_rank": 10}
LATENT |= {"num_key_value_heads": 4, "rms_norm_eps": 1e-6, "num_mtp_layers": 0}


class Case(NamedTuple):
    """A model, and Megatron's degrees. `ranks` is how many it runs on."""

    model_type: str
    config: dict
    ranks: int
    pp: int = 1
    vpp: int = 1
    tp: int = 1
    ep: int = 1
    etp: int = 0
    dp: int = 1
    rotary_interleaved: int = 0

    def rules(self):
        return "megatron:" + ",".join(f"{key}={getattr(self, key)}" for key in self._fields[3:])


QWEN3_MOE = SPARSE | {"num_experts": 4, "head_dim": 8}
CASES = {
    "virtual-stages": Case("llama", {"tie_word_embeddings": True}, 4, pp=2, vpp=2, tp=2),
    "more-ranks-than-groups": Case("mistral", {}, 4, tp=4, rotary_interleaved=1),
    "interleaved-biases": Case("qwen2", {}, 2, tp=2, rotary_interleaved=1),
    "interleaved-norms": Case("qwen3", {"head_dim": 16}, 1, rotary_interleaved=1),
    "cut-experts": Case("mixtral", {"num_local_experts": 4}, 4, tp=2, ep=2),
    "whole-experts": Case("qwen3_moe", QWEN3_MOE, 4, pp=2, vpp=2, tp=2, ep=2, etp=1),
    "more-groups-than-tp": Case("qwen3_moe", QWEN3_MOE, 4, tp=2, ep=4, etp=1),
    "copies-of-experts": Case("qwen3_moe", QWEN3_MOE, 4, tp=2, etp=1, dp=2),
    "experts-cut-finer": Case("qwen3_moe", QWEN3_MOE, 4, ep=2, etp=2),
    "latent": Case("deepseek_v3", LATENT | {"q_lora_rank": 12}, 4, pp=2, tp=2, ep=2, etp=1),
    "latent-keys-only": Case("deepseek_v3", LATENT | {"q_lora_rank": None}, 2, ep=2),
}


def stay_on_the_cpu():
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda: None
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    moe_utils.te_general_gemm = None
    # Saving forks writers, which a daemon may not, and would spawn a Python for its queue.
    multiprocessing.current_process().daemon = False
    filesystem_async._results_queue = multiprocessing.get_context("fork").Manager().Queue()


def let_latent_attention_run():
    """It takes Transformer Engine to be there, and gives the local attention two needless sizes."""
    multi_latent_attention.HAVE_TE = False
    init = DotProductAttention.__init__
    DotProductAttention.__init__ = lambda *args, k_channels=0, v_channels=0, **keys: init(
        *args, **keys
    )


def random_model(case):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(case.model_type, **SIZES | case.config)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, tensor in model.state_dict().items():
        tensor.normal_(1 if "norm" in name else 0, 0.25)
    return model


def megatron_config(case, hf):
    """Say to Megatron what a transformers config says, as a user's flags would."""
    keys = {
        "num_layers": hf.num_hidden_layers,
        "hidden_size": HIDDEN,
        "ffn_hidden_size": hf.intermediate_size,
        "num_attention_heads": hf.num_attention_heads,
        "normalization": "RMSNorm",
        "layernorm_epsilon": hf.rms_norm_eps,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "add_qkv_bias": case.model_type == "qwen2",
        "qk_layernorm": case.model_type in ("qwen3", "qwen3_moe", "deepseek_v3"),
        "rotary_interleaved": bool(case.rotary_interleaved),
        "use_cpu_initialization": True,
        "pipeline_dtype": torch.float32,
        **degrees(case),
    }
    if case.model_type in ("mixtral", "qwen3_moe", "deepseek_v3"):
        keys |= {"num_moe_experts": 4, "moe_router_topk": hf.num_experts_per_tok}
        keys["moe_ffn_hidden_size"] = getattr(hf, "moe_intermediate_size", hf.intermediate_size)
    if case.model_type != "deepseek_v3":
        head_dim = getattr(hf, "head_dim", None)
        return TransformerConfig(**keys, num_query_groups=2, kv_channels=head_dim)
    return MLATransformerConfig(
        **keys,
        q_lora_rank=hf.q_lora_rank,
        kv_lora_rank=hf.kv_lora_rank,
        qk_head_dim=hf.qk_nope_head_dim,
        qk_pos_emb_head_dim=hf.qk_rope_head_dim,
        v_head_dim=hf.v_head_dim,
        kv_channels=hf.v_head_dim,
        rope_type="rope",
        rotary_base=THETA,
        moe_layer_freq=[0, 1, 1, 1],
        moe_shared_expert_intermediate_size=hf.moe_intermediate_size,
        moe_router_score_function="sigmoid",
        moe_router_enable_expert_bias=True,
        moe_router_num_groups=hf.n_group,
        moe_router_group_topk=hf.topk_group,
        moe_router_topk_scaling_factor=hf.routed_scaling_factor,
    )


def degrees(case):
    return {
        "tensor_model_parallel_size": case.tp,
        "pipeline_model_parallel_size": case.pp,
        "virtual_pipeline_model_parallel_size": case.vpp if case.vpp > 1 else None,
        "expert_model_parallel_size": case.ep,
        "expert_tensor_parallel_size": case.etp or case.tp,
    }


def model_chunks(case, hf, config):
    """Return this rank's modules, by the keys that Megatron saves them under."""
    stage, chunks = parallel_state.get_pipeline_model_parallel_rank(), {}
    for chunk in range(case.vpp):
        virtual = chunk if case.vpp > 1 else None
        spec = get_gpt_decoder_block_spec(config, False, normalization="RMSNorm", vp_stage=virtual)
        chunks[f"model{chunk}" if case.vpp > 1 else "model"] = GPTModel(
            config,
            spec,
            vocab_size=VOCAB + -VOCAB % (DIVISOR * case.tp),
            max_sequence_length=TOKENS.numel(),
            pre_process=(stage, chunk) == (0, 0),
            post_process=(stage, chunk) == (case.pp - 1, case.vpp - 1),
            parallel_output=False,
            share_embeddings_and_output_weights=hf.tie_word_embeddings,
            position_embedding_type="rope",
            rotary_base=THETA,
            vp_stage=virtual,
        ).eval()
    return chunks


def fill(chunks, path):
    """Load a rank's file, which must have each weight of each chunk and no other."""
    arrays = load_file(path)
    for key, module in chunks.items():
        prefix = f"{key}." if len(chunks) > 1 else ""
        for name, tensor in module.state_dict().items():
            if tensor is not None and not name.endswith("_extra_state"):
                array = arrays.pop(prefix + name)
                assert array.shape == tensor.shape, name
                tensor.copy_(array)
    assert not arrays, list(arrays)


@torch.no_grad()
def logits_of(chunks):
    """Run the pipeline. Return the logits on its last stage, and None on the others."""
    length = TOKENS.numel()
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    for module in chunks.values():
        if not module.pre_process:
            hidden = torch.empty(length, 1, HIDDEN)
            dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
            module.set_input_tensor(hidden)
        output = module(TOKENS, torch.arange(length)[None], future)
        if module.post_process:
            return output[..., :VOCAB]
        dist.send(output.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
    return None


def save(case, hf, config, chunks, folder):
    """Save in both formats. The args and the folders' names are Megatron-LM's, outside the core."""
    plain = {k: v for k, v in vars(config).items() if isinstance(v, int | float | str | None)}
    args = argparse.Namespace(
        **plain,
        vocab_size=VOCAB,
        make_vocab_size_divisible_by=DIVISOR,
        untie_embeddings_and_output_weights=not hf.tie_word_embeddings,
    )
    sharded = {key: module.sharded_state_dict() for key, module in chunks.items()}
    dist_checkpointing.save({"args": args, "iteration": 7, **sharded}, str(folder / "torch_dist"))
    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02d}"
    if case.pp > 1:
        name += f"_{parallel_state.get_pipeline_model_parallel_rank():03d}"
    if case.ep > 1:
        name += f"_{parallel_state.get_expert_model_parallel_rank():03d}"
    if has_rank_files(case) and parallel_state.get_data_parallel_rank() < case.ep:
        (own := folder / "torch" / name).mkdir(parents=True)
        state = {key: module.state_dict() for key, module in chunks.items()}
        torch.save({"args": args, "iteration": 7, **state}, own / "model_optim_rng.pt")


def has_rank_files(case):
    """The folders' names cannot tell apart the ranks of an expert that is cut finer than tp."""
    return case.etp <= case.tp


def start(case, hf):
    """Make this rank's process groups, and return Megatron's config."""
    warnings.simplefilter("ignore")
    stay_on_the_cpu()
    let_latent_attention_run()
    parallel_state.initialize_model_parallel(**degrees(case))
    return megatron_config(case, hf)


def on_rank(rank, case, hf, expected, folder):
    config = start(case, hf)
    chunks = model_chunks(case, hf, config)
    for weights, is_right in [("other_order", False), ("ranks", True)]:
        if (path := folder / weights / f"rank-{rank:05d}.safetensors").exists() or is_right:
            fill(chunks, path)
            if (logits := logits_of(chunks)) is not None:
                error = (logits - expected).abs().max().item()
                assert error < CLOSE if is_right else error > FAR, (weights, error)
                if rank == case.ranks - 1:
                    print(f"  logits of {weights} are off by {error:.1e}", flush=True)
    save(case, hf, config, chunks, folder)
    follow_live_settings(case, hf, config, chunks, folder)
    load_whole(rank, case, model_chunks(case, hf, config), expected, folder / "as_megatron")


def load_whole(rank, case, chunks, expected, folder):
    """Load a torch_dist folder into new modules, as Megatron-LM does. No key may be lacking."""
    sharded = {key: module.sharded_state_dict() for key, module in chunks.items()}
    state = dist_checkpointing.load(sharded, str(folder), strict="raise_unexpected")
    for key, module in chunks.items():
        module.load_state_dict(state[key])
    if (logits := logits_of(chunks)) is not None:
        error = (logits - expected).abs().max().item()
        assert error < CLOSE, error
        if rank == case.ranks - 1:
            print(f"  logits of --as megatron on {case.ranks} are off by {error:.1e}", flush=True)


def on_one_rank(rank, case, hf, expected, folder):
    load_whole(rank, case, model_chunks(case, hf, start(case, hf)), expected, folder)


def follow_live_settings(case, hf, config, chunks, folder):
    """The rules are not told of rotary_interleaved: the modules' own config says it."""
    rules = f"{case.rules()},vocab_divisor={DIVISOR}".replace(",rotary_interleaved=1", "")
    modules, weights = chunks.get("model", chunks), load_file(folder / "hf/model.safetensors")
    target = {name: torch.zeros_like(it) for name, it in weights.items()}
    copies = {"mesh": f"x={case.ranks}", "tensors": {"*": "R"}}
    WeightSync(modules, target, rules, copies, hf)()
    assert all(torch.equal(target[name], it) for name, it in weights.items())
    before = [it.clone() for chunk in chunks.values() for it in chunk.parameters()]
    load(folder / "hf", modules, rules=rules)
    assert all(
        map(torch.equal, before, (it for chunk in chunks.values() for it in chunk.parameters()))
    )
    config.moe_mlp_glu_interleave_size = 4
    with pytest.raises(PlanError, match="moe_mlp_glu_interleave_size"):
        WeightSync(modules, target, rules, copies, hf)


def judge(case, folder):
    model = random_model(case)
    model.save_pretrained(folder / "hf")
    with torch.no_grad():
        expected = model(TOKENS).logits
    rules = f"{case.rules()},vocab_divisor={DIVISOR}"
    assert Rules.load(rules).mesh.size == case.ranks
    convert(folder / "hf", folder / "ranks", to=rules)
    if case.rotary_interleaved:  # the check must be able to fail
        other = rules.replace("rotary_interleaved=1", "rotary_interleaved=0")
        convert(folder / "hf", folder / "other_order", to=other)
    whole, setting = (
        folder / "as_megatron",
        ":rotary_interleaved=1" if case.rotary_interleaved else "",
    )
    convert(folder / "hf", whole, format=f"megatron{setting}")
    alone = Case(*case[:2], 1, rotary_interleaved=case.rotary_interleaved)
    assert forked(1, on_one_rank, alone, model.config, expected, whole, library="gloo")
    (folder / "torch_dist").mkdir()
    assert forked(case.ranks, on_rank, case, model.config, expected, folder, library="gloo")
    weights = read(folder / "hf/model.safetensors")
    for saved in ["torch_dist", "torch"] if has_rank_files(case) else ["torch_dist"]:
        out = folder / f"from_{saved}"
        convert(folder / saved, out, hf=True, source="megatron", config=folder / "hf")
        assert same_bits(read(out / "model.safetensors"), weights), saved


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    for case_name in sys.argv[1:] or CASES:
        print(case_name, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            judge(CASES[case_name], Path(scratch))
    print("megatron-core agrees with transformers")
