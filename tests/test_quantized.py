"""Narrow formats, the ops that quantise to them, and the matmuls that read them."""

import jax
import numpy as np
import pytest
import reference_quantized as expected
from helpers import BF16, F16, F32, assert_same_bits, changed, normal, slow, spiced
from reference_quantized import VECTORS, exponents, float_codes, integers, printed, scales
from reference_serving import A2, A5, P310, cases, mul

import jnpu
from jnpu import ops

E4M3, E5M2, E2M1, E1M2 = "float8_e4m3fn", "float8_e5m2", "float4_e2m1", "float4_e1m2"
ONE = np.ones(1, F32)
EDGES = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 3e38, -3e38, 1e-30, -1e-30])


def cast(x, format, device=A5, **options):
    return ops.quantize(x, ONE, format=format, device=device, **options)


@pytest.mark.parametrize("format", ["hifloat8", E2M1, E1M2])
def test_every_code_decodes_as_published(format):
    values = np.float32([float(value) for value in VECTORS[format]["decode"]])
    codes = np.arange(len(values), dtype=np.uint8)
    assert_same_bits(expected.decode(codes, format), values)
    assert_same_bits(ops.dequantize(codes, ONE, format=format, out_dtype=F32, device=A5), values)


@pytest.mark.parametrize(
    ("table", "rounding"), [("encode_ties_away", None), ("encode_hybrid", "hybrid")]
)
def test_hifloat8_rounds_as_published(table, rounding):
    words, codes = np.uint32(VECTORS["hifloat8"][table]["cases"]).T.copy()
    x, codes = words.view(F32), codes.astype(np.uint8)
    assert_same_bits(expected.encode(x, "hifloat8", rounding, saturate=False), codes)
    assert_same_bits(cast(x, "hifloat8", rounding=rounding, saturate=False), codes)


@pytest.mark.parametrize("format", [E2M1, E1M2])
def test_float4_rounds_as_published(format):
    values, codes = zip(*VECTORS[format]["encode_ties_even"]["cases"])
    x, codes = np.float32([float(value) for value in values]), np.uint8(codes)
    assert_same_bits(expected.encode(x, format), codes)
    assert_same_bits(cast(x, format), codes)


def ties_and_neighbours():
    """Every value of nine significant bits from 2**-25 to 2**17, and the float32 on each side."""
    centres = np.arange(102 << 23, 144 << 23, 1 << 15, dtype=np.uint32)
    sizes = np.concatenate([centres - 1, centres, centres + 1]).view(F32)
    return np.concatenate([sizes, -sizes, EDGES])


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("int8", {}),
        ("int8", {"rounding": "away"}),
        ("int8", {"rounding": "floor"}),
        ("int4", {}),
        ("uint8", {}),
        ("int32", {}),
        (E4M3, {}),
        (E4M3, {"saturate": False}),
        (E5M2, {}),
        (E5M2, {"saturate": False}),
        ("hifloat8", {}),
        ("hifloat8", {"rounding": "hybrid"}),
        (E2M1, {"rounding": "even"}),
        (E2M1, {"rounding": "away"}),
        (E2M1, {"rounding": "floor"}),
        (E1M2, {"rounding": "away"}),
        slow(E1M2, {"rounding": "floor"}),
    ],
    ids=str,
)
def test_each_cast_equals_the_reference(format, options):
    x = ties_and_neighbours()
    assert_same_bits(cast(x, format, **options), expected.encode(x, format, **options))


@cases(
    ("device", "dtype", "format", "multiply"),
    [
        (A2, F32, "int8", False),
        (A2, BF16, "int4", True),
        (P310, F16, "int8", True),
        slow(A5, F32, "int32", False),
        (A5, BF16, E4M3, False),
    ],
)
def test_quantize_equals_the_reference(device, dtype, format, multiply):
    scale = (1 / scales(1, 300) if multiply else scales(1, 300)).astype(dtype)
    zero_point = np.round(4 * normal(2, 300)).astype(dtype) / dtype.type(2)
    # On or next to a tie, where a divide and a product with the reciprocal part ways.
    halves = np.arange(-280, 280, 7, dtype=F32)[:, None] / 2
    x = (halves / scale.astype(F32) if multiply else halves * scale.astype(F32)).astype(dtype)
    options = {"format": format, "multiply": multiply}
    assert_same_bits(
        ops.quantize(x, scale, zero_point, device=device, **options),
        expected.quantize(x, scale, zero_point, **options),
    )


@cases(("device", "format", "dtype"), [(A2, "int8", F16), slow(A2, "int4", BF16), (A5, E5M2, BF16)])
def test_dequantize_equals_the_reference(device, format, dtype):
    codes = (integers if "int" in format else float_codes)(0, 30, 40, format=format)
    scale, offset = 40 * spiced(1, 40, F32), normal(2, 40)
    options = {"format": format, "out_dtype": dtype}
    assert_same_bits(
        ops.dequantize(codes, scale, offset, device=device, **options),
        expected.dequantize(codes, scale, offset, **options),
    )


@cases("device", [A2, A5])
def test_the_printed_dynamic_quantisations(device):
    for given, shown in printed("npu_dynamic_quant"):
        y, scale = ops.dynamic_quantize(
            given["x"], smooth=given.get("smooth_scales"), device=device
        )
        assert_same_bits(y, shown["y"])
        np.testing.assert_allclose(scale, shown["scale"], rtol=0, atol=5e-5)


def test_the_printed_static_quantisations():
    for device, (given, shown) in zip((A2, P310), printed("npu_quantize"), strict=True):
        y = ops.quantize(given["input"], given["scales"], multiply=True, device=device)
        assert_same_bits(y, shown["y"])

    ((given, shown),) = printed("npu_group_quant")
    scale = given["scale"].repeat(np.diff(given["group_index"], prepend=0), 0)
    y = ops.quantize(given["x"], scale, given["offset"], multiply=True, device=A2)
    assert_same_bits(y, shown["y"])

    ((given, shown),) = printed("npu_anti_quant")
    y = ops.dequantize(given["x"], given["scale"], given["offset"], device=A2)
    assert_same_bits(y, shown["y"])


def tokens(rows, terms, dtype):
    x = normal(0, rows, terms, dtype=dtype)
    x[0] = 0
    x[1] = np.resize(np.arange(-254, 255, 3) / 2, terms)  # Ties, as the scale is 1.
    return x


@cases(
    ("device", "dtype", "format", "terms", "smoothed"),
    [
        (A2, BF16, "int8", 16320, False),
        (A2, BF16, "int8", 16328, False),
        (A2, F16, "int4", 300, True),
        slow(A2, BF16, "int8", 10301, True),
        (P310, F16, "int8", 300, False),
        (A5, BF16, "int8", 16328, False),
        (A5, F16, E4M3, 300, True),
        slow(A5, BF16, "hifloat8", 300, False),
        slow(A5, BF16, E5M2, 300, False),
        slow(A2, F16, "int8", 12800, True),
        slow(A2, F16, "int8", 12808, True),
        slow(A2, F16, "int8", 14999, False),
        slow(A2, F16, "int8", 15001, False),
        slow(A2, F16, "int8", 10299, True),
    ],
)
def test_dynamic_quantize_equals_the_reference(device, dtype, format, terms, smoothed):
    x = tokens(24, terms, dtype).reshape(2, 12, terms)
    options = {"format": format, "smooth": normal(1, terms, dtype=dtype) if smoothed else None}
    assert_same_bits(
        ops.dynamic_quantize(x, device=device, **options),
        expected.dynamic_quantize(x, device, **options),
    )


def test_the_chips_quantise_a_token_differently():
    x = tokens(24, 16320, BF16).reshape(2, 12, -1)
    codes, scale = ops.dynamic_quantize(x, device=A2)
    other_codes, other_scale = expected.dynamic_quantize(x, A5)
    assert changed(scale, other_scale) == 0 < changed(codes, other_codes)
    assert changed(scale, expected.dynamic_quantize(x, P310)[1]) > 0


@cases(
    ("device", "format", "block"),
    [(A2, "int8", (1, 128)), (A5, E4M3, (128, 128)), slow(A5, "hifloat8", (1, 128))],
)
def test_block_quantisation_equals_the_reference(device, format, block):
    x = tokens(260, 300, BF16).reshape(2, 130, 300)
    assert_same_bits(
        ops.dynamic_quantize(x, format=format, block=block, device=device),
        expected.block_quantize(x, block, format),
    )


@cases(
    ("dtype", "options"),
    [
        (BF16, {}),
        (BF16, {"rounding": "away", "axis": 0}),
        (F16, {"format": E1M2, "rounding": "floor"}),
        (BF16, {"format": E4M3}),
        (BF16, {"format": E4M3, "scale_rule": "ceil"}),
        slow(F16, {"format": E5M2, "scale_rule": "ceil", "axis": 0}),
    ],
)
def test_mx_quantize_equals_the_reference(dtype, options):
    x = spiced(0, (40, 70), dtype)
    x[0], x[1, :3], x[2, :3] = 0, [448, 57344, 0], [450, -500, 448]
    x[3, :3], x[4] = [448, 1, -1], np.arange(-35, 35) / 4
    x[5] = 2.0**-126 * (1 + abs(normal(1, 70)))  # The scale would be below 2**-127.
    x[6, 0], x[7, 33], x[8, 69] = np.inf, np.nan, jax.numpy.finfo(dtype).max
    axis = options.get("axis", -1)
    x = np.moveaxis(x, -1, axis)
    codes, scale = ops.mx_quantize(x, device=A5, **options)
    expected_codes, expected_scale = expected.mx_quantize(x, **options)
    assert_same_bits(scale, expected_scale)
    specified = expected_scale.repeat(32, axis).take(range(70), axis) != 255
    assert_same_bits(np.asarray(codes)[specified], expected_codes[specified])


def integer_case(device, parts, out_dtype, m=40, k=300, n=48, format="int8"):
    """Operands and options, with the optional `parts` named."""
    a, b = integers(0, m, k, format=format), integers(1, k, n, format=format)
    a[0], a[1], b[:, 0] = 0, a.min(), b.min()
    known = {
        "channel": ("scale", scales(2, n) / 4),
        "bfloat16 channel": ("scale", scales(2, n, dtype=BF16)),
        "huge": ("scale", 400 * scales(2, n)),
        "single": ("scale", scales(2, 1)),
        "token": ("token_scale", 50 * scales(3, m)),
        "int bias": ("bias", 99 * integers(4, n).astype(np.int32)),
        "bias": ("bias", normal(4, n)),
        "offset": ("offset", np.linspace(-300, 300, n, dtype=F32).round() / 2 * 3),
    }
    options = dict(known[part] for part in parts)
    return a, b, {"out_dtype": out_dtype, "format": format, "device": device, **options}


@cases(
    ("device", "parts", "out_dtype"),
    [
        (A2, ["int bias"], np.dtype("int32")),
        (A2, ["channel", "int bias"], F16),
        (A2, ["huge"], F16),  # Saturates.
        (A2, ["channel", "offset"], np.dtype("int8")),
        (A2, ["channel", "bias"], BF16),
        (A2, ["single"], BF16),
        (A5, ["single"], BF16),
        slow(A5, ["single", "bias"], BF16),
        (A2, ["bfloat16 channel", "token", "int bias"], BF16),
        (A5, ["huge", "token", "bias"], F16),  # Overflows.
        (P310, ["channel", "int bias"], F16),
        slow(A5, ["channel"], BF16),
        slow(A5, ["single", "int bias"], BF16),
        slow(A5, ["single", "int bias"], np.dtype("int8")),
        slow(A2, ["single", "token"], F16),
    ],
)
def test_int8_matmul_equals_the_reference(device, parts, out_dtype):
    a, b, options = integer_case(device, parts, out_dtype)
    assert_same_bits(
        ops.quantized_matmul(a, b, **options), expected.integer_matmul(a, b, **options)
    )


def test_int8_sums_are_exact_beyond_float32():
    a, b = integers(0, 2, 3, 5000) | 96, integers(1, 5000, 4) | 96
    a, b = a & 127, b & 127
    total = expected.exact_product(a, b)
    assert_same_bits(ops.quantized_matmul(a, b.T.copy(), transpose_b=True, device=A2), total)
    assert (total.astype(F32).astype(np.int32) != total).any()


@cases(
    ("device", "format", "sizes", "decodes"),
    [
        (A2.at_level(3), "int8", (256, 64, 48), True),
        (A2.at_level(3), "int8", (257, 64, 48), False),
        (A2, "int4", (4, 64, 48), False),
        (A5, "int8", (4, 64, 48), False),
        slow(A2, "int8", (16, 13000, 1500), False),
        slow(A2, "int8", (17, 13000, 1500), True),
    ],
)
def test_the_910bs_decode_kernel_multiplies_the_scales_first(device, format, sizes, decodes):
    m, k, n = sizes
    a, b = integers(0, 1, k, format=format).repeat(m, 0), integers(1, k, n, format=format)
    scale, token_scale = scales(2, n), scales(3, 1).repeat(m)
    # The bias cancels the ordinary product, so that its last float32 bit shows in bfloat16.
    bias = -mul(mul(expected.exact_product(a[0], b), scale), token_scale[0])
    options = {"token_scale": token_scale, "bias": bias, "format": format}
    result = ops.quantized_matmul(a, b, scale, device=device, **options)
    assert_same_bits(result, expected.integer_matmul(a, b, device, scale, **options))
    assert np.asarray(result, F32).any() == decodes


@cases(
    ("device", "parts", "out_dtype"),
    [
        (A2, ["bias"], np.dtype("int32")),
        (A2, ["scale", "token_scale", "bias"], F16),
        slow(A5, ["scale", "token_scale"], BF16),
        slow(A2, ["scale"], BF16),
    ],
)
def test_grouped_int8_matmul_equals_the_reference(device, parts, out_dtype):
    x, w, sizes = integers(0, 600, 40), integers(1, 4, 40, 500), np.int32([200, 0, 150, 247])
    known = {
        "scale": scales(2, 4, 500),
        "token_scale": scales(3, 600),
        "bias": integers(4, 4, 500).astype(np.int32),
    }
    options = {"out_dtype": out_dtype, "device": device} | {part: known[part] for part in parts}
    assert_same_bits(
        ops.grouped_matmul(x, w, sizes, **options),
        expected.grouped_integer_matmul(x, w, sizes, **options),
    )


def test_matmul_takes_mixed_float8_in_steps_of_32():
    a, b = float_codes(0, 9, 300, format=E4M3), float_codes(1, 300, 20, format=E5M2)
    result = ops.matmul(a, b, device=A5)
    assert_same_bits(result, expected.float8_matmul(a, b, A5, out_dtype=F32))
    assert changed(result, expected.cube_chain(a.astype(float), b.astype(float), 16)) > 0


@cases(
    ("format", "channels", "token_scales", "biased", "out_dtype"),
    [
        (E4M3, 20, 0, True, F32),
        (E5M2, 1, 1, False, F32),
        slow(E4M3, 1, 1, True, F32),
        ("hifloat8", 20, 9, True, F32),
        slow(E4M3, 20, 9, False, BF16),
        slow("hifloat8", 1, 0, False, F16),
        slow(E4M3, 20, 1, False, F32),
    ],
)
def test_float8_matmul_equals_the_reference(format, channels, token_scales, biased, out_dtype):
    a, b = float_codes(0, 9, 300, format=format), float_codes(1, 300, 20, format=format)
    options = {
        "scale": scales(2, channels),
        "token_scale": scales(3, token_scales) if token_scales else None,
        "bias": normal(4, 20) if biased else None,
        "out_dtype": out_dtype,
        "format": format,
        "device": A5,
    }
    assert_same_bits(ops.quantized_matmul(a, b, **options), expected.float8_matmul(a, b, **options))


@cases(("format", "row_blocks", "out_dtype"), [(E4M3, 130, F32), slow("hifloat8", 2, BF16)])
def test_block_scaled_matmul_equals_the_reference(format, row_blocks, out_dtype):
    a, b = float_codes(0, 130, 400, format=format), float_codes(1, 400, 140, format=format)
    options = {"token_scale": scales(3, row_blocks, 4), "out_dtype": out_dtype, "format": format}
    assert_same_bits(
        ops.quantized_matmul(a, b, scales(2, 4, 2), device=A5, **options),
        expected.block_matmul(a, b, scales(2, 4, 2), **options),
    )


@cases(
    ("format", "k", "biased", "out_dtype"),
    [
        (E4M3, 320, True, F32),
        (E2M1, 352, False, F32),
        slow(E1M2, 320, True, BF16),
        slow(E5M2, 300, False, F32),
        slow(E2M1, 4672, True, F32),  # Stream-K cuts inside the blocks.
    ],
)
def test_mx_matmul_equals_the_reference(format, k, biased, out_dtype):
    a, b = float_codes(0, 9, k, format=format), float_codes(1, k, 20, format=format)
    scale, token_scale = exponents(2, -(-k // 32), 20), exponents(3, 9, -(-k // 32))
    token_scale[0, 1] = 255
    token_scale[1], scale[:, 1] = 0, 230  # Only the product of these two is within float32.
    options = {
        "scale": scale,
        "token_scale": token_scale,
        "bias": normal(4, 20) if biased else None,
        "out_dtype": out_dtype,
        "format": format,
        "device": A5,
    }
    assert_same_bits(ops.quantized_matmul(a, b, **options), expected.mx_matmul(a, b, **options))


@pytest.mark.parametrize(("token_scales", "splits"), [(1, True), slow(9, False)])
def test_stream_k_cuts_per_tensor_float8_below_level_2(token_scales, splits):
    a, b = float_codes(0, 9, 4700, format=E4M3), float_codes(1, 4700, 20, format=E4M3)
    options = {"scale": scales(2, 1), "token_scale": scales(3, token_scales), "out_dtype": F32}
    results = []
    for device in (A5, A5.at_level(2)):
        results.append(ops.quantized_matmul(a, b, device=device, **options))
        assert_same_bits(results[-1], expected.float8_matmul(a, b, device, **options))
    assert (changed(*results) > 0) == splits


def weight_case(dtype, sizes, scale_shape, format="int8"):
    m, k, n = sizes
    x, q = normal(0, m, k, dtype=dtype), integers(1, k, n, format=format)
    x[0] = 0
    bias = normal(4, n, dtype=F16 if dtype == F16 else F32)
    return x, q, scales(2, *scale_shape, dtype=dtype), normal(3, *scale_shape, dtype=dtype), bias


@cases(
    ("device", "dtype", "sizes", "scale_shape", "options"),
    [
        slow(A2, F16, (64, 96, 512), (512,), {}),  # Expanded, with a true divide.
        (A2, F16, (64, 128, 512), (512,), {}),
        slow(A2, BF16, (5, 128, 32), (1,), {}),
        slow(A2, F16, (5, 130, 32), (32,), {}),
        (A2, BF16, (70, 160, 32), (3, 32), {"format": "int4", "group_size": 64}),
        (A5, BF16, (5, 128, 32), (32,), {}),
        slow(A2, BF16, (5, 128, 32), (32,), {}),
        slow(A2, BF16, (5, 128, 40), (40,), {}),
        slow(A2, F16, (130, 608, 32), (32,), {}),  # K is rotated.
        slow(A5, F16, (5, 128, 32), (4, 32), {"group_size": 32}),
    ],
)
def test_weight_only_matmul_equals_the_reference(device, dtype, sizes, scale_shape, options):
    x, q, scale, offset, bias = weight_case(
        dtype, sizes, scale_shape, options.get("format", "int8")
    )
    assert_same_bits(
        ops.weight_quantized_matmul(x, q, scale, offset, bias=bias, device=device, **options),
        expected.weight_matmul(x, q, device, scale, offset, bias=bias, **options),
    )


@cases(("device", "switches"), [(A2.at_level(3), True), slow(A5.at_level(3), False)])
def test_weight_only_matmul_changes_path_at_65_rows_on_the_910b(device, switches):
    x, q, scale, _, _ = weight_case(BF16, (65, 128, 32), (32,))
    results = []
    for rows in (x[:64], x):
        y = ops.weight_quantized_matmul(rows, q.T.copy(), scale, transpose_b=True, device=device)
        assert_same_bits(y, expected.weight_matmul(rows, q, device, scale, layout="linear"))
        results.append(y[:64])
    assert changed(*results) > 0.1 if switches else changed(*results) == 0


def test_no_rows_give_no_rows():
    x, codes, none = np.zeros((0, 32), BF16), np.zeros((0, 32), np.int8), np.zeros(0, F32)
    w, scale = integers(0, 32, 32), scales(1, 32)
    assert_same_bits(ops.quantize(x, scale, device=A2), codes)
    assert_same_bits(ops.dynamic_quantize(x, device=A2), (codes, none))
    assert [y.shape for y in ops.mx_quantize(x, device=A5)] == [(0, 32), (0, 1)]
    assert_same_bits(ops.quantized_matmul(codes, w, scale, token_scale=none, device=A2), x)
    assert_same_bits(ops.weight_quantized_matmul(x, w, scale.astype(BF16), device=A2), x)


def w8a8(x):
    codes, token_scale = ops.dynamic_quantize(x, device=A2)
    w, scale = integers(0, 64, 32), scales(1, 32)
    return ops.quantized_matmul(codes, w, scale, token_scale=token_scale, device=A2)


def mxfp4(x):
    codes, token_scale = ops.mx_quantize(x, device=A5)
    w, scale = float_codes(0, 64, 32, format=E2M1), exponents(1, 2, 32)
    return ops.quantized_matmul(codes, w, scale, token_scale=token_scale, format=E2M1, device=A5)


def w8a16(x):
    return ops.weight_quantized_matmul(x, integers(0, 64, 32), scales(1, 32, dtype=BF16), device=A2)


@pytest.mark.parametrize("layer", [w8a8, slow(mxfp4), slow(w8a16)])
def test_jit_and_vmap_give_the_same_bits(layer):
    x = normal(0, 2, 5, 64, dtype=BF16)
    mapped = jax.jit(jax.vmap(layer))(x)
    assert_same_bits(mapped[1], layer(x[1]))
    assert changed(mapped[0], mapped[1]) > 0


X, INT8, FP8 = (
    normal(0, 32, 32, dtype=F16),
    integers(0, 32, 32),
    float_codes(0, 32, 32, format=E4M3),
)
BYTES = np.zeros((32, 32), np.uint8)
LACKING = {
    "quantize": lambda d: ops.quantize(X, ONE, format=E4M3, device=d),
    "dequantize": lambda d: ops.dequantize(BYTES, ONE, format="hifloat8", device=d),
    "dynamic": lambda d: ops.dynamic_quantize(X, format="hifloat8", device=d),
    "block": lambda d: ops.dynamic_quantize(X, format=E5M2, block=(1, 128), device=d),
    "mx": lambda d: ops.mx_quantize(X, device=d),
    "matmul": lambda d: ops.matmul(FP8, FP8, device=d),
    "quantized_matmul": lambda d: ops.quantized_matmul(FP8, FP8, ONE, device=d),
}


@cases("device", [A2, P310])
@pytest.mark.parametrize("name", LACKING)
def test_only_the_950_has_float8_and_float4(name, device):
    jax.eval_shape(lambda: LACKING[name](A5))
    with pytest.raises(jnpu.DtypeError, match=r"float8|mxfp4"):
        LACKING[name](device)


def test_the_310ps_cube_has_no_int4():
    w = integers(0, 32, 32, format="int4")
    with pytest.raises(jnpu.DtypeError, match="int4"):
        ops.quantized_matmul(w, w, format="int4", device=P310)


def test_int8_with_block_scales_is_not_modelled():
    with pytest.raises(jnpu.UnmodelledOpError, match="not model"):
        ops.quantized_matmul(INT8, INT8, scales(0, 1, 1), token_scale=scales(1, 32, 1), device=A5)


NOT_ON_ANY_CHIP = {
    "HiFloat8 has no ties to even": lambda: cast(X, "hifloat8", rounding="even"),
    "float8 has only ties to even": lambda: cast(X, E4M3, rounding="away"),
    "only HiFloat8 has hybrid rounding": lambda: cast(X, "int8", rounding="hybrid"),
    "MXFP8 has only ties to even": lambda: ops.mx_quantize(
        X, format=E4M3, rounding="floor", device=A5
    ),
    "the second MX rule is for float8": lambda: ops.mx_quantize(X, scale_rule="ceil", device=A5),
    "float4 needs scales": lambda: ops.quantized_matmul(BYTES, BYTES, format=E2M1, device=A5),
    "bytes need a format": lambda: ops.quantized_matmul(BYTES, BYTES, ONE, device=A5),
    "int8 by float8": lambda: ops.quantized_matmul(INT8, FP8, ONE, device=A5),
    "block scales take no bias": lambda: ops.quantized_matmul(
        FP8, FP8, scales(0, 1, 1), token_scale=scales(1, 32, 1), bias=normal(2, 32), device=A5
    ),
    "a group is a multiple of 32": lambda: ops.weight_quantized_matmul(
        X, INT8, scales(0, 2, 32, dtype=F16), group_size=16, device=A5
    ),
}


@pytest.mark.parametrize("name", NOT_ON_ANY_CHIP)
def test_what_no_chip_does_is_refused(name):
    with pytest.raises(jnpu.Error):
        NOT_ON_ANY_CHIP[name]()
