"""One conversion on several ranks: 2 beside 1 on this machine, and DeepSeek-V3 on 64 on paper.

    python -m benchmarks.convert_on_ranks [--gb 4] [--case split] [--folder DIR]
    python -m benchmarks.convert_on_ranks --paper [--ranks 64]

The first casts a Llama-shaped float16 model to bfloat16, as one process and under `mpiexec -n 2`.
They take turns, with the input in the page cache, and the figures are medians. `--control` also
times two separate conversions at once, which shows how much the machine's second core can give.

The second moves no data. It plans real conversions of sparse files that have DeepSeek-V3's headers
in bfloat16, deals the output as the ranks would, and adds up what each rank would write, and the
ranges that it would fetch from a store.
"""

import argparse
import hashlib
import json
import math
import shutil
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import xxhash

from benchmarks.convert import CASES, MAKE, RULES, files, prepare, timed
from benchmarks.model_sync import CONFIG
from planner.checkpoint import convert
from planner.checkpoint.chunks.foresight import byte_ranges
from planner.checkpoint.delivery.dealing import deal, rehearse
from planner.checkpoint.delivery.steps import Delivery
from planner.checkpoint.storage.fetching import GAP
from planner.model.from_config import config_specs
from tests.support.launch import mpiexec

ON_PAPER = {
    "hf": {"hf": True},
    "megatron": {"format": "megatron"},
    "dcp": {"format": "dcp"},
    "vllm": {"to": "vllm:tp=8"},
}
GB = 10**9


def two_beside_one(home, gb, case, rounds, control):
    before, after = CASES[case]
    (source := home / "plain").mkdir()
    timed(sys.executable, "-c", MAKE, gb, source / "model.safetensors")
    (rules := home / "rules.toml").write_text(RULES.format(before))
    reshard = sys.executable, "-m", "planner", "convert"
    if before > 1:
        timed(*reshard, source, home / "in", "--to", rules)
        shutil.rmtree(source)
        source = home / "in"

    def cast(out, *launcher):
        options = "--to", f"{rules}:tp={after}", "--dtype", "bf16"
        return timed(*launcher, *reshard, source, out, *options)[0]

    ones, twos, pairs, digests = [], [], [], set()
    for _ in range(rounds):
        for times, launcher in [(ones, []), (twos, [*mpiexec(), "-n", 2])]:
            prepare(source, out := home / "out")
            times.append(cast(out, *launcher))
            digests.add(tuple(map(digest_of, files(out))))
        if control:
            prepare(source, out)
            with ThreadPoolExecutor() as pool:
                pairs.append(max(pool.map(cast, (out / "first", out / "second"))))
    assert len(digests) == 1
    one, two = map(statistics.median, (ones, twos))
    worst = min(first / second for first, second in zip(ones, twos))
    print(
        f"{gb} GB, tp={before} to tp={after}: one process {one:.2f} s, 2 ranks {two:.2f} s: "
        f"{one / two:.2f}x, and {worst:.2f}x in the worst round"
    )
    if control:
        print(f"two separate conversions at once: {2 * one / statistics.median(pairs):.2f}x")


def digest_of(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).digest()


def sparse_model(folder):
    """Write the headers of the model's files, with holes for its tensors, and their index."""
    headers, ends, index = [{}], [0], {}
    for name, (shape, dtype) in config_specs(CONFIG).items():
        if ends[-1] > 8 * GB:
            headers, ends = [*headers, {}], [*ends, 0]
        offsets = [ends[-1], ends[-1] + math.prod(shape) * dtype.itemsize]
        code, ends[-1] = {2: "BF16", 4: "F32"}[dtype.itemsize], offsets[1]
        headers[-1][name] = {"dtype": code, "shape": shape, "data_offsets": offsets}
    for number, (header, end) in enumerate(zip(headers, ends), 1):
        name, text = f"model-{number:05}-of-{len(ends):05}.safetensors", json.dumps(header).encode()
        with (folder / name).open("wb") as file:
            file.truncate(file.write(len(text).to_bytes(8, "little") + text) + end)
        index |= dict.fromkeys(header, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return sum(ends)


def fetched(ranges):
    """Return how many bytes some ranges cover, with the gaps that are not worth a request."""
    total, last, end = 0, None, 0
    for file, start, stop in sorted(ranges):
        if file != last or start - end >= GAP:
            last, end = file, start
        total, end = total + max(stop - end, 0), max(stop, end)
    return total


def on_paper(home, ranks, cases):
    (model := home / "model").mkdir()
    print(f"DeepSeek-V3, {(size := sparse_model(model)) / GB:.0f} GB, on {ranks} ranks")

    def plan(delivery):
        source, writer = delivery.source, delivery.writer
        shares = deal(writer.files, ranks)
        writes = [sum(map(writer.files.get, share)) for share in shares]
        reads = [fetched(byte_ranges(source, rehearse(source, writer, it))) for it in shares]
        busiest = max(read + written for read, written in zip(reads, writes))
        print(
            f"{title}: {len(writer.files)} files | a rank fetches {sum(reads) / ranks / GB:.1f} GB,"
            f" at most {max(reads) / GB:.1f} | writes {sum(writes) / ranks / GB:.1f} GB, at most "
            f"{max(writes) / GB:.1f} | one process moves {(size + sum(writes)) / busiest:.1f}x the "
            f"busiest rank's {busiest / GB:.1f} GB",
            flush=True,
        )

    with mock.patch.object(Delivery, "run", plan):
        for title in cases:
            convert(model, home / "out", **ON_PAPER[title])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gb", type=float, default=4)
    parser.add_argument("--rounds", type=int, choices=range(1, 100, 2), default=3, metavar="ODD")
    parser.add_argument("--folder", default=".", help="on the disk to measure; needs 4 times --gb")
    parser.add_argument("--case", choices=["split", "reshard"], default="reshard")
    parser.add_argument("--control", action="store_true")
    parser.add_argument("--paper", nargs="*", choices=ON_PAPER, help="these outputs, or all")
    parser.add_argument("--ranks", type=int, default=64)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        if options.paper is None:
            two_beside_one(Path(name), options.gb, options.case, options.rounds, options.control)
        else:
            on_paper(Path(name), options.ranks, options.paper or ON_PAPER)


if __name__ == "__main__":
    main()
