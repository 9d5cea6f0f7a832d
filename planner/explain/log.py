"""Find the warnings in a log of any size, a piece at a time."""

from __future__ import annotations

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from planner.errors import PlanError
from planner.files import encoding_of

MAX_DISTINCT = 1000
MAX_KEPT = 2**24  # characters of distinct warnings
MAX_WARNING = 2**18  # characters of one warning: two lists of some 20,000 devices
PIECE = 2**20
_MAX_PLACES = 5

_MARK = "Involuntary full"
# Bug reports wrap lines, so any space may be a line break.
_WARNING = re.compile(
    r"Involuntary full rematerialization\. The compile[rd] (?:was not able to|cannot) go from "
    r"sharding (\{.*?\}) to (\{.*?\}) (?:without doing|efficiently)".replace(" ", r"\s++").replace(
        r"(\{.*?\})", r"(\{(?:[^{}]++|\{(?:[^{}]++|\{[^{}]*+\})*+\})*+\})"
    )
)
_OPERATION = re.compile(
    r"[a-z\s]*+HLO\s++operation:?\s++(?:ROOT\s++)?(%?[\w.\-]{1,200})\s++=\s++"
    r"(\w{1,40})\[([0-9,<=\s]{0,700})\](\S{0,200}+\s++copy\([^%)]{0,200}+%reshape)?"
)
_OP_NAME = re.compile(r'op_name=\\?"([^"\\]{1,300})')
_SOURCE = re.compile(r'source_file=\\?"([^"\\]{1,300})\\?"\s++source_line=([0-9]{1,9})')
_LAST_WORDS = ("As the last resort", "You probably want")


class Reshard(NamedTuple):
    """What makes a warning distinct. The oldest wording has no dtype or shape."""

    src: str
    dst: str
    dtype: str | None
    shape: str | None
    reshaped: bool = False  # the operation is a copy of a reshape


@dataclass
class Occurrences:
    """Where one warning first occurs, how often, and a few operations that it names."""

    line: int
    count: int = 0
    places: list[str] = field(default_factory=list)


@dataclass
class Findings:
    """The distinct warnings in order, and counts of those that were not kept."""

    warnings: dict[Reshard, Occurrences] = field(default_factory=dict)
    unreadable: Occurrences | None = None
    past_limit: int = 0


def _pieces(log: io.BufferedReader) -> Iterator[str]:
    """Yield the text of a log that may be gzipped, or in UTF-16 as PowerShell saves it."""
    source = gzip.GzipFile(fileobj=log) if log.peek(2)[:2] == b"\x1f\x8b" else log
    try:
        data = source.read(PIECE)
        decoder = codecs.getincrementaldecoder(encoding_of(data))(errors="replace")
        while data:
            yield decoder.decode(data)
            data = source.read(PIECE)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise PlanError(
            f"the log is a damaged gzip file ({error}); try zcat, and pipe it in"
        ) from None


def _records(pieces: Iterator[str]) -> Iterator[tuple[int, str]]:
    """Yield the line number of each mark, and the text from it up to the next or to the limit."""
    text, line, ended = "", 1, False
    while not ended:
        piece = next(pieces, None)
        ended = piece is None
        text += piece or ""
        done = 0
        start = text.find(_MARK)
        while start >= 0:
            following = text.find(_MARK, start + 1)
            if following < 0 and not ended and len(text) - start < MAX_WARNING:
                break
            line += text.count("\n", done, start)
            stop = len(text) if following < 0 else following
            yield line, text[start : min(stop, start + MAX_WARNING)]
            done, start = start, following
        # What is kept is an unfinished warning, or what may be the start of a mark.
        keep = start if start >= 0 else max(done, len(text) - len(_MARK) + 1)
        line += text.count("\n", done, keep)
        text = text[keep:]


def _bare(sharding: str) -> str:
    """Drop the metadata, which differs between warnings about the same reshard."""
    if "\\" in sharding:  # a log of JSON records
        sharding = sharding.replace("\\u003c", "<").replace("\\u003d", "=")
    head, metadata, _ = sharding.partition("metadata=")
    text = " ".join(head.split())
    return text + "}" if metadata else text


def _place(record: str, operation: re.Match[str] | None) -> str | None:
    ends = [at for words in _LAST_WORDS if (at := record.find(words)) >= 0]
    own = record[: min(ends)] if ends else record.partition("\n")[0]
    name, source = _OP_NAME.search(own), _SOURCE.search(own)
    what = name[1] if name else operation[1] if operation else None
    return f"{what} ({source[1]}:{source[2]})" if what and source else what


def scan(log: io.BufferedReader) -> Findings:
    """Read a whole log, in memory that does not grow with its size."""
    found = Findings()
    kept = 0
    for line, record in _records(_pieces(log)):
        warning = _WARNING.match(record)
        if not warning:
            if re.match(r"Involuntary full\s++remat", record):
                found.unreadable = found.unreadable or Occurrences(line)
                found.unreadable.count += 1
            continue
        operation = _OPERATION.match(record, warning.end())
        dtype, shape, reshaped = operation.group(2, 3, 4) if operation else (None, None, None)
        reshard = Reshard(_bare(warning[1]), _bare(warning[2]), dtype, shape, bool(reshaped))
        if (seen := found.warnings.get(reshard)) is None:
            if len(found.warnings) == MAX_DISTINCT or kept > MAX_KEPT:
                found.past_limit += 1
                continue
            kept += len(reshard.src) + len(reshard.dst)
            seen = found.warnings[reshard] = Occurrences(line)
        seen.count += 1
        # Looking for names is most of the work, and a warning that floods a log has few.
        if len(seen.places) < _MAX_PLACES and seen.count <= 1000:
            place = _place(record, operation)
            if place and place not in seen.places:
                seen.places.append(place)
    return found
