"""Have vLLM repack new tensors into a running model.

The running tensors are in whatever form a kernel likes, and CUDA graphs know their addresses. So
the new ones take their place for a moment, vLLM prepares the layer as it does at a cold start, and
the results are copied into the running tensors. vLLM has two ways to do that:

    layer by layer   in every version. A layer is prepared as soon as all its tensors are there
    directly         from 0.36, where it can. The running memory is viewed in the checkpoint's form,
                     is written, and is all prepared at the end

vLLM's `plan_loads` is of no use here. It can be asked only after `start_reload`, which gives up the
old weights, and we must know what to stage before that.
"""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from planner.backends.torch.arrays import Tensor
from planner.errors import PlanError
from planner.extras import load
from planner.interop.vllm.layers import (
    RELOAD,
    Module,
    Slot,
    is_attention,
    put_all,
    slots_of,
    views_left_behind,
)
from planner.interop.vllm.needs import WHOLE, Needs


def check_reloadable(model: Module, config: Any) -> None:
    """Refuse an engine whose weights would not be those of a cold start after a reload."""
    offload = config.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        raise PlanError("vLLM cannot reload weights that it offloads; start it without offloading")
    if config.parallel_config.enable_eplb:
        raise PlanError("vLLM moves its experts about as it runs; start it without --enable-eplb")
    if config.model_config.quantization == "torchao":
        raise PlanError("torchao replaces the weights; use one of vLLM's own methods, such as fp8")
    has_last_step = any(
        hasattr(type(it), "process_weights_after_loading") for it in [model, *model.children()]
    )
    if has_last_step and not hasattr(load(RELOAD), "finish_reload"):
        raise PlanError(
            f"{type(model).__name__} derives tensors from its weights, which this vLLM does not "
            "do again at a reload; use vLLM 0.36 or later"
        )
    views_left_behind(model, slots_of(model))  # which refuses those that it cannot trace back


def check_awake() -> None:
    """Refuse an engine whose weights have no memory at present. Writing them would end it."""
    module = sys.modules.get("vllm.device_allocator.cumem")
    allocator = module.CuMemAllocator.instance if module else None
    blocks = allocator.pointer_to_data.values() if allocator else ()
    if any(it.tag == "weights" and it.is_asleep for it in blocks):
        raise PlanError('the engine is asleep; call its wake_up with tags=["weights"] first')


@contextlib.contextmanager
def reloading(model: Module, config: Any, device: Any, needs: Needs) -> Iterator[Reload]:
    """Yield a reload, to be given all the arrays. The model is a mixture until that has ended."""
    with (
        load("torch").no_grad(),
        load("vllm.utils.torch_utils").set_default_torch_dtype(config.model_config.dtype),
    ):
        reload = (_Direct if _can_reload_directly(model) else _LayerByLayer)(model, device, needs)
        try:
            yield reload
        except BaseException:
            reload.abandon(config.model_config)
            raise
        reload.finish(config.model_config)


def _can_reload_directly(model: Module) -> bool:
    if importlib.util.find_spec(f"{RELOAD}.direct") is None:
        return False
    direct = load(f"{RELOAD}.direct")
    if not direct.reloads_directly(model):
        return False
    try:
        direct._check_params_kept(model)
    except RuntimeError:  # a kernel has taken its weight out of the layer, as those for CPUs do
        return False
    return True


class Reload:
    """One reload. It takes the arrays of some `Needs` in their order, a batch at a time."""

    def __init__(self, model: Module, device: Any, needs: Needs) -> None:
        self._model, self._device, self._needs = model, device, needs
        names = {array.name for array in needs.arrays}
        self._slots = [slot for slot in slots_of(model) if slot.name in names]
        self._arrived: dict[str, Tensor] = {}
        self._has_loaded = not needs.for_loader

    def take(self, arrays: dict[str, Tensor]) -> None:
        """Take some arrays out of a dict, so that each is freed once it is in the model."""
        self._arrived.update(arrays)
        arrays.clear()
        if not self._has_loaded and all(it in self._arrived for it in self._needs.for_loader):
            own = [name for name in self._needs.for_loader if not name.startswith(WHOLE)]
            self._hand_to_loader({name: self._arrived[name] for name in own})
            names = [name for name in self._needs.for_loader if name.startswith(WHOLE)]
            wholes = ((name.removeprefix(WHOLE), self._arrived.pop(name)) for name in names)
            loaded = self._model.load_weights(wholes)
            if not self._needs.is_traced:
                self._check_filled(set(loaded or ()))
            self._has_loaded = True
        if self._has_loaded:
            self._write()

    def _check_filled(self, loaded: set[str]) -> None:
        """Refuse a parameter that the loader did not name, and that has only its first zeros."""
        for slot in self._slots:
            if slot.name not in loaded and not slot.present().count_nonzero():  # type: ignore[union-attr]
                raise PlanError(f"nothing in the trainer fills the engine's {slot.name!r}")

    def _drop_kernel(self, layer: Module) -> None:
        """On a CPU, experts are packed only as their kernel is made, so it must be made again."""
        method: Any = getattr(layer, "quant_method", None)
        if self._device.type == "cpu" and getattr(method, "moe_kernel", None) is not None:
            method.moe_kernel = None

    def _hand_to_loader(self, arrays: Mapping[str, Tensor]) -> None:
        """Put the parameters that the loader will read or write into the model."""
        raise NotImplementedError

    def _write(self) -> None:
        """Put as much as has arrived into the model."""
        raise NotImplementedError

    def finish(self, model_config: Any) -> None:
        """Make the model ready to run."""
        raise NotImplementedError

    def abandon(self, model_config: Any) -> None:
        """Leave the model so that another reload can start."""


class _LayerByLayer(Reload):
    def __init__(self, model: Module, device: Any, needs: Needs) -> None:
        super().__init__(model, device, needs)
        self._vllm = load(f"{RELOAD}.layerwise")
        self._waiting: dict[Module, list[Slot]] = {}
        for slot in self._slots:
            if not is_attention(slot.layer):
                self._waiting.setdefault(slot.layer, []).append(slot)
        self._uses = Counter(slot.name for slots in self._waiting.values() for slot in slots)
        self._views = views_left_behind(model, self._slots)
        self._vllm.initialize_layerwise_reload(model)

    def _hand_to_loader(self, arrays: Mapping[str, Tensor]) -> None:
        put_all(self._slots, {name: it.to(self._device) for name, it in arrays.items()})

    def _write(self) -> None:
        # Quantising may be collective, so every worker must take the layers in the same order.
        for layer, slots in list(self._waiting.items()):
            if not all(slot.name in self._arrived for slot in slots):
                return
            for slot in slots:
                if slot.name not in self._needs.for_loader:
                    slot.put(self._with_strides_of(slot.form, self._arrived[slot.name]))
                if (view := self._views.get(slot.name)) is not None:
                    view.copy_(slot.present().data.view_as(view))  # type: ignore[union-attr]
                self._uses[slot.name] -= 1
                if not self._uses[slot.name]:
                    del self._arrived[slot.name]
            self._prepare(layer, {slot.key for slot in slots})
            del self._waiting[layer]

    def _with_strides_of(self, form: Tensor, values: Tensor) -> Tensor:
        if form.is_contiguous():
            return values.to(self._device)
        strided = values.new_empty_strided(form.shape, form.stride(), device=self._device)
        return strided.copy_(values)

    def _prepare(self, layer: Module, filled: set[str]) -> None:
        info = self._vllm.get_layerwise_info(layer)
        # vLLM would take the buffers that were not loaded from memory that was never written.
        buffers = info.kernel_tensors[1]
        layer._buffers.update({key: it for key, it in buffers.items() if key not in filled})
        self._drop_kernel(layer)
        # It would also put the old values back in those that a kernel derives from the weights.
        derived = info.kernel_non_persistent_buffers - info.restore_metadata[1].keys()
        info.kernel_non_persistent_buffers -= derived
        self._vllm._layerwise_process(layer, info)
        layer._non_persistent_buffers_set |= derived

    def finish(self, model_config: Any) -> None:
        assert not self._waiting, "the reload was not given all its arrays"
        self.abandon(model_config)

    def abandon(self, model_config: Any) -> None:
        """This gives the layers that are left their running tensors back."""
        for layer in self._model.modules():
            if (info := self._vllm.get_layerwise_info(layer)).can_load() and not info.load_numel:
                info.load_numel_total = 0  # or vLLM would warn that it failed to load the layer
        self._vllm.finalize_layerwise_reload(self._model, model_config)


class _Direct(Reload):
    def __init__(self, model: Module, device: Any, needs: Needs) -> None:
        super().__init__(model, device, needs)
        self._by_name = {slot.name: slot for slot in self._slots}
        self._written: set[str] = set()
        load(RELOAD).start_reload(model)

    def _hand_to_loader(self, arrays: Mapping[str, Tensor]) -> None:
        for name, values in arrays.items():
            self._copy(name, values)

    def _write(self) -> None:
        while self._arrived:
            self._copy(*self._arrived.popitem())

    def _copy(self, name: str, values: Tensor) -> None:
        if name not in self._written:
            self._written.add(name)
            running = self._by_name[name].present()
            if running is None or running.shape != values.shape:
                raise PlanError(
                    f"vLLM did not give {name!r} its checkpoint's shape back; start it with "
                    "VLLM_RELOAD_MODE=layerwise"
                )
            running.data.copy_(values)
            load(f"{RELOAD}.direct").mark_loaded(self._model, name)

    def finish(self, model_config: Any) -> None:
        for layer in self._model.modules():
            self._drop_kernel(layer)
        load(RELOAD).finish_reload(self._model, model_config, self._device)
