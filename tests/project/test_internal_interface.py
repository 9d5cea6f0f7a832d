"""An exported class's attribute has an underscore, is in the manual, or is declared internal."""

import ast
import importlib
import inspect
import re

import pytest

from tests.project.test_imports import PUBLIC
from tests.support.data import ROOT

DOCS = ROOT / "docs" / "reference"
REFERENCE = (DOCS / "reference.md").read_text(encoding="utf-8")
EXPORTED = {
    name: value
    for module in map(importlib.import_module, PUBLIC)
    for name in module.__all__
    if isinstance(value := getattr(module, name), type)
}


def attributes(cls):
    """The names without an underscore that our code gives a class, or sets on its instances."""
    found = set()
    for base in cls.__mro__:
        if base.__module__.startswith(("placements", "planner")):
            found |= {*vars(base), *inspect.get_annotations(base)}
            for node in ast.walk(ast.parse(inspect.getsource(base))):
                is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
                if is_set and ast.unparse(node.value) == "self":
                    found.add(node.attr)
    return {name for name in found if not name.startswith("_")}


def described(cls):
    """The words in code type in the reference's entries for a class, and in their linked pages."""
    names = "|".join(base.__name__ for base in cls.__mro__)
    rows = re.findall(rf"(?m)^\|.*`(?:{names})\b[^|\n]*\|[^|\n]*\|$", REFERENCE)
    rows += [part for part in REFERENCE.split("\n\n") if part.startswith(f"`{cls.__name__}")]
    pages = re.findall(r"\]\(([\w./-]+\.md)", " ".join(rows))
    text = "\n".join(rows + [(DOCS / page).read_text(encoding="utf-8") for page in pages])
    return set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))))


def declared_internal():
    """Each (class, attribute) in the table of docs/internals/internal-interface.md."""
    page = (ROOT / "docs/internals/internal-interface.md").read_text(encoding="utf-8")
    return {
        (owner, name)
        for owners, names in re.findall(r"^\| (`.*?) \| (`.*?) \|$", page, re.MULTILINE)
        for owner in re.findall(r"`(\w+)", owners)
        for name in re.findall(r"`(\w+)[^`]*`", names)
    }


@pytest.mark.parametrize("name", EXPORTED)
def test_every_attribute_is_public_or_declared_internal(name):
    internal = {attribute for owner, attribute in declared_internal() if owner == name}
    unknown = attributes(EXPORTED[name]) - described(EXPORTED[name]) - internal
    assert not unknown, (
        f"add these to the manual or to docs/internals/internal-interface.md: {unknown}"
    )


def test_every_declared_attribute_exists():
    declared = declared_internal()
    assert declared
    assert not [pair for pair in declared if pair[1] not in attributes(EXPORTED[pair[0]])]
