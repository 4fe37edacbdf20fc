import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import BF16, F16, F32, FLOATS, assert_same_bits, changed, normal, slow, spec, spiced
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jnpu
from jnpu import Device, Order, ops
from jnpu._order import cube_flushing, cube_row, cube_sizes, cube_tiles

TOY = jnpu.get_soc("toy")
_950 = jnpu.get_soc("ascend950")
SMALL_950 = dataclasses.replace(
    _950,
    name="small950",
    cube_cores=6,
    matmul=dataclasses.replace(
        _950.matmul,
        tile=(4, 8),
        stream_min_k=64,
        stream_k_per_core=1,
        stream_float32_tile=(4, 8),
        stream_k_align=8,
        float32_span=20,
    ),
)
DEVICES = [
    Device(TOY),
    Device(TOY, 1, hf32=True),
    Device(TOY, 2, overflow="saturate"),
    Device(SMALL_950),
    Device(SMALL_950, 1, hf32=True),
    Device(SMALL_950, 3),
]


@settings(max_examples=50)
@given(
    device=st.sampled_from(DEVICES),
    dtype=st.sampled_from(FLOATS),
    batches=st.sampled_from(
        [((), ()), ((), ()), ((2,), ()), ((3,), (3,)), ((2, 1), (3,)), ((), (2,))]
    ),
    sizes=st.tuples(
        *(
            st.sampled_from(s)
            for s in ([1, 3, 4, 28, 37], [1, 7, 16, 45, 131, 200], [1, 5, 8, 70, 131])
        )
    ),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans(), st.booleans()),
)
@example(
    Device(SMALL_950), F32, ((), ()), (28, 131, 8), (True, False, True, False)
)  # tail tiles, inner spans
@example(
    Device(SMALL_950), BF16, ((), ()), (4, 200, 5), (True, True, True, False)
)  # unaligned slices
@example(Device(TOY), BF16, ((), ()), (37, 45, 131), (False, True, True, False))  # ragged rotation
@example(Device(TOY), F16, ((), ()), (3, 200, 131), (True, False, True, True))  # split K
def test_equals_the_reference(device, dtype, batches, sizes, flags):
    (m, k, n), (biased, transposed, wide, special) = sizes, flags
    a, b = (
        spiced(0, (*batches[0], m, k), dtype, special),
        spiced(1, (*batches[1], k, n), dtype, special),
    )
    options = {
        "bias": spiced(2, n, F32) if biased else None,
        "transpose_b": transposed,
        "out_dtype": F32 if wide else None,
    }
    stored = b.mT if transposed else b
    layout = "linear" if transposed else "plain"
    assert_same_bits(
        ops.matmul(a, stored, device=device, **options),
        reference.matmul(a, b, device, options["bias"], options["out_dtype"], layout),
    )


@pytest.mark.parametrize(("rows", "transposed"), [(1, False), (1, True), (40, False)])
def test_the_grouping_inside_a_step(rows, transposed):
    # Beside 2**60, float64 loses a small term. So what survives shows how a step is grouped.
    rng = np.random.default_rng(0)
    columns = rng.integers(1, 100, (500, 16)).astype(F32)
    columns[:, :2] = 2.0**60, -(2.0**60)
    b = np.vstack([np.full((16, 500), 8), rng.permuted(columns, axis=1).T]).astype(BF16)
    a, device = np.ones((rows, 32), BF16), Device("ascend910b")
    expected = reference.matmul(a, b, device, out_dtype=F32)
    stored = b.T if transposed else b
    assert_same_bits(
        ops.matmul(a, stored, device=device, out_dtype=F32, transpose_b=transposed), expected
    )
    assert_same_bits(ops.sum(b.astype(F32), 0, device=device, order=Order(step=16)), expected[0])
    assert changed(expected[0], b.astype(np.float64).cumsum(0)[-1].astype(F32)) > 0.3


def test_large_blocks_equal_the_reference():
    a, b, device = (
        normal(0, 1030, 40, dtype=BF16),
        normal(1, 40, 1029, dtype=BF16),
        Device("ascend910b"),
    )
    expected = reference.matmul(a, b, device, out_dtype=F32)
    assert_same_bits(ops.matmul(a, b, device=device, out_dtype=F32), expected)


@pytest.mark.parametrize(
    "shapes",
    [
        ((0, 4), (4, 3)),
        ((2, 0), (0, 3)),
        ((4,), (4, 3)),
        ((2, 4), (4,)),
        ((4,), (4,)),
        ((0, 2, 4), (1, 4, 3)),
    ],
)
def test_empty_and_vector_shapes_follow_numpy(shapes):
    a, b = (np.arange(np.prod(shape), dtype=F32).reshape(shape) for shape in shapes)
    assert_same_bits(ops.matmul(a, b, device=Device("ascend910b")), a @ b)


def test_int8_is_exact():
    rng = np.random.default_rng(0)
    a, b, bias = (
        rng.integers(-128, 128, (5, 3000), np.int8),
        rng.integers(-128, 128, (3000, 7), np.int8),
        np.arange(7, dtype=np.int32),
    )
    assert_same_bits(
        ops.matmul(a, b, bias=bias, device=Device("ascend310p")), a.astype(np.int32) @ b + bias
    )


ONES = np.ones(256, F32)
PUBLISHED = [
    (ONES, np.array([2.0**24] + [1] * 255, F32), 16777216, 16777472),
    (ONES + 2.0**-12, ONES, 256.0625, 256),
    (ONES + 2.0**-9, ONES, 256.5, 256.5),
    (np.array([1 + 2.0**-23] + [0] * 255, F32), ONES, 1 + 2.0**-23, 1),
]


@pytest.mark.parametrize(("a", "b", "in_float32", "in_hf32"), PUBLISHED)
def test_published_950_cube_results(a, b, in_float32, in_hf32):
    a, b = np.tile(a, (16, 1)), np.tile(b[:, None], (1, 16))
    for hf32, expected in ((False, in_float32), (True, in_hf32)):
        device = Device("ascend950", hf32=hf32)
        assert_same_bits(ops.matmul(a, b, device=device), np.full((16, 16), expected, F32))
        assert jnpu.plan(ops.matmul, a, b, device=device).basis == "measured"


def test_hf32_ties_and_width_follow_the_chip():
    def rounded(x, chip):
        return float(
            ops.matmul(np.array([x], F32), np.ones(1, F32), device=Device(chip, hf32=True))
        )

    assert rounded(1 + 2.0**-11, "ascend950") == 1 + 2.0**-10
    assert rounded(1 + 2.0**-11, "ascend910b") == 1 + 2.0**-11
    assert rounded(1 + 2.0**-12, "ascend910b") == 1


def test_the_cube_flushes_subnormal_operands_and_sums():
    a, b = np.array([[1e-40], [1e-20], [1e-10]], F32), np.array([[1e10, 1e-20]], F32)
    result = np.asarray(ops.matmul(a, b, device=Device("ascend910b")))
    assert (result != 0).tolist() == [[False, False], [True, False], [True, True]]


def test_float32_on_an_old_chip_needs_allow_fp16():
    a, b = spiced(0, (3, 40), F32, special=True), spiced(1, (40, 5), F32)
    with pytest.raises(
        jnpu.DtypeError,
        match=r"matmul of f32\[3,40\].*Ascend310P3.*allow_fp16=True(?s:.*)test_matmul.py",
    ):
        ops.matmul(a, b, device=Device("ascend310p"))
    device = Device("ascend310p", allow_fp16=True)
    assert_same_bits(
        ops.matmul(a, b, device=device),
        reference.matmul(a, b, device),
    )


@pytest.mark.parametrize(("chip", "cure"), [("ascend910b", 3), ("ascend950", 2)])
def test_a_row_alone_and_in_a_batch(chip, cure):
    a, b = normal(0, 257, 9216, dtype=BF16), normal(1, 9216, 512, dtype=BF16)
    for level in range(4):
        alone, batched = (
            ops.matmul(x, b, device=Device(chip, level), out_dtype=F32)[0] for x in (a[:1], a)
        )
        assert changed(alone, batched) == 0 if level >= cure else changed(alone, batched) > 0.5


@pytest.mark.parametrize(
    ("chip", "m", "k"),
    [
        ("ascend910b", 512, 512),
        ("Ascend950PR_950z", 1280, 2048),
        slow("ascend950", 9472, 2048),
    ],
)
def test_copies_of_one_row(chip, m, k):
    copies, b = np.tile(normal(0, 1, k), (m, 1)), normal(1, k, 256)
    first, second = (ops.matmul(copies, b, device=Device(chip, 1)) for _ in range(2))
    assert_same_bits(first, second)
    assert changed(first[:1], first) > 0
    a, pick = normal(2, 7, k), np.random.default_rng(0).integers(7, size=m)
    shuffled = np.asarray(ops.matmul(a[pick], b, device=Device(chip, 2)))
    assert_same_bits(shuffled, shuffled[np.unique(pick, return_index=True)[1]][pick])


def test_program_size_and_memory_do_not_grow_with_k():
    def compiled(m, k, n, **options):
        shapes = spec(m, k, dtype=BF16), spec(k, n, dtype=BF16)
        return jax.jit(lambda a, b: ops.matmul(a, b, device=Device("ascend910b", **options))).lower(
            *shapes
        )

    def lines(k):
        return len(compiled(512, k, 1024).as_text().splitlines())

    assert lines(4096) >= lines(26624) == lines(27136)  # Rotated. A long K takes smaller blocks.
    assert lines(32768) == lines(131072)  # Split among the cores.
    for m, k, n in ((1024, 1024, 1024), (1, 4096, 4096), (256, 9216, 512), (1000, 777, 1531)):
        memory = compiled(m, k, n).compile().memory_analysis()
        peak = (
            memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
        )
        assert peak <= 4 * 4 * (m * k + k * n + m * n)


def test_the_gradient_is_made_of_matmuls():
    a, b, weights, device = (
        normal(0, 2, 20, 48),
        normal(1, 48, 70),
        normal(2, 2, 20, 70),
        Device(TOY, 1),
    )
    da, db = jax.vjp(lambda a, b: ops.matmul(a, b, device=device), a, b)[1](jnp.asarray(weights))
    assert_same_bits(da, ops.matmul(weights, b, device=device, transpose_b=True))
    assert_same_bits(db, ops.matmul(a.reshape(40, 48).T, weights.reshape(40, 70), device=device))


@pytest.mark.parametrize(
    ("a", "b", "options", "error", "message"),
    [
        (spec(2, 3), spec(4, 5), {}, ValueError, "3 and 4"),
        (spec(2, 2, 3), spec(3, 3, 5), {}, ValueError, "do not broadcast"),
        (spec(2, 3), spec(3, 5), {"bias": spec(4)}, ValueError, "5 columns"),
        (spec(2, 3), spec(3, 5), {"out_dtype": "int8"}, TypeError, "out_dtype"),
        (
            spec(2, 3, dtype="int32"),
            spec(3, 5, dtype="int32"),
            {},
            TypeError,
            "no int32 matmul. Cast to",
        ),
        (spec(2, 3, dtype="float64"), spec(3, 5), {}, TypeError, "no float64 matmul"),
        (spec(), spec(3), {}, ValueError, "rank 1"),
    ],
)
def test_bad_input(a, b, options, error, message):
    with pytest.raises(error, match=message) as raised:
        jnpu.plan(ops.matmul, a, b, device=Device("ascend910b"), **options)
    assert isinstance(raised.value, jnpu.Error)


@pytest.fixture
def small_is_large(monkeypatch):
    """Lowers the thresholds, so that small products take the kernels of large ones."""
    monkeypatch.setattr(cube_tiles, "_LARGE_B", 1)
    monkeypatch.setattr(cube_flushing, "_WORTH_TWO_KERNELS", 1)
    monkeypatch.setattr(cube_flushing, "_WORTH_A_SEARCH", 33)
    monkeypatch.setattr(cube_sizes, "_SLAB_COLUMNS", (104, 104))
    monkeypatch.setattr(cube_sizes, "_THREADED_OUTPUTS", 1)
    monkeypatch.setattr(cube_sizes, "_GATHERED_OUTPUTS", 3 * 32 * 64)
    monkeypatch.setattr(cube_sizes, "_STAGED_BYTES", 2**16)
    monkeypatch.setattr(cube_sizes, "_FEW_ROWS_COLUMNS", 24)
    monkeypatch.setattr(cube_row, "_SAME_CACHE_SET", 2)


@pytest.mark.parametrize("scale", [1, 2.0**-66])
def test_the_kernels_of_large_products_give_the_same_bits(scale, small_is_large):
    device = Device("toy", 1)
    a, b = (
        (spiced(seed, shape, F32) * scale).astype(BF16)
        for seed, shape in enumerate([(40, 48), (48, 72)])
    )
    product = jax.jit(lambda a, b: ops.matmul(a, b, device=device, out_dtype=F32))
    searches_for_tiny_values = "stablehlo.minimum across" in product.lower(a, b).as_text()
    assert searches_for_tiny_values or jax.default_backend() != "cpu"
    assert_same_bits(product(a, b), reference.matmul(a, b, device, out_dtype=F32))


@pytest.mark.parametrize("seed", [*range(8), *range(43, 64, 4), *map(slow, range(8, 32))])
def test_the_threaded_kernels_equal_the_reference(seed, small_is_large):
    rng = np.random.default_rng(seed)
    device = Device("toy", int(rng.choice([1, 1, 2, 3])))
    rows, depth = (1, 5, 20, 45)[seed % 4], int(rng.choice([64, 96, 75, 160]))
    columns, dtype = int(rng.choice([70, 139, 300])), FLOATS[rng.integers(3)]
    a_stack, b_stack = [((), ()), ((3,), (3,)), ((1,), (2,))][rng.integers(3)]
    a = spiced(0, (*a_stack, rows, depth), dtype, special=True)
    b = spiced(1, (*b_stack, depth, columns), dtype, special=True)
    bias = spiced(2, columns, F32) if rng.integers(2) else None
    transposed = bool(seed // 4 % 2)
    stored = np.swapaxes(b, -1, -2) if transposed else b
    options = {"bias": bias, "out_dtype": F32}
    product = jax.jit(
        lambda a, b: ops.matmul(a, b, device=device, transpose_b=transposed, **options)
    )
    layout = "linear" if transposed else "plain"
    assert_same_bits(product(a, stored), reference.matmul(a, b, device, layout=layout, **options))


@pytest.mark.parametrize("depth", [9, 64, 75])
@pytest.mark.parametrize("transposed", [False, True])
def test_one_row_equals_the_reference(depth, transposed, small_is_large):
    device = Device("toy", 1)
    a, b = spiced(0, (1, depth), BF16), spiced(1, (depth, 72), BF16)
    product = jax.jit(lambda a, b: ops.matmul(a, b, device=device, transpose_b=transposed))
    expected = reference.matmul(a, b, device, layout="linear" if transposed else "plain")
    assert_same_bits(product(a, b.T if transposed else b), expected)
