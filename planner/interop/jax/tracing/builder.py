"""Add ops to a graph, each with the instruction that runs it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from placements.regions import Shape
from planner.extras import load
from planner.graph.description import Graph, Sends, Value
from planner.graph.strategies import Strategy
from planner.interop.jax import jaxprs
from planner.interop.jax.collectives import Rank
from planner.interop.jax.halos import patchwork
from planner.interop.jax.halos.assembly import Assembly, Layer, Slide, Walk
from planner.interop.jax.halos.patchwork import Patch, Patchwork, Traced
from planner.interop.jax.rules import slices
from planner.interop.jax.rules.calls import Call, Shards
from planner.interop.jax.tracing.instructions import Apply, Compute, Constant, Instruction
from planner.ops import families
from planner.ops.factors import Linear, OpFactors

MAX_PATCHES = 9  # as many as padding by wrapping leaves in two dims


@functools.lru_cache(maxsize=1024)
def all_whole(shapes: tuple[Shape, ...], results: tuple[Shape, ...]) -> OpFactors:
    """Describe an op that every rank runs in full."""
    return families.replicated(shapes, results)


def on_shards(call: Call, run: Callable[[Shards], Any]) -> Compute:
    """Return what a rank computes for a call, given its rule's `run`."""

    def compute(arrays: Sequence[Any], way: Strategy, rank: Rank) -> Any:
        made = run(Shards(call, arrays, way, rank))
        return made if call.primitive.multiple_results else [made]

    return compute


def holding(value: Value, shape: Shape, ranks: Shape, eqn: Any) -> Traced:
    """Return the array of some true shape that a value holds, in a frame or exactly."""
    if value.shape == shape:
        return value
    return Patchwork(shape, (patchwork.framed(value, shape),), value.shape, ranks, eqn)


def is_plain(patches: Sequence[Patch], dim: int, length: int, frame: int) -> bool:
    """Tell whether, along a dim, the patches' sources are already as a frame would have them."""
    in_frame = (frame, patchwork.margin(length, frame))
    return all(
        box[dim] == range(length)
        and (not source.shape or (source.shape[dim], offsets[dim]) == in_frame)
        for source, box, offsets in patches
    )


class Builder:
    """A graph as it grows. `instructions` and `repeats` are those of the body being added."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.instructions: list[Instruction] = []
        self.repeats = 1
        self._made: dict[Hashable, Value] = {}  # the patchworks that have been put together

    def constant(self, array: Any, shape: Shape, dtype: Any) -> Value:
        """Add an array that every rank has."""
        self.instructions.append(Constant(len(self.graph.ops), array))
        factors, dtypes = all_whole((), (shape,)), [jaxprs.stand_in_dtype(dtype)]
        return self.graph.add("constant", factors, [], dtypes=dtypes, repeats=self.repeats)[0]

    def apply(
        self,
        eqn: Any,
        factors: OpFactors,
        operands: Sequence[Value],
        compute: Compute,
        dtypes: Sequence[Any] | None = None,
        only: Strategy | None = None,
        sends: Sends | None = None,
    ) -> tuple[Value, ...]:
        """Add an op for an equation. By default its results have the dtypes of the equation's."""
        if dtypes is None:
            dtypes = [jaxprs.bare(var.aval).dtype for var in eqn.outvars]
        self.instructions.append(Apply(len(self.graph.ops), compute, eqn))
        return self.graph.add(
            eqn.primitive.name,
            factors,
            operands,
            dtypes=[jaxprs.stand_in_dtype(dtype) for dtype in dtypes],
            repeats=self.repeats,
            site=jaxprs.call_stack(eqn),
            only=only,
            sends=sends,
        )

    def stored(self, traced: Traced) -> Value:
        """Return a value that holds an array, in its frame if it has one."""
        return traced if isinstance(traced, Value) else self.fit(traced, traced.frame)

    def patches_of(self, traced: Traced) -> Sequence[Patch]:
        """Return an array as patches, for an op that rearranges it further.

        Those of several arrays are put together first, or each reader would do that work again.
        """
        if isinstance(traced, Patchwork):
            arrays = {patch.source for patch in traced.patches if patch.source.shape}
            is_made = (traced.patches, traced.shape, traced.shape) in self._made
            if len(arrays) <= 1 and len(traced.patches) <= MAX_PATCHES and not is_made:
                return traced.patches
        return [patchwork.framed(self.stored(traced), traced.shape)]

    def fit(self, traced: Traced, frame: Shape, ranks: Shape = (), eqn: Any = None) -> Value:
        """Return a value of shape `frame` that has an array in its middle.

        A value that has to be put in a frame needs the `ranks` and `eqn` that a patchwork has.
        """
        if isinstance(traced, Value):
            if traced.shape == frame:
                return traced
            whole = patchwork.framed(traced, traced.shape)
            traced = Patchwork(traced.shape, (whole,), frame, ranks, eqn)
        key = (traced.patches, traced.shape, frame)
        if key not in self._made:
            self._made[key] = self._put_together(traced, frame)
        return self._made[key]

    def _put_together(self, work: Patchwork, frame: Shape) -> Value:
        patches = patchwork.joined([self._cropped(patch, work, frame) for patch in work.patches])
        walks = [
            Walk(Slide(dim, dim), length, frame[dim], 1 if frame[dim] % ranks else ranks)
            for dim, (length, ranks) in enumerate(zip(work.shape, work.ranks))
            if not is_plain(patches, dim, length, frame[dim])
        ]
        if not walks and patches[-1].source.shape == frame:
            return patches[-1].source
        assembly, sources = self.assembly(patches, walks)
        op = families.along([frame], [frame], [walk.slide.dim for walk in walks], [Linear((0,))])

        def compute(arrays: Sequence[Any], way: Strategy, rank: Rank) -> list[Any]:
            return [assembly.part(arrays, way, rank, way.results[0].local_shape(frame, rank.sizes))]

        dtypes = [sources[0].dtype]
        factors = assembly.factors(op)
        (made,) = self.apply(work.eqn, factors, sources, compute, dtypes, sends=assembly)
        return made

    def assembly(
        self, patches: Sequence[Patch], walks: Sequence[Walk]
    ) -> tuple[Assembly, list[Value]]:
        """Return the Assembly of some patches, and the values that it reads."""
        sources = list(dict.fromkeys(patch.source for patch in patches))
        layers = tuple(Layer(sources.index(own.source), own.box, own.offsets) for own in patches)
        described = tuple((source.shape, source.dtype) for source in sources)
        return Assembly(described, layers, tuple(walks), self.graph.mesh.shape), sources

    def _cropped(self, patch: Patch, work: Patchwork, frame: Shape) -> Patch:
        """Read a few rows out of a long dim first, where the result is too short to be cut.

        For `x[-1:]` the rank that has the row then gives it to the others, and x is not gathered.
        """
        source, box, offsets = patch
        starts, sizes = [0] * len(source.shape), list(source.shape)
        for dim, (length, ranks) in enumerate(zip(source.shape, work.ranks)):
            if frame[dim] % ranks and not length % ranks and 2 * len(box[dim]) <= length:
                starts[dim], sizes[dim] = box[dim].start + offsets[dim], len(box[dim])
        if (shape := tuple(sizes)) == source.shape:
            return patch
        operands = [source, *[self.constant(np.int32(at), (), np.dtype("int32")) for at in starts]]
        shapes, dtypes = zip(*[(value.shape, value.dtype) for value in operands])
        call = Call(load("jax.lax").dynamic_slice_p, {}, shapes, dtypes, (shape,))
        compute = on_shards(call, slices.run_read)
        (rows,) = self.apply(work.eqn, slices.block(call), operands, compute, [source.dtype])
        return Patch(rows, box, tuple(own - start for own, start in zip(offsets, starts)))
