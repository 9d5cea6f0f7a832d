"""Folders from `--hf` give one model's logits under transformers 5 and under 4.57.

    TRANSFORMERS_4=FOLDER python -m tests.families.both_versions [MODEL_TYPE... | all]

Each RoPE setting is made unusual first, so that a version that takes its default goes wrong.
"""

import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import safetensors.torch
import torch
import transformers

from planner import PlanError
from planner.checkpoint import convert, read_shapes
from tests.families.tiny import MODEL_TYPES, logits, tiny

SAMPLE = [
    "gemma3",
    "gemma3_text",
    "gpt_neox",
    "gpt_oss",
    "glm4_moe",
    "llama4_text",
    "llava",
    "mistral3",
    "internvl",
    "olmo3",
    "paligemma",
    "qwen2_5_vl",
    "qwen3_next",
    "qwen3_vl",
    "bert",
    "t5",
]


def with_unusual_rope(config):
    for key, value in config.items():
        if isinstance(value, dict):
            with_unusual_rope(value)
        elif key == "rope_theta":
            config[key] = 3.0 + len(str(int(value)))  # which keeps different ones apart
    return config


def convert_state(model, out):
    """Convert a model's state dict as it is in memory."""
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        state = {name: it.clone().contiguous() for name, it in model.state_dict().items()}
        safetensors.torch.save_file(state, f"{folder}/model.safetensors")
        convert(folder, out, hf=True)


def check_names_of_4(model):
    """Version 4 can be asked too."""
    with tempfile.TemporaryDirectory() as home:
        model.save_pretrained(f"{home}/theirs")
        convert_state(model, f"{home}/ours")
        ours, theirs = (read_shapes(f"{home}/{it}") for it in ("ours", "theirs"))
        assert ours == theirs, sorted(ours.keys() ^ theirs.keys())[:4]


def write(model_type, home):
    """Convert a state dict, and keep what the model makes of some text."""
    if (model := tiny(model_type, change=with_unusual_rope)) is None:
        return
    try:
        expected = logits(model)
    except Exception:
        return  # it does not run at this size, or on text alone
    try:
        convert_state(model, home / model_type)
    except PlanError as error:
        assert model_type not in SAMPLE, error
        return print(model_type, "is refused:", str(error)[:200])
    torch.save((type(model).__name__, expected), home / f"{model_type}.pt")


def read(home):
    """Load each folder with the installed version. Return how many differ."""
    same, wrong = 0, 0
    for path in sorted(home.glob("*.pt")):
        name, expected = torch.load(path)
        if path.stem not in transformers.CONFIG_MAPPING or not hasattr(transformers, name):
            continue
        try:
            kind, folder = getattr(transformers, name), path.with_suffix("")
            model, report = kind.from_pretrained(folder, output_loading_info=True)
            assert not report["missing_keys"], sorted(report["missing_keys"])[:3]
            torch.testing.assert_close(logits(model), expected, rtol=1e-3, atol=1e-3)
            if transformers.__version__.startswith("4."):
                check_names_of_4(model)
            same += 1
        except Exception as error:
            wrong += 1
            print(path.stem, type(error).__name__, " ".join(str(error).split())[:200], flush=True)
    print(f"transformers {transformers.__version__}: {same} same, {wrong} not")
    return wrong or not same


def main(names):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(50)
    transformers.logging.disable_progress_bar()
    if names[:1] == ["--read"]:
        return read(Path(names[1]))
    with tempfile.TemporaryDirectory() as home:
        for model_type in MODEL_TYPES if names == ["all"] else names or SAMPLE:
            write(model_type, Path(home))
        command = [sys.executable, "-m", "tests.families.both_versions", "--read", home]
        older = os.environ | {"PYTHONPATH": os.environ["TRANSFORMERS_4"]}
        return read(Path(home)) + subprocess.run(command, env=older).returncode


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1:])))
