"""Whole programs: a language model, a sweep, a race, and starting up."""

import functools
import subprocess
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import A2, Function, fastest, jitted, normal, report, seconds
from jax import Array, lax
from small_model import SMALL_MODEL, llama

import jnpu

_TIME_THE_IMPORT = """
import time, jax, jax.numpy
start = time.perf_counter()
import jnpu
print(time.perf_counter() - start)
"""


def _compile_afresh(fn: Function, args: tuple[Any, ...]) -> None:
    jax.clear_caches()
    jax.jit(fn).lower(*args).compile()


def model() -> None:
    """SmolLM2-135M's sizes with random weights: bfloat16 under emulate, float32 in plain JAX."""
    config = SMALL_MODEL
    plain = functools.partial(llama.forward, config)
    emulated = jnpu.emulate(plain, A2)
    narrow_weights = llama.random_weights(config, jnp.bfloat16)
    wide_weights = llama.random_weights(config, jnp.float32)

    def arguments(weights: llama.Weights, batch: int, length: int) -> tuple[Any, ...]:
        tokens = jnp.ones((batch, length), int)
        cache = llama.empty_cache(config, batch, 128, weights["norm"].dtype)
        return weights, tokens, cache, jnp.int32(0)

    def time_call(name: str, batch: int, length: int) -> None:
        narrow = arguments(narrow_weights, batch, length)
        wide = arguments(wide_weights, batch, length)
        report(f"{name}, {batch} x {length}", jitted(emulated, *narrow), jitted(plain, *wide))
        report(
            "  tracing and compiling it",
            lambda: _compile_afresh(emulated, narrow),
            lambda: _compile_afresh(plain, wide),
        )

    time_call("forward pass", batch=8, length=128)
    time_call("decoding step", batch=1, length=1)
    time_call("decoding step", batch=8, length=1)


def sweep() -> None:
    gradient = jax.grad(lambda table, tokens, weights: (table[tokens] * weights).sum())
    args = normal(8, 32), jnp.arange(512) % 8, normal(512, 32)
    device = jnpu.Device("ascend910b")

    one_run = jax.jit(lambda key, *args: jnpu.emulate(gradient, device, key)(*args))
    typed_keys = jax.random.split(jax.random.key(0), 2000)
    keys = list(np.asarray(jax.random.key_data(typed_keys)))
    (looped,) = fastest(lambda: [np.asarray(one_run(key, *args)) for key in keys])

    runs = 50_000
    swept = seconds(
        lambda: jnpu.sweep(gradient, *args, devices=[device], runs=runs, progress=False)
    )
    print(
        f"sweep: {runs / swept:,.0f} runs/s with compilation; "
        f"a Python loop over jit: {len(keys) / looped:,.0f} runs/s without"
    )


def _racy_loop() -> Array:
    def update(i: Array, x: Array) -> tuple[Array, Array]:
        x = x + i.astype(jnp.int32)
        return i + 1, x

    def test(state: tuple[Array, Array, Array]) -> Array:
        i, _, going = state
        return (i < 10) & going

    def body(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        i, x, _ = state
        going = i <= 5
        i, x = lax.cond(going, update, lambda *same: same, i, x)
        return i, x, going

    _, x, _ = lax.while_loop(test, body, (np.int16(0), np.int32(0), True))
    return x


def races() -> None:
    runs = 100_000
    (sampled,) = fastest(lambda: jnpu.races.sample(_racy_loop, runs=runs).results)
    print(f"races: {runs / sampled:,.0f} schedules/s")
    revealed = seconds(lambda: jnpu.reveal(np.sum, 1000))
    print(f"reveal: numpy.sum of 1,000 terms in {revealed:.2f} s")


def _python(*arguments: str) -> bytes:
    return subprocess.check_output([sys.executable, *arguments])


def startup() -> None:
    imported = min(float(_python("-c", _TIME_THE_IMPORT)) for _ in range(5))
    print(f"import jnpu after jax: {imported:.3f} s")
    demo = seconds(lambda: _python("-m", "jnpu", "demo"))
    print(f"jnpu demo: {demo:.1f} s")


_FIRST_CALL = """
import pathlib, sys, time, jax, jax.numpy as jnp, jnpu
def model(weights, x):
    for w in weights:
        x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
        x = x + jnp.tanh(x @ w)
    return x
weights = [jnp.ones((64, 64), "bfloat16")] * int(sys.argv[1])
start = time.perf_counter()
jnpu.emulate(model, jnpu.Device("ascend910b", 1))(weights, weights[0][:8]).block_until_ready()
seconds = time.perf_counter() - start
# getrusage would count the parent's peak too.
kilobytes = pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
print(seconds, int(kilobytes) / 1024)
"""


def first_call() -> None:
    """An eager `emulate` of unrolled layers, each time in a new process."""
    times = {}
    for layers in (6, 60, 200):
        command = [sys.executable, "-c", _FIRST_CALL, str(layers)]
        times[layers], megabytes = map(float, subprocess.check_output(command).split())
        ratio = times[layers] / times[6]
        print(
            f"{layers:3} layers: {times[layers]:5.2f} s, {ratio:.1f}x that of 6, {megabytes:.0f} MB"
        )
