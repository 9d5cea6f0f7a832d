"""An op whose first operand is a patchwork: each rank puts together just the part that it reads.

With no op at all, that makes the patchwork itself. With a convolution, the ranks' parts overlap.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from placements.regions import Shape
from planner.extras import load
from planner.graph.cuts import Axes, ranks_along
from planner.graph.strategies import Send, Strategy
from planner.interop.jax.collectives import Rank
from planner.interop.jax.halos import exchange
from planner.interop.jax.halos.blocks import Edge, painted
from planner.interop.jax.halos.exchange import Windows
from planner.interop.jax.halos.patchwork import Box, covers, margin, overlap, shifted
from planner.ops.factors import Dim, Factor, Linear, OpFactors

# A dim that is not cut is cropped before halos are sent if less than this share of it is kept.
# Otherwise it is cropped afterwards, so that XLA can merge the halos of a stencil's many slices.
CROP_FIRST_BELOW = 0.8


class Slide(NamedTuple):
    """How a window slides along dim `dim` of an op's first operand.

    It moves by `stride` for each index of dim `driver`, which is a dim of the result, or with
    `by_kernel` of the last operand. Positions count with `dilation - 1` gaps between elements.
    """

    dim: int
    driver: int
    stride: int = 1
    width: int = 1
    before: int = 0  # the padding in front of the first element
    dilation: int = 1
    by_kernel: bool = False


class Walk(NamedTuple):
    """A Slide whose driver has a true `length`, lies in a `frame`, and may be cut `ranks` ways."""

    slide: Slide
    length: int
    frame: int
    ranks: int

    def _read_by(self, indices: range) -> range:
        """Return the elements under the windows of some of the driver's true indices."""
        _, _, stride, width, before, dilation, _ = self.slide
        first, last = indices.start * stride - before, (indices.stop - 1) * stride - before
        return range(-(-first // dilation), (last + width - 1) // dilation + 1)

    def _share(self, rank: int, ranks: int) -> range:
        block = self.frame // ranks
        return shifted(range(block), rank * block - margin(self.length, self.frame))

    def windows(self, ranks: int, box: range, offset: int) -> Windows:
        """Return what each of some ranks reads of a patch, by the indices of its source."""
        shares = [overlap(self._share(rank, ranks), range(self.length)) for rank in range(ranks)]
        needed = [overlap(self._read_by(own), box) if own else range(0) for own in shares]
        read = self._read_by(self._share(0, ranks))
        advance = self.frame // ranks * self.slide.stride // self.slide.dilation
        in_source = tuple(shifted(own, offset) for own in needed)
        return Windows(read.start + offset, advance, max(len(read), 1), in_source)

    def padding(self, ranks: int) -> tuple[int, int]:
        """Return the gaps at the ends of a rank's part, which only a dilation leaves."""
        _, _, stride, width, before, dilation, _ = self.slide
        share = self._share(0, ranks)
        read = self._read_by(share)
        low = read.start * dilation - (share.start * stride - before)
        filled = (max(len(read), 1) - 1) * dilation + 1
        return low, (len(share) - 1) * stride + width - low - filled

    def all_read(self, with_frame: bool) -> range:
        """Return the elements that are read for the driver's true indices, or for all its frame."""
        return self._read_by(self._share(0, 1) if with_frame else range(self.length))


class Layer(NamedTuple):
    """A Patch, whose source is one of the op's operands."""

    slot: int
    box: Box
    offsets: tuple[int, ...]


@dataclass(frozen=True)
class Assembly:
    """The op's first operand is replaced by the `sources`, each given as a shape and a dtype."""

    sources: tuple[tuple[Shape, np.dtype[Any]], ...]
    layers: tuple[Layer, ...]
    walks: tuple[Walk, ...]
    sizes: tuple[int, ...]  # of the mesh

    def factors(self, op: OpFactors) -> OpFactors:
        """Describe the op on the sources, given it on the patchwork with the walked dims whole.

        A walked dim of 64 that 8 ranks may cut becomes a factor of 8, and a whole one for the
        rest. The driver and the sources share the first, so they are cut by the same axes.
        """
        factors = list(op.factors)
        rest = [list(dims) for dims in op.operands[1:]]
        results = [list(dims) for dims in op.results]
        sources = [list(op.operands[0]) if shape else [] for shape, _ in self.sources]

        def new(factor: Factor) -> Dim:
            factors.append(factor)
            return (len(factors) - 1,)

        for slide, _, frame, ranks in self.walks:
            shared = new(Factor(ranks, "sum" if slide.by_kernel else None)) if ranks > 1 else ()
            driver = rest[-1] if slide.by_kernel else results[0]
            driver[slide.driver] = shared + new(Factor(frame // ranks, whole=True))
            for dims, (shape, _) in zip(sources, self.sources):
                # A source that fits in one rank's part stays whole, and is often so already.
                if shape and (shape[slide.dim] % ranks or shape[slide.dim] * ranks <= frame):
                    dims[slide.dim] = new(Factor(shape[slide.dim], whole=True))
                elif shape:
                    dims[slide.dim] = shared + new(Factor(shape[slide.dim] // ranks, whole=True))
        count = len(sources)
        slots = [range(count), *[[count + at] for at in range(len(rest))]]
        linear = [
            Linear(tuple(slot for at in group.operands for slot in slots[at]), group.ops)
            for group in op.linear
        ]
        return dataclasses.replace(
            op,
            factors=tuple(factors),
            operands=tuple(map(tuple, sources + rest)),
            results=tuple(map(tuple, results)),
            linear=tuple(linear),
        )

    def axes(self, walk: Walk, way: Strategy) -> Axes:
        """Return the axes that cut a walk's driver."""
        driver = way.operands[-1] if walk.slide.by_kernel else way.results[0]
        return driver.dims[walk.slide.driver]

    def padding(self, walk: Walk, way: Strategy) -> tuple[int, int]:
        """Return what the op must still pad a rank's part by, along a walked dim."""
        return walk.padding(ranks_along(self.axes(walk, way), self.sizes))

    def _fetches(self, layer: Layer, way: Strategy) -> Iterator[tuple[int, Axes, Windows]]:
        """Yield each walked dim of a layer, in the order in which its windows are taken."""
        shape, _ = self.sources[layer.slot]
        found = []  # turn 0 is cropping, 1 is exchanging halos, and 2 is all else
        for walk in self.walks:
            dim, axes = walk.slide.dim, self.axes(walk, way)
            windows = walk.windows(
                ranks_along(axes, self.sizes), layer.box[dim], layer.offsets[dim] if shape else 0
            )
            if shape and way.operands[layer.slot].dims[dim]:
                turn = 1
            else:
                turn = 0 if shape and windows.size < CROP_FIRST_BELOW * shape[dim] else 2
            found.append((turn, dim, axes, windows))
        for _, dim, axes, windows in sorted(found):
            yield dim, axes, windows

    def __call__(self, way: Strategy) -> Iterator[Send]:
        """Yield the halos that a rank sends."""
        for layer in self.layers:
            (shape, dtype), cut = self.sources[layer.slot], way.operands[layer.slot]
            held = list(cut.local_shape(shape, self.sizes))
            if not cut.axes:
                continue
            for dim, axes, windows in self._fetches(layer, way):
                rounds = exchange.exchange_of(windows, held[dim]).rounds if cut.dims[dim] else ()
                for rows in [one.length for one in rounds if not one.is_local]:
                    yield Send("permute", axes, (*held[:dim], rows, *held[dim + 1 :]), dtype)
                held[dim] = windows.size

    def part(
        self, arrays: Sequence[Any], way: Strategy, rank: Rank, shape: Shape, fill: Any = None
    ) -> Any:
        """Return this rank's part of the patchwork. `fill` is what lies beyond its ends.

        `shape` is that of the part in the dims that are not walked.
        """
        lax, lengths = load("jax.lax"), list(shape)
        for dim, _, windows in self._fetches(self.layers[0], way):
            lengths[dim] = windows.size
        arrays_of_layers = []
        for layer in self.layers:
            array = arrays[layer.slot]
            for dim, axes, windows in self._fetches(layer, way) if array.ndim else ():
                is_cut = way.operands[layer.slot].dims[dim]
                take = exchange.window_of_shards if is_cut else exchange.window_of_whole
                array = take(array, dim, windows, rank, axes)
            arrays_of_layers.append(array if array.ndim else lax.broadcast(array, lengths))
        if fill is None and self._is_plain_join(way):
            dim = self.walks[0].slide.dim
            parts = [
                lax.slice_in_dim(array, layer.box[dim].start, layer.box[dim].stop, axis=dim)
                for layer, array in zip(self.layers, arrays_of_layers)
            ]
            return lax.concatenate(parts, dim)
        made = None if fill is None else lax.broadcast(fill, lengths)
        layers = list(zip(self.layers, arrays_of_layers))
        pairs = itertools.combinations(self.layers, 2)
        if not any(all(map(overlap, first.box, second.box)) for first, second in pairs):
            # The order is free, and the lowest layer needs no mask.
            layers.sort(key=lambda pair: -math.prod(map(len, pair[0].box)))
        is_constant = True  # whether all the layers so far are scalars
        for layer, array in layers:
            edges = [] if made is None else self._edges(layer, way, rank, fill is not None)
            made = painted(made, array, edges, is_constant)
            is_constant &= not arrays[layer.slot].ndim
        return made

    def _is_plain_join(self, way: Strategy) -> bool:
        """Tell whether the layers lie side by side along one dim, which is whole on every rank."""
        if len(self.walks) != 1 or self.axes(self.walks[0], way):
            return False
        boxes = [layer.box[self.walks[0].slide.dim] for layer in self.layers]
        starts, stops = [box.start for box in boxes], [box.stop for box in boxes]
        return [*starts, self.walks[0].frame] == [0, *stops]

    def _edges(self, layer: Layer, way: Strategy, rank: Rank, with_frame: bool) -> list[Edge]:
        found = []
        for walk in self.walks:
            dim, axes = walk.slide.dim, self.axes(walk, way)
            if not covers(layer.box[dim], every := walk.all_read(with_frame)):
                windows = walk.windows(ranks_along(axes, self.sizes), layer.box[dim], 0)
                first = windows.first + rank.index(axes) * windows.advance
                found.append(Edge(dim, first, layer.box[dim], every))
        return found
