"""Write axis names and meshes as text that the parsers read back."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from placements.ranks import rank_list_text
from placements.text.tokens import plain_text

_WORD = re.compile(r"[^\W\d]\w*")


def cut_short(text: str, room: int) -> str:
    """Return at most `room` characters, with a cut between two words or numbers where one fits.

    >>> cut_short("sizes=0:400/400/400", 17)
    'sizes=0:400/...'
    """
    if len(text) <= room:
        return text
    start = text[: room - 2]  # one more than is kept, to see whether the cut is inside a word
    kept = re.sub(r"\w+$|\W$", "", start) or start[:-1]
    return f"{kept}..."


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


def mesh_text(names: Sequence[str], shape: Sequence[int], ranks: Sequence[int]) -> str:
    """Return a mesh as `x=2,y=2`, with `@ranks` unless they are 0..n-1."""
    axes = ",".join(f"{name_text(name)}={size}" for name, size in zip(names, shape))
    return axes if ranks == range(len(ranks)) else f"{axes}@{rank_list_text(ranks)}"
