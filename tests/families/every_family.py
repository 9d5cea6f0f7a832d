"""Every family that transformers can build small, judged by transformers.

    python -m tests.families.every_family [MODEL_TYPE...]

It prints how many families pass each trial, and fails on any wrong result or too few passes.
"""

import collections
import copy
import json
import os
import random
import sys
import tempfile
import traceback
import warnings
import zlib
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers.distributed.tensor_parallel import apply_tensor_parallelism

from planner import PlanError
from planner.checkpoint import CheckpointError, convert, load_sharded, verify
from planner.interop.torch import load
from planner.model import Rules, plan_model
from planner.model.families import read_config
from planner.model.families.files import model_types
from tests.families.tiny import MODEL_TYPES, tiny

PREFIXES = ["model.", "app.model.", "module._orig_mod.", "state_dict.model."]
LEAST = 245
TRIALS = ("hf", "class_unnamed", "a_weight_gone", "from_config", "auto", "load", "as_dcp")


def published(state):
    """Take out the one name by which published towers differ from those of a new model."""
    return {name.replace("vision_model.", ""): it for name, it in state.items()}


def assert_same(found, expected):
    assert found.keys() == expected.keys(), sorted(found.keys() ^ expected.keys())[:4]
    wrong = [name for name in found if not torch.equal(found[name], expected[name])]
    assert not wrong, wrong[:4]


class Trials:
    """One model, with its files as `save_pretrained` and as a trainer write them."""

    def __init__(self, model, home):
        self.model, self.home = model, home
        self.rng = random.Random(zlib.crc32(model.config.model_type.encode()))
        model.save_pretrained(home / "saved")
        self.saved = safetensors.torch.load_file(home / "saved/model.safetensors")
        self.state = model.state_dict()
        self.bare = self.written(self.state, "bare", as_dcp=True)

    def written(self, state, name, as_dcp=False):
        (folder := self.home / name).mkdir(exist_ok=True)
        if as_dcp:
            dcp.save(state, checkpoint_id=folder, no_dist=True)
        else:
            copies = {name: it.clone().contiguous() for name, it in state.items()}
            safetensors.torch.save_file(copies, folder / "model.safetensors")
        self.model.config.save_pretrained(folder)
        return folder

    def hf(self):
        prefix, first = self.rng.choice(PREFIXES), next(iter(self.state))
        prefixed = {prefix + name: it for name, it in self.state.items()}
        prefixed[f"optimizer.state.{first}.exp_avg"] = self.state[first]
        for folder in (self.bare, self.written(prefixed, "prefixed"), self.home / "saved"):
            convert(folder, out := self.home / f"hf-{folder.name}", hf=True)
            found = safetensors.torch.load_file(out / "model.safetensors")
            assert_same(published(found), published(self.saved))
        # The output is loaded whole, and as the same model.
        loaded, report = type(self.model).from_pretrained(out, output_loading_info=True)
        assert not report["missing_keys"], sorted(report["missing_keys"])[:4]
        ours, theirs = (it.config.get_text_config().to_dict() for it in (loaded, self.model))
        assert ours.get("rope_parameters") == theirs.get("rope_parameters")

    def class_unnamed(self):
        """A config that was saved by itself names no class. We may name only the right one."""
        name = type(self.model).__name__
        if not self.model.can_generate():
            return
        config = json.loads((self.bare / "config.json").read_text())
        config |= {"architectures": None}
        (path := self.home / "unnamed.json").write_text(json.dumps(config))
        convert(self.bare, out := self.home / "hf-unnamed", hf=True, config=path)
        found = json.loads((out / "config.json").read_text())["architectures"]
        assert found == [name] or (found is None and not name.endswith("ForCausalLM")), found

    def a_weight_gone(self):
        weights = dict(self.model.named_parameters(remove_duplicate=False))
        unsaved = getattr(self.model, "_keys_to_ignore_on_save", None) or ()
        lost = weights[self.rng.choice(sorted(weights.keys() - set(unsaved)))]
        in_memory = {n: it for n, it in self.state.items() if weights.get(n) is not lost}
        matrices = [name for name, it in self.saved.items() if it.ndim > 1 and len(it) > 1]
        name = self.rng.choice(sorted(matrices))
        for state in (in_memory, {n: it for n, it in self.saved.items() if n != name}):
            folder = self.written(state, "lacking")
            for attempt in (verify, lambda it: convert(it, self.home / "never", hf=True)):
                try:
                    attempt(folder)
                except CheckpointError:
                    continue
                raise AssertionError(f"accepted without {name!r} or a weight of {lost.shape}")

    def from_config(self):
        config = self.home / "saved/config.json"
        rules = [Rules.load(it, config=config) for it in ("auto", "auto:dp=2")]
        found = {name: it.src.shape for name, it in plan_model(config, *rules).tensors.items()}
        assert published(found) == published({n: it.shape for n, it in self.saved.items()})

    def auto(self):
        """Rank 1 gets the very values that transformers gives it, unless the cuts are shipped."""
        ours = load_sharded(self.bare, "auto:tp=2", rank=1)
        text = read_config(self.bare)["model_type"]
        if text in model_types() and self.model.config.model_type != "kimi_k25":
            return
        model = copy.deepcopy(self.model)
        for module in model.modules():  # transformers cuts a model before it ties it
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, copy.deepcopy(weight))
        dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
        try:
            model._mesh_manager, plan = None, model._expand_parallel_plan(model.tp_plan)
            plan = {name: it for name, it in plan.items() if it != "moe_tp_experts"}  # cuts nothing
            apply_tensor_parallelism(model, dist.init_device_mesh("cpu", (2,)), plan)
            theirs = [
                it.to_local() if isinstance(it, DTensor) else it
                for it in model.state_dict().values()
            ]
        finally:
            dist.destroy_process_group()

        def values(tensors):
            return np.sort(np.concatenate([np.asarray(it, "float64").ravel() for it in tensors]))

        assert np.array_equal(values(ours.values()), values(theirs))

    def load(self):
        unsaved = getattr(self.model, "_keys_to_ignore_on_save", None) or ()
        for folder in (self.home / "saved", self.bare):
            model = emptied(self.model)
            kept = {n: it for n, it in model.state_dict().items() if n not in unsaved}
            load(folder, kept if unsaved else model)
            assert_same(kept, {name: self.state[name] for name in kept})

    def as_dcp(self):
        """torch's own loader finds every key of the state dict in what was saved by other names."""
        unsaved = getattr(self.model, "_keys_to_ignore_on_save", None) or ()
        for note in convert(self.home / "saved", out := self.home / "dcp", format="dcp").notes:
            if "keep the names that they have" in note:  # which counts as a refusal
                raise PlanError(note)
        kept = {n: torch.zeros_like(it) for n, it in self.state.items() if n not in unsaved}
        try:
            dcp.load(kept, checkpoint_id=out, no_dist=True)
        except dcp.CheckpointException as error:  # which is no Exception
            raise AssertionError(str(error)[-300:]) from None
        assert_same(kept, {name: self.state[name] for name in kept})


def emptied(model):
    model = copy.deepcopy(model)
    for tensor in model.state_dict().values():
        tensor.zero_()
    return model


def main(names):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    os.fsync = lambda descriptor: None
    counts, wrong = collections.Counter(), 0
    for model_type in names or MODEL_TYPES:
        with tempfile.TemporaryDirectory() as folder:
            try:
                trials = (model := tiny(model_type)) and Trials(model, Path(folder))
            except RuntimeError:
                continue  # transformers itself cannot save it at this size
            counts["built"] += bool(trials)
            for name in TRIALS if trials else ():
                try:
                    getattr(trials, name)()
                    counts[name] += 1
                except PlanError as error:
                    has_no_plan = name == "auto" and not model.tp_plan
                    counts["with no tp_plan"] += has_no_plan
                    if not has_no_plan:
                        print(f"refused {model_type} {name}: {str(error)[:300]}", flush=True)
                except Exception:
                    wrong += 1
                    print(f"WRONG {model_type} {name}: {traceback.format_exc(-2)}", flush=True)
    print(json.dumps(counts))
    counts["auto"] += counts["with no tp_plan"]
    too_few = not names and min(counts[it] for it in TRIALS if it != "a_weight_gone") < LEAST
    sys.exit(bool(wrong or too_few))


if __name__ == "__main__":
    main(sys.argv[1:])
