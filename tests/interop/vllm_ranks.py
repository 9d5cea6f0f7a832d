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
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="WARNING")

import contextlib
import json
import tempfile
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch.distributed as dist
import vllm.v1.worker.cpu_worker  # or each rank would import it
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.model_loader import base_loader

from tests.interop.forking import forked
from tests.support.engines import read_arrays

SMALL = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 128}
SMALL |= {"kv_cache_memory_bytes": 2**26, "block_size": 32, "enforce_eager": True}


def import_model(folder):
    """Import vLLM's class for a saved model. Call this before forking.

    A class that is registered only by name is inspected in a new Python, which imports all again.
    """
    (name,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    vllm.ModelRegistry.register_model(name, vllm.ModelRegistry.models[name].load_model_cls())


def engine(folder, **options):
    """Start this rank's part of an engine that is tensor-parallel over the ranks of `forked`."""
    rank, ranks = str(dist.get_rank()), dist.get_world_size()
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(ranks))
    # With this launcher, all engines give their shared memory one name and never free it. Use gloo.
    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False
    return vllm.LLM(
        str(folder),
        tensor_parallel_size=ranks,
        distributed_executor_backend="external_launcher",
        skip_tokenizer_init=True,
        **SMALL | options,
    )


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
