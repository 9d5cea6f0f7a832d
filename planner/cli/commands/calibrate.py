"""`reshard calibrate`: measure the network that the ranks are on."""

from __future__ import annotations

import sys

import click

from planner.backends.mpi.wire import load_mpi
from planner.cli import options
from planner.cli.under_mpiexec import RankCommand, on_all_ranks
from planner.errors import PlanError
from planner.measure.calibration import calibrate
from planner.outputs import Outputs, check_writable
from planner.units import bytes_text, parse_bytes, printable, seconds_text


def _size(text: str) -> int:
    if (size := parse_bytes(text)) < 4096:
        raise PlanError("bandwidth cannot be measured on less than 4KiB")
    return size


@click.command("calibrate", cls=RankCommand)
@options.topology_output_option
@click.option(
    "--ranks-per-node",
    type=click.IntRange(1, 2**31 - 1),
    metavar="N",
    help="Treat each N consecutive ranks as a node. By default host names decide.",
)
@click.option(
    "--max-bytes",
    default="32MiB",
    show_default=True,
    metavar="SIZE",
    callback=options.reading(_size),
    help="The largest shard to time. Slow links stop earlier, at 0.1 s a call.",
)
def command(output: str | None, ranks_per_node: int | None, max_bytes: int) -> None:
    """Measure latency and bandwidth inside and between nodes, for --topology.

    Launch it as you launch your job, with as many ranks on each node.

    \b
    Example:
      mpiexec -n 16 reshard calibrate -o cluster.toml
    """
    world = load_mpi().COMM_WORLD
    leads = world.Get_rank() == 0
    with on_all_ranks():
        if leads and output is not None:
            check_writable(output, "--output")

    def progress(text: str) -> None:
        if leads and sys.stderr.isatty():
            click.echo(f"timing {text}", err=True)

    topology = calibrate(world, ranks_per_node, max_bytes, progress)
    text = f"# Measured by `reshard calibrate` on {world.Get_size()} ranks.\n{topology.to_toml()}"
    with on_all_ranks():
        if leads and output is not None:
            with Outputs() as outputs:
                outputs.file(output, "--output", text)
    if leads and output is None:
        click.echo(text, nl=False)
    elif leads:
        names = ["between ranks"]
        if topology.units:
            names = [f"inside a node of {topology.units[0]} ranks", "between nodes"]
        for name, link in zip(names, topology.links):
            rate = bytes_text(int(link.bytes_per_s))
            click.echo(f"{name}: {seconds_text(link.latency_s)}, {rate}/s")
        click.echo(f"wrote {printable(str(output))}")
