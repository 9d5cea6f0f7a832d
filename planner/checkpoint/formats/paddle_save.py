"""A file of paddle.save, such as model_state.pdparams: a pickle of dicts of NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from placements.regions import c_strides
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.folders.names import PADDLE_SUFFIXES
from planner.checkpoint.formats.pickled import (
    add_other,
    add_view,
    open_file,
)
from planner.checkpoint.formats.tensorfile import data_size
from planner.checkpoint.formats.unpickling.machine import Machine
from planner.checkpoint.formats.unpickling.torch_file import View
from planner.checkpoint.formats.unpickling.trees import Tree
from planner.checkpoint.formats.unpickling.values import (
    Span,
    counts,
    described,
    is_a,
    sequence,
    text,
)
from planner.checkpoint.formats.whole_files import read_indexed, refuse_one_rank
from planner.errors import PlanError

_INDEX = ".pdparams.index.json"
_NAME_TABLE = "StructuredToParameterName@@"
_CODES = {f"{kind}{n}": f"{kind.upper()}{8 * n}" for kind in "iu" for n in (1, 2, 4, 8)}
# Paddle gives bfloat16 to NumPy as uint16, and loads every uint16 as bfloat16.
_CODES |= {"u2": "BF16", "f2": "F16", "f4": "F32", "f8": "F64", "b1": "BOOL", "c8": "C64"}
_SAVE_AGAIN = "load it with Paddle, and save it again with protocol=4"


def recognise(path: str) -> bool:
    """Accept a file by its suffix."""
    return path.lower().endswith((*PADDLE_SUFFIXES, _INDEX))


def claim(folder: str, names: list[str]) -> list[str]:
    """Take the files of weights and their indexes, and not an optimizer's .pdopt."""
    return [name for name in names if name.endswith((".pdparams", _INDEX))]


def read(path: str, contents: Contents) -> None:
    """Describe a file, or the files of an index."""
    if path.endswith(_INDEX):
        read_indexed(path, contents, lambda file: _add_file(file, contents))
        return
    refuse_one_rank(path)
    if not _add_file(path, contents):
        raise PlanError(f"{path} has no array in its dicts and lists")


def read_file(path: str, contents: Contents) -> None:
    """Describe the arrays of one file."""
    _add_file(path, contents)


def _add_file(path: str, contents: Contents) -> list[str]:
    contents.transposed = True
    names = []
    for name, leaf in leaves(path, contents):
        if isinstance(leaf, View):
            add_view(contents, name, contents.add_file(path), leaf)
            names.append(name)
        else:
            add_other(contents, name, leaf, path)
    return names


def leaves(path: str, contents: Contents) -> Iterator[tuple[str, Any]]:
    """Yield a file's leaves as `Tree.leaves` does, with a View for each array."""
    machine = Machine(open_file(path, contents)[1], contents.budget)
    value = machine.load()
    if isinstance(value, dict) and "UnpackBigParamInfor@@" in value:
        raise PlanError(f"{path} has large arrays in slices, as old protocols need; {_SAVE_AGAIN}")
    tree = Tree(path, machine.opcodes + machine.extra_bytes // 64, _is_array)
    table = value.pop(_NAME_TABLE, None) if isinstance(value, dict) else None
    for name, leaf in tree.leaves(value):
        yield name, _view(leaf, f"{tensor_named(name)} in {path}") if _is_array(leaf) else leaf
    if table:
        yield _NAME_TABLE, {name: it for name, it in tree.leaves(table) if type(it) is str}


def _array_in(value: Any) -> Any:
    """Paddle saves a nested Tensor as (its name, an array), and a DenseTensor as a call of eval."""
    if type(value) is tuple and len(value) == 2 and type(value[0]) is str:
        return value[1]
    if is_a(value, "eval") and len(value.args or ()) == 2 and type(value.args[1]) is dict:
        return value.args[1].get("data")
    return value


def _is_array(value: Any) -> bool:
    return is_a(_array_in(value), "_reconstruct")


def _view(value: Any, what: str) -> View:
    _, lengths, dtype, is_fortran, data = sequence(_array_in(value).state, what, 5)[:5]
    shape = counts(lengths, f"the shape of {what}")
    if not is_a(dtype, "dtype"):
        raise CheckpointError(f"{what} has {described(dtype)} for a dtype")
    kind = text(sequence(dtype.args, what, 1)[0], f"the dtype of {what}")
    order = text(sequence(dtype.state, what, 2)[1], f"the byte order of {what}")
    if kind not in _CODES or order not in ("<", "|"):
        raise PlanError(f"{what} is {described(order + kind)}, which safetensors cannot store")
    if 0 in shape:
        return View(_CODES[kind], shape, c_strides(shape), 0)
    if is_a(data, "encode"):
        raise PlanError(f"{what} is stored as text, as protocol 2 has it; {_SAVE_AGAIN}")
    if not isinstance(data, Span) or data.length != data_size(_CODES[kind], shape):
        raise CheckpointError(
            f"{what} has {described(data)} for its {math.prod(shape)} elements of {_CODES[kind]}"
        )
    strides = c_strides(shape[::-1])[::-1] if is_fortran else c_strides(shape)
    return View(_CODES[kind], shape, strides, data.start)
