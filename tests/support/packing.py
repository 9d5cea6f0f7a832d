"""Tiny Llamas with packed weights, and their dequantisation. Nothing here uses the planner."""

from typing import NamedTuple

import numpy as np

CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 64}
CONFIG |= {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": False}
LAYER = "model.layers.0."
LINEAR = {"self_attn.q_proj": (128, 128), "self_attn.o_proj": (128, 128)}
LINEAR |= {"self_attn.k_proj": (64, 128), "self_attn.v_proj": (64, 128)}
LINEAR |= {"mlp.gate_proj": (256, 128), "mlp.up_proj": (256, 128), "mlp.down_proj": (128, 256)}
_AWQ_ORDER = np.array([0, 2, 4, 6, 1, 3, 5, 7])  # of the values in one integer


class Scheme(NamedTuple):
    """A group of -1 is all of an output's inputs. `scattered` is activation order."""

    method: str
    bits: int = 4
    group: int = 32
    scattered: bool = False

    def config(self, **more):
        """Return the model's config. `more` changes its quantization_config."""
        sizes = {"bits": self.bits, "group_size": self.group}
        if self.method == "awq":
            table = sizes | {"version": "gemm", "zero_point": True}
        elif self.method == "gptq":
            table = sizes | {"desc_act": self.scattered, "sym": True, "checkpoint_format": "gptq"}
        else:
            weights = {"num_bits": self.bits, "type": "int", "symmetric": False}
            weights |= {"strategy": "channel"}
            if self.group > 0:
                weights |= {"strategy": "group", "group_size": self.group}
            table = {"format": "pack-quantized", "version": "0.17.0", "ignore": ["lm_head"]}
            table |= {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}
        return CONFIG | {"quantization_config": {"quant_method": self.method} | table | more}

    def _packed(self, values):
        """Pack each row into int32s, lowest bits first."""
        if self.method == "awq":
            values = values.reshape(len(values), -1, 8)[..., _AWQ_ORDER].reshape(values.shape)
        bits = np.unpackbits(values[..., None], axis=2, count=self.bits, bitorder="little")
        bits = bits.reshape(len(values), -1)
        return np.ascontiguousarray(np.packbits(bits, axis=1, bitorder="little")).view("int32")

    def _unpacked(self, words):
        bits = np.unpackbits(np.ascontiguousarray(words).view("uint8"), axis=1, bitorder="little")
        values = sum(bits[:, n :: self.bits].astype("int16") << n for n in range(self.bits))
        if self.method == "awq":
            eights = values.reshape(len(values), -1, 8)
            return eights[..., np.argsort(_AWQ_ORDER)].reshape(values.shape)
        return values

    def _groups(self, inputs):
        return np.arange(inputs) // (self.group if self.group > 0 else inputs)

    def module(self, rng, outputs, inputs):
        """Return a random linear module's tensors. Its products are exact in float64."""
        groups = self._groups(inputs).astype("int32")
        values = rng.integers(2**self.bits, size=(outputs, inputs), dtype="uint8")
        zeros = rng.integers(2**self.bits, size=(groups[-1] + 1, outputs), dtype="uint8")
        scales = rng.integers(1, 100, zeros.shape).astype("float16")
        groups = rng.permutation(groups) if self.scattered else groups
        if self.method == "compressed-tensors":
            found = {"weight_packed": self._packed(values), "weight_scale": scales.T}
            found |= {"weight_zero_point": self._packed(zeros).T}
            found |= {"weight_shape": np.array([outputs, inputs])}
            return found | ({"weight_g_idx": groups} if self.scattered else {})
        found = {"qzeros": self._packed(zeros), "scales": scales}
        if self.method == "awq":
            return found | {"qweight": self._packed(values.T)}
        return found | {"qweight": self._packed(values).T, "g_idx": groups}

    def dequantised(self, tensors, module):
        """Return the [out, in] weight that a module's tensors hold, whole or of one rank."""
        own = {n.rpartition(".")[2]: it for n, it in tensors.items() if n.startswith(f"{module}.")}
        if self.method == "compressed-tensors":
            values, scales = self._unpacked(own["weight_packed"]), own["weight_scale"].T
            zeros, groups = self._unpacked(own["weight_zero_point"].T), own.get("weight_g_idx")
        else:
            zeros, scales, groups = self._unpacked(own["qzeros"]), own["scales"], own.get("g_idx")
            is_awq = self.method == "awq"
            values = (
                self._unpacked(own["qweight"]).T if is_awq else self._unpacked(own["qweight"].T)
            )
        assert groups is None or len(groups) == values.shape[1]
        if not self.scattered:  # kernels then ignore g_idx
            groups = self._groups(values.shape[1])
        assert zeros.shape == scales.shape and (self.scattered or len(scales) == groups[-1] + 1)
        return (values - zeros[groups].T) * scales[groups].T.astype("float64")

    def model(self, linear=LINEAR):
        """Return the tensors of a model of one layer."""
        rng = np.random.default_rng(0)
        plain = {"model.embed_tokens": (64, 128), "lm_head": (64, 128), "model.norm": (128,)}
        plain |= {f"{LAYER}{name}_layernorm": (128,) for name in ("input", "post_attention")}
        found = {f"{name}.weight": rng.random(it).astype("float16") for name, it in plain.items()}
        for module, shape in linear.items():
            found |= {f"{LAYER}{module}.{k}": it for k, it in self.module(rng, *shape).items()}
        return found
