"""Decide whether the rows past a vocabulary's end are padding, or tokens that a config misses.

Engines pad with zeros. Megatron pads with rows that it initialises and trains like any others, and
so looks just like a model that was given more tokens. Only its saved `args` tell the two apart.
"""

from __future__ import annotations

import numpy as np

from placements.regions import box_region, box_shape, hull, whole_box
from planner.checkpoint.chunks.contents import Contents, Padded
from planner.checkpoint.chunks.reading import TensorReader
from planner.checkpoint.chunks.slabs import Slab, bits, slabs_of_box
from planner.checkpoint.chunks.source import Source, whole_tensor
from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.formats.manifest import Tensor
from planner.checkpoint.inputs.selection import names_text
from planner.errors import PlanError
from planner.model.families import ModelConfig
from planner.model.logical import logical
from planner.model.names import has_row_for_each_token

_SLAB_ELEMENTS = 2**16


def check_padding(source: Source) -> None:
    """Refuse to leave out trained rows as padding, of the tensors that are to be read."""
    contents, kept = source.contents, {source.origin(name) for name in source.tensors}
    for padded in contents.padded:
        if padded.tensor not in kept:
            continue
        rows, saved = contents.tensors[padded.tensor].shape[0], contents.saved_vocabulary
        if (saved is None or saved > rows) and not _is_zero_padding(source, padded):
            why = f"the run's args say {saved}" if saved else "nothing shows that they are padding"
            raise CheckpointError(
                f"{tensor_named(padded.tensor)} should have {rows} rows, and the files have more, "
                f"which are not zero: {why}. If tokens were added, give the --config that counts "
                "them; to cut the rows off, add --trim-vocab (trim_vocab=True)"
            )


def _is_zero_padding(source: Source, padded: Padded) -> bool:
    arrays = Contents(source.budget)
    arrays.inputs, arrays.tensors = source.inputs, {padded.tensor: padded.array}
    reader = TensorReader(arrays, padded.tensor, source.buffers, 0)
    return all(_is_zero(reader, hull(region)) for region in padded.regions)


def _is_zero(reader: TensorReader, box: Slab) -> bool:
    for slab in slabs_of_box(box, _SLAB_ELEMENTS):
        values = np.empty(box_shape(slab), reader.dtype)
        reader.read(box_region(slab), bits(values))
        if values.any():
            return False
    return True


def trim_vocabulary(source: Source, config: ModelConfig) -> str:
    """Cut the embedding and the head to the vocabulary, whatever they hold. Return a note."""
    contents, rows = source.contents, config.get("vocab_size")
    cut = dict.fromkeys(padded.tensor for padded in contents.padded)  # by the rules of --from
    if type(rows) is not int and not cut:
        raise PlanError("--trim-vocab needs the model's config, with its vocab_size; give --config")
    contents.padded = []
    for name, shorter in _shortened(source, config, by_usual_names=True).items():
        source.tensors[name], cut[name] = shorter, None
    return f"cut off the rows past the vocabulary, in {names_text(cut)}" if cut else ""


def trim_zero_rows(source: Source, config: ModelConfig) -> None:
    """Cut off the rows past the vocabulary where they are all zero, if the family has no more."""
    for name, shorter in _shortened(source, config, by_usual_names=False).items():
        shape = source.tensors[name].layout.shape
        surplus = ((shorter.layout.shape[0], shape[0]), *whole_box(shape[1:]))
        if _is_zero(source.reader(name, 0), surplus):
            source.tensors[name] = shorter


def _shortened(source: Source, config: ModelConfig, *, by_usual_names: bool) -> dict[str, Tensor]:
    """Return the embeddings and heads that have rows past the vocabulary, as they would be cut.

    In a model that is not known, only their usual names can show which tensors those are.
    """
    rows = config.get("vocab_size")
    if type(rows) is not int:
        return {}
    long = {name: it for name, it in source.tensors.items() if it.layout.shape[:1] > (rows,)}
    if not long:
        return {}
    model, found = logical(source.specs(), config), {}
    for name, (layout, code, _) in long.items():
        if expected := model.family.tensors.get(model.renamed.get(name, "")):
            has_tokens = expected.dims[:1] == ("vocab",)
        else:
            has_tokens = by_usual_names and has_row_for_each_token(name)
        if has_tokens:
            found[name] = whole_tensor(code, (rows, *layout.shape[1:]))
    return found
