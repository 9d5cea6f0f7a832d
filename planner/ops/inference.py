"""`infer`: look up an op's rule, apply it to the arguments, and choose the layouts."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from placements import Layout, Placement, PlacementError, parse_layout
from placements.dtypes import as_numpy_dtype
from placements.errors import brief
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.ops.choose import Choice, choose
from planner.ops.fits import Problem
from planner.ops.plan import OpPlan
from planner.ops.rule import Call, NoRuleError, Operand
from planner.ops.rules import RULES
from planner.search.reshard import Ops, checked_request
from planner.units import byte_count

Dst = Layout | Placement | Sequence[Placement] | str | None
Op = str | Callable[..., Any]


def infer(
    op: Op,
    /,
    *args: Any,
    dst: Dst | Sequence[Dst] = None,
    ops: Ops = "any",
    topology: Topology | None = None,
    max_memory: int | str | None = None,
    **kwargs: Any,
) -> OpPlan:
    """Return the cheapest reshards after which each rank can run an op on its own shards.

    `op` and its arguments are numpy's, with a Layout for each array. `dst` is the layout wanted for
    the result, or a list with one for each result; placements or text are read on the first
    operand's mesh. Without it a result stays as it is computed, which may be Partial or ragged.

    >>> x = parse_layout("S(2)", mesh="tp=4", shape=(8, 128, 4096))
    >>> infer("reshape", x, (8, 128, 32, 128))
    <OpPlan reshape as S(2); 0 bytes>
    """
    call = described(op, *with_operands(args, kwargs, _from_layout))
    return planned(name_of(op), call, dst, ops, topology, max_memory)


def _from_layout(value: object) -> object:
    return Operand(value.shape, value.dtype, value) if isinstance(value, Layout) else value


def with_operands(
    args: Sequence[Any], kwargs: Mapping[str, Any], convert: Callable[[Any], Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Convert each argument, and each item of one that is a list or a tuple."""

    def converted(value: Any) -> Any:
        is_list = type(value) in (list, tuple)
        return type(value)(map(convert, value)) if is_list else convert(value)

    return list(map(converted, args)), {key: converted(value) for key, value in kwargs.items()}


def name_of(op: Op) -> str:
    """Return the name of an op that is given by name, or as numpy's function."""
    if isinstance(op, str):
        return op
    name = str(getattr(op, "__name__", brief(op)))
    is_namesake = vars(np).get(name, op) is not op  # numpy.emath.sqrt is not numpy.sqrt
    return f"{getattr(op, '__module__', 'ufunc')}.{name}" if is_namesake else name


def described(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    """Apply an op's rule to its arguments, and check what the rule says."""
    if (rule := RULES.get(name := name_of(op))) is None:
        near = "".join(
            f" (did you mean {n!r}?)" for n in difflib.get_close_matches(name, RULES, 1, 0.8)
        )
        raise NoRuleError(
            f"there is no rule for {brief(name)}{near}; add one with planner.ops.register, or "
            "gather the tensor yourself, as DistTensor.numpy() does"
        )
    try:
        inspect.signature(rule).bind(*args, **kwargs)
        call = rule(*args, **kwargs)
    except NoRuleError:
        raise
    except (TypeError, ValueError, IndexError, OverflowError) as error:  # ours, and numpy's
        cause = None if isinstance(error, PlanError | PlacementError) else error
        raise PlanError(f"{name}: {error}") from cause
    if not isinstance(call, Call):
        raise PlanError(f"the rule for {name!r} must return a Call, not {brief(call)}")
    if not any(operand.layout for operand in call.operands):
        raise PlanError(f"{name}: at least one operand must be a Layout, or a DistTensor")
    if (shapes := tuple(each.shape for each in call.operands)) != call.factors.operand_shapes:
        raise PlanError(
            f"the rule for {name!r} has factors for shapes {call.factors.operand_shapes}, "
            f"and the operands' are {shapes}"
        )
    count = len(call.factors.results)
    dtypes = [as_numpy_dtype(kind) for kind in call.dtypes] or [call.operands[0].dtype] * count
    if not count or len(dtypes) != count:
        raise PlanError(f"the rule for {name!r} has {count} result(s) and {len(dtypes)} dtype(s)")
    return call._replace(dtypes=dtypes, several=call.several or count > 1)


def whole_results(call: Call) -> list[Layout]:
    """Return the layout of each result if it is replicated on the first operand's mesh."""
    mesh = next(operand.layout.mesh for operand in call.operands if operand.layout)
    shapes = call.factors.result_shapes
    return [Layout(mesh, shape=shape, dtype=dtype) for shape, dtype in zip(shapes, call.dtypes)]


def chosen(
    call: Call, dst: Any, ops: Ops, topology: Topology | None, max_memory: int | str | None
) -> Choice:
    """Check the options, and return the cheapest choice for a call."""
    wholes = whole_results(call)
    operands = tuple(
        each.layout or Layout(wholes[0].mesh, shape=each.shape, dtype=each.dtype)
        for each in call.operands
    )
    is_list = isinstance(dst, list | tuple) and not all(isinstance(p, Placement) for p in dst)
    if is_list and len(dst) != len(wholes):
        raise PlanError(f"dst must be one layout, or one for each of the {len(wholes)} result(s)")
    dsts = tuple(map(_wanted, dst if is_list else [dst] * len(wholes), wholes))
    dtypes: tuple[np.dtype[Any], ...] = tuple(call.dtypes)
    limit = None if max_memory is None else byte_count(max_memory, "max_memory")
    problem = Problem(call.factors, operands, dtypes, dsts)
    return choose(problem, checked_request(ops, topology), limit)


def planned(
    name: str, call: Call, dst: Any, ops: Ops, topology: Topology | None, limit: int | str | None
) -> OpPlan:
    """Return the plan for a call."""
    choice = chosen(call, dst, ops, topology, limit)
    function = call.compute if call.several else lambda *given: [call.compute(*given)]
    return OpPlan(name, **choice._asdict(), _function=function)


def _wanted(dst: Dst, whole: Layout) -> Layout | None:
    if isinstance(dst, str):
        dst = parse_layout(dst, mesh=whole.mesh, shape=whole.shape, dtype=whole.dtype)
    elif dst is not None and not isinstance(dst, Layout):
        placements = [dst] if isinstance(dst, Placement) else dst
        dst = Layout(whole.mesh, placements, shape=whole.shape, dtype=whole.dtype)
    if dst is not None and (dst.shape, dst.dtype) != (whole.shape, whole.dtype):
        raise PlanError(
            f"the result is {whole.dtype}{list(whole.shape)}, "
            f"and the layout wanted for it is of {dst.dtype}{list(dst.shape)}"
        )
    return dst
