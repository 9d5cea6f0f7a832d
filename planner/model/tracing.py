"""Learn where another system puts each element of a tensor, by watching it move empty ones.

A tensor on torch's meta device has a shape and no data, and its views keep its storage. So each
`copy_`, `clone`, `cat` and `stack` says which strided part of one storage goes where in another.
A chain of such copies is a table of pieces:

    trace = Trace()
    stack = trace.array("experts", (4, 6, 8))
    with trace.recording():
        up = stack[1, 3:].clone()
    trace.made_from("up", up)    # [("experts", Piece("up", ((0, 3), (0, 8)), (1, 3, 0), (1, 2)))]

`made_from` follows the copies back, as for a model that is saved. `copied_to` follows them forward,
as for one that is loaded. Ops on real tensors alone just run.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from placements.regions import Shape, c_strides
from planner.errors import PlanError
from planner.extras import load
from planner.model.pieces import Piece, carried, whole_piece

Tensor = Any
_MOST_PIECES = 2**20  # of one copy
_RESHAPES = "it reshapes a tensor in a way that has no pieces"


class Untraceable(PlanError):
    """A tensor's values are computed, or are moved in a way that pieces cannot describe."""


class _View(NamedTuple):
    """Where a tensor's elements lie in a storage, which has the id `storage`."""

    storage: int
    offset: int
    strides: Shape


class _Loop(NamedTuple):
    """One dim of a copy: its length, and its strides at the near end and at the far end."""

    length: int
    strides: tuple[int, int]


class Trace:
    """The copies between some named arrays and all that is made of them."""

    def __init__(self) -> None:
        self._torch = load("torch")
        self._names: dict[int, str] = {}
        # Each storage counts as an array in C order. Its tensor is kept, so that its id stays.
        self._shapes: dict[int, tuple[Shape, Tensor]] = {}
        self._computed: dict[int, str] = {}  # by which op
        self._consumed: dict[int, str] = {}  # the op, other than a copy, that read the values
        self._results: dict[int, set[int]] = {}  # what such ops made of them
        self._zeroed: dict[int, list[tuple[Shape, _View]]] = {}  # parts of named arrays
        self._into: dict[int, list[tuple[Shape, _View, _View]]] = {}
        self._out_of: dict[int, list[tuple[Shape, _View, _View]]] = {}

    def array(self, name: str, shape: Sequence[int], dtype: Any = None) -> Tensor:
        """Return a new tensor, at which a chain of copies ends when it is followed."""
        self._names[_view(tensor := self.tensor(shape, dtype)).storage] = name
        return tensor

    def tensor(self, shape: Sequence[int], dtype: Any = None) -> Tensor:
        """Return a new tensor, whose copies can be followed."""
        tensor = self._torch.empty(shape, dtype=dtype, device="meta")
        self._shapes[_view(tensor).storage] = tuple(shape), tensor
        return tensor

    def recording(self) -> Any:
        """Return a context in which torch's ops are watched."""
        watch = self._watch

        class Watching(load("torch.utils._python_dispatch").TorchDispatchMode):  # type: ignore[misc]
            def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), more: Any = None) -> Any:
                return watch(op, args, more or {})

        return Watching()

    def _watch(self, op: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        if op.is_view:
            return op(*args, **options)
        name = str(op).split(".")[1]  # as in aten.cat.default
        inputs = self._tensors_in([*args, *options.values()])
        if inputs and not any(it.is_meta for it in inputs):
            return op(*args, **options)
        if name == "copy_":
            return self._copy(args[0], args[1].expand(args[0].shape))
        if name in ("clone", "_to_copy"):
            return self._copy(
                self.tensor(args[0].shape, options.get("dtype", args[0].dtype)), args[0]
            )
        is_zeroing = name == "zero_" or (name == "fill_" and len(inputs) == 1 and args[1] == 0)
        if is_zeroing and (view := _view(args[0])).storage in self._names:
            self._zeroed.setdefault(view.storage, []).append((tuple(args[0].shape), view))
            return args[0]
        result = op(*args, **options)
        if name in ("cat", "stack"):
            dim, at = args[1] if len(args) > 1 else 0, 0
            result = self.tensor(result.shape, result.dtype)
            for part in (it.unsqueeze(dim) if name == "stack" else it for it in args[0]):
                if part.numel():
                    self._copy(result.narrow(dim, at, part.shape[dim]), part)
                    at += part.shape[dim]
        elif name != "_unsafe_view":
            outputs = self._tensors_in([result])
            if "empty" in name:
                self._keep(outputs)
            else:
                self._compute(name, inputs, outputs)
        return result

    def _tensors_in(self, values: Sequence[Any]) -> list[Tensor]:
        """Return the tensors among an op's arguments or results, which may be in lists."""
        lists = (it if isinstance(it, list | tuple) else [it] for it in values)
        return [it for some in lists for it in some if isinstance(it, self._torch.Tensor)]

    def _keep(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            self._shapes.setdefault(_view(tensor).storage, (tuple(tensor.shape), tensor))

    def _compute(self, op: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self._keep([*inputs, *outputs])
        results = [_view(it).storage for it in outputs]
        self._computed.update(dict.fromkeys(results, op))
        for storage in (_view(it).storage for it in inputs):
            self._consumed[storage] = op
            self._results.setdefault(storage, set()).update(results)

    def _copy(self, target: Tensor, source: Tensor) -> Tensor:
        shape, to, out_of = tuple(target.shape), _view(target), _view(source)
        for tensor, view in ((target, to), (source, out_of)):
            known = self._shapes.get(view.storage)
            if known is None or not tensor.is_meta or known[1].dtype != tensor.dtype:
                self._compute("a tensor that was not traced, or a bit cast", [source], [target])
                return target
        self._into.setdefault(to.storage, []).append((shape, to, out_of))
        self._out_of.setdefault(out_of.storage, []).append((shape, out_of, to))
        return target

    def made_from(self, name: str, tensor: Tensor) -> list[tuple[str, Piece]]:
        """Return the arrays that a tensor's elements came from, each with a piece of it."""
        return list(self._followed(name, tensor, self._into))

    def copied_to(self, name: str, tensor: Tensor) -> list[tuple[str, Piece]]:
        """Return the arrays that a tensor's elements went to, each with a piece of it.

        Copying those pieces, with a cast to each array's type, does all that was done with it.
        """
        reached = self._reached(tensor)
        ends = {self._shapes[it][1].dtype for it in reached if it in self._names}
        for storage in reached:
            if op := self._consumed.get(storage) or self._computed.get(storage):
                raise Untraceable(f"its values go through {op}")
            if storage in self._names and storage in self._out_of:
                raise Untraceable("its values are copied on from an array")
            dtype = self._shapes[storage][1].dtype
            is_wider = dtype.is_floating_point and dtype.itemsize > tensor.itemsize
            is_exact = dtype == tensor.dtype or is_wider
            if not (is_exact or storage in self._names or ends <= {dtype}):
                raise Untraceable(f"its values are rounded to {dtype} on the way")
        return list(self._followed(name, tensor, self._out_of))

    def affected_by(self, tensor: Tensor) -> set[str]:
        """Return the arrays whose values depend on a tensor's, whether copied or computed."""
        return {self._names[it] for it in self._reached(tensor) if it in self._names}

    def is_computed(self, array: Tensor) -> bool:
        """Tell whether anything was done with an array, besides copies and zeros into it."""
        storage = _view(array).storage
        return storage in self._computed or storage in self._consumed or storage in self._out_of

    def zeroed(self, array: Tensor) -> list[Piece]:
        """Return the parts of an array that were set to zero, as pieces of itself."""
        shapes = tuple(array.shape), tuple(array.shape)
        return [
            part
            for lengths, view in self._zeroed.get(_view(array).storage, ())
            for link in _links(lengths, (view, view), shapes)
            for part in _on_distinct_dims(link, array.ndim)
        ]

    def _reached(self, tensor: Tensor) -> set[int]:
        """Return a tensor's storage, and all those that its values go on to."""
        found, waiting = set(), [_view(tensor).storage]
        while waiting:
            if (storage := waiting.pop()) not in found:
                found.add(storage)
                waiting += [far.storage for _, _, far in self._out_of.get(storage, ())]
                waiting += self._results.get(storage, ())
        return found

    def _followed(
        self, name: str, tensor: Tensor, copies: dict[int, list[tuple[Shape, _View, _View]]]
    ) -> Iterator[tuple[str, Piece]]:
        shape = tuple(tensor.shape)
        first = shape, _View(0, 0, c_strides(shape)), _view(tensor)
        waiting = [(whole_piece(name, shape), shape, [first])] if 0 not in shape else []
        while waiting:
            piece, near_shape, ways = waiting.pop()
            for lengths, near, far in ways:
                if far.storage in self._computed or far.storage not in self._shapes:
                    op = self._computed.get(far.storage, "something that was not traced")
                    raise Untraceable(f"its values go through {op}")
                far_shape = self._shapes[far.storage][0]
                for link in _links(lengths, (near, far), (near_shape, far_shape)):
                    for moved in carried(piece, link):
                        for part in _on_distinct_dims(moved, len(far_shape)):
                            if far.storage in self._names:
                                yield self._names[far.storage], part
                            else:
                                waiting.append((part, far_shape, copies.get(far.storage, [])))


def _view(tensor: Tensor) -> _View:
    return _View(id(tensor.untyped_storage()), tensor.storage_offset(), tensor.stride())


def _dim_of(stride: int, shape: Shape) -> tuple[int, int]:
    """Return the dim of an array that a stride moves along, and by how many places."""
    for dim, unit in enumerate(c_strides(shape)):
        if unit <= stride < unit * shape[dim] and not stride % unit:
            return dim, stride // unit
    raise Untraceable(_RESHAPES)


def _within_dims(loop: _Loop, shapes: tuple[Shape, Shape]) -> Iterator[_Loop]:
    """Split a loop that runs on from one dim of an array into the next, as after a reshape."""
    for stride, shape in zip(loop.strides, shapes):
        dim, step = _dim_of(stride, shape)
        if (loop.length - 1) * step >= shape[dim]:
            inner = shape[dim] // step
            if shape[dim] % step or loop.length % inner:
                raise Untraceable(_RESHAPES)
            outer = loop.strides[0] * inner, loop.strides[1] * inner
            yield from _within_dims(_Loop(inner, loop.strides), shapes)
            yield from _within_dims(_Loop(loop.length // inner, outer), shapes)
            return
    yield loop


def _links(
    lengths: Shape, views: tuple[_View, _View], shapes: tuple[Shape, Shape]
) -> Iterator[Piece]:
    """Yield one copy as pieces: boxes of the near array, and where they lie in the far one.

    A loop that moves one place at a time in the near array becomes a dim of the box. Each turn of
    any other loop makes a piece of its own.
    """
    if 0 in lengths:
        return
    whole = (_Loop(n, (a, b)) for n, a, b in zip(lengths, views[0].strides, views[1].strides))
    loops = [part for it in whole if it.length > 1 for part in _within_dims(it, shapes)]
    corners = [_index(view.offset, shape) for view, shape in zip(views, shapes)]
    for side, shape in enumerate(shapes):
        last = list(corners[side])
        for loop in loops:
            dim, step = _dim_of(loop.strides[side], shape)
            last[dim] += (loop.length - 1) * step
        if any(at >= length for at, length in zip(last, shape)):
            raise Untraceable(_RESHAPES)
    box_lengths, moves, turns = [1] * len(shapes[0]), [(0, 1)] * len(shapes[0]), []
    for loop in loops:
        dim, step = _dim_of(loop.strides[0], shapes[0])
        if step == 1 and box_lengths[dim] == 1:
            box_lengths[dim], moves[dim] = loop.length, _dim_of(loop.strides[1], shapes[1])
        else:
            turns.append(loop)
    if math.prod(loop.length for loop in turns) > _MOST_PIECES or (moves and not shapes[1]):
        raise Untraceable(_RESHAPES)
    dims, steps = tuple([dim for dim, _ in moves]), tuple([step for _, step in moves])
    for turn in itertools.product(*[range(loop.length) for loop in turns]):
        near, far = (
            _index(view.offset + sum(n * it.strides[side] for n, it in zip(turn, turns)), shape)
            for side, (view, shape) in enumerate(zip(views, shapes))
        )
        yield Piece("", tuple([(at, at + n) for at, n in zip(near, box_lengths)]), far, dims, steps)


def _index(offset: int, shape: Shape) -> Shape:
    return tuple([offset // unit % length for unit, length in zip(c_strides(shape), shape)])


def _on_distinct_dims(piece: Piece, ndim: int) -> Iterator[Piece]:
    """Yield a piece as some in which no two dims of the box run along one dim of the array."""
    dims, shape = list(piece.dims or ()), piece.shape
    if len(dims) > ndim:
        raise Untraceable(_RESHAPES)
    long = [at for at, length in enumerate(shape) if length > 1]
    for pair in itertools.combinations(long, 2):
        if dims[pair[0]] == dims[pair[1]]:
            at = min(pair, key=shape.__getitem__)
            for number in range(shape[at]):
                yield from _on_distinct_dims(piece.at(at, number), ndim)
            return
    free = iter(sorted(set(range(ndim)) - {dims[at] for at in long}))
    steps = tuple([step if length > 1 else 1 for _, length, step in piece.along()])
    yield piece._replace(
        dims=tuple([dim if at in long else next(free) for at, dim in enumerate(dims)]),
        steps=steps if set(steps) - {1} else (),
    )
