"""A random call of each op, and its value by numpy or by the op's textbook formula."""

import math

import numpy as np

from placements import Layout
from planner.ops.inference import with_operands
from tests.support import oracle, problems


class Draw:
    """Makes the arguments of one call. `shape` has at least two dims, and `axis` is one of them."""

    def __init__(self, rng, mesh):
        self.rng, self.mesh, self.made = rng, mesh, {}
        lengths = rng.choice([[2, 4, 6, 12], [1, 2, 3, 4, 5, 7]])
        self.shape = tuple(rng.choice(lengths) for _ in range(rng.choice([2, 2, 3])))
        self.axis = rng.randrange(-len(self.shape), len(self.shape))
        self.length = self.shape[self.axis]
        self.dtype = rng.choice(["float64", "float64", "float32", "int64", "int8"])
        self.plain = rng.random() < 0.5

    def tensor(self, shape=None, dtype=None):
        shape, dtype = self.shape if shape is None else shape, dtype or self.dtype
        layout = problems.layout(self.rng, self.mesh, shape, dtype, plain=self.plain, partial=0.3)
        self.made[id(layout)] = oracle.make(layout, self.rng.randrange(1000))
        return layout

    def floats(self, shape=None):
        return self.tensor(shape, "float64")

    def indices(self, shape, low, high):
        layout = problems.layout(self.rng, self.mesh, shape, "int64", plain=self.plain, partial=0)
        whole = np.random.default_rng(self.rng.randrange(1000)).integers(low, high, shape)
        self.made[id(layout)] = whole, oracle.shards_of(layout, whole)
        return layout

    def picks(self, shape=(3, 2)):
        return self.indices(shape, -self.length, self.length)

    def other(self):
        """A tensor that broadcasts to `shape`, or a number."""
        if self.rng.random() < 0.3:
            return self.rng.choice([0, 1, 3])
        shape = [self.rng.choice([n, n, 1]) for n in self.shape[self.rng.randrange(2) :]]
        return self.tensor(shape)

    def axes(self):
        return self.rng.choice([None, self.axis, self.axis, (0, -1)])

    def along(self, *lengths):
        """`shape`, with these lengths in place of that of `axis`."""
        at = self.axis % len(self.shape)
        return (*self.shape[:at], *lengths, *self.shape[at + 1 :])

    def regrouped(self):
        """Another shape of the same size."""
        shape, left = [], math.prod(self.shape)
        for _ in range(self.rng.randrange(4)):
            shape.append(self.rng.choice([n for n in range(1, left + 1) if left % n == 0]))
            left //= shape[-1]
        return (*shape, -1)

    def key(self):
        def item(n):
            ends = [self.rng.choice([None, self.rng.randint(-n - 1, n + 1)]) for _ in range(2)]
            window = slice(*ends, self.rng.choice([None, 1, 2, 3, -1]))
            return self.rng.choice([window, window, self.rng.randrange(-n, n)])

        first, last = item(self.shape[0]), item(self.shape[-1])
        return self.rng.choice([first, (first, None, ..., last), (..., last)])


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def top_k(x, k, axis):
    order = np.argsort(-x.astype(float), axis, kind="stable").take(range(k), axis)
    return np.take_along_axis(x, order, axis), order


def scatter_add(a, indices, updates, axis):
    total = a.copy()
    np.add.at(total, (*[slice(None)] * (axis % a.ndim), indices), updates)
    return total


def cross_entropy(logits, labels, axis, ignore_index):
    logs = np.moveaxis(logits - np.logaddexp.reduce(logits, axis, keepdims=True), axis, -1)
    chosen = (labels[..., None] == np.arange(logs.shape[-1])) & (labels != ignore_index)[..., None]
    return -(logs * chosen).sum(-1)


def attention(q, k, v, causal):
    scores = np.einsum("...qd,...kd->...qk", q, k) / math.sqrt(q.shape[-1])
    return softmax(np.where(np.tri(*scores.shape[-2:]) + (not causal), scores, -np.inf)) @ v


FORMULAS = {
    "getitem": lambda a, key: a[key],
    "astype": lambda a, dtype: a.astype(dtype),
    "unstack": lambda a, axis: tuple(np.moveaxis(a, axis, 0)),
    "argsort": lambda a, axis: np.argsort(a, axis, kind="stable"),
    "relu": lambda x: x * (x > 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x, approximate: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "softmax": softmax,
    "log_softmax": lambda x, axis: x - np.logaddexp.reduce(x, axis, keepdims=True),
    "logsumexp": np.logaddexp.reduce,
    "layer_norm": lambda x, w, b: (
        (x - x.mean(-1)[..., None]) / (x.var(-1)[..., None] + 1e-5) ** 0.5 * w + b
    ),
    "rms_norm": lambda x, w: x / ((x**2).mean(-1)[..., None] + 1e-5) ** 0.5 * w,
    "one_hot": lambda indices, count: np.eye(count, dtype="float32")[indices],
    "embedding": lambda indices, table: table[indices],
    "top_k": top_k,
    "scatter_add": scatter_add,
    "cross_entropy": cross_entropy,
    "attention": attention,
}


def args(*given, **named):
    return given, named


def coin(d):
    return d.rng.random() < 0.5


# For some ops, the arguments of a call.
_CALLS = {
    "add subtract multiply maximum minimum less": lambda d: args(
        *d.rng.sample([d.tensor(), d.other()], 2)
    ),
    "divide": lambda d: args(d.floats(), 4),
    "divmod": lambda d: args(d.tensor(dtype="int64"), d.indices(d.shape[1:], 1, 5)),
    "logical_or logical_and": lambda d: args(d.tensor(dtype="bool"), d.tensor(dtype="bool")),
    "negative positive conjugate absolute copy relu ravel": lambda d: args(d.tensor()),
    "tanh sigmoid silu": lambda d: args(d.floats()),
    "gelu": lambda d: args(d.floats(), approximate=coin(d)),
    "where": lambda d: args(d.tensor(dtype="bool"), d.tensor(), d.other()),
    "clip": lambda d: args(d.tensor(), d.other(), d.rng.choice([None, 5])),
    "astype": lambda d: args(d.tensor(), d.rng.choice(["float64", d.dtype])),
    "round": lambda d: args(d.tensor(dtype="int64"), -1),
    "triu tril": lambda d: args(d.tensor(), k=d.rng.randint(-2, 2)),
    "sum max min mean": lambda d: args(d.tensor(), d.axes(), keepdims=coin(d)),
    "prod": lambda d: args(d.tensor(dtype="int64"), axis=d.axes()),
    "any all": lambda d: args(d.tensor(dtype=d.rng.choice(["bool", "int8"])), axis=d.axes()),
    "var std": lambda d: args(d.floats(), axis=d.axes()),
    "logsumexp softmax log_softmax": lambda d: args(d.floats(), axis=d.axis),
    "argmax argmin argsort cumprod": lambda d: args(
        d.tensor(dtype="int64"), d.rng.choice([None, d.axis])
    ),
    "cumsum sort flip": lambda d: args(d.tensor(), axis=d.rng.choice([None, d.axis, d.axis])),
    "top_k": lambda d: args(d.tensor(dtype="int8"), d.rng.randint(1, d.length), d.axis),
    "matmul dot": lambda d: args(
        d.tensor(), d.tensor(d.rng.choice([(d.shape[-1], 3), d.shape[-1:]]))
    ),
    "tensordot": lambda d: args(d.tensor(), d.tensor((3, d.length)), (d.axis, 1)),
    "einsum": lambda d: args("...j,j->j...", d.tensor(), d.tensor(d.shape[-1:])),
    "reshape": lambda d: args(d.tensor(), d.regrouped()),
    "squeeze": lambda d: args(d.tensor(d.along(1)), d.rng.choice([None, d.axis])),
    "expand_dims": lambda d: args(d.tensor(), d.rng.choice([d.axis, (0, 2)])),
    "transpose": lambda d: args(d.tensor(), d.rng.sample(range(len(d.shape)), len(d.shape))),
    "swapaxes moveaxis": lambda d: args(d.tensor(), d.axis, 0),
    "broadcast_to": lambda d: args(d.tensor(d.along(1)), (3, *d.shape)),
    "tile": lambda d: args(d.tensor(), [d.rng.randint(1, 3) for _ in range(d.rng.randint(1, 3))]),
    "roll": lambda d: args(d.tensor(), d.rng.randint(-3, 3), d.axes()),
    "concatenate": lambda d: args(
        [d.tensor(), d.tensor(d.along(3))], axis=d.rng.choice([None, d.axis, d.axis])
    ),
    "stack": lambda d: args([d.tensor(), d.tensor()], axis=d.axis),
    "pad": lambda d: args(
        d.tensor(),
        [d.rng.choice([(0, 0), (1, 2)]) for _ in d.shape],
        **d.rng.choice([{}, {"constant_values": 2}, {"mode": "wrap"}]),
    ),
    "getitem": lambda d: args(d.tensor(), d.key()),
    "split": lambda d: args(d.tensor(), d.rng.choice([[1, 3], 1, 2 - d.length % 2]), d.axis),
    "array_split": lambda d: args(d.tensor(), 3, axis=d.axis),
    "unstack": lambda d: args(d.tensor(d.along(2)), axis=d.axis),
    "take": lambda d: args(d.tensor(), d.picks(), axis=d.rng.choice([None, d.axis, d.axis])),
    "embedding": lambda d: args(d.picks(), d.tensor((d.length, 4))),
    "take_along_axis": lambda d: args(d.tensor(), d.picks(d.along(3)), d.axis),
    "scatter_add": lambda d: args(d.tensor(), d.picks(), d.tensor(d.along(3, 2)), d.axis),
    "one_hot": lambda d: args(d.indices(d.shape, 0, 5), 5),
    "layer_norm": lambda d: args(d.floats(), d.floats(d.shape[-1:]), d.floats(d.shape[-1:])),
    "rms_norm": lambda d: args(d.floats(), d.floats(d.shape[-1:])),
    "cross_entropy": lambda d: args(d.floats(), d.indices(d.along(), -1, d.length), d.axis, -1),
    "attention": lambda d: args(
        d.floats(), d.floats((5, d.shape[-1])), d.floats((*d.shape[:-2], 5, 3)), causal=coin(d)
    ),
}
CALLS = {name: make for names, make in _CALLS.items() for name in names.split()}


class Case:
    """One call of an op on a mesh. `expected` has the value of each result."""

    def __init__(self, name, rng, mesh):
        self._draw = Draw(rng, mesh)
        self.args, self.kwargs = CALLS[name](self._draw)
        wholes, named = self.converted(lambda layout, whole, _: whole.astype(layout.dtype))
        found = (FORMULAS.get(name) or getattr(np, name))(*wholes, **named)
        self.expected = list(map(np.asarray, found if isinstance(found, list | tuple) else [found]))
        self.tolerance = 1e-3 if name == "gelu" else 1e-5 * (self.expected[0].dtype.kind == "f")
        self.dst = None
        if rng.random() < 0.4:
            self.dst = [problems.layout(rng, mesh, e.shape, e.dtype.name) for e in self.expected]

    def converted(self, convert):
        """The arguments, with `convert(layout, whole, shards)` for each tensor."""

        def each(value):
            is_tensor = isinstance(value, Layout)
            return convert(value, *self._draw.made[id(value)]) if is_tensor else value

        return with_operands(self.args, self.kwargs, each)
