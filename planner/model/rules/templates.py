"""Names with wildcards and numbers, which can be matched and then filled in again."""

from __future__ import annotations

import re
from collections.abc import Mapping

from placements.errors import brief
from planner.errors import PlanError
from planner.model.tensors import MAX_NAME

NUMBERED = ("layer", "expert")
_PLACE = re.compile(r"\{([^{}]*)\}")
_MOST_STARS = 8

Stars = tuple[str, ...]
Numbers = Mapping[str, int]


class Template:
    """A name in which * stands for any text, and {layer} or {expert} for a number.

    >>> stars, numbers = Template("*.experts.{expert}.w1").match("h.3.experts.7.w1")
    >>> Template("*.local.{expert}.fc1").filled(stars, numbers)
    'h.3.local.7.fc1'

    {local_layer} and {local_expert} match the same way. `local` says which are written so.
    """

    def __init__(self, text: object) -> None:
        if not isinstance(text, str) or not 0 < len(text.strip()) <= MAX_NAME:
            raise PlanError(f"a name is text of 1 to {MAX_NAME} characters, not {brief(text)}")
        self.text = text.strip()
        written = _PLACE.findall(self.text)
        self.words = tuple(word.removeprefix("local_") for word in written)
        self.local = {word.removeprefix("local_") for word in written if word.startswith("local_")}
        self.stars = self.text.count("*")
        odd = re.search(r"[{}?\[]", _PLACE.sub("", self.text))
        twice = len(set(self.words)) < len(self.words)
        if odd or twice or not set(self.words) <= set(NUMBERED) or self.stars > _MOST_STARS:
            raise PlanError(
                f"{brief(self.text)} may have up to {_MOST_STARS} of *, one {{layer}} or "
                "{local_layer}, one {expert} or {local_expert}, and no other wildcard"
            )
        first, *rest = map(_expression, self.text.split("*"))
        # Every * but the last takes the least that it can and keeps it, so matching never explodes.
        middle = [f"(?>(?P<s{n}>.*?){part})" for n, part in enumerate(rest[:-1])]
        last = [f"(?P<s{len(middle)}>.*){part}" for part in rest[-1:]]
        self._regex = re.compile("".join([first, *middle, *last]), re.DOTALL)
        self._groups = [f"s{n}" for n in range(self.stars)]
        self._format = self.text.replace("{local_", "{").replace("*", "{}")

    def match(self, name: str) -> tuple[Stars, dict[str, int]] | None:
        """Return what stands for each * and for each number, if the name fits."""
        if not (found := self._regex.fullmatch(name)):
            return None
        stars = tuple([found[group] for group in self._groups])
        return stars, {word: int(found[word]) for word in self.words}

    def filled(self, stars: Stars, numbers: Numbers) -> str:
        """Return the name with these in its places."""
        return self._format.format(*stars, **numbers)


def _expression(text: str) -> str:
    """Return the regular expression for a stretch that has no *."""
    parts = _PLACE.split(text)  # literal text and words, in turn
    parts[::2] = map(re.escape, parts[::2])
    parts[1::2] = [
        rf"(?<![0-9])(?P<{word.removeprefix('local_')}>0|[1-9][0-9]{{0,8}})(?![0-9])"
        for word in parts[1::2]
    ]
    return "".join(parts)
