"""Write what benchmarks/resuming.py reads: a Llama, or its training state on 4 ranks.

    python -m benchmarks.training_runs model|zero2|zero3|verl GB FOLDER

The real DeepSpeed saves the two of ZeRO, after one step of AdamW in bfloat16. `verl` has verl's
three files for each rank, with the state of FSDP2 and AdamW, as its checkpoint manager saves them.
"""

import importlib
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

RANKS = 4
BYTES_FOR_A_WEIGHT = {"model": 2, "zero2": 14, "zero3": 12, "verl": 12}


def empty_llama(weights, dtype):
    hidden = 4096 if weights > 1e9 else 1024
    layers = round((weights - 2 * 16000 * hidden) / (10.75 * hidden**2))
    config = transformers.LlamaConfig(
        vocab_size=16000,
        hidden_size=hidden,
        intermediate_size=hidden * 11 // 4,
        num_hidden_layers=max(layers, 1),
        num_attention_heads=16,
        num_key_value_heads=4,
    )
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config).to(dtype)


def filled(model):
    noise = 0.02 * torch.randn(2**14)
    for parameter in model.to_empty(device="cpu").parameters():
        local = getattr(parameter.data, "_local_tensor", parameter.data)
        local.copy_(noise[: local.shape[-1]])
    for buffer in model.buffers():
        buffer.zero_()
    return model


def save_zero(stage, weights, folder):
    import deepspeed

    model = filled(empty_llama(weights, torch.bfloat16))
    zero = {"stage": stage, "reduce_bucket_size": 2**24, "stage3_prefetch_bucket_size": 0}
    config = {"train_batch_size": RANKS, "bf16": {"enabled": True}, "zero_optimization": zero}
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    tokens = torch.tensor([[1, 2]])
    engine.backward(engine(tokens, labels=tokens, use_cache=False).loss)
    engine.step()
    engine.save_checkpoint(folder)


def save_verl(rank, weights, folder):
    mesh = dist.init_device_mesh("cpu", (RANKS,), mesh_dim_names=("fsdp",))
    model = filled(fully_shard(empty_llama(weights, torch.float32), mesh=mesh))
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = parameter.detach()
    optimizer.step()
    extra = {"lr_scheduler": None, "rng": {"cpu": torch.get_rng_state()}}
    states = {"model": model.state_dict(), "optim": optimizer.state_dict(), "extra_state": extra}
    for kind, state in states.items():
        torch.save(state, folder / f"{kind}_world_size_{RANKS}_rank_{rank}.pt")


def on_rank(rank, kind, weights, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    store = dist.FileStore(f"{folder}.store", RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    if kind == "verl":
        save_verl(rank, weights, folder)
    else:
        save_zero(int(kind[-1]), weights, folder)
    dist.destroy_process_group()


def main(kind, gb, folder):
    weights = float(gb) * 1e9 / BYTES_FOR_A_WEIGHT[kind]
    (folder := Path(folder)).mkdir()
    if kind == "model":
        filled(empty_llama(weights, torch.bfloat16)).save_pretrained(folder)
        return
    os.environ.update(GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu")
    if kind != "verl":  # it would compile an all_reduce of its own
        importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    arguments = kind, weights, folder
    torch.multiprocessing.start_processes(on_rank, arguments, RANKS, start_method="fork")


if __name__ == "__main__":
    main(*sys.argv[1:])
