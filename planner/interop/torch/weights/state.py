"""Read a live state dict: what each tensor is a shard of, and the memory that holds it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from placements import ProcessMesh
from placements.dtypes import as_dtype
from placements.regions import Region
from planner.backends.torch.arrays import Tensor
from planner.errors import PlanError, within
from planner.extras import load
from planner.interop.torch.internals import (
    FlatShard,
    drop_gathered_copies,
    flat_state_of,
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
    has_adapters,
    term_of,
    term_within,
    without_peft,
)
from planner.interop.torch.weights.owners import Owners
from planner.interop.torch.weights.refusals import (
    FILL_A_COPY,
    refuse_gathered,
    refuse_hidden_tensors,
    refuse_running_engine,
)
from planner.model.live.held import Held
from planner.model.names import HEAD, is_training_state, unwrapped
from planner.model.pieces import Piece


class State:
    """One rank's tensors, under the names that they have without wrappers.

    A tensor's *key* is what it has in the state dict, such as "module.fc.weight" under DDP. Its
    *name* is then "fc.weight", and `held` describes it under that.

    given      a module, or a dict, which may have dicts and modules in it. Each use reads it anew
    what       the argument's name, for errors
    ranks      the group's rank for each global rank
    written    whether it is a target
    merges     whether a source that is a PEFT module is read as the plain model
    as_shards  whether FSDP1's flat shards are read where they lie, and not the copy that it gathers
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
        refuse_hidden_tensors(entries, what)
        if not self._is_module:
            refuse_gathered(given, {key: entries[key] for key in keys}, what, written=written)
        # Torch's modules keep an `_extra_state` beside their weights, which is left alone.
        self._other_keys = [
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
            self._owners = Owners(local, from_model=bool(submodules_of(given)))
            self._refuse_left(self._owners.left_before)

    def refuse_other_values(self) -> None:
        """Refuse a value that is no tensor. A source may have a trainer's own, such as the step."""
        for key in self._other_keys:
            if self._written or not is_training_state(key):
                raise PlanError(f"{self._what}[{key!r}] is not a torch tensor")

    def _copies_among(self, tensors: Mapping[str, Tensor]) -> set[str]:
        """Return the names under which a module's `state_dict()` gives new memory each time."""
        again = self._entries()
        return {
            name
            for name, tensor in tensors.items()
            if storage_of(tensor) is not storage_of(again[self._keys[name]])
        }

    def _refuse_left(self, name: str | None) -> None:
        if name is not None:
            raise PlanError(
                f"{self._what}[{self._keys[name]!r}] is memory that its model has left, as after "
                "model.to(...), load_state_dict(assign=True) or del model; pass the module itself, "
                "or clone the tensors to make them your own"
            )

    def _entries(self) -> dict[str, Any]:
        """Return all the values as they are now, by key. Nested dicts give dotted keys."""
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
        with_matrices = {
            name: [(it, state[it.a], state[it.b]) for it in own] for name, own in adapters.items()
        }
        return {name: state[key] for name, key in keys.items()}, with_matrices

    def gather_adapters(self) -> None:
        """Get what this rank's shards need of their adapters. It is collective if those are cut."""
        self._terms = {}
        if not (self._merges and self._is_module and has_adapters(self._given)):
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
                memory = local.device, local.data_ptr(), local.stride(), held
                if (twin := first.setdefault(memory, name)) != name:
                    self.held[name] = held._replace(twin=twin)

    def _local(self, name: str, tensor: Any) -> Any:
        """Return a DTensor's shard, if it is still laid out as it was. Other values pass."""
        if not isinstance(tensor, self._dtensor):
            return tensor
        (spec, local), known = parts_of(tensor), self._specs.get(name)
        if spec is not known and spec != known:
            raise PlanError(
                f"{self._what}[{self._keys[name]!r}] has changed its shape, dtype, mesh or "
                "placements; make a new sync"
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
                    f"asked for its state, so writing to that would not change it; {FILL_A_COPY}"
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
                    "untied; tie them again, or make a new sync"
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
