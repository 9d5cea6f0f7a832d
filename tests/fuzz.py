"""Fuzz a parser with atheris: python -m tests.fuzz TARGET [-max_total_time=60].

`python -m tests.fuzz` lists the targets.

Only PlacementError and PlanError may come out. Each input is one of the target's samples, either
edited as bytes or, if it is JSON or TOML, with some of its values replaced. For a trainer's
checkpoint, one of its files is edited, mostly opcode by opcode inside its pickle.
"""

import contextlib
import copy
import io
import json
import math
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["placements", "planner"]):
    import planner.checkpoint.conversion
    import planner.checkpoint.formats
    import planner.cli.commands.explain
    import planner.cli.commands.model
    import planner.cost.cluster.levels
    import planner.plan.json_format
    from placements import PlacementError, parse_layout, parse_mesh
    from placements.dtypes import as_dtype
    from placements.text.frameworks import describe_printed  # it loads late
    from placements.text.meshes import parse_shape
    from planner import Plan, PlanError, Topology
    from planner.checkpoint import read_shapes, verify
    from planner.cli.commands.pipeline import _costs, _numbers
    from planner.cli.commands.show import _dims, _indices
    from planner.cli.options import parse_topology, read_pair
    from planner.model import Rules
    from planner.model.stored.both_ways import read_stored, stored_model
    from planner.ops.equation import read_equation
    from planner.units import parse_bytes

    for entry in planner.checkpoint.formats.FORMATS:
        entry.reader()

from tests.checkpoint.mutations import Mutator
from tests.paste.test_messages import REFUSED, WITH_MESH, WITHOUT_MESH
from tests.support import data
from tests.support.clusters import PAIRS, nccl_output, switched

FORMATS = data.ROOT / "tests/data/formats"
FOLDER = Path(tempfile.mkdtemp(prefix="reshard-fuzz-"))
PRINTED = [case["text"] for case in data.load("printed_forms")["cases"]]
MESSAGES = [case[0] for case in WITHOUT_MESH + WITH_MESH + REFUSED]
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
    "Spec(",
    " on ",
    "->",
    "max",
    "数据",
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


def pair(content):
    flags = dict.fromkeys(["mesh", "dst_mesh", "dst", "dtype"])
    read_pair(flags | {"src": content.decode(), "shape": (8, 6)})


def flag(content):
    """The short values of flags: shapes, sizes, dtypes, presets, costs and indices."""
    readers = parse_shape, parse_bytes, as_dtype, parse_topology, _costs, _numbers, _dims, _indices
    for read in readers:
        with contextlib.suppress(PlacementError, PlanError, OSError), contextlib.chdir(FOLDER):
            read(content.decode().replace("/", "").replace("\0", ""))  # no file outside FOLDER


def equation(content):
    for shapes in ([(4, 4)], [(4, 4), (4, 4)], [(2, 4, 4), (4, 4)]):
        with contextlib.suppress(PlanError):
            read_equation(content.decode(), shapes)


def rules(content):
    use(Rules.load(saved(content)))


def sizes(content):
    use(Rules.load(f"llama-tp:{content.decode()}", config=json.loads(CONFIG)))


def config(content):
    use(Rules.load("llama-tp:pp=2,tp=2", config=saved(content, "config.json")))


def use(loaded):
    for name in ("model.layers.1.self_attn.q_proj.weight", "h.0.attn.c_attn.weight", "x"):
        with contextlib.suppress(PlacementError, PlanError):
            loaded.layout(name, (24, 24), "float32")
    with contextlib.suppress(PlacementError, PlanError):
        store_and_read(loaded)


def store_and_read(loaded):
    """Fill each rank's arrays from a small model, and recognise them again."""
    if loaded.mesh.size > 16:
        return
    names = [f"self_attn.{x}_proj" for x in "qkv"]
    names += [f"mlp.experts.{e}.{x}_proj" for e in (0, 1) for x in ("gate", "up")]
    names = [f"model.layers.{n}.{name}.weight" for n in (0, 1) for name in names]
    specs = dict.fromkeys(["model.embed_tokens.weight", *names], ((24, 24), np.dtype("float32")))
    model = stored_model(specs, loaded)
    for rank in model.ranks:
        for array in model.arrays(rank).values():
            if math.prod(array.shape) < 10**6:
                array.made_from(dict.fromkeys(specs, np.ones((24, 24))))
    read_stored({rank: model.array_specs(rank) for rank in model.ranks}, loaded)


def manifest(content):
    if not (FOLDER / "checkpoint").exists():
        shutil.copytree(FORMATS / "checkpoint-v1", FOLDER / "checkpoint")
    verify(saved(content, "checkpoint/manifest.json").parent)


def header(content):
    read_shapes(saved(len(content).to_bytes(8, "little") + content + bytes(64), "x.safetensors"))


def index(content):
    (FOLDER / "indexed").mkdir(exist_ok=True)
    saved(len(HEADER).to_bytes(8, "little") + HEADER.encode() + bytes(64), "indexed/a.safetensors")
    read_shapes(saved(content, "indexed/model.safetensors.index.json").parent)


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        assert planner.cli.run(list(map(str, arguments))) in (0, 1, 2)


def model(content):
    ends = "--src", "llama-fsdp:dp=2", "--dst", "llama-fsdp:dp=3"
    command("model", saved(content, "model.json"), *ends)


def log(content):
    command("explain", saved(content))
    command("explain", saved(content), "--mesh", "x=4,y=2", "--shape", "15,16,16", "--dtype", "i8")


def files(*patterns):
    return [path.read_text() for pattern in patterns for path in sorted(data.ROOT.glob(pattern))]


OWN = ["S(0,order=1),_S(0,2); split=padded", "[x, None]; partial=y:max; sizes=0:3/5", "S0 R"]
HEADER = '{"a":{"dtype":"F32","shape":[2,4],"data_offsets":[0,32]},"__metadata__":{"k":"v"},'
HEADER += '"b":{"dtype":"BF16","shape":[16],"data_offsets":[32,64]}}'
WARNINGS = [line for text in files("tests/data/jax_warnings.txt") for line in text.splitlines()]
OWN += ['[(y, x), None]; partial="数据":max', "P(('x', 'y'), None)"]
CONFIG = json.dumps(
    {
        "model_type": "llama",
        "hidden_size": 24,
        "intermediate_size": 48,
        "vocab_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
    }
)
FLAGS = ["4096x4096", "torch.Size([8, 6])", "1.5GiB", "torch.bfloat16", "f8e4m3fn", "h100:4", "0,1"]
FLAGS += ["1,2.5,3", "2,1*30,4", "2=1,0=3"]
INDEX = '{"metadata":{"total_size":64},"weight_map":{"a":"a.safetensors","b":"a.safetensors"}}'
MODEL = '{"model.norm.weight":{"shape":[8],"dtype":"bf16"},"lm_head.weight":[[6,8],"f32"]}'
ONE_LINE = (
    "layout",
    "mesh",
    "pair",
    "flag",
    "equation",
    "sizes",
    "log",
    "cluster",
)  # the rest are documents
TARGETS = {
    "layout": (layout, OWN * 12 + PRINTED + MESSAGES * 3),
    "pair": (pair, [f"{a[0]} -> {b[0]}" for a in WITH_MESH for b in WITHOUT_MESH + WITH_MESH]),
    "flag": (flag, FLAGS),
    "equation": (equation, ["ij,jk->ik", "...ij,jk", "bij,jk->bik", "ii->i", "ij->"]),
    "sizes": (sizes, ["pp=2,tp=2", "tp=4@8-11,heads=4", "tp=2,layers=2,kv_heads=1"]),
    "config": (config, [CONFIG, f'{{"text_config":{CONFIG}}}']),
    "index": (index, [INDEX]),
    "model": (model, [MODEL]),
    "mesh": (
        mesh,
        ["x=2,y=2@3,1,0-0,2", '"a b"=2', "2x4@1-8", "数据=2"] * 9
        + [t for t in PRINTED + MESSAGES if "esh" in t],
    ),
    "plan": (Plan.from_json, files("tests/data/formats/plan-*")),
    "topology": (
        lambda content: Topology.load(saved(content)),
        files("tests/data/formats/topology-*"),
    ),
    "cluster": (
        lambda content: Topology.load(saved(content)),
        [PAIRS, switched("NV12"), PAIRS + nccl_output("alltoall", 1, named=False)],
    ),
    "rules": (rules, files("tests/data/formats/rules-*", "planner/model/shipped/*.toml")),
    "manifest": (manifest, files("tests/data/formats/checkpoint-*/manifest.json")),
    "header": (header, [HEADER]),
    "log": (log, [line for line in WARNINGS if "rematerialization" in line]),
}
# The recorded checkpoints that each of these targets damages.
TRAINERS = {
    "torch-save": ["bin_tied", "verl_fsdp2", "verl_fsdp2_tp_odd"],
    "distributed": ["dcp_bf16", "dcp_optimizer", "megatron_torch_dist", "hf_fsdp2_tp"],
    "deepspeed": ["deepspeed_zero2", "deepspeed_zero3"],
    "paddle": ["paddle_dist", "paddle_pdparams"],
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


def trainer_attempts(cases):
    mutator = Mutator(cases, FOLDER)

    def attempt(raw):
        source = atheris.FuzzedDataProvider(raw)
        with mutator.damaged(source) as folder, contextlib.suppress(PlacementError, PlanError):
            verify(folder)

    return attempt


def text_attempts(name):
    parse, samples = TARGETS[name]
    assert samples

    def attempt(raw):
        source = atheris.FuzzedDataProvider(raw)
        text = source.PickValueInList(samples)
        if name in ONE_LINE or not source.ConsumeIntInRange(0, 3):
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

    return attempt


def main(name, *options):
    attempt = trainer_attempts(TRAINERS[name]) if name in TRAINERS else text_attempts(name)
    defaults = ["-max_len=96", "-len_control=0", "-timeout=20", f"-artifact_prefix={FOLDER}/"]
    atheris.Setup([sys.argv[0], *defaults, *options], attempt)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else print(*TARGETS, *TRAINERS)
