"""`Family`: all that is known of the tensors of the model that one config describes."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from placements.regions import Shape
from planner.model.names import HEAD, is_embedding
from planner.model.pieces import Piece


class Expected(NamedTuple):
    """A tensor of a model's files. A length is None where the config does not give it."""

    shape: tuple[int | None, ...]
    dims: tuple[str, ...] = ()  # what each dim is made of, as in ("vocab", "hidden"), if known
    is_optional: bool = False
    is_linear: bool = False  # whether a quantiser takes it
    dtype: str = ""  # if it is not the model's
    is_other_form: bool = False  # whether files have it only in place of others, as a fused QKV

    @property
    def shape_or_zeros(self) -> Shape:
        """The shape, with 0 for each length that the config does not give."""
        return tuple([length or 0 for length in self.shape])


class InMemory(NamedTuple):
    """An array that transformers makes of other tensors, such as a layer's stack of experts.

    `obstacle` says why there are no pieces, if it does more than move their elements.
    `only_tensor` names the tensor, if the array is just that under another name.
    """

    shape: Shape
    pieces: tuple[Piece, ...]
    obstacle: str = ""
    only_tensor: str = ""


class Family:
    """A model's tensors under the names that `save_pretrained` gives them, and their other names.

    This class itself knows no other names. Its subclasses read a file of ours, or ask transformers.

    name        the model's type
    class_name  its class, if transformers was asked
    generator   the name of its class, if that is known and generates text
    tensors     what its files hold, and each tensor that is tied to one of those
    ties        for each such tensor, the one that is saved in its place
    unknown     why `tensors` is not all of the model, or "" if it is
    if_renamed  what an error adds where tensors are missing, and others have unknown names
    float32     patterns for what stays float32: "always" in a 16-bit model, or only in "float16"
    """

    def __init__(self, config: Mapping[str, Any], unknown: str = "") -> None:
        types = [str(config.get(key)) for key in ("wrapper_type", "model_type") if config.get(key)]
        self.name, self.class_name, self.unknown = next(iter(types), ""), "", unknown
        self.generator = self.if_renamed = ""
        self.tensors: dict[str, Expected] = {}
        self.ties: dict[str, str] = {}
        self.is_transposed = False  # whether the weights of its layers are [in, out]
        self.unsaved: set[str] = set()  # tensors that `save_pretrained` leaves out
        self.loaded_either_way: set[str] = set()  # stacks whose last two dims files may swap
        self.float32 = {
            when: [pattern for it in types for pattern in table.get(it, [])]
            for when, table in _recorded_float32().items()
        }

    def in_memory(self, name: str, shape: Shape) -> InMemory | None:
        """Return what an array of the model's `state_dict()` is made of, unless it is as saved."""
        return None

    def arrays_in_memory(self) -> Mapping[str, InMemory]:
        """Return all the arrays of the model's `state_dict()` that are not as saved."""
        return {}

    def other_name(self, name: str) -> str | None:
        """Return the usual name of an array that transformers also loads under this one."""
        return None

    def is_spare(self, name: str) -> bool:
        """Tell whether files may have a tensor that transformers neither builds nor saves.

        Such are the layers after the last that predict further tokens.
        """
        return False

    def tie_by_usual_names(self, config: Mapping[str, Any], names: Collection[str]) -> None:
        """Tie the head to the one embedding among `names`, if the config says so."""
        embeddings = list(filter(is_embedding, names))
        if config.get("tie_word_embeddings") and len(embeddings) == 1:
            heads = [name for name in names if re.search(rf"(^|\.){HEAD}$", name)]
            self.ties = dict.fromkeys(heads or [HEAD], embeddings[0])


@cache
def _recorded_float32() -> dict[str, dict[str, list[str]]]:
    return tomllib.loads((Path(__file__).parents[1] / "float32.toml").read_text(encoding="utf-8"))
