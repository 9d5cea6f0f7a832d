"""Rules: a mesh, and a layout for each tensor name."""

from __future__ import annotations

import fnmatch
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from placements import Layout, ProcessMesh, parse_mesh
from placements.errors import brief
from placements.limits import MAX_NESTING
from planner.errors import PlanError
from planner.files import check_keys, check_version, read_document
from planner.model.rule import Rule, moved_to
from planner.model.shapes import MAX_NAME, Spec, checked_name, checked_spec, model_specs
from planner.model.sizes import Config, Sizes, read_number, within
from planner.model.stages import Stages, stage_mesh

FORMAT_VERSION = 1
MAX_PATTERNS = 10_000  # with wildcards; plain names are not limited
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
    `config` is a Hugging Face config as a dict, or the path of the model beside its config.json.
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
        self._origin = ""
        named = Sizes(table.get("sizes", {}), config)
        with within("mesh"):
            mesh = table["mesh"]
            mesh = mesh if isinstance(mesh, ProcessMesh) else parse_mesh(mesh)
        self.mesh = mesh = _resized(mesh, named, sizes) if sizes is not None else mesh
        self._stages = stages = None
        if "stages" in table:
            with within("[stages]"):
                self._stages = stages = Stages(table["stages"], mesh, named)
            mesh = stage_mesh(mesh, stages.axis, (0,))
        if not isinstance(table["tensors"], dict) or not table["tensors"]:
            raise PlanError('[tensors] must be a table of patterns and layouts, such as "*" = "R"')
        self._rules: list[tuple[str, Rule]] = []
        self._exact: dict[str, int] = {}
        self._wild: list[tuple[int, re.Pattern[str]]] = []
        for key, value in table["tensors"].items():
            with within(f"[tensors] {brief(key)}"):
                self._add(key.strip(), Rule(value, mesh, stages.count if stages else None, named))
        if "*" in (patterns := [pattern for pattern, _ in self._rules])[:-1]:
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
            self._exact.setdefault(pattern, len(self._rules))
        elif len(self._wild) == MAX_PATTERNS:
            raise PlanError(f"patterns with wildcards are past the limit, {MAX_PATTERNS}")
        else:
            self._wild.append((len(self._rules), re.compile(fnmatch.translate(pattern))))
        self._rules.append((pattern, rule))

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
        rules._origin = f"{name}: "
        return rules

    def layout(self, name: str, shape: Sequence[int], dtype: Any = "float32") -> Layout:
        """Return the layout of one tensor."""
        spec = checked_spec(shape, dtype)
        return self._layout(checked_name(name), spec, lambda stages: stages.stage_of_layer(None))

    def layouts(self, model: Mapping[str, Any]) -> dict[str, Layout]:
        """Return the layouts of a whole model: a dict of arrays, or of (shape, dtype) pairs."""
        return self._all(model_specs(model))

    def _all(self, specs: Mapping[str, Spec]) -> dict[str, Layout]:
        layers = cache(lambda stages: stages.stage_of_layer(specs))
        return {name: self._layout(name, spec, layers) for name, spec in specs.items()}

    def _layout(self, name: str, spec: Spec, layers: Callable[[Stages], list[int]]) -> Layout:
        index = self._match(name)
        pattern, rule = self._rules[index]
        try:
            return self._placed(index, spec, self._stages_of(name, rule, layers))
        except ValueError:
            with within(f"{self._origin}[tensors] {brief(pattern)}, for tensor {brief(name)}"):
                raise

    def _match(self, name: str) -> int:
        exact = self._exact.get(name, len(self._rules))
        for index, pattern in self._wild:
            if index > exact:
                break
            if pattern.match(name):
                return index
        if exact == len(self._rules):
            raise PlanError(
                f"{self._origin}no pattern in [tensors] matches {brief(name)}; add one (case "
                'matters), or end with "*" = "R" to replicate the rest'
            )
        return exact

    def _stages_of(
        self, name: str, rule: Rule, layers: Callable[[Stages], list[int]]
    ) -> tuple[int, ...] | None:
        stages = self._stages
        if stages is None or stages.count == 1:
            return None
        if rule.has_stage:
            return rule.stages(0)
        if (layer := stages.layer_of(name)) is None:
            raise PlanError(
                "the name has no layer number where the pattern in [stages] expects one; "
                'give the rule a stage: "first", "last", "all" or a number'
            )
        if layer >= len(stage_of := layers(stages)):
            raise PlanError(f"[stages] has layers 0 to {len(stage_of) - 1}, and no layer {layer}")
        return rule.stages(stage_of[layer])

    def _placed(self, index: int, spec: Spec, stages: tuple[int, ...] | None) -> Layout:
        """Return a layout from the cache, so that equal tensors share one object."""
        if (found := self._layouts.get((index, spec, stages))) is None:
            if stages is None or self._stages is None:
                found = self._rules[index][1].layout(*spec)
            else:
                ranks = stage_mesh(self.mesh, self._stages.axis, stages)
                found = moved_to(self._placed(index, spec, None), ranks)
            self._layouts[index, spec, stages] = found
        return found

    def __repr__(self) -> str:
        return f"<Rules {self._origin}{len(self._rules)} patterns on mesh {self.mesh}>"


Placing = Rules | Mapping[str, Layout]


def layouts_of(specs: Mapping[str, Spec], placing: Placing, what: str) -> Mapping[str, Layout]:
    """Return the layouts of a model's tensors, from rules or from a dict that has them all."""
    if isinstance(placing, Rules):
        return placing._all(specs)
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
        ranks = at + ranks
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
    elif mesh._ranks != range(mesh.size):
        grid = ProcessMesh.from_shape(grid.shape, ranks=mesh._ranks)
    return ProcessMesh(
        grid.mesh.transpose(list(map(order.index, range(mesh.ndim)))), mesh.dim_names
    )
