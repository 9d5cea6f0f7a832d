"""The private parts of torch that the adapter reads, where they differ from one version to another.

Each function asks torch what it has, and none compares version numbers.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from planner.extras import load

RUNS_BACKWARD = "_engine_run_backward"  # the function that hands over to autograd's engine
_ORDER_FLAG = "use_strided_shard_as_shard_order"


class Reading(NamedTuple):
    """What a DTensorSpec says beside its placements. The defaults are those of a new spec."""

    strided_is_order: bool = True  # a _StridedShard stands for an order of axes, if it can
    shard_order: Any = None  # for each dim, the axes in the order in which they cut it


def parts_of(dtensor: Any) -> tuple[Any, Any]:
    """Return a DTensor's spec, and its local tensor as autograd does not see it."""
    return dtensor._spec, dtensor._local_tensor


def strided_shard() -> Any:
    """Return torch's class for a StridedShard."""
    return load("torch.distributed.tensor.placement_types")._StridedShard


def fsdp_counts_strided_shards() -> bool:
    """Tell whether FSDP2's own split factor counts an axis that is under a _StridedShard."""
    mesh = SimpleNamespace(size=lambda axis: 2)
    spec = SimpleNamespace(ndim=1, mesh=mesh, placements=[strided_shard()(0, split_factor=2)])
    count = load("torch.distributed.tensor._dtensor_spec").DTensorSpec.num_shards_map.fget
    return bool(count(spec) == [2])


def reading_of(spec: Any) -> Reading:
    """Return how to read a spec's placements. A field that torch lacks has its default."""
    return Reading(getattr(spec, _ORDER_FLAG, True), getattr(spec, "shard_order", None))


def make_spec(mesh: Any, placements: Any, reading: Reading, meta: tuple[Any, ...]) -> Any:
    """Return a DTensorSpec. `meta` is the whole tensor's shape, stride and dtype."""
    specs = load("torch.distributed.tensor._dtensor_spec")
    fields: dict[str, Any] = {} if reading.strided_is_order else {_ORDER_FLAG: False}
    if reading.shard_order is not None:
        fields["shard_order"] = reading.shard_order
    return specs.DTensorSpec(mesh, placements, tensor_meta=specs.TensorMeta(*meta), **fields)


def root_of(mesh: Any) -> Any:
    """Return the DeviceMesh that `mesh` was sliced or flattened from, or else `mesh` itself."""
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    return load("torch.distributed.device_mesh")._mesh_resources.get_root_mesh(mesh)


def reduce_axes(dtensor: Any, axes: list[int]) -> Any:
    """Have DTensor itself reduce some Partial axes. An older torch must reduce them all."""
    replicate, mesh = load("torch.distributed.tensor").Replicate(), dtensor.device_mesh
    wanted = [replicate if axis in axes else p for axis, p in enumerate(dtensor.placements)]
    try:
        return dtensor.redistribute(mesh, wanted)
    except RuntimeError as error:
        if "redistributing to Partial" not in str(error):  # raised before anything is sent
            raise
    return dtensor.redistribute(mesh, [replicate if p.is_partial() else p for p in wanted])


def is_traced(tensor: Any) -> bool:
    """Tell whether a tensor is a stand-in without data, such as the compiler traces with."""
    if type(tensor) is load("torch").Tensor:
        return False
    functional = load("torch._subclasses.functional_tensor").FunctionalTensor
    return isinstance(tensor, functional) or load("torch._subclasses.fake_tensor").is_fake(tensor)


def real_mesh(mesh: Any) -> Any:
    """Return a DeviceMesh, given it or the stand-in that a newer compiler wraps it in."""
    return getattr(mesh, "real_obj", mesh)


def outside_any_trace() -> Any:
    """Return a context in which tensors are real, even while the compiler traces."""
    return load("torch.utils._python_dispatch")._disable_current_modes()


def keep_in_order(operator: Any) -> None:
    """Tell the compiler never to drop or reorder the calls of an operator."""
    effects = load("torch._higher_order_ops.effects")
    kinds = getattr(effects, "EffectType", None) or effects._EffectType
    effects._register_effectful_op(operator, kinds.ORDERED)


@contextmanager
def around_redistribution(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send every redistribution of DTensor's through `wrapper(original, local, src, dst, ...)`."""
    name = "redistribute_local_tensor"
    modules = [
        load(f"torch.distributed.tensor.{m}") for m in ("_redistribute", "_dispatch", "_api")
    ]
    originals = {module: getattr(module, name) for module in modules if hasattr(module, name)}
    try:
        for module, original in originals.items():
            setattr(module, name, partial(wrapper, original))
        yield
    finally:
        for module, original in originals.items():
            setattr(module, name, original)


def watching_operators(watch: Callable[[Any, Any], None]) -> Any:
    """Return a context in which `watch(operator, args)` sees each of torch's operators first."""

    def dispatch(_: Any, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watch(operator, args)
        return operator(*args, **kwargs or {})

    mode = load("torch.utils._python_dispatch").TorchDispatchMode
    return type("Watching", (mode,), {"__torch_dispatch__": dispatch})()


def group_size(group: Any) -> int:
    """Return the size of a process group, which a collective operator may give by its name."""
    if isinstance(group, str):
        group = load("torch.distributed.distributed_c10d")._resolve_process_group(group)
    return int(group.size())


def running_gradient() -> Any:
    """Return the autograd node that this thread is running, or None outside the backward pass."""
    return load("torch")._C._current_autograd_node()


def drop_gathered_copies(shards: Collection[Any]) -> None:
    """Make FSDP2 gather anew the parameters that these local tensors are shards of.

    A root module keeps its whole parameters after a forward, and would go on computing with them
    whatever is written to the shards. Resharding frees them, and does not communicate.
    """
    if not (gathered := [group for group in _fsdp_groups() if not group.is_sharded]):
        return
    written = {shard.untyped_storage().data_ptr() for shard in shards} - {0}
    for group in gathered:
        held = (it.sharded_param._local_tensor.untyped_storage() for it in group.fsdp_params)
        if any(it.data_ptr() in written for it in held):
            group.reshard()


def _fsdp_groups() -> Iterator[Any]:
    """Yield the groups of parameters of every FSDP2 module in this process."""
    known = sys.modules.get("torch.distributed._composable_state")
    for module in list(known._module_state_mapping) if known else ():
        if hasattr(module, "_get_fsdp_state"):
            state = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            yield from filter(None, groups)


def model_slots() -> Iterator[Callable[[], Any]]:
    """Yield a function for each parameter and buffer of the modules in this process.

    It returns what the module has under that name at present, or None if that is gone.
    """
    sharded = set()
    for group in _fsdp_groups():
        # FSDP2 puts whole parameters in a module for a forward, and keeps the shards by itself.
        for param in group.fsdp_params:
            info = param._module_info
            sharded.add((id(info.module), info.param_name))
            sharded.update(zip(map(id, info.shared_modules), info.shared_param_names))
            yield partial(_shard_of, weakref.ref(param))
    kind = load("torch").nn.Module
    for module in [it for it in gc.get_objects() if issubclass(type(it), kind)]:
        for table in ("_parameters", "_buffers"):
            for name in list(vars(module).get(table, {}).keys()):  # TorchScript's is no dict
                if (id(module), name) not in sharded:
                    yield partial(_tensor_in, weakref.ref(module), table, name)


def gathered_parameters() -> Iterator[Any]:
    """Yield the whole parameters that FSDP2 gathers for a forward, and then frees or overwrites."""
    for group in _fsdp_groups():
        yield from (getattr(param, "_unsharded_param", None) for param in group.fsdp_params)


def _shard_of(param: Callable[[], Any]) -> Any:
    return getattr(param(), "sharded_param", None)


def _tensor_in(module: Callable[[], Any], table: str, name: str) -> Any:
    tensors: Any = getattr(module(), table, ())
    return tensors[name] if name in tensors else None  # noqa: SIM401 (TorchScript's has no get)


def storage_of(tensor: Any) -> Any:
    """Return the one object that stands for the memory of a tensor or DTensor, or None."""
    torch, local = load("torch"), getattr(tensor, "_local_tensor", tensor)
    if not isinstance(local, torch.Tensor):
        return None
    with torch._C.DisableTorchFunction():  # a lazy or sharded subclass would refuse to be asked
        return local.untyped_storage() if torch._C._has_storage(local) and local.numel() else None


def holders_of(storage: Any) -> int:
    """Return how many tensors use this memory, or 0 where torch cannot tell (2.6 without CUDA)."""
    count = getattr(load("torch")._C, "_storage_Use_Count", None)
    return 0 if count is None else int(count(storage._cdata)) - 1  # one is the Python object


def share_a_version(tensors: Collection[Any], others: Collection[Any]) -> bool:
    """Tell whether autograd would take a change to `tensors` for a change to any of `others`."""
    autograd, before = load("torch").autograd, [it._version for it in others]
    with ExitStack() as restoring:
        for tensor in tensors:
            restoring.enter_context(autograd._unsafe_preserve_version_counter(tensor))
            autograd.graph.increment_version(tensor)
        return before != [it._version for it in others]


def submodules_of(state: Mapping[Any, Any]) -> list[str]:
    """Return the names of the modules behind a dict, if it or a dict in it is a `state_dict()`."""
    parts = [state, *(it for it in state.values() if isinstance(it, dict))]
    return [name for part in parts for name in getattr(part, "_metadata", None) or ()]


def is_fsdp1_copy(tensor: Any) -> bool:
    """Tell whether FullyShardedDataParallel gathered a tensor for a full state dict."""
    return bool(getattr(tensor, "_has_been_cloned", False))


def state_of(module: Any) -> Any:
    """Return a module's state dict. Tied weights are one tensor, even where FSDP1 clones each."""
    state = module.state_dict()
    first_copy: dict[Any, Any] = {}  # by the module's own tensor, which hashes by its identity
    for key, tensor in state.items():
        if is_fsdp1_copy(tensor):
            own = module
            for name in key.split("."):
                own = getattr(own, name, None)
            if own is not None:
                state[key] = first_copy.setdefault(own, tensor)
    return state


class FlatShard(NamedTuple):
    """A rank's part of a parameter under FSDP1: the elements from `start`, in row-major order."""

    values: Any
    shape: tuple[int, ...]
    start: int
    group: Any  # the ranks that together have all of it


def flat_state_of(module: Any) -> dict[str, Any] | None:
    """Return a state dict with a `FlatShard` for each parameter of FSDP1's, or None if it has none.

    FSDP1's own `state_dict()` would gather the whole model on every rank.
    """
    fsdp = sys.modules.get("torch.distributed.fsdp")
    wrappers = fsdp.FullyShardedDataParallel.fsdp_modules(module) if fsdp else []
    handles = [it._handle for it in wrappers if it._handle is not None]
    # With tensor parallelism, the flat parameter is made of shards that only FSDP1 can name.
    if not handles or any(any(it.flat_param._param_extensions) for it in handles):
        return None
    shards: dict[Any, dict[str, FlatShard]] = {}  # by module
    for handle in handles:
        flat = handle.flat_param
        local = getattr(flat, "_local_shard", flat.data)
        if (flat.data.shape, flat.data.dtype) == (local.shape, local.dtype):
            local = flat.data  # it is not gathered at present, and may have been moved since
        for info, shape, part in zip(flat._param_infos, flat._shapes, flat._shard_param_infos):
            first, count = part.offset_in_shard or 0, part.numel_in_shard or 0
            shards.setdefault(info.module, {})[info.param_name] = FlatShard(
                local[first : first + count],
                tuple(shape),
                part.intra_param_start_idx or 0,
                handle.process_group,
            )
        for info in flat._shared_param_infos:
            tied = shards[info.prim_module][info.prim_param_name]
            shards.setdefault(info.module, {})[info.param_name] = tied
    state = {}
    for path, part in module.named_modules(remove_duplicate=False):
        buffers = part._buffers.items()
        saved = {key: it for key, it in buffers if key not in part._non_persistent_buffers_set}
        for key, value in (part._parameters | saved | shards.get(part, {})).items():
            if value is not None and key != "_flat_param":
                state[f"{path}.{key}".removeprefix(".")] = value
    return state
