"""One rank's part in a plan, and the checks on the tensors that it is given."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from planner.backends.lowering import Lowering
from planner.backends.program import Round
from planner.backends.torch_local import Tensor, run_local, torch_dtype
from planner.backends.torch_wire import Wire
from planner.errors import PlanError
from planner.extras import load
from planner.plan import Plan


class RankProgram:
    """It holds no tensor and no process group, so it is cheap to keep."""

    def __init__(self, plan: Plan, rank: int, size: int) -> None:
        self.ranks = plan._ranks
        if self.ranks[-1] >= size:
            raise PlanError(f"the plan uses rank {self.ranks[-1]}, and there are only {size} ranks")
        self._rank, self._dtype = rank, torch_dtype(plan.src.dtype)
        self._source_shape, self._target_shape = (
            end.local_shape(rank) if rank in end.mesh else None for end in (plan.src, plan.dst)
        )
        self.is_source = self._source_shape is not None
        self.takes_part = self.is_source or self._target_shape is not None
        self._lowering = None if plan._is_custom else Lowering(plan, rank)
        self._in_rounds = plan.rounds > 1
        self._kept: dict[tuple[bool, bool], list[Round]] = {}

    def bind(self, wire: Wire, local: Tensor, out: Tensor, device: Any) -> tuple[Tensor, Tensor]:
        """Return the two shards, checked. A new target is beside `local`, or else on `device`."""
        source = None
        if self.is_source:
            source = self.checked_source(local).detach().resolve_conj().resolve_neg()
            device = source.device
        elif local is not None:
            raise PlanError(f"rank {self._rank} is not in the source mesh, so it must pass None")
        if self._target_shape is None:
            out = None
        elif out is None:
            out = load("torch").empty(self._target_shape, dtype=self._dtype, device=device)
        else:
            _check_out(self._checked(out, self._target_shape, "out"), source, self._rank)
            device = out.device
        wire.check(device)
        return source, out

    def run(self, wire: Wire, source: Tensor, out: Tensor) -> Tensor | None:
        """Fill and return `out`, given what `bind` returned."""
        for sends, receives in run_local(self._rounds(source, out), source, out):
            wire.move(sends, receives)
        return out

    def checked_source(self, local: Tensor) -> Tensor:
        """Return the source shard of a rank that has one, once it is ready to be read."""
        assert self._source_shape is not None
        if type(local).__name__ == "AsyncCollectiveTensor":  # what DTensor's collectives return
            local = local.wait()
        return self._checked(local, self._source_shape, "shard")

    def _checked(self, tensor: Tensor, shape: tuple[int, ...], what: str) -> Tensor:
        torch = load("torch")
        if not isinstance(tensor, torch.Tensor):
            found = "None" if tensor is None else f"a {type(tensor).__name__}"
        elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            found = f"a {type(tensor).__name__} (for a DTensor, pass its to_local())"
        elif tensor.layout != torch.strided or tensor.is_nested:
            found = "a sparse or nested one"
        elif tensor.shape != shape or tensor.dtype != self._dtype:
            found = f"{tensor.dtype}{list(tensor.shape)}"
        else:
            return tensor
        raise PlanError(
            f"rank {self._rank}'s {what} must be a plain tensor of {self._dtype}{list(shape)}, "
            f"not {found}"
        )

    def _rounds(self, source: Tensor, out: Tensor) -> Iterable[Round]:
        key = (source is None or source.is_contiguous(), out is None or out.is_contiguous())
        if key not in self._kept:
            assert self._lowering is not None
            rounds = self._lowering.rounds(source_contiguous=key[0], target_contiguous=key[1])
            if self._in_rounds:  # a list of them all could itself pass the scratch limit
                return rounds
            self._kept[key] = list(rounds)
        return self._kept[key]


def _check_out(out: Tensor, source: Tensor | None, rank: int) -> None:
    """Refuse, before any message moves, an `out` that could not be written."""
    if out.requires_grad:
        fault = "requires grad; pass out.detach()"
    elif out.is_inference() and not load("torch").is_inference_mode_enabled():
        fault = "is an inference tensor, which only inference mode may write"
    elif out.is_conj() or out.is_neg():
        fault = "is a conjugate or negative view; pass a plain tensor"
    elif _overlaps_itself(out):
        fault = "has elements that share memory, as after expand(); pass a plain tensor"
    elif source is not None and source.device != out.device:
        fault = f"is on {out.device}, and its shard on {source.device}; they need one device"
    elif source is not None and _overlap(source, out):
        fault = "overlaps its shard in memory; pass a separate tensor"
    else:
        return
    raise PlanError(f"rank {rank}'s out {fault}")


def _overlaps_itself(tensor: Tensor) -> bool:
    reach = 0
    for stride, length in sorted(zip(tensor.stride(), tensor.shape)):
        if length > 1 and stride <= reach:
            return bool(tensor.numel())
        reach += stride * (length - 1)
    return False


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Tell whether the address ranges of two tensors meet."""
    if a.is_meta or not (a.numel() and b.numel()):
        return False
    ends = [
        t.data_ptr() + t.itemsize * (1 + sum(s * (n - 1) for s, n in zip(t.stride(), t.shape)))
        for t in (a, b)
    ]
    return bool(max(a.data_ptr(), b.data_ptr()) < min(ends))
