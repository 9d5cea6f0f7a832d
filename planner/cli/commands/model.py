"""`reshard model`: plan every tensor of a model, from its shapes alone."""

from __future__ import annotations

import json
import posixpath
import re
from typing import NamedTuple

import click

from planner.checkpoint.budget import Budget
from planner.checkpoint.chunks.source import open_source
from planner.checkpoint.folders.configs import config_at
from planner.checkpoint.folders.finding import find
from planner.checkpoint.folders.names import MANIFEST
from planner.checkpoint.folders.run_folders import model_folder
from planner.checkpoint.inputs.against_model import check_files
from planner.checkpoint.inputs.translation import left_out_notes
from planner.checkpoint.storage.files import (
    exists,
    is_file,
    is_folder,
    names_below,
    one_view,
    path_text,
    read_range,
    read_text,
)
from planner.cli import options
from planner.cli.checkpoints import partial_option, print_notes
from planner.cost.topology import Topology
from planner.errors import within
from planner.files import note_input, parse_json
from planner.model.families.config import ModelConfig, is_config, read_config
from planner.model.from_config import config_specs
from planner.model.plans.lists import list_files
from planner.model.plans.plan import DEFAULT_SCRATCH, plan_model
from planner.model.plans.report import model_table, model_text
from planner.model.rules.documents import shipped_names
from planner.model.rules.naming import named_for
from planner.model.rules.rules import Rules
from planner.model.tensors import MAX_TENSORS, Spec, model_specs
from planner.outputs import Outputs
from planner.units import parse_bytes

_OF_CHECKPOINT = re.compile(r"(\.(safetensors|bin|pth?|ckpt|distcp|pdparams)|^manifest\.json)$")


@click.command("model")
@click.argument("model")
@click.option(
    "--src",
    required=True,
    metavar="RULES",
    help=f"A rules file, or {', '.join(shipped_names())} with sizes, as in auto:pp=2,tp=4.",
)
@click.option("--dst", required=True, metavar="RULES", help="The rules to reach.")
@options.topology_option
@click.option(
    "--max-scratch",
    metavar="SIZE",
    callback=options.reading(parse_bytes),
    help="The most that a rank needs beyond its shards.  [default: 1GiB]",
)
@click.option(
    "--top",
    type=click.IntRange(0, MAX_TENSORS),
    default=10,
    show_default=True,
    metavar="N",
    help="How many of the costliest tensors to list.",
)
@click.option("--all-ranks", is_flag=True, help="Print a row for every rank.")
@click.option(
    "--lists", metavar="DIR", help="Write each rank's sends and receives to a new folder."
)
@partial_option
@options.html_option
@options.format_option("text", "json")
@one_view()
def command(
    model: str,
    src: str,
    dst: str,
    topology: Topology | None,
    max_scratch: int | None,
    top: int,
    all_ranks: bool,
    lists: str | None,
    html: str | None,
    form: str,
    allow_partial: bool,
) -> None:
    """Plan a whole model's move from one set of rules to another.

    MODEL is a config.json, a Hugging Face folder, any checkpoint that records its layout,
    or JSON such as {"fc.weight": {"shape": [8, 4], "dtype": "bfloat16"}}. No weights
    are read.

    \b
    Example:
      reshard model SmolLM2-135M --src auto:pp=2,dp=4 --dst vllm:tp=3@8-10
    """
    folder = model_folder(model := path_text(model)) or "."
    note_input(posixpath.join(folder, "config.json"))
    limit = DEFAULT_SCRATCH if max_scratch is None else max_scratch
    specs, files, config = _shapes(model)
    keys = config or config_at(folder)
    rules, doubt = [Rules.load(path, config=keys) for path in (src, dst)], ""
    if config is None:
        held, _, doubt = check_files(model, specs, files, keys, rules, allow_partial=allow_partial)
        if named := named_for(rules, specs, held):
            specs = named.tensors
            print_notes(*left_out_notes(named.aside), err=True)
    else:  # the tensors are the config's own, so only the rules' sizes can disagree with it
        for each in rules:
            each.check_sizes(specs, config, allow_partial=allow_partial)
    plan = plan_model(
        specs, *rules, topology=topology, max_scratch=limit, allow_partial=allow_partial
    )
    if form == "json":
        report = json.dumps(model_table(plan, top=top), indent=2)
    else:
        report = model_text(plan, top=top, all_ranks=all_ranks)
    with Outputs() as outputs:
        if lists is not None:
            outputs.folder(lists, "--lists", list_files(plan))
        if html is not None:
            from planner.pictures.model import model_page

            given = [("model", model)]
            for word, name, each in zip(("from", "to"), (src, dst), rules):
                given.append((word, f"{name} on mesh {each.mesh}"))
            page = model_page(plan, given, top=top, all_ranks=all_ranks)
            outputs.file(html, "--html", page)
    print_notes(doubt, err=True)  # stdout may be JSON
    click.echo(report)


class _Model(NamedTuple):
    """A model's tensors, and the checkpoint's files or else the config that they come from."""

    specs: dict[str, Spec]
    files: list[str]
    config: ModelConfig | None = None


def _shapes(path: str) -> _Model:
    if _has_only_config(path):
        path = posixpath.join(path, "config.json")
    if is_folder(path) or not _is_text(path):
        return _checkpoint_shapes(path)
    document = parse_json(read_text(path, "model"), f"model {path}")
    if isinstance(document, dict):
        if "weight_map" in document or posixpath.basename(path) == MANIFEST:
            return _checkpoint_shapes(path)
        document.pop("__metadata__", None)  # so that a safetensors header will do
    with within(path):
        if is_config(document):
            # A file's neighbours may say how it is quantised. A pipe has none.
            config = (
                config_at(path)
                if path.endswith(".json") and is_file(path)
                else read_config(document)
            )
            return _Model(config_specs(config), [], config)
        return _Model(model_specs(document), [])


def _has_only_config(path: str) -> bool:
    """Tell whether a folder has a config.json, and no weights or any part of a checkpoint."""
    return is_file(posixpath.join(path, "config.json")) and not any(
        _OF_CHECKPOINT.search(name) for name in names_below(path)
    )


def _checkpoint_shapes(path: str) -> _Model:
    source = open_source(path_text(path), Budget(), need_data=False)
    for file in (find(path).start, posixpath.join(path, MANIFEST), *source.inputs.paths):
        note_input(file)
    return _Model(source.specs(), source.inputs.paths)


def _is_text(path: str) -> bool:
    """Tell JSON from safetensors, which starts with a length whose last four bytes are zero."""
    if not is_file(path):
        return exists(path)  # a pipe, which can be read only once
    start = read_range(path, 0, 8)
    opens = start.lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n")[:1] in (b"{", b"")
    return start[4:] != bytes(4) and (opens or path.lower().endswith(".json"))
