"""The small files that go with a model's weights: its tokenizer, and what says how to read them."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Mapping

from planner.checkpoint.folders.names import ADAPTER_CONFIG, CONFIG, files_beside
from planner.checkpoint.storage.files import is_folder, is_link, read_range
from planner.model.names import is_adapter

# Without these the tensors mean nothing, so every kind of output gets them, as it gets config.json.
COMPANIONS = (ADAPTER_CONFIG, "hf_quant_config.json", "quantize_config.json", "quant_config.json")

_IN_MEMORY = re.compile(r"\.lora_[AB]\.\w+\.weight$")  # with the adapter's name, such as default
# As in `from .media_utils import load`, `from . import a, b`, and an auto_map's "model.Class".
_NAMES_MODULES = re.compile(r'from \.(\w+) import|from \. import ([\w, ]+)|"(\w+)\.[A-Z]\w*"')
_MOST_CODE = 2**22  # bytes of a file that are searched
_TEMPLATES = "additional_chat_templates"
_TOKENIZER = re.compile(
    r"(tokenizer|special_tokens_map|added_tokens|vocab|merges|spiece|sentencepiece|tekken|"
    r"chat_template).*\.(json|txt|model|jinja)|tokenizer\.model\.v\d+|.*\.tiktoken|tiktoken\.model"
    rf"|{_TEMPLATES}/.*"
)
_OTHER = re.compile(
    r"(generation_config|(\w+_)?(pre)?processor_config).*\.(json|txt|model|jinja)"
    r"|(configuration|modeling|tokenization|(\w+_)?processing)_\w+\.py"
)


def is_tokenizer(name: str) -> bool:
    """Tell whether a file is a part of a tokenizer, of which its chat templates are one."""
    return bool(_TOKENIZER.fullmatch(name))


def is_asset(name: str) -> bool:
    """Tell whether transformers reads a file or folder of this name beside a model's weights."""
    return is_tokenizer(name) or bool(_OTHER.fullmatch(name)) or name == _TEMPLATES


def assets_in(*folders: str) -> dict[str, str]:
    """Return the tokenizer's files and the like, by name. Those of later folders win."""
    found: dict[str, str] = {}
    for folder in folders:
        own = {name: it for name, it in files_beside(folder).items() if is_asset(name)}
        own |= _helper_modules(folder, own)
        if is_folder(inner := posixpath.join(folder, _TEMPLATES)) and not is_link(inner):
            own |= {f"{_TEMPLATES}/{name}": it for name, it in files_beside(inner).items()}
        if has_tokenizer(own):  # the files of two tokenizers must not mix
            found = {name: it for name, it in found.items() if not is_tokenizer(name)}
        found |= own
    return found


def _helper_modules(folder: str, assets: Mapping[str, str]) -> dict[str, str]:
    """Return the other .py files of a model's own code: those that its configs or modules name."""
    files, found = files_beside(folder), {}
    waiting = [
        it for it in (CONFIG, *assets) if it in files and it.endswith(("config.json", ".py"))
    ]
    while waiting:
        text = read_range(files[waiting.pop()], 0, _MOST_CODE).decode(errors="replace")
        for words in _NAMES_MODULES.findall(text):
            for name in (f"{it}.py" for it in re.findall(r"\w+", " ".join(words))):
                if name in files and name not in found:
                    found[name] = files[name]
                    waiting.append(name)
    return found


def has_tokenizer(assets: Collection[str]) -> bool:
    """Tell whether some assets include a tokenizer's vocabulary or settings."""
    return any(name.startswith(("tokenizer", "vocab", "spiece", "tekken")) for name in assets)


def companions_in(folder: str, tensors: Collection[str]) -> dict[str, str]:
    """Return the paths of a folder's `COMPANIONS` by name. An adapter's goes only with it."""
    found = {name: it for name, it in files_beside(folder).items() if name in COMPANIONS}
    if not is_adapter(tensors):
        found.pop(ADAPTER_CONFIG, None)
    return found


def is_as_peft_saves(names: Collection[str]) -> bool:
    """Tell an adapter's own file from a trainer's state, whose names PEFT would not load."""
    return all(
        name.startswith(("base_model.", "prompt_embeddings")) and not _IN_MEMORY.search(name)
        for name in names
    )
