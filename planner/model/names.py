"""What a tensor's name shows in any model: wrappers, adapters, towers, and training state.

What depends on the model is its family's to say. `logical.py` puts the two together.
"""

import re
from collections.abc import Iterable

HEAD = "lm_head.weight"
# Rules with stored forms tie the head to whichever of these they have a rule for.
EMBEDDINGS = ("model.embed_tokens.weight", "transformer.wte.weight")

_EMBEDDING = re.compile(r"(embed_tokens|wte|word_embeddings|embed_in)\.weight$")
_HEAD = re.compile(r"(lm_head|embed_out)\.(weight|bias)$")
TOWERS = ("vision", "visual", "audio", "image", "projector", "connector")
_TOWER = re.compile("|".join(TOWERS))
# torch.compile, activation checkpointing and FSDP1 put these into the names of what they wrap.
_WRAPPER = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_ADAPTER = re.compile(r"\.(lora|ia3)_|^base_model\.model\.|^prompt_embeddings$")
_OPTIMIZER = re.compile(
    r"(^|\.)(optim|optimizers?|(opt|optim|optimizer)_states?(_dict)?|master_weights"
    r"|(max_)?exp_avg(_sq)?|momentum_buffer|square_avg)(\.|$)"
    r"|(^|\.)(state\.[0-9]+|opt\w*\.state)\."  # torch's optimizer.state_dict(), under any key
    r"|_(moment[12]|beta[12]_pow_acc)_[0-9]+$"  # Paddle's
)
_STEP = re.compile(
    r"(^|\.)_?((global|train|training|current|cur|completed|last|num|optimizer)_)?"
    r"(steps?|iter|iteration|epoch|updates)(_count|_num)?$"
    r"|(^|\.)(consumed|global)_(train_)?samples$",
    re.IGNORECASE,
)
_OF_ONE_RANK = re.compile("data|sampler|loader|rng|random", re.IGNORECASE)
_REMADE = re.compile(
    r"_extra_state|rotary_emb|inv_freq|(attn|attention)\.((masked_)?bias|_?([qkv]|prob)_scale)$"
)
_SCHEDULE = re.compile(
    r"(^|\.)(lr_schedulers?|scheduler|(grad_|loss_)?scaler|(train_)?data_?loader)\."
    r"|(^|\.)([a-z]+_)?rng(_states?)?(\.|$)"
)


def is_optimizer_state(name: str) -> bool:
    """Tell whether a tensor is an optimizer's, whose name may hold that of its weight."""
    return bool(_OPTIMIZER.search(name))


def is_step(name: str) -> bool:
    """Tell whether a value counts training steps, so that all the ranks of one save agree on it.

    >>> is_step("optimizer.state.0.step"), is_step("dataloader.step")
    (True, False)
    """
    return bool(_STEP.search(name)) and not _OF_ONE_RANK.search(name)


def is_training_state(name: str) -> bool:
    """Tell whether a tensor is needed to go on training, and is no part of the model."""
    return any(pattern.search(name) for pattern in (_OPTIMIZER, _STEP, _SCHEDULE))


def is_remade(name: str) -> bool:
    """Tell whether a model makes a tensor anew: a causal mask, RoPE's table, or notes for FP8."""
    return bool(_REMADE.search(name))


def unwrapped(name: str) -> str:
    """Return a name without torch's wrappers.

    >>> unwrapped("_orig_mod.h.0._checkpoint_wrapped_module.fc.weight")
    'h.0.fc.weight'
    """
    return _WRAPPER.sub("", name) if "_mod" in name else name


def without_adapters(name: str) -> str:
    """Return the name that a weight had before PEFT wrapped its module."""
    return name.replace(".base_layer.", ".").replace(".original_module.", ".")


def is_adapter(names: Iterable[str]) -> bool:
    """Tell whether some tensors are, or include, those of a PEFT adapter."""
    return any(map(_ADAPTER.search, names))


def in_tower(name: str) -> bool:
    """Tell whether a tensor is for a multimodal model's images or sound, and not its text."""
    return bool(_TOWER.search(name))


def is_embedding(name: str) -> bool:
    """Tell whether a name is a usual one for a language model's table of tokens."""
    return bool(_EMBEDDING.search(name)) and not in_tower(name)


def has_row_for_each_token(name: str) -> bool:
    """Tell whether a name is a usual one for an embedding or an output head."""
    is_end = is_embedding(name) or (bool(_HEAD.search(name)) and not in_tower(name))
    return is_end and not is_optimizer_state(name)
