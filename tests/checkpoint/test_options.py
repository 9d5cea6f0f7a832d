"""--hf, --dtype, the choice of tensors, and `reshard inspect`. with_transformers.py loads them."""

import json

import ml_dtypes
import numpy as np
import pytest

from planner.checkpoint import convert
from tests.checkpoint.stores import read, reshard, same_bits, snapshot, write
from tests.checkpoint.test_wholeness import CONFIG, llama, saved, without

TIED = CONFIG | {"tie_word_embeddings": True}
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def training_state(model):
    state = {f"model.{name}": array for name, array in model.items()}
    return state | {f"optimizer.state.{name}.exp_avg": array for name, array in model.items()}


def test_a_hugging_face_folder_has_its_index_config_and_tokenizer(tmp_path):
    folder = saved(tmp_path / "in", training_state(llama()), CONFIG | {"torch_dtype": "float32"})
    (assets := tmp_path / "assets").mkdir()
    for path in (folder / "vocab.json", folder / "generation_config.json", folder / "log.txt"):
        path.write_text("theirs")
    for name in ("tokenizer.json", "chat_template.jinja", "model.safetensors"):
        (assets / name).write_text("given")
    options = ["--hf", "--dtype", "bf16", "--max-shard-size", "4kB", "--assets", assets]
    out = tmp_path / "out"
    assert reshard("convert", folder, out, *options) == 0
    files = {path.name: read(path) for path in out.glob("*.safetensors")}
    assert len(files) == 5 and all(
        sum(a.nbytes for a in f.values()) <= 4000 for f in files.values()
    )
    expected = {name: array.astype(ml_dtypes.bfloat16) for name, array in llama().items()}
    assert same_bits({name: a for file in files.values() for name, a in file.items()}, expected)
    assert json.loads((out / "model.safetensors.index.json").read_text()) == {
        "metadata": {"total_size": sum(array.nbytes for array in expected.values())},
        "weight_map": {name: file for file, held in files.items() for name in held},
    }
    dtypes = dict.fromkeys(["dtype", "torch_dtype"], "bfloat16")
    named = {"architectures": ["LlamaForCausalLM"]}
    assert json.loads((out / "config.json").read_text()) == CONFIG | dtypes | named
    assert {name: text for name, text in snapshot(out).items() if len(text) < 9} == {
        "generation_config.json": b"theirs",
        "tokenizer.json": b"given",
        "chat_template.jinja": b"given",
    }
    convert(folder, out, hf=True, assets=assets, force=True)
    assert [path.name for path in out.glob("model*")] == ["model.safetensors"]


@pytest.mark.parametrize("stored", [[HEAD], [EMBEDDING], [HEAD, EMBEDDING]])
def test_tied_weights_are_stored_once_as_the_embedding(tmp_path, stored):
    expected = without(llama(), "lm_head")
    model = without(expected, "embed") | dict.fromkeys(stored, expected[EMBEDDING])
    convert(saved(tmp_path / "in", model, TIED), tmp_path / "out", hf=True)
    assert same_bits(read(tmp_path / "out/model.safetensors"), expected)


def test_a_model_that_nothing_describes_needs_one_of_the_ways_out(tmp_path, fails):
    model = {"transformer.wte.weight": np.ones((20, 16)), "out.weight": np.zeros((20, 16))}
    folder = saved(tmp_path / "in", training_state(model), {"model_type": "novel"})
    command, assets = ["convert", folder, tmp_path / "out", "--hf", "--force"], tmp_path / "assets"
    fails(2, ["'novel'", "--assets", "--unchecked"], *command)
    for way_out in (
        ["--assets", saved(assets, {name: 2 * it for name, it in model.items()}, None)],
        ["--unchecked", "--strip-prefix", "model."],
    ):
        assert reshard(*command, *way_out) == 0
        assert same_bits(read(tmp_path / "out/model.safetensors"), model)
    fails(1, ["'out.weight' is missing"], *command, "--assets", assets, "--drop", "*out*")


def fused(model):
    model = {name.replace("q_proj", "qkv_proj"): a for name, a in without(model, "k_proj").items()}
    return {n: np.vstack([a, a]) if "qkv" in n else a for n, a in without(model, "v_proj.").items()}


@pytest.mark.parametrize(
    ("model", "config", "options", "status", "words"),
    [
        (llama(), None, [], 2, "--config"),
        (llama(), TIED, [], 1, "differ"),
        (llama(), CONFIG, ["--drop", "*.2.*"], 1, "without"),
        (llama([0]), CONFIG, ["--allow-partial"], 1, "without"),
        (llama(), CONFIG, ["--drop", HEAD], 1, HEAD),
        (fused(llama()), CONFIG, ["--allow-partial"], 1, "q_proj"),
        (
            {n: a.T.copy() if "proj" in n else a for n, a in llama().items()},
            CONFIG,
            [],
            1,
            "transposed",
        ),
        (llama() | {HEAD: np.ones((24, 16))}, CONFIG, [], 1, "padded"),
        (llama() | {"model.x.lora_A.weight": np.ones(2)}, CONFIG, [], 1, "PEFT"),
        (llama(), CONFIG, ["--dtype", "int8"], 2, "quantising"),
        (llama(), CONFIG, ["--only", "layers.*"], 2, "matches no tensor"),
        (llama(), CONFIG, ["--strip-prefix", "module."], 2, "no name starts"),
        (llama() | {"norm.weight": np.ones(2)}, CONFIG, ["--strip-prefix", "model"], 2, "both"),
    ],
)
def test_a_folder_that_would_load_wrongly_is_never_written(
    tmp_path, fails, model, config, options, status, words
):
    folder = saved(tmp_path / "in", model, config)
    fails(status, [words], "convert", folder, tmp_path / "out", "--hf", *options)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_tensors_are_chosen_by_their_old_names_and_checked_beside_an_optimizer(tmp_path, fails):
    folder = saved(tmp_path / "in", training_state(llama()), None)
    (config := tmp_path / "model.json").write_text(json.dumps(CONFIG))
    choices = {"only": "model.*", "drop": ["*norm*"], "strip_prefix": "model.", "config": config}
    assert convert(folder, tmp_path / "tp", to="llama-tp:tp=2", **choices).unchecked == ""
    convert(tmp_path / "tp", tmp_path / "out", merge=True, allow_partial=True)
    assert same_bits(read(tmp_path / "out/model.safetensors"), without(llama(), "norm"))
    saved(folder, without(training_state(llama()), "model.model.layers.3"), None)
    fails(1, ["layers 0-2"], "verify", folder, "--config", config)


def test_a_cast_leaves_quantised_weights_their_scales_and_integers(tmp_path):
    kept = {
        "a.weight": np.ones((2, 2), ml_dtypes.float8_e4m3fn),
        "a.weight_scale_inv": np.full((1, 1), 0.1, "f4"),
        "attn.k_scale": np.array(0.1, "f4"),
        **{f"packed.weight{end}": np.full(2, 0.1, "f4") for end in ("", ".absmax", ".quant_map")},
        "ids": np.arange(3),
    }
    # Halfway cases go to the even neighbour. So does the last, as float32 rounds it to halfway.
    values = np.array([1 + 2**-8, 1 + 3 * 2**-8, np.inf, 1 + 2**-8 + 2**-40])
    write(tmp_path / "in.safetensors", kept | {"b.weight": values})
    summary = convert(tmp_path / "in.safetensors", tmp_path / "out", merge=True, dtype="bf16")
    rounded = np.array([1, 1 + 2**-6, np.inf, 1], ml_dtypes.bfloat16)
    assert same_bits(read(tmp_path / "out/model.safetensors"), kept | {"b.weight": rounded})
    assert "a.weight_scale_inv" in summary.notes[0]


def test_values_survive_the_next_conversion_and_go_with_their_checkpoint(tmp_path, plain):
    document = {"format": "reshard-values", "version": 1, "values": {"step": 3}, "unkept": ["rng"]}
    (values := plain.parent / "values.json").write_text(json.dumps(document))
    notes = convert(plain, out := tmp_path / "out", merge=True).notes
    assert json.loads((out / "values.json").read_text()) == document
    assert len(notes) == 1 and "'rng'" in notes[0]
    values.unlink()
    convert(plain, out, merge=True, force=True)
    assert not (out / "values.json").exists()


def test_inspect_shows_the_tensors_and_what_is_missing(sharded, capsys):
    assert reshard("inspect", sharded) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["parallelism", "mesh", "tp=2"] in lines and ["nothing", "is", "missing"] in lines
    assert ["up.weight", "F32[7,", "4]", "S(0)", "on", "tp=2"] in lines
    (sharded / "rank-00001.safetensors").unlink()
    assert reshard("inspect", sharded) == 1
    shown = capsys.readouterr().out
    assert "down.weight" in shown and "rank-00001.safetensors is missing" in shown
