"""`jnpu selfcheck`: runs every op on fixed inputs, and compares digests with those that are shipped."""

import argparse
import functools
import hashlib
import importlib.resources
import json
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import ops, random
from .._chips.device import Device
from .._dtypes import BF16, F16, F32, F64
from .._emulate.transform import emulate
from .._numerics.elementwise import FUNCTIONS

TOY, OLD, A2, A5 = Device("toy"), Device("ascend310p"), Device("ascend910b"), Device("ascend950")


def _patterns(dtype: np.dtype, *shape: int, salt: str = "") -> np.ndarray:
    """Arbitrary bit patterns from a hash, which no NumPy release can change."""
    data = hashlib.shake_128(f"{shape}{salt}".encode()).digest(math.prod(shape) * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(shape)


def _values(*shape: int, dtype: np.dtype = F32, salt: str = "") -> np.ndarray:
    """Values in [-2, 2)."""
    return np.ldexp(_patterns(np.dtype("<i4"), *shape, salt=salt).astype(F32), -30).astype(dtype)


def _index(*shape: int) -> np.ndarray:
    return (_patterns(np.dtype("u1"), *shape) % 5).astype(np.int32)


def _elementary(device: Device) -> Any:
    x, y = (
        np.concatenate(
            [_patterns(F32, 4096, salt=salt), _values(4096, salt=salt), 20 * _values(999)]
        )
        for salt in "xy"
    )
    binary = ("add", "sub", "mul", "div", "pow", "atan2")
    names = [
        name for name in FUNCTIONS if name not in ("fma", "log2")
    ]  # JAX 0.10 has no such primitives.
    return emulate(
        lambda x, y: [getattr(lax, name)(*(x, y)[: 1 + (name in binary)]) for name in names], device
    )(x, y)


def _arithmetic() -> Any:
    def each(dtype: np.dtype, device: Device) -> list[jax.Array]:
        a, b = _patterns(dtype, 4096), _patterns(dtype, 4096, salt="b")
        return [op(a, b, device=device) for op in (ops.sub, ops.mul, ops.real_div)] + [
            ops.add(a, 0.1, device=device),
            ops.div(a, 3.0, device=device, rounding_mode="floor"),
        ]

    return each(F16, OLD), each(BF16, A5), each(F64, A2)


def _model_loss(weights: dict[str, jax.Array], tokens: jax.Array) -> jax.Array:
    """It avoids tanh and division by a variable: JAX versions write those derivatives differently."""
    x = weights["embedding"][tokens]
    x = x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)
    scores = x @ x.T / 48
    attention = jnp.exp(scores - jnp.log(jnp.exp(scores).sum(-1, keepdims=True)))
    x = x + jax.nn.silu(attention @ x) @ weights["mix"] / 8
    logits = x @ weights["embedding"].T / 8
    return (jnp.log(jnp.exp(logits).sum(-1)) - logits[jnp.arange(len(tokens)), tokens]).mean()


def _matmul(device: Device, dtype: np.dtype, m: int, k: int, n: int) -> Any:
    return ops.matmul(
        _values(m, k, dtype=dtype),
        _values(k, n, dtype=dtype),
        bias=_values(n),
        device=device,
        out_dtype=F32,
    )


CASES: dict[str, Callable[[], Any]] = {
    "matmul, rotated": functools.partial(_matmul, A2, BF16, 130, 4100, 260),
    "matmul, split": functools.partial(_matmul, A2, F32, 3, 9216, 40),
    "matmul, stream-K": functools.partial(_matmul, A5, F32, 40, 8200, 100),
    "matmul, HF32": functools.partial(_matmul, Device("ascend950", hf32=True), F32, 5, 300, 20),
    "sum and mean": lambda: (
        ops.sum(_values(3, 40000), -1, device=A2),
        ops.mean(_values(70, 33), device=TOY),
    ),
    "cumsum": lambda: ops.cumsum(_values(2, 300), device=TOY),
    "softmax": lambda: [
        op(50 * _values(9, 700), device=A2) for op in (ops.softmax, ops.log_softmax)
    ],
    "norms": lambda: [
        op(_values(9, 700), _values(700), device=A2) for op in (ops.rms_norm, ops.layer_norm)
    ],
    "attention": lambda: ops.attention(
        _values(4, 9, 16), *_values(2, 2, 70, 16), device=TOY, causal=True
    ),
    "conv2d": lambda: ops.conv2d(_values(2, 5, 9, 9), _values(4, 5, 3, 3), device=A2, padding=1),
    "index_add": lambda: ops.index_add(
        _values(5, 8, dtype=F16), _index(99), _values(99, 8, dtype=F16), device=A2, key=1
    ),
    "scatter_add": lambda: ops.scatter_add(
        _values(5, 8), _index(99, 8), _values(99, 8), device=A5, key=1
    ),
    "all_reduce": lambda: ops.all_reduce(_values(8, 99, dtype=BF16), device=A2, key=1),
    "reduce_scatter": lambda: ops.reduce_scatter(_values(8, 64), device=A5),
    "arithmetic": _arithmetic,
    "functions, subnormals kept": functools.partial(_elementary, A2),
    "functions, subnormals flushed": functools.partial(_elementary, A5),
    "random, linear": lambda: (
        random.stateless_random_normal_v3(9999, 1, [2, 3], 0.3, 1.7, device=A5),
        random.stateless_random_uniform_v3(9999, 1, [2, 3], -1.7, 3.3, device=A5),
        random.stateless_dropout_gen_mask(9999, 1, 4, 0.9, device=A5),
    ),
    "random, strided": lambda: (
        random.stateless_normal(9999, 1, 4, 0.3, 1.7, device=A5),
        random.stateless_uniform(9999, 1, 4, -1.7, 3.3, device=A5),
        random.stateless_bernoulli(9999, 1, 4, 0.3, device=A5),
    ),
    "model, forward and backward": lambda: emulate(jax.value_and_grad(_model_loss), TOY, key=1)(
        {"embedding": _values(40, 48), "mix": _values(48, 48)}, _index(50)
    ),
}


def _digest(case: Callable[[], Any]) -> str:
    return hashlib.sha256(
        b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(case()))
    ).hexdigest()[:16]


def run(options: argparse.Namespace) -> int:
    if options.print:
        print(json.dumps({name: _digest(case) for name, case in CASES.items()}, indent=2))
        return 0
    shipped = json.loads(
        importlib.resources.files(__package__).joinpath("digests.json").read_text()
    )
    differing = 0
    for name, case in CASES.items():
        digest = _digest(case)
        differing += digest != shipped[name]
        print(
            f"{name:32}{digest}  {'ok' if digest == shipped[name] else f'DIFFERS from {shipped[name]}'}",
            flush=True,
        )
    print(
        f"{len(CASES) - differing} of {len(CASES)} digests match on JAX {jax.__version__}, {jax.default_backend()}."
    )
    return int(differing > 0)
