"""Where in the model's source an equation came from."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any, NamedTuple

from planner.extras import load

# Models are written with these, so the line to show is the one that called them. Any other
# installed package may be the model itself.
_LIBRARIES = """absl aqt chex distrax einops equinox flax haiku jax jaxlib jaxtyping jmp keras numpy
    opt_einsum optax qwix typeguard beartype"""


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
def _is_in(file: str, package: str) -> bool:
    return file.startswith(os.path.dirname(load(package).__file__) + os.sep)


@functools.cache
def is_users(file: str) -> bool:
    """Tell whether a file may be the model's: it is not ours, a library's or Python's own."""
    if _is_in(file, "planner") or _is_in(file, "jax") or file.startswith("<frozen"):
        return False
    libraries = [sys.modules.get(name) for name in _LIBRARIES.split()]
    folders = [folder for module in libraries for folder in getattr(module, "__path__", ())]
    if not {"site-packages", "dist-packages"} & set(PurePath(file).parts):
        folders.append(sysconfig.get_path("stdlib"))
    return not file.startswith(tuple(folder + os.sep for folder in folders))


def innermost(files: Iterable[str]) -> int | None:
    """Return which of a stack's files, innermost first, is the first of the model's own.

    Those beyond our own frames only called `audit`, and are to blame for nothing.
    """
    for at, file in enumerate(files):
        if _is_in(file, "planner"):
            break
        if is_users(file):
            return at
    return None


def place_of(eqn: Any) -> Place | None:
    """Return the innermost expression of the model's own that made an equation."""
    if (traceback := eqn.source_info.traceback) is None:
        return None
    codes, offsets = traceback.raw_frames()
    if (at := innermost(code.co_filename for code in codes)) is None:
        return None
    return Place(codes[at].co_filename, *traceback.code_addr2location(codes[at], offsets[at]))


def keep_installed_lines(jaxpr: Any) -> None:
    """Have JAX pass on to XLA the lines of a model that is installed beside the standard library.

    Outside a virtual environment, site-packages lies in that folder, all of which JAX leaves out.
    """
    sources = load("jax._src.source_info_util")  # JAX exports only the way to leave files out
    for eqn in jaxpr.eqns:
        if (place := place_of(eqn)) and not sources.is_user_filename(place.file):
            sources.register_inclusion(place.file)
    for body in load("jax.extend.core").subjaxprs(jaxpr):
        keep_installed_lines(body)
