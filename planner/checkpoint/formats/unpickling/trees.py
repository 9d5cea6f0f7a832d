"""Flatten the nested dicts and lists of a pickle into named tensors and named plain values.

`{"model": {"w": tensor}, "groups": [{"lr": 0.1, "betas": (0.9, 0.99)}]}` has the leaves `model.w`,
`groups.0.lr` and `groups.0.betas`, which are the names that torch.distributed.checkpoint gives.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from planner.checkpoint.errors import CheckpointError
from planner.checkpoint.formats.unpickling.values import Record, described

MAX_DEPTH = 64
MAX_NAME = 4096

OPAQUE = Record("(no JSON form)")  # the value of a leaf that is neither a tensor nor plain data
_SCALARS = (str, int, float, bool, type(None))


class Tree:
    """Walks one pickle's values, and stops if shared or cyclic references make them swell.

    `size` is how many steps the pickle could take if it shared nothing.
    """

    def __init__(self, what: str, size: int, is_tensor: Callable[[Any], bool]) -> None:
        self._what, self._is_tensor = what, is_tensor
        self._steps_left = 2**16 + 4 * size

    def leaves(self, value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
        """Yield each leaf's name with a tensor's record, a copy that JSON can hold, or OPAQUE."""
        seen: set[str] = set()
        for key, leaf in self._walk(value, name, 0):
            if key in seen:
                raise CheckpointError(
                    f"{self._what} has two values named {described(key)} once nested keys are "
                    "joined by dots"
                )
            seen.add(key)
            yield key, leaf

    def _step(self, depth: int, text: object) -> None:
        self._steps_left -= 1 + (len(text) // 64 if type(text) is str else 0)
        if depth > MAX_DEPTH:
            raise CheckpointError(f"{self._what} has values nested more than {MAX_DEPTH} deep")
        if self._steps_left < 0:
            raise CheckpointError(f"{self._what} refers to the same values so often that it swells")

    def _walk(self, value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
        self._step(depth, name)
        if len(name) > MAX_NAME:
            raise CheckpointError(f"{self._what} has a name of more than {MAX_NAME} characters")
        if self._is_tensor(value):
            yield name or "tensor", value
            return
        if type(value) is Record and value.items is not None:
            value = value.items
        children: Any = ()
        if type(value) is dict:
            children = value.items()
        elif type(value) in (list, tuple) and self._has_branches(value, depth):
            children = enumerate(value)
        if not children:
            yield name or "value", self._plain(value, depth)
        for at, (key, child) in enumerate(children):
            label = str(key) if type(key) in _SCALARS else f"(key {at})"
            yield from self._walk(child, f"{name}.{label}" if name else label, depth + 1)

    def _has_branches(self, items: Any, depth: int) -> bool:
        """Tell whether a list has a dict or a tensor in it, however deep."""
        for item in items:
            self._step(depth, None)
            if type(item) is dict or self._is_tensor(item):
                return True
            if type(item) is Record and type(item.items) is dict:
                return True
            if type(item) in (list, tuple) and self._has_branches(item, depth + 1):
                return True
        return False

    def _plain(self, value: Any, depth: int) -> Any:
        self._step(depth, value)
        if type(value) in (list, tuple):
            items = [self._plain(item, depth + 1) for item in value]
            return OPAQUE if any(item is OPAQUE for item in items) else items
        return value if type(value) in _SCALARS or value == {} else OPAQUE
