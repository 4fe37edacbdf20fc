"""The bound of `jnpu.replay`, both ways: it accepts what rounding explains, and names faults."""

import math

import pytest
from msprobe_dumps import write_dump

import jnpu

torch = pytest.importorskip("torch")
F = torch.nn.functional

BF16 = torch.bfloat16
A5 = jnpu.Device("ascend950", 1)
DTYPES = [BF16, *(pytest.param(d, marks=pytest.mark.slow) for d in (torch.float16, torch.float32))]
SDPA = "Functional.scaled_dot_product_attention"


@pytest.fixture
def verdicts(tmp_path):
    torch.manual_seed(0)

    def verdicts(calls, device=A5, **options):
        folder = write_dump(tmp_path / str(len(list(tmp_path.iterdir()))), calls)
        return jnpu.replay(folder, device=device, **options)

    return verdicts


def on_cpu(op, *args, **kwargs):
    prefix, name = op.split(".")
    function = getattr({"Torch": torch, "Tensor": torch.Tensor, "Functional": F}[prefix], name)
    return op, args, kwargs, function(*args, **kwargs)


def scaled(call, factor=1.05):
    op, args, kwargs, results = call
    first, *rest = results if isinstance(results, tuple | list) else [results]
    return op, args, kwargs, [first * factor, *rest]


def assert_tight(verdicts, calls):
    """Each call passes as it is, and is named when its result is off by 5%."""
    found = verdicts([*calls, *map(scaled, calls), *(scaled(call, 0.95) for call in calls)])
    assert [call for call in found[: len(calls)] if call.verdict not in ("equal", "rounding")] == []
    assert [call for call in found[len(calls) :] if call.verdict != "wrong"] == []


def maker(dtype):
    return lambda *shape: torch.randn(shape).to(dtype)


def eager_attention(q, k, v, mask):
    scores = (q @ k.mT) * q.shape[-1] ** -0.5
    return scores.masked_fill(~mask, -math.inf).softmax(-1) @ v


def multi_head(normal, **options):
    x = normal(12, 2, 32)
    projections = normal(96, 32) / 6, normal(96) / 6, None, None, False, 0.0
    out = normal(32, 32) / 6, normal(32) / 6
    op = "Functional.multi_head_attention_forward"
    return on_cpu(op, x, x, x, 32, 4, *projections, *out, **options)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_transformers_calls(verdicts, dtype):
    normal = maker(dtype)
    x, gain, bias = 3 * normal(8, 256), normal(256), normal(256)
    deep, weight = normal(8, 4096), normal(256, 4096) / 64
    q, k, v = (normal(1, 2, 128, 32) for _ in range(3))
    mask = torch.ones(128, 128, dtype=torch.bool).tril()
    centred = x - x.mean(-1, keepdim=True)
    unfused_norm = centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * gain + bias
    exponentials = (x - x.amax(-1, keepdim=True)).exp()
    backwards = (deep.flip(1).float() @ weight.flip(1).float().T).to(dtype) + bias
    calls = [
        on_cpu("Functional.linear", deep, weight, bias),
        ("Functional.linear", (deep, weight, bias), {}, backwards),
        on_cpu("Functional.layer_norm", x + 20, [256], gain, bias),
        ("Functional.layer_norm", (x, [256], gain, bias), {}, unfused_norm),
        on_cpu("Functional.softmax", x, dim=-1),
        ("Tensor.softmax", (x, -1), {}, exponentials / exponentials.sum(-1, keepdim=True)),
        on_cpu("Functional.gelu", x),
        ("Functional.silu", (x,), {}, x * x.sigmoid()),
        on_cpu("Tensor.__add__", x, 0.3),
        on_cpu("Tensor.mean", deep, -1, keepdim=True),
        on_cpu(SDPA, q, k, v, attn_mask=mask),
        (SDPA, (q, k, v), {"attn_mask": mask}, eager_attention(q, k, v, mask)),
        (SDPA, (3 * q, 3 * k, v), {"attn_mask": mask}, eager_attention(3 * q, 3 * k, v, mask)),
    ]
    assert_tight(verdicts, calls)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_other_calls(verdicts, dtype):
    normal = maker(dtype)
    x, y = 3 * normal(8, 256), normal(8, 256)
    positive = x.abs() + 0.1
    labels = torch.randint(256, (8,))
    q, k, v = normal(1, 4, 1, 64), normal(1, 2, 4096, 64), normal(1, 2, 4096, 64)
    padding = torch.arange(12) >= torch.tensor([[12], [7]])
    unary = "exp tanh sigmoid erf log log2 log1p expm1 sin cos square sqrt rsqrt reciprocal"
    calls = [
        *(on_cpu(f"Torch.{name}", positive / 2) for name in unary.split()),
        on_cpu("Functional.softplus", x),
        on_cpu("Torch.add", x, y, alpha=0.3),
        on_cpu("Tensor.__rsub__", x, 1.1),
        on_cpu("Tensor.__truediv__", x, 0.7),
        on_cpu("Tensor.__rtruediv__", positive, 0.7),
        on_cpu("Tensor.__rpow__", y, 10.1),
        on_cpu("Torch.pow", positive, 1.3),
        on_cpu("Torch.addcmul", x, y, y, value=0.3),
        on_cpu("Torch.sum", normal(1000, 1000).abs() / 100),
        on_cpu("Torch.sum", x, 0, dtype=torch.float32),
        on_cpu("Torch.cumsum", x, 1),
        on_cpu("Torch.addmm", normal(8), x, y.T, beta=-0.3, alpha=-2),
        on_cpu("Torch.baddbmm", normal(1, 8, 8), x[None], y.T[None]),
        on_cpu("Torch.matmul", normal(4, 16384), normal(16384, 32)),
        on_cpu("Torch.einsum", "ab,cb->ac", x, y),
        on_cpu("Functional.conv2d", normal(1, 8, 9, 9), normal(4, 8, 3, 3), normal(4), 2),
        on_cpu("Functional.log_softmax", x, dim=-1),
        on_cpu("Functional.cross_entropy", x, labels),
        on_cpu("Functional.cross_entropy", x, labels, reduction="sum"),
        on_cpu("Torch.rms_norm", x, [256], y[0], 1e-6),
        on_cpu("Torch.sort", x),
        on_cpu("Torch.max", x, 1),
        on_cpu(SDPA, q, k, v, enable_gqa=True),
        multi_head(normal, key_padding_mask=padding),
        multi_head(normal, need_weights=False),
    ]
    assert_tight(verdicts, calls)


def test_a_transposed_weight_and_a_missing_mask_are_named(verdicts):
    normal = maker(BF16)
    x, weight = normal(8, 64), normal(64, 64)
    q, k, v = (normal(1, 2, 128, 32) for _ in range(3))
    mask = torch.ones(128, 128, dtype=torch.bool)
    mask[:, -1] = False  # One token of padding.
    calls = [
        ("Functional.linear", (x, weight), {}, x @ weight),
        on_cpu("Functional.linear", x @ weight, weight),
        (SDPA, (q, k, v), {"attn_mask": mask}, F.scaled_dot_product_attention(q, k, v)),
        on_cpu(SDPA, q, k, v, attn_mask=mask),
        ("Functional.linear", (x, weight), {}, (x @ weight.T)[:4]),
    ]
    found = verdicts(calls)
    assert [call.verdict == "wrong" for call in found] == [True, False, True, False, True]
    assert not found.ok


def test_cancellation_is_rounding(verdicts):
    x = torch.tensor([1e8, 1.0, -1e8, 1.0])
    found = verdicts([("Torch.sum", (x,), {}, torch.tensor(y)) for y in (0.0, 1.0, 2.0, 1e3)])
    assert [call.verdict == "wrong" for call in found] == [False, False, False, True]
    assert any("shows little" in call.reason for call in found)


def test_nan_and_inf(verdicts):
    def added(x, y, result):
        x, y, result = (torch.tensor([1, each], dtype=torch.float16) for each in (x, y, result))
        return "Torch.add", (x, y * torch.tensor([0, 1])), {}, result

    inf, nan = math.inf, math.nan
    cases = [
        (added(nan, 1, -nan), False),
        (added(inf, 1, inf), False),
        (added(65504, 16, 65504), False),  # On the tie between the largest value and inf.
        (added(65504, 65504, 65504), True),  # Saturated.
        (added(inf, 1, -inf), True),
        (added(inf, 1, nan), True),
        (added(1, 1, nan), True),
        (added(1, 1, inf), True),
        (added(nan, 1, 0), True),
        (("Torch.sum", (torch.tensor([inf, 1, 1, 1]),), {}, torch.tensor(3.0)), True),
    ]
    found = verdicts([call for call, _ in cases])
    assert found.counts["skipped"] == 0
    assert [call.verdict == "wrong" for call in found] == [is_wrong for _, is_wrong in cases]


def test_a_tie_may_go_either_way(verdicts):
    x = torch.tensor([[5.0, 1.0, 5.0]])
    indices = [0, 2], [2, 0], [0, 1], [2, 2], [0, 9]
    found = verdicts([("Torch.topk", (x, 2), {}, [x[:, ::2], torch.tensor([i])]) for i in indices])
    assert [call.verdict == "wrong" for call in found] == [False, False, True, True, True]


def test_the_chip_and_its_options_count(verdicts):
    calls = [on_cpu("Functional.gelu", torch.linspace(-4, 4, 64))]
    older = jnpu.Device("ascend910b", 1)  # Its GELU is the tanh form.
    assert verdicts(calls).ok
    assert verdicts(calls, older)[0].verdict == "wrong"
    assert verdicts(calls, older, compatible=True).ok


def test_autocast_is_seen_in_the_dtypes(verdicts):
    with torch.autocast("cpu", BF16):
        call = on_cpu("Functional.linear", torch.randn(8, 64), torch.randn(64, 64))
    assert_tight(verdicts, [call])


def test_what_is_skipped_says_why(verdicts):
    x = torch.ones(4)
    reasons = [
        ("in place", "Tensor.add_", (x, x), {}),
        ("in place", "Tensor.__iadd__", (x, x), {}),
        ("in place", "Torch.add", (x, x), {"out": x}),
        ("in place", "Functional.relu", (x, True), {}),
        ("random", "Functional.dropout", (x, 0.5, True), {}),
        ("random", "Torch.randn_like", (x,), {}),
        ("not in the table", "Torch.save", (x, "written"), {}),
        ("not in the table", "Torch.os.system", ("true",), {}),
        ("refuses the dumped arguments", "Torch.mm", (x, x), {}),
    ]
    found = verdicts([(*call, x) for _, *call in reasons])
    for call, (reason, *_) in zip(found, reasons, strict=True):
        assert call.verdict == "skipped"
        assert reason in call.reason
    assert not found.ok


def test_torch_npus_functions_against_their_formulas(verdicts):
    normal = maker(BF16)
    x, gain = normal(8, 256), normal(256)
    scale = (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    q, k, v = (normal(1, 2, 64, 32) for _ in range(3))
    hidden = torch.ones(64, 64, dtype=torch.bool).triu(1)
    options = {"atten_mask": hidden, "scale": 32**-0.5}
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    cos, sin = normal(1, 1, 64, 32), normal(1, 1, 64, 32)
    turned = torch.cat([-q[..., 16:], q[..., :16]], -1)
    calls = [
        ("NPU.npu_rms_norm", (x, gain), {}, [(x * scale).to(BF16) * gain, scale]),
        ("NPU.npu_swiglu", (x,), {}, F.silu(x[:, :128]) * x[:, 128:]),
        ("NPU.npu_rotary_mul", (q, cos, sin), {}, q * cos + turned * sin),
        ("NPU.npu_fusion_attention", (q, k, v, 2, "BNSD"), options, [attended, scale, 0]),
    ]
    assert_tight(verdicts, calls)


@pytest.mark.slow
def test_torch_npus_functions_from_another_chip(verdicts, card):
    card("ascend910b", level=1)
    import torch_npu

    def on_card(name, *args, **kwargs):
        moved = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda x: x.to("npu"), (args, kwargs)
        )
        results = getattr(torch_npu, name)(*moved[0], **moved[1])
        results = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.cpu(), results)
        return f"NPU.{name}", args, kwargs, results

    normal = maker(BF16)
    x, y, gain = normal(8, 256), normal(8, 256), normal(256)
    codes = torch.randint(-127, 128, (256, 64), dtype=torch.int8)
    q, k, v = normal(1, 2, 1, 64), normal(1, 2, 512, 64), normal(1, 2, 512, 64)
    groups = {"group_list": torch.tensor([3, 8]), "split_item": 2, "group_type": 0}
    heads = {"num_heads": 2, "input_layout": "BNSD", "scale": 0.125}
    calls = [
        on_card("npu_add_rms_norm", x, y, gain),
        on_card("npu_gemma_rms_norm", x, gain),
        on_card("npu_layer_norm_eval", x, [256], gain, gain),
        on_card("fast_gelu", x),
        on_card("npu_cross_entropy_loss", x, torch.arange(8)),
        on_card("npu_fused_infer_attention_score", q, k, v, **heads),
        on_card("npu_moe_gating_top_k_softmax", x, None, 2),
        on_card("npu_moe_gating_top_k", x, 2, bias=gain, norm_type=1),
        on_card("npu_moe_token_unpermute", x, torch.randperm(8).int(), normal(4, 2)),
        on_card("npu_grouped_matmul", [x], [normal(2, 256, 32)], **groups),
        on_card("npu_quant_matmul", codes.T.contiguous(), codes, torch.rand(64), output_dtype=BF16),
        on_card("npu_weight_quant_batchmatmul", x, codes, normal(64)),
    ]
    assert_tight(verdicts, calls)
    op, args, kwargs, (rounded, scales) = on_card("npu_dynamic_quant", x)
    faulty = [(rounded * 0.95).round().to(torch.int8), scales], [rounded, scales * 1.05]
    found = verdicts([(op, args, kwargs, each) for each in ([rounded, scales], *faulty)])
    assert [call.verdict == "wrong" for call in found] == [False, True, True]
