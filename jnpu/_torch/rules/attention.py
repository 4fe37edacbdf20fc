"""The ops that aten lacks: fused attention, and the all-reduce of tensor parallelism."""

from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array

from ... import ops
from .table import Call, rule

_library = torch.library.Library("jnpu", "DEF")
_ATTENTION = "Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float? scale"
_library.define(f"attention({_ATTENTION}) -> Tensor")
_library.define(f"attention_backward(Tensor cotangent, {_ATTENTION}) -> (Tensor, Tensor, Tensor)")
_library.define("all_reduce(Tensor ranks) -> Tensor")
own: Any = torch.ops.jnpu


@rule(own.attention.default, typed_by_torch=False)
def attention(
    call: Call, q: Array, k: Array, v: Array, mask: Array | None, causal: bool, scale: float | None
) -> Array:
    """`causal` is PyTorch's: the first query sees the first key."""
    queries, keys = q.shape[-2], k.shape[-2]
    if causal and queries != keys:
        triangle = jnp.tri(queries, keys, dtype=bool)
        mask = triangle if mask is None else mask & triangle
        causal = False
    options: dict[str, Any] = {"mask": mask, "causal": causal, "scale": scale}
    return ops.attention(q, k, v, device=call.device, kernel="training", **options)


@rule(own.attention_backward.default, typed_by_torch=False)
def attention_backward(
    call: Call, cotangent: Array, q: Array, k: Array, v: Array, *rest: Any
) -> Any:
    _, pull_back = jax.vjp(lambda q, k, v: attention(call, q, k, v, *rest), q, k, v)
    return pull_back(cotangent)


@rule(own.all_reduce.default, typed_by_torch=False)
def all_reduce(call: Call, ranks: Array) -> Array:
    return ops.all_reduce(ranks, device=call.device)


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _attention_gradients(ctx: Any, cotangent: torch.Tensor) -> tuple[Any, ...]:
    return *own.attention_backward(cotangent, *ctx.saved_tensors, *ctx.options), None, None, None


def _save_ranks(ctx: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
    ctx.shape = inputs[0].shape


torch.library.register_autograd(
    "jnpu::attention", _attention_gradients, setup_context=_save_attention, lib=_library
)
torch.library.register_autograd(
    "jnpu::all_reduce",
    lambda ctx, cotangent: cotangent.expand(ctx.shape),
    setup_context=_save_ranks,
    lib=_library,
)
