import jax
import jax.numpy as jnp
import numpy as np
import orders
import pytest
import reference
from helpers import F32, FLOATS, assert_same_bits, changed, normal, spec, spiced
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from reference import rounded

import jnpu
from jnpu import Device, Order, ops
from jnpu._order import row_blocks

DEVICES = st.sampled_from(
    [Device("toy"), Device("toy", 3), Device("ascend910b", 1), Device("ascend950", 2)]
)
DTYPES = st.sampled_from(FLOATS)


def elementary(fn, x):
    """exp and log are checked against NumPy elsewhere; here their last bit is taken as given."""
    return np.asarray(jnpu.emulate(fn, Device("ascend950"))(x))


@given(
    DEVICES,
    DTYPES,
    st.sampled_from([1, 3, 8, 16, 65, 300]),
    st.sampled_from([0, 1]),
    st.booleans(),
    st.booleans(),
)
def test_softmax_equals_the_reference(device, dtype, terms, axis, log, special):
    x, op = (
        np.moveaxis(spiced(0, (terms, 5), dtype, special), 0, axis),
        ops.log_softmax if log else ops.softmax,
    )
    wide = reference.flush(x.astype(F32))
    shifted = rounded(np.subtract, wide, wide.max(axis, keepdims=True))
    weights = elementary(jnp.exp, shifted)
    total = np.expand_dims(reference.total(weights, axis, orders.softmax(device, terms, 5)), axis)
    expected = (
        rounded(np.subtract, shifted, elementary(jnp.log, total))
        if log
        else rounded(np.divide, weights, total)
    )
    assert_same_bits(op(x, axis, device=device), reference.store(expected, dtype))


@pytest.mark.parametrize(
    ("rows", "terms", "order"),
    [(9, 16, Order(tree="fold")), (240, 16, Order(lanes=64)), (9, 700, Order(lanes=512))],
)
def test_softmax_adds_in_its_own_order(rows, terms, order):
    x = normal(0, rows, terms)
    weights = elementary(jnp.exp, rounded(np.subtract, x, x.max(1, keepdims=True)))

    def expected(order):
        return rounded(np.divide, weights, reference.total(weights, 1, order)[:, None])

    assert_same_bits(ops.softmax(x, device=Device("ascend910b")), expected(order))
    assert changed(expected(order), expected(Order())) > 0


@pytest.mark.parametrize(("chip", "switch"), [("ascend910b", 240), ("ascend950", 360)])
def test_softmax_switches_far_from_small_batches(chip, switch):
    x = normal(0, switch, 8)

    def share(level, rows):
        return changed(
            *(ops.softmax(x[:count], device=Device(chip, level))[:50] for count in (50, rows))
        )

    assert share(2, switch - 1) == share(3, switch) == 0 < share(2, switch)


@given(DEVICES, DTYPES, st.sampled_from([1, 7, 64, 200, 2100]), st.booleans(), st.booleans())
def test_norms_equal_the_reference(device, dtype, terms, layer, special):
    x, gamma, beta = (
        spiced(0, (2, 3, terms), dtype, special),
        spiced(1, terms, F32),
        spiced(2, terms, dtype),
    )
    op, parameters = (ops.layer_norm, (gamma, beta)) if layer else (ops.rms_norm, (gamma,))
    order = orders.norm(device, terms)

    def mean(values):
        return rounded(np.multiply, reference.total(values, -1, order)[..., None], 1 / terms)

    y = reference.flush(x.astype(F32))
    y = rounded(np.subtract, y, mean(y)) if layer else y
    mean_square = rounded(np.add, mean(rounded(np.multiply, y, y)), 1e-3)
    scale = rounded(np.divide, 1, rounded(np.sqrt, mean_square))
    if device.soc.fused.norm_scale_rounds_once and not layer:
        scale = rounded(lambda z: z**-0.5, mean_square)
    y = rounded(np.multiply, rounded(np.multiply, y, scale), gamma)
    y = rounded(np.add, y, beta) if layer else y
    assert_same_bits(op(x, *parameters, device=device, eps=1e-3), reference.store(y, dtype))


def test_where_the_rms_norm_changes_its_tree():
    trees = [
        jnpu.plan(ops.rms_norm, spec(1, n), device=Device(chip)).order.tree
        for chip in ("910b", "950")
        for n in (2000, 2001)
    ]
    assert trees == ["chain", "fold", "fold", "fold"]


def ties_away(x, dtype):
    """To the nearest value of a 16-bit dtype, by arithmetic on its spacing."""
    info = jnp.finfo(dtype)
    exponent = np.maximum(np.frexp(x)[1] - 1, info.minexp)
    spacing = np.ldexp(1.0, exponent - info.nmant)
    return (np.sign(x) * np.floor(abs(x) / spacing + 0.5) * spacing).astype(F32).astype(dtype)


def attention_reference(q, k, v, visible, device, training=False):
    vector, dtype, keys, group = device.soc.vector, q.dtype, k.shape[1], len(q) // len(k)
    span, step = orders.attention(device, len(k), group, q.shape[1], keys)
    span, step = (keys, 1024) if training else (span, step)
    store = ties_away if training else reference.store
    head = Order(step=orders.cube_step(device.soc, dtype.name))
    k, v = (np.repeat(x.astype(F32), group, 0) for x in (k, v))
    scores = rounded(
        np.multiply, reference.products(q.astype(F32), k.mT, head), q.shape[-1] ** -0.5
    )
    scores, partials = np.where(visible, scores, -np.inf), []

    def decay(old, new):
        return elementary(jnp.exp, rounded(np.subtract, old, np.where(new == -np.inf, 0, new)))

    for begin in range(0, keys, span):
        top, weight, value = np.full((*q.shape[:2], 1), -np.inf, F32), 0, 0
        for start in range(begin, min(begin + span, keys), step):
            block = slice(start, min(start + step, begin + span))
            new = np.maximum(top, scores[..., block].max(-1, keepdims=True))
            p, old = decay(scores[..., block], new), decay(top, new)
            row_sum = reference.total(p, -1, Order(lanes=vector.lanes, tree="fold"))[..., None]
            weight = reference.add(rounded(np.multiply, weight, old), row_sum)
            product = reference.products(store(p, dtype).astype(F32), v[:, block], head)
            top, value = new, reference.add(rounded(np.multiply, value, old), product)
        partials.append((top, weight, value))
    top = np.max([partial[0] for partial in partials], 0)
    weight, value = (
        reference.chain([rounded(np.multiply, p[i], decay(p[0], top)) for p in partials])
        for i in (1, 2)
    )
    return store(
        np.where(weight == 0, 0, reference.flush(rounded(np.divide, value, weight))), dtype
    )


@settings(max_examples=12)
@given(
    DEVICES,
    DTYPES,
    st.sampled_from([(1, 1), (4, 2)]),
    st.sampled_from([(1, 150), (5, 5), (19, 70), (515, 20)]),
    st.booleans(),
    st.booleans(),
)
def test_attention_equals_the_reference(device, dtype, heads, tokens, causal, masked):
    q = normal(0, heads[0], tokens[0], 8, dtype=dtype)
    k, v = (
        normal(1, heads[1], tokens[1], 8, dtype=dtype),
        normal(2, heads[1], tokens[1], 3, dtype=dtype),
    )
    mask = np.random.default_rng(0).random((heads[0], *tokens)) < 0.6 if masked else None
    visible = (np.tri(*tokens, tokens[1] - tokens[0], bool) if causal else True) & (
        mask if masked else True
    )
    assert_same_bits(
        ops.attention(q, k, v, device=device, mask=mask, causal=causal),
        attention_reference(q, k, v, visible, device),
    )


@pytest.mark.parametrize(
    ("heads", "queries", "keys"),
    [
        ((2, 1), 2, 1100),  # Prefill, in two blocks.
        ((1, 1), 1, 1601),  # Decoding, in three unequal spans.
        ((80, 8), 1, 12301),  # Spans that end within their second block.
    ],
)
def test_the_910bs_attention_blocks_equal_the_reference(heads, queries, keys):
    q = normal(0, heads[0], queries, 4)
    k, v = normal(1, heads[1], keys, 4), normal(2, heads[1], keys, 2)
    device = Device("ascend910b", 2)
    result = ops.attention(q, k, v, device=device)
    assert_same_bits(result, attention_reference(q, k, v, True, device))
    assert changed(result, ops.attention(q, k, v, device=device.at_level(3))) > 0


@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.parametrize("level", [0, 3])
def test_the_training_kernel_equals_the_reference(dtype, level):
    q, k, v = (
        normal(seed, 2, tokens, 4, dtype=dtype) for seed, tokens in enumerate((3, 1100, 1100))
    )
    device = Device("ascend950", level)
    result = ops.attention(q, k, v, device=device, kernel="training")
    assert_same_bits(result, attention_reference(q, k, v, True, device, training=True))
    assert changed(result, ops.attention(q, k, v, device=device)) > 0


def test_only_the_training_kernel_rounds_ties_away():
    q, v = np.zeros((2, 4), "f2"), np.float16([[2048], [2050]])
    means = [
        ops.attention(q, q, v, device=Device("910b"), kernel=kernel)[0, 0]
        for kernel in ("inference", "training")
    ]
    assert means == [2048, 2050]


def test_a_float_mask_of_minus_infinity_equals_a_boolean_one():
    q, k, keep, device = (
        normal(0, 2, 2, 3, 8),
        normal(1, 2, 2, 40, 8),
        np.arange(40) % 3 > 0,
        Device("toy"),
    )
    additive = ops.attention(q, k, k, device=device, mask=np.where(keep, 0, -np.inf).astype(F32))
    assert_same_bits(additive, ops.attention(q, k, k, device=device, mask=keep))
    assert changed(additive, ops.attention(q, k, k, device=device)) > 0.9


def test_level_3_attention_spans_match_the_published_counts():
    for keys, spans in ((2048, 16), (4096, 32), (5120, 20), (8192, 32)):
        plan = jnpu.plan(
            ops.attention,
            spec(1, 1, 64),
            spec(1, keys, 64),
            spec(1, keys, 64),
            device=Device("ascend950", 3),
        )
        assert -(-keys // plan.order.span) == spans


@pytest.mark.parametrize("level", [2, 3])
def test_prefill_chunks_and_decode(level):
    q, k, v = (normal(seed, 12, 400, 64) for seed in range(3))

    def attend(begin, end):
        return ops.attention(
            q[:, begin:end], k[:, :end], v[:, :end], device=Device("ascend950", level), causal=True
        )

    prefill = attend(0, 400)
    # Each cache length compiles anew, so take only chunks and tokens that lie past a block's edge.
    chunks = [
        jnpu.compare(attend(b, b + 37).swapaxes(0, 1), prefill[:, b : b + 37].swapaxes(0, 1))
        for b in (111, 222)
    ]
    decoded = [
        jnpu.compare(attend(token, token + 1), prefill[:, token : token + 1])
        for token in (200, 399)
    ]
    assert all(chunks) == all(decoded) == (level == 3)
    assert (
        level == 3 or 111 + chunks[0].first_index[0] >= 128
    )  # The first token with a second block.


@settings(max_examples=12)
@given(
    DEVICES,
    DTYPES,
    st.integers(1, 2),
    st.integers(1, 2),
    st.integers(0, 2),
    st.integers(1, 2),
    st.booleans(),
)
def test_conv2d_equals_the_reference(device, dtype, stride, dilation, padding, groups, biased):
    x, w, bias = (
        spiced(0, (2, 6, 7, 6), dtype),
        spiced(1, (4, 6 // groups, 3, 2), dtype),
        spiced(2, 4, F32),
    )
    options = {
        "stride": stride,
        "dilation": dilation,
        "padding": padding,
        "groups": groups,
        "bias": bias if biased else None,
    }
    cube = device.soc.cube
    lowered = dtype == F32 and not cube.float32_conv
    order = Order(step=orders.cube_step(device.soc, "hf32" if lowered else dtype.name))
    a, b = (
        reference.hf32(y, cube.hf32_bits, cube.hf32_ties) if lowered else y.astype(F32)
        for y in (x, w)
    )
    padded = np.pad(a, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    views = np.lib.stride_tricks.sliding_window_view(
        padded, (2 * dilation + 1, dilation + 1), (2, 3)
    )
    views = views[:, :, ::stride, ::stride, ::dilation, ::dilation].transpose(0, 2, 3, 4, 5, 1)
    parts = [
        reference.products(
            v.reshape(*v.shape[:3], -1),
            k.transpose(2, 3, 1, 0).reshape(-1, len(k)),
            order,
            start * biased,
        )
        for v, k, start in zip(
            np.split(views, groups, -1), np.split(b, groups), np.split(bias, groups)
        )
    ]
    expected = reference.store(np.concatenate(parts, -1).transpose(0, 3, 1, 2), dtype)
    assert_same_bits(ops.conv2d(x, w, device=device, **options), expected)


def test_float32_convolution_on_the_910b_must_be_lowered():
    with pytest.raises(jnpu.DtypeError, match="conv_hf32=True or allow_fp16=True"):
        ops.conv2d(
            normal(0, 1, 1, 3, 3),
            normal(1, 1, 1, 2, 2),
            device=Device("ascend910b", conv_hf32=False),
        )


def plain_attention(q, k, v, bias):
    k, v = (jnp.repeat(x, 2, -3) for x in (k, v))
    return (
        jax.nn.softmax(jnp.where(np.tri(5, 40, 35, bool), q @ k.mT / 8**0.5 + bias[None], -jnp.inf))
        @ v
    )


def standardized(x, eps):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + eps)


INDEX = np.array([2, 0, 2, 2, 1], np.int32)
CASES = {
    "matmul": (
        lambda d, a, b, c: ops.matmul(a, b, bias=c, device=d),
        lambda a, b, c: a @ b + c[None, None, None],
        [(2, 1, 3, 40), (3, 40, 5), (5,)],
    ),
    "linear": (
        lambda d, a, b: ops.matmul(a, b, transpose_b=True, device=d),
        lambda a, b: a @ b.T,
        [(2, 3, 40), (5, 40)],
    ),
    "sum": (lambda d, x: ops.sum(x, (0, 2), device=d), lambda x: x.sum((0, 2)), [(2, 3, 40)]),
    "mean": (lambda d, x: ops.mean(x, -1, device=d), lambda x: x.mean(-1), [(3, 40)]),
    "cumsum": (lambda d, x: ops.cumsum(x, device=d), lambda x: x.cumsum(-1), [(3, 40)]),
    "softmax": (lambda d, x: ops.softmax(x, 0, device=d), lambda x: jax.nn.softmax(x, 0), [(7, 3)]),
    "log_softmax": (lambda d, x: ops.log_softmax(x, device=d), jax.nn.log_softmax, [(3, 7)]),
    "rms_norm": (
        lambda d, x, g: ops.rms_norm(x, g, device=d),
        lambda x, g: standardized(x, 1e-6) * g[None],
        [(5, 9), (9,)],
    ),
    "layer_norm": (
        lambda d, x, g, b: ops.layer_norm(x, g, b, device=d),
        lambda x, g, b: standardized(x - x.mean(-1, keepdims=True), 1e-5) * g[None] + b[None],
        [(5, 9), (9,), (9,)],
    ),
    "attention": (
        lambda d, q, k, v, m: ops.attention(q, k, v, mask=m, causal=True, device=d),
        plain_attention,
        [(4, 5, 8), (2, 40, 8), (2, 40, 8), (5, 40)],
    ),
    "conv2d": (
        lambda d, x, w, b: ops.conv2d(
            x, w, bias=b, stride=(2, 3), padding="same", dilation=(1, 2), groups=2, device=d
        ),
        lambda x, w, b: (
            lax.conv_general_dilated(x, w, (2, 3), "SAME", None, (1, 2), feature_group_count=2)
            + b[None, :, None, None]
        ),
        [(2, 4, 7, 8), (6, 2, 3, 2), (6,)],
    ),
    "index_add": (
        lambda d, x, u: ops.index_add(x, INDEX, u, device=d),
        lambda x, u: x.at[INDEX].add(u),
        [(3, 4), (5, 4)],
    ),
    "scatter_add": (
        lambda d, x, u: ops.scatter_add(x, INDEX, u, device=d),
        lambda x, u: x.at[INDEX].add(u),
        [(3,), (5,)],
    ),
    "all_reduce": (lambda d, x: ops.all_reduce(x, device=d), lambda x: x.sum(0), [(4, 6)]),
    "reduce_scatter": (
        lambda d, x: ops.reduce_scatter(x, device=d),
        lambda x: x.sum(0).reshape(3, 2),
        [(3, 6)],
    ),
    "arithmetic": (
        lambda d, a, b: ops.div(
            ops.mul(ops.sub(2, a, device=d), b, device=d), ops.add(b, 9.0, device=d), device=d
        ),
        lambda a, b: (2 - a) * b[None] / (b[None] + 9),
        [(3, 4), (4,)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_derivatives_agree_with_plain_jax(name):
    ours, plain, shapes = CASES[name]
    args = tuple(jnp.asarray(normal(seed, *shape)) for seed, shape in enumerate(shapes))

    def everything(fn):
        result, tangent = jax.jvp(fn, args, args)
        return result, tangent, jax.vjp(fn, *args)[1](jnp.asarray(normal(9, *result.shape)))

    results = [
        jax.jit(lambda fn=fn: everything(fn))()
        for fn in (lambda *xs: ours(Device("toy", 1), *xs), plain)
    ]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), *results)


@pytest.mark.parametrize("name", CASES)
def test_every_way_in_gives_the_same_bits(name):
    ours, _, shapes = CASES[name]
    device, args = Device("toy", 1), [normal(seed, *shape) for seed, shape in enumerate(shapes)]
    eager = ours(device, *args)
    assert_same_bits(jax.jit(ours)(device, *args), eager)
    with jax.enable_x64(True):
        assert_same_bits(ours(device, *args), eager)
    for position in {0, len(args) - 1}:
        stacked = np.stack([args[position] * 2, args[position], args[position] * 3], -1)
        mapped = jax.vmap(lambda x, i=position: ours(device, *args[:i], x, *args[i + 1 :]), -1)(
            stacked
        )
        assert_same_bits(mapped[1], eager)
        assert changed(mapped[0], eager) > 0


@pytest.mark.parametrize(
    "name", ["matmul", "rms_norm", "attention", "conv2d", "index_add", "arithmetic"]
)
@pytest.mark.slow
def test_gradients_through_vmap_and_second_derivatives(name):
    ours, plain, shapes = CASES[name]
    first, *rest = (jnp.asarray(normal(seed, *shape)) for seed, shape in enumerate(shapes))

    def curvature(fn):
        def loss(rest):
            return (jax.vmap(lambda x: fn(x, *rest))(jnp.stack([first, -first / 2])) ** 2).sum()

        return jax.jit(lambda rest: jax.jvp(jax.grad(loss), (rest,), (rest,)))(rest)

    results = curvature(lambda *xs: ours(Device("toy", 1), *xs)), curvature(plain)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-2), *results)


@pytest.mark.parametrize(
    "op",
    [
        lambda w, **kw: ops.rms_norm(normal(0, 100, 8), w[0, 0, 0], **kw),
        lambda w, **kw: ops.conv2d(normal(0, 4, 2, 9, 16), w, **kw),
    ],
)
def test_weight_gradients_race_on_the_910b_at_level_0_only(op):
    w = normal(1, 3, 2, 2, 8)

    def share(chip, level):
        gradient = jax.jit(
            jax.grad(lambda w, key: (op(w, device=Device(chip, level), key=key) ** 2).sum())
        )
        return changed(gradient(w, jax.random.key(0)), gradient(w, jax.random.key(1)))

    assert share("ascend910b", 1) == share("ascend950", 0) == 0 < share("ascend910b", 0)


@pytest.mark.parametrize("dtype", FLOATS[::2])
@pytest.mark.parametrize("op", [ops.softmax, ops.cumsum])
def test_rows_taken_in_blocks_give_the_same_bits(op, dtype, monkeypatch):
    """The last block overlaps the one before it, whose rows must not be taken twice."""
    x = normal(0, 11, 70, dtype=dtype)

    def along_rows(x):
        return op(x, device=Device("ascend910b"))

    whole = along_rows(x)
    monkeypatch.setattr(row_blocks, "_IN_CACHE", 4 * 70)
    monkeypatch.setattr(row_blocks, "_WORTH_BLOCKS", 1)
    in_blocks = jax.jit(along_rows)
    assert "while" in in_blocks.lower(x).as_text() or jax.default_backend() != "cpu"
    assert_same_bits(in_blocks(x), whole)


def test_a_saturating_chip_drops_only_the_nan_from_a_gradients_sum():
    x, cotangent = normal(0, 70), normal(1, 70)

    def other_gradients(chip, first):
        _, pull_back = jax.vjp(lambda x: ops.log_softmax(x, device=Device(chip, 1)), x)
        (gradient,) = pull_back(np.float32([first, *cotangent[1:]]))
        return gradient[1:]

    assert_same_bits(other_gradients("ascend310p", np.nan), other_gradients("ascend310p", 0))
    assert np.isnan(other_gradients("ascend910b", np.nan)).all()
