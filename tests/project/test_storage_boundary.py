"""In planner/checkpoint/ and planner/model/, only storage/ touches a checkpoint's files.

Code that opened a path by itself would work on a disk, and fail or find nothing at a URL.
"""

import ast

import pytest

from tests.support.data import ROOT

MODULES = {"os", "io", "pathlib", "shutil", "glob", "tempfile", "filecmp", "fcntl", "mmap"}
MODULES |= {"fsspec", "zipfile", "tarfile", "safetensors"}
OF_OS = {"PathLike", "fspath", "fsdecode"}  # these only handle a path's text
# posixpath has what asks the disk too, and planner.files reads only local files.
NAMES = {"posixpath": {"exists", "lexists", "isfile", "isdir", "islink", "realpath", "abspath"}}
NAMES["posixpath"] |= {"getsize", "getmtime", "samefile", "relpath"}
NAMES["np"] = {"load", "save", "fromfile", "memmap"}
OF_OURS = {"planner.files": {"read_text", "read_document"}, "planner.outputs": {"Outputs"}}
# planner.model lies below storage/, and has local files of its own. None is a checkpoint's.
LOCAL_FILES = {
    "model/families/asked.py": "hands transformers a config in a temporary folder",
    "model/families/config.py": "reads a config= that is a local path",
    "model/families/family.py": "reads a table that we ship",
    "model/families/files.py": "reads the families that we ship",
    "model/from_config.py": "tells a config's local path from a table of tensors",
    "model/plans/lists.py": "writes a plan's lists",
    "model/rules/documents.py": "reads rules",
}


def uses_of_files(source):
    found = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                tops = [it.name.partition(".")[0] for it in names if it.name != "os" or it.asname]
                found += MODULES.intersection(tops)
            case ast.ImportFrom(module, names) if module.partition(".")[0] in MODULES:
                found += [it.name for it in names if it.name not in OF_OS]
            case ast.ImportFrom(module, names):
                found += [it.name for it in names if it.name in (OF_OURS | NAMES).get(module, ())]
            case ast.Attribute(ast.Name("os"), name) if name not in OF_OS:
                found.append(f"os.{name}")
            case ast.Attribute(ast.Name(module), name) if name in NAMES.get(module, ()):
                found.append(f"{module}.{name}")
            case ast.Call(ast.Name("open")):
                found.append("open")
    return found


def test_only_storage_touches_files():
    home = ROOT / "planner"
    sources = [*home.glob("checkpoint/**/*.py"), *home.glob("model/**/*.py")]
    found = {
        name: uses
        for path in sources
        if not (name := path.relative_to(home).as_posix()).startswith("checkpoint/storage/")
        and (uses := uses_of_files(path.read_text()))
    }
    assert found.keys() == LOCAL_FILES.keys(), found


@pytest.mark.parametrize(
    "source",
    [
        "import os; os.path.exists(path)",
        "import os as system",
        "from os.path import isdir",
        "from pathlib import Path",
        "import posixpath; posixpath.isfile(path)",
        "from planner.files import read_text",
        "open(path)",
    ],
)
def test_each_way_to_a_file_is_seen(source):
    assert uses_of_files(source)
