"""What the ranks of a source have to give, as logical tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from planner.errors import within
from planner.model.families import ModelConfig
from planner.model.live.copies import tie_error
from planner.model.live.held import Held, Shards, Side, as_placed, twins_in
from planner.model.live.naming import Naming
from planner.model.live.sides import (
    describes_wholes,
    refuse_addends,
    shard_specs,
    split_off_plain,
    whole_specs,
)
from planner.model.live.tables import LiveModel
from planner.model.logical import Model
from planner.model.pieces import StoredArray
from planner.model.rules.rules import Rules
from planner.model.stored.both_ways import StoredModel, read_stored
from planner.model.tensors import Spec


def read_source(
    side: Side, rules: Rules | None, dst: Side, dst_rules: Rules | None, config: ModelConfig
) -> tuple[LiveModel, Model, Naming]:
    """Return the source's arrays, its model, and how it meets the target."""
    tables, ties = LiveModel("source"), {}
    own, plain = split_off_plain(side, rules)
    wanted = whole_specs(split_off_plain(dst, dst_rules)[0], "target")
    if rules is not None and (plain or describes_wholes(rules, side)):
        only, shapes = rules.mesh.rank_ids[0], {name: it[0] for name, it in wanted.items()}
        held = {r: {n: (it.shape, it.dtype) for n, it in its.items()} for r, its in plain.items()}
        held = held or {only: whole_specs(own, "source")}
        with within("src_rules"):
            stored = read_stored(held, rules, shapes=shapes, allow_partial=True)
        refuse_addends(stored)
        ties = stored.aliases
        if not stored.is_plain:
            _add_stored(tables, stored, plain, own)
            own = own if plain else {}
        elif plain:  # these too may have the names that transformers has in memory
            own = {rank: {**own[rank], **_placed(stored, rank, plain[rank])} for rank in own}
    specs = whole_specs(own, "source")
    naming = naming_of(config, specs, dst, dst_rules)
    named = naming.read(specs, "the source")
    shards = Shards(named.pieces_in)
    tables.shapes.update({name: shape for name, (shape, _) in named.tensors.items()})
    for rank, tensors in own.items():
        for name, it in tensors.items():
            tables.add(rank, shards.of(name, it), it.cut)
    tables.settle()
    model = Model(naming.family, tensors=dict(tables.specs))
    model.tie_as_family()
    twins = {named.renamed.get(a, a): named.renamed.get(b, b) for a, b in twins_in(side).items()}
    for name, origin in (ties | twins).items():
        model.tie(name, origin)
    model.ties = {name: to for name, to in model.ties.items() if to in model.tensors}
    return tables, model, naming


def naming_of(
    config: ModelConfig, src: Mapping[str, Spec], dst: Side, dst_rules: Rules | None
) -> Naming:
    """Return how a source's arrays meet those of a target that no stored forms name."""
    own, plain = split_off_plain(dst, dst_rules)
    if dst_rules is not None and dst_rules.has_forms:
        own, plain = {} if describes_wholes(dst_rules, dst) else own, {}
    shards = shard_specs(plain)
    return Naming(config, src, whole_specs(own, "target") | shards, dst_shards=bool(shards))


def _add_stored(tables: LiveModel, stored: StoredModel, plain: Side, wholes: Side) -> None:
    """Add the arrays that rules name: the `plain` ones, or else the DTensors in `wholes`."""
    tables.shapes.update({name: shape for name, (shape, _) in stored.specs.items()})
    tables.flatten_like(stored)
    if plain:
        for rank in stored.ranks:
            for array in stored.arrays(rank).values():
                tables.add(rank, array, "src_rules")
            tables.unread += [(rank, it) for it in _heads(stored, rank, plain.get(rank, {}))]
        return
    arrays = stored.arrays(stored.ranks[0])
    holding = {piece.tensor: array for array in arrays.values() for piece in array.pieces}
    shards = Shards(lambda name, _: (arrays.get(name) or holding[stored.aliases[name]]).pieces)
    for rank, tensors in wholes.items():
        for name, it in tensors.items():
            if name in arrays:
                tables.add(rank, shards.of(name, it), it.cut)
            elif name in stored.aliases and not it.twin:
                tables.unread.append((rank, shards.of(name, it)))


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


def _placed(stored: StoredModel, rank: int, plain: Mapping[str, Held]) -> dict[str, Held]:
    return {
        name: as_placed(held, layout, rank, "src_rules")
        for name, held in plain.items()
        if (layout := stored.layouts.get(name)) is not None and rank in layout.mesh
    }
