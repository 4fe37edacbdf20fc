"""torch_npu's autocast lists, which follow CUDA's."""

from collections.abc import Callable
from typing import Any

import torch

from . import private
from .dispatch import map_tensors, tensors_in
from .rules.table import aten
from .tensor import NPU, NpuTensor

# fmt: off
_LOW_PRECISION = (
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d.input",
    "conv_transpose3d.input", "convolution", "prelu", "addmm", "addmv", "addr", "matmul", "einsum",
    "mm", "mv", "linear", "addbmm", "baddbmm", "bmm", "linalg_multi_dot", "linalg_vecdot",
    "scaled_dot_product_attention",
)
_FLOAT32 = (
    "acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log2", "log1p", "reciprocal",
    "rsqrt", "sinh", "tan", "pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar", "softplus",
    "layer_norm", "native_layer_norm", "group_norm", "cosine_similarity", "poisson_nll_loss",
    "cosine_embedding_loss", "nll_loss", "nll_loss2d", "hinge_embedding_loss", "kl_div", "l1_loss",
    "smooth_l1_loss", "huber_loss", "mse_loss", "margin_ranking_loss", "multilabel_margin_loss",
    "soft_margin_loss", "triplet_margin_loss", "multi_margin_loss",
    "binary_cross_entropy_with_logits", "dist", "pdist", "cdist", "renorm", "logsumexp",
)
_FLOAT32_UNLESS_TOLD = (
    "softmax.int", "log_softmax.int", "sum", "sum.dim_IntList", "prod", "prod.dim_int", "cumsum",
    "cumprod", "linalg_vector_norm", "linalg_matrix_norm", "norm.Scalar", "norm.ScalarOpt_dim",
)
_WIDEST = (
    "addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "grid_sampler", "index_put",
    "tensordot", "scatter_add",
)
# fmt: on

Choice = Callable[[private.Op, Any, Any], torch.dtype | None]


def _is_cast(x: torch.Tensor) -> bool:
    return isinstance(x, NpuTensor) and x.is_floating_point() and x.dtype != torch.float64


def _float32_unless_told(op: private.Op, args: Any, kwargs: Any) -> torch.dtype | None:
    is_told = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    return None if is_told else torch.float32


def _widest(op: private.Op, args: Any, kwargs: Any) -> torch.dtype | None:
    dtypes = {x.dtype for x in tensors_in((args, kwargs)) if _is_cast(x)}
    return torch.float32 if len(dtypes) > 1 else None


def _kernel(op: private.Op, choose: Choice) -> Callable[..., Any]:
    def cast_and_call(*args: Any, **kwargs: Any) -> Any:
        dtype = choose(op, args, kwargs)
        torch.set_autocast_enabled(NPU, False)
        try:
            if dtype is not None:
                args, kwargs = map_tensors(
                    lambda x: x.to(dtype) if _is_cast(x) else x, (args, kwargs)
                )
            return op(*args, **kwargs)
        finally:
            torch.set_autocast_enabled(NPU, True)

    return cast_and_call


def register(library: torch.library.Library) -> None:
    lists: dict[tuple[str, ...], Choice] = {
        _LOW_PRECISION: lambda *_: torch.get_autocast_dtype(NPU),
        _FLOAT32: lambda *_: torch.float32,
        _FLOAT32_UNLESS_TOLD: _float32_unless_told,
        _WIDEST: _widest,
    }
    for names, choose in lists.items():
        for name in names:
            packet, _, overload = name.partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            library.impl(op, _kernel(op, choose), private.AUTOCAST_KEY)
