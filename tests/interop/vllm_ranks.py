"""Run the real vLLM on this CPU, with a forked process for each rank.

Importing vLLM takes far longer than starting a tiny model, so it is done once, here. Import this
file only in the environment that .ci/checks/vllm makes.

    def work(rank, folder):
        llm = engine(folder)

    assert forked(2, work, folder)
"""

import os

# vLLM reads some of these when it is imported.
os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1")
os.environ.update(VLLM_CPU_OMP_THREADS_BIND="nobind", OMP_NUM_THREADS="1")
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")
os.environ.update(TORCHDYNAMO_DISABLE="1")  # even an eager engine would compile some functions

import contextlib
import json
import tempfile
import zlib
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch
import torch.distributed as dist
import vllm.v1.worker.cpu_worker  # or each rank would import it
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader import base_loader

import planner.interop.vllm.backend  # noqa: F401, or each rank would import it
from tests.interop.forking import forked
from tests.support.engines import read_arrays

SMALL = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 128}
SMALL |= {"kv_cache_memory_bytes": 2**26, "block_size": 32, "enforce_eager": True}
SYNCED = {"weight_transfer_config": {"backend": "reshard"}}
PROMPTS = [list(range(3, 73)), [9, 4, 100]]  # the first fills two blocks of the prefix cache
_STARTED = []  # an LLM that is freed takes torch.distributed down with it
get_quantization_config("fp8")  # which imports all the methods, as each engine would


def import_model(folder):
    """Import vLLM's class for a saved model. Call this before forking.

    A class that is registered only by name is inspected in a new Python, which imports all again.
    """
    (name,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    vllm.ModelRegistry.register_model(name, vllm.ModelRegistry.models[name].load_model_cls())


def use_gloo():
    """Keep an engine's sums out of shared memory, where ranks spin, and engines share one name."""
    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False


def engine(folder, **options):
    """Start this rank's part of an engine that is tensor-parallel over the ranks of `forked`."""
    rank, ranks = str(dist.get_rank()), dist.get_world_size()
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(ranks))
    use_gloo()
    llm = vllm.LLM(
        str(folder),
        tensor_parallel_size=ranks,
        distributed_executor_backend="external_launcher",
        skip_tokenizer_init=True,
        **SMALL | options,
    )
    _STARTED.append(llm)
    return llm


def answers(llm):
    """Return the tokens that an engine picks for some prompts, with its best log-probabilities."""
    greedy = vllm.SamplingParams(max_tokens=4, temperature=0, logprobs=5, ignore_eos=True)
    found = []
    for prompt in PROMPTS:  # one by one, since a batch's sums depend on what else is in it
        (result,) = llm.generate({"prompt_token_ids": prompt}, greedy, use_tqdm=False)
        steps = zip(result.outputs[0].token_ids, result.outputs[0].logprobs)
        found += [[token, sorted(it.logprob for it in best.values())] for token, best in steps]
    return found


def held(llm):
    """Return a digest of each of a rank's weights, for an engine that cannot generate here."""
    (model,) = llm.apply_model(lambda model: model)
    found = dict(model.named_parameters())
    for name, layer in model.named_modules():
        # A kernel on the CPU keeps its weight to itself, and gives it back for an identity matrix.
        if getattr(layer, "cpu_linear", None) and hasattr(layer, "input_size"):
            width = getattr(layer, "input_size_per_partition", layer.input_size)
            found[name] = layer.cpu_linear(torch.eye(width).bfloat16(), layer.weight, None)
    flat = {name: it.detach().contiguous().view(-1).view(torch.uint8) for name, it in found.items()}
    return {name: [str(found[name].dtype), zlib.crc32(it.numpy())] for name, it in flat.items()}


def on_two_ranks(work, *arguments):
    assert forked(2, work, *arguments, library="gloo")


def cold_start(folder, look=answers, **options):
    """Return what `look` sees on each rank of an engine that starts from a folder."""

    def work(rank):
        (folder / f"{rank}.seen").write_text(json.dumps(look(engine(folder, **options))))

    import_model(folder)
    on_two_ranks(work)
    return [json.loads((folder / f"{rank}.seen").read_text()) for rank in range(2)]


def held_after_loading(folder, ranks):
    """Return each rank's {name: array} after load_weights, before any kernel repacks a weight."""
    import_model(folder)
    with tempfile.TemporaryDirectory() as out:
        assert forked(ranks, _load_and_save, folder, out, library="gloo"), "vLLM failed"
        return [read_arrays(f"{out}/{rank}") for rank in range(ranks)]


class _Loaded(BaseException):
    """Stops an engine's start. vLLM would log an Exception as a failure."""


def _load_and_save(rank, folder, out):
    def save_and_stop(model, *_):
        held = {name: it.data.contiguous() for name, it in model.named_parameters()}
        safetensors.torch.save_file(held, f"{out}/{rank}")
        raise _Loaded

    with (
        mock.patch.object(base_loader, "process_weights_after_loading", save_and_stop),
        contextlib.suppress(_Loaded),
    ):
        engine(folder)
