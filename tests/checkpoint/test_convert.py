"""Conversions give what plain slicing gives, for every layout, type and kind of input."""

import json
import random

import numpy as np
import pytest
import safetensors

from placements import Layout, Partial, ProcessMesh, Shard, parse_layout
from planner import PlanError
from planner.checkpoint import (
    convert,
    load_sharded,
    read_layouts,
    read_shapes,
    save_sharded,
    verify,
)
from planner.checkpoint.chunks import reading, source
from planner.model import Rules
from tests.checkpoint import stores
from tests.checkpoint.stores import read, read_ranks, reshard, same_bits, write
from tests.support import oracle, problems
from tests.support.data import ROOT


def random_model(seed):
    """Return pairs of layouts by name, the whole tensors, and each rank's source shards."""
    rng = random.Random(seed)
    pairs = {f"t{n}": problems.pair(rng, 8) for n in range(12)}
    wholes, shards = {}, {}
    for name, (src, _) in pairs.items():
        wholes[name], held = oracle.make(src, seed)
        for rank, array in held.items():
            shards.setdefault(rank, {})[name] = array
    return pairs, wholes, shards


def check_ranks(held, pairs, wholes):
    for name, (src, dst) in pairs.items():
        found = {rank: tensors[name] for rank, tensors in held.items() if name in tensors}
        oracle.check(dst, found, wholes[name], tolerance=oracle.tolerance(src))


@pytest.mark.parametrize("seed", range(20))
def test_any_layout_converts_and_loads_to_any_other(tmp_path, monkeypatch, seed):
    pairs, wholes, shards = random_model(seed)
    sources, targets = ({name: pair[end] for name, pair in pairs.items()} for end in (0, 1))
    save_sharded(tmp_path / "a", shards, sources)
    assert all(same_bits(held, shards[rank]) for rank, held in read_ranks(tmp_path / "a").items())
    assert read_layouts(tmp_path / "a") == sources
    convert(tmp_path / "a", tmp_path / "b", to=targets, max_memory=[2**30, 2**14][seed % 2])
    check_ranks(read_ranks(tmp_path / "b"), pairs, wholes)
    assert verify(tmp_path / "b").tensors == len(pairs)
    monkeypatch.setattr(reading, "_SECTOR", [512, 4][seed % 3 > 0])
    monkeypatch.setattr(source, "_SLAB_BYTES", [2**20, 400][seed % 2])
    loaded = {r: load_sharded(tmp_path / "a", targets, rank=r, check_all=r == 3) for r in range(8)}
    check_ranks(loaded, pairs, wholes)


@pytest.mark.parametrize("seed", range(60))
def test_whole_shapes_are_inferred_from_another_tools_shards(tmp_path, seed):
    rng = random.Random(seed)
    mesh = problems.mesh(rng, 8, rng.choice([None, 12]))
    layouts = {
        f"t{n}": problems.layout(rng, mesh, problems.shape(rng), partial=0) for n in range(5)
    }
    made = {name: oracle.make(layout, seed) for name, layout in layouts.items()}
    for rank in mesh.process_ids:
        held = {name: shards[rank] for name, (_, shards) in made.items()}
        write(tmp_path / "in" / f"model-rank-{rank}-part-0.safetensors", held)
    rules = Rules({"mesh": mesh, "tensors": {name: str(it) for name, it in layouts.items()}})
    convert(tmp_path / "in", tmp_path / "out", merge=True, source=rules)
    expected = {name: whole.astype("float32") for name, (whole, _) in made.items()}
    assert same_bits(read(tmp_path / "out" / "model.safetensors"), expected)


def test_every_dtype_passes_bit_for_bit_and_aligned(tmp_path):
    rng = np.random.default_rng(0)
    model = {
        code: np.frombuffer(rng.bytes(37 * 41 * np.dtype(dtype).itemsize), dtype).reshape(37, 41)
        for code, dtype in stores.DTYPES.items()
    }
    write(tmp_path / "in.safetensors", model, {"format": "pt", "ü": "\n"})
    rules = Rules({"mesh": "tp=3", "tensors": {"*": "S(1)"}})
    convert(tmp_path / "in.safetensors", tmp_path / "a", to=rules)
    for rank, held in read_ranks(tmp_path / "a").items():
        assert same_bits(held, {n: a[:, 14 * rank : 14 * rank + 14] for n, a in model.items()})
    convert(tmp_path / "a", tmp_path / "b", merge=True)
    merged = tmp_path / "b" / "model.safetensors"
    assert same_bits(read(merged), model)
    with safetensors.safe_open(merged, "np") as file:
        assert file.metadata() == {"format": "pt", "ü": "\n"}
    data = merged.read_bytes()
    assert all(data.index(array.tobytes()) % array.itemsize == 0 for array in model.values())


@pytest.mark.parametrize(("code", "row"), [("F4", 12), ("F6_E2M3", 18), ("F6_E3M2", 18)])
def test_types_under_a_byte_are_cut_between_elements(tmp_path, code, row):
    data = np.arange(2 * row, dtype="uint8").reshape(2, row)
    header = {"w": {"dtype": code, "shape": [2, 24], "data_offsets": [0, data.size]}}
    stores.write_raw(path := tmp_path / "in.safetensors", header, data.tobytes())
    convert(path, tmp_path / "a", to=Rules({"mesh": "tp=2", "tensors": {"*": "S(1)"}}))
    [(_, found)] = safetensors.deserialize((tmp_path / "a/rank-00001.safetensors").read_bytes())
    assert found == {"dtype": code, "shape": [2, 12], "data": data[:, row // 2 :].tobytes()}
    if code != "F4":
        with pytest.raises(PlanError, match="block = 3"):
            convert(path, tmp_path / "b", to=Rules({"mesh": "tp=4", "tensors": {"*": "S(1)"}}))


def test_narrow_addends_accumulate_in_float32(tmp_path):
    layout = Layout(ProcessMesh([0, 1, 2]), [Partial()], shape=(1,), dtype="float16")
    shards = {rank: {"g": np.array([v], "float16")} for rank, v in enumerate([6e4, 6e4, -6e4])}
    save_sharded(tmp_path / "a", shards, {"g": layout})
    convert(tmp_path / "a", tmp_path / "b", merge=True)
    assert read(tmp_path / "b" / "model.safetensors")["g"].tolist() == [6e4]


def test_a_hugging_face_folder_is_read_and_its_config_follows_it(tmp_path, capsys):
    rng = np.random.default_rng(0)
    names = [f"model.layers.{n}.self_attn.k_proj.weight" for n in range(2)]
    model = {name: rng.random((6, 4)) for name in names}
    files = {name: f"model-0000{n + 1}-of-00002.safetensors" for n, name in enumerate(names)}
    for name, file in files.items():
        write(tmp_path / "hf" / file, {name: model[name]})
    (tmp_path / "hf/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (tmp_path / "hf/config.json").write_text('{"num_attention_heads": 3}')
    assert reshard("convert", tmp_path / "hf", tmp_path / "a", "--to", "llama-tp:tp=3") == 0
    assert reshard("convert", tmp_path / "a", tmp_path / "b", "--to", "llama-tp:pp=2,tp=2") == 0
    assert capsys.readouterr().out.endswith(f"2 tensors (384 B) in 4 files to {tmp_path / 'b'}\n")
    for rank, held in read_ranks(tmp_path / "b").items():
        name = names[rank // 2]
        assert same_bits(held, {name: np.split(model[name], [4])[rank % 2]})
    shapes = dict.fromkeys(names, ((6, 4), np.dtype("float64")))
    assert read_shapes(tmp_path / "hf") == read_shapes(tmp_path / "b") == shapes


def test_shapes_need_only_the_header(plain):
    plain.write_bytes(plain.read_bytes()[: -(28 + 28 + 4) * 4])
    assert read_shapes(plain)["up.weight"] == ((7, 4), np.float32)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("rank{rank}.safetensors", None),
        ("llama-3-tp2-rank-{rank:05d}.safetensors", None),
        ("consolidated.{rank:02d}.safetensors", None),
        ("model-{count:05d}-of-00004.safetensors", None),
        ("model_state.tp{tp:02d}_pp{pp:02d}.safetensors", None),
        ("mp_rank_{rank:02d}/model.safetensors", None),
        ("mp_rank_{tp:02d}_{pp:03d}/model.safetensors", "mp_rank_{tp}_{pp}/*.safetensors"),
        ("w{rank}.step{count}.st", "w{rank}.*.st"),
    ],
)
def test_file_names_give_ranks(tmp_path, name, pattern):
    whole = np.arange(24).reshape(4, 6)
    for rank, (pp, tp) in enumerate(np.ndindex(2, 2)):
        file = name.format(rank=rank, count=rank + 1, pp=pp, tp=tp)
        write(tmp_path / "in" / file, {"w": whole[2 * pp : 2 * pp + 2, 3 * tp : 3 * tp + 3]})
    rules = Rules({"mesh": "pp=2,tp=2", "tensors": {"*": "S(0),S(1)"}})
    convert(tmp_path / "in", tmp_path / "out", merge=True, source=rules, source_files=pattern)
    assert same_bits(read(tmp_path / "out" / "model.safetensors"), {"w": whole})


def test_names_that_do_not_give_ranks_are_not_guessed(tmp_path, fails):
    for name in ("mp_rank_00_000", "mp_rank_00_001", "mp_rank_01_000", "mp_rank_01_001"):
        write(tmp_path / "in" / f"{name}.safetensors", {"norm": np.zeros(2)})
    rules = stores.small_rules(tmp_path, 4)
    fails(2, ["--from-files"], "verify", tmp_path / "in", "--from", rules)
    fails(2, ["{rank}"], "verify", tmp_path / "in", "--from", rules, "--from-files", "{x}")
    fails(2, ["no file"], "verify", tmp_path / "in", "--from", rules, "--from-files", "{rank}")


def test_stages_fused_heads_and_kv_copies_are_read_from_rank_files(tmp_path):
    rng = np.random.default_rng(1)
    k, gate, up = (rng.random((2, rows, 3)) for rows in (4, 7, 7))
    for rank, (pp, tp) in enumerate(np.ndindex(2, 4)):
        rows = slice(2 * tp, 2 * tp + 2)
        held = {
            f"layers.{pp}.k_proj.weight": np.split(k[pp], 2)[tp // 2],
            f"layers.{pp}.gate_up_proj.weight": np.vstack([gate[pp, rows], up[pp, rows]]),
        }
        write(tmp_path / "in" / f"rank{rank}.safetensors", held)
    convert(tmp_path / "in", tmp_path / "out", merge=True, source="llama-tp:pp=2,tp=4,kv_heads=2")
    expected = {f"layers.{n}.k_proj.weight": k[n] for n in range(2)}
    expected |= {f"layers.{n}.gate_up_proj.weight": np.vstack([gate[n], up[n]]) for n in range(2)}
    assert same_bits(read(tmp_path / "out" / "model.safetensors"), expected)


def test_odd_names_survive(tmp_path):
    names = ["", "../x", 'a"b\\', "\x1b[2J\n", "层.😀"]
    rules = Rules({"mesh": "tp=2", "tensors": {"*": "R"}})
    model = {name: np.array(len(name)) for name in names}
    convert(write(tmp_path / "in.safetensors", model), tmp_path / "a", to=rules)
    convert(tmp_path / "a", tmp_path / "b", merge=True)
    assert same_bits(read(tmp_path / "b/model.safetensors"), model)


def test_bad_requests_write_nothing(tmp_path, plain, sharded, fails):
    out, tp3 = tmp_path / "out", stores.small_rules(tmp_path, 3)
    (tmp_path / "some.toml").write_text('mesh = "tp=2"\n[tensors]\n"*.weight" = "R"\n')
    before = stores.snapshot(tmp_path)
    fails(2, ["--to", "--merge"], "convert", plain, out)
    fails(2, ["--to", "--merge"], "convert", plain, out, "--merge", "--to", tp3)
    fails(2, ["'norm'"], "convert", plain, out, "--to", tmp_path / "some.toml")
    fails(2, ["nowhere"], "convert", tmp_path / "nowhere", out, "--merge")
    fails(2, ["leave --from out"], "convert", sharded, out, "--merge", "--from", tp3)
    fails(2, ["1 KiB"], "convert", plain, out, "--merge", "--max-memory", "0")
    fails(2, ["is a file"], "convert", plain, tp3, "--merge", "--force")
    norm = Layout(ProcessMesh([0, 1]), [Shard(0)], shape=(4,))
    with pytest.raises(PlanError, match="has no layout"):
        convert(plain, out, to={"norm": norm})
    assert stores.snapshot(tmp_path) == before


def test_format_version_1_is_still_read_and_written(tmp_path):
    sample = ROOT / "tests/data/formats/checkpoint-v1"
    whole = np.arange(30, dtype="float32").reshape(5, 6)
    model = {"w": whole, "b": np.arange(3).astype(stores.DTYPES["BF16"])}
    convert(sample, tmp_path / "merged", merge=True)
    assert same_bits(read(tmp_path / "merged" / "model.safetensors"), model)
    mesh = ProcessMesh.from_shape({"tp": 2})
    layouts = {
        name: parse_layout(text, mesh=mesh, shape=model[name].shape, dtype=model[name].dtype)
        for name, text in (("w", "S(1,factor=2); sizes=1:2/2/1/1"), ("b", "R"))
    }
    convert(write(tmp_path / "in.safetensors", model), tmp_path / "again", to=layouts)
    assert stores.same_checkpoint(tmp_path / "again", sample)
