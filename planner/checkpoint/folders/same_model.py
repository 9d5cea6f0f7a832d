"""Check that two sets of weights in one folder are one model, by a sample of their values.

A hub's snapshot has its model in several formats, and Trainer writes a 16-bit copy beside
DeepSpeed's master weights. But a file that an earlier save left behind has the same name.
"""

from __future__ import annotations

import posixpath
from collections.abc import Iterator

import numpy as np

from placements.regions import box_region, box_shape
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.chunks.reading import Buffers, TensorReader
from planner.checkpoint.chunks.slabs import Array, bits
from planner.checkpoint.errors import tensor_named
from planner.checkpoint.formats.tensorfile import FLOATS
from planner.errors import PlanError

_PLACEHOLDERS = ((0,), (1,))  # the shapes that ZeRO-3 leaves in a module
_MOST_TENSORS, _SAMPLE = 1000, 256
# One copy may be rounded to bfloat16, or have its smallest values lost to float16.
_RELATIVE, _ABSOLUTE = 2.0**-7, 2.0**-24


def check_same_model(chosen: Contents, path: str, twin: Contents, twin_path: str) -> None:
    """Refuse a twin that has other values. One that shares no tensor is noted as left out."""
    pairs, buffers = list(_shared(chosen, twin)), Buffers(8 * _SAMPLE)
    choose = "give the path of the one to read"
    for ours, theirs in pairs[:: len(pairs) // _MOST_TENSORS + 1]:
        is_same = chosen.tensors[ours].shape == twin.tensors[theirs].shape and np.allclose(
            _sample(chosen, ours, buffers),
            _sample(twin, theirs, buffers),
            _RELATIVE,
            _ABSOLUTE,
            equal_nan=True,
        )
        if not is_same:
            raise PlanError(
                f"{path} and {twin_path} are not one model: {tensor_named(ours)} differs between "
                f"them, so one is another model or is left from an earlier save; {choose}"
            )
    if pairs or twin.tensors.keys() <= chosen.tensors.keys() | chosen.aliases.keys():
        return
    if posixpath.basename(twin_path).startswith("adapter_model."):  # transformers would apply it
        raise PlanError(f"{twin_path} is an adapter, which {path} does not have in it; {choose}")
    chosen.notes.append(f"left out {twin_path}, which has other tensors than {path}")


def _shared(chosen: Contents, twin: Contents) -> Iterator[tuple[str, str]]:
    """Yield both names of each weight that the two have. The twin's may have a prefix."""
    for theirs, other in twin.tensors.items():
        if (
            not theirs.endswith("weight")
            or other.code not in FLOATS
            or other.shape in _PLACEHOLDERS
        ):
            continue
        if twin.transposed != chosen.transposed and len(other.shape) > 1:
            continue
        parts = [it for it in theirs.split(".") if it != "default"]  # PEFT saves without that
        endings = (".".join(parts[at:]) for at in range(len(parts)))
        if ours := next((name for name in endings if name in chosen.tensors), None):
            tensor = chosen.tensors[ours]
            if tensor.code in FLOATS and 0 not in (*tensor.shape, *other.shape):
                yield ours, theirs


def _sample(contents: Contents, name: str, buffers: Buffers) -> Array:
    """Return the start of a tensor's middle row. Its first row may be a padding token's zeros."""
    shape = contents.tensors[name].shape
    box = [(length // 2, length // 2 + 1) for length in shape[:-1]]
    box += [(0, min(length, _SAMPLE)) for length in shape[-1:]]
    reader = TensorReader(contents, name, buffers, 0)
    values = np.empty(box_shape(box), reader.dtype)
    reader.read(box_region(box), bits(values))
    with np.errstate(invalid="ignore"):
        return values.astype(np.float64)
