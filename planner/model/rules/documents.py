"""Find and read the document of some rules: a user's file, a shipped one, or a dict."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from placements import parse_mesh
from placements.errors import brief
from placements.limits import MAX_NESTING
from planner.errors import PlanError
from planner.files import read_document
from planner.model.rules.resizing import given_sizes

_SHIPPED = os.path.join(os.path.dirname(os.path.dirname(__file__)), "shipped")


def shipped_names() -> list[str]:
    """Return the names of the rules that come with the package."""
    return sorted(name.removesuffix(".toml") for name in os.listdir(_SHIPPED))


def shipped_path(name: str) -> str | None:
    """Return the file of the shipped rules with this name, if there are any."""
    name = name.strip().lower()
    return os.path.join(_SHIPPED, f"{name}.toml") if name in shipped_names() else None


def read_rules(path: str | os.PathLike[str]) -> tuple[str, Any, str]:
    """Return the name, the document and the sizes for text such as "llama-tp:pp=2,tp=4"."""
    if not isinstance(path, str | os.PathLike) or "\0" in (text := os.fsdecode(path)):
        raise PlanError(f"rules are given by a path or a name, not {brief(path)}")
    name, _, sizes = text.rpartition(":")
    if not name or "=" not in sizes or os.path.isfile(text):
        name, sizes = text, ""
    if (shipped := shipped_path(name)) and not os.path.isfile(name):
        document = read_document(shipped, "rules file")
        # A system's checkpoint may hold other arrays than its ranks do. NAME-dist describes those.
        if whole := shipped_path(f"{name.strip()}-dist"):
            axes = parse_mesh(document["mesh"]).dim_names
            if not given_sizes(sizes)[0].keys() & set(axes):
                document = read_document(whole, "rules file")
        return name, document, sizes
    if not os.path.exists(name):
        raise PlanError(
            f"there is no rules file {brief(name)}; the shipped rules are "
            f"{', '.join(shipped_names())}, with sizes after a colon as in llama-tp:pp=2,tp=4"
        )
    return name, read_document(name, "rules file"), sizes


def plain_document(value: Any, depth: int = 0) -> Any:
    """Return a document from Python as it would be from a file: dicts with text keys, and lists."""
    if depth > MAX_NESTING:
        raise PlanError("the rules are nested too deeply")
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise PlanError(f"the keys of rules are text, not {brief(key)}")
        return {key: plain_document(item, depth + 1) for key, item in value.items()}
    return (
        [plain_document(item, depth + 1) for item in value]
        if isinstance(value, list | tuple)
        else value
    )
