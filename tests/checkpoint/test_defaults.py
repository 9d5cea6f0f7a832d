"""Casts, configs, vocabularies, URLs and --force: no default gives a wrong result or loses data."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

from planner import PlanError
from planner.checkpoint import CheckpointError, convert, load_sharded, save_sharded, verify
from planner.model import Rules, shard_state
from tests.checkpoint.stores import read, read_ranks, reshard, same_bits, snapshot, write
from tests.checkpoint.test_wholeness import CONFIG, llama, saved, without
from tests.checkpoint.trainers import instance, torch_save, unpack
from tests.support.engines import engine_folder, recording

EMBEDDING = "model.embed_tokens.weight"


def casting(dtype, pattern="*", config=None):
    return Rules({"mesh": "x=1", "tensors": {"*": "R"}, "cast": {pattern: dtype}}, config=config)


@pytest.mark.parametrize(
    ("old", "new", "too_large", "fits"),
    [
        ("float32", "float16", 65520, 65519),
        ("float32", "float16", -1e5, -65504),
        (bfloat16, "float16", 65536, 65280),
        ("float32", "bfloat16", -3.4e38, 3.39e38),
        ("float64", "float32", 1e39, 3.4e38),
    ],
)
def test_a_cast_that_would_overflow_is_refused_by_name(tmp_path, old, new, too_large, fits):
    def model(value):
        return {"big.weight": np.array([[np.nan, np.inf, -np.inf], [0, value, 1]], old)}

    path, rules = write(tmp_path / "in.safetensors", model(too_large)), casting(new)
    for attempt in (
        lambda: convert(path, tmp_path / "out", merge=True, dtype=new),
        lambda: convert(path, tmp_path / "out", to=rules),
        lambda: load_sharded(path, rules, rank=0),
        lambda: shard_state(model(too_large), rules),
    ):
        with pytest.raises(PlanError, match=rf"'big\.weight' has values beyond.*{new}"):
            attempt()
    convert(write(path, model(fits)), tmp_path / "out", merge=True, dtype=new)
    expected = {name: array.astype(new) for name, array in model(fits).items()}
    assert same_bits(read(tmp_path / "out/model.safetensors"), expected)


def test_training_state_is_cast_only_when_it_is_asked_for(tmp_path):
    names = ["optimizer.state.w.step", "optimizer_states.0.state.0.exp_avg", "global_step"]
    names += ["state.0.sum", "opt.state.w.row_var", "fc.w_0_moment1_0", "scaler.scale"]
    state, weight = dict.fromkeys(names, np.array(1001, "f4")), {"w": np.array([1001], "f4")}
    path, rounded = write(tmp_path / "in.safetensors", state | weight), np.array([1000], bfloat16)
    convert(path, tmp_path / "a", merge=True, dtype="bf16")
    assert same_bits(read(tmp_path / "a/model.safetensors"), state | {"w": rounded})
    assert same_bits(shard_state(state | weight, casting("bf16"), rank=0), state | {"w": rounded})
    asked = state | {names[1]: rounded.reshape(())}
    assert same_bits(shard_state(state, casting("bf16", "*exp_avg"), rank=0), asked)
    options = {"merge": True, "dtype": "bf16", "drop": "w"}
    with pytest.raises(PlanError, match="--also-cast"):
        convert(path, tmp_path / "b", **options)
    convert(path, tmp_path / "b", also_cast="*exp_avg*", **options)
    assert same_bits(read(tmp_path / "b/model.safetensors"), asked)


def test_what_the_family_keeps_in_float32_is_as_transformers_has_it(tmp_path):
    folder, out = unpack("deepseek_router", tmp_path), tmp_path / "out"
    expected = read(tmp_path / "expected.safetensors")
    convert(folder, out, hf=True, dtype="bf16")
    assert same_bits(read(out / "model.safetensors"), expected)
    convert(folder, tmp_path / "ranks", to=casting("bf16", config=folder))
    assert same_bits(read_ranks(tmp_path / "ranks")[0], expected)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (json.dumps(CONFIG)[:-1] + ",}", "not valid JSON"),
        ("", "it is empty"),
        ("[]", "not a JSON object"),
        ("version https://git-lfs.github.com/spec/v1", "starts with 'version"),
        *((json.dumps(CONFIG | {"num_hidden_layers": it}), "layers") for it in ("4", 4.0, None)),
        (json.dumps(CONFIG | {"model_type": "novel", "num_hidden_layers": "4"}), "layers"),
        (json.dumps(CONFIG | {"tie_word_embeddings": "false"}), "true or false"),
        (json.dumps(CONFIG | {"intermediate_size": [24]}), "intermediate_size"),
        (json.dumps({"text_config": CONFIG | {"vocab_size": "20"}}), "vocab_size"),
        (None, "No such file"),
    ],
)
def test_a_config_that_cannot_be_used_is_an_error(tmp_path, fails, text, words):
    folder = saved(tmp_path / "in", llama([0, 1]), None)
    config = folder / "config.json"
    config.symlink_to("nowhere") if text is None else config.write_text(text)
    fails(2, [words, "config.json"], "convert", folder, tmp_path / "out", "--merge")
    fails(2, [words], "model", folder, "--src", "llama-fsdp:dp=2", "--dst", "llama-fsdp:dp=4")
    with pytest.raises(PlanError, match=words):
        load_sharded(folder, {}, rank=0)


def test_a_config_that_is_named_must_be_there(tmp_path):
    with pytest.raises(PlanError, match="no config"):
        Rules.load("auto", config=saved(tmp_path, None) / "confgi.json")


def test_transformers_defaults_stand_for_the_sizes_that_a_config_lacks(tmp_path):
    folder = saved(tmp_path / "in", llama(), without(CONFIG, "num_hidden_layers"))
    with pytest.raises(CheckpointError, match=r"layers\.4\."):  # it would build 32
        convert(folder, tmp_path / "out", hf=True)


@pytest.mark.parametrize("rules", ["megatron:tp=2", "vllm:tp=2"])
def test_trained_rows_are_not_cut_as_padding(tmp_path, rules):
    model, ranks = llama(), tmp_path / "ranks"
    convert(saved(tmp_path / "in", model), ranks, to=rules)
    (ranks / "manifest.json").unlink()
    assert convert(ranks, tmp_path / "a", merge=True, source=rules).notes == ()
    saved(ranks, None, CONFIG | {"vocab_size": 17})
    with pytest.raises(CheckpointError, match=r"17 rows.* not zero.*--trim-vocab"):
        verify(ranks, source=rules)
    convert(ranks, tmp_path / "b", merge=True, source=rules, only="*.layers.*")
    assert reshard("convert", ranks, tmp_path / "c", "--hf", "--from", rules, "--trim-vocab") == 0
    cut = model | {name: model[name][:17] for name in (EMBEDDING, "lm_head.weight")}
    assert same_bits(read(tmp_path / "c/model.safetensors"), cut)
    saved(tmp_path / "in", None, CONFIG | {"vocab_size": 17})
    convert(tmp_path / "in", tmp_path / "d", hf=True, trim_vocab=True)
    assert same_bits(read(tmp_path / "d/model.safetensors"), cut)


def test_megatrons_args_can_confirm_the_vocabulary(tmp_path):
    _, config, model, _ = recording("megatron-llama-tp2")
    folder = shutil.copytree(engine_folder("megatron-llama-tp2") / "dist_ckpt", tmp_path / "in")
    rows = config["vocab_size"] - 3
    saved(folder, None, config | {"vocab_size": rows})
    for said in ({"padded_vocab_size": 256}, {"vocab_size": rows + 3}, {"vocab_size": rows}):
        torch_save({"args": instance("megatron.Namespace", **said)}, folder / "common.pt")
        if said.get("vocab_size") != rows:
            with pytest.raises(CheckpointError, match="not zero"):
                verify(folder, source="megatron")
    convert(folder, tmp_path / "out", merge=True, source="megatron")
    assert np.array_equal(
        read(tmp_path / "out/model.safetensors")[EMBEDDING], model[EMBEDDING][:-3]
    )


@pytest.mark.parametrize("url", ["s3://bkt/out", "gs://bkt/out", "simplecache::S3://bkt/out"])
def test_a_url_is_never_a_local_path(tmp_path, monkeypatch, plain, fails, url, no_drivers):
    monkeypatch.chdir(tmp_path)
    plan = ["plan", "--mesh", "x=2", "--shape", "4", "--src", "R", "--dst", "S0"]
    model = ["model", plain, "--src", "llama-fsdp", "--dst", "llama-fsdp"]
    for words in (["convert", plain, url, "--merge"], ["verify", url], [*plan, "--html", url]):
        fails(2, ["URL"], *words)
    fails(2, ["URL"], "verify", plain, "--config", url)
    assert reshard(*model, "--lists", url) == 2
    with pytest.raises(PlanError, match="URL"):
        save_sharded(Path(url), {}, {})
    assert os.listdir() == ["in"]
    convert(plain, f"./{url}", merge=True)
    assert os.path.isfile(f"{url}/model.safetensors")


def test_force_never_leaves_another_models_files(tmp_path):
    out, first = tmp_path / "out", saved(tmp_path / "first", llama())
    (first / "tokenizer.json").write_text("first's")
    convert(first, out, hf=True)
    (out / "README.md").write_text("mine")
    before = snapshot(out)
    smaller = llama([0, 1])
    other = saved(tmp_path / "other", smaller, CONFIG | {"num_hidden_layers": 2})
    retokenized = saved(tmp_path / "retokenized", llama())
    (retokenized / "tokenizer.model").write_text("another")
    for path, options, stale in [
        (other, {"hf": True}, "tokenizer.json"),
        (saved(tmp_path / "bare", smaller, None), {"merge": True}, "config.json, tokenizer.json"),
        (retokenized, {"hf": True}, "tokenizer.json"),
    ]:
        with pytest.raises(PlanError, match=f"out has {stale}, which"):
            convert(path, out, force=True, **options)
    layouts = Rules({"mesh": "x=1", "tensors": {"*": "R"}}).layouts
    with pytest.raises(PlanError, match=r"config\.json"):
        save_sharded(out, {0: smaller}, layouts(smaller), force=True)
    assert snapshot(out) == before and not list(tmp_path.glob(".*"))
    # The same model's files stay, and once the others are gone another model may come.
    save_sharded(out, {0: llama()}, layouts(llama()), force=True)
    assert reshard("convert", first, out, "--merge", "--dtype", "bf16", "--force") == 0
    (out / "tokenizer.json").unlink()
    convert(other, out, hf=True, force=True)
    assert sorted(os.listdir(out)) == ["README.md", "config.json", "model.safetensors"]


def test_force_never_leaves_other_weights(tmp_path, plain):
    with pytest.raises(PlanError, match=r"has \.metadata, "):
        convert(plain, unpack("dcp_bf16", tmp_path / "run"), merge=True, force=True)


@pytest.mark.parametrize("name", ["adapter_config.json", "hf_quant_config.json", "manifest.json"])
def test_force_neither_keeps_nor_replaces_a_file_that_does_not_fit(tmp_path, plain, name):
    (out := tmp_path / "out").mkdir()
    (out / name).write_text("{}")
    with pytest.raises(PlanError, match=name):
        convert(plain, out, to=Rules({"mesh": "x=1", "tensors": {"*": "R"}}), force=True)
    assert snapshot(out) == {name: b"{}"}


def test_zero_rows_past_the_vocabulary_are_left_out_for_transformers(tmp_path):
    padded = {
        name: np.pad(llama()[name], ((0, 12), (0, 0))) for name in (EMBEDDING, "lm_head.weight")
    }
    convert(saved(tmp_path / "in", llama() | padded), tmp_path / "out", hf=True)
    assert same_bits(read(tmp_path / "out/model.safetensors"), llama())


def test_an_adapter_keeps_its_config_and_its_name(tmp_path):
    adapter = {"base_model.model.fc.lora_A.weight": np.ones((2, 4))}
    write(tmp_path / "in/adapter_model.safetensors", adapter)
    (tmp_path / "in/adapter_config.json").write_text('{"r": 2}')
    convert(tmp_path / "in", tmp_path / "tp", to=Rules({"mesh": "x=2", "tensors": {"*": "S(0)"}}))
    for force in (False, True):
        convert(tmp_path / "tp", out := tmp_path / "out", merge=True, force=force)
    assert (out / "adapter_config.json").read_text() == '{"r": 2}'
    for name in ("model.safetensors", "adapter_model.safetensors"):
        assert same_bits(read(out / name), adapter)
    assert verify(out).notes == ()
    convert(tmp_path / "in", out, to=Rules({"mesh": "x=1", "tensors": {"*": "R"}}), force=True)
    assert sorted(os.listdir(out)) == [
        "adapter_config.json",
        "manifest.json",
        "rank-00000.safetensors",
    ]
