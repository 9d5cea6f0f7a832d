"""Planning time beside the released commit: python -m benchmarks.planning.beside_release."""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.planning.problems import recorded
from planner.units import table_text

RELEASE = "2bdc4ce"
ROOT = Path(__file__).resolve().parents[2]
HUGE = [("S0,S1,S2", "S1,S2,S0"), ("S0,S1,P", "S1,R,S0"), ("S0,R,S0", "R,S1,S2")]
Ask = Callable[[dict], tuple[float, list[float]]]


def checked_out(commit: str, folder: str) -> Path:
    """Put a commit's packages in a folder."""
    files = subprocess.check_output(["git", "archive", commit, "placements", "planner"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=files, check=True)
    return Path(folder)


@contextlib.contextmanager
def worker(tree: Path) -> Iterator[Ask]:
    """Start a process that plans with the packages in `tree`."""
    command = [sys.executable, str(Path(__file__).with_name("worker.py"))]
    env, pipe = os.environ | {"PYTHONPATH": str(tree)}, subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env, text=True) as process:

        def ask(job: dict) -> tuple[float, list[float]]:
            print(json.dumps(job), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        for length, h100 in itertools.product((64, 65), (False, True)):  # imports, and the like
            ask(job_of("a=2,b=8", [length] * 2, ["S0,P"], ["S1,R"], h100))
        yield ask


def job_of(mesh: str, shape: list, srcs: list, dsts: list, h100: bool, **more: object) -> dict:
    job = {"mesh": mesh, "shape": shape, "srcs": srcs, "dsts": dsts, "h100": h100}
    return job | {"dtype": "int8", "cold": False} | more


def suites(every: int, table: bool) -> dict[str, list[dict]]:
    """Return the jobs of each row. A dim is made uneven by adding 1 to its length."""

    def peers(more: int, h100: bool) -> list[dict]:
        return [
            job_of(str(src.mesh), [n + more for n in src.shape], [str(src)], [str(dst)], h100)
            for src, dst, _ in recorded()[::every]
        ]

    def huge(more: int, h100: bool) -> list[dict]:
        return [job_of("x=32,y=32,z=64", [2**16 + more] * 3, [a], [b], h100) for a, b in HUGE]

    plain = [",".join(each) for each in itertools.product(["R", "S0", "S1", "P"], repeat=3)]
    found = {
        "even": peers(0, False),
        "on h100": peers(0, True),
        "on h100, every cache emptied": [job | {"cold": True} for job in peers(0, True)],
        "every dim uneven": peers(1, False),
        "65,536 ranks, uneven": huge(1, False),
        "65,536 ranks, on h100": huge(0, True),
    }
    whole = job_of("x=8,y=16,z=8", [50257, 4096], plain, plain, True, dtype="bfloat16")
    return found | {"a table of 4,096 pairs": [whole]} if table else found


def row(jobs: list[dict], released: Path, rounds: int) -> list[str]:
    """Take each job's least time over some rounds, each of which has two new processes."""
    runs = []
    for _ in range(rounds):
        with worker(released) as old, worker(ROOT) as new:
            runs.append([(old(job), new(job)) for job in jobs])  # in turn, so noise is shared
    before, after = zip(*[map(min, zip(*answers)) for answers in zip(*runs)])
    times = [statistics.geometric_mean(time for time, _ in side) for side in (before, after)]
    slower = sum(ours[0] > 1.2 * theirs[0] for theirs, ours in zip(before, after))
    dearer = sum(ours[1] > theirs[1] for theirs, ours in zip(before, after))
    return [
        *(f"{time * 1e3:,.2f}" for time in times),
        f"{times[0] / times[1]:.1f}x",
        f"{max(time for time, _ in after) * 1e3:,.0f}",
        f"{slower} of {len(jobs)}",
        "-" if jobs[0]["h100"] else str(dearer),  # the two versions' presets differ
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1, help="take only every Nth peer problem")
    parser.add_argument("--table", action="store_true", help="add a table, which takes minutes")
    parser.add_argument("--rounds", type=int, default=3, help="how often to time each problem")
    options = parser.parse_args()
    rows = [["CPU ms, geometric mean", RELEASE, "this tree", "faster", "slowest"]]
    rows[0] += ["1.2x slower", "dearer"]
    with tempfile.TemporaryDirectory() as folder:
        released = checked_out(RELEASE, folder)
        for name, jobs in suites(options.every, options.table).items():
            rounds = options.rounds if len(jobs) > 1 else 1
            rows.append([name, *row(jobs, released, rounds)])
            print(*rows[-1], file=sys.stderr)
    print(table_text(rows, right=range(1, 7)))


if __name__ == "__main__":
    main()
