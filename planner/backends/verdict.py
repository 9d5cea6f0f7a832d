"""What ranks compare before a job, and the one error that all raise if they cannot start it."""

import hashlib
import struct
from collections.abc import Mapping
from typing import NamedTuple

from placements.ranks import ranks_text

LIBRARY_OPTION = " with reductions='library'"  # see `option` in Channel.agree

_MOST_SHOWN = 3
_PACKED = struct.Struct("32s768s768s")


def short_ticket(digest: bytes, option: str) -> bytes:
    """Return 16 bytes that are equal on ranks which run the same job with the same option."""
    return hashlib.blake2b(digest + option.encode(), digest_size=16).digest()


class Report(NamedTuple):
    """What one rank brought: a ticket that is equal on ranks that agree, and its job in words."""

    ticket: str
    plan: str
    complaint: str | None

    def packed(self) -> bytes:
        """Return it in a fixed number of bytes, for a library that must know each length."""
        return _PACKED.pack(*[(text or "").encode(errors="replace") for text in self])

    @staticmethod
    def unpacked(data: bytes) -> "Report":
        """Read what `packed` wrote."""
        return Report(*[it.rstrip(b"\0").decode(errors="replace") for it in _PACKED.unpack(data)])


def verdict(reports: Mapping[int, Report]) -> str:
    """Return the error's text, which depends on nothing but each rank's report."""
    ordered = sorted(reports.items())
    by_ticket: dict[str, list[int]] = {}
    for rank, report in ordered:
        by_ticket.setdefault(report.ticket, []).append(rank)
    if len(by_ticket) > 1:
        shown = [f"{ranks_text(ranks)}: {reports[ranks[0]].plan}" for ranks in by_ticket.values()]
        listed = "; ".join(shown[:_MOST_SHOWN])
        if len(shown) > _MOST_SHOWN:
            listed += f"; and {len(shown) - _MOST_SHOWN} more"
        return f"the ranks brought different plans, and must all bring the same: {listed}"
    complaints = {rank: report.complaint for rank, report in ordered if report.complaint}
    first = next(iter(complaints.values()), "the ranks ran their plans in different orders")
    others = [rank for rank, complaint in complaints.items() if complaint != first]
    return f"{first} ({ranks_text(others)} also had a fault)" if others else first
