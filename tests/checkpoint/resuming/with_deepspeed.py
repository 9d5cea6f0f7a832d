"""DeepSpeed resumes from `--as deepspeed`, and then saves the very files that it was given."""

import importlib
import logging
import os
from typing import NamedTuple

import torch
import torch.distributed as dist

from planner.checkpoint import convert
from tests.checkpoint.resuming import training
from tests.checkpoint.resuming.training import assert_same, keep, loss_of

os.environ["DS_ACCELERATOR"] = "cpu"
import deepspeed
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 1}}


class Case(NamedTuple):
    zero: dict
    more: dict = {}  # noqa: RUF012
    is_tied: bool = False
    has_frozen: bool = False


CASES = {
    "stage-1": Case({"stage": 1}),
    "stage-1-bf16": Case({"stage": 1}, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
    "stage-2": Case({"stage": 2}, is_tied=True, has_frozen=True),
    "stage-2-fp16": Case({"stage": 2}, FP16),
    "stage-2-elastic": Case({"stage": 2, "elastic_checkpoint": True}),
    "stage-2-by-turns": Case({"stage": 2, "round_robin_gradients": True}),
    "stage-2-aligned": Case({"stage": 2, "parameter_alignment": True}, BF16),
    "stage-3": Case({"stage": 3}, is_tied=True, has_frozen=True),
    "stage-3-bf16": Case({"stage": 3}, BF16),
    "stage-3-sub-groups": Case({"stage": 3, "sub_group_size": 150}),
}


def engine_of(case, seed):
    model = training.new_model(seed, num_hidden_layers=1, tie_word_embeddings=case.is_tied)
    model.register_buffer("seen", torch.full((3,), seed))
    model.model.layers[0].mlp.up_proj.requires_grad_(not case.has_frozen)
    trained = [it for it in model.parameters() if it.requires_grad]
    groups = [
        {"params": [it for it in trained if it.ndim == 2], "weight_decay": 0.1},
        {"params": [it for it in trained if it.ndim == 1], "weight_decay": 0, "lr": 0.02},
    ]
    if "elastic_checkpoint" in case.zero:  # whose loader needs a step in each group, as Apex has
        groups = [group | {"step": 0} for group in groups]
    optimizer = torch.optim.AdamW(groups, lr=0.01, eps=1e-4)
    zero = case.zero | {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    if zero["stage"] == 3:
        zero |= {"stage3_param_persistence_threshold": 13, "stage3_prefetch_bucket_size": 0}
    config = {"train_batch_size": 60, "gradient_accumulation_steps": 1, "zero_optimization": zero}
    return deepspeed.initialize(
        model=model,
        optimizer=optimizer,
        lr_scheduler=training.schedule(optimizer),
        config=config | case.more,
    )[0]


def step(engine, number):
    engine.backward(loss_of(engine, number))
    engine.step()


def whole(engine, key=None):
    """Return the master weights or a moment, as DeepSpeed gathers them."""
    if engine.zero_round_robin_gradients():  # its map of the buffers then has the wrong order
        return {name: it.detach().clone() for name, it in engine.module.named_parameters()}
    return {
        name: (safe_get_full_optimizer_state(it, key) if key else safe_get_full_fp32_param(it))
        .detach()
        .clone()
        for name, it in engine.module.named_parameters()
        if it.requires_grad
    }


def state_of(engine):
    if engine.zero_optimization_stage() < 3:  # it would find the moments of only the first group
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        module = {name: it.clone() for name, it in engine.module.state_dict().items()}
    return {
        "weights": whole(engine),
        "exp_avg": whole(engine, "exp_avg"),
        "exp_avg_sq": whole(engine, "exp_avg_sq"),
        "module": module,
        "steps": (engine.global_steps, engine.global_samples, engine.skipped_steps),
        "scheduler": engine.lr_scheduler.state_dict(),
        "scaler": vars(getattr(engine.optimizer, "loss_scaler", training)).get("cur_scale"),
    }


def train(name, folder):
    engine = engine_of(CASES[name], seed=1)
    step(engine, 1)
    step(engine, 2)
    engine.save_checkpoint(folder / "saved", client_state={"own": range(2, 5), "kinds": {int}})
    keep(folder / "second.pt", state_of(engine))
    step(engine, 3)
    keep(folder / "third.pt", whole(engine))


def recut(name, folder, ranks):
    convert(folder / "saved", folder / f"on-{ranks}", format=f"deepspeed:dp={ranks}")


def resume(name, folder):
    case, ranks = CASES[name], dist.get_world_size()
    second, third = (torch.load(folder / it) for it in ("second.pt", "third.pt"))
    engine = engine_of(case, seed=2)
    _, client = engine.load_checkpoint(ours := folder / f"on-{ranks}")
    assert_same(state_of(engine), second)
    own = {key: client[key] for key in ("own", "kinds")}
    assert own == {"own": range(2, 5), "kinds": {int}}

    engine.save_checkpoint(theirs := folder / f"again-{ranks}", client_state=own)
    if dist.get_rank() == 0 and "elastic_checkpoint" not in case.zero:  # it reshapes the step
        assert_same(files_in(ours, case), files_in(theirs, case))

    if "elastic_checkpoint" in case.zero:  # which does not save the learning rate
        for group, rate in zip(engine.optimizer.param_groups, engine.lr_scheduler.get_last_lr()):
            group["lr"] = rate
    step(engine, 3)
    error = training.error_of_step(second["weights"], third, whole(engine))
    training.report(name, error)
    assert error < (0.05 if case.more else 1e-4)  # gradients of 16 bits are rounded on each rank

    if name == "stage-1":  # the check must be able to fail
        engine = engine_of(case, seed=2)
        engine.load_checkpoint(ours, load_optimizer_states=False)
        step(engine, 3)
        assert training.error_of_step(second["weights"], third, whole(engine)) > 0.3


def files_in(run, case):
    found = {it.name: torch.load(it, weights_only=False) for it in run.glob("global_step2/*")}
    for saved in found.values() if "round_robin_gradients" in case.zero else ():
        saved.get("optimizer_state_dict", {}).pop("param_slice_mappings", None)  # that same map
    return found


def stay_on_the_cpu():
    # It would compile an all_reduce of its own.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True
    deepspeed.utils.logger.setLevel(logging.ERROR)


if __name__ == "__main__":
    stay_on_the_cpu()
    training.judge(CASES, train, recut, resume)
    print(f"DeepSpeed {deepspeed.__version__} resumes, on torch {torch.__version__}")
