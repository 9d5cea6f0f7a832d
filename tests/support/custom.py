"""Custom collectives for the tests, and a run of them that suits any one-rank backend."""

import pytest

from placements import parse_layout
from planner import CustomCollective, Link, PlanError, Topology, plan_reshard
from tests.support import oracle

NETWORK = Topology([Link(latency_s=1e-5, bytes_per_s=1e9)])
PAIRS = {
    "all_reduce": ("P,S0", "R,S0"),
    "all_gather": ("S0,S(1,factor=2)", "S0,R"),
    "reduce_scatter": ("S0,P", "S0,S(1,factor=3)"),
    "all_to_all": ("S0,R", "S1,P"),
}


def through_member_zero(kind, calls):
    """Any of the four, the slow way: member 0 collects every buffer and hands out the results."""

    def function(send, out, group):
        calls.append((kind, group.ranks, group.op))
        others = range(1, len(group.ranks))
        if group.index:
            group.exchange({0: send}, {0: out})
            return
        buffers = [send] + [send * 0 for _ in others]
        group.exchange({}, {index: buffers[index] for index in others})
        for member in [*others, 0]:
            parts = (
                buffers if kind in ("all_reduce", "all_gather") else [b[member] for b in buffers]
            )
            if group.op:
                out[...] = sum(parts)
            else:
                for index, part in enumerate(parts):
                    out[index] = part
            if member:
                group.exchange({member: out}, {})

    return CustomCollective(f"my_{kind}", kind, function=function, cost=lambda step: 1e-7)


def planned(kind, collectives, shape=(8, 12), **options):
    ends = (parse_layout(text, mesh="x=2,y=2", shape=shape) for text in PAIRS[kind])
    return plan_reshard(*ends, topology=NETWORK, collectives=collectives, **options)


def check_on_ranks(make_backend, gather, wrap=lambda array: array):
    """On each of 4 ranks: the functions are called, and one rank's lack of them stops all."""
    for kind in PAIRS:
        calls = []
        custom = through_member_zero(kind, calls)
        plan = planned(kind, [custom])
        expected, shards = oracle.make(plan.src)
        with make_backend([custom]) as backend:
            rank, local = backend.rank, wrap(shards[backend.rank])
            first = backend.run(plan, local)
            again = backend.prepare(plan)(local, out=first * 0)
        assert calls and (first == again).all()
        oracle.check(plan.dst, dict(enumerate(gather(first))), expected)
        calls.clear()
        with (
            make_backend([custom] * (rank != 2)) as backend,
            pytest.raises(PlanError, match=custom.name),
        ):
            backend.run(plan, local)
        assert not calls
    returns = CustomCollective(
        "lazy", "all_reduce", function=lambda s, o, g: s * 2, cost=lambda s: 0
    )
    plan = planned("all_reduce", [returns])
    with make_backend([returns]) as backend, pytest.raises(PlanError, match="into out"):
        backend.run(plan, wrap(oracle.make(plan.src)[1][backend.rank]))
    print("custom collectives ran")
