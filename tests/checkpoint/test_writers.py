"""Every writer's files can be written one at a time, in any order, and come out the same."""

import pytest

from planner.checkpoint import convert
from planner.checkpoint.output import writers
from tests.checkpoint import stores
from tests.support.engines import engine_folder


def one_file_at_a_time(monkeypatch, kind):
    write = kind.write

    def singly(self, names, sink):
        each = [write(self, [name], sink) for name in reversed(list(names))]
        return {name: receipt for receipts in each for name, receipt in receipts.items()}

    monkeypatch.setattr(kind, "write", singly)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (writers.WholeWriter, {"hf": True, "max_shard_size": 4000}),
        (writers.ShardWriter, {"to": "llama-tp:tp=4"}),
        (writers.FormsWriter, {"to": "vllm:tp=4"}),
    ],
)
def test_files_do_not_depend_on_how_they_are_dealt(tmp_path, monkeypatch, kind, options):
    model = engine_folder("vllm-llama-tp4-kv2") / "hf"
    assert convert(model, tmp_path / "together", **options).files > 2
    one_file_at_a_time(monkeypatch, kind)
    convert(model, tmp_path / "singly", **options)
    assert stores.snapshot(tmp_path / "singly") == stores.snapshot(tmp_path / "together")
