"""The steps by which transformers renames tensors as it saves and loads, in version 5 and in 4.

These are not public, so `.ci/checks/every-family` holds them to `save_pretrained` itself.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Container, Mapping
from typing import Any

from planner.extras import load

# Published files have these in the names of CLIP's and SigLIP's towers, and version 4 needs them.
# Version 5 takes them off as it loads, and puts them back only on a model that it has loaded.
_PUBLISHED_PREFIXES = ("vision_model", "text_model")


class Saving:
    """The names of one model."""

    def __init__(self, model: Any) -> None:
        self._model, self._base = model, model.base_model_prefix
        self._core: Any = None
        self._steps: list[Any] = []  # those of loading
        self._patterns = getattr(model, "_checkpoint_conversion_mapping", None) or {}
        if not load("transformers").__version__.startswith("4."):
            self._core = load("transformers.core_model_loading")
            self._mapping = load("transformers.conversion_mapping").get_model_conversion_mapping
            self._steps = self._mapping(model)

    def listed(self, attribute: str) -> list[str]:
        """Return one of the model's lists of names or patterns."""
        return sorted(getattr(self._model, attribute, None) or ())

    def tied_patterns(self) -> list[str]:
        """Return patterns for the names that are left out where they share another's memory."""
        return [
            f"{name}.{pattern}" if name else pattern
            for name, module in self._model.named_modules()
            for pattern in getattr(module, "_tied_weights_keys", None) or ()
        ]

    def saved(self, state: dict[str, Any]) -> Mapping[str, Any]:
        """Return a `state_dict()` as `save_pretrained` would write it, with its tied tensors."""
        if self._core is None:
            return {self._saved_by_4(name): tensor for name, tensor in state.items()}
        vars(self._model)["_weight_conversions"] = [
            step
            for step in self._mapping(self._model, add_legacy=False)
            if type(step).__name__ != "PrefixChange" or step.prefix_to_remove in _PUBLISHED_PREFIXES
        ]
        found: Mapping[str, Any] = self._core.revert_weight_conversion(self._model, state)
        return found

    def _saved_by_4(self, name: str) -> str:
        for on_disk, in_memory in self._patterns.items():
            plain = re.sub(r"\(.*\)", "", on_disk.lstrip("^"))
            if (renamed := re.sub(f"^{in_memory}", plain, name)) != name:
                return renamed
        return name

    def loaded_as(self, name: str, arrays: Container[str], saved: Container[str]) -> str | None:
        """Return the array or the saved tensor that a name in some files stands for, if any.

        Files may lack the base model's prefix, or have older names such as LayerNorm.gamma.
        """
        for given in (name, f"{self._base}.{name}"):
            if given in saved:
                return given
            for step in self._steps:
                if isinstance(step, self._core.WeightRenaming):
                    given = step.rename_source_key(given)[0]
            for found in (given, f"{self._base}.{given}"):
                if found in arrays:
                    return found
        return None

    def is_loaded(self, name: str, state: Mapping[str, Any]) -> bool:
        """Tell whether `from_pretrained` finds a place for a saved tensor."""
        if self._core is None or name in state:
            return True
        renamings = [it for it in self._steps if isinstance(it, self._core.WeightRenaming)]
        others = [it for it in self._steps if isinstance(it, self._core.WeightConverter)]
        return self._core.rename_source_key(name, renamings, others, self._base, state)[0] in state

    def loaded_either_way(self, names: Collection[str]) -> set[str]:
        """Return the tensors that are transposed on loading just if their shapes call for it."""
        return {
            name
            for step in self._steps
            if any(getattr(op, "check_dims", False) for op in getattr(step, "operations", ()))
            for name in names
            if step.rename_source_key(name)[1] is not None
        }
