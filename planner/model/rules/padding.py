"""Zero rows after a tensor's own, as systems add to a vocabulary before they cut it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from placements import Layout
from placements.errors import brief
from planner.errors import PlanError
from planner.model.rules.cuts import stretches_within, with_sizes
from planner.model.rules.sizes import Sizes

MAX_PADDED = 2**44


class Padding:
    """The keys `pad`, `pad_each` and `length` of a rule or of a flat buffer."""

    def __init__(self, fields: Mapping[str, Any], sizes: Sizes) -> None:
        self._sizes = sizes
        self.is_any = fields.get("pad") == "any"
        self._whole = sizes.count(1 if self.is_any else fields.get("pad", 1), "pad")
        self._each = sizes.count(fields["pad_each"], "pad_each") if "pad_each" in fields else None
        self.length = sizes.count(fields["length"], "length") if "length" in fields else None

    def share(self, length: int, ranks: int) -> int:
        """Return the length on each rank, with its padding."""
        multiple = self._sizes.get(self._whole)
        if self._each is not None or multiple == 1:
            multiple = math.lcm(multiple, self._sizes.get(self._each or 1) * ranks)
        padded = -(-length // multiple) * multiple
        if padded > max(length, MAX_PADDED):
            raise PlanError(f"a padded length of {brief(padded)} is past the limit, {MAX_PADDED}")
        if padded % ranks:
            raise PlanError(
                f"a length of {length} is padded to {padded}, which {ranks} ranks cannot share "
                "equally"
            )
        return padded // ranks

    def check_length(self, rows: int) -> None:
        """Refuse a tensor that would come back with another number of rows."""
        stated = None if self.length is None else self._sizes.find(self.length)
        if stated is not None and stated != rows:
            raise PlanError(
                f"it has {rows} rows, and by its rule or the config it has {stated}; give the "
                "right config, or have convert cut the surplus with --trim-vocab"
            )

    def fitted(self, layout: Layout) -> Layout:
        """Return the layout of the rows that are not padding: 10 padded to 16 make 4, 4, 2, 0."""
        if not layout.ndim or (rows := layout.dim_splits[0]).sizes or rows.cells > rows.blocks:
            raise PlanError(f"padding needs a dim 0 that is whole or cut plainly, not {layout}")
        share = self.share(rows.length, rows.blocks)
        return with_sizes(layout, 0, 1, stretches_within(0, rows.length, share, rows.blocks))
