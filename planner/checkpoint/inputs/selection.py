"""Choose, rename and cast the tensors of an open checkpoint, before any of them is read."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from placements.dtypes import as_dtype
from placements.errors import brief
from planner.checkpoint.chunks.source import Source, whole_tensor
from planner.checkpoint.errors import tensor_named
from planner.checkpoint.formats.manifest import Tensor
from planner.checkpoint.formats.tensorfile import FLOATS, check_name, dtype_of
from planner.errors import PlanError, within
from planner.model.families import kept_wide
from planner.model.names import is_training_state
from planner.model.rules.scales import weight_of

Patterns = str | Iterable[str] | None


def names_text(names: Collection[str]) -> str:
    """Return the first few of some names, and how many more there are."""
    shown = [repr(name[:200]) for name, _ in zip(names, range(3))]
    return ", ".join(shown) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def rename(source: Source, names: Mapping[str, str]) -> None:
    """Keep only the tensors in `names`, each under its new name."""
    old_names: dict[str, str] = {}
    for old, new in names.items():
        check_name(new, f"the new name of {tensor_named(old)}")
        if old_names.setdefault(new, old) != old:
            raise PlanError(
                f"{tensor_named(old_names[new])} and {tensor_named(old)} would both be named "
                f"{new!r}; leave one out with --drop"
            )
    source.tensors = {new: source.tensors[old] for new, old in old_names.items()}
    source.origins = {new: source.origin(old) for new, old in old_names.items()}


def keep_only(source: Source, names: Iterable[str]) -> None:
    """Leave out every tensor but these."""
    rename(source, {name: name for name in names})


def select(source: Source, only: Patterns, drop: Patterns, strip_prefix: str | None) -> bool:
    """Apply --only and --drop to the input's names, then --strip-prefix. Tell if any was given."""
    kept = _matching(source.tensors, only, "--only")
    dropped = _matching(source.tensors, drop, "--drop")
    if not (kept or dropped or strip_prefix):
        return False
    names = [name for name in source.tensors if (not kept or name in kept) and name not in dropped]
    if not names:
        raise PlanError("--only and --drop leave no tensor")
    prefix = strip_prefix or ""
    if not isinstance(prefix, str) or not any(name.startswith(prefix) for name in names):
        raise PlanError(
            f"no name starts with --strip-prefix {brief(prefix)}; they are {names_text(names)}"
        )
    # "model" stands for "model.", as no name should be left with a dot in front.
    if prefix and not prefix.endswith(".") and any(it.startswith(f"{prefix}.") for it in names):
        prefix += "."
    rename(source, {name: name.removeprefix(prefix) for name in names})
    return True


def _matching(names: Collection[str], patterns: Patterns, flag: str) -> set[str]:
    if patterns is None:
        return set()
    found: set[str] = set()
    for pattern in patterns if isinstance(patterns, list | tuple | set) else [patterns]:
        if not isinstance(pattern, str):
            raise PlanError(f"{flag} takes patterns such as 'model.*', not {brief(pattern)}")
        if not (matched := [name for name in names if fnmatch.fnmatchcase(name, pattern)]):
            raise PlanError(
                f"{flag} {brief(pattern)} matches no tensor; the names are {names_text(names)}, "
                "and * stands for any text"
            )
        found.update(matched)
    return found


def float_code(dtype: Any) -> str:
    """Return the safetensors type for --dtype."""
    with within("--dtype"):
        wanted = as_dtype(dtype)
    if (code := next((code for code in FLOATS if dtype_of(code) == wanted), None)) is None:
        raise PlanError(
            f"--dtype takes float16, bfloat16, float32 or float64, and not {wanted}: a cast to "
            "anything else is quantising, which needs scales"
        )
    return code


def cast(source: Source, code: str, config: Mapping[str, Any], asked: Patterns) -> str:
    """Have floats read as another type. Return a note on the weights that are not, or "".

    Training state, and what the family keeps in float32, are cast only if they match `asked`.
    """
    tensors = source.tensors
    floats = [name for name, it in tensors.items() if it.code in FLOATS]
    scales = [name for name in floats if _is_quantised(name, tensors)]
    if scales:  # a quantised model has scales with no weight beside them, such as the KV cache's
        scales += [name for name in tensors if name.endswith((".k_scale", ".v_scale", ".q_scale"))]
    is_kept, named = kept_wide(config, dtype_of(code)), _matching(tensors, asked, "--also-cast")
    # --strip-prefix may have taken "optimizer." off a name.
    state = {n for n in floats if any(map(is_training_state, (n, source.origin(n))))}
    wide = [name for name in floats if is_kept(name) and name not in state and name not in named]
    if floats and state.issuperset(floats) and not named:
        raise PlanError(
            "--dtype would cast nothing, as it leaves an optimizer's state alone; name the "
            "tensors to cast, as in --also-cast '*exp_avg*'"
        )
    for name in set(floats).difference(scales, wide, state - named):
        if tensors[name].code != code:
            tensors[name] = whole_tensor(code, tensors[name].layout.shape)
    if not (kept := [name for name in scales + wide if tensors[name].code != code]):
        return ""
    why = "they go with quantised weights" if scales else "the family keeps them in float32"
    return f"these keep their dtypes, as {why}: {names_text(kept)}"


def _is_quantised(name: str, tensors: Mapping[str, Tensor]) -> bool:
    """Tell whether floats are a quantised weight's scales, or only the container of its bits."""
    # bitsandbytes names a weight's tables after it, and may pack the weight itself into floats.
    if f"{name}.absmax" in tensors or f"{name.rpartition('.')[0]}.absmax" in tensors:
        return True
    if (weight := weight_of(name, tensors)) is not None:
        return tensors[weight].code not in FLOATS
    return name.rpartition(".")[2].startswith("weight_scale")  # its weight was left out
