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
Cache = tuple[Array, Array]

_NAMES = {
    **{name: f"self_attn.{name}_proj" for name in "qkvo"},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    **{"attn_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"},
}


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
    layer = {"q": (width, width), "k": (width, kv), "v": (width, kv), "o": (width, width)}
    layer |= {"gate": (width, config.hidden), "up": (width, config.hidden), "down": (config.hidden, width)}
    layer |= {"attn_norm": (width,), "mlp_norm": (width,)}
    return {
        "embedding": jax.ShapeDtypeStruct((config.vocabulary, width), dtype),
        "layers": {
            name: jax.ShapeDtypeStruct((config.layers, *shape), dtype) for name, shape in layer.items()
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
    fields = (
        "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
    )
    config = Config(*(settings[name] for name in [*fields.split(), "rope_theta", "rms_norm_eps"]))
    embedding = tensors["model.embed_tokens.weight"]
    layers = {
        ours: jnp.stack([tensors[f"model.layers.{i}.{theirs}.weight"].T for i in range(config.layers)])
        for ours, theirs in _NAMES.items()
    }
    head = tensors.get("lm_head.weight", embedding).T
    weights = {"embedding": embedding, "layers": layers, "norm": tensors["model.norm.weight"], "head": head}
    return config, jax.tree.map(lambda x: x.astype(dtype), weights)


def empty_cache(config: Config, batch: int, slots: int, dtype: Any = jnp.bfloat16) -> Cache:
    zeros = jnp.zeros((config.layers, batch, config.kv_heads, slots, config.head_size), dtype)
    return zeros, zeros


def rms_norm(config: Config, x: Array, gamma: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + config.eps)).astype(x.dtype) * gamma[
        None, None
    ]


def rotary_table(config: Config, positions: Array, dtype: Any) -> tuple[Array, Array]:
    frequencies = config.rope_theta ** (-jnp.arange(0, config.head_size, 2, jnp.float32) / config.head_size)
    angles = jnp.tile(jnp.outer(positions.astype(jnp.float32), frequencies), 2)[None, None]
    return jnp.cos(angles).astype(dtype), jnp.sin(angles).astype(dtype)


def layer(
    config: Config, weights: Weights, x: Array, cache: Cache, positions: Array, rotary: Any
) -> tuple[Array, Cache]:
    batch, tokens, _ = x.shape

    def heads(y: Array) -> Array:
        return y.reshape(batch, tokens, -1, config.head_size).swapaxes(1, 2)

    def rotate(y: Array) -> Array:
        first, second = jnp.split(y, 2, -1)
        return y * rotary[0] + jnp.concatenate([-second, first], -1) * rotary[1]

    with jax.named_scope("attn"):
        h = rms_norm(config, x, weights["attn_norm"])
        q = rotate(heads(h @ weights["q"])).reshape(batch, config.kv_heads, -1, tokens, config.head_size)
        keys = lax.dynamic_update_slice_in_dim(cache[0], rotate(heads(h @ weights["k"])), positions[0], 2)
        values = lax.dynamic_update_slice_in_dim(cache[1], heads(h @ weights["v"]), positions[0], 2)
        scores = jnp.einsum("bhgtd,bhsd->bhgts", q, keys, preferred_element_type=jnp.float32)
        visible = jnp.arange(keys.shape[2])[None] <= positions[:, None]
        attention = jax.nn.softmax(jnp.where(visible, scores * config.head_size**-0.5, -jnp.inf))
        mixed = jnp.einsum("bhgts,bhsd->bthgd", attention.astype(x.dtype), values)
        x = x + mixed.reshape(batch, tokens, -1) @ weights["o"]
    with jax.named_scope("mlp"):
        h = rms_norm(config, x, weights["mlp_norm"])
        gated = jax.nn.silu(h @ weights["gate"]) * (h @ weights["up"])
        return x + gated @ weights["down"], (keys, values)


def forward(
    config: Config,
    weights: Weights,
    tokens: Array,
    cache: Cache | None = None,
    start: Any = 0,
    unroll: bool = False,
) -> tuple[Array, Cache]:
    """Float32 log-probabilities after each of `tokens[batch, n]`, which take the positions from `start` on."""
    x, positions = weights["embedding"][tokens], start + jnp.arange(tokens.shape[1])
    cache = cache or empty_cache(config, *tokens.shape, x.dtype)
    rotary = rotary_table(config, positions, x.dtype)

    def step(x: Array, per_layer: tuple[Weights, Cache]) -> tuple[Array, Cache]:
        return layer(config, per_layer[0], x, per_layer[1], positions, rotary)

    if unroll:
        caches = []
        for i in range(config.layers):
            x, own = step(x, jax.tree.map(lambda stack, i=i: stack[i], (weights["layers"], cache)))
            caches.append(own)
        cache = jax.tree.map(lambda *parts: jnp.stack(parts), *caches)
    else:
        x, cache = lax.scan(step, x, (weights["layers"], cache))
    with jax.named_scope("head"):
        logits = jnp.dot(
            rms_norm(config, x, weights["norm"]), weights["head"], preferred_element_type=jnp.float32
        )
        return jax.nn.log_softmax(logits), cache
