"""What each rank of vLLM 0.35.0 and of megatron-core 0.16.1 held, for 18 tiny random models.

tests/data/engines.tar.xz has a folder for each. In it are the model (hf/), each rank's arrays
(ranks/), and about.json, whose `rules` turn the one into the other. vLLM's arrays came from its own
load_weights. Megatron's were checked by their logits, and dist_ckpt/ is its torch_dist checkpoint.
"""

import atexit
import functools
import json
import shutil
import struct
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from placements.dtypes import as_dtype
from tests.support.data import ROOT

ENGINES = [
    *("megatron-llama-tied-tp2-pp2", "megatron-llama-tp2", "megatron-llama-tp2-pp2"),
    *("megatron-llama-tp4-kv2", "megatron-mixtral-ep2", "megatron-qwen3moe-tp2-ep2"),
    *("vllm-llama-fp8-tp2", "vllm-llama-tp2", "vllm-llama-tp2-pp2", "vllm-llama-tp4-kv2"),
    *("vllm-mixtral-pp2", "vllm-mixtral-tp2", "vllm-mixtral-tp2-ep2"),
    *("vllm-qwen2-tied-tp2", "vllm-qwen2-tied-tp2-pp2"),
    *("vllm-qwen3moe-pp2", "vllm-qwen3moe-tp2", "vllm-qwen3moe-tp2-ep2"),
]


@functools.cache
def _unpacked():
    folder = Path(tempfile.mkdtemp(prefix="engines-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with tarfile.open(ROOT / "tests" / "data" / "engines.tar.xz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


def engine_folder(name):
    """One recording's folder. Tests share it, so they must not change it."""
    return _unpacked() / name


def read_arrays(path):
    """A safetensors file as {name: array}, read without the project's own reader."""
    content = Path(path).read_bytes()
    start = 8 + struct.unpack_from("<Q", content)[0]
    header = json.loads(content[8:start])
    header.pop("__metadata__", None)
    return {
        name: np.frombuffer(
            content[start:][slice(*entry["data_offsets"])], as_dtype(entry["dtype"])
        ).reshape(entry["shape"])
        for name, entry in header.items()
    }


def recording(name):
    """Return the text of the rules, the config, the whole model, and {rank: {name: array}}."""
    folder = engine_folder(name)
    return (
        json.loads((folder / "about.json").read_text())["rules"],
        json.loads((folder / "hf" / "config.json").read_text()),
        read_arrays(folder / "hf" / "model.safetensors"),
        dict(enumerate(map(read_arrays, sorted((folder / "ranks").iterdir())))),
    )
