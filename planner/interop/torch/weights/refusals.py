"""Refuse a state dict that a sync or a load would seem to serve, and would not."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from planner.backends.torch.arrays import Tensor
from planner.errors import PlanError
from planner.extras import load
from planner.interop.torch.internals import (
    gathered_parameters,
    is_fsdp1_copy,
    storage_of,
    submodules_of,
)

FILL_A_COPY = (
    "fill {name: it.clone() for name, it in model.state_dict().items()}, and give that to "
    "model.load_state_dict"
)


def refuse_hidden_tensors(entries: Mapping[str, Any], what: str) -> None:
    """Refuse an optimizer or a list of tensors, which would pass for a value to leave alone."""
    torch = load("torch")
    for key, value in entries.items():
        items = value if isinstance(value, list | tuple) else ()
        has_tensors = any(isinstance(it, torch.Tensor) for it in items)
        is_optimizer = isinstance(value, torch.optim.Optimizer)
        if (has_tensors or is_optimizer) and "_extra_state" not in key:
            raise PlanError(
                f"{what}[{key!r}] is a {type(value).__name__} that has tensors in it; "
                "give them as a dict, or leave it out"
            )


def refuse_gathered(
    given: Mapping[Any, Any], tensors: Mapping[str, Tensor], what: str, *, written: bool
) -> None:
    """Refuse what FSDP has gathered from its shards. Only the shards are the model's state."""
    is_wrapped = any("_fsdp_wrapped_module" in name for name in submodules_of(given))
    if is_wrapped or any(map(is_fsdp1_copy, tensors.values())):
        advice = FILL_A_COPY if written else "pass the module itself"
        raise PlanError(
            f"{what} is a state dict of FullyShardedDataParallel, which is a copy of the "
            f"weights and not the model's own memory; {advice}"
        )
    gathered = set(map(storage_of, gathered_parameters())) - {None}
    for key, tensor in tensors.items():
        if storage_of(tensor) in gathered:
            raise PlanError(
                f"{what}[{key!r}] is the whole copy that fully_shard made for a forward; "
                "pass the module itself"
            )


def refuse_running_engine(given: Any, tensors: Iterable[Tensor], what: str) -> None:
    """Refuse to write the memory of a model that vLLM has finished loading.

    vLLM keeps a list of its layers, which `gc.freeze()` does not hide. It puts them in eval mode
    once it has repacked their weights, so a loader of one's own may still fill them before that.
    """
    reload = sys.modules.get("vllm.model_executor.model_loader.reload.layerwise")
    running = [it for it in getattr(reload, "LAYERWISE_INFO", ()) if not it.training]
    memory = {storage_of(it) for layer in running for it in layer.parameters(recurse=False)}
    if any(given is it for it in running) or (memory - {None}) & set(map(storage_of, tensors)):
        raise PlanError(
            f"{what} has the parameters of a running vLLM, which has repacked them for its "
            "kernels, so writing them would give wrong tokens; use planner.interop.vllm.EngineSync"
        )
