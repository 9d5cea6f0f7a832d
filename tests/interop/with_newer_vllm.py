"""EngineSync into vLLM 0.36, which reloads in another way, against a cold start.

.ci/checks/vllm runs this file with 0.36's Python over the kernels of 0.32. That loads a model and
cannot generate, so we compare what the layers hold.
"""

from unittest import mock

import pytest

from planner.interop.vllm import EngineSync
from planner.interop.vllm.reloading import _can_reload_directly
from tests.interop.vllm_models import saved, tiny, under_fsdp2
from tests.interop.vllm_ranks import SYNCED, cold_start, engine, held, on_two_ranks

# isort: split
import vllm
from vllm.model_executor.layers import utils
from vllm.platforms import CpuArchEnum


def let_start_without_triton(monkeypatch):
    """Only generating needs it. vLLM runs without it on other CPUs, and refuses to on x86."""
    platform = type(vllm.platforms.current_platform)
    check = platform.check_and_update_config

    def lenient(config):
        with mock.patch.object(platform, "get_cpu_architecture", lambda: CpuArchEnum.OTHER):
            check(config)

    monkeypatch.setattr(platform, "check_and_update_config", staticmethod(lenient))
    monkeypatch.setattr(platform, "uses_standalone_cpu_model_runner", staticmethod(lambda: True))


@pytest.mark.parametrize(
    ("family", "is_direct"), [("llama4_text", True), ("deepseek_v3", True), ("qwen3_moe", False)]
)
def test_a_synced_engine_holds_what_a_cold_start_does(tmp_path, monkeypatch, family, is_direct):
    assert vllm.__version__.startswith("0.36.")
    if is_direct:  # for which a layer must keep its weight, as it does on a GPU
        pack = utils.dispatch_cpu_unquantized_gemm
        monkeypatch.setattr(utils, pack.__name__, lambda layer, *_, **__: pack(layer, False))
    let_start_without_triton(monkeypatch)
    old = saved(tmp_path / "old", tiny(family, seed=0))
    right = cold_start(saved(tmp_path / "new", tiny(family, seed=1)), held)

    def work(rank):
        llm = engine(old, **SYNCED)
        before = held(llm)
        assert llm.apply_model(_can_reload_directly) == [is_direct]
        EngineSync(under_fsdp2(tiny(family, seed=1)), llm)()
        assert held(llm) == right[rank] != before
        EngineSync(under_fsdp2(tiny(family, seed=0)), llm, max_staging="100kB")()
        assert held(llm) == before

    on_two_ranks(work)
