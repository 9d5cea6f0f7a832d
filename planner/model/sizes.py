"""Named sizes in a rules file: given by the user, by the file, or by a model's config.json."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from placements import PlacementError
from placements.errors import brief, whole
from planner.errors import PlanError
from planner.files import check_keys, read_document

Count = int | str  # a number, or the name of a size
Config = Mapping[str, Any] | str | os.PathLike[str] | None


@contextmanager
def within(where: str) -> Iterator[None]:
    """Put the place of a fault in front of its message."""
    try:
        yield
    except (PlacementError, PlanError) as error:
        raise PlanError(f"{where}: {error}") from None


def read_number(value: object, what: str, least: int | None) -> int:
    """Return a whole number, which may be in quotes."""
    if isinstance(value, str) and len(value) < 40 and value.strip().removeprefix("-").isdecimal():
        value = int(value)
    return whole(value, what, least)


class Sizes:
    """The [sizes] table. Each entry lists keys of config.json to try, then perhaps a default."""

    def __init__(self, table: object, config: Config) -> None:
        if not isinstance(table, dict):
            raise PlanError(f"[sizes] must be a table of names and numbers, not {brief(table)}")
        if not isinstance(config, Mapping | str | os.PathLike | None):
            raise PlanError(f"config must be a dict or a path, not {brief(config)}")
        names = [key.strip().lower() for key in table]
        self._choices = {
            name: [_choice(name, item) for item in (value if isinstance(value, list) else [value])]
            for name, value in check_keys(table, "[sizes]", [], names).items()
        }
        self._config_source = config

    @property
    def names(self) -> list[str]:
        """The names that the table declares."""
        return list(self._choices)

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
        return name

    def find(self, count: Count, least: int = 1) -> int | None:
        """Return the number for a count, or None if nothing gives one."""
        if isinstance(count, int):
            return count
        for choice in self._choices[count]:
            value = choice if isinstance(choice, int) else self._config.get(choice)
            if value is not None:
                what = count if isinstance(choice, int) else f"{choice} in config.json"
                return whole(int(value) if isinstance(value, bool) else value, what, least)
        return None

    def get(self, count: Count, least: int = 1) -> int:
        """Return the number for a count."""
        if (found := self.find(count, least)) is None:
            raise PlanError(
                f"the size {count!r} is not known; add {count}=N after the name of the rules, as "
                f"in NAME:{count}=N, or keep the model's config.json beside its weights"
            )
        return found

    @cached_property
    def _config(self) -> Mapping[str, Any]:
        config: Any = self._config_source
        if isinstance(config, str | os.PathLike):
            folder = config if os.path.isdir(config) else os.path.dirname(config)
            path = os.path.join(folder, "config.json")
            config = read_document(path, "model config") if os.path.isfile(path) else None
        if not isinstance(config, Mapping):
            return {}
        inner = config.get("text_config")  # where multimodal models keep their language model's
        return {**config, **inner} if isinstance(inner, Mapping) else config


def _choice(name: str, item: object) -> int | str:
    if isinstance(item, str) and not item.strip().isdecimal():
        return item.strip().lower()
    return read_number(int(item) if isinstance(item, bool) else item, f"[sizes] {name}", 0)
