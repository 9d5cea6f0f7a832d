"""The latency and bandwidth of one level of a network."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from placements.errors import brief
from planner.errors import PlanError
from planner.steps.kinds import kind_names

LINK_FIGURES = ("latency_s", "bytes_per_s", "peer_latency_s")
LINK_KINDS = kind_names("grouped", "free")  # those that use links


def _number(value: object, name: str, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise PlanError(f"{name} must be a number, not {brief(value)}")
    if value < least or not value <= most:
        raise PlanError(f"{name} must be from {least:g} to {most:g}, not {brief(value)}")
    return float(value)


@dataclass(frozen=True, init=False)
class Link:
    """The links of one level.

    A step takes `latency_s`, plus `peer_latency_s` for each peer after the first, plus its bytes
    at `bytes_per_s` each way. `collectives` gives other figures for some kinds of step.
    """

    latency_s: float
    bytes_per_s: float
    peer_latency_s: float
    collectives: tuple[tuple[str, Link], ...]

    def __init__(
        self,
        *,
        latency_s: float,
        bytes_per_s: float,
        peer_latency_s: float = 0.0,
        collectives: Mapping[str, Link] | Sequence[tuple[str, Link]] = (),
    ) -> None:
        special = dict(collectives)
        for kind, link in special.items():
            if kind not in LINK_KINDS or not isinstance(link, Link) or link.collectives:
                raise PlanError(
                    f"collectives maps {', '.join(LINK_KINDS)} to plain Links, "
                    f"not {brief(kind)} to {brief(link)}"
                )
        self.__dict__.update(
            latency_s=_number(latency_s, "latency_s", 0, 1e6),
            bytes_per_s=_number(bytes_per_s, "bytes_per_s", 1, 1e18),
            peer_latency_s=_number(peer_latency_s, "peer_latency_s", 0, 1e6),
            collectives=tuple(sorted(special.items())),
        )

    def for_kind(self, kind: str) -> Link:
        return dict(self.collectives).get(kind, self)

    def as_table(self) -> dict[str, Any]:
        table: dict[str, Any] = {name: getattr(self, name) for name in LINK_FIGURES}
        return table | {kind: link.as_table() for kind, link in self.collectives}
