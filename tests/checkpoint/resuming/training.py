"""What the judges share: a tiny model, its batches, and what it means to have resumed.

A run trains on 4 ranks, saves after two steps, and takes a third. Its checkpoint is converted, and
other numbers of ranks load that. They must hold the saved state to the bit. Their third step, on
the same 60 samples, must be the first run's, but for the order in which gradients are summed.
"""

import os
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

from tests.interop.forking import forked

OLD_RANKS, NEW_RANKS = 4, (3, 6, 1)
SIZES = {"vocab_size": 37, "hidden_size": 8, "intermediate_size": 17, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "use_cache": False}


def new_model(seed, model_type="qwen2", **settings):
    """Its lengths are such that most shards are uneven, and on 6 ranks some are empty."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1 if "norm" in name else 0, 0.25)
    return model


def loss_of(model, step):
    """Return the loss on this rank's share of a step's samples."""
    tokens = torch.randint(37, (60, 4), generator=torch.Generator().manual_seed(step))
    own = tokens.chunk(dist.get_world_size())[dist.get_rank()]
    return model(own, labels=own).loss


def schedule(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


def keep(path, value):
    if dist.get_rank() == 0:
        torch.save(value, path)


def assert_same(found, expected, where=""):
    """Compare all that two unpickled values hold, and their types."""
    assert type(found) is type(expected), (where, type(found), type(expected))
    if hasattr(found, "device_mesh"):
        assert found._spec == expected._spec, (where, found._spec, expected._spec)
        assert_same(found.to_local(), expected.to_local(), where)
    elif isinstance(found, torch.Tensor):
        assert found.dtype == expected.dtype and torch.equal(found, expected), where
    elif isinstance(found, dict):
        assert found.keys() == expected.keys(), (where, found.keys() ^ expected.keys())
        for key in found:
            assert_same(found[key], expected[key], f"{where}/{key}")
    elif isinstance(found, list | tuple):
        assert_same(dict(enumerate(found)), dict(enumerate(expected)), where)
    elif hasattr(found, "tolist"):
        assert found.tolist() == expected.tolist(), where
    elif hasattr(found, "__dict__") and type(found).__eq__ is object.__eq__:
        assert_same(vars(found), vars(expected), where)
    else:
        assert found == expected, (where, found, expected)


def error_of_step(before, expected, found):
    """Return how far the third step's weights are from the right ones, as a share of that step."""

    def distance(one, other):
        return torch.cat([(one[name] - other[name]).flatten() for name in expected]).norm().item()

    return distance(found, expected) / distance(before, expected)


def report(name, error):
    if dist.get_rank() == 0:
        print(f"{name} on {dist.get_world_size()}: the step is off by {error:.0e}", flush=True)


def judge(cases, train, convert, resume):
    """Run the cases named on the command line, or all. Each function takes a name and a folder.

    KEEP_IN may name a folder in which to leave all the files.
    """
    names = sys.argv[1:] or list(cases)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")

    def on_rank(rank, work):
        ranks = str(dist.get_world_size())
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=ranks)
        for name in names:
            try:
                work(name, root / name)
            except Exception as error:
                error.add_note(f"in {name}, on rank {rank} of {ranks}")
                raise

    with tempfile.TemporaryDirectory() as scratch:
        root = Path(os.environ.get("KEEP_IN", scratch))
        for name in names:
            (root / name).mkdir(parents=True)
        assert forked(OLD_RANKS, on_rank, train, library="gloo")
        for ranks in NEW_RANKS:
            for name in names:
                convert(name, root / name, ranks)
            assert forked(ranks, on_rank, resume, library="gloo")
