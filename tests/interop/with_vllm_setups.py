"""EngineSync from each kind of trainer, and into each kind of engine, against a cold start.

.ci/checks/vllm runs this file. Each engine here is a `vllm.LLM`.
"""

import copy
import multiprocessing
import os
import sys
import types
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import vllm
from torch.distributed import fsdp
from torch.distributed.tensor import init_device_mesh

from planner.checkpoint import convert
from planner.interop.torch import WeightSync, load
from planner.interop.vllm import EngineSync, reloading
from tests.interop.live_models import sharded
from tests.interop.on_adapters import adapted, merged
from tests.interop.together import refused
from tests.interop.vllm_models import saved, tiny, under_fsdp2
from tests.interop.vllm_ranks import (
    SMALL,
    SYNCED,
    answers,
    cold_start,
    engine,
    held,
    import_model,
    on_two_ranks,
    use_gloo,
)

NO_BIASES = {"attention_bias": False, "mlp_bias": False}


def llama(seed, dtype=torch.float32, **keys):
    return tiny("llama", seed, dtype, **NO_BIASES | keys)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("old"), llama(0, torch.bfloat16))


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("new"), llama(1, torch.bfloat16))


@pytest.fixture(scope="module")
def right(new):
    return cold_start(new)


def under_fsdp1(model, **options):
    policy = fsdp.wrap.ModuleWrapPolicy({type(it) for it in model.modules() if hasattr(it, "mlp")})
    cpu = torch.device("cpu")
    return fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=cpu, **options)


def mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[: len(shape)])


def after_a_forward(trainer):
    """FSDP then keeps whole parameters, beside its shards."""
    trainer(torch.arange(8)[None])
    return trainer


TRAINERS = {
    "FSDP2": lambda it: after_a_forward(under_fsdp2(it)),
    "FSDP2, offloaded": lambda it: under_fsdp2(it, offload_policy=fsdp.CPUOffloadPolicy(False)),
    "HSDP": lambda it: under_fsdp2(it, mesh(2, 1)),
    "TP": lambda it: sharded(it, tp=mesh(2)),
    "FSDP1": under_fsdp1,
    "FSDP1, with its own parameters": lambda it: under_fsdp1(it, use_orig_params=True),
    "FSDP1, offloaded": lambda it: under_fsdp1(it, cpu_offload=fsdp.CPUOffload(True)),
    "DDP": torch.nn.parallel.DistributedDataParallel,
    "all on rank 1": lambda it: it if dist.get_rank() == 1 else None,
}


def test_every_kind_of_trainer(old, new, right, tmp_path):
    convert(new, tmp_path / "megatron", to="megatron:tp=2")

    def work(rank):
        llm = engine(old, **SYNCED)
        before, back = answers(llm), EngineSync(llama(0), llm)
        syncs = {name: EngineSync(wrap(llama(1)), llm) for name, wrap in TRAINERS.items()}
        shards = safetensors.torch.load_file(sorted(tmp_path.glob("megatron/*.safetensors"))[rank])
        syncs["Megatron"] = EngineSync(shards, llm, src_rules="megatron:tp=2", config=new)
        for name, sync in syncs.items():
            sync()
            assert answers(llm) == right[rank], name
            back()
            assert answers(llm) == before != right[rank], name

    on_two_ranks(work)


def test_each_call_sends_what_training_has_made(old, tmp_path):
    seen = [tmp_path / f"{rank}.pt" for rank in range(2)]

    def work(rank):
        llm, trainer = engine(old, **SYNCED), under_fsdp2(llama(0))
        sync, optimizer = EngineSync(trainer, llm), torch.optim.SGD(trainer.parameters(), lr=0.1)
        for version in (1, 2):
            trainer(tokens := torch.arange(9)[None], labels=tokens).loss.backward()
            optimizer.step()
            assert sync().version == version
        whole = {name: it.full_tensor() for name, it in trainer.state_dict().items()}
        torch.save((answers(llm), whole), seen[rank])

    import_model(old)
    on_two_ranks(work)
    (model := llama(0, torch.bfloat16)).load_state_dict(torch.load(seen[0])[1])
    assert [torch.load(it)[0] for it in seen] == cold_start(saved(tmp_path / "new", model))


def test_adapters_are_merged_on_the_way(old, tmp_path):
    targets = ["embed_tokens", "q_proj", "v_proj", "up_proj", "down_proj"]
    model = adapted(llama(1), target_modules=targets, modules_to_save=["lm_head"])
    assert isinstance(model, peft.PeftModel)
    right = cold_start(saved(tmp_path / "merged", merged(model).bfloat16()))

    def work(rank):
        llm = engine(old, **SYNCED)
        for wrap in (under_fsdp2, lambda it: under_fsdp1(it, use_orig_params=True)):
            EngineSync(llama(0), llm)()
            EngineSync(wrap(copy.deepcopy(model)), llm, max_scratch="64kB")()
            assert answers(llm) == right[rank]

    on_two_ranks(work)


def rounded_to_fp8(weight, scale):
    """Stands for the one kernel of vLLM's quantising that its build for CPUs lacks."""
    return (weight.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


@pytest.mark.parametrize(
    ("options", "look"),
    [
        pytest.param({"enable_lora": True}, answers, id="lora"),
        pytest.param({"quantization": "fp8"}, held, id="fp8"),
        pytest.param({"dtype": "float32"}, answers, id="float32"),
    ],
)
def test_every_kind_of_engine(old, new, options, look, monkeypatch):
    monkeypatch.setattr("vllm._custom_ops.scaled_fp8_quant", rounded_to_fp8)
    right = cold_start(new, look, **options)
    assert look is answers or "float8" in str(right)

    def work(rank):
        llm = engine(old, **SYNCED, **options)
        before = look(llm)
        EngineSync(under_fsdp2(llama(1, torch.bfloat16)), llm)()
        assert look(llm) == right[rank] != before
        EngineSync(under_fsdp2(llama(0)), llm, max_staging=0)()
        assert look(llm) == before

    on_two_ranks(work)


def test_an_engine_that_started_on_no_weights(old, right):
    def work(rank):
        llm = engine(old, **SYNCED, load_format="dummy")
        EngineSync(under_fsdp2(llama(1)), llm)()
        assert answers(llm) == right[rank]

    on_two_ranks(work)


def test_a_half_written_model_gives_no_token_even_if_it_is_resumed(old):
    def work(rank):
        llm = engine(old, **SYNCED)
        with mock.patch.object(reloading._LayerByLayer, "finish", side_effect=MemoryError):
            refused(EngineSync(llama(1), llm), "stays paused")
        assert llm.llm_engine.is_sleeping()
        llm.wake_up(["scheduling"])
        with pytest.raises(RuntimeError, match="a weight sync failed half way"):
            answers(llm)

    import_model(old)
    on_two_ranks(work)


def test_a_lone_trainer_and_an_llm_with_workers_of_its_own(old, right):
    def work():
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
        vllm.envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"
        use_gloo()
        llm = vllm.LLM(str(old), tensor_parallel_size=2, skip_tokenizer_init=True, **SMALL | SYNCED)
        try:
            EngineSync(llama(1), llm)()
            assert answers(llm) == right[0] and not dist.is_initialized()
        finally:
            llm.llm_engine.engine_core.shutdown()

    (process := multiprocessing.get_context("fork").Process(target=work)).start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize("saves_its_head", [False, True])
def test_a_tied_engine_refuses_a_head_of_the_trainers_own(tmp_path, saves_its_head):
    """Given a head that equals the embedding, vLLM loads both, and only then ties them."""
    folder = saved(tmp_path, model := llama(0, torch.bfloat16, tie_word_embeddings=True))
    if saves_its_head:
        both = {name: it.clone() for name, it in model.state_dict().items()}
        safetensors.torch.save_file(both, folder / "model.safetensors")

    def work(rank):
        llm = engine(folder, **SYNCED)
        before = answers(llm)
        refused(EngineSync(llama(1), llm), "the same tie_word_embeddings")
        EngineSync(llama(1, tie_word_embeddings=True), llm)()
        assert answers(llm) != before
        EngineSync(model, llm)()
        assert answers(llm) == before

    import_model(folder)
    on_two_ranks(work)


def test_what_would_go_wrong_is_refused_and_changes_nothing(old, new):
    def work(rank):
        llm = engine(old, **SYNCED)
        before = answers(llm)

        def sync(model, **options):
            return lambda: EngineSync(model, llm, **options)()

        refused(sync(llama(1, num_hidden_layers=1)), "num_hidden_layers is 1 in the trainer and 2")
        refused(sync(llama(1, vocab_size=140)), "vocab_size")
        refused(sync(llama(1, head_dim=64)), "head_dim")
        refused(sync(llama(1, attention_bias=True)), "no place for", "bias")
        refused(sync(tiny("qwen3", 1, tie_word_embeddings=False)), "q_norm")
        refused(sync(llama(rank)), "differ")
        state = llama(1).state_dict()
        del state["model.norm.weight"]
        refused(sync(state), "model.norm.weight")
        (huge := llama(1)).lm_head.weight.data[3] = 3.4e38
        refused(sync(huge), "lm_head.weight", "bfloat16")

        # On a CPU vLLM never sleeps, so this is its allocator's record of weights that do.
        asleep = {0: types.SimpleNamespace(tag="weights", is_asleep=True)}
        allocator = types.SimpleNamespace(instance=types.SimpleNamespace(pointer_to_data=asleep))
        with pytest.MonkeyPatch.context() as patch:
            module = types.SimpleNamespace(CuMemAllocator=allocator)
            patch.setitem(sys.modules, "vllm.device_allocator.cumem", module)
            refused(sync(llama(1)), "wake_up")

        (running,) = llm.apply_model(lambda model: model)
        for dst in (running, dict(running.named_parameters())):
            refused(lambda: WeightSync(llama(1), dst, dst_rules="vllm:tp=2"), "EngineSync")  # noqa: B023
            refused(lambda: load(new, dst, rules="vllm:tp=2"), "EngineSync")  # noqa: B023
        assert answers(llm) == before

    import_model(old)
    on_two_ranks(work)
