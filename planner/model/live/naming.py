"""Read the names of a source and of a target as those of one model, so that the two can meet."""

from __future__ import annotations

from collections.abc import Mapping

from planner.errors import PlanError
from planner.model.families import Config, families_of
from planner.model.families.family import Family
from planner.model.logical import Model, logical, prefixes_of, read_as
from planner.model.tensors import Spec


class Naming:
    """The family that both sides are read as, and the arrays that need not be taken apart.

    `src` and `dst` have the arrays that go by transformers' names, and not those that rules name.
    With `dst_shards`, the shapes in `dst` are those of shards.
    """

    def __init__(
        self,
        config: Config,
        src: Mapping[str, Spec],
        dst: Mapping[str, Spec],
        *,
        dst_shards: bool = False,
    ) -> None:
        self.family = logical(dst or src, config).family
        prefixes = [prefixes_of(side, self.family) for side in (src, dst)]
        if self.family.unknown:
            self.family = next(families_of(config, {**src, **dst}))
        elif any(len(found) > 1 for found in prefixes):  # an actor must not meet a critic
            self.family, prefixes = Family({}, "there are several models"), [[""], [""]]
        old, new = (
            {name.removeprefix(found[0]): spec[0] for name, spec in side.items()}
            for side, found in zip((src, dst), prefixes)
        )
        # Where both sides have a stack alike, it moves as one tensor.
        shared = old.keys() & new.keys()
        if dst_shards:  # a shard does not show its whole shape, so the family's is taken
            for name in shared:
                form = self.family.in_memory(name, old[name])
                new[name] = form.shape if form else old[name]
        is_alike = all(old[name] == new[name] for name in shared)
        self._as_they_are = shared if is_alike else set()

    def read(self, specs: Mapping[str, Spec], what: str, *, are_shards: bool = False) -> Model:
        """Return one side's tensors. What is not the model's keeps its own name."""
        model = read_as(specs, self.family, as_they_are=self._as_they_are, are_shards=are_shards)
        for held in model.aside:
            model.keep(held, specs[held], held)
        if model.obstacles:
            raise PlanError(f"in {what}, {model.obstacles[0]}")
        return model
