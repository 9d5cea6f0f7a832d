"""values.json: what a checkpoint holds beside its tensors, such as the step and learning rate."""

from __future__ import annotations

import posixpath
from typing import TYPE_CHECKING

from planner.checkpoint.errors import CheckpointError
from planner.checkpoint.folders.names import read_json, starts_as
from planner.files import check_keys, check_version

if TYPE_CHECKING:
    from planner.checkpoint.chunks.contents import Contents

VALUES = "values.json"
_FORMAT, _VERSION = "reshard-values", 1


def has_values(folder: str) -> bool:
    """Tell whether a folder has our values.json, rather than another tool's."""
    return starts_as(posixpath.join(folder, VALUES), _FORMAT)


def values_document(contents: Contents) -> dict[str, object] | None:
    """Return what to write, or None if the checkpoint has only tensors."""
    if not contents.values and not contents.unkept:
        return None
    head = {"format": _FORMAT, "version": _VERSION}
    return head | {"values": contents.values, "unkept": contents.unkept}


def read_values(folder: str, contents: Contents) -> None:
    """Take in the values that an earlier conversion kept, so that the next keeps them too."""
    if not has_values(folder):
        return
    document = read_json(path := posixpath.join(folder, VALUES), contents.budget)
    fields = check_keys(document, path, ["format", "version", "values", "unkept"])
    check_version(fields["version"], f"{path}: values", _VERSION)
    if not isinstance(fields["values"], dict) or not isinstance(fields["unkept"], list):
        raise CheckpointError(f"{path} needs a table of values, and a list of unkept names")
    contents.values, contents.unkept = fields["values"], list(map(str, fields["unkept"]))
