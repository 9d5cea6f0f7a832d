"""Which stage holds each of a model's layers, and which group of ranks each of its experts."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from placements import ProcessMesh
from planner.errors import PlanError
from planner.model.rules.experts import Experts
from planner.model.rules.patterns import numbers_apart
from planner.model.rules.stages import Stages
from planner.pipeline.chunks import check_layers

# Given "layer" or "expert", yields ranks, each with a number of those that it has at least.
LocalCounts = Callable[[str], Iterable[tuple[int, int]]]


class Dealing:
    """Deals out one model. A total that nothing states is counted.

    It is counted in the model's logical `names`, of which `in_layers` picks those that take their
    stage from their layer, or else in what ranks hold, by `local_counts`.
    """

    def __init__(
        self,
        mesh: ProcessMesh,
        stages: Stages | None,
        experts: Experts | None,
        names: Collection[str] = (),
        in_layers: Callable[[Iterable[str]], Iterable[str]] = iter,
        local_counts: LocalCounts | None = None,
    ) -> None:
        self._mesh, self._names, self._in_layers = mesh, names, in_layers
        self._stages = stages if stages and stages.count > 1 else None
        self._experts = experts if experts and experts.groups > 1 else None
        self._stated_experts = experts.stated_count if experts else lambda: None
        self._local_counts = local_counts
        self._owners: dict[str, list[int]] = {}
        self._held: dict[tuple[str, int], tuple[int, ...]] = {}

    def owners(self, word: str) -> list[int]:
        """Return the stage of each "layer" or the group of each "expert", or [] if all share it."""
        if word not in self._owners:
            self._owners[word] = self._layers() if word == "layer" else self._groups()
        return self._owners[word]

    def _layers(self) -> list[int]:
        if (stages := self._stages) is None:
            return []
        if not stages.is_known() and (total := self._counted("layer")):
            return stages.dealt_evenly(check_layers(total))
        return stages.stage_of_layer(self._in_layers(self._names))

    def _groups(self) -> list[int]:
        if (experts := self._experts) is None:
            return []
        if experts.stated_count() is None and (total := self._counted("expert")):
            return experts.dealt(total)
        return experts.group_of_expert(self._names)

    def _counted(self, word: str) -> int:
        most: dict[int, int] = {}
        for rank, count in self._local_counts(word) if self._local_counts else ():
            owner = self._owner(word, rank)
            most[owner] = max(count, most.get(owner, 0))
        return sum(most.values())

    def _owner(self, word: str, rank: int) -> int:
        if word == "layer":
            return self._mesh.coords(rank)[self._stages.axis] if self._stages else 0
        return self._experts.group_of_rank(self._mesh, rank) if self._experts else 0

    def total(self, word: str) -> int | None:
        """Return the number of layers or experts, if it is stated or they are dealt."""
        return len(self.owners(word)) or (self._stated_experts() if word == "expert" else None)

    def on_rank(self, word: str, rank: int) -> tuple[int, ...]:
        """Return a rank's layers or experts in order, or () if they are not dealt."""
        if (word, rank) not in self._held:
            own = self._owner(word, rank)
            self._held[word, rank] = tuple(n for n, it in enumerate(self.owners(word)) if it == own)
        return self._held[word, rank]

    def local_number(self, word: str, number: int, rank: int) -> int:
        """Return the place of a layer or an expert among those of a rank."""
        if not (own := self.on_rank(word, rank)):
            return number
        if number not in own:
            raise PlanError(f"rank {rank} has a tensor of {word} {number}, but not that {word}")
        return own.index(number)

    def likeness(self, name: str) -> tuple[str, int | None, int | None]:
        """Return what a name says of where its tensor goes: its kind, its layer and its group."""
        layer = self._stages.layer_of(name) if self._stages else None
        return numbers_apart(name)[0], layer, self.group_of(name)

    def group_of(self, name: str) -> int | None:
        """Return the group of ranks that holds a tensor, or None if all of its stage do."""
        if self._experts is None or (expert := self._experts.expert_of(name)) is None:
            return None
        if expert >= len(groups := self.owners("expert")):
            raise PlanError(f"there are {len(groups)} experts, and so no {name!r}")
        return groups[expert]
