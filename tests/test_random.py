import dataclasses
import json
from fractions import Fraction
from pathlib import Path

import jax
import numpy as np
import pytest
import reference
from helpers import BF16, F16, F32, FLOATS, assert_same_bits, changed
from jax import lax
from scipy import special, stats

import jnpu
from jnpu import Device, random
from jnpu._numerics.philox import philox
from jnpu.random import Generator, _strides

A2, A5 = Device("ascend910b"), Device("ascend950")
GROUPS = json.loads((Path(__file__).parent / "data" / "random.json").read_text())["groups"]


def number(text):
    return [number(item) for item in text] if isinstance(text, list) else int(text, 16)


def compute(op, case):
    if op == "philox4x32_10":
        return np.array(
            philox(*(np.array(number(case[name]), np.uint32) for name in ("key", "counter")))
        )
    options = {"device": A5, "dtype": case["dtype"]} | {
        name: case[name] for name in ("sm_count",) if name in case
    }
    if op == "sum_of_two_uniform_v2":
        first, second = (
            random.stateless_random_uniform_v2(case["shape"], 0, number(c), **options)
            for c in case["counters"]
        )
        return first + second
    position = [number(case[name]) for name in ("key", "counter", "seed", "offset") if name in case]
    if op == "row_softmax_of_normal_v2":
        return special.softmax(
            random.stateless_random_normal_v2(case["shape"], *position, **options), 1
        )
    parameters = [case[name] for name in ("mean", "stdev", "from", "to") if name in case]
    return getattr(random, op)(case["shape"], *position, *parameters, **options)


@pytest.mark.parametrize("group", GROUPS, ids=lambda group: group["name"])
def test_published_vectors(group):
    for case in group["cases"]:
        actual = np.asarray(compute(group["op"], case)).ravel()[case.get("index", slice(None))]
        if "words" in case:
            expected = np.array(number(case["words"]), np.uint32)
        else:
            expected = case.get("printed") or np.array(case["bits"], f"u{actual.itemsize}").view(
                actual.dtype
            )
        if atol := case.get("atol", group.get("atol")):
            np.testing.assert_allclose(actual, expected, rtol=0, atol=atol)
        elif case.get("fused", True):
            assert_same_bits(actual, expected)
        else:
            assert changed(actual, expected) > 0


def words(key, low, high):
    """One block, from Python integers."""
    counter = [np.uint32(half >> shift & 0xFFFF_FFFF) for half in (low, high) for shift in (0, 32)]
    return np.array(philox(random.uint32_pair(key), counter))


def unit(word):
    return word.astype(F32) * F32.type(2.0**-32) + F32.type(2.0**-33)


def test_masks_follow_their_formulas():
    expected = np.concatenate([unit(words(9, 2, block)) <= 0.4 for block in range(6)])
    assert_same_bits(
        random.stateless_bernoulli((3, 7), 9, 8, 0.4, device=A5), expected[:21].reshape(3, 7)
    )
    kept = np.concatenate([unit(words(9, block, 5)) < 0.4 for block in range(6)])
    expected = np.pad(np.packbits(kept, bitorder="little"), (0, 13))
    for offset in (5, [0, 5]):
        assert_same_bits(
            random.stateless_dropout_gen_mask((3, 7), 9, offset, 0.4, device=A5), expected
        )


@pytest.mark.parametrize("dtype", FLOATS)
def test_uniform_v3_follows_its_formulas(dtype):
    inner = F16 if dtype == F16 else F32
    x = np.asarray(
        random.stateless_random_uniform_v2(999, 1, [2, 3], device=A5, dtype=dtype)
    ).astype(inner)
    low, high = F32.type(-1.7), F32.type(3.3)
    a, b, span = inner.type(low), inner.type(high), inner.type(high - low)
    for mode, expected in enumerate((x * span + a, x * b - (x * a - a))):
        assert_same_bits(
            random.stateless_random_uniform_v3(
                999, 1, [2, 3], -1.7, 3.3, device=A5, dtype=dtype, mode=mode
            ),
            expected.astype(dtype),
        )


def test_the_fused_multiply_add_rounds_once():
    u = np.asarray(random.stateless_uniform(1, 0, 0, device=A5))[0]
    low = F32.type(2.0**-80)
    result = np.asarray(random.stateless_uniform(1, 0, 0, low, 3.0, device=A5))[0]
    exact = Fraction(float(u)) * 3 + Fraction(float(low))
    assert all(
        abs(Fraction(float(result)) - exact)
        < abs(Fraction(float(np.nextafter(result, F32.type(to)))) - exact)
        for to in (0, 9)
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", [random.stateless_uniform, random.stateless_normal])
def test_the_shortcut_for_standard_parameters_changes_no_bit(op, dtype):
    def draw(first, second):
        return op(50_000, 3, 112, first, second, device=A5, dtype=dtype)

    assert_same_bits(draw(0.0, 1.0), jax.jit(draw)(0.0, 1.0))


def test_keys_and_counters_keep_64_bits_under_jit_and_vmap():
    keys, counter = [2**64 - 1, 2**40 + 5], [2**64 - 2, 2**64 - 1]

    def draw(key, counter):
        return random.stateless_random_normal_v2(20, key, counter, device=A5)

    expected = np.stack([draw(key, counter) for key in keys])
    assert_same_bits(expected[:, 8:], np.stack([draw(key, [0, 0])[:12] for key in keys]))
    pairs, counter_pairs = (
        np.stack([random.uint32_pair(v) for v in values]) for values in (keys, counter)
    )
    assert_same_bits(jax.jit(jax.vmap(draw, (0, None)))(pairs, counter_pairs), expected)
    wide = jnpu.asarray(np.array(keys, np.uint64)), jnpu.asarray(np.array(counter, np.uint64))
    assert_same_bits(jax.jit(jax.vmap(draw, (0, None)))(*wide), expected)
    assert_same_bits(jax.jit(lambda key: draw(key, counter))(-1), expected[0])
    strided = jax.vmap(
        lambda seed: random.stateless_uniform((3, 100), seed, 2**34, -1, 2, device=A5)
    )(pairs)
    assert_same_bits(
        strided[1], random.stateless_uniform((3, 100), keys[1], 2**34, -1, 2, device=A5)
    )
    assert changed(expected[1], draw(5, counter)) > 0.9


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: random.stateless_random_normal_v2(4, 0, 0, device=A5, alg=2), "Only Philox"),
        (lambda: random.stateless_random_normal_v2([1] * 9, 0, 0, device=A5), "rank 9"),
        (lambda: random.stateless_random_normal_v2(-1, 0, 0, device=A5), "at least 0"),
        (lambda: random.stateless_random_normal_v2(4, 2**64, 0, device=A5), "64 bits"),
        (
            lambda: random.stateless_random_normal_v2(4, jax.random.key(0), 0, device=A5),
            "key must be a 64-bit",
        ),
        (lambda: random.stateless_random_normal_v2(4, 0, [1, 2, 3], device=A5), r"\[low, high\]"),
        (lambda: random.stateless_random_normal_v2(4, 0, 0, device=A5, dtype="f64"), "not float64"),
        (
            lambda: random.stateless_random_normal_v3((2, 3), 0, 0, [0.0] * 3, 1.0, device=A5),
            "not broadcast",
        ),
        (
            lambda: random.stateless_random_normal_v3(2, 0, 0, np.zeros(2, F16), 1.0, device=A5),
            "must be float32",
        ),
        (lambda: random.stateless_random_normal_v3(0, 0, 0, 0.0, 1.0, device=A5), "empty"),
        (
            lambda: random.stateless_random_normal_v3(2, 0, 0, 0.0, 1.0, device=A2),
            "ascend350, ascend950, ascend960dt, ascend960pr",
        ),
        (lambda: random.stateless_uniform(2, 0, 6, device=A5), "multiple of 4"),
        (lambda: random.stateless_uniform(2**33, 0, 0, device=A5), "16 GiB"),
        (lambda: random.tiling("stateless_uniform", 2, device=A2), "does not have this op"),
        (lambda: Generator(0).uniform(2, 1.0, 0.0, device=A5), "above"),
        (lambda: Generator(0).normal(2, 0.0, -1.0, device=A5), "negative"),
        (
            lambda: random.stateless_random_normal_v2(4, 0, random.uint32_pair(4), device=A5),
            "could be one uint32 pair",
        ),
        (lambda: Generator(0, 2), "multiple of 4"),
    ],
)
def test_constraints(call, message):
    with pytest.raises(jnpu.Error, match=message):
        call()


def test_older_chips_draw_normal_v2_on_the_ai_cpu():
    assert [
        jnpu.plan(random.stateless_random_normal_v2, 4, 0, 0, device=d).engine for d in (A2, A5)
    ] == [
        "aicpu",
        "aicore",
    ]
    assert_same_bits(*(random.stateless_random_normal_v2(9, 3, 4, device=d) for d in (A2, A5)))


V2, V3, UNIFORM = "stateless_random_normal_v2", "stateless_random_normal_v3", "stateless_uniform"
ARCH35, ARCH92 = (
    Device(dataclasses.replace(jnpu.get_soc(chip), vector_cores=64, buffer_kib=256))
    for chip in ("950", "960dt")
)


@pytest.mark.parametrize(
    ("n", "v2", "v3", "arch92", "uniform"),
    [
        (16, (1, 256, 16), (1, 512, 16), (1, 256, 16), (1, 256)),
        (16384, (64, 256, 256), (32, 512, 512), (64, 256, 256), (64, 16384)),
        (20000, (53, 384, 32), (40, 512, 32), (63, 320, 160), (40, 20224)),
        (1000000, (64, 15744, 8128), (64, 15872, 64), (64, 15648, 14176), (64, 159744)),
    ],
)
def test_tiling_figures(n, v2, v3, arch92, uniform):
    assert [random.tiling(op, n, device=d)[:3] for d in (ARCH35, ARCH92) for op in (V2, V3)] == [
        v2,
        v3,
        arch92,
        arch92,
    ]
    for device in (ARCH35, ARCH92):
        tiling = random.tiling(random.stateless_uniform, n, device=device)
        assert (tiling.cores, tiling.threads) == uniform
        assert [
            random.tiling(V3, n, device=device, tensor_parameters=k).buffer_tile for k in range(3)
        ] == [
            13088,
            10912,
            9344,
        ]
    assert [random.tiling(V2, n, device=d).buffer_tile for d in (ARCH35, ARCH92)] == [12704, 12544]


@pytest.mark.parametrize("device", [ARCH35, ARCH92])
@pytest.mark.parametrize("op", [V2, V3])
def test_tile_by_tile_equals_one_call(device, op):
    def draw(size, first):
        block = 2**64 - 9000 + first // 4
        return getattr(random, op)(
            size, 7, [block % 2**64, block >> 64], *(1.5, 2.5) * (op == V3), device=device
        )

    n = 1_000_000
    tiling, pieces = random.tiling(op, n, device=device), []
    for core in range(tiling.cores):
        share = tiling.tail if core == tiling.cores - 1 else tiling.per_core
        for done in range(0, share, tiling.buffer_tile):
            pieces.append(
                draw(min(tiling.buffer_tile, share - done), core * tiling.per_core + done)
            )
    assert_same_bits(np.concatenate(pieces), draw(n, 0))


@pytest.mark.parametrize("boundary", [256, 72 * 256, 159744, 4 * 159744])
def test_a_short_draw_is_a_prefix_on_every_chip_and_level(boundary):
    longest = random.stateless_uniform(boundary + 1, 3, 8, device=A5)
    for size, chip, level in (
        (boundary - 1, "350", 1),
        (boundary, "960dt", 2),
        (boundary + 1, "960pr", 3),
    ):
        assert_same_bits(
            random.stateless_uniform(size, 3, 8, device=Device(chip, level)), longest[:size]
        )
    on_an_h100 = random.stateless_uniform(boundary + 1, 3, 8, device=A5, sm_count=132)
    assert (changed(longest, on_an_h100) > 0) == (boundary >= 159744)


@pytest.mark.parametrize("op", [random.stateless_uniform, random.stateless_normal])
def test_a_t4_and_an_l4_agree_up_to_the_t4s_threads(op):
    # As measured in pytorch/pytorch issue 194676.
    def share(size):
        t4 = op(size, 0, 0, device=A5, sm_count=40, threads_per_sm=1024)
        return changed(t4, op(size, 0, 0, device=A5, sm_count=58, threads_per_sm=1536))

    assert share(40960) == 0 < share(40961)


@pytest.mark.parametrize(
    ("sm_count", "threads_per_sm", "blocks"), [(108, 2048, 864), (128, 1536, 768), (40, 1024, 160)]
)
def test_threads_per_sm_sets_where_the_second_row_begins(sm_count, threads_per_sm, blocks):
    threads, gpu = 256 * blocks, {"sm_count": sm_count, "threads_per_sm": threads_per_sm}
    drawn = np.asarray(random.stateless_uniform(threads + 1, 3, 8, device=A5, **gpu))
    last_thread, first_thread = (reference.philox((3, 0), (2, 0, t, 0)) for t in (threads - 1, 0))
    words = np.float32([last_thread[0], first_thread[1]])
    assert_same_bits(drawn[-2:], words * F32.type(2**-32) + F32.type(2**-33))


@pytest.mark.parametrize("threads", [0, 1000, 1536.0])
def test_threads_per_sm_are_whole_blocks(threads):
    with pytest.raises(jnpu.ArgumentError, match="threads_per_sm"):
        random.stateless_uniform(4, 0, 0, device=A5, threads_per_sm=threads)


def test_a_draw_above_2_gib_is_made_in_pieces(monkeypatch):
    threads = 159_744
    assert _strides.H20.pieces(2**29, F32) == ([(2**29, threads, 0)], 3364)
    assert _strides.H20.pieces(2**29 + 1, F32) == (
        [(2**28, threads, 3364), (2**28 + 1, threads, 3364 + 1684)],
        3364 + 2 * 1684,
    )
    halves = [
        random.stateless_uniform(size, 1, offset, device=A5)
        for size, offset in ((600, 4), (601, 8))
    ]
    monkeypatch.setattr(_strides, "_PIECE_BYTES", 4000)
    assert_same_bits(random.stateless_uniform(1201, 1, 0, device=A5), np.concatenate(halves))


@pytest.mark.parametrize("mode", [0, 1])
def test_distributions(mode):
    z, g = Generator(1, mode=mode).randn(400_000, device=A5)
    u, _ = g.uniform(400_000, -2.0, 3.0, device=A5)
    for values, law in ((z, stats.norm()), (u, stats.uniform(-2, 5))):
        values = np.asarray(values, np.float64)
        assert stats.kstest(values, law.cdf).pvalue > 0.01
        np.testing.assert_allclose(
            [values.mean(), values.var(), stats.skew(values), stats.kurtosis(values)],
            law.stats("mvsk"),
            atol=0.02,
        )
    assert stats.kstest(np.asarray(z) * 1.02, "norm").pvalue < 0.01


@pytest.mark.parametrize(("dtype", "one_in"), [(F16, 4096), (BF16, 512)])
def test_bounds_in_16_bits(dtype, one_in):
    u = np.asarray(random.stateless_uniform(10**6, 0, 0, device=A5, dtype=dtype), F32)
    assert u.min() == 0 < u.max() < 1
    assert np.mean(u == 0) == pytest.approx(1 / one_in, rel=0.2)
    assert (
        np.asarray(
            random.stateless_random_uniform_v2(10**6, 0, 0, device=A5, dtype=dtype), F32
        ).max()
        < 1
    )
    assert (
        4
        < np.abs(
            np.asarray(random.stateless_random_normal_v2(10**6, 0, 0, device=A5, dtype=dtype), F32)
        ).max()
        <= 5.69
    )


def test_the_generator_gives_what_was_printed_on_devices():
    first, g = Generator(0).rand(98432, device=A2)
    second, g = g.rand(98432, device=A2)
    np.testing.assert_allclose((first + second)[:3], [0.8329, 1.0024, 1.3639], atol=6e-5)
    assert (g.seed, g.offset) == (0, 24)
    np.testing.assert_allclose(
        Generator(10).randn(3, device=A5)[0], [-0.1029, 1.681, -0.2708], atol=6e-5
    )
    legacy, aligned, on_a2 = (
        Generator(0, mode=mode).randn(99, device=d)[0] for mode, d in ((0, A5), (1, A5), (1, A2))
    )
    assert changed(legacy, on_a2) == 0 < changed(aligned, on_a2)


def test_the_generator_advances_as_the_chip_does():
    def offset(n):
        return _strides.H20.pieces(n, F32)[1]

    assert [offset(n) for n in (0, 1, 638976, 638977, 2**20, 2**24)] == [0, 4, 4, 8, 8, 108]
    assert Generator(0, 2**32 - 4).rand(2**20, device=A5)[1].offset == 2**32 + 4
    assert [Generator(0).randn(0, device=d)[1].offset for d in (A5, A2)] == [0, 12]


@pytest.mark.parametrize("device", [A2, A5, Device("310p")])
def test_the_generator_is_a_scan_carry(device):
    def step(g, _):
        x, g = g.normal((2, 3), np.arange(3, dtype=F32), 2.0, device=device, dtype=F16)
        return g, x

    g, eager = Generator(2**63 + 1), []
    for _ in range(3):
        g, x = step(g, None)
        eager.append(x)
    last, scanned = lax.scan(step, Generator(2**63 + 1), length=3)
    assert_same_bits(scanned, np.stack(eager))
    assert last.offset == g.offset
    assert changed(eager[0], eager[1]) > 0.5


def test_array_parameters_are_applied_by_separate_ops():
    mean, std = np.arange(3, dtype=F32), np.array([[1], [3]], F32)
    z = np.asarray(Generator(0).randn((2, 3), device=A5)[0])
    assert_same_bits(Generator(0).normal((2, 3), 0.5, std, device=A5)[0], z * std + 0.5)
    assert_same_bits(Generator(0).normal((2, 3), mean, std, device=A5)[0], z[:1] * std + mean)
    gradient = jax.grad(
        lambda std: random.stateless_normal((2, 3), 0, 0, 0.0, std, device=A5)[1, 2]
    )(1.0)
    assert gradient == z[1, 2]


@pytest.mark.parametrize(
    "op",
    [
        "stateless_random_normal_v2",
        "stateless_random_uniform_v2",
        "stateless_uniform",
        "stateless_normal",
    ],
)
def test_peak_memory(op):
    memory = (
        jax.jit(lambda key: getattr(random, op)(2**28, key, 0, device=A5))
        .lower(0)
        .compile()
        .memory_analysis()
    )
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes <= 3 * 4 * 2**28
