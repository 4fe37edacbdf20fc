"""The fused and the quantised ops, beside bfloat16 matmuls and plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from harness import A2, A5, Function, jitted, normal, report
from jax import Array

from jnpu import ops

BF16 = jnp.bfloat16


def _grouped(rows: int, depth: int, columns: int, experts: int = 64) -> None:
    x, w = normal(rows, depth, dtype=BF16), normal(experts, depth, columns, dtype=BF16)
    shares = np.random.default_rng(0).dirichlet(np.full(experts, 4))
    sizes = np.random.default_rng(1).multinomial(rows, shares).astype("int32")
    device = A2.at_level(3)
    report(
        f"grouped {rows}x{depth}x{columns}, {experts} experts, beside dense",
        jitted(functools.partial(ops.grouped_matmul, device=device), x, w, sizes),
        jitted(functools.partial(ops.matmul, device=device), x, w[0]),
    )


def _narrow(rows: int, depth: int, columns: int, transposed: bool) -> None:
    a = normal(rows, depth, dtype=BF16)
    b = normal(*((columns, depth) if transposed else (depth, columns)), dtype=BF16)
    options = {"device": A5, "transpose_b": transposed}
    dense = jitted(functools.partial(ops.matmul, **options), a, b)

    def scaled(a: Array, b: Array, scale: Array, token_scale: Array) -> Array:
        return ops.quantized_matmul(a, b, scale, token_scale=token_scale, **options)

    for name in ("int8", "float8_e4m3fn", "float8_e5m2"):
        codes = [ops.quantize(x, 0.03, format=name, device=A5) for x in (a, b)]
        ours = jitted(scaled, *codes, normal(columns), normal(rows))
        layout = " transposed" if transposed else ""
        report(f"{name} {rows}x{depth}x{columns}{layout}, beside bf16", ours, dense)
    weights = ops.quantize(b, 0.03, device=A5), normal(columns, dtype=BF16)
    ours = jitted(functools.partial(ops.weight_quantized_matmul, **options), a, *weights)
    report(f"int8 weights {rows}x{depth}x{columns}{layout}, beside bf16", ours, dense)


def _plain_add_rms_norm(x1: Array, x2: Array, gamma: Array) -> tuple[Array, Array]:
    x = x1 + x2
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gamma, x


def _plain_swiglu(x: Array) -> Array:
    gate, value = jnp.split(x, 2, -1)
    return jax.nn.silu(gate) * value


def _plain_rotary(x: Array, cos: Array, sin: Array) -> Array:
    first, second = jnp.split(x, 2, -1)
    return x * cos + jnp.concatenate([-second, first], -1) * sin


def _plain_permute(tokens: Array, experts: Array) -> tuple[Array, ...]:
    order = jnp.argsort(experts.ravel())
    sizes = jnp.bincount(experts.ravel(), length=96)
    return tokens[order // experts.shape[1]], jnp.argsort(order), sizes


def _to_int8(x: Array) -> Array:
    return jnp.clip(jnp.rint(x), -128, 127).astype("int8")


def _plain_dynamic(x: Array) -> tuple[Array, Array]:
    scale = jnp.abs(x).max(-1, keepdims=True) / 127
    return _to_int8(x / scale), scale


def _plain_mx(x: Array) -> tuple[Array, Array]:
    blocks = x.reshape(len(x), -1, 32)
    exponent = jnp.frexp(jnp.abs(blocks).max(-1, keepdims=True))[1] - 9
    scaled = jnp.clip(blocks * jnp.exp2(-exponent.astype("float32")), -448, 448)
    return scaled.astype("float8_e4m3fn"), exponent


def _beside_float32(name: str, op: Function, plain: Function, *args: Array) -> None:
    wide = [x.astype("float32") if x.dtype == BF16 else x for x in args]
    report(name, jitted(op, *args), jitted(plain, *wide))


def _fused(tokens: int, width: int = 3584) -> None:
    x, gamma = normal(tokens, width, dtype=BF16), normal(width, dtype=BF16)
    heads, table = x.reshape(tokens, -1, 128), normal(tokens, 1, 128, dtype=BF16)
    logits = normal(tokens, 96, dtype=BF16)
    weights, experts = ops.moe_gate(logits, 6, device=A2)
    rows, places, _ = ops.moe_permute(x, experts, 96, device=A2)
    codes, w = _to_int8(30 * x), _to_int8(30 * normal(width, 1184))
    scale = normal(1184, dtype=BF16)

    def case(
        op: Function, plain: Function, *args: Array, note: str = "", **options: object
    ) -> None:
        ours = functools.partial(op, **{"device": A2} | options)
        _beside_float32(f"{op.__name__}{note}, {tokens} tokens", ours, plain, *args)

    case(ops.add_rms_norm, _plain_add_rms_norm, x, -x / 3, gamma)
    case(ops.swiglu, _plain_swiglu, x)
    case(ops.gelu, functools.partial(jax.nn.gelu, approximate=False), x)
    case(ops.gelu, jax.nn.gelu, x, note=", tanh form", approximate=True)
    case(ops.rotary, _plain_rotary, heads, table, -table)
    case(ops.moe_gate, lambda x: jax.lax.top_k(jax.nn.softmax(x), 6), logits, k=6)
    case(ops.moe_permute, _plain_permute, x, experts, num_experts=96)
    case(ops.moe_unpermute, lambda r, p, w: (r[p] * w[..., None]).sum(1), rows, places, weights)
    case(ops.quantize, lambda x, scale: _to_int8(x / scale), x, gamma)
    case(ops.dequantize, lambda codes, scale: codes * scale, codes, gamma)
    case(ops.dynamic_quantize, _plain_dynamic, x)
    case(ops.mx_quantize, _plain_mx, x, format="float8_e4m3fn", device=A5)
    case(ops.weight_quantized_matmul, lambda x, w, scale: x @ (w * scale), x, w, scale)


def serving() -> None:
    _grouped(7000, 1280, 896)
    _grouped(12000, 1024, 704)
    for rows in (3, 700):
        for transposed in (False, True):
            _narrow(rows, 3584, 2304, transposed)


def fused() -> None:
    for tokens in (23, 1500):
        _fused(tokens)
