"""What the ranks of a target need, checked against what a source offers."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from placements.regions import Shape
from planner.errors import PlanError, within
from planner.model.live.held import Held, Shards, Side, as_placed, names_in, twins_in
from planner.model.live.naming import Naming
from planner.model.live.sides import (
    describes_wholes,
    refuse_addends,
    rules_advice,
    shard_specs,
    split_off_plain,
    whole_specs,
)
from planner.model.logical import Model
from planner.model.names import HEAD, is_training_state
from planner.model.pieces import Piece, StoredArray
from planner.model.plans.ends import nearest
from planner.model.rules.rules import Rules
from planner.model.stored.both_ways import StoredModel, stored_model


class Target:
    """Matches a target's tensors with the logical ones of a `source`.

    `side` may be a single rank, which then needs to know nothing of the others. `what` and
    `source_name` are for errors.
    """

    def __init__(
        self,
        side: Side,
        rules: Rules | None,
        naming: Naming,
        source: Model,
        what: str,
        source_name: str = "the source",
    ) -> None:
        self._source, self._source_name, self._what = source, source_name, what
        self._side, self._rules, self._twins = side, rules, twins_in(side)
        self._own, self._plain = split_off_plain(side, rules)
        has_forms = rules is not None and rules.has_forms
        names_wholes = has_forms and describes_wholes(rules, side)
        specs = {} if names_wholes else whole_specs(self._own, what)
        # Plain shards with no stored forms go by transformers' names too.
        shards = {} if has_forms else shard_specs(self._plain)
        self._named = naming.read(specs | shards, f"the {what}", are_shards=bool(shards))
        self.stored = None if rules is None else self._by_rules(rules, specs, shards)
        self._wholes: Mapping[str, StoredArray] | None = None
        if self.stored is not None and rules is not None and names_wholes:
            self._wholes = self.stored.arrays(rules.mesh.rank_ids[0])
        self._shards = Shards(self._pieces_in)
        # The logical names of the tensors that share their memory with another.
        self.twins = {
            self._named.renamed.get(it, it) for pair in self._twins.items() for it in pair
        }

    def _pieces_in(self, name: str, shape: Shape) -> Sequence[Piece]:
        if self._wholes is not None and name in self._wholes:
            return self._wholes[name].pieces
        return self._named.pieces_in(name, shape)

    def _by_rules(self, rules: Rules, own: Collection[str], shards: Collection[str]) -> StoredModel:
        """Return how the rules store the source, without what the target holds as DTensors.

        `own` names those DTensors. `shards` names the plain tensors that go by transformers' names.
        If one is a stack of experts, the rules get that stack in place of the matrices in it.
        """
        source, named = self._source, self._named
        specs = {**{name: source.tensors[to] for name, to in source.ties.items()}, **source.tensors}
        is_needed = self._plain or describes_wholes(rules, self._side)
        if self._plain:
            for name in own:
                if any(name in self._own[rank] for rank in self._own if rank in rules.mesh):
                    for piece in named.pieces_in(name, ()):
                        specs.pop(piece.tensor, None)
        # Rules that know nothing of a tie would want the head too, even where it is only an alias.
        held = {named.renamed.get(name, name): name for name in names_in(self._side)}
        for name, origin in source.ties.items():
            if origin in held and (name not in held or held[name] in self._twins):
                specs.pop(name, None)
        specs = {n: it for n, it in specs.items() if n in held or not is_training_state(n)}
        for name in shards:  # the rules are to lay out the arrays that the ranks really have
            tensors = {piece.tensor for piece in named.pieces_in(name, ())}
            if tensors != {name} and tensors <= specs.keys():
                shape, dtype = specs[min(tensors)]
                specs[name] = named.whole_shapes.get(name, shape), dtype
        for name in shards:
            for piece in named.pieces_in(name, ()):
                if piece.tensor not in shards:
                    specs.pop(piece.tensor, None)
        with within("dst_rules" if self._what == "target" else "rules"):
            # DTensors describe themselves, and the rules then only say what to drop.
            names = names_in(self._side)
            stored = stored_model(
                specs if is_needed else {}, rules, names=names, allow_partial=True
            )
        refuse_addends(stored)
        return stored

    def ignores(self, name: str) -> bool:
        """Tell whether the rules drop an array or a logical tensor."""
        return self.stored is not None and self.stored.ignores(name)

    def arrays(self, rank: int) -> Iterator[tuple[StoredArray, str]]:
        """Yield the arrays to fill on a rank, each with how it is cut. Each keeps its own dtype."""
        for name, held in self._own.get(rank, {}).items():
            is_wanted = not self.ignores(name) and not self._is_alias(rank, name)
            if is_wanted and self._is_filled(rank, name, held):
                yield self._shards.of(name, held), held.cut
        if self._plain and self.stored is not None:
            for array in self._stored(rank, self.stored):
                yield array, "dst_rules"

    def _is_alias(self, rank: int, name: str) -> bool:
        """Tell whether a tensor is filled under another name, whose memory it shares."""
        tensors = self._side[rank]
        if (twin := self._twins.get(name)) is None or twin not in tensors:
            return False
        if not tensors[name].twin and 0 not in tensors[name].shape:
            return False  # only other ranks tie them
        source = self._source
        pair = [self._named.pieces_in(it, ())[0].tensor for it in (name, twin)]
        origins = {source.ties.get(it, it) for it in pair if source.origin(it)}
        if len(origins) > 1:
            raise PlanError(
                f"rank {rank}'s {name!r} and {twin!r} in the {self._what} share their memory, and "
                f"in {self._source_name} they differ; untie them, or give a config that ties them"
            )
        # A checkpoint may store the two under either name.
        return bool(source.origin(pair[1]) or not source.origin(pair[0]))

    def _is_filled(self, rank: int, name: str, held: Held) -> bool:
        """Check that the source has all of an array that describes itself, or of its twin."""
        if self._wholes is not None:
            if name not in self._wholes:
                raise self._unfilled(rank, name, self._wholes, "")
            self._check_shape(rank, name, held.whole, self._wholes[name].shape, "")
            return True
        source, advice = self._source, "" if held.cut else rules_advice(self._what)
        for tensor in {piece.tensor: None for piece in self._pieces_in(name, held.whole)}:
            if (origin := source.origin(tensor)) is None:
                if name in self._twins.values():  # its twin is filled in its place
                    return False
                raise self._unfilled(rank, tensor, source.tensors, advice)
            shape = self._named.tensors[tensor][0]
            self._check_shape(rank, tensor, shape, source.tensors[origin][0], advice)
        return True

    def _stored(self, rank: int, model: StoredModel) -> Iterator[StoredArray]:
        """Yield a rank's plain tensors, which must be just those that the rules give it."""
        held, expected = self._plain.get(rank, {}), dict(model.arrays(rank))
        assert self._rules is not None
        if held and rank not in self._rules.mesh:
            raise PlanError(
                f"rank {rank} has plain tensors in the {self._what}, and the rules are for mesh "
                f"{self._rules.mesh}; give them their ranks, as in 'vllm:tp=4@4-7'"
            )
        for name in held:
            if name in expected or self.ignores(name) or self._is_alias(rank, name):
                continue
            # A tied head with memory of its own is stored as the embedding is.
            if (like := expected.get(model.aliases.get(name, ""))) is None:
                raise self._unfilled(rank, name, expected, "")
            expected[name] = like._replace(name=name)
        for name, array in expected.items():
            if name not in held:
                close = nearest(name, held.keys() - expected.keys())
                raise PlanError(
                    f"rank {rank} lacks {name!r} in the {self._what}, which the rules give it as "
                    f"{list(array.shape)}{close}"
                )
            self._check_shape(rank, name, held[name].shape, array.shape, " under the rules")
            if name in self._twins and self._twins[name] in expected and self._is_alias(rank, name):
                continue
            if model.is_plain:
                yield self._shards.of(name, as_placed(held[name], model.layouts[name], rank, ""))
            else:
                yield array._replace(dtype=held[name].dtype)

    def _check_shape(self, rank: int, name: str, found: Shape, right: Shape, more: str) -> None:
        if found != right:
            raise PlanError(
                f"rank {rank}'s {name!r} in the {self._what} has the shape {list(found)}, and "
                f"{self._source_name} gives {list(right)}{more}"
            )

    def _unfilled(self, rank: int, name: str, known: Collection[str], advice: str) -> PlanError:
        """Word the error. The names that nothing else takes are the likeliest to be meant."""
        spare = {it for it in known if it not in self._side[rank]}
        close = nearest(name, spare) or nearest(name, known)
        if self._source.family.unknown and not name.endswith(HEAD):
            close += f". Other names for it are not known, as {self._source.family.unknown}"
        if name.endswith(HEAD):
            advice += "; if it is tied to the embedding, give the model's config"
        return PlanError(
            f"nothing in {self._source_name} fills rank {rank}'s {name!r}{close}"
            f"{advice or '; to leave it alone, drop it by rule or leave it out'}"
        )
