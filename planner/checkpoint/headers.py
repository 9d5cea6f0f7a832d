"""The names, shapes and dtypes of a checkpoint's tensors, without reading their data."""

from typing import Any

import numpy as np

from placements import Layout
from planner.checkpoint.budget import Budget
from planner.checkpoint.chunks.source import open_source
from planner.checkpoint.storage.files import PathLike, one_view, path_text


@one_view()
def read_layouts(path: PathLike) -> dict[str, Layout]:
    """Return how each tensor is stored. An unsharded one is whole on rank 0."""
    source = open_source(path_text(path), Budget(), need_data=False)
    return {name: tensor.layout for name, tensor in source.tensors.items()}


def read_shapes(path: PathLike) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
    """Return {name: (shape, dtype)} for a checkpoint of any format that records its layout.

    Shapes are those of whole tensors. Only headers are read, so files that end there will do.
    """
    return {name: (layout.shape, layout.dtype) for name, layout in read_layouts(path).items()}
