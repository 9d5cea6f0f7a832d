"""On 4 ranks: live tensors that are not what they seem give the right values, or an error.

These need torch alone. The arguments are the checks to run, by default all.
"""

import copy
import gc
import io
import itertools
import sys
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from placements import Layout, PlacementError, ProcessMesh, StridedShard
from planner import PlanError, plan_reshard
from planner.backends import TorchBackend
from planner.backends.torch.staging import _StagingChannel
from planner.backends.torch.wire import Wire
from planner.checkpoint import save_sharded
from planner.interop.torch import WeightSync, from_mesh, layout_of, load, redistribute, to_dtensor
from tests.interop.devices import DEVICE
from tests.interop.forking import forked
from tests.interop.together import refused, shared_folder
from tests.interop.torch_cases import TRAINS_ON_CPU, cut, grid, numbered_weight

R, S0, S1 = Replicate(), Shard(0), Shard(1)
WHOLE = {"src_rules": {"mesh": "x=4", "tensors": {"*": "R"}}}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TIED, LEFT = {"tie_word_embeddings": True}, "memory that its model has left"
CAN_RUN_FSDP = TRAINS_ON_CPU or DEVICE != "cpu"


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4))


def language_model(*, tied):
    model = nn.Module()
    model.model, model.lm_head = nn.Module(), nn.Linear(8, 12, bias=False)
    model.model.embed_tokens = nn.Embedding(12, 8)
    model.model.embed_tokens.weight.data.copy_(numbered_weight(12, 8))
    model.lm_head.weight.data.copy_(numbered_weight(12, 8))
    if tied:
        model.lm_head.weight = model.model.embed_tokens.weight
    return model


def spread(whole, mesh, placements):
    local = cut(whole, mesh, placements)
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def clones(model):
    return {name: it.clone() for name, it in model.state_dict().items()}


def assert_holds(model, seed):
    state = model if isinstance(model, dict) else model.state_dict()
    for name, expected in network(seed).state_dict().items():
        found = state[name].full_tensor() if isinstance(state[name], DTensor) else state[name]
        assert torch.equal(found.to(expected), expected), name


def there_and_back(model):
    model.double().float()


def assign(model):
    model.load_state_dict(clones(model), assign=True)


def new_layer(model):
    model[1] = nn.Linear(8, 4)


def a_dict_that_its_model_has_left_is_refused(rank):
    mesh = grid(all=4)
    for change in (there_and_back, assign, new_layer):
        for side in ("src", "dst", "sharded src"):
            trainer, engine = network(0), network(1)
            if side == "sharded src":
                if change is new_layer:
                    continue
                fully_shard(trainer, mesh=mesh)
            src, dst = trainer.state_dict(), dict(engine.state_dict())
            sync, by_module = WeightSync(src, dst, **WHOLE), WeightSync(trainer, engine, **WHOLE)
            model = engine if side == "dst" else trainer
            also_old = model.state_dict()  # so the old memory has more holders than before
            if rank == 2:
                change(model)
            refused(sync, side[-3:], ".weight" if change is new_layer else "", LEFT)
            if change is not new_layer:
                assert_holds(engine, 1)
                by_module()
                assert_holds(engine, 0)
            del also_old
    trainer, engine = network(0), network(1)
    sync = WeightSync(dict(trainer.named_parameters()), engine, **WHOLE)
    there_and_back(trainer)  # the Parameters move along
    sync()
    assert_holds(engine, 0)
    assign(trainer)
    refused(sync, LEFT)


def a_dict_that_was_left_before_is_refused(rank):
    model = network(1)
    stale = model.state_dict()
    there_and_back(model)
    refused(lambda: WeightSync(stale, network(), **WHOLE), "src['0.weight']", LEFT)
    refused(lambda: WeightSync(network(), stale, **WHOLE), "dst['0.weight']", LEFT)
    with shared_folder() as saved:
        dcp.save(network().state_dict(), checkpoint_id=saved)
        refused(lambda: load(saved, stale), "state_dict['0.weight']", LEFT)
        load(saved, model)
    assert_holds(model, 0)


def nothing_in_a_dict_is_passed_over(rank):
    model = network(1)
    lazy = nn.LazyLinear(2)  # other modules in the process do no harm
    with shared_folder() as saved:
        dcp.save({"model": network().state_dict()}, checkpoint_id=saved)
        load(saved, {"model": model, "step": 0, "betas": (0.9, 0.99)})
        for hiding in (torch.optim.SGD(model.parameters()), [torch.ones(2)]):
            with pytest.raises(PlanError, match=r"\['more'\] is a .* that has tensors in it"):
                load(saved, {"model": model, "more": hiding})
    assert_holds(model, 0)
    assert lazy.has_uninitialized_params()


def a_model_that_the_collector_does_not_list_is_watched_too(rank):
    trainer, engine = network(0), network(1)
    gc.freeze()
    sync = WeightSync(trainer.state_dict(), engine, **WHOLE)
    sync()
    assert_holds(engine, 0)
    there_and_back(trainer)
    if hasattr(torch._C, "_storage_Use_Count"):
        refused(sync, LEFT)


def dicts_that_nothing_has_left_stay_legal(rank):
    model = network(0)
    torch.save(model.state_dict(), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    sources = [clones(model), copy.deepcopy(model.state_dict()), loaded, network(0).state_dict()]
    for src in [*sources, model.state_dict()]:
        dst = clones(network(1))
        views = [it.view(-1) for it in dst.values()], model.state_dict()
        pending = model(torch.ones(1, 8, requires_grad=True)).sum()
        sync = WeightSync(src, dst, **WHOLE)
        del views
        gc.collect()
        sync()
        assert_holds(dst, 0)
        pending.backward()  # autograd has seen no change to the weights
    there_and_back(model)
    src.update(model.state_dict())
    model.load_state_dict(network(2).state_dict())
    sync()
    assert_holds(dst, 2)
    there_and_back(model)
    refused(sync, LEFT)


def what_fsdp_has_gathered_is_refused(rank):
    if not CAN_RUN_FSDP:
        return
    trainer = FullyShardedDataParallel(network(0), device_id=torch.empty(0).device)
    engine = network(1)
    for src in (trainer.state_dict(), dict(trainer.state_dict())):
        refused(lambda: WeightSync(src, engine, **WHOLE), "is a copy", "pass the module")  # noqa: B023
    WeightSync(trainer, engine, **WHOLE)()
    assert_holds(engine, 0)
    refused(lambda: WeightSync(network(2), trainer, **WHOLE)(), "gives a copy")
    with shared_folder() as saved:
        dcp.save(network(2).state_dict(), checkpoint_id=saved)
        refused(lambda: load(saved, trainer.state_dict()), "is a copy", "load_state_dict")
        refused(lambda: load(saved, trainer), "gives a copy", "load_state_dict")
        load(saved, state := clones(trainer))
    trainer.load_state_dict(state)
    assert_holds(trainer, 2)

    for tied, original in itertools.product((True, False), repeat=2):
        options = {"device_id": torch.empty(0).device, "use_orig_params": original}
        trainer = FullyShardedDataParallel(language_model(tied=tied), **options)
        sync = WeightSync(trainer, engine := language_model(tied=True), config=TIED, **WHOLE)
        with FullyShardedDataParallel.summon_full_params(trainer):
            trainer.lm_head.weight.data.add_(1)
        if tied:
            with mock.patch("planner.interop.torch.weights.together.checksum", None):
                sync()  # a true tie costs no comparison
            assert torch.equal(engine.lm_head.weight, numbered_weight(12, 8) + 1)
        else:
            refused(sync, HEAD, "differ in the source")

    trainer = fully_shard(network(0), mesh=grid(all=4), reshard_after_forward=False)
    sync = WeightSync(trainer.state_dict(), engine := network(1))
    trainer(torch.ones(1, 8))
    sync()
    assert_holds(engine, 0)
    refused(lambda: WeightSync(dict(trainer.named_parameters()), engine, **WHOLE), "whole copy")


def replicas_that_differ_are_refused(rank):
    square, whole = grid(dp=2, tp=2), numbered_weight(6)
    weight, odd = {"w": spread(whole, square, (S0, S1))}, whole + (rank == 3)
    dst = {name: torch.zeros_like(whole) for name in ("w", "other")}
    for other in (
        odd,  # a buffer, or a plain shard
        spread(odd, square, (R, S0)),  # HSDP
        spread(whole + rank // 2, square["tp"], (S0,)),  # stages that both count layers from 0
    ):
        refused(lambda: WeightSync(weight | {"other": other}, dst), "'other' differs between")  # noqa: B023
    refused(lambda: WeightSync({"w": odd}, {"w": dst["w"]}, **WHOLE), "ranks 0 and 3")
    # One rank's alone, one that is dropped, and equal ones with a NaN are all in order.
    WeightSync(weight | ({"other": odd} if rank == 3 else {}), dst)()
    assert torch.equal(dst["other"], whole + 1)
    drop = {"mesh": "x=4", "tensors": {"*": "R"}, "drop": ["other"]}
    WeightSync(weight | {"other": odd}, dst, dst_rules=drop)()
    WeightSync(weight | {"other": whole / whole}, dst)()
    assert dst["other"].isnan().sum() == 1


def a_head_that_came_untied_is_refused(rank):
    mesh, whole = grid(all=4), numbered_weight(12, 8)
    changed = whole.clone()
    changed[7, 5] = -1
    for head in (changed, whole):
        src = {EMBEDDING: spread(whole, mesh, (S0,)), HEAD: spread(head, mesh, (S1,))}
        stages = {EMBEDDING: whole} if rank == 0 else {HEAD: head} if rank == 3 else None
        for given, options in [(src, {}), (stages, {"dst_rules": WHOLE["src_rules"]})]:
            for dst in (language_model(tied=True), {EMBEDDING: torch.zeros(12, 8)}):

                def sync(given=given, dst=dst, options=options):
                    WeightSync(given, dst, config=TIED, **options)()

                if head is changed:
                    refused(sync, HEAD, EMBEDDING, "differ in the source")
                else:
                    sync()
    src[HEAD] = spread(changed, mesh, (S1,))
    WeightSync(src, untied := language_model(tied=False), config=TIED)()
    assert torch.equal(untied.lm_head.weight, changed)
    with shared_folder() as saved:
        dcp.save(src, checkpoint_id=saved)
        for dst in (language_model(tied=True), {EMBEDDING: torch.zeros(12, 8)}):
            refused(lambda: load(saved, dst, config=TIED), HEAD, "differ in the checkpoint")  # noqa: B023
        load(saved, untied := language_model(tied=False), config=TIED)
        assert torch.equal(untied.lm_head.weight, changed)

    trainer, engine = language_model(tied=False), language_model(tied=True)
    for layer in (trainer.model.embed_tokens, trainer.lm_head):
        layer.weight = nn.Parameter(spread(whole, mesh, (S0,)))
    sync = WeightSync(trainer, engine, config=TIED)
    sync()  # the two are equal until the first step
    trainer.lm_head.weight.detach().to_local().add_(rank == 2)
    refused(sync, HEAD, "differ in the source")

    for side in (0, 1):
        models = language_model(tied=True), language_model(tied=True)
        sync = WeightSync(*models, **WHOLE)
        sync()
        models[side].lm_head.weight = nn.Parameter(changed)
        refused(sync, HEAD, "have come untied")


def a_target_inside_a_source_is_refused(rank):
    room = torch.arange(8.0)
    src, dst = {"a": room[:4], "b": torch.ones(4)}, {"a": torch.ones(4), "b": room[2:6]}
    refused(lambda: WeightSync(src, dst, **WHOLE)(), "'b' overlaps src's 'a'")
    WeightSync(src, dst | {"b": room[4:]}, **WHOLE)()
    assert room.tolist() == [0, 1, 2, 3, 1, 1, 1, 1]


def a_cast_that_overflows_is_refused(rank):
    mesh, half, brain = grid(all=4), torch.float16, torch.bfloat16
    for old, new, value in [
        (torch.float32, half, 65520.0),
        (brain, half, -1e5),
        (torch.float64, torch.float32, 1e39),
        (torch.float32, brain, torch.finfo().min),
    ]:
        big = torch.ones(8, 3, dtype=old)
        big[7] = torch.tensor([float("nan"), float("inf"), value], dtype=old)
        src = {"a": spread(torch.ones(4, dtype=old), mesh, (S0,)), "big": spread(big, mesh, (S0,))}
        dst = {name: torch.zeros(it.shape, dtype=new) for name, it in src.items()}
        sync = WeightSync(src, dst)
        refused(sync, "'big' has values beyond", str(new).removeprefix("torch."))
        assert not any(it.any() for it in dst.values())
        with shared_folder() as saved:
            dcp.save(src, checkpoint_id=saved)
            refused(lambda: load(saved, dst), "'big' has values beyond")  # noqa: B023
        assert not dst["big"].any() and (new == brain or not dst["a"].any())

        # What is not finite, or rounds down to the limit, is cast as ever.
        limit, local = torch.finfo(new).max, src["big"].to_local()
        big[7, 2] = 65280 if old == brain else limit * (1 + torch.finfo(new).eps / 8)
        local.copy_(big.chunk(4)[rank])
        sync()
        torch.testing.assert_close(dst["big"], big.to(new), rtol=0, atol=0, equal_nan=True)
        if new != brain:
            local[0, 0] = value if rank == 1 else 1
            refused(sync, "'big' has values beyond")


def slices_that_differ_are_not_taken_for_replicas(rank):
    square, whole = grid(dp=2, tp=2), numbered_weight(6)
    odd, equal = (spread(whole + step * (rank // 2), square["tp"], (S0,)) for step in (1, 0))
    for mesh, placements in [(square, (R, S0)), (square, (S0, S1)), (square["dp"], (S0,))]:
        redistribute(torch.ones_like(odd), mesh, placements)  # equal, but it vouches for no other
        for _ in range(2):
            refused(lambda: redistribute(odd, mesh, placements), "between ranks 0 and 2")  # noqa: B023
        assert torch.equal(redistribute(equal, mesh, placements).full_tensor(), whole)
    assert torch.equal(redistribute(odd, placements=(R,)).to_local(), whole + rank // 2)
    addends = DTensor.from_local(whole * (rank in (0, 3)), square["tp"], (Partial(),))
    refused(lambda: redistribute(addends, square, (R, R)), "reduce it within its own slice")
    total = redistribute(redistribute(addends, placements=(R,)), square, (R, R))
    assert torch.equal(total.to_local(), whole)
    x, scale = spread(whole[:4], square, (S0, S1)).requires_grad_(), 1 + rank // 2
    loss = (redistribute(x, square["tp"], (R,)).to_local() * scale).sum()
    refused(loss.backward, "If it is a gradient")
    local = redistribute(x, square, (R, R)).to_local(grad_placements=(Partial(), R))
    (local * scale).sum().backward()
    assert torch.equal(x.grad.full_tensor(), torch.full((4, 6), 3.0))
    compiled = torch.compile(lambda x: redistribute(x, square, (R, S1)), backend="aot_eager")
    refused(lambda: compiled(spread(whole + rank // 2, square["tp"], (S1,))), "not replicas")
    assert torch.equal(compiled(spread(whole, square["tp"], (S1,))).full_tensor(), whole)


def fsdp_over_a_packed_weight_is_not_scrambled(rank):
    square, whole = grid(dp=2, tp=2), numbered_weight(16)

    def packed(**options):
        layer = nn.Linear(6, 16, bias=False)
        layer.weight = nn.Parameter(
            spread(whole, square["tp"], (_StridedShard(0, split_factor=2),))
        )
        return fully_shard(layer, mesh=square["dp"], **options)

    layer, dst = packed(), {"weight": torch.zeros(16, 6)}
    first = [0, 4, 8, 12][rank]
    assert torch.equal(layer.weight.to_local(), whole[first : first + 4])
    letter = Layout(from_mesh(square), [StridedShard(0, split_factor=2)] * 2, shape=(16, 6))
    with shared_folder() as saved:
        dcp.save({"weight": whole}, checkpoint_id=saved)
        for weight in (layer.weight, layer.state_dict()["weight"], torch.zeros_like(layer.weight)):
            for use in (
                layout_of,
                lambda x: redistribute(x, square, (R, R)),
                lambda x: WeightSync({"weight": x}, dst),
                lambda x: load(saved, {"weight": x}),
                lambda x: save_sharded(f"{saved}/again", {"weight": x}),
            ):
                with pytest.raises((PlanError, PlacementError), match="shard_placement_fn"):
                    use(weight)
        torch.save(layer.state_dict(), f"{saved}/shards-{rank}.pt")
        with pytest.raises(PlanError, match="shard_placement_fn"):
            load(f"{saved}/shards-{rank}.pt", dst)
    if type(layer.weight.placements[0]) is _StridedShard:
        with pytest.raises(PlacementError, match="in only one way"):
            to_dtensor(torch.zeros(4, 6), letter, square)
    WeightSync(packed(shard_placement_fn=lambda p: S1), dst)()
    assert torch.equal(dst["weight"], whole)


def ranks_use_one_type_of_device(rank):
    """On the CPU, the meta device stands in for an accelerator."""
    kind = "meta" if DEVICE == "cpu" else DEVICE
    first, second = DeviceMesh(DEVICE, [0, 1]), DeviceMesh(DEVICE, [2, 3])
    whole, names = numbered_weight(6), ("device_type", "_device_type")
    local = cut(whole, first, (S0,)).to(kind) if rank < 2 else torch.empty(0, device="cpu")
    spec = spread(whole, first, (S0,))._spec
    for mesh in (first, second):
        vars(mesh).update({name: kind for name in names if name in vars(mesh)})
    x = DTensor(local, spec, requires_grad=False).requires_grad_()
    y = redistribute(x, second, (S1,))
    assert y.to_local().device.type == kind
    grad = DTensor(y._local_tensor.detach(), y._spec, requires_grad=False)
    assert torch.autograd.grad(y, x, grad)[0].device == x.device

    ends = [Layout(ProcessMesh(ranks), [], shape=(2,)) for ranks in ([0], [1, 2, 3])]
    backend, local = TorchBackend(), torch.ones(2, device="meta") if rank == 0 else None
    refused(
        lambda: backend.run(plan_reshard(*ends), local),
        f"meta on rank 0, and {DEVICE} on ranks 1-3",
    )


def offloaded_weights_are_staged(rank):
    """On an accelerator, the trainer or the engine is on the CPU, by turns."""
    mesh, whole = DeviceMesh(DEVICE, [0, 1, 2]), numbered_weight(600, 512) % 1000
    spec = distribute_tensor(whole, mesh, (S0,))._spec
    shard = cut(whole, mesh, (S0,))
    src, dst = {"w": DTensor(shard, spec, requires_grad=False)}, {"w": whole.half()}
    sync = WeightSync(src, dst if rank > 1 else None, max_scratch="256KiB")
    for trainer, engine in [("cpu", DEVICE), (DEVICE, "cpu"), ("cpu", "cpu"), (DEVICE, DEVICE)]:
        src["w"] = DTensor(shard.to(trainer), spec, requires_grad=False)
        dst["w"] = torch.zeros(600, 512, dtype=torch.float16, device=engine)
        sync()
        assert rank < 2 or torch.equal(dst["w"].to(whole), whole)
    x = DTensor(shard.cpu(), spec, requires_grad=False).requires_grad_()
    y = redistribute(x, DeviceMesh(DEVICE, [2, 3]), (R,))
    assert rank < 2 or torch.equal(y.to_local().to(whole), whole)
    (grad,) = torch.autograd.grad(y, x, y.detach())
    assert torch.equal(grad.to_local(), shard.cpu())


def messages_pass_through_the_chosen_device(rank):
    """No tensor's device is "cpu:0", so each message is staged as if that were other memory."""
    real = _StagingChannel.move

    def move(channel, sends, receives):
        if DEVICE == "cpu":
            channel._carrier = torch.device("cpu", 0)
        real(channel, sends, receives)

    with mock.patch.object(_StagingChannel, "move", move):
        offloaded_weights_are_staged(rank)


def two_libraries_are_never_mixed(rank):
    """On the CPU, the meta device stands in for that of a second library."""
    other, real = "meta" if DEVICE == "cpu" else DEVICE, Wire.__init__

    def with_two(wire, group):
        real(wire, group)
        wire.has_two_libraries = True

    ends = [Layout(ProcessMesh(ranks), [], shape=(2,)) for ranks in ([0], [1, 2, 3])]
    plan, local = plan_reshard(*ends), torch.ones(2, device="cpu") if rank == 0 else None
    with mock.patch.object(Wire, "__init__", with_two if DEVICE == "cpu" else real):
        refused(lambda: TorchBackend(device="cpu" if rank == 1 else other), "cpu on rank 1")
        with TorchBackend(device=other) as backend:
            refused(lambda: backend.run(plan, local), "cpu on rank 0")
            refused(lambda: backend.prepare(plan)(local), "cpu on rank 0")
        with TorchBackend(device="cpu") as backend:
            again = backend.prepare(plan)
            for found in (again(local), again(local)):
                assert rank == 0 or found.tolist() == [1, 1]
    offloaded_weights_are_staged(rank)


CHECKS = [
    a_dict_that_its_model_has_left_is_refused,
    a_dict_that_was_left_before_is_refused,
    nothing_in_a_dict_is_passed_over,
    a_model_that_the_collector_does_not_list_is_watched_too,
    dicts_that_nothing_has_left_stay_legal,
    what_fsdp_has_gathered_is_refused,
    replicas_that_differ_are_refused,
    a_head_that_came_untied_is_refused,
    a_target_inside_a_source_is_refused,
    a_cast_that_overflows_is_refused,
    slices_that_differ_are_not_taken_for_replicas,
    fsdp_over_a_packed_weight_is_not_scrambled,
    ranks_use_one_type_of_device,
    messages_pass_through_the_chosen_device,
    two_libraries_are_never_mixed,
]


def main(names):
    for check in [globals()[name] for name in names] or CHECKS:
        needs_both = DEVICE != "cpu" and check is two_libraries_are_never_mixed
        options = {"library": "cpu:gloo,cuda:nccl"} if needs_both else {}
        print("ok" if forked(4, check, **options) else "failed", check.__name__, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
