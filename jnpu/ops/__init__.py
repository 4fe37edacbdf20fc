"""Ops that compute as a chip does. Each takes its `Device` as the keyword `device`.

They work eagerly and under `jit`, `vmap`, `grad` and `scan`. `vmap` of an op is many separate
launches, so the mapped size cannot change the order of additions.
"""

from ._activations import gelu, rotary, swiglu
from ._add_norm import add_rms_norm
from ._arithmetic import add, div, mul, real_div, sub
from ._attention import attention
from ._batch_norm import batch_norm
from ._collectives import all_reduce, reduce_scatter
from ._conv import conv2d
from ._cumsum import cumsum
from ._grouped import grouped_matmul
from ._matmul import matmul
from ._moe import moe_permute, moe_unpermute
from ._moe_gate import moe_gate
from ._mx import mx_quantize
from ._norm import layer_norm, rms_norm
from ._pool import avg_pool
from ._quantize import dequantize, dynamic_quantize, quantize
from ._quantized_matmul import quantized_matmul
from ._scatter import index_add, scatter_add
from ._softmax import log_softmax, softmax
from ._solve import solve_triangular
from ._sum import mean, sum
from ._weight_quantized import weight_quantized_matmul

__all__ = [
    "add",
    "add_rms_norm",
    "all_reduce",
    "attention",
    "avg_pool",
    "batch_norm",
    "conv2d",
    "cumsum",
    "dequantize",
    "div",
    "dynamic_quantize",
    "gelu",
    "grouped_matmul",
    "index_add",
    "layer_norm",
    "log_softmax",
    "matmul",
    "mean",
    "moe_gate",
    "moe_permute",
    "moe_unpermute",
    "mul",
    "mx_quantize",
    "quantize",
    "quantized_matmul",
    "real_div",
    "reduce_scatter",
    "rms_norm",
    "rotary",
    "scatter_add",
    "softmax",
    "solve_triangular",
    "sub",
    "sum",
    "swiglu",
    "weight_quantized_matmul",
]
