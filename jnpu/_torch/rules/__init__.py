"""The rules for aten ops. Importing a module here adds its rules to the tables."""

from . import attention, convolution, elementwise, indexing, matmuls, moves, norms, reductions

__all__ = [
    "attention",
    "convolution",
    "elementwise",
    "indexing",
    "matmuls",
    "moves",
    "norms",
    "reductions",
]
