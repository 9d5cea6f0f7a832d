"""What a rank holds where a new Partial gives it no data."""

from placements.reductions import REDUCTIONS, identity
from placements.spans import coordinate, shared_spans
from planner.steps.inference import roles
from planner.steps.step import Step


def partial_fill(step: Step, rank: int) -> tuple[bool, complex]:
    """Return whether a rank keeps its data in a to_partial step, and what it fills in.

    The fill must be the identity once the earlier Partial axes have reduced it. So along an
    earlier sum or prod, coordinate 0 holds the identity and the rest hold that axis's own.
    """
    over, op = step.action
    before = step.before
    spans = shared_spans(before.mesh, step.layout.mesh)
    assert op is not None and spans is not None
    position, size = before.mesh.position_of(rank), before.mesh.size
    keeps, fill = True, op
    for span, role in reversed(list(zip(spans, roles(before, spans)))):
        if coordinate(position, size, span):
            if span in over and role.letter == "R" and REDUCTIONS[op].accumulates:
                keeps = False
            elif span < over[0] and role.op and REDUCTIONS[role.op].accumulates:
                fill = role.op
    return keeps, identity(fill, before.dtype)
