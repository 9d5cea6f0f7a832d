"""PaddleBackend, reshard and shard_layer on 2 or 4 gloo ranks. .ci/checks/paddle starts this.

Paddle's CPU build crashes on any op for a tensor whose mesh lacks the rank, so these cases make
such calls only on the mesh's own ranks.
"""

import ctypes
import itertools
import pickle
import random
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import Partial, Replicate, Shard

from placements import PlacementError, parse_layout
from planner import CustomCollective, PlanError, plan_reshard
from planner.backends import Emulator, PaddleBackend
from planner.backends.paddle import arrays, wire
from planner.interop.paddle import layout_of, reshard, shard_layer, to_mesh
from planner.model import Rules, plan_model
from tests.support import custom, oracle

RANK, SIZE = dist.get_rank(), dist.get_world_size()
LINE = dist.ProcessMesh(list(range(SIZE)), ["x"])
GRID = dist.ProcessMesh(np.arange(SIZE).reshape(-1, 2), ["dp", "tp"])
KINDS = [Shard(0), Shard(1), Replicate(), Partial()]
_gathers = itertools.count()


def everyones(value):
    """Gather through the job's store, which shares nothing with what is being tested."""
    store, key = paddle.base.core.create_or_get_global_tcp_store(), f"test {next(_gathers)}"
    store.set(f"{key} {RANK}", pickle.dumps(value).hex())
    return [pickle.loads(bytes.fromhex(store.get(f"{key} {r}").decode())) for r in range(SIZE)]


def tensor_of(array):
    if array is None:
        return None
    if array.dtype.kind != "V" and array.dtype.name != "uint16":
        return paddle.to_tensor(array)
    tensor = paddle.empty(array.shape, getattr(paddle, array.dtype.name))
    if array.size:
        ctypes.memmove(tensor.data_ptr(), array.tobytes(), array.nbytes)
    return tensor


def array_of(tensor, dtype):
    if tensor is None:
        return None
    if 0 in tensor.shape:
        return np.empty(tensor.shape, dtype)
    return tensor.numpy().view(dtype).reshape(tensor.shape)


def paddle_has(dtype):
    return dtype.name not in ("uint16", "uint32", "uint64") and hasattr(paddle, dtype.name)


def plan_of(src="S0", dst="S1", shape=(8, 6)):
    return plan_reshard(*(parse_layout(it, mesh=f"x={SIZE}", shape=shape) for it in (src, dst)))


def check_plan(plan, call, collectives=()):
    expected, shards = oracle.make(plan.src)
    result = array_of(call(tensor_of(shards.get(RANK))), plan.dst.dtype)
    results = {rank: it for rank, it in enumerate(everyones(result)) if it is not None}
    if RANK == 0:
        oracle.check(plan.dst, results, expected, tolerance=oracle.tolerance(plan.src))
        for rank, emulated in Emulator(collectives=collectives).run(plan, shards).items():
            assert emulated.tobytes() == results[rank].tobytes()


def the_backend_gives_the_emulators_bits():
    plans = None
    if RANK == 0:
        from tests.support import conformance  # slow to import

        plans = [plan for _, plan in conformance.plans(SIZE, 40)]
    plans = [plan for plan in everyones(plans)[0] if paddle_has(plan.src.dtype)]
    assert len(plans) > 25
    with PaddleBackend() as backend:
        for plan in plans:
            prepared = backend.prepare(plan)
            for _ in range(2):  # a small plan takes a short cut the second time
                check_plan(plan, prepared)
    with pytest.raises(PlanError, match="closed"):
        backend.run(plan, None)


def tensors_may_have_any_strides():
    backend, plan = PaddleBackend(), plan_of()
    wide = paddle.zeros([2 * n for n in plan.dst.local_shape(RANK)])
    check_plan(plan, lambda it: backend.run(plan, it.T.contiguous().T, order="F"))
    check_plan(plan, lambda it: backend.run(plan, it[::-1].contiguous()[::-1], out=wide[::2, 1::2]))
    assert not wide[1::2].numpy().any()
    with mock.patch.object(arrays, "is_on_host", lambda tensor: False):  # as on an accelerator
        check_plan(plan, lambda it: backend.run(plan, it))
        out = paddle.zeros(plan.dst.local_shape(RANK))
        check_plan(plan, lambda it: (backend.run(plan, it, out=out), out)[1])


def models_groups_and_custom_collectives():
    plan = plan_of("P", "S1")
    model = plan_model({"w": plan.src}, {"w": plan.src}, {"w": plan.dst})
    check_plan(plan, lambda it: model.run(PaddleBackend(), {"w": it})["w"])
    # As from new_group, whose own connecting often fails on gloo: see backends/paddle/pairs.py.
    group = dist.collective.Group({0: 0, SIZE - 1: 1}.get(RANK, -1), 99, [0, SIZE - 1])
    if RANK in group.ranks:
        pair = plan_reshard(*(parse_layout(it, mesh="x=2", shape=(2,)) for it in ("S0", "R")))
        assert PaddleBackend(group).run(pair, paddle.full([1], RANK)).tolist() == [0, SIZE - 1]
    else:
        with pytest.raises(PlanError, match="that this rank belongs to"):
            PaddleBackend(group)
    for kind in custom.PAIRS if SIZE == 4 else ():
        calls = []
        own = custom.through_member_zero(kind, calls)
        plan = custom.planned(kind, [own])
        check_plan(plan, PaddleBackend(collectives=[own]).prepare(plan), [own])
        assert calls


def all_raise(words, function, *arguments, **options):
    with pytest.raises((PlanError, PlacementError), match=words) as caught:
        function(*arguments, **options)
    assert set(everyones(str(caught.value))) == {str(caught.value)}


def mistakes_raise_on_all():
    backend, plan = PaddleBackend(), plan_of()
    local, out = (paddle.zeros(end.local_shape(RANK)) for end in (plan.src, plan.dst))
    all_raise("different plans", backend.run, plan if RANK else plan_of(dst="R"), local)
    whole = dist.shard_tensor(paddle.zeros([8, 6]), LINE, [Shard(0)])
    for wrong, words in (
        (local.astype("float64"), "not float64"),
        (local.numpy(), "not a ndarray"),
        (whole, "not a distributed one"),
        (None, "not None"),
    ):
        all_raise(f"rank 1's shard .* {words}", backend.run, plan, wrong if RANK == 1 else local)
    prepared = backend.prepare(plan_of("R", "S0"))
    prepared(paddle.zeros([8, 6]))
    for wrong in (dist.shard_tensor(paddle.zeros([8, 6]), LINE, [Replicate()]), local):
        with pytest.raises(PlanError, match="must be a plain Paddle tensor"):
            prepared(wrong)
    out.stop_gradient = RANK != 0
    all_raise("rank 0's out needs a gradient", backend.run, plan, local, out=out)
    all_raise("overlaps its input", backend.run, plan_of(dst="S0"), local, out=local)
    all_raise("shard_tensor makes one", reshard, local, LINE, [Replicate()])
    all_raise("expected a Paddle ProcessMesh", reshard, whole, [0, 1], [Replicate()])
    all_raise("at least 3 dims", reshard, whole, LINE, [Shard(2)])
    all_raise("is not one of Paddle's", reshard, whole, LINE, ["R"])
    odd = dist.shard_tensor(paddle.zeros([16, 16, 3]), LINE, [Shard(0)])
    all_raise("different plans", reshard, odd, LINE, [Shard(1) if RANK else Replicate()])
    # Paddle calls the transpose of uneven shards a Replicate, and leaves each rank only its own.
    values = np.arange(6 * SIZE - 3, dtype="float32").reshape(-1, 3)
    uneven = distributed(values, LINE, [Shard(0)])
    for to in (Replicate(), Shard(0)):
        with pytest.raises(PlacementError, match="reshard to Replicate before the op"):
            reshard(uneven.T, LINE, [to])
        check_is(reshard(reshard(uneven, LINE, [Replicate()]).T, LINE, [to]), values.T, LINE, [to])
    check_plan(plan, lambda it: backend.run(plan, it))


def local_of(tensor):
    """Return a rank's shard: None outside the mesh, and [] for an empty one."""
    if RANK not in tensor.process_mesh.process_ids:
        return None
    return tensor._local_value().numpy() if tensor._is_initialized() else np.empty(0)


def distributed(whole, mesh, placements):
    """Have Paddle cut a tensor. Along a Partial axis every rank has an addend of its own."""
    scale = 1
    if RANK in mesh.process_ids:
        for at, size, placement in zip(*np.argwhere(mesh.mesh == RANK), mesh.shape, placements):
            if placement.is_partial():  # these add up to 1
                scale *= at + 1 if at else 2 - size * (size + 1) // 2
    plain = [Replicate() if it.is_partial() else it for it in placements]
    tensor = dist.shard_tensor(paddle.to_tensor(whole * int(scale)), mesh, plain)
    if plain == placements:
        return tensor
    shard = tensor._local_value()
    return paddle.Tensor(shard, dims=list(whole.shape), process_mesh=mesh, placements=placements)


def check_is(tensor, whole, mesh, placements):
    """Compare with what Paddle's shard_tensor gives each rank. Addends are added up first."""
    theirs = dist.shard_tensor(paddle.to_tensor(whole), mesh, placements)
    assert layout_of(tensor).equivalent(layout_of(theirs)), (tensor.placements, placements)
    own, wanted = local_of(tensor), local_of(theirs)
    if partial := [axis for axis, it in enumerate(placements) if it.is_partial()]:
        both = everyones((own, wanted))
        if own is not None:
            (place,) = np.argwhere(mesh.mesh == RANK)
            along = tuple(slice(None) if axis in partial else at for axis, at in enumerate(place))
            own, wanted = (sum(both[r][side] for r in mesh.mesh[along].ravel()) for side in (0, 1))
    np.testing.assert_array_equal(own, wanted, strict=True)


def check_move(shape, start, end, gradient=None):
    whole = np.arange(1, np.prod(shape) + 1, dtype="float32").reshape(shape)
    tensor = distributed(whole, *start)
    tensor.stop_gradient = gradient is None
    moved = reshard(tensor, *end)
    check_is(moved, whole, *end)
    assert moved.stop_gradient == (gradient is None)
    if gradient is not None:
        moved.backward(
            distributed(-2 * whole, end[0], gradient) if RANK in end[0].process_ids else None
        )
        home = [Replicate() if it.is_partial() else it for it in start[1]]
        check_is(tensor.grad, -2 * whole, start[0], home)


def every_pair_of_placements():
    rng, more = random.Random(0), [Shard(0, split_factor=2)]
    for src, dst in itertools.product(KINDS + more, repeat=2):
        check_move((16, 8), (LINE, [src]), (LINE, [dst]))
    for src, dst in itertools.product(KINDS, repeat=2):
        for shape in ((7, 11), (SIZE - 1, 3)):  # uneven, and with empty shards
            check_move(shape, (LINE, [src]), (LINE, [dst]))
            check_move(shape, (LINE, [src]), (LINE, [dst]), [rng.choice(KINDS)])
    every = [list(it) for it in itertools.product(KINDS, repeat=2)]
    every.append([Shard(0, shard_order=1), Shard(0, shard_order=0)])
    for src, dst in itertools.product(every, repeat=2) if SIZE == 4 else ():
        check_move((7, 11), (GRID, src), (GRID, dst), rng.choice([None, None, dst]))
    # Paddle leaves these factors out of a tensor's placements.
    hidden = [[Shard(0, split_factor=2), Shard(0)], [Shard(0), Shard(0, split_factor=3)]]
    for src, dst in itertools.product(hidden, [*hidden, [Shard(1), Replicate()], [Shard(0)] * 2]):
        check_move((24, 4), (GRID, src), (GRID, dst), dst)


def across_meshes():
    half, rng = SIZE // 2, random.Random(1)
    meshes = [list(range(half)), list(range(half, SIZE)), list(range(SIZE))[::-1]]
    meshes = [GRID, *[dist.ProcessMesh(ranks, ["x"]) for ranks in meshes]]
    for pair in [*itertools.permutations(meshes, 2)] * 3:
        start, end = ((mesh, [rng.choice(KINDS) for _ in mesh.shape]) for mesh in pair)
        check_move((7, 11), start, end, [rng.choice(KINDS) for _ in pair[1].shape])
    # There and back, so that some ranks pass on a gradient that they never hold.
    tensor = distributed(whole := np.arange(8, dtype="float32"), meshes[1], [Shard(0)])
    tensor.stop_gradient = False
    back = reshard(reshard(tensor, meshes[2], [Shard(0)]), meshes[1], [Replicate()])
    ((back * back).sum() if half > RANK else back).backward()
    check_is(tensor.grad, 2 * whole, meshes[1], [Shard(0)])


def what_paddle_itself_makes_and_takes():
    whole = np.arange(8 * 12, dtype="float32").reshape(8, 12)
    rows = distributed(whole, LINE, [Shard(0)])
    rows.stop_gradient = False
    columns = reshard(rows, LINE, [Shard(-1)])
    product = paddle.matmul(columns, columns, transpose_y=True)
    assert product.placements == [Partial()]
    (reshard(product, LINE, [Shard(0)]) * 3).sum().backward()
    check_is(reshard(product, LINE, []), whole @ whole.T, LINE, [Replicate()])
    check_is(rows.grad, np.tile(6 * whole.sum(0), (8, 1)), LINE, [Shard(0)])
    check_is(dist.reshard(columns.detach(), LINE, [Replicate()]), whole, LINE, [Replicate()])
    assert reshard(rows.mean(), LINE, [Replicate()] * 2)._local_value().item() == whole.mean()
    for given in (None, paddle.to_tensor(whole)):
        rows.clear_gradient(False)
        reshard(rows, LINE, [Shard(1)]).backward(given)
        check_is(rows.grad, np.ones_like(whole) if given is None else whole, LINE, [Shard(0)])
    most = [Partial(dist.ReduceType.kRedMax)]
    own = paddle.Tensor(paddle.full([4], RANK - 9.0), dims=[4], process_mesh=LINE, placements=most)
    check_is(reshard(own, LINE, [Shard(0)]), np.full(4, SIZE - 10, "f4"), LINE, [Shard(0)])
    with paddle.no_grad():
        assert reshard(dist_tensor=rows, mesh=LINE, placements=[Shard(1)]).stop_gradient
    check_move((512, 512), (LINE, [Shard(0)]), (LINE, [Shard(1)]))  # too large for an envelope
    check_move((513, 512), (LINE, [Partial()]), (LINE, [Replicate()]))


class Model(paddle.nn.Layer):
    def __init__(self, between=lambda hidden: hidden):
        super().__init__()
        paddle.seed(0)
        self.up, self.down = paddle.nn.Linear(8, 16), paddle.nn.Linear(16, 8)
        self.again = paddle.nn.Linear(8, 16)
        self.again.weight, self.between = self.up.weight, between
        self.register_buffer("scale", paddle.arange(1, 9, dtype="float32"))

    def forward(self, x):
        hidden = self.between(self.down(paddle.tanh(self.up(x))) * self.scale)
        return (paddle.tanh(self.again(hidden)) ** 2).mean()


def losses(model, optimizer, place=lambda x: x):
    found = []
    for step in range(5):
        loss = model(place(paddle.to_tensor(np.random.default_rng(step).random((8, 8), "f4"))))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        found.append(float(reshard(loss, loss.process_mesh, []) if loss.is_dist() else loss))
    return found


def rules_of(**changed):
    cuts = {"up.weight": "R,S(1)", "up.bias": "R,S(0)", "down.weight": "R,S(0)"}
    return Rules({"mesh": f"dp={SIZE // 2},tp=2", "tensors": cuts | changed | {"*": "R,R"}})


def a_model_trains_to_one_processs_loss():
    def adam(model):
        return paddle.optimizer.AdamW(0.02, parameters=model.parameters())

    def there_and_back(hidden):  # by moves that Paddle lacks on a CPU
        for placements in ([Shard(0), Shard(1)], [Shard(1), Shard(0)], [Shard(0), Replicate()]):
            hidden = reshard(hidden, GRID, placements)
        return hidden

    alone, model, rules = Model(), Model(there_and_back), rules_of()
    start = {name: it.numpy() for name, it in model.state_dict().items()}
    assert shard_layer(model, rules) is model and model.again.weight is model.up.weight
    check_is(model.up.weight, start["up.weight"], to_mesh(rules.mesh), [Replicate(), Shard(1)])
    check_is(model.scale, start["scale"], GRID, [Replicate(), Replicate()])
    assert model.scale.stop_gradient and not model.up.weight.stop_gradient
    wanted = losses(alone, adam(alone))
    optimizer = dist.shard_optimizer(adam(model))
    found = losses(model, optimizer, lambda x: dist.shard_tensor(x, GRID, [Shard(0), Replicate()]))
    np.testing.assert_allclose(found, wanted, rtol=1e-4)
    assert wanted[-1] < 0.8 * wanted[0]
    moment = optimizer._accumulators["moment1"][model.up.weight.name]
    assert moment._local_shape == [8, 8]
    shard_layer(model, rules_of(**{"up.weight": "S(1),S(0)"}))  # a live layer moves
    whole = reshard(model.up.weight, GRID, [])._local_value()
    np.testing.assert_allclose(whole, alone.up.weight, atol=1e-3)
    assert model.up.weight._local_shape == [4, 32 // SIZE]


def layers_in_stages_lazy_layers_and_refusals():
    stack = paddle.nn.Sequential(*[paddle.nn.Linear(5, 3) for _ in range(2)])
    staged = {"mesh": f"pp=2,tp={SIZE // 2}", "stages": {"axis": "pp", "pattern": "{layer}.*"}}
    paddle.seed(0)
    stack[1].weight.set_value(whole := np.arange(15, dtype="float32").reshape(5, 3))
    shard_layer(stack, Rules(staged | {"tensors": {"*": "S(0)"}}))
    last = dist.ProcessMesh(list(range(SIZE // 2, SIZE)), ["tp"])
    check_is(stack[1].weight, whole, last, [Shard(0)])
    with paddle.LazyGuard():
        lazy = Model()
    shard_layer(lazy, rules_of())
    with pytest.raises(PlacementError, match="call its initialize"):
        reshard(lazy.up.weight, GRID, [])
    lazy.up.weight.initialize()
    assert local_of(reshard(lazy.up.weight, GRID, [])).shape == (8, 16)
    assert local_of(lazy.up.weight).shape == (8, 8) and local_of(lazy.up.weight).any()
    model = Model()
    all_raise("tensor 'down.bias'.*Partial", shard_layer, model, rules_of(**{"down.bias": "R,P"}))
    all_raise("expected Rules", shard_layer, model, "llama-tp")
    all_raise("expected a paddle.nn.Layer", shard_layer, {}, rules_of())
    assert not any(it.is_dist() for it in model.parameters())
    # Only the second stage is past the job's last rank, and the first must not be laid out.
    stack = paddle.nn.Sequential(*[paddle.nn.Linear(5, 3) for _ in range(2)])
    too_many = Rules(staged | {"mesh": f"pp=2,tp={SIZE}", "tensors": {"*": "R"}})
    all_raise(f"there are only {SIZE} ranks", shard_layer, stack, too_many)
    assert not any(it.is_dist() for it in stack.parameters())


def a_message_of_another_plan_is_refused():
    """Rank 0 sends, and rank 1 expects as many bytes, fewer, more, or an agreement."""

    def to_rank_1(*shape):
        ends = (parse_layout("R", mesh=f"x=1@{rank}", shape=shape) for rank in (0, 1))
        return plan_reshard(*ends)

    backend, sent = PaddleBackend(), to_rank_1(4, 6)
    expected = [to_rank_1(*shape) for shape in ((6, 4), (2,), (99,), (2**20,))]
    send, *receives = map(backend.prepare, [sent, *expected])
    for receive in [*receives, lambda local: backend.run(sent, local)]:
        if RANK == 0:
            send(paddle.ones([4, 6]))
        elif RANK == 1:
            refused = pytest.raises(PlanError, match="another plan from rank 0")
            with refused, mock.patch.object(wire, "_broken", set()):  # so that later cases can run
                receive(None)


def a_run_that_failed_half_way_is_the_last():
    def too_short(send, out, group):
        other = 1 - group.index
        group.exchange({other: send[:1]}, {other: out})

    own = CustomCollective("short", "all_reduce", function=too_short, cost=lambda step: 1e-9)
    ends = (parse_layout(it, mesh="x=2", shape=(6,)) for it in "PR")
    plan = plan_reshard(*ends, topology=custom.NETWORK, collectives=[own])
    for words in ("expects 24 bytes from rank ., which sends 4", "start the job again"):
        if RANK < 2:
            with pytest.raises(PlanError, match=words):
                PaddleBackend(collectives=[own]).run(plan, paddle.ones([6]))


CASES = [
    the_backend_gives_the_emulators_bits,
    tensors_may_have_any_strides,
    models_groups_and_custom_collectives,
    mistakes_raise_on_all,
    every_pair_of_placements,
    across_meshes,
    what_paddle_itself_makes_and_takes,
    a_model_trains_to_one_processs_loss,
    layers_in_stages_lazy_layers_and_refusals,
    a_message_of_another_plan_is_refused,
    a_run_that_failed_half_way_is_the_last,
]

if __name__ == "__main__":
    with pytest.raises(PlanError, match="init_parallel_env"):
        PaddleBackend()
    dist.init_parallel_env()
    for case in CASES:
        case()
        if everyones(None) and RANK == 0:
            print("ok", case.__name__)
    dist.barrier()  # rank 0 has the store, and must be the last to need it
