"""Ask a model's own loader what one worker needs of the trainer's tensors.

`load_weights` runs once on empty tensors, under a trace. What it only slices and copies becomes
pieces of the worker's parameters, and just those bytes travel. A tensor that it computes on, such
as one whose exponential it stores, goes whole, and the real loader is given it at each update.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from placements.dtypes import as_dtype
from planner.backends.torch.arrays import Tensor, torch_dtype
from planner.errors import PlanError
from planner.extras import load
from planner.interop.torch.weights.state import piece_of
from planner.interop.vllm.layers import (
    Module,
    Slot,
    is_attention,
    left_as_it_was,
    put_all,
    slots_of,
)
from planner.interop.vllm.meeting import cause_of
from planner.model.pieces import Boxes, Piece, StoredArray, place_of, whole_piece
from planner.model.tensors import Spec
from planner.model.tracing import Trace, Untraceable

WHOLE = "whole "  # starts the name of an array that is one of the trainer's tensors, for the loader


class Needs(NamedTuple):
    """What one worker must be sent, and what is to be done with it.

    arrays      its parameters with their pieces, and the whole tensors. The loader's come first
    for_loader  the names of the arrays that the loader reads or writes at an update
    unfilled    the parameters that nothing fills
    with_gaps   those that have a part that is neither filled nor set to zero
    is_traced   False if the loader gets every tensor. Only a real run then shows what it fills
    """

    arrays: tuple[StoredArray, ...] = ()
    for_loader: tuple[str, ...] = ()
    unfilled: tuple[str, ...] = ()
    with_gaps: tuple[str, ...] = ()
    is_traced: bool = True


class _NeedsRealTensors(Exception):
    """A loader does something that a trace cannot follow, and that may concern any tensor."""


def needs_of(model: Module, specs: Mapping[str, Spec], ties: Mapping[str, str]) -> Needs:
    """Return a worker's needs. `specs` are the tensors that the trainer would save."""
    slots = slots_of(model)
    needs = _needs(model, slots, specs)
    if needs.unfilled and ties:  # the engine may have a head of its own, where the trainer has none
        needs = _needs(model, slots, {**specs, **{name: specs[to] for name, to in ties.items()}})
    return needs


def _needs(model: Module, slots: list[Slot], specs: Mapping[str, Spec]) -> Needs:
    """Return the needs that a trace shows, or else that the loader needs every tensor whole."""
    forms: dict[str, Slot] = {}  # of the slots that are tied, the first
    for slot in slots:
        forms.setdefault(slot.name, slot)
    try:
        needs = _traced_needs(model, slots, forms, specs)
        wholes = {name: spec for name, spec in specs.items() if WHOLE + name in needs.for_loader}
        if wholes:
            try:
                _trace(model, slots, forms, wholes)
            except PlanError:  # it takes all of a checkpoint or nothing
                raise _NeedsRealTensors from None
    except _NeedsRealTensors:
        arrays = [_whole(name, spec) for name, spec in specs.items()]
        arrays += [_array(slot, ()) for slot in forms.values() if _is_required(slot)]
        return Needs(tuple(arrays), tuple([it.name for it in arrays]), is_traced=False)
    return needs


def _trace(
    model: Module, slots: list[Slot], forms: Mapping[str, Slot], specs: Mapping[str, Spec]
) -> tuple[Trace, dict[str, Tensor], dict[str, Tensor]]:
    """Run the loader. Return the trace, the tensors that it was given, and those that it filled."""
    torch, trace = load("torch"), Trace()
    given = {
        name: trace.tensor(shape, torch_dtype(dtype)) for name, (shape, dtype) in specs.items()
    }
    filled = {name: trace.array(name, it.form.shape, it.dtype) for name, it in forms.items()}
    reached = ""  # the last name that the loader has taken

    def one_by_one() -> Any:
        nonlocal reached
        for name, tensor in given.items():
            reached = name
            yield name, tensor

    with left_as_it_was(model) as kept:
        put_all(slots, filled)
        try:
            with torch.no_grad(), trace.recording():
                model.load_weights(one_by_one())
        except Exception as error:
            if isinstance(error, RuntimeError | TypeError) and "meta" in str(error).lower():
                raise _NeedsRealTensors from None  # it wants real values
            raise _rejection(reached, error) from None
        is_replaced = any(
            (now := it.present()) is None
            or now.untyped_storage() is not filled[it.name].untyped_storage()
            for it in slots
        )
    if kept or is_replaced:
        raise _NeedsRealTensors
    return trace, given, filled


def _rejection(reached: str, error: Exception) -> PlanError:
    """Word a loader's error. vLLM ends it with a list of all the model's parameters."""
    cause = cause_of(error).partition(". The available parameters")[0][:400]
    if isinstance(error, KeyError) or "no module or parameter named" in cause:
        cause += (
            "; if the engine is not meant to have that, pass a module or a dict of parameters "
            "that does without it"
        )
    return PlanError(
        f"vLLM's loader does not take the trainer's tensors, at or before {reached!r}: {cause}"
    )


def _traced_needs(
    model: Module, slots: list[Slot], forms: Mapping[str, Slot], specs: Mapping[str, Spec]
) -> Needs:
    """Sort the worker's parameters into those that pieces fill, and those left to the loader."""
    trace, given, filled = _trace(model, slots, forms, specs)
    pieces: dict[str, list[Piece]] = {name: [] for name in forms}
    wholes = set()
    for name, tensor in given.items():
        try:
            for array, piece in trace.copied_to(name, tensor):
                pieces[array].append(piece)
        except Untraceable:
            wholes.add(name)
    _check_ties(slots, pieces)
    # Copies may arrive in any order, so only the loader can do those whose order matters.
    for_loader, with_gaps = set(), []
    for name, slot in forms.items():
        try:
            parts = [*pieces[name], *trace.zeroed(filled[name])]
            may_overlap = _overlap(parts, slot.form.shape)
        except Untraceable:  # something is set to zero, and it may be part of any piece
            parts = pieces[name]
            may_overlap = bool(parts)
        is_late = bool(parts) and is_attention(slot.layer)
        if trace.is_computed(filled[name]) or is_late or may_overlap:
            for_loader.add(name)
            wholes.update(piece.tensor for piece in pieces[name])
        elif parts and sum(math.prod(it.shape) for it in parts) < slot.form.numel():
            with_gaps.append(name)
    for name in wholes:
        for_loader |= trace.affected_by(given[name])

    arrays = [_whole(name, spec) for name, spec in specs.items() if name in wholes]
    arrays += [
        _array(slot, [it for it in pieces[name] if it.tensor not in wholes])
        for name, slot in forms.items()
        if (pieces[name] or name in for_loader) and not is_attention(slot.layer)
    ]
    for_loader.update(WHOLE + name for name in wholes)
    arrays.sort(key=lambda it: it.name not in for_loader)
    names = {it.name for it in arrays}
    return Needs(
        tuple(arrays),
        tuple([it.name for it in arrays if it.name in for_loader]),
        tuple([name for name, it in forms.items() if name not in names and _is_required(it)]),
        tuple([name for name in with_gaps if name not in for_loader]),
    )


def _check_ties(slots: list[Slot], pieces: Mapping[str, list[Piece]]) -> None:
    """Refuse to load two tensors into the memory that two layers share. The last would win."""
    layers = Counter(slot.name for slot in slots)
    for name, shape in {it.name: it.form.shape for it in slots if layers[it.name] > 1}.items():
        tensors = sorted({piece.tensor for piece in pieces[name]})
        if len(tensors) > 1 and _overlap(pieces[name], shape):
            raise PlanError(
                f"the engine has one tensor for the trainer's {tensors[0]!r} and {tensors[1]!r}; "
                "give both the same tie_word_embeddings"
            )


def _is_required(slot: Slot) -> bool:
    """Tell whether a slot holds weights, so that the model is not whole without new ones there."""
    if slot.is_buffer or is_attention(slot.layer) or not slot.form.numel():
        return False
    # A layer that quantises as it loads makes its own scales.
    method = getattr(slot.layer, "quant_method", None)
    return not ("scale" in slot.key and getattr(method, "uses_meta_device", False))


def _overlap(pieces: Sequence[Piece], shape: Sequence[int]) -> bool:
    """Tell whether an element of an array is in two pieces."""
    if len(pieces) < 2:
        return False
    if any(piece.steps for piece in pieces):
        torch = load("torch")
        is_taken = torch.zeros(shape, dtype=torch.bool, device="cpu")
        for piece in pieces:
            piece_of(is_taken, piece).fill_(True)
        return bool(is_taken.count_nonzero() < sum(math.prod(it.shape) for it in pieces))
    places = [place_of(piece) for piece in pieces]
    boxes = Boxes(places)
    return any(
        all(a < d and c < b for (a, b), (c, d) in zip(place, places[other]))
        for number, place in enumerate(places)
        for other in boxes.meeting(place)
        if other != number
    )


def _whole(name: str, spec: Spec) -> StoredArray:
    shape, dtype = spec
    pieces = () if 0 in shape else (whole_piece(name, shape),)
    return StoredArray(WHOLE + name, shape, dtype, pieces)


def _array(slot: Slot, pieces: Sequence[Piece]) -> StoredArray:
    return StoredArray(slot.name, tuple(slot.form.shape), as_dtype(slot.dtype), tuple(pieces))
