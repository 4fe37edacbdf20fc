import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import BF16, F16, F32, FLOATS, SPECIAL, assert_same_bits, bits, random_bits
from jax import lax
from scipy import special

import jnpu
from jnpu import Device

KEEPS, FLUSHES = Device("ascend910b"), Device("ascend950")
COUNT = 200_000
UNARY = {
    **{
        name: getattr(np, name)
        for name in ("exp", "exp2", "expm1", "log", "log1p", "sin", "cos", "tan", "cbrt")
    },
    **{
        name: getattr(np, name)
        for name in ("sinh", "cosh", "tanh", "asin", "acos", "atan", "asinh", "acosh", "atanh")
    },
    **{
        "logistic": special.expit,
        "erf": special.erf,
        "erfc": special.erfc,
        "erf_inv": lambda x: np.copysign(special.erfinv(x), x),
    },
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def samples(seed):
    rng = np.random.default_rng(seed)
    edges = [
        *SPECIAL,
        1,
        -1,
        2,
        -2,
        3,
        -3,
        0.5,
        1 - 2.0**-24,
        np.pi,
        88.7,
        -103.9,
        16367173 * 2.0**72,
    ]
    edges = np.repeat(edges, len(edges)) if seed else np.tile(edges, len(edges))
    parts = (
        random_bits(seed, COUNT, F32),
        rng.uniform(-1, 1, COUNT),
        rng.normal(0, 8, COUNT),
        1 - 2.0 ** -rng.uniform(0, 24, 999),
        edges,
    )
    return np.concatenate([np.asarray(part, F32) for part in parts])


@reference.quiet
def exact(fn, *operands):
    return reference.store(
        fn(*(x.astype(F32).astype(np.float64) for x in operands)).astype(F32), operands[0].dtype
    )


def assert_within_one_ulp(actual, expected):
    distance = np.abs(bits(actual).astype(np.int64) - bits(expected))
    assert distance.max() <= 1
    assert distance.mean() < 0.01


@pytest.mark.parametrize("name", UNARY)
def test_functions_are_within_one_ulp(name):
    x = samples(0)
    assert_within_one_ulp(jnpu.emulate(getattr(lax, name), KEEPS)(x), exact(UNARY[name], x))


@pytest.mark.parametrize(("ours", "theirs"), [(lax.pow, np.power), (lax.atan2, np.arctan2)])
def test_binary_functions_are_within_one_ulp(ours, theirs):
    x, y = samples(0), samples(1)
    quiet_nan = [np.where(np.isnan(v), F32.type(np.nan), v) for v in (x, y)]
    assert_within_one_ulp(jnpu.emulate(ours, KEEPS)(*quiet_nan), exact(theirs, *quiet_nan))


@pytest.mark.parametrize("dtype", FLOATS)
def test_arithmetic_is_correctly_rounded(dtype):
    x, y = random_bits(0, COUNT, dtype), random_bits(1, COUNT, dtype)
    near = (bits(x) ^ (bits(y) & 0xFF)).view(dtype)
    ours = jnpu.emulate(
        lambda x, y, near: (x + y, x - near, x * y, x / y, jnp.sqrt(x), x / 98.0), KEEPS
    )(x, y, near)
    pairs = (
        (np.add, x, y),
        (np.subtract, x, near),
        (np.multiply, x, y),
        (np.divide, x, y),
        (np.sqrt, x),
    )
    assert_same_bits(ours, (*(exact(*pair) for pair in pairs), exact(lambda x: x / 98, x)))


@pytest.mark.parametrize("source", [*FLOATS, np.dtype("int32")])
def test_casts_round_to_nearest_even(source):
    x = random_bits(0, COUNT, source)
    ours = jnpu.emulate(
        lambda x: [x.astype(dtype).astype(F32) for dtype in FLOATS if dtype != source], KEEPS
    )(x)
    with np.errstate(all="ignore"):
        assert_same_bits(
            ours,
            [
                reference.store(x.astype(F32), dtype).astype(F32)
                if dtype != F16
                else reference.store(reference.store(x.astype(F32), dtype).astype(F32), F32)
                for dtype in FLOATS
                if dtype != source
            ],
        )


def test_subnormals_follow_the_chip():
    x = np.array([1e-40, -5.019e-39], F32)

    def results(device):
        return jnpu.emulate(lambda x: (x * 2, 1e-30 / x, jnp.sqrt(x[:1]), x.astype(BF16)), device)(
            x
        )

    doubled, inverse, root, narrowed = results(FLUSHES)
    assert_same_bits(
        (doubled, inverse), (np.array([0.0, -0.0], F32), np.array([np.inf, -np.inf], F32))
    )
    assert_same_bits((root, narrowed), (np.sqrt(x[:1]), x.astype(BF16)))
    assert_same_bits(results(KEEPS)[:2], (x * 2, F32.type(1e-30) / x))


def test_documented_saturation_cases():
    def results(device):
        return [
            float(y)
            for y in jnpu.emulate(lambda x: (jnp.exp(x), -jnp.exp(x), jnp.sqrt(-x)), device)(
                np.array(12, F16)
            )
        ]

    assert (
        results(Device("ascend310p"))
        == results(Device("ascend910b", overflow="saturate"))
        == [65504, -65504, 0]
    )
    np.testing.assert_array_equal(results(KEEPS), [np.inf, -np.inf, np.nan])


def test_the_compiler_cannot_rewrite_arithmetic():
    a, b, c = (np.random.default_rng(seed).standard_normal(10_000, F32) for seed in range(3))

    def expressions(xp):
        return lambda a, b, c: (
            a * b + c,
            a / 3.0,
            a / b[0],
            a / b / c,
            1 / xp.sqrt(abs(a)),
            (a + 1.1) + 2.3,
            (a * 1.1) * 2.3,
        )

    assert_same_bits(
        jax.jit(jnpu.emulate(expressions(jnp), KEEPS))(a, b, c), expressions(np)(a, b, c)
    )
    assert (bits(jax.jit(expressions(jnp))(a, b, c)[1]) != bits(a / 3.0)).any()
