"""The JAX language model of the examples, at the sizes of SmolLM2-135M."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import llama

__all__ = ["SMALL_MODEL", "llama"]

SMALL_MODEL = llama.Config(layers=30, width=576, hidden=1536, heads=9, kv_heads=3, vocabulary=49152)
