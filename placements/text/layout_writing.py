"""Write a layout as text that the parsers read back."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING

from placements.text.writing import name_text

if TYPE_CHECKING:
    from placements.layout import Layout

# Placements without parentheses, alone or run together: R, P, S0, RS1, Replicate.
BARE_PLACEMENTS = re.compile(r"replicated?|partial|(?:[rp]|s\d+)+", re.IGNORECASE | re.ASCII)


def _entry_text(name: str) -> str:
    """Return an axis name for a dims_mapping, where some plain words mean something else."""
    reserved = name.lower() in ("none", "null") or BARE_PLACEMENTS.fullmatch(name)
    return json.dumps(name) if reserved else name_text(name)


def layout_text(layout: Layout) -> str:
    """Return placements, or a dims_mapping where that shows the order of the axes better."""
    names = layout.mesh.dim_names
    mapping = layout.multi_dims_mapping
    if layout.deals_in_turn or all(list(axes) == sorted(axes) for axes in mapping):
        parts = [",".join(map(str, layout.placements))]
    else:
        entries = []
        for axes in mapping:
            text = ", ".join(_entry_text(names[axis]) for axis in axes)
            entries.append(f"({text})" if len(axes) > 1 else text or "None")
        parts = [f"[{', '.join(entries)}]"]
        if ops := [f"{name_text(names[a])}:{op}" for a, op in layout.partial_status.items()]:
            parts.append(f"partial={','.join(ops)}")
    if layout.split != "chunk":
        parts.append(f"split={layout.split}")
    if sizes := [f"{dim}:{'/'.join(map(str, given))}" for dim, given in layout.sizes.items()]:
        parts.append(f"sizes={','.join(sizes)}")
    return "; ".join(parts)
