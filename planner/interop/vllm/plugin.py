"""The entry point that vLLM calls as it starts. Only an engine that asks for us loads the rest."""

import contextlib
import importlib

BACKEND = "reshard"


def register() -> None:
    """Offer vLLM the weight-transfer backend "reshard"."""
    engines = importlib.import_module("vllm.distributed.weight_transfer.factory")
    with contextlib.suppress(ValueError):  # vLLM may load its plugins more than once
        engines.WeightTransferEngineFactory.register_engine(
            BACKEND, "planner.interop.vllm.backend", "ReshardBackend"
        )
