"""Write meshes and layouts as text that the parsers read back."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from placements.text.tokens import plain_text

if TYPE_CHECKING:
    from placements.layout import Layout

# Placements without parentheses, alone or run together: R, P, S0, RS1, Replicate.
BARE_PLACEMENTS = re.compile(r"replicated?|partial|(?:[rp]|s\d+)+", re.IGNORECASE | re.ASCII)
_WORD = re.compile(r"[^\W\d]\w*")


def name_text(name: str) -> str:
    """Return an axis name as it was typed, in quotes unless it is a plain word in some script.

    >>> print(name_text("données"), name_text("données 2"))
    données "données 2"
    """
    if _WORD.fullmatch(name):
        return name
    # Escape what a terminal would not show, and what the parsers take for typography.
    return "".join(
        c if c.isprintable() and plain_text(c, "a name") == c else json.dumps(c)[1:-1]
        for c in json.dumps(name, ensure_ascii=False)
    )


def _entry_text(name: str) -> str:
    """Return an axis name for a dims_mapping, where some plain words mean something else."""
    reserved = name.lower() in ("none", "null") or BARE_PLACEMENTS.fullmatch(name)
    return json.dumps(name) if reserved else name_text(name)


def ranks_text(ranks: Sequence[int]) -> str:
    """Return rank ids with their runs shortened.

    >>> ranks_text([4, 5, 6, 7, 0, 2])
    '4-7,0,2'
    """
    if isinstance(ranks, range) and len(ranks) > 2:
        return f"{ranks[0]}-{ranks[-1]}"
    parts = []
    for _, pairs in itertools.groupby(enumerate(ranks), key=lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        parts.append(f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)))
    return ",".join(parts)


def mesh_text(names: Sequence[str], shape: Sequence[int], ranks: Sequence[int]) -> str:
    """Return a mesh as `x=2,y=2`, with `@ranks` unless they are 0..n-1."""
    axes = ",".join(f"{name_text(name)}={size}" for name, size in zip(names, shape))
    return axes if ranks == range(len(ranks)) else f"{axes}@{ranks_text(ranks)}"


def layout_text(layout: Layout) -> str:
    """Return placements, or a dims_mapping where that shows the order of the axes better."""
    names = layout.mesh.dim_names
    mapping = layout.multi_dims_mapping
    if layout.split_factors or all(list(axes) == sorted(axes) for axes in mapping):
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
