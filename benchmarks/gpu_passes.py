"""Lowers workloads for CUDA, which needs no GPU, and counts how many loop passes each would run.

Each pass costs a GPU several kernel launches, whatever its size.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from harness import A2, Function
from jax.extend.mlir import ir
from jax.interpreters import mlir
from small_model import SMALL_MODEL, llama

import jnpu
from jnpu import ops


def _children(op: Any) -> Iterator[Any]:
    for region in op.regions:
        for block in region.blocks:
            yield from (each.operation for each in block.operations)


def _trips(loop: Any) -> int | None:
    """JAX's counted loops start at 0, and compare with a constant."""
    *_, compare, _ = (each.operation for each in loop.regions[0].blocks[0].operations)
    if compare.name != "stablehlo.compare":
        return None
    limit = compare.operands[1].owner
    if getattr(limit, "name", None) != "stablehlo.constant":
        return None
    return int(re.findall(r"dense<(\d+)>", str(limit.attributes["value"]))[0])


def loop_passes(fn: Function, *args: Any) -> tuple[int, int]:
    """The passes of counted loops, and how many loops are entered whose count follows the data."""
    exported = jax.export.export(jax.jit(fn), platforms=["cuda"])(*args)
    module = ir.Module.parse(exported.mlir_module(), mlir.make_ir_context())
    functions = {
        each.attributes["sym_name"].value: each
        for each in _children(module.operation)
        if "sym_name" in each.attributes
    }

    def count(op: Any) -> tuple[int, int]:
        if op.name == "func.call":
            return count(functions[op.attributes["callee"].value])
        inside = [count(each) for each in _children(op)]
        passes, uncounted = sum(each[0] for each in inside), sum(each[1] for each in inside)
        if op.name != "stablehlo.while":
            return passes, uncounted
        trips = _trips(op)
        return (
            (passes, uncounted + 1) if trips is None else (trips * (1 + passes), trips * uncounted)
        )

    return count(functions["main"])


def workloads() -> dict[str, tuple[Any, ...]]:
    def bf16(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    matmul = functools.partial(ops.matmul, device=A2)
    step = jnpu.emulate(functools.partial(llama.forward, SMALL_MODEL), A2)
    cache = jax.eval_shape(lambda: llama.empty_cache(SMALL_MODEL, 1, 128))
    index = jax.ShapeDtypeStruct((16384,), jnp.int32)

    lookup = jax.grad(lambda table, tokens, weights: (table[tokens] * weights).sum())

    def one_run(key: jax.Array, *args: jax.Array) -> jax.Array:
        return jnpu.emulate(lookup, A2.at_level(0), key)(*args)

    runs = jax.vmap(one_run, (0, None, None, None)), jnp.zeros((1000, 2), jnp.uint32)
    return {
        "135M decoding step": (
            step,
            llama.weight_shapes(SMALL_MODEL),
            jnp.ones((1, 1), int),
            cache,
            jnp.int32(0),
        ),
        "1 x 4096 x 4096": (matmul, bf16(1, 4096), bf16(4096, 4096)),
        "8 x 11008 x 4096": (matmul, bf16(8, 11008), bf16(11008, 4096)),
        "4096 cubed": (matmul, bf16(4096, 4096), bf16(4096, 4096)),
        "attention, 1 query, 4096 keys": (
            functools.partial(ops.attention, device=A2),
            bf16(32, 1, 128),
            *[bf16(32, 4096, 128)] * 2,
        ),
        "index_add, 16384 rows": (
            functools.partial(ops.index_add, device=A2),
            bf16(1024, 1024),
            index,
            bf16(16384, 1024),
        ),
        "1,000 runs of the sweep": (
            *runs,
            jnp.ones((8, 32)),
            jnp.arange(512) % 8,
            jnp.ones((512, 32)),
        ),
    }


def gpu_passes() -> None:
    print(f"{'lowered for CUDA':40}{'passes':>8}  loops that follow the data")
    for name, (fn, *args) in workloads().items():
        passes, uncounted = loop_passes(fn, *args)
        print(f"{name:40}{passes:8}  {uncounted}", flush=True)
