"""Read what Paddle, PyTorch, JAX, XLA and Shardy print. None of them is imported."""

import re

from placements.errors import PlacementError
from placements.text.description import Description
from placements.text.frameworks import hlo, jax, paddle, shardy, torch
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


def describe_printed(text: str) -> Description:
    """Work out whose printout a text is, and read it."""
    syntax = unquoted(text)
    for pattern, reader in _READERS:
        if re.search(pattern, syntax):
            return reader(text)
    raise PlacementError(
        "this is no layout that is known here; write placements such as S(0),R, or paste "
        "Paddle's dist_attr, a DTensor's spec, a NamedSharding, or an XLA or Shardy sharding"
    )
