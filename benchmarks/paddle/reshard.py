"""Time planner.interop.paddle.reshard beside paddle.distributed.reshard, on gloo over loopback.

    python -m benchmarks.paddle.reshard [--meshes 2 2x2] [--sides 16 2048]

It takes every pair of different placements of a square float32 tensor for which Paddle has the
move on a CPU, but for those in which two axes cut one dim. Both allocate their results, which are
checked first. A time is the median over the turns of the slowest rank's.
"""

import argparse
import functools
import itertools
import math
import statistics
import time

import numpy as np

from benchmarks.paddle.launching import launch
from planner.interop.paddle import reshard
from planner.units import bytes_text, seconds_text, table_text

SAMPLE_S = 0.01  # short calls are repeated to fill this
KINDS = ["S(0)", "S(1)", "R", "P"]


def paddle_has(src: tuple[str, ...], dst: tuple[str, ...]) -> bool:
    """Tell whether no axis needs an all-to-all or a reduce-scatter, which its gloo lacks.

    It is asked about no others, since a failed call would leave its groups out of step.
    """
    return all(new[0] != "S" or old in (new, "R") for old, new in zip(src, dst))


def measure(shape: list[int], side: int, turns: int) -> None:
    import paddle
    import paddle.distributed as dist

    def slowest(seconds: list[float]) -> np.ndarray:
        found = paddle.to_tensor(seconds, "float64")
        dist.all_reduce(found, dist.ReduceOp.MAX)
        return found.numpy()

    def sample(call, count: int) -> float:
        slowest([0])
        if count > 1:  # so that a short call does not pay for what the other left in cache
            call()
        began = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - began) / count

    kinds = dict(zip(KINDS, [dist.Shard(0), dist.Shard(1), dist.Replicate(), dist.Partial()]))
    mesh = dist.ProcessMesh(np.arange(math.prod(shape)).reshape(shape), list("xy"[: len(shape)]))
    whole = paddle.arange(side * side, dtype="float32").reshape([side, side])
    every = itertools.product(KINDS, repeat=len(shape))
    every = [it for it in every if len(it) == 1 or it[0] != it[1] or it[0][0] != "S"]
    rows, ratios = [["reshard", "ours", "Paddle", "Paddle/ours"]], {}
    for src, dst in filter(lambda pair: paddle_has(*pair), itertools.permutations(every, 2)):
        tensor = dist.shard_tensor(whole, mesh, [kinds[it] for it in src])
        given = tensor, mesh, [kinds[it] for it in dst]
        calls = [functools.partial(function, *given) for function in (reshard, dist.reshard)]
        for call in calls:
            assert (reshard(call(), mesh, [kinds["R"]] * len(shape))._local_value() == whole).all()
        once = slowest([min(sample(call, 1), sample(call, 2)) for call in calls])
        counts = [math.ceil(SAMPLE_S / seconds) for seconds in once]
        samples = [slowest([*map(sample, calls, counts)]) for _ in range(turns)]
        ours, theirs = np.median(samples, 0)
        ratios[name := f"{','.join(src)} to {','.join(dst)}"] = theirs / ours
        rows.append([name, seconds_text(ours), seconds_text(theirs), f"{theirs / ours:.2f}"])
    if dist.get_rank() == 0:
        worst, best = (pick(ratios, key=ratios.get) for pick in (min, max))
        print(f"\nmesh {shape}, {bytes_text(4 * side * side)}")
        print(table_text(rows, right=range(1, 4)) if len(shape) == 1 else f"{len(ratios)} pairs")
        print(
            f"geometric mean {statistics.geometric_mean(ratios.values()):.2f}, "
            f"from {ratios[worst]:.2f} ({worst}) to {ratios[best]:.0f} ({best})"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--meshes", nargs="+", default=["2", "2x2"])
    parser.add_argument("--sides", nargs="+", type=int, default=[16, 2048])
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for text in options.meshes:
        sizes = [int(size) for size in text.split("x")]
        if options.as_rank:
            import paddle.distributed

            paddle.distributed.init_parallel_env()
            for length in options.sides:
                measure(sizes, length, options.turns)
        else:
            passed = ["--meshes", text, "--turns", options.turns, "--sides", *options.sides]
            print(launch(math.prod(sizes), __spec__.name, "--as-rank", *passed, timeout=3600))
