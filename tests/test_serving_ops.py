"""Fused norms, activations, rotary, mixture-of-experts ops, and attention over many sequences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import reference_serving as expected
from helpers import BF16, F16, F32, assert_same_bits, changed, normal, slow, spiced
from reference_serving import A2, A5, P310, cases

import jnpu
from jnpu import ops


def residuals(rows, terms, dtype):
    return tuple(
        normal(seed, *shape, dtype=dtype)
        for seed, shape in enumerate([(rows, terms), (rows, terms), (terms,)])
    )


@cases(
    ("device", "dtype", "rows", "terms"),
    [
        (A2, F32, 5, 200),
        slow(A2, F16, 41, 2100),
        slow(A2, BF16, 41, 2000),  # Too short to change kernel.
        (A2, BF16, 3, 12289),  # Two tiles.
        (A5, BF16, 5, 200),
        slow(A5, F32, 30, 2100),
        slow(A2, BF16, 41, 12288),
        slow(A2, F16, 3, 12289),
        slow(A2, F32, 9, 19393),  # Three tiles.
        slow(A2, F32, 9, 10240),
        slow(A2, F32, 9, 10241),
    ],
)
def test_add_rms_norm_equals_the_reference(device, dtype, rows, terms):
    x1, x2, gamma = residuals(rows, terms, dtype)
    x2[1] = -x1[1]
    y, _, x = expected.add_rms_norm(x1, x2, gamma, device, eps=1e-5)
    assert_same_bits(ops.add_rms_norm(x1, x2, gamma, eps=1e-5, device=device), (y, x))


@cases("device", [A2, A5, P310])
def test_add_rms_norm_when_the_sum_overflows(device):
    x1, x2, gamma = residuals(5, 70, F16)
    x1[0, 3] = x2[0, 3] = 40000
    y, _, x = expected.add_rms_norm(x1, x2, gamma, device, eps=1e-5)
    assert_same_bits(ops.add_rms_norm(x1, x2, gamma, eps=1e-5, device=device), (y, x))
    assert np.isnan(y[0, 3]) == (device == A2)


@cases(("device", "switches"), [(A2.at_level(3), True), (A5.at_level(3), False)])
def test_add_rms_norm_changes_kernel_when_a_910b_core_gets_a_second_row(device, switches):
    x1, x2, gamma = residuals(41, 2048, BF16)
    results = {}
    for rows in (1, 40, 41):
        results[rows], _ = ops.add_rms_norm(x1[:rows], x2[:rows], gamma, device=device)
        y, _, _ = expected.add_rms_norm(x1[:rows], x2[:rows], gamma, device)
        assert_same_bits(results[rows], y)
    assert_same_bits(results[40][:1], results[1])
    share = changed(results[41][:40], results[40])
    assert share > 0.1 if switches else share == 0


@cases("device", [A2, A5])
def test_add_rms_norm_is_not_an_add_and_a_norm(device):
    x1, x2, gamma = residuals(5, 200, BF16)
    fused, x = ops.add_rms_norm(x1, x2, gamma, eps=1e-5, device=device)
    apart = ops.rms_norm(x, gamma, eps=1e-5, device=device)
    assert_same_bits(apart, expected.rms_norm(np.asarray(x), gamma, device, 1e-5)[0])
    assert changed(fused, apart) > 0.1


def test_only_the_950_rounds_rstd_once():
    # Both chips add a row of 64 by pairs, so only rstd can differ.
    x, gamma = normal(0, 50, 64), normal(1, 64)
    results = [ops.rms_norm(x, gamma, device=device) for device in (A2, A5)]
    assert_same_bits(results, [expected.rms_norm(x, gamma, device)[0] for device in (A2, A5)])
    assert changed(*results) > 0


def activations(dtype):
    x = spiced(0, (6, 200), dtype)
    x[0, :8] = x[0, 100:108] = [0, 300, -300, 89, -89, np.inf, -np.inf, np.nan]
    return x


@cases(
    ("device", "dtype", "axis"),
    [(A2, F32, -1), (A5, F32, -1), (A2, F16, -1), (A2, BF16, 0), slow(A5, BF16, 1)],
)
def test_swiglu_equals_the_reference(device, dtype, axis):
    x = activations(dtype)
    assert_same_bits(ops.swiglu(x, axis, device=device), expected.swiglu(x, device, axis))


@pytest.mark.parametrize("approximate", [False, True])
@cases(("device", "dtype"), [(A2, F32), (A5, BF16), slow(A2, F16)])
def test_gelu_equals_the_reference(device, dtype, approximate):
    x = activations(dtype)
    result = ops.gelu(x, approximate=approximate, device=device)
    assert_same_bits(result, expected.gelu(x, device, approximate))
    assert changed(result, expected.gelu(x, device, not approximate)) > 0


@cases(
    ("device", "dtype", "tables", "mode"),
    [
        (A2, BF16, F32, "half"),
        (A2, F32, F32, "interleave"),
        (A5, F16, F16, "interleave"),
        (P310, F16, F16, "half"),
    ],
)
def test_rotary_equals_the_reference(device, dtype, tables, mode):
    x, angles = spiced(0, (2, 3, 2, 128), dtype), normal(1, 1, 3, 1, 128)
    x[0, 0, 0] = 65000  # float16 overflows.
    x[1, 1, 1] = 0
    cos, sin = np.cos(angles).astype(tables), np.sin(angles).astype(tables)
    result = ops.rotary(x, cos, sin, mode=mode, device=device)
    assert_same_bits(result, expected.rotary(x, cos, sin, device, mode))


def tied_logits(count, dtype):
    logits = normal(0, 40, count, dtype=dtype)
    logits[0] = 0
    logits[1:10] = np.round(logits[1:10].astype(F32))
    logits[10:20] *= dtype.type(2**-10)  # Scores that tie only once they are rounded.
    return logits


@cases(
    ("device", "dtype", "count", "k"),
    [
        (A2, F32, 200, 8),
        (A2, F16, 16, 2),
        (A2, F16, 60, 4),  # The general kernel, which ranks rounded scores.
        slow(A5, BF16, 60, 4),
        slow(A2, F16, 16, 9),
    ],
)
def test_the_softmax_gate_equals_the_reference(device, dtype, count, k):
    logits = tied_logits(count, dtype)
    weights, experts = ops.moe_gate(logits, k, device=device)
    assert_same_bits((weights, experts), expected.softmax_gate(logits, k))
    assert np.asarray(experts)[0].tolist() == list(range(k))


DEEPSEEK = {"score": "sigmoid", "groups": 8, "best_groups": 4, "group_score": "top2", "scale": 2.5}


@cases(
    ("device", "dtype", "k", "biased", "options"),
    [
        (A2, F32, 8, True, DEEPSEEK),
        slow(A5, BF16, 6, False, DEEPSEEK),
        (A2, F32, 3, False, {"groups": 1}),
        (A5, F16, 5, True, {"groups": 4, "best_groups": 2}),
        slow(A2, F32, 7, False, {"score": "sigmoid", "eps": 0.25}),
        slow(A5, F32, 2, False, {"scale": 0.3}),
    ],
)
def test_the_grouped_gate_equals_the_reference(device, dtype, k, biased, options):
    logits = tied_logits(160, dtype)
    bias = (np.round(normal(1, 160)) / 16).astype(dtype) if biased else None
    assert_same_bits(
        ops.moe_gate(logits, k, bias=bias, device=device, **options),
        expected.grouped_gate(logits, k, bias=bias, **options)[:2],
    )


def test_the_two_gates_divide_differently():
    logits = tied_logits(160, F32)
    grouped, _ = ops.moe_gate(logits, 3, groups=1, device=A2)
    assert changed(grouped, expected.softmax_gate(logits, 3)[0]) > 0


def choices(tokens, k):
    """Experts out of 7, of which 2 and 6 get no token."""
    return np.random.default_rng(0).choice(np.int32([0, 1, 3, 4, 5]), (tokens, k))


@cases(("device", "dtype"), [(A2, BF16), (A5, F32)])
def test_permute_is_a_stable_sort(device, dtype):
    tokens, experts = normal(0, 30, 5, dtype=dtype), choices(30, 3)
    result = ops.moe_permute(tokens, experts, 7, device=device)
    assert_same_bits(result, expected.permute(tokens, experts, 7))


@cases(
    ("device", "dtype", "weight_dtype"),
    [(A2, F32, F32), (A2, BF16, F32), (A5, F16, F16), (A5, F32, None)],
)
def test_unpermute_equals_the_reference(device, dtype, weight_dtype):
    rows, weights = spiced(0, (60, 40), dtype), None
    _, places, _ = expected.permute(rows[:12], choices(12, 5), 7)
    rows[places[0]] = 60000  # float16 overflows.
    places[1, 0] = places[2, 3] = 60  # Past the last row.
    if weight_dtype is not None:
        weights = abs(normal(1, 12, 5, dtype=weight_dtype))
        weights[3, 0] = weights[4, 2] = weights[5] = 0
        rows[places[3, 0]] = rows[places[4, 2]] = np.nan
        rows[places[6]] = -0.0
    result = ops.moe_unpermute(rows, places, weights, device=device)
    assert_same_bits(result, expected.unpermute(rows, places, weights))
    assert not np.isnan(np.asarray(result, F32)).any()


@cases(
    ("device", "dtype", "bias_dtype", "out_dtype", "transposed"),
    [
        (A2.at_level(0), BF16, F32, F32, False),
        slow(A2, F32, None, None, True),
        (A5, F16, F16, None, True),
        (P310, F16, F16, None, False),
    ],
)
def test_grouped_matmul_equals_the_reference(device, dtype, bias_dtype, out_dtype, transposed):
    x, w = normal(0, 45, 600, dtype=dtype), normal(1, 5, 600, 7, dtype=dtype)
    x[1], x[2] = 0, 30000
    bias = None if bias_dtype is None else normal(2, 5, 7, dtype=bias_dtype)
    options = {"bias": bias, "out_dtype": out_dtype, "device": device}
    stored = w.mT.copy() if transposed else w
    for sizes in np.int32([[0, 3, 0, 37, 1], [45, 0, 0, 0, 0], [9] * 5, [0] * 5]):
        assert_same_bits(
            ops.grouped_matmul(x, stored, sizes, transpose_b=transposed, **options),
            expected.grouped_matmul(x, w, sizes, **options),
        )


@cases(("device", "k"), [(A2.at_level(0), 600), slow(A5.at_level(0), 4608)])
def test_a_tokens_grouped_matmul_ignores_its_experts_load(device, k):
    x, w = normal(0, 140, k, dtype=BF16), normal(1, 2, k, 4, dtype=BF16)
    traces = []

    @jax.jit
    def last_token(sizes):
        traces.append(sizes)
        return ops.grouped_matmul(x, w, sizes, out_dtype=F32, device=device)[-1]

    alone, *crowded = (last_token(np.int32([140 - load, load])) for load in (1, 17, 140))
    assert_same_bits(crowded, [alone, alone])
    assert len(traces) == 1
    assert changed(alone, reference.matmul(x, w[1], device, out_dtype=F32)[-1]) > 0


def test_no_rows_give_no_rows():
    x, experts = np.zeros((0, 8), BF16), np.zeros((0, 2), np.int32)
    gamma, loads = np.ones(8, BF16), np.zeros(3, np.int32)
    assert_same_bits(ops.add_rms_norm(x, x, gamma, device=A2), (x, x))
    assert_same_bits(ops.swiglu(x, device=A2), x[:, :4])
    assert_same_bits(ops.gelu(x, device=A2), x)
    assert_same_bits(ops.rotary(x[None], x[None], x[None], device=A2), x[None])
    assert_same_bits(ops.moe_gate(x, 2, device=A2), (x[:, :2], experts))
    assert_same_bits(ops.moe_gate(x, 2, groups=2, device=A2), (x[:, :2], experts))
    assert_same_bits(ops.moe_permute(x, experts, 3, device=A2), (x, experts, loads))
    assert_same_bits(ops.moe_unpermute(x, experts, x[:, :2], device=A2), x)
    assert_same_bits(ops.grouped_matmul(x, np.ones((3, 8, 8), BF16), loads, device=A2), x)


def test_the_310p_has_no_bfloat16():
    x1, x2, gamma = residuals(2, 8, BF16)
    with pytest.raises(jnpu.DtypeError, match="bfloat16"):
        ops.add_rms_norm(x1, x2, gamma, device=P310)
    with pytest.raises(jnpu.DtypeError, match="bfloat16"):
        ops.grouped_matmul(x1, np.ones((1, 8, 8), BF16), np.int32([2]), device=P310)


def requests(query_lengths, key_lengths, dtype):
    """Lists of q, k and v, with four query heads on two KV heads."""
    return [
        [normal(10 * seed + i, heads, n, 8, dtype=dtype) for i, n in enumerate(lengths)]
        for seed, (heads, lengths) in enumerate(
            [(4, query_lengths), (2, key_lengths), (2, key_lengths)]
        )
    ]


def packed(sequences):
    return np.concatenate(sequences, 1)


def padded(sequences, tokens):
    """A batch whose spare slots hold NaN."""
    batch = np.full((len(sequences), 2, tokens, 8), np.nan, sequences[0].dtype)
    for slots, sequence in zip(batch, sequences):
        slots[:, : sequence.shape[1]] = sequence
    return batch


@cases(
    ("device", "kernel", "window", "causal"),
    [
        (A2, "training", (20, 3), False),
        slow(A5, "inference", (140, None), True),
    ],
)
def test_a_window_equals_the_reference(device, kernel, window, causal):
    qs, ks, vs = requests([9], [300], BF16)
    options = {"window": window, "causal": causal, "kernel": kernel, "device": device}
    band = (window[0], 0) if causal else window
    (result,) = expected.sequences(qs, ks, vs, device, kernel, band)
    assert_same_bits(ops.attention(*qs, *ks, *vs, **options), result)


@cases(
    ("device", "kernel", "dtype", "query_lengths", "key_lengths"),
    [
        (A2, "training", BF16, (5, 1, 7), (5, 1100, 40)),
        (A5, "inference", F16, (3, 1, 6), (900, 300, 4)),  # Two queries see no key.
        slow(A2, "inference", F32, (1, 1), (2100, 800)),
        slow(A5.at_level(3), "inference", BF16, (2, 1), (130, 300)),
        slow(A2.at_level(3), "inference", F32, (1, 2), (4200, 700)),
    ],
)
def test_packed_sequences_equal_the_reference(device, kernel, dtype, query_lengths, key_lengths):
    qs, ks, vs = requests(query_lengths, key_lengths, dtype)
    lengths = {"query_lengths": query_lengths, "key_lengths": key_lengths}
    result = ops.attention(
        packed(qs), packed(ks), packed(vs), causal=True, kernel=kernel, device=device, **lengths
    )
    assert_same_bits(result, packed(expected.sequences(qs, ks, vs, device, kernel, (None, 0))))


@cases("device", [slow(A2), slow(A2.at_level(3))])
def test_a_request_depends_on_the_longest_one_below_level_3(device):
    def first_result(other_length):
        lengths = (900, other_length)
        qs, ks, vs = requests((1, 1), lengths, F32)
        q, k, v = np.stack(qs), padded(ks, 2200), padded(vs, 2200)
        result = ops.attention(q, k, v, key_lengths=lengths, device=device)
        assert_same_bits(result, np.stack(expected.sequences(qs, ks, vs, device)))
        return result[0]

    assert (changed(first_result(30), first_result(2100)) == 0) == (device.level == 3)


TABLE = np.int32([[5, 0, 3], [2, 6, 6], [1, 4, 7]])


@cases(
    ("device", "query_lengths"),
    [(A2, (4, 1, 2)), slow(A5, None), slow(A5.at_level(3), (1, 3, 1))],
)
def test_a_paged_cache_equals_the_reference(device, query_lengths):
    key_lengths, join = (380, 7, 257), packed if query_lengths else np.stack
    qs, ks, vs = requests(query_lengths or (1, 1, 1), key_lengths, BF16)
    k, v = (expected.paged(x, TABLE, 128) for x in (ks, vs))
    lengths = {"query_lengths": query_lengths, "key_lengths": key_lengths}
    result = ops.attention(join(qs), k, v, causal=True, block_table=TABLE, device=device, **lengths)
    assert_same_bits(result, join(expected.sequences(qs, ks, vs, device, window=(None, 0))))


def test_the_910b_cuts_a_paged_cache_sooner_and_into_whole_blocks():
    qs, ks, vs = requests([1], [1100], F32)
    table = np.arange(9, dtype=np.int32)[None, ::-1]
    k, v = (expected.paged(x, table, 128) for x in (ks, vs))
    result = ops.attention(np.stack(qs), k, v, key_lengths=[1100], block_table=table, device=A2)
    # Two parts of 550 keys, rounded up to five blocks. Unpaged, 1100 keys are not cut.
    assert_same_bits(result[0], expected.attention(*qs, *ks, *vs, True, A2, (640, 8192))[0])
    assert changed(result[0], *expected.sequences(qs, ks, vs, A2)) > 0


def plain_add_rms_norm(x1, x2, gamma):
    x = x1 + x2
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gamma[None], x


def plain_rotary(x, cos, sin):
    return x * cos + jnp.concatenate([-x[..., 4:], x[..., :4]], -1) * sin


def plain_interleaved(x, cos, sin):
    return x * cos + jnp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape) * sin


def plain_sigmoid_gate(logits, bias):
    p = jax.nn.sigmoid(logits)
    weights = jnp.take_along_axis(p, jax.lax.top_k(p + bias[None], 3)[1], -1)
    return 2.5 * weights / weights.sum(-1, keepdims=True)


def plain_grouped_matmul(x, w, bias):
    rows = enumerate(expected.groups_of(SIZES))
    return jnp.concatenate([*(x[r] @ w[g] + bias[g][None] for g, r in rows), jnp.zeros((2, 5))])


def plain_attention(visible):
    def attend(q, k, v):
        k, v = (jnp.repeat(x, 2, -3) for x in (k, v))
        return jax.nn.softmax(jnp.where(visible, q @ k.mT / 8**0.5, -jnp.inf)) @ v

    return attend


EXPERTS, SIZES = choices(6, 2), np.int32([3, 0, 4])
SLOTS = np.argsort(EXPERTS.ravel(), kind="stable")
PLACES = np.argsort(SLOTS).reshape(6, 2).astype(np.int32)
TWO_SEQUENCES = np.block(
    [
        [expected.band(2, 4, after=0), np.zeros((2, 5), bool)],
        [np.zeros((3, 4), bool), expected.band(3, 5, after=0)],
    ]
)
CASES = {
    "add_rms_norm": (
        lambda d, *args: ops.add_rms_norm(*args, device=d),
        plain_add_rms_norm,
        [(5, 9), (5, 9), (9,)],
    ),
    "swiglu": (
        lambda d, x: ops.swiglu(x, device=d),
        lambda x: jax.nn.silu(x[:, :4]) * x[:, 4:],
        [(5, 8)],
    ),
    "gelu": (lambda d, x: ops.gelu(x, device=d), lambda x: jax.nn.gelu(x, False), [(5, 8)]),
    "tanh gelu": (lambda d, x: ops.gelu(x, approximate=True, device=d), jax.nn.gelu, [(5, 8)]),
    "rotary": (
        lambda d, *args: ops.rotary(*args, device=d),
        plain_rotary,
        [(3, 2, 8), (3, 1, 8), (3, 1, 8)],
    ),
    "interleaved rotary": (
        lambda d, *args: ops.rotary(*args, mode="interleave", device=d),
        plain_interleaved,
        [(3, 2, 8), (3, 1, 8), (3, 1, 8)],
    ),
    "softmax gate": (
        lambda d, x: ops.moe_gate(x, 3, device=d)[0],
        lambda x: jax.lax.top_k(jax.nn.softmax(x), 3)[0],
        [(5, 8)],
    ),
    "sigmoid gate": (
        lambda d, x, b: ops.moe_gate(x, 3, score="sigmoid", bias=b, scale=2.5, device=d)[0],
        plain_sigmoid_gate,
        [(5, 8), (8,)],
    ),
    "permute": (
        lambda d, x: ops.moe_permute(x, EXPERTS, 7, device=d)[0],
        lambda x: x[SLOTS // 2],
        [(6, 4)],
    ),
    "unpermute": (
        lambda d, x, w: ops.moe_unpermute(x, PLACES, w, device=d),
        lambda x, w: (x[PLACES] * w[..., None]).sum(1),
        [(12, 4), (6, 2)],
    ),
    "grouped_matmul": (
        lambda d, x, w, b: ops.grouped_matmul(x, w, SIZES, bias=b, device=d),
        plain_grouped_matmul,
        [(9, 20), (3, 20, 5), (3, 5)],
    ),
    "transposed grouped_matmul": (
        lambda d, x, w, b: ops.grouped_matmul(x, w, SIZES, bias=b, transpose_b=True, device=d),
        lambda x, w, b: plain_grouped_matmul(x, w.mT, b),
        [(9, 20), (3, 5, 20), (3, 5)],
    ),
    "packed attention": (
        lambda d, *qkv: ops.attention(
            *qkv, causal=True, query_lengths=(2, 3), key_lengths=(4, 5), kernel="training", device=d
        ),
        plain_attention(TWO_SEQUENCES),
        [(2, 5, 8), (1, 9, 8), (1, 9, 8)],
    ),
    "a window over two chunks of queries": (
        lambda d, *qkv: ops.attention(*qkv, window=(30, 2), kernel="training", device=d),
        plain_attention(expected.band(520, 530, 30, 2)),
        [(2, 520, 8), (1, 530, 8), (1, 530, 8)],
    ),
}
VARIANTS = {
    "tanh gelu",
    "interleaved rotary",
    "sigmoid gate",
    "transposed grouped_matmul",
    "a window over two chunks of queries",
}


@pytest.mark.parametrize("name", [slow(name) if name in VARIANTS else name for name in CASES])
def test_values_and_gradients_agree_with_plain_jax(name):
    ours, plain, shapes = CASES[name]
    args = [normal(seed, *shape) for seed, shape in enumerate(shapes)]

    def both(fn):
        @jax.jit
        def run(*args):
            result, pull_back = jax.vjp(fn, *args)
            return result, pull_back(jax.tree.map(lambda y: normal(9, *y.shape), result))

        return run(*args)

    results = both(lambda *xs: ours(A2, *xs)), both(plain)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), *results)


@pytest.mark.parametrize(
    "name",
    ["add_rms_norm", *(slow(name) for name in CASES if name not in {"add_rms_norm", *VARIANTS})],
)
def test_jit_and_vmap_give_the_same_bits(name):
    ours, _, shapes = CASES[name]
    first, *rest = (normal(seed, *shape) for seed, shape in enumerate(shapes))
    eager = jax.tree.leaves(ours(A5, first, *rest))
    mapped = jax.jit(jax.vmap(lambda x: ours(A5, x, *rest), -1))(np.stack([2 * first, first], -1))
    mapped = jax.tree.leaves(mapped)
    assert_same_bits([y[1] for y in mapped], eager)
    assert changed(mapped[0][0], eager[0]) > 0


@pytest.mark.slow
def test_gammas_gradient_races_on_the_910b_at_level_0_only():
    x1, x2, gamma = residuals(100, 8, F32)

    def share(device):
        def loss(gamma, key):
            return (ops.add_rms_norm(x1, x2, gamma, key=key, device=device)[0] ** 2).sum()

        gradient = jax.jit(jax.grad(loss))
        return changed(*(gradient(gamma, jax.random.key(seed)) for seed in (0, 1)))

    assert share(A2) == 0 < share(A2.at_level(0))
