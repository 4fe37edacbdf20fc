"""Inputs and bit comparisons that the tests share."""

import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jnpu

BF16, F16, F32 = np.dtype(jnp.bfloat16), np.dtype("float16"), np.dtype("float32")
FLOATS = (F32, F16, BF16)
CHIPS_WITH_LEVELS = [name for name in jnpu.list_socs() if jnpu.get_soc(name).max_level == 3]
SPECIAL = [
    0.0,
    -0.0,
    np.inf,
    -np.inf,
    np.nan,
    1e-40,
    -1e-39,
    1.2e-38,
    6e-8,
    3e38,
    -3e38,
    65504.0,
    1e-20,
]


def slow(*values):
    """A case of a parametrized test that only `pytest -m slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def bits(x):
    x = np.asarray(x)
    return x.view(f"u{x.itemsize}") if x.dtype.kind != "c" else bits(np.stack([x.real, x.imag]))


def assert_same_bits(actual, expected):
    chex.assert_trees_all_equal_shapes(actual, expected)
    assert [np.asarray(x).dtype for x in jax.tree.leaves(actual)] == [
        np.asarray(x).dtype for x in jax.tree.leaves(expected)
    ]
    chex.assert_trees_all_equal(jax.tree.map(bits, actual), jax.tree.map(bits, expected))


def changed(x, y):
    """The share of elements whose bits differ."""
    return float(np.mean(bits(x) != bits(y)))


def normal(seed, *shape, dtype=F32):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def spiced(seed, shape, dtype, special=False):
    """Values of many magnitudes, with a few special ones if asked."""
    rng = np.random.default_rng(seed)
    values = np.array(rng.standard_normal(shape) * 2.0 ** rng.integers(-5, 5, shape))
    if special and values.size:
        values.flat[rng.integers(0, values.size, 3)] = rng.choice(SPECIAL, 3)
    with np.errstate(all="ignore"):
        return values.astype(F32).astype(dtype)


def random_bits(seed, count, dtype):
    dtype = np.dtype(dtype)
    return np.frombuffer(np.random.default_rng(seed).bytes(count * dtype.itemsize), dtype)


def spec(*shape, dtype=F32):
    return jax.ShapeDtypeStruct(shape, dtype)


def line_of(fn, marker):
    """The number of the one line of `fn` that holds `marker`."""
    lines, first = inspect.getsourcelines(fn)
    (offset,) = (i for i, line in enumerate(lines) if marker in line)
    return first + offset
