"""Tell how many ranks a run of nccl-tests had on each host, even if Rank lines were cut out.

    #  Rank  0 Group  0 Pid 100 on  node0 device  0
    ...
    #  Rank 63 Group  0 Pid 163 on node15 device  3

A rank's device is its number on its host. So of all the ways to put 64 ranks on equal hosts, only
16 hosts of 4 fit these lines. Where several ways fit, or none, the run is refused.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from placements.limits import MAX_RANKS
from placements.spans import divisors
from planner.errors import PlanError

_LACKS = "a table of nccl-tests lacks some of the '#  Rank' lines above it"
_MOST_TOTALS = 64  # numbers of ranks that are worth trying


class RankLine(NamedTuple):
    """Where one rank ran, as its Rank line says."""

    host: str
    device: int
    bus: str


def ranks_on_hosts(
    rank_lines: dict[int, RankLine], counts: range, ends_in_dots: bool, gpus: int | None
) -> tuple[int, ...]:
    """Return the number of ranks on each host.

    `counts` are the numbers of ranks that the table's own figures allow. `ends_in_dots` says that
    something was left out after the last Rank line. `gpus` is the size of a host, if it is known.
    """
    if not rank_lines:
        raise PlanError(f"{_LACKS}, which say where it ran; give the whole output")
    _check_hosts_differ(rank_lines)
    listed = max(rank_lines) + 1
    totals = range(listed, listed + 1)
    if listed < counts.start or (ends_in_dots and listed in counts):
        totals = range(max(listed, counts.start), counts.stop)
    if len(totals) == 1 and totals[0] == len(rank_lines):
        return tuple(Counter(line.host for line in rank_lines.values()).values())
    ways = [
        (total, size)
        for total in totals[:_MOST_TOTALS]
        for size in _host_sizes(total)
        if size <= (gpus or total) and _is_possible(rank_lines, size, total // size)
    ]
    if len(totals) > _MOST_TOTALS or len({total for total, _ in ways}) > 1:
        raise PlanError(
            f"{_LACKS}: they stop at rank {listed - 1}, and its figures do not tell how many "
            "more there were; put back the last of them"
        )
    if len(ways) != 1:
        fitting = f"hosts of {ways[0][1]} and of {ways[1][1]} alike" if ways else "no equal hosts"
        raise PlanError(f"{_LACKS}, and those that are left fit {fitting}; put back the others")
    total, size = ways[0]
    return (size,) * (total // size)


def _check_hosts_differ(rank_lines: dict[int, RankLine]) -> None:
    # A launcher that shows each rank one GPU can make them all look alike. That is no fault.
    counts = Counter(rank_lines.values())
    devices = Counter(line.host for line in counts)
    for line, count in counts.items():
        if count > 1 and devices[line.host] > 1:
            raise PlanError(
                f"{count} ranks ran on device {line.device} of {line.host}; if several nodes have "
                "that name, give each its own in the '#  Rank' lines"
            )


def _host_sizes(total: int) -> tuple[int, ...]:
    if total > MAX_RANKS:
        raise PlanError(f"a run of {total} ranks is past the limit, {MAX_RANKS}")
    return divisors(total)


def _is_possible(rank_lines: dict[int, RankLine], size: int, hosts: int) -> bool:
    """Tell whether the lines fit so many hosts of one size, filled in turn or dealt to in turn."""
    filled = {rank: (rank // size, rank % size) for rank in rank_lines}
    dealt = {rank: (rank % hosts, rank // hosts) for rank in rank_lines}
    return _fits(rank_lines, filled) or _fits(rank_lines, dealt)


def _fits(rank_lines: dict[int, RankLine], places: dict[int, tuple[int, int]]) -> bool:
    """Tell whether the lines agree with a number for each rank's host, and one for its device."""
    names = {line.host for line in rank_lines.values()}
    numbers = {host for host, _ in places.values()}
    pairs = {(rank_lines[rank].host, host) for rank, (host, _) in places.items()}
    if not len(names) == len(numbers) == len(pairs):
        return False
    # Where each rank is shown one GPU, they are all device 0, even on one host or on two buses.
    shared_host = len(names) < len(rank_lines)
    several_buses = len({line.bus for line in rank_lines.values()}) > 1
    if (shared_host or several_buses) and not any(line.device for line in rank_lines.values()):
        return True
    return all(rank_lines[rank].device == device for rank, (_, device) in places.items())
