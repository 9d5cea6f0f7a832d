"""The check that two layouts are those of one tensor."""

from placements import Layout
from placements.errors import brief
from planner.errors import PlanError


def check_pair(src: Layout, dst: Layout) -> None:
    """Refuse two things that are not layouts of one tensor."""
    for name, layout in (("src", src), ("dst", dst)):
        if not isinstance(layout, Layout):
            raise PlanError(
                f"{name} must be a Layout, not {brief(layout)}; parse_layout reads text"
            )
    if src.shape != dst.shape:
        raise PlanError(f"the layouts need one shape, and have {src.shape} and {dst.shape}")
    if src.dtype != dst.dtype:
        raise PlanError(f"the layouts need one dtype, and have {src.dtype} and {dst.dtype}")
