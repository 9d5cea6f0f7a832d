"""Run the examples in the README and in docs/, each page in an empty folder.

Python blocks run in order as one script, and so do the lines of sh blocks.
A comment on the line before a block changes that: `file: NAME` saves it, `launch: mpiexec 2` or
`launch: torchrun 2` or `launch: paddle 2` starts it on several ranks, and `needs: torch` skips it
without that package.
A text block after `<!-- output -->` is what the command before it must print.
"""

import importlib.util
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.data import ROOT
from tests.support.launch import mpiexec

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"((?:^<!-- [^\n]* -->\n)*)^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
ENV = os.environ | {"PATH": PATH, "COLUMNS": "80", "GLOO_SOCKET_IFNAME": "lo"}

# This launcher binds only loopback.
_TORCHRUN = f"""
import os, sys
sys.path.append({str(ROOT)!r})
from tests.interop.torchrun import torchrun
print(torchrun(*sys.argv[1:], folder=os.getcwd()))
"""
_PADDLE = f"""
import os, sys
sys.path.append({str(ROOT)!r})
from benchmarks.paddle.launching import launch
print(launch(int(sys.argv[1]), *sys.argv[2:], folder=os.getcwd()))
"""


class Block(NamedTuple):
    marks: dict
    language: str
    code: str


def blocks(page):
    return [
        Block(dict(re.findall(r"<!-- (\w+):? ?(.*?) ?-->", marks)), language, code)
        for marks, language, code in BLOCK.findall(page.read_text())
    ]


def call(command, folder, code=None):
    options = {"cwd": folder, "env": ENV, "text": True, "capture_output": True, "timeout": 300}
    done = subprocess.run(command, input=code or "", **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def launcher(how):
    name, ranks = how.split()
    if name == "mpiexec":
        return [*mpiexec(), "-n", ranks, sys.executable, "-m"]
    return [sys.executable, "-c", _PADDLE if name == "paddle" else _TORCHRUN, ranks]


def script_of(page, folder):
    """Return a script that does a page's examples in order, and the packages that it lacked."""
    lines, missing = ["import pathlib as _path, subprocess as _sub"], set()

    def shell(command):
        lines.append(
            f"_out = _sub.check_output(['bash', '-o', 'pipefail', '-c', {command!r}], text=True)"
        )

    for number, (marks, language, code) in enumerate(blocks(page)):
        needs = marks.get("needs", "").replace(",", " ").split()
        if absent := {name for name in needs if not importlib.util.find_spec(name)}:
            missing |= absent
        elif "file" in marks:
            lines.append(f"_path.Path({marks['file']!r}).write_text({code!r})")
        elif "output" in marks:
            lines.append(f"assert _out == {code!r}, _out")
        elif "launch" in marks:
            (folder / f"example_{number}.py").write_text(code)
            shell(shlex.join([*launcher(marks["launch"]), f"example_{number}"]))
        elif language == "python":
            lines.append(code)
        elif language == "sh":
            for line in code.replace("\\\n", "").splitlines():
                # .ci/run runs the README's two lines whole; here, what follows the install.
                line = line.rpartition(".venv/bin/")[2]
                if line.startswith(("reshard", "mpiexec", "python ")):
                    shell(re.sub("^mpiexec", shlex.join(mpiexec()), line))
                else:
                    assert page.name == "README.md" or line[:1] in "#", f"not run: {line}"
    return "\n".join(lines), missing


def quick_or_thorough(page):
    is_quick = page.name in ("README.md", "tutorial.md")
    return pytest.param(page, id=page.name, marks=() if is_quick else pytest.mark.thorough)


@pytest.mark.parametrize("page", [quick_or_thorough(page) for page in PAGES])
def test_examples_run(page, tmp_path):
    script, missing = script_of(page, tmp_path)
    (tmp_path / "page.py").write_text(script)
    call([sys.executable, "page.py"], tmp_path)
    if missing:
        pytest.skip(f"ran all but the examples that need {', '.join(sorted(missing))}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub("`[^`]*`", "", BLOCK.sub("", page.read_text()))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall("(?m)^#+ (.*)", BLOCK.sub("", target.read_text()))
            names = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in names, f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/(?:\w+/)?([\w-]+\.md)\)", PAGES[0].read_text()))
    assert listed == {page.name for page in PAGES[1:]}
