"""Read a live state dict: what each tensor is a shard of, and the memory that holds it."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from placements import ProcessMesh
from placements.dtypes import as_dtype
from placements.errors import brief
from placements.regions import Region
from planner.checkpoint.folders.configs import config_at
from planner.checkpoint.storage.files import exists, is_url, one_view, path_text
from planner.errors import PlanError, within
from planner.extras import load
from planner.interop.torch.internals import (
    FlatShard,
    drop_gathered_copies,
    flat_state_of,
    gathered_parameters,
    is_fsdp1_copy,
    parts_of,
    reading_of,
    state_of,
    storage_of,
    submodules_of,
)
from planner.interop.torch.objects import check_shard, from_mesh, read_layout
from planner.interop.torch.weights.adapters import (
    Lora,
    Merged,
    Term,
    gathered,
    term_of,
    term_within,
    without_peft,
)
from planner.interop.torch.weights.owners import Owners, refuse_running_engine
from planner.model.families import ModelConfig, checked_config, read_config
from planner.model.live.held import Held
from planner.model.names import HEAD, unwrapped
from planner.model.pieces import Piece
from planner.model.rules.rules import Rules

Tensor = Any

_DEEPEST_WRAPPER = 8  # how many modules may come before the model, such as DDP's, FSDP's and PEFT's
_FILL_A_COPY = (
    "fill {name: it.clone() for name, it in model.state_dict().items()}, and give that to "
    "model.load_state_dict"
)


class State:
    """One rank's tensors, under the names that they have without wrappers.

    `given` is a module, or a dict, which may have dicts and modules in it. It is read anew at each
    use. `what` is the argument's name, for errors. `ranks` has the group's rank for each global
    rank. A target is `written`. A source that `merges` reads a PEFT module as the plain model. With
    `as_shards`, it reads FSDP1's flat shards where they lie, and not the copy that FSDP1 gathers.
    """

    def __init__(
        self,
        given: Any,
        what: str,
        ranks: Mapping[int, int] | None = None,
        *,
        written: bool,
        merges: bool = True,
        as_shards: bool = False,
    ) -> None:
        self._torch, self._dtensor = load("torch"), load("torch.distributed.tensor").DTensor
        self._given, self._what, self._ranks = given, what, ranks
        self._merges, self._as_shards = merges and not written, as_shards
        self._has_peft = False
        self._flat: dict[str, FlatShard] = {}  # by key
        self._terms: dict[str, list[Term]] = {}  # by name, from the last `gather_adapters`
        self._written, self._is_module = written, isinstance(given, self._torch.nn.Module)
        self._specs: dict[str, Any] = {}  # of the DTensors
        self._meshes: dict[int, tuple[ProcessMesh, tuple[int, ...]]] = {}
        self._known: dict[object, Held] = {}
        self.held: dict[str, Held] = {}
        entries = self._entries()
        keys = [key for key, value in entries.items() if isinstance(value, self._torch.Tensor)]
        self._keys = bare_names(keys, what)
        self._refuse_hidden_tensors(entries)
        if not self._is_module:
            self._refuse_gathered({key: entries[key] for key in keys})
        # The keys of other values, but for what torch's modules keep beside their weights.
        self.others = [
            key
            for key in sorted(entries.keys() - keys)
            if entries[key] is not None and not key.endswith("_extra_state")
        ]
        for name, key in self._keys.items():
            with within(f"{what}[{key!r}]"):
                if (flat := self._flat.get(key)) is not None:
                    self.held[name] = _flat_held(flat)
                elif (held := self._described(name, entries[key])) is not None:
                    self.held[name] = held
        self._find_twins(entries)
        self._twins = {name: held.twin for name, held in self.held.items() if held.twin}
        local = {name: self._local(name, entries[self._keys[name]]) for name in self.held}
        if written:
            refuse_running_engine(given, local.values(), what)
        self._copied = self._copies_among(local) if written else set()
        self._owners: Owners | None = None
        if not self._is_module:
            self._owners = Owners(local, from_model=bool(self._submodules()))
            self._refuse_left(self._owners.left_before)

    def own_config(self) -> ModelConfig | None:
        """Return the config of the model of transformers that was given, if one was."""
        configs = (it for it in self._configs() if getattr(it, "model_type", None))
        return config_as_dict(next(configs, None))

    def own_args(self) -> dict[str, Any]:
        """Return the settings of the trainer's module that was given, as Megatron's has them."""
        config = next((it for it in self._configs() if dataclasses.is_dataclass(it)), None)
        if config is None or hasattr(config, "model_type"):
            return {}
        return {
            key: value if isinstance(value, int | float | str) else type(value).__name__
            for key, value in vars(config).items()
            if value is not None
        }

    def _configs(self) -> Iterator[Any]:
        """Yield the `config` of each module that was given, and of those that it may wrap."""
        for module in self._given.values() if isinstance(self._given, Mapping) else [self._given]:
            if isinstance(module, self._torch.nn.Module):
                outermost = itertools.islice(module.modules(), _DEEPEST_WRAPPER)
                yield from (vars(it).get("config") for it in outermost)

    def _submodules(self) -> list[str]:
        """Return the names of the modules behind a dict, if it or a dict in it is a state dict."""
        parts = [self._given, *(it for it in self._given.values() if isinstance(it, dict))]
        return [name for part in parts for name in submodules_of(part)]

    def _copies_among(self, tensors: Mapping[str, Tensor]) -> set[str]:
        """Return the names under which a module's `state_dict()` gives new memory each time."""
        again = self._entries()
        return {
            name
            for name, tensor in tensors.items()
            if storage_of(tensor) is not storage_of(again[self._keys[name]])
        }

    def _refuse_hidden_tensors(self, entries: Mapping[str, Any]) -> None:
        """Refuse an optimizer or a list of tensors, which would pass for a value to leave alone."""
        for key, value in entries.items():
            items = value if isinstance(value, list | tuple) else ()
            has_tensors = any(isinstance(it, self._torch.Tensor) for it in items)
            is_optimizer = isinstance(value, self._torch.optim.Optimizer)
            if (has_tensors or is_optimizer) and "_extra_state" not in key:
                raise PlanError(
                    f"{self._what}[{key!r}] is a {type(value).__name__} that has tensors in it; "
                    "give them as a dict, or leave it out"
                )

    def _refuse_gathered(self, tensors: Mapping[str, Tensor]) -> None:
        """Refuse what FSDP has gathered from its shards. Only the shards are the model's state."""
        is_wrapped = any("_fsdp_wrapped_module" in name for name in self._submodules())
        if is_wrapped or any(map(is_fsdp1_copy, tensors.values())):
            advice = _FILL_A_COPY if self._written else "pass the module itself"
            raise PlanError(
                f"{self._what} is a state dict of FullyShardedDataParallel, which is a copy of the "
                f"weights and not the model's own memory; {advice}"
            )
        gathered = set(map(storage_of, gathered_parameters())) - {None}
        for key, tensor in tensors.items():
            if storage_of(tensor) in gathered:
                raise PlanError(
                    f"{self._what}[{key!r}] is the whole copy that fully_shard made for a forward; "
                    "pass the module itself"
                )

    def _refuse_left(self, name: str | None) -> None:
        if name is not None:
            raise PlanError(
                f"{self._what}[{self._keys[name]!r}] is memory that its model has left, as after "
                "model.to(...), load_state_dict(assign=True) or del model; pass the module itself, "
                "or clone the tensors to make them your own"
            )

    def _entries(self) -> dict[str, Any]:
        given = self._given
        if self._is_module:
            given, _ = self._module_state()
            self._flat = {key: it for key, it in given.items() if isinstance(it, FlatShard)}
            given |= {key: it.values for key, it in self._flat.items()}
        if not isinstance(given, Mapping):
            raise PlanError(
                f"{self._what} must be a dict from name to tensor, or a module, "
                f"not a {type(given).__name__}"
            )
        return dict(_flattened(given, ""))

    def _module_state(self) -> tuple[dict[str, Any], dict[str, list[tuple[Lora, Any, Any]]]]:
        """Return the module's tensors, and by their keys any adapters, each with its A and B."""
        module = self._given
        state = (flat_state_of(module) if self._as_shards else None) or state_of(module)
        if not self._merges:
            return state, {}
        keys, adapters = without_peft(module, list(state))
        self._has_peft = any(name != key for name, key in keys.items())
        return {name: state[key] for name, key in keys.items()}, {
            name: [(it, state[it.a], state[it.b]) for it in own] for name, own in adapters.items()
        }

    def gather_adapters(self) -> None:
        """Get what this rank's shards need of their adapters. It is collective if those are cut."""
        self._terms = {}
        if not self._has_peft:
            return
        state, adapters = self._module_state()
        for name, key in self._keys.items():
            if name not in self.held or key not in adapters:
                continue
            weight = state[key].values if isinstance(state[key], FlatShard) else state[key]
            for lora, a, b in adapters[key]:
                term = term_of(lora, gathered(a), gathered(b), weight.dtype)
                own = term_within(term, self.held[name].region, weight.device)
                self._terms.setdefault(name, []).append(own)
        self.refuse_adapters_on({*self._twins, *self._twins.values()})

    def refuse_adapters_on(self, tied: Collection[str]) -> None:
        """Refuse an adapter on one of these tensors, each of which stands for another too."""
        if adapted := sorted(self._terms.keys() & tied):
            raise PlanError(
                f"{adapted[0]!r} is tied to another weight, which its adapter does not change; "
                "untie the two, with tie_word_embeddings false in the trainer and in the engine"
            )

    def merged(self, name: str, shard: Tensor, part: Region | None = None) -> Tensor:
        """Return a shard with its adapters. Of a flat shard, it is the box `part` of the tensor."""
        if name not in self._terms:
            return shard
        terms = self._terms[name]
        if part is not None and self.held[name].flat:
            terms = [term_within(it, part, shard.device) for it in terms]
        return Merged(shard, terms)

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

    def tensors(self, names: list[str]) -> list[Tensor]:
        """Return the plain tensors that are under these names at present."""
        entries, found = self._entries(), {}
        for name in names:
            if (tensor := entries.get(self._keys[name])) is None:
                raise PlanError(f"{self._what} has lost {self._keys[name]!r}")
            if name in self._copied:
                raise PlanError(
                    f"{self._what} is a module that gives a copy of {self._keys[name]!r} when "
                    f"asked for its state, so writing to that would not change it; {_FILL_A_COPY}"
                )
            found[name] = self._local(name, tensor)
        # The two names of a tie are read or written as one, and either may have been left.
        twins = {
            name: self._local(name, entries[self._keys[name]])
            for pair in self._twins.items()
            for name in pair
            if self._keys[name] in entries and not found.keys().isdisjoint(pair)
        }
        if self._owners is not None:
            self._refuse_left(self._owners.first_left(twins | found))
        if self._is_module or self._written:
            self._refuse_untied(twins)
        if not self._written:
            return list(found.values())
        if self._specs:
            drop_gathered_copies(
                [it for it in found.values() if isinstance(it, self._torch.Tensor)]
            )
        return [self._writable(tensor) for tensor in found.values()]

    def _refuse_untied(self, tensors: Mapping[str, Tensor]) -> None:
        for name, twin in self._twins.items():
            if len({storage_of(tensors[it]) for it in (name, twin) if it in tensors}) > 1:
                raise PlanError(
                    f"{self._keys[name]!r} and {self._keys[twin]!r} in {self._what} have come "
                    "untied; tie them again, or make a new WeightSync"
                )

    def _writable(self, tensor: Any) -> Any:
        """Return the same memory as a tensor that autograd and inference mode let us write."""
        if not isinstance(tensor, self._torch.Tensor):
            return tensor
        if tensor.is_inference() and not self._torch.is_inference_mode_enabled():
            plain = self._torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            place = tensor.storage_offset(), tensor.shape, tensor.stride()
            return plain.set_(tensor.untyped_storage(), *place)
        return tensor.detach() if tensor.requires_grad else tensor


def _flat_held(shard: FlatShard) -> Held:
    count, dtype = len(shard.values), as_dtype(shard.values.dtype)
    flat = shard.start, shard.start + count
    return Held.plain(shard.shape, dtype)._replace(shape=(count,), flat=flat)


def piece_of(tensor: Tensor, piece: Piece) -> Tensor:
    """Return the view of a stored tensor that is one piece, with its dims in the logical order."""
    offset, strides = piece.strided(tensor.stride())
    return tensor.as_strided(piece.shape, strides, tensor.storage_offset() + offset)


def bare_names(keys: Collection[str], what: str) -> dict[str, str]:
    """Return each key under the name that it has without wrappers.

    >>> bare_names(["module.h.0._checkpoint_wrapped_module.weight"], "src")
    {'h.0.weight': 'module.h.0._checkpoint_wrapped_module.weight'}
    """
    found: dict[str, str] = {}
    is_ddp = all(key.removeprefix("_orig_mod.").startswith("module.") for key in keys)
    for key in keys:
        name = unwrapped(key).removeprefix("module." if is_ddp else "")
        if found.setdefault(name, key) != key:
            raise PlanError(f"{what} has both {found[name]!r} and {key!r}")
    return found


def _flattened(state: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    module = load("torch").nn.Module
    for key, value in state.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, module):
            yield from _flattened(state_of(value), f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def config_as_dict(config: Any) -> ModelConfig | None:
    """Return the keys of a config argument, or None if there is none."""
    if not isinstance(config := checked_config(config), str | os.PathLike):
        return None if config is None else read_config(config)
    with one_view():
        read = config_at if is_url(path := path_text(config)) else read_config
        if not exists(path) or not (found := read(path)):
            raise PlanError(f"there is no config.json at {brief(path)}")
    return found


def rules_from(rules: Any, config: Any, what: str) -> Rules | None:
    """Return a rules argument as Rules: from a name, a path or a document, with the config."""
    if rules is None or isinstance(rules, Rules):
        return rules
    with within(what):
        if isinstance(rules, Mapping):
            return Rules(rules, config=config)
        return Rules.load(rules, config=config)
