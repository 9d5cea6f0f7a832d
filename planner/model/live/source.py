"""What the ranks of a source have to give, as logical tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from placements.ranks import ranks_text
from planner.errors import PlanError, within
from planner.model.live.copies import tie_error
from planner.model.live.held import Contents, Held, Shape, Side, has_dtensors, twins_in
from planner.model.live.spelling import Spelling
from planner.model.live.tables import Tables
from planner.model.names import HEAD
from planner.model.pieces import StoredArray
from planner.model.plans.ends import nearest
from planner.model.rules.rules import Rules
from planner.model.stored.both_ways import StoredModel, read_stored
from planner.model.tensors import Spec

_EMBEDDINGS = ("embed_tokens.weight", "wte.weight")


class Offer(NamedTuple):
    """The logical tensors that there are, from live ranks or from a checkpoint.

    `ties` leads from a tied tensor to the one whose values it has. `specs` may have both, or lack
    the first. `called` names the source in errors.
    """

    specs: Mapping[str, Spec]
    ties: Mapping[str, str]
    called: str = "the source"

    def origin(self, name: str) -> str | None:
        """Return the tensor that has the values for a name, or None."""
        return name if name in self.specs else self.ties.get(name)


def configured_ties(names: Collection[str], config: Mapping[str, Any]) -> dict[str, str]:
    """Return {head: embedding} if the config ties them."""
    embeddings = [name for name in names if name.endswith(_EMBEDDINGS)]
    if not config.get("tie_word_embeddings") or len(embeddings) != 1:
        return {}
    return dict.fromkeys([name for name in names if name.endswith(HEAD)] or [HEAD], embeddings[0])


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
            if lacking := [r for r in held.peers if name not in side.get(r, (name,))] * (
                seen is held
            ):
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


def contents_by_rules(model: StoredModel, rank: int) -> dict[str, Contents]:
    """Return what is in each array of the one rank that holds a model whole."""
    return {
        name: Contents({it.tensor: model.specs[it.tensor][0] for it in array.pieces}, array.pieces)
        for name, array in model.arrays(rank).items()
    }


def read_source(
    side: Side, rules: Rules | None, config: Mapping[str, Any], wanted: Mapping[str, Shape | None]
) -> tuple[Tables, Offer]:
    """Return the source's arrays, and what it offers.

    `wanted` has the target's names, with their whole shapes where those are known.
    """
    tables, spelling = Tables("source"), Spelling(wanted, config)
    shapes = {name: shape for name, shape in wanted.items() if shape is not None}
    own, plain = split_off_plain(side, rules)
    contents_of = cache(spelling.contents)
    ties: dict[str, str] = {}
    by_rules: dict[str, Contents] | None = None
    wholes = whole_specs(own, "source")
    if rules is not None and (plain or describes_wholes(rules, side)):
        only = rules.mesh.rank_ids[0]
        held = {r: {n: (it.shape, it.dtype) for n, it in its.items()} for r, its in plain.items()}
        with within("src_rules"):
            model = read_stored(held or {only: wholes}, rules, shapes=shapes, allow_partial=True)
        refuse_addends(model)
        ties.update(model.aliases)
        if not plain:
            by_rules = None if model.is_plain else contents_by_rules(model, only)
        elif model.is_plain:  # these too may have the names that transformers has in memory
            own = {rank: {**own[rank], **_shards(model, rank, plain[rank])} for rank in own}
        else:
            tables.shapes.update({name: shape for name, (shape, _) in model.specs.items()})
            tables.flatten_like(model)
            for rank in model.ranks:
                for array in model.arrays(rank).values():
                    tables.add(rank, array, "src_rules")
                tables.unread += [(rank, it) for it in _heads(model, rank, plain.get(rank, {}))]
    for rank, tensors in own.items():
        for name, it in tensors.items():
            contents = contents_of(name, it.whole) if by_rules is None else by_rules.get(name)
            if contents is not None:
                tables.shapes.update(contents.shapes)
                tables.add(rank, contents.shard(name, it), it.cut)
            elif by_rules and name in ties and not it.twin:
                like = _holding(by_rules, ties[name])
                tables.unread.append((rank, like.shard(name, it)))
    tables.settle()
    for name, twin in twins_in(side).items():
        pair = [contents_of(it, wholes[it][0] if it in wholes else ()) for it in (name, twin)]
        ties.update(zip(*[it.shapes for it in pair]))
    ties = configured_ties(tables.specs, config) | ties
    ties = {name: to for name, to in ties.items() if to in tables.specs}
    return tables, Offer(tables.specs, ties)


def _heads(model: StoredModel, rank: int, plain: Mapping[str, Held]) -> Iterator[StoredArray]:
    """Yield a rank's tied heads that have memory of their own. They are stored as the embedding."""
    for name, embedding in model.aliases.items():
        if (held := plain.get(name)) is None or held.twin:
            continue
        for array in model.arrays(rank).values():
            if array.name != name and {it.tensor for it in array.pieces} == {embedding}:
                if array.shape != held.shape:
                    raise tie_error(repr(array.name), repr(name))
                yield array._replace(name=name, dtype=held.dtype)


def _holding(wholes: Mapping[str, Contents], tensor: str) -> Contents:
    return next(contents for contents in wholes.values() if tensor in contents.shapes)


def _shards(model: StoredModel, rank: int, plain: Mapping[str, Held]) -> dict[str, Held]:
    """Give plain shards the places that rules put them in, as if they were DTensors."""
    return {
        name: held._replace(whole=layout.shape, region=layout.owned(rank), cut="src_rules")
        for name, held in plain.items()
        if (layout := model.layouts.get(name)) is not None and rank in layout.mesh
    }
