"""Run the moves of a plan inside `shard_map`, each as one `jax.lax` collective or a local op."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from planner.extras import load
from planner.graph.cuts import Axes, Cut, Move, ranks_along


class Rank:
    """One rank's view of the mesh of a plan. Axes are given by number, major first.

    `names` has JAX's name for each. A plan may have split one of JAX's axes in two, and then both
    parts have its name.
    """

    def __init__(self, names: Sequence[Any], sizes: Sequence[int]) -> None:
        self.names, self.sizes = tuple(names), tuple(sizes)
        self._jax, self._lax, self._np = load("jax"), load("jax.lax"), load("jax.numpy")

    def _named(self, axes: Axes) -> tuple[Any, ...]:
        return tuple(dict.fromkeys(self.names[axis] for axis in axes))

    def _parts(self, names: Sequence[Any]) -> Axes:
        return tuple(axis for name in names for axis, own in enumerate(self.names) if own == name)

    def _numbers(self, order: Sequence[int], axes: Axes) -> list[int]:
        """Count the ranks along some axes in one order, and return their numbers by `axes`."""
        strides = {a: ranks_along(axes[at + 1 :], self.sizes) for at, a in enumerate(axes)}
        steps = [range(0, strides[a] * self.sizes[a], strides[a]) for a in order]
        return [sum(parts) for parts in itertools.product(*steps)]

    def _over(self, axes: Axes) -> dict[str, Any]:
        """Return the keywords that make a collective run along some axes."""
        names = self._named(axes)
        if self._parts(names) == axes:
            return {"axis_name": names}
        return {"axis_name": names, "axis_index_groups": self._groups(axes, names)}

    def _groups(self, axes: Axes, names: Sequence[Any]) -> list[list[int]]:
        """Return the groups along some axes, with ranks numbered along JAX's axes `names`."""
        whole, count = self._parts(names), ranks_along(axes, self.sizes)
        numbers = self._numbers([*[axis for axis in whole if axis not in axes], *axes], whole)
        return [numbers[at : at + count] for at in range(0, len(numbers), count)]

    def index(self, axes: Axes) -> Any:
        """Return this rank's number in its group along some axes."""
        found = self._np.int32(0)
        for axis in axes:
            own, parts = self._lax.axis_index(self.names[axis]), self._parts([self.names[axis]])
            if len(parts) > 1:
                minor = ranks_along(parts[parts.index(axis) + 1 :], self.sizes)
                own = own // minor % self.sizes[axis]
            found = own if axis == axes[0] else found * self.sizes[axis] + own
        return found

    def run(self, move: Move, shard: Any) -> Any:
        """Return this rank's shard after a move."""
        if not shard.size:  # XLA's collectives refuse an empty array
            along = zip(shard.shape, move.before.dims)
            whole = tuple(length * ranks_along(axes, self.sizes) for length, axes in along)
            return self._np.zeros(move.after.local_shape(whole, self.sizes), shard.dtype)
        random = self._jax.random
        if self._jax.dtypes.issubdtype(shard.dtype, self._jax.dtypes.prng_key):
            before, after = (Cut((*cut.dims, ()), cut.partial) for cut in move[2:])
            words = self.run(move._replace(before=before, after=after), random.key_data(shard))
            return random.wrap_key_data(words, impl=random.key_impl(shard))
        return getattr(self, f"_{move.kind}")(move, shard)

    def send(self, shard: Any, axes: Axes, pairs: Sequence[tuple[int, int]]) -> Any:
        """Send from the first of each pair of a group's members to the second. Others get zeros."""
        names = self._named(tuple(sorted(axes)))
        groups = self._groups(axes, names)
        return self._lax.ppermute(shard, names, [(g[a], g[b]) for g in groups for a, b in pairs])

    def combine(self, shard: Any, op: str, axes: Axes) -> Any:
        """Return the maximum or the like over a group."""
        reduce = self._lax.pmax if op in ("max", "any") else self._lax.pmin
        if shard.dtype.kind == "b":
            return reduce(shard.astype("uint8"), **self._over(axes)).astype(bool)
        if not self._np.issubdtype(shard.dtype, self._np.floating) or shard.dtype.itemsize < 2:
            return reduce(shard, **self._over(axes))
        # XLA's pmax and pmin lose a NaN. Integers that are ordered as the floats are do not, if a
        # NaN is the winning one. Flipping all but the sign bit of negative floats gives that order.
        ints = self._np.iinfo(f"int{8 * shard.dtype.itemsize}")

        def flipped(bits: Any) -> Any:
            return self._np.where(bits < 0, bits ^ ints.max, bits)

        keys = flipped(self._lax.bitcast_convert_type(shard, ints.dtype))
        keys = self._np.where(self._np.isnan(shard), ints.max if op == "max" else ints.min, keys)
        return self._lax.bitcast_convert_type(
            flipped(reduce(keys, **self._over(axes))), shard.dtype
        )

    def _slice(self, move: Move, shard: Any) -> Any:
        (dim,) = _added(move.before, move.after)
        length = shard.shape[dim] // ranks_along(move.axes, self.sizes)
        start = self.index(move.axes) * length
        return self._lax.dynamic_slice_in_dim(shard, start, length, dim)

    def _to_partial(self, move: Move, shard: Any) -> Any:
        for dim in _added(move.after, move.before):  # a shard becomes an addend among zeros
            shape = list(shard.shape)
            shape[dim] *= ranks_along(move.axes, self.sizes)
            start = self.index(move.axes) * shard.shape[dim]
            zeros = self._np.zeros(shape, shard.dtype)
            return self._lax.dynamic_update_slice_in_dim(zeros, shard, start, dim)
        return self._np.where(self.index(move.axes) == 0, shard, self._np.zeros_like(shard))

    def _all_reduce(self, move: Move, shard: Any) -> Any:
        return self._lax.psum(shard, **self._over(move.axes))

    def _all_gather(self, move: Move, shard: Any) -> Any:
        leaving = _added(move.after, move.before)
        if len(leaving) == 1:
            ((dim, axes),) = leaving.items()
            return self._lax.all_gather(shard, **self._over(axes), axis=dim, tiled=True)
        order = sum(leaving.values(), ())
        return self._joined(self._lax.all_gather(shard, **self._over(order)), leaving, order)

    def _reduce_scatter(self, move: Move, shard: Any) -> Any:
        coming = _added(move.before, move.after)
        over = self._over(sum(coming.values(), ()))
        if len(coming) == 1:
            return self._lax.psum_scatter(shard, **over, scatter_dimension=min(coming), tiled=True)
        return self._lax.psum_scatter(self._pieces(shard, coming), **over)

    def _all_to_all(self, move: Move, shard: Any) -> Any:
        coming, leaving = _added(move.before, move.after), _added(move.after, move.before)
        order = sum(coming.values(), ())
        received = self._lax.all_to_all(
            self._pieces(shard, coming), **self._over(order), split_axis=0, concat_axis=0
        )
        return self._joined(received, leaving, order)

    def _permute(self, move: Move, shard: Any) -> Any:
        names = self._named(move.axes)
        whole = self._parts(names)

        def holders(cut: Cut) -> list[int]:
            """Return the ranks in the order of the tiles that they hold. Other axes stay put."""
            return self._numbers([*dict.fromkeys([*cut.axes, *move.axes, *whole])], whole)

        return self._lax.ppermute(shard, names, [*zip(holders(move.before), holders(move.after))])

    def _pieces(self, shard: Any, coming: dict[int, Axes]) -> Any:
        """Stack the piece for each member. With axes of 2 and 4 coming, (6, 8) gives (8, 3, 2)."""
        counts = [ranks_along(coming.get(dim, ()), self.sizes) for dim in range(shard.ndim)]
        lengths = [length // count for length, count in zip(shard.shape, counts)]
        grid = shard.reshape([n for pair in zip(counts, lengths) for n in pair])
        grid = grid.transpose([*range(0, grid.ndim, 2), *range(1, grid.ndim, 2)])
        return grid.reshape(ranks_along(sum(coming.values(), ()), self.sizes), *lengths)

    def _joined(self, stack: Any, leaving: dict[int, Axes], order: Sequence[int]) -> Any:
        """Join a stack of the members' pieces, in which members count by the axes in `order`."""
        lengths = stack.shape[1:]
        grid = stack.reshape(*[self.sizes[axis] for axis in order], *lengths)
        places, shape = [], []
        for dim, length in enumerate(lengths):
            places += [*map(order.index, leaving.get(dim, ())), len(order) + dim]
            shape.append(length * ranks_along(leaving.get(dim, ()), self.sizes))
        return grid.transpose(places).reshape(shape)


def _added(before: Cut, after: Cut) -> dict[int, Axes]:
    """Return the axes that each dim gains at its minor end."""
    pairs = enumerate(zip(before.dims, after.dims))
    return {dim: new[len(old) :] for dim, (old, new) in pairs if len(new) > len(old)}
