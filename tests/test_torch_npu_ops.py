"""The `torch_npu.npu_*` functions: the vendor's arguments and layouts, against plain NumPy."""

import numpy as np
import pytest
import reference
import reference_quantized as quantized
import reference_serving as serving
from helpers import BF16, F16, F32, assert_same_bits, changed, normal, slow, spiced
from reference_quantized import exponents, float_codes, integers, pack, printed, scales, t19
from reference_serving import A2, A5, cases

import jnpu

torch = pytest.importorskip("torch")
functional = torch.nn.functional

E4M3, E2M1 = "float8_e4m3fn", "float4_e2m1"


@pytest.fixture
def torch_npu(card):
    card("Ascend910B3", level=1)
    import torch_npu

    return torch_npu


@pytest.fixture
def on_950(card, torch_npu):
    card("ascend950", level=1)
    return torch_npu


def npu(value):
    """Puts arrays, and lists of them, on the card. Other arguments pass through."""
    if isinstance(value, list):
        return [npu(item) for item in value]
    if not isinstance(value, np.ndarray):
        return value
    raw = torch.from_numpy(value.copy().view(f"i{value.itemsize}"))
    return raw.view(getattr(torch, value.dtype.name)).to("npu")


def host(value):
    if isinstance(value, list | tuple):
        return tuple(host(item) for item in value)
    if not isinstance(value, torch.Tensor):
        return value
    assert value.device.type == "npu"
    raw = value.detach().cpu().contiguous().view(getattr(torch, f"int{8 * value.itemsize}"))
    return raw.numpy().view(str(value.dtype).removeprefix("torch."))


def call(fn, *args, **options):
    return host(fn(*map(npu, args), **{name: npu(value) for name, value in options.items()}))


def test_rms_norm_covers_gammas_axes(torch_npu):
    x, gamma = normal(0, 3, 4, 50, dtype=BF16), normal(1, 4, 50)
    y, rstd = serving.rms_norm(x.reshape(3, 200), gamma.ravel(), A2, 1e-5)
    result = call(torch_npu.npu_rms_norm, x, gamma, epsilon=1e-5)
    assert_same_bits(result, (y.reshape(x.shape), rstd.reshape(3, 1, 1)))


def test_gemmas_norm_adds_one_in_float32(torch_npu):
    x, gamma = normal(0, 3, 200, dtype=BF16), normal(1, 200, dtype=BF16)
    result = call(torch_npu.npu_gemma_rms_norm, x, gamma)
    assert_same_bits(result, serving.rms_norm(x, gamma.astype(F32) + 1, A2))
    assert changed(result[0], serving.rms_norm(x, gamma + BF16.type(1), A2)[0]) > 0


@cases(
    ("device", "rows", "terms"), [(A2, 20, 2048), (A2, 21, 2048), (A2, 5, 24193), (A5, 21, 2048)]
)
def test_add_rms_norm(card, torch_npu, device, rows, terms):
    card(device.soc.name, level=1)
    x1, x2 = (normal(seed, 2, rows, terms, dtype=BF16) for seed in (0, 1))
    gamma = normal(2, terms, dtype=BF16)
    result = call(torch_npu.npu_add_rms_norm, x1, x2, gamma)
    assert_same_bits(result, serving.add_rms_norm(x1, x2, gamma, device))


def test_activations(torch_npu):
    x = spiced(0, (6, 100), F16)
    assert_same_bits(call(torch_npu.npu_swiglu, x), serving.swiglu(x, A2))
    assert_same_bits(call(torch_npu.npu_swiglu, x, dim=0), serving.swiglu(x, A2, 0))
    assert_same_bits(call(torch_npu.npu_gelu, x), serving.gelu(x, A2))
    assert_same_bits(call(torch_npu.npu_gelu, x, approximate="tanh"), serving.gelu(x, A2, True))
    assert_same_bits(call(torch_npu.npu_format_cast, x, 29), x)


@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_rotary_mul_rounds_float32_tables(torch_npu, mode):
    x, angles = normal(0, 2, 3, 2, 16, dtype=BF16), normal(1, 1, 3, 1, 16)
    cos, sin = np.cos(angles), np.sin(angles)
    result = call(torch_npu.npu_rotary_mul, x, cos, sin, rotary_mode=mode)
    assert_same_bits(result, serving.rotary(x, cos, sin, A2, mode))
    assert changed(result, serving.rotary(x.astype(F32), cos, sin, A2, mode).astype(BF16)) > 0


@pytest.mark.parametrize("reduction", ["mean", slow("sum"), slow("none")])
def test_cross_entropy_loss_rounds_once(torch_npu, reduction):
    # No float32 order is published, and none shows in bfloat16 here.
    x, target, weight = normal(0, 6, 20, dtype=BF16), np.int64([3, 0, 7, 19, 7, 2]), scales(1, 20)
    options = {"reduction": reduction, "ignore_index": 7}
    loss, log_prob, _, _ = call(torch_npu.npu_cross_entropy_loss, x, target, weight, **options)
    exact, weight = (torch.from_numpy(y.astype(float)) for y in (x, weight))
    exact_loss = functional.cross_entropy(exact, torch.from_numpy(target), weight, **options)
    assert_same_bits(loss, exact_loss.reshape(-1).numpy().astype(BF16))
    assert_same_bits(log_prob, exact.log_softmax(-1).numpy().astype(BF16))


def test_gating_top_k_softmax(torch_npu):
    x, finished = np.round(normal(0, 5, 16)).astype(BF16), np.arange(5) == 3
    weights, experts = serving.softmax_gate(x, 3)
    slots = np.arange(15, dtype=np.int32).reshape(3, 5).T
    assert_same_bits(
        call(torch_npu.npu_moe_gating_top_k_softmax, x, k=3), (weights, experts, slots)
    )
    experts[3] = 16
    result = call(torch_npu.npu_moe_gating_top_k_softmax, x, finished, 3)
    assert_same_bits(result, (weights, experts, slots))


def test_gating_top_k(torch_npu):
    x, bias = normal(0, 9, 32), normal(1, 32) / 8
    assert_same_bits(call(torch_npu.npu_moe_gating_top_k, x, 4)[:2], serving.grouped_gate(x, 4)[:2])
    theirs = {"k_group": 2, "group_count": 4, "group_select_mode": 1, "norm_type": 1}
    ours = {"best_groups": 2, "groups": 4, "group_score": "top2", "score": "sigmoid"}
    theirs |= {"routed_scaling_factor": 2.5, "out_flag": True}
    assert_same_bits(
        call(torch_npu.npu_moe_gating_top_k, x, 4, bias=bias, **theirs),
        serving.grouped_gate(x, 4, bias=bias, scale=2.5, **ours),
    )


TOKENS = normal(0, 6, 32, dtype=BF16)
EXPERTS = np.int32([[3, 0], [1, 3], [0, 4], [3, 1], [4, 3], [0, 1]])
ROWS, PLACES, LOADS = serving.permute(TOKENS, EXPERTS, 5)


@pytest.mark.parametrize("kept", [None, 0, 7, -2])
def test_token_permute(torch_npu, kept):
    result = call(torch_npu.npu_moe_token_permute, TOKENS, EXPERTS, num_out_tokens=kept)
    assert_same_bits(result, (ROWS[: kept or None], PLACES.ravel()))


def test_token_unpermute(torch_npu):
    rows, probs = normal(1, 12, 32, dtype=BF16), normal(2, 6, 2)
    for kept in (rows, rows[:7]):
        result = call(torch_npu.npu_moe_token_unpermute, kept, PLACES.ravel(), probs)
        assert_same_bits(result, serving.unpermute(kept, PLACES, probs))
    result = call(torch_npu.npu_moe_token_unpermute, rows, PLACES.ravel())
    assert_same_bits(result, rows[PLACES.ravel()])


def test_init_routing_numbers_slots_by_choice(torch_npu):
    slots = np.arange(12, dtype=np.int32).reshape(2, 6).T
    result = call(torch_npu.npu_moe_init_routing, TOKENS, slots, EXPERTS, 6)
    assert_same_bits(result, (ROWS, PLACES.T.ravel(), np.sort(EXPERTS.ravel())))


def route(torch_npu, **options):
    options |= {"expert_num": 5, "expert_tokens_num_flag": True}
    return call(torch_npu.npu_moe_init_routing_v2, TOKENS, EXPERTS, **options)


def test_init_routing_v2(torch_npu):
    rows, places, totals, _ = route(torch_npu)
    assert_same_bits((rows, places, totals), (ROWS, PLACES.ravel(), np.cumsum(LOADS, dtype="i8")))

    rows, slots, loads, _ = route(torch_npu, active_num=7, row_idx_type=1, expert_tokens_num_type=1)
    assert_same_bits((rows, loads), (ROWS[:7], LOADS.astype(np.int64)))
    assert_same_bits(slots, np.argsort(PLACES.ravel()).astype(np.int32))

    rows, _, pairs, scale = route(torch_npu, quant_mode=1, expert_tokens_num_type=2)
    assert_same_bits((rows, scale), quantized.dynamic_quantize(ROWS, A2))
    assert pairs[:4].tolist() == [[0, 3], [1, 3], [3, 4], [4, 2]]


def test_init_routing_v2_puts_inactive_experts_last(torch_npu):
    rows, places, loads, _ = route(torch_npu, active_expert_range=[1, 4], expert_tokens_num_type=1)
    active = np.isin(EXPERTS, [1, 2, 3])
    assert_same_bits((rows[:7], loads), (ROWS[3:10], np.int64([3, 0, 4])))
    assert_same_bits(places, np.where(active, PLACES - 3, -1).ravel())


@cases(("dtype", "mode"), [(F16, 0), (BF16, 2), slow(F32, 0)])
def test_finalize_routing(torch_npu, dtype, mode):
    shapes = [(12, 32), (6, 32), (6, 32), (5, 32), (6, 2)]
    rows, *skips, bias, weights = (normal(i, *shape, dtype=dtype) for i, shape in enumerate(shapes))
    index = PLACES.ravel() if mode == 2 else PLACES.T.ravel()
    finalize = torch_npu.npu_moe_finalize_routing
    assert_same_bits(
        call(finalize, rows, *skips, bias, weights, index, EXPERTS, drop_pad_mode=mode),
        serving.finalize_routing(rows, PLACES, skips, bias, weights, EXPERTS),
    )
    assert_same_bits(
        call(finalize, rows, None, None, None, weights, index, None, drop_pad_mode=mode),
        serving.finalize_routing(rows, PLACES, scales=weights),
    )


def test_grouped_matmul_takes_totals_or_counts(torch_npu):
    x, w, bias = normal(0, 12, 600, dtype=BF16), normal(1, 5, 600, 8, dtype=BF16), normal(2, 5, 8)
    y, totals = serving.grouped_matmul(x, w, LOADS, A2, bias), np.cumsum(LOADS, dtype="i8")
    for groups in (
        {"group_list": totals, "split_item": 2},
        {"group_list": totals.tolist(), "split_item": 3},
        {"group_list": LOADS.astype(np.int64), "group_list_type": 1, "split_item": 2},
    ):
        result = call(torch_npu.npu_grouped_matmul, [x], [w], bias=[bias], group_type=0, **groups)
        assert_same_bits(result, (y,))


def test_grouped_matmul_without_groups(torch_npu):
    xs, ws = ([normal(n, *shape, dtype=F16) for n in (1, 2)] for shape in [(3, 40), (40, 8)])
    ys = tuple(serving.grouped_matmul(x, w[None], [3], A2) for x, w in zip(xs, ws))
    assert_same_bits(call(torch_npu.npu_grouped_matmul, xs, ws, group_type=-1), ys)


def test_grouped_matmul_over_the_reduced_axis(torch_npu):
    x, dy, sizes = normal(0, 70, 6), normal(1, 70, 8), np.int64([21, 0, 49])
    options = {"group_list": npu(sizes), "group_list_type": 1, "group_type": 2, "split_item": 3}
    result = torch_npu.npu_grouped_matmul([npu(x).T], [npu(dy)], **options)
    parts = [
        reference.matmul(x[rows].T, dy[rows], A2)
        for rows in serving.groups_of(sizes)
        if rows.stop > rows.start
    ]
    assert_same_bits(host(result), (np.stack([parts[0], np.zeros((6, 8), F32), parts[1]]),))


def test_grouped_int8_matmul(torch_npu):
    x, w, scale, token_scale = (
        integers(0, 12, 64),
        integers(1, 5, 64, 8),
        scales(2, 5, 8),
        scales(3, 12),
    )
    options = {"group_list": np.cumsum(LOADS, dtype="i8"), "group_type": 0, "split_item": 2}
    options |= {"scale": [scale], "per_token_scale": [token_scale], "output_dtype": torch.bfloat16}
    y = quantized.grouped_integer_matmul(x, w, LOADS, A2, scale, token_scale)
    assert_same_bits(call(torch_npu.npu_grouped_matmul, [x], [w], **options), (y,))


def test_an_expert_layers_gradients_agree_with_plain_pytorch(torch_npu):
    def fused(x, skip, gamma, w, probs):
        y, _, x = torch_npu.npu_add_rms_norm(x, skip, gamma)
        y, _ = torch_npu.npu_rms_norm(y, gamma)
        rows, places = torch_npu.npu_moe_token_permute(y, npu(EXPERTS))
        groups = {"group_list": npu(np.cumsum(LOADS, dtype="i8")), "group_type": 0}
        (rows,) = torch_npu.npu_grouped_matmul([rows], [w], split_item=2, **groups)
        return x + torch_npu.npu_moe_token_unpermute(torch_npu.npu_swiglu(rows), places, probs)

    def plain(x, skip, gamma, w, probs):
        y = x = x + skip
        for _ in range(2):
            y = functional.rms_norm(y, [8], gamma, 1e-6)
        a, b = torch.einsum("th,tkhn->tkn", y, w[torch.from_numpy(EXPERTS)]).chunk(2, -1)
        return x + (functional.silu(a) * b * probs[..., None]).sum(1)

    assert_same_gradients(fused, plain, [(6, 8), (6, 8), (8,), (5, 8, 16), (6, 2)])


def test_an_attention_layers_gradients_agree_with_plain_pytorch(torch_npu):
    def fused(q, k, v, cos, sin):
        q = torch_npu.npu_rotary_mul(q, cos, sin)
        options = {"atten_mask": npu(TRIANGLE), "sparse_mode": 2, "scale": 0.3}
        return torch_npu.npu_fusion_attention(q, k, v, 2, "BNSD", **options)[0]

    def plain(q, k, v, cos, sin):
        q = q * cos + torch.cat([-q[..., 4:], q[..., :4]], -1) * sin
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3)

    assert_same_gradients(fused, plain, [(1, 2, 5, 8)] * 3 + [(1, 1, 5, 8)] * 2)


def assert_same_gradients(fused, plain, shapes):
    results = []
    for fn, device in ((fused, "npu"), (plain, "cpu")):
        args = [torch.from_numpy(normal(i, *shape)).to(device) for i, shape in enumerate(shapes)]
        y = fn(*(x.requires_grad_() for x in args))
        y.backward(torch.from_numpy(normal(9, *y.shape)).to(device))
        results.append([y.detach().cpu(), *(x.grad.cpu() for x in args)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


TRIANGLE = ~np.tri(2048, dtype=bool)
Q, K, V = (normal(i, 2, *shape, 16, dtype=BF16) for i, shape in enumerate([(4, 5), (2, 9), (2, 9)]))
LAYOUTS = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.swapaxes(1, 2),
    "BSH": lambda x: x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1),
    "SBH": lambda x: x.transpose(2, 0, 1, 3).reshape(x.shape[2], len(x), -1),
}
HIDDEN = np.random.default_rng(0).random((5, 9)) < 0.4
# The vendor's options, and which keys each query then sees.
MASKS = {
    "none": ({"sparse_mode": 3}, True),
    "full": ({"atten_mask": HIDDEN.astype(np.uint8), "sparse_mode": 1}, ~HIDDEN),
    "top left": ({"atten_mask": TRIANGLE, "sparse_mode": 2}, np.tri(5, 9, dtype=bool)),
    "bottom right": ({"atten_mask": TRIANGLE, "sparse_mode": 3}, serving.band(5, 9, after=0)),
    "band": (
        {"atten_mask": TRIANGLE, "sparse_mode": 4, "pre_tockens": 2, "next_tockens": 1},
        serving.band(5, 9, 2, 1),
    ),
}


def attend(visible, cut=None, scale=1.0, q=Q):
    results = [serving.attention(*qkv, visible, A2, cut, scale) for qkv in zip(q, K, V)]
    return [np.stack(parts) for parts in zip(*results)]


@pytest.mark.parametrize(("layout", "mask"), list(zip([*LAYOUTS, "BSND"], MASKS)))
def test_fusion_attention(torch_npu, layout, mask):
    (options, visible), lay_out = MASKS[mask], LAYOUTS[layout]
    result = call(torch_npu.npu_fusion_attention, *map(lay_out, (Q, K, V)), 4, layout, **options)
    out, top, total = attend(visible)
    assert len(result) == 7
    assert_same_bits(result[:3], (lay_out(out), top.repeat(8, -1), total.repeat(8, -1)))


def test_a_row_that_sees_no_key_is_the_mean_of_v_unless_corrected(torch_npu):
    hidden = HIDDEN | (np.arange(5) == 2)[:, None]
    corrected, _, _ = attend(~hidden)
    uncorrected = corrected.copy()
    uncorrected[:, :, 2] = attend(True, q=np.zeros_like(Q))[0][:, :, 2]
    for inner_precise, out in ((0, uncorrected), (2, corrected)):
        options = {"atten_mask": hidden, "inner_precise": inner_precise}
        assert_same_bits(
            call(torch_npu.npu_fusion_attention, Q, K, V, 4, "BNSD", **options)[0], out
        )


def tnd(sequences):
    return np.concatenate(sequences, 1).swapaxes(0, 1)


QS, KS, VS = [Q[0, :, :2], Q[1]], [K[0], K[1, :, :6]], [V[0], V[1, :, :6]]


def test_fusion_attention_takes_running_totals(torch_npu):
    options = {"atten_mask": TRIANGLE, "sparse_mode": 3, "scale": 0.25}
    options |= {"actual_seq_qlen": [2, 7], "actual_seq_kvlen": [9, 15]}
    out, *_ = call(torch_npu.npu_fusion_attention, tnd(QS), tnd(KS), tnd(VS), 4, "TND", **options)
    assert_same_bits(out, tnd(serving.sequences(QS, KS, VS, A2, "training", (None, 0))))


HEADS = {"num_heads": 4, "num_key_value_heads": 2}


@pytest.mark.parametrize(("layout", "mask"), [("BSH", "band"), slow("BNSD", "full")])
def test_inference_attention(torch_npu, layout, mask):
    (options, visible), lay_out = MASKS[mask], LAYOUTS[layout]
    options = {name.replace("tockens", "tokens"): value for name, value in options.items()}
    options |= HEADS | {"input_layout": layout, "softmax_lse_flag": True}
    result = call(torch_npu.npu_fused_infer_attention_score, *map(lay_out, (Q, K, V)), **options)
    out, top, total = attend(visible, (9, 1024))
    assert_same_bits(result, (lay_out(out), serving.add(top, reference.rounded(np.log, total))))


def test_decoding_ignores_the_sparse_mode(torch_npu):
    options = HEADS | {"input_layout": "BNSD", "actual_seq_lengths_kv": [9, 6], "sparse_mode": 2}
    out, lse = call(torch_npu.npu_fused_infer_attention_score, Q[:, :, :1], K, V, **options)
    assert_same_bits(out, np.stack(serving.sequences(Q[:, :, :1], KS, VS, A2, scale=1.0)))
    assert lse.ravel().tolist() == [0]


@pytest.mark.parametrize("cache", ["none", slow("BNSD"), "BSH"])
def test_inference_attention_as_vllm_calls_it(torch_npu, cache):
    shared = {"atten_mask": TRIANGLE, "sparse_mode": 3, "input_layout": "TND"}
    k, v, key_lengths = tnd(KS), tnd(VS), [9, 15]
    if cache != "none":
        table, key_lengths = np.int32([[2], [0]]), [9, 6]
        k, v = (LAYOUTS[cache](serving.paged(x, table, 16)) for x in (KS, VS))
        shared |= {"block_table": table, "block_size": 16}
    out = tnd(serving.sequences(QS, KS, VS, A2, window=(None, 0)))

    first = {"actual_seq_lengths": [2, 7], "actual_seq_lengths_kv": key_lengths, "scale": 0.25}
    result = call(
        torch_npu.npu_fused_infer_attention_score, tnd(QS), k, v, **shared | first | HEADS
    )
    assert_same_bits(result[0], out)

    second = {"actual_seq_qlen": [2, 7], "actual_seq_kvlen": key_lengths, "softmax_scale": 0.25}
    second |= {"num_query_heads": 4, "num_key_value_heads": 2, "return_softmax_lse": True}
    result = call(torch_npu.npu_fused_infer_attention_score_v2, tnd(QS), k, v, **shared | second)
    assert_same_bits(result[0], out)
    assert result[1].shape == (7, 4, 1)


def test_the_printed_quantisations(torch_npu):
    for given, shown in printed("npu_dynamic_quant"):
        y, scale = call(torch_npu.npu_dynamic_quant, given.pop("x"), **given)
        assert_same_bits(y, shown["y"])
        np.testing.assert_allclose(scale, shown["scale"], rtol=0, atol=5e-5)
    for given, shown in printed("npu_quantize"):
        y = call(torch_npu.npu_quantize, *given.values(), None, torch.qint8, -1, False)
        assert_same_bits(y, shown["y"])
    ((given, shown),) = printed("npu_group_quant")
    assert_same_bits(call(torch_npu.npu_group_quant, **given, dst_dtype=torch.int8), shown["y"])
    ((given, shown),) = printed("npu_anti_quant")
    assert_same_bits(call(torch_npu.npu_anti_quant, **given, dst_dtype=torch.float16), shown["y"])
    ((given, shown),) = printed("npu_trans_quant_param")
    assert_same_bits(call(torch_npu.npu_trans_quant_param, **given, round_mode=1), shown["packed"])


def test_the_printed_gelu_and_layer_norm(torch_npu):
    ((given, shown),) = printed("fast_gelu")
    np.testing.assert_allclose(call(torch_npu.fast_gelu, given["x"]), shown["y"], 0, 2e-4)
    ((given, shown),) = printed("npu_layer_norm_eval")
    y = call(
        torch_npu.npu_layer_norm_eval, given["x"], [4], np.ones(4, F32), np.zeros(4, F32), 1e-5
    )
    np.testing.assert_allclose(y, shown["y"], 0, 1e-3)


def test_the_extra_types_are_integers(torch_npu):
    names = ["hifloat8", "float8_e5m2", E4M3, "float8_e8m0fnu", "float4_e2m1fn_x2"]
    numbers = [getattr(torch_npu, name) for name in [*names, "float4_e1m2fn_x2"]]
    assert numbers == [290, 291, 292, 293, 296, 297]


def test_trans_quant_param_truncates_unless_asked(torch_npu):
    scale = np.float32([1 + 2**-11, 1 + 3 * 2**-11, -(1 + 7 * 2**-13)])
    rounded = np.float32([1, 1 + 2**-9, -(1 + 2**-10)])
    for mode, kept in enumerate([t19(scale), rounded]):
        words = call(torch_npu.npu_trans_quant_param, scale, np.float32([-999]), round_mode=mode)
        assert_same_bits(words, kept.view(np.uint32).astype(np.int64) | 256 << 37 | 1 << 46)


def test_quantize(torch_npu):
    x, scale, zero = spiced(0, (3, 8, 16), F16), 9 * scales(1, 8), integers(2, 8, format="int4")
    for dtype, format in ((torch.qint8, "int8"), (torch.quint8, "uint8"), (torch.int32, "int32")):
        assert_same_bits(
            call(torch_npu.npu_quantize, x, scale, zero.astype(np.int32), dtype),
            quantized.quantize(x, scale[:, None], zero[:, None], format=format),
        )
    scale = normal(1, 16, dtype=F16)
    codes = quantized.quantize(x, scale, scale, format="int4", multiply=True)
    for dtype in (torch.quint4x2, torch.int32):
        result = call(torch_npu.npu_quantize, x, scale, scale, dtype, div_mode=False)
        assert_same_bits(result, pack(codes, 8, np.int32))
    assert_same_bits(
        call(torch_npu.npu_quantize, x, scale[:8], None, torch.int8, -2, False),
        quantized.quantize(x, scale[:8, None], multiply=True),
    )


def test_dynamic_quant_packs_int4(torch_npu):
    codes, scale = quantized.dynamic_quantize(TOKENS, A2, "int4")
    result = call(torch_npu.npu_dynamic_quant, TOKENS, dst_type=torch.quint4x2)
    assert_same_bits(result, (pack(codes, 8, np.int32), scale))


def test_dynamic_block_quant(torch_npu):
    x = normal(0, 3, 200, dtype=F16)
    assert_same_bits(
        call(torch_npu.npu_dynamic_block_quant, x), quantized.block_quantize(x, (1, 128))
    )


def test_the_950_quantises_to_float8(on_950):
    for dst_type, format in ((torch.float8_e4m3fn, E4M3), (on_950.hifloat8, "hifloat8")):
        result = call(on_950.npu_dynamic_quant, TOKENS, dst_type=dst_type)
        assert_same_bits(result, quantized.dynamic_quantize(TOKENS, A5, format))
    result = call(on_950.npu_dynamic_block_quant, TOKENS, dst_type=291, row_block_size=128)
    assert_same_bits(result, quantized.block_quantize(TOKENS, (128, 128), "float8_e5m2"))


def paired(scale, axis):
    """MX scales of a matrix as the vendor stores them: in pairs, whose axis is last."""
    scale = np.moveaxis(scale, axis, -1)
    scale = np.pad(scale, [(0, 0), (0, scale.shape[1] % 2)]).reshape(len(scale), -1, 2)
    return scale.swapaxes(0, 1) if axis == 0 else scale


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {}),
        ({"dst_type": 297, "round_mode": "round"}, {"format": "float4_e1m2", "rounding": "away"}),
        (
            {"dst_type": 292, "scale_alg": 1, "axis": 0},
            {"format": E4M3, "scale_rule": "ceil", "axis": 0},
        ),
    ],
)
def test_dynamic_mx_quant(on_950, theirs, ours):
    x = spiced(0, (70, 96), BF16)
    codes, scale = quantized.mx_quantize(x, **ours)
    codes = pack(codes, 2, np.uint8) if codes.dtype == np.uint8 else codes
    result = call(on_950.npu_dynamic_mx_quant, x, **theirs)
    assert_same_bits(result, (codes, paired(scale, ours.get("axis", -1))))


A, B, SCALE, TOKEN_SCALE = integers(0, 20, 64), integers(1, 64, 32), scales(2, 32), scales(3, 20)


def test_quant_matmul_gives_int8_by_default(torch_npu):
    scale, offset = SCALE / 8, 30 * normal(4, 32)
    y = quantized.integer_matmul(A, B, A2, scale, offset=offset, out_dtype=np.int8)
    assert_same_bits(call(torch_npu.npu_quant_matmul, A, B, scale, offset=offset), y)
    words = torch_npu.npu_trans_quant_param(npu(scale), npu(offset))
    assert_same_bits(call(torch_npu.npu_quant_matmul, A, B, words), y)


@cases(
    ("dtype", "token_scale"),
    [(F16, None), (BF16, None), (BF16, TOKEN_SCALE), (np.dtype("i4"), None)],
)
def test_quant_matmul(torch_npu, dtype, token_scale):
    bias = integers(4, 32).astype(np.int32)
    options = {"pertoken_scale": token_scale, "output_dtype": getattr(torch, dtype.name)}
    assert_same_bits(
        call(torch_npu.npu_quant_matmul, A, B, SCALE, bias=bias, **options),
        quantized.integer_matmul(
            A, B, A2, SCALE, token_scale=token_scale, bias=bias, out_dtype=dtype
        ),
    )


def test_quant_matmul_unpacks_int4(torch_npu):
    a, b = A >> 4, B >> 4
    options = {"pertoken_scale": TOKEN_SCALE, "output_dtype": torch.float16}
    assert_same_bits(
        call(torch_npu.npu_quant_matmul, pack(a, 8, "i4"), pack(b, 8, "i4"), SCALE, **options),
        quantized.integer_matmul(
            a, b, A2, SCALE, token_scale=TOKEN_SCALE, out_dtype=F16, format="int4"
        ),
    )


def test_quant_matmul_in_hifloat8(on_950):
    a, b = float_codes(0, 20, 64, format="hifloat8"), float_codes(1, 64, 32, format="hifloat8")
    options = {"x1_dtype": 290, "x2_dtype": 290, "output_dtype": torch.float32}
    assert_same_bits(
        call(on_950.npu_quant_matmul, a, b, SCALE, **options),
        quantized.float8_matmul(a, b, A5, SCALE, out_dtype=F32, format="hifloat8"),
    )


def test_quant_matmul_with_block_scales(on_950):
    a, b = float_codes(0, 5, 256, format=E4M3), float_codes(1, 256, 256, format=E4M3)
    scale, token_scale = scales(2, 2, 2), scales(3, 5, 2)
    options = {"group_sizes": [1, 128, 128], "output_dtype": torch.float32}
    assert_same_bits(
        call(on_950.npu_quant_matmul, a, b, scale, pertoken_scale=token_scale, **options),
        quantized.block_matmul(a, b, scale, token_scale, out_dtype=F32),
    )


@pytest.mark.parametrize("format", [E4M3, E2M1])
def test_quant_matmul_with_mx_scales(on_950, format):
    a, b = float_codes(0, 5, 128, format=format), float_codes(1, 128, 6, format=format)
    scale, token_scale = exponents(2, 4, 6), exponents(3, 5, 4)
    y = quantized.mx_matmul(a, b, A5, scale, token_scale, out_dtype=F32, format=format)
    options = {"group_sizes": [1, 1, 32], "scale_dtype": 293, "pertoken_scale_dtype": 293}
    options |= {"pertoken_scale": paired(token_scale, 1), "output_dtype": torch.float32}
    if format == E2M1:
        a, b = pack(a, 2, np.uint8), pack(b, 2, np.uint8)
        options |= {"x1_dtype": 296, "x2_dtype": 296}
    assert_same_bits(call(on_950.npu_quant_matmul, a, b, paired(scale, 0), **options), y)


def test_weight_quant_batchmatmul(torch_npu):
    x, bias = normal(0, 20, 64, dtype=BF16), normal(1, 32)
    scale, offset = SCALE[None].astype(BF16), normal(2, 1, 32, dtype=BF16)
    assert_same_bits(
        call(torch_npu.npu_weight_quant_batchmatmul, x, B, scale, offset, bias=bias),
        quantized.weight_matmul(x, B, A2, scale, offset, bias=bias),
    )


def test_weight_quant_batchmatmul_with_packed_int4(torch_npu):
    x, q, scale = normal(0, 20, 64, dtype=F16), B >> 4, scales(1, 2, 32, dtype=F16)
    words = call(torch_npu.npu_convert_weight_to_int4pack, q.astype(np.int32))
    assert_same_bits(words, pack(q, 8, np.int32))
    assert_same_bits(
        call(torch_npu.npu_weight_quant_batchmatmul, x, words, scale, antiquant_group_size=32),
        quantized.weight_matmul(x, q, A2, scale, format="int4", group_size=32),
    )


def test_pytorchs_own_narrow_matmuls(on_950):
    assert_same_bits(call(torch._int_mm, A, B), quantized.exact_product(A, B))
    a, b = float_codes(0, 20, 64, format=E4M3), float_codes(1, 64, 32, format=E4M3)
    by_columns = npu(b.T).T
    assert_same_bits(
        call(
            torch._scaled_mm,
            a,
            by_columns,
            TOKEN_SCALE[:, None],
            SCALE[None],
            out_dtype=torch.bfloat16,
        ),
        quantized.float8_matmul(a, b, A5, SCALE, token_scale=TOKEN_SCALE, out_dtype=BF16),
    )


def test_the_910b_has_no_float8(torch_npu):
    with pytest.raises(jnpu.DtypeError, match="float8"):
        call(torch_npu.npu_dynamic_quant, TOKENS, dst_type=torch_npu.hifloat8)
    with pytest.raises(jnpu.DtypeError, match="mxfp4"):
        call(torch_npu.npu_dynamic_mx_quant, TOKENS)


SOME = np.ones(1, F32)
GROUPS = {"group_list": np.int64([6]), "group_type": 0, "split_item": 2}
# For each function: arguments that it accepts, and those that it must refuse by name.
REFUSED = {
    "npu_rotary_mul": ((Q, Q, Q), {}, {"rotate": SOME}),
    "npu_cross_entropy_loss": (
        (TOKENS, np.zeros(6, np.int64)),
        {},
        {"lse_square_scale_for_zloss": 0.1, "return_zloss": True},
    ),
    "npu_moe_gating_top_k": ((TOKENS, 2), {}, {"renorm": 1, "input_ids": SOME, "tid2eid": SOME}),
    "npu_moe_token_permute": ((TOKENS, EXPERTS), {}, {"padded_mode": True}),
    "npu_moe_init_routing_v2": (
        (TOKENS, EXPERTS),
        {"expert_num": 5},
        {"quant_mode": 0, "drop_pad_mode": 1, "offset": SOME, "x_dtype": 290},
    ),
    "npu_moe_finalize_routing": (
        (ROWS, None, None, None, None, PLACES.ravel(), None),
        {},
        {"drop_pad_mode": 1, "k": 2},
    ),
    "npu_grouped_matmul": (
        ([TOKENS], [TOKENS.T[None]]),
        GROUPS,
        {"group_type": None, "offset": [SOME], "antiquant_scale": [SOME], "act_type": 1},
    ),
    "npu_fusion_attention": (
        (Q, K, V, 4, "BNSD"),
        {"atten_mask": TRIANGLE, "sparse_mode": 3},
        dict.fromkeys(["pse", "padding_mask", "sink", "dropout_mask"], SOME)
        | {"prefix": [1, 1], "softmax_layout": "TND", "seed": 1, "offset": 1}
        | {"keep_prob": 0.9, "sparse_mode": 5},
    ),
    "npu_fused_infer_attention_score": (
        (Q, K, V),
        HEADS | {"input_layout": "BNSD"},
        dict.fromkeys(["pse_shift", "antiquant_scale", "kv_padding_size", "query_rope"], SOME)
        | {"key_shared_prefix": SOME, "input_layout": "BNSD_BSND", "inner_precise": 1},
    ),
    "npu_dynamic_quant": (
        (TOKENS,),
        {},
        {"group_index": np.int32([6]), "quant_mode": "pertensor", "dst_type_max": 15.0},
    ),
    "npu_dynamic_block_quant": ((TOKENS,), {}, {"min_scale": 0.1, "dst_type_max": 15.0}),
    "npu_dynamic_mx_quant": (
        (TOKENS,),
        {},
        {"block_size": 64, "scale_alg": 2, "dst_type_max": 6.0, "max_low_bound": 1.0},
    ),
    "npu_quant_matmul": ((A, B, SCALE), {}, {"y_scale": SOME}),
    "npu_weight_quant_batchmatmul": (
        (TOKENS, B[:32], SCALE.astype(BF16)),
        {},
        {"quant_scale": SOME, "quant_offset": SOME, "inner_precise": 1, "weight_dtype": 290},
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refused_argument_is_named(on_950, name):
    args, accepted, refused = REFUSED[name]
    for argument, value in refused.items():
        with pytest.raises(jnpu.Error, match=rf"\b{argument}\b"):
            call(getattr(on_950, name), *args, **accepted | {argument: value})
