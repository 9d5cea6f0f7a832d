"""The job of a sync, which runs one model plan after every step of training."""

from __future__ import annotations

from planner.model.casts import barely_narrows
from planner.model.plans.lowering import ModelJob, Narrowing


class RepeatedJob(ModelJob):
    """A model plan that runs many times. Its owner sets `has_run` after a run that went well."""

    has_run = False

    def narrowings(self, rank: int) -> list[Narrowing]:
        """Return the casts to check for overflow.

        A check costs half as much as the cast. From float32 to bfloat16 only constants such as a
        mask's can overflow, so that cast is checked until the job has run once.
        """
        casts = super().narrowings(rank)
        if self.has_run:
            return [it for it in casts if not barely_narrows(it.old, it.new)]
        return casts
