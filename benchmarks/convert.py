"""`reshard convert` beside `cp` with `sync`, and beside the usual script or the trainer's own.

    python -m benchmarks.convert [--gb 0.4 4] [--cases split reshard merge dcp zero] [--folder DIR]

The model is Llama-shaped float16, which the safetensors library's numpy side can read. Each
contender is a new process that starts with its input in the page cache. They take turns, and the
figures are medians. `reshard convert` always waits for the disk. The usual script does not, so it
is timed both as it is and with a `sync` of its files. Linux only; needs the test extra.

`dcp` merges a torch.distributed.checkpoint beside `dcp_to_torch_save`, and needs torch. `zero`
merges a ZeRO checkpoint beside DeepSpeed's zero_to_fp32.py, and needs DeepSpeed too, here or in
the Python that --deepspeed names. Their scripts' times include starting Python and torch, which
is also given alone.

`--checks` instead times what CRCs and the test for overflow cost: the same conversions of `dcp` and
`zero`, with and without a cast, beside a process in which both checks do nothing. It needs torch.

`--wide` instead times `reshard inspect` on 1,000 tensors from 1,024 ranks, and needs torch.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CASES = {"split": (1, 4), "reshard": (4, 2), "merge": (4, 1)}  # ranks before and after
TRAINERS = {  # what the trainer's own merger imports, and its call
    "dcp": (
        "import sys; from torch.distributed.checkpoint.format_utils import dcp_to_torch_save",
        "dcp_to_torch_save(sys.argv[1], sys.argv[2] + '/model.pt')",
    ),
    "zero": (
        "import sys; from deepspeed.utils import zero_to_fp32",
        "zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(*sys.argv[1:], "
        "max_shard_size='1GB', safe_serialization=True)",
    ),
}
RULES = """mesh = "tp={}"
[tensors]
"*norm*" = "R"
"*.o_proj*" = "S(1)"
"*.down_proj*" = "S(1)"
"*" = "S(0)"
"""
MAKE = """
import sys, numpy as np
from safetensors.numpy import save_file
size = float(sys.argv[1]) * 1e9
h = 4096 if size > 2e9 else 1024
f = h * 11 // 4
layer = {f"{n}_proj": (h, h) for n in "qkvo"}
layer |= {"gate_proj": (f, h), "up_proj": (f, h), "down_proj": (h, f), "norm": (h,)}
layers = int(size * 0.93 / (2 * (4 * h * h + 3 * f * h)))
shapes = {f"layers.{i}.{n}.weight": s for i in range(layers) for n, s in layer.items()}
rest = size / 2 - sum(np.prod(s) for s in shapes.values())
shapes["embed.weight"] = (int(rest / h) // 8 * 8, h)
noise = np.random.default_rng(0).normal(0, 0.02, 2**23 + 1).astype("float16")
save_file({n: np.resize(noise, s) for n, s in shapes.items()}, sys.argv[2])
"""
# It frees each source shard once used, and builds one rank's file at a time.
USUAL = """
import glob, sys, numpy as np
from safetensors.numpy import load_file, save_file
source, out, ranks = sys.argv[1], sys.argv[2], int(sys.argv[3])
shards = [load_file(path) for path in sorted(glob.glob(source + "/*.safetensors"))]
def dim(name):
    return None if "norm" in name else int("o_proj" in name or "down_proj" in name)
whole = {}
for name in list(shards[0]):
    parts = [shard.pop(name) for shard in shards]
    single = dim(name) is None or len(parts) == 1
    whole[name] = parts[0] if single else np.concatenate(parts, dim(name))
for rank in range(ranks):
    mine = {
        name: a if dim(name) is None else np.ascontiguousarray(np.split(a, ranks, dim(name))[rank])
        for name, a in whole.items()
    }
    save_file(mine, f"{out}/rank-{rank:05d}.safetensors")
"""
UNCHECKED = """
from planner.checkpoint.storage.descriptors import Inputs
from planner.cli import main
from planner.model import casts
Inputs.expect = casts.may_overflow = lambda *_: False
main()
"""


def timed(*command):
    """Return a command's seconds and peak resident bytes."""
    start = time.perf_counter()
    child = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise SystemExit(f"{command} failed")
    return seconds, usage.ru_maxrss * 1024


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def convert(source, out, ranks):
    rules = source.parent / "rules.toml"
    rules.write_text(RULES.format(ranks))
    goal = ["--merge"] if ranks == 1 else ["--to", rules]
    return timed(sys.executable, "-m", "planner", "convert", source, out, *goal)


def prepare(source, out):
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    timed("sync", "--file-system", out)
    timed("cat", *files(source))


def one_round(source, out, ranks, peer):
    prepare(source, out)
    copy = timed("cp", "--reflink=never", *files(source), out)[0] + timed("sync", *files(out))[0]
    prepare(source, out)
    ours, our_memory = convert(source, out, ranks)
    prepare(source, out)
    usual, usual_memory = timed(*peer)
    synced = usual + timed("sync", *files(out))[0]
    shutil.rmtree(out)
    return ours, copy, usual, synced, our_memory, usual_memory


def report(title, peer, rounds):
    ours, copy, usual, synced, memory, usual_memory = map(statistics.median, zip(*rounds))
    copies = [figures[1] for figures in rounds]
    print(
        f"{title}: {ours:.2f} s, {memory >> 20} MiB"
        f" | cp and sync {copy:.2f} s ({min(copies):.2f} to {max(copies):.2f}): {ours / copy:.2f}x"
        f" | {peer} {usual:.2f} s: {ours / usual:.2f}x, with sync {synced:.2f} s: "
        f"{ours / synced:.2f}x, {usual_memory >> 20} MiB: {memory / usual_memory:.3f}x",
        flush=True,
    )


def trainer_case(title, case, plain, options):
    python = options.deepspeed if case == "zero" else sys.executable
    imports, call = TRAINERS[case]
    if subprocess.run([python, "-c", imports], capture_output=True).returncode:
        print(f"{title}: not run, as {python} cannot `{imports.partition('; ')[2]}`")
        return
    source, out = plain.parent / case, plain.parent / "out"
    timed(python, "-m", "benchmarks.trainer_files", case, plain / "model.safetensors", source)
    peer = python, "-c", f"{imports}; {call}", source, out
    rounds = [one_round(source, out, 1, peer) for _ in range(options.rounds)]
    report(title, f"its own script ({timed(python, '-c', imports)[0]:.2f} s to start)", rounds)
    shutil.rmtree(source)


def cost_of_checks(title, case, plain, rounds):
    source, out = plain.parent / case, plain.parent / "out"
    timed(
        sys.executable, "-m", "benchmarks.trainer_files", case, plain / "model.safetensors", source
    )
    for cast in ([], ["--dtype", "bf16"], ["--dtype", "fp16"]):
        runs = {"checked": [], "unchecked": []}
        for _ in range(rounds):
            for kind, start in zip(runs, (["-m", "planner"], ["-c", UNCHECKED])):
                prepare(source, out)
                runs[kind].append(
                    timed(sys.executable, *start, "convert", source, out, "--merge", *cast)
                )
        (ours, memory), (bare, bare_memory) = (
            map(statistics.median, zip(*it)) for it in runs.values()
        )
        worst = max(a[0] / b[0] for a, b in zip(*runs.values()))
        print(
            f"{title} {' '.join(cast)}: {ours:.2f} s, {memory / 2**20:.1f} MiB"
            f" | unchecked {bare:.2f} s, {bare_memory / 2**20:.1f} MiB"
            f" | {ours / bare:.2f}x, and {worst:.2f}x in the worst round",
            flush=True,
        )
    shutil.rmtree(source)


def inspect_wide(home):
    with tempfile.TemporaryDirectory(dir=home) as name:
        timed(sys.executable, "-m", "benchmarks.trainer_files", "wide", folder := f"{name}/wide")
        ours, memory = timed(sys.executable, "-m", "planner", "inspect", folder)
        load = "import sys, torch.distributed.checkpoint as d; "
        load += "d.FileSystemReader(sys.argv[1]).read_metadata()"
        theirs, their_memory = timed(sys.executable, "-c", load, folder)
    print(
        f"1,024 ranks, 1,000 tensors: inspect {ours:.1f} s, {memory >> 20} MiB | torch's "
        f"read_metadata {theirs:.1f} s: {ours / theirs:.2f}x, {their_memory >> 20} MiB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gb", type=float, nargs="+", default=[0.4])
    cases = [*CASES, *TRAINERS]
    parser.add_argument("--cases", choices=cases, nargs="+", default=cases)
    parser.add_argument("--deepspeed", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--rounds", type=int, choices=range(1, 100, 2), default=3, metavar="ODD")
    parser.add_argument("--folder", default=".", help="on the disk to measure; needs 4 times --gb")
    parser.add_argument("--checks", action="store_true")
    parser.add_argument("--wide", action="store_true")
    options = parser.parse_args()
    if options.wide:
        inspect_wide(options.folder)
        return
    for gb in options.gb:
        with tempfile.TemporaryDirectory(dir=options.folder) as name:
            folder = Path(name)
            # An installed package has compiled modules, which a checkout may lack.
            os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
            os.environ.setdefault("PYTHONPYCACHEPREFIX", str(folder.absolute() / "compiled"))
            (plain := folder / "1").mkdir()
            timed(sys.executable, "-c", MAKE, gb, plain / "model.safetensors")
            if options.checks:
                for case in TRAINERS:
                    cost_of_checks(f"{gb} GB, {case}", case, plain, options.rounds)
                continue
            convert(plain, folder / "4", 4)
            for case in options.cases:
                if case in TRAINERS:
                    trainer_case(f"{gb} GB, {case} on 4 ranks to merged", case, plain, options)
                    continue
                before, after = CASES[case]
                source, out = folder / str(before), folder / "out"
                peer = sys.executable, "-c", USUAL, source, out, after
                rounds = [one_round(source, out, after, peer) for _ in range(options.rounds)]
                report(f"{gb} GB, tp={before} to tp={after}", "usual script", rounds)


if __name__ == "__main__":
    main()
