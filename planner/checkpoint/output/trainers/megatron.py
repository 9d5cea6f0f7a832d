"""Megatron's torch_dist: a distributed checkpoint of whole tensors, which it loads at any degrees.

The `megatron-dist` rules say how the tensors are named, fused and stacked. Its loader needs three
more things: two small files, and an `_extra_state` for each module that can keep FP8 statistics.
"""

from __future__ import annotations

import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from planner.checkpoint.folders.names import MEGATRON_BACKENDS, MEGATRON_VALUES
from planner.checkpoint.formats.tensorfile import FLOATS
from planner.checkpoint.formats.torch_distributed import IS_INTERLEAVED
from planner.checkpoint.inputs.selection import names_text
from planner.checkpoint.inputs.translation import fit_to_forms, translate_for
from planner.checkpoint.output.interface import Receipts, Writer
from planner.checkpoint.output.torch_files.zips import TorchZip
from planner.checkpoint.output.trainers import Job
from planner.checkpoint.output.trainers.dcp_files import DcpWriter
from planner.errors import PlanError
from planner.model.pieces import StoredArray
from planner.model.rules.rules import Rules

_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
_RULES = "megatron-dist"
_FUSED_NORM = "layer_norm_weight"


class MegatronWriter(DcpWriter):
    """Adds the files by which Megatron knows the format."""

    small = (MEGATRON_VALUES, MEGATRON_BACKENDS)

    def describe(self, receipts: Receipts) -> dict[str, Iterable[bytes]]:
        # Whatever common.pt holds is added to the loaded state dict, where a model would refuse it.
        common = TorchZip({}, "common").parts(lambda array: ())
        backends = [json.dumps(_BACKENDS).encode()]
        return dict(zip(self.small, (common, backends))) | super().describe(receipts)


def writer_for(job: Job) -> Writer:
    """Write the model's weights. Megatron starts its optimizer anew from them."""
    source, given = job.source, job.given
    if not given.config:
        raise PlanError("--as megatron needs the model's config.json; give --config")
    if source.contents.args.get("rotary_interleaved") and "rotary_interleaved" not in job.settings:
        raise PlanError(
            f"{given.path} is of a run with --rotary-interleaved; give --as "
            "megatron:rotary_interleaved=1 if the new run has it too, and =0 if it does not"
        )
    rules = _rules(job, job.settings)
    model = given.check(source, rules, allow_partial=True).model
    job.notes.extend(translate_for(source, model, rules))
    if quantised := [name for name, it in source.tensors.items() if it.code not in FLOATS]:
        raise PlanError(
            f"{names_text(quantised)} are quantised, and Megatron would load them without their "
            "scales; give a copy of the model in bfloat16"
        )
    if "numbered_layers" not in job.settings and _has_unlike_layers(source.tensors, rules):
        rules = _rules(job, {**job.settings, "numbered_layers": 1})
    stored, _ = fit_to_forms(source, rules)
    arrays = stored.arrays(rules.mesh.rank_ids[0])
    aliases = {other: name for name in arrays for other in _other_names(name, rules)}
    stacked = {name: _stacked_dims(array) for name, array in arrays.items()}
    stacked |= {other: stacked[name] for other, name in aliases.items()}
    states = dict.fromkeys(_extra_states(stacked), [None])  # noqa: RUF024
    writer = MegatronWriter(source, arrays.values(), aliases, states, job.progress)
    if job.settings.get("rotary_interleaved"):
        writer.more_fields[IS_INTERLEAVED] = True
    return writer


def _rules(job: Job, settings: Mapping[str, int]) -> Rules:
    sizes = ",".join(f"{key}={value}" for key, value in settings.items())
    return Rules.load(f"{_RULES}:{sizes}" if sizes else _RULES, config=job.given.config)


def _has_unlike_layers(names: Iterable[str], rules: Rules) -> bool:
    """Tell whether layers differ, as dense and sparse ones do, so that Megatron numbers them."""
    stages = rules.pipeline_stages
    tensors = Counter(map(stages.layer_of, names) if stages else ())
    return len({count for layer, count in tensors.items() if layer is not None}) > 1


def _other_names(name: str, rules: Rules) -> Iterator[str]:
    """Yield a norm's other name. It depends on the layer spec whether the next linear has it."""
    if (slot := rules.forms.slot_of_stored(name)) is not None:
        names = [slot.stored_name(it, dict(slot.numbers)) for it in slot.form.spellings]
        if any(it.endswith(_FUSED_NORM) for it in names):
            yield from (it for it in names if it != name)


def _stacked_dims(array: StoredArray) -> tuple[int, ...]:
    """Return how many layers and experts an array stacks."""
    return array.shape[: len(array.shape) - len(array.pieces[0].box)]


def _extra_states(stacked: Mapping[str, tuple[int, ...]]) -> Iterator[str]:
    """Yield a key for each module of each layer and expert. Megatron passes over those it lacks."""
    modules = {name.rpartition(".")[0]: counts for name, counts in stacked.items()}
    for module, counts in list(modules.items()):
        if module.endswith(".linear_proj"):
            modules[module.removesuffix("linear_proj") + "core_attention"] = counts
    for module, counts in modules.items():
        total = ".".join(map(str, counts or (1,)))
        for place in itertools.product(*map(range, counts or (1,))):
            yield f"{module}._extra_state/shard_{'.'.join(map(str, place))}_{total}"
