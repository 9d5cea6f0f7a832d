"""`reshard launch`: run an SPMD script on emulated ranks."""

from __future__ import annotations

import click

from planner.cli import FAILED_CHECK
from planner.spmd import DeadlockError, RankError, launch
from planner.units import printable


@click.command("launch", context_settings={"allow_interspersed_args": False})
@click.option("-n", "--nprocs", type=int, required=True, metavar="N", help="How many ranks.")
@click.option("--log-dir", metavar="DIR", help="Send each rank's output to DIR/rank-00000.log, ...")
@click.option("-m", "--module", is_flag=True, help="SCRIPT names a module, as in python -m.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def command(
    nprocs: int, log_dir: str | None, module: bool, script: str, args: tuple[str, ...]
) -> None:
    """Run a script that uses planner.spmd on N emulated ranks, with no MPI.

    The same script runs under mpiexec. A deadlock or one rank's failure ends the run at once, with
    a report and status 1.

    \b
    Example:
      reshard launch -n 4 --log-dir logs train.py --steps 10
    """
    try:
        launch(script, args, nprocs, log_dir=log_dir, module=module)
    except (DeadlockError, RankError) as error:
        click.echo("\n".join(map(printable, f"error: {error}".split("\n"))), err=True)
        raise click.exceptions.Exit(FAILED_CHECK) from None
