"""The worked values of each tiling rule, as plans and as bits."""

import dataclasses
import random

import jax
import numpy as np
import orders
import pytest
import reference
from helpers import BF16, F16, F32, assert_same_bits, changed, normal, slow, spec, spiced

import jnpu
from jnpu import Device, Order, Tree, ops
from jnpu._order.cube import contract
from jnpu._order.form import lower
from jnpu._order.schedule import Schedule

KEY = jax.random.key(7)
WHOLE = Order(step=16)
LAYOUTS = {
    "plain": (False, False),
    "linear": (False, True),
    "a transposed": (True, False),
    "both transposed": (True, True),
}


def matmul_plan(device, m, k, n, dtype=BF16, layout="plain", batch=(), **options):
    transpose_a, transpose_b = LAYOUTS[layout]
    a = spec(*batch, *((k, m) if transpose_a else (m, k)), dtype=dtype)
    b = spec(*batch, *((n, k) if transpose_b else (k, n)), dtype=dtype)
    options |= {"transpose_a": transpose_a, "transpose_b": transpose_b}
    return jnpu.plan(ops.matmul, a, b, device=device, **options)


def last_order(chip, level, *sizes, **options):
    """The order of the last output, which rotation and stream-K reach first."""
    return matmul_plan(Device(chip, level), *sizes, **options).order_at(-1)


# Unequal slices


@pytest.mark.parametrize(
    ("order", "terms", "tree"),
    [
        (Order(2, 2, longer=1), 8, "((((0+1)+(2+3))+(4+5))+(6+7))"),
        (Order(2, 1, longer=2), 9, "(((((0+1)+2)+((3+4)+5))+(6+7))+8)"),
        (Order(2, 2, longer=5), 7, "(((0+1)+(2+3))+((4+5)+6))"),
        (Order(None, 2, join=True), 3, "((0+1)+2)"),
        (Order(None, 2, join=True), 5, "((0+1)+((2+3)+4))"),
        (Order(None, 2), 5, "(((0+1)+(2+3))+4)"),
        (Order(5, 2, join=True), 6, "(((0+1)+((2+3)+4))+5)"),
    ],
)
def test_the_trees_of_longer_and_join(order, terms, tree):
    assert tree in str(Tree.of(order, terms))


UNEQUAL = [
    Order(32, 16, step=16, longer=2),
    Order(24, 24, step=4, longer=2),
    Order(20, 20, step=8, longer=99),
    Order(None, 40, join=True),
    Order(90, 40, step=4, join=True),
    Order(40, 17, longer=1, join=True),
]


@pytest.mark.parametrize("order", UNEQUAL, ids=str)
def test_every_executor_follows_longer_and_join(order):
    terms, device = 150, Device("toy")
    a, b = spiced(0, (20, terms), F32), spiced(1, (terms, 9), F32)
    expected = reference.total(a, 1, order)
    assert_same_bits(ops.sum(a, 1, device=device, order=order), expected)
    assert_same_bits(ops.sum(a, 1, device=device, order=Tree.of(order, terms)), expected)
    equal_slices = dataclasses.replace(order, longer=0, join=False)
    assert changed(expected, reference.total(a, 1, equal_slices)) > 0

    def cube(a, b):
        schedule = Schedule(terms, (order,))
        return contract(a, b, schedule), contract(a[:1], b.T, schedule, transposed=True)

    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        results = jax.jit(cube)(a, b)
    products = reference.products(a, b, order)
    assert_same_bits(results, (products, products[:1]))


@pytest.mark.parametrize(
    "fields", [{"longer": 1, "span": 4}, {"longer": 1, "inner_span": 4}, {"join": True}]
)
def test_longer_and_join_need_their_spans(fields):
    with pytest.raises(jnpu.ArgumentError, match="need"):
        Order(**fields)


# Matmul on the 910B

TUNED = {
    (4096, 128): dict.fromkeys(range(1, 65), 352),
    (5120, 128): dict.fromkeys(range(1, 80), 448),
    (6144, 128): {64: 512},
    (7168, 256): dict.fromkeys(range(1, 129), 640) | dict.fromkeys(range(129, 193), 1280),
    (7680, 256): dict.fromkeys([*range(17, 65), *range(81, 97), *range(113, 129)], 640),
}


@pytest.mark.parametrize(("k", "n"), TUNED)
def test_the_rows_at_which_a_router_races(k, n):
    edges = [m for edge in range(0, 209, 16) for m in (edge - 1, edge, edge + 1) if m > 0]
    plans = {m: matmul_plan(Device("Ascend910B2"), m, k, n, F32, "linear") for m in edges}
    racing = {m: plan.order for m, plan in plans.items() if plan.races}
    spans = {m: TUNED[k, n][m] for m in edges if m in TUNED[k, n]}
    assert racing == {m: Order(span, step=4, merge="arrival") for m, span in spans.items()}


def test_the_variants_on_which_a_router_races():
    def racing(k, n):
        names = jnpu.list_socs(variants=True)
        devices = [Device(name) for name in names if "float32" in jnpu.get_soc(name).aicore.matmul]
        return {d.soc.name for d in devices if matmul_plan(d, 64, k, n, F32, "linear").races}

    later = {"Ascend910B2", *(f"Ascend910_{number}" for number in (9381, 9382, 9391, 9392))}
    assert racing(7680, 256) == later
    assert racing(4096, 128) == later | {"Ascend910B1", "Ascend910B2C"}


def test_what_else_a_routers_race_needs():
    def races(device, dtype=F32, layout="linear", **options):
        return matmul_plan(device, 8, 4096, 128, dtype, layout, **options).races

    a2 = Device("ascend910b")
    assert races(a2) and races(Device("ascend910b", hf32=True))
    assert not races(a2.at_level(1))
    assert not races(a2, dtype=BF16)
    assert not races(a2, bias=spec(128))
    assert not races(a2, batch=(2,))
    assert [layout for layout in LAYOUTS if races(a2, layout=layout)] == ["linear"]


def dealt(span, longer, chunk=384, step=16):
    return Order(span, chunk, longer=longer, step=step)


@pytest.mark.parametrize(
    ("sizes", "dtype", "layout", "expected"),
    [
        ((17, 12288, 12288), BF16, "linear", Order(6144, step=16)),
        ((64, 12288, 12288), BF16, "linear", Order(3072, step=16)),
        ((256, 12288, 12288), BF16, "linear", Order(768, step=16)),
        ((16, 7168, 64), F32, "plain", dealt(384, 10, 192, 4)),
        ((17, 7168, 64), F32, "linear", dealt(384, 8, 192, 4)),
        ((512, 28672, 8192), BF16, "linear", Order(384, step=16)),
        ((8, 28672, 4096), BF16, "linear", dealt(1152, 3)),
        ((8, 10240, 256), BF16, "plain", dealt(384, 3)),
        ((256, 9216, 512), BF16, "plain", dealt(384, 0)),
        ((256, 1000, 256), BF16, "a transposed", dealt(384, 0)),
        ((256, 4608, 256), F32, "a transposed", dealt(192, 0, 192, 4)),
    ],
)
def test_the_910b_splits_below_level_3(sizes, dtype, layout, expected):
    found = [last_order("910b", level, *sizes, dtype=dtype, layout=layout) for level in range(4)]
    assert found == [expected] * 3 + [Order(step=expected.step)]


@pytest.mark.parametrize(
    ("sizes", "dtype", "layout"),
    [
        ((16, 12288, 12288), BF16, "linear"),
        ((257, 12288, 12288), BF16, "linear"),
        ((65, 6144, 300), F32, "plain"),
        ((257, 9216, 512), BF16, "plain"),
        ((256, 9215, 512), BF16, "plain"),
        ((1, 9216, 512), BF16, "linear"),
        ((256, 999, 256), BF16, "a transposed"),
        ((256, 4609, 256), BF16, "a transposed"),
        ((257, 1000, 256), BF16, "a transposed"),
        ((8, 27391, 512), BF16, "linear"),
    ],
)
def test_just_outside_a_split_the_910b_only_rotates(sizes, dtype, layout):
    first, second = (
        matmul_plan(Device("910b", level), *sizes, dtype, layout).stages[0] for level in (1, 2)
    )
    assert [order.span for order in first.orders + second.orders if order.span] == []
    assert [stage.orders[1 % len(stage.orders)].start for stage in (first, second)] == [256, 0]


def test_where_the_910b_rotates():
    def starts(m, k, n, **options):
        plan = matmul_plan(Device("910b", 1), m, k, n, **options)
        return [order.start // 256 for order in plan.stages[0].orders]

    assert starts(256, 511, 1024) == [0]
    assert starts(256, 512, 1024) == [0, 1] * 4
    assert starts(256, 513, 1024) == [0, 1, 2, 0, 1, 2, 0, 1]
    assert starts(128, 4096, 256, batch=(3,)) == [0, 1, 2]
    assert starts(4096, 4096, 1024) == [*range(16), *range(8)]


def test_a_batch_of_matrices_is_split_only_for_too_few_tiles():
    assert last_order("910b", 2, 8, 10240, 128, batch=(11,)) == dealt(384, 3)
    assert last_order("910b", 2, 8, 10240, 128, batch=(12,)) == WHOLE
    assert last_order("910b", 2, 8, 28672, 4096, batch=(2,)) == WHOLE
    assert last_order("910b", 2, 16, 7168, 64, F32, batch=(2,)) == Order(step=4)
    assert last_order("Ascend910B3", 2, 1, 9216, 512) == dealt(384, 4)


# Matmul on the 950


def pieces(order, terms):
    return [[end - begin for begin, end in each] for each in reference.cuts(terms, order)]


def test_where_the_950_streams():
    assert last_order("950", 1, 16, 7168, 256, F32) == Order(200, 1024, join=True)
    assert last_order("Ascend950PR_9579", 1, 16, 4000, 256) == Order(143, step=16)
    assert last_order("Ascend950PR_9579", 1, 16, 3840, 256) == WHOLE
    assert last_order("950", 1, 1, 4353, 1024) == Order(484, step=16)
    assert last_order("950", 1, 1, 4352, 1024) == WHOLE
    assert last_order("950", 1, 1, 4608, 1024, batch=(2,)) == Order(1152, step=16)
    assert last_order("950", 2, 1, 4608, 1024) == WHOLE
    assert last_order("950", 1, 2560, 4096, 1024) == Order(456, step=16)
    assert last_order("950", 1, 2559, 4096, 1024) == WHOLE
    assert last_order("950", 1, 2560, 4095, 1024) == WHOLE


@pytest.mark.parametrize("level", range(4))
def test_the_950s_float32_pieces(level):
    found = [pieces(last_order("950", level, 512, k, 512, F32), k) for k in (2047, 2560, 3072)]
    assert found == [[[2047]], [[1024, 1536]], [[1024] * 3]]


def test_only_the_950s_last_tiles_are_sliced():
    plan = matmul_plan(Device("950"), 256, 3000, 11520, F32)
    found = [pieces(plan.order_at(0, 256 * tile), 3000) for tile in range(45)]
    assert found == [[[1024, 1976]]] * 36 + [[[750]] * 4] * 9


@pytest.mark.parametrize(
    ("device", "sizes", "dtype", "layout"),
    [
        (Device("910b"), (2, 4096, 128), F32, "linear"),
        (Device("910b", hf32=True), (2, 5120, 128), F32, "linear"),
        (Device("910b", 2), (17, 7168, 64), F32, "plain"),
        (Device("910b", 2), (8, 10240, 16), BF16, "plain"),
        (Device("910b", 2), (2, 28672, 8), F16, "linear"),
        (Device("910b", 2), (20, 1100, 9), BF16, "a transposed"),
        (Device("910b", 1), (3, 600, 520), BF16, "both transposed"),
        (Device("950"), (16, 7168, 16), F32, "plain"),
        (Device("Ascend950PR_9579"), (16, 4000, 16), BF16, "linear"),
        (Device("Ascend950PR_950z"), (3, 9001, 8), F32, "plain"),
    ],
    ids=str,
)
def test_matmuls_at_real_sizes_equal_the_reference(device, sizes, dtype, layout):
    m, k, n = sizes
    a, b = normal(0, m, k, dtype=dtype), normal(1, k, n, dtype=dtype)
    transpose_a, transpose_b = LAYOUTS[layout]
    stored = a.T if transpose_a else a, b.T if transpose_b else b
    options = {"transpose_a": transpose_a, "transpose_b": transpose_b, "out_dtype": F32}
    result = ops.matmul(*stored, device=device, key=KEY, **options)
    assert_same_bits(result, reference.matmul(a, b, device, None, F32, layout, KEY))
    assert changed(result, ops.matmul(*stored, device=device.at_level(3), **options)) > 0.2


@pytest.mark.parametrize(
    ("sizes", "span"),
    [((33, 6144, 6144), 4096), slow((1, 27392, 12289), 384)],
)
def test_strips_and_chunks_in_one_core_equal_the_reference(sizes, span):
    m, k, n = sizes
    a, b = normal(0, m, k, dtype=BF16), np.resize(normal(1, 7, k, dtype=BF16), (n, k))
    result = ops.matmul(a, b, transpose_b=True, device=Device("910b"), out_dtype=F32)[:, -7:]
    assert_same_bits(result, reference.products(a, b[-7:].T, Order(span, step=16)))
    assert changed(result, reference.products(a, b[-7:].T, WHOLE)) > 0.2


def test_a_router_needs_a_key_and_each_mapped_launch_takes_its_own():
    a, b, device = normal(0, 2, 4096), normal(1, 128, 4096), Device("ascend910b")

    def run(key, device=device):
        return ops.matmul(a, b, transpose_b=True, device=device, key=key)

    with pytest.raises(jnpu.MissingKeyError, match="matmul"):
        run(None)
    keys = jax.random.split(KEY)
    runs = jax.vmap(run)(keys)
    assert_same_bits(runs[1], run(keys[1]))
    assert changed(*runs) > 0.2
    assert changed(*(run(key, device.at_level(1)) for key in keys)) == 0


def test_emulate_sees_the_layout_of_a_dot():
    x, w, device = spec(8, 4096), spec(128, 4096), Device("ascend910b")

    def order(fn, *args):
        (plan,) = jnpu.plans(jnpu.emulate(fn, device, key=0), *args)
        return plan.order

    racing = Order(352, step=4, merge="arrival")
    assert order(lambda x, w: jax.numpy.einsum("mk,nk->mn", x, w), x, w) == racing
    assert order(lambda x, w: x @ w, x, spec(4096, 128)) == Order(step=4)
    gradient = order(lambda a, b: jax.numpy.einsum("km,kn->mn", a, b), *[spec(1152, 8)] * 2)
    assert gradient == dealt(192, 0, 192, 4)


def test_the_weight_gradient_reads_a_transposed():
    x, w, dy = normal(0, 1100, 8), normal(1, 8, 9), normal(2, 1100, 9)
    device = Device("ascend910b", 2)
    (dw,) = jax.vjp(lambda w: ops.matmul(x, w, device=device), w)[1](dy)
    assert_same_bits(dw, reference.products(x.T, dy, dealt(192, 0, 192, 4)))
    assert changed(dw, ops.matmul(x.T, dy, device=device)) > 0.2


# Sums and attention


@pytest.mark.parametrize(
    ("terms", "rows", "span"),
    [
        (4096, 32, None),
        (4096, 33, 584),
        (4096, 64, 680),
        (4096, 1024, None),
        (4096, 4096, 1224),
        (1024, 128, 144),
        (16384, 1, 240),
        (151936, 8, 1104),
    ],
)
def test_the_950s_sums_follow_the_row_count(terms, rows, span):
    def order(op, level):
        return jnpu.plan(op, spec(rows, terms), -1, device=Device("950", level)).order

    expected = Order(span, lanes=64, tree="fold", merge="fold")
    assert order(ops.sum, 0) == order(ops.mean, 2) == expected
    assert order(ops.sum, 3).span == (16384 if terms > 16384 else None)
    x = np.resize(normal(0, 8, terms), (rows, terms))
    assert_same_bits(ops.sum(x, -1, device=Device("950"))[:8], reference.total(x[:8], 1, expected))


@pytest.mark.parametrize(("terms", "first"), [(4096, 33), (1024, 127), (256, 1045)])
def test_the_first_row_count_at_which_the_950_cuts(terms, first):
    x = normal(0, first, terms)

    def share(level, rows):
        sums = [ops.sum(x[:count], -1, device=Device("950", level)) for count in (32, rows)]
        return changed(sums[0], sums[1][:32])

    assert share(2, first - 1) == share(3, first) == 0 < share(2, first)


def attention_order(device, batch, heads, queries, keys):
    q, k = spec(batch, heads[0], queries, 64, dtype=F16), spec(batch, heads[1], keys, 64, dtype=F16)
    return jnpu.plan(ops.attention, q, k, k, device=device).order


def test_the_910bs_attention():
    def order(batch, keys, heads=(32, 8), queries=1):
        return attention_order(Device("910b", 2), batch, heads, queries, keys)

    assert [order(batch, 512).span for batch in (1, 2, 3)] == [None] * 3
    assert [order(1, keys).span for keys in (2047, 2048)] == [None, 512]
    assert [order(batch, 8192).span for batch in (1, 2, 3)] == [1366, 2731, None]
    assert [order(1, keys, (8, 8)).span for keys in (1023, 1024)] == [None, 512]
    assert [order(1, 8192, (heads, heads)).span for heads in (19, 20)] == [4096, None]
    assert [order(9, 99, (group, 1)).step for group in (4, 5, 9, 10)] == [8192, 4096, 4096, 2048]
    assert order(1, 8192, queries=2) == Order(step=1024)


@pytest.mark.parametrize(("seed", "cases"), [(0, 150), slow(1, 3000)])
def test_plans_equal_the_stated_rules_on_every_chip(seed, cases):
    pick = random.Random(seed).choice
    chips = ["910b", "910B2", "910B3", "910C", "950", "950PR_9579", "350", "960dt", "310p", "910"]
    sides = [1, 16, 17, 64, 65, 128, 200, 256, 257, 512, 2560, 6144, 12288, 16384]
    depths = [64, 511, 512, 1000, 2048, 2305, 4096, 4608, 6144, 7168, 9216, 20480, 20608, 27392]
    for _ in range(cases):
        soc = jnpu.get_soc(pick(chips))
        form = pick(["float16", "float32", "hf32"]) if soc.cube.hf32_bits else "float16"
        device = Device(soc, pick(range(4)), hf32=form == "hf32")
        sizes = matrices, m, k, n = pick([1, 1, 1, 3]), pick(sides), pick(depths), pick(sides)
        layout, dtype = pick(list(LAYOUTS)), F16 if form == "float16" else F32
        plan = matmul_plan(device, m, k, n, dtype, layout, (matrices,))
        stated, (height, width) = orders.matmul(device, form, sizes, layout), soc.matmul.tile
        grid = matrices, orders.cdiv(m, height), orders.cdiv(n, width)
        for tile in (0, pick(range(len(stated))), len(stated) - 1):
            matrix, row, column = np.unravel_index(tile, grid)
            found = plan.order_at(matrix, row * height, column * width)
            assert lower(found, k) == lower(stated[tile], k), (device, sizes, layout)

        found = jnpu.plan(ops.sum, spec(m, k), -1, device=device).order
        assert lower(found, k) == lower(orders.total(device, k, m), k), (device, m, k)

        batch, group, queries = pick([1, 2, 5]), pick([1, 4, 5, 10]), pick([1, 1, 2])
        found = attention_order(device, batch, (4 * group, 4), queries, k)
        span, block = orders.attention(device, 4 * batch, group, queries, k)
        assert (min(found.span or k, k), found.step) == (min(span, k), block), (device, k)
