"""Import a framework when it is first needed."""

import importlib
from functools import cache
from typing import Any

from planner.errors import PlanError

# The extras that are not named for their package.
_EXTRAS = {"highspy": "graph", "fsspec": "storage", "transformers": "hf"}


@cache
def load(module: str) -> Any:
    """Return a module of an optional package, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        reason = str(error).partition("\n")[0]
        package = module.partition(".")[0]
        extra = _EXTRAS.get(package, package)
        raise PlanError(
            f"this needs {module} ({reason}); in the checkout run: pip install '.[{extra}]'"
        ) from None
