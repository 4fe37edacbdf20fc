"""Audits an 80-layer, 8192-wide Llama-style model from its shapes alone.

python examples/audit_llama.py [LAYERS]

The layers are unrolled, as most ports write them, so the audit walks every one.
"""

import sys
import time

import jax
import llama

import jnpu


def audit(soc: str, layers: int = 80) -> jnpu.Report:
    config = llama.Config(layers, width=8192, hidden=28672, heads=64, kv_heads=8, vocabulary=128256)

    def model(weights: llama.Weights, tokens: jax.Array) -> jax.Array:
        return llama.forward(config, weights, tokens, unroll=True)[0]

    tokens = jax.ShapeDtypeStruct((4, 16), "int32")
    return jnpu.audit(
        model,
        llama.weight_shapes(config),
        tokens,
        device=jnpu.Device(soc, level=1),
        in_axes=(None, 0),
    )


if __name__ == "__main__":
    for soc in ("ascend910b", "ascend950"):
        start = time.perf_counter()
        print(
            audit(soc, *map(int, sys.argv[1:])),
            f"Audited in {time.perf_counter() - start:.1f} s.\n",
            sep="\n\n",
        )
