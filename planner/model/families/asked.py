"""Ask transformers about a family that we do not ship.

The model is built on the meta device, where it takes no memory. Its `state_dict()` then goes
through the steps of `save_pretrained`, and a trace shows what each saved tensor is made of.
"""

from __future__ import annotations

import contextlib
import json
import math
import re
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from placements.regions import Shape
from planner.errors import PlanError
from planner.extras import installing, load
from planner.model.families.family import Expected, Family, InMemory
from planner.model.families.versions import Saving
from planner.model.pieces import Piece, whole_piece
from planner.model.rules.patterns import one_of_each_kind
from planner.model.tensors import MAX_TENSORS
from planner.model.tracing import Trace, Untraceable

# The tables in which transformers has a class for each model_type, the likeliest first.
_TASKS = (
    "FOR_IMAGE_TEXT_TO_TEXT FOR_SEQ_TO_SEQ_CAUSAL_LM FOR_SPEECH_SEQ_2_SEQ FOR_MASKED_LM "
    "FOR_CAUSAL_LM FOR_SEQUENCE_CLASSIFICATION FOR_TOKEN_CLASSIFICATION FOR_QUESTION_ANSWERING "
    "FOR_IMAGE_CLASSIFICATION"
)
# These keys would make transformers fetch or run other code than its own.
_UNSAFE_KEYS = re.compile("auto_map|quantization_config|_implementation|use_pretrained_backbone")
_COUNTS = re.compile("(^|_)(layers?|depth|blocks|experts)$")
_MOST_OF_EACH = 10_000
_SPARE_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers")


class Unbuildable(PlanError):
    """transformers cannot describe a model."""


def classes_of(document: Mapping[str, Any]) -> list[str]:
    """Return the classes that a config might be for, starting with the one that it names."""
    try:
        transformers, auto = load("transformers"), load("transformers.models.auto.modeling_auto")
        load("torch")
    except PlanError:
        raise Unbuildable(
            f"transformers, which could describe it, is not installed (for the hf extra, run: "
            f"{installing('hf')})"
        ) from None
    model_type = document["model_type"]
    if model_type not in transformers.CONFIG_MAPPING:
        raise Unbuildable(f"transformers {transformers.__version__} does not know it either")
    tables = [getattr(auto, f"MODEL_{task}_MAPPING_NAMES", {}) for task in _TASKS.split()]
    listed = [table.get(model_type) for table in (*tables, auto.MODEL_MAPPING_NAMES)]
    stated = document.get("architectures")
    names = [it if isinstance(it, str) else it[0] for it in listed if it]
    # fully_shard puts FSDP before the name of a class.
    name = str(stated[0]).removeprefix("FSDP") if isinstance(stated, list) and stated else ""
    with contextlib.suppress(Exception):  # its module may need a package that is not there
        names = [name, *names] if hasattr(transformers, name) else names
    if not names:
        raise Unbuildable(f"transformers {transformers.__version__} has no class for it")
    return list(dict.fromkeys(names))


class AskedFamily(Family):
    """One class of transformers, built from one config.

    `arrays` has the shape of each tensor of its `state_dict()`, in order, and `tp_plan` is its own.
    """

    def __init__(self, document: Mapping[str, Any], class_name: str) -> None:
        super().__init__(document)
        self.class_name, safe = class_name, _safe(document)
        if class_name.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")):
            self.generator = class_name
        try:
            with _quietly_and_offline():
                self._describe(_built(safe, class_name))
        except Exception as error:  # a config may fail anywhere in transformers' code
            cause = " ".join(str(error).split())[:300].rstrip(".")
            raise Unbuildable(f"transformers cannot describe {class_name} by it: {cause}") from None

    def _describe(self, model: Any) -> None:
        state, self._saving = model.state_dict(keep_vars=True), Saving(model)
        self.arrays = {name: tuple(tensor.shape) for name, tensor in state.items()}
        self.is_wrapper = model.config.get_text_config() is not model.config
        self.embeddings: set[str] = set()
        self.tp_plan: dict[str, str] = dict(getattr(model, "tp_plan", None) or {})
        self._in_memory = self._traced(state)
        for name in one_of_each_kind(self.tensors):
            if not self._saving.is_loaded(name, state):
                raise PlanError(f"it would save {name!r}, and then not load it")
        self._spare = _any_of(self._saving.listed("_keys_to_ignore_on_load_unexpected"))
        text = model.config.get_text_config()
        extra = max([getattr(text, key, 0) or 0 for key in _SPARE_LAYERS])
        layers = getattr(text, "num_hidden_layers", 0) if extra else 0
        self._spare_layers = _any_of(rf"layers\.{layers + n}\." for n in range(extra))
        for when, key in (("always", "_strict"), ("float16", "")):
            patterns = [
                it.replace("*", ".*") for it in self._saving.listed(f"_keep_in_fp32_modules{key}")
            ]
            kept = filter(_any_of(patterns).search, self._in_memory)
            self.float32[when] = patterns + [re.escape(n) for it in kept for n in self.saved_as(it)]
        self._note_kinds(model, state)
        self._note_ties(state)
        self.loaded_either_way = self._saving.loaded_either_way(self.tensors)

    def _traced(self, state: Mapping[str, Any]) -> dict[str, InMemory]:
        """Fill in `tensors`, and return the arrays that are not saved just as they are."""
        trace = Trace()
        arrays = {name: trace.array(name, it.shape, it.dtype) for name, it in state.items()}
        names = {id(array): name for name, array in arrays.items()}
        with trace.recording():
            saved = self._saving.saved(dict(arrays))
        if len(saved) > MAX_TENSORS:
            raise PlanError(f"it has more than {MAX_TENSORS} tensors, the limit")
        pieces: dict[str, list[Piece]] = {name: [] for name in state}
        obstacle = "it leaves out or repeats some elements"
        for name, tensor in saved.items():
            self.tensors[name] = Expected(tuple(tensor.shape))
            if id(tensor) in names:
                pieces[names[id(tensor)]].append(whole_piece(name, tensor.shape))
                continue
            try:
                for array, piece in trace.made_from(name, tensor):
                    pieces[array].append(piece)
            except Untraceable as error:
                obstacle = str(error)
        found = {}
        for name, shape in self.arrays.items():
            if 0 in shape:
                continue
            if sum(math.prod(piece.shape) for piece in pieces[name]) != math.prod(shape):
                found[name] = InMemory(shape, (), obstacle)
            elif pieces[name] != [whole_piece(name, shape)] or self.tensors[name].shape != shape:
                tensor = pieces[name][0].tensor if pieces[name] else ""
                is_renamed = pieces[name] == [whole_piece(tensor, shape)]
                only = tensor if is_renamed and self.tensors[tensor].shape == shape else ""
                found[name] = InMemory(shape, tuple(pieces[name]), only_tensor=only)
        return found

    def saved_as(self, array: str) -> list[str]:
        """Return the saved tensors that have a part of an array of the `state_dict()`."""
        if array not in self._in_memory:
            return [array]
        return list(dict.fromkeys(piece.tensor for piece in self._in_memory[array].pieces))

    def _note_kinds(self, model: Any, state: Mapping[str, Any]) -> None:
        """Note which tensors are optional, linear, of another type, or a row for each token."""
        nn, config = load("torch").nn, model.config
        vocab = getattr(config.get_text_config(), "vocab_size", None)
        unsaved = self._saving.listed("_keys_to_ignore_on_save")
        may_lack = _any_of(
            [*self._saving.listed("_keys_to_ignore_on_load_missing"), "num_batches_"]
        )
        stays_wide, head = _any_of(self.float32["always"]), model.get_output_embeddings()
        self.unsaved = {
            name for array in unsaved if array in state for name in self.saved_as(array)
        }
        for array, tensor in state.items():
            module = model.get_submodule(array.rpartition(".")[0])
            is_buffer = not isinstance(tensor, nn.Parameter)
            is_optional = array in unsaved or (is_buffer and bool(may_lack.search(array)))
            is_linear = isinstance(module, nn.Linear) and module is not head and tensor.ndim == 2
            dtype = "" if tensor.is_floating_point() else str(tensor.dtype).removeprefix("torch.")
            rows = ""
            self.is_transposed |= type(module).__name__ == "Conv1D"
            if isinstance(module, nn.Embedding):
                self.embeddings.add(array)
            if module is head or isinstance(module, nn.Embedding):
                rows = "vocab" if tensor.shape[:1] == (vocab,) else ""
            elif "Classification" in self.class_name and tensor.shape[:1] == (config.num_labels,):
                rows = "num_labels"
            for name in self.saved_as(array):
                shape = self.tensors[name].shape
                self.tensors[name] = Expected(
                    shape,
                    (rows,) if rows else (),
                    is_optional,
                    is_linear or (".experts." in array and tensor.ndim == 3),
                    dtype or ("float32" if stays_wide.search(array) else ""),
                )

    def _note_ties(self, state: Mapping[str, Any]) -> None:
        """Of the names of one tensor, transformers saves the last that is not listed as tied."""
        shared: dict[int, list[str]] = {}
        for name, tensor in state.items():
            shared.setdefault(id(tensor), []).append(name)
        is_listed = _any_of(self._saving.tied_patterns()).search
        for names in (sorted(it) for it in shared.values() if len(it) > 1):
            origin = next((name for name in names if not is_listed(name)), names[-1])
            for name in names:
                self.ties.update(zip(self.saved_as(name), self.saved_as(origin)))
        self.ties = {name: to for name, to in self.ties.items() if name != to}

    def in_memory(self, name: str, shape: Shape) -> InMemory | None:
        return self._in_memory.get(name)

    def arrays_in_memory(self) -> Mapping[str, InMemory]:
        return self._in_memory

    def other_name(self, name: str) -> str | None:
        return self._saving.loaded_as(name, self.arrays, self.tensors)

    def is_spare(self, name: str) -> bool:
        is_passed_over = self._spare.search(name) or self._spare_layers.search(name)
        return name in self.unsaved or (name not in self.tensors and bool(is_passed_over))


def _any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{it})" for it in patterns) or "(?!)")


def _safe(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config that names no code of its own, and refuse one of too many modules."""
    found = {}
    counts = [it for key, it in document.items() if _COUNTS.search(str(key)) and type(it) is int]
    if max(counts, default=0) > _MOST_OF_EACH:
        raise PlanError(f"config.json has over {_MOST_OF_EACH} layers or experts, the limit")
    for key, value in document.items():
        if not _UNSAFE_KEYS.search(str(key)):
            found[key] = _safe(value) if isinstance(value, Mapping) else value
    return found


@contextlib.contextmanager
def _quietly_and_offline() -> Iterator[None]:
    """Keep transformers from the network, the terminal and the caller's random numbers."""
    logging, torch = load("transformers.utils.logging"), load("torch")
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True))
        stack.enter_context(
            mock.patch("transformers.utils.hub._is_offline_mode", True, create=True)
        )
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity(logging.CRITICAL)
        yield


def _built(document: dict[str, Any], class_name: str) -> Any:
    transformers = load("transformers")
    with tempfile.TemporaryDirectory() as folder:  # it has its own ways to read a config's file
        Path(folder, "config.json").write_text(json.dumps(document), encoding="utf-8")
        config = transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=False, attn_implementation="eager"
        )
    kind = getattr(transformers, class_name)
    if not issubclass(kind, transformers.PreTrainedModel):
        raise PlanError("that is no model")
    if isinstance(text := config.get_text_config(), kind.config_class or ()):
        config = config if isinstance(config, kind.config_class) else text  # the text model alone
    with load("torch").device("meta"):
        model = kind(config)
    model.tie_weights()
    return model
