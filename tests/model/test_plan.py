import json
import math
import random
import tracemalloc
from collections import Counter

import networkx as nx
import numpy as np
import pytest

from benchmarks import model_sync
from placements import parse_layout
from planner import Link, PlanError, Topology
from planner.backends import Emulator
from planner.model import Rules, plan_model
from planner.model.from_config import config_specs
from tests.model import models
from tests.support import oracle, problems

SLOW_NETWORK = Topology.two_level(
    4, intra=Link(latency_s=0, bytes_per_s=1e12), inter=Link(latency_s=0, bytes_per_s=1e6)
)


def plan_of(model, src, dst, **options):
    """Plan a model in which every tensor has one layout, given as "MESH LAYOUT"."""
    ends = [Rules({"mesh": m, "tensors": {"*": text}}) for m, text in map(str.split, (src, dst))]
    return plan_model(model, *ends, **options)


def counted(emulator):
    return sum(emulator.sent_bytes, Counter()), sum(emulator.received_bytes, Counter())


def random_plan(seed, partial=0.0):
    rng = random.Random(seed)
    src, dst = models.random_model(rng, partial=partial)
    topology = problems.topology(rng) if rng.random() < 0.5 else None
    limit = rng.choice([2**30, 2**16 if partial else 512])
    return src, dst, plan_model(src, src, dst, topology=topology, max_scratch=limit), limit


@pytest.mark.parametrize("seed", range(40))
def test_a_random_model_arrives_and_each_rank_receives_only_what_it_lacks(seed):
    src, dst, plan, limit = random_plan(seed)
    wholes, shards = models.filled(src)
    emulator = Emulator()
    results = plan.run(emulator, shards)
    models.check_results(src, dst, wholes, results)
    by_rank, by_name = models.lacking(src, dst)
    assert counted(emulator) == (+Counter(plan.sent_bytes), +Counter(plan.received_bytes))
    assert +Counter(plan.received_bytes) == +by_rank
    costs = [cost.moved_bytes for cost in plan.tensors.values()]
    assert costs == [by_name[name] for name in plan.tensors] == sorted(costs, reverse=True)
    assert max(by_rank.values()) <= plan.floor_bytes <= plan.busiest_bytes
    for rank in plan.ranks:
        assert plan.source_bytes[rank] == sum(a.nbytes for a in shards.get(rank, {}).values())
        assert plan.target_bytes[rank] == sum(a.nbytes for a in results.get(rank, {}).values())
    for sent, received in zip(emulator.sent_bytes, emulator.received_bytes):
        assert all(n <= plan.scratch_bytes[rank] <= limit for rank, n in (sent + received).items())


@pytest.mark.parametrize("seed", range(20))
def test_a_random_model_with_partials_arrives(seed):
    src, dst, plan, _ = random_plan(seed, partial=0.25)
    wholes, shards = models.filled(src)
    emulator = Emulator()
    models.check_results(src, dst, wholes, plan.run(emulator, shards))
    assert counted(emulator) == (+Counter(plan.sent_bytes), +Counter(plan.received_bytes))
    assert plan.floor_bytes <= plan.busiest_bytes
    assert plan._links.nbytes.sum() == plan.total_bytes


@pytest.mark.parametrize("seed", range(100, 120))
def test_another_transport_can_follow_the_lists(seed, tmp_path):
    src, dst, plan, _ = random_plan(seed)
    plan.write_lists(tmp_path / "lists")
    files = [json.loads(path.read_text()) for path in (tmp_path / "lists").iterdir()]
    wholes, shards = models.filled(src)
    results = models.run_lists({file["rank"]: file for file in files}, shards)
    models.check_results(src, dst, wholes, results)
    links = Counter()
    for file in files:
        for message in file["messages"]:
            links[file["rank"], message["peer"]] += message["bytes"] * (message["action"] == "send")
    if link := plan.busiest_link:
        assert links[link.sender, link.receiver] == link.nbytes == max(links.values())


def senders_could_manage(src, dst, most):
    """Tell, by max-flow, whether each rank could send at most `most` with the best relaying."""
    groups = Counter()
    for name in src:
        ends = [{} for _ in "ab"]
        for ranks_of, layout in zip(ends, (src[name], dst[name])):
            for rank, coords in oracle.coordinates(layout.mesh).items():
                for element in oracle.flat_indices(layout, coords):
                    ranks_of.setdefault(element, set()).add(rank)
        for element, holders in ends[0].items():
            if needers := frozenset(ends[1][element] - holders):
                groups[frozenset(holders)] += src[name].dtype.itemsize
                groups[needers | holders] += src[name].dtype.itemsize * (len(needers) - 1)
    graph = nx.DiGraph()
    graph.add_nodes_from(["in", "out"])
    for group, nbytes in groups.items():
        graph.add_edge("in", group, capacity=nbytes)
        for rank in group:
            graph.add_edge(group, rank)
            graph.add_edge(rank, "out", capacity=most)
    return nx.maximum_flow_value(graph, "in", "out") == groups.total()


@pytest.mark.parametrize("seed", range(40))
def test_no_choice_of_senders_and_relays_does_much_better(seed):
    src, dst = models.random_model(random.Random(seed))
    plan = plan_model(src, src, dst)
    better = int(plan.busiest_bytes / 1.02) - 64  # a cut between senders falls on an element
    assert better < max(plan.received_bytes.values()) or not senders_could_manage(src, dst, better)


def test_deepseek_v3_is_at_its_floor_because_targets_relay():
    # A sixteenth of the experts, each 16 times as wide, are as many bytes in fewer tensors.
    config = model_sync.CONFIG | {"n_routed_experts": 16, "moe_intermediate_size": 16 * 2048}
    config["n_shared_experts"] = 0
    model = config_specs(config)
    src = Rules.load("auto:pp=16,dp=16,ep=16", config=config)
    dst = Rules.load("auto:dp=8,tp=32@256-511", config=config)
    floor, direct = model_sync.floor_and_direct(src.layouts(model), dst.layouts(model))
    plan = plan_model(model, src, dst)
    assert plan.busiest_bytes == plan.floor_bytes == floor < direct / 1.05
    for rank in (0, 100):
        sent = sum(m.nbytes for m in plan.messages(rank) if m.sender == rank)
        assert sent == plan.sent_bytes[rank]


def test_single_elements_are_spread_over_replicas_and_share_messages():
    plan = plan_of({f"b{i}": ((1,), "float32") for i in range(400)}, "dp=4 R", "tp=1@4 R")
    assert plan.sent_bytes == {0: 400, 1: 400, 2: 400, 3: 400, 4: 0}
    assert [len(message.pieces) for message in plan.messages(4)] == [100] * 4


def test_a_replica_that_is_busy_with_other_tensors_is_spared():
    meshes = {"own": "x=1@0", "shared": "x=2@0-1"}
    src = {name: parse_layout("R", mesh=mesh, shape=(100,)) for name, mesh in meshes.items()}
    dst = {name: parse_layout("S(0)", mesh="y=4@2-5", shape=(100,)) for name in meshes}
    plan = plan_model(src, src, dst)
    assert plan.sent_bytes[0] == plan.sent_bytes[1] == plan.floor_bytes == 400


def test_nothing_is_relayed_where_direct_sends_meet_the_floor():
    plan = plan_of({"w": ((64, 8), "float32")}, "x=8 S(0)", "x=8 R")
    assert (plan.relayed_bytes, plan.rounds, plan.busiest_bytes) == (0, 1, 7 * 256)


def test_on_a_slow_network_each_byte_leaves_the_source_once_and_enters_a_node_once():
    model = {"w": ((1200, 100), "float32")}
    plan = plan_of(model, "x=4 S(0)", "dp=6,tp=2@4-15 R,S(1)", topology=SLOW_NETWORK)
    entering, leaving = Counter(), Counter()
    for rank in plan.ranks:
        for message in plan.messages(rank):
            if message.receiver == rank and message.sender // 4 != rank // 4:
                entering[rank // 4] += message.nbytes
                leaving[message.sender // 4] += message.nbytes
    assert entering == {1: 480_000, 2: 480_000, 3: 480_000}
    assert leaving[0] == plan.link_bytes[1] == 480_000
    assert plan.estimated_seconds == pytest.approx(0.48 + 0.32, rel=1e-3)


def test_gather_then_broadcast_sends_every_target_the_whole_tensor():
    plan = plan_of({"w": ((8, 100), "float32")}, "x=4 S(0)", "y=2@4-5 S(1)")
    assert plan.gather_then_broadcast == (2400 + 2 * 3200, 3200)
    assert (plan.total_bytes, plan.busiest_bytes) == (3200, 1600)


def test_equal_gradients_are_reduced_in_one_plan():
    model = {f"g{i}": ((8,), "float32") for i in range(50)}
    plan, emulator = plan_of(model, "x=4 P(sum)", "x=4 S(0)"), Emulator()
    shards = {rank: {name: np.full(8, rank, "float32") for name in model} for rank in range(4)}
    assert plan.run(emulator, shards)[3]["g7"].tolist() == [6, 6]
    assert emulator.sent_bytes == [dict.fromkeys(range(4), 50 * 24)]
    with pytest.raises(PlanError, match="'g0' has a Partial"):
        plan.messages(0)


def test_the_order_of_the_dict_does_not_matter():
    src, dst = models.random_model(random.Random(5))
    first, second = (plan_model(dict(order(src.items())), src, dst) for order in (list, reversed))
    assert first.total_bytes
    assert all(list(first.messages(r)) == list(second.messages(r)) for r in first.ranks)


@pytest.mark.parametrize(("order", "dst"), [("C", "S(0)"), ("C", "S(1)"), ("F", "R")])
def test_large_pieces_in_any_memory_order_and_into_out(order, dst):
    whole = np.arange(512 * 512, dtype="float32").reshape(512, 512)
    model = {"a": whole, "b": -whole, "c": whole[:4, :4]}
    plan = plan_of(model, "x=2 S(0)", f"y=2@1-2 {dst}", max_scratch="600KiB")
    shards = {
        rank: {name: np.array(np.split(a, 2)[rank], order=order) for name, a in model.items()}
        for rank in (0, 1)
    }
    out = {
        rank: {
            name: np.zeros(cost.dst.local_shape(rank), "float32", order)
            for name, cost in plan.tensors.items()
        }
        for rank in (1, 2)
    }
    plan.run(Emulator(), shards, out=out)
    for name, cost in plan.tensors.items():
        oracle.check(cost.dst, {rank: out[rank][name] for rank in out}, model[name])


def test_a_rank_stays_within_its_scratch():
    model = {f"w{i}": ((512, 512), "float32") for i in range(8)}
    plan = plan_of(model, "x=2 S(0)", "x=2 S(1)", max_scratch="256KiB")
    shards = {r: {name: np.ones((256, 512), "float32") for name in model} for r in (0, 1)}
    out = plan.run(Emulator(), shards)
    tracemalloc.start()
    plan.run(Emulator(), shards, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    in_flight = 2**18
    assert peak < sum(plan.scratch_bytes.values()) + in_flight + 2**16 < 2**20


ROW = np.zeros((1, 2), "float32")


@pytest.mark.parametrize(
    ("shards", "out", "reason"),
    [
        ({0: {"w": ROW}}, None, "tensor 'w': rank 1 has no shard"),
        ({0: {"w": ROW}, 1: {"w": ROW.T}}, None, r"'w': rank 1's shard is float32\[2, 1\]"),
        ({0: {"w": ROW, "v": ROW}, 1: {"w": ROW}}, None, "'v', which is not in the plan"),
        ({"w": ROW}, None, "'w' is not one of the plan's ranks"),
        ({0: {"w": ROW}, 1: {"w": ROW}}, {0: {"w": ROW.T}}, "out overlaps its input"),
        ({0: {"w": ROW}, 1: {"w": ROW}}, {}, "rank 0 has no out"),
    ],
)
def test_wrong_arrays_are_refused(shards, out, reason):
    with pytest.raises(PlanError, match=reason):
        plan_of({"w": ((2, 2), "f32")}, "x=2 S(0)", "x=2 S(1)").run(Emulator(), shards, out=out)


@pytest.mark.parametrize(
    ("shape", "mesh", "options", "reason"),
    [
        ((8, 8), "x=4", {"max_scratch": 8}, "needs at least 24"),
        ((2**14, 2**14), "x=16384", {}, "pairs of a piece and a receiver, past the limit"),
        ((8, 8), "x=1000000", {}, "ranks is past the limit"),
        ((2**28, 2**28), "x=8", {}, "must multiply to less than"),
        ((8, 8), "x=4", {"topology": "h100"}, "must be a Topology"),
        ((8, True), "x=4", {}, "tensor 'w': the length of a dim"),
    ],
)
def test_bad_requests_are_refused(shape, mesh, options, reason):
    with pytest.raises(PlanError, match=reason):
        plan_of({"w": (shape, "float32")}, f"{mesh} S(0)", f"{mesh} S(1)", **options)


def test_the_floor_of_a_reduction_counts_every_addend():
    plan = plan_of({"g": ((64,), "float32")}, "x=4 P(sum)", "x=4 R")
    assert plan.floor_bytes == plan.busiest_bytes == math.ceil(256 * 6 / 4)
