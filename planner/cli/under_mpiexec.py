"""Commands that run under mpiexec: an error on any rank is printed once, and ends them all."""

from __future__ import annotations

import contextlib
import io
import os
import traceback
from collections.abc import Iterator
from typing import Any

import click

from planner.backends.mpi.wire import RANK_VARIABLES, SIZE_VARIABLES, check_launcher, load_mpi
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


def launched_ranks() -> Any:
    """Return COMM_WORLD if a launcher started several ranks, and otherwise None, without MPI."""
    names: tuple[str, ...] = SIZE_VARIABLES
    if has_rank := any(name in os.environ for name in RANK_VARIABLES):
        names += ("SLURM_STEP_NUM_TASKS",)  # PMIx gives no size
    size = next((os.environ[name] for name in names if name in os.environ), None)
    if size == "1" or (size is None and not has_rank):
        return None
    try:
        world = load_mpi().COMM_WORLD
    except PlanError as error:
        raise PlanError(
            f"a launcher started several ranks, which must share the work: {error}"
        ) from None
    check_launcher(world, names)
    return world


class SharedCommand(RankCommand):
    """A command that needs no MPI. If it is launched on several ranks, rank 0 speaks for all."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if launched_ranks() is None:
            return click.Command.parse_args(self, ctx, args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if (world := launched_ranks()) is None:
            return click.Command.invoke(self, ctx)
        with _told_once(), contextlib.ExitStack() as silence:
            if world.Get_rank():
                silence.enter_context(contextlib.redirect_stdout(io.StringIO()))
                silence.enter_context(contextlib.redirect_stderr(io.StringIO()))
            return click.Command.invoke(self, ctx)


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
