"""Named sizes in a rules file: given by the user, by the file, by a config.json, or by a run."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from placements.errors import brief, whole
from planner.errors import PlanError
from planner.files import check_keys
from planner.model.families import Config, ModelConfig, checked_config, read_config

Count = int | str  # a number, or the name of a size
ARGS = "args."  # before a setting that is the trainer's, and not the config's
_ARRAY = "array="


class TrainingRun(NamedTuple):
    """What is known of the run whose arrays are at hand: their names, and its saved arguments."""

    arrays: Collection[str] = ()
    args: Mapping[str, Any] = {}


NO_RUN = TrainingRun()


def read_number(value: object, what: str, least: int | None) -> int:
    """Return a whole number, which may be in quotes."""
    if isinstance(value, str) and len(value) < 40 and value.strip().removeprefix("-").isdecimal():
        value = int(value.strip())
    return whole(value, what, least)


def read_flag(value: object, what: str) -> bool:
    """Return true or false, and refuse anything else."""
    if not isinstance(value, bool):
        raise PlanError(f"{what} is true or false, not {brief(value)}")
    return value


def as_list(value: object) -> list[Any]:
    """Return the entries of a key that takes a list, or a single entry with no brackets."""
    return value if isinstance(value, list) else [value]


class Sizes:
    """The [sizes] table. Each entry lists places to look in, and then perhaps a default:

    "num_experts"               a key of config.json
    "args.rotary_interleaved"   one of the trainer's saved arguments
    "hidden_act=silu"           1, if either has this value
    "array=layers.0.*"          1, if some rank has an array of such a name
    """

    def __init__(self, table: object, config: Config, run: TrainingRun) -> None:
        if not isinstance(table, dict):
            raise PlanError(f"[sizes] must be a table of names and numbers, not {brief(table)}")
        names = [key.strip().lower() for key in table]
        self._choices = {
            name: [_choice(name, item) for item in as_list(value)]
            for name, value in check_keys(table, "[sizes]", [], names).items()
        }
        self._needed: dict[str, None] = {}
        self._declared = dict(self._choices)
        self._config_source = checked_config(config)
        self._run = run
        self._has_array: dict[str, bool] = {}  # by pattern, as a model may have many arrays

    @property
    def names(self) -> list[str]:
        """The names that the table declares."""
        return list(self._choices)

    @property
    def depend_on_arrays(self) -> bool:
        """Whether some size goes by the names of the arrays that ranks have."""
        return any(str(it).startswith(_ARRAY) for each in self._choices.values() for it in each)

    def set(self, name: str, value: object) -> None:
        """Take the user's word for a size."""
        self._choices[name] = [read_number(value, name, 0)]

    def count(self, value: object, what: str, least: int = 1) -> Count:
        """Check a value that is a number or the name of a size."""
        if not isinstance(value, str) or value.strip().isdecimal():
            return read_number(value, what, least)
        if (name := value.strip().lower()) not in self._choices:
            raise PlanError(
                f"{what} must be a number or a name from [sizes] "
                f"({', '.join(self._choices) or 'which is empty'}), not {brief(value)}"
            )
        if what not in ("layers", "count", "length"):  # which a whole model shows
            self._needed[name] = None
        return name

    def holds(self, condition: object) -> bool:
        """Tell whether a `when` holds: it names a size that is not 0, perhaps after "not"."""
        if isinstance(condition, str) and condition.strip().lower().startswith("not "):
            return not self.get(self.count(condition.strip()[4:], "when", 0), 0)
        number = int(condition) if isinstance(condition, bool) else condition
        return bool(self.get(self.count(number, "when", 0), 0))

    def setting(self, key: str) -> Any:
        """Return a saved argument or a value of the config, or None. Dots lead into its tables."""
        if key.startswith(ARGS):
            return self._run.args.get(key.removeprefix(ARGS))
        value: Any = self.config
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        return value

    def _looked_up(self, choice: str) -> Any:
        if choice.startswith(_ARRAY):
            if (pattern := choice.removeprefix(_ARRAY)) not in self._has_array:
                self._has_array[pattern] = bool(fnmatch.filter(self._run.arrays, pattern))
            return self._has_array[pattern] or None
        key, equals, wanted = choice.partition("=")
        value = self.setting(key.strip())
        return (str(value).lower() == wanted.strip() or None) if equals else value

    def find(self, count: Count, least: int = 1) -> int | None:
        """Return the number for a count, or None if nothing gives one."""
        if isinstance(count, int):
            return count
        for choice in self._choices[count]:
            value = choice if isinstance(choice, int) else self._looked_up(choice)
            if value is not None:
                what = count if isinstance(choice, int) else setting_text(choice)
                return whole(int(value) if isinstance(value, bool) else value, what, least)
        return None

    def get(self, count: Count, least: int = 1) -> int:
        """Return the number for a count."""
        if (found := self.find(count, least)) is None:
            # Name them all, so that giving one does not lead to an error about the next.
            unknown = [name for name in self._needed if self.find(name, 0) is None]
            to_add = ",".join(f"{name}=N" for name in dict.fromkeys([count, *unknown]))
            raise PlanError(
                f"the size {count!r} is not known; add {to_add} after the name of the rules, as "
                f"in NAME:{to_add}, or keep the model's config.json beside its weights"
            )
        return found

    def from_config(self, count: Count) -> bool:
        """Tell whether a count is the config's own, and not the word of the user or the rules."""
        choices = self._choices[count] if isinstance(count, str) else []
        first = next((it for it in choices if isinstance(it, int) or self.config.get(it)), None)
        return isinstance(first, str)

    def in_config(self, count: Count, config: Mapping[str, Any]) -> int | None:
        """Return what a config says of a size, whatever the user has set it to."""
        keys = self._declared.get(count, []) if isinstance(count, str) else []
        values = (config.get(key) for key in keys if isinstance(key, str))
        return next((value for value in values if type(value) is int), None)

    def tie_is_unsaid(self, count: Count) -> bool:
        """Tell whether a count stands for tie_word_embeddings, which the config leaves out."""
        key = "tie_word_embeddings"
        asks = isinstance(count, str) and key in self._choices[count]
        return asks and bool(self.config) and key not in self.config

    @cached_property
    def config(self) -> ModelConfig:
        """The model's config with its family's defaults, or {}. It is read when first needed."""
        return read_config(self._config_source)


def setting_text(key: str) -> str:
    """Return a setting's name, with where a user finds it."""
    if key.startswith(ARGS):
        return f"{key.removeprefix(ARGS)} in the run's args"
    return f"{key} in config.json"


def _choice(name: str, item: object) -> int | str:
    if isinstance(item, str) and not item.strip().isdecimal():
        return item.strip() if item.strip().startswith(_ARRAY) else item.strip().lower()
    return read_number(int(item) if isinstance(item, bool) else item, f"[sizes] {name}", 0)
