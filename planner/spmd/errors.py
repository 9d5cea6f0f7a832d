"""The ways in which ranks fail to work together, and how a report lists them."""

from collections.abc import Mapping

from placements.ranks import ranks_text
from planner.errors import PlanError


class MismatchError(PlanError):
    """The ranks of a call disagree. All of them raise it, before any array has changed."""


class DeadlockError(PlanError):
    """Ranks wait for something that will never come, or that did not come in time."""


class RankError(PlanError):
    """An emulated rank raised an exception or died. The message has its traceback."""

    def __init__(self, message: str, rank: int = -1) -> None:
        super().__init__(message)
        self.rank = rank


def by_rank(lines: Mapping[int, str]) -> str:
    """Return an indented line for each rank. Ranks that have the same text share one."""
    sharing: dict[str, list[int]] = {}
    for rank in sorted(lines):
        sharing.setdefault(lines[rank], []).append(rank)
    return "".join(f"\n  {ranks_text(ranks)}: {text}" for text, ranks in sharing.items())
