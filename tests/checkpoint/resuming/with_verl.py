"""verl's checkpoint manager resumes from `--as verl`, and torch's loader from `--as dcp`.

The manager, and the functions that wrap the model, are verl's own. Its packages' `__init__` files
are passed over, since they import Ray.
"""

import importlib.metadata
import importlib.util
import random
import sys
import tempfile
import types
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

from planner.checkpoint import convert
from planner.checkpoint.output.torch_files.zips import Storage, TorchZip, tensor_in
from tests.checkpoint.resuming import training
from tests.checkpoint.resuming.training import OLD_RANKS, assert_same, keep, loss_of

(ROOT,) = importlib.util.find_spec("verl").submodule_search_locations
for package in ("", ".utils", ".utils.checkpoint"):
    sys.modules[f"verl{package}"] = types.ModuleType(f"verl{package}")
    sys.modules[f"verl{package}"].__path__ = [ROOT + package.replace(".", "/")]

from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager  # noqa: E402
from verl.utils.fsdp_utils import apply_fsdp2, get_fsdp_wrap_policy  # noqa: E402


class Case(NamedTuple):
    """`fsdp_sizes` has verl's fsdp_size by the number of ranks, where there are replicas."""

    fsdp: int
    is_tied: bool = False
    has_frozen: bool = False
    fsdp_sizes: dict = {}  # noqa: RUF012
    through_dcp: bool = False


CASES = {
    "fsdp2": Case(2, through_dcp=True),
    "fsdp2-tied": Case(2, is_tied=True, has_frozen=True),
    "fsdp1": Case(1, through_dcp=True),
    "fsdp1-tied": Case(1, is_tied=True),
    "fsdp1-replicas": Case(1, fsdp_sizes={4: 2, 6: 2}),
    "fsdp1-as-second-role": Case(1, fsdp_sizes={4: 2, 6: 2}),
    "fsdp2-replicas": Case(2, fsdp_sizes={4: 2, 6: 3}),
}


class Run:
    """A model that is wrapped as verl's FSDP engine wraps it, and all that trains it."""

    def __init__(self, case, seed):
        model = training.new_model(seed, tie_word_embeddings=case.is_tied)
        model.model.layers[0].mlp.up_proj.requires_grad_(not case.has_frozen)
        ranks = dist.get_world_size()
        if size := case.fsdp_sizes.get(ranks):
            mesh = init_device_mesh("cpu", (ranks // size, size), mesh_dim_names=["ddp", "fsdp"])
        else:
            mesh = init_device_mesh("cpu", (ranks,), mesh_dim_names=["fsdp"])
        if case.fsdp == 2:
            apply_fsdp2(model, {"mesh": mesh}, {})
        else:
            model = FullyShardedDataParallel(
                model,
                auto_wrap_policy=get_fsdp_wrap_policy(model),
                device_id=torch.device("cpu"),
                sharding_strategy=ShardingStrategy["HYBRID_SHARD" if size else "FULL_SHARD"],
                device_mesh=mesh,
            )
        self.model = model
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
        self.scheduler = training.schedule(self.optimizer)
        tokenizer = types.SimpleNamespace(save_pretrained=lambda folder: None)
        self.manager = FSDPCheckpointManager(model, self.optimizer, self.scheduler, tokenizer)

    def step(self, number):
        loss_of(self.model, number).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()

    def state(self):
        weights, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": weights, "optimizer": optimizer, "scheduler": self.scheduler.state_dict()}

    def take(self, weights, optimizer):
        set_state_dict(
            self.model, self.optimizer, model_state_dict=weights, optim_state_dict=optimizer
        )

    def weights(self):
        if not isinstance(self.model, FullyShardedDataParallel):
            return {name: it.full_tensor().detach() for name, it in self.model.named_parameters()}
        with FullyShardedDataParallel.summon_full_params(self.model):
            return {name: it.detach().clone() for name, it in self.model.named_parameters()}


def train(name, folder):
    run = Run(CASES[name], seed=1)
    run.step(1)
    run.step(2)
    random.seed(dist.get_rank())
    run.manager.save_checkpoint(str(folder / "global_step_2/actor"), global_step=2)
    if name == "fsdp2":
        dcp.save(run.state(), checkpoint_id=folder / "torch")
    keep(folder / "second.pt", run.weights())
    run.step(3)
    keep(folder / "third.pt", run.weights())


def recut(name, folder, ranks):
    case, setting = CASES[name], ""
    if case.fsdp_sizes and (size := case.fsdp_sizes.get(ranks, ranks)) != 2:
        setting = f",fsdp_size={size}"
    convert(folder / "global_step_2", folder / f"on-{ranks}", format=f"verl:dp={ranks}{setting}")
    if case.through_dcp:
        convert(folder / "global_step_2", folder / f"dcp-{ranks}", format="dcp")
    if name == "fsdp2":
        convert(folder / "torch", folder / f"torch-{ranks}", format="dcp")


def resume(name, folder):
    case, rank, ranks = CASES[name], dist.get_rank(), dist.get_world_size()
    second, third = (torch.load(folder / it) for it in ("second.pt", "third.pt"))
    run = Run(case, seed=2)
    run.manager.load_checkpoint(str(ours := folder / f"on-{ranks}"))
    assert random.getstate() == random.Random(rank % OLD_RANKS).getstate()
    run.manager.save_checkpoint(str(theirs := folder / f"again-{ranks}"), global_step=2)
    assert_same(files_of(rank, ours), files_of(rank, theirs))
    assert_same(run.weights(), second)
    check_third_step(name, run, second, third)
    if case.through_dcp:
        check_third_step(f"{name} as dcp", from_dcp(case, folder / f"dcp-{ranks}"), second, third)
    if name == "fsdp2":
        run = Run(case, seed=4)
        dcp.load(state := run.state(), checkpoint_id=folder / f"torch-{ranks}")
        run.take(state["model"], state["optimizer"])
        run.scheduler.load_state_dict(state["scheduler"])
        assert run.scheduler.last_epoch == 2
        check_third_step("torch's own as dcp", run, second, third)


def from_dcp(case, folder):
    """Resume under FSDP2, in the way that docs/guides/resuming.md shows."""
    run = Run(case._replace(fsdp=2), seed=3)
    weights, optimizer = get_state_dict(run.model, run.optimizer)
    dcp.load({**weights, "optimizer": optimizer}, checkpoint_id=folder)
    run.take(weights, optimizer)
    return run


def check_third_step(name, run, second, third):
    run.step(3)
    training.report(name, error := training.error_of_step(second, third, run.weights()))
    assert error < 1e-4


def files_of(rank, folder):
    found = {it.name: torch.load(it, weights_only=False) for it in folder.glob(f"*_rank_{rank}.pt")}
    assert len(found) == 3
    return found | {it.name: it.read_text().split() for it in folder.glob("fsdp_config.json")}


def check_file_past_4_gib():
    """A rank's file is often that large, and a zip then needs other records. This one is sparse."""
    zeros, length = np.zeros(2**24, "uint8"), 2**32 + 2**24
    large = tensor_in(Storage("U8", length, lambda: [None]), (length,))
    saved = TorchZip([large, tensor_in(Storage("U8", 3, b"end"), (3,))])
    with tempfile.NamedTemporaryFile() as file:
        for part in saved.parts(lambda _: [zeros] * (length // zeros.size)):
            if part is zeros:
                file.seek(zeros.size, 1)
            elif part:
                file.write(part)
        file.flush()
        first, last = torch.load(file.name, mmap=True)
        assert (len(first), bytes(last), file.tell()) == (length, b"end", saved.size)


if __name__ == "__main__":
    check_file_past_4_gib()
    training.judge(CASES, train, recut, resume)
    print(f"verl {importlib.metadata.version('verl')} resumes, on torch {torch.__version__}")
