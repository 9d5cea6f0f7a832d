"""A family that we ship, worked out from its file and a config. It needs no framework."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from placements.regions import Shape
from planner.errors import PlanError
from planner.model.families.family import Expected, Family, InMemory
from planner.model.families.files import tables
from planner.model.families.formulas import evaluate
from planner.model.names import HEAD
from planner.model.pieces import Piece, whole_piece
from planner.model.tensors import MAX_TENSORS

# What the class has beside the base model. One that is "wrapped" also has a vision tower.
Task = Literal["generation", "base", "classification", "wrapped"]


class Templates:
    """A family's file, with the sizes of one config. Names here are without any prefix."""

    def __init__(self, file: str, config: Mapping[str, Any]) -> None:
        self.tables = own = tables(file)
        self.prefix: str = own["prefix"]
        self.embedding: str = own.get("embedding", "embed_tokens.weight")
        self.head: str = own.get("head", HEAD)
        # A key that is null, such as q_lora_rank, switches its feature off.
        config = {**own["defaults"], **config}
        self.sizes = {key: 0 if value is None else value for key, value in config.items()}
        self.sizes |= {"experts": 0, "spare_layers": 0}  # unless the family has them
        for size, formula in own["sizes"].items():
            self.sizes[size] = evaluate(formula, self.sizes)
        self.layers, spare = self.sizes["layers"] or 0, self.sizes["spare_layers"] or 0
        self.spare_layers = range(self.layers, self.layers + spare if self.layers else 0)
        in_layer = len(own["tensors"]) + 3 * (self.sizes["experts"] or 0)
        if (self.layers + spare) * in_layer > MAX_TENSORS:
            raise PlanError(f"config.json describes more than {MAX_TENSORS} tensors, the limit")

    def tensors(self) -> Iterator[tuple[str, Expected]]:
        """Yield all but the output head and the spare layers."""
        for layer in (None, *range(self.layers)):
            yield from ((name, expected) for name, _, expected in self.of_layer(layer))

    def of_layer(self, layer: int | None) -> Iterator[tuple[str, str, Expected]]:
        """Yield the name and the template of each tensor of a layer, or with None of no layer."""
        sizes = self.sizes | {"layer": layer}
        for size, formula in self.tables["layer_sizes"].items():
            sizes[size] = evaluate(formula, sizes)
        for template, entry in self.tables["tensors"].items():
            in_layer, dims = "{layer}" in template, tuple(entry["dims"])
            if in_layer == (layer is None) or not evaluate(entry.get("when", "1"), sizes):
                continue
            is_matrix = in_layer and len(dims) == 2 and "norm" not in template
            expected = Expected(
                tuple(evaluate(dim, sizes) or None for dim in dims),
                dims,
                entry.get("optional", self.tables.get("optional", False)),
                is_matrix and dims[0] != "experts" and not self.tables.get("transposed"),
                entry.get("dtype", ""),
                entry.get("optional", False),
            )
            count = (sizes["experts"] or 0) if "{expert}" in template else 1
            for expert in range(count):
                yield template.format(layer=layer, expert=expert), template, expected


class ShippedFamily(Family):
    """One class of a shipped family.

    `prefix` and `head` put it elsewhere than usual: where it lies in a model that is not known.
    """

    def __init__(
        self,
        file: str,
        config: Mapping[str, Any],
        task: Task,
        prefix: str | None = None,
        head: str | None = None,
    ) -> None:
        super().__init__(config)
        own = Templates(file, config)
        self._in_memory: Mapping[str, list[str]] = own.tables.get("in_memory", {})
        self._experts, self.is_transposed = own.sizes["experts"], "transposed" in own.tables
        outer = own.tables["wrapper"]["prefix"] if task == "wrapped" else ""
        if prefix is None:
            prefix = "" if task == "base" else outer + own.prefix
        self._starts: Mapping[str, str] = {"": prefix}  # a base model's files have no prefix
        self.tensors = {prefix + name: expected for name, expected in own.tensors()}
        self._spare = {
            prefix + name: expected._replace(is_optional=True)
            for layer in own.spare_layers
            for name, _, expected in own.of_layer(layer)
        }
        self.tensors |= self._spare
        hidden, is_optional = own.sizes["hidden"] or None, own.tables.get("optional", False)
        if task == "classification":
            labels = config.get("id2label")
            count = len(labels) if isinstance(labels, Mapping) else config.get("num_labels", 2)
            self.tensors["score.weight"] = Expected((count, hidden), ("num_labels", "hidden"))
        elif task != "base":
            head, shape = head or outer + own.head, (own.sizes["vocab"] or None, hidden)
            self.tensors[head] = Expected(shape, ("vocab", "hidden"), is_optional)
            if config.get("tie_word_embeddings"):
                self.ties[head] = prefix + own.embedding
        if task == "generation":
            usual = self.name.title().replace("_", "") + "ForCausalLM"  # a_b gives ABForCausalLM
            self.generator = own.tables.get("generator", usual)
        if task == "wrapped":
            self.generator = own.tables["wrapper"]["generator"]
            self._add_tower(own.tables["wrapper"], config.get("vision_config") or {}, hidden)

    def _add_tower(self, wrapper: Mapping[str, Any], config: Any, text_hidden: int | None) -> None:
        tower, self._starts = Templates(wrapper["tower"], config), wrapper["starts"]
        self.tensors |= {tower.prefix + name: expected for name, expected in tower.tensors()}
        sizes = tower.sizes | {"text_hidden": text_hidden}
        for name, dims in tower.tables["projector"].items():
            self.tensors[name] = Expected(tuple(evaluate(dim, sizes) for dim in dims), tuple(dims))

    def in_memory(self, name: str, shape: Shape) -> InMemory | None:
        ending = next((it for it in self._in_memory if name.endswith(f".{it}")), None)
        if ending is None:
            return None
        layer, parts = name.removesuffix(ending), self._in_memory[ending]
        first = self.tensors.get(layer + parts[0].format(expert=0))
        if first is None and not self.unknown:
            return None
        if "{expert}" not in parts[0]:
            tensor = layer + parts[0]
            return InMemory(shape, (whole_piece(tensor, shape),), only_tensor=tensor)
        if len(shape) != 3:
            return None
        # Where the config lacks a size, the array's own must do.
        rows, columns = first.shape if first else (None, None)
        experts = self._experts or shape[0]
        rows, columns = rows or shape[1] // len(parts), columns or shape[2]
        box = (0, rows), (0, columns)
        pieces = [
            Piece(layer + part.format(expert=expert), box, (expert, at * rows, 0), (1, 2))
            for expert in range(experts)
            for at, part in enumerate(parts)
        ]
        return InMemory((experts, len(parts) * rows, columns), tuple(pieces))

    def arrays_in_memory(self) -> Mapping[str, InMemory]:
        found = {}
        firsts = {parts[0].format(expert=0): ending for ending, parts in self._in_memory.items()}
        # Of the ways in which a name may start in memory, the last that is listed is the newest.
        starts = {
            usual: it for it, usual in self._starts.items() if it and not usual.startswith(it)
        }
        for tensor, expected in self.tensors.items():
            shape = expected.shape_or_zeros
            for first in filter(tensor.endswith, firsts):
                if tensor in self._spare:
                    continue
                name = tensor.removesuffix(first) + firsts[first]
                if form := self.in_memory(name, (0, 0, 0) if ".0." in first else shape):
                    found[name] = form
            for usual in filter(tensor.startswith, starts):
                form = InMemory(shape, (whole_piece(tensor, shape),), only_tensor=tensor)
                found[starts[usual] + tensor.removeprefix(usual)] = form
        return found

    def other_name(self, name: str) -> str | None:
        for start, usual in self._starts.items():
            if name.startswith(start):
                found = usual + name.removeprefix(start)
                if found in self.tensors or self.in_memory(found, (0, 0, 0)):
                    return found
        return None

    def is_spare(self, name: str) -> bool:
        return name in self._spare or f"{name.rpartition('.')[0]}.weight" in self._spare
