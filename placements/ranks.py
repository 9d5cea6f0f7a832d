"""How a set of ranks is named in a message."""

from collections.abc import Iterable

_MOST_RUNS = 12


def rank_runs(ranks: Iterable[int]) -> list[list[int]]:
    """Return the first and last of each run of consecutive ranks."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return runs


def ranks_text(ranks: Iterable[int]) -> str:
    """Return a short name for some ranks.

    >>> ranks_text([3]), ranks_text([0, 1, 2, 7])
    ('rank 3', 'ranks 0-2, 7')
    """
    parts = [str(a) if a == b else f"{a}-{b}" for a, b in rank_runs(ranks)]
    text = ", ".join(parts[:_MOST_RUNS] + ["..."] * (len(parts) > _MOST_RUNS))
    return f"rank {text}" if text.isdigit() else f"ranks {text}"
