"""Convert, check, save and load sharded safetensors checkpoints, with no framework.

Names load on first use, so reading shapes imports none of the streaming code.
"""

from typing import TYPE_CHECKING

from planner import lazy

if TYPE_CHECKING:
    from planner.checkpoint.conversion import Summary as Summary
    from planner.checkpoint.conversion import convert as convert
    from planner.checkpoint.conversion import verify as verify
    from planner.checkpoint.errors import CheckpointError as CheckpointError
    from planner.checkpoint.headers import read_layouts as read_layouts
    from planner.checkpoint.headers import read_shapes as read_shapes
    from planner.checkpoint.load import load_sharded as load_sharded
    from planner.checkpoint.save import save_sharded as save_sharded

_HOMES = {
    "CheckpointError": "errors",
    "Summary": "conversion",
    "convert": "conversion",
    "load_sharded": "load",
    "read_layouts": "headers",
    "read_shapes": "headers",
    "save_sharded": "save",
    "verify": "conversion",
}

lazy.export(__name__, _HOMES)
