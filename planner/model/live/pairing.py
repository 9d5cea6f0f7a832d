"""Pair the tensors that the ranks of a source and of a target report, as the ends of a plan."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from planner.errors import PlanError
from planner.model.families import Config, read_config
from planner.model.live.copies import Copies, tie_error
from planner.model.live.held import Side, has_dtensors
from planner.model.live.source import read_source
from planner.model.live.tables import LiveModel
from planner.model.live.target import Target
from planner.model.logical import Model
from planner.model.names import is_training_state
from planner.model.pieces import StoredArray
from planner.model.plans.ends import Ends, nearest
from planner.model.rules.rules import Rules


class LiveEnds(Ends):
    """The ends of a plan, and the `copies` in the source that the plan takes to be equal."""

    copies: Copies


def paired(
    src: Side,
    dst: Side,
    src_rules: Rules | None,
    dst_rules: Rules | None,
    config: Config,
) -> LiveEnds:
    """Return the two ends, or raise an error that depends on nothing but the arguments."""
    for what, side in (("src", src), ("dst", dst)):
        if not any(side.values()):
            raise PlanError(f"no rank has a tensor in {what}")
    if len(src) > 1 and not (src_rules or dst_rules or has_dtensors(src) or has_dtensors(dst)):
        raise PlanError(
            "src and dst have only plain tensors, which may be shards or whole copies; say which "
            "with src_rules and dst_rules. For whole copies on four ranks, both are "
            "{'mesh': 'x=4', 'tensors': {'*': 'R'}}"
        )
    source, model, naming = read_source(src, src_rules, dst, dst_rules, read_config(config))
    target, tables = Target(dst, dst_rules, naming, model, "target"), LiveModel("target")
    if target.stored is not None:
        tables.flatten_like(target.stored)
    for rank in sorted({*dst, *(target.stored.ranks if target.stored else ())}):
        for array, cut in target.arrays(rank):
            tables.add(rank, array, cut)
            for name in {piece.tensor for piece in array.pieces} - tables.shapes.keys():
                tables.shapes[name] = model.tensors[model.origin(name) or name][0]
    copies = tables.settle()
    source.aliases.update(model.ties)
    source.aliases.update({name: model.origin(of) or of for name, of in copies.items()})
    _check_all_taken(model, tables, target)
    ends = LiveEnds(source, tables)
    origins = _origins(model, set(ends.origins.values()), target, target.twins)
    # A head that is the embedding's own memory cannot differ from it.
    held = [
        (rank, array)
        for rank in source.ranks
        for array in source.arrays(rank).values()
        if not (src[rank][array.name].twin and _is_all_tied(array, origins))
    ]
    ends.copies = Copies(held + source.unread, origins, source.shapes)
    return ends


def _origins(
    model: Model, read: set[str], target: Target, twins: Collection[str]
) -> dict[str, str]:
    """Lead from each source tensor that matters to the one that it must equal.

    A tie does not matter to a target that takes each of the two tensors by itself, or drops one.
    """
    origins = {name: name for name in read}
    for name, to in model.ties.items():
        if name not in model.tensors or target.ignores(name) or target.ignores(to):
            continue
        if name in twins or (name in read) != (to in read):
            if model.tensors[name][0] != model.tensors[to][0]:
                raise tie_error(repr(to), repr(name))
            origins[name] = origins[to] = to
    return origins


def _is_all_tied(array: StoredArray, origins: Mapping[str, str]) -> bool:
    return all(origins.get(piece.tensor) != piece.tensor for piece in array.pieces)


def _check_all_taken(model: Model, tables: LiveModel, target: Target) -> None:
    """Refuse a source tensor that goes nowhere: the target would keep its old weights there."""
    taken = {model.ties.get(name, name) for name in tables.specs}
    for name in sorted(model.tensors):
        if model.ties.get(name, name) not in taken and not (
            target.ignores(name) or is_training_state(name)
        ):
            raise PlanError(
                f"the source's {name!r} goes to no tensor of the target"
                f"{nearest(name, tables.specs)}; to skip it, drop it by rule or leave it out of src"
            )
