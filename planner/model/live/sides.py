"""What a source and a target both need: which of a side's tensors say how they are cut.

A DTensor knows its whole shape and its place in it. A plain tensor counts as whole, unless rules
say that it is a shard.
"""

from __future__ import annotations

from placements.ranks import ranks_text
from planner.errors import PlanError
from planner.model.live.held import Held, Side, has_dtensors
from planner.model.plans.ends import nearest
from planner.model.rules.rules import Rules
from planner.model.stored.both_ways import StoredModel
from planner.model.tensors import Spec


def describes_wholes(rules: Rules | None, side: Side) -> bool:
    """Tell whether rules only say what is in each whole DTensor, as those for one rank must."""
    return rules is not None and rules.mesh.size == 1 and has_dtensors(side)


def whole_specs(side: Side, what: str) -> dict[str, Spec]:
    """Return the whole shape and the dtype under each name, for tensors that say their own."""
    found: dict[str, tuple[int, Held]] = {}
    for rank, tensors in side.items():
        for name, held in tensors.items():
            first, seen = found.setdefault(name, (rank, held))
            if seen.whole != held.whole:
                raise PlanError(
                    f"the {what}'s {name!r} is {list(seen.whole)} on rank {first} and "
                    f"{list(held.whole)} on rank {rank}{'' if held.cut else rules_advice(what)}"
                )
            peers = held.peers if seen is held else ()  # one rank's word on them is enough
            if lacking := [peer for peer in peers if peer in side and name not in side[peer]]:
                raise PlanError(
                    f"the {what}'s {name!r} is a DTensor on a mesh with {ranks_text(lacking)}, and "
                    f"rank {lacking[0]} has no such name{nearest(name, side[lacking[0]])}"
                )
    return {name: (held.whole, held.dtype) for name, (_, held) in found.items()}


def rules_advice(what: str) -> str:
    """Return the end of an error about a plain tensor that no rules describe."""
    argument = {"source": "src_rules", "target": "dst_rules"}.get(what, "rules")
    return f"; a plain tensor counts as whole, unless {argument} say how it is stored"


def split_off_plain(side: Side, rules: Rules | None) -> tuple[Side, Side]:
    """Return the tensors that describe themselves, and the plain ones that rules describe."""
    if rules is None or describes_wholes(rules, side):
        return side, {}
    own, plain = (
        {
            rank: {n: it for n, it in held.items() if bool(it.cut) == says}
            for rank, held in side.items()
        }
        for says in (True, False)
    )
    return own, plain if any(plain.values()) else {}


def refuse_addends(model: StoredModel) -> None:
    """Refuse rules with a Partial, whose addends would pass for replicas."""
    for name, layout in model.layouts.items():
        if layout.partial_axes:
            raise PlanError(f"the rules hold {name!r} as addends, under {layout}; use plan_model")


def shard_specs(side: Side) -> dict[str, Spec]:
    """Return the shape and the dtype that some rank's own shard has under each name."""
    return {name: (it.shape, it.dtype) for held in side.values() for name, it in held.items()}
