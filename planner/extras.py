"""Import an optional package when it is first needed, or say how to install it."""

import importlib
import shlex
from functools import cache
from typing import Any

from planner.errors import PlanError

# As in pyproject.toml. Advice names these packages, since a user may have no checkout.
EXTRAS = {
    "mpi": ["mpi4py>=4.0"],
    "torch": ["torch>=2.6"],
    "hf": ["torch>=2.6", "transformers>=4.57"],
    "storage": ["fsspec>=2025.3"],
    "graph": ["highspy>=1.8"],
    "jax": ["jax>=0.10", "highspy>=1.8"],
    "paddle": ["paddlepaddle>=3.3", "setuptools"],
}
# The extras that are not named for their package.
_EXTRA_OF = {"highspy": "graph", "fsspec": "storage", "transformers": "hf"}


def installing(extra: str) -> str:
    """Return the command that installs what an extra has.

    >>> installing("jax")
    "pip install 'jax>=0.10' 'highspy>=1.8'"
    """
    return shlex.join(["pip", "install", *EXTRAS[extra]])


@cache
def load(module: str) -> Any:
    """Return a module of an optional package, or say what installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        reason = str(error).partition("\n")[0]
        package = module.partition(".")[0]
        extra = _EXTRA_OF.get(package, package)
        advice = f"; for the {extra} extra, run: {installing(extra)}" if extra in EXTRAS else ""
        raise PlanError(f"this needs {module} ({reason}){advice}") from None
