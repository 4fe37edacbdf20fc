"""Grouped matmul, the triangular solve, pooling and batch norm, each against its stated order."""

import jax
import jax.numpy as jnp
import numpy as np
import orders
import pytest
import reference
from helpers import BF16, F32, FLOATS, assert_same_bits, changed, normal
from reference import rounded

import jnpu
from jnpu import Device, Order, ops

A2 = Device("ascend910b")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_grouped_matmul_is_one_chain_for_each_output(dtype, transposed):
    x, w = normal(0, 41, 600, dtype=dtype), normal(1, 4, 600, 5, dtype=dtype)
    stored = w.mT.copy() if transposed else w
    order = Order(step=orders.cube_step(A2.soc, dtype.name))
    for sizes in ([3, 0, 30, 8], [0, 0, 0, 39], [1, 1, 1, 1]):
        expected = np.zeros((41, 5), F32)
        for group, rows in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
            expected[rows] = reference.products(x[rows].astype(F32), w[group].astype(F32), order)
        options = {"transpose_b": transposed, "out_dtype": F32}
        assert_same_bits(ops.grouped_matmul(x, stored, sizes, device=A2, **options), expected)


def test_a_grouped_matmuls_gradients_are_those_of_each_groups_matmul():
    x, w, cotangent = normal(0, 40, 6, dtype=BF16), normal(1, 2, 6, 5, dtype=BF16), normal(2, 40, 5)
    cotangent = cotangent.astype(BF16)
    device = Device("ascend910b", 3)
    grouped = jax.vjp(lambda x, w: ops.grouped_matmul(x, w, [7, 33], device=device), x, w)[1]
    of_x, of_w = grouped(cotangent)
    for group, rows in enumerate((slice(7), slice(7, None))):
        alone = jax.vjp(lambda x, w: ops.matmul(x, w, device=device), x[rows], w[group])[1]
        assert_same_bits((of_x[rows], of_w[group]), alone(cotangent[rows]))


@pytest.mark.parametrize("unit", [False, True])
def test_a_solve_substitutes_in_order(unit):
    a, b = normal(0, 2, 7, 7), normal(1, 2, 7, 3)
    expected = b.copy()
    for i in range(7):
        for j in range(i):
            expected[:, i] -= a[:, i, j, None] * expected[:, j]
        if not unit:
            expected[:, i] /= a[:, i, i, None]
    assert_same_bits(ops.solve_triangular(a, b, device=A2, unit_diagonal=unit), expected)
    backwards = a[:, ::-1, ::-1], b[:, ::-1]
    upper = ops.solve_triangular(*backwards, device=A2, lower=False, unit_diagonal=unit)
    assert_same_bits(upper, expected[:, ::-1])


def test_a_solves_gradients():
    a, b = np.float32([[2, 9], [1, 4]]), np.float32([[4], [10]])
    gradients = jax.grad(lambda a, b: ops.solve_triangular(a, b, device=A2)[1, 0], (0, 1))(a, b)
    assert_same_bits(gradients[1], np.float32([[-0.125], [0.25]]))
    assert gradients[0].tolist() == [[0.25, 0], [-0.5, -0.5]]


def test_a_window_is_one_chain():
    x = normal(0, 9, 9)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, 1), (3, 3))[::2, ::2]
    terms = list(np.moveaxis(windows.reshape(5, 5, 9), -1, 0))
    result = ops.avg_pool(x, (3, 3), stride=(2, 2), padding=(1, 1), device=A2)
    assert_same_bits(result, reference.chain(terms) / F32.type(9))
    assert changed(result, reference.chain(terms[::-1]) / F32.type(9)) > 0


def test_batch_norm_takes_two_passes():
    x, gamma, beta = normal(0, 30, 3, 5), normal(1, 3), normal(2, 3)
    order = Order(lanes=64, tree="fold")

    def mean(terms):
        rows = np.moveaxis(terms, 1, 0).reshape(3, 150)
        return rounded(np.divide, reference.total(rows, -1, order), 150)[:, None]

    centred = x - mean(x)
    scale = 1 / np.sqrt(mean(centred * centred) + F32.type(1e-5))
    expected = centred * scale * gamma[:, None] + beta[:, None]
    assert_same_bits(ops.batch_norm(x, gamma, beta, device=A2), expected)
    statistics = {"mean": mean(x)[:, 0], "variance": mean(centred * centred)[:, 0]}
    assert_same_bits(ops.batch_norm(x[:1], gamma, beta, device=A2, **statistics), expected[:1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.grouped_matmul(x, x, [4], device=A2), "takes x"),
        (lambda x: ops.grouped_matmul(x, x[None], [2, 2], device=A2), "shapes must be"),
        (lambda x: ops.solve_triangular(x[:3], x, device=A2), "shapes must be"),
        (lambda x: ops.avg_pool(x, (2, 2), stride=(1,), device=A2), "one number for each"),
        (lambda x: ops.batch_norm(x, mean=x[0], device=A2), "or neither"),
        (lambda x: ops.attention(x, x, x, kernel="fast", device=A2), "not defined"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(jnpu.ArgumentError, match=message):
        call(jnp.ones((4, 4)))
