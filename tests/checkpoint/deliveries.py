"""Conversions whose bytes must not depend on where their files lie, or on how many ranks run."""

import numpy as np

from planner.checkpoint import convert
from tests.checkpoint import stores, trainers
from tests.support.engines import engine_folder


def llama(home):
    return engine_folder("vllm-llama-tp4-kv2") / "hf"


def converted(**options):
    def make(home):
        convert(llama(home), home / "in", **options)
        return home / "in"

    return make


def recorded(case):
    return lambda home: trainers.unpack(case, home)


# By name: a function that makes the input in a folder, and the options of `convert`.
CASES = {
    "hf to shards": (llama, {"to": "llama-tp:tp=4"}),
    "shards to forms": (converted(to="llama-tp:tp=2"), {"to": "vllm:tp=4"}),
    "forms to hf": (
        converted(to="vllm:tp=4"),
        {"hf": True, "max_shard_size": 4000, "dtype": "bf16"},
    ),
    "hf in parts to one file": (converted(hf=True, max_shard_size=4000), {"merge": True}),
    "zero": (recorded("deepspeed_zero3"), {"merge": True}),
    "trainer": (recorded("trainer_deepspeed"), {"hf": True, "max_shard_size": 4000}),
    "zero to shards": (recorded("deepspeed_zero2"), {"to": "llama-fsdp:dp=5"}),
    "dcp": (recorded("dcp_fsdp2_tp"), {"merge": True}),
    "verl": (recorded("verl_fsdp2"), {"merge": True}),
    "as dcp": (recorded("dcp_optimizer"), {"format": "dcp"}),
    "as megatron": (llama, {"format": "megatron"}),
    "as deepspeed 2": (recorded("deepspeed_zero2"), {"format": "deepspeed:dp=5"}),
    "as verl 2": (recorded("verl_fsdp2"), {"format": "verl:dp=4"}),
    "as deepspeed": (recorded("trainer_deepspeed"), {"format": "deepspeed:dp=5"}),
    "as deepspeed 3": (recorded("deepspeed_zero3"), {"format": "deepspeed:dp=2"}),
    "as verl": (recorded("resumed/fsdp1"), {"format": "verl:dp=3"}),
    "paddle": (recorded("paddle_dist"), {"merge": True}),
}


def files_in(folder):
    """Return the bytes of each file below a local folder, by its name there."""
    return {name: it for name, it in stores.snapshot(folder).items() if it is not False}


def prepared(case, home):
    """Return a case's input, its options, and the files that one process writes on a disk."""
    make, options = CASES[case]
    home.mkdir(parents=True, exist_ok=True)
    convert(path := make(home), home / "alone", **options)
    return path, options, files_in(home / "alone")


def large_model(megabytes):
    """Return tensors that `stores.small_rules` cuts, of about this size in all."""
    rng, rows = np.random.default_rng(0), megabytes * 2**20 // 8 // 1024
    shapes = {"up.weight": (rows, 1024), "down.weight": (rows, 1024), "norm": (1024,)}
    return {name: rng.random(shape, "float32") for name, shape in shapes.items()}
