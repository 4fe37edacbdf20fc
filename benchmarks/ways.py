"""Every op through each way in, at three sizes that fill no whole tiles."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from harness import A2, Function, Thunk, fastest, jitted, normal
from jax import Array, lax

import jnpu
from jnpu import ops

WAYS = ("eager", "jit", "vmap", "grad", "emulate")


class Case(NamedTuple):
    op: Function
    plain: Function
    args: list[Array]


def _plain_attention(q: Array, k: Array, v: Array) -> Array:
    return jax.nn.softmax(q @ k.mT / q.shape[-1] ** 0.5) @ v


def _cases(rows: int) -> dict[str, Case]:
    x = normal(rows, 1100)
    weights = normal(1100, 700, dtype="bfloat16")
    index = jnp.arange(rows) % 5
    queries = normal(3, rows, 40, dtype="bfloat16")
    cache = normal(3, 700, 40, dtype="bfloat16")
    images = normal(1 + rows // 50, 12, 23, 23, dtype="bfloat16")
    kernel = normal(20, 12, 3, 3, dtype="bfloat16")
    return {
        "matmul": Case(ops.matmul, jnp.matmul, [x.astype(weights.dtype), weights]),
        "sum": Case(functools.partial(ops.sum, axis=1), lambda x: x.sum(1), [x]),
        "mean axis 0": Case(functools.partial(ops.mean, axis=0), lambda x: x.mean(0), [x]),
        "cumsum": Case(ops.cumsum, lambda x: x.cumsum(1), [x]),
        "log_softmax": Case(ops.log_softmax, jax.nn.log_softmax, [x]),
        "layer_norm": Case(ops.layer_norm, jax.nn.standardize, [x]),
        "attention": Case(ops.attention, _plain_attention, [queries, cache, cache]),
        "conv2d": Case(ops.conv2d, lambda x, w: lax.conv(x, w, (1, 1), "VALID"), [images, kernel]),
        "index_add": Case(
            lambda x, device: ops.index_add(x[:5], index, x, device=device),
            lambda x: x[:5].at[index].add(x),
            [x],
        ),
        "all_reduce": Case(
            lambda x, device: ops.all_reduce(x.reshape(4, -1), device=device),
            lambda x: x.reshape(4, -1).sum(0),
            [x],
        ),
        "mul": Case(ops.mul, jnp.multiply, [x, x]),
    }


def _gradient(fn: Function) -> Function:
    return jax.grad(lambda *args: (fn(*args).astype(jnp.float32) ** 2).sum())


def _mapped(fn: Function, x: Array, *rest: Array) -> Thunk:
    """Maps `fn` over two versions of `x`, which are stacked before the clock starts."""
    in_axes = (0, *[None] * len(rest))
    return jitted(jax.vmap(fn, in_axes), jnp.stack([x, -x]), *rest)


def _sides(case: Case) -> dict[str, tuple[Thunk, Thunk]]:
    """For each way in, jnpu's call and that of plain JAX in float32."""
    op, plain, args = case
    ours = functools.partial(op, device=A2)
    wide = [x.astype(jnp.float32) for x in args]
    plain_jitted = jitted(plain, *wide)
    return {
        "eager": (functools.partial(ours, *args), functools.partial(plain, *wide)),
        "jit": (jitted(ours, *args), plain_jitted),
        "vmap": (_mapped(ours, *args), _mapped(plain, *wide)),
        "grad": (jitted(_gradient(ours), *args), jitted(_gradient(plain), *wide)),
        "emulate": (functools.partial(jnpu.emulate(plain, A2), *args), plain_jitted),
    }


def ways() -> None:
    headings = "".join(f"{way:>8}" for way in WAYS)
    print(f"{'time over plain float32 JAX':28}{headings}{'jit ms':>10}")
    for rows in (5, 370, 3700):
        for name, case in _cases(rows).items():
            sides = _sides(case)
            times = {way: fastest(*sides[way], budget=0.15) for way in WAYS}
            ratios = "".join(f"{ours / plain:8.1f}" for ours, plain in times.values())
            jit_time, _ = times["jit"]
            print(f"{name:14}{rows:5} rows    {ratios}{jit_time * 1e3:10.3f}", flush=True)
