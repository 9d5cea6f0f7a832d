"""Convert, check, save and load sharded safetensors checkpoints, with no framework.

Names load on first use, so reading shapes imports none of the streaming code.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from planner.checkpoint.errors import CheckpointError
    from planner.checkpoint.headers import read_shapes

_MODULES = {
    "CheckpointError": "errors",
    "read_shapes": "headers",
}

__all__ = ["CheckpointError", "read_shapes"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted([*globals(), *__all__])
