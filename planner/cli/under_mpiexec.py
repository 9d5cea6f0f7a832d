"""Commands that run under mpiexec: an error on any rank is printed once, and ends them all."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

import click

from planner.backends.mpi.wire import load_mpi
from planner.cli import BAD_INPUT, USER_ERRORS, reason_for
from planner.errors import PlanError


@contextlib.contextmanager
def on_all_ranks() -> Iterator[None]:
    """If the block fails anywhere, fail everywhere. It must not wait for a rank that failed."""
    reason = None
    try:
        yield
    except USER_ERRORS as error:
        reason = reason_for(error, shrink="shape")
    reasons = load_mpi().COMM_WORLD.allgather(reason)
    for rank, text in enumerate(reasons):
        if text is not None:
            raise PlanError(text if len(set(reasons)) == 1 else f"on rank {rank}: {text}")


class RankCommand(click.Command):
    """A command whose PlanErrors are raised by all ranks together."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _told_once(), on_all_ranks():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _told_once():
            return super().invoke(ctx)


@contextlib.contextmanager
def _told_once() -> Iterator[None]:
    try:
        yield
    except PlanError:
        if load_mpi().COMM_WORLD.Get_rank():
            raise click.exceptions.Exit(BAD_INPUT) from None
        raise
    except (click.exceptions.Exit, BrokenPipeError):
        raise
    except Exception:
        if (world := load_mpi().COMM_WORLD).Get_size() > 1:  # the others would wait for ever
            traceback.print_exc()
            world.Abort(BAD_INPUT)
        raise
