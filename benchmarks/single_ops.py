"""Single ops under `jit`, at large sizes."""

import functools
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from harness import A2, A5, Function, jitted, normal, report

import jnpu
from jnpu import Device, ops


class Product(NamedTuple):
    m: int
    k: int
    n: int
    dtype: str
    device: Device
    transposed: bool = False


PRODUCTS = [
    Product(1024, 1024, 1024, "float16", A2),
    Product(1024, 1024, 1024, "bfloat16", A2),
    Product(1024, 1024, 1024, "bfloat16", A2, transposed=True),
    Product(1024, 1024, 1024, "float32", A2),
    Product(1024, 1024, 1024, "float32", A5),
    Product(1024, 1024, 1024, "float32", Device("ascend950", hf32=True)),
    *(Product(1024, 4096, 1024, "bfloat16", A2.at_level(level)) for level in range(4)),
    Product(256, 9216, 512, "bfloat16", A2),
    Product(256, 9216, 512, "bfloat16", A5),
    Product(2560, 4096, 1024, "bfloat16", A5),
    Product(1000, 777, 1531, "bfloat16", A2),
    Product(1, 4096, 4096, "bfloat16", A2),
    Product(1, 4096, 4096, "bfloat16", A2, transposed=True),
    Product(1, 4096, 4096, "float16", A5),
    Product(8, 11008, 4096, "bfloat16", A2),
    Product(8, 11008, 4096, "bfloat16", A2, transposed=True),
    Product(8, 11008, 4096, "float16", A5),
]


def _time_product(product: Product) -> None:
    m, k, n, dtype, device, transposed = product
    op = functools.partial(ops.matmul, device=device, transpose_b=transposed)
    a = normal(m, k, dtype=dtype)
    b = normal(n, k, dtype=dtype) if transposed else normal(k, n, dtype=dtype)

    chip = device.soc.family.removeprefix("ascend")
    words = [f"{m}x{k}x{n}", "hf32" if device.hf32 else dtype, chip, f"L{device.level}"]
    stage = jnpu.plan(op, a, b).stages[0]
    if stage.tail:
        words.append("tail")
    elif not stage.uniform:
        words.append("rotated")
    elif stage.order.span:
        words.append("split")
    if transposed:
        words.append("transposed")
    report(" ".join(words), jitted(op, a, b), jitted(jnp.dot, normal(m, k), normal(k, n)))


def matmul() -> None:
    for product in PRODUCTS:
        _time_product(product)


def _on_same_inputs(name: str, ours: Function, plain: Function, *args: jax.Array) -> None:
    report(name, jitted(ours, *args), jitted(plain, *args))


def rows() -> None:
    x = normal(2048, 4096)
    row_sum = functools.partial(ops.sum, axis=-1, device=A2)
    softmax = functools.partial(ops.softmax, device=A2)
    emulated_softmax = jnpu.emulate(jax.nn.softmax, A2)
    _on_same_inputs("sum [2048,4096]", row_sum, lambda x: x.sum(-1), x)
    _on_same_inputs("softmax [2048,4096]", softmax, jax.nn.softmax, x)
    _on_same_inputs("emulated softmax [2048,4096]", emulated_softmax, jax.nn.softmax, x)

    dividend = normal(2**22)
    divisor = dividend + 3
    for device in (A2, A5):
        divide = functools.partial(ops.div, device=device)
        _on_same_inputs(f"div 2^22 {device.soc.family}", divide, jnp.divide, dividend, divisor)


def random() -> None:
    count = 2**22
    key = jax.random.key(0, impl="philox4x32")
    seed = jnpu.random.uint32_pair(0)
    offset = jnpu.random.uint32_pair(0)
    counter = np.zeros(4, "uint32")

    def time_draw(op: Function, args: tuple[object, ...], plain: Function, note: str = "") -> None:
        ours = functools.partial(op, count, device=A5)
        theirs = functools.partial(plain, shape=(count,))
        report(f"{op.__name__} 2^22{note}", jitted(ours, *args), jitted(theirs, key))

    scaled_uniform = functools.partial(jax.random.uniform, minval=-1.7, maxval=3.3)
    time_draw(jnpu.random.stateless_random_normal_v2, (seed, counter), jax.random.normal)
    time_draw(jnpu.random.stateless_normal, (seed, offset), jax.random.normal)
    time_draw(jnpu.random.stateless_random_uniform_v2, (seed, counter), jax.random.uniform)
    time_draw(
        jnpu.random.stateless_uniform, (seed, offset, -1.7, 3.3), scaled_uniform, ", on [-1.7, 3.3)"
    )
    time_draw(jnpu.random.stateless_uniform, (seed, offset), jax.random.uniform)


_ON_SOME_CORES = """
import os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import functools, harness, jnpu
m, k, n = map(int, sys.argv[2:])
a, b = harness.normal(m, k, dtype="bfloat16"), harness.normal(k, n, dtype="bfloat16")
matmul = functools.partial(jnpu.ops.matmul, device=harness.A2)
print(*harness.fastest(harness.jitted(matmul, a, b), budget=2))
"""


def _seconds_on(cores: int, sizes: tuple[int, int, int]) -> float:
    command = [sys.executable, "-c", _ON_SOME_CORES, *map(str, (cores, *sizes))]
    return float(subprocess.check_output(command, cwd=Path(__file__).parent))


def cores() -> None:
    """Rotated matmuls on one core and on two, in processes that take turns. Needs Linux."""
    for sizes in ((1024, 4096, 1024), (8, 11008, 4096)):
        turns = [(_seconds_on(1, sizes), _seconds_on(2, sizes)) for _ in range(3)]
        one, two = map(min, zip(*turns))
        print(f"{sizes}: {one * 1e3:.1f} ms on one core, {one / two:.2f} times as fast on two")
