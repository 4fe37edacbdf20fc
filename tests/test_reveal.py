import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import F16, F32, assert_same_bits, changed, normal, spec

import jnpu
from jnpu import Device, Order, Tree, ops, reveal

DEVICE = Device("ascend910b")
BOXES = {
    "numpy.sum": np.sum,
    "accumulate": lambda x: np.add.accumulate(x)[-1],
    "jnp.sum": jnp.sum,
    "backwards": lambda x: np.add.accumulate(x[::-1])[-1],
}


@pytest.mark.parametrize("n", [1, 2, 7, 129, 1000])
@pytest.mark.parametrize("name", BOXES)
def test_revealed_then_replayed(name, n):
    tree = reveal(BOXES[name], n)
    x = normal(5, 50, n)
    replayed = jax.jit(lambda x: ops.sum(x, -1, device=DEVICE, order=tree))(x)
    assert_same_bits(replayed, np.array([BOXES[name](row) for row in x], F32))
    assert n < 100 or changed(replayed, ops.sum(x, -1, device=DEVICE)) > 0


@pytest.mark.parametrize(
    ("device", "n"), [(DEVICE, 333), (Device("toy"), 333), (Device("toy", 3), 100)]
)
def test_the_order_of_a_sum_is_recovered(device, n):
    tree = reveal(lambda x: ops.sum(x, device=device), n)
    assert tree.difference(jnpu.plan(ops.sum, spec(n), device=device)) is None
    assert tree.difference(Order()) is not None


@pytest.mark.parametrize(
    ("chip", "column", "n", "widest"),
    [("910b", 0, 101, 5), ("950", 0, 40, 2), ("toy", 0, 200, 5), ("toy", 70, 45, 5)],
)
def test_the_order_of_a_matmul_is_recovered(chip, column, n, widest):
    b = jnp.ones((n, column + 1))
    device = Device(chip)
    tree = reveal(lambda x: np.asarray(ops.matmul(x, b, device=device))[column], n)
    assert tree == Tree.of(jnpu.plan(ops.matmul, spec(n), b, device=device).order_at(column), n)
    assert max(map(len, tree.steps)) == widest


def test_sixteen_term_steps_are_recovered():
    order = Order(span=48, start=16, step=16)
    assert reveal(lambda x: ops.sum(x, device=DEVICE, order=order), 100) == Tree.of(order, 100)


def test_a_truncating_step_is_found_but_not_replayed():
    def aligned(x):
        total = F32.type(0)
        for group in x.reshape(-1, 4):
            terms = np.array([total, *group], np.float64)
            unit = 2.0 ** (np.frexp(abs(terms).max())[1] - 24)
            total = F32.type(np.trunc(terms / unit).sum() * unit)
        return total

    with pytest.raises(jnpu.RevealError, match="other bits") as raised:
        reveal(aligned, 24)
    assert raised.value.tree == Tree.of(Order(step=4), 24)


def kahan(x):
    total = error = F32.type(0)
    for term in x:
        corrected = term - error
        rounded = total + corrected
        error = (rounded - total) - corrected
        total = rounded
    return total


@pytest.mark.parametrize(
    ("box", "n", "message"),
    [
        (lambda x: F32.type(x.sum(dtype=np.float64)), 1000, "more precision"),
        (math.fsum, 10, "more precision"),
        (lambda x: np.random.permutation(x).sum(), 50, "different sums"),
        (lambda x: x.astype(F16).sum(), 50, "narrower"),
        (np.mean, 50, "not a fixed tree"),
        (lambda x: np.sort(x).cumsum()[-1], 50, "not a fixed tree|other bits"),
        (kahan, 50, "not a fixed tree|other bits"),
        (np.cumsum, 50, "one number"),
        (np.sum, 10**6, "past the limit"),
    ],
)
def test_what_is_no_tree_gets_a_clear_answer(box, n, message):
    with pytest.raises(jnpu.Error, match=message):
        reveal(box, n)


def test_trees_print_and_say_where_they_part():
    chain = Tree.of(Order(), 4)
    fold = Tree.of(Order(tree="fold"), 4)
    assert repr(fold) == "Tree of 4 terms in 3 steps: ((0+2)+(1+3))"
    assert repr(Tree.of(Order(step=3), 5)).endswith("up to 3 at once: [[0+1+2]+3+4]")
    assert chain.difference(fold) == ("(0+1)", "(0+2)")
    with pytest.raises(jnpu.ArgumentError, match="exactly once"):
        Tree(3, ((0, 1), (0, 3)))
