"""Tell by their names what a trainer saves beside a model's weights."""

import re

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
_SCHEDULE = re.compile(r"(^|\.)(lr_schedulers?|scheduler|(grad_|loss_)?scaler)\.")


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
