"""A new kind of step is a Routing and one row of the table. Nothing else needs to know of it."""

import numpy as np
import pytest

from placements import Layout, ProcessMesh, Replicate, Shard
from planner import Link, Plan, PlanError, Step, Topology
from planner.backends import Emulator
from planner.steps.inference import Action
from planner.steps.kinds import KINDS, Kind
from planner.steps.routing import Load, Message, Routing


class Broadcast(Routing):
    """The one rank of the old mesh sends each rank of the new mesh its shard."""

    def __init__(self, before, after, tiers, action):
        super().__init__(before, after, tiers)
        [self.root] = before.mesh.rank_ids

    def incoming(self, rank):
        return [Message(self.root, rank, 0, int(self.new.size[self.after.mesh.position_of(rank)]))]

    def outgoing(self, rank):
        return [self.incoming(peer)[0] for peer in self.after.mesh.rank_ids if peer != rank]

    def loads(self):
        received = self.new.size * (self.new.ranks != self.root)
        return [Load(received.sum(keepdims=True), received)]

    def peers(self):
        return self.after.mesh.size - 1


@pytest.fixture(autouse=True)
def one_more_row(monkeypatch):
    def from_one_rank(before, after):
        return Action() if before.mesh.size == 1 and not after.partial_axes else None

    row = Kind("broadcast", "free", otherwise=from_one_rank, routing=Broadcast)
    monkeypatch.setitem(KINDS, row.name, row)


SRC = Layout(ProcessMesh([0]), [Replicate()], shape=(6, 4))
DST = Layout(ProcessMesh([[0, 1], [2, 3]]), [Shard(0), Replicate()], shape=(6, 4))


def test_a_plan_of_a_new_kind_is_stored_priced_printed_and_run():
    topology = Topology([Link(latency_s=1, bytes_per_s=144)])
    made = Plan(SRC, DST, (Step("broadcast", SRC, DST),), topology=topology)
    plan = Plan.from_json(made.to_json())
    tensor = np.arange(24, dtype="float32").reshape(6, 4)
    emulator = Emulator()
    shards = emulator.run(plan, {0: tensor})
    for rank, expected in enumerate([tensor[:3], tensor[:3], tensor[3:], tensor[3:]]):
        np.testing.assert_array_equal(shards[rank], expected)
    assert plan.traffic_bytes == emulator.traffic_bytes == 3 * 48
    assert plan.estimated_seconds == pytest.approx(2)
    assert "broadcast" in str(plan) and "broadcast" in plan._repr_html_()


def test_the_row_says_when_a_step_of_a_new_kind_is_valid():
    with pytest.raises(PlanError, match="no broadcast step turns"):
        Emulator().run(Plan(DST, SRC, (Step("broadcast", DST, SRC),)), {})
