"""verl's FSDP checkpoint for another number of ranks: each one's model, optimizer and extra state.

Each file is an old rank's, edited. A DTensor gets the new rank's shard and its place in the new
mesh, and one of FSDP1's flat moments gets the new rank's part. All the rest is copied.
"""

from __future__ import annotations

import itertools
import math
import posixpath
import re
from typing import Any

from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.folders.assets import assets_in
from planner.checkpoint.folders.finding import find
from planner.checkpoint.folders.names import CONFIG, files_beside, read_json
from planner.checkpoint.formats.dtensors import is_sharded, mesh_of, mesh_shape, spec_of
from planner.checkpoint.formats.flat_buffers import share_of
from planner.checkpoint.formats.optimizers.state_dicts import is_moment, states_in_order
from planner.checkpoint.formats.optimizers.verl import numbering, tied_parameters
from planner.checkpoint.formats.unpickling.torch_file import inner_tensor, is_tensor
from planner.checkpoint.formats.unpickling.values import count, described, fields, is_a, sequence
from planner.checkpoint.output.interface import Writer
from planner.checkpoint.output.torch_files.pickling import call, instance
from planner.checkpoint.output.torch_files.zips import Original, tensor_of
from planner.checkpoint.output.trainers import Job
from planner.checkpoint.output.trainers.meshes import NewMesh
from planner.checkpoint.output.trainers.rank_saves import (
    RankSavesWriter,
    flat_part,
    note_left_behind,
)
from planner.checkpoint.storage.files import absolute, is_file, is_folder, listing
from planner.errors import PlanError
from planner.model.optimizer_state import state_name
from planner.model.pieces import Piece, StoredArray

_MODEL_FILE = re.compile(r"model_world_size_([0-9]{1,9})_rank_0\.pt")
_SETTINGS, _ASSETS, _LORA = "fsdp_config.json", "huggingface", "lora_train_meta.json"
_LOADER = "data.pt"  # beside the roles' folders


def writer_for(job: Job) -> Writer:
    """Refuse any input but verl's own files."""
    folder, kind = find(job.given.path).start, job.source.contents.format
    files = files_beside(folder) if kind == "torch.save of each rank" else {}
    if (match := next(filter(None, map(_MODEL_FILE.fullmatch, files)), None)) is None:
        raise PlanError(
            f"--as verl cuts a checkpoint of verl's FSDP anew, and {job.given.path} has no "
            f"model_world_size_N_rank_0.pt ({kind}); to start verl from its weights, use --hf"
        )
    return VerlWriter(job, folder, files, int(match[1]))


class VerlWriter(RankSavesWriter):
    """Writes the folder of one role, such as `actor`."""

    def __init__(self, job: Job, folder: str, files: dict[str, str], old_ranks: int) -> None:
        super().__init__(job.source, job.progress)
        ranks, contents = job.settings["dp"], job.source.contents
        originals = {
            it: _originals(it, files, old_ranks) for it in ("model", "optim", "extra_state")
        }
        model = Original(originals["model"][0], contents)
        self._ties = tied_parameters(model.saved)
        if not self._ties:
            raise PlanError(
                f"{model.path} has no DTensors, as after FSDP1 on one rank or with no device mesh, "
                "so --as verl cannot tell parameters from buffers"
            )
        self._mesh = self._new_mesh(model, ranks, job.settings.get("fsdp_size"))
        settings = read_json(files[_SETTINGS], contents.budget) if _SETTINGS in files else {}
        settings = settings if isinstance(settings, dict) else {}
        version = settings.get("FSDP_version")
        if version not in (None, 1, 2):
            raise PlanError(f"{files[_SETTINGS]} has FSDP_version {described(version)}, not 1 or 2")
        if originals["optim"]:
            optimizer = Original(originals["optim"][0], contents)
            self._numbering = numbering(model.saved, optimizer.saved, contents)
            version = 1 if self._numbering.shards else version
        # With one shard, FSDP1's state dict has plain tensors.
        self._is_plain = version == 1 and self._mesh.shape[-1] == 1
        edits = {"model": self._edit_model, "optim": self._edit_optimizer}
        for kind, paths in originals.items():
            if paths:
                names = [f"{kind}_world_size_{ranks}_rank_{rank}.pt" for rank in range(ranks)]
                self.add_files(names, paths, edits.get(kind, lambda original, rank: None))
        self.last = f"model_world_size_{ranks}_rank_0.pt"
        if not originals["optim"]:
            job.notes.append(f"{folder} has no optimizer's files, so the output has none either")
        _add_small_files(job, folder, files)
        others = (name for name in listing(folder) if name not in (_SETTINGS, _ASSETS, CONFIG))
        note_left_behind(job, (posixpath.join(folder, name) for name in others))
        if settings:
            job.small[_SETTINGS] = settings | {"world_size": ranks}

    def _new_mesh(self, model: Original, ranks: int, fsdp_size: int | None) -> NewMesh:
        """Return the mesh that verl would make. A run with replicas keeps its `fsdp_size`."""
        leaf = fields(model.value, model.path)[next(iter(self._ties))]
        what, mesh = f"the mesh in {model.path}", mesh_of(leaf, f"a DTensor in {model.path}")
        old = mesh_shape(mesh, model.saved, "the mesh", what)
        if fsdp_size is None:
            fsdp_size = old[1] if len(old) == 2 else ranks
        if not 0 < fsdp_size < ranks:  # no replicas
            return NewMesh((ranks,), mesh, old, what)
        if ranks % fsdp_size:
            raise PlanError(
                f"{ranks} ranks are not whole replicas of fsdp_size={fsdp_size}; give the "
                f"fsdp_size that the run will have, as in --as verl:dp={ranks},fsdp_size={ranks}"
            )
        return NewMesh((ranks // fsdp_size, fsdp_size), mesh, old, what)

    def _edit_model(self, original: Original, rank: int) -> None:
        state, shards = fields(original.value, original.path), dict[str, Any]()
        for name, leaf in state.items():
            if name in self._ties:
                first = self._ties[name]
                shards[first] = self._cut(leaf, first, rank, original, shards.get(first))
                if self._is_plain:
                    state[name] = shards[first]
            elif any(
                is_tensor(it) and is_sharded(it, original.saved)
                for _, it in original.saved.leaves(leaf)
            ):
                raise PlanError(f"{described(name)} in {original.path} is cut, and is no DTensor")

    def _edit_optimizer(self, original: Original, rank: int) -> None:
        for names, state in zip(
            self._numbering.names, states_in_order(original.value, original.path)
        ):
            for key in [key for key, value in state.items() if is_moment(key, value)]:
                own = [state_name(name, key) for name in names]
                if self._numbering.shards:
                    state[key] = self._part_of_unit(own, rank)
                else:
                    self._cut(state[key], own[0], rank, original)

    def _part_of_unit(self, names: list[str], rank: int) -> Any:
        """FSDP1: return a rank's share of some tensors that lie end to end."""
        shapes = [self.source.tensors[name].layout.shape for name in names]
        starts = list(zip(names, itertools.accumulate(map(math.prod, shapes), initial=0)))
        shards = self._mesh.shape[-1]
        share = share_of(shapes, shards)
        array = flat_part(self.source, starts, rank % shards * share, share)
        return tensor_of(array, self.source.tensors[names[0]].code)

    def _cut(self, leaf: Any, name: str, rank: int, original: Original, shard: Any = None) -> Any:
        """Make a DTensor a new rank's, and return its shard. A tied one is given its `shard`."""
        what = f"{tensor_named(name)} in {original.path}"
        state, spec = fields(inner_tensor(leaf, what), what), spec_of(leaf, what)
        *above, last = sequence(spec["placements"], what, 1)
        if not is_a(last, "Shard") or not all(is_a(it, "Replicate") for it in above):
            placements = ", ".join(described(it).rpartition(".")[2] for it in (*above, last)[:8])
            raise PlanError(f"{what} is placed as {placements}, and --as verl writes only for FSDP")
        dim = count(fields(last, what)["dim"], what)
        state["_local_tensor"] = shard = shard or self._shard(name, dim, rank)
        if len(self._mesh.shape) == 1:
            spec["placements"] = (last,)
        elif above:
            spec["placements"] = above[0], last
        else:  # the old run had no replicas, so take that class from the module of Shard
            spec["placements"] = instance(f"{last.name.removesuffix('Shard')}Replicate", None), last
        if spec.get("shard_order"):
            entry = sequence(spec["shard_order"], what, 1)[0]
            entry.args = dim, (len(self._mesh.shape) - 1,)
        if "_hash" in spec:
            spec["_hash"] = None
        self._mesh.replace(spec["mesh"], rank, what)
        _move_to_cpu(leaf, what)
        return shard

    def _shard(self, name: str, dim: int, rank: int) -> Any:
        """Return a rank's part of a tensor, as torch.chunk cuts it."""
        layout, code, _ = self.source.tensors[name]
        shards, length = self._mesh.shape[-1], layout.shape[dim]
        step = -(-length // shards)
        box = [(0, each) for each in layout.shape]
        box[dim] = min(rank % shards * step, length), min((rank % shards + 1) * step, length)
        piece = Piece(name, tuple(box), (0,) * len(box), tuple(range(len(box))))
        pieces = () if 0 in piece.shape else (piece,)
        return tensor_of(StoredArray(name, piece.shape, layout.dtype, pieces), code)


def _originals(kind: str, files: dict[str, str], ranks: int) -> list[str]:
    """Return each old rank's file of one kind, or [] if that kind was not saved."""
    names = [f"{kind}_world_size_{ranks}_rank_{rank}.pt" for rank in range(ranks)]
    if len(lost := [name for name in names if name not in files]) == ranks:
        return []
    if lost:
        folder = posixpath.dirname(next(iter(files.values())))
        raise CheckpointError(f"{posixpath.join(folder, lost[0])} is missing")
    return [files[name] for name in names]


def _move_to_cpu(leaf: Any, what: str) -> None:
    """Have a DTensor say that it is on the CPU, as its shard does, and as when verl offloads."""
    if not is_a(leaf, "_rebuild_from_type_v2"):
        raise PlanError(f"{what} is made by {described(leaf)}, which --as verl does not write")
    function, kind, args, state = leaf.args
    args = tuple([call("torch.device", "cpu") if is_a(it, "device") else it for it in args])
    leaf.args = function, kind, args, state


def _add_small_files(job: Job, folder: str, files: dict[str, str]) -> None:
    """Keep the config and the tokenizer where verl has them."""
    if is_folder(inner := posixpath.join(folder, _ASSETS)):
        assets = assets_in(inner) | {
            it: to for it, to in files_beside(inner).items() if it == CONFIG
        }
        job.small.update({f"{_ASSETS}/{name}": path for name, path in assets.items()})
        if CONFIG in assets and CONFIG not in files:
            job.small.pop(CONFIG, None)
    else:  # as in versions before 0.4
        job.small.update(assets_in(folder))
    if _LORA in files:
        job.small[_LORA] = files[_LORA]
    if is_file(loader := posixpath.join(posixpath.dirname(absolute(folder)), _LOADER)):
        job.notes.append(
            f"copy {loader} to the folder above the output, or verl starts its data anew"
        )
