"""Checkpoints at a URL, on fsspec's memory file system. with_s3.py has a real driver."""

import itertools
import json
import sys

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from safetensors.numpy import save_file

from planner import PlanError, extras
from planner.checkpoint import CheckpointError, convert, load_sharded, save_sharded, verify
from planner.checkpoint.storage import fetching, uploads
from planner.model import Rules
from tests.checkpoint import deliveries, stores
from tests.checkpoint.deliveries import files_in

IN, OUT = "memory://runs/in", "memory://runs/out"
QUICK, THOROUGH = ("shards to forms",), pytest.mark.thorough


class Store:
    """The memory file system. `before(verb, path)` is called ahead of each request."""

    def __init__(self, monkeypatch):
        self.system, self.reads, self.before = fsspec.filesystem("memory"), [], lambda *_: None
        monkeypatch.setattr(MemoryFileSystem, "store", {})
        monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])
        for verb in ("cat_file", "pipe_file", "rm_file", "ls", "info"):
            monkeypatch.setattr(MemoryFileSystem, verb, self._watched(verb))

    def _watched(self, verb):
        method = getattr(MemoryFileSystem, verb)

        def call(system, path, *args, **kwargs):
            self.before(verb, path)
            if verb == "cat_file":
                self.reads.append((path, kwargs["end"] - kwargs["start"]))
            return method(system, path, *args, **kwargs)

        return call

    def put(self, url, files):
        for name, data in files.items():
            self.system.pipe_file(f"{url}/{name}", data)

    def get(self, url):
        start, files = url.removeprefix("memory:/") + "/", list(MemoryFileSystem.store.items())
        return {it.removeprefix(start): f.getvalue() for it, f in files if it.startswith(start)}


@pytest.fixture
def store(monkeypatch):
    return Store(monkeypatch)


@pytest.fixture
def rules(tmp_path):
    return stores.small_rules(tmp_path, 3)


@pytest.mark.parametrize(
    "case", [pytest.param(it, marks=[] if it in QUICK else THOROUGH) for it in deliveries.CASES]
)
def test_a_store_gets_the_bytes_that_a_disk_gets(case, store, tmp_path):
    path, options, expected = deliveries.prepared(case, tmp_path)
    store.put(IN, files_in(path))
    convert(IN, OUT, **options)
    assert store.get(OUT) == expected
    assert verify(IN) == verify(path)


@THOROUGH
def test_every_command_prints_for_a_url_what_it_prints_for_a_path(store, tmp_path, capsys):
    convert(deliveries.llama(tmp_path), path := tmp_path / "in", to="llama-tp:tp=2")
    store.put(IN, files_in(path))
    rules = ["--src", "llama-fsdp:dp=2", "--dst", "llama-tp:tp=2"]
    for command, name, options in [
        ("inspect", "", []),
        ("verify", "/", []),
        ("model", "", rules),
        ("model", "/config.json", rules),
    ]:
        printed = []
        for place in (str(path), IN):
            assert stores.reshard(command, place + name, *options) == 0
            printed.append(capsys.readouterr().out.replace(place + name, "").replace(place, ""))
        assert printed[0] == printed[1]


def test_ranks_save_to_a_url_and_load_from_it(store, tmp_path, rules):
    model, halves = stores.small_model(), Rules.load(stores.small_rules(tmp_path, 2))
    shards = {rank: stores.small_shards(model, rank, 2) for rank in range(2)}
    for place in (OUT, tmp_path / "out"):
        save_sharded(place, shards, halves.layouts(model))
    assert store.get(OUT) == files_in(tmp_path / "out")
    assert stores.same_bits(load_sharded(OUT, rules, rank=1), stores.small_shards(model, 1, 3))


@pytest.mark.parametrize("max_memory", ["1GiB", "1MiB"])
def test_large_files_go_in_parts(store, tmp_path, rules, monkeypatch, max_memory):
    """With little memory, the files' ids take a first pass, and the files go in batches."""
    monkeypatch.setattr(uploads, "_MIB", 2**14)
    monkeypatch.setattr(uploads, "_SMALLEST_PART", 2**17)
    monkeypatch.setattr(uploads, "_BEST_PART", 2**17)
    path = stores.write(tmp_path / "in/model.safetensors", deliveries.large_model(2))
    convert(path, tmp_path / "tp2", to=stores.small_rules(tmp_path, 2))
    convert(tmp_path / "tp2", tmp_path / "out", to=rules)
    store.put(IN, files_in(tmp_path / "tp2"))
    convert(IN, OUT, to=rules, max_memory=max_memory)
    assert store.get(OUT) == files_in(tmp_path / "out")


def test_ranges_are_merged_and_a_rank_fetches_only_its_own(store, tmp_path):
    model = {f"t{n:03}": np.full((4, 256), n, "float32") for n in range(200)}
    model["wide"] = np.zeros((4, 2**18), "float32")
    store.put(IN, files_in(stores.write(tmp_path / "in/model.safetensors", model).parent))
    found = load_sharded(IN, Rules({"mesh": "tp=4", "tensors": {"*": "S(0)"}}), rank=3)
    assert stores.same_bits(found, {name: it[3:] for name, it in model.items()})
    assert len(store.reads) <= 4
    assert sum(length for _, length in store.reads) < 2 * 2**20  # of 4.8 MiB


@pytest.mark.parametrize("seed", range(4))
def test_any_reads_are_right_whatever_was_foreseen(store, seed):
    rng = np.random.default_rng(seed)
    files = {f"{IN}/f{n}": rng.bytes(10**6 + n) for n in range(3)}
    for url, data in files.items():
        store.system.pipe_file(url, data)

    def some_range():
        start = int(rng.integers(10**6))
        length = int(2 ** rng.uniform(0, 19))
        return f"{IN}/f{rng.integers(3)}", start, min(start + length, 10**6)

    fetcher = fetching.Fetcher(lambda url: len(files[url]), lambda url: list(files))
    for _ in range(10):
        ranges = [some_range() for _ in range(20)]
        fetcher.foresee(ranges, int(2 ** rng.uniform(10, 23)))
        for url, start, stop in [some_range() if rng.random() < 0.3 else it for it in ranges]:
            fetcher.read(url, start, out := memoryview(bytearray(stop - start)))
            assert out == files[url][start:stop]
    fetcher.close()


def test_a_request_that_fails_is_never_taken_for_a_missing_file(store, tmp_path, sharded, rules):
    (sharded / "config.json").write_text("{}")
    store.put(IN, files_in(sharded))
    convert(sharded, tmp_path / "out", to=rules)
    for moment in itertools.count():
        calls, out = itertools.count(), f"{OUT}{moment}"

        def fail_once(verb, path, calls=calls, moment=moment):
            if verb != "rm_file" and next(calls) == moment:
                raise ConnectionError("the line is down")

        store.before = fail_once
        try:
            convert(IN, out, to=rules)
        except PlanError as error:
            assert "the line is down" in str(error) and "memory://runs" in str(error)
            assert store.get(out) == {}
        else:
            assert store.get(out) == files_in(tmp_path / "out")
            if next(calls) <= moment:
                break
    assert moment > 15


@pytest.mark.parametrize("goal", ["to", "merge"])
def test_at_no_moment_is_there_a_part_that_loads(store, tmp_path, sharded, rules, goal):
    """What a store holds before each change is what a kill would leave."""
    options, states = {"to": rules} if goal == "to" else {"merge": True}, []
    (sharded / "config.json").write_text("{}")
    store.before = lambda verb, path: verb.endswith("_file") and states.append(store.get(OUT))
    convert(sharded, OUT, **options)
    store.before, whole = lambda *_: None, store.get(OUT)
    unfinished = 0
    for number, state in enumerate(it for it in states if it):
        store.put(left := f"{OUT}{number}", state)
        if whole.items() <= state.items():
            verify(left)
            with pytest.raises(PlanError, match="has a checkpoint"):
                convert(sharded, left, force=True, **options)
            continue
        unfinished += 1
        assert not {"manifest.json", "model.safetensors"} & state.keys()
        for source in (None, rules):
            with pytest.raises(CheckpointError, match="is unfinished"):
                verify(left, source=source)
        with pytest.raises(PlanError, match=r"was killed.*--force"):
            convert(sharded, left, **options)
        convert(sharded, left, force=True, **options)
        assert store.get(left) == whole
    assert unfinished >= 2


def test_force_never_replaces_a_checkpoint_or_removes_another_file(store, plain, rules, fails):
    store.put(OUT, {"notes.txt": b"mine"})
    fails(2, ["not empty", "--force"], "convert", plain, OUT, "--merge")
    convert(plain, OUT, merge=True, force=True)
    before = store.get(OUT)
    assert before.keys() == {"notes.txt", "model.safetensors"}
    for goal in (["--merge"], ["--to", rules]):
        fails(2, ["has a checkpoint", "another folder"], "convert", plain, OUT, *goal, "--force")
    for out in (OUT, f"{OUT}/inner", "memory://runs"):
        fails(2, ["overlaps"], "convert", OUT, out, "--merge", "--force")
    assert store.get(OUT) == before


def test_a_damaged_claim_removes_nothing(store, plain):
    store.put("memory://runs", {"precious": b"mine"})
    claim = json.dumps({"last": "manifest.json", "files": ["../precious"]}).encode()
    store.put(OUT, {".reshard-unfinished-1": claim, ".reshard-unfinished-2": b"{"})
    convert(plain, OUT, merge=True, force=True)
    assert store.get("memory://runs").keys() == {"precious", "out/model.safetensors"}


def test_a_run_that_is_taken_over_stops_and_leaves_the_other_whole(store, tmp_path, plain, rules):
    other = stores.write(tmp_path / "other/model.safetensors", stores.small_model(seed=1))
    convert(other, tmp_path / "out", to=rules)
    once = iter([True])

    def take_over(done, total):
        if next(once, False):
            with pytest.raises(PlanError, match="another run is writing"):
                convert(other, OUT, to=rules)
            convert(other, OUT, to=rules, force=True)

    with pytest.raises(PlanError, match="another run took"):
        convert(plain, OUT, to=rules, progress=take_over)
    assert store.get(OUT) == files_in(tmp_path / "out")


def test_an_input_that_is_damaged_or_changes_leaves_nothing(store, sharded, rules):
    store.put(IN, files := files_in(sharded))
    with pytest.raises(CheckpointError, match="changed while"):
        convert(IN, OUT, to=rules, progress=lambda *_: store.put(IN, files))
    stores.flip_last_bit(sharded / "rank-00001.safetensors")
    store.put(IN, files_in(sharded))
    with pytest.raises(CheckpointError, match="fails its checksum"):
        convert(IN, OUT, to=rules)
    assert store.get(OUT) == {}


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("s3://runs/a", "pip install s3fs"),
        ("gs://runs/a", "pip install gcsfs"),
        ("hf://org/model", "pip install huggingface_hub"),
        ("nonesuch://runs/a", "fsspec does not know"),
        ("memory:/runs/a", "a slash missing"),
        ("memory://", "names no bucket"),
        ("memory://runs/absent", "memory://runs/absent: No such file"),
        ("simplecache::memory://runs/a", "a chain of URLs"),
        ("memory://runs/a::b", "a chain of URLs"),
        ("memory://me:hunter2@runs/a", "has a password"),
        ("s3://me:1/hunter2@runs/a", "has a password"),
        ("memory://me:a/hunter2@runs/a", "has a password"),
        ("HTTPS://hunter2@127.0.0.1/a", "a token"),
        ("memory://runs:80/me@home", "No such file"),
    ],
)
def test_a_url_that_cannot_be_used(url, words, store, no_drivers):
    with pytest.raises(PlanError) as raised:
        verify(url)
    assert words in str(raised.value) and "hunter2" not in str(raised.value)


@pytest.mark.parametrize("key", ["to", "source", "source_files"])
def test_a_url_where_none_is_taken_is_refused_without_showing_it(tmp_path, key):
    (path := tmp_path / "in").mkdir()
    save_file({"w": np.ones(2, "float32")}, path / "rank0.safetensors")
    rules = Rules({"mesh": "tp=1", "tensors": {"*": "R"}})
    options = {"to": rules, "source": rules, key: "s3://me:hunter2@runs/{rank}"}
    with pytest.raises(PlanError, match="a URL") as raised:
        convert(path, tmp_path / "out", **options)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("out", ["runs//a", "runs/./a", "runs/b/../a"])
def test_an_output_has_one_spelling(tmp_path, store, out):
    save_file({"w": np.ones(2, "float32")}, path := tmp_path / "w.safetensors")
    with pytest.raises(PlanError, match="plain path"):
        convert(path, f"memory://{out}", merge=True)


def test_without_fsspec_the_error_names_both_packages(monkeypatch, fails, no_drivers, plain):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    extras.load.cache_clear()
    fails(2, ["pip install 'fsspec>=2025.3' s3fs"], "verify", "s3://runs/a")
    assert verify(f"file://{plain}").tensors == 3
