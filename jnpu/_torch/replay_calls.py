"""The table of calls that can be replayed. A name in a dump selects from it, and does no more."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from . import replay_attention as attention
from . import replay_bounds as bounds
from . import replay_vendor as own
from . import vendor
from .replay_bounds import Bound, NotReplayableError


def _accept(*_: Any, **__: Any) -> None:
    pass


class Known(NamedTuple):
    """A call in the table.

    Attributes:
        bound: gives its slack. None if it rounds nothing, so that any other value is wrong.
        check: takes its arguments, and raises `NotReplayableError` if it must be skipped.
        results: how many of its tensors are judged, if a card leaves the others undefined.
    """

    function: Callable[..., Any]
    bound: Bound | None
    check: Callable[..., None] = _accept
    results: int | None = None


CALLS: dict[str, Known] = {}

# By msprobe's prefixes.
_PYTORCH = {"Torch": torch, "Tensor": torch.Tensor, "Functional": torch.nn.functional}


def _add(names: str, bound: Bound | None, check: Callable[..., None] = _accept) -> None:
    """Each name, in each of PyTorch's namespaces that has it."""
    for name in names.split():
        for prefix, namespace in _PYTORCH.items():
            function = getattr(namespace, name, None)
            if callable(function):
                CALLS[f"{prefix}.{name}"] = Known(function, bound, check)


def _add_vendors(names: str, bound: Bound | None, **fields: Any) -> None:
    for name in names.split():
        CALLS[f"NPU.{name}"] = Known(vendor.FUNCTIONS[name], bound, **fields)


def _check_activation(input: Any, inplace: bool = False) -> None:
    if inplace:
        raise NotReplayableError("it writes in place, so the dumped inputs may be its results")


def _check_dropout(
    input: Any, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True
) -> None:
    if p and training and train:
        raise NotReplayableError("it is random")


def _check_embedding(
    input: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any
) -> None:
    if max_norm:
        raise NotReplayableError("with max_norm it writes to its weight")


def _check_topk(
    input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> None:
    if not sorted:
        raise NotReplayableError("an unsorted topk may come in any order")


_add(
    """
    t transpose permute reshape view flatten squeeze unsqueeze contiguous clone expand expand_as
    repeat repeat_interleave cat concat stack split chunk unbind narrow flip roll tril triu pad
    gather index_select where masked_fill one_hot type_as float half bfloat16
    abs neg __neg__ sign floor ceil clamp clamp_min clamp_max maximum minimum amax amin
    eq ne lt le gt ge __eq__ __ne__ __lt__ __le__ __gt__ __ge__ isnan isinf isfinite all any
    __and__ __or__ __xor__ __invert__ logical_and logical_or logical_not bitwise_and bitwise_not
    """,
    None,
)
_add("relu", None, _check_activation)
_add("dropout", None, _check_dropout)
_add("embedding", None, _check_embedding)
_add("max min", bounds.extreme)
_add("argmax argmin", bounds.index_of_extreme)
_add("sort argsort", bounds.sort)
_add("topk", bounds.topk, _check_topk)

_add("add sub __add__ __radd__ __sub__ __rsub__", bounds.addition)
_add("addcmul addcdiv", bounds.scaled_addition)
_add("mul div true_divide __mul__ __rmul__ __div__ __truediv__ __rtruediv__", bounds.last_bit)
_add("square sqrt rsqrt reciprocal outer", bounds.last_bit)
_add("exp", bounds.exponential)
_add("pow __pow__", bounds.power)
_add("__rpow__", bounds.reflected_power)
_add("tanh sigmoid erf log log2 log1p expm1 softplus", bounds.near_zero)
_add("gelu sin cos", bounds.gated)
_add("silu", bounds.gated, _check_activation)

_add("sum mean", bounds.total)
_add("cumsum", bounds.running_total)
_add("matmul __matmul__ mm bmm mv dot", bounds.matmul)
_add("linear", bounds.linear)
_add("addmm baddbmm", bounds.addmm)
_add("einsum", bounds.einsum, bounds.check_einsum)
_add("conv1d conv2d", bounds.convolution)
_add("softmax", bounds.softmax)
_add("log_softmax", bounds.log_softmax)
_add("cross_entropy", bounds.cross_entropy)
_add("layer_norm", bounds.layer_norm)
_add("rms_norm", bounds.rms_norm)
_add("scaled_dot_product_attention", attention.attention, attention.check_attention)
_add("multi_head_attention_forward", attention.multi_head, attention.check_multi_head)

_add_vendors("npu_rms_norm", own.rms_norm)
_add_vendors("npu_gemma_rms_norm", own.gemma_rms_norm)
_add_vendors("npu_add_rms_norm", own.add_rms_norm)
_add_vendors("npu_layer_norm_eval", bounds.layer_norm)
_add_vendors("npu_swiglu", own.swiglu)
_add_vendors("npu_gelu fast_gelu", bounds.gated)
_add_vendors("npu_rotary_mul", own.rotary)
_add_vendors("npu_cross_entropy_loss", own.cross_entropy, results=2)
_add_vendors(
    "npu_fusion_attention npu_fused_infer_attention_score npu_fused_infer_attention_score_v2",
    own.attention,
    results=1,
)
_add_vendors("npu_moe_gating_top_k_softmax", own.softmax_gate)
_add_vendors("npu_moe_gating_top_k", own.gate, results=2)
_add_vendors("npu_moe_token_permute npu_moe_init_routing", None)
_add_vendors("npu_moe_init_routing_v2", own.codes, check=own.check_routing, results=2)
_add_vendors("npu_moe_token_unpermute npu_moe_finalize_routing", own.weighted_rows)
_add_vendors("npu_grouped_matmul", own.matmul, check=own.check_grouped_matmul)
_add_vendors("npu_quant_matmul", own.matmul)
_add_vendors("npu_weight_quant_batchmatmul", own.weight_quantized_matmul)
_add_vendors("npu_anti_quant", bounds.last_bit)
_add_vendors("npu_quantize npu_group_quant npu_dynamic_quant", own.codes)
_add_vendors("npu_dynamic_block_quant npu_dynamic_mx_quant", own.codes)
_add_vendors("npu_trans_quant_param npu_format_cast", None)
