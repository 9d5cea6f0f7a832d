"""Time and cost on awkward pairs, beside the last release: python -m benchmarks.planning.awkward.

The release takes minutes for some pairs. `--patience` cuts those short, and `--keep` stores its
answers for the next run.
"""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path

from benchmarks.planning.beside_release import ROOT, checked_out, job_of, worker
from planner.units import table_text

RELEASE = "bc9c05a"
MESHES = [
    *["4x8x8", "8x16x8", "2x4x8", "16x4x4", "2x2x4x8", "4x4x4x4", "6x4x8", "3x5x8", "12x2x2x4"],
    *["10x6x4", "48x6x4", "6x6x6", "12x12x12", "96x12x6", "5x3x2", "7x4x6", "2x3x4x5", "3x2x6x4"],
]
SHAPES = [
    *[(4096, 4096), (6144, 12288), (8192, 28672), (32, 2048, 4096)],  # large
    *[(50257, 12288), (50257, 4096), (1000, 1000), (8, 1023, 768)],  # uneven on any mesh
    *[(4096,), (1000003,)],
    *[(1, 77), (12, 36), (7, 5)],
]


def jobs(seed: int, count: int) -> list[dict]:
    """Return random pairs in bfloat16. Four in five are on h100, and the rest in bytes."""
    rng, found = random.Random(seed), []

    def layout(mesh: str, shape: tuple, partial: float) -> str:
        shards = [f"S{dim}" for dim in range(len(shape))]
        roles = ["R", *shards, *shards[:2]]
        return ",".join(
            "P" if rng.random() < partial else rng.choice(roles) for _ in mesh.split("x")
        )

    while len(found) < count:
        mesh, shape = rng.choice(MESHES), rng.choice(SHAPES)
        src, dst, h100 = layout(mesh, shape, 0.25), layout(mesh, shape, 0.08), rng.random() < 0.8
        if src != dst:
            found.append(job_of(mesh, list(shape), [src], [dst], h100, dtype="bfloat16"))
    return found


def released_answers(every: list[dict], patience: float, keep: Path | None) -> list:
    """Return the release's seconds and costs. There are no costs where it ran out of patience."""
    known = json.loads(keep.read_text()) if keep and keep.exists() else {}
    with tempfile.TemporaryDirectory() as folder, worker(checked_out(RELEASE, folder)) as ask:
        for job in every:
            seconds, costs = known.get(key := json.dumps(job), (-1, []))
            if not costs and seconds < patience:
                known[key] = ask(job | {"patience": patience})
                if keep:
                    keep.write_text(json.dumps(known))
    return [known[json.dumps(job)] for job in every]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=240)
    parser.add_argument("--patience", type=float, default=600, help="CPU seconds for one pair")
    parser.add_argument("--keep", type=Path, help="a file for the release's answers")
    options = parser.parse_args()
    every = jobs(options.seed, options.count)
    with worker(ROOT) as ask:
        ours = list(map(ask, every))
    theirs = released_answers(every, options.patience, options.keep)
    rows = [["CPU seconds", "in all", "median", "slowest", "over 0.1 s", "over 1 s", "cut short"]]
    for name, answers in ((RELEASE, theirs), ("this tree", ours)):
        times = [seconds for seconds, _ in answers]
        figures = [f"{figure(times):.3f}" for figure in (sum, statistics.median, max)]
        counts = [sum(seconds > limit for seconds in times) for limit in (0.1, 1)]
        rows.append([name, *figures, *map(str, [*counts, sum(not c for _, c in answers)])])
    print(table_text(rows, right=range(1, 7)))
    costs = [(old[0], new[0]) for (_, old), (_, new) in zip(theirs, ours) if old]
    ratios = [new / old if old else 1 + new for old, new in costs]
    print(
        f"cost over the release's, on {len(ratios)} pairs: geometric mean "
        f"{statistics.geometric_mean(filter(None, ratios)):.3f}, worst {max(ratios):.3f}; "
        f"{sum(ratio > 1.01 for ratio in ratios)} over 1% dearer, "
        f"{sum(ratio < 0.99 for ratio in ratios)} over 1% cheaper"
    )


if __name__ == "__main__":
    main()
