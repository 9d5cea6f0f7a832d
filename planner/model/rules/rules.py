"""Rules: a mesh, and a layout for each tensor name."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from placements import Layout, ProcessMesh
from placements.errors import brief
from planner.errors import PlanError, within
from planner.files import check_keys, check_version
from planner.model.families import Config, ModelConfig, checked_config
from planner.model.names import EMBEDDINGS, HEAD, in_tower, is_embedding
from planner.model.optimizer_state import followers, with_followers, with_no_rule
from planner.model.rules.dealing import Dealing
from planner.model.rules.derived import expanded
from planner.model.rules.documents import (
    inherited,
    plain_document,
    read_rules,
    shipped_path,
    whole_tensors_path,
)
from planner.model.rules.expert_stacks import dealt_stack, is_expert_stack
from planner.model.rules.forms import KEYS, Forms
from planner.model.rules.grid import Grid
from planner.model.rules.misspellings import Names, PatternCheck
from planner.model.rules.padding import Padding
from planner.model.rules.patterns import Patterns
from planner.model.rules.quantised import Quantised, check_not_packed
from planner.model.rules.rule import Rule, alternatives, moved_to
from planner.model.rules.size_checks import (
    check_exact_heads,
    check_heads,
    check_layer_count,
    check_model_type,
    check_settings,
    kv_heads_in,
)
from planner.model.rules.sizes import NO_RUN, Sizes, TrainingRun, read_number
from planner.model.rules.stages import Stages
from planner.model.rules.tp_plan import refuse_unsized
from planner.model.stored.fusing import cut_in_groups
from planner.model.tensors import Spec, checked_name, checked_spec, model_specs

FORMAT_VERSION = 1
_OPTIONAL = ("version", "sizes", "stages", "experts", "fixed_order", "model_types", "checks")


class Rules:
    """Gives each tensor of a model its layout, by the first pattern that matches its name.

    >>> rules = Rules({"mesh": "tp=2", "tensors": {"*.weight": "S(0)", "*": "R"}})
    >>> rules.layout("fc.weight", (8, 4), "bf16").local_shape(1)
    (4, 4)

    `sizes` sets mesh axes and entries of [sizes], as a dict or as text such as "pp=2,tp=4@8-15".
    `config` is a transformers config, a dict, or the path of the model beside its config.json.
    `run` is internal: `for_args` and `for_arrays` pass it.
    """

    mesh: ProcessMesh

    def __init__(
        self,
        document: Mapping[str, Any],
        *,
        sizes: Mapping[str, int] | str | None = None,
        config: Config = None,
        run: TrainingRun = NO_RUN,
    ) -> None:
        written = plain_document(document)
        document = expanded(inherited(written), config, sizes)
        table = check_keys(document, "the top level", ["mesh", "tensors"], (*_OPTIONAL, *KEYS))
        check_version(read_number(table.get("version", 1), "version", 1), "rules", FORMAT_VERSION)
        self.origin = ""  # the file's name and a colon, to start an error with
        self._written, self._sizes = written, sizes
        self._config, self._run = checked_config(config), run
        self.named_sizes = named = Sizes(table.get("sizes", {}), config, run)
        check_model_type(table.get("model_types"), named)
        self.grid = grid = Grid(table, named, sizes)
        self.mesh, self.pipeline_stages, self.experts = grid.mesh, grid.stages, grid.experts
        mesh, stages = grid.ranks(None, None), grid.stages
        check_settings(table.get("checks", {}), named)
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
        if self.forms.rope.interleaved or any(len(form.parts) > 1 for form in self.forms.forms):
            check_exact_heads(named)
        # Whether a rank's arrays are anything but shards under their tensors' names.
        self.has_forms = bool(table.keys() & set(KEYS)) or any(
            it.padding for _, it in self.patterns
        )
        self._layouts: dict[tuple[int, Spec, tuple[int, ...] | None, int | None], Layout] = {}

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, config: Config = None) -> Rules:
        """Read a TOML or JSON file, or shipped rules by name. Sizes may follow a colon.

        >>> Rules.load("vllm:pp=2,tp=2").mesh.size
        4
        """
        name, document, sizes = read_rules(path)
        with within(name):
            rules = cls(document, sizes=sizes or None, config=config)
        rules.origin = f"{name}: "
        return rules

    def arguments(self) -> dict[str, Any]:
        """Return the keyword arguments that make these rules again, with no path among them."""
        config = self.named_sizes.config.document or None
        return {"document": self._written, "sizes": self._sizes, "config": config}

    def layout(self, name: str, shape: Sequence[int], dtype: Any = "float32") -> Layout:
        """Return the layout of one tensor."""
        spec = checked_spec(shape, dtype)
        check_not_packed(self, [checked_name(name)])
        self._check_spelling([name], is_model=False)
        return self._layout(name, spec, self.dealing(()))

    @property
    def name(self) -> str:
        """The rules' name or path, as errors give it."""
        return self.origin.removesuffix(": ") or "the rules"

    @property
    def is_shipped(self) -> bool:
        """Whether these rules come with the package."""
        return shipped_path(self.name) is not None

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
        """Return what `layouts` does, for shapes and dtypes that are already checked."""
        following = with_no_rule(followers(specs), self)
        own = {n: it for n, it in specs.items() if n not in following} if following else specs
        found = self.for_model(own).stated_layouts(own, allow_partial=allow_partial)
        return with_followers(found, following, specs) if following else found

    def for_config(self, config: ModelConfig) -> Rules:
        """Return these rules with a model's config, unless they were given one of their own."""
        return self._copy(config, self._run) if config and not self.named_sizes.config else self

    def for_model(self, specs: Mapping[str, Spec]) -> Rules:
        """Return these rules, with the number of KV heads if only the model's shapes show it."""
        if not (kv_heads := kv_heads_in(specs, self.named_sizes)):
            return self
        rules = self._copy(self._config, self._run)  # these rules may meet another model
        rules.named_sizes.set("kv_heads", kv_heads)
        return rules

    def for_arrays(self, names: Collection[str]) -> Rules:
        """Return these rules, with the sizes that go by the names of the ranks' arrays."""
        if not names or names is self._run.arrays or not self.named_sizes.depend_on_arrays:
            return self
        return self._copy(self._config, self._run._replace(arrays=names))

    def for_args(self, args: Mapping[str, Any]) -> Rules:
        """Return these rules as they follow a trainer's arguments, or refuse those."""
        return self._copy(self._config, self._run._replace(args=args)) if args else self

    def _copy(self, config: Config, run: TrainingRun) -> Rules:
        with within(self.name):
            rules = Rules(self._written, sizes=self._sizes, config=config, run=run)
        rules.origin = self.origin
        return rules

    def with_axes(self, axes: Mapping[str, int]) -> Rules:
        """Return these rules as if the user had given `axes`, if their name has a NAME-dist.

        So with no axes, "megatron:tp=2,vocab=9" becomes "megatron:vocab=9", the whole tensors.
        """
        if not whole_tensors_path(self.name):
            return self
        kept = {k: v for k, v in self.grid.given.items() if k not in self.grid.given_axes}
        text = ",".join(f"{name}={size}" for name, size in {**kept, **axes}.items())
        return Rules.load(f"{self.name}:{text}" if text else self.name, config=self._config)

    def dealing(self, names: Collection[str]) -> Dealing:
        """Return where the layers and experts of the model with these tensors go."""
        return Dealing(self.mesh, self.pipeline_stages, self.experts, names, self.in_layers)

    def padding_of(self, name: str) -> Padding | None:
        """Return how a tensor is padded, if it is."""
        return None if (index := self.find(name)) is None else self.patterns[index][1].padding

    def tied_embedding(self, names: Collection[str]) -> str | None:
        """Return the name of the embedding, if the output head of this model is tied to it."""
        for name in EMBEDDINGS:
            index, ends = self.find(name), [end for end in (name, HEAD) if end in names]
            if index is None or not ends:
                continue
            if self.patterns[index][1].is_tied(has_one_end=len(ends) == 1):
                return name
        return None

    def stated_layouts(
        self, specs: Mapping[str, Spec], *, allow_partial: bool
    ) -> dict[str, Layout]:
        """Return layouts by the sizes as they are stated. Optimizer state needs its own rules."""
        quantised = Quantised(self, specs)
        self._check_spelling(quantised.names(), is_model=True)
        if self.experts is not None and self.experts.are_apart and not self.is_shipped:
            Names(specs).check_words(self.experts.pattern, f"{self.origin}[experts]")
        dealing = self.dealing(specs)
        has_embedding = any(
            ("embed" in name or is_embedding(name)) and not in_tower(name) for name in specs
        )
        has_head = any("lm_head." in name for name in specs)
        found: dict[str, Layout] = {}
        # The experts that one group of ranks has in a layer are alike, and are worked out once.
        alike: dict[tuple[int | None, object], Layout] = {}
        for name, spec in quantised.weights():
            if (key := (self.find(name), (id(spec), dealing.likeness(name)))) not in alike:
                has_other_end = has_embedding if name.endswith(HEAD) else has_head
                alike[key] = self._layout(name, spec, dealing, has_one_end=not has_other_end)
            found[name] = alike[key]
        with within(self.name):
            found.update(cut_in_groups(self.forms, found))
        found = quantised.layouts(found, lambda name: self._layout(name, specs[name], dealing))
        used = [self.patterns[index][1] for index, _ in alike if index is not None]
        self._check_layers(specs, used, allow_partial=allow_partial)
        return found

    def _check_layers(self, names: Iterable[str], used: list[Rule], *, allow_partial: bool) -> None:
        """Refuse stages for more layers than there are. `used` are the rules of these names.

        A caller may pass just one stage's tensors. So the names must have all the layers only if
        they have tensors of both the first stage and the last, such as an embedding and a head.
        """
        if (stages := self.pipeline_stages) is None or stages.count == 1:
            return
        ends = {min(rule.fixed_stages) for rule in used if rule.fixed_stages}
        is_whole = ends >= {0, stages.last} and not allow_partial
        with within(self.name):
            in_layers = self.in_layers(names) if is_whole else ()
            check_layer_count(stages, in_layers, self.named_sizes.config)

    def in_layers(self, names: Iterable[str]) -> Iterator[str]:
        """Yield the names that get their stage from their layer, as a vision tower's do not."""
        for name in names:
            if (index := self.find(name)) is None or not self.patterns[index][1].has_stage:
                yield name

    def check_sizes(
        self, names: Iterable[str], config: Mapping[str, Any], *, allow_partial: bool
    ) -> None:
        """Refuse sizes that contradict a checkpoint's config, or the layers that it holds."""
        with within(self.name):
            check_heads(self.named_sizes, config)
            if self.pipeline_stages is not None:
                held = () if allow_partial else self.in_layers(names)
                check_layer_count(self.pipeline_stages, held, config)

    def _layout(
        self, name: str, spec: Spec, dealing: Dealing, *, has_one_end: bool = False
    ) -> Layout:
        index = self.rule_index(name)
        pattern, rule = self.patterns[index]
        try:
            if in_tower(name) and rule.has_config_heads and self.mesh.size > 1:
                raise PlanError(
                    "the heads in config.json are the language model's, and this is another "
                    "tower's; put a rule for that tower first, with its own heads or none cut"
                )
            stages = self.stages_of(
                name, rule, lambda _: dealing.owners("layer"), has_one_end=has_one_end
            )
            found = self.layout_by_rule(index, spec, stages, dealing.group_of(name))
            if self.experts and self.experts.are_apart and is_expert_stack(name, spec[0]):
                if self.experts.shards:
                    raise PlanError("shards in [experts] needs a tensor for each expert")
                return dealt_stack(self.experts, found, self.layout_by_rule(index, spec, stages, 0))
            return found
        except ValueError:
            with within(f"{self.origin}[tensors] {brief(pattern)}, for tensor {brief(name)}"):
                raise

    def find(self, name: str) -> int | None:
        """Return the place in `patterns` of a tensor's rule, or None if it has none."""
        return self._matcher.find(name)

    def rule_index(self, name: str) -> int:
        """Return the place in `patterns` of a tensor's rule, and refuse a tensor that has none."""
        if (index := self.find(name)) is not None:
            return index
        where = otherwise = ""
        if shipped := shipped_path(self.name):
            where = f" to a copy of {shipped}"
            otherwise = (
                ". If the names are another system's, or have a prefix, convert the checkpoint "
                "with --from, or with --only and --strip-prefix"
            )
        raise PlanError(
            f"{self.origin}no pattern in [tensors] matches {name!r}; add one (case matters)"
            f"{where} that cuts it as its module is cut{otherwise}"
        )

    def stages_of(
        self,
        name: str,
        rule: Rule,
        layers: Callable[[Stages], list[int]],
        *,
        has_one_end: bool = False,
    ) -> tuple[int, ...] | None:
        """Return the stages that hold a tensor, or None if there is no pipeline.

        `layers` gives the stage of each layer. `has_one_end` says that the model stores only one
        of its embedding and its head, which may mean that they are tied: see `Rule.is_tied`.
        """
        stages = self.pipeline_stages
        if stages is None or stages.count == 1:
            return None
        if rule.has_stage:
            own = rule.stages(0, has_one_end=has_one_end)
            return self._with_embedding(name, own) if has_one_end and name.endswith(HEAD) else own
        if (layer := stages.layer_of(name)) is None:
            raise PlanError(
                "the name has no layer number where the pattern in [stages] expects one; "
                'give the rule a stage: "first", "last", "all" or a number'
            )
        if layer >= len(stage_of := layers(stages)):
            raise PlanError(f"[stages] has layers 0 to {len(stage_of) - 1}, and no layer {layer}")
        return rule.stages(stage_of[layer], has_one_end=has_one_end)

    def _with_embedding(self, head: str, own: tuple[int, ...]) -> tuple[int, ...]:
        """Add the embedding's stages to those of a tied head that is stored in place of both."""
        for name in EMBEDDINGS:
            index = self.find(head.removesuffix(HEAD) + name)
            if index is not None and (rule := self.patterns[index][1]).is_tied(has_one_end=True):
                return tuple(sorted({*own, *rule.stages(0)}))
        return own

    def layout_by_rule(
        self, index: int, spec: Spec, stages: tuple[int, ...] | None, group: int | None = None
    ) -> Layout:
        """Return a layout from the cache, so that equal tensors share one object.

        `group` is the group of ranks that holds the tensor, if it is an expert's.
        """
        if (found := self._layouts.get((index, spec, stages, group))) is None:
            ranks = self.grid.ranks(stages, group)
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
