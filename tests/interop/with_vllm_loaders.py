"""Loaders of every sort, through vLLM's reload, against the same loader on a new model.

.ci/checks/vllm runs this file. The models are small stand-ins for what some family's loader does.
"""

import types

import numpy as np
import pytest
import torch

import tests.interop.vllm_ranks  # noqa: F401, since it sets vLLM's variables
from planner import PlanError
from planner.interop.torch.weights.state import piece_of
from planner.interop.vllm.needs import needs_of
from planner.interop.vllm.reloading import reloading

# isort: split
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

CONFIG = types.SimpleNamespace(model_config=types.SimpleNamespace(dtype=torch.float32))
GIVEN = {"x": torch.arange(1.0, 13).view(4, 3), "y": -torch.arange(1.0, 13).view(4, 3)}


class Model(torch.nn.Module):
    def __init__(self, loader, is_tied=False):
        super().__init__()
        self.loader, self.a, self.b = loader, *(torch.nn.Linear(3, 4, False) for _ in "ab")
        if is_tied:
            self.b.weight = self.a.weight
        record_metadata_for_reloading(self.requires_grad_(False))

    def load_weights(self, weights):
        for name, values in weights:
            self.loader(self.a.weight.data, self.b.weight.data, name, values)


def sync(model):
    """Return the names that went whole."""
    specs = {name: (tuple(it.shape), np.dtype("float32")) for name, it in GIVEN.items()}
    needs = needs_of(model, specs, {})
    arrays = {it.name: torch.zeros(it.shape) for it in needs.arrays}
    for array, piece in ((it, piece) for it in needs.arrays for piece in it.pieces):
        part = GIVEN[piece.tensor][tuple(slice(*run) for run in piece.box)]
        piece_of(arrays[array.name], piece).copy_(part)
    with reloading(model, CONFIG, torch.device("cpu"), needs) as reload:
        reload.take(arrays)
    return "".join(name for name in GIVEN if f"whole {name}" in needs.for_loader)


def copies(a, b, name, values):
    (a if name == "x" else b).copy_(values)


def computes_on_one(a, b, name, values):
    copies(a, b, name, values.exp() if name == "y" else values)


def writes_over(a, b, name, values):
    if name == "x":
        a.copy_(values)
        b.copy_(values)
    else:
        b[1:3] = values[:2]


def looks_at_values(a, b, name, values):
    copies(a, b, name, values / values.max().item())


@pytest.mark.parametrize(
    ("loader", "whole"),
    [(copies, ""), (computes_on_one, "y"), (writes_over, "xy"), (looks_at_values, "xy")],
)
def test_a_reload_gives_what_the_loader_does(loader, whole):
    right, model = Model(loader), Model(loader)
    right.load_weights(GIVEN.items())
    running = [it.data_ptr() for it in model.parameters()]
    assert sync(model) == whole
    torch.testing.assert_close(model.state_dict(), right.state_dict(), rtol=0, atol=0)
    assert [it.data_ptr() for it in model.parameters()] == running


def test_a_loader_with_no_trace_must_fill_every_parameter():
    with pytest.raises(PlanError, match=r"fills the engine's 'b\.weight'"):
        sync(Model(lambda a, _, name, values: looks_at_values(a, a, name, values)))


def test_two_tensors_are_not_loaded_into_tied_memory():
    with pytest.raises(PlanError, match="one tensor for the trainer's 'x' and 'y'"):
        sync(Model(copies, is_tied=True))
