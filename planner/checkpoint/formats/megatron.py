"""What Megatron saves around its tensors: the run's `args`, and a folder for each rank.

    iter_0000010/common.pt                                torch_dist: the args, beside `.metadata`
    iter_0000010/mp_rank_01_003_002/model_optim_rng.pt    torch: the rank at tp=1, pp=3 and ep=2

The numbers for pp and ep are left out of a folder's name where that degree is 1. What the args and
the arrays mean is for the rules to say.
"""

from __future__ import annotations

import copy
import posixpath
from contextlib import closing
from typing import TYPE_CHECKING, Any

from planner.checkpoint.budget import Budget
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.errors import CheckpointError, file_errors
from planner.checkpoint.folders.names import in_folder
from planner.checkpoint.formats.pickled import open_torch_file
from planner.checkpoint.formats.unpickling.torch_file import TorchFile
from planner.checkpoint.formats.unpickling.values import described
from planner.checkpoint.storage.files import is_file, is_folder, listing
from planner.errors import PlanError

if TYPE_CHECKING:
    from planner.model.rules.rules import Rules

_RANK_FILE = "model_optim_rng.pt"
_DEGREES = {
    "pp": "pipeline_model_parallel_size",
    "ep": "expert_model_parallel_size",
    "tp": "tensor_model_parallel_size",
}


def saved_args(saved: TorchFile) -> dict[str, Any]:
    """Return the `args` in a file, or {}. A value that is no number or text is only described."""
    args = saved.value.get("args") if type(saved.value) is dict else None
    args = getattr(args, "state", args)  # an argparse.Namespace, or a dict
    if type(args) is not dict:
        return {}
    found: dict[str, Any] = {
        key: value if isinstance(value, int | float | str) else described(value)
        for key, value in args.items()
        if value is not None
    }
    # Without this flag, num_query_groups keeps a default of 1 that the model never sees.
    if found.get("group_query_attention") is False:
        found["num_query_groups"] = found.get("num_attention_heads")
    return found


def for_rank_folders(folder: str, rules: Rules, budget: Budget) -> tuple[Rules, str | None]:
    """Return the rules at the degrees of a folder of mp_rank_* folders, and its files' pattern.

    For any other folder, or rules with other axes, return the same rules and None.
    """
    names = listing(folder) if is_folder(folder) else []
    files = (posixpath.join(name, _RANK_FILE) for name in names if name.startswith("mp_rank_"))
    first = next((it for it in files if is_file(posixpath.join(folder, it))), None)
    if first is None or not _DEGREES.keys() <= set(rules.mesh.dim_names):
        return rules, None
    contents = Contents(copy.copy(budget))
    with closing(contents.inputs), file_errors(f"read {folder}"):
        args = saved_args(open_torch_file(in_folder(folder, first), contents)[1])
    degrees = {axis: args[key] for axis, key in _DEGREES.items() if type(args.get(key)) is int}
    try:
        if not rules.grid.given_axes:
            rules = rules.with_axes({"tp": 1} | degrees)
        rules = rules.for_args(args)
    except PlanError as error:
        raise CheckpointError(str(error)) from None
    given = dict(zip(rules.mesh.dim_names, rules.mesh.shape))
    if rules.experts is not None:
        given["ep"] = rules.experts.groups
    if any(given[axis] != degree for axis, degree in degrees.items()):
        sizes = ",".join(f"{axis}={degree}" for axis, degree in degrees.items())
        raise CheckpointError(f"{folder} was saved with {sizes}; give --from those sizes")
    numbers = "".join(f"_{{{axis}}}" for axis in ("pp", "ep") if given[axis] > 1)
    if first.partition("/")[0].count("_") != 2 + numbers.count("_"):
        return rules, None  # they are named in another way, so the user has to say how
    return rules, f"mp_rank_{{tp}}{numbers}/{_RANK_FILE}"
