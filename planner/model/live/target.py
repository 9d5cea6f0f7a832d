"""What the ranks of a target need, checked against what a source offers."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import Any

from planner.errors import PlanError, within
from planner.model.live.held import Contents, Held, Shape, Side, names_in, twins_in
from planner.model.live.source import (
    Offer,
    contents_by_rules,
    describes_wholes,
    refuse_addends,
    rules_advice,
    split_off_plain,
)
from planner.model.live.spelling import Spelling
from planner.model.names import HEAD
from planner.model.pieces import StoredArray
from planner.model.plans.ends import nearest
from planner.model.rules.rules import Rules
from planner.model.stored.both_ways import StoredModel, stored_model


class Target:
    """Matches a target's tensors with logical ones. `what` is its name in errors.

    `side` may be a single rank, which then needs to know nothing of the others.
    """

    def __init__(
        self, side: Side, rules: Rules | None, config: Mapping[str, Any], offer: Offer, what: str
    ) -> None:
        self._offer, self._what, self._rules, self._twins = offer, what, rules, twins_in(side)
        self._side, self._names = side, names_in(side)
        self._own, self._plain = split_off_plain(side, rules)
        self._contents_of = cache(Spelling({*offer.specs, *offer.ties}, config).contents)
        self.model = None if rules is None else self._by_rules(rules)
        self._wholes: dict[str, Contents] | None = None
        if self.model and rules and describes_wholes(rules, side) and not self.model.is_plain:
            self._wholes = contents_by_rules(self.model, only := rules.mesh.rank_ids[0])
            self._whole_arrays = self.model.arrays(only)

    def _by_rules(self, rules: Rules) -> StoredModel:
        """Return how the rules store the offer, without what the target holds as DTensors."""
        offer, ties = self._offer, self._offer.ties
        specs = {**{name: offer.specs[to] for name, to in ties.items()}, **offer.specs}
        for rank, tensors in self._own.items() if self._plain else ():
            for name, held in tensors.items() if rank in rules.mesh else ():
                for logical in self._contents_of(name, held.whole).shapes:
                    specs.pop(logical, None)
        # Rules that know nothing of a tie would want the head too, even where it is only an alias.
        for name in ties:
            is_alias = name in self._twins or name not in self._names
            if is_alias and ties[name] in self._names:
                specs.pop(name, None)
        with within("dst_rules" if self._what == "target" else "rules"):
            if not (self._plain or describes_wholes(rules, self._side)):
                specs = {}  # DTensors describe themselves, and the rules only say what to drop
            model = stored_model(specs, rules, names=self._names, allow_partial=True)
        refuse_addends(model)
        return model

    def ignores(self, name: str) -> bool:
        """Tell whether the rules drop an array or a logical tensor."""
        return self.model is not None and self.model.ignores(name)

    def arrays(self, rank: int) -> Iterator[tuple[StoredArray, str]]:
        """Yield the arrays to fill on a rank, each with how it is cut. Each keeps its own dtype."""
        for name, held in self._own.get(rank, {}).items():
            if not self.ignores(name) and not self._is_alias(rank, name):
                yield self._contents(rank, name, held).shard(name, held), held.cut
        if self._plain and self.model is not None:
            for array in self._stored(rank, self.model):
                yield array, "dst_rules"

    def _is_alias(self, rank: int, name: str) -> bool:
        """Tell whether a tensor is filled under another name, whose memory it shares."""
        tensors = self._side[rank]
        if (twin := self._twins.get(name)) is None or twin not in tensors:
            return False
        if not tensors[name].twin and 0 not in tensors[name].shape:
            return False  # only other ranks tie them
        offer = self._offer
        pair = [next(iter(self._contents_of(it, tensors[it].whole).shapes)) for it in (name, twin)]
        origins = {offer.ties.get(it, it) for it in pair if offer.origin(it)}
        if len(origins) > 1:
            raise PlanError(
                f"rank {rank}'s {name!r} and {twin!r} in the {self._what} share their memory, and "
                f"in {offer.called} they differ; untie them, or give a config that ties them"
            )
        # A checkpoint may store the two under either name.
        return bool(offer.origin(pair[1]) or not offer.origin(pair[0]))

    def _contents(self, rank: int, name: str, held: Held) -> Contents:
        """Return the logical tensors in a tensor that describes itself, if all are offered."""
        offer = self._offer
        if self._wholes is not None:
            if name not in self._wholes:
                raise self._unfilled(rank, name, self._wholes, "")
            self._check_shape(rank, name, held.whole, self._whole_arrays[name].shape, "")
            return self._wholes[name]
        contents = self._contents_of(name, held.whole)
        advice = "" if held.cut else rules_advice(self._what)
        for logical, shape in contents.shapes.items():
            if (origin := offer.origin(logical)) is None:
                if name in self._twins.values():  # its twin is filled in its place
                    return Contents({}, [])
                raise self._unfilled(rank, logical, offer.specs, advice)
            self._check_shape(rank, logical, shape, offer.specs[origin][0], advice)
        return contents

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
            yield array._replace(dtype=held[name].dtype)

    def _check_shape(self, rank: int, name: str, found: Shape, right: Shape, more: str) -> None:
        if found != right:
            raise PlanError(
                f"rank {rank}'s {name!r} in the {self._what} has the shape {list(found)}, and "
                f"{self._offer.called} gives {list(right)}{more}"
            )

    def _unfilled(self, rank: int, name: str, known: Collection[str], advice: str) -> PlanError:
        """Word the error. The names that nothing else takes are the likeliest to be meant."""
        spare = {it for it in known if it not in self._side[rank]}
        close = nearest(name, spare) or nearest(name, known)
        if name.endswith(HEAD):
            advice += "; if it is tied to the embedding, give the model's config"
        return PlanError(
            f"nothing in {self._offer.called} fills rank {rank}'s {name!r}{close}"
            f"{advice or '; to leave it alone, drop it by rule or leave it out'}"
        )
