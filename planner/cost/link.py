"""The latency and bandwidth of one level of a network."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from placements.errors import brief, is_number
from planner.cost.algorithms import CARRIES
from planner.errors import PlanError
from planner.steps.kinds import kind_names

LINK_FIGURES = ("latency_s", "bytes_per_s", "peer_latency_s", "min_latency_s")
LINK_KINDS = kind_names("grouped", "free")  # those that use links


def _number(value: object, name: str, least: float, most: float) -> float:
    if not is_number(value):
        raise PlanError(f"{name} must be a number, not {brief(value)}")
    if not least <= value <= most:
        raise PlanError(f"{name} must be from {least:g} to {most:g}, not {brief(value)}")
    return float(value)


@dataclass(frozen=True, init=False)
class Link:
    """The links of one level.

    A step takes `latency_s`, plus `peer_latency_s` for each hop after the first, plus its bytes at
    `bytes_per_s` each way. However few its hops, it waits no less than `min_latency_s`. Of a link
    that ranks share, one can use only `rank_bytes_per_s`.
    `collectives` gives other figures for some kinds of step: a Link, or a list of Links of which
    the fastest applies. Only those may have another `algorithm`, "ring" or "tree".
    """

    latency_s: float
    bytes_per_s: float
    peer_latency_s: float
    min_latency_s: float
    rank_bytes_per_s: float | None
    algorithm: str
    collectives: tuple[tuple[str, Link], ...]

    def __init__(
        self,
        *,
        latency_s: float,
        bytes_per_s: float,
        peer_latency_s: float = 0.0,
        min_latency_s: float = 0.0,
        rank_bytes_per_s: float | None = None,
        algorithm: str = "direct",
        collectives: Mapping[str, Link | Sequence[Link]] | Sequence[tuple[str, Link]] = (),
    ) -> None:
        if not isinstance(algorithm, str) or algorithm not in ("direct", *CARRIES):
            raise PlanError(f"algorithm must be direct, ring or tree, not {brief(algorithm)}")
        if rank_bytes_per_s is not None:
            rank_bytes_per_s = _number(rank_bytes_per_s, "rank_bytes_per_s", 1, 1e18)
        pairs = collectives.items() if isinstance(collectives, Mapping) else collectives
        special = [
            (kind, _checked_protocol(kind, link))
            for kind, given in pairs
            for link in (given if isinstance(given, list | tuple) else [given])
        ]
        self.__dict__.update(
            latency_s=_number(latency_s, "latency_s", 0, 1e6),
            bytes_per_s=_number(bytes_per_s, "bytes_per_s", 1, 1e18),
            peer_latency_s=_number(peer_latency_s, "peer_latency_s", 0, 1e6),
            min_latency_s=_number(min_latency_s, "min_latency_s", 0, 1e6),
            rank_bytes_per_s=rank_bytes_per_s,
            algorithm=algorithm,
            collectives=tuple(sorted(special, key=lambda pair: pair[0])),
        )

    def protocols(self, kind: str) -> list[Link]:
        """Return the figures that a kind of step may run with."""
        return [link for own, link in self.collectives if own == kind] or [self]

    def faster(self, times: float) -> Link:
        """Return the same links with all bandwidths multiplied, to three digits."""

        def scaled(rate: float) -> float:
            return min(max(float(f"{rate * times:.3g}"), 1), 1e18)

        return replace(
            self,
            bytes_per_s=scaled(self.bytes_per_s),
            rank_bytes_per_s=self.rank_bytes_per_s and scaled(self.rank_bytes_per_s),
            collectives=tuple([(kind, link.faster(times)) for kind, link in self.collectives]),
        )

    def as_table(self) -> dict[str, Any]:
        """Return the link as a topology file has it."""
        table: dict[str, Any] = {name: getattr(self, name) for name in LINK_FIGURES}
        if not self.min_latency_s:
            del table["min_latency_s"]
        if self.rank_bytes_per_s is not None:
            table["rank_bytes_per_s"] = self.rank_bytes_per_s
        if self.algorithm != "direct":
            table["algorithm"] = self.algorithm
        for kind, _ in self.collectives:
            tables = [link.as_table() for link in self.protocols(kind)]
            if self.min_latency_s:  # in a file, a kind that leaves it out takes the level's
                for own in tables:
                    own.setdefault("min_latency_s", 0.0)
            table[kind] = tables if tables[1:] else tables[0]
        return table


def _checked_protocol(kind: str, link: object) -> Link:
    if kind not in LINK_KINDS or not isinstance(link, Link) or link.collectives:
        raise PlanError(
            f"collectives maps {', '.join(LINK_KINDS)} to plain Links, "
            f"not {brief(kind)} to {brief(link)}"
        )
    if kind not in CARRIES.get(link.algorithm, LINK_KINDS):
        carried = ", ".join(CARRIES[link.algorithm])
        raise PlanError(f"a {link.algorithm} can carry {carried}, and not {kind}")
    if link.rank_bytes_per_s is not None:
        raise PlanError(f"rank_bytes_per_s belongs to a whole level, and not to its {kind}")
    return link
