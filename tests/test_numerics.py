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

KEEPS = Device("ascend910b")
FLUSHES = Device("ascend950")
COUNT = 200_000
NAMED_AS_IN_NUMPY = (
    *("exp", "exp2", "expm1", "log", "log1p", "cbrt"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
UNARY = {name: getattr(np, name) for name in NAMED_AS_IN_NUMPY} | {
    "logistic": special.expit,
    "erf": special.erf,
    "erfc": special.erfc,
    "erf_inv": lambda x: np.copysign(special.erfinv(x), x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
NEAR_A_QUARTER_TURN = 16367173 * 2.0**72
EDGES = [*SPECIAL, 1, -1, 2, -2, 3, -3, 0.5, 1 - 2.0**-24, np.pi, 88.7, -103.9, NEAR_A_QUARTER_TURN]


def samples(seed):
    rng = np.random.default_rng(seed)
    # Between them, seeds 0 and 1 pair every edge with every other.
    edges = np.repeat(EDGES, len(EDGES)) if seed else np.tile(EDGES, len(EDGES))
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
    wide = [x.astype(F32).astype(np.float64) for x in operands]
    return reference.store(fn(*wide).astype(F32), operands[0].dtype)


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
    x = random_bits(0, COUNT, dtype)
    y = random_bits(1, COUNT, dtype)
    near = (bits(x) ^ (bits(y) & 0xFF)).view(dtype)

    def arithmetic(x, y, near):
        return x + y, x - near, x * y, x / y, jnp.sqrt(x), x / 98.0

    expected = (
        exact(np.add, x, y),
        exact(np.subtract, x, near),
        exact(np.multiply, x, y),
        exact(np.divide, x, y),
        exact(np.sqrt, x),
        exact(lambda x: x / 98, x),
    )
    assert_same_bits(jnpu.emulate(arithmetic, KEEPS)(x, y, near), expected)


@pytest.mark.parametrize("source", [*FLOATS, np.dtype("int32")])
def test_casts_round_to_nearest_even(source):
    x = random_bits(0, COUNT, source)
    targets = [dtype for dtype in FLOATS if dtype != source]

    def round_trips(x):
        return [x.astype(dtype).astype(F32) for dtype in targets]

    @np.errstate(all="ignore")
    def expected(dtype):
        widened = reference.store(x.astype(F32), dtype).astype(F32)
        return reference.store(widened, F32) if dtype == F16 else widened

    assert_same_bits(jnpu.emulate(round_trips, KEEPS)(x), [expected(dtype) for dtype in targets])


def test_subnormals_follow_the_chip():
    x = np.array([1e-40, -5.019e-39], F32)

    def results(x):
        return x * 2, 1e-30 / x, jnp.sqrt(x[:1]), x.astype(BF16)

    doubled, inverse, root, narrowed = jnpu.emulate(results, FLUSHES)(x)
    assert_same_bits(doubled, np.array([0.0, -0.0], F32))
    assert_same_bits(inverse, np.array([np.inf, -np.inf], F32))
    assert_same_bits(root, np.sqrt(x[:1]))
    assert_same_bits(narrowed, x.astype(BF16))

    doubled, inverse, _, _ = jnpu.emulate(results, KEEPS)(x)
    assert_same_bits(doubled, x * 2)
    assert_same_bits(inverse, F32.type(1e-30) / x)


def test_documented_saturation_cases():
    def out_of_range(x):
        return jnp.exp(x), -jnp.exp(x), jnp.sqrt(-x)

    def results(device):
        return [float(y) for y in jnpu.emulate(out_of_range, device)(np.array(12, F16))]

    assert results(Device("ascend310p")) == [65504, -65504, 0]
    assert results(Device("ascend910b", overflow="saturate")) == [65504, -65504, 0]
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

    emulated = jax.jit(jnpu.emulate(expressions(jnp), KEEPS))
    assert_same_bits(emulated(a, b, c), expressions(np)(a, b, c))
    assert (bits(jax.jit(expressions(jnp))(a, b, c)[1]) != bits(a / 3.0)).any()


ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}


@pytest.mark.parametrize("name", ARITHMETIC)
@pytest.mark.parametrize("dtype", [F32, jnp.bfloat16])
def test_arithmetic_is_exact_between_the_ends_of_all_binades(name, dtype):
    """Among them are ties just under the smallest normal, which compilers and hosts round apart."""
    mantissas = np.uint32([0, 1, 1 << 16, 3 << 16, 1 << 22, 0x7F_0000, 0x7F_FFFF])
    patterns = (np.arange(256, dtype="u4")[:, None] << 23 | mantissas).ravel()
    b = patterns.view(F32) if dtype == F32 else (patterns >> 16).astype("u2").view(dtype)
    a = -b[:, None]
    with np.errstate(all="ignore"):
        expected = reference.store(ARITHMETIC[name](a.astype(F32), b.astype(F32)), np.dtype(dtype))
    assert_same_bits(getattr(jnpu.ops, name)(a, b, device=KEEPS), expected)


@pytest.mark.parametrize("name", ["add", "sub", "mul"])
@pytest.mark.parametrize("flush", [False, True])
def test_float32_arithmetic_is_exact_round_the_smallest_normal(name, flush):
    rng = np.random.default_rng(0)
    count = 200_000
    a = random_bits(0, count, "u4") & np.uint32(0x807F_FFFF) | (
        rng.integers(0, 32, count, "u4") << 23
    )
    a = np.concatenate([a.view(F32), random_bits(1, count, F32)])
    with np.errstate(all="ignore"):
        near = (2.0**-126 / a.astype(float)).astype(F32) if name == "mul" else -a
        b = (near.view("u4") + rng.integers(0, 3, len(a), "u4") - np.uint32(1)).view(F32)
        a, b = np.tile(a, 3), np.concatenate([b, a[::-1], np.roll(a, 1)])
        function = ARITHMETIC[name]
        expected = function(a, b)
        if flush:
            flushed = [
                np.where(np.abs(x) < 2.0**-126, np.copysign(F32.type(0), x), x) for x in (a, b)
            ]
            expected = reference.rounded(function, *flushed)
    device = jnpu.Device("ascend950" if flush else "ascend910b")
    assert_same_bits(getattr(jnpu.ops, name)(a, b, device=device), reference.store(expected, F32))


@pytest.mark.parametrize("device", [KEEPS, FLUSHES])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_square_is_the_product_of_two_equal_arrays(device, dtype):
    round_the_root_of_tiny = (F32.type(2.0**-63).view("u4") - np.arange(3, dtype="u4")).view(F32)
    x = np.concatenate([random_bits(0, COUNT, dtype), round_the_root_of_tiny.astype(dtype)])
    product = jnpu.emulate(lax.mul, device)(x, x.copy())
    assert_same_bits(jnpu.emulate(jnp.square, device)(x), product)


def test_a_flushed_subnormal_times_infinity_is_nan():
    a, b = np.float32([1e-40, -1e-40, np.inf]), np.float32([np.inf, 1e30, -1e-40])
    assert_same_bits(jnpu.ops.mul(a, b, device=FLUSHES), np.float32([np.nan, -0.0, np.nan]))
    assert np.isinf(jnpu.ops.mul(a, b, device=KEEPS)[0])


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_a_table_gives_the_bits_of_the_function(dtype):
    every_value = np.arange(2**16, dtype="u2").view(dtype)
    both = jnpu.emulate(lambda x, number: jnp.stack([x / number, jnp.tanh(x)]), KEEPS)
    number = dtype.type(3.3)
    too_few_for_a_table = [both(piece, number) for piece in np.split(every_value, 8)]
    expected = np.tile(np.concatenate(too_few_for_a_table, 1), 4)
    assert_same_bits(both(np.tile(every_value, 4), number), expected)


@pytest.mark.parametrize("dtype", [F16, jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_every_short_float_widens_exactly(dtype):
    size = np.dtype(dtype).itemsize
    x = np.arange(256**size, dtype=f"u{size}").view(dtype)
    widened = jnpu.emulate(lambda x: x.astype(F32), FLUSHES)(x)
    assert_same_bits(widened, reference.store(x.astype(F32), F32))
