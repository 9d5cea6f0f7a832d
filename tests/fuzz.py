"""Fuzz a parser with atheris: python -m tests.fuzz TARGET [-max_total_time=60].

Only PlacementError and PlanError may come out. Each input is one of the target's samples, either
edited as bytes or, if it is JSON or TOML, with some of its values replaced.
"""

import contextlib
import copy
import io
import json
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["placements", "planner"]):
    import planner.checkpoint.offline
    import planner.cli.commands.explain
    import planner.plan_json
    from placements import PlacementError, parse_layout, parse_mesh
    from planner import Plan, PlanError, Topology
    from planner.checkpoint import read_shapes, verify
    from planner.model import Rules

from tests.support import data

FORMATS = data.ROOT / "tests/data/formats"
FOLDER = Path(tempfile.mkdtemp(prefix="reshard-fuzz-"))
PRINTED = [case["text"] for case in data.load("printed_forms")["cases"]]
ODD = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**31,
    2**64,
    1.5,
    float("nan"),
    "",
    "x",
    "../x",
    "\0",
    "\ud800",
    [],
    {},
]
ODD += [[[]], [0], [-1], ["x"], {"x": 1}, "S(0)", "P", "x=2", "float16"]
WORDS = [
    *"()[]{},;:=@-/'\"\\<>",
    "None",
    "99999999999",
    "0",
    "-1",
    "\u00b2",
    "\u0663",
    "\n",
    "T(",
    "P(",
]


def saved(content, name="input"):
    (FOLDER / name).write_bytes(content)
    return FOLDER / name


def layout(content):
    text = content.decode(errors="replace")
    for options in ({"mesh": "x=2,y=2", "shape": (8, 6)}, {"shape": (12, 6)}, {}):
        with contextlib.suppress(PlacementError):
            found = parse_layout(text, **options)
            again = parse_layout(
                str(found), mesh=str(found.mesh), shape=found.shape, dtype=found.dtype
            )
            assert again == found


def mesh(content):
    found = parse_mesh(content.decode(errors="replace"))
    assert parse_mesh(str(found)) == found


def rules(content):
    loaded = Rules.load(saved(content))
    for name in ("model.layers.1.self_attn.q_proj.weight", "h.0.attn.c_attn.weight", "x"):
        with contextlib.suppress(PlacementError, PlanError):
            loaded.layout(name, (24, 24), "float32")


def manifest(content):
    if not (FOLDER / "checkpoint").exists():
        shutil.copytree(FORMATS / "checkpoint-v1", FOLDER / "checkpoint")
    verify(saved(content, "checkpoint/manifest.json").parent)


def header(content):
    read_shapes(saved(len(content).to_bytes(8, "little") + content + bytes(64), "x.safetensors"))


def log(content):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        assert planner.cli.run(["explain", str(saved(content))]) in (0, 1, 2)


def files(*patterns):
    return [path.read_text() for pattern in patterns for path in sorted(data.ROOT.glob(pattern))]


OWN = ["S(0,order=1),_S(0,2); split=padded", "[x, None]; partial=y:max; sizes=0:3/5", "S0 R"]
HEADER = '{"a":{"dtype":"F32","shape":[2,4],"data_offsets":[0,32]},"__metadata__":{"k":"v"},'
HEADER += '"b":{"dtype":"BF16","shape":[16],"data_offsets":[32,64]}}'
WARNINGS = [line for text in files("tests/data/jax_warnings.txt") for line in text.splitlines()]
TARGETS = {
    "layout": (layout, OWN * 20 + PRINTED),
    "mesh": (
        mesh,
        ["x=2,y=2@3,1,0-0,2", '"a b"=2', "2x4@1-8"] * 9 + [t for t in PRINTED if "esh" in t],
    ),
    "plan": (Plan.from_json, files("tests/data/formats/plan-*")),
    "topology": (
        lambda content: Topology.load(saved(content)),
        files("tests/data/formats/topology-*"),
    ),
    "rules": (rules, files("tests/data/formats/rules-*", "planner/model/shipped/*.toml")),
    "manifest": (manifest, files("tests/data/formats/checkpoint-*/manifest.json")),
    "header": (header, [HEADER]),
    "log": (log, [line for line in WARNINGS if "rematerialization" in line]),
}


def edited(text, source):
    for _ in range(source.ConsumeIntInRange(1, 3)):
        at, cut = source.ConsumeIntInRange(0, len(text)), source.ConsumeIntInRange(0, 6)
        new = (
            source.PickValueInList(WORDS)
            if source.ConsumeBool()
            else source.ConsumeUnicodeNoSurrogates(3)
        )
        text = text[:at] + new * source.ConsumeIntInRange(0, 1) + text[at + cut :]
    return text


def replaced(value, source):
    """Walk down to some value, and remove it or put another in its place."""
    if isinstance(value, dict | list) and value and source.ConsumeIntInRange(0, 7):
        key = source.PickValueInList(
            list(value) if isinstance(value, dict) else list(range(len(value)))
        )
        if source.ConsumeIntInRange(0, 15):
            value[key] = replaced(value[key], source)
        else:
            del value[key]
        return value
    if isinstance(value, str) and source.ConsumeBool():
        return edited(value, source)
    return copy.deepcopy(source.PickValueInList(ODD))


def main(name, *options):
    parse, samples = TARGETS[name]
    assert samples

    def attempt(raw):
        source = atheris.FuzzedDataProvider(raw)
        text = source.PickValueInList(samples)
        if name in ("layout", "mesh", "log") or not source.ConsumeIntInRange(0, 3):
            text = edited(text, source)
        else:
            value = json.loads(text) if text.startswith("{") else tomllib.loads(text)
            for _ in range(source.ConsumeIntInRange(1, 2)):
                value = replaced(value, source)
            text = json.dumps(value)
        try:
            with contextlib.suppress(PlacementError, PlanError):
                parse(text.encode())
        except Exception:
            print(f"the input was {text!r}", file=sys.stderr)
            raise

    defaults = ["-max_len=96", "-len_control=0", "-timeout=20", f"-artifact_prefix={FOLDER}/"]
    atheris.Setup([sys.argv[0], *defaults, *options], attempt)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
