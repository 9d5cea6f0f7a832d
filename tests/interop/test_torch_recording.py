"""The recorder of DTensor's redistributions, on a fake group, against bytes worked out by hand."""

import inspect

import pytest

from planner.interop.torch import record_redistributions
from tests.interop.test_torch import playing, theirs, torch

parallel = pytest.importorskip("torch.distributed.tensor.parallel")
Shard, Replicate, Partial = theirs.Shard, theirs.Replicate, theirs.Partial
KIB = 1024


def next_line():
    return f"test_torch_recording.py:{inspect.currentframe().f_back.f_lineno + 1}"


def spread(mesh, placements, *local_shape):
    local = torch.ones(local_shape, requires_grad=True)
    return theirs.DTensor.from_local(local, mesh, placements)


def rows_of(recording):
    return {(row.site.rpartition("/")[2], row.backward): row[3:] for row in recording.rows}


def test_explicit_implicit_and_backward_redistributions_get_their_lines(capsys):
    with playing(0, 8):
        mesh = theirs.init_device_mesh("cpu", (2, 4))
        x = spread(mesh, [Partial(), Partial()], 64, 64)  # 16 KiB
        y = spread(mesh, [Replicate(), Shard(0)], 16, 64)
        with record_redistributions() as recording:
            for _ in range(2):
                summed = next_line()
                x.redistribute(mesh, [Replicate(), Replicate()])
            turned = next_line()
            z = y.redistribute(mesh, [Replicate(), Shard(1)])
            z.to_local().sum().backward()
            implicit = next_line()
            y.detach().softmax(0)
        x.redistribute(mesh, [Replicate(), Replicate()])  # after the block, so not counted
        assert not torch.is_anomaly_enabled()
    assert rows_of(recording) == {
        # One all-reduce on each axis, 16 + 24 KiB, where one over all 8 ranks moves 28 KiB.
        (summed, False): (2, 80 * KIB, 56 * KIB),
        (turned, False): (1, 3 * KIB, 3 * KIB),
        (turned, True): (1, 3 * KIB, 3 * KIB),
        (implicit, False): (1, 12 * KIB, 12 * KIB),
    }
    assert (recording.moved_bytes, recording.planned_bytes) == (98 * KIB, 74 * KIB)
    assert capsys.readouterr().out == f"{recording}\n"
    assert "float32[64, 64] P(sum),P(sum) -> R,R" in str(recording).splitlines()[1]


def test_a_tensor_parallel_model_with_a_placement_that_has_no_layout(capsys):
    with playing(0, 4):
        model = torch.nn.Sequential(torch.nn.Embedding(32, 16), torch.nn.Linear(16, 64))
        styles = {
            "0": parallel.RowwiseParallel(input_layouts=Replicate()),
            "1": parallel.ColwiseParallel(output_layouts=Replicate()),
        }
        parallel.parallelize_module(model, theirs.init_device_mesh("cpu", (4,)), styles)
        with record_redistributions(quiet=True) as recording:
            line = next_line()
            out = model(torch.zeros(8, dtype=torch.int64))
            out.sum().backward()
    assert all(row.site.endswith(line) for row in recording.rows)
    found = sorted((row.backward, row.moved_bytes, row.planned_bytes) for row in recording.rows)
    assert found == [(False, 768, None), (False, 1536, 1536), (True, 768, 768)]
    assert "no plan" in str(recording) and not capsys.readouterr().out


def test_an_error_in_the_block_leaves_torch_as_it_was():
    before = theirs._dispatch.redistribute_local_tensor
    with playing(0, 2), pytest.raises(KeyError), record_redistributions():
        raise KeyError
    assert theirs._dispatch.redistribute_local_tensor is before and not torch.is_anomaly_enabled()
