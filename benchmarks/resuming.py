"""`reshard convert --as` beside `cp` with `sync`, and for ZeRO beside DeepSpeed's ds_to_universal.

    python -m benchmarks.resuming [--gb 4] [--cases dcp megatron zero2 zero3 verl] [--folder DIR]

It needs torch, transformers and DeepSpeed; .ci/beside-torch provides the last. The inputs are made
by training_runs.py, and those that are in --folder already are used again. Each contender is a new
process that starts with its input in the page cache. They take turns, and the figures are medians.

ds_to_universal is only half of DeepSpeed's way, since the new ranks must cut its output as they
load it. It does not wait for the disk, so it is timed both as it is and with a `sync`. Its memory
is that of its largest process.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.convert import files, prepare, timed

CASES = {  # the input, and the format
    "dcp": ("model", "dcp"),
    "megatron": ("model", "megatron"),
    "zero2": ("zero2", "deepspeed:dp=3"),
    "zero3": ("zero3", "deepspeed:dp=3"),
    "verl": ("verl", "verl:dp=3"),
}


def to_universal(source, out, workers):
    paths = "--input_folder", source / "global_step1", "--output_folder", out / "universal"
    pools = "--num_extract_workers", workers, "--num_merge_workers", workers
    return timed(sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", *paths, *pools)


def one_round(source, out, target, workers):
    prepare(source, out)
    copy = timed("cp", "--reflink=never", *files(source), out)[0] + timed("sync", *files(out))[0]
    prepare(source, out)
    figures = [
        copy,
        *timed(sys.executable, "-m", "planner", "convert", source, out, "--as", target),
    ]
    if workers and target.startswith("deepspeed"):
        prepare(source, out)
        seconds, memory = to_universal(source, out, workers)
        figures += [seconds, seconds + timed("sync", *files(out))[0], memory]
    shutil.rmtree(out)
    return figures


def report(title, rounds):
    copy, ours, memory, *peer = map(statistics.median, zip(*rounds))
    line = f"{title}: {ours:.2f} s, {memory >> 20} MiB | cp and sync {copy:.2f} s: "
    line += f"{ours / copy:.2f}x, and {max(it[1] / it[0] for it in rounds):.2f}x in the worst round"
    if peer:
        line += (
            f" | ds_to_universal {peer[0]:.2f} s, {peer[2] >> 20} MiB: {peer[0] / ours:.1f}x ours, "
        )
        line += f"{min(it[3] / it[1] for it in rounds):.1f}x in the worst round, and with sync "
        line += f"{peer[1] / ours:.1f}x"
    print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gb", type=float, default=4)
    parser.add_argument("--cases", choices=CASES, nargs="+", default=list(CASES))
    parser.add_argument("--rounds", type=int, choices=range(1, 100, 2), default=3, metavar="ODD")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="0 leaves out the peer")
    parser.add_argument("--folder", help="on the disk to measure; needs 7 times --gb")
    options = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"
    with tempfile.TemporaryDirectory(dir=options.folder or ".") as scratch:
        for case in options.cases:
            kind, target = CASES[case]
            source = Path(options.folder or scratch, f"{kind}-{options.gb:g}")
            if not source.exists():
                new = Path(scratch, kind)
                timed(sys.executable, "-m", "benchmarks.training_runs", kind, options.gb, new)
                new.rename(source)
            out, size = Path(scratch, "out"), sum(it.stat().st_size for it in files(source))
            rounds = [
                one_round(source, out, target, options.workers) for _ in range(options.rounds)
            ]
            report(f"{size / 1e9:.1f} GB, {kind} as {target}", rounds)


if __name__ == "__main__":
    main()
