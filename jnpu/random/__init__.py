"""The chip's stateless Philox ops, and a generator that calls them as torch_npu does.

Uniforms are specified to the bit. Normals are the same on every host, but the last bits of the
chip's logarithm, sine and cosine are not published: compare them within 4e-6.
"""

from ._generator import Generator
from ._ops import (
    stateless_bernoulli,
    stateless_dropout_gen_mask,
    stateless_normal,
    stateless_random_normal_v2,
    stateless_random_normal_v3,
    stateless_random_uniform_v2,
    stateless_random_uniform_v3,
    stateless_uniform,
)
from ._tiling import Tiling, tiling
from ._words import uint32_pair

__all__ = [
    "Generator",
    "Tiling",
    "stateless_bernoulli",
    "stateless_dropout_gen_mask",
    "stateless_normal",
    "stateless_random_normal_v2",
    "stateless_random_normal_v3",
    "stateless_random_uniform_v2",
    "stateless_random_uniform_v3",
    "stateless_uniform",
    "tiling",
    "uint32_pair",
]
