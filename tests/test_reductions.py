import itertools

import jax
import numpy as np
import orders
import pytest
import reference
from helpers import F16, F32, FLOATS, assert_same_bits, changed, normal, spec, spiced
from hypothesis import given, settings
from hypothesis import strategies as st

import jnpu
from jnpu import Device, Order, ops

DEVICES = st.sampled_from(
    [Device("toy"), Device("toy", 3), Device("toy", 2, overflow="saturate"), Device("ascend950")]
)
SIZES = st.sampled_from([0, 1, 2, 3, 7, 33, 100, 257])
KEY = jax.random.key(7)


@settings(max_examples=40)
@given(
    DEVICES,
    st.sampled_from(FLOATS),
    st.lists(SIZES, max_size=3),
    st.booleans(),
    st.booleans(),
    st.data(),
)
def test_sum_and_mean_equal_the_reference(device, dtype, shape, special, is_mean, data):
    shape = [min(size, 7) if i == 1 else size for i, size in enumerate(shape)]
    axes = tuple(data.draw(st.sets(st.sampled_from(range(len(shape))))) if shape else ())
    x, op = spiced(0, shape, dtype, special), ops.mean if is_mean else ops.sum
    expected = reference.flush(x.astype(F32))
    for axis in sorted(axes, reverse=True):
        rows = int(np.prod(np.delete(expected.shape, axis)))
        expected = reference.total(expected, axis, orders.total(device, shape[axis], rows))
    if is_mean:
        count = np.prod([shape[axis] for axis in axes])
        expected = reference.rounded(np.multiply, expected, 1 / count if count else np.nan)
    assert_same_bits(op(x, axes, device=device), reference.store(expected, dtype, device.saturates))


@st.composite
def any_order(draw):
    step = draw(st.sampled_from([1, 1, 4, 16]))
    span = draw(st.sampled_from([None, 1, 5, 32, 200]))
    inner_span = draw(st.sampled_from([None, 3, 17]))
    return Order(
        span=span,
        inner_span=inner_span,
        longer=draw(st.sampled_from([0, 1, 3, 99])) if span and inner_span else 0,
        join=draw(st.booleans()) if inner_span else False,
        start=step * draw(st.integers(0, 3)),
        step=step,
        lanes=draw(st.sampled_from([1, 2, 8])),
        tree=draw(st.sampled_from(["chain", "fold"] if step == 1 else ["chain"])),
        merge=draw(st.sampled_from(["chain", "fold", "arrival"])),
    )


@settings(max_examples=50)
@given(any_order(), st.sampled_from([1, 2, 3, 19, 64, 75]))
def test_any_order_equals_the_reference_and_its_tree(order, terms):
    x, device = spiced(0, (40, terms), F32), Device("ascend910b")
    result = ops.sum(x, -1, device=device, order=order, key=KEY)
    assert_same_bits(result, reference.total(x, -1, order, KEY))
    if order.merge != "arrival":
        tree = jnpu.Tree.of(order, terms)
        assert_same_bits(ops.sum(x, -1, device=device, order=tree), result)


def test_long_rows_equal_the_reference_on_a_real_chip():
    x = normal(0, 2, 40001)
    for level in (2, 3):
        device = Device("ascend910b", level)
        assert_same_bits(
            ops.sum(x, 1, device=device),
            reference.total(x, 1, orders.total(device, 40001, 2)),
        )


def test_where_long_rows_are_cut():
    def span(level, rows, terms):
        return jnpu.plan(
            ops.sum, spec(rows, terms), -1, device=Device("ascend910b", level)
        ).order.span

    assert [span(2, 1, 16384), span(2, 1, 16385), span(2, 24, 128256), span(2, 25, 128256)] == [
        None,
        384,
        64128,
        None,
    ]
    assert [span(3, 1, 16384), span(3, 1, 16385), span(3, 999, 128256)] == [None, 16384, 16384]


def test_integers_are_exact_and_keep_64_bits():
    device = Device("ascend910b")
    assert_same_bits(ops.sum(np.array([2**40, 1]), device=device), np.int64(2**40 + 1))
    assert_same_bits(ops.sum(np.ones(300, np.uint8), device=device), np.uint32(300))
    assert_same_bits(ops.sum(np.array([True, True, False]), device=device), np.int32(2))
    assert_same_bits(
        ops.cumsum(np.arange(5, dtype=np.int32), device=device),
        np.array([0, 1, 3, 6, 10], np.int32),
    )


def test_saturation_clamps_and_ieee_does_not():
    x = np.full(4, 60000, F16)
    assert ops.sum(x, device=Device("ascend310p")) == 65504
    assert ops.sum(x, device=Device("ascend910b")) == np.inf
    assert ops.sum(x, device=Device("ascend910b"), out_dtype=F32, keepdims=True).tolist() == [
        240000
    ]


@given(
    DEVICES,
    st.sampled_from(FLOATS),
    st.sampled_from([1, 2, 5, 8, 9, 70, 300]),
    st.booleans(),
    st.booleans(),
)
def test_cumsum_equals_the_reference(device, dtype, terms, reverse, special):
    x, step = spiced(0, (terms, 3), dtype, special), -1 if reverse else 1
    span = orders.cumsum_span(device, terms, 3)
    expected = reference.cumsum(x[::step].T, span).T[::step]
    assert_same_bits(
        ops.cumsum(x, 0, device=device, reverse=reverse),
        reference.store(expected, dtype, device.saturates),
    )


@given(
    DEVICES,
    st.sampled_from(FLOATS),
    st.sampled_from([0, 1, 2, 40]),
    st.sampled_from([(), (1,), (5,), (2, 3)]),
    st.booleans(),
)
def test_index_add_equals_the_reference(device, dtype, count, row, special):
    x, updates = spiced(0, (4, *row), dtype, special), spiced(1, (count, *row), dtype, special)
    index = np.random.default_rng(count).integers(-4, 3, count)
    sequence = reference.arrival(KEY, count) if device.level == 0 and count > 1 else range(count)
    expected = reference.scatter(x, index, updates, sequence, device.saturates)
    assert_same_bits(ops.index_add(x, index, updates, device=device, key=KEY), expected)


def test_index_add_along_another_axis():
    x, updates, index, device = (
        normal(0, 3, 4),
        normal(1, 3, 9),
        np.arange(9) % 4,
        Device("ascend950", 1),
    )
    assert_same_bits(
        ops.index_add(x, index, updates, axis=1, device=device),
        reference.scatter(x.T, index, updates.T, range(9)).T,
    )


def test_scatter_add_races_on_the_950_only():
    x, updates = normal(0, 3, 4), normal(1, 3, 60)
    index = np.random.default_rng(0).integers(0, 4, (3, 60))
    for chip, sequence in (("ascend910b", range(60)), ("ascend950", reference.arrival(KEY, 60))):
        expected = np.stack([reference.scatter(*rows, sequence) for rows in zip(x, index, updates)])
        assert_same_bits(
            ops.scatter_add(x, index, updates, axis=1, device=Device(chip), key=KEY), expected
        )
    assert (
        changed(expected, ops.scatter_add(x, index, updates, axis=1, device=Device("ascend910b")))
        > 0
    )


def test_a_racing_op_needs_a_key_and_an_index_in_range():
    x, updates, device = normal(0, 4, 2), normal(1, 3, 2), Device("ascend910b")
    with pytest.raises(jnpu.MissingKeyError, match=r"level=1(?s:.*)test_reductions.py"):
        ops.index_add(x, np.zeros(3, int), updates, device=device)
    with pytest.raises(jnpu.ArgumentError, match="index 4 is out of range"):
        ops.index_add(x, np.array([0, 4, 1]), updates, device=device, key=0)
    with pytest.raises(jnpu.ArgumentError, match="key must be one"):
        ops.index_add(x, np.zeros(3, int), updates, device=device, key=jax.random.split(KEY))
    skipped = jax.jit(lambda index: ops.index_add(x, index, updates, device=device, key=0))(
        np.array([9, -9, 4])
    )
    assert_same_bits(skipped, x)


def test_every_spelling_of_a_key_names_the_same_run():
    x, index, updates = normal(0, 1, 8), np.zeros(50, int), normal(1, 50, 8)
    runs = [
        ops.index_add(x, index, updates, device=Device("toy"), key=key)
        for key in (KEY, jax.random.PRNGKey(7), 7, 8)
    ]
    assert [changed(runs[0], run) > 0 for run in runs[1:]] == [False, False, True]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_collectives_equal_the_reference(dtype, ranks):
    x = spiced(0, (ranks, 2 * ranks, 5), dtype)

    def run(hccl, op=ops.all_reduce):
        return op(x, device=Device("ascend910b", hccl=hccl), key=KEY)

    def expected(order):
        return reference.store(reference.total(x, 0, order, KEY, dtype), dtype)

    assert_same_bits(run(False), expected(Order(1, merge="arrival")))
    assert_same_bits(run("strict"), expected(Order(tree="fold")))
    ring = np.stack([expected(Order(start=rank))[2 * rank : 2 * rank + 2] for rank in range(ranks)])
    assert_same_bits(run(True, ops.reduce_scatter), ring)
    assert_same_bits(run(True), ring.reshape(-1, 5))


@pytest.mark.parametrize("chip", ["ascend910_93", "ascend950"])
def test_only_the_a2s_all_reduce_races(chip):
    x = normal(0, 8, 64, dtype="bfloat16")
    ring = ops.all_reduce(x, device=Device("ascend910b", hccl=True))
    assert_same_bits(ops.all_reduce(x, device=Device(chip)), ring)
    assert changed(ops.all_reduce(x, device=Device("ascend910b"), key=0), ring) > 0.2
    with pytest.raises(jnpu.MissingKeyError):
        ops.all_reduce(x, device=Device("ascend910b"))


def test_every_arrival_order_is_as_likely_as_any_other():
    # Of 2**30, 1 and -2**30, the 1 survives only if it is the last. Each column asks that of
    # three terms, and together they tell who came last and who came before that.
    probes = np.zeros((4, 4, 4), F32)  # [term, left out, asked about]
    for left_out, asked in itertools.permutations(range(4), 2):
        large = [term for term in range(4) if term not in (left_out, asked)]
        probes[[asked, *large], left_out, asked] = 1, 2.0**30, -(2.0**30)
    arrival = Order(1, merge="arrival")
    run = jax.vmap(lambda key: ops.sum(probes, 0, device=Device("toy"), order=arrival, key=key))
    _, counts = np.unique(run(jax.random.split(KEY, 6000)), axis=0, return_counts=True)
    assert len(counts) == 12  # The first two commute.
    assert 400 < counts.min() <= counts.max() < 600


def test_all_reduce_and_message_size():
    x = normal(0, 8, 23, 64, dtype="bfloat16")

    def share(hccl):
        device = Device("ascend910_93", hccl=hccl)
        return changed(
            ops.all_reduce(x, device=device),
            ops.all_reduce(np.tile(x, (1, 4, 1)), device=device)[:23],
        )

    assert 0.3 < share(True) < 0.7
    assert share("strict") == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: ops.sum(normal(0, 3), 1, device=d), "axis=1"),
        (lambda d: ops.sum(normal(0, 3), (0, -1), device=d), "twice"),
        (lambda d: ops.sum(np.ones(3), device=d), "float64. Cast"),
        (lambda d: ops.mean(np.ones(3, np.int32), device=d), "needs floats"),
        (lambda d: ops.sum(normal(0, 3), device="ascend910b"), r"jnpu.Device\('ascend910b'\)"),
        (lambda d: ops.sum(None, device=d), "numeric array"),
        (lambda d: ops.sum(normal(0, 3), [np.zeros(1)], device=d), "plain Python value"),
        (
            lambda d: ops.sum(normal(0, 3), device=Device("310p"), out_dtype="bf16"),
            "bfloat16 result",
        ),
        (lambda d: ops.index_add([1.0, 2.0], [5], [1.0], device=d), "out of range"),
        (lambda d: ops.sum("abc", device=d), "numeric array"),
        (lambda d: ops.sum(normal(0, 3), device=d, order=Order(lanes=3)), "power of two"),
        (
            lambda d: ops.index_add(normal(0, 3), np.ones(2, F32), normal(0, 2), device=d),
            "integers",
        ),
        (
            lambda d: ops.index_add(normal(0, 3, 2), [0], normal(0, 1, 3), device=d),
            r"updates of shape \(1, 2\)",
        ),
        (lambda d: ops.reduce_scatter(normal(0, 4, 6), device=d), "multiple"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(jnpu.Error, match=message):
        call(Device("ascend910b", 1))
