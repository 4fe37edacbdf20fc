"""The selfcheck's cases for the fused and the quantised ops."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import ops
from .._dtypes import BF16, F16, F32, I8
from .check_inputs import A2, A5, TOY, index, patterns, values


def _add_rms_norm() -> Any:
    x1, x2 = values(2, 17, 99, dtype=BF16)
    return [ops.add_rms_norm(x1, x2, values(99, dtype=BF16), device=chip) for chip in (TOY, A5)]


def _experts() -> Any:
    logits = values(9, 8, dtype=BF16)
    weights, experts = ops.moe_gate(logits, 3, device=A2)
    rows, places, sizes = ops.moe_permute(values(9, 20, dtype=BF16), experts, 8, device=A2)
    grouped = ops.moe_gate(logits, 2, score="sigmoid", groups=4, best_groups=2, device=A5)
    return grouped, sizes, ops.moe_unpermute(rows, places, weights, device=A2)


def _casts() -> Any:
    x = np.concatenate([patterns(F32, 999), 9 * values(999)])
    names = ("int4", "float8_e4m3fn", "float8_e5m2", "hifloat8", "float4_e2m1")
    codes = [ops.quantize(x, 0.7, format=name, device=A5) for name in names]
    return codes, ops.dequantize(codes[3], 0.7, format="hifloat8", device=A5)


def _integer_matmuls() -> Any:
    w = patterns(I8, 64, 32)
    x, scale = values(9, 64, dtype=BF16), values(32, dtype=BF16)
    codes, token_scale = ops.dynamic_quantize(x, device=A2)
    by_groups: dict[str, Any] = {"scale": values(2, 32), "token_scale": token_scale}
    return (
        ops.quantized_matmul(codes, w, scale, token_scale=token_scale, device=A2),
        ops.grouped_matmul(codes, np.stack([w, w[::-1]]), np.array([4, 5]), device=A2, **by_groups),
        [ops.weight_quantized_matmul(x, w, scale, scale, device=chip) for chip in (A2, A5)],
    )


def _float8_matmuls() -> Any:
    x, w = values(5, 256), values(128, 256)
    e5m2: dict[str, Any] = {"format": "float8_e5m2", "device": A5}
    a, token_scale = ops.dynamic_quantize(x, block=(1, 128), **e5m2)
    b, scale = ops.dynamic_quantize(w.T, block=(128, 128), **e5m2)
    by_blocks = ops.quantized_matmul(a, b, scale, token_scale=token_scale, **e5m2)
    (a, token_scale), (b, scale) = (ops.mx_quantize(each, device=A5) for each in (x, w))
    mx: dict[str, Any] = {"format": "float4_e2m1", "transpose_b": True, "out_dtype": F32}
    return by_blocks, ops.quantized_matmul(a, b, scale, token_scale=token_scale, device=A5, **mx)


CASES: dict[str, Callable[[], Any]] = {
    "add_rms_norm": _add_rms_norm,
    "swiglu, gelu and rotary": lambda: (
        ops.swiglu(9 * values(998), device=A2),
        [ops.gelu(3 * values(999), approximate=form, device=A5) for form in (False, True)],
        ops.rotary(*values(3, 998, dtype=F16), device=A2),
    ),
    "attention, packed and paged": lambda: ops.attention(
        values(2, 5, 8, dtype=F16),
        *values(2, 5, 1, 16, 8, dtype=F16),
        window=(20, 0),
        query_lengths=[1, 4],
        key_lengths=[40, 9],
        block_table=index(2, 3),
        device=TOY.at_level(3),
    ),
    "routing of experts": _experts,
    "narrow formats": _casts,
    "int8 matmuls": _integer_matmuls,
    "float8 and float4 matmuls": _float8_matmuls,
}
