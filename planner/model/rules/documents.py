"""Find and read the document of some rules: a user's file, a shipped one, or a dict."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from placements import parse_mesh
from placements.errors import brief
from placements.limits import MAX_NESTING
from planner.errors import PlanError
from planner.files import check_local, read_document
from planner.model.rules.resizing import given_sizes

_SHIPPED = os.path.join(os.path.dirname(os.path.dirname(__file__)), "shipped")


def shipped_names() -> list[str]:
    """Return the names of the rules that come with the package."""
    return sorted(name.removesuffix(".toml") for name in os.listdir(_SHIPPED))


def shipped_path(name: str) -> str | None:
    """Return the file of the shipped rules with this name, if there are any."""
    name = name.strip().lower()
    return os.path.join(_SHIPPED, f"{name}.toml") if name in shipped_names() else None


def whole_tensors_path(name: str) -> str | None:
    """Return NAME-dist.toml, for a system whose checkpoint has other arrays than its ranks do."""
    return shipped_path(f"{name.strip()}-dist")


def read_rules(path: str | os.PathLike[str]) -> tuple[str, Any, str]:
    """Return the name, the document and the sizes for text such as "vllm:pp=2,tp=4"."""
    if not isinstance(path, str | os.PathLike) or "\0" in (text := os.fsdecode(path)):
        raise PlanError(f"rules are given by a path or a name, not {brief(path)}")
    check_local(text)
    name, _, sizes = text.rpartition(":")
    if not name or "=" not in sizes or os.path.isfile(text):
        name, sizes = text, ""
    if (shipped := shipped_path(name)) and not os.path.isfile(name):
        document = read_document(shipped, "rules file")
        if whole := whole_tensors_path(name):
            axes = parse_mesh(document["mesh"]).dim_names
            if not given_sizes(sizes)[0].keys() & set(axes):
                document = read_document(whole, "rules file")
        return name, document, sizes
    if not os.path.exists(name):
        raise PlanError(
            f"there is no rules file {brief(name)}; the shipped rules are "
            f"{', '.join(shipped_names())}, with sizes after a colon as in vllm:pp=2,tp=4"
        )
    return name, read_document(name, "rules file"), sizes


def inherited(document: Any) -> Any:
    """Return a document with all that it does not say taken from the shipped rules it is `like`.

    In a table its own keys come first, and replace the same keys. Lists such as `drop` are joined.
    """
    own = {k.strip().lower(): v for k, v in document.items()} if isinstance(document, dict) else {}
    if "like" not in own:
        return document
    like = own.pop("like")
    if not isinstance(like, str) or not (path := shipped_path(like)):
        raise PlanError(f"like is one of {', '.join(shipped_names())}, not {brief(like)}")
    for key, theirs in inherited(read_document(path, "rules file")).items():
        mine = own.get(key)
        if mine is None:
            own[key] = theirs
        elif isinstance(mine, dict) and isinstance(theirs, dict):
            own[key] = with_fallbacks(mine, theirs)
        elif isinstance(mine, list | str) and isinstance(theirs, list):
            own[key] = [mine, *theirs] if isinstance(mine, str) else mine + theirs
    return own


def with_fallbacks(own: dict[str, Any], others: Mapping[str, Any]) -> dict[str, Any]:
    """Return a table's own entries, followed by those of `others` whose keys it lacks."""
    return own | {key: entry for key, entry in others.items() if key not in own}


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
