"""Open a checkpoint as its files describe it, or as `--from RULES` does."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from planner.checkpoint.budget import Budget
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.chunks.coverage import check_complete
from planner.checkpoint.chunks.source import Source, read_contents
from planner.checkpoint.folders.finding import find
from planner.checkpoint.folders.names import CONFIG, has_manifest
from planner.checkpoint.folders.run_folders import config_beside, model_folder
from planner.checkpoint.inputs.against_model import worth_saying
from planner.checkpoint.inputs.by_rules import check_agreement, contents_by_rules
from planner.checkpoint.output.targets import RulesLike, as_rules, check_packing
from planner.checkpoint.storage.files import PathLike, is_folder, path_text
from planner.errors import PlanError
from planner.model.families import Config, config_document
from planner.units import parse_bytes

if TYPE_CHECKING:
    from planner.model.rules.rules import Rules


class Input:
    """A checkpoint's path, its model's config, and the rules that its files follow, if given.

    The config is `config`, or else the config.json with the files, or else that in `assets`.
    `config_file` is the file that has it. `config` is what `Rules.load` and `read_config` take.
    """

    def __init__(
        self,
        path: PathLike,
        rules: RulesLike | None = None,
        files: str | None = None,
        config: PathLike | None = None,
        assets: str | None = None,
    ) -> None:
        self.path = path_text(path)
        if rules is None and files is not None:
            raise PlanError("--from-files needs --from, with the rules that the files follow")
        self.config_file = config_beside(self.path)
        self.config: Config = model_folder(self.path) or "."
        if config is not None:
            given = path_text(config)
            self.config_file = posixpath.join(given, CONFIG) if is_folder(given) else given
            if not (document := self.config_document()):
                raise PlanError(f"the model config {self.config_file} is empty")
            self.config = document
        elif self.config_file is None and assets is not None and config_beside(assets):
            self.config_file, self.config = config_beside(assets), model_folder(assets)
        self.rules = None if rules is None else as_rules(rules, self.config)
        self._files = files

    def config_document(self) -> dict[str, Any]:
        """Return the config as its file has it, or {} if there is none."""
        return {} if self.config_file is None else config_document(self.config_file)

    @property
    def described_by(self) -> Rules | None:
        """The rules that the whole shapes come from, if any."""
        return None if has_manifest(self.path) else self.rules

    def worth_saying(self, unchecked: str, names: Iterable[str]) -> str:
        """Return what was left unchecked, if it gives cause for doubt about these files."""
        return worth_saying(unchecked, names, from_rules=self.described_by is not None)

    def contents(self, max_memory: int | str = 2**62) -> Contents:
        """Describe the logical tensors, whether or not they are complete."""
        budget = Budget(parse_bytes(max_memory) if isinstance(max_memory, str) else max_memory)
        rules = self.described_by
        if rules is None:
            return read_contents(find(self.path), budget)
        return contents_by_rules(self.path, rules, self._files, budget)

    def open(self, max_memory: int | str = 2**62, *, lazily: bool = False) -> Source:
        """Open the checkpoint, and refuse it unless it is complete.

        With `lazily`, the header of a file that a manifest describes waits until it is needed.
        """
        check_complete(contents := self.contents(max_memory))
        source = Source(contents)
        if not lazily:
            source.attach_all()
        if self.rules is not None and self.described_by is None:
            check_agreement(source, self.rules, self.path)
        for name, (layout, code, _) in source.tensors.items():
            check_packing(name, code, layout)
        return source
