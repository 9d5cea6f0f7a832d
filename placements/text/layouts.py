"""Read a layout from text, in the short notations or as a framework prints it."""

import re
from collections.abc import Sequence
from typing import Any

from placements.errors import PlacementError
from placements.layout import Layout
from placements.mesh import ProcessMesh
from placements.reading import check_mesh, read_shape
from placements.text.description import Description
from placements.text.meshes import parse_mesh
from placements.text.notation import placements_from, read_suffixes, read_values
from placements.text.tokens import Tokens, plain_text, unquoted

ARROW = re.compile(r"--?>|\u2192")
# None of these can occur in the short notations, so those never load the frameworks' readers.
_PRINTED = re.compile(
    r"<|@|mappings?\s*+[:=]\s*+\[|(?:Tensor|Sharding|ShapedArray)\(|\b(?:DTensor)?Spec\("
    r"|\{\s*+(?:devices\s*+=|maximal\s|(?:unreduced|manual|unknown)\s*+\}|replicated\s*+m)"
    r"|\{\s*+(?:single_device|maximal_mesh|mesh)\["
    r"|sharding\s*+=|\[\s*+(?:[0-9]++\s*+,\s*+){0,32}[0-9]++\{"
    r"|\A\s*+(?:bool|(?:b?float|u?int|complex|b?f|[iuc])[0-9]\w*+)\["
)
# torch writes _StridedShard, or runs placements together. We write `_S(0,2),S(0)`, with a comma.
_TORCH_STRIDED = re.compile(r"_StridedShard\(|_S\([^()]*+\)[RPS_]|[RP)]_S\(")
_LABEL = re.compile(r"\s*+(?:placements|spec)\s*+[=:]")
_SUFFIX = re.compile(r";\s*+(?:partial|split|sizes)\s*+[=:]", re.IGNORECASE)


def parse_layout(
    text: str,
    *,
    mesh: ProcessMesh | str | None = None,
    shape: Sequence[int] | None = None,
    dtype: Any = None,
) -> Layout:
    """Read placements (`S(0),R`), a dims_mapping (`[x, None]`), or what a framework prints.

    `mesh`, `shape` and `dtype` may be left out where the text has them, and must agree with it
    otherwise. The dtype is float32 if neither gives one.

    >>> parse_layout("[x, None]; partial=y:max", mesh="x=2,y=2", shape=(8, 6)).placements
    (Shard(0), Partial('max'))
    >>> parse_layout("float32[8@y,6]", mesh="x=2,y=2").local_shape(0)
    (4, 6)
    """
    mesh = parse_mesh(mesh) if isinstance(mesh, str) else mesh
    if mesh is not None:
        check_mesh(mesh)
    return describe(text).layout(mesh, None if shape is None else read_shape(shape, 1), dtype)


def describe(text: str) -> Description:
    """Read all that a text says by itself."""
    text = plain_text(text, "a layout")
    syntax = unquoted(text)
    if ARROW.search(syntax):
        raise PlacementError(
            "an arrow joins two layouts; pass each side by itself (`reshard plan` also takes "
            "two sides as --src, with no --dst)"
        )
    if _PRINTED.search(syntax):
        from placements.text.frameworks import describe_printed

        end = suffix.start() if (suffix := _SUFFIX.search(syntax)) else len(text)
        found = describe_printed(text[:end])
        found.suffixes = read_suffixes(Tokens(text, end))
        return found
    tokens = Tokens(text, label.end() if (label := _LABEL.match(syntax)) else 0)
    values = read_values(tokens)
    return Description(
        lambda mesh, shape: (mesh, placements_from(values, mesh, shape)),
        torch=bool(_TORCH_STRIDED.search(syntax)),
        suffixes=read_suffixes(tokens),
    )
