"""The input and any earlier output survive mistakes, kills and a full disk; memory stays low."""

import contextlib
import errno
import fcntl
import json
import os
import pty
import resource
import select
import shutil
import signal
import struct
import subprocess
import sys
import termios
import time

import numpy as np
import pytest
import safetensors

from planner import PlanError
from planner.checkpoint import convert, verify
from planner.model import Rules
from tests.checkpoint import stores
from tests.checkpoint.stores import read_ranks, reshard, small_model, small_rules, snapshot
from tests.support.data import ROOT

QUIET = {"cwd": ROOT, "env": os.environ | {"OPENBLAS_NUM_THREADS": "1"}, "text": True}


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, timeout=300, **QUIET, **options)


def is_sharded(folder, model, ranks):
    held = read_ranks(folder)
    return list(held) == list(range(ranks)) and all(
        stores.same_bits(held[rank], stores.small_shards(model, rank, ranks)) for rank in held
    )


def sparse_tensor(path, shape):
    """One float32 tensor of zeros, but for its first and last elements, that takes no disk."""
    size = 4 * int(np.prod(shape))
    entry = {"dtype": "F32", "shape": shape, "data_offsets": [0, size]}
    stores.write_raw(path, {"down.weight": entry}, np.float32(1).tobytes())
    with path.open("r+b") as file:
        file.seek(size - 8, os.SEEK_END)
        file.write(np.float32(2).tobytes())
    return path


def test_force_replaces_the_checkpoint_and_keeps_other_files(tmp_path, plain, sharded, fails):
    (sharded / "notes").mkdir()
    (sharded / "notes" / "a.txt").write_text("mine")
    (sharded / "link").symlink_to("notes")
    sharded.chmod(0o750)
    before = snapshot(tmp_path)
    fails(2, ["--force"], "convert", plain, sharded, "--merge")
    fails(2, ["--force"], "convert", plain, sharded / "notes", "--merge")
    assert snapshot(tmp_path) == before
    assert reshard("convert", plain, sharded, "--merge", "--force") == 0
    assert sorted(os.listdir(sharded)) == ["link", "model.safetensors", "notes"]
    assert (sharded / "link" / "a.txt").read_text() == "mine"
    assert sharded.stat().st_mode & 0o777 == 0o750
    assert sorted(os.listdir(tmp_path)) == ["in", "tp2", "tp2.toml"]


def test_an_empty_folder_is_filled_in_place(tmp_path, plain, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert reshard("convert", plain, ".", "--merge") == 0
    assert os.listdir() == ["model.safetensors"]


def test_the_output_may_not_overlap_the_input(tmp_path, plain, sharded, fails):
    (tmp_path / "alias").symlink_to(sharded)
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked" / "model.safetensors").symlink_to(plain)
    before = snapshot(tmp_path)
    for path, out in [
        (sharded, sharded),
        (sharded, tmp_path / "alias"),
        (sharded, sharded / "a" / "b"),
        (sharded, tmp_path),
        (sharded / "manifest.json", sharded),
        (plain, plain.parent),
        (tmp_path / "linked", plain.parent),
        (tmp_path / "linked" / "model.safetensors", tmp_path / "linked"),
    ]:
        fails(2, ["overlaps"], "convert", path, out, "--merge", "--force")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    "start",
    [
        "checkpoint",
        pytest.param("nothing", marks=pytest.mark.thorough),
        pytest.param("empty folder", marks=pytest.mark.thorough),
        pytest.param("no-exchange", marks=pytest.mark.thorough),
    ],
)
def test_a_kill_at_any_moment_leaves_the_old_or_the_new(tmp_path, plain, start):
    out, rules = tmp_path / "out", small_rules(tmp_path, 2)
    replacing = start in ("checkpoint", "no-exchange")
    if replacing:
        older = stores.write(tmp_path / "older.safetensors", small_model(1))
        convert(older, out, to=small_rules(tmp_path, 3))
        (out / "notes.txt").write_text("mine")
    elif start == "empty folder":
        out.mkdir()
    old, untouched = snapshot(out), plain.read_bytes()
    done = python("-m", "tests.checkpoint.doomed", plain, out, rules, start)
    assert done.returncode == 0, done.stderr
    for hidden in tmp_path.rglob(".*unfinished*"):
        with contextlib.suppress(PlanError):
            verify(hidden)
            assert snapshot(hidden) == old or is_sharded(hidden, small_model(), 2)
    outcomes = []
    for moment in range(int(done.stdout) + 1):
        folder = tmp_path / f"out.{moment}"
        if start == "no-exchange" and not folder.exists():
            with pytest.raises(PlanError, match="--force"):  # the next run puts it back
                convert(plain, folder, merge=True)
        if replacing and snapshot(folder) == old:
            outcomes.append("old")
        elif (folder / "manifest.json").exists():
            assert verify(folder) and is_sharded(folder, small_model(), 2)
            assert not replacing or (folder / "notes.txt").read_text() == "mine"
            outcomes.append("new")
        else:
            assert not replacing
            with pytest.raises(PlanError):
                verify(folder)
            outcomes.append("old")
        convert(plain, folder, to=rules, force=True)
    assert outcomes.count("old") > 15 and outcomes.count("new") > 1
    assert outcomes == sorted(outcomes, reverse=True)
    assert not list(tmp_path.rglob(".*")) and plain.read_bytes() == untouched


def test_a_file_killed_from_outside_halfway_does_not_open(tmp_path, sharded):
    big, old = sparse_tensor(tmp_path / "big.safetensors", [2**14, 2**15]), snapshot(sharded)
    command = [sys.executable, "-m", "planner", "convert", big, sharded, "--merge", "--force"]
    with subprocess.Popen(command, **QUIET) as child:
        begun = []
        while child.poll() is None and not any(path.stat().st_size > 2**20 for path in begun):
            time.sleep(0.005)
            begun = list(tmp_path.glob(".*/model.safetensors"))
        child.kill()
    assert child.returncode == -signal.SIGKILL and snapshot(sharded) == old
    with pytest.raises(safetensors.SafetensorError):
        safetensors.safe_open(begun[0], "np")
    with pytest.raises(PlanError, match="never finished"):
        verify(begun[0])
    begun[0].unlink()


def test_a_write_that_the_system_refuses_leaves_nothing(tmp_path, sharded):
    big = sparse_tensor(tmp_path / "big.safetensors", [256, 1024])
    before = snapshot(tmp_path)
    done = python(
        *("-m", "planner", "convert", big, sharded, "--merge", "--force"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000)),
    )
    assert done.returncode == 2 and done.stderr.startswith(f"error: cannot write {sharded}: ")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("call", ["mkdir", "pwrite", "fsync"])
def test_a_full_disk_leaves_nothing(tmp_path, plain, sharded, monkeypatch, fails, call):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = snapshot(tmp_path)
    monkeypatch.setattr(os, call, full)
    fails(2, ["No space left"], "convert", plain, sharded, "--merge", "--force")
    assert snapshot(tmp_path) == before


def test_a_run_in_progress_is_neither_swept_nor_allowed_to_overwrite(tmp_path, plain):
    def overtake(done, total):
        if done == total:
            convert(plain, tmp_path / "out", to=small_rules(tmp_path, 2))

    with pytest.raises(PlanError, match="--force"):
        convert(plain, tmp_path / "out", merge=True, progress=overtake)
    assert is_sharded(tmp_path / "out", small_model(), 2)


MEASURED = """
import sys
from planner.cli import run
assert run(sys.argv[1:]) == 0
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_one_row_larger_than_the_limit_streams(tmp_path):
    big = sparse_tensor(tmp_path / "big.safetensors", [1, 2**24 + 2**22])
    out, rules = tmp_path / "out", small_rules(tmp_path, 2)
    done = python("-c", MEASURED, "convert", big, out, "--to", rules, "--max-memory", "64MiB")
    assert done.stderr == "" and int(done.stdout.split()[-1]) < 64 * 1024
    for rank, (at, value) in enumerate([(0, 1), (-1, 2)]):
        path = out / f"rank-0000{rank}.safetensors"
        shard = stores.read(path)["down.weight"]
        assert shard.shape == (1, 2**23 + 2**21) and shard[0, at] == shard.sum() == value
        path.unlink()


def test_a_limit_that_cannot_be_kept_is_not_passed_in_silence(tmp_path, plain, fails, capsys):
    many = stores.write(tmp_path / "many.safetensors", {f"t{n}": np.zeros(0) for n in range(3000)})
    fails(2, ["raise --max-memory"], "verify", many, "--max-memory", "1MiB")
    assert reshard("verify", plain, "--max-memory", "1MiB") == 0
    assert "over --max-memory" in capsys.readouterr().err


def test_more_ranks_than_open_files(tmp_path):
    whole = np.arange(600.0).reshape(3, 200)
    path = stores.write(tmp_path / "in.safetensors", {"w": whole})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, limits[1]))
    try:
        convert(path, tmp_path / "a", to=Rules({"mesh": "tp=200", "tensors": {"*": "S(1)"}}))
        convert(tmp_path / "a", tmp_path / "b", merge=True, max_memory=2**13)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert stores.same_bits(stores.read(tmp_path / "b" / "model.safetensors"), {"w": whole})


def test_a_terminal_gets_a_progress_bar_and_a_pipe_does_not(tmp_path, plain, monkeypatch, capsys):
    assert reshard("verify", plain, "--max-memory", "1TiB") == 0
    assert capsys.readouterr().err == ""
    screen, device = pty.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with open(device, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        assert reshard("convert", plain, tmp_path / "out", "--merge") == 0
        shown = b""
        while b"%|" not in shown:
            terminal.flush()
            assert select.select([screen], [], [], 10)[0], shown
            shown += os.read(screen, 2**16)
    os.close(screen)


ON_A_SMALL_DISK = """
mount -t tmpfs -o size=512k none "$1" || exit
"$0" -m planner convert "$2" "$1" --merge && mkdir "$1/out" && cp "$2" "$1/out" || exit 3
"$0" -m planner convert "$3" "$1/out" --merge --force
"$0" -m planner convert "$2" "$1" --merge --force
cmp "$2" "$1/out/model.safetensors" && cd "$1" && find . -mindepth 1 | sort
"""


@pytest.mark.parametrize("rows", [256, 4096], ids=["while writing", "when reserving"])
def test_a_real_disk_that_fills_up_and_is_a_mount_point(tmp_path, plain, rows):
    unshare = ["unshare", "--map-root-user", "--mount"]
    probe = [*unshare, "mount", "-t", "tmpfs", "none", tmp_path]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs a mount namespace of its own")
    (disk := tmp_path / "disk").mkdir()
    big = sparse_tensor(tmp_path / "big.safetensors", [rows, 1024])
    command = [*unshare, "sh", "-c", ON_A_SMALL_DISK, sys.executable, disk, plain, big]
    done = subprocess.run(command, capture_output=True, timeout=300, **QUIET)
    full, mounted = done.stderr.splitlines()
    assert "No space left" in full and "mount point" in mounted
    assert done.stdout.split()[-3:] == ["./model.safetensors", "./out", "./out/model.safetensors"]
    assert "unfinished" not in done.stdout


@pytest.mark.parametrize("merge", [False, True])
def test_force_leaves_no_old_hugging_face_weights(tmp_path, plain, merge):
    out, old = tmp_path / "hf", "model-00001-of-00001.safetensors"
    for name in (old, "optimizer.safetensors"):
        stores.write(out / name, small_model(1))
    index = {"weight_map": dict.fromkeys(small_model(1), old)}
    (out / "model.safetensors.index.json").write_text(json.dumps(index))
    convert(plain, out, to=None if merge else small_rules(tmp_path, 1), merge=merge, force=True)
    new = ["model.safetensors"] if merge else ["manifest.json", "rank-00000.safetensors"]
    assert sorted(os.listdir(out)) == sorted(["optimizer.safetensors", *new])


def test_merging_again_keeps_the_manifest_of_another_tool(tmp_path, plain):
    convert(plain, out := tmp_path / "out", merge=True)
    (out / "manifest.json").write_text('{"name": "mine"}')
    convert(plain, out, merge=True, force=True)
    assert (out / "manifest.json").read_text() == '{"name": "mine"}'
