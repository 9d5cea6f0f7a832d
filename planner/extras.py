"""Import a framework when it is first needed."""

import importlib
from functools import cache
from typing import Any

from planner.errors import PlanError


@cache
def load(module: str) -> Any:
    """Return a module of torch, jax or paddle, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        reason = str(error).partition("\n")[0]
        extra = module.partition(".")[0]
        raise PlanError(
            f"this needs {module} ({reason}); in the checkout run: pip install '.[{extra}]'"
        ) from None
