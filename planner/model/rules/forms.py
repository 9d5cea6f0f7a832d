"""The [stored], [respell], [cast] and [shapes] tables and the `drop` list of a rules file."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from placements.dtypes import as_dtype
from placements.errors import brief
from placements.reading import read_shape
from planner.errors import PlanError, within
from planner.files import check_keys
from planner.model.casts import check_cast, is_quantised
from planner.model.families import kept_wide
from planner.model.names import is_training_state
from planner.model.rules.misspellings import Names, is_catch_all
from planner.model.rules.padding import Padding
from planner.model.rules.patterns import (
    MAX_PATTERNS,
    Patterns,
    numbers_apart,
    sieve,
    tells_numbers_apart,
)
from planner.model.rules.rope import RopeOrder
from planner.model.rules.rule import MAX_PARTS, alternatives
from planner.model.rules.sizes import Sizes, as_list, read_flag, read_number
from planner.model.rules.templates import NUMBERED, Numbers, Stars, Template

KEYS = ("stored", "cast", "shapes", "drop", "even", "rope", "respell")
# A module's bias and scales go wherever its weight goes. This is how their names end.
_COMPANION = re.compile(
    r"(?<=[._])(?:bias|(?:weight_|input_)?(?:scale(?:_inv|_2)?|zero_point|offset))$"
)
_FORM_KEYS = ("dim", "parts", "groups", "transpose", "also", "copy", "when")


def _listed(value: object, what: str) -> list[Any]:
    items = as_list(value)
    if not 0 < len(items) <= MAX_PARTS:
        raise PlanError(f"{what} needs 1 to {MAX_PARTS} entries, and has {len(items)}")
    return items


def _replaced(name: object, respelt: Mapping[str, str]) -> object:
    for old, new in respelt.items():
        name = name.replace(old, new) if isinstance(name, str) else name
    return name


class Form:
    """One entry of [stored]: an array's name, and the logical tensors that it is made of."""

    def __init__(self, key: str, table: object, sizes: Sizes, respelt: Mapping[str, str]) -> None:
        fields = check_keys(table, "the entry", ["of"], _FORM_KEYS)
        self.sizes = sizes
        self.applies = sizes.holds(fields.get("when", 1))
        others = _listed(fields["also"], "also") if "also" in fields else []
        self.spellings = [Template(_replaced(name, respelt)) for name in (key, *others)]
        self.parts = [Template(name) for name in _listed(fields["of"], "of")]
        self.name, first = self.spellings[0], self.parts[0]
        self.stacks_parts = fields.get("dim") == "new"
        self.dim = 0 if self.stacks_parts else read_number(fields.get("dim", 0), "dim", 0)
        self.transpose = read_flag(fields.get("transpose", False), "transpose")
        self.copy = read_flag(fields.get("copy", False), "copy")
        self.groups = sizes.count(fields["groups"], "groups") if "groups" in fields else None
        ratio = _listed(fields["parts"], "parts") if "parts" in fields else []
        if self.stacks_parts:
            if ratio or self.groups:
                raise PlanError(
                    'with dim = "new" the parts are alike, so leave out parts and groups'
                )
            ratio = [1] * len(self.parts)
        self.ratio = [sizes.count(item, "each of parts") for item in ratio]
        # A number that the tensors have and the array's name lacks is an index into the array.
        self.stacked = tuple(w for w in NUMBERED if w in first.words and w not in self.name.words)
        if ratio and len(ratio) != len(self.parts):
            raise PlanError(f"parts needs a length for each of the {len(self.parts)} names in of")
        if len({part.text for part in self.parts}) < len(self.parts):
            raise PlanError("a name is in of twice")
        for part in self.parts:
            if part.local:
                raise PlanError(f"{brief(part.text)} is a logical name, so its numbers are global")
            if part.stars != self.name.stars or set(part.words) != {
                *self.name.words,
                *self.stacked,
            }:
                raise PlanError(
                    f"{brief(part.text)} needs as many * as the array's name, and every number "
                    "that the array's name or another name in of has"
                )
        for other in self.spellings:
            ours = self.name.stars, set(self.name.words), self.name.local
            if (other.stars, set(other.words), other.local) != ours:
                raise PlanError(f"{brief(other.text)} needs the same * and numbers as the key")
        self.has_companions = all(part.text.endswith(".weight") for part in self.parts)


class FlatForm:
    """An entry of [stored] with the key `flat`: whole tensors end to end, cut over one axis."""

    def __init__(self, key: str, table: object, sizes: Sizes) -> None:
        fields = check_keys(table, "a flat buffer", ["of", "flat"], ["pad", "pad_each", "when"])
        self.name = key.strip()
        self.applies = sizes.holds(fields.get("when", 1))
        self.patterns = Patterns(_listed(fields["of"], "of"))
        self.axis = fields["flat"]
        self.padding = Padding(fields, sizes)


class Slot(NamedTuple):
    """An array of a form, on whichever rank. `kind` is "" for the weight, or as in "bias"."""

    form: Form
    stars: Stars
    kind: str
    numbers: tuple[tuple[str, int], ...]  # those in the array's name

    def stored_name(self, spelling: Template, numbers: Numbers) -> str:
        """Return the array's name. The scales of "w13_weight" are "w13_weight_scale_inv"."""
        name = spelling.filled(self.stars, numbers)
        if not self.kind:
            return name
        if name.endswith("weight"):
            return name.removesuffix("weight") + self.kind
        return f"{name}_{self.kind.removeprefix('weight_')}"

    def logical_names(self, numbers: Numbers) -> tuple[str, ...]:
        """Return the tensors that are fused at one place of the stack."""
        names = [part.filled(self.stars, numbers) for part in self.form.parts]
        return tuple(
            [it.removesuffix("weight") + self.kind for it in names] if self.kind else names
        )

    @property
    def dim(self) -> int:
        """The dim along which parts are joined."""
        return 0 if self.kind == "bias" else self.form.dim

    @property
    def groups(self) -> int | None:
        """The number of groups, if the parts are interleaved."""
        return self.form.sizes.get(self.form.groups) if self.form.groups else None


# For each array, the tensors at each place of its stack, by their stacked numbers.
Slots = dict[Slot, dict[tuple[int, ...], tuple[str, ...]]]


class Forms:
    """All that a rules file says about stored arrays."""

    def __init__(self, document: Mapping[str, Any], sizes: Sizes) -> None:
        self.forms: list[Form] = []
        self.flat: list[FlatForm] = []
        self.is_closed = False  # whether a tensor that no form takes is an error
        self.casts = bool(document.get("cast"))
        self.is_given = "stored" in document
        self.even = read_flag(document.get("even", False), "even")
        with within("[rope]"):
            self.rope = RopeOrder(document.get("rope"), sizes)
        with within("[respell]"):
            respelt = dict(_respellings(_table(document, "respell"), sizes))
        for key, value in _table(document, "stored").items():
            with within(f"[stored] {brief(key)}"):
                self._add(key, value, sizes, respelt)
        with within("drop"):
            self._drop_patterns = drop = as_list(document.get("drop", []))
            self._dropped, self._may_drop = Patterns(drop), sieve(drop)
        with within("[cast]"):
            self._cast_patterns = [key.strip() for key in _table(document, "cast")]
            self._cast = Patterns(self._cast_patterns)
            self._dtypes = list(map(as_dtype, _table(document, "cast").values()))
            for key, dtype in zip(_table(document, "cast"), self._dtypes):
                check_cast(key, as_dtype("float32"), dtype)
        with within("[shapes]"):
            self.shapes = {k: read_shape(v, 1) for k, v in _table(document, "shapes").items()}
        texts = [part.text for form in self.forms for part in form.parts]
        self._by_number = any(map(tells_numbers_apart, texts))
        self._found: dict[str, tuple[Form, int, str] | None] = {}
        self._sizes = sizes
        self._spared: dict[int, Callable[[str], object] | None] = {}

    def _add(self, key: str, value: object, sizes: Sizes, respelt: Mapping[str, str]) -> None:
        if key.strip() == "*" and value is False:
            self.is_closed = True
            return
        for entry in alternatives(value):
            table = entry if isinstance(entry, dict) else {"of": entry}
            if any(name.strip().lower() == "flat" for name in table):
                if (flat := FlatForm(key, table, sizes)).applies:
                    self.flat.append(flat)
            elif (form := Form(key, table, sizes, respelt)).applies:
                self.forms.append(form)
        if len(self.forms) + len(self.flat) > MAX_PATTERNS:
            raise PlanError(f"the entries are past the limit, {MAX_PATTERNS}")

    def drops(self, name: str) -> bool:
        """Tell whether a tensor is left out, or an array left alone."""
        return bool(self._may_drop.search(name)) and self._dropped.find(name) is not None

    def cast_of(self, name: str, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """Return the type that a tensor is stored in. Only ordinary floats are cast."""
        if (index := self._cast.find(name)) is None or is_quantised(dtype):
            return dtype
        if is_kept := self._spared_by(index):
            return dtype if is_kept(name) or is_training_state(name) else self._dtypes[index]
        return self._dtypes[index]

    def _spared_by(self, index: int) -> Callable[[str], object] | None:
        """Return the test for what stays float32, if an entry of [cast] is only a catch-all."""
        if index not in self._spared:
            is_blanket = is_catch_all(self._cast_patterns[index])
            dtype = self._dtypes[index]
            self._spared[index] = kept_wide(self._sizes.config, dtype) if is_blanket else None
        return self._spared[index]

    def check_spelling(self, tensors: Collection[str], origin: str) -> None:
        """Refuse a misspelt pattern, which would leave a tensor unfused, uncast or not dropped."""
        names = Names(tensors)
        parts = [part.text for form in self.forms for part in form.parts]
        tables = {"[stored]": parts, "[cast]": self._cast_patterns, "drop": self._drop_patterns}
        for table, patterns in (tables | {"[rope]": self.rope.patterns}).items():
            for pattern in patterns:
                names.check_words(pattern, origin + table)

    def flat_of(self, name: str) -> FlatForm | None:
        """Return the flat buffer that takes a logical tensor."""
        return next((it for it in self.flat if it.patterns.find(name) is not None), None)

    def form_of(self, name: str) -> tuple[Form, int, str] | None:
        """Return the first form that takes a logical tensor, as which part, and of which kind."""
        if not self.forms:
            return None
        key = name if self._by_number else numbers_apart(name)[0]
        if key not in self._found:
            self._found[key] = self._first_form(key)
        return self._found[key]

    def _first_form(self, name: str) -> tuple[Form, int, str] | None:
        module, _, kind = name.rpartition(".")
        goes_along = kind.startswith(("bias", "weight_", "input_")) and _COMPANION.match(
            f".{kind}", 1
        )
        for form in self.forms:
            for index, part in enumerate(form.parts):
                if part.match(name):
                    return form, index, ""
                if goes_along and form.has_companions and part.match(f"{module}.weight"):
                    return form, index, kind
        return None

    def slots(self, names: Collection[str], only_grouped: bool = False) -> Slots:
        """Sort logical tensors into the arrays that they make. Others are left out."""
        found: Slots = {}
        placed: set[str] = set()
        grouped = [it.text for form in self.forms if form.groups for it in form.parts]
        likely = sieve([text.removesuffix("weight") for text in grouped]).search
        for name in filter(likely, names) if only_grouped else names:
            if name in placed or (taken := self.form_of(name)) is None:
                continue
            form, index, kind = taken
            if only_grouped and not form.groups:
                continue
            match = form.parts[index].match(name.removesuffix(kind) + "weight" if kind else name)
            if match is None:  # a number with a leading zero, or of many digits
                raise PlanError(f"{name!r} has a number that [stored] cannot read")
            stars, numbers = match
            slot = Slot(form, stars, kind, tuple([(w, numbers[w]) for w in form.name.words]))
            parts = slot.logical_names(numbers) if len(form.parts) > 1 else (name,)
            for part in parts:
                if part != name and (part not in names or not self._takes(form, part)):
                    raise PlanError(
                        f"[stored] {brief(form.name.text)} fuses {name!r} with {part!r}, which "
                        + ("an earlier entry takes" if part in names else "the model lacks")
                    )
            placed.update(parts)
            found.setdefault(slot, {})[tuple([numbers[word] for word in form.stacked])] = parts
        return found

    def _takes(self, form: Form, name: str) -> bool:
        taken = self.form_of(name)
        return taken is not None and taken[0] is form

    def slot_of_stored(self, name: str) -> Slot | None:
        """Return the form that has an array of this name. Its numbers are as written."""
        readings = [(name, "")]
        if suffix := _COMPANION.search(name):
            stem, kind = name[: suffix.start()], suffix[0]
            is_whole = kind.startswith(("bias", "weight_", "input_"))
            if is_whole:  # "fc.bias" goes with "fc.weight"
                readings.append((stem + "weight", kind))
            if stem.endswith("_"):  # "w13_weight_scale" goes with "w13_weight"
                readings.append((stem[:-1], kind if is_whole else f"weight_{kind}"))
        for form in self.forms:
            for text, kind in readings if form.has_companions else readings[:1]:
                for spelling in form.spellings:
                    if match := spelling.match(text):
                        numbers = tuple([(word, match[1][word]) for word in form.name.words])
                        return Slot(form, match[0], kind, numbers)
        return None


def _respellings(table: Mapping[str, Any], sizes: Sizes) -> Iterator[tuple[str, str]]:
    """Yield the text to replace in the names of arrays, each with what takes its place."""
    for old, value in table.items():
        written = value if isinstance(value, dict) else {"as": value}
        fields = check_keys(written, "the entry", ["as"], ["when"])
        if not old or not isinstance(fields["as"], str):
            raise PlanError(f"{brief(old)} and {brief(fields['as'])} must both be text")
        if sizes.holds(fields.get("when", 1)):
            yield old, fields["as"]


def _table(document: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(table := document.get(key, {}), dict):
        raise PlanError(f"[{key}] must be a table, not {brief(table)}")
    return table
