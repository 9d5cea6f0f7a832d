"""The error for a plan that cannot be made, loaded or run."""

from collections.abc import Iterator
from contextlib import contextmanager

from placements import PlacementError


class PlanError(ValueError):
    """A plan cannot be made, loaded or run as asked."""


@contextmanager
def within(where: str) -> Iterator[None]:
    """Put the place of a fault in front of its message."""
    try:
        yield
    except (PlacementError, PlanError) as error:
        raise PlanError(f"{where}: {error}") from None
