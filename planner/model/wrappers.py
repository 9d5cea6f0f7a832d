"""What torch.compile, activation checkpointing and FSDP1 put into the names of what they wrap."""

import re

TORCH_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def wrapper_pattern(*others: str) -> re.Pattern[str]:
    """Return a pattern for those parts of a name, and for some others.

    >>> wrapper_pattern("base_layer").sub("", "_orig_mod.fc.base_layer.weight")
    'fc.weight'
    """
    return re.compile(rf"\b({'|'.join([*TORCH_WRAPPERS, *others])})\.")
