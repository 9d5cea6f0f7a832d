"""The ways in which ranks fail to work together, and how a report lists them."""

from collections.abc import Iterable, Mapping

from planner.backends.wire import rank_runs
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


def ranks_text(ranks: Iterable[int]) -> str:
    """Name some ranks.

    >>> ranks_text([2]), ranks_text([0, 1, 2, 3, 6])
    ('rank 2', 'ranks 0-3, 6')
    """
    ordered = sorted(set(ranks))
    runs = rank_runs(ordered)
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return f"rank{'s' * (len(ordered) != 1)} {', '.join(parts[:12])}{', ...' * (len(parts) > 12)}"


def by_rank(lines: Mapping[int, str]) -> str:
    """Return an indented line for each rank. Ranks that have the same text share one."""
    sharing: dict[str, list[int]] = {}
    for rank in sorted(lines):
        sharing.setdefault(lines[rank], []).append(rank)
    return "".join(f"\n  {ranks_text(ranks)}: {text}" for text, ranks in sharing.items())
