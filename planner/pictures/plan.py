"""A page that steps through a plan."""

from placements.drawing.grid import Grid, abridged, most_cut_dims
from placements.drawing.svg import figure
from placements.ranks import rank_list_text
from planner.pictures import markup
from planner.pictures.markup import tag
from planner.pictures.traffic_map import traffic_map
from planner.plan.base import BasePlan
from planner.plan.baseline_steps import LABELS, baselines_of
from planner.plan.printout import figure_rows, ratio_text, tensor_text
from planner.steps.step import Step
from planner.units import bytes_text, seconds_text

_MOST_GROUPS = 8
_CELLS_ON_A_PAGE = 6200

# Without the script, every step shows at once.
_SCRIPT = """<script>
const all = selector => [...document.querySelectorAll(selector)];
const buttons = all("nav button");
let current = 0;
function show(step) {
  current = Math.max(0, Math.min(buttons.length - 1, step));
  all("[data-step]").forEach(e => e.hidden = +e.dataset.step !== current);
  all("[data-stage]").forEach(e => e.hidden = ![0, 1].includes(e.dataset.stage - current));
  buttons.forEach((button, i) => button.setAttribute("aria-pressed", i === current));
}
buttons.forEach((button, i) => button.onclick = () => show(i));
onkeydown = e => show(current + ({ArrowLeft: -1, ArrowRight: 1}[e.key] || 0));
show((parseInt(location.hash.slice(1)) || 1) - 1);
</script>"""


def _costs(plan: BasePlan) -> str:
    plans = {"this plan": plan} | {LABELS[name]: p for name, p in baselines_of(plan).items() if p}
    costs: list[tuple[str, int, float | None]] = [("floor", plan.floor_bytes, None)]
    costs += [(name, p.traffic_bytes, p.estimated_seconds) for name, p in plans.items()]
    timed = plan.topology is not None
    rows = [
        [name, bytes_text(size), ratio_text(size, plan.traffic_bytes)]
        + ["-" if seconds is None else seconds_text(seconds)] * timed
        for name, size, seconds in costs
    ]
    head = ["", "traffic a rank", "ratio", *["estimated time"] * timed]
    return markup.table(head, rows, markup.bars([size for _, size, _ in costs], own=1))


def _heading(step: Step) -> str:
    return step.label + (f" over {', '.join(step.axes)}" if step.axes else "")


def _groups(step: Step) -> str:
    if step.is_local:
        return "Each rank works alone, and sends nothing."
    groups = step.groups()
    shown = "  ".join(f"[{abridged(rank_list_text(group), 20)}]" for group in groups[:_MOST_GROUPS])
    more = f" and {len(groups) - _MOST_GROUPS} more" * (len(groups) > _MOST_GROUPS)
    return f"{len(groups)} group{'s' * (len(groups) > 1)} of {len(groups[0])}: {shown}{more}"


def _pictures(plan: BasePlan) -> list[str]:
    """Draw each layout once, or if two dims cannot show every cut, each step in its own dims."""
    layouts = plan.layouts
    cut = {
        index for layout in layouts for index, dim in enumerate(layout.dim_splits) if dim.blocks > 1
    }
    if len(cut) <= 2 or len(layouts) <= 2:
        dims = most_cut_dims(layouts)
        wanted = [(f'data-stage="{stage}"', stage, dims) for stage in range(len(layouts))]
    else:
        wanted = [
            (f'data-step="{step}"', stage, most_cut_dims(layouts[step : step + 2]))
            for step in range(len(plan.steps))
            for stage in (step, step + 1)
        ]
    cells = min(1024, _CELLS_ON_A_PAGE // len(wanted))
    pictures = []
    for shown_with, stage, dims in wanted:
        title = f"after step {stage}" if stage else "source"
        pictures.append(
            f"<div {shown_with}>{figure(Grid(layouts[stage], dims), title, cells)}</div>"
        )
    return pictures


def _body(plan: BasePlan, *, stepping: bool) -> str:
    steps = list(enumerate(plan.steps))
    parts = [
        tag("h1", tensor_text(plan.src)),
        tag("p", f"from {plan.src} to {plan.dst}"),
        _costs(plan),
        tag("p", "; ".join(" ".join(row) for row in figure_rows(plan))),
        tag("h2", "Steps" if steps else "No steps: the layouts are the same"),
    ]
    if stepping:
        buttons = (tag("button", f"{index + 1}. {step.kind}") for index, step in steps)
        parts.append(f"<nav>{''.join(buttons)}</nav>")
    for index, step in steps:
        summary = f"{index + 1}. {_heading(step)}: {bytes_text(step.traffic_bytes)} a rank"
        parts.append(
            f'<p data-step="{index}">{tag("b", summary)}<br>{markup.text(_groups(step))}</p>'
        )
    parts.append('<div class="row">')
    parts += _pictures(plan)
    for index, step in steps:
        if not step.is_local:
            parts.append(f'<div data-step="{index}">{traffic_map(step, index + 1)}</div>')
    return "".join(parts) + "</div>"


def plan_page(plan: BasePlan) -> str:
    """Return one self-contained HTML document. The arrow keys move through the steps."""
    return markup.page(f"{plan.src} to {plan.dst}", _body(plan, stepping=True), _SCRIPT)


def plan_fragment(plan: BasePlan) -> str:
    """Return all the steps at once and with no script, for a notebook."""
    return markup.fragment(_body(plan, stepping=False))
