"""What differs between JAX's versions in reading a jaxpr, and where its equations came from."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import sysconfig
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from planner.extras import load

# The primitives that only call a jaxpr on their operands, and the parameter that holds it. The
# function is traced with its derivatives taken, so a custom rule has done its work already.
_CALLS = {
    "jit": "jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
    "call": "call_jaxpr",
    "core_call": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "composite": "jaxpr",
}


def opened(closed: Any) -> tuple[Any, Sequence[Any]]:
    """Return a jaxpr and the values of its constants, whether or not it is a ClosedJaxpr."""
    return getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())


def called(eqn: Any) -> Any:
    """Return the jaxpr that an equation merely calls, or None."""
    return eqn.params.get(_CALLS.get(eqn.primitive.name))


def scan_counts(eqn: Any) -> tuple[int, int]:
    """Return how many of a scan's operands are constants, and how many are carries."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carries, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carries)


def call_stack(eqn: Any) -> Hashable:
    """Return something that is equal for the equations of one line, reached by the same calls."""
    if (traceback := eqn.source_info.traceback) is None:
        return None
    codes, offsets = traceback.raw_frames()
    return (*map(id, codes), *offsets)


class Place(NamedTuple):
    """An expression in the user's source. Lines count from 1, and columns from 0."""

    file: str
    line: int
    column: int
    end_line: int
    end_column: int

    def source(self) -> str:
        """Return the expression's text, or "" if its file cannot be read."""
        numbers = range(self.line, self.end_line + 1)
        lines = [linecache.getline(self.file, number).encode() for number in numbers] or [b""]
        lines[-1] = lines[-1][: self.end_column]
        return b"".join(lines)[self.column :].decode(errors="replace")

    def is_expression(self) -> bool:
        """Tell whether the text can be wrapped in a call. `x += y` cannot."""
        try:
            ast.parse(f"({self.source()})", mode="eval")
        except SyntaxError:
            return False
        return True

    def right_of_matmul(self) -> Place | None:
        """Return the place of `w`, if this is `x @ w` on one line."""
        if self.line != self.end_line or not self.is_expression():
            return None
        match ast.parse(f"({self.source()})", mode="eval").body:
            case ast.BinOp(op=ast.MatMult(), right=right):
                start, end = right.col_offset, right.end_col_offset or 0
                return self._replace(
                    column=self.column + start - 1, end_column=self.column + end - 1
                )
        return None

    def __str__(self) -> str:
        relative = os.path.relpath(self.file)
        return f"{self.file if relative.startswith('..') else relative}:{self.line}"


@functools.cache
def is_users(file: str) -> bool:
    """Tell whether a file is outside JAX, this package, the standard library and installed ones."""
    folders = [sysconfig.get_path(name) for name in ("stdlib", "purelib")]
    folders += [os.path.dirname(load(name).__file__) for name in ("jax", "planner")]
    return not file.startswith((*[folder + os.sep for folder in folders], "<frozen"))


def place_of(eqn: Any) -> Place | None:
    """Return the innermost expression of the user's own that made an equation."""
    if (traceback := eqn.source_info.traceback) is not None:
        for code, offset in zip(*traceback.raw_frames()):
            if is_users(code.co_filename):
                return Place(code.co_filename, *traceback.code_addr2location(code, offset))
    return None


def place_text(eqn: Any) -> str:
    """Return the file and line of an equation."""
    return str(place_of(eqn) or "at an unknown line")


def with_one_test(params: dict[str, Any]) -> Any:
    """Return a `while` under `vmap` as a jaxpr with a plain loop, or None if it is plain already.

    Such a loop has a test for each example. It runs while any is true, and the others stand still.
    """
    jax, lax = load("jax"), load("jax.lax")
    (test, test_own), (body, body_own) = (opened(params[it]) for it in ("cond_jaxpr", "body_jaxpr"))
    if not test.outvars[0].aval.shape:
        return None
    tested, fixed = params["cond_nconsts"], params["body_nconsts"]

    def loop(*arrays: Any) -> Any:
        def goes_on(carries: list[Any]) -> Any:
            return jax.core.eval_jaxpr(test, test_own, *arrays[:tested], *carries)[0]

        def once(carries: list[Any]) -> list[Any]:
            made = jax.core.eval_jaxpr(body, body_own, *arrays[tested : tested + fixed], *carries)
            mask = goes_on(carries)
            return [
                lax.select(lax.broadcast_in_dim(mask, new.shape, range(mask.ndim)), new, old)
                for new, old in zip(made, carries)
            ]

        return lax.while_loop(lambda it: goes_on(it).any(), once, [*arrays[tested + fixed :]])

    avals = [var.aval for var in (*test.invars[:tested], *body.invars)]
    return jax.make_jaxpr(loop)(*[jax.ShapeDtypeStruct(it.shape, it.dtype) for it in avals])
