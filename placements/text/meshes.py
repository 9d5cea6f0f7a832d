"""Read a mesh or a shape from text."""

import re

from placements.errors import PlacementError, brief
from placements.limits import MAX_AXES, MAX_RANKS
from placements.mesh import ProcessMesh
from placements.text.tokens import Tokens, plain_text, unquoted

_NUMBER = r"[0-9](?:_?[0-9]){0,29}+"
_SIZES = re.compile(rf"{_NUMBER}(?:(?:\s*+[,x*]\s*+|\s++){_NUMBER})*+\s*+,?", re.IGNORECASE)

# None of these can occur in the short notation.
_PRINTED = re.compile(r"[Mm]esh\s*+[(<]|<\s*+\[|process_ids\W{1,4}\[|shape:\s*+\[|\A\s*+\[\s*+\[")


def _unbracketed(text: str) -> str:
    text = text.strip()
    return text[1:-1].strip() if text[:1] + text[-1:] in ("()", "[]", "{}") else text


def _sizes(text: str) -> tuple[int, ...] | None:
    inner = _unbracketed(text)
    if inner and not _SIZES.fullmatch(inner):
        return None
    return tuple(int(size) for size in re.findall(_NUMBER, inner))


def parse_shape(text: str) -> tuple[int, ...]:
    """Read `4096,4096`, `4096x4096` or `(4096, 4096)`. A scalar is `()`."""
    sizes = _sizes(
        plain_text(text, "a shape").strip().removeprefix("torch.Size(").replace("])", "]")
    )
    if sizes is None:
        raise PlacementError(
            "a shape is whole numbers, as in 4096,4096 or 4096x4096, or () for 0-d"
        )
    return sizes


def parse_mesh(text: str) -> ProcessMesh:
    """Read `x=2,y=4`, or `2x4` for unnamed axes. `@4-7` or `@3,1,0,2` names the ranks.

    A mesh as Paddle, PyTorch, JAX or Shardy prints it is read too.

    >>> parse_mesh("x=2,y=2@4-7").process_ids
    (4, 5, 6, 7)
    """
    text = plain_text(text, "a mesh")
    if _PRINTED.search(unquoted(text)):
        from placements.text.frameworks.meshes import printed_mesh

        return printed_mesh(text).settled(None)
    head, at, tail = text.partition("@")
    if sizes := _sizes(head):
        return ProcessMesh.from_shape(sizes, ranks=_ranks(Tokens(tail)) if at else None)
    tokens = Tokens(text)
    try:
        names, shape = _named_axes(tokens)
        if not tokens.done:
            tokens.expect("@")
            ranks = _ranks(tokens)
        else:
            ranks = None
    except PlacementError as error:
        raise PlacementError(f"{error}; a mesh looks like x=2,y=4 or x=2,y=2@4-7") from None
    return ProcessMesh.from_shape(shape, dim_names=names, ranks=ranks)


def _named_axes(tokens: Tokens) -> tuple[list[str], list[int]]:
    names, shape = [], []
    bracketed = tokens.accept("([{")
    while not (tokens.done or tokens.sees("@)]}")):
        names.append(str(tokens.name()))
        tokens.expect("=:")
        shape.append(tokens.number())
        tokens.accept(",;")
        if len(names) > MAX_AXES:
            raise PlacementError(f"a mesh has 1 to {MAX_AXES} axes, and this has more")
    if bracketed:
        tokens.expect(")]}")
    return names, shape


def _ranks(tokens: Tokens) -> list[int]:
    ranks: list[int] = []
    bracketed = tokens.accept("([")
    while not (tokens.done or tokens.sees(")]")):
        first = tokens.number()
        last = tokens.number() if tokens.accept("-") else first
        if len(ranks) + abs(last - first) >= MAX_RANKS:
            raise PlacementError(f"ranks up to {brief(last)} are past the limit, {MAX_RANKS} ranks")
        step = 1 if last >= first else -1
        ranks.extend(range(first, last + step, step))
        tokens.accept(",")
    if bracketed:
        tokens.expect(")]")
    if not tokens.done:
        raise tokens.error("the end")
    return ranks
