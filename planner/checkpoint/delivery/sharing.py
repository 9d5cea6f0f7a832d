"""Make one conversion of the calls that several ranks make, once they are known to be the same."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from placements import __version__
from planner.checkpoint.chunks.source import Source
from planner.checkpoint.delivery.ranks import Ranks
from planner.checkpoint.output.interface import Writer
from planner.checkpoint.storage.files import one_view

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_CALLED = {"path": "inputs", "out": "outputs"}


def shared(convert: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Let all ranks of a function's `comm` call it together. It gets their `Ranks` as `comm`."""

    @functools.wraps(convert)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        ranks = Ranks(kwargs.get("comm"), "convert")
        with one_view(), ranks.together():
            bound = inspect.signature(convert).bind(*args, **kwargs)
            bound.apply_defaults()
            given = bound.arguments
            ranks.agree({"versions of reshard": __version__}, "install one on all the hosts")
            ranks.agree(
                {
                    _CALLED.get(name, f"values of {name}"): _comparable(value)
                    for name, value in given.items()
                    if name not in ("comm", "progress")
                },
                "they share one conversion, so all need the same arguments",
            )
            given["comm"] = ranks
            if (progress := given["progress"]) is not None:
                # A rank sees only its own bytes, and they stand for the others'.
                given["progress"] = lambda done, total: progress(
                    min(done * ranks.size, total), total
                )
            return convert(*bound.args, **bound.kwargs)

    return call


def _comparable(value: object) -> object:
    if hasattr(value, "__fspath__"):
        return value.__fspath__()
    return sorted(value, key=str) if isinstance(value, set | frozenset) else value


def check_same_files(
    ranks: Ranks, source: Source, writer: Writer, config: Mapping[str, Any], *rules: object
) -> None:
    """Refuse ranks whose equal arguments name different things, as paths on two hosts may."""
    if ranks.size == 1:
        return
    stamps = [source.inputs.stamp(number) for number in range(len(source.inputs.paths))]
    ranks.agree(
        {
            "input files (by their sizes and times)": [(it.size, it.modified) for it in stamps],
            "configs": config,
            **dict(zip(("rules for --from", "rules for --to"), rules)),
            "tensors": {name: tensor.layout for name, tensor in source.tensors.items()},
            "output files": writer.files,
        },
        "every host must see the same files under the same paths",
    )


def idle_note(ranks: Ranks, files: int) -> str:
    """Say so if there are fewer files than ranks."""
    if files >= ranks.size:
        return ""
    return (
        f"a file is written by one rank, so {ranks.size - files} of the {ranks.size} ranks had none"
    )
