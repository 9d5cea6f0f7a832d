"""Read what Paddle, PyTorch, JAX, XLA and Shardy print. None of them is imported."""

import re

from placements.errors import PlacementError
from placements.text.description import Description
from placements.text.frameworks import hlo, jax, paddle, shardy, torch
from placements.text.frameworks.meshes import find_mesh
from placements.text.tokens import unquoted

# The first that matches wins, so a form comes before those that it may contain.
_READERS = (
    (r"\bDTensor(?:Spec)?\(", torch.read_repr),
    (r"\bSpec\(", torch.read_short_spec),
    (r"\bTensor\(|pd_dist\.|mappings?\s*+[:=]\s*+\[", paddle.read),
    (r"\bNamedSharding\(", jax.read_named_sharding),
    (r"\bSingleDeviceSharding\(", jax.read_single_device),
    (shardy.START, shardy.read),
    (rf"mhlo\.sharding|{hlo.START}", hlo.read),
    (jax.ARRAY_TYPE, jax.read_array_type),
    (r"\A\s*+\[[^{]*+\{", jax.read_tile_type),
)
# Each of these occurs once for each layout of its kind. A reader would stop at the first of two.
_ONE_EACH = (
    r"\bSpec\(",
    r"\bplacements\s*+[:=]|mappings?\s*+[:=]\s*+\[",
    r"\bSingleDeviceSharding\(",
    r"\b(?:P|PartitionSpec)\((?=\s*+(?:\"|None\b|\(|\)|(?:un)?reduced=))",
    shardy.START,
    rf"(?<!dims=){hlo.START}",
    r"(?<!Spec\()\b\w++\[[0-9,]*+@",
)
# A Shardy sharding names or holds its mesh, so no other mesh in that syntax is its own.
_OWN_MESH = re.compile(r"sdy\.mesh|\{mesh\[")


def _check_one_layout(syntax: str) -> None:
    """Refuse a text with two layouts, such as a message that lists an operation's arguments."""
    kinds = [pattern for pattern in _ONE_EACH if re.search(pattern, syntax)]
    specs = re.finditer(r"\b(?:Spec|SingleDeviceSharding)\(", syntax)
    if len(kinds) > 1 or (next(specs, None) and next(specs, None)):
        raise PlacementError("the text has several layouts; pass one layout at a time")


def describe_printed(text: str) -> Description:
    """Work out whose printout a text is, and read it."""
    syntax = unquoted(text)
    for pattern, reader in _READERS:
        if re.search(pattern, syntax):
            _check_one_layout(syntax)
            found = reader(text)
            if found.mesh is None and not (reader is shardy.read and _OWN_MESH.search(syntax)):
                found.mesh = find_mesh(text)
            return found
    raise PlacementError(
        "this is no layout that is known here; write placements such as S(0),R, or paste "
        "Paddle's dist_attr, a DTensor's spec, a NamedSharding, or an XLA or Shardy sharding"
    )
