"""Rules: a mesh, and a layout for each tensor name."""

from __future__ import annotations

import fnmatch
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

from placements import Layout, ProcessMesh, parse_mesh
from placements.errors import brief
from placements.limits import MAX_NESTING
from planner.errors import PlanError, within
from planner.files import check_keys, check_version, read_document
from planner.model.families import HEAD, Config, checked_config
from planner.model.rule import Rule, moved_to
from planner.model.scales import SCALE_WORDS, check_beside, configured_block, following, weight_of
from planner.model.shapes import MAX_NAME, Spec, checked_name, checked_spec, model_specs
from planner.model.sizes import Sizes, read_number
from planner.model.stages import Stages, stage_mesh
from planner.model.stated import check_heads, check_layer_count, kv_heads_in

FORMAT_VERSION = 1
MAX_PATTERNS = 10_000  # with wildcards; plain names are not limited
_TOWER = re.compile("vision|visual|audio")
_EMBEDS = re.compile("embed|wte")
_EMBEDDINGS = ("model.embed_tokens.weight", "transformer.wte.weight")
_SHIPPED = os.path.join(os.path.dirname(__file__), "shipped")


def shipped_names() -> list[str]:
    """Return the names of the rules that come with the package."""
    return sorted(name.removesuffix(".toml") for name in os.listdir(_SHIPPED))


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
        table = check_keys(
            _plain(document), "the top level", ["mesh", "tensors"], ["version", "sizes", "stages"]
        )
        check_version(read_number(table.get("version", 1), "version", 1), "rules", FORMAT_VERSION)
        self.origin = ""
        self._again = partial(Rules, table, sizes=sizes, config=checked_config(config))
        self.named_sizes = named = Sizes(table.get("sizes", {}), config)
        with within("mesh"):
            mesh = table["mesh"]
            mesh = mesh if isinstance(mesh, ProcessMesh) else parse_mesh(mesh)
        self.mesh = mesh = _resized(mesh, named, sizes) if sizes is not None else mesh
        self.pipeline_stages = stages = None
        if "stages" in table:
            with within("[stages]"):
                self.pipeline_stages = stages = Stages(table["stages"], mesh, named)
            mesh = stage_mesh(mesh, stages.axis, (0,))
        if not isinstance(table["tensors"], dict) or not table["tensors"]:
            raise PlanError('[tensors] must be a table of patterns and layouts, such as "*" = "R"')
        self.patterns: list[tuple[str, Rule]] = []
        self._exact: dict[str, int] = {}
        self._wild: list[tuple[int, re.Pattern[str]]] = []
        for key, value in table["tensors"].items():
            with within(f"[tensors] {brief(key)}"):
                self._add(key.strip(), Rule(value, mesh, stages.count if stages else None, named))
        if "*" in (patterns := [pattern for pattern, _ in self.patterns])[:-1]:
            warnings.warn(
                f"[tensors] {brief(patterns[patterns.index('*') + 1])} is never used, as '*' comes "
                "before it and the first match wins; were the keys sorted?",
                stacklevel=2,
            )
        self._layouts: dict[tuple[int, Spec, tuple[int, ...] | None], Layout] = {}

    def _add(self, pattern: str, rule: Rule) -> None:
        if len(pattern) > MAX_NAME:
            raise PlanError(f"a pattern is past the limit, {MAX_NAME} characters")
        if not re.search(r"[*?\[]", pattern):
            self._exact.setdefault(pattern, len(self.patterns))
        elif len(self._wild) == MAX_PATTERNS:
            raise PlanError(f"patterns with wildcards are past the limit, {MAX_PATTERNS}")
        else:
            self._wild.append((len(self.patterns), re.compile(fnmatch.translate(pattern))))
        self.patterns.append((pattern, rule))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, config: Config = None) -> Rules:
        """Read a TOML or JSON file, or shipped rules by name. Sizes may follow a colon.

        >>> Rules.load("gpt2:pp=2,tp=2").mesh.size
        4
        """
        if not isinstance(path, str | os.PathLike) or "\0" in (text := os.fsdecode(path)):
            raise PlanError(f"rules are given by a path or a name, not {brief(path)}")
        name, _, sizes = text.rpartition(":")
        if not name or "=" not in sizes or os.path.isfile(text):
            name, sizes = text, ""
        file = name
        if name.strip().lower() in shipped_names() and not os.path.isfile(name):
            file = os.path.join(_SHIPPED, f"{name.strip().lower()}.toml")
        elif not os.path.exists(name):
            raise PlanError(
                f"there is no rules file {brief(name)}; the shipped rules are "
                f"{', '.join(shipped_names())}, with sizes after a colon as in llama-tp:pp=2,tp=4"
            )
        document = read_document(file, "rules file")
        with within(name):
            rules = cls(document, sizes=sizes or None, config=config)
        rules.origin = f"{name}: "
        return rules

    def layout(self, name: str, shape: Sequence[int], dtype: Any = "float32") -> Layout:
        """Return the layout of one tensor."""
        spec = checked_spec(shape, dtype)
        return self._layout(checked_name(name), spec, lambda stages: stages.stage_of_layer(None))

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
        rules = self
        if kv_heads := kv_heads_in(specs, self.named_sizes):
            rules = self._again()  # these rules may meet another model
            rules.origin = self.origin
            rules.named_sizes.set("kv_heads", kv_heads)
        return rules.stated_layouts(specs, allow_partial=allow_partial)

    def stated_layouts(
        self, specs: Mapping[str, Spec], *, allow_partial: bool
    ) -> dict[str, Layout]:
        layers = cache(lambda stages: stages.stage_of_layer(self._in_layers(specs)))
        embeds = any(_EMBEDS.search(name) and not _TOWER.search(name) for name in specs)
        heads = any("lm_head." in name for name in specs)
        weights = {name: weight for name in specs if (weight := weight_of(name, specs))}
        found = {
            name: self._layout(name, spec, layers, not (embeds if name.endswith(HEAD) else heads))
            for name, spec in specs.items()
            if name not in weights
        }
        for name, weight in weights.items():
            found[name] = self._scale_layout(name, specs, weight, found[weight], layers)
        if (stages := self.pipeline_stages) is not None and stages.count > 1:
            # One stage's tensors are an ordinary argument. With both ends, they are a model.
            rules = (
                self.patterns[index][1]
                for index in set(map(self._find, specs))
                if index is not None
            )
            ends = {
                rule.fixed_stages and min(rule.fixed_stages) for rule in rules if rule.has_stage
            }
            whole = ends >= {0, stages.count - 1} and not allow_partial
            with within(self.origin.removesuffix(": ") or "the rules"):
                check_layer_count(
                    stages, self._in_layers(specs) if whole else (), self.named_sizes.config
                )
        return {name: found[name] for name in specs} if weights else found

    def _in_layers(self, names: Iterable[str]) -> Iterator[str]:
        """Yield the names that get their stage from their layer, as a vision tower's do not."""
        for name in names:
            if (index := self._find(name)) is None or not self.patterns[index][1].has_stage:
                yield name

    def check_sizes(
        self, names: Iterable[str], config: Mapping[str, Any], *, allow_partial: bool
    ) -> None:
        """Refuse sizes that contradict a checkpoint's config, or the layers that it holds."""
        with within(self.origin.removesuffix(": ") or "the rules"):
            check_heads(self.named_sizes, config)
            if self.pipeline_stages is not None:
                held = () if allow_partial else self._in_layers(names)
                check_layer_count(self.pipeline_stages, held, config)

    def _layout(
        self, name: str, spec: Spec, layers: Callable[[Stages], list[int]], alone: bool = False
    ) -> Layout:
        index = self.rule_index(name)
        pattern, rule = self.patterns[index]
        try:
            if _TOWER.search(name) and rule.has_config_heads and self.mesh.size > 1:
                raise PlanError(
                    "the heads in config.json are the language model's, and this is another "
                    "tower's; put a rule for that tower first, with its own heads or none cut"
                )
            return self.layout_by_rule(index, spec, self.stages_of(name, rule, layers, alone))
        except ValueError:
            with within(f"{self.origin}[tensors] {brief(pattern)}, for tensor {brief(name)}"):
                raise

    def follows_weight(self, scale: str, weight: str) -> bool:
        """Tell whether scales take their layout from their weight, and not from a rule.

        A rule that names scales is the user's word. One that takes the weight, its scales and
        whatever is beside them alike is FSDP's way to store tensors, which gathers before use.
        """
        if (index := self._find(scale)) is None:
            return True
        beside = ".".join([*weight.split(".")[:-2], "_", "_"])
        blanket = index == self._find(weight) == self._find(beside)
        return not blanket and not self._names_scales(index)

    def _names_scales(self, index: int) -> bool:
        return bool(SCALE_WORDS.search(self.patterns[index][0]))

    def _scale_layout(
        self,
        name: str,
        specs: Mapping[str, Spec],
        weight: str,
        cut: Layout,
        layers: Callable[[Stages], list[int]],
    ) -> Layout:
        """Return the layout of the scales of a weight whose layout is `cut`."""
        kind, block = name.rpartition(".")[2], configured_block(self.named_sizes.config)
        what, spec = f"{self.origin}tensor {name!r}", specs[name]
        if self.follows_weight(name, weight) or not spec[0]:
            with within(what):
                return following(kind, spec, cut, block)
        own = self._layout(name, spec, layers)
        # With GPTQ's g_idx, any row may use any group's scales, so engines keep those whole.
        indexed = f"{name.rpartition('.')[0]}.g_idx" in specs and cut.dim_splits[0].blocks > 1
        if self._names_scales(self.rule_index(name)) and not indexed:
            with within(what):
                check_beside(kind, own, cut, block)
        return own

    def _find(self, name: str) -> int | None:
        exact = self._exact.get(name, len(self.patterns))
        for index, pattern in self._wild:
            if index > exact:
                break
            if pattern.match(name):
                return index
        return exact if exact < len(self.patterns) else None

    def rule_index(self, name: str) -> int:
        if (index := self._find(name)) is None:
            shipped = self.origin.removesuffix(": ").strip().lower()
            copy = f" to a copy of {os.path.join(_SHIPPED, shipped)}.toml"
            raise PlanError(
                f"{self.origin}no pattern in [tensors] matches {name!r}; add one (case matters)"
                f"{copy * (shipped in shipped_names())} that cuts it as its module is cut"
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
        for name in _EMBEDDINGS:
            index = self._find(head.removesuffix(HEAD) + name)
            if index is not None and (rule := self.patterns[index][1]).is_tied(alone=True):
                return tuple(sorted({*own, *rule.stages(0)}))
        return own

    def layout_by_rule(self, index: int, spec: Spec, stages: tuple[int, ...] | None) -> Layout:
        """Return a layout from the cache, so that equal tensors share one object."""
        if (found := self._layouts.get((index, spec, stages))) is None:
            if stages is None or self.pipeline_stages is None:
                found = self.patterns[index][1].layout(*spec)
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
                ranks = stage_mesh(self.mesh, self.pipeline_stages.axis, stages)
                found = moved_to(self.layout_by_rule(index, spec, None), ranks)
            self._layouts[index, spec, stages] = found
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


def _plain(value: Any, depth: int = 0) -> Any:
    """Return a document from Python as it would be from a file: dicts with text keys, and lists."""
    if depth > MAX_NESTING:
        raise PlanError("the rules are nested too deeply")
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise PlanError(f"the keys of rules are text, not {brief(key)}")
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    return [_plain(item, depth + 1) for item in value] if isinstance(value, list | tuple) else value


def _given_sizes(sizes: Mapping[str, int] | str) -> tuple[dict[str, object], str]:
    """Return the sizes by lower-case name, and the text of any rank ids."""
    ranks = ""
    if isinstance(sizes, str):
        text, at, ranks = sizes.partition("@")
        # Rank ids have commas too, so they end where the next name=value starts.
        ranks, *more = re.split(r",(?=[^,]*=)", at + ranks, maxsplit=1)
        text = ",".join([text, *more])
        pairs: list[Any] = [item.split("=") for item in text.split(",") if item.strip()]
    else:
        pairs = list(sizes.items()) if isinstance(sizes, Mapping) else [()]
    if any(len(pair) != 2 or not isinstance(pair[0], str) for pair in pairs):
        raise PlanError(f"sizes are written as in pp=2,tp=4 or tp=2@4-5, not {brief(sizes)}")
    given = {name.strip().lower(): value for name, value in pairs}
    if len(given) < len(pairs):
        raise PlanError(f"a size is given twice in {brief(sizes)}")
    return given, ranks


def _resized(mesh: ProcessMesh, named: Sizes, sizes: Mapping[str, int] | str) -> ProcessMesh:
    """Set the user's sizes. Ranks are numbered row-major over the axes in the order given."""
    given, ranks = _given_sizes(sizes)
    axes = {name.lower(): axis for axis, name in enumerate(mesh.dim_names)}
    shape = list(mesh.shape)
    for name, value in given.items():
        if name in axes:
            shape[axes[name]] = read_number(value, name, 1)
        elif name in named.names:
            named.set(name, value)
        else:
            known = ", ".join([*mesh.dim_names, *named.names])
            raise PlanError(f"these rules have no size {brief(name)}; theirs are {known}")
    typed = [axes[name] for name in given if name in axes]
    in_turn = iter(typed)
    order = [next(in_turn) if axis in typed else axis for axis in range(mesh.ndim)]
    grid = ProcessMesh.from_shape([shape[axis] for axis in order])
    if ranks:
        grid = parse_mesh("x".join(map(str, grid.shape)) + ranks)
    elif mesh.rank_ids != range(mesh.size):
        grid = ProcessMesh.from_shape(grid.shape, ranks=mesh.rank_ids)
    return ProcessMesh(
        grid.mesh.transpose(list(map(order.index, range(mesh.ndim)))), mesh.dim_names
    )
