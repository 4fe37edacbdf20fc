"""Plain NumPy statements of the narrow formats and of the ops that make and multiply them.

They are written from the vendor's formulas alone, and read no plan.
"""

import json
import math
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import orders
import reference
from helpers import BF16, F16, F32
from reference import F64, quiet
from reference_serving import (
    LANES_OF_FOLDS,
    add,
    div,
    groups_of,
    is_950,
    mul,
    row_sum,
    sub,
    ties_away,
    wide,
)

VECTORS = json.loads((Path(__file__).parent / "data" / "low_precision.json").read_text())
FLOAT8 = {name: np.dtype(getattr(jnp, name)) for name in ("float8_e4m3fn", "float8_e5m2")}
FLOAT4 = {
    "float4_e2m1": np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6]),
    "float4_e1m2": np.arange(8) / 4,
}
INTEGERS = {
    "int4": (-8, 7, np.int8),
    "int8": (-128, 127, np.int8),
    "uint8": (0, 255, np.uint8),
    "int32": (-(2**31), 2**31 - 1, np.int32),
}
LARGEST = {
    "int4": 7,
    "int8": 127,
    "float8_e4m3fn": 448,
    "float8_e5m2": 57344,
    "hifloat8": 32768,
    "float4_e2m1": 6,
    "float4_e1m2": 1.75,
}


def printed(op):
    """For each printed example of `op`, its inputs and its outputs as arrays."""

    def arrays(fields):
        return {name: np.array(x["values"], jnp.dtype(x["dtype"])) for name, x in fields.items()}

    examples = (example for example in VECTORS["printed_examples"] if example["op"] == op)
    return [(arrays(example["inputs"]), arrays(example["outputs"])) for example in examples]


def _hifloat8_magnitude(code):
    if code < 8:
        return 2.0 ** (code - 23) if code else 0.0
    if code == 0x6F:
        return math.inf
    digits = f"{code:07b}"
    widths = {"11": 4, "10": 3, "01": 2, "001": 1, "0001": 0}
    (prefix,) = (prefix for prefix in widths if digits.startswith(prefix))
    end = len(prefix) + widths[prefix]
    field, mantissa = digits[len(prefix) : end], digits[end:]
    exponent = int("1" + field[1:], 2) if field else 0
    if field.startswith("1"):
        exponent = -exponent
    return 2.0**exponent * (1 + int(mantissa, 2) / 2 ** len(mantissa))


HIFLOAT8 = np.array([_hifloat8_magnitude(code) for code in range(128)])


def decode(codes, format=None):
    """The value of each code, in float32."""
    if format == "hifloat8":
        return np.concatenate([HIFLOAT8, [np.nan], -HIFLOAT8[1:]]).astype(F32)[codes]
    if format in FLOAT4:
        return np.concatenate([FLOAT4[format], -FLOAT4[format]]).astype(F32)[codes]
    return codes.astype(F32)


@quiet
def _to_hifloat8(x, rounding, saturate):
    size = np.nan_to_num(abs(x.astype(F64)), nan=0, posinf=2.0**20)
    exponent = np.frexp(size)[1] - 1
    width = np.select([abs(exponent) <= 3, abs(exponent) <= 7, exponent >= -15], [3, 2, 1], 0)
    spacing = np.ldexp(1.0, np.maximum(exponent, -22) - width)
    fraction, whole = np.modf(size / spacing)
    up = fraction >= 0.5
    if rounding == "hybrid":
        threshold = x.view(np.uint32) % 2**14
        up = np.where(abs(exponent) <= 3, up, np.floor(fraction * 2**14) >= threshold)
    size = np.where(size < 2.0**-23, 0, (whole + up) * spacing)
    size = np.where(size > 32768, 32768 if saturate else np.inf, size)
    codes = (size[..., None] == HIFLOAT8).argmax(-1) + 128 * ((x < 0) & (size > 0))
    return np.where(np.isnan(x), 0 if saturate else 128, codes).astype(np.uint8)


@quiet
def _to_float4(x, grid, rounding):
    size = np.minimum(np.nan_to_num(abs(x.astype(F64)), nan=0), grid[-1])
    negative = np.signbit(x) & ~np.isnan(x)
    below = np.searchsorted(grid, size, "right") - 1
    above = np.searchsorted(grid, size, "left")
    middle = (grid[below] + grid[above]) / 2
    up = {
        "even": (size > middle) | ((size == middle) & (above % 2 == 0)),
        "away": size >= middle,
        "floor": negative,
    }[rounding]
    return (np.where(up, above, below) + 8 * negative).astype(np.uint8)


@quiet
def whole(x, rounding="even"):
    """Rounds to an integer, held in float64. NaN gives 0."""
    x = np.where(np.isnan(x), 0, x).astype(F64)
    if rounding == "away":
        return np.trunc(x + np.copysign(0.5, x))
    return np.floor(x) if rounding == "floor" else np.rint(x)


@quiet
def encode(x, format, rounding=None, saturate=True):
    x = np.asarray(x, F32)
    if format == "hifloat8":
        return _to_hifloat8(x, rounding, saturate)
    if format in FLOAT4:
        return _to_float4(x, FLOAT4[format], rounding or "even")
    if format in FLOAT8:
        if saturate:
            x = np.clip(np.where(np.isnan(x), 0, x), -LARGEST[format], LARGEST[format])
        return reference.store(x, FLOAT8[format])
    low, high, dtype = INTEGERS[format]
    return np.clip(whole(x, rounding), low, high).astype(dtype)


def quantize(x, scale, zero_point=None, *, format="int8", multiply=False, **cast):
    y = (mul if multiply else div)(wide(x), wide(scale))
    return encode(y if zero_point is None else add(y, wide(zero_point)), format, **cast)


def dequantize(codes, scale, offset=None, *, format=None, out_dtype=F16):
    values = decode(codes, format)
    values = values if offset is None else add(values, wide(offset))
    return reference.store(mul(values, wide(scale)), out_dtype)


def dynamic_quantize(x, device, format="int8", smooth=None):
    v = wide(x) if smooth is None else mul(wide(x), wide(smooth))
    top, largest = abs(v).max(-1, keepdims=True), LARGEST[format]
    scale = mul(top, 1 / largest)
    if is_950(device):
        return encode(div(v, scale), format), scale[..., 0]
    plain, smoothed = (16320, 12800) if x.shape[-1] % 8 == 0 else (15000, 10300)
    long_rows = x.shape[-1] > (plain if smooth is None else smoothed)
    if long_rows or device.soc.name.startswith("Ascend310P"):
        scale = div(1, div(largest, top))
    return encode(mul(v, div(largest, top)), format), scale[..., 0]


def block_quantize(x, block, format="int8"):
    (m, k), (rows, columns) = x.shape[-2:], block
    scale = np.zeros((*x.shape[:-2], orders.cdiv(m, rows), orders.cdiv(k, columns)), F32)
    for i, j in np.ndindex(scale.shape[-2:]):
        tile = wide(x[..., i * rows : (i + 1) * rows, j * columns : (j + 1) * columns])
        scale[..., i, j] = div(abs(tile).max((-2, -1)), LARGEST[format])
    spread = scale.repeat(rows, -2).repeat(columns, -1)[..., :m, :k]
    return encode(div(wide(x), spread), format), scale


@quiet
def mx_quantize(x, format="float4_e2m1", axis=-1, rounding="even", scale_rule="floor"):
    """The elements of a block with the scale code 255 are unspecified."""
    x = np.moveaxis(wide(x), axis, -1)
    codes, scales = [], []
    for begin in range(0, x.shape[-1], 32):
        block = x[..., begin : begin + 32]
        top = abs(block).max(-1, keepdims=True)
        if scale_rule == "floor":
            exponent = np.floor(np.log2(top.astype(F64))) - math.floor(math.log2(LARGEST[format]))
        else:
            exponent = np.ceil(np.log2(div(top, LARGEST[format]).astype(F64)))
        exponent = np.maximum(exponent, -127)
        scaled = block / 2.0**exponent
        if scale_rule == "floor":
            scaled = np.where(exponent == -127, 0, scaled)
        codes.append(encode(scaled, format, rounding))
        scales.append(np.where(np.isfinite(top), exponent + 127, 255).astype(np.uint8))
    return tuple(np.moveaxis(np.concatenate(parts, -1), -1, axis) for parts in (codes, scales))


def t19(scale):
    """A scale as the cube's output stage reads it: without its low 13 bits."""
    return (np.asarray(scale, F32).view(np.uint32) & np.uint32(0xFFFFE000)).view(F32)


def packed_offset(offset):
    return np.clip(whole(offset), -256, 255).astype(np.int64)


def pack(codes, per_word, dtype):
    """Four-bit codes along the last axis, the first in the lowest bits."""
    nibbles = (codes.astype(np.int64) & 15).reshape(*codes.shape[:-1], -1, per_word)
    return (nibbles << 4 * np.arange(per_word)).sum(-1).astype(dtype)


def exact_product(a, b):
    return (a.astype(F64) @ b.astype(F64)).astype(np.int32)


def takes_decode_kernel(device, m, k, n, format="int8"):
    down_projection = m <= 16 and 13000 <= k <= 18944 and n >= 1500
    return not is_950(device) and format == "int8" and m <= 256 and not down_projection


def integer_matmul(
    a,
    b,
    device,
    scale=None,
    *,
    token_scale=None,
    bias=None,
    offset=None,
    out_dtype=BF16,
    format="int8",
    decode_kernel=None,
):
    total, out_dtype = exact_product(a, b), np.dtype(out_dtype)
    if bias is not None and bias.dtype == np.int32:
        total, bias = total + bias, None
    if scale is None or out_dtype == np.int32:
        return total
    total, scale = total.astype(F32), wide(scale)

    if token_scale is None:
        if out_dtype == np.int8:
            steps = np.clip(whole(mul(total, t19(scale))), -256, 255)
            shift = 0 if offset is None else packed_offset(offset)
            return np.clip(steps + shift, -128, 127).astype(np.int8)
        single = is_950(device) and scale.size == 1 and bias is None
        if out_dtype == F16 or single:
            return reference.store(mul(total, t19(scale)), out_dtype, saturate=True)
        y = mul(total, scale)
    else:
        if decode_kernel is None:
            decode_kernel = takes_decode_kernel(device, a.shape[-2], *b.shape, format)
        s = token_scale[:, None]
        y = mul(total, mul(s, scale)) if decode_kernel else mul(mul(total, scale), s)
    return reference.store(y if bias is None else add(y, wide(bias)), out_dtype)


def grouped_integer_matmul(x, w, sizes, device, scale=None, token_scale=None, bias=None, **out):
    parts = [
        integer_matmul(
            x[rows],
            w[group],
            device,
            None if scale is None else scale[group],
            token_scale=None if token_scale is None else token_scale[rows],
            bias=None if bias is None else bias[group],
            decode_kernel=False,
            **out,
        )
        for group, rows in enumerate(groups_of(sizes))
    ]
    spare = np.zeros((len(x) - sum(sizes), w.shape[-1]), parts[0].dtype)
    return np.concatenate([*parts, spare])


@quiet
def cube_chain(a, b, step, initial=0):
    """Each step is chains of products in float64, those by pairs, then the accumulator."""
    total = np.broadcast_to(wide(initial), (*a.shape[:-1], b.shape[-1]))
    for begin in range(0, len(b), step):
        terms = [a[..., k, None] * b[k] for k in range(begin, min(begin + step, len(b)))]
        terms += [0.0] * (step - len(terms))
        lengths = [6, 10] * (step // 16) if step > 16 else [4 for _ in range(0, step, 4)]
        ends = np.cumsum(lengths)
        sums = [sum(terms[i + 1 : end], terms[i]) for i, end in zip([0, *ends], ends)]
        while len(sums) > 1:
            sums = [left + right for left, right in zip(sums[::2], sums[1::2])]
        total = reference.flush(sums[0] + total.astype(F64))
    return total


def _accumulate(a, b, device, step=32, initial=0, may_split=True):
    """Stream-K cuts as it does for 16-bit operands. The output must be one tile."""
    k, span = len(b), None
    if may_split and a.ndim == 2:
        (order,) = orders.matmul(device, "float16", (1, len(a), *b.shape))
        span = order.span
    span = span or k
    slices = [
        cube_chain(a[..., i : i + span], b[i : i + span], step, initial if i == 0 else 0)
        for i in range(0, k, span)
    ]
    return reference.chain(slices)


def float8_matmul(a, b, device, scale=None, *, token_scale=None, bias=None, out_dtype, format=None):
    a, b = (decode(x, format).astype(F64) for x in (a, b))
    if token_scale is None:
        y = _accumulate(a, b, device)
        y = y if bias is None else add(y, bias)
        return reference.store(y if scale is None else mul(y, t19(scale)), out_dtype)
    y = _accumulate(a, b, device, may_split=token_scale.size == 1)
    if token_scale.size == scale.size == 1 and bias is None:
        return reference.store(mul(y, t19(mul(token_scale, scale))), out_dtype)
    y = mul(mul(y, scale), token_scale[:, None])
    return reference.store(y if bias is None else add(y, bias), out_dtype)


def block_matmul(a, b, scale, token_scale, *, out_dtype, format=None):
    a, b = (decode(x, format).astype(F64) for x in (a, b))
    if len(token_scale) != len(a):
        token_scale = token_scale.repeat(128, 0)[: len(a)]
    scale = scale.repeat(128, 1)[:, : b.shape[1]]
    terms = []
    for j in range(len(scale)):
        block = slice(128 * j, 128 * (j + 1))
        factor = mul(token_scale[:, j, None], scale[j])
        terms.append(mul(cube_chain(a[:, block], b[block], 32), factor))
    return reference.store(reference.chain(terms), out_dtype)


def mx_matmul(a, b, device, scale, token_scale, *, bias=None, out_dtype, format=None):
    def scaled(codes, exponents, axis):
        factors = np.where(exponents == 255, np.nan, 2.0 ** (exponents.astype(F64) - 127))
        spread = factors.repeat(32, axis)[: codes.shape[0], : codes.shape[1]]
        return decode(codes, format) * spread

    a, b = scaled(a, token_scale, 1), scaled(b, scale, 0)
    step = 64 if format in FLOAT4 else 32
    return reference.store(_accumulate(a, b, device, step, 0 if bias is None else bias), out_dtype)


def _expanded(x, q, scale, offset, bias):
    """The 910B's path for few rows: two int8 terms stand for each activation."""
    f = F32.type(127.499)
    g = mul(2, mul(f, f))
    values = wide(x)
    top = abs(values).max(-1, keepdims=True)
    u = div(values, top) if len(q) < 128 else mul(values, div(1, top))
    first = whole(mul(u, f), "away")
    second = whole(mul(sub(u, mul(first, div(1, f))), g), "away")
    c = add(mul(exact_product(first, q), div(1, f)), mul(exact_product(second, q), div(1, g)))
    y = mul(c, top)
    if offset is not None:
        y = add(y, mul(wide(offset), row_sum(values, LANES_OF_FOLDS)))
    y = mul(y, wide(scale))
    return ties_away(y if bias is None else add(y, wide(bias)), x.dtype)


def weight_matmul(
    x, q, device, scale, offset=None, *, bias=None, format="int8", group_size=None, layout="plain"
):
    (k, n), dtype = q.shape, x.dtype
    per_channel = format == "int8" and not group_size and scale.size > 1
    if not is_950(device) and per_channel and len(x) <= 64 and k % 32 == n % 32 == 0:
        return _expanded(x, q, scale, offset, bias)

    def spread(values):
        return wide(values.repeat(group_size, 0)[:k] if group_size else values)

    shifted = wide(q) if offset is None else add(q, spread(offset))
    if dtype == F16 or is_950(device):
        shifted = wide(reference.store(shifted, dtype))
    weights = reference.store(mul(shifted, spread(scale)), dtype)
    return reference.matmul(x, weights, device, bias, layout=layout)


def integers(seed, *shape, format="int8"):
    low, high, dtype = INTEGERS[format]
    return np.random.default_rng(seed).integers(low, high, shape, dtype, endpoint=True)


def float_codes(seed, *shape, format):
    """Codes of many magnitudes, so that sums of their products must round."""
    rng = np.random.default_rng(seed)
    spread = 0 if format in FLOAT4 else 7
    return encode(rng.normal(0, 2, shape) * 2.0 ** rng.uniform(-spread, spread, shape), format)


def scales(seed, *shape, dtype=F32):
    return np.random.default_rng(seed).uniform(0.002, 0.02, shape).astype(dtype)


def exponents(seed, *shape):
    """MX scale codes."""
    return np.random.default_rng(seed).integers(115, 135, shape, np.uint8)
