import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import BF16, F16, F32, FLOATS, assert_same_bits, bits, random_bits

import jnpu
from jnpu import Device, ops

OLD, LITE, A2, A5 = (Device(chip) for chip in ("310p", "610lite", "910b", "950"))
F64, I32, I64 = np.dtype("float64"), np.dtype("int32"), np.dtype("int64")


@reference.quiet
def ieee(fn, a, b):
    result = fn(a, b)
    return np.where(np.isnan(result), result.dtype.type(np.nan), result)


@pytest.mark.parametrize("dtype", [*FLOATS, F64])
def test_division_equals_numpy_on_a_million_bit_patterns(dtype):
    a, b = random_bits(0, 10**6, dtype), random_bits(1, 10**6, dtype)
    assert_same_bits(ops.div(a, b, device=A2), ieee(np.divide, a, b))
    tiny = (bits(a) >> (3 if dtype == F16 else 7)).view(dtype)
    for divisor in (3, 98):
        constant = np.full((1,), divisor, dtype)
        divide = jax.jit(lambda a, constant=constant: ops.div(a, constant, device=A2))
        for dividend in (a, tiny):
            assert_same_bits(divide(jnpu.asarray(dividend)), ieee(np.divide, dividend, constant))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_950_flushes_and_old_chips_saturate(dtype):
    a, b = random_bits(0, 10**6, dtype), random_bits(1, 10**6, dtype)
    exact = reference.rounded(np.divide, *(reference.rounded(np.positive, x) for x in (a, b)))
    assert_same_bits(ops.real_div(a, b, device=A5), reference.store(exact, dtype))
    if dtype != BF16:
        assert_same_bits(
            ops.real_div(a, b, device=OLD),
            reference.store(a.astype(F32) / b.astype(F32), dtype, saturate=True),
        )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(ops.add, np.add), (ops.sub, np.subtract), (ops.mul, np.multiply), (ops.div, np.divide)],
)
def test_float64_keeps_its_subnormals(ours, theirs):
    a, b = random_bits(0, 200_000, F64), random_bits(1, 200_000, F64)
    small = [(bits(x) & np.uint64(0x803F_FFFF_FFFF_FFFF)).view(F64) for x in (a, b)]
    edges = np.array([0.0, -0.0, np.inf, np.nan, 5e-324, 1.5e-323, 0.5, 2.0, -1.5, 1.7e308])
    left = np.concatenate([a, small[0], small[0], np.repeat(edges, 10)])
    right = np.concatenate(
        [b, small[1], np.random.default_rng(0).normal(size=a.size), np.tile(edges, 10)]
    )
    assert_same_bits(ours(left, right, device=A2), ieee(theirs, left, right))


def test_complex_division_is_close_to_numpy():
    a, b = (
        np.array([1 + 2j, 3e30 - 1e30j], np.complex64),
        np.array([0.5 - 3j, 2e30 + 1e29j], np.complex64),
    )
    np.testing.assert_allclose(ops.div(a, b, device=A2), a / b, rtol=1e-6)


def test_five_thirds():
    five = np.array([5], F32)
    for call in (ops.div, jax.jit(ops.div)):
        assert [
            hex(bits(call(five, three, device=d))[0]) for d in (A5, A2) for three in (3.0, 3)
        ] == [
            "0x3fd55556",
            *["0x3fd55555"] * 3,
        ]
    assert_same_bits(ops.div(five, np.array([3], F32), device=A5), five / 3)


@pytest.mark.parametrize(
    ("op", "dtype", "rounds_on"),
    [
        (ops.add, F16, "310p 910b"),
        (ops.sub, BF16, "910b"),
        (ops.mul, F16, "310p 910b"),
        (ops.mul, BF16, ""),
        (ops.div, F16, "310p 910b"),
        (ops.div, BF16, ""),
    ],
)
def test_which_chips_round_a_scalar_first(op, dtype, rounds_on):
    x, fn = (
        np.linspace(0.01, 3, 5000).astype(dtype),
        getattr(
            np, {"sub": "subtract", "mul": "multiply", "div": "divide"}.get(op.__name__, "add")
        ),
    )
    rounded, kept = (
        fn(x.astype(F32), scalar).astype(dtype)
        for scalar in (F32.type(dtype.type(0.1)), F32.type(0.1))
    )
    assert (bits(rounded) != bits(kept)).any()
    for chip in ("910b", "950", *["310p"] * (dtype == F16)):
        wide = (x.astype(F32) * 10).astype(dtype) if (op, chip) == (ops.div, "950") else kept
        assert_same_bits(op(x, 0.1, device=Device(chip)), rounded if chip in rounds_on else wide)


def test_the_950_rounds_a_scalar_that_barely_moves():
    x = np.array([2.0**-11], F16)
    assert ops.add(x, 1 + 2.0**-23, device=A5) == 1
    assert ops.add(x, 1 + 2.0**-22, device=A5) == 1 + 2.0**-10


def test_real_div_of_int32_differs_by_chip():
    a, b = np.array([7, -7], I32), np.array([2], I32)
    assert_same_bits(ops.real_div(a, b, device=A2), np.array([3.5, -3.5], F32))
    for device in (A5, LITE, OLD):
        assert_same_bits(ops.real_div(a, b, device=device), np.array([3, -3], I32))
    assert_same_bits(ops.real_div(a, b, device=A5, mode=0), np.array([3.5, -3.5], F32))
    assert_same_bits(
        ops.real_div(a.astype(F32), b.astype(F32), device=A5, mode=1), np.array([3.5, -3.5], F32)
    )
    assert_same_bits(ops.div(a, b, device=OLD), np.array([3.5, -3.5], F32))
    assert_same_bits(
        ops.real_div(np.array([True, False]), np.array([False]), device=A5),
        np.array([np.inf, np.nan], F32),
    )
    assert ops.real_div(np.ones(1, F16), np.ones(1, F32), device=A2, is_scalar=False).dtype == F32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda i, f: ops.real_div(i, i, device=OLD, mode=0),
            r"real_div of i32\[2\], i32\[2\] on Ascend310P3.*4.2e-45",
        ),
        (lambda i, f: ops.real_div(i, f, device=A5), "unequal dtypes"),
        (lambda i, f: ops.real_div(i > 0, i > 0, device=LITE), "no bool form"),
        (lambda i, f: ops.real_div(f, jnp.ones(3), device=A5), r"\(2,\) and \(3,\)"),
        (lambda i, f: ops.real_div(f, f, device=A5, mode=0, is_scalar=True), "not both"),
        (lambda i, f: ops.div(f.astype(BF16), 2, device=OLD), "does not divide bfloat16"),
        (lambda i, f: ops.div(i.astype("uint32"), 2, device=A5), "does not divide uint32"),
        (lambda i, f: ops.div(f, 1j, device=A5, rounding_mode="floor"), "not defined for complex"),
        (lambda i, f: ops.div(f, 2, device=A5, rounding_mode="ceil"), "'trunc' or 'floor'"),
        (lambda i, f: ops.add(f.reshape(2, *[1] * 8), 1, device=A5), "at most 8"),
    ],
)
def test_errors_are_raised_while_tracing(call, message):
    with pytest.raises(jnpu.Error, match=message):
        jax.eval_shape(call, np.ones(2, I32), np.ones(2, F32))


def test_an_integer_zero_divisor_fails_the_call_on_the_ai_cpu():
    a, b = np.array([6, 7], I32), np.array([2, 0], I32)

    def divide(a, b):
        return ops.real_div(a, b, device=OLD)

    with pytest.raises(
        ZeroDivisionError, match=r"real_div of i32\[2\], i32\[2\] on Ascend310P3"
    ) as eager:
        divide(a, b)
    assert isinstance(eager.value, jnpu.Error)
    with pytest.raises(jax.errors.JaxRuntimeError) as jitted:
        jax.jit(divide)(a, b).block_until_ready()
    assert str(eager.value).splitlines()[0] in str(jitted.value)
    assert jax.jit(jax.vmap(divide))(a, b + 1).tolist() == [2, 7]
    assert ops.real_div(a, b, device=A5).tolist() == [3, -1]


def test_trunc_and_floor():
    a, b = np.array([2**24 + 1, -7], I32), np.array([1, 2], I32)
    results = [
        ops.div(a, b, device=device, rounding_mode="trunc").tolist() for device in (OLD, A2, A5)
    ]
    assert results == [[2**24, -3], [2**24 + 1, -3], [2**24 + 1, -3]]
    assert_same_bits(ops.div(a, b, device=OLD, rounding_mode="floor"), a // b)
    x = np.array([7.5, -7.5, -1e-40], F32)
    assert_same_bits(
        ops.div(x, np.array([2], F32), device=A2, rounding_mode="floor"), np.array([3, -4, -1], F32)
    )
    assert_same_bits(
        ops.div(x, 2.0, device=A5, rounding_mode="trunc"), np.array([3, -3, -0.0], F32)
    )
    assert jnpu.plan(ops.div, x, 2.0, device=A2, rounding_mode="floor").engine == "aicpu"
    by_zero = ops.div(np.array([5, -5, 2**63 - 1]), np.array([0]), device=A5, rounding_mode="trunc")
    assert by_zero.tolist() == [4294967295, -1, -1]


def test_an_integer_overflows_float16_before_the_division():
    assert ops.div(np.array([70000], I32), np.array([1000], F16), device=A2) == np.inf


def test_64_bits_survive_with_x64_off():
    a, b = jnpu.asarray([2**40 + 1, -(2**62)]), jnpu.asarray([[3], [7]])

    def fn(a, b):
        return ops.div(
            ops.mul(ops.add(a, 1, device=A5), 1, device=A5), b, device=A5, rounding_mode="floor"
        )

    expected = (np.asarray(a) + 1) // np.asarray(b)
    for way in (
        fn,
        jax.jit(fn),
        jax.vmap(fn, (None, 0)),
        jax.vmap(jax.jit(fn), (None, 0)),
        jnpu.emulate(fn, A2),
    ):
        assert_same_bits(way(a, b), expected)
    with pytest.raises(jnpu.ArgumentError, match=r"jnpu\.asarray"):
        jnpu.emulate(fn, A2)(np.asarray(a), b)


def test_emulate_sees_division_already_promoted_but_ops_keep_their_rules():
    def fn(i, x):
        return i / i, ops.real_div(i, i, device=A5), x / 3.0, ops.div(x, 3.0, device=A5)

    promoted, kept, plain, by_reciprocal = jnpu.emulate(fn, A5)(
        np.array([7], I32), np.array([5], F32)
    )
    assert (promoted.dtype, kept.dtype, bits(plain)[0], bits(by_reciprocal)[0]) == (
        F32,
        I32,
        0x3FD55555,
        0x3FD55556,
    )


def test_a_gradient_keeps_a_large_scalar_in_float32():
    def scaled(x):
        return ops.mul(x, 65536.0, device=A5)[0].astype(F32) / 1024

    assert jax.grad(scaled)(np.array([0.5], F16)).tolist() == [64]


def test_an_integer_scalar_never_wraps():
    assert ops.div(3_000_000_000, np.array([2], I32), device=A2).tolist() == [1.5e9]
    with pytest.raises(jnpu.ArgumentError, match="300 to int8"):
        ops.div(np.array([100], np.int8), 300, device=A5, rounding_mode="floor")
