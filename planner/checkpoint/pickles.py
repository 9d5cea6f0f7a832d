"""The refusal of a pickled checkpoint, with a command that makes safetensors of it."""

import os
import re
import shlex

from planner.errors import PlanError

# Each program takes the output and then the inputs. Nested keys are joined by dots, and values
# other than tensors are left out. safetensors refuses views and tied weights, hence the copies.
_FLAT = (
    "flat = lambda v, *p: [x for k in v for x in flat(v[k], *p, str(k))] "
    "if isinstance(v, dict) else [('.'.join(p), v)]"
)
_TORCH = (
    f"import sys, torch, safetensors.torch as st; {_FLAT}; "
    "st.save_file({k: v.contiguous().clone() for f in sys.argv[2:] "
    "for k, v in flat(torch.load(f, 'cpu', weights_only=True)) if torch.is_tensor(v)}, sys.argv[1])"
)
# Paddle gives bfloat16 to numpy as uint16, which it has no other use for.
_PADDLE = (
    f"import sys, paddle, ml_dtypes, numpy as np, safetensors.numpy as st; {_FLAT}; "
    "st.save_file({k: v.copy().view(ml_dtypes.bfloat16 if v.dtype == np.uint16 else v.dtype) "
    "for f in sys.argv[2:] for k, v in flat(paddle.load(f, return_numpy=True)) "
    "if isinstance(v, np.ndarray)}, sys.argv[1])"
)
_ONE_RANK = re.compile(r"rank[-_.]?[0-9]|[._](tp|pp)[0-9]+[._]", re.IGNORECASE)
_NUMBER = re.compile(r"-[0-9]+-of-[0-9]+")


def pickle_error(path: str) -> PlanError:
    """Return the refusal of a pickled checkpoint, which says how to get a readable one."""
    return PlanError(
        f"{path} is a pickle or part of a pickled checkpoint, which is never read because it can "
        f"run code; {_advice(path)}"
    )


def _advice(path: str) -> str:
    folder, name = os.path.split(path)
    if re.fullmatch(r"[0-9]+_[0-9]+\.distcp|[0-9]+\.metadata", name):
        return (
            "it is Paddle's distributed checkpoint, which only the model's own program can load: "
            "call paddle.distributed.load_state_dict there, and write whole tensors as safetensors"
        )
    if name.endswith((".distcp", ".metadata")):
        joined, out = (unused_path(folder, "model", suffix) for suffix in (".pt", ".safetensors"))
        tool = "python -m torch.distributed.checkpoint.format_utils dcp_to_torch"
        return _recipe(
            f"{tool} {shlex.join([folder or os.curdir, joined])} && ", _TORCH, out, [joined]
        )
    # Meta's smaller models are one consolidated.00.pth, and its larger ones have a file a rank.
    second = os.path.join(folder, "consolidated.01.pth")
    metas = name.startswith("consolidated.") and os.path.exists(second)
    if metas or _ONE_RANK.search(name) or _ONE_RANK.search(os.path.basename(folder)):
        return (
            "its name says that it holds one rank's part, so first join the ranks with the tool "
            "that wrote them, such as DeepSpeed's zero_to_fp32.py or verl's model_merger"
        )
    files, stem = [path], os.path.splitext(name)[0]
    if _NUMBER.search(name) and os.path.isdir(folder or os.curdir):
        whole, stem = _NUMBER.sub("-N", name), _NUMBER.sub("", stem)
        names = sorted(os.listdir(folder or os.curdir))
        files = [os.path.join(folder, it) for it in names if _NUMBER.sub("-N", it) == whole]
    program = _PADDLE if name.lower().endswith((".pdparams", ".pdopt")) else _TORCH
    return _recipe("", program, unused_path(folder, stem, ".safetensors"), files)


def _recipe(before: str, program: str, out: str, files: list[str]) -> str:
    command = f'{before}python -c "{program}" {shlex.join([out, *files])}'
    return f"if you trust it, run `{command}` and use {out}"


def unused_path(folder: str, stem: str, suffix: str) -> str:
    """Return a path beside the pickle, and so beside its config.json, that replaces nothing."""
    while os.path.lexists(path := os.path.join(folder, stem + suffix)):
        stem += "-new"
    return path
