"""Trainers keep a checkpoint below the folder that people know, and its config beside or above it.

run/latest                              names global_step2/      DeepSpeed
run/latest_checkpointed_iteration.txt   names iter_0000010/      Megatron
                                        or global_step_10/       verl
global_step_10/actor/                   with huggingface/config.json in it
checkpoint-500/pytorch_model_fsdp_0/                             transformers' Trainer
"""

import contextlib
import posixpath
import re

from planner.checkpoint.folders.names import ADAPTER_CONFIG, CONFIG, in_folder
from planner.checkpoint.storage.files import (
    absolute,
    is_file,
    is_folder,
    is_listed,
    is_url,
    listing,
    read_text,
    resolved,
    stays_inside,
)
from planner.errors import PlanError

_TAG_FILES = ("latest", "latest_universal")
_TRACKER = "latest_checkpointed_iteration.txt"
_MODEL_FOLDER = re.compile(r"pytorch_model_fsdp_[0-9]+|dist_ckpt|actor|critic")
_BELOW_CONFIG = re.compile(r"global_step.*|iter_[0-9]+|pytorch_model_fsdp_[0-9]+|dist_ckpt")


def last_step(folder: str) -> str | None:
    """Return the folder that a run's folder names as its last step. It may not be there."""
    for name in (*_TAG_FILES, _TRACKER):
        if is_file(posixpath.join(folder, name)):
            tag = read_text(in_folder(folder, name), "file").strip()[:256]
            if name == _TRACKER and tag.isdecimal():
                is_verls = any(it.startswith("global_step_") for it in listing(folder))
                tag = f"global_step_{tag}" if is_verls else f"iter_{tag:0>7}"
            if posixpath.normpath(tag) != ".":
                return in_folder(folder, tag)
    return None


def inner_folders(folder: str, names: list[str]) -> list[str]:
    """Return the folders below this one that a trainer keeps its checkpoint in."""
    paths = [posixpath.join(folder, name) for name in names if _MODEL_FOLDER.fullmatch(name)]
    if step := last_step(folder):
        paths.append(step)
    above = resolved(folder) + "/"  # a link that leads back up would never end
    below = [path for path in paths if resolved(path).startswith(above)]
    return [path for path in dict.fromkeys(below) if is_folder(path) and listing(path)]


def model_folder(path: str) -> str:
    """Return the folder that has a checkpoint's config.json and tokenizer, or else its own."""
    if is_url(path) and not is_listed(path):  # what is above it may be no folder at all
        return path
    own = path if is_folder(path) else posixpath.dirname(path)
    folders = [own]  # from the innermost outward
    with contextlib.suppress(PlanError):  # whoever reads the checkpoint will say what is wrong
        while own == path and len(inner := inner_folders(folders[0], listing(folders[0]))) == 1:
            folders.insert(0, inner[0])
    above, name = posixpath.split(absolute(own))
    if _BELOW_CONFIG.fullmatch(name):
        folders.append(above)
    choices = [it for folder in folders for it in (folder, posixpath.join(folder, "huggingface"))]
    for name in (CONFIG, ADAPTER_CONFIG):
        for choice in choices:
            if is_listed(posixpath.join(choice, name)):
                return choice
    return own


def config_beside(path: str) -> str | None:
    """Return the model's config.json, from which rules take their heads and layers."""
    config = posixpath.join(folder := model_folder(path), CONFIG)
    return config if is_file(config) and stays_inside(folder, config) else None
