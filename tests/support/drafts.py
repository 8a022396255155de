"""Tiny drafts in their published layouts, and what they compute, in NumPy from their tensors.

A reference takes the tokens [T] and features [T, H] of a whole sequence. It returns the logits
[T, V] and the features [T, H] for the draft's next step.
"""

import json

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from tests.support import tiny

MISTRAL = tiny.FIXTURES / "published/mistral"


def _draw(shapes):
    rng = np.random.default_rng(0)
    return {
        f"{name}.weight": np.float32(
            rng.normal(0, shape[1] ** -0.5, shape) if shape[1:] else rng.normal(1, 0.2, shape)
        )
        for name, shape in shapes.items()
    }


def write_eagle3(
    folder, layer="midlayer", rows=96, embedding=False, sizes=(64, 96, 12, 80), **settings
):
    """With fewer `rows` than the vocabulary, the head has every other token.

    The `sizes` are those of the residual stream, the vocabulary, a head and the MLP. By default
    they suit the m3 fixture.
    """
    hidden, vocabulary, head, width = sizes
    config = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "hidden_size": hidden,
        "vocab_size": vocabulary,
        "draft_vocab_size": rows,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": head,
        "intermediate_size": width,
        "rope_theta": 500.0,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 2048,
    } | settings
    inner = dict.fromkeys(("hidden_norm", "input_layernorm", "post_attention_layernorm"), (hidden,))
    heads = zip("qkv", (4, 2, 2), strict=True)
    inner |= {f"self_attn.{x}_proj": (n * head, 2 * hidden) for x, n in heads}
    inner |= {"self_attn.o_proj": (hidden, 4 * head), "mlp.down_proj": (hidden, width)}
    inner |= {"mlp.gate_proj": (width, hidden), "mlp.up_proj": (width, hidden)}
    shapes = {f"{layer}.{name}": shape for name, shape in inner.items()}
    shapes |= {"fc": (hidden, 3 * hidden), "norm": (hidden,), "lm_head": (rows, hidden)}
    shapes |= {f"fc_norm.{n}": (hidden,) for n in range(3) if config.get("fc_norm")}
    shapes |= {"input_norm": (3 * hidden,)} if config.get("norm_before_fc") else {}
    tensors = _draw(shapes | ({"embed_tokens": (vocabulary, hidden)} if embedding else {}))
    if rows < vocabulary:
        tensors |= {"d2t": np.arange(rows) + 1, "t2d": np.arange(vocabulary) % 2 == 1}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_eagle(folder):
    """For the block-FP8 Mistral fixture, in per-tensor FP8 with fixed input scales."""
    params = json.loads((MISTRAL / "params.json").read_text())
    del params["quantization_config"]
    params |= {
        "n_layers": 1,
        "quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"},
    }
    params["moe"]["first_k_dense_replace"] = 0
    inner = {"attention_norm": (144,), "ffn_norm": (144,), "gate": (6, 144)}
    attention = {"wq_a": (48, 144), "q_a_norm": (48,), "wq_b": (144, 48), "wo": (144, 48)}
    attention |= {"wkv_a_with_mqa": (56, 144), "kv_a_norm": (40,), "wkv_b": (128, 40)}
    inner |= {f"attention.{name}": shape for name, shape in attention.items()}
    for mlp in ("shared_experts", *(f"experts.{n}" for n in range(6))):
        inner |= {f"{mlp}.w1": (16, 144), f"{mlp}.w3": (16, 144), f"{mlp}.w2": (144, 16)}
    shapes = {f"layers.0.{name}": shape for name, shape in inner.items()}
    tensors = _draw(shapes | {"eagle_linear": (144, 288), "norm": (144,)})
    for name, weight in list(tensors.items()):
        if weight.ndim == 2 and not name.endswith("gate.weight"):
            scale = np.array(abs(weight).max() / 448, np.float32)
            module = name.removesuffix("weight")
            tensors[name] = (weight / scale).astype(jnp.float8_e4m3fn)
            tensors |= {
                module + "qscale_weight": scale,
                module + "qscale_act": np.array(0.02, "f4"),
            }
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "consolidated.safetensors")
    (folder / "params.json").write_text(json.dumps(params))
    return folder


class Reference:
    """`embedding` and `head` [V, H] are the target's."""

    def __init__(self, folder, embedding, head):
        (weights,), (config,) = folder.glob("*.safetensors"), folder.glob("*.json")
        tensors = tiny.read_tensors(weights)
        self.tensors = {name.replace("midlayer", "layers.0"): t for name, t in tensors.items()}
        self.config, self.embedding, self.head = json.loads(config.read_text()), embedding, head

    def weight(self, name):
        scale = self.tensors.get(f"{name}.qscale_weight", 1)
        return self.tensors[f"{name}.weight"].astype(np.float64) * scale

    def linear(self, name, x):
        return x @ self.weight(name).T

    def norm(self, name, x):
        return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-6) * self.weight(name)

    def mlp(self, prefix, names, x):
        gate, up = (self.linear(prefix + name, x) for name in names[:2])
        return self.linear(prefix + names[2], gate / (1 + np.exp(-gate)) * up)


def _softmax(x):
    return np.exp(x - x.max(-1, keepdims=True)) / np.exp(x - x.max(-1, keepdims=True)).sum(
        -1, keepdims=True
    )


def _attend(q, k, v):
    """Each [T, heads, D] -> [T, heads * D]."""
    logits = np.einsum("thd,shd->hts", q, k) / np.sqrt(q.shape[2])
    weights = _softmax(np.where(np.tri(len(q), dtype=bool), logits, -np.inf))
    return np.einsum("hts,shd->thd", weights, v).reshape(len(q), -1)


def _rotate(real, imaginary, frequencies):
    rotated = (real + 1j * imaginary) * np.exp(
        1j * np.arange(len(real))[:, None, None] * frequencies
    )
    return np.concatenate([rotated.real, rotated.imag], -1)


class Eagle3(Reference):
    def features(self, inputs, final):
        if self.config.get("fc_norm"):
            inputs = [self.norm(f"fc_norm.{n}", x) for n, x in enumerate(inputs)]
        joined = np.concatenate(inputs, 1)
        normed = self.config.get("norm_before_fc")
        return self.linear("fc", self.norm("input_norm", joined) if normed else joined)

    def __call__(self, tokens, h):
        table = self.tensors.get("embed_tokens.weight", self.embedding)
        normed = self.norm("layers.0.hidden_norm", h)
        u = np.concatenate([self.norm("layers.0.input_layernorm", table[tokens]), normed], 1)
        q, k, v = (
            self.linear(f"layers.0.self_attn.{x}_proj", u).reshape(len(h), -1, 12) for x in "qkv"
        )
        q, k = (_rotate(a[..., :6], a[..., 6:], 500 ** (-np.arange(6) / 6)) for a in (q, k))
        r = self.linear("layers.0.self_attn.o_proj", _attend(q, k.repeat(2, 1), v.repeat(2, 1)))
        r += normed if self.config.get("norm_before_residual") else h
        x = self.norm("layers.0.post_attention_layernorm", r)
        o = r + self.mlp("layers.0.mlp.", ("gate_proj", "up_proj", "down_proj"), x)
        logits, rows = np.full((len(h), 96), -np.inf), np.arange(self.config["draft_vocab_size"])
        logits[:, rows + self.tensors.get("d2t", 0)] = self.linear("lm_head", self.norm("norm", o))
        return logits, self.norm("norm", o) if self.config.get("norm_output") else o


class Eagle(Reference):
    def features(self, inputs, final):
        return final

    def __call__(self, tokens, h):
        x = self.linear("eagle_linear", np.concatenate([self.embedding[tokens], h], 1))
        x += self.attention(self.norm("layers.0.attention_norm", x))
        u, names = self.norm("layers.0.ffn_norm", x), ("w1", "w3", "w2")
        p = _softmax(self.linear("layers.0.gate", u))
        p *= p >= np.sort(p)[:, -2:-1]
        p *= 1.5 / p.sum(1, keepdims=True)
        x += sum(p[:, [n]] * self.mlp(f"layers.0.experts.{n}.", names, u) for n in range(6))
        out = self.norm("norm", x + self.mlp("layers.0.shared_experts.", names, u))
        return out @ self.head.T, out

    def attention(self, x):
        at, count = "layers.0.attention.", len(x)
        q = self.linear(at + "wq_b", self.norm(at + "q_a_norm", self.linear(at + "wq_a", x)))
        q = q.reshape(count, 4, 36) * (1 + 0.5 * np.log1p(np.arange(count) // 64))[:, None, None]
        latent, key = np.split(self.linear(at + "wkv_a_with_mqa", x), [40], 1)
        kv = self.linear(at + "wkv_b", self.norm(at + "kv_a_norm", latent)).reshape(count, 4, 32)
        # YaRN by 8 from 64 tokens: pair 0 turns more than 8 times, and those from 4 less than once.
        slowed = np.clip(np.arange(8) / 4, 0, 1)
        frequencies = 200 ** (-np.arange(8) / 8) * (1 - slowed + slowed / 8)
        rope, key = (
            _rotate(a[..., ::2], a[..., 1::2], frequencies) for a in (q[..., 20:], key[:, None])
        )
        q = np.concatenate([q[..., :20], rope], 2)
        k = np.concatenate([kv[..., :20], key.repeat(4, 1)], 2)
        return self.linear(at + "wo", _attend(q, k, kv[..., 20:]))
