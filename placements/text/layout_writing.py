"""Write a layout as text that the parsers read back."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Sequence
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


def _sizes_text(sizes: Sequence[int], short: bool) -> str:
    """Return the sizes of a dim's blocks. The short form writes a long run of one size once.

    >>> _sizes_text([3, 3, 3, 3, 3, 1, 0, 0], short=True)
    '3*5/1/0/0'
    """
    parts = []
    for size, run in itertools.groupby(sizes):
        count = len(list(run))
        parts += [f"{size}*{count}"] if short and count > 4 else [str(size)] * count
    return "/".join(parts)


def layout_text(layout: Layout, *, short: bool = False) -> str:
    """Return placements, or a dims_mapping where that shows the order of the axes better.

    The short form is for people. Files list every size, as their formats say.
    """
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
    if sizes := [f"{dim}:{_sizes_text(given, short)}" for dim, given in layout.sizes.items()]:
        parts.append(f"sizes={','.join(sizes)}")
    return "; ".join(parts)
