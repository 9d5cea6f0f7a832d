"""Write axis names, rank ids and meshes as text that the parsers read back."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Sequence

from placements.text.tokens import plain_text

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
