"""A backend is one file: here, ranks are threads and messages pass through queues."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import pytest

from placements import parse_layout
from planner import PlanError, plan_reshard
from planner.backends.numpy_arrays import ARRAYS
from planner.backends.running import Backend
from planner.backends.verdict import Report, verdict
from planner.model import plan_model
from planner.program.instructions import Style
from tests.support import oracle


class QueueChannel:
    style = Style()

    def __init__(self, queues, rank, subject):
        self.queues, self.rank, self.subject = queues, rank, subject

    def agree(self, complaint, option, wish):
        digest, text, ranks = self.subject
        for peer in ranks:
            self.queues[self.rank, peer].put((Report(digest.hex() + option, text, complaint), wish))
        told = [self.queues[peer, self.rank].get(timeout=60) for peer in ranks]
        reports, wishes = zip(*told)
        if len(set(reports)) > 1 or complaint:
            raise PlanError(verdict(dict(zip(ranks, reports))))
        return all(wishes)

    def move(self, sends, receives, *, exactly=False):
        for peer, data in sends:
            self.queues[self.rank, peer].put(data.copy())
        for peer, place in receives:
            place[...] = self.queues[peer, self.rank].get(timeout=60)

    def abandon(self):
        pass


class QueueTransport:
    arrays, on_host, size = ARRAYS, True, 4

    def __init__(self, queues, rank):
        self.queues, self.rank = queues, rank

    def channel(self, subject):
        return QueueChannel(self.queues, self.rank, subject)

    def check_open(self):
        pass


def on_all_ranks(work):
    queues = defaultdict(SimpleQueue, {(a, b): SimpleQueue() for a in range(4) for b in range(4)})
    with ThreadPoolExecutor(4) as pool:
        return [pool.submit(work, Backend(QueueTransport(queues, rank), ())) for rank in range(4)]


SRC, DST = (parse_layout(text, mesh="2x2", shape=(7, 5)) for text in ("S0,P", "R,S1"))


def test_it_runs_plans_and_model_plans():
    expected, shards = oracle.make(SRC)
    plan, model = plan_reshard(SRC, DST), plan_model({"w": SRC}, {"w": SRC}, {"w": DST})
    for work in (
        lambda backend: backend.prepare(plan)(shards[backend.rank]),
        lambda backend: model.run(backend, {"w": shards[backend.rank]})["w"],
    ):
        oracle.check(DST, dict(enumerate(done.result() for done in on_all_ranks(work))), expected)


def test_one_ranks_wrong_array_raises_on_all():
    plan, (_, shards) = plan_reshard(SRC, DST), oracle.make(SRC)
    shards[2] = np.zeros(3)
    for done in on_all_ranks(lambda backend: backend.run(plan, shards[backend.rank])):
        with pytest.raises(PlanError, match="rank 2's shard is float64"):
            done.result()
