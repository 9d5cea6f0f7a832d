"""Which stage holds each of a model's layers, and which group of ranks each of its experts."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable

from placements import ProcessMesh
from planner.errors import PlanError
from planner.model.rules.experts import Experts
from planner.model.rules.patterns import numbers_apart
from planner.model.rules.stages import Stages
from planner.pipeline.chunks import check_layers

# Given "layer" or "expert", yields a rank, a chunk, and a number of those that it has at least.
LocalCounts = Callable[[str], Iterable[tuple[int, int, int]]]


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
        self._experts = experts if experts and experts.are_apart else None
        self._stated_experts = experts.stated_count if experts else lambda: None
        self._local_counts = local_counts
        self._owners: dict[str, list[int]] = {}
        self._held: dict[tuple[str, int], list[tuple[int, ...]]] = {}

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
        """Add up the layers of all stages and chunks, or the experts of all groups, as held."""
        if self._local_counts is None:
            return 0
        most: dict[tuple[int, int], int] = {}
        for rank, chunk, count in self._local_counts(word):
            key = self._owner(word, rank), chunk if word == "layer" else 0
            most[key] = max(count, most.get(key, 0))
        return sum(most.values())

    def _owner(self, word: str, rank: int) -> int:
        if word == "layer":
            return self._mesh.coords(rank)[self._stages.axis] if self._stages else 0
        return self._experts.group_of_rank(self._mesh, rank) if self._experts else 0

    def total(self, word: str) -> int | None:
        """Return the number of layers or experts, if it is stated or they are dealt."""
        return len(self.owners(word)) or (self._stated_experts() if word == "expert" else None)

    def _by_chunk(self, word: str, rank: int) -> list[tuple[int, ...]]:
        """Return a rank's layers in each of its named chunks, or else all it has in one tuple."""
        if (word, rank) not in self._held:
            own = self._owner(word, rank)
            numbers = [n for n, it in enumerate(self.owners(word)) if it == own]
            chunks = [tuple(numbers)]
            if word == "layer" and self._stages and self._stages.named_chunks > 1:
                # Other stages' layers lie between two chunks: 0 1 4 5 are (0, 1) and (4, 5).
                runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
                chunks = [tuple([layer for _, layer in run]) for _, run in runs]
                if len(chunks) != self._stages.named_chunks:
                    raise PlanError("with a prefix in [stages], every chunk needs a layer")
            self._held[word, rank] = chunks
        return self._held[word, rank]

    def on_rank(self, word: str, rank: int, chunk: int) -> tuple[int, ...]:
        """Return a rank's experts or one chunk's layers, in order. If not dealt, they are ()."""
        return self._by_chunk(word, rank)[chunk if word == "layer" else 0]

    def local_number(self, word: str, number: int, rank: int) -> int:
        """Return the place of a layer or an expert among those of a rank, or of its chunk."""
        if not self.owners(word):
            return number
        for own in self._by_chunk(word, rank):
            if number in own:
                return own.index(number)
        raise PlanError(f"rank {rank} has a tensor of {word} {number}, but not that {word}")

    def chunk_of(self, layer: int | None, rank: int) -> int:
        """Return the named chunk that has a layer. With None, it is the one at the model's end."""
        if self._stages is None or self._stages.named_chunks == 1:
            return 0
        if layer is None:
            return self._stages.named_chunks - 1 if self._owner("layer", rank) else 0
        return next((n for n, own in enumerate(self._by_chunk("layer", rank)) if layer in own), 0)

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
