"""Keep what was not timed from looking better than what was.

The planner takes the quickest steps. If an all_reduce of 8 bytes took 123 us between two nodes, and
an exchange kept its assumed 20 us, every plan would cross by an exchange and claim a gain that
nobody has seen. So an assumed figure stands only where it is no better than the measured ones.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from planner.cost.algorithms import Spread
from planner.cost.cluster.fitting import KindFit, fastest, protocols_of, rounded, wait_of
from planner.cost.link import LINK_KINDS, Link


def level_from(guess: Link, fits: dict[str, KindFit]) -> Link:
    """Return a level's figures for every kind of step, given the fits of those that were timed."""
    fits = {kind: _completed(fit, list(fits.values())) for kind, fit in fits.items()}
    for kind, twin in (("all_gather", "reduce_scatter"), ("reduce_scatter", "all_gather")):
        if twin in fits:  # one is the other run backwards
            fits.setdefault(kind, fits[twin])
    speed = max(fastest(fit.links) / fastest(guess.protocols(kind)) for kind, fit in fits.items())
    scaled = guess.faster(speed)
    figures = {kind: fit.links for kind, fit in fits.items()}
    for kind in set(LINK_KINDS) - set(fits):
        assumed = protocols_of(scaled, kind)
        if kind in ("permute", "exchange") and "all_to_all" in fits:  # all are sends and receives
            assumed = fits["all_to_all"].links
        figures[kind] = _no_better_than(assumed, list(fits.values()))
    plain = max(figures["exchange"], key=lambda link: link.bytes_per_s)
    special = {kind: links for kind, links in figures.items() if links != [plain]}
    return replace(plain, rank_bytes_per_s=scaled.rank_bytes_per_s, collectives=special)  # type: ignore[arg-type]


def outside_of(inner: Link, guess: Link) -> Link:
    """Return an untimed level, on which a rank does no better than on a timed one inside it."""
    wait = max(min(_one_hop_wait(link) for link in inner.protocols(kind)) for kind in LINK_KINDS)
    rate = min(
        inner.rank_bytes_per_s or inner.bytes_per_s, guess.rank_bytes_per_s or guess.bytes_per_s
    )
    special = tuple((kind, _waiting(link, wait)) for kind, link in guess.collectives)
    return replace(_waiting(guess, wait), rank_bytes_per_s=rate, collectives=special)


def _one_hop_wait(link: Link) -> float:
    return max(link.latency_s, link.min_latency_s)


def _waiting(link: Link, seconds: float) -> Link:
    """Return a protocol with which no step waits less than so long."""
    return replace(link, min_latency_s=rounded(seconds)) if seconds > _one_hop_wait(link) else link


def _latency(fit: KindFit) -> float:
    """Return how long the smallest message waited in the smallest group that was timed."""
    return min(wait_of(link, group) for link in fit.links for group in fit.groups)


def _completed(fit: KindFit, level: Sequence[KindFit]) -> KindFit:
    """Bound a timed kind in the sizes of group and of message that its runs left out."""
    links = fit.links
    latencies = [_latency(other) for other in level if other.shows_latency]
    rates = [fastest(other.links) for other in level if other.shows_bandwidth]
    if len({group.members for group in fit.groups}) == 1:
        # One size of group cannot tell how much of its wait a smaller group would save.
        links = [_waiting(link, wait_of(link, fit.groups[0])) for link in links]
    if latencies:
        wait = min(latencies) if fit.shows_latency else max(latencies)
        links = [_waiting(link, wait) for link in links]
    if rates and not fit.shows_bandwidth:
        links = [replace(link, bytes_per_s=min(link.bytes_per_s, *rates)) for link in links]
    return fit._replace(links=links)


def _no_better_than(assumed: Sequence[Link], fits: Sequence[KindFit]) -> list[Link]:
    """Return protocols that beat no timed kind, at any size of message.

    Say that all_reduce waits 60 us at 2 GB/s or 200 us at 40 GB/s, and all_gather 90 us at 30 GB/s.
    Each way to pick one protocol of each kind gives its longest wait and its lowest bandwidth:
    90 us at 2 GB/s, or 200 us at 30 GB/s.
    """
    found = []
    for link, *picked in itertools.product(assumed, *(fit.links for fit in fits)):
        for measured, fit in zip(picked, fits):
            link = _slowed(link, measured, fit.groups)
        found.append(link)
    found = list(dict.fromkeys(found))
    return [link for link in found if not any(_beats(other, link) for other in found)]


def _slowed(link: Link, measured: Link, groups: Sequence[Spread]) -> Link:
    """Return a protocol that waits as long as a measured one in its groups, and is no faster."""
    link = _waiting(link, min(wait_of(measured, group) for group in groups))
    stretch = 1.0
    for group in groups:
        if rounded(wait := wait_of(measured, group)) > wait_of(link, group):
            stretch = max(stretch, wait / wait_of(replace(link, min_latency_s=0), group))
    return replace(
        link,
        latency_s=rounded(link.latency_s * stretch),
        peer_latency_s=rounded(link.peer_latency_s * stretch),
        bytes_per_s=min(link.bytes_per_s, measured.bytes_per_s),
    )


def _beats(one: Link, other: Link) -> bool:
    return (
        one != other
        and one.algorithm == other.algorithm
        and one.latency_s <= other.latency_s
        and one.peer_latency_s <= other.peer_latency_s
        and one.min_latency_s <= other.min_latency_s
        and one.bytes_per_s >= other.bytes_per_s
    )
