"""The [rope] table of a rules file: the order of the rows within each query and key head.

RoPE rotates a head's elements in pairs. transformers pairs element i of the first half with element
i of the second. Other systems pair neighbours, and so store the same head of 8 rows *interleaved*:

    logical       0 1 2 3 4 5 6 7
    interleaved   0 4 1 5 2 6 3 7

Both have one shape, and a model with the wrong order loads and runs, so rules have to say which.
"""

from __future__ import annotations

import re

from placements import Layout
from placements.errors import brief
from planner.errors import PlanError
from planner.files import check_keys
from planner.model.rules.patterns import Patterns
from planner.model.rules.sizes import Sizes

ROTATED = (".q_proj.weight", ".k_proj.weight")
_SUSPECT_NAME = re.compile(r"\bw(q|k|qkv)\b")  # most systems with these names interleave


class RopeOrder:
    """Knows which logical tensors are stored interleaved. `table` is None if there is none."""

    def __init__(self, table: object, sizes: Sizes) -> None:
        self._sizes, self._is_stated = sizes, table is not None
        fields = {} if table is None else check_keys(table, "the table", ["interleaved"], ["heads"])
        self.interleaved = sizes.holds(fields.get("interleaved", False))
        heads = fields.get("heads", {})
        if not isinstance(heads, dict) or (self.interleaved and not heads):
            raise PlanError(
                'heads is a table of weights and their numbers of heads, as in "*.q_proj.weight" = '
                f"32, not {brief(heads)}"
            )
        self.patterns = [key.strip() for key in heads]
        self._matcher = Patterns(self.patterns)
        self._counts = [sizes.count(count, "each of heads") for count in heads.values()]

    def heads_of(self, name: str) -> int:
        """Return the interleaved heads of a tensor's module, or 0. A bias goes with its weight."""
        if not self.interleaved:
            return 0
        index = self._matcher.find(name)
        if index is None:
            index = self._matcher.find(f"{name.rpartition('.')[0]}.weight")
        return 0 if index is None else self._sizes.get(self._counts[index])

    def head_rows(self, name: str, layout: Layout) -> int:
        """Return the rows in each interleaved head of a weight or a bias, or 0 if it has none."""
        if not (heads := self.heads_of(name)):
            return 0
        if not layout.ndim or not name.endswith(("weight", "bias")) or name.endswith("qweight"):
            raise PlanError("it is in a module that [rope] interleaves, and is no weight or bias")
        if self._sizes.setting("partial_rotary_factor") not in (None, 1):
            raise PlanError(
                "[rope] reorders whole heads, and the config rotates only a part of each"
            )
        rows = layout.dim_splits[0]
        if not rows.length or rows.length % (2 * heads):
            raise PlanError(f"its {rows.length} rows are not {heads} heads of an even length")
        if (rows.segments().bounds % (rows.length // heads)).any():
            raise PlanError(
                f"{layout} on mesh {layout.mesh} cuts inside one of its {heads} heads, whose rows "
                "[rope] interleaves; use a number of ranks that leaves whole heads"
            )
        return rows.length // heads

    def check_renaming(self, stored_name: str, name: str) -> None:
        """Refuse to take an array for q_proj or k_proj, if its order is in doubt and not stated."""
        if self._sizes.setting("args.rotary_interleaved") and not self._is_stated:
            raise PlanError(
                "rotary_interleaved is set in the run's args, and these rules have no [rope] table "
                'to undo it; add one, or start the rules with like = "megatron"'
            )
        if not _SUSPECT_NAME.search(stored_name):
            return
        if self.interleaved and not self.heads_of(name):
            raise PlanError(f"[rope] is interleaved, and its heads have no pattern for {name!r}")
        if not self._is_stated:
            raise PlanError(
                f"most systems that name an array {stored_name!r} order each head's rows for RoPE "
                "otherwise than transformers, so renaming it gives a wrong model; use the shipped "
                "torchtitan rules, or add a [rope] table with interleaved = true or false"
            )
