"""Read a live state dict: what each tensor is a shard of, and the memory that holds it."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from placements import ProcessMesh
from placements.dtypes import as_dtype
from placements.errors import brief
from planner.errors import PlanError, within
from planner.extras import load
from planner.interop.torch.internals import drop_gathered_copies, parts_of, reading_of
from planner.interop.torch.objects import check_shard, from_mesh, read_layout
from planner.model.families import HEAD, checked_config, read_config
from planner.model.live.held import Held
from planner.model.rules import Rules
from planner.model.wrappers import TORCH_WRAPPERS

Tensor = Any


class State:
    """One rank's tensors, under the names that they have without wrappers.

    `given` is a dict, which may be nested, or a module. It is read anew at each use. `what` is the
    argument's name, for errors. `ranks` has the group's rank for each global rank.
    """

    def __init__(self, given: Any, what: str, ranks: Mapping[int, int] | None = None) -> None:
        self._torch, self._dtensor = load("torch"), load("torch.distributed.tensor").DTensor
        self._given, self._what, self._ranks = given, what, ranks
        self._specs: dict[str, Any] = {}  # of the DTensors
        self._meshes: dict[int, tuple[ProcessMesh, tuple[int, ...]]] = {}
        self._known: dict[object, Held] = {}
        self.held: dict[str, Held] = {}
        entries = self._entries()
        keys = [key for key, value in entries.items() if isinstance(value, self._torch.Tensor)]
        self._keys = unwrapped(keys, what)
        # The keys of other values, but for what torch's modules keep beside their weights.
        self.others = [
            key
            for key in sorted(entries.keys() - keys)
            if entries[key] is not None and not key.endswith("_extra_state")
        ]
        for name, key in self._keys.items():
            with within(f"{what}[{key!r}]"):
                if (held := self._described(name, entries[key])) is not None:
                    self.held[name] = held
        self._find_twins(entries)

    def _entries(self) -> dict[str, Any]:
        given = self._given
        if isinstance(given, self._torch.nn.Module):
            given = given.state_dict()
        if not isinstance(given, Mapping):
            raise PlanError(
                f"{self._what} must be a dict from name to tensor, such as model.state_dict(), or "
                f"a module, not a {type(given).__name__}"
            )
        return dict(_flattened(given, ""))

    def _described(self, name: str, tensor: Tensor) -> Held | None:
        """Return what this rank holds of a tensor, or None if it is outside the tensor's mesh."""
        if tensor.is_meta:
            raise PlanError("it is on the meta device, and so has no memory")
        if not isinstance(tensor, self._dtensor):
            return Held.plain(tuple(tensor.shape), as_dtype(tensor.dtype))
        (spec, local), mesh = parts_of(tensor), tensor.device_mesh
        if mesh.get_coordinate() is None:
            return None
        self._specs[name] = spec
        if (key := (id(mesh), spec, reading_of(spec), local.shape)) in self._known:
            return self._known[key]
        if id(mesh) not in self._meshes:
            own, ranks = from_mesh(mesh), self._ranks or {}
            self._meshes[id(mesh)] = own, tuple([ranks[r] for r in own.rank_ids if r in ranks])
        own, peers = self._meshes[id(mesh)]
        layout = read_layout(own, spec.placements, tensor.shape, tensor.dtype, reading_of(spec))
        if layout.partial_axes:
            raise PlanError(f"it holds addends, under {spec.placements}; redistribute it first")
        check_shard(tensor, layout)
        cut = f"{layout} on a mesh of {'x'.join(map(str, own.shape))}"
        region = layout.owned(mesh.get_rank())
        self._known[key] = Held(tuple(local.shape), layout.dtype, layout.shape, region, cut, peers)
        return self._known[key]

    def _find_twins(self, entries: Mapping[str, Any]) -> None:
        """Mark the tensors that are another's memory. Of tied weights, the head is the twin."""
        first: dict[object, str] = {}
        for name in sorted(self.held, key=lambda name: (name.endswith(HEAD), name)):
            held, local = self.held[name], self._local(name, entries[self._keys[name]])
            if local.numel() and local.layout == self._torch.strided and local.data_ptr():
                twin = first.setdefault(
                    (local.device, local.data_ptr(), local.stride(), held), name
                )
                if twin != name:
                    self.held[name] = held._replace(twin=twin)

    def _local(self, name: str, tensor: Any) -> Any:
        if not isinstance(tensor, self._dtensor):
            return tensor
        (spec, local), known = parts_of(tensor), self._specs.get(name)
        if spec is not known and spec != known:
            raise PlanError(
                f"{self._what}[{self._keys[name]!r}] has changed its shape, dtype, mesh or "
                "placements; make a new WeightSync"
            )
        return local

    def tensors(self, names: list[str], *, to_write: bool) -> list[Tensor]:
        """Return the plain tensors that are under these names at present."""
        entries, found = self._entries(), []
        for name in names:
            if (tensor := entries.get(self._keys[name])) is None:
                raise PlanError(f"{self._what} has lost {self._keys[name]!r}")
            tensor = self._local(name, tensor)
            found.append(self._writable(tensor) if to_write else tensor)
        if to_write and self._specs:
            drop_gathered_copies([it for it in found if isinstance(it, self._torch.Tensor)])
        return found

    def _writable(self, tensor: Any) -> Any:
        """Return the same memory as a tensor that autograd and inference mode let us write."""
        if not isinstance(tensor, self._torch.Tensor):
            return tensor
        if tensor.is_inference() and not self._torch.is_inference_mode_enabled():
            plain = self._torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            place = tensor.storage_offset(), tensor.shape, tensor.stride()
            return plain.set_(tensor.untyped_storage(), *place)
        return tensor.detach() if tensor.requires_grad else tensor


def unwrapped(keys: Collection[str], what: str) -> dict[str, str]:
    """Return each key under the name that it has without wrappers.

    >>> unwrapped(["module.h.0._checkpoint_wrapped_module.weight"], "src")
    {'h.0.weight': 'module.h.0._checkpoint_wrapped_module.weight'}
    """
    found: dict[str, str] = {}
    is_ddp = all(key.removeprefix("_orig_mod.").startswith("module.") for key in keys)
    for key in keys:
        name = ".".join([part for part in key.split(".") if part not in TORCH_WRAPPERS][is_ddp:])
        if found.setdefault(name, key) != key:
            raise PlanError(f"{what} has both {found[name]!r} and {key!r}")
    return found


def _flattened(state: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in state.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def config_as_dict(config: Any) -> dict[str, Any] | None:
    """Return a config argument as a dict, or None if there is none."""
    if not isinstance(config := checked_config(config), str | os.PathLike):
        return None if config is None else dict(config)
    if not os.path.exists(config) or not (found := read_config(config)):
        raise PlanError(f"there is no config.json at {brief(os.fspath(config))}")
    return found


def rules_from(rules: Any, config: Any, what: str) -> Rules | None:
    """Return a rules argument as Rules: from a name, a path or a document, with the config."""
    if rules is None or isinstance(rules, Rules):
        return rules
    with within(what):
        if isinstance(rules, Mapping):
            return Rules(rules, config=config)
        return Rules.load(rules, config=config)
