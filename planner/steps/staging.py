"""What a step holds in scratch while it runs, beside the arrays before and after it.

Each function is the `scratch` entry of some step kinds. All figures are elements on one rank.
"""

from typing import NamedTuple


class Sizes(NamedTuple):
    """The figures of a step that its scratch depends on."""

    before: int  # the most that a rank brings to one round
    after: int  # the most that it takes away from one round
    shard: int  # the most that it brings to all rounds together
    traffic: int  # the most that it sends or receives in all rounds together
    members: int  # the ranks along the spans that the step acts over
    reduces: bool


class Need(NamedTuple):
    """`staged` elements are packed or unpacked, and `computed` ones come out of arithmetic."""

    staged: int = 0
    computed: int = 0


def nothing(sizes: Sizes) -> Need:
    """A local copy or fill writes straight into its result."""
    return Need()


def quotients(sizes: Sizes) -> Need:
    """Every element of the result is divided, and none is packed."""
    return Need(computed=sizes.after)


def _received(sizes: Sizes, packed: int) -> Need:
    """Add what arrives to what was packed. A reduction receives an addend from each member."""
    operands = sizes.members if sizes.reduces else 1
    arriving = min(operands * sizes.after, sizes.traffic)
    return Need(packed + arriving, sizes.after if sizes.reduces else 0)


def pieces(sizes: Sizes) -> Need:
    """Each piece that leaves is packed once, and each that arrives is unpacked."""
    return _received(sizes, min(sizes.before, sizes.traffic))


def whole_pieces(sizes: Sizes) -> Need:
    """A piece is packed whole, though this rank may send only a share of it."""
    return _received(sizes, sizes.before)


def padded_pieces(sizes: Sizes) -> Need:
    """torch gathers only pieces of one size, so uneven ones are padded to the longest."""
    return Need(max(sizes.before * sizes.members, pieces(sizes).staged))


def one_share(sizes: Sizes) -> Need:
    """A rank flattens its shard, and receives every member's addend of the share that it reduces.

    With shards of 10 elements and 4 members the largest share is 3, so 10 + 4 * 3 are staged.
    """
    share = min(sizes.after, -(-sizes.shard // sizes.members))
    return Need(sizes.after + sizes.members * share, share)
