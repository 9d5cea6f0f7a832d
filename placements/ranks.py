"""How a set of ranks is named in a message, a picture or the text of a mesh."""

import itertools
from collections.abc import Iterable, Sequence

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


def numbers_text(numbers: Iterable[int], most_runs: int = 8) -> str:
    """Return numbers, such as those of ranks or layers, as sorted runs: "0, 2-3"."""
    parts = [str(a) if a == b else f"{a}-{b}" for a, b in rank_runs(numbers)]
    if len(parts) > most_runs:
        parts[most_runs:] = ["..."]
    return ", ".join(parts)


def ranks_text(ranks: Iterable[int]) -> str:
    """Return a short name for some ranks.

    >>> ranks_text([3]), ranks_text([0, 1, 2, 7])
    ('rank 3', 'ranks 0-2, 7')
    """
    text = numbers_text(ranks, _MOST_RUNS)
    return f"rank {text}" if text.isdigit() else f"ranks {text}"


def rank_list_text(ranks: Sequence[int]) -> str:
    """Return rank ids in their own order, with runs shortened, as the parsers read them.

    >>> rank_list_text([4, 5, 6, 7, 0, 2])
    '4-7,0,2'
    """
    if isinstance(ranks, range) and len(ranks) > 2:
        return f"{ranks[0]}-{ranks[-1]}"
    parts = []
    for _, pairs in itertools.groupby(enumerate(ranks), key=lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        parts.append(f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)))
    return ",".join(parts)
