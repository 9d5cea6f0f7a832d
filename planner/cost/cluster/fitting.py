"""Fit the figures of one kind of step on one level to measured times.

A protocol's time is latency + hop latency * (hops - 1) + bytes / bandwidth, and the fastest
protocol applies. So the fit sorts the measurements among the protocols, fits each to its own, and
repeats. Errors are relative, and large ones count less: published tables have outliers.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.cost.algorithms import Spread
from planner.cost.link import Link

Floats = NDArray[np.float64]

# Where a protocol may take over from the one before, in bytes of the busiest rank.
_SWITCHES = (2**14, 2**17, 2**20, 2**23, 2**26)
_LATENCY_BYTES = 2**20  # larger messages say more about bandwidth than about latency


class Sample(NamedTuple):
    """One measured call of a collective."""

    spread: Spread  # where its group lay
    traffic: int  # the bytes of its busiest rank
    seconds: float


class KindFit(NamedTuple):
    """The protocols of one kind of step on one level, and what its runs showed of them."""

    links: list[Link]
    groups: list[Spread]
    shows_latency: bool
    shows_bandwidth: bool


def fit_of(
    samples: Sequence[Sample], sizes: Sequence[int], level: int, guesses: Sequence[Link]
) -> KindFit:
    """Fit runs of messages of these sizes. The guesses fill in a figure that the runs do not show.

    Small messages show a bandwidth once their times rise, and large ones a latency while theirs
    stay level.
    """
    runs: dict[Spread, list[Sample]] = {}
    for sample in sorted(samples, key=lambda sample: sample.traffic):
        runs.setdefault(sample.spread, []).append(sample)
    starts_level = any(map(_starts_level, runs.values()))
    shows_latency = starts_level or min(sizes) <= _LATENCY_BYTES
    shows_bandwidth = any(map(_rises, runs.values())) or (
        max(sizes) >= _LATENCY_BYTES and not starts_level
    )
    links = _fitted(samples, list(runs.values()), level, guesses)
    if not shows_bandwidth:
        links = _with_assumed_bandwidth(links, samples, guesses[-1])
    if not shows_latency:
        links = _with_assumed_latency(links, samples, level, guesses)
    return KindFit(links, list(runs), shows_latency, shows_bandwidth)


def wait_of(link: Link, group: Spread) -> float:
    """Return the latency of a protocol in a group."""
    further = group.hops(link.algorithm) - 1
    return max(link.min_latency_s, link.latency_s + link.peer_latency_s * further)


def protocols_of(level: Link, kind: str) -> list[Link]:
    """Return a kind's figures, without those that belong to the whole level."""
    return [replace(link, rank_bytes_per_s=None, collectives=()) for link in level.protocols(kind)]


def fastest(protocols: Sequence[Link]) -> float:
    """Return the highest bandwidth of some protocols."""
    return max(protocol.bytes_per_s for protocol in protocols)


def rounded(figure: float) -> float:
    """Three digits are all that the measurements support, and keep the result the same anywhere."""
    return float(f"{figure:.3g}")


def _rises(run: Sequence[Sample]) -> bool:
    return run[-1].seconds > 1.5 * min(sample.seconds for sample in run)


def _starts_level(run: Sequence[Sample]) -> bool:
    """Tell whether a line through a run's first two sizes makes half of the first time latency."""
    _, first_bytes, first_seconds = run[0]
    for _, nbytes, seconds in run:
        if nbytes >= 2 * first_bytes:
            per_byte = (seconds - first_seconds) / (nbytes - first_bytes)
            return per_byte * first_bytes < first_seconds / 2
    return False


def _least_factor(runs: Sequence[Sequence[Sample]], level: int, guess: Link) -> float:
    """Return the least multiple of the guess's time for a byte that the ends of the runs allow.

    A protocol that is fitted to the last row alone could take all of its time for latency, and
    keep a guessed bandwidth that no row shows.
    """
    factors = []
    for run in filter(_rises, runs):
        earlier = [sample for sample in run if 4 * sample.traffic <= run[-1].traffic] or [run[0]]
        before, last = earlier[-1], run[-1]
        more = link_bytes(last, level, guess.algorithm) - link_bytes(before, level, guess.algorithm)
        if more > 0:
            factors.append((last.seconds - before.seconds) / (more / guess.bytes_per_s))
    return 0.95 * min(factors, default=0.0)  # the times are noisy


def _fitted(
    samples: Sequence[Sample], runs: Sequence[Sequence[Sample]], level: int, guesses: Sequence[Link]
) -> list[Link]:
    """Return a Link for each of `guesses`, with the same algorithm, or for as many as help.

    Where the samples cannot tell two figures apart, as with one size of group, the guess does.
    """
    seconds = np.array([sample.seconds for sample in samples])
    traffic = np.array([sample.traffic for sample in samples])
    terms = [_terms(samples, level, guess) for guess in guesses]
    least = [np.array([0, 0, _least_factor(runs, level, guess)]) for guess in guesses]
    best: tuple[float, dict[int, Floats]] = (np.inf, {})
    for switches in itertools.combinations(_SWITCHES, len(guesses) - 1):
        chosen = np.searchsorted(switches, traffic)
        for _ in range(4):
            figures = {
                index: _fit(terms[index][chosen == index], seconds[chosen == index])
                for index in set(chosen.tolist())
            }
            figures = {index: np.maximum(own, least[index]) for index, own in figures.items()}
            times = np.array([terms[index] @ own for index, own in figures.items()])
            chosen = np.array(list(figures))[times.argmin(axis=0)]
            if (error := np.abs(np.log(times.min(axis=0) / seconds)).mean()) < best[0]:
                best = error, {index: figures[index] for index in set(chosen.tolist())}
    links = [_link(guesses[index], own) for index, own in sorted(best[1].items())]
    # A protocol for large messages says little about its latency. Lest it seem the quicker for
    # small ones on a larger cluster, it waits no less than the one before it.
    for index, (small, large) in enumerate(itertools.pairwise(links), 1):
        if small.algorithm == large.algorithm:
            links[index] = replace(
                large,
                latency_s=max(small.latency_s, large.latency_s),
                peer_latency_s=max(small.peer_latency_s, large.peer_latency_s),
            )
    return links


def _with_assumed_bandwidth(
    links: Sequence[Link], samples: Sequence[Sample], bulk: Link
) -> list[Link]:
    """Add the guess for large messages to a fit of small ones, which show little of the bandwidth.

    It waits as long as the slowest sample took, so it takes over only past the end of the run.
    """
    longest = max(sample.seconds for sample in samples)
    small = [link.faster(min(1.0, bulk.bytes_per_s / link.bytes_per_s)) for link in links]
    return [*small, replace(bulk, latency_s=max(bulk.latency_s, longest))]


def _with_assumed_latency(
    links: Sequence[Link], samples: Sequence[Sample], level: int, guesses: Sequence[Link]
) -> list[Link]:
    """Add the guesses to a fit of large messages, slowed so that none of them beats the run.

    Such a run shows no latency: a line through 27 ms for 1 GiB and 51 ms for 2 GiB says that an
    empty message takes 4 ms. The guesses price the small messages in its place.
    """
    seconds = np.array([sample.seconds for sample in samples])
    small = []
    for guess in guesses:
        terms = _terms(samples, level, guess)
        slower = (seconds - terms[:, :2].sum(axis=1)) / np.maximum(terms[:, 2], 1e-12)
        small.append(guess.faster(1 / max(1.0, guess.bytes_per_s / fastest(links), slower.max())))
    return [*small, *links]


def link_bytes(sample: Sample, level: int, algorithm: str) -> float:
    """Return the bytes that a measured call put on one link of a level."""
    spread, traffic, _ = sample
    if algorithm != "direct":
        return spread.loads(algorithm, traffic).links[level]
    if not level:
        return traffic * (spread.together - 1) / (spread.members - 1)
    near = spread.crossings[level - 1].near  # each sends a piece to every member outside their unit
    return traffic * near * (spread.members - near) / (spread.members - 1)


def _terms(samples: Sequence[Sample], level: int, guess: Link) -> Floats:
    """Return, for each sample, the three parts of the time that the guess gives it."""
    rows = []
    for sample in samples:
        further = sample.spread.hops(guess.algorithm) - 1
        nbytes = link_bytes(sample, level, guess.algorithm)
        rows.append([guess.latency_s, guess.peer_latency_s * further, nbytes / guess.bytes_per_s])
    return np.array(rows)


def _fit(terms: Floats, seconds: Floats) -> Floats:
    """Return a factor for each of the guess's three parts.

    This is Gauss-Newton on the logarithms, which keeps the factors positive. A weak pull toward
    the guess settles what the samples leave open.
    """
    logs: Any = np.zeros(3)
    pull = 0.02 * np.array([[1.0, -1, 0], [0.1, 0, 0], [0, 0, 0.3]])
    for _ in range(30):
        parts = terms * np.exp(logs)
        misfit = np.log(seconds / parts.sum(axis=1))
        weight = (1 + (misfit / 0.1) ** 2) ** -0.25
        slopes = np.vstack([parts / parts.sum(axis=1)[:, None] * weight[:, None], pull])
        step = np.linalg.lstsq(slopes, np.append(misfit * weight, -pull @ logs))[0]
        logs = np.clip(logs + np.clip(step, -1, 1), -12, 12)
    factors: Floats = np.exp(logs)
    return factors


def _link(guess: Link, factors: Floats) -> Link:
    latency, per_peer, per_byte = factors.tolist()
    return Link(
        latency_s=rounded(guess.latency_s * latency),
        peer_latency_s=rounded(guess.peer_latency_s * per_peer),
        bytes_per_s=max(1.0, rounded(guess.bytes_per_s / per_byte)),
        algorithm=guess.algorithm,
    )
