"""What one mesh axis does to a tensor: cut it, copy it, or hold its addends."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from placements.errors import PlacementError, whole
from placements.reductions import op_name


class Placement:
    """The base of Shard, StridedShard, Replicate and Partial, with Paddle's predicates."""

    def is_shard(self, dim: int | None = None) -> bool:
        """Tell whether this cuts `dim`, or any dim if none is given."""
        return False

    def is_replicated(self) -> bool:
        """Tell whether the ranks along the axis hold copies."""
        return isinstance(self, Replicate)

    def is_partial(self) -> bool:
        """Tell whether the ranks along the axis hold addends."""
        return isinstance(self, Partial)


@dataclass(frozen=True, eq=False, repr=False)
class Shard(Placement):
    """Cut `dim` along the axis.

    Several axes on one dim cut it in turn, by ascending `shard_order` and then in mesh order.
    With `split_factor` f on an axis of size k, the dim is cut into f*k chunks, dealt out in turn.
    With `block_size` b it is block-cyclic: index i is on coordinate `i // b % k`.
    """

    dim: int
    _: KW_ONLY
    shard_order: int | None = None
    split_factor: int = 1
    block_size: int | None = None

    def __post_init__(self) -> None:
        order, block = self.shard_order, self.block_size
        self.__dict__.update(
            dim=whole(self.dim, "a Shard's dim"),
            shard_order=None if order is None else whole(order, "shard_order", 0),
            split_factor=whole(self.split_factor, "split_factor", 1),
            block_size=None if block is None else whole(block, "block_size", 1),
        )
        if block is not None and (self.split_factor > 1 or isinstance(self, StridedShard)):
            raise PlacementError(
                "block_size fixes the length of the pieces, and a split factor their number; "
                "give a plain Shard one or the other"
            )

    def is_shard(self, dim: int | None = None) -> bool:
        return dim is None or dim == self.dim

    def get_dim(self) -> int:
        """Return the dim that is cut."""
        return self.dim

    def _key(self) -> tuple[int, int, int, bool, int | None]:
        strided = isinstance(self, StridedShard) and self.split_factor > 1
        return self.dim, self.shard_order or 0, self.split_factor, strided, self.block_size

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, Shard) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def _arguments(self, order: str, factor: str, block: str = "") -> str:
        text = str(self.dim)
        if self.split_factor > 1:
            text += f"{factor}{self.split_factor}"
        if self.block_size is not None:
            text += f"{block}{self.block_size}"
        return text if self.shard_order is None else f"{text}{order}{self.shard_order}"

    def __str__(self) -> str:
        return f"S({self._arguments(',order=', ',factor=', ',block=')})"

    def __repr__(self) -> str:
        arguments = self._arguments(", shard_order=", ", split_factor=", ", block_size=")
        return f"{type(self).__name__}({arguments})"


class StridedShard(Shard):
    """PyTorch's strided shard: cut into f chunks, cut each into k, take piece i of each."""

    def __str__(self) -> str:
        return f"_S({self._arguments(',order=', ',')})"


@dataclass(frozen=True)
class Replicate(Placement):
    """Every rank along the axis holds the same array."""

    def __str__(self) -> str:
        return "R"


@dataclass(frozen=True, init=False, repr=False)
class Partial(Placement):
    """The tensor is the reduction, by `op`, of the arrays along the axis."""

    op: str = "sum"

    def __init__(self, op: object = "sum") -> None:
        self.__dict__["op"] = op_name(op)

    @property
    def reduce_type(self) -> str:
        """Paddle's name for `op`."""
        return self.op

    def __str__(self) -> str:
        return f"P({self.op})"

    def __repr__(self) -> str:
        return f"Partial({self.op!r})"
