"""Ops that work along a dim that is cut. Each takes x of shape (24, 24), which both axes cut."""

from tests.autoshard.devices import jax
from tests.autoshard.models import normal

jnp, lax = jax.numpy, jax.lax


def laplacian(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]


def heat(u):
    return u.at[1:-1, 1:-1].add(0.1 * laplacian(u))


def convolved(x, size=3, stride=1, padding="SAME", **options):
    def conv(x, kernel):
        return lax.conv_general_dilated(x[None, None], kernel, (stride,) * 2, padding, **options)

    return with_gradient(conv, x, normal(2, 1, size, size))


def with_gradient(fn, *args):
    made, backward = jax.vjp(fn, *args)
    return made, backward(jnp.cos(made))


def pooled(x, op, start, size, stride, padding):
    return lax.reduce_window(x, start, op, (size, size), (stride, stride), padding)


def through_loops(x):
    edges = x[1:] - x[:-1]
    edges, rows = lax.scan(lambda c, n: (c * n + 1, c[:, 1:]), edges, jnp.arange(2.0))
    edges = lax.while_loop(lambda c: c.max() < 9, lambda c: abs(c) * 2 + x[1:], edges)
    edges = lax.cond(x.sum() > 0, lambda: edges + rows.sum(), lambda: x[:-1])
    return jax.grad(lambda e: jax.checkpoint(lambda e: jnp.sin(e[1:]).sum())(e))(edges)


def place(x, number):
    """Return a number that is not known until the step runs."""
    return number + (x[0, 0] > 99).astype("int32")


HALOS = {
    "roll": lambda x: (jnp.roll(x, 1, 0), jnp.roll(x, (-2, 13), (0, 1)), jnp.roll(x > 0, 23, 1)),
    "shift": lambda x: jnp.pad(x[:-1], ((1, 0), (0, 0)), constant_values=7),
    "differences": lambda x: (
        jnp.diff(x, axis=0).max(),
        (jnp.diff(x) ** 2).sum(1),
        x[1:].argmin(0),
    ),
    "heat": lambda x: with_gradient(heat, x),
    "padded stencil": lambda x: [laplacian(jnp.pad(x, 1, m)) for m in ("constant", "wrap", "edge")],
    "borders": lambda x: x.at[0].set(x[-1]).at[3:5, 1:].set(2).at[-2, 1:-1].add(x[1, 2:]),
    "apply": lambda x: x.at[1:-1].apply(jnp.cos).at[3, 2:5].apply(jnp.exp),
    "split and join": lambda x: jnp.concatenate([*jnp.split(x, 2, 1)[::-1], x[:, :3]], 1)[:, 3:],
    "strides": lambda x: with_gradient(lambda x: x[::2, 1::2] * x[1::2, :-1:2], x),
    "noise on a slice": lambda x: x[1:] * jax.random.normal(jax.random.key(0), (23, 24)),
    "matmul on a slice": lambda x: (
        (x[1:].T @ (1 / x[:-1])) / 99 + (x[1:] * jnp.arange(23)[:, None]).min()
    ),
    "convolution": convolved,
    "strided convolution": lambda x: convolved(x, 4, 2),
    "dilated convolution": lambda x: convolved(x, 3, 1, [(4, 0), (2, 2)], rhs_dilation=(2, 2)),
    "valid convolution": lambda x: convolved(jnp.pad(x, 1, "wrap")[:, 1:-1], 3, 1, "VALID"),
    "sum pooling": lambda x: with_gradient(lambda x: pooled(x, lax.add, 0.0, 3, 2, "SAME"), x),
    "max pooling": lambda x: with_gradient(
        lambda x: pooled(x, lax.max, -jnp.inf, 2, 2, "VALID"), x
    ),
    "overlapping max pooling": lambda x: with_gradient(
        lambda x: pooled(x - 3, lax.max, -jnp.inf, 3, 2, "SAME"), x
    ),
    "min pooling with ties": lambda x: with_gradient(
        lambda x: pooled(x, lax.min, jnp.inf, 6, 1, "SAME"), x.round() + 3
    ),
    "loops": through_loops,
    "read a block": lambda x: [
        lax.dynamic_slice(x, (place(x, at), place(x, 5)), size)
        for at, size in [(11, (2, 3)), (99, (1, 24)), (3, (14, 1))]
    ],
    "write a block": lambda x: [
        lax.dynamic_update_slice(x, jnp.asarray(normal(*size)), (place(x, at), place(x, 5)))
        for at, size in [(11, (2, 3)), (99, (1, 24)), (3, (14, 1))]
    ],
    "write a row each": lambda x: jax.vmap(
        lambda row, at: lax.dynamic_update_slice(row, jnp.ones(1), (at,))
    )(x, place(x, jnp.arange(24) * 2 - 4)),
}
