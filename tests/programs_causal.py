"""Seeded random models of `x[tokens, width]` with a cache, and what emulating them shows."""

import functools
import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from helpers import F32, bits, normal
from jax import lax
from programs import ROW_OPS, along, linear, pooled, shifted

import jnpu

WIDTHS = (6, 40)
MAX_LENGTH = 36
SPARE_SLOTS = 12
CALLS = ((1, 13), (3, 15), (8, 20), (17, 48), (32, 44))
"""Numbers of tokens and of slots."""
DECODED = range(20, MAX_LENGTH, 2)


class State(NamedTuple):
    """One layer's view of a call: its cache `[slots, width]`, and where the first token stands."""

    cache: jax.Array
    start: jax.Array
    device: jnpu.Device

    def written(self, x):
        return lax.dynamic_update_slice(self.cache, x, (self.start, 0))

    def visible(self, x):
        places = self.start + jnp.arange(len(x))
        return jnp.arange(len(self.cache))[None] <= places[:, None]


def plain_attention(x, state):
    cache = state.written(x)
    weights = jax.nn.softmax(jnp.where(state.visible(x), x @ cache.T / 8, -np.inf))
    return x + weights @ cache, cache


def fused_attention(x, state):
    cache = state.written(x)
    return x + jnpu.ops.attention(
        x, cache, cache, mask=state.visible(x), device=state.device
    ), cache


def summed_attention(x, state):
    cache = state.cache.at[state.start + jnp.arange(len(x))].set(x)
    terms = jnp.where(state.visible(x)[..., None], cache[None], 0)
    return x + terms.sum(1) / 8, cache


def unmasked_attention(x, state):
    cache = state.written(x)
    return x + jax.nn.softmax(x @ cache.T / 8) @ cache, cache


def rotary(x, state):
    places = (state.start + jnp.arange(len(x))).astype(F32)
    return x * jnp.cos(places)[:, None] + x, state.cache


CACHED = {
    "plain attention": plain_attention,
    "fused attention": fused_attention,
    "summed attention": summed_attention,
    "rotary": rotary,
}
TOKENWISE = {name: ROW_OPS[name] for name in ("sine", "linear", "centre", "softmax", "lookup")}

# These look back without a cache, so their models cannot decode.
CAUSAL = {
    "prefix sum": lambda x: x.cumsum(0) / 4,
    "previous token": functools.partial(shifted, 0),
    "causal convolution": lambda x: along(0, 3, x, padding=(2, 0)),
    "recurrence": lambda x: lax.scan(lambda h, row: (jnp.sin(h + row),) * 2, x[0] * 0, x)[1],
    "triangle": lambda x: jnp.tril(x @ x.T) @ x / 64,
}
ACAUSAL = {
    "token mean": lambda x: x - x.mean(0, keepdims=True),
    "token maximum": lambda x: x / jnp.abs(x).max(),
    "centred convolution": functools.partial(along, 0, 3),
    "centred pool": functools.partial(pooled, 0),
    "next token": lambda x: x + jnp.concatenate([x[1:], x[:1] * 0]),
    "gathered ahead": lambda x: x + x[jnp.arange(len(x)) + 1],
    "rectified sum": lambda x: x + jnp.where(x > 0, x, 0).sum(0, keepdims=True),
    "last row": lambda x: x + x[-1][None],
    "last token": lambda x: x + x[-1:],
    "flip": lambda x: x + x[::-1],
    "suffix sum": lambda x: lax.cumsum(x, 0, reverse=True) / 4,
    "token sort": lambda x: jnp.sort(x, 0),
    "length": lambda x: x / len(x),
    "decoding path": lambda x: x + jnp.sin(x) if len(x) == 1 else linear(x),
    "one key": lambda x: x + jax.random.uniform(jax.random.key(0), x.shape[::-1]).T,
}


class CausalCase(NamedTuple):
    layers: tuple
    width: int
    level: int

    @classmethod
    def drawn(cls, seed):
        rng = random.Random(seed)
        looking_back = CACHED if rng.random() < 0.75 else CAUSAL
        pools = [looking_back, TOKENWISE, [*ACAUSAL, "unmasked attention"]]
        chosen = rng.choices(pools, [5, 4, 1], k=rng.randint(1, 3))
        layers = tuple(rng.choice(list(pool)) for pool in chosen)
        return cls(layers, rng.choice(WIDTHS), rng.choice([1, 2, 3, 3]))

    def function(self, level):
        cached = CACHED | {"unmasked attention": unmasked_attention}

        def model(x, caches, start):
            caches = list(caches)
            with jax.disable_jit(False):
                for i, name in enumerate(self.layers):
                    if name in cached:
                        state = State(caches[i], start, jnpu.Device("toy", level))
                        x, caches[i] = cached[name](x, state)
                    else:
                        x = (TOKENWISE | CAUSAL | ACAUSAL)[name](x)
            return x, caches

        return model

    def _empty(self, slots):
        return [np.zeros((slots, self.width), F32)] * len(self.layers)

    def audit(self, level):
        args = normal(0, 4, self.width), self._empty(4 + SPARE_SLOTS), np.int32(0)
        options = {"length_axes": (0, 0, None), "check": "length", "max_length": MAX_LENGTH}
        return jnpu.audit(self.function(level), *args, device=jnpu.Device("toy", level), **options)

    def differs(self, level):
        """Whether some token's bits change with the length, the cache's size, or in decoding."""

        def run(x, caches, start=0):
            with jax.disable_jit():  # Op by op, so that all models share their compiled kernels.
                emulated = jnpu.emulate(self.function(level), jnpu.Device("toy", level))
                y, caches = emulated(x, caches, np.int32(start))
            return bits(y), caches

        x = normal(0, MAX_LENGTH, self.width)
        most_slots = MAX_LENGTH + SPARE_SLOTS
        whole, filled = run(x, self._empty(most_slots))
        for length, slots in CALLS:
            part, _ = run(x[:length], self._empty(slots))
            if not np.array_equal(part, whole[:length]):
                return True
        for place in DECODED if set(self.layers) <= {*CACHED, *TOKENWISE} else ():
            decoded, _ = run(x[place : place + 1], filled, place)
            if not np.array_equal(decoded[0], whole[place]):
                return True
        return False
