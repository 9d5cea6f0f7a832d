"""Let a package export names whose modules load only when the names are used."""

import importlib
import sys
from typing import Any


def export(package: str, homes: dict[str, str]) -> None:
    """Give a package its `__all__`, `__getattr__` and `__dir__`. `homes` has each name's submodule.

    Type checkers cannot follow this, so the package also imports the names under TYPE_CHECKING.
    """
    known = vars(sys.modules[package])

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        known[name] = getattr(importlib.import_module(f"{package}.{homes[name]}"), name)
        return known[name]

    public = [name for name in homes if not name.startswith("_")]
    known.update(__all__=public, __getattr__=get, __dir__=lambda: sorted({*known, *homes}))
