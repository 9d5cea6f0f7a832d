"""The names, shapes and dtypes of a checkpoint's tensors, without reading their data."""

from typing import Any

import numpy as np

from planner.checkpoint.budget import Budget
from planner.checkpoint.finding import PathLike, find, path_text, read_index
from planner.checkpoint.tensorfile import dtype_of, read_header


def read_shapes(path: PathLike) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
    """Return {name: (shape, dtype)} for a safetensors file or a Hugging Face folder.

    Only headers are read, so files that were cut off after their headers will do.
    """
    budget = Budget()
    kind, first = find(path_text(path))
    return {
        name: (entry.shape, dtype_of(entry.code))
        for file in (read_index(first, budget) if kind == "index" else [first])
        for name, entry in read_header(file, budget, need_data=False).entries.items()
    }
