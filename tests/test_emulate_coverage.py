"""Everyday JAX keeps its shapes and dtypes under `emulate`, and its values to rounding error."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import BF16, F32, normal
from jax import lax

from jnpu import Device, emulate

pytestmark = pytest.mark.usefixtures("everyday_promotion")
DEVICE = Device("ascend950", 1)
X, INDEX = normal(0, 4, 6), np.array([2, 0, 2], np.int32)
IMAGE = normal(1, 4, 4, 7, 6)


def assert_agrees(fn, *args, tolerance=2e-4):
    ours, plain = emulate(fn, DEVICE)(*args), eqx.filter_jit(fn)(*args)
    assert jax.tree.structure(ours) == jax.tree.structure(plain)
    for (path, a), b in zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(plain)):
        if eqx.is_array(b):
            assert (a.shape, a.dtype) == (b.shape, b.dtype), path
            np.testing.assert_allclose(
                np.asarray(a, complex),
                np.asarray(b, complex),
                tolerance,
                tolerance,
                err_msg=str(path),
            )


def named(module, names, *args):
    return {name: getattr(module, name)(*args) for name in names.split()}


def pool(x, start, op, padding="SAME"):
    return lax.reduce_window(x, start, op, (1, 1, 3, 2), (1, 1, 2, 1), padding)


GROUPS = {
    "unary": lambda x: named(
        jnp,
        "abs sign floor ceil round trunc square cbrt reciprocal deg2rad isnan signbit nan_to_num",
        x,
    ),
    "smooth": lambda x: named(
        jnp, "exp exp2 expm1 sin cos tan sinh cosh tanh arctan arcsinh sinc", x
    ),
    "restricted": lambda x: named(
        jnp, "log log2 log10 log1p sqrt arcsin arccos arctanh", jax.nn.sigmoid(x) * 0.9
    ),
    "binary": lambda x: named(
        jnp,
        "add subtract multiply divide floor_divide mod maximum minimum power",
        abs(x) + 0.3,
        x[0],
    ),
    "more binary": lambda x: named(
        jnp, "hypot arctan2 logaddexp copysign heaviside less isclose", x, x[0]
    ),
    "powers": lambda x: [
        x**2,
        x**3,
        x**-2,
        x**0,
        2**x,
        abs(x) ** 0.5,
        x ** jnp.arange(6),
        jnp.polyval(x[0], x),
    ],
    "reductions": lambda x: named(
        jnp,
        "sum mean prod var std max argmin ptp median cumsum cumprod nansum nanmean average "
        "count_nonzero trace",
        x,
    ),
    "along an axis": lambda x: named(
        jnp, "sum mean prod var min argmax cumsum cumprod sort argsort flip diff", x, 1
    ),
    "products": lambda x: [
        x @ x.T,
        x.T @ x,
        x @ x[0],
        x[0] @ x[1],
        jnp.outer(x[0], x[1]),
        jnp.kron(x, x),
        jnp.einsum("ab,cb,cd->da", x, x, x),
        jnp.einsum("ab,ab->b", x, x),
        jnp.tensordot(x, x),
        jnp.linalg.norm(x),
        jnp.cov(x),
        jnp.convolve(x[0], x[1]),
        jnp.cross(x[:, :3], x[:, 3:]),
    ],
    "movement": lambda x: [
        jnp.tile(x, 2),
        jnp.repeat(x, 2, 0),
        jnp.roll(x, 1),
        jnp.pad(x, 1, "reflect"),
        jnp.tril(x),
        jnp.diagonal(x),
        jnp.stack([x, x]),
        jnp.split(x, 2),
        jnp.unstack(x),
        x[INDEX],
        lax.top_k(x, 2),
        jnp.searchsorted(jnp.sort(x[0]), x[1]),
        jnp.interp(x[0], jnp.arange(6.0), x[1]),
        jnp.linspace(0, x[0], 5),
        jnp.histogram(x, 3),
        jnp.clip(x, 0, 1),
        jnp.eye(3),
    ],
    "scatters": lambda x: [
        x.at[INDEX].add(1.5),
        x.at[:, INDEX].add(x[:, :3]),
        x.at[INDEX, 1:3].subtract(2),
        x.at[INDEX].multiply(3),
        x.at[INDEX].max(0),
        x.at[1].set(7),
        x.at[INDEX + 2].add(1, mode="drop"),
        x.at[INDEX + 2].add(1, mode="clip"),
        x.at[INDEX, INDEX].set(0),
        jnp.bincount(INDEX, x[0, :3], length=4),
        jax.vmap(lambda row, i: row.at[i].add(1))(x[:3], np.stack([INDEX] * 3)),
    ],
    "activations": lambda x: named(
        jax.nn,
        "relu relu6 gelu silu elu selu celu leaky_relu softplus soft_sign sigmoid hard_swish mish",
        x,
    ),
    "normalizers": lambda x: named(
        jax.nn, "log_sigmoid glu softmax log_softmax logsumexp standardize", x
    ),
    "special": lambda x: [
        jax.nn.gelu(x, False),
        jax.scipy.special.ndtr(x),
        lax.rsqrt(abs(x)),
        lax.cumlogsumexp(x, 1),
        lax.cummax(x),
        lax.cumsum(x, 1, reverse=True),
        lax.associative_scan(jnp.add, x),
        jax.nn.one_hot(INDEX, 3),
        jax.nn.dot_product_attention(*[x.reshape(1, 4, 2, 3)] * 3, is_causal=True),
        jax.image.resize(x, (6, 9), "linear"),
    ],
    "control flow": lambda x: [
        lax.fori_loop(0, 3, lambda i, x: x * 0.5 + i, x),
        lax.switch(1, [jnp.sin, jnp.cos], x),
        lax.map(jnp.sum, x),
        lax.scan(lambda c, row: (c + row, c), x[0], x, reverse=True),
        jax.vmap(lambda v: lax.while_loop(lambda v: v < 3, lambda v: v + 0.7, v))(x[0]),
        jax.jacfwd(jnp.tanh)(x[0]),
    ],
    "random": lambda x: (
        [
            getattr(jax.random, name)(jax.random.key(0), shape=(9,))
            for name in ("normal", "uniform", "bernoulli", "gumbel")
        ]
        + [
            jax.random.categorical(jax.random.key(1), x),
            jax.random.permutation(jax.random.key(2), x),
            jax.random.truncated_normal(jax.random.key(3), -2, 2, (9,)),
            jax.random.randint(jax.random.key(4), (3,), 0, 9),
        ]
    ),
    "integers and complex": lambda x: [
        INDEX * 3 // 2,
        INDEX @ INDEX,
        INDEX.cumsum(),
        INDEX / 2,
        x.astype(int),
        x.astype(bool),
        (x + 1j) * (2 - x * 1j) / (x - 3j),
        jnp.zeros((0, 3)).sum(0),
        jnp.zeros((2, 0)) @ jnp.zeros((0, 3)),
    ],
}


@pytest.mark.parametrize("group", GROUPS)
def test_everyday_functions(group):
    assert_agrees(GROUPS[group], X)


@pytest.mark.parametrize("group", ["products", "activations", "normalizers", "along an axis"])
@pytest.mark.slow
def test_everyday_functions_in_bfloat16(group):
    assert_agrees(GROUPS[group], X.astype(BF16), tolerance=0.15)


CONVOLUTIONS = {
    "strided": lambda x: lax.conv(x, x[:3, :, :3, :2], (2, 1), "SAME"),
    "channels last": lambda x: lax.conv_general_dilated(
        x, x[:2, :3, :6], (1, 2), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    ),
    "grouped and dilated": lambda x: lax.conv_general_dilated(
        x, x[:, :2, :2, :2], (1, 1), [(2, -1), (0, 1)], (2, 1), (1, 2), feature_group_count=2
    ),
    "batch groups": lambda x: lax.conv_general_dilated(
        x, x[:, :, :2, :2], (1, 1), "VALID", batch_group_count=2
    ),
    "transposed": lambda x: lax.conv_transpose(x, x[:2, :2, :6], (2, 2), "SAME"),
    "1-d and 3-d": lambda x: (
        lax.conv(x[0], x[1, :, :, :2], (1,), "SAME").sum()
        + lax.conv(x[None], x[None, :, :2, :2, :2], (1, 1, 1), "VALID")
    ),
    "pooling": lambda x: (
        pool(x, 0.0, lax.add) + pool(x, -jnp.inf, lax.max) * pool(x, jnp.inf, lax.min)
    ),
    "batched product": lambda x: lax.dot_general(x, x, (((3, 1), (3, 0)), ((2,), (2,)))),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_windows_and_their_gradients(name):
    fn = CONVOLUTIONS[name]
    assert_agrees(lambda x: (fn(x), jax.grad(lambda x: jnp.sin(fn(x) / 9).sum())(x)), IMAGE)


class Block(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(11, 16)(tokens)
        x = x + nn.MultiHeadDotProductAttention(2)(
            nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens)
        )
        return x + nn.Dense(16)(nn.gelu(nn.Dense(32)(nn.RMSNorm()(x))))


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.relu(nn.GroupNorm(2)(nn.Conv(4, (3, 3))(x))), (2, 2), (2, 2))
        return nn.Dense(3)(nn.avg_pool(nn.Conv(4, (2, 2))(x), (2, 2)).mean((1, 2)))


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (nn.Sequential([nn.Dense(16), nn.relu, nn.Dense(3)]), X),
        (Block(), np.arange(10, dtype=np.int32).reshape(2, 5)),
        (ConvNet(), IMAGE),
    ],
)
@pytest.mark.slow
def test_flax_models(model, x):
    params = jax.jit(model.init)(jax.random.key(0), x)
    assert_agrees(
        lambda p: (model.apply(p, x), jax.grad(lambda p: jnp.sin(model.apply(p, x)).mean())(p)),
        params,
    )


class EquinoxBlock(eqx.Module):
    attention: eqx.nn.MultiheadAttention
    norm: eqx.nn.LayerNorm
    mlp: eqx.nn.MLP

    def __call__(self, x):
        x = x + self.attention(x, x, x)
        return x + jax.vmap(self.mlp)(jax.vmap(self.norm)(x))


@pytest.mark.parametrize("name", ["mlp", "block", "convnet"])
def test_equinox_models(name):
    key = jax.random.key(0)
    mlp = eqx.nn.MLP(6, 6, 16, 2, key=key)
    model, x = {
        "mlp": (mlp, X),
        "block": (
            EquinoxBlock(eqx.nn.MultiheadAttention(2, 6, key=key), eqx.nn.LayerNorm(6), mlp),
            IMAGE[0],
        ),
        "convnet": (
            eqx.nn.Sequential(
                [eqx.nn.Conv2d(4, 3, 2, key=key), eqx.nn.MaxPool2d(2), eqx.nn.AvgPool2d(2)]
            ),
            IMAGE,
        ),
    }[name]
    assert_agrees(
        eqx.filter_value_and_grad(lambda model: jnp.sin(jax.vmap(model)(x)).mean()), model
    )
    np.testing.assert_allclose(emulate(model, DEVICE)(x[0]), model(x[0]), 1e-4, 1e-4)


def test_an_optax_step():
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(1e-2, 10))
    )
    params = {"w": normal(0, 6, 3), "b": np.zeros(3, F32)}

    def step(params, state):
        def loss(p):
            return optax.softmax_cross_entropy_with_integer_labels(
                X[:3] @ p["w"] + p["b"], INDEX
            ).mean()

        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    assert_agrees(step, params, optimizer.init(params))


def test_weak_types_stay_weak():
    assert (emulate(jnp.sin, DEVICE)(jnp.asarray(2.0)) * X.astype(BF16)).dtype == BF16
