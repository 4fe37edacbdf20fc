"""The timer, the devices and the inputs that every group uses."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jnpu import Device

A2 = Device("ascend910b", 1)
A5 = Device("ascend950", 1)

Function = Callable[..., Any]
Thunk = Callable[[], Any]


def seconds(thunk: Thunk) -> float:
    start = time.perf_counter()
    jax.block_until_ready(thunk())
    return time.perf_counter() - start


def fastest(*thunks: Thunk, budget: float = 1.0) -> list[float]:
    """The best time of each thunk, over `budget` seconds and at least two turns."""
    for thunk in thunks:
        seconds(thunk)  # Compiles it.
    best = [math.inf] * len(thunks)
    deadline = time.perf_counter() + budget
    turns = 0
    while turns < 2 or time.perf_counter() < deadline:
        for side, thunk in enumerate(thunks):
            # Two calls, so that neither side is always timed on the other's cold cache.
            best[side] = min(best[side], seconds(thunk), seconds(thunk))
        turns += 1
    return best


def report(name: str, ours: Thunk, plain: Thunk) -> None:
    our_time, plain_time = fastest(ours, plain)
    times = f"{our_time * 1e3:9.3f} ms {plain_time * 1e3:9.3f} ms"
    ratios = f"{our_time / plain_time:7.2f}x time {plain_time / our_time:6.2f}x speed"
    print(f"{name:54} {times} {ratios}", flush=True)


def jitted(fn: Function, *args: Any) -> Thunk:
    return functools.partial(jax.jit(fn), *args)


def normal(*shape: int, dtype: DTypeLike = "float32") -> jax.Array:
    rng = np.random.default_rng(shape)
    return jnp.asarray(rng.standard_normal(shape, np.float32), dtype)
