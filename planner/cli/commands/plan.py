"""`reshard plan`: the cheapest plan for one tensor."""

from __future__ import annotations

import json
from typing import Any

import click

from placements import Layout
from planner.cli import FAILED_CHECK, options
from planner.outputs import Outputs
from planner.plan.baseline_steps import LABELS, baselines_of
from planner.plan.baselines import replicate_then_slice
from planner.plan.json_format import plan_table
from planner.plan.printout import comparison_text, cost_of, steps_text, summary_text
from planner.plan.value import Plan
from planner.search.reshard import MAX_ALTERNATIVES, plan_alternatives

# Pricing a baseline takes about 500 bytes a rank, so past this it waits for --compare.
_MOST_RANKS_TO_COMPARE = 2**17


@click.command("plan")
@options.pair_options
@options.search_options
@click.option(
    "--alternatives",
    type=click.IntRange(0, MAX_ALTERNATIVES - 1),
    default=0,
    metavar="K",
    help="Also list the K next cheapest plans.",
)
@click.option("--compare", is_flag=True, help="Price replicate-then-slice and Paddle's rule too.")
@click.option("--verify", is_flag=True, help="Run the plan on the emulator and check the result.")
@click.option(
    "--emit",
    type=click.Choice(["paddle", "torch", "jax"], case_sensitive=False),
    help="Print both layouts as code for this framework, with the plan in comments.",
)
@options.html_option
@options.format_option("text", "json")
def command(
    alternatives: int,
    compare: bool,
    verify: bool,
    emit: str | None,
    html: str | None,
    form: str,
    **given: Any,
) -> None:
    """Print the cheapest plan from one layout of a tensor to another.

    \b
    Example:
      reshard plan --mesh x=4,y=2 --shape 4096,4096 --src 'S(0),S(1)' --dst 'S(1),S(0)' --verify
      reshard plan --src 'Spec(bf16[64, 64](S(0)P(sum)))' --dst 'RS(1)' --mesh 2x4 --emit torch
    """
    src, dst = options.read_pair(given)
    code = _code(emit, src, dst) if emit else None
    plan, *others = plan_alternatives(src, dst, alternatives + 1, **options.search_choices(given))
    baselines = baselines_of(plan) if compare else None
    verified = _verified(plan) if verify else None
    if html is not None:
        from planner.pictures.plan import plan_page

        with Outputs() as outputs:
            outputs.file(html, "--html", plan_page(plan))
    if form == "json":
        table = plan_table(plan)
        if alternatives:
            table["alternatives"] = [plan_table(other) for other in others]
        if baselines:
            table["baselines"] = {name: p and plan_table(p) for name, p in baselines.items()}
        if verified:
            table["verified"] = {"ok": verified[0], "note": verified[1]}
        if code:
            table["code"] = code
        click.echo(json.dumps(table, indent=2))
    else:
        text = _text(plan, others if alternatives else None, baselines)
        if verified and verified[0]:
            text += f"\n\n{verified[1]}"
        if code:
            text = "\n".join([code, *(f"# {line}".rstrip() for line in text.splitlines())])
        click.echo(text)
    if verified and not verified[0]:
        click.echo(verified[1], err=True)
        raise click.exceptions.Exit(FAILED_CHECK)


def _code(framework: str, src: Layout, dst: Layout) -> str:
    from planner.emit import pair_code

    return pair_code(framework, src, dst)


def _text(plan: Plan, others: list[Plan] | None, baselines: dict[str, Plan | None] | None) -> str:
    text = str(plan)
    if baselines:
        text += f"\n\n{comparison_text(plan, dict(zip(LABELS.values(), baselines.values())))}"
    elif max(plan.src.mesh.size, plan.dst.mesh.size) <= _MOST_RANKS_TO_COMPARE:
        naive = replicate_then_slice(plan.src, plan.dst, topology=plan.topology)
        if cost_of(naive) > cost_of(plan):
            text += (
                f"\nreplicating first would move {summary_text(naive, plan).removesuffix(' (-)')}"
            )
    for number, other in enumerate(others or [], 1):
        text += f"\n\nalternative {number}: {summary_text(other, plan)}\n{steps_text(other)}"
    if others == []:  # and not None, which means that none was asked for
        text += "\n\nno alternative was found"
    return text


def _verified(plan: Plan) -> tuple[bool, str]:
    from planner.verify import emulation_fault, runnable

    tried = runnable(plan)
    where = "on the emulator"
    if tried.src.shape != plan.src.shape:
        where += f" with a smaller tensor of the same structure, {list(tried.src.shape)}"
    elif tried.rounds != plan.rounds:
        where += " in fewer rounds"
    if fault := emulation_fault(tried):
        return False, f"verification failed {where}: {fault}"
    return True, f"verified {where}: every rank's result and the bytes moved are right"
