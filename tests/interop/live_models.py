"""Tiny transformers models under torch's real wrappers, and what vLLM would hold of them."""

import copy
import re

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.interop.devices import DEVICE

_MESHES = {}


def grid(**axes):
    """A DeviceMesh over all ranks. Each costs some groups, so they are kept."""
    if (key := tuple(axes.items())) not in _MESHES:
        _MESHES[key] = init_device_mesh(DEVICE, tuple(axes.values()), mesh_dim_names=tuple(axes))
    return _MESHES[key]


def tiny(kind="llama", seed=0, **changes):
    """The same model on every rank. Its 101 rows of vocabulary are uneven on any mesh."""
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 101}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": False}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **sizes | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():  # norms and biases start as constants, which hide mistakes
        torch.nn.init.normal_(weight, std=0.3)
    return model


def sharded(model, dp=None, tp=None, experts_by=0):
    """A copy under parallelize_module on the mesh `tp`, and then fully_shard on `dp`."""
    model = copy.deepcopy(model)
    for layer in model.model.layers:
        if tp is not None:
            linears = [name for name, _ in layer.named_modules() if name.endswith("_proj")]
            rowwise = ("o_proj", "down_proj")
            styles = {
                n: RowwiseParallel() if n.endswith(rowwise) else ColwiseParallel() for n in linears
            }
            parallelize_module(layer, tp, styles, src_data_rank=None)
        if dp is not None:
            fully_shard(
                layer, mesh=dp, shard_placement_fn=lambda p: Shard(experts_by * (p.ndim == 3))
            )
    return model if dp is None else fully_shard(model, mesh=dp)


def vllm_rank(state, config, rank, tp, dtype):
    """What a rank of vLLM holds of a whole dense model, by slicing and joining."""
    kv_heads, found = config.num_key_value_heads, {}

    def own(name, dim=0):
        return state[name].chunk(tp, dim)[rank]

    def own_kv(name):
        return own(name) if tp <= kv_heads else state[name].chunk(kv_heads)[rank * kv_heads // tp]

    for name, tensor in state.items():
        if "q_proj" in name:
            kv = [own_kv(name.replace("q_proj", other)) for other in ("k_proj", "v_proj")]
            found[name.replace("q_proj", "qkv_proj")] = torch.cat([own(name), *kv])
        elif "gate_proj" in name:
            both = [own(name), own(name.replace("gate_proj", "up_proj"))]
            found[name.replace("gate_proj", "gate_up_proj")] = torch.cat(both)
        elif re.search("o_proj|down_proj", name):
            found[name] = own(name, 1)
        elif "embed_tokens" in name or ("lm_head" in name and not config.tie_word_embeddings):
            zeros = tensor.new_zeros(-len(tensor) % 64, tensor.shape[1])
            found[name] = torch.cat([tensor, zeros]).chunk(tp)[rank]
        elif "norm" in name:
            found[name] = tensor
    return {name: tensor.detach().to(dtype).clone() for name, tensor in found.items()}


def blank(tensors):
    """Tensors like these, full of a value that no weight has."""
    return tensors and {name: torch.full_like(it, 7) for name, it in tensors.items()}


def assert_same(found, expected):
    assert (found or {}).keys() == (expected or {}).keys()
    for name in expected or ():
        ours, theirs = (getattr(it[name], "_local_tensor", it[name]) for it in (found, expected))
        assert ours.dtype == theirs.dtype and torch.equal(ours.float(), theirs.float()), name
