"""Which aten ops round nothing, so that PyTorch's CPU kernels give every chip's result."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from . import private

# fmt: off
_EXACT = frozenset({
    # New arrays
    "empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided", "zeros_like",
    "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "fill", "zero", "eye", "resize",
    "set",
    # Copies
    "clone", "copy", "_unsafe_view", "cat", "stack", "block_diag", "flip", "roll", "rot90",
    "repeat", "tril", "triu", "diag_embed", "constant_pad_nd", "reflection_pad1d",
    "reflection_pad2d", "reflection_pad3d", "replication_pad1d", "replication_pad2d",
    "replication_pad3d", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "im2col",
    "upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "_upsample_nearest_exact1d",
    "_upsample_nearest_exact2d", "_upsample_nearest_exact3d", "select_backward", "slice_backward",
    "diagonal_backward", "select_scatter", "slice_scatter", "diagonal_scatter",
    "as_strided_scatter", "unsafe_split", "complex", "_conj_physical",
    # Indexing
    "index", "_unsafe_index", "index_select", "embedding", "gather", "take", "masked_select",
    "masked_fill", "masked_scatter", "masked_scatter_backward", "index_fill", "index_copy", "where",
    "nonzero", "nonzero_static", "count_nonzero",
    # Tests
    "eq", "ne", "lt", "le", "gt", "ge", "equal", "isnan", "isinf", "isposinf", "isneginf",
    "signbit", "logical_and", "logical_or", "logical_xor", "logical_not", "any", "all", "isin",
    "is_same_size", "_assert_async", "_local_scalar_dense",
    # Signs, whole parts and limits
    "neg", "sign", "copysign", "floor", "ceil", "trunc", "frac", "fmod", "frexp", "nextafter",
    "heaviside", "nan_to_num", "clamp", "clamp_min", "clamp_max", "relu", "threshold",
    "threshold_backward", "hardtanh", "hardtanh_backward", "hardshrink", "hardshrink_backward",
    # Sorting and selecting
    "maximum", "minimum", "fmax", "fmin", "max", "min", "amax", "amin", "aminmax", "argmax",
    "argmin", "cummax", "cummin", "sort", "topk", "kthvalue", "median", "nanmedian", "mode",
    "searchsorted", "bucketize", "_unique2", "unique_dim", "unique_consecutive",
    "max_pool2d_with_indices", "max_pool3d_with_indices", "adaptive_max_pool2d",
    "adaptive_max_pool3d",
})
# fmt: on
_WRITE_BY_INDEX = ("index_put", "_index_put_impl", "_unsafe_index_put", "put", "index_copy")
_ACCUMULATE = 3  # The position of that flag.


@functools.cache
def _always_exact(op: private.Op) -> bool:
    if op.namespace != "aten":
        return op.is_view
    if op.is_view or {torch.Tag.view_copy, torch.Tag.inplace_view} & set(op.tags):
        return True
    name = private.base_name(op)
    options = dict(private.parameters(op))
    if name in ("round", "scatter"):
        return "decimals" not in options and "reduce" not in options
    return name in _EXACT


_base_name = functools.cache(private.base_name)


def is_exact(op: private.Op, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the op rounds nothing even on floats."""
    if _always_exact(op):
        return True
    name = _base_name(op)
    if name in ("abs", "sgn"):
        return not args[0].is_complex()
    if name in _WRITE_BY_INDEX:
        return not (args[_ACCUMULATE] if len(args) > _ACCUMULATE else kwargs.get("accumulate"))
    return False
