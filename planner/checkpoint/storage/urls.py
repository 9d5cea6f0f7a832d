"""Tell a URL from a local path, find its fsspec driver, and word that driver's errors.

Credentials, endpoints and retries are the driver's own, so nothing here passes it any option.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from planner import extras
from planner.errors import PlanError
from planner.files import URL_START

_LOCAL = ("file", "local")
_SECRET = re.compile(
    r"""
    ://[^/]*:(?![0-9]+/).*@   # a password, which may have slashes, and is not a port
    | ^s3a?://[^/]*:.*@       # AWS's may start as a port does, and a bucket has none
    | ^https?://[^/]*@        # a token in the place of a user's name
    | \?.*=                   # a signature in a query
    """,
    re.VERBOSE | re.DOTALL,
)
# The packages of the usual drivers. For another, fsspec's own advice is passed on.
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "hf": "huggingface_hub"}
_PACKAGES |= {"az": "adlfs", "abfs": "adlfs", "http": "aiohttp", "https": "aiohttp"}


class StoreFailure(Exception):
    """A request that failed for good, after its driver's retries.

    This is not a PlanError, because the code that looks for a config or for a second set of
    weights takes one of those to mean that there is none. `one_view` makes it one at the end.
    """


def is_url(path: str) -> bool:
    """Tell whether a path is in a store."""
    return URL_START.match(path) is not None


def checked_url(text: str) -> str:
    """Return a URL as the rest of the package takes it, or the path of a file:// URL.

    >>> checked_url("MEMORY://runs/step-9/"), checked_url("file:///data/step-9")
    ('memory://runs/step-9', '/data/step-9')
    """
    scheme, _, rest = text.lstrip().partition(":")
    scheme = scheme.lower()
    _check_unchained(f"{scheme}:{rest}")
    if not rest.startswith("//"):
        raise PlanError(
            f"{scheme}:/... is a URL with a slash missing, as pathlib.Path makes of one; give it "
            f"as text that starts with {scheme}://. If a local folder has that name, put ./ first"
        )
    if not rest.strip("/"):
        raise PlanError(f"{scheme}:// names no bucket or folder")
    if scheme in _LOCAL:
        return rest[2:]
    url = f"{scheme}:{rest.rstrip('/')}"
    if _SECRET.search(url):  # paths are printed, and names are joined to their ends
        raise PlanError(
            f"{scheme}://... has a password, a token or a query in it; leave that out, and give "
            "credentials to its driver, in the driver's own variables and files or in fsspec's "
            "configuration"
        )
    driver(url)
    return url


def _check_unchained(url: str) -> None:
    """Refuse what fsspec would cut into several URLs, also in a name that a file lists."""
    if "::" in url:
        raise PlanError(
            f"{url.partition(':')[0]}:... has :: in it, and so is a chain of URLs; give the URL "
            "of the store itself"
        )


def driver(url: str) -> tuple[Any, str]:
    """Return a URL's file system, and its path there. fsspec keeps the first for the next call."""
    _check_unchained(url)
    scheme = url.partition(":")[0]
    package = _PACKAGES.get(scheme)
    try:
        fsspec = extras.load("fsspec")
    except PlanError as error:
        raise PlanError(f"{scheme}:// is a URL, and {error} {package or ''}".strip()) from None
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        advice = f"the package {package}; run: pip install {package}" if package else error
        raise PlanError(f"{scheme}:// is a URL whose driver is missing: {advice}") from None
    except ValueError:
        raise PlanError(
            f"{scheme}:// is a URL of a kind that fsspec does not know; if a local folder has that "
            "name, put ./ before it"
        ) from None
    with store_errors(f"reach {url}"):
        system, path = fsspec.core.url_to_fs(url)
    return system, path


@contextlib.contextmanager
def store_errors(doing: str) -> Iterator[None]:
    """Turn whatever a driver raises into a StoreFailure of one line."""
    try:
        yield
    except (StoreFailure, PlanError, MemoryError):
        raise
    except Exception as error:  # each driver has classes of its own
        reason = str(error.__cause__ if is_hidden_failure(error) else error)
        reason = re.sub(r"\?\S+=\S+", "", " ".join(reason.split()))  # a redirect may be signed
        raise StoreFailure(f"cannot {doing}: {reason[:400]} ({type(error).__name__})") from error


def is_hidden_failure(error: Exception) -> bool:
    """Tell a failed request that the HTTP driver reports as a missing file."""
    cause = error.__cause__
    return (
        isinstance(error, FileNotFoundError)
        and type(cause).__module__.startswith("aiohttp")
        and getattr(cause, "status", None) != 404
    )
