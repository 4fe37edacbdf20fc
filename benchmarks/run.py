"""Times jnpu beside plain JAX, in one run.

python benchmarks/run.py [GROUP ...]

The two sides take turns, and each ratio is of the fastest turns. docs/benchmarks.md has the figures.
"""

import functools
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jnpu
from jnpu import Device, ops

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import llama

A2, A5 = Device("ascend910b", 1), Device("ascend950", 1)
Thunk = Callable[[], Any]


def seconds(thunk: Thunk) -> float:
    start = time.perf_counter()
    jax.block_until_ready(thunk())
    return time.perf_counter() - start


def fastest(*thunks: Thunk, budget: float = 1.0) -> list[float]:
    """Each turn is two calls, so that neither side is always timed on the other's cold cache."""
    for thunk in thunks:
        seconds(thunk)
    best, deadline, turns = [np.inf] * len(thunks), time.perf_counter() + budget, 0
    while turns < 2 or time.perf_counter() < deadline:
        best, turns = (
            [min(b, seconds(thunk), seconds(thunk)) for b, thunk in zip(best, thunks)],
            turns + 1,
        )
    return best


def report(name: str, ours: Thunk, plain: Thunk, budget: float = 1.0) -> None:
    a, b = fastest(ours, plain, budget=budget)
    print(
        f"{name:54} {a * 1e3:9.3f} ms {b * 1e3:9.3f} ms {a / b:7.2f}x time {b / a:6.2f}x speed",
        flush=True,
    )


def jitted(fn: Callable[..., Any], *args: Any) -> Thunk:
    return functools.partial(jax.jit(fn), *args)


def normal(*shape: int, dtype: Any = "float32") -> jax.Array:
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32), dtype)


def matmul() -> None:
    cube, rows = (1024, 1024, 1024), []
    rows += [
        (cube, "float16", A2, False),
        (cube, "bfloat16", A2, False),
        (cube, "bfloat16", A2, True),
    ]
    rows += [
        (cube, "float32", device, False) for device in (A2, A5, Device("ascend950", hf32=True))
    ]
    rows += [((1024, 4096, 1024), "bfloat16", A2.at_level(level), False) for level in range(4)]
    rows += [((256, 9216, 512), "bfloat16", device, False) for device in (A2, A5)]
    rows += [
        ((2560, 4096, 1024), "bfloat16", A5, False),
        ((1000, 777, 1531), "bfloat16", A2, False),
    ]
    for shape in ((1, 4096, 4096), (8, 11008, 4096)):
        rows += [
            (shape, "bfloat16", A2, False),
            (shape, "bfloat16", A2, True),
            (shape, "float16", A5, False),
        ]
    for (m, k, n), dtype, device, transposed in rows:
        op = functools.partial(ops.matmul, device=device, transpose_b=transposed)
        operands = (
            normal(m, k, dtype=dtype),
            normal(*((n, k) if transposed else (k, n)), dtype=dtype),
        )
        stage = jnpu.plan(op, *operands).stages[0]
        kind = (
            " tail"
            if stage.tail
            else " rotated"
            if not stage.uniform
            else " split"
            if stage.order.span
            else ""
        )
        name = f"{m}x{k}x{n} {'hf32' if device.hf32 else dtype} {device.soc.family[6:]} L{device.level}{kind}"
        report(
            name + " transposed" * transposed,
            jitted(op, *operands),
            jitted(jnp.dot, normal(m, k), normal(k, n)),
        )


def rows() -> None:
    x = normal(2048, 4096)
    report(
        "sum [2048,4096]",
        jitted(lambda x: ops.sum(x, -1, device=A2), x),
        jitted(lambda x: x.sum(-1), x),
    )
    report(
        "softmax [2048,4096]",
        jitted(lambda x: ops.softmax(x, device=A2), x),
        jitted(jax.nn.softmax, x),
    )
    report(
        "emulated softmax [2048,4096]",
        jitted(jnpu.emulate(jax.nn.softmax, A2), x),
        jitted(jax.nn.softmax, x),
    )
    a, b = normal(2**22), normal(2**22) + 3
    for device in (A2, A5):
        report(
            f"div 2^22 {device.soc.family}",
            jitted(functools.partial(ops.div, device=device), a, b),
            jitted(jnp.divide, a, b),
        )


def random() -> None:
    n, key, words = 2**22, jax.random.key(0, impl="philox4x32"), jnpu.random.uint32_pair(0)
    for name, plain in (
        ("stateless_random_normal_v2", jax.random.normal),
        ("stateless_normal", jax.random.normal),
        ("stateless_random_uniform_v2", jax.random.uniform),
        ("stateless_uniform", jax.random.uniform),
    ):
        ours = functools.partial(getattr(jnpu.random, name), n, device=A5)
        if name == "stateless_uniform":
            scaled = functools.partial(plain, shape=(n,), minval=-1.7, maxval=3.3)
            report(
                f"{name} 2^22, on [-1.7, 3.3)",
                jitted(ours, words, words, -1.7, 3.3),
                jitted(scaled, key),
            )
        report(
            f"{name} 2^22",
            jitted(ours, words, np.zeros(4, "uint32") if "v2" in name else words),
            jitted(functools.partial(plain, shape=(n,)), key),
        )


def compile_afresh(fn: Callable[..., Any], args: Any) -> None:
    jax.clear_caches()
    jax.jit(fn).lower(*args).compile()


def model() -> None:
    """SmolLM2-135M's sizes with random weights: bfloat16 under emulate, float32 in plain JAX."""
    config = llama.Config(30, 576, 1536, 9, 3, 49152)
    forward = functools.partial(llama.forward, config)
    sides = [(jnpu.emulate(forward, A2), jnp.bfloat16), (forward, jnp.float32)]
    weights = [llama.random_weights(config, dtype) for _, dtype in sides]
    for name, batch, tokens in (
        ("forward pass, 8 x 128", 8, 128),
        ("decoding step, 1 x 1", 1, 1),
        ("decoding step, 8 x 1", 8, 1),
    ):
        thunks, compiling = [], []
        for (fn, dtype), own in zip(sides, weights):
            args = (
                own,
                jnp.ones((batch, tokens), int),
                llama.empty_cache(config, batch, 128, dtype),
                jnp.int32(0),
            )
            thunks.append(jitted(fn, *args))
            compiling.append(functools.partial(compile_afresh, fn, args))
        report(name, *thunks)
        report("  tracing and compiling it", *compiling)


def sweep() -> None:
    gradient = jax.grad(lambda table, tokens, weights: (table[tokens] * weights).sum())
    args, device, runs = (
        (normal(8, 32), jnp.arange(512) % 8, normal(512, 32)),
        Device("ascend910b"),
        50_000,
    )
    one = jax.jit(lambda key, *args: jnpu.emulate(gradient, device, key)(*args))
    keys = list(np.asarray(jax.random.key_data(jax.random.split(jax.random.key(0), 2000))))
    (looped,) = fastest(lambda: [np.asarray(one(key, *args)) for key in keys])
    swept = seconds(
        lambda: jnpu.sweep(gradient, *args, devices=[device], runs=runs, progress=False)
    )
    print(
        f"sweep: {runs / swept:,.0f} runs/s with compilation; "
        f"a Python loop over jit: {len(keys) / looped:,.0f} runs/s without"
    )


def races() -> None:
    def update(i: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = x + i.astype(jnp.int32)
        return i + 1, x

    def body(state: Any) -> Any:
        going = state[0] <= 5
        return *lax.cond(going, update, lambda *same: same, *state[:2]), going

    def loop() -> jax.Array:
        return lax.while_loop(lambda s: (s[0] < 10) & s[2], body, (np.int16(0), np.int32(0), True))[
            1
        ]

    (elapsed,) = fastest(lambda: jnpu.races.sample(loop, runs=100_000).results)
    print(f"races: {100_000 / elapsed:,.0f} schedules/s")
    print(f"reveal: numpy.sum of 1,000 terms in {seconds(lambda: jnpu.reveal(np.sum, 1000)):.2f} s")


def ways() -> None:
    """Every op through each way in, at three sizes that nothing was tuned for."""

    def cases(n: int) -> dict[str, tuple[Any, Any, list[jax.Array]]]:
        x, w, index = normal(n, 1100), normal(1100, 700, dtype="bfloat16"), jnp.arange(n) % 5
        q, image = (
            normal(3, n, 40, dtype="bfloat16"),
            normal(1 + n // 50, 12, 23, 23, dtype="bfloat16"),
        )
        cache, kernel = normal(3, 700, 40, dtype="bfloat16"), normal(20, 12, 3, 3, dtype="bfloat16")
        return {
            "matmul": (ops.matmul, jnp.matmul, [x.astype(w.dtype), w]),
            "sum": (functools.partial(ops.sum, axis=1), lambda x: x.sum(1), [x]),
            "mean axis 0": (functools.partial(ops.mean, axis=0), lambda x: x.mean(0), [x]),
            "cumsum": (ops.cumsum, lambda x: x.cumsum(1), [x]),
            "log_softmax": (ops.log_softmax, jax.nn.log_softmax, [x]),
            "layer_norm": (ops.layer_norm, jax.nn.standardize, [x]),
            "attention": (
                ops.attention,
                lambda q, k, v: jax.nn.softmax(q @ k.mT / 40**0.5) @ v,
                [q, cache, cache],
            ),
            "conv2d": (ops.conv2d, lambda x, w: lax.conv(x, w, (1, 1), "VALID"), [image, kernel]),
            "index_add": (
                lambda x, device: ops.index_add(x[:5], index, x, device=device),
                lambda x: x[:5].at[index].add(x),
                [x],
            ),
            "all_reduce": (
                lambda x, device: ops.all_reduce(x.reshape(4, -1), device=device),
                lambda x: x.reshape(4, -1).sum(0),
                [x],
            ),
            "mul": (ops.mul, jnp.multiply, [x, x]),
        }

    def summed(fn: Any) -> Any:
        return jax.grad(lambda *args: (fn(*args).astype(jnp.float32) ** 2).sum())

    def mapped(fn: Any) -> Any:
        return lambda x, *rest: jax.vmap(lambda x: fn(x, *rest))(jnp.stack([x, -x]))

    print(
        f"{'time over plain float32 JAX':28}{'eager':>8}{'jit':>8}{'vmap':>8}{'grad':>8}{'emulate':>8}{'jit ms':>10}"
    )
    for n in (5, 370, 3700):
        for name, (op, plain, args) in cases(n).items():
            ours, wide = functools.partial(op, device=A2), [x.astype(jnp.float32) for x in args]
            pairs = [(functools.partial(ours, *args), functools.partial(plain, *wide))]
            pairs += [
                (jitted(way(ours), *args), jitted(way(plain), *wide))
                for way in (lambda fn: fn, mapped, summed)
            ]
            pairs += [(functools.partial(jnpu.emulate(plain, A2), *args), pairs[1][1])]
            times = [fastest(*pair, budget=0.15) for pair in pairs]
            print(
                f"{name:14}{n:5} rows    "
                + "".join(f"{a / b:8.1f}" for a, b in times)
                + f"{times[1][0] * 1e3:10.3f}",
                flush=True,
            )


def startup() -> None:
    timer = "import time, jax, jax.numpy; t = time.perf_counter(); import jnpu; print(time.perf_counter() - t)"
    times = [float(subprocess.check_output([sys.executable, "-c", timer])) for _ in range(5)]
    print(f"import jnpu after jax: {min(times):.3f} s")
    demo = [sys.executable, "-m", "jnpu", "demo"]
    print(f"jnpu demo: {seconds(lambda: subprocess.check_output(demo)):.1f} s")


GROUPS = {
    group.__name__: group for group in (matmul, rows, random, model, sweep, races, ways, startup)
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(GROUPS):
        sys.exit(f"Unknown group {unknown.pop()!r}. Choose from {', '.join(GROUPS)}.")
    print(
        f"JAX {jax.__version__} on {jax.default_backend()}; the columns are jnpu, plain JAX and their ratio"
    )
    for group in sys.argv[1:] or GROUPS:
        GROUPS[group]()
