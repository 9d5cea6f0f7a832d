"""A loader's trace, against the same loader on real values."""

import pytest

from planner.model.tracing import Trace, Untraceable

torch = pytest.importorskip("torch")

COPIES = {
    "rows": lambda to, it: to[2:].copy_(it[:4]),
    "transposed": lambda to, it: to[:4, :6].copy_(it[:, 4:].t()),
    "every other": lambda to, it: to[:, :4].copy_(it[:, 1::2].contiguous()),
    "heads": lambda to, it: to.copy_(it.view(1, 3, 2, 8).transpose(1, 2).reshape(6, 8)),
    "joined": lambda to, it: to.copy_(torch.cat(it.chunk(2, 1)[::-1], 1).double()),
    "twice": lambda to, it: (to[:2].copy_(it[4:]), to[3:5].copy_(it[4:])),
}
COMPUTATIONS = {
    "exp": lambda to, it: to.copy_(it.exp()),
    "rounded": lambda to, it: to.copy_(it.half().float()),
    "in place": lambda to, it: to.copy_(it).neg_(),
    "bits": lambda to, it: to.copy_(it.view(torch.int32)),
    "picked": lambda to, it: to[:2].copy_(it[torch.tensor([3, 1])]),
}


def traced(loader):
    trace = Trace()
    given, filled = trace.tensor((6, 8)), trace.array("to", (6, 8))
    with trace.recording():
        loader(filled, given)
    return trace, given


@pytest.mark.parametrize("loader", COPIES.values(), ids=COPIES)
def test_the_pieces_do_what_the_loader_does(loader):
    values, right, found = torch.arange(1.0, 49).view(6, 8), torch.zeros(6, 8), torch.zeros(6, 8)
    loader(right, values)
    trace, given = traced(loader)
    for _, piece in trace.copied_to("it", given):
        offset, strides = piece.strided(found.stride())
        part = values[tuple(slice(*run) for run in piece.box)]
        found.as_strided(piece.shape, strides, offset).copy_(part)
    assert torch.equal(found, right)


@pytest.mark.parametrize("loader", COMPUTATIONS.values(), ids=COMPUTATIONS)
def test_a_computation_has_no_pieces(loader):
    trace, given = traced(loader)
    with pytest.raises(Untraceable):
        trace.copied_to("it", given)
    assert trace.affected_by(given) == {"to"}
