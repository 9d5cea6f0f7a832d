"""The error for a damaged checkpoint, and wording that several checks share."""

import contextlib
import posixpath
from collections.abc import Iterator

from placements import PlacementError
from placements.errors import brief
from planner.errors import PlanError


class CheckpointError(PlanError):
    """A checkpoint failed a check: it is incomplete, damaged or at odds with itself."""


class UnknownState(PlanError):
    """An optimizer's state may well be sound, but nothing says which parameter has what of it."""


def tensor_named(name: object) -> str:
    """Return "tensor 'name'". Real names are longer than `brief` allows, so few are shortened."""
    return f"tensor {repr(name) if isinstance(name, str) and len(name) <= 300 else brief(name)}"


def one_rank_alone(path: str) -> PlanError:
    """Return the refusal of one rank's file, given as if it were a checkpoint."""
    folder = posixpath.dirname(path) or "."
    return PlanError(f"{path} holds only one rank's shards; give its folder, {folder}")


@contextlib.contextmanager
def file_errors(doing: str) -> Iterator[None]:
    """Turn an error of the operating system into ours."""
    try:
        yield
    except OSError as error:
        raise PlanError(f"cannot {doing}: {error.strerror or error}") from None


@contextlib.contextmanager
def concerning(what: str) -> Iterator[None]:
    """Say what a bad description belongs to."""
    try:
        yield
    except PlacementError as error:
        raise PlanError(f"{what}: {error}") from None
