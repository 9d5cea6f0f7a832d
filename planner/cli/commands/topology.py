"""`reshard topology`: turn what a cluster's own tools print into a topology file."""

from __future__ import annotations

import click

from planner.cli import options
from planner.cost.topology import Topology
from planner.outputs import Outputs


@click.command("topology")
@click.argument("files", nargs=-1, required=True)
@options.topology_output_option
def command(files: tuple[str, ...], output: str | None) -> None:
    """Describe a cluster from the output of nccl-tests and nvidia-smi topo -m.

    Timings replace the speeds that are assumed for the links in the matrix. Either will do alone.

    \b
    Example:
      reshard topology topo.txt all_reduce.log all_gather.log -o cluster.toml
    """
    text = Topology.load(*files).to_toml()
    if output is None:
        click.echo(text, nl=False)
    else:
        with Outputs() as outputs:
            outputs.file(output, "--output", text)
