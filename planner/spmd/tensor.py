"""A distributed tensor, and the calls that change its layout."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from placements import Layout, Placement, ProcessMesh
from placements.errors import brief
from planner.backends.numpy_arrays import Array
from planner.cost.custom import CustomCollective, declared
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.ops.inference import Op, name_of, with_operands
from planner.ops.rule import Call, NoRuleError, Operand
from planner.program.jobs import full_layout_text
from planner.search.reshard import Ops, plan_reshard
from planner.spmd import views, world
from planner.spmd.agreement import Side
from planner.spmd.arguments import writable
from planner.spmd.moving import among, own_shard, plan_side
from planner.spmd.operators import Operators
from planner.spmd.running_ops import OpRun, Options
from planner.spmd.targets import (
    BlockSizes,
    DistAttr,
    Placements,
    Where,
    layout_for,
    mesh_of,
    with_dist_attr,
)


@dataclass(frozen=True, eq=False, repr=False)
class DistTensor(Operators):
    """This rank's shard of a tensor, and the tensor's layout. Outside the mesh, `local` is None.

    Making one directly sends no message and copies nothing. numpy's functions, operators and
    methods work on it, through `apply`, so the ranks of its mesh must all call them.
    """

    local: Array | None
    layout: Layout

    def __post_init__(self) -> None:
        if not isinstance(self.layout, Layout):
            raise PlanError(f"a DistTensor needs a Layout, not {brief(self.layout)}")
        object.__setattr__(self, "local", own_shard(self.layout, world.get_rank(), self.local))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole tensor."""
        return self.layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The element type."""
        return self.layout.dtype

    @property
    def process_mesh(self) -> ProcessMesh:
        """The layout's mesh."""
        return self.layout.mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        """The layout's placements."""
        return self.layout.placements

    @property
    def ndim(self) -> int:
        """The number of dims."""
        return self.layout.ndim

    @property
    def size(self) -> int:
        """The number of elements in the whole tensor."""
        return math.prod(self.shape)

    def numpy(self) -> Array | None:
        """Gather the whole tensor on each rank of the mesh. Any other rank gets None."""
        return unshard_dtensor(self)

    def item(self) -> Any:
        """Return the value of a tensor of one element, on each rank of the mesh."""
        if self.size != 1:
            raise PlanError(
                f"a tensor of shape {self.shape} has no single value; reduce it with any(), all() "
                "or sum(), or test for a missing tensor with `is None`"
            )
        if (whole := self.numpy()) is None:
            raise PlanError(f"this rank is outside the mesh {self.process_mesh}, so has no value")
        return whole.item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __copy__(self) -> DistTensor:
        """Copy the values, as `copy.copy` does for an array."""
        views.check_readable(self)
        return DistTensor(None if self.local is None else self.local.copy(), self.layout)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of no dims has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[DistTensor]:
        return (self[index] for index in range(len(self)))

    def _apply(self, op: Op, /, *args: Any, **kwargs: Any) -> Any:
        found = apply(op, *args, **kwargs)
        for result in found if isinstance(found, tuple) else [found]:
            views.record_result(result, self, name_of(op), args, kwargs)
        return found

    def _update(self, op: str, other: Any) -> Any:
        if views.is_scalar(self):  # as in numpy, `total += 1` makes a new scalar
            return self._apply(op, self, other)
        return _apply_into(self, op, (self, other), {})

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "__call__":
            raise NoRuleError(f"there is no rule for {ufunc.__name__}.{method}")
        if "out" not in kwargs:
            return self._apply(ufunc, *args, **kwargs)
        if ufunc.nout > 1:
            raise NoRuleError(f"there is no rule for {ufunc.__name__} with `out`; use its results")
        [out] = kwargs.pop("out")
        if isinstance(out, DistTensor):
            return _apply_into(out, ufunc, args, kwargs)
        # This is `array += tensor`. A plain array counts as replicated.
        array = writable(out, "the array to write to")
        if world.get_rank() not in (mesh := self.process_mesh):
            raise PlanError(f"this rank is outside the mesh {mesh}, so has no value to write")
        whole = DistTensor(array, Layout(mesh, shape=array.shape, dtype=array.dtype))
        _apply_into(whole, ufunc, args, kwargs)
        return out

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.shape, np.ndim, np.size, np.result_type):  # these need no values
            args, kwargs = with_operands(args, kwargs, _without_values)
            return function(*args, **kwargs)
        return self._apply(function, *args, **kwargs)

    def __array__(self, *args: object, **options: object) -> NoReturn:
        raise PlanError(
            "a DistTensor is not an array; .numpy() or unshard_dtensor gives the whole tensor, and "
            ".local is only this rank's shard or addend"
        )

    def __repr__(self) -> str:
        local = None if self.local is None else list(self.local.shape)
        return f"<DistTensor {full_layout_text(self.layout)}, local={local}>"


def _checked_tensor(value: object) -> DistTensor:
    """Return an argument that must be a DistTensor."""
    if not isinstance(value, DistTensor):
        raise PlanError(
            f"expected a DistTensor, from shard_tensor or dtensor_from_local, not {brief(value)}"
        )
    return value


def _without_values(value: Any) -> Any:
    """Replace a DistTensor by an array of its shape and dtype that takes no memory."""
    if not isinstance(value, DistTensor):
        return value
    return np.broadcast_to(np.zeros((), value.dtype), value.shape)


def apply(
    op: Op,
    /,
    *args: Any,
    placements: Any = None,
    ops: Ops = "any",
    topology: Topology | None = None,
    max_memory: int | str | None = None,
    collectives: Iterable[CustomCollective] = (),
    **kwargs: Any,
) -> Any:
    """Run an op on DistTensors, after the cheapest reshards that make them fit.

    The arguments are those of `planner.ops.infer`, where `placements` is its `dst`. The result is a
    DistTensor, or a tuple of them. The ranks of all the meshes must make the call.
    """
    wanted = placements if isinstance(placements, list | tuple) else [placements]
    ends = [each for each in wanted if isinstance(each, Layout)]
    options = Options(ops, topology, max_memory, collectives)
    return _run(name_of(op), args, kwargs, ends, options, lambda _: placements)


def _run(
    name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    ends: Sequence[Layout],
    options: Options,
    wanted: Callable[[Call], Any],
) -> Any:
    """Return an op's result, or a tuple of them. The last three arguments are as for `OpRun`."""
    tensors: list[DistTensor] = []

    def as_operand(value: Any) -> Any:
        if not isinstance(value, DistTensor):
            return value
        tensors.append(value)
        return Operand(value.shape, value.dtype, value.layout, value.local)

    def checked(call: Call) -> Any:
        for tensor in tensors:
            views.check_readable(tensor)
        return wanted(call)

    given = with_operands(args, kwargs, as_operand)
    if not tensors:
        raise PlanError(f"{name} needs at least one DistTensor")
    run = OpRun(name, *given, [*(each.layout for each in tensors), *ends], options, checked)
    results = tuple(map(DistTensor, run.shards(), run.plan.layouts))
    return results if run.call.several else results[0]


def _apply_into(
    out: DistTensor, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> DistTensor:
    """Write an op's result into the shards of `out`, which keeps its layout and its dtype."""
    name, layout = name_of(op), out.layout

    def wanted(call: Call) -> Layout:
        [shape], [dtype] = call.factors.result_shapes, call.dtypes
        if shape != out.shape:
            raise PlanError(f"{name} gives shape {shape}, and the tensor to hold it is {out.shape}")
        if not np.can_cast(dtype, out.dtype, "same_kind"):
            raise NoRuleError(
                f"{name} gives {dtype}, which numpy does not cast to {out.dtype} in place; "
                "for a new tensor, leave the = out of the operator, as in `a = a + b`"
            )
        views.check_writable(out)
        if out.local is not None:
            writable(out.local, "the tensor's shard")
        if dtype == out.dtype:
            return layout
        return Layout.from_splits(layout.mesh, dtype, layout.dim_splits, ())  # cast only totals

    result = _run(name, args, kwargs, [layout], Options(), wanted)
    if result.dtype != out.dtype:
        result = apply("astype", result, out.dtype, placements=layout)
    if out.local is not None:
        world.current().scheduler.finish_using(out.local)
        out.local[...] = result.local
    views.record_write(out)
    return out


def einsum(
    equation: str,
    *operands: DistTensor | ArrayLike,
    placements: Layout | Placements = None,
    ops: Ops = "any",
    topology: Topology | None = None,
    max_memory: int | str | None = None,
    collectives: Iterable[CustomCollective] = (),
) -> DistTensor:
    """Return `numpy.einsum` of the tensors, after the cheapest reshards that make them fit.

    `placements`, or a Layout, is wanted for the result. Without it the result may be Partial.
    The ranks of all the meshes must make the call. The reshards may use `collectives`.
    """
    if not operands:
        raise PlanError("einsum needs an equation and then at least one DistTensor")
    result: DistTensor = apply(
        "einsum",
        equation,
        *operands,
        placements=placements,
        ops=ops,
        topology=topology,
        max_memory=max_memory,
        collectives=collectives,
    )
    return result


def _move(
    name: str,
    tensor: DistTensor,
    mesh: ProcessMesh,
    target: Callable[[], Layout],
    out: Array | None,
    collectives: Iterable[CustomCollective],
    **options: Any,
) -> DistTensor:
    dst = None

    def prepare() -> Side:
        nonlocal dst
        views.check_readable(tensor)
        dst, customs = target(), declared(collectives)
        plan = plan_reshard(tensor.layout, dst, collectives=customs, **options)
        return plan_side(plan, tensor.local, out, customs)

    local = among([tensor.layout.mesh, mesh], name, prepare)
    return DistTensor(local, dst or target())


def reshard(
    dist_tensor: DistTensor,
    mesh: Where | None = None,
    placements: Placements = None,
    *,
    dist_attr: DistAttr | None = None,
    split: str = "chunk",
    sizes: BlockSizes = None,
    out: Array | None = None,
    ops: Ops = "any",
    topology: Topology | None = None,
    max_scratch: int | str | None = None,
    collectives: Iterable[CustomCollective] = (),
) -> DistTensor:
    """Return the tensor in another layout, by the cheapest plan. Both meshes' ranks must call it.

    The new shard is `out`, if given. The last four options are those of `plan_reshard`.
    """
    src, where = _checked_tensor(dist_tensor).layout, with_dist_attr(mesh, dist_attr)
    return _move(
        "reshard",
        dist_tensor,
        mesh_of(where),
        lambda: layout_for(where, placements, src.shape, src.dtype, split, sizes),
        out,
        collectives,
        ops=ops,
        topology=topology,
        max_scratch=max_scratch,
    )


def unshard_dtensor(
    dist_tensor: DistTensor,
    *,
    topology: Topology | None = None,
    collectives: Iterable[CustomCollective] = (),
) -> Array | None:
    """Return the whole tensor as a new array on each rank of its mesh, and None on any other."""
    src = _checked_tensor(dist_tensor).layout
    whole = Layout(src.mesh, shape=src.shape, dtype=src.dtype)
    return _move(
        "unshard_dtensor",
        dist_tensor,
        src.mesh,
        lambda: whole,
        None,
        collectives,
        topology=topology,
    ).local
