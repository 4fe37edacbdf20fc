"""A Llama-style language model in plain JAX, with a KV cache. It knows nothing of jnpu."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from safetensors.flax import load_file

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
Weights = dict[str, Any]

# As in serving engines, projections of one input share a matmul.
_NAMES = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "o": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
    "attn_norm": ("input_layernorm",),
    "mlp_norm": ("post_attention_layernorm",),
}


class Cache(NamedTuple):
    keys_and_values: Array  # [layers, batch, 2 * kv heads, slots, head size]
    rotary: Array  # The cosines and sines of every slot: [2, slots, head size]


class Config(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    rope_theta: float = 10_000.0
    eps: float = 1e-5

    @property
    def head_size(self) -> int:
        return self.width // self.heads


def weight_shapes(config: Config, dtype: Any = jnp.bfloat16) -> Weights:
    """The weights as shapes only, with the layers stacked on axis 0."""
    width, kv = config.width, config.kv_heads * config.head_size
    layer = {"qkv": (width, width + 2 * kv), "o": (width, width)}
    layer |= {"gate_up": (width, 2 * config.hidden), "down": (config.hidden, width)}
    layer |= {"attn_norm": (width,), "mlp_norm": (width,)}
    return {
        "embedding": jax.ShapeDtypeStruct((config.vocabulary, width), dtype),
        "layers": {
            name: jax.ShapeDtypeStruct((config.layers, *shape), dtype)
            for name, shape in layer.items()
        },
        "norm": jax.ShapeDtypeStruct((width,), dtype),
        "head": jax.ShapeDtypeStruct((width, config.vocabulary), dtype),
    }


def random_weights(config: Config, dtype: Any = jnp.bfloat16) -> Weights:
    rng = np.random.default_rng(0)

    def draw(path: Any, shape: jax.ShapeDtypeStruct) -> Array:
        scale = 1 if path[-1].key.endswith(("norm", "embedding")) else shape.shape[-2] ** -0.5
        return jnp.asarray(rng.standard_normal(shape.shape, np.float32) * scale, dtype)

    return jax.tree.map_with_path(draw, weight_shapes(config, dtype))


def locate(name_or_folder: str) -> Path:
    if Path(name_or_folder).is_dir():
        return Path(name_or_folder)
    from huggingface_hub import hf_hub_download

    files = [
        hf_hub_download(name_or_folder, name)
        for name in ("config.json", "tokenizer.json", "model.safetensors")
    ]
    return Path(files[0]).parent


def load(folder: Path, dtype: Any = jnp.bfloat16) -> tuple[Config, Weights]:
    """Reads a Hugging Face Llama checkpoint that is held in one safetensors file."""
    settings, tensors = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    fields = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
    config = Config(*(settings[name] for name in [*fields.split(), "rope_theta", "rms_norm_eps"]))
    embedding = tensors["model.embed_tokens.weight"]

    def joined(layer: int, names: tuple[str, ...]) -> Array:
        return jnp.concatenate([tensors[f"model.layers.{layer}.{name}.weight"] for name in names]).T

    layers = {
        ours: jnp.stack([joined(i, names) for i in range(config.layers)])
        for ours, names in _NAMES.items()
    }
    head = tensors.get("lm_head.weight", embedding).T
    weights = {
        "embedding": embedding,
        "layers": layers,
        "norm": tensors["model.norm.weight"],
        "head": head,
    }
    return config, jax.tree.map(lambda x: x.astype(dtype), weights)


def empty_cache(config: Config, batch: int, slots: int, dtype: Any = jnp.bfloat16) -> Cache:
    frequencies = config.rope_theta ** (
        -jnp.arange(0, config.head_size, 2, jnp.float32) / config.head_size
    )
    angles = jnp.tile(jnp.outer(jnp.arange(slots, dtype=jnp.float32), frequencies), 2)
    zeros = jnp.zeros((config.layers, batch, 2 * config.kv_heads, slots, config.head_size), dtype)
    return Cache(zeros, jnp.stack([jnp.cos(angles), jnp.sin(angles)]).astype(dtype))


def rms_norm(config: Config, x: Array, gamma: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + config.eps)).astype(
        x.dtype
    ) * gamma[None, None]


def layer(
    config: Config, weights: Weights, x: Array, stored: Array, start: Any, rotary: Array
) -> tuple[Array, Array]:
    batch, tokens, _ = x.shape
    with jax.named_scope("attn"):
        projected = rms_norm(config, x, weights["attn_norm"]) @ weights["qkv"]
        qk, v = jnp.split(
            projected.reshape(batch, tokens, -1, config.head_size).swapaxes(1, 2),
            [config.heads + config.kv_heads],
            1,
        )
        first, second = jnp.split(qk, 2, -1)
        qk = (
            qk * rotary[0, None, None]
            + jnp.concatenate([-second, first], -1) * rotary[1, None, None]
        )
        q, k = jnp.split(qk, [config.heads], 1)
        stored = lax.dynamic_update_slice_in_dim(stored, jnp.concatenate([k, v], 1), start, 2)
        keys, values = jnp.split(stored, 2, 1)
        q = q.reshape(batch, config.kv_heads, -1, tokens, config.head_size)
        scores = jnp.einsum("bhgtd,bhsd->bhgts", q, keys, preferred_element_type=jnp.float32)
        visible = jnp.arange(keys.shape[2])[None] <= start + jnp.arange(tokens)[:, None]
        attention = jax.nn.softmax(jnp.where(visible, scores * config.head_size**-0.5, -jnp.inf))
        mixed = jnp.einsum("bhgts,bhsd->bthgd", attention.astype(x.dtype), values)
        x = x + mixed.reshape(batch, tokens, -1) @ weights["o"]
    with jax.named_scope("mlp"):
        gate, up = jnp.split(rms_norm(config, x, weights["mlp_norm"]) @ weights["gate_up"], 2, -1)
        return x + (jax.nn.silu(gate) * up) @ weights["down"], stored


def forward(
    config: Config,
    weights: Weights,
    tokens: Array,
    cache: Cache | None = None,
    start: Any = 0,
    unroll: bool = False,
) -> tuple[Array, Cache]:
    """Float32 log-probabilities after each of `tokens[batch, n]`, which take the positions from `start` on."""
    x = weights["embedding"][tokens]
    cache = cache or empty_cache(config, *tokens.shape, x.dtype)
    rotary, stacks = (
        lax.dynamic_slice_in_dim(cache.rotary, start, tokens.shape[1], 1),
        (weights["layers"], cache.keys_and_values),
    )

    def step(x: Array, own: tuple[Weights, Array]) -> tuple[Array, Array]:
        return layer(config, own[0], x, own[1], start, rotary)

    if unroll:
        parts = []
        for i in range(config.layers):
            x, part = step(x, jax.tree.map(lambda stack, i=i: stack[i], stacks))
            parts.append(part)
        stored = jnp.stack(parts)
    else:
        x, stored = lax.scan(step, x, stacks)
    with jax.named_scope("head"):
        logits = jnp.dot(
            rms_norm(config, x, weights["norm"]),
            weights["head"],
            preferred_element_type=jnp.float32,
        )
        return jax.nn.log_softmax(logits), Cache(stored, cache.rotary)
