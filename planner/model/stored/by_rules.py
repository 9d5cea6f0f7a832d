"""Work out, and check, how each array of a model is made under rules with stored forms."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from placements import Layout, ProcessMesh
from placements.errors import brief
from planner.errors import PlanError, within
from planner.model.names import HEAD
from planner.model.pieces import StoredArray
from planner.model.rules.forms import FlatForm, Slot
from planner.model.rules.rope import ROTATED
from planner.model.rules.rules import Rules
from planner.model.rules.scales import block_of, configured_block, weight_of
from planner.model.stored.flat import FlatBuffer
from planner.model.stored.fusing import Part, check_parts, check_ratio, check_scales, fused_shape
from planner.model.stored.model import Place, Recipe, StoredModel, assembled
from planner.model.tensors import Spec

Parts = tuple[Part, ...]


class FormedModel(StoredModel):
    """A model under rules that rename, fuse, stack, pad, cast or drop something."""

    def __init__(
        self, specs: Mapping[str, Spec], rules: Rules, names: Collection[str], allow_partial: bool
    ) -> None:
        self._rules, self._forms, self._held = rules, rules.forms, frozenset(names)
        kept = {name: spec for name, spec in specs.items() if not self._forms.drops(name)}
        self._embedding = rules.tied_embedding(kept) if self._forms.is_given else None
        source = self._untie(kept)
        layouts = rules.layouts_of_specs(kept, allow_partial=allow_partial)
        super().__init__(kept, layouts)
        self.is_plain = False
        self._dealing = rules.dealing(kept)
        self._weights = {name: weight for name in kept if (weight := weight_of(name, kept))}
        self._recipes: dict[ProcessMesh, list[tuple[int, Recipe]]] = {}
        self._known: dict[object, tuple[Parts, np.dtype[Any]]] = {}
        with within(rules.name):
            self._buffers = self._flat_buffers()
            flat = {name for buffer in self._buffers for name in buffer.tensors}
            self._add_recipes({name: None for name in kept if name not in flat})
        for buffer in self._buffers:
            layouts.update(buffer.layouts())
        self._source = source
        if self._embedding is not None:
            self._name_aliases(self._embedding, source or self._embedding)

    def ignores(self, name: str) -> bool:
        return self._forms.drops(name)

    def bytes_by_rank(self) -> Mapping[int, int]:
        """Count equal arrays once for each rank, as naming them all is slow in a large model."""
        if self._buffers or self.repadded:
            return super().bytes_by_rank()
        found = dict.fromkeys(self.ranks, 0)
        for mesh, recipes in self._recipes.items():
            alike: dict[int, list[Recipe]] = {}
            for _, recipe in recipes:
                alike.setdefault(id(recipe.parts), []).append(recipe)
            for group in alike.values():
                slot, parts, dtype, _ = group[0]
                each = dtype.itemsize * sum(len(recipe.tensors) for recipe in group)
                for rank in mesh.rank_ids:
                    found[rank] += each * math.prod(
                        fused_shape(parts, slot.dim if slot else 0, rank)
                    )
        return found

    def _untie(self, specs: dict[str, Spec]) -> str | None:
        """Take a tied head out of `specs`. Return its name if it stands in for the embedding."""
        if self._embedding is None or HEAD not in specs:
            return None
        head = specs.pop(HEAD)
        if self._embedding not in specs:
            specs[self._embedding] = head
            return HEAD
        if head[0] != specs[self._embedding][0]:
            raise PlanError(
                f"{HEAD!r} is tied to {self._embedding!r}, and their shapes differ; if it is a "
                "tensor of its own, add tied=0 after the name of the rules"
            )
        return None

    def _name_aliases(self, embedding: str, source: str) -> None:
        """Note the other names of a tied embedding. `source` is the name that the model has."""
        if source != embedding:
            self.specs = {source if k == embedding else k: v for k, v in self.specs.items()}
            self.layouts = {source if k == embedding else k: v for k, v in self.layouts.items()}
        else:
            self.aliases[HEAD] = source
        # A system that copies a tied embedding has no alias: any other such array is a real head.
        if self._head is not None and not self._head.form.copy:
            self.aliases[self._head.stored_name(self._head.form.name, {})] = source

    @cached_property
    def _head(self) -> Slot | None:
        """The array that the output head would be, if it has a name of its own."""
        taken = self._forms.form_of(HEAD)
        return next(iter(self._forms.slots([HEAD]))) if taken and len(taken[0].parts) == 1 else None

    @cached_property
    def _copying_ranks(self) -> Collection[int]:
        """The ranks that keep a tied embedding under the name of the head."""
        stages = self._rules.pipeline_stages
        if stages is None or not stages.last or self._head is None or not self._head.form.copy:
            return ()
        return frozenset(self._rules.mesh.get_mesh_with_dim(stages.axis, stages.last).rank_ids)

    def _dtype(self, names: Sequence[str]) -> np.dtype[Any]:
        """Return the one type that these tensors are stored in. Scales are never cast."""
        found = {
            self.specs[name][1]
            if name in self._weights
            else self._forms.cast_of(name, self.specs[name][1]): name
            for name in names
        }
        if len(found) > 1:
            both = " and ".join(f"{name!r} is {dtype}" for dtype, name in list(found.items())[:2])
            raise PlanError(f"one array has one type, but {both}")
        return next(iter(found))

    def _flat_buffers(self) -> list[FlatBuffer]:
        listed = {name: at for at, name in enumerate(self._forms.shapes)}
        members: dict[tuple[FlatForm, ProcessMesh], list[str]] = {}
        if self._forms.flat:
            for name in self.specs:
                if form := self._forms.flat_of(name):
                    members.setdefault((form, self.layouts[name].mesh), []).append(name)
        found = []
        for (form, _), names in members.items():
            names.sort(key=lambda it: (form.patterns.find(it), listed.get(it, len(listed))))
            with within(f"[stored] {brief(form.name)}"):
                if rotated := next(filter(self._forms.rope.heads_of, names), None):
                    raise PlanError(f"a flat buffer cannot hold {rotated!r}, which [rope] reorders")
                tensors = {name: self.layouts[name] for name in names}
                found.append(FlatBuffer(form, tensors, self._dtype(names)))
        for name, shape in self._forms.shapes.items():
            has = self.specs[name][0] if name in self.specs else None
            if has != shape and (has is not None or self._forms.flat_of(name)):
                says = "lacks it" if has is None else f"has {list(has)}"
                raise PlanError(f"[shapes] gives {name!r} as {list(shape)}, and the model {says}")
        return found

    def _add_recipes(self, names: Collection[str]) -> None:
        slots = self._forms.slots(names)
        starts = {min(places.values())[0]: slot for slot, places in slots.items()}
        formed = {name for of in slots.values() for parts in of.values() for name in parts}
        for order, name in enumerate(names):
            if (slot := starts.get(name)) is None:
                if name in formed:
                    continue
                if self._forms.is_closed or self._weights.get(name) in formed:
                    raise PlanError(f"no entry of [stored] says where {name!r} goes; add one")
            try:
                self._add(order, slot, slots[slot] if slot else {(): (name,)})
            except ValueError:
                entry = f"[stored] {brief(slot.form.name.text)}, for " if slot else ""
                with within(f"{entry}tensor {brief(name)}"):
                    raise

    def _add(self, order: int, slot: Slot | None, tensors: dict[Place, tuple[str, ...]]) -> None:
        """Add an array's recipe for each mesh that holds some of its stack."""
        if slot is not None and slot.form.stacked:
            self._check_stack(slot, tensors)
        first = next(iter(tensors.values()))
        for name in first:
            if slot is not None and name.endswith(ROTATED):
                stored_name = slot.stored_name(slot.form.name, dict(slot.numbers))
                self._forms.rope.check_renaming(stored_name, name)
        on_mesh: dict[ProcessMesh, Recipe] = {}
        for place, names in tensors.items():
            parts, dtype = self._parts(slot, names)
            if (recipe := on_mesh.get(mesh := parts[0].layout.mesh)) is None:
                on_mesh[mesh] = recipe = Recipe(slot, parts, dtype, {})
                self._recipes.setdefault(mesh, []).append((order, recipe))
            if names is not first and (
                (parts is not recipe.parts and (parts, dtype) != (recipe.parts, recipe.dtype))
                or (
                    not recipe.tensors
                    and any(self.specs[a] != self.specs[b] for a, b in zip(names, first))
                )
            ):
                raise PlanError(
                    f"{names[0]!r} and {first[0]!r} differ in shape, type or cut, so cannot stack"
                )
            recipe.tensors[place] = names

    def _parts(self, slot: Slot | None, names: Sequence[str]) -> tuple[Parts, np.dtype[Any]]:
        """Return the checked parts of one fused array, and its type. Equal layers share them."""
        layouts = [self.layouts[name] for name in names]
        key: tuple[object, ...] = (slot and (slot.form, slot.kind), *map(id, layouts))
        if weight := self._weights.get(names[0]):
            key += tuple([id(self.layouts[self._weights.get(name, weight)]) for name in names])
        if self._forms.casts:
            key += tuple([self._forms.cast_of(name, it.dtype) for name, it in zip(names, layouts)])
        if self._forms.rope.interleaved:
            key += tuple([(self._forms.rope.heads_of(it), it.rpartition(".")[2]) for it in names])
        if key not in self._known:
            self._check(slot, names, layouts)
            parts = tuple(
                Part(layout, self._padded_rows(name), self._head_rows(name))
                for name, layout in zip(names, layouts)
            )
            self._known[key] = parts, self._dtype(names)
        return self._known[key]

    def _check_stack(self, slot: Slot, tensors: Mapping[Place, object]) -> None:
        """Refuse a stack with a gap, which would pass for zero weights."""
        words, totals = slot.form.stacked, []
        for word, numbers in zip(words, zip(*tensors)):
            totals.append(self._dealing.total(word) or max(numbers) + 1)
            if max(numbers) >= totals[-1]:
                raise PlanError(f"there are {totals[-1]} {word}s, and it has {word} {max(numbers)}")
        if len(tensors) < math.prod(totals):
            places = itertools.product(*[range(min(n, len(tensors) + 1)) for n in totals])
            gap = next(place for place in places if place not in tensors)
            name = slot.logical_names(dict([*slot.numbers, *zip(words, gap)]))[0]
            way_out = ""
            if "layer" in words and "numbered_layers" in self._rules.named_sizes.names:
                way_out = "; layers that differ are not stacked, so add numbered_layers=1"
            raise PlanError(f"the stack also needs {name!r}, which the model lacks{way_out}")

    def _check(self, slot: Slot | None, names: Sequence[str], layouts: Sequence[Layout]) -> None:
        groups, is_scale = slot.groups if slot else None, names[0] in self._weights
        if slot is not None and all(name in self._weights for name in names):
            weights = [self.layouts[self._weights[name]] for name in names]
            kind = names[0].rpartition(".")[2]
            check_scales(kind, layouts, weights, slot.dim, groups, self._block)
        if slot is not None:
            check_parts(layouts, slot.dim, groups)
            check_ratio(slot, layouts)
            if slot.form.stacks_parts and any(it != layouts[0] for it in layouts):
                raise PlanError("parts that are stacked on a new dim need one shape and one layout")
        if not self._forms.even or is_scale or groups:  # `cut_in_groups` checks grouped arrays
            return
        for name, layout in zip(names, layouts):
            uneven = [
                dim
                for dim in layout.dim_splits
                if dim.blocks > 1 and dim.largest * dim.blocks > dim.length
            ]
            if uneven and self._padded_rows(name) is None:
                raise PlanError(
                    f"{uneven[0].blocks} ranks would hold {brief(uneven[0].lengths().tolist())} of "
                    f"a length of {uneven[0].length}, and this system cuts only into equal shards"
                )

    @cached_property
    def _block(self) -> tuple[int, ...] | None:
        return configured_block(self._rules.named_sizes.config)

    def _padded_rows(self, name: str) -> int | None:
        """Return the rows on each rank of a tensor that is padded. Its scales are padded too."""
        owner = self._weights.get(name, name)
        if (padding := self._rules.padding_of(owner)) is None:
            return None
        rows = self.layouts[owner].dim_splits[0]
        share, shape = padding.share(rows.length, rows.blocks), self.specs[name][0]
        if owner == name:
            padding.check_length(rows.length)
            return share
        block = block_of(name.rpartition(".")[2], self.specs[owner][0], shape, self._block)
        return -(-share // block[0]) if block and shape and shape[0] > 1 else None

    def _head_rows(self, name: str) -> int:
        """Return the rows in each head of a tensor that [rope] reorders, or 0."""
        owner = self._weights.get(name, name)
        head_rows = self._forms.rope.head_rows(owner, self.layouts[owner])
        if not head_rows or owner == name:
            return head_rows
        if math.prod(scales := self.specs[name][0]) == 1:
            return 0
        # A row's own scale moves with it. Those of blocks stay, if no row leaves its block.
        block = block_of(name.rpartition(".")[2], self.specs[owner][0], scales, self._block)
        if block is None or (block[0] > 1 and block[0] % head_rows):
            raise PlanError(f"[rope] would part the rows of heads of {head_rows} from these scales")
        return head_rows if block[0] == 1 else 0

    def _arrays(self, rank: int, with_pieces: bool) -> Iterator[StoredArray]:
        mine = [it for mesh, recipes in self._recipes.items() if rank in mesh for it in recipes]
        for _, recipe in sorted(mine, key=lambda pair: pair[0]):
            slot, first = recipe.slot, next(iter(recipe.tensors.values()))[0]
            stack = []
            for numbers in zip(*recipe.tensors):
                stack.append({number: at for at, number in enumerate(sorted(set(numbers)))})
            if first == self._embedding:
                slot = self._head if rank in self._copying_ranks else slot
                recipe = recipe._replace(tensors={(): (self._source or first,)})
            yield assembled(self._name(slot, first, rank), recipe, rank, stack, with_pieces)
        yield from (buffer.array(rank) for buffer in self._buffers if rank in buffer.mesh)

    def _name(self, slot: Slot | None, tensor: str, rank: int) -> str:
        """Return an array's name, in the spelling that the ranks hold or else in the first."""
        names = [tensor]
        if slot is not None:
            form, local = slot.form, self._dealing.local_number
            numbers = {w: local(w, n, rank) if w in form.name.local else n for w, n in slot.numbers}
            names = [slot.stored_name(spelling, numbers) for spelling in form.spellings]
        if (stages := self._rules.pipeline_stages) is not None and stages.has_prefix:
            prefixes = stages.prefixes(self._dealing.chunk_of(stages.layer_of(tensor), rank))
            names = [prefix + name for prefix in prefixes for name in names]
        return next((name for name in names if name in self._held), names[0])
