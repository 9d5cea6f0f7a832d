"""A running vLLM model's tensors, in the form that they had before vLLM repacked them.

vLLM records each layer's tensors on the meta device as it builds the model, and its loaders only
work on that form. This file and reloading.py hold all our uses of vLLM's private names.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from planner.backends.torch.arrays import Tensor
from planner.errors import PlanError
from planner.extras import load

Module = Any
RELOAD = "vllm.model_executor.model_loader.reload"


class Slot(NamedTuple):
    """Where a layer has a tensor that a checkpoint can fill."""

    layer: Module
    key: str
    name: str  # in the model. Tied tensors have the first one's
    form: Tensor  # has the class, the attributes and the shape that the loader expects
    dtype: Any
    is_buffer: bool

    def put(self, values: Tensor) -> Tensor:
        """Give the layer these values as a tensor that the loader takes, and return that."""
        tensor = values.detach()
        tensor.__class__, tensor.__dict__ = type(self.form), dict(vars(self.form))
        if hasattr(tensor, "weight_loader"):
            load(f"{RELOAD}.sanitize").restore_layer_refs(tensor, self.layer)
            tensor.weight_loader = load(f"{RELOAD}.layerwise")._get_original_loader(tensor)
        return self.share(tensor)

    def share(self, tensor: Tensor) -> Tensor:
        """Give the layer the very tensor that `put` made for a slot that is tied to this one."""
        self._table()[self.key] = tensor
        return tensor

    def present(self) -> Tensor | None:
        """Return what the layer has here now."""
        return self._table().get(self.key)

    def _table(self) -> dict[str, Tensor]:
        table: dict[str, Tensor] = self.layer._buffers if self.is_buffer else self.layer._parameters
        return table


def slots_of(model: Module) -> list[Slot]:
    """Return the slots of all the layers, in the model's order."""
    layerwise, meta = load(f"{RELOAD}.layerwise"), load(f"{RELOAD}.meta")
    found = []
    first_names: dict[int, str] = {}  # by the id of a running tensor
    for prefix, layer in model.named_modules():
        parameters, buffers = layerwise.get_layerwise_info(layer).restore_metadata
        live = {**layer._parameters, **layer._buffers}
        # vLLM records no form for biases and the like, and lets its loaders write the running ones.
        unrecorded = {
            key: it
            for key, it in layer._parameters.items()
            if it is not None and key in meta.SKIP_TENSORS and it.is_floating_point()
        }
        saved = {k: it for k, it in buffers.items() if k not in layer._non_persistent_buffers_set}
        for key, form in (parameters | unrecorded | saved).items():
            name = f"{prefix}.{key}".removeprefix(".")
            if live.get(key) is not None:
                name = first_names.setdefault(id(live[key]), name)
            # A kernel may have widened its bias since, but loading rounds it to the layer's type.
            dtype = getattr(layer, "params_dtype", form.dtype) if key == "bias" else form.dtype
            found.append(Slot(layer, key, name, form, dtype, key in saved))
    return found


def views_left_behind(model: Module, slots: list[Slot]) -> dict[str, Tensor]:
    """Return the buffers that were views of a weight until a kernel repacked it, by slot name.

    Mamba 2's mixer computes with `conv_weights`, which is `conv1d.weight` less a dim of length 1.
    Once that weight is packed into other memory, the buffer is the only copy in the checkpoint's
    form, and vLLM's reload would leave the old values in it.
    """
    layerwise = load(f"{RELOAD}.layerwise")
    found: dict[str, Tensor] = {}
    for layer in model.modules():
        # vLLM records every buffer but such views.
        recorded = layerwise.get_layerwise_info(layer).restore_metadata[1]
        for key in layer._non_persistent_buffers_set - recorded.keys():
            if (view := layer._buffers.get(key)) is None or not view.is_floating_point():
                continue
            if any(it.untyped_storage() is view.untyped_storage() for it in layer.parameters()):
                continue
            inner = set(layer.modules()) - {layer}
            names = {it.name for it in slots if it.layer in inner and _is_alike(it.form, view)}
            if len(names) > 1:
                raise PlanError(
                    f"{type(layer).__name__} keeps a weight as {key!r}, which vLLM does not reload"
                )
            found |= dict.fromkeys(names, view)
    return found


def _is_alike(one: Tensor, other: Tensor) -> bool:
    """Tell whether two tensors have one type and shape, apart from dims of length 1."""
    shapes = [[length for length in it.shape if length != 1] for it in (one, other)]
    return bool(one.dtype == other.dtype and shapes[0] == shapes[1])


def put_all(slots: list[Slot], values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Fill the slots that have `values`, and keep their ties. Return what was put, by name."""
    tensors: dict[str, Tensor] = {}
    for slot in slots:
        if slot.name in tensors:
            slot.share(tensors[slot.name])
        elif slot.name in values:
            tensors[slot.name] = slot.put(values[slot.name])
    return tensors


def is_attention(layer: Module) -> bool:
    """Tell whether a layer is one that vLLM prepares last. Its own tensors are optional scales."""
    return bool(load(f"{RELOAD}.layerwise").is_deferred_attention_layer(layer))


@contextlib.contextmanager
def left_as_it_was(model: Module) -> Iterator[list[str]]:
    """Undo what a loader does to the layers' attributes.

    The list that is yielded then has those in which the loader had kept a meta tensor.
    """
    before = [
        (layer, dict(vars(layer)), dict(layer._parameters), dict(layer._buffers))
        for layer in model.modules()
    ]
    kept: list[str] = []
    try:
        yield kept
    finally:
        for layer, attributes, parameters, buffers in before:
            kept += [
                key
                for key, it in vars(layer).items()
                if it is not attributes.get(key) and getattr(it, "is_meta", False) is True
            ]
            for table, old in (
                (layer._parameters, parameters),
                (layer._buffers, buffers),
                (vars(layer), attributes),
            ):
                table.clear()
                table.update(old)
