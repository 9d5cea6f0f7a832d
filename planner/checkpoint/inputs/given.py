"""Open a checkpoint as its files describe it, or as `--from RULES` does."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING, Any

from planner.checkpoint.budget import Budget
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.chunks.coverage import check_complete
from planner.checkpoint.chunks.source import Source, read_contents
from planner.checkpoint.errors import UnknownState, file_errors
from planner.checkpoint.folders.configs import config_at, config_document
from planner.checkpoint.folders.finding import find
from planner.checkpoint.folders.names import CONFIG, has_manifest
from planner.checkpoint.folders.run_folders import config_beside, model_folder
from planner.checkpoint.headers import read_shapes
from planner.checkpoint.inputs.against_model import Checked, check_files
from planner.checkpoint.inputs.by_rules import check_agreement, contents_by_rules
from planner.checkpoint.output.targets import RulesLike, as_rules, check_packing
from planner.checkpoint.storage.files import PathLike, is_folder, path_text
from planner.errors import PlanError
from planner.extras import installing
from planner.model.families import read_config
from planner.model.families.family import Expected, Family
from planner.model.names import HEAD

if TYPE_CHECKING:
    from planner.model.rules.rules import Placing, Rules


class Input:
    """A checkpoint's path, its model's config, and the rules that its files follow, if given.

    The config is `config`, or else the config.json with the files, or else that in `assets`.
    """

    def __init__(
        self,
        path: PathLike,
        rules: RulesLike | None = None,
        files: str | None = None,
        config: PathLike | Mapping[str, Any] | None = None,
        assets: str | None = None,
    ) -> None:
        self.path, self._files, self._assets = path_text(path), files, assets
        if rules is None and files is not None:
            raise PlanError("--from-files needs --from, with the rules that the files follow")
        self.config_file = config_beside(self.path)
        if isinstance(config, Mapping):
            self.config = read_config(config)
        elif config is not None:
            given = path_text(config)
            self.config_file = posixpath.join(given, CONFIG) if is_folder(given) else given
            if not (document := config_document(self.config_file)):
                raise PlanError(f"the model config {self.config_file} is empty")
            self.config = read_config(document)
        elif self.config_file is None and assets is not None and config_beside(assets):
            self.config_file, self.config = config_beside(assets), config_at(model_folder(assets))
        else:
            folder = model_folder(self.path) or "."
            self.config = config_at(folder) if is_folder(folder) else read_config(None)
        self.rules = None if rules is None else as_rules(rules, self.config)

    @property
    def described_by(self) -> Rules | None:
        """The rules that the whole shapes come from, if any."""
        return None if has_manifest(self.path) else self.rules

    @cached_property
    def in_assets(self) -> Family | None:
        """The model that the headers of any weights in `assets` describe."""
        if self._assets is None or not self.config:
            return None
        try:
            shapes = read_shapes(self._assets)
        except PlanError:
            return None  # it need not have any
        family = Family(self.config)
        family.tensors = {name: Expected(shape) for name, (shape, _) in shapes.items()}
        family.if_renamed = (
            ". Or the tensors have the names that transformers gives them in memory, which the "
            f"files of --assets do not show and the hf extra does: {installing('hf')}"
        )
        if HEAD not in str(list(shapes)):
            family.tie_by_usual_names(self.config, shapes)
        return family

    def check(self, source: Source, to: Placing | None, *, allow_partial: bool) -> Checked:
        """Check the opened checkpoint against its model. `to` is where its tensors will go."""
        rules = [it for it in (self.described_by, to) if not isinstance(it, Mapping | None)]
        found = check_files(
            self.path,
            source.specs(),
            source.inputs.paths,
            self.config,
            rules,
            allow_partial=allow_partial,
            from_rules=self.described_by is not None,
            last_resort=self.in_assets,
        )
        if not found.unchecked or source.contents.shapes_recorded:
            return found
        more = "; this format records no whole shapes, so a lost last rank would not show"
        return Checked(found.model, found.unchecked + more, found.unchecked + more)

    def contents(self, max_memory: int | str = 2**62) -> Contents:
        """Describe the logical tensors, whether or not they are complete."""
        budget = Budget(max_memory)
        rules = self.described_by
        if rules is None:
            return read_contents(find(self.path), budget)
        return contents_by_rules(self.path, rules, self._files, budget)

    def open(
        self, max_memory: int | str = 2**62, *, lazily: bool = False, optimizer: bool = False
    ) -> Source:
        """Open the checkpoint, and refuse it unless it is complete.

        With `lazily`, the header of a file that a manifest describes waits until it is needed.
        With `optimizer`, state that ZeRO or verl keeps apart from the model is there too.
        """
        check_complete(contents := self.contents(max_memory))
        if optimizer and contents.add_optimizer is not None:
            self._add_optimizer(contents, contents.add_optimizer)
        source = Source(contents)
        if not lazily:
            source.attach_all()
        if self.rules is not None and self.described_by is None:
            check_agreement(source, self.rules, self.path)
        for name, (layout, code, _) in source.tensors.items():
            check_packing(name, code, layout)
        return source

    def _add_optimizer(self, contents: Contents, add: Callable[[], None]) -> None:
        try:
            with closing(contents.inputs), file_errors(f"read {self.path}"):
                add()
            check_complete(contents)
            contents.add_optimizer = None
        except UnknownState as error:
            contents.unknown_optimizer = str(error)
        except PlanError as error:
            advice = "--hf and --no-optimizer take the weights alone"
            raise type(error)(f"{error}; {advice}") from None
