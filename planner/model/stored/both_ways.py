"""Stored forms: the arrays that each rank of a system holds, made from a model's logical tensors.

A *logical* tensor has Hugging Face's on-disk name and shape, and a Layout. A *stored* array is what
one rank really has: perhaps renamed, fused, stacked, transposed, padded or cast. Two systems meet
in the logical tensors, so each needs only its own description.

    stored_model(specs, rules)   from the logical shapes to the arrays of each rank
    read_stored(held, rules)     from the names and shapes that ranks hold to the logical shapes
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from planner.model.rules.rules import Placing, Rules, layouts_of
from planner.model.stored.by_rules import FormedModel
from planner.model.stored.model import StoredModel
from planner.model.stored.recognition import Recognition, check_held
from planner.model.tensors import Spec

__all__ = ["StoredModel", "read_stored", "stored_model"]


def stored_model(
    specs: Mapping[str, Spec],
    rules: Placing,
    *,
    names: Collection[str] = (),
    allow_partial: bool = False,
) -> StoredModel:
    """Return how `rules`, or a dict of Layouts, store the logical tensors `specs`.

    Some arrays have several spellings, as vLLM's experts do. If `names` has the stored names that
    the ranks really hold, their spelling is used. `allow_partial` is as in `Rules.layouts`.
    """
    if isinstance(rules, Rules) and rules.has_forms:
        if not rules.is_shipped:
            rules.forms.check_spelling(specs, rules.origin)
        return FormedModel(specs, rules.for_arrays(names).for_model(specs), names, allow_partial)
    return StoredModel(specs, layouts_of(specs, rules, "rules", allow_partial))


def read_stored(
    held: Mapping[int, Mapping[str, Spec]],
    rules: Rules,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    allow_partial: bool = False,
) -> StoredModel:
    """Work out the logical tensors from {rank: {stored name: (shape, dtype)}} of all the ranks.

    In the result, `arrays(rank)` has exactly the names, shapes and dtypes in `held[rank]`, less the
    aliases and what the rules drop. Anything else is a PlanError that names the array and the rank.
    What arrays do not show (a vocabulary under its padding, the tensors in a flat buffer) comes
    from `shapes`, which is by logical name, or else from the rules and their config.
    """
    names = {name for arrays in held.values() for name in arrays}
    rules = rules.for_arrays(names)
    specs = Recognition(held, rules).specs(shapes or {})
    model = stored_model(specs, rules, names=names, allow_partial=allow_partial)
    check_held(held, model, rules)
    return model
