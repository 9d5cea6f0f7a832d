"""Rules: a mesh, and a layout for each tensor name."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from placements import Layout, ProcessMesh, parse_mesh
from placements.errors import brief
from planner.errors import PlanError, within
from planner.files import check_keys, check_version
from planner.model.families import Config, checked_config
from planner.model.names import EMBEDDINGS, HEAD, in_tower, is_embedding
from planner.model.rules.dealing import Dealing
from planner.model.rules.derived import expanded
from planner.model.rules.documents import plain_document, read_rules, shipped_path
from planner.model.rules.expert_stacks import dealt_stack, is_expert_stack
from planner.model.rules.experts import Experts
from planner.model.rules.forms import KEYS, Forms
from planner.model.rules.misspellings import Names, PatternCheck
from planner.model.rules.padding import Padding
from planner.model.rules.patterns import Patterns
from planner.model.rules.quantised import Quantised, check_not_packed
from planner.model.rules.resizing import resized
from planner.model.rules.rule import Rule, alternatives, moved_to
from planner.model.rules.size_checks import (
    check_exact_heads,
    check_heads,
    check_layer_count,
    check_model_type,
    kv_heads_in,
)
from planner.model.rules.sizes import Sizes, read_flag, read_number
from planner.model.rules.stages import Stages, stage_mesh
from planner.model.rules.tp_plan import refuse_unsized
from planner.model.stored.fusing import cut_in_groups
from planner.model.tensors import Spec, checked_name, checked_spec, model_specs

FORMAT_VERSION = 1
_OPTIONAL = ("version", "sizes", "stages", "experts", "fixed_order", "model_types", *KEYS)


class Rules:
    """Gives each tensor of a model its layout, by the first pattern that matches its name.

    >>> rules = Rules({"mesh": "tp=2", "tensors": {"*.weight": "S(0)", "*": "R"}})
    >>> rules.layout("fc.weight", (8, 4), "bf16").local_shape(1)
    (4, 4)

    `sizes` sets mesh axes and entries of [sizes], as a dict or as text such as "pp=2,tp=4@8-15".
    `config` is a transformers config, a dict, or the path of the model beside its config.json.
    """

    mesh: ProcessMesh

    def __init__(
        self,
        document: Mapping[str, Any],
        *,
        sizes: Mapping[str, int] | str | None = None,
        config: Config = None,
    ) -> None:
        written = plain_document(document)
        document = expanded(written, config, sizes)
        table = check_keys(document, "the top level", ["mesh", "tensors"], _OPTIONAL)
        check_version(read_number(table.get("version", 1), "version", 1), "rules", FORMAT_VERSION)
        self.origin = ""
        self._again = partial(Rules, table, sizes=sizes, config=checked_config(config))
        self.named_sizes = named = Sizes(table.get("sizes", {}), config)
        check_model_type(table.get("model_types"), named)
        with within("mesh"):
            mesh = table["mesh"]
            mesh = mesh if isinstance(mesh, ProcessMesh) else parse_mesh(mesh)
        fixed_order = read_flag(table.get("fixed_order", False), "fixed_order")
        self.mesh = mesh = mesh if sizes is None else resized(mesh, named, sizes, fixed_order)
        self.pipeline_stages = stages = None
        if "stages" in table:
            with within("[stages]"):
                self.pipeline_stages = stages = Stages(table["stages"], mesh, named)
            mesh = stage_mesh(mesh, stages.axis, (0,))
        self._meshes: dict[tuple[tuple[int, ...] | None, int | None], ProcessMesh] = {}
        self.experts = None
        if "experts" in table:
            with within("[experts]"):
                self.experts = Experts(table["experts"], mesh, named)
        if not isinstance(table["tensors"], dict) or not table["tensors"]:
            raise PlanError('[tensors] must be a table of patterns and layouts, such as "*" = "R"')
        self.patterns: list[tuple[str, Rule]] = []
        self._matcher = Patterns()
        self._spelling = PatternCheck(written)
        for key, value in table["tensors"].items():
            with within(f"[tensors] {brief(key)}"):
                choices = [Rule(each, mesh, stages, named) for each in alternatives(value)]
                if rule := next((each for each in choices if each.applies), None):
                    self._matcher.add(key.strip())
                    self.patterns.append((key.strip(), rule))
                    self._spelling.add(key, value)
        self.forms = Forms(table, named)
        if any(len(form.parts) > 1 for form in self.forms.forms):
            check_exact_heads(named)
        # Whether a rank's arrays are anything but shards under their tensors' names.
        self.has_forms = bool(table.keys() & set(KEYS)) or any(
            it.padding for _, it in self.patterns
        )
        self._layouts: dict[tuple[int, Spec, tuple[int, ...] | None, int | None], Layout] = {}

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, config: Config = None) -> Rules:
        """Read a TOML or JSON file, or shipped rules by name. Sizes may follow a colon.

        >>> Rules.load("gpt2:pp=2,tp=2").mesh.size
        4
        """
        name, document, sizes = read_rules(path)
        with within(name):
            rules = cls(document, sizes=sizes or None, config=config)
        rules.origin = f"{name}: "
        return rules

    def arguments(self) -> dict[str, Any]:
        """Return the keyword arguments that make these rules again, with no path among them."""
        sizes, config = self._again.keywords["sizes"], self.named_sizes.config.document
        return {"document": self._again.args[0], "sizes": sizes, "config": config or None}

    def layout(self, name: str, shape: Sequence[int], dtype: Any = "float32") -> Layout:
        """Return the layout of one tensor."""
        spec = checked_spec(shape, dtype)
        check_not_packed(self, [checked_name(name)])
        self._check_spelling([name], is_model=False)
        return self._layout(name, spec, self.dealing(()))

    @property
    def is_shipped(self) -> bool:
        """Whether these rules come with the package."""
        return bool(self.origin) and shipped_path(self.origin.removesuffix(": ")) is not None

    def _check_spelling(self, names: Collection[str], *, is_model: bool) -> None:
        if not self.is_shipped:
            self._spelling.check(names, self.find, self.origin, is_model=is_model)

    def layouts(
        self, model: Mapping[str, Any], *, allow_partial: bool = False
    ) -> dict[str, Layout]:
        """Return the layouts of a whole model: a dict of arrays, or of (shape, dtype) pairs.

        Quantisation scales follow their weights. With `allow_partial`, the model may have both of
        its ends and still fewer layers than the rules say.
        """
        return self.layouts_of_specs(model_specs(model), allow_partial=allow_partial)

    def layouts_of_specs(
        self, specs: Mapping[str, Spec], *, allow_partial: bool = False
    ) -> dict[str, Layout]:
        return self.for_model(specs).stated_layouts(specs, allow_partial=allow_partial)

    def for_model(self, specs: Mapping[str, Spec]) -> Rules:
        """Return these rules, with the number of KV heads if only the model's shapes show it."""
        rules = self
        if kv_heads := kv_heads_in(specs, self.named_sizes):
            rules = self._again()  # these rules may meet another model
            rules.origin = self.origin
            rules.named_sizes.set("kv_heads", kv_heads)
        return rules

    def dealing(self, names: Collection[str]) -> Dealing:
        """Return where the layers and experts of the model with these tensors go."""
        return Dealing(self.mesh, self.pipeline_stages, self.experts, names, self.in_layers)

    def padding_of(self, name: str) -> Padding | None:
        """Return how a tensor is padded, if it is."""
        return None if (index := self.find(name)) is None else self.patterns[index][1].padding

    def tied_embedding(self, names: Collection[str]) -> str | None:
        """Return the name of the embedding, if the output head of this model is tied to it."""
        for name in EMBEDDINGS:
            index, has = self.find(name), (name in names) + (HEAD in names)
            if index is not None and has and self.patterns[index][1].is_tied(alone=has == 1):
                return name
        return None

    def stated_layouts(
        self, specs: Mapping[str, Spec], *, allow_partial: bool
    ) -> dict[str, Layout]:
        quantised = Quantised(self, specs)
        self._check_spelling(quantised.names(), is_model=True)
        if self.experts is not None and self.experts.groups > 1 and not self.is_shipped:
            Names(specs).check_words(self.experts.pattern, f"{self.origin}[experts]")
        dealing = self.dealing(specs)
        embeds = any(
            ("embed" in name or is_embedding(name)) and not in_tower(name) for name in specs
        )
        heads = any("lm_head." in name for name in specs)
        found: dict[str, Layout] = {}
        # The experts that one group of ranks has in a layer are alike, and are worked out once.
        alike: dict[tuple[int | None, object], Layout] = {}
        for name, spec in quantised.weights():
            if (key := (self.find(name), (id(spec), dealing.likeness(name)))) not in alike:
                alone = not (embeds if name.endswith(HEAD) else heads)
                alike[key] = self._layout(name, spec, dealing, alone)
            found[name] = alike[key]
        with within(self.origin.removesuffix(": ") or "the rules"):
            found.update(cut_in_groups(self.forms, found))
        found = quantised.layouts(found, lambda name: self._layout(name, specs[name], dealing))
        if (stages := self.pipeline_stages) is not None and stages.count > 1:
            # One stage's tensors are an ordinary argument. With both ends, they are a model.
            rules = (self.patterns[index][1] for index, _ in alike if index is not None)
            ends = {
                rule.fixed_stages and min(rule.fixed_stages) for rule in rules if rule.has_stage
            }
            whole = ends >= {0, stages.last} and not allow_partial
            with within(self.origin.removesuffix(": ") or "the rules"):
                check_layer_count(
                    stages, self.in_layers(specs) if whole else (), self.named_sizes.config
                )
        return found

    def in_layers(self, names: Iterable[str]) -> Iterator[str]:
        """Yield the names that get their stage from their layer, as a vision tower's do not."""
        for name in names:
            if (index := self.find(name)) is None or not self.patterns[index][1].has_stage:
                yield name

    def check_sizes(
        self, names: Iterable[str], config: Mapping[str, Any], *, allow_partial: bool
    ) -> None:
        """Refuse sizes that contradict a checkpoint's config, or the layers that it holds."""
        with within(self.origin.removesuffix(": ") or "the rules"):
            check_heads(self.named_sizes, config)
            if self.pipeline_stages is not None:
                held = () if allow_partial else self.in_layers(names)
                check_layer_count(self.pipeline_stages, held, config)

    def _layout(self, name: str, spec: Spec, dealing: Dealing, alone: bool = False) -> Layout:
        index = self.rule_index(name)
        pattern, rule = self.patterns[index]
        try:
            if in_tower(name) and rule.has_config_heads and self.mesh.size > 1:
                raise PlanError(
                    "the heads in config.json are the language model's, and this is another "
                    "tower's; put a rule for that tower first, with its own heads or none cut"
                )
            stages = self.stages_of(name, rule, lambda _: dealing.owners("layer"), alone)
            found = self.layout_by_rule(index, spec, stages, dealing.group_of(name))
            if self.experts and self.experts.groups > 1 and is_expert_stack(name, spec[0]):
                return dealt_stack(self.experts, found, self.layout_by_rule(index, spec, stages, 0))
            return found
        except ValueError:
            with within(f"{self.origin}[tensors] {brief(pattern)}, for tensor {brief(name)}"):
                raise

    def find(self, name: str) -> int | None:
        """Return the place in `patterns` of a tensor's rule, or None if it has none."""
        return self._matcher.find(name)

    def rule_index(self, name: str) -> int:
        if (index := self.find(name)) is None:
            shipped = shipped_path(self.origin.removesuffix(": "))
            copy = f" to a copy of {shipped}" if shipped else ""
            other = (
                ". If the names are another system's, or have a prefix, convert the checkpoint "
                "with --from, or with --only and --strip-prefix"
            )
            raise PlanError(
                f"{self.origin}no pattern in [tensors] matches {name!r}; add one (case matters)"
                f"{copy} that cuts it as its module is cut{other if shipped else ''}"
            )
        return index

    def stages_of(
        self, name: str, rule: Rule, layers: Callable[[Stages], list[int]], alone: bool = False
    ) -> tuple[int, ...] | None:
        stages = self.pipeline_stages
        if stages is None or stages.count == 1:
            return None
        if rule.has_stage:
            own = rule.stages(0, alone)
            return self._with_embedding(name, own) if alone and name.endswith(HEAD) else own
        if (layer := stages.layer_of(name)) is None:
            raise PlanError(
                "the name has no layer number where the pattern in [stages] expects one; "
                'give the rule a stage: "first", "last", "all" or a number'
            )
        if layer >= len(stage_of := layers(stages)):
            raise PlanError(f"[stages] has layers 0 to {len(stage_of) - 1}, and no layer {layer}")
        return rule.stages(stage_of[layer], alone)

    def _with_embedding(self, head: str, own: tuple[int, ...]) -> tuple[int, ...]:
        """Add the embedding's stages to those of a tied head that is stored in place of both."""
        for name in EMBEDDINGS:
            index = self.find(head.removesuffix(HEAD) + name)
            if index is not None and (rule := self.patterns[index][1]).is_tied(alone=True):
                return tuple(sorted({*own, *rule.stages(0)}))
        return own

    def layout_by_rule(
        self, index: int, spec: Spec, stages: tuple[int, ...] | None, group: int | None = None
    ) -> Layout:
        """Return a layout from the cache, so that equal tensors share one object.

        `group` is the group of ranks that holds the tensor, if it is an expert's.
        """
        if (found := self._layouts.get((index, spec, stages, group))) is None:
            ranks = self._ranks(stages, group)
            if stages is None and not group:
                found = self.patterns[index][1].layout(*spec, ranks)
                cuts = not all(placement.is_replicated() for placement in found.placements)
                if (
                    cuts
                    and self.pipeline_stages is not None
                    and self.pipeline_stages.takes_only_axis
                ):
                    raise PlanError(
                        f"no axis is left for {found}, as [stages] takes the only one of the mesh "
                        f"{self.mesh}; write R to keep the tensor whole on its stage"
                    )
            else:
                first = self.layout_by_rule(index, spec, None, None if group is None else 0)
                found = moved_to(first, ranks)
            self._layouts[index, spec, stages, group] = found
        return found

    def _ranks(self, stages: tuple[int, ...] | None, group: int | None) -> ProcessMesh:
        """Return the mesh of some stages, or of one group of ranks in them."""
        if (stages, group) not in self._meshes:
            if group is not None and self.experts is not None:
                mesh = self.experts.mesh_of(self._ranks(stages, None), group)
            elif self.pipeline_stages is not None:
                mesh = stage_mesh(self.mesh, self.pipeline_stages.axis, stages or (0,))
            else:
                mesh = self.mesh
            self._meshes[stages, group] = mesh
        return self._meshes[stages, group]

    def __repr__(self) -> str:
        return f"<Rules {self.origin}{len(self.patterns)} patterns on mesh {self.mesh}>"


Placing = Rules | Mapping[str, Layout]


def layouts_of(
    specs: Mapping[str, Spec], placing: Placing, what: str, allow_partial: bool = False
) -> Mapping[str, Layout]:
    """Return the layouts of a model's tensors, from rules or from a dict that has them all."""
    if isinstance(placing, Rules):
        return placing.layouts_of_specs(specs, allow_partial=allow_partial)
    refuse_unsized(placing, what)
    if not isinstance(placing, Mapping):
        raise PlanError(
            f"{what} must be Rules, from Rules.load, or a dict of Layouts, not {brief(placing)}"
        )
    for name, (shape, dtype) in specs.items():
        if not isinstance(layout := placing.get(name), Layout):
            raise PlanError(f"{what} needs a Layout for {brief(name)}, and has {brief(layout)}")
        if (layout.shape, layout.dtype) != (shape, dtype):
            raise PlanError(
                f"tensor {brief(name)} is {dtype}{list(shape)}, and its layout in {what} is for "
                f"{layout.dtype}{list(layout.shape)}"
            )
    return placing
