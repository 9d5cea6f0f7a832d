"""Seventeen JAX training steps at the sizes of Llama-3-8B and Mixtral, as shapes only.

Inputs, weights and outputs are pinned, and nothing between them. With `by_hand`, a step also has
the constraints on activations that an expert would write, in the manner of MaxText.
A name is MODEL[*LAYERS].STYLE.fwd or .grad, as in `lm*2.fsdp_tp_sp.grad`.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

NAMES = [
    *("mlp.fsdp.grad", "mlp.tp.grad", "mlp.fsdp_tp.fwd", "mlp.fsdp_tp.grad"),
    *("attn.tp_sp.grad", "attn.fsdp_tp.grad", "llama.fsdp.grad", "llama.tp.grad"),
    *("llama.fsdp_tp_sp.fwd", "llama.fsdp_tp.grad", "llama.fsdp_tp_sp.grad"),
    *("moe.ep.grad", "moe.ep_tp.grad", "embed.fsdp.grad", "embed.fsdp_tp.grad"),
    *("lm*2.fsdp.grad", "lm*2.fsdp_tp_sp.grad"),
]


class Sizes(NamedTuple):
    batch: int = 16
    sequence: int = 2048
    width: int = 4096
    hidden: int = 14336
    heads: int = 32
    kv_heads: int = 8
    head: int = 128
    vocabulary: int = 128256
    experts: int = 8


class Style(NamedTuple):
    """A mesh, and the axes that cut the batch, the weights, the features and the sequence."""

    mesh: dict
    batch: object = None
    weights: object = None
    tensor: object = None
    sequence: object = None


STYLES = {
    "fsdp": Style({"fsdp": 8}, "fsdp", "fsdp"),
    "tp": Style({"tp": 8}, tensor="tp"),
    "tp_sp": Style({"tp": 8}, tensor="tp", sequence="tp"),
    "fsdp_tp": Style({"fsdp": 4, "tp": 4}, "fsdp", "fsdp", "tp"),
    "fsdp_tp_sp": Style({"fsdp": 4, "tp": 4}, "fsdp", "fsdp", "tp", "tp"),
    "dp_fsdp_tp": Style({"dp": 2, "fsdp": 2, "tp": 4}, ("dp", "fsdp"), "fsdp", "tp"),
}
STYLES |= {"ep": STYLES["fsdp"], "ep_tp": STYLES["fsdp_tp"]}  # experts lie on the batch's axis


def pinned_jit(fn, mesh, in_specs, out_specs):
    """Return `jax.jit` of a function, with the same pins that `autoshard` takes."""
    ins, outs = jax.tree.map(lambda spec: NamedSharding(mesh, spec), (in_specs, out_specs))
    return jax.jit(fn, in_shardings=ins, out_shardings=outs)


class TrainingStep:
    """`run(*args)` is the step, and `pins` has its mesh and specs as keywords."""

    def __init__(self, name, by_hand=False, sizes=None, style=None):
        model, style_name, mode = name.split(".")
        self.model, _, layers = model.partition("*")
        self.style = style = style or STYLES[style_name]
        sizes = sizes or Sizes()
        self.sizes = sizes if style.batch else sizes._replace(batch=max(sizes.batch // 8, 1))
        devices = np.array(jax.devices()[: math.prod(style.mesh.values())])
        self.mesh = Mesh(devices.reshape(*style.mesh.values()), tuple(style.mesh))
        self.by_hand, self.has_vocabulary = by_hand, self.model in ("embed", "lm")

        weights = {"layers": [self._layer_weights()] * int(layers or self.model != "embed")}
        rows = (self.sizes.batch, sizes.sequence)
        if self.has_vocabulary:
            weights["embedding"] = _array(
                (sizes.vocabulary, sizes.width), style.tensor, style.weights
            )
            weights["head"] = _array((sizes.width, sizes.vocabulary), style.weights, style.tensor)
            weights["scale"] = _array((sizes.width,))
            data = _array(rows, style.batch, style.sequence, dtype="int32")
        else:
            data = _array((*rows, sizes.width), style.batch, style.sequence)
        has_target = self.has_vocabulary or mode == "grad"
        described = (weights, data, data) if has_target else (weights, data)
        self.args = jax.tree.map(lambda array: array.shape, described, is_leaf=_is_array)
        ins = jax.tree.map(lambda array: array.spec, described, is_leaf=_is_array)
        if mode == "fwd":
            self.run, outs = self.forward, P() if has_target else data.spec
        else:  # a block also hands back the gradient of its input
            wanted = (0,) if self.has_vocabulary else (0, 1)
            self.run, outs = jax.value_and_grad(self.forward, wanted), (P(), ins[: len(wanted)])
        self.pins = {"mesh": self.mesh, "in_specs": ins, "out_specs": outs}

    def jit(self):
        """Return the step with its layouts left to XLA."""
        return pinned_jit(self.run, **self.pins)

    def _layer_weights(self):
        n, w, t = self.sizes, self.style.weights, self.style.tensor
        up, kv = _array((n.width, n.hidden), w, t), _array((n.width, n.kv_heads * n.head), w, t)
        mlp = {"gate": up, "up": up, "down": _array((n.hidden, n.width), t, w)}
        attention = {"q": _array((n.width, n.heads * n.head), w, t), "k": kv, "v": kv}
        attention["o"] = _array((n.heads * n.head, n.width), t, w)
        up = _array((n.experts, n.width, n.hidden), w, None, t)
        experts = {"router": _array((n.width, n.experts)), "gate": up, "up": up}
        experts["down"] = _array((n.experts, n.hidden, n.width), w, t)
        llama = mlp | attention | {"scales": [_array((n.width,))] * 2}
        return {"mlp": mlp, "attn": attention, "moe": experts}.get(self.model, llama)

    def pin(self, x, *spec):
        sharding = NamedSharding(self.mesh, P(*spec))
        return jax.lax.with_sharding_constraint(x, sharding) if self.by_hand else x

    def residual(self, x):
        return self.pin(x, self.style.batch, self.style.sequence, None)

    def features(self, x):
        return self.pin(x, self.style.batch, None, self.style.tensor)

    def norm(self, x, scale):
        return self.residual(x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * scale)

    def rotate(self, x):
        half = self.sizes.head // 2
        speeds = jnp.exp(jnp.arange(half, dtype="float32") * (-13.0 / half))
        angles = jnp.arange(self.sizes.sequence, dtype="float32")[:, None] * speeds
        cos, sin = jnp.cos(angles)[:, None], jnp.sin(angles)[:, None]
        first, second = jnp.split(x, 2, -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    def mlp(self, p, x):
        hidden = jax.nn.silu(self.features(x @ p["gate"])) * self.features(x @ p["up"])
        return self.residual(self.features(hidden) @ p["down"])

    def attn(self, p, x):
        n, rows = self.sizes, x.shape[:2]
        q, k, v = (self.features((x @ p[name]).reshape(*rows, -1, n.head)) for name in "qkv")
        q, k = self.rotate(q).reshape(*rows, n.kv_heads, -1, n.head), self.rotate(k)
        scores = jnp.einsum("bskgh,btkh->bkgst", q, k) / math.sqrt(n.head)
        is_past = jnp.arange(n.sequence)[:, None] >= jnp.arange(n.sequence)
        shares = jax.nn.softmax(jnp.where(is_past, scores, -1e30), -1)
        mixed = jnp.einsum("bkgst,btkh->bskgh", shares, v).reshape(*rows, -1)
        return self.residual(self.features(mixed) @ p["o"])

    def moe(self, p, x):
        """Two experts for each token and a capacity of 1.25, dispatched by einsum as in GShard."""
        n, (_, b, w, t, _), pin = self.sizes, self.style, self.pin
        gates, chosen = jax.lax.top_k(jax.nn.softmax(pin(x @ p["router"], b), -1), 2)
        hot = jax.nn.one_hot(chosen, n.experts)
        is_sent, weight = hot.sum(2), (hot * gates[..., None]).sum(2)
        slot = (jnp.cumsum(is_sent, 1) - 1).astype("int32")
        capacity = int(2 * n.sequence / n.experts * 1.25)
        dispatch = pin(jax.nn.one_hot(slot, capacity) * is_sent[..., None], b)
        sent = pin(pin(jnp.einsum("bsec,bsd->ebcd", dispatch, x), None, b), w)
        gate, up = (
            pin(jnp.einsum("ebcd,edf->ebcf", sent, p[name]), w, None, None, t)
            for name in ("gate", "up")
        )
        made = jnp.einsum("ebcf,efd->ebcd", jax.nn.silu(gate) * up, p["down"])
        made = pin(pin(made, w), None, b)
        return self.residual(jnp.einsum("bsec,ebcd->bsd", dispatch * weight[..., None], made))

    def layer(self, p, x):
        if self.model in ("mlp", "attn", "moe"):
            return self.residual(x + getattr(self, self.model)(p, x))
        x = self.residual(x + self.attn(p, self.norm(x, p["scales"][0])))
        return self.residual(x + self.mlp(p, self.norm(x, p["scales"][1])))

    def forward(self, weights, x, target=None):
        if self.has_vocabulary:
            x = self.residual(weights["embedding"][x])
        for p in weights["layers"]:
            x = self.layer(p, x)
        if not self.has_vocabulary:
            return x if target is None else jnp.mean((x - target) ** 2)
        logits = self.features(self.norm(x, weights["scale"]) @ weights["head"])
        return -jnp.take_along_axis(jax.nn.log_softmax(logits, -1), target[..., None], -1).mean()


class _Array(NamedTuple):
    shape: jax.ShapeDtypeStruct
    spec: P


def _array(shape, *spec, dtype="float32"):
    return _Array(jax.ShapeDtypeStruct(shape, dtype), P(*spec))


def _is_array(node):
    return isinstance(node, _Array)
