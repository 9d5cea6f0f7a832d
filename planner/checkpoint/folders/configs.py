"""Read a model's config.json from beside its checkpoint, on a disk or in a store."""

from __future__ import annotations

import posixpath
from typing import Any

from planner.checkpoint.folders.names import CONFIG
from planner.checkpoint.storage.files import is_file, is_folder, is_listed, read_text
from planner.model.families.config import (
    MODELOPT,
    ModelConfig,
    config_of,
    parse_config,
    read_config,
)


def config_document(path: str) -> dict[str, Any]:
    """Return a config as its file has it."""
    return parse_config(read_text(path, "model config"), path)


def config_at(path: str) -> ModelConfig:
    """Return the keys of a config, given its path or its folder's. A folder need not have one."""
    if is_folder(path) and not is_listed(path := posixpath.join(path, CONFIG)):
        return read_config(None)
    quantiser = posixpath.join(posixpath.dirname(path), MODELOPT)
    return config_of(
        config_document(path),
        path,
        lambda: config_document(quantiser) if is_file(quantiser) else None,
    )
