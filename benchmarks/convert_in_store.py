"""`reshard convert` between two URLs, beside downloading its input and uploading its output.

    unshare --net bash -c 'ip link set lo up && python -m benchmarks.convert_in_store'

The store is benchmarks/slow_store.py, which waits 30 ms before each answer. The peer converts
nothing: it is s3fs's `get` of the input to /dev/shm and then its `put` of the finished output from
there, each with all files at once, and the faster of two part sizes. Each contender is a new
process. They take turns, and the figures are medians. It needs s3fs. The trainers' cases need
torch, `as-verl` transformers too, and `as-deepspeed` DeepSpeed.
"""

import argparse
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
from hashlib import file_digest
from pathlib import Path
from urllib.request import Request, urlopen

from benchmarks.convert import MAKE, RULES, files, timed

# The input, and the output: a number of ranks, or the command's options.
CASES = {
    "split": ("plain", 4),
    "reshard": (4, 2),
    "merge": (4, ["--merge"]),
    "wide": (32, 64),
    "dcp": ("dcp", ["--merge"]),
    "zero": ("zero", ["--merge"]),
    "as-verl": ("verl", ["--as", "verl:dp=3"]),
    "as-deepspeed": ("zero3", ["--as", "deepspeed:dp=3"]),
}
PLAIN = """
import sys, s3fs
store, home, part = s3fs.S3FileSystem(), sys.argv[1], int(sys.argv[2]) * 2**20
store.get("bucket/in/", home + "/fetched/", recursive=True, chunksize=part)
store.put(home + "/out/", "bucket/out/", recursive=True, chunksize=part)
"""
RESHARD = sys.executable, "-m", "planner", "convert"


def goal(home, output):
    if isinstance(output, list):
        return output
    (rules := home / f"tp{output}.toml").write_text(RULES.format(output))
    return ["--to", rules]


def make_input(home, kind, gb):
    plain, folder = home / "plain", home / "in"
    shutil.rmtree(folder, ignore_errors=True)
    if kind == "plain":
        return plain
    if isinstance(kind, int):
        timed(*RESHARD, plain, folder, *goal(home, kind))
    elif kind in ("verl", "zero3"):
        timed(sys.executable, "-m", "benchmarks.training_runs", kind, gb, folder)
    else:
        command = sys.executable, "-m", "benchmarks.trainer_files"
        timed(*command, kind, plain / "model.safetensors", folder)
    return folder


def ask(method, path, **options):
    """Make a request with no client, whose memory every child process would be charged for."""
    return urlopen(Request(f"{os.environ['AWS_ENDPOINT_URL']}/{path}", method=method, **options))


def timed_in_store(home, *command):
    """Return a command's seconds, memory, requests and fetched bytes."""
    shutil.rmtree(home / "fetched", ignore_errors=True)
    ask("DELETE", "bucket/out/")
    ask("GET", "counts")
    return *timed(*command), *map(int, ask("GET", "counts").read().split())


def run_case(home, case, gb, rounds, *more):
    source, options = make_input(home, CASES[case][0], gb), [*goal(home, CASES[case][1]), *more]
    timed(*RESHARD, source, out := home / "out", *options)
    ask("DELETE", "bucket/in/")
    sizes = {path: path.stat().st_size for path in files(source)}
    for path, size in sizes.items():
        with path.open("rb") as file:
            key = f"bucket/in/{path.relative_to(source)}"
            ask("PUT", key, data=file, headers={"Content-Length": size})
    ours, peers = [], {part: [] for part in (16, 50)}
    for _ in range(rounds):
        for part, times in peers.items():
            times.append(timed_in_store(home, sys.executable, "-c", PLAIN, home, part)[0])
        ours.append(timed_in_store(home, *RESHARD, "s3://bucket/in", "s3://bucket/out", *options))
    for path in files(out):
        with path.open("rb") as local, ask("GET", f"bucket/out/{path.relative_to(out)}") as remote:
            assert file_digest(local, "sha1").digest() == file_digest(remote, "sha1").digest()
    shutil.rmtree(out)
    seconds, memory, requests, fetched = map(statistics.median, zip(*ours))
    peer = min(peers.values(), key=statistics.median)
    print(
        f"{case}: {seconds:.2f} s, {memory >> 20} MiB, {requests} requests, the input fetched "
        f"{fetched / sum(sizes.values()):.2f} times | get and put {statistics.median(peer):.2f} s"
        f" | {seconds / statistics.median(peer):.2f}x, and "
        f"{max(it[0] / other for it, other in zip(ours, peer)):.2f}x in the worst round",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gb", type=float, default=1)
    parser.add_argument("--max-memory", default="1GiB")
    parser.add_argument("--ms", type=float, default=30)
    parser.add_argument("--cases", choices=CASES, nargs="+", default=list(CASES))
    parser.add_argument("--rounds", type=int, choices=range(1, 100, 2), default=3, metavar="ODD")
    options = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("run this in a network namespace that has only loopback")
    command = [sys.executable, "-m", "benchmarks.slow_store", str(options.ms / 1000)]
    server = subprocess.Popen(command, stdout=subprocess.PIPE)
    try:
        os.environ.update(
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{int(server.stdout.readline())}",
            AWS_ACCESS_KEY_ID="dummy",
            AWS_SECRET_ACCESS_KEY="dummy",
            AWS_EC2_METADATA_DISABLED="true",
        )
        with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
            (plain := Path(name, "plain")).mkdir()
            timed(sys.executable, "-c", MAKE, options.gb, plain / "model.safetensors")
            for case in options.cases:
                limit = "--max-memory", options.max_memory
                run_case(Path(name), case, options.gb, options.rounds, *limit)
    finally:
        server.kill()


if __name__ == "__main__":
    main()
