"""A Llama-style language model in plain JAX, with a KV cache. It knows nothing of jnpu."""

import json
import operator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike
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


def weight_shapes(config: Config, dtype: DTypeLike = jnp.bfloat16) -> Weights:
    """The weights as shapes only, with the layers stacked on axis 0."""

    def array(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype)

    layers = config.layers
    width = config.width
    kv_width = config.kv_heads * config.head_size
    return {
        "embedding": array(config.vocabulary, width),
        "layers": {
            "qkv": array(layers, width, width + 2 * kv_width),
            "o": array(layers, width, width),
            "gate_up": array(layers, width, 2 * config.hidden),
            "down": array(layers, config.hidden, width),
            "attn_norm": array(layers, width),
            "mlp_norm": array(layers, width),
        },
        "norm": array(width),
        "head": array(width, config.vocabulary),
    }


def random_weights(config: Config, dtype: DTypeLike = jnp.bfloat16) -> Weights:
    rng = np.random.default_rng(0)

    def draw(path: jax.tree_util.KeyPath, weight: jax.ShapeDtypeStruct) -> Array:
        values = rng.standard_normal(weight.shape, np.float32)
        is_projection = not path[-1].key.endswith(("norm", "embedding"))
        if is_projection:
            values *= weight.shape[-2] ** -0.5
        return jnp.asarray(values, dtype)

    return jax.tree.map_with_path(draw, weight_shapes(config, dtype))


def locate(name_or_folder: str) -> Path:
    """The folder of a checkpoint, which is downloaded if it is given by its name on the Hub."""
    if Path(name_or_folder).is_dir():
        return Path(name_or_folder)
    from huggingface_hub import hf_hub_download

    names = ("config.json", "tokenizer.json", "model.safetensors")
    files = [hf_hub_download(name_or_folder, name) for name in names]
    return Path(files[0]).parent


def load(folder: Path, dtype: DTypeLike = jnp.bfloat16) -> tuple[Config, Weights]:
    """Reads a Hugging Face Llama checkpoint that is held in one safetensors file."""
    settings = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    config = Config(
        layers=settings["num_hidden_layers"],
        width=settings["hidden_size"],
        hidden=settings["intermediate_size"],
        heads=settings["num_attention_heads"],
        kv_heads=settings["num_key_value_heads"],
        vocabulary=settings["vocab_size"],
        rope_theta=settings["rope_theta"],
        eps=settings["rms_norm_eps"],
    )
    tensors = load_file(folder / "model.safetensors")

    def joined(layer: int, names: tuple[str, ...]) -> Array:
        parts = [tensors[f"model.layers.{layer}.{name}.weight"] for name in names]
        return jnp.concatenate(parts).T  # PyTorch stores [outputs, inputs].

    def stacked(names: tuple[str, ...]) -> Array:
        return jnp.stack([joined(layer, names) for layer in range(config.layers)])

    embedding = tensors["model.embed_tokens.weight"]
    weights = {
        "embedding": embedding,
        "layers": {ours: stacked(theirs) for ours, theirs in _NAMES.items()},
        "norm": tensors["model.norm.weight"],
        "head": tensors.get("lm_head.weight", embedding).T,
    }
    return config, jax.tree.map(lambda x: x.astype(dtype), weights)


def empty_cache(config: Config, batch: int, slots: int, dtype: DTypeLike = jnp.bfloat16) -> Cache:
    exponents = -jnp.arange(0, config.head_size, 2, jnp.float32) / config.head_size
    frequencies = config.rope_theta**exponents
    positions = jnp.arange(slots, dtype=jnp.float32)
    angles = jnp.tile(jnp.outer(positions, frequencies), 2)  # [slots, head size]
    zeros = jnp.zeros((config.layers, batch, 2 * config.kv_heads, slots, config.head_size), dtype)
    rotary = jnp.stack([jnp.cos(angles), jnp.sin(angles)])
    return Cache(zeros, rotary.astype(dtype))


def rms_norm(config: Config, x: Array, gamma: Array) -> Array:
    wide = x.astype(jnp.float32)
    mean_square = (wide * wide).mean(-1, keepdims=True)
    normalised = wide * lax.rsqrt(mean_square + config.eps)
    return normalised.astype(x.dtype) * gamma[None, None]


def rotate(x: Array, rotary: Array) -> Array:
    """Turns `x[batch, heads, tokens, head size]` by the angles of its positions."""
    first, second = jnp.split(x, 2, axis=-1)
    along = x * rotary[0, None, None]
    across = jnp.concatenate([-second, first], axis=-1) * rotary[1, None, None]
    return along + across


def attend(config: Config, q: Array, stored: Array, start: ArrayLike) -> Array:
    """Causal attention of `q[batch, heads, tokens, head size]`, as `[batch, tokens, width]`."""
    batch, _, tokens, _ = q.shape
    keys, values = jnp.split(stored, 2, axis=1)
    # b: batch, h: kv head, g: query head that shares it, t: token, s: slot, d: head size.
    q = q.reshape(batch, config.kv_heads, -1, tokens, config.head_size)
    scores = jnp.einsum("bhgtd,bhsd->bhgts", q, keys, preferred_element_type=jnp.float32)
    slots = jnp.arange(keys.shape[2])[None]
    positions = start + jnp.arange(tokens)[:, None]
    scores = jnp.where(slots <= positions, scores * config.head_size**-0.5, -jnp.inf)
    attention = jax.nn.softmax(scores).astype(q.dtype)
    mixed = jnp.einsum("bhgts,bhsd->bthgd", attention, values)
    return mixed.reshape(batch, tokens, -1)


def layer(
    config: Config, weights: Weights, x: Array, stored: Array, start: ArrayLike, rotary: Array
) -> tuple[Array, Array]:
    """Updates `x[batch, tokens, width]`, and the keys and values that this layer has `stored`."""
    batch, tokens, _ = x.shape
    with jax.named_scope("attn"):
        projected = rms_norm(config, x, weights["attn_norm"]) @ weights["qkv"]
        # [batch, heads + 2 * kv heads, tokens, head size]
        heads = projected.reshape(batch, tokens, -1, config.head_size).swapaxes(1, 2)
        qk, v = jnp.split(heads, [config.heads + config.kv_heads], axis=1)
        q, k = jnp.split(rotate(qk, rotary), [config.heads], axis=1)
        kv = jnp.concatenate([k, v], axis=1)
        stored = lax.dynamic_update_slice_in_dim(stored, kv, start, axis=2)
        x = x + attend(config, q, stored, start) @ weights["o"]
    with jax.named_scope("mlp"):
        projected = rms_norm(config, x, weights["mlp_norm"]) @ weights["gate_up"]
        gate, up = jnp.split(projected, 2, axis=-1)
        x = x + (jax.nn.silu(gate) * up) @ weights["down"]
    return x, stored


def forward(
    config: Config,
    weights: Weights,
    tokens: Array,
    cache: Cache | None = None,
    start: ArrayLike = 0,
    unroll: bool = False,
) -> tuple[Array, Cache]:
    """Float32 log-probabilities after each of `tokens[batch, n]`, the first of them at `start`."""
    batch, length = tokens.shape
    x = weights["embedding"][tokens]
    if cache is None:
        cache = empty_cache(config, batch, length, x.dtype)
    rotary = lax.dynamic_slice_in_dim(cache.rotary, start, length, axis=1)

    def step(x: Array, one_layer: tuple[Weights, Array]) -> tuple[Array, Array]:
        own_weights, stored = one_layer
        return layer(config, own_weights, x, stored, start, rotary)

    all_layers = weights["layers"], cache.keys_and_values
    if unroll:
        parts = []
        for i in range(config.layers):
            x, part = step(x, jax.tree.map(operator.itemgetter(i), all_layers))
            parts.append(part)
        stored = jnp.stack(parts)
    else:
        x, stored = lax.scan(step, x, all_layers)

    with jax.named_scope("head"):
        x = rms_norm(config, x, weights["norm"])
        logits = jnp.dot(x, weights["head"], preferred_element_type=jnp.float32)
        return jax.nn.log_softmax(logits), Cache(stored, cache.rotary)
