"""Steps of the kinds that people write with flax and optax, small enough to run on 8 CPU devices.

Only the arguments and results are pinned. Each function returns a `Step`.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import PartitionSpec as P

STEPS = {}


class Step(NamedTuple):
    """`pins` has the mesh and the specs, as keywords."""

    run: Callable
    args: tuple
    pins: dict


def step(build):
    STEPS[build.__name__] = build
    return build


def pins_of(sizes, in_specs, out_specs):
    devices = np.array(jax.devices()[: math.prod(sizes.values())])
    mesh = jax.sharding.Mesh(devices.reshape(*sizes.values()), tuple(sizes))
    return {"mesh": mesh, "in_specs": in_specs, "out_specs": out_specs}


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def labels(count, *shape):
    return np.random.default_rng(shape).integers(0, count, shape, "int32")


def weight_spec(sizes, path, array):
    """Cut each matrix as FSDP does, and as Megatron does too if the mesh has a `tp` axis."""
    name, tp = jax.tree_util.keystr(path), "tp" if "tp" in sizes else None
    if "experts" in name:
        return P("fsdp")
    if not name.endswith(("['kernel']", "['embedding']")) or "conv" in name or "router" in name:
        return P()
    ends = (tp, "fsdp") if any(own in name for own in ("down", "out", "embed")) else ("fsdp", tp)
    return P(*[None] * (array.ndim - 2), *ends)


def training(model, inputs, targets, sizes, batch_spec=None):
    """Return a step of AdamW with clipping, on the cross-entropy of a model's logits."""
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))

    @jax.jit
    def start():
        weights = model.init(jax.random.key(0), jnp.asarray(inputs))
        return weights, optimizer.init(weights)

    def run(state, batch, key):
        def loss(weights):
            logits = model.apply(weights, batch[0], rngs={"dropout": key})
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

        value, gradients = jax.value_and_grad(loss)(state[0])
        updates, moments = optimizer.update(gradients, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), value

    state = start()
    specs = jax.tree.map_with_path(functools.partial(weight_spec, sizes), state)
    pins = pins_of(sizes, (specs, batch_spec or P("fsdp"), P()), (specs, P()))
    return Step(run, (state, (inputs, targets), jax.random.key(1)), pins)


def check_alike(found, expected):
    """Compare two results of a step. Adam's first moments show whether the gradients agree."""
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves_with_path(expected), strict=True)
    for ours, (path, theirs) in pairs:
        name, theirs = jax.tree_util.keystr(path), np.asarray(theirs)
        # Adam moves a weight by its whole rate of 1e-3, either way, if its gradient is noise.
        noise = 2.1e-3 if name.startswith("[0][0]['params']") else 1e-8
        share = 2e-3 if theirs.dtype.kind == "f" else 0
        np.testing.assert_allclose(ours, theirs, 0, noise + share * abs(theirs).max(), err_msg=name)


class Block(nn.Module):
    heads: int = 8
    dropout: float = 0.0
    is_causal: bool = True

    @nn.compact
    def __call__(self, x, _=None):
        width, drop = x.shape[-1], nn.Dropout(self.dropout, deterministic=False)
        normed = nn.LayerNorm()(x)
        q, k, v = (
            nn.Dense(width, name=name)(normed).reshape(*x.shape[:2], self.heads, -1)
            for name in ("query", "key", "value")
        )
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=self.is_causal)
        x += drop(nn.Dense(width, name="out")(mixed.reshape(x.shape)))
        hidden = nn.gelu(nn.Dense(4 * width, name="up")(nn.LayerNorm()(x)))
        return x + drop(nn.Dense(width, name="down")(hidden)), None


class LanguageModel(nn.Module):
    dropout: float = 0.0
    is_scanned: bool = False

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(2048, 128, name="embed")(tokens)
        if self.is_scanned:
            rngs = {"params": True, "dropout": True}
            layers = nn.scan(
                nn.remat(Block), variable_axes={"params": 0}, split_rngs=rngs, length=4
            )
            x, _ = layers(dropout=self.dropout)(x, None)
        else:
            for _ in range(2):
                x, _ = Block(dropout=self.dropout)(x)
        return nn.Dense(2048, name="head")(nn.LayerNorm()(x))


@step
def mlp_with_dropout():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(3):
                x = nn.Dropout(0.1, deterministic=False)(nn.relu(nn.Dense(512)(x)))
            return nn.Dense(16)(x)

    return training(Model(), normal(4096, 256), labels(16, 4096), {"fsdp": 8})


@step
def lm_with_dropout():
    tokens = labels(2048, 16, 129)
    return training(LanguageModel(0.1), tokens[:, :-1], tokens[:, 1:], {"fsdp": 4, "tp": 2})


@step
def scan_with_remat():
    tokens = labels(2048, 16, 129)
    return training(LanguageModel(0.1, True), tokens[:, :-1], tokens[:, 1:], {"fsdp": 8})


@step
def vit():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, images):
            x = nn.Conv(128, (4, 4), 4, name="conv")(images).reshape(len(images), -1, 128)
            first = self.param("class", nn.initializers.normal(), (1, 1, 128))
            x = jnp.concatenate([jnp.tile(first, (len(x), 1, 1)), x], 1)
            x += self.param("places", nn.initializers.normal(), x.shape[1:])
            for _ in range(2):
                x, _ = Block(is_causal=False)(x)
            return nn.Dense(16, name="head")(nn.LayerNorm()(x[:, 0]))

    return training(Model(), normal(32, 32, 32, 3), labels(16, 32), {"fsdp": 4, "tp": 2})


@step
def ragged_moe():
    class Model(nn.Module):
        """Each token goes to two of 8 experts, and none is dropped."""

        @nn.compact
        def __call__(self, x):
            start = nn.initializers.normal()
            up = self.param("experts_up", start, (8, 128, 256))
            down = self.param("experts_down", start, (8, 256, 128))
            gates, chosen = lax.top_k(nn.softmax(nn.Dense(8, name="router")(x)), 2)
            order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=8)
            hidden = nn.silu(lax.ragged_dot(x[order // 2], up, sizes))
            made = lax.ragged_dot(hidden, down, sizes)[jnp.argsort(order)].reshape(len(x), 2, -1)
            return nn.Dense(16, name="head")(x + (made * gates[..., None]).sum(1))

    return training(Model(), normal(2048, 128), labels(16, 2048), {"fsdp": 8})


@step
def decode():
    """One token for each of 8 sequences, through two layers whose caches are cut by sequence."""

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens, caches, place):
            x, filled = nn.Embed(2048, 256, name="embed")(tokens)[:, None], []
            for cache in caches:
                q, k, v = (nn.Dense(256)(nn.RMSNorm()(x)).reshape(8, 1, 4, 64) for _ in "qkv")
                keys, values = (
                    lax.dynamic_update_slice(old, new, (0, place, 0, 0))
                    for old, new in zip(cache, (k, v))
                )
                is_past = (jnp.arange(keys.shape[1]) <= place)[None, None, None]
                mixed = nn.dot_product_attention(q, keys, values, mask=is_past)
                x += nn.Dense(256)(mixed.reshape(x.shape))
                filled.append((keys, values))
            return nn.Dense(2048, name="head")(x[:, 0]).argmax(-1), filled

    args = (labels(2048, 8), [(normal(8, 2048, 4, 64),) * 2] * 2, np.int32(1500))
    weights = jax.jit(Model().init)(jax.random.key(0), *args)
    specs = jax.tree.map_with_path(functools.partial(weight_spec, {}), weights)
    pins = pins_of({"fsdp": 8}, (specs, P(), P(None, "fsdp"), P()), (P(), P(None, "fsdp")))
    return Step(Model().apply, (weights, *args), pins)


@step
def stencil():
    """Ten steps of the wave equation, with a border that stays put."""

    def once(fields, _):
        old, u = fields
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        inside = 1.6 * u[1:-1, 1:-1] - old[1:-1, 1:-1] + 0.1 * around
        return (u, u.at[1:-1, 1:-1].set(inside)), (inside**2).mean()

    def run(old, u):
        return lax.scan(once, (old, u), length=10)

    pins = pins_of({"x": 4, "y": 2}, P("x", "y"), (P("x", "y"), P()))
    return Step(run, (normal(1024, 1024),) * 2, pins)


@step
def cnn_cut_by_rows():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            for at, stride in enumerate((1, 2, 1)):
                x = nn.relu(nn.Conv(16, (3, 3), stride, name=f"conv{at}")(x))
            return nn.Dense(16)(nn.avg_pool(x, (2, 2), (2, 2)).mean((1, 2)))

    batch_spec = (P(None, "fsdp"), P())
    return training(Model(), normal(2, 256, 128, 8), labels(16, 2), {"fsdp": 8}, batch_spec)


@step
def batched_cholesky():
    """The gradient of the likelihood of 64 Gaussian processes."""

    def loss(scale, points, seen):
        kernel = jnp.exp(-scale * (points[:, None] - points[..., None]) ** 2) + jnp.eye(96)
        lower = jnp.linalg.cholesky(kernel)
        white = jax.scipy.linalg.solve_triangular(lower, seen[..., None], lower=True)
        return (white**2).sum() / 2 + jnp.log(jnp.diagonal(lower, 0, 1, 2)).sum()

    pins = pins_of({"x": 8}, (P(), P("x"), P("x")), P())
    return Step(jax.value_and_grad(loss), (np.float32(1), normal(64, 96), normal(64, 96)), pins)
