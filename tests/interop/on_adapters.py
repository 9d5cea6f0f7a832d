"""On 4 ranks: a PEFT trainer's sync must give what PEFT's own merge_and_unload gives."""

import copy
import sys

import peft
import torch
import transformers
from torch.distributed.fsdp import fully_shard

from planner.interop.torch import WeightSync
from tests.interop.forking import forked
from tests.interop.live_models import assert_same, blank, grid, tiny, vllm_rank
from tests.interop.together import refused


def adapted(model, **options):
    """Return a copy with adapters. Their values are such that every product and sum is exact."""
    options = {"r": 2, "lora_alpha": 4, "target_modules": "all-linear"} | options
    model = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**options))
    torch.manual_seed(1)
    for name, weight in model.named_parameters():
        if "lora_" in name or "modules_to_save" in name:
            weight.data.copy_(torch.randint(-8, 8, weight.shape) / 32)
    return model


def merged(model):
    return copy.deepcopy(model).merge_and_unload()


def arrives(trainer, right):
    """Sync into a plain model, and see that the trainer is left as it was."""
    before = copy.deepcopy(trainer.state_dict())
    target = copy.deepcopy(right)
    for weight in target.parameters():
        weight.data.fill_(7)
    WeightSync(trainer, target, dst_rules={"mesh": "all=4", "tensors": {"*": "R"}})()
    assert_same(target.state_dict(), right.state_dict())
    assert_same(trainer.state_dict(), before)


def every_kind_of_lora_is_merged(rank):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 6}
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    for model, options in [
        (tiny(), {}),
        (tiny(), {"use_rslora": True, "r": 4, "rank_pattern": {"q_proj": 16}}),
        (tiny(), {"target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["lm_head"]}),
        (tiny().bfloat16(), {}),
        (tiny("qwen2", tie_word_embeddings=True), {}),
        (tiny("qwen3_moe", **experts), {"target_modules": [], "target_parameters": stacks}),
    ]:
        trainer = adapted(model, **options)
        right = merged(trainer)
        assert not all(map(torch.equal, right.parameters(), model.parameters()))
        arrives(fully_shard(trainer, mesh=grid(all=4)), right)


def only_what_a_forward_uses_is_merged(rank):
    model = tiny()
    trainer = adapted(model)
    right = merged(trainer)
    trainer.add_adapter("idle", peft.LoraConfig(init_lora_weights=False))
    for weight in trainer.parameters():
        torch.distributed.broadcast(weight.data, 0)
    arrives(trainer, right)
    with trainer.disable_adapter():
        arrives(trainer, model)
    trainer.merge_adapter()
    arrives(trainer, right)


def each_call_merges_anew_into_fused_shards(rank):
    model = tiny()
    trainer = fully_shard(adapted(model), mesh=grid(dp=2, all=2))
    dst = blank(vllm_rank(model.state_dict(), model.config, rank, 4, torch.bfloat16))
    sync, twin = WeightSync(trainer, dst, dst_rules="vllm:tp=4", max_scratch=2000), adapted(model)
    for _ in range(2):
        for name, weight in [*trainer.named_parameters(), *twin.named_parameters()]:
            if "lora_B" in name:
                weight.data.mul_(2)
        sync()
        state = merged(twin).state_dict()
        assert_same(dst, vllm_rank(state, model.config, rank, 4, torch.bfloat16))


def adapters_that_come_later_are_merged_at_the_next_call(rank):
    model, target = tiny(), tiny(seed=1)
    sync = WeightSync(model, target, dst_rules={"mesh": "all=4", "tensors": {"*": "R"}})
    sync()
    twin = adapted(model)
    trainer = peft.get_peft_model(model, twin.peft_config["default"])  # which alters `model`
    trainer.load_state_dict(twin.state_dict())
    sync()
    assert_same(target.state_dict(), merged(twin).state_dict())


def a_target_with_adapters_takes_them_as_they_are(rank):
    trainer, target = adapted(tiny()), adapted(tiny(seed=1))
    right = copy.deepcopy(trainer.state_dict())
    WeightSync(fully_shard(trainer, mesh=grid(all=4)), target)()
    assert_same(target.state_dict(), right)


def what_cannot_be_merged_is_refused(rank):
    model, rules = tiny(), "vllm:tp=4"
    dst = vllm_rank(model.state_dict(), model.config, rank, 4, torch.float32)

    def sync(trainer):
        return lambda: WeightSync(trainer, dst, dst_rules=rules, config=model.config)()

    refused(sync(adapted(model).state_dict()), "pass the PEFT module")
    refused(sync(dora := adapted(model, use_dora=True)), "DoRA", "merge_and_unload")
    sync(merged(dora))()
    scaling = peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])
    refused(sync(peft.get_peft_model(tiny(), scaling)), "ia3")
    tied = tiny(tie_word_embeddings=True)
    trainer = fully_shard(adapted(tied, target_modules=["embed_tokens"]), mesh=grid(all=4))
    refused(lambda: WeightSync(trainer, tied)(), "tied")


def an_adapter_on_a_tie_in_separate_memory_is_refused(rank):
    """The frozen head and embedding stay equal, so only the adapter tells them apart."""
    tied, rules = tiny(tie_word_embeddings=True), {"mesh": "all=4", "tensors": {"*": "R"}}
    loose = copy.deepcopy(tied)
    loose.lm_head.weight = torch.nn.Parameter(loose.lm_head.weight.detach().clone())
    for module in ("lm_head", "embed_tokens"):
        trainer = adapted(loose, target_modules=[module])
        refused(WeightSync(trainer, tied, dst_rules=rules), module, "tied")

    # A target with a head of its own takes each of the two by itself.
    trainer, target = adapted(loose, target_modules=["lm_head"]), tiny(seed=1)
    WeightSync(trainer, target, dst_rules=rules)()
    head = trainer.base_model.model.lm_head
    assert torch.equal(target.lm_head.weight, head.weight + head.get_delta_weight("default"))
    assert torch.equal(target.model.embed_tokens.weight, loose.model.embed_tokens.weight)


CHECKS = [
    every_kind_of_lora_is_merged,
    only_what_a_forward_uses_is_merged,
    each_call_merges_anew_into_fused_shards,
    adapters_that_come_later_are_merged_at_the_next_call,
    a_target_with_adapters_takes_them_as_they_are,
    what_cannot_be_merged_is_refused,
    an_adapter_on_a_tie_in_separate_memory_is_refused,
]


def main(names):
    torch.set_num_threads(1)
    for kind in ("Llama", "Qwen2", "Qwen3Moe"):  # or each rank would import them
        getattr(transformers, f"{kind}ForCausalLM")
    for check in [globals()[name] for name in names] or CHECKS:
        print("ok" if forked(4, check) else "failed", check.__name__, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
