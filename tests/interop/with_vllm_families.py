"""After a sync, a real vLLM at tp=2 must answer to the bit as one that started on the new weights.

.ci/checks/vllm runs this file. Each engine here is a `vllm.LLM` in the trainer's own processes.
"""

import pytest
import torch
import torch.distributed.checkpoint as dcp

from planner.interop.vllm import EngineSync
from tests.checkpoint.stores import reshard
from tests.interop.vllm_ranks import SYNCED, answers, cold_start, engine, on_two_ranks

from tests.interop.vllm_models import FAMILIES, saved, tiny, under_fsdp2  # isort: skip

# To cache a prefix, Mamba 2 needs its state from the middle of a prompt, and vLLM's kernel for CPUs
# gives only the last. So with the cache, even a cold start can fail.
OPTIONS = {"granitemoehybrid": {"enable_prefix_caching": False}}


def test_the_readmes_conversion_for_vllm_answers_as_the_saved_model(tmp_path):
    model, step = tiny("llama", seed=1, dtype=torch.float32), tmp_path / "step-1"
    dcp.save(model.state_dict(), checkpoint_id=step)
    model.config.save_pretrained(step)  # which, unlike the model's own method, names no class
    assert reshard("convert", step, tmp_path / "out", "--hf", "--dtype", "bf16") == 0
    right = cold_start(saved(tmp_path / "right", tiny("llama", seed=1)))
    assert cold_start(tmp_path / "out") == right


@pytest.mark.parametrize("family", FAMILIES)
def test_a_synced_engine_answers_as_a_cold_start(tmp_path, family):
    options = OPTIONS.get(family, {})
    old = saved(tmp_path / "old", tiny(family, seed=0))
    right = cold_start(saved(tmp_path / "new", tiny(family, seed=1)), **options)

    def work(rank):
        # For some families vLLM runs transformers' own classes, and alters them as it starts.
        trainer = under_fsdp2(tiny(family, seed=1, dtype=torch.float32))
        former, llm = under_fsdp2(tiny(family, seed=0)), engine(old, **SYNCED, **options)
        before = answers(llm)  # which also fills the prefix cache
        assert before != right[rank]
        with EngineSync(trainer, [llm]) as sync:
            update = sync()
        assert answers(llm) == right[rank]
        assert (update.version, update.engines) == (1, [llm])
        assert update.busiest_bytes <= 1.05 * update.floor_bytes

        # And back again, a few tensors at a time, as when a worker has no memory to stage them.
        EngineSync(former, [llm], max_staging="100kB")()
        assert answers(llm) == before

    on_two_ranks(work)
