"""Read small TOML and JSON files as people save them, with errors that name the cause."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from placements.errors import brief
from planner.errors import PlanError

MAX_FILE_BYTES = 2**27
# pathlib makes s3:/bucket of s3://bucket, and fsspec chains schemes, as in simplecache::s3://.
URL_START = re.compile(r"\s*(?:[a-z0-9+.-]+::)*[a-z][a-z0-9+.-]+:/", re.IGNORECASE)

_inputs: ContextVar[list[str] | None] = ContextVar("inputs", default=None)


@contextlib.contextmanager
def recording_inputs() -> Iterator[None]:
    """Remember every file that one command reads, so that none of its outputs replaces one."""
    token = _inputs.set([])
    try:
        yield
    finally:
        _inputs.reset(token)


def check_local(path: str | os.PathLike[str]) -> None:
    """Refuse a URL, which the operating system would take for a folder named after its scheme."""
    # Only the scheme is shown, as the rest may have a password.
    if match := URL_START.match(os.fspath(path)):
        raise PlanError(
            f"{match[0].strip()}/... is a URL, and only checkpoints are read and written at one; "
            "copy this file to or from the store yourself. If a local folder has that name, put "
            "./ before it"
        )


def note_input(path: str | os.PathLike[str]) -> None:
    """Count a file among the running command's inputs. `read_text` does this by itself."""
    if (paths := _inputs.get()) is not None:
        paths.append(os.fspath(path))


def inputs_read() -> list[str]:
    """Return the inputs of the running command so far."""
    return list(_inputs.get() or ())


def encoding_of(data: bytes) -> str:
    """Return the codec that a file's BOM names, or else UTF-8."""
    # Given a fourth byte, json takes a log that starts with NULs, as a rotated one may, for UTF-32.
    return json.detect_encoding(data[:3])


def read_text(path: str | os.PathLike[str], what: str) -> str:
    """Return a file's text, from UTF-8 with or without a BOM, or from UTF-16 with one."""
    check_local(path)
    note_input(path)
    try:
        with open(path, "rb") as file:
            data = b"".join(file.read(2**20) for _ in range(MAX_FILE_BYTES // 2**20))
            if file.read(1):
                raise PlanError(
                    f"{what} {os.fspath(path)} is past the limit, {MAX_FILE_BYTES} bytes"
                )
    except OSError as error:
        raise PlanError(f"cannot read {what} {os.fspath(path)}: {error.strerror}") from None
    return decoded(data, f"{what} {os.fspath(path)}")


def decoded(data: bytes, what: str) -> str:
    """Return the text that `read_text` makes of a file's bytes."""
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        raise PlanError(
            f"{what} is not UTF-8 text (byte {error.start}); save it as UTF-8"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"key {brief(key)} is given twice")
        table[key] = value
    return table


def parse_json(text: str | bytes | bytearray, what: str) -> Any:
    """Return the value of a JSON text in which no key is repeated."""
    try:
        plain = text.removeprefix("\ufeff") if isinstance(text, str) else text
        return json.loads(plain, object_pairs_hook=_no_repeats)
    except RecursionError:
        raise PlanError(f"{what} is nested too deeply") from None
    except (TypeError, ValueError) as error:
        raise PlanError(f"{what} is not valid JSON: {error}") from None


def parse_document(text: str, what: str) -> Any:
    """Return the contents of a JSON object or of a TOML text."""
    try:
        return _parsed(text, what)
    except PlanError:
        if "\xa0" not in text:
            raise
        return _parsed(text.replace("\xa0", " "), what)  # as copied from a web page


def _parsed(text: str, what: str) -> Any:
    if text.lstrip().startswith("{"):
        return parse_json(text, what)
    import tomllib

    try:
        return tomllib.loads(text)
    except RecursionError:
        raise PlanError(f"{what} is nested too deeply") from None
    except ValueError as error:
        raise PlanError(f"{what} is not valid TOML: {error}") from None


def read_document(path: str | os.PathLike[str], what: str) -> Any:
    """Return the contents of a TOML or JSON file."""
    return parse_document(read_text(path, what), f"{what} {os.fspath(path)}")


def check_keys(
    table: object, what: str, required: Sequence[str], optional: Sequence[str] = ()
) -> dict[str, Any]:
    """Return a table with its keys in lower case, refusing missing and unknown ones."""
    if not isinstance(table, dict):
        raise PlanError(f"{what} must be a table of keys and values, not {brief(table)}")
    found: dict[str, Any] = {}
    for key, value in table.items():
        name = key.strip().lower()
        if name in found:
            raise PlanError(f"{what} has the key {brief(name)} twice")
        if name not in required and name not in optional:
            known = ", ".join([*required, *optional])
            raise PlanError(f"{what} has an unknown key {brief(key)}; its keys are {known}")
        found[name] = value
    for name in required:
        if name not in found:
            raise PlanError(f"{what} lacks the key {name!r}")
    return found


def check_version(version: object, what: str, newest: int) -> None:
    """Refuse a format version that this release cannot read."""
    if type(version) is not int or not 1 <= version <= newest:
        raise PlanError(
            f"{what} format version {brief(version)} is unknown; this release reads up to {newest}"
        )
