"""Notice that a model has left the memory that a dict of its tensors still points to.

`model.state_dict()` shares its memory with the model until `model.to(...)`, or the like, gives the
model other memory. The dict then keeps the old values for good. It has no link to its model, so we
look through this process's modules for those that hold the same memory, and watch them.
"""

from __future__ import annotations

import gc
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from planner.backends.torch.arrays import Tensor
from planner.extras import load
from planner.interop.torch.internals import (
    holders_of,
    model_slots,
    share_a_version,
    storage_of,
)


@dataclass(slots=True)
class _Watch:
    tensor: Callable[[], Tensor | None]  # what a module has under one name at present
    storage: Callable[[], Any]  # a weak reference to the memory that it had


class Owners:
    """The modules whose memory the plain `tensors` of a dict share. It keeps none of them alive.

    `from_model` tells that the dict is the very one that a module's `state_dict()` returned.
    `left_before` is a name whose memory its model had left already, or None.
    """

    def __init__(self, tensors: Mapping[str, Tensor], from_model: bool) -> None:
        storages = _storages(tensors)
        wanted, owned = set(map(id, storages.values())), set()
        self._watches: list[_Watch] = []
        others, parameter = [], load("torch").nn.Parameter
        gc.collect()  # a model that is garbage already would seem to leave later
        for slot in model_slots():
            if (storage := storage_of(tensor := slot())) is None:
                continue
            if id(storage) in wanted:
                self._watches.append(_Watch(slot, weakref.ref(storage)))
                owned.add(id(storage))
            elif issubclass(type(tensor), parameter):
                others.append(tensor)
        unowned = {name: tensors[name] for name, it in storages.items() if id(it) not in owned}
        self.left_before = _first_left_behind(unowned, others)
        # gc.freeze() hides modules from the search. Then all that shows is that something other
        # than the dict holds the memory.
        shared = unowned.keys() - _unshared(unowned) if from_model else ()
        self._hidden = {name: weakref.ref(storages[name]) for name in shared}

    def first_left(self, tensors: Mapping[str, Tensor]) -> str | None:
        """Return a name in `tensors` whose memory its model has left, or None."""
        left = []
        for watch in self._watches:
            old, new = watch.storage(), storage_of(watch.tensor())
            if new is not old:
                left.append((watch, old, new))
        if left:
            names = {id(storage): name for name, storage in _storages(tensors).items()}
            for watch, old, new in left:
                if id(old) in names:
                    return names[id(old)]
                if new is not None:  # the dict has moved along, or has been filled anew
                    watch.storage = weakref.ref(new)
        hidden = {
            name: tensors[name]
            for name, storage in self._hidden.items()
            if name in tensors and storage_of(tensors[name]) is storage()
        }
        return next(iter(_unshared(hidden)), None)


def _unshared(tensors: Mapping[str, Tensor]) -> list[str]:
    """Return the names of the tensors whose memory nothing but these tensors holds."""
    storages = _storages(tensors)
    distinct = {id(tensors[name]): id(storage) for name, storage in storages.items()}
    own = Counter(distinct.values())
    return [name for name, it in storages.items() if holders_of(it) <= own[id(it)]]


def _storages(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {name: found for name, it in tensors.items() if (found := storage_of(it)) is not None}


def _first_left_behind(unowned: Mapping[str, Tensor], in_models: list[Tensor]) -> str | None:
    """Return a name whose tensor was detached from a parameter that has other memory by now.

    `model.to(...)` keeps each Parameter and changes its memory. The two still count their in-place
    changes together, which no copy does.
    """
    # Inference tensors count nothing.
    in_models = [tensor for tensor in in_models if not tensor.is_inference()]
    unowned = {name: tensor for name, tensor in unowned.items() if not tensor.is_inference()}
    if not share_a_version(unowned.values(), in_models):
        return None
    return next((name for name, it in unowned.items() if share_a_version([it], in_models)), None)
