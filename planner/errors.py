"""The error for a plan that cannot be made, loaded or run."""


class PlanError(ValueError):
    """A plan cannot be made, loaded or run as asked."""
