"""Convert, check, save and load sharded safetensors checkpoints, with no framework.

Names load on first use, so reading shapes imports none of the streaming code.
"""

from typing import TYPE_CHECKING

from planner import lazy

if TYPE_CHECKING:
    from planner.checkpoint.conversion import Summary, convert, verify
    from planner.checkpoint.errors import CheckpointError
    from planner.checkpoint.headers import read_layouts, read_shapes
    from planner.checkpoint.loading import load_sharded
    from planner.checkpoint.saving import save_sharded

_HOMES = {
    "CheckpointError": "errors",
    "Summary": "conversion",
    "convert": "conversion",
    "load_sharded": "loading",
    "read_layouts": "headers",
    "read_shapes": "headers",
    "save_sharded": "saving",
    "verify": "conversion",
}

__all__ = [
    "CheckpointError",
    "Summary",
    "convert",
    "load_sharded",
    "read_layouts",
    "read_shapes",
    "save_sharded",
    "verify",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy.exports(__name__, _HOMES)
