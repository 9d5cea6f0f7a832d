"""EngineSync into vLLM 0.36, which reloads in another way, against a cold start.

.ci/checks/vllm runs this file with 0.36's Python over the kernels of 0.32. That loads a model and
cannot generate, so we compare what the layers hold.
"""

from unittest import mock

import pytest
import torch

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


def choose_who_keeps_weights(monkeypatch, the_layers):
    """A direct reload needs them in their layers, as on a GPU. On most CPUs a kernel takes them."""
    pack = utils.dispatch_cpu_unquantized_gemm

    def pack_as_chosen(layer, remove_weight):
        is_taken = remove_weight and not the_layers
        pack(layer, is_taken)
        if is_taken and layer.weight.ndim == 2:  # this CPU has no kernel for bfloat16
            weight = layer.weight.detach()
            layer.cpu_linear = lambda x, _, bias: torch.nn.functional.linear(x, weight, bias)
            layer.weight = torch.nn.Parameter(weight.new_empty(0), requires_grad=False)

    monkeypatch.setattr(utils, pack.__name__, pack_as_chosen)


@pytest.mark.parametrize(
    ("family", "is_direct"), [("llama4_text", True), ("deepseek_v3", True), ("qwen3_moe", False)]
)
def test_a_synced_engine_holds_what_a_cold_start_does(tmp_path, monkeypatch, family, is_direct):
    assert vllm.__version__.startswith("0.36.")
    choose_who_keeps_weights(monkeypatch, the_layers=is_direct)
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
