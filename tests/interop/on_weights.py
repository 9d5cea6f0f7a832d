"""On 4 ranks: WeightSync and load, on real transformers models and recorded engines."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors import torch as safetensors
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

from planner import PlanError
from planner.checkpoint import convert, read_layouts, save_sharded
from planner.interop.torch import WeightSync, load
from planner.model import Rules
from tests.interop.devices import DEVICE
from tests.interop.forking import forked
from tests.interop.live_models import assert_same, blank, grid, sharded, tiny, vllm_rank
from tests.interop.together import refused, shared_folder
from tests.support.engines import ENGINES, engine_folder, recording

BF16 = torch.bfloat16


def load_file(path):
    return safetensors.load_file(path, device=DEVICE)


def engine(model, ranks, dtype=BF16):
    """What this rank must get, if vLLM is on `ranks`, and the rules that say so."""
    rules, rank = f"vllm:tp={len(ranks)}@{','.join(map(str, ranks))}", dist.get_rank()
    if rank not in ranks:
        return None, rules
    return vllm_rank(model.state_dict(), model.config, ranks.index(rank), len(ranks), dtype), rules


def arrives(model, src, ranks, dtype=BF16, **options):
    expected, rules = engine(model, ranks, dtype)
    dst = blank(expected)
    sync = WeightSync(src, dst, dst_rules=rules, config=model.config, **options)
    sync()
    assert_same(dst, expected)
    return sync


def every_way_to_shard_reaches_every_engine(rank):
    flat, square = grid(all=4), grid(dp=2, tp=2)
    for model in (tiny(), tiny("qwen2", tie_word_embeddings=True)):
        for meshes in [(flat,), (square,), (square["dp"], square["tp"]), (None, square["tp"])]:
            state = sharded(model, *meshes).state_dict()
            arrives(model, state, [0, 1, 2, 3])
            arrives(model, state, [3, 1], torch.float32)


def the_recorded_ranks_come_out(rank):
    """The stacked and renamed experts are transformers' own, cut by experts or by rows."""
    for name in ENGINES:
        rules, config, _, ranks = recording(name)
        if "fp8" in name or len(ranks) > 4:
            continue
        folder = engine_folder(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "hf")
        files = sorted((folder / "ranks").iterdir())
        expected = load_file(files[rank]) if rank < len(files) else None
        trainer = sharded(model, grid(all=4), experts_by=int("ep2" in name))
        dst = blank(expected)
        WeightSync(trainer.state_dict(), dst, dst_rules=rules, config=config)()
        assert_same(dst, expected)
        back = blank(trainer.state_dict())
        WeightSync(expected, back, src_rules=rules, config=folder / "hf")()
        assert_same(back, trainer.state_dict())


def scales_follow_and_extras_are_left_alone(rank):
    folder = engine_folder("vllm-llama-fp8-tp2")
    whole = load_file(folder / "hf" / "model.safetensors")
    expected = load_file(sorted((folder / "ranks").iterdir())[rank - 2]) if rank > 1 else None
    dst = blank(expected)
    options = {"dst_rules": "vllm:tp=2@2-3", "config": folder / "hf"}
    WeightSync(whole if rank == 0 else None, dst, **options)()
    extras = [name for name in expected or () if ".attn." in name]
    assert extras or rank < 2
    assert_same(dst, expected and expected | blank({name: expected[name] for name in extras}))
    floats = {name: tensor.float() for name, tensor in whole.items()}
    refused(lambda: WeightSync(floats if rank == 0 else None, dst, **options), "quantising")


def each_call_reads_what_training_has_made(rank):
    """The state dict is taken before FSDP's first forward, and the engine has Parameters."""
    model = tiny(tie_word_embeddings=True)
    trainer = sharded(model, grid(all=4))
    expected, rules = engine(model, [0, 1])
    dst = expected and {name: torch.nn.Parameter(it) for name, it in blank(expected).items()}
    tied = dst and dst | {"lm_head.weight": dst["model.embed_tokens.weight"]}
    sync = WeightSync(trainer.state_dict(), tied, dst_rules=rules, config=model.config)
    optimizer, tokens = torch.optim.SGD(trainer.parameters(), lr=0.5), torch.arange(101)[None]
    for _ in range(2):
        trainer(tokens, labels=tokens).loss.backward()
        optimizer.step()
        sync()
        model.load_state_dict({name: it.full_tensor() for name, it in trainer.state_dict().items()})
        before, expected = expected, engine(model, [0, 1])[0]
        assert_same(dst, expected)
        assert rank > 1 or not any(map(torch.equal, before.values(), expected.values()))


def a_module_is_followed_into_new_memory(rank):
    model, other = tiny(), tiny(seed=1)
    trainer = sharded(model, grid(all=4))
    expected, rules = engine(other, [2, 3])
    with torch.inference_mode():
        dst = blank(expected)
    sync = WeightSync(trainer, dst, dst_rules=rules, config=model.config)
    trainer.load_state_dict(sharded(other, grid(all=4)).state_dict(), assign=True)
    sync()
    assert_same(dst, expected)


def wrappers_leave_no_trace_in_names(rank):
    model = tiny()
    wrapped = copy.deepcopy(model)
    for number, layer in enumerate(wrapped.model.layers):
        wrapped.model.layers[number] = fully_shard(checkpoint_wrapper(layer), mesh=grid(all=4))
    named = fully_shard(wrapped, mesh=grid(all=4)).named_parameters(prefix="_orig_mod")
    arrives(model, dict(named), [0, 1])
    arrives(model, torch.nn.parallel.DistributedDataParallel(model).state_dict(), [1, 2])


def stages_hold_some_layers_each(rank):
    for model in (tiny(), tiny(tie_word_embeddings=True)):
        state = sharded(model, grid(pp=2, dp=2)["dp"]).state_dict()
        first = ("model.embed_tokens", "model.layers.0")
        stage = {name: it for name, it in state.items() if name.startswith(first) == (rank < 2)}
        arrives(model, stage, [0, 1, 2, 3])


def trainers_and_engines_on_other_ranks_and_in_a_subgroup(rank):
    model, pair, group = tiny(), DeviceMesh(DEVICE, [1, 3]), dist.new_group([1, 2, 3])
    state = sharded(model, pair).state_dict() if rank in (1, 3) else None
    plan = arrives(model, state, [0, 2], max_scratch=512).plan
    assert plan.rounds > 4 and max(plan.scratch_bytes.values()) <= 512
    # All that is cut moves once, in bfloat16. The five norms go to both ranks.
    assert plan.total_bytes == 2 * (model.num_parameters() + 5 * 16)
    arrives(model, state, [2, 3])
    if rank:
        expected = engine(model, [2, 3])[0]
        dst = blank(expected)
        WeightSync(state, dst, dst_rules="vllm:tp=2@1-2", config=model.config, group=group)()
        assert_same(dst, expected)
    one_replica = sharded(model, grid(dp=2, tp=2)).state_dict()
    arrives(model, one_replica if rank < 2 else None, [2, 3])


def dtensors_are_targets_too(rank):
    square = grid(dp=2, tp=2)
    moe = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    for kind, changes in [("llama", {"tie_word_embeddings": True}), ("qwen3_moe", moe)]:
        model, old = tiny(kind, **changes), tiny(kind, seed=1, **changes).to(BF16)
        src, narrow = sharded(model, grid(all=4)).state_dict(), copy.deepcopy(model).to(BF16)
        # In the last case, the two engines are cut in different ways.
        unlike = (square["tp"],) if rank < 2 else (None, square["tp"])
        for meshes in [(square["dp"], square["tp"]), (None, square["tp"]), unlike]:
            target = sharded(old, *meshes)
            WeightSync(src, dict(target.named_parameters()))()
            assert_same(target.state_dict(), sharded(narrow, *meshes).state_dict())


def a_target_under_fsdp_forgets_what_it_gathered(rank):
    model, tokens = tiny(), torch.arange(8)[None]
    src = sharded(model, grid(all=4)).state_dict()
    with shared_folder() as saved, torch.no_grad():
        dcp.save({"app": {"model": src}}, checkpoint_id=saved)
        for fill in (
            lambda dst: WeightSync(src, dst)(),
            lambda dst: load(saved, dst, prefix="app.model"),
        ):
            target = sharded(tiny(seed=1), grid(all=4))
            dst = target.state_dict()
            target(tokens)
            fill(dst)
            torch.testing.assert_close(target(tokens).logits, model(tokens).logits)


def rules_with_no_config_take_the_models(rank):
    """vLLM holds Phi-3 in another way, which only the config can tell these rules."""
    model = tiny()
    expected, text = engine(model, [2, 3])
    rules, dst = Rules.load(f"{text},heads=4,kv_heads=2,vocab=101"), blank(expected)
    src = sharded(model, grid(all=4)).state_dict()
    WeightSync(src, dst, dst_rules=rules, config=model.config)()
    assert_same(dst, expected)
    other = model.config.to_dict() | {"model_type": "phi3"}
    refused(lambda: WeightSync(src, dst, dst_rules=rules, config=other), "dst_rules", "phi3")


def faults_are_the_same_on_every_rank(rank):
    model = tiny()
    state, (expected, rules) = sharded(model, grid(all=4)).state_dict(), engine(model, [2, 3])
    dst, qkv, norm = (
        blank(expected),
        "model.layers.1.self_attn.qkv_proj.weight",
        "model.norm.weight",
    )

    def make(on=3, **changes):
        given = {"src": state, "dst": dst, "dst_rules": rules, "config": model.config}
        return lambda: WeightSync(**given | (changes if on in (rank, "all") else {}))()

    def without(tensors, name):
        return tensors and {key: it for key, it in tensors.items() if key != name}

    own, typo = dst or {qkv: None}, qkv.replace("proj", "porj")
    refused(make(dst=without(own, qkv) | {typo: own[qkv]}), "rank 3", typo, "nearest", qkv)
    refused(make(dst=without(own, qkv)), "rank 3 lacks", qkv)
    refused(make(dst=own | {qkv: torch.zeros(3, 16)}), qkv, "[3, 16]", "[16, 16]")
    refused(make(dst=None), "rank 3 lacks")
    refused(make(dst=[1]), "on rank 3", "dst must be a dict")
    refused(make(dst=own | {norm: torch.zeros(16, device="meta")}), norm, "meta")
    refused(make(src=without(state, norm)), norm, "rank 3 has no such name")
    refused(make(src=None), "do not make up whole copies")
    refused(make("all", src=without(state, norm)), "nothing in the source fills", norm)
    refused(make("all", dst_rules=None), "counts as whole", "dst_rules")
    refused(make("all", dst_rules="vllm:tp=2"), "rank 0 lacks")
    refused(make("all", dst_rules="vllm:tp=2@3-4"), "rank 2 has plain tensors", "@3,4")
    refused(make(dst_rules="no-such-rules"), "on rank 3", "no-such-rules")
    refused(make(max_scratch="lots"), "on rank 3", "lots")
    refused(make(max_scratch="1MiB"), "different plans")
    refused(make(config="no-such-folder"), "on rank 3", "no-such-folder")
    addends = DTensor.from_local(torch.ones(16), grid(all=4), [Partial()])
    refused(make("all", src=state | {norm: addends}), norm, "addends")
    refused(make("all", dst=without(state, norm), dst_rules=None), norm, "goes to no tensor")
    refused(make("all", src=model, dst=tiny(), dst_rules=None), "only plain tensors")
    tied = sharded(tiny(tie_word_embeddings=True), grid(all=4))
    refused(make("all", dst=tied, dst_rules=None), "share their memory")
    assert_same(dst, blank(expected))

    sync = WeightSync(state, dst, dst_rules=rules, config=model.config)
    kept = state[norm]
    other = distribute_tensor(torch.ones(16), grid(dp=2, tp=2), [Shard(0)] * 2, src_data_rank=None)
    for wrong, words in [(None, "has lost"), (torch.ones(5), "[5]"), (other, "has changed")]:
        state[norm] = wrong if rank == 1 else kept
        refused(sync, norm, words)
    assert_same(dst, blank(expected))
    state[norm] = kept
    sync()
    assert_same(dst, expected)


def checkpoints_fill_live_tensors(rank):
    square = grid(dp=2, tp=2)
    for name in ("vllm-mixtral-tp2-ep2", "vllm-qwen2-tied-tp2-pp2"):
        rules, folder = recording(name)[0], engine_folder(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "hf")
        files = sorted((folder / "ranks").iterdir())
        theirs = load_file(files[rank]) if rank < len(files) else {}
        expected = sharded(copy.deepcopy(model).to(BF16), square["dp"], square["tp"])
        with shared_folder() as saved:
            state = sharded(model, grid(all=4)).state_dict()
            dcp.save({f"_orig_mod.{key}": it for key, it in state.items()}, checkpoint_id=saved)
            by_rules = {"source": rules, "config": model.config}
            for path, options in [(folder / "hf", {}), (saved, {}), (folder / "ranks", by_rules)]:
                live = transformers.AutoModelForCausalLM.from_config(model.config).to(BF16)
                live = sharded(live, square["dp"], square["tp"])
                load(path, live.state_dict(), **options)
                assert_same(live.state_dict(), expected.state_dict())
                if theirs:
                    load(
                        path,
                        dst := blank(theirs),
                        rules=rules,
                        **options | {"config": model.config},
                    )
                    assert_same(dst, theirs)
    state = blank(state)
    wrong = state | {"model.norm.wieght": torch.zeros(16)}
    for given, words in [(wrong, "nearest names are 'model.norm.weight'"), ([], "must be a dict")]:
        with pytest.raises(PlanError, match=words):
            load(folder / "hf", given)
    assert_same(state, blank(state))


def dtensors_are_saved_without_layouts(rank):
    model, square = tiny(), grid(dp=2, tp=2)
    by_stage = sharded(model, grid(pp=2, dp=2)["dp"]).state_dict()
    for state in (
        sharded(model, square["dp"], square["tp"]).state_dict(),
        sharded(model, None, square["tp"]).state_dict(),
        {name: it for name, it in by_stage.items() if ("layers.0" in name) == (rank < 2)},
    ):
        with shared_folder() as folder:
            save_sharded(f"{folder}/saved", state)
            if rank == 0:
                convert(f"{folder}/saved", f"{folder}/merged", merge=True)
                assert_same(load_file(f"{folder}/merged/model.safetensors"), model.state_dict())
            dist.barrier()
            other = sharded(tiny(seed=1), grid(all=4))
            load(f"{folder}/saved", other)
            assert_same(other.state_dict(), sharded(model, grid(all=4)).state_dict())
            with pytest.raises(PlanError, match="share their memory"):
                load(f"{folder}/saved", tiny(tie_word_embeddings=True))
            layouts = read_layouts(f"{folder}/saved")
            with pytest.raises(PlanError, match="leave it out of layouts"):
                save_sharded(f"{folder}/again", other.state_dict(), layouts)


CHECKS = [
    every_way_to_shard_reaches_every_engine,
    the_recorded_ranks_come_out,
    scales_follow_and_extras_are_left_alone,
    each_call_reads_what_training_has_made,
    a_module_is_followed_into_new_memory,
    wrappers_leave_no_trace_in_names,
    stages_hold_some_layers_each,
    trainers_and_engines_on_other_ranks_and_in_a_subgroup,
    dtensors_are_targets_too,
    a_target_under_fsdp_forgets_what_it_gathered,
    rules_with_no_config_take_the_models,
    faults_are_the_same_on_every_rank,
    checkpoints_fill_live_tensors,
    dtensors_are_saved_without_layouts,
]


def main(names):
    """Run the named checks, or all. What ranks would each load by themselves is loaded first."""
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    for kind in ("Llama", "Qwen2", "Mixtral", "Qwen3Moe"):
        getattr(transformers, f"{kind}ForCausalLM")
    model = transformers.AutoModelForCausalLM.from_pretrained(engine_folder(ENGINES[0]) / "hf")
    if DEVICE == "cpu":  # a step would start CUDA, which does not survive a fork
        torch.optim.SGD(model.parameters()).step()
    for check in [globals()[name] for name in names] or CHECKS:
        print("ok" if forked(4, check) else "failed", check.__name__, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
