"""A ZeRO checkpoint for another number of ranks, as `engine.save_checkpoint` would have written it.

Each file is an old rank's, edited. Only what depends on the number of ranks is replaced: the flat
buffers and the tables that describe them. The loss scaler, the scheduler and the client's own
state are copied, whatever they are.
"""

from __future__ import annotations

import math
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import Any

from placements.errors import brief
from placements.regions import Shape
from planner.checkpoint.folders.assets import assets_in
from planner.checkpoint.folders.finding import find
from planner.checkpoint.folders.names import files_beside
from planner.checkpoint.folders.run_folders import last_step
from planner.checkpoint.formats.deepspeed_states import (
    MASTERS,
    MASTERS_OF_3,
    parameter_groups,
    zero_state,
)
from planner.checkpoint.formats.deepspeed_zero import rank_files
from planner.checkpoint.formats.flat_buffers import ZeroGroup, share_of
from planner.checkpoint.formats.optimizers.deepspeed import (
    buffer_states,
    inner_optimizer,
    moment_keys,
)
from planner.checkpoint.formats.optimizers.state_dicts import numbers_by_group
from planner.checkpoint.formats.tensorfile import data_size
from planner.checkpoint.formats.unpickling.exact import Size
from planner.checkpoint.formats.unpickling.torch_file import is_tensor, plain_shape
from planner.checkpoint.formats.unpickling.values import count, fields, sequence
from planner.checkpoint.output.interface import Receipts, Writer
from planner.checkpoint.output.torch_files.pickling import instance, ordered
from planner.checkpoint.output.torch_files.zips import Original, Storage, tensor_in, tensor_of
from planner.checkpoint.output.trainers import Job
from planner.checkpoint.output.trainers.rank_saves import (
    RankSavesWriter,
    flat_part,
    note_left_behind,
)
from planner.checkpoint.output.trainers.zero_buffers import aligned_gaps, round_robin, sub_groups
from planner.checkpoint.storage.files import absolute, listing
from planner.errors import PlanError
from planner.model.optimizer_state import state_name
from planner.model.pieces import StoredArray

VERSIONS = (0, 14), (0, 20)  # the oldest and the newest whose loaders were tried
_DEFAULT_SUB_GROUP = 10**9
_LATEST = "latest"
_ADDRESS = "deepspeed.utils.tensor_fragment.fragment_address"
# What DeepSpeed, transformers' Trainer and accelerate keep beside a step's folder.
_BESIDE = re.compile(
    r"zero_to_\w+\.py|trainer_state\.json|training_args\.bin|scaler\.pt|rng_state\.pth|"
    r"(scheduler|sampler|dl_state_dict|custom_checkpoint)(_[0-9]+)?\.(pt|bin|pkl)"
)
# What lies there too, and the output has in a form of its own.
_REMADE = re.compile(
    r"latest|config\.json|rng_state.*\.pth|random_states_.*\.pkl|"
    r"(pytorch_)?model.*\.(safetensors|bin)(\.index\.json)?"
)


def writer_for(job: Job) -> Writer:
    """Refuse any input but ZeRO's own files."""
    found = job.source.contents.format
    if found == "DeepSpeed":
        raise PlanError(f"{job.given.path} has no ZeRO, so any number of ranks loads it as it is")
    if found != "DeepSpeed ZeRO":
        raise PlanError(
            f"--as deepspeed cuts a ZeRO checkpoint anew, and {job.given.path} is none ({found}); "
            "to start DeepSpeed from its weights, write them with --hf or --merge"
        )
    return ZeroWriter(job)


class ZeroWriter(RankSavesWriter):
    """Writes a step's folder, and then the file `latest` that names it."""

    last = _LATEST

    def __init__(self, job: Job) -> None:
        super().__init__(job.source, job.progress)
        self._settings, self._ranks = job.settings, job.settings["dp"]
        folder = find(job.given.path).start
        run, self._tag = posixpath.split(absolute(folder))
        optimizers, models = (list(paths.values()) for paths in rank_files(folder))
        self._old_ranks = len(optimizers)
        model, optimizer = (Original(it[0], job.source.contents) for it in (models, optimizers))
        self._model = fields(model.value, model.path)
        state = zero_state(optimizer.value, optimizer.path)
        self._check(state, model.path, optimizer.path)
        self._moments = moment_keys(buffer_states(state, optimizer.path), optimizer.path)
        self._old = parameter_groups(self._model.get("param_shapes"), model.path)
        self._is_stage_3 = MASTERS_OF_3 in state
        if self._is_stage_3:
            self._sub_groups = self._new_sub_groups(model, state)
            self._buffers = [buffer for group in self._sub_groups for buffer in group]
        else:
            self._groups = self._new_groups(model, state)
            self._buffers = [group.shapes for group in self._groups]
        prefixes = [f"zero_pp_rank_{rank}_" for rank in range(self._ranks)]
        start = "bf16_" if posixpath.basename(optimizers[0]).startswith("bf16_") else ""
        names = [f"{self._tag}/{start}{it}mp_rank_00_optim_states.pt" for it in prefixes]
        self.add_files(names, optimizers, self._edit_optimizer)
        prefixes = prefixes if self._is_stage_3 else [""]
        names = [f"{self._tag}/{it}mp_rank_00_model_states.pt" for it in prefixes]
        self.add_files(names, models, self._edit_model)
        others = [posixpath.join(folder, name) for name in listing(folder)]
        if posixpath.basename(last_step(run) or "") == self._tag:  # or they are of another step
            job.small.update(self._files_beside(run))
            others += [it for name, it in files_beside(run).items() if not _REMADE.fullmatch(name)]
        note_left_behind(job, others)

    def describe(self, receipts: Receipts) -> dict[str, Iterable[bytes]]:
        return {_LATEST: [self._tag.encode()]}

    def _check(self, state: dict[Any, Any], model_path: str, path: str) -> None:
        """Refuse what a new number of ranks would change in ways that are not known here."""
        version = self._model.get("ds_version")
        numbers = re.match(r"([0-9]{1,9})\.([0-9]{1,9})", version if type(version) is str else "")
        if not numbers or not VERSIONS[0] <= tuple(map(int, numbers.groups())) <= VERSIONS[1]:
            known = " to ".join(".".join(map(str, it)) for it in VERSIONS)
            which = brief(version) if type(version) is str else "of no known version"
            raise PlanError(
                f"{model_path} is from DeepSpeed {which}, and --as deepspeed writes only for "
                f"{known}; its own ds_to_universal.py also changes the number of ranks"
            )
        if count(self._model.get("dp_world_size"), model_path) != self._old_ranks:
            raise PlanError(
                f"{model_path} is of more ranks than the {self._old_ranks} that share each "
                "parameter, as with MiCS, which --as deepspeed does not write"
            )
        if state.get("ds_zero_partition_groups"):
            raise PlanError(f"{path} is of AutoEP, which --as deepspeed does not write")

    def _setting(self, key: str) -> Any:
        """Return a setting of `zero_optimization`: 0 if it is left out, None if it is not known."""
        return self._settings.get(key, self._saved_setting(key))

    def _saved_setting(self, key: str) -> Any:
        if not isinstance(config := self._model.get("ds_config"), dict):
            return None  # older versions saved just the path of a config file
        zero = config.get("zero_optimization")
        value = zero.get(key, 0) if isinstance(zero, dict) else 0
        return value if isinstance(value, int | float) and math.isfinite(value) else None

    def _dtypes(self, model: Original) -> dict[str, str]:
        """Return the type that each parameter is trained in."""
        module = fields(self._model.get("module"), model.path)
        tensors = {name: it for name, it in module.items() if plain_shape(it) is not None}
        return {name: model.saved.code_of(tensor) for name, tensor in tensors.items()}

    def _new_groups(self, model: Original, state: dict[Any, Any]) -> list[ZeroGroup]:
        """Stages 1 and 2: undo the old order of each group, and give it the new one."""
        # The optimizer for bfloat16 records no stage, and has neither of these settings.
        is_round_robin = "zero_stage" in state and self._is_round_robin(model)
        old_gaps = state.get("param_alignment_paddings") or [[0] * len(it) for it in self._old]
        is_aligned = "param_alignment_paddings" in state and (
            self._setting("parameter_alignment") or any(map(any, old_gaps))
        )
        dtypes, groups = self._dtypes(model), []
        self._in_model_order: list[list[str]] = []
        for old, gaps in zip(self._old, old_gaps):
            names = first = list(old)
            if is_round_robin:
                first = [it for _, it in sorted(zip(round_robin(len(old), self._old_ranks), old))]
                names = [first[number] for number in round_robin(len(old), self._ranks)]
            multiple = 16 // data_size(dtypes.get(first[0], "F32"), ()) if is_aligned else 1
            if aligned_gaps(list(old.values()), multiple) != list(gaps):
                raise PlanError(f"the parameters in {model.path} are padded in an unknown way")
            shapes = {name: old[name] for name in names}
            groups.append(
                ZeroGroup(shapes, aligned_gaps(list(shapes.values()), multiple), self._ranks)
            )
            self._in_model_order.append(first)
        return groups

    def _is_round_robin(self, model: Original) -> bool:
        """Tell whether the run has `round_robin_gradients`."""
        if (setting := self._setting("round_robin_gradients")) is not None:
            saved = self._saved_setting("round_robin_gradients")
            if saved is not None and bool(saved) != bool(setting):
                raise PlanError(
                    f"the config in {model.path} has round_robin_gradients={int(bool(saved))}, and "
                    "the new run must have the same; leave that setting out of --as"
                )
            return bool(setting)
        places = {name: at for at, name in enumerate(fields(self._model["module"], model.path))}
        for group in self._old:
            order = [places.get(name, -1) for name in group]
            if 1 < self._old_ranks < len(order) and order == sorted(set(order)):
                return False  # it would have mixed these
        raise PlanError(
            f"{model.path} does not have the run's config, so add its round_robin_gradients, as "
            f"in --as deepspeed:dp={self._ranks},round_robin_gradients=0"
        )

    def _new_sub_groups(
        self, model: Original, state: dict[Any, Any]
    ) -> list[list[dict[str, Shape]]]:
        """Stage 3: return each group's new buffers."""
        size = math.ceil(self._setting("sub_group_size") or _DEFAULT_SUB_GROUP)
        dtypes, left, found = self._dtypes(model), iter(self._old), []
        for numbers in numbers_by_group(inner_optimizer(state), model.path):
            old = [next(left) for _ in numbers]
            shapes = {name: shape for buffer in old for name, shape in buffer.items()}
            is_as_expected = sub_groups(shapes, dtypes, self._old_ranks, size) == old
            if not is_as_expected and "sub_group_size" not in self._settings:
                raise PlanError(
                    f"the buffers in {model.path} are not those of a sub_group_size of {size}; "
                    f"add the run's own, as in --as deepspeed:dp={self._ranks},sub_group_size=N"
                )
            found.append(sub_groups(shapes, dtypes, self._ranks, size))
        return found

    def _edit_model(self, original: Original, rank: int) -> None:
        state = fields(original.value, original.path)
        state["dp_world_size"] = self._ranks
        if rank and state.get("shared_params"):  # only rank 0 lists the ties
            state["shared_params"] = {}
        state["param_shapes"] = [
            ordered({name: Size(shape) for name, shape in buffer.items()})
            for buffer in self._buffers
        ]
        if self._is_stage_3 and state.get("frozen_param_fragments"):
            fragments = fields(state["frozen_param_fragments"], original.path)
            for name in fragments:
                fragments[name] = tensor_of(self._share(name, rank), self.source.tensors[name].code)

    def _share(self, name: str, rank: int) -> StoredArray:
        """Stage 3: return a rank's part of a tensor."""
        share = share_of([self.source.tensors[name].layout.shape], self._ranks)
        return flat_part(self.source, [(name, 0)], rank * share, share)

    def _edit_optimizer(self, original: Original, rank: int) -> None:
        state = zero_state(original.value, original.path)
        ranks = state["partition_count"]
        state["partition_count"] = (
            [self._ranks] * len(ranks) if type(ranks) is list else self._ranks
        )
        edit = self._edit_stage_3 if self._is_stage_3 else self._edit_groups
        known = edit(original, state, rank)
        for key, value in state.items():
            if key not in known and any(
                is_tensor(it) and plain_shape(it) != () for _, it in original.saved.leaves(value)
            ):
                raise PlanError(
                    f"{original.path} has tensors under {brief(key)}, and how they depend on the "
                    "number of ranks is not known"
                )

    def _edit_groups(self, original: Original, state: dict[Any, Any], rank: int) -> set[str]:
        """Stages 1 and 2. Return the keys that have the new buffers."""
        is_elastic = isinstance(state["base_optimizer_state"], list)
        keeps_padding = "zero_stage" not in state  # the optimizer for bfloat16

        def buffer(group: ZeroGroup, key: str, is_padded: bool) -> Any:
            starts = [(state_name(name, key) if key else name, at) for name, at in group.starts()]
            length = group.share - (0 if is_padded else group.padding(rank))
            array = flat_part(self.source, starts, rank * group.share, length)
            return tensor_of(array, self.source.tensors[starts[0][0]].code)

        state[MASTERS] = [buffer(group, "", keeps_padding) for group in self._groups]
        for group, each in zip(self._groups, buffer_states(state, original.path)):
            each.update({key: buffer(group, key, not is_elastic) for key in self._moments})
        paddings = [group.padding(rank) for group in self._groups]
        if keeps_padding:  # it books all of the padding to the last rank
            is_last = rank == self._ranks - 1
            paddings = [it.share * it.ranks - it.used if is_last else 0 for it in self._groups]
        state["group_paddings"] = paddings
        if "param_alignment_paddings" in state:
            state["param_alignment_paddings"] = [group.gaps for group in self._groups]
        state["param_slice_mappings"] = [
            ordered(dict(_addresses(group, order, rank)))
            for group, order in zip(self._groups, self._in_model_order)
        ]
        return {MASTERS, "base_optimizer_state"}

    def _edit_stage_3(self, original: Original, state: dict[Any, Any], rank: int) -> set[str]:
        """Return the keys that have the new buffers."""

        def buffer(shapes: dict[str, Shape], key: str) -> Any:
            names = [state_name(name, key) if key else name for name in shapes]
            length = sum(share_of([shape], self._ranks) for shape in shapes.values())
            code = self.source.tensors[names[0]].code
            storage = Storage(code, length, lambda: (self._share(name, rank) for name in names))
            return tensor_in(storage, (length,))

        state[MASTERS_OF_3] = [buffer(shapes, "") for shapes in self._buffers]
        inner = fields(state["optimizer_state_dict"], "the optimizer")
        was_in = {name: number for number, shapes in enumerate(self._old) for name in shapes}
        old, inner["state"] = buffer_states(state, original.path), {}
        for number, shapes in enumerate(self._buffers):
            if scalars := old[was_in[next(iter(shapes))]]:
                # An optimizer counts its steps in place, so two buffers must not share one counter.
                own = {key: original.unshared(value) for key, value in scalars.items()}
                inner["state"][number] = own | {key: buffer(shapes, key) for key in self._moments}
        numbers = iter(range(len(self._buffers)))
        for group, buffers in zip(sequence(inner["param_groups"], "the groups"), self._sub_groups):
            fields(group, "a group")["params"] = [next(numbers) for _ in buffers]
        return {MASTERS_OF_3, "optimizer_state_dict"}

    def _files_beside(self, run: str) -> dict[str, str]:
        """Return the small files of the run's folder, with a random state for each new rank."""
        files = files_beside(run)
        found = assets_in(run) | {name: it for name, it in files.items() if _BESIDE.fullmatch(name)}
        for rank in range(self._ranks):
            old = rank % self._old_ranks
            names = {
                _trainers_rng(rank, self._ranks): _trainers_rng(old, self._old_ranks),
                f"random_states_{rank}.pkl": f"random_states_{old}.pkl",
            }
            found |= {new: files[name] for new, name in names.items() if name in files}
        return found


def _trainers_rng(rank: int, ranks: int) -> str:
    return f"rng_state_{rank}.pth" if ranks > 1 else "rng_state.pth"


def _addresses(group: ZeroGroup, order: list[str], rank: int) -> Iterator[tuple[str, Any]]:
    """Yield where a rank's share has a part of each parameter, which ds_to_universal.py reads."""
    starts, low = dict(group.starts()), rank * group.share
    for name in order:
        first = max(starts[name], low)
        stop = min(starts[name] + math.prod(group.shapes[name]), low + group.share)
        if first < stop:
            yield name, instance(_ADDRESS, {"numel": stop - first, "start": first - low})
