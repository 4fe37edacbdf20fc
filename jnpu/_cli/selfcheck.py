"""`jnpu selfcheck`: runs every op on fixed inputs, and compares digests with the shipped ones."""

import argparse
import functools
import hashlib
import importlib.resources
import json
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from .. import ops, random
from .._chips.device import Device
from .._dtypes import BF16, F16, F32, F64
from .._emulate.transform import emulate
from .._errors import MissingExtraError
from .._from_torch import from_torch, torch_side
from .._numerics.elementwise import FUNCTIONS
from . import check_serving
from .check_inputs import A2, A5, OLD, TOY, index, patterns, values
from .status import Status

_BINARY = ("add", "sub", "mul", "div", "pow", "atan2")
_WITHOUT_PRIMITIVE = ("fma", "log2")  # In JAX 0.10.


def _elementary(device: Device) -> list[jax.Array]:
    def operand(salt: str) -> np.ndarray:
        anything = patterns(F32, 4096, salt=salt)
        small = values(4096, salt=salt)
        large = 20 * values(999)
        return np.concatenate([anything, small, large])

    def every_function(x: ArrayLike, y: ArrayLike) -> list[jax.Array]:
        results = []
        for name in FUNCTIONS:
            if name not in _WITHOUT_PRIMITIVE:
                operands = (x, y) if name in _BINARY else (x,)
                results.append(getattr(lax, name)(*operands))
        return results

    return emulate(every_function, device)(operand("x"), operand("y"))


def _arithmetic() -> list[jax.Array]:
    results = []
    for dtype, device in ((F16, OLD), (BF16, A5), (F64, A2)):
        a = patterns(dtype, 4096)
        b = patterns(dtype, 4096, salt="b")
        results += [
            ops.sub(a, b, device=device),
            ops.mul(a, b, device=device),
            ops.real_div(a, b, device=device),
            ops.add(a, 0.1, device=device),
            ops.div(a, 3.0, device=device, rounding_mode="floor"),
        ]
    return results


def _model_loss(weights: dict[str, jax.Array], tokens: jax.Array) -> jax.Array:
    """Avoids tanh and division by a variable, whose derivatives differ between JAX versions."""
    x = weights["embedding"][tokens]
    x = x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)
    scores = x @ x.T / 48
    attention = jnp.exp(scores - jnp.log(jnp.exp(scores).sum(-1, keepdims=True)))
    x = x + jax.nn.silu(attention @ x) @ weights["mix"] / 8
    logits = x @ weights["embedding"].T / 8
    log_total = jnp.log(jnp.exp(logits).sum(-1))
    picked = logits[jnp.arange(len(tokens)), tokens]
    return (log_total - picked).mean()


def _model() -> tuple[jax.Array, dict[str, jax.Array]]:
    weights = {"embedding": values(40, 48), "mix": values(48, 48)}
    loss_and_gradient = emulate(jax.value_and_grad(_model_loss), TOY, key=1)
    return loss_and_gradient(weights, index(50))


def _torch_model() -> list[jax.Array]:
    model = torch_side("selfcheck")
    weights = [values(*shape) for shape in model.WEIGHT_SHAPES]
    return emulate(from_torch(model.train), A2, key=1)(weights, index(2, 25).astype(np.int64))


def _matmul(device: Device, dtype: np.dtype, m: int, k: int, n: int) -> jax.Array:
    a = values(m, k, dtype=dtype)
    b = values(k, n, dtype=dtype)
    return ops.matmul(a, b, bias=values(n), device=device, out_dtype=F32)


CASES: dict[str, Callable[[], Any]] = {
    "matmul, rotated": functools.partial(_matmul, A2, BF16, 130, 4100, 260),
    "matmul, split": functools.partial(_matmul, A2, F32, 3, 9216, 40),
    "matmul, stream-K": functools.partial(_matmul, A5, F32, 40, 8200, 100),
    "matmul, racing": lambda: ops.matmul(
        values(2, 4096), values(128, 4096), transpose_b=True, device=A2, key=1
    ),
    "matmul, HF32": functools.partial(_matmul, Device("ascend950", hf32=True), F32, 5, 300, 20),
    "sum and mean": lambda: (
        ops.sum(values(3, 40000), -1, device=A2),
        ops.mean(values(70, 33), device=TOY),
    ),
    "sum, rows sharing a buffer": lambda: ops.sum(values(33, 4096), -1, device=A5),
    "cumsum": lambda: ops.cumsum(values(2, 300), device=TOY),
    "softmax": lambda: [
        op(50 * values(9, 700), device=A2) for op in (ops.softmax, ops.log_softmax)
    ],
    "norms": lambda: [
        op(values(9, 700), values(700), device=A2) for op in (ops.rms_norm, ops.layer_norm)
    ],
    "attention": lambda: ops.attention(
        values(4, 9, 16), *values(2, 2, 70, 16), device=TOY, causal=True
    ),
    "attention, decoding": lambda: ops.attention(
        values(2, 1, 16, dtype=F16), *values(2, 1, 2100, 16, dtype=F16), device=A2
    ),
    "attention, training": lambda: ops.attention(
        values(1, 9, 16, dtype=BF16),
        *values(2, 1, 1100, 16, dtype=BF16),
        device=A2,
        kernel="training",
    ),
    "grouped_matmul": lambda: ops.grouped_matmul(
        values(20, 70, dtype=BF16), values(3, 70, 9, dtype=BF16), np.array([7, 0, 12]), device=A2
    ),
    "solve, pool and batch norm": lambda: (
        ops.solve_triangular(values(9, 9), values(9, 4), device=A5),
        ops.avg_pool(values(2, 9, 9), (3, 3), device=A5),
        ops.batch_norm(values(70, 3), device=A5),
    ),
    "conv2d": lambda: ops.conv2d(values(2, 5, 9, 9), values(4, 5, 3, 3), device=A2, padding=1),
    "index_add": lambda: ops.index_add(
        values(5, 8, dtype=F16), index(99), values(99, 8, dtype=F16), device=A2, key=1
    ),
    "scatter_add": lambda: ops.scatter_add(
        values(5, 8), index(99, 8), values(99, 8), device=A5, key=1
    ),
    "all_reduce": lambda: ops.all_reduce(values(8, 99, dtype=BF16), device=A2, key=1),
    "reduce_scatter": lambda: ops.reduce_scatter(values(8, 64), device=A5),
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
    **check_serving.CASES,
    "model, forward and backward": _model,
    "PyTorch model, in training": _torch_model,
}


def _digest(case: Callable[[], Any]) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(case()):
        digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()[:16]


def run(options: argparse.Namespace) -> Status:
    if options.print:
        print(json.dumps({name: _digest(case) for name, case in CASES.items()}, indent=2))
        return Status.OK

    file = importlib.resources.files(__package__) / "digests.json"
    shipped = json.loads(file.read_text(encoding="utf-8"))
    matching = 0
    skipped = 0
    for name, case in CASES.items():
        try:
            digest = _digest(case)
        except MissingExtraError:
            skipped += 1
            print(f"{name:32}not run, since PyTorch is not installed")
            continue
        if digest == shipped[name]:
            matching += 1
            verdict = "ok"
        else:
            verdict = f"DIFFERS from {shipped[name]}"
        print(f"{name:32}{digest}  {verdict}", flush=True)
    host = f"JAX {jax.__version__}, {jax.default_backend()}"
    tried = len(CASES) - skipped
    print(f"{matching} of {tried} digests match on {host}.")
    return Status.OK if matching == tried else Status.FOUND
