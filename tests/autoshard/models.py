"""Small functions that between them use every kind of rule. Each returns (fn, args, ins, outs).

They are written for a mesh of two axes, x and y, and every length that is cut is a multiple of 12.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.autoshard.devices import P, jax

MODELS = {}


def model(build):
    MODELS[build.__name__] = build
    return build


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32") / 2


def whole_numbers(low, high, *shape):
    return np.random.default_rng(shape).integers(low, high, shape, "int32")


def layer_norm(x, scale):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * scale


@model
def adam_with_dropout():
    params = {"up": normal(12, 48), "down": [normal(48, 12), normal(12)]}
    specs = {"up": P("x", "y"), "down": [P("y", "x"), P()]}

    def loss(params, batch, key):
        hidden = jax.nn.gelu(layer_norm(batch["x"], params["down"][1]) @ params["up"])
        hidden = jnp.where(jax.random.bernoulli(key, 0.8, hidden.shape), hidden / 0.8, 0)
        logits = hidden @ params["down"][0]
        picked = jnp.take_along_axis(jax.nn.log_softmax(logits), batch["y"][:, None], 1)
        return -picked.mean(), (logits.argmax(-1) == batch["y"]).mean()

    def step(params, state, batch, key):
        key, own = jax.random.split(key)
        figures, grads = jax.value_and_grad(loss, has_aux=True)(params, batch, own)
        norm = jnp.sqrt(sum((g * g).sum() for g in jax.tree.leaves(grads)))
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g / norm, state[0], grads)
        second = jax.tree.map(lambda v, g: 0.99 * v * v + 0.01 * g * g, state[1], grads)
        new = jax.tree.map(lambda p, m, v: p - m / (jnp.sqrt(v) + 0.1), params, first, second)
        return new, (first, second, state[2] + 1), figures, jax.random.key_data(key)

    batch = {"x": normal(24, 12), "y": whole_numbers(0, 12, 24)}
    state = (specs, specs, P())
    args = (params, (params, params, 3), batch, jax.random.key(0))
    return step, args, (specs, state, P("x"), P()), (specs, state, P(), P())


@model
def scanned_layers_with_checkpoint():
    def loss(weights, shared, x):
        @jax.checkpoint
        def layer(x, pair):
            return x + jnp.tanh(x @ pair[0]) @ pair[1] @ shared / 9, x.sum(0)

        x, sums = lax.scan(layer, x, weights, reverse=True)
        return (x * x).mean() + sums.mean()

    specs = ((P(None, "x", "y"), P(None, "y", "x")), P("x"), P("x"))
    args = ((normal(3, 12, 24), normal(3, 24, 12)), normal(12, 12), normal(36, 12))
    return jax.value_and_grad(loss, (0, 1, 2)), args, specs, (P(), specs)


@model
def custom_derivatives():
    @jax.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))
    rounded = jax.custom_jvp(lambda x: jnp.round(x))
    rounded.defjvps(lambda t, *_: t)
    table = jnp.asarray(normal(24))

    def loss(w, x):
        return (jax.nn.relu(clipped(x @ w) * table) * rounded(x * 4)[:, :1] ** 2).sum()

    return jax.grad(loss), (normal(12, 24), normal(36, 12)), (P("y"), P("x", "y")), P(None, "x")


@model
def convolutions():
    def conv(x, kernel, **options):
        numbers = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, kernel, (1, 2), "SAME", None, None, numbers, **options)

    def loss(kernels, x):
        x = conv(x, kernels[0])
        x = (x - x.mean((0, 1, 2))) / x.std((0, 1, 2))
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        x = conv(conv(x, kernels[1], feature_group_count=12), kernels[2], feature_group_count=2)
        return (lax.reduce_window(x, 0.0, lax.add, (1, 2, 1, 1), (1,) * 4, "SAME") ** 2).mean()

    kernels = [normal(3, 3, 3, 12), normal(2, 2, 1, 24), normal(1, 1, 12, 12)]
    specs = ([P(None, None, None, "y")] * 3, P("x"))
    return jax.grad(loss, (0, 1)), (kernels, normal(12, 4, 8, 3)), specs, specs


@model
def gathers():
    def look(table, rows):
        found = [table.at[rows].get(mode="fill", fill_value=7), table.at[rows].get(mode="clip")]
        found.append(table[rows % 240, rows % 12][..., None] + table[(rows % 200).astype("uint8")])
        return found, (table * 9).astype("int32").at[rows].get(mode="fill", fill_value=-3)

    args = (normal(240, 12), whole_numbers(-300, 300, 12, 2))
    return look, args, (P(("y", "x")), P("x")), P("x")


@model
def scatters():
    def put(table, rows, updates):
        distinct = jnp.arange(12) * 23 - 3
        return (
            table.at[rows].add(updates, mode="drop"),
            table.at[rows].add(updates, mode="clip"),
            table.at[distinct].set(updates, mode="drop"),
            table.at[rows].max(updates, mode="drop"),
            jax.vmap(lambda column, own: column.at[rows % 240].add(own), 1, 1)(table, updates),
            table.at[:12].add(jax.ops.segment_sum(table, jnp.arange(240) % 12, 12)),
        )

    args = (normal(240, 12), whole_numbers(-300, 300, 12), normal(12, 12))
    return put, args, (P("y", "x"), P("x"), P("x")), P("y", "x")


@model
def slices_and_orders():
    def mix(x, at):
        window = lax.dynamic_slice(x, (at, 0, at), (12, 12, 5))
        values, places = lax.top_k(x, 3)
        return (
            lax.dynamic_update_slice(x, window * 2, (3, 0, at)),
            jnp.pad(x[::2, :, 1:], ((0, 0), (0, 0), (2, 1)), constant_values=4),
            jnp.roll(jnp.cumsum(x, 0), 5, 1)[::-1] + jnp.sort(x, 1) + lax.cummax(x, 2),
            jnp.stack([values, places], 1).reshape(48, 36),
            jnp.tile(jnp.concatenate(jnp.split(x, 2, 1)[::-1], 2), (1, 2, 1)).argmin(0),
            (x > 1).any(0) & (x > -1).all(1)[:12] | (x.min(0) * x.prod(1)[12:] > 0),
        )

    return mix, (normal(24, 12, 12), 4), (P("x", "y"), P()), P("y", "x")


@model
def branches_and_loops():
    def run(x, w):
        x = lax.cond(x.sum() > 0, lambda: x @ w, lambda: -x)
        x = lax.switch(w.argmax() % 3, [jnp.sin, lambda x: x @ w.T, lambda x: x * w.sum()], x)
        count, x = lax.while_loop(
            lambda carry: (abs(carry[1]).max() < 99) & (carry[0] < 9),
            lambda carry: (carry[0] + 1, carry[1] @ w),
            (0, x),
        )
        return count, lax.fori_loop(0, 3, lambda at, x: x.at[at].multiply(0.5), x / 99)

    return run, (normal(24, 12), normal(12, 12)), (P("x"), P("y", "x")), (P(), P("y"))


@model
def primitives_with_no_rule():
    def run(x):
        square = x.T @ x + jnp.eye(12)
        doubled = jax.vmap(lambda row: lax.while_loop(lambda r: r @ r < 9, lambda r: r * 2, row))(x)
        drawn = jax.vmap(lambda key: jax.random.uniform(key, (12,)))(keys)
        return abs(jnp.fft.fft(x)), jnp.linalg.solve(square, x.T).T, doubled + drawn

    keys = jax.random.split(jax.random.key(0, impl="rbg"), 24)

    return run, (normal(24, 12),), P("x", "y"), P("y")


@model
def ragged_experts():
    def loss(x, weights, sizes):
        each = jax.vmap(lax.ragged_dot)(x.reshape(2, 12, 12), weights.reshape(2, 6, 12, 12), sizes)
        return jnp.sin(lax.ragged_dot(x, weights, sizes.ravel())).sum() + jnp.sin(each).sum()

    sizes = np.int32([[3, 0, 5, 1, 0, 2], [0, 0, 7, 1, 2, 0]])  # some rows are in no group
    args = (normal(24, 12), normal(12, 12, 12), sizes)
    return jax.grad(loss, (0, 1)), args, (P("x"), P("y"), P()), (P("x"), P("y"))


@model
def batched_linear_algebra():
    def run(x):
        square = x @ x.mT + jnp.eye(4)
        solved = jax.grad(lambda a: jnp.linalg.solve(jnp.linalg.cholesky(a), x).sum())(square)
        spectra = jnp.linalg.eigvalsh(square), jnp.linalg.svd(x, compute_uv=False)
        return solved, spectra, abs(jnp.linalg.qr(x)[0]), jnp.linalg.slogdet(square)[1]

    return run, (normal(12, 4, 3),), P("x"), P("y")


@model
def a_key_for_each_row():
    def run(keys, x):
        noise = jax.vmap(lambda key: jax.random.normal(jax.random.fold_in(key, 1), (12,)))(keys)
        return x + noise, jax.random.key_data(keys[::-1])

    return run, (jax.random.split(jax.random.key(1), 12), normal(12, 12)), P("x"), P("y")
