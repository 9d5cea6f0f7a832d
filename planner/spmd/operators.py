"""The operators and methods of a numpy array, as calls of ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from planner.ops.rule import NoRuleError


def _method(op: str) -> Callable[..., Any]:
    def method(self: Operators, *args: Any, **kwargs: Any) -> Any:
        return self._apply(op, self, *args, **kwargs)

    method.__name__, method.__doc__ = op, f"Return `numpy.{op}` of the tensor."
    return method


def _is_operand(value: object) -> bool:
    is_number = isinstance(value, np.generic | int | float | complex)
    return is_number or isinstance(value, Operators | np.ndarray | list | tuple | range)


def _operator(op: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def operator(self: Operators, other: Any) -> Any:
        if not _is_operand(other):
            return NotImplemented
        return self._apply(op, *((other, self) if reflected else (self, other)))

    return operator


def _both_ways(op: str) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    return _operator(op), _operator(op, reflected=True)


def _in_place(op: str) -> Callable[[Any, Any], Any]:
    def operator(self: Operators, other: Any) -> Any:
        return self._update(op, other) if _is_operand(other) else NotImplemented

    return operator


class Operators:
    """The base of DistTensor, which supplies `_apply` and `_update`."""

    def _apply(self, op: str, /, *args: Any, **kwargs: Any) -> Any:
        """Return the result of an op."""
        raise NotImplementedError

    def _update(self, op: str, other: Any) -> Any:
        """Do an operator in place, as in `self += other`."""
        raise NotImplementedError

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __matmul__, __rmatmul__ = _both_ways("matmul")
    __truediv__, __rtruediv__ = _both_ways("divide")
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide")
    __mod__, __rmod__ = _both_ways("remainder")
    __divmod__, __rdivmod__ = _both_ways("divmod")
    __pow__, __rpow__ = _both_ways("power")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lshift__, __rlshift__ = _both_ways("left_shift")
    __rshift__, __rrshift__ = _both_ways("right_shift")
    __iadd__, __isub__ = _in_place("add"), _in_place("subtract")
    __imul__, __imatmul__ = _in_place("multiply"), _in_place("matmul")
    __itruediv__, __ifloordiv__ = _in_place("divide"), _in_place("floor_divide")
    __imod__, __ipow__ = _in_place("remainder"), _in_place("power")
    __iand__, __ior__ = _in_place("bitwise_and"), _in_place("bitwise_or")
    __ixor__ = _in_place("bitwise_xor")
    __ilshift__, __irshift__ = _in_place("left_shift"), _in_place("right_shift")
    __lt__, __gt__ = _both_ways("less")
    __le__, __ge__ = _both_ways("less_equal")
    __eq__ = _operator("equal")
    __ne__ = _operator("not_equal")
    __hash__ = object.__hash__
    __neg__, __pos__ = _method("negative"), _method("positive")
    __abs__, __invert__ = _method("absolute"), _method("invert")
    __getitem__ = _method("getitem")

    sum, prod, mean, var, std = map(_method, ("sum", "prod", "mean", "var", "std"))
    max, min, argmax, argmin = map(_method, ("max", "min", "argmax", "argmin"))
    any, all, cumsum, cumprod = map(_method, ("any", "all", "cumsum", "cumprod"))
    astype, copy, clip, round = map(_method, ("astype", "copy", "clip", "round"))
    ravel, flatten, squeeze, swapaxes = map(_method, ("ravel", "flatten", "squeeze", "swapaxes"))
    argsort, take, dot = map(_method, ("argsort", "take", "dot"))

    def conj(self, **options: Any) -> Any:
        """Return the complex conjugate. As in numpy, that of real numbers is the tensor itself."""
        is_complex = self.dtype.kind == "c"  # type: ignore[attr-defined]
        return self._apply("conj", self, **options) if is_complex or options else self

    def reshape(self, *shape: Any, **options: Any) -> Any:
        """Return the tensor in another shape, given as one sequence or as its lengths."""
        return self._apply("reshape", self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any, **options: Any) -> Any:
        """Return the tensor with its dims in this order, or reversed."""
        order = axes[0] if len(axes) == 1 else (axes or None)
        return self._apply("transpose", self, order, **options)

    @property
    def T(self) -> Any:
        """The tensor with its dims reversed."""
        return self.transpose()

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __setitem__(self, key: Any, value: Any) -> None:
        raise NoRuleError(
            "there is no rule for assigning to part of a DistTensor; use numpy.where, or the op "
            "'scatter_add', or write to its shard, .local"
        )
