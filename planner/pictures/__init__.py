"""Self-contained HTML pages for a plan and for a model plan."""

from planner.pictures.plan import plan_page

__all__ = ["plan_page"]
