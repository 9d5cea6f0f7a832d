"""Read a PEFT model as the plain model that `merge_and_unload` would give, without changing it.

    base_model.model.fc.base_layer.weight            fc.weight, which is read as W + scale * B @ A
    base_model.model.fc.lora_A.default.weight        A
    base_model.model.fc.lora_B.default.weight        B
    base_model.model.head.modules_to_save.default.*  head.*

No merged weight is ever stored. Each part is worked out as a message is packed.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from placements.regions import Region, run_indices
from planner.backends.torch.arrays import Tensor, TorchArrays
from planner.errors import PlanError
from planner.extras import load
from planner.interop.torch.internals import FlatShard
from planner.model.names import unwrapped
from planner.program.jobs import Port
from planner.program.views import row_major

BARE_ADAPTERS = (
    "the source has the tensors of a PEFT adapter, and a dict does not say how to merge them; "
    "pass the PEFT module itself"
)
_MERGEABLE = ("Linear", "Embedding", "ParamWrapper")  # the classes of PEFT's LoRA layers
_SLAB_ELEMENTS = 2**17


class Lora(NamedTuple):
    """One adapter of one weight. `a` and `b` are the keys of its two matrices in the state dict."""

    a: str
    b: str
    scale: float
    is_transposed: bool  # whether the weight is [in, out]
    experts: int = 0  # how many matrices the weight stacks, if it is a stack


class Term(NamedTuple):
    """What an adapter adds: `scale * left @ right`. Each is a stack, if only of one matrix."""

    left: Tensor
    right: Tensor
    scale: float
    dtype: Any  # to which PEFT rounds the term, before it adds it


def has_adapters(module: Any) -> bool:
    """Tell whether a module has adapters now. PEFT may add them, in place, at any time."""
    peft = sys.modules.get("peft")
    return peft is not None and any(
        isinstance(it, peft.tuners.tuners_utils.BaseTunerLayer) for it in module.modules()
    )


def without_peft(module: Any, keys: Sequence[str]) -> tuple[dict[str, str], dict[str, list[Lora]]]:
    """Return the key for each of the plain model's names, and the adapters that act on each."""
    if (peft := sys.modules.get("peft")) is None:
        return {key: key for key in keys}, {}
    inner: dict[str, str] = {}  # for each of PEFT's wrappers, the way down to what it stands for
    adapters: dict[str, list[Lora]] = {}
    for path, part in module.named_modules(remove_duplicate=False):
        at = unwrapped(f"{path}.".removeprefix("."))
        if isinstance(part, peft.PeftModel):
            if part.active_peft_config.is_prompt_learning:
                raise PlanError("a learnt prompt is no part of the weights, and cannot be merged")
            inner[at] = "base_model.model."
        elif isinstance(part, peft.tuners.tuners_utils.BaseTunerLayer):
            inner[at] = "base_layer."
            weight = getattr(part, "parameter_name", "weight")
            adapters[at + weight] = _adapters_of(part, at)
        elif isinstance(part, peft.utils.ModulesToSaveWrapper):
            active = [it for it in part.active_adapters if it in part.modules_to_save]
            is_replaced = active and not part.disable_adapters
            inner[at] = f"modules_to_save.{active[0]}." if is_replaced else "original_module."
    if not inner:
        return {key: key for key in keys}, {}
    by_unwrapped = {unwrapped(key): key for key in keys}
    names = {_plain_name(name, inner): key for name, key in by_unwrapped.items()}
    found: dict[str, list[Lora]] = {}
    for name, own in adapters.items():
        keyed = [it._replace(a=by_unwrapped[it.a], b=by_unwrapped[it.b]) for it in own]
        found.setdefault(_plain_name(name, inner, is_inside=False), []).extend(keyed)
    names.pop("", None)
    return names, {name: own for name, own in found.items() if own and name}


def _plain_name(name: str, inner: Mapping[str, str], *, is_inside: bool = True) -> str:
    """Take PEFT's wrappers out of a name. Return "" for a tensor that is a wrapper's own.

    >>> inner = {"fc.": "base_layer."}
    >>> _plain_name("fc.base_layer.bias", inner), _plain_name("fc.lora_A.default.weight", inner)
    ('fc.bias', '')

    Without `is_inside`, the last part of the name stands just after the wrapper that acts on it.
    """
    plain = walked = ""
    while "." in name or (walked in inner and is_inside):
        step = inner.get(walked)
        if step is None:
            step = name[: name.index(".") + 1]
            plain += step
        elif not name.startswith(step):
            return ""
        walked, name = walked + step, name.removeprefix(step)
    return plain + name


def _adapters_of(layer: Any, at: str) -> list[Lora]:
    """Return the adapters that a layer's forward would add to its base layer's weight now."""
    lora = load("peft.tuners.lora.layer")
    kind = next(
        (it for it in type(layer).__mro__ if it.__module__.startswith("peft.")), type(layer)
    )
    if kind.__module__ != lora.__name__ or kind.__name__ not in _MERGEABLE:
        raise _unmergeable(at, f"a {kind.__module__}.{kind.__name__}")
    if layer.merged and layer.disable_adapters:
        raise PlanError(f"{at[:-1]!r} is both merged and disabled; call unmerge_adapter() first")
    if layer.merged or layer.disable_adapters:
        return []
    found = []
    for name in layer.active_adapters:
        if name in getattr(layer, "lora_variant", ()) or layer.use_dora.get(name):
            raise _unmergeable(at, "DoRA or another variant of LoRA")
        if layer.lora_bias.get(name):
            raise _unmergeable(at, "LoRA with lora_bias")
        if name in layer.lora_embedding_A:
            a, b = (f"{at}lora_embedding_{it}.{name}" for it in "AB")
            found.append(Lora(a, b, layer.scaling[name], True))
        elif name in layer.lora_A:
            a, b = (f"{at}lora_{it}.{name}.weight" for it in "AB")
            experts = getattr(layer, "num_experts", 1)
            if experts > 1:
                is_transposed = not getattr(layer, "_did_swap_in_out_features", False)
                found.append(Lora(a, b, layer.scaling[name], is_transposed, experts))
            else:
                found.append(Lora(a, b, layer.scaling[name], bool(layer.fan_in_fan_out)))
    return found


def _unmergeable(at: str, what: str) -> PlanError:
    return PlanError(
        f"{at[:-1]!r} is {what}, and only PEFT's plain LoRA on unquantised weights is merged on "
        "the way; pass a copy of the model on which merge_and_unload() was called"
    )


def gathered(matrix: Any) -> Tensor:
    """Return all of one of an adapter's matrices, which may be a DTensor or FSDP1's flat shard."""
    torch = load("torch")
    if isinstance(matrix, FlatShard):
        on_cpu = "gloo" in torch.distributed.get_backend_config(matrix.group)
        device = "cpu" if on_cpu else torch.accelerator.current_accelerator()
        whole = matrix.values.new_zeros(matrix.shape, device=device)
        whole.view(-1)[matrix.start : matrix.start + len(matrix.values)] = matrix.values
        torch.distributed.all_reduce(whole, group=matrix.group)
        return whole
    if isinstance(matrix, load("torch.distributed.tensor").DTensor):  # it may be offloaded
        return matrix.detach().to(matrix.device_mesh.device_type).full_tensor()
    return matrix.detach()


def term_of(lora: Lora, a: Tensor, b: Tensor, dtype: Any) -> Term:
    """Return an adapter's term, given its two whole matrices and the type of its weight."""
    if lora.experts:
        # PEFT has the experts outermost in the rows of A, and innermost in the columns of B.
        a = a.unflatten(0, (lora.experts, -1))
        b = b.unflatten(1, (-1, lora.experts)).permute(2, 0, 1)
    else:
        a, b, dtype = a[None], b[None], b.dtype
    left, right = (a.mT, b.mT) if lora.is_transposed else (b, a)
    return Term(left, right, lora.scale, dtype)


def term_within(term: Term, region: Region, device: Any) -> Term:
    """Return as much of a term as a shard needs. `region` is the shard's part of the weight."""
    torch = load("torch")
    *stack, rows, columns = (torch.from_numpy(run_indices(runs)) for runs in region)
    left, right = (it[stack[0]] if stack else it for it in (term.left, term.right))
    return term._replace(left=left[:, rows].to(device), right=right[:, :, columns].to(device))


class Merged:
    """A shard with its adapters' terms. It reads as a contiguous tensor of the merged values.

    A program reads its sources only through `as_strided`, so that is where they are worked out.
    All else, such as the device, is that of the shard.
    """

    def __init__(self, base: Tensor, terms: Sequence[Term]) -> None:
        self.base, self._terms = base, terms
        self._stack = base.detach() if base.ndim == 3 else base.detach()[None]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.base, name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.base[index]

    def is_contiguous(self) -> bool:
        return True

    def stride(self) -> tuple[int, ...]:
        return row_major(tuple(self.base.shape), 1)

    def storage_offset(self) -> int:
        return 0

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
        """Return a new tensor with the merged values of this view."""
        values = self.base.new_empty(shape)
        self._fill(values, strides, offset)
        return values

    def _fill(self, out: Tensor, strides: Sequence[int], offset: int) -> None:
        """Merge the block of rows and columns that a view lies in, and pick the view from it.

        In a shard of 8 columns, the view of shape (2, 3), strides (8, 1) and offset 12 lies in
        rows 1 and 2, and columns 4 to 6. A view whose block is large is done in two halves.
        """
        width = self._stack.shape[2]
        reaches = [(length - 1) * stride for length, stride in zip(out.shape, strides)]
        first_row, first_column = divmod(offset, width)
        rows = range(first_row, (offset + sum(reaches)) // width + 1)
        across = sum((length - 1) * (stride % width) for length, stride in zip(out.shape, strides))
        columns = range(first_column, first_column + across + 1)
        if columns.stop > width:  # the view runs on from one row into the next
            columns = range(width)
        if len(rows) * len(columns) > _SLAB_ELEMENTS and out.numel() > 1:
            dim = reaches.index(max(reaches))
            one, other = out.tensor_split(2, dim)
            self._fill(one, strides, offset)
            self._fill(other, strides, offset + one.shape[dim] * strides[dim])
            return
        steps = [stride // width * len(columns) + stride % width for stride in strides]
        block = self._block(rows, slice(columns.start, columns.stop))
        out.copy_(block.as_strided(out.shape, steps, first_column - columns.start))

    def _block(self, rows: range, columns: slice) -> Tensor:
        """Return merged rows, which are counted on through the matrices of a stack."""
        height, parts = self._stack.shape[1], []
        for matrix in range(rows.start // height, (rows.stop - 1) // height + 1):
            own = slice(max(rows.start - matrix * height, 0), rows.stop - matrix * height)
            part = self._stack[matrix, own, columns].clone()
            for left, right, scale, dtype in self._terms:
                product = left[matrix, own].float() @ right[matrix, :, columns].float()
                part += product.mul_(scale).to(dtype)
            parts.append(part)
        return (parts[0] if len(parts) == 1 else load("torch").cat(parts)).contiguous()


class MergingArrays(TorchArrays):
    """Tensors on any device, of which a source may be `Merged`."""

    def __init__(self, device: Any) -> None:
        super().__init__(device, check_device=None)

    def source(self, port: Port, array: Tensor, like: Tensor) -> Tensor:
        if isinstance(array, Merged):
            super().source(port, array.base, like)
            return array
        return super().source(port, array, like)
