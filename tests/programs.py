"""Seeded random programs of `x[batch, 4, width]`, and what emulating them shows."""

import functools
import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from helpers import F32, bits, normal
from jax import lax

import jnpu

TOKENS = 4
WIDTHS = (6, 40, 136)
SIZES = (8, 1, 3, 2, 5)
MAX_BATCH = max(SIZES)


@functools.cache
def weights(*shape):
    return normal(sum(shape), *shape) / np.sqrt(shape[0], dtype=F32)


def linear(x):
    return x @ weights(x.shape[-1], x.shape[-1])


def along(axis, taps, x, padding=(1, 1)):
    """A convolution of each line along `axis`."""
    lines = jnp.moveaxis(x, axis, -1)
    flat = lines.reshape(-1, 1, lines.shape[-1])
    result = lax.conv_general_dilated(flat, weights(1, 1, taps), (1,), [padding])
    return jnp.moveaxis(result.reshape(lines.shape), -1, axis)


def pooled(axis, x, init=0.0, combine=lax.add):
    window = [3 if i == axis % x.ndim else 1 for i in range(x.ndim)]
    return lax.reduce_window(x, init, combine, window, [1] * x.ndim, "SAME")


def shifted(axis, x):
    """Pads in front, and drops as much at the end."""
    config = [(1, -1, 0) if i == axis % x.ndim else (0, 0, 0) for i in range(x.ndim)]
    return x + lax.pad(x, np.float32(0), config)


def own_noise(row):
    key = jax.random.key(lax.bitcast_convert_type(row[0], jnp.uint32))
    return row + jax.random.uniform(key, row.shape)


# Each of these takes `[..., width]`, and keeps rows apart.
ROW_OPS = {
    "sine": lambda x: x + jnp.sin(x),
    "linear": linear,
    "linear layer": lambda x: jnp.einsum("...k,nk->...n", x, weights(x.shape[-1], x.shape[-1])),
    "centre": lambda x: x - x.mean(-1, keepdims=True),
    "softmax": lambda x: jax.nn.softmax(x) * x.shape[-1],
    "cumsum": lambda x: x.cumsum(-1) / 4,
    "sort": lambda x: jnp.sort(x, -1),
    "take along": lambda x: jnp.take_along_axis(x, jnp.argsort(-x), -1),
    "top k": lambda x: x - lax.top_k(x, 2)[0][..., 1:],
    "lookup": lambda x: x + jnp.asarray(weights(x.shape[-1], x.shape[-1]))[x.argmax(-1)],
    "scatter": lambda x: x.at[..., np.array([0, 0, 0, 0, 0, 1])].add(x[..., :6]),
    "pad": functools.partial(shifted, -1),
    "pool": functools.partial(pooled, -1),
    "convolve": functools.partial(along, -1, 3),
    "gradient": jax.grad(lambda x: jnp.sin(linear(x)).sum()),
    "value and gradient": lambda x: jax.value_and_grad(lambda y: jnp.sin(y).sum())(x)[1] + x,
    "own key": lambda x: jax.vmap(own_noise)(x.reshape(-1, x.shape[-1])).reshape(x.shape),
}

# Each of these takes `[rows, ..., width]`, and ties rows to each other or to their number.
COUPLING_OPS = {
    "batch mean": lambda x: x - x.mean(0, keepdims=True),
    "batch maximum": lambda x: x / jnp.abs(x).max(),
    "first row": lambda x: x + x[:1],
    "last row": lambda x: x + x[-1:],
    "batch cumsum": lambda x: x.cumsum(0),
    "roll": lambda x: x + jnp.roll(x, 1, 0),
    "flip": lambda x: x + x[::-1],
    "batch sort": lambda x: jnp.sort(x, 0),
    "batch top k": lambda x: x + lax.top_k(x.T, 1)[0].T,
    "other row": lambda x: x + x[x.reshape(len(x), -1).argmax(-1) % 2],
    "next row": lambda x: x + x[jnp.arange(len(x)) + 1],
    "half as far": lambda x: x + x[jnp.arange(len(x)) // 2],
    "write a row": lambda x: x.at[0].set(0.5),
    "batch pad": functools.partial(shifted, 0),
    "batch pool": functools.partial(pooled, 0),
    "batch max pool": functools.partial(pooled, 0, init=-np.inf, combine=lax.max),
    "batch convolve": functools.partial(along, 0, 3),
    "scramble": lambda x: x.reshape(x.shape[::-1]).T,
    "wrong merge": lambda x: x.T.reshape(x.shape),
    "place": lambda x: (x.T + jnp.arange(len(x), dtype=F32).reshape(*[1] * (x.ndim - 1), -1)).T,
    "numpy place": lambda x: x + np.linspace(0, 1, x.size, dtype=F32).reshape(x.shape),
    "one key": lambda x: x + jax.random.uniform(jax.random.key(0), x.shape),
    "split key": lambda x: x + jax.vmap(lambda key: jax.random.uniform(key, x.shape[1:]))(
        jax.random.split(jax.random.key(0), len(x))
    ),
    "size": lambda x: x / len(x),
    "root of size": lambda x: x * np.float32(len(x) ** 0.5),
    "shared branch": lambda x: lax.cond(x.ravel()[0] > x.ravel()[-1], jnp.sin, jnp.cos, x),
    "carried": lambda x: lax.scan(lambda total, row: (total + row,) * 2, x[0] * 0, x)[1],
}  # fmt: skip


def by_expert(inner, x):
    rows = x.reshape(-1, x.shape[-1])
    order = jnp.argsort(rows[:, :3].argmax(-1))
    return inner(rows[order])[jnp.argsort(order)].reshape(x.shape)


def doubled(inner, x):
    first, second = jnp.split(inner(jnp.concatenate([x, x / 2])), 2)
    return first + second


def added_back(inner, x):
    rows = jnp.repeat(jnp.arange(len(x)), 2)
    return jnp.zeros_like(x).at[rows].add(inner(x[rows]) / 2)


def time_major(inner, x):
    moved = jnp.moveaxis(x, -2, 0)
    return jnp.moveaxis(inner(moved.reshape(-1, x.shape[-1])).reshape(moved.shape), 0, -2)


def own_loop(inner, x):
    def one(sample):
        def step(state):
            return state[0] + 1, inner(state[1][None])[0]

        return lax.while_loop(lambda state: state[0] < 2, step, (sample.argmax() % 2, sample))[1]

    return jax.vmap(one)(x)


# Each of these runs `inner` in some way, and gives the shape of `x`.
WRAPPERS = {
    "merged": lambda inner, x: inner(x.reshape(-1, x.shape[-1])).reshape(x.shape),
    "flattened twice": lambda inner, x: inner(x.ravel().reshape(-1, x.shape[-1])).reshape(x.shape),
    "time major": time_major,
    "doubled": doubled,
    "by expert": by_expert,
    "added back": added_back,
    "jit": lambda inner, x: jax.jit(lambda y: inner(y))(x),
    "checkpoint": lambda inner, x: jax.checkpoint(lambda y: inner(y))(x),
    "vmap": lambda inner, x: jax.vmap(lambda sample: inner(sample[None])[0])(x),
    "map": lambda inner, x: lax.map(lambda sample: inner(sample[None])[0], x),
    "scan": lambda inner, x: lax.scan(lambda y, _: (inner(y), None), x, length=2)[0],
    "cond": lambda inner, x: lax.cond(jnp.array(True), lambda y: inner(y), jnp.cos, x),
    "own loop": own_loop,
    "residual": lambda inner, x: x + inner(x),
    "unused": lambda inner, x: (inner(x), x)[1],
}

# Python code that reads the batch size, for the outermost layers only.
BRANCHES = {
    "unless alone": lambda inner, x: x if len(x) == 1 else inner(x),
    "if many": lambda inner, x: inner(x) if len(x) > 4 else x,
    "if three": lambda inner, x: inner(x) if len(x) == 3 else x,
    "if even": lambda inner, x: x if len(x) % 2 else inner(x),
    "constant by size": lambda inner, x: inner(x * np.float32(1.5 if len(x) == 2 else 1.25)),
    "dtype by size": lambda inner, x: inner(x.astype("f2" if len(x) == 8 else "f4").astype(F32)),
}


class Program(NamedTuple):
    """A chain of layers. A layer is the name of an op, or a wrapper's with a chain of its own."""

    layers: tuple

    def __call__(self, x):
        for layer in self.layers:
            if isinstance(layer, str):
                x = (ROW_OPS | COUPLING_OPS)[layer](x)
            else:
                name, inner = layer
                x = (WRAPPERS | BRANCHES)[name](Program(inner), x)
        return x


def _layers(rng, depth):
    layers = []
    for _ in range(rng.randint(1, 2 if depth else 3)):
        draw = rng.random()
        if draw < 0.04 and depth == 0:
            layers.append((rng.choice(list(BRANCHES)), _layers(rng, 2)))
        elif draw < 0.4 and depth < 2:
            layers.append((rng.choice(list(WRAPPERS)), _layers(rng, depth + 1)))
        else:
            layers.append(rng.choice(list(COUPLING_OPS if draw > 0.9 else ROW_OPS)))
    return tuple(layers)


class Case(NamedTuple):
    layers: tuple
    width: int
    level: int

    @classmethod
    def drawn(cls, seed):
        rng = random.Random(seed)
        return cls(_layers(rng, 0), rng.choice(WIDTHS), rng.randrange(4))

    def function(self, x):
        with jax.disable_jit(False):
            return Program(self.layers)(x)

    def audit(self, level):
        x = jax.ShapeDtypeStruct((4, TOKENS, self.width), F32)
        return jnpu.audit(self.function, x, device=jnpu.Device("toy", level), max_batch=MAX_BATCH)

    def differs(self, level):
        """Whether some sample's bits change with the run, its place or the batch."""

        def run(x, key):
            # Op by op, so that all programs share their compiled kernels.
            with jax.disable_jit():
                return bits(jnpu.emulate(self.function, jnpu.Device("toy", level), key=key)(x))

        x = normal(0, MAX_BATCH, TOKENS, self.width)
        whole = run(x, 0)
        for key, size in enumerate(SIZES, 1):
            samples = np.random.default_rng(key).permutation(MAX_BATCH)[:size]
            if not np.array_equal(run(x[samples], key), whole[samples]):
                return True
        return False


def verdict(case):
    """How the audit of a case compares with its emulation."""
    report = case.audit(case.level)
    differs = case.differs(case.level)
    if report.ok:
        return "false pass" if differs else "pass"
    if report.cure and (case.differs(report.cure) or not case.audit(report.cure).ok):
        return "false cure"
    return "finding" if differs else "false alarm"
