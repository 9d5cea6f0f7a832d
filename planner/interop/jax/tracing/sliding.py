"""Add the ops that move elements along a dim that may be cut, so that ranks swap only halos."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from placements.regions import Shape
from planner.graph.description import Value
from planner.graph.strategies import Strategy
from planner.interop.jax.collectives import Rank
from planner.interop.jax.halos import patchwork
from planner.interop.jax.halos.assembly import Walk
from planner.interop.jax.halos.patchwork import Patch, Patchwork, Traced
from planner.interop.jax.rules import table, windows
from planner.interop.jax.rules.calls import Call, Shards, is_a
from planner.interop.jax.tracing.builder import Builder, holding, is_plain
from planner.interop.jax.tracing.frames import Survey, frame_of

# For one result: the operands that lie in it, lowest first, and the index at which each begins.
Placing = list[tuple[int, Sequence[int]]]


def _placings(call: Call) -> list[Placing] | None:
    """Describe a primitive that only lays its operands into its results, or return None."""
    params, shape = call.params, call.shapes[0]
    origin = [0] * len(shape)

    def along(dim: int, lengths: Sequence[int], sign: int) -> list[list[int]]:
        starts = [0, *itertools.accumulate(lengths[:-1])]
        return [[*origin[:dim], sign * int(start), *origin[dim + 1 :]] for start in starts]

    match call.primitive.name:
        case "slice" if set(params["strides"] or ()) <= {1}:
            return [[(0, [-start for start in params["start_indices"]])]]
        case "pad" if not any(gaps for *_, gaps in params["padding_config"]):
            return [[(1, origin), (0, [before for before, *_ in params["padding_config"]])]]
        case "concatenate":
            dim = params["dimension"]
            return [list(enumerate(along(dim, [own[dim] for own in call.shapes], 1)))]
        case "split":
            return [[(0, starts)] for starts in along(params["axis"], params["sizes"], -1)]
        case "dynamic_slice" if starts := _known_starts(call, call.result_shapes[0]):
            return [[(0, [-start for start in starts])]]
        case "dynamic_update_slice" if starts := _known_starts(call, call.shapes[1]):
            return [[(0, origin), (1, starts)]]
    return None


def _known_starts(call: Call, block: Shape) -> list[int] | None:
    whole = call.shapes[0]
    known = [own[0] for own in call.constants[len(call.constants) - len(whole) :] if own]
    if len(known) < len(whole):
        return None
    return [min(max(start, 0), n - own) for start, n, own in zip(known, whole, block)]


def slid_dims(call: Call) -> Iterator[tuple[int, int, int, int]]:
    """Yield the pairs of dims between which a call moves elements.

    Each dim is the number of a tensor, among the operands and then the results, and its own number.
    """
    shapes = call.shapes + call.result_shapes
    if not call.shapes or is_a(call.dtypes[0], "extended") or not all(map(math.prod, shapes)):
        return
    if placings := _placings(call):
        for result, placing in enumerate(placings, len(call.shapes)):
            for operand, starts in placing:
                for dim, (length, start) in enumerate(zip(shapes[operand], starts)):
                    if start or length != shapes[result][dim]:
                        yield operand, dim, result, dim
    elif window := windows.WINDOWS.get(call.primitive.name):
        for slide in window.slides(call):
            last_operand, result = len(call.shapes) - 1, len(call.shapes)
            yield 0, slide.dim, last_operand if slide.by_kernel else result, slide.driver


def add(
    builder: Builder,
    survey: Survey,
    eqn: Any,
    call: Call,
    operands: Sequence[Traced],
    ranks: Sequence[Shape],
) -> list[Traced]:
    """Return the results of a call that has `slid_dims`. `ranks` is for each tensor's dims."""
    if not (placings := _placings(call)):
        return [_add_window(builder, eqn, call, operands, ranks)]
    results: list[Traced] = []
    for placing, shape, own in zip(placings, call.result_shapes, ranks[len(operands) :]):
        patches = []
        for at, starts in placing:
            if operands[at].shape:
                patches += patchwork.moved(builder.patches_of(operands[at]), starts, shape)
            else:
                patches.append(Patch(builder.stored(operands[at]), tuple(map(range, shape)), ()))
        frame = tuple(map(survey.frame, shape, own))
        results.append(Patchwork(shape, patchwork.visible(patches), frame, own, eqn))
    return results


def _add_window(
    builder: Builder,
    eqn: Any,
    call: Call,
    operands: Sequence[Traced],
    ranks: Sequence[Shape],
) -> Traced:
    """Add an op that slides a window. Each rank runs it on its own part, with that part's halos."""
    window, first = windows.WINDOWS[call.primitive.name], operands[0]
    slides = {slide.dim: slide for slide in window.slides(call)}
    patches = patchwork.joined(builder.patches_of(first))
    others = [(dim, length) for dim, length in enumerate(first.shape) if dim not in slides]
    if not all(is_plain(patches, dim, length, length) for dim, length in others):
        assert isinstance(first, Patchwork)
        kept = [own if dim in slides else first.shape[dim] for dim, own in enumerate(first.frame)]
        patches = [patchwork.framed(builder.fit(first, tuple(kept)), first.shape)]
    walks, result = [], list(call.result_shapes[0])
    for dim, slide in slides.items():
        count = ranks[0][dim]
        # With a dilation, each rank's first window must begin at the same place between elements.
        unit = count * slide.dilation // math.gcd(slide.stride, slide.dilation)
        if slide.by_kernel:  # no frame: zeros in its spare rows could meet an inf, and give NaN
            length = frame = call.shapes[-1][slide.driver]
        else:
            length = result[slide.driver]
            frame = frame_of(length, unit)
        if frame % unit or count == 1:
            frame, count = length, 1
        if count > 1 or not is_plain(patches, dim, first.shape[dim], first.shape[dim]):
            walks.append(Walk(slide, length, frame, count))
            if not slide.by_kernel:
                result[slide.driver] = frame
    assembly, sources = builder.assembly(patches, walks)
    rest: list[Value] = [builder.fit(traced, traced.shape) for traced in operands[1:]]
    op = table.factors_of(call, eqn.outvars[0].aval.dtype)
    assert op is not None
    framed = call._replace(result_shapes=(tuple(result),))
    # Every source is cut alike in the dims that are not walked, unless it is a scalar.
    slot = max(range(len(sources)), key=lambda at: len(sources[at].shape))

    def compute(arrays: Sequence[Any], way: Strategy, rank: Rank) -> list[Any]:
        shards = Shards(framed, arrays[len(sources) :], way, rank)
        shape = arrays[slot].shape or first.shape
        part = assembly.part(arrays, way, rank, shape, window.fill(shards))
        paddings = {walk.slide.dim: assembly.padding(walk, way) for walk in walks}
        return [window.run(shards._replace(arrays=[part, *shards.arrays]), paddings)]

    (made,) = builder.apply(eqn, assembly.factors(op), sources + rest, compute, sends=assembly)
    return holding(made, call.result_shapes[0], ranks[-1], eqn)
