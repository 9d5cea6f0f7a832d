"""Time a prepared plan, on plain arrays and on those of `MPIBackend.empty`, beside mpi4py by hand.

    python -m benchmarks.mpi.shared [--library mpich openmpi] [--ranks 2] [--sizes 4KiB 64MiB]

"By hand" is the fastest of the ways in by_hand.py, on plain arrays. The limit is one memcpy of the
result, which all ranks do at once. A source that never changes may stay in its readers' caches, so
everything is timed a second time with the source written anew before each call. Only the call is
timed then, from a barrier.
"""

import argparse
import functools
import math
import random
import statistics
import time
from collections.abc import Callable

import numpy as np

from benchmarks.mpi.launching import LIBRARIES, library_name, start
from benchmarks.mpi.speed import SAMPLE_S, arrays, medians
from placements import parse_layout
from planner import plan_reshard
from planner.backends import MPIBackend
from planner.measure.timing import largest, timed
from planner.units import bytes_text, parse_bytes, seconds_text, table_text

OURS = ["plain", "empty"]
HEADER = ["size", "source", "reshard", "by hand", *OURS, "memcpy"]
HEADER += [f"by hand/{name}" for name in OURS] + [f"{name}/memcpy" for name in OURS]


def medians_rewritten(
    comm, calls: dict[str, Callable], writes: dict[str, Callable], turns: int
) -> dict[str, float]:
    """Time single calls, each after its source was written and the ranks have met."""
    count = min(100, math.ceil(SAMPLE_S / min(timed(comm, calls["plain"], 2))))
    samples = {name: [] for name in calls}
    for turn in range(turns):
        for name, call in random.Random(turn).sample(list(calls.items()), len(calls)):
            seconds = []
            for _ in range(1 + count):
                writes[name]()
                comm.Barrier()
                began = time.perf_counter()
                call()
                seconds.append(time.perf_counter() - began)
            samples[name] += largest(comm, seconds[1:])
    return {name: statistics.median(times) for name, times in samples.items()}


def times_of(comm, backend, size: int, src: str, dst: str, turns: int) -> dict[str, list[float]]:
    """Return the times by hand, on both kinds of array and of memcpy, for each kind of source."""
    from benchmarks.mpi.by_hand import WAYS

    side = math.isqrt(size // 4) // comm.size * comm.size
    ends = [parse_layout(text, mesh=f"x={comm.size}", shape=(side, side)) for text in (src, dst)]
    values, expected = arrays(src, dst, side, comm.rank, comm.size)
    local, out, copied = values.copy(), np.empty_like(expected), expected.copy()
    shared_local, shared_out = map(backend.empty, ends)
    shared_local[...] = values
    prepared = backend.prepare(plan_reshard(*ends))
    by_hand = dict(WAYS[src, dst](local, out))
    calls = {
        "plain": functools.partial(prepared, local, out=out),
        "empty": functools.partial(prepared, shared_local, out=shared_out),
        "memcpy": functools.partial(np.copyto, out, copied),
        **by_hand,
    }
    for name, call in [*calls.items()] * 3:
        result = shared_out if name == "empty" else out
        result.fill(-1)
        call()
        assert np.array_equal(result, expected), name
    writes = dict.fromkeys(calls, functools.partial(np.copyto, local, values))
    writes["empty"] = functools.partial(np.copyto, shared_local, values)
    writes["memcpy"] = functools.partial(np.copyto, copied, expected)
    found = {
        "unchanged": medians(comm, calls, turns),
        "rewritten": medians_rewritten(comm, calls, writes, turns),
    }
    return {
        source: [min(map(times.get, by_hand)), *map(times.get, [*OURS, "memcpy"])]
        for source, times in found.items()
    }


def row(size: int, source: str, reshard: str, times: list[float]) -> list[str]:
    by_hand, *ours, memcpy = times
    ratios = [by_hand / own for own in ours] + [own / memcpy for own in ours]
    figures = [*map(seconds_text, times), *[f"{ratio:.2f}" for ratio in ratios]]
    return [bytes_text(size), source, reshard, *figures]


def measure(sizes: list[str], turns: int) -> None:
    from mpi4py import MPI

    from benchmarks.mpi.by_hand import WAYS

    comm, rows = MPI.COMM_WORLD, [HEADER]
    with MPIBackend() as backend:
        for size in map(parse_bytes, sizes):
            found = {pair: times_of(comm, backend, size, *pair, turns) for pair in WAYS}
            for source in ("unchanged", "rewritten"):
                times = {" to ".join(pair): both[source] for pair, both in found.items()}
                times["geometric mean"] = [*map(statistics.geometric_mean, zip(*times.values()))]
                rows += [row(size, source, *item) for item in times.items()]
    if comm.rank == 0:
        print(f"\n{library_name()}, {comm.size} ranks\n{table_text(rows, right=range(3, 11))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--library", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--sizes", nargs="+", default=["4KiB", "1MiB", "64MiB"])
    parser.add_argument("--turns", type=int, default=11)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.as_rank:
        measure(given.sizes, given.turns)
    else:
        passed = ["--as-rank", "--turns", str(given.turns), "--sizes", *given.sizes]
        for library in given.library:
            start(library, given.ranks, __spec__.name, passed)
