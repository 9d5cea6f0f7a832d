"""Refuse to write a checkpoint beside files that belong to another model.

`force` replaces a folder's checkpoint, and removes nothing else. But whoever loads the folder
would take its old tokenizer, config or weights for the new model's.
"""

from __future__ import annotations

import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

from planner.checkpoint.folders.assets import (
    COMPANIONS,
    assets_in,
    has_tokenizer,
    is_asset,
    is_tokenizer,
)
from planner.checkpoint.folders.configs import config_document
from planner.checkpoint.folders.finding import weights_among
from planner.checkpoint.folders.names import (
    ADAPTER_CONFIG,
    CONFIG,
    DCP_METADATA,
    MEGATRON_BACKENDS,
    MEGATRON_VALUES,
)
from planner.checkpoint.formats.manifest import Tensor
from planner.checkpoint.formats.tensorfile import FLOATS
from planner.checkpoint.headers import read_layouts
from planner.checkpoint.storage.files import have_same_bytes, is_file
from planner.errors import PlanError
from planner.files import recording_inputs
from planner.model.names import is_adapter

# Keys that differ between two saves of one model.
_INCIDENTAL = {"dtype", "torch_dtype", "transformers_version", "_name_or_path", "use_cache"}


@recording_inputs()  # what is read here is not the command's input, and may be replaced
def check_leftovers(
    out: str,
    kept: list[str],
    tensors: Mapping[str, Tensor],
    config: Mapping[str, Any],
    asset_folders: Sequence[str] = (),
) -> None:
    """Check the names in `out` that would stay.

    `tensors` and `config` are the new model's, and `asset_folders` have its tokenizer, if any do.
    """
    if not kept:
        return
    stale = weights_among(out, kept)
    # Beside any .metadata, these two say that it is Megatron's, and give it that run's arguments.
    if MEGATRON_VALUES in kept and is_file(posixpath.join(out, DCP_METADATA)):
        stale += [name for name in (MEGATRON_VALUES, MEGATRON_BACKENDS) if name in kept]
    described = [name for name in kept if is_asset(name) or name in (CONFIG, *COMPANIONS)]
    if described and not _is_same_model(out, tensors, config):
        stale += described
    elif described:
        own = assets_in(*asset_folders)
        stale += [name for name in described if _contradicts(out, name, tensors, own)]
    if stale:
        raise PlanError(
            f"{out} has {', '.join(stale)}, which the new checkpoint would not replace, and which "
            "would be taken for its own; move or remove what is stale, or choose another folder"
        )


def _is_same_model(out: str, tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> bool:
    """Compare the configs, or without two of them the shapes. An empty folder is any model's."""
    if config and is_file(path := posixpath.join(out, CONFIG)):
        try:
            return _agree(config_document(path), config)
        except PlanError:
            return False
    try:
        old = read_layouts(out)
    except PlanError:
        return True
    return {name: it.shape for name, it in old.items()} == {
        name: it.layout.shape for name, it in tensors.items()
    }


def _agree(old: Any, new: Any) -> bool:
    """Compare the keys that two configs both have, since `--hf` adds some."""
    if not isinstance(old, Mapping) or not isinstance(new, Mapping):
        return bool(old == new)
    return all(_agree(old[key], new[key]) for key in (old.keys() & new.keys()) - _INCIDENTAL)


def _contradicts(
    out: str, name: str, tensors: Mapping[str, Tensor], own: Mapping[str, str]
) -> bool:
    """Tell whether a file does not fit the new tensors, or the assets that came with them."""
    if name == ADAPTER_CONFIG:
        return not is_adapter(tensors)
    if name in COMPANIONS:  # a quantiser's
        return all(it.code in FLOATS for it in tensors.values())
    if name in own:
        return not have_same_bytes(posixpath.join(out, name), own[name])
    return is_tokenizer(name) and has_tokenizer(own)
