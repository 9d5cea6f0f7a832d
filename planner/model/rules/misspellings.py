"""Find the pattern that was meant for a tensor, and misses it by a slip of the keyboard.

Rules often serve several models, so a pattern that matches nothing is no error by itself. It is
one if a small change makes it match:

    *.q_porj.weight   has a word that no name has, one key away from q_proj
    *.q_proj          lacks its end, and q_proj.weight its start

But *.k_proj.weight is not a misspelt q_proj, nor *.w3.weight a misspelt w2.
"""

from __future__ import annotations

import fnmatch
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from placements.errors import brief
from planner.errors import PlanError
from planner.model.rules.patterns import one_of_each_kind

# A word, unless it is in a class such as [kv].
_WORD = re.compile(r"\[[^\]]*\]|([A-Za-z](?:[\w-]*[A-Za-z0-9])?)")
# What tells one tensor from its siblings: a number, or the letter of its role.
_ROLE = re.compile(r"[0-9]+|(?<![a-z])w?(qkv|qk|kv|[abcfgkoqv])(?![a-z])")
_IN_ANY_NAME = {"model", "transformer", "layers", "h", "blocks", "weight", "bias"}
_SHORTENED = {"attn", "attention"}
_REAL_WORDS = {"qweight", "biases"}  # other tensors of a module, one key away from the usual ones
# What people write who think of regular expressions, braces or paths, and the same as a pattern.
_OTHER_SYNTAX = [
    (r"^\^|\$$", ""),
    (r"/", "."),
    (r"^\.\*|(?<=\.)\.\*|\\d[+*]?|\{[^}]*\}|\([^)]*\)", "*"),
    (r"\\\.", "."),
    (r"\b(layers|h|blocks|experts)\.(?=[A-Za-z])", r"\1.[0-9]*."),  # the number was left out
]
_MOST_GUESSES, _MOST_NAMES = 16, 2000


def is_catch_all(pattern: str) -> bool:
    """Tell whether a pattern takes tensors of any module, as "*" and "model.*.weight" do."""
    return (
        "*" in pattern
        and not re.search(r"[\[{(\\]", pattern)
        and set(_words(pattern)) <= _IN_ANY_NAME
    )


class Names:
    """A model's names, of which only those that differ in more than their numbers are kept."""

    def __init__(self, names: Iterable[str]) -> None:
        distinct = one_of_each_kind(names)
        self.examples = distinct[:_MOST_NAMES]
        self._words = {word for name in distinct for word in _words(name)}
        self._parts = {part for word in self._words for part in word.split("_")}
        self._meant: dict[str, list[str]] = {}

    def corrected(self, pattern: str) -> Iterator[str]:
        """Yield the pattern with each word that no name has put right, if there are any."""
        unknown = [word for word in dict.fromkeys(_words(pattern)) if word not in self._words]
        guesses = itertools.product(*map(self._near_words, unknown)) if unknown else ()
        for guess in itertools.islice(guesses, _MOST_GUESSES):
            yield _with_words(pattern, dict(zip(unknown, guess)))

    def _near_words(self, word: str) -> list[str]:
        if word in self._parts:  # right beside a wildcard, and else short for self_attn or the like
            longer = [it for it in self._words if it.endswith(f"_{word}") and word in _SHORTENED]
            return [word, *sorted(longer)]
        if word not in self._meant:
            near = [it for it in self._words | self._parts if _is_slip(word, it)]
            gaps = {it: abs(len(it) - len(word)) for it in sorted(near)}
            self._meant[word] = [it for it, gap in gaps.items() if gap == min(gaps.values())]
        return [] if word in _REAL_WORDS else self._meant[word]

    def check_words(self, pattern: str, where: str) -> None:
        """Refuse a pattern that would match some name but for a misspelt word."""
        starred = re.sub(r"\{\w*\}", "*", pattern)  # a place such as {layer}
        name = _first_match(self.corrected(starred), self.examples)
        if name and not _first_match([starred], self.examples):
            raise PlanError(
                f"{where} {brief(pattern)} matches no tensor, and nearly matches {name!r}; correct "
                "it, or remove it"
            )


class PatternCheck:
    """Refuses a [tensors] table in which a tensor falls to a catch-all, past its own pattern.

    `document` is as the user wrote it. The patterns that a family or a tp_plan adds are many, and
    most are unused by design, so only their words are checked.
    """

    def __init__(self, document: Mapping[str, Any]) -> None:
        tables = [it for key, it in document.items() if key.strip().lower() == "tensors"]
        self._written = {key for table in tables if isinstance(table, dict) for key in table}
        self._rules: list[tuple[str, object]] = []
        self._catch_alls: set[int] = set()

    def add(self, pattern: str, rule: object) -> None:
        """Put a pattern last, with its rule as the file has it."""
        if is_catch_all(pattern):
            self._catch_alls.add(len(self._rules))
        self._rules.append((pattern, rule))

    def check(
        self,
        tensors: Collection[str],
        find: Callable[[str], int | None],
        origin: str,
        *,
        is_model: bool,
    ) -> None:
        """`find` gives a name's rule. Unless `is_model`, other tensors may use any pattern."""
        if not self._catch_alls or len(self._rules) == 1:
            return
        taken: dict[int | None, list[str]] = {}
        for tensor in tensors:
            taken.setdefault(find(tensor), []).append(tensor)
        catching = [index for index in sorted(self._catch_alls) if index in taken]
        unused = [rule for index, rule in enumerate(self._rules) if index not in taken]
        names = Names(tensors if catching and unused else ())
        for index in catching:
            (catch_all, blanket), fallen = self._rules[index], Names(taken[index]).examples
            for pattern, rule in unused[:_MOST_NAMES]:
                if rule == blanket or is_catch_all(pattern):
                    continue
                where, plain = f"{origin}{brief(pattern)}", _in_our_syntax(pattern)
                guesses = [it for it in (plain, *names.corrected(plain)) if it != pattern]
                is_written = pattern in self._written
                if is_written and (name := _first_match([pattern], fallen)):
                    raise PlanError(
                        f"{where} is never used: {catch_all!r} comes before it and takes {name!r}, "
                        "as the first match wins. Were the keys sorted? Put the catch-all last"
                    )
                if is_written and is_model:
                    guesses = [it for each in (pattern, *guesses) for it in _with_other_ends(each)]
                if name := _first_match(guesses, fallen):
                    raise PlanError(
                        f"{where} matches no tensor, and nearly matches {name!r}, which would fall "
                        f"to {catch_all!r}; correct the pattern, whose wildcards are *, ? and [], "
                        "or give that tensor its own"
                    )


def _in_our_syntax(pattern: str) -> str:
    r"""Return what a pattern would be in the syntax of rules.

    >>> _in_our_syntax(r".*\.(q|k)_proj\.weight"), _in_our_syntax("layers.mlp/fc")
    ('*.*_proj.weight', 'layers.[0-9]*.mlp.fc')
    """
    for theirs, ours in _OTHER_SYNTAX:
        pattern = re.sub(theirs, ours, pattern)
    return pattern


def _with_other_ends(pattern: str) -> list[str]:
    """Return a pattern, and the same with a prefix or a suffix that is easy to get wrong."""
    starts = [pattern, f"*.{pattern}", pattern.removeprefix("*."), pattern.removeprefix("model.")]
    return [start + end for start in dict.fromkeys(starts) for end in ("", ".*")]


def _first_match(patterns: Iterable[str], names: list[str]) -> str | None:
    """Return a name that one of the patterns matches."""
    for pattern in patterns:
        matches = re.compile(fnmatch.translate(pattern)).match
        if name := next(filter(matches, names), None):
            return name
    return None


def _words(text: str) -> list[str]:
    return [word for word in _WORD.findall(text) if word]


def _with_words(pattern: str, replaced: dict[str, str]) -> str:
    return _WORD.sub(lambda match: replaced.get(match[0], match[0]), pattern)


def _is_slip(typed: str, real: str) -> bool:
    """Tell whether two words differ by case, by underscores, or by one key.

    >>> _is_slip("dwon_proj", "down_proj"), _is_slip("k_proj", "q_proj")
    (True, False)
    """
    words = typed.lower(), real.lower()
    first, second = (re.sub("[-_]", "", word) for word in words)
    if first == second:
        return True
    if len({re.sub("[-_]", "", _ROLE.sub("", word)) for word in words}) == 1:
        return False
    is_short = max(len(first), len(second)) < 3
    for _ in range(2):  # take off what they share at the start, and then at the end
        differing = (at for at, (a, b) in enumerate(zip(first, second)) if a != b)
        shared = next(differing, min(len(first), len(second)))
        first, second = first[shared:][::-1], second[shared:][::-1]
    is_swap = len(first) == 2 and first == second[::-1]
    return is_swap or (max(len(first), len(second)) == 1 and not is_short)
