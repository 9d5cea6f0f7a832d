"""`reshard explain` on logs. xla_logs.py checks its advice by compiling."""

import gzip
import io
import json
import random
import sys
import tracemalloc

import pytest

from planner.cli import run
from planner.explain import log as reader
from tests.support.data import ROOT

SRC, DST = "{devices=[2,1,4]<=[4,2]T(1,0)}", "{devices=[1,8,1]<=[8]}"
OLD_END = "You probably want to enrich the sharding annotations to prevent this from happening.\n"


def newer(src=SRC, dst=DST, shape="f32[8,16,4]", operation="parameter(0)"):
    return (
        "W0101 spmd_partitioner.cc:656] [SPMD] Involuntary full rematerialization. The compiler "
        f"cannot go from sharding {src} to {dst} efficiently for HLO operation %copy = "
        f"{shape}{{0}} "
        f'{operation}, sharding={src}, metadata={{op_name="jit(f)/add"}}. As the last resort, SPMD '
        "will replicate the tensor and then partition it to obtain the target sharding.\n"
    )


def older(src=SRC, operation="", subject="compiler"):
    return (
        f"E0101 spmd_partitioner.cc:569] [spmd] Involuntary full rematerialization. The {subject} "
        f"was not able to go from sharding {src} to {DST} without doing a full rematerialization "
        f"of the tensor{operation}. {OLD_END}"
    )


@pytest.fixture
def explain(tmp_path, capsys):
    def call(log, *flags, form="json"):
        (tmp_path / "log").write_bytes(log.encode() if isinstance(log, str) else log)
        assert run(["explain", str(tmp_path / "log"), *flags, "--format", form]) == 0
        out = capsys.readouterr().out
        return json.loads(out)["warnings"] if form == "json" else out

    return call


@pytest.mark.parametrize(
    "log",
    [
        newer(),
        older(operation=" for HLO operation: %p = f32[8,16,4]{2,1,0} parameter(0)"),
        newer(src="{devices=[2,1,4]0,2,4,6,1,3,5,7}"),
        newer(src=SRC[:-1] + ' metadata={op_name="x" source_line=3}}'),
        newer().replace(" to ", "\r\n to ").replace("full ", "full\n"),
        json.dumps({"message": newer()}).replace("<", "\\u003c"),
        gzip.compress(newer().encode()),
        newer().encode("utf-16"),
        b"\xff\x00\x80" + newer().encode().rstrip(),
    ],
    ids=["newer", "older", "listed", "metadata", "wrapped", "json", "gzip", "utf-16", "binary"],
)
def test_wordings_and_encodings(explain, log):
    (found,) = explain(log, "--mesh", "x=4,y=2")
    assert (found["shape"], found["shape_from"]) == ([16, 16, 16], "local")
    assert found["replicating"] == {"traffic_bytes": 7 * 2048, "largest_shard_bytes": 8 * 2048}
    assert found["plan"]["traffic_bytes"] == 2048 * 7 // 8
    assert found["constraints"]["specs"] == ["P(None, 'y', 'x')"]


@pytest.mark.parametrize("subject", ["compiler", "compiled"])
def test_the_oldest_wording_has_no_shape(explain, subject):
    log = older(subject=subject)
    assert "only the ratios mean anything; pass --shape" in explain(log, form="text")
    (found,) = explain(log, "--shape", "32,16,16", "--dtype", "bf16")
    assert found["replicating"]["largest_shard_bytes"] == 32 * 16 * 16 * 2


def test_the_assumed_shape_is_stated_and_can_be_overridden(explain):
    assert "from the log's local shape [8, 16, 4]" in explain(newer(), form="text")
    assert "local shape" not in explain(newer(), "--printed-shape", "global", form="text")
    assert explain(newer(), "--mesh", "x=4,y=2")[0]["notes"] == []
    assert explain(newer(), "--printed-shape", "global")[0]["shape"] == [8, 16, 4]
    assert explain(newer(), "--shape", "64,8,8")[0]["shape"] == [64, 8, 8]


def test_a_group_of_devices_is_widened(explain):
    log = newer(
        "{devices=[1,2,1,2]<=[4]}", "{devices=[1,1,4,1]0,2,1,3}", "f32[1,12,4,2]", "copy(%reshape)"
    )
    assert "pass --mesh" in explain(log)[0]["no_constraints"]
    mesh = ["--mesh", "w=2,x=2,y=2,z=2"]
    assert explain(log, *mesh)[0]["shape"] == [96, 4, 4]
    ends = ["--src", "P(('x','z','y'), None, 'w')", "--dst", "P(('x','z'), ('w','y'))"]
    assert explain(log, *mesh, *ends)[0]["constraints"]["specs"] == ["P(('x', 'z'), 'w', 'y')"]


def test_where_no_chain_helps(explain):
    log = newer("{maximal device=0}", "{devices=[4,1]<=[4]}", "f32[257152,2048]")
    (found,) = explain(log)
    assert found["constraints"] is None and "source is on one device" in found["no_constraints"]
    assert found["plan"]["traffic_bytes"] < found["replicating"]["traffic_bytes"]


def test_padded_dims_only_swap_their_counts(explain):
    log = newer("{devices=[3,4,1]<=[12]}", "{devices=[1,1,12]<=[3,4]T(1,0)}", "f32[4,3,13]")
    (found,) = explain(log, "--mesh", "x=3,y=4")
    assert found["constraints"]["specs"][-1].count("None") == 2  # all 12 tiles on one dim


def test_one_bad_warning_does_not_hide_the_rest(explain):
    log = newer(shape="f32[96]") + newer()[:130] + "\n" + newer() + "noise\n" + newer()
    text = explain(log.replace("jit(f)", "\x1b[2J"), form="text")
    assert "Cannot explain it" in text and "warning 2: seen 2 times, first at line 3" in text
    assert text.endswith("1 more cut short or in an unknown wording, the first at line 2\n")
    assert "\x1b" not in text and "no 'Involuntary" in explain("", form="text")


def test_standard_input_and_bad_files(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(newer().encode())))
    assert run(["explain"]) == 0
    assert "1 warning, 1 distinct" in capsys.readouterr().out
    (tmp_path / "cut").write_bytes(gzip.compress(newer().encode())[:-20])
    for name in ("cut", "missing", "."):
        assert run(["explain", str(tmp_path / name)]) == 2


@pytest.mark.parametrize("piece", [1, 7, 16, 17, 300, 1000])
def test_warnings_across_pieces(monkeypatch, piece):
    monkeypatch.setattr(reader, "PIECE", piece)
    log = "\u00e9\n" * 9 + newer() * 2 + "x\n" * 40 + older() + newer()
    found = reader.scan(io.BufferedReader(io.BytesIO(log.encode())))
    assert [(seen.line, seen.count) for seen in found.warnings.values()] == [(10, 3), (52, 1)]


def test_memory_does_not_grow_with_the_log(tmp_path):
    with open(tmp_path / "log", "w") as file:
        file.writelines(newer(shape=f"f32[{n},16,4]") for n in range(reader.MAX_DISTINCT + 5))
        file.writelines("x" * 2**20 for _ in range(40))
        file.write(newer(shape="f32[0,16,4]"))
    tracemalloc.start()
    with open(tmp_path / "log", "rb") as file:
        found = reader.scan(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * 2**20
    assert found.past_limit == 5 and next(iter(found.warnings.values())).count == 2


def test_damaged_warnings_are_reported(explain):
    rng, log = random.Random(0), ""
    for _ in range(150):
        parts = [
            rng.choice([SRC, "{maximal device=1}", "{replicated}", "{unreduced}"]),
            DST,
            "f32[8,16,4]",
        ]
        which = rng.randrange(3)
        at = rng.randrange(len(parts[which]))
        parts[which] = parts[which][:at] + rng.choice(["", *"01239,"]) + parts[which][at + 1 :]
        log += newer(*parts)
    for flags in ([], ["--mesh", "x=4,y=4", "--shape", "5,0,7"]):
        errors = [found["error"] for found in explain(log, *flags)]
        assert None in errors and any(errors)


def test_the_json_keeps_its_format(explain):
    sample = json.loads((ROOT / "tests/data/formats/explain-1.json").read_text())["warnings"][0]
    (found,) = explain(newer(), "--mesh", "x=4,y=2")
    barrier, found["constraints"]["code"] = found["constraints"]["code"].split("\n", 1)
    assert barrier == "x = jax.lax.optimization_barrier(x)"
    kept = sample.keys() - {"plan", "notes"}
    assert {key: found[key] for key in kept} == {key: sample[key] for key in kept}


def test_a_log_from_jax(explain):
    """The warnings are jax 0.10.2's own, kept by `python -m tests.paste.xla_logs --save`."""
    found = explain((ROOT / "tests/data/jax_warnings.txt").read_bytes())
    assert [warning["error"] for warning in found] == [None] * 6
    assert [warning["shape"] for warning in found[:2]] == [[16, 16, 16], [2048, 2048]]
    assert found[0]["operations"] == ["x"]


def test_a_flag_that_answers_one_warning_leaves_the_others_alone(explain):
    def log(*types):
        return "".join(older(operation=f" for HLO operation: %p = {t} add()") for t in types)

    padded, other = explain(log("f32[8,16,4]", "f32[32,64,8]"), "--shape", "15,16,16")
    assert (padded["shape"], other["shape"]) == ([15, 16, 16], [64, 64, 32])
    assert explain(log("f32[8,16,4]"), "--shape", "32,32,32")[0]["shape"] == [32, 32, 32]
    odd, known = explain(log("s4[8,16,4]", "f32[8,16,4]"), "--dtype", "int8")
    sizes = [found["replicating"]["largest_shard_bytes"] for found in (odd, known)]
    assert sizes == [16**3, 4 * 16**3]
