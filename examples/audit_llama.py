"""Audits an 80-layer, 8192-wide Llama-style model from its shapes alone.

python examples/audit_llama.py [LAYERS]

The layers are unrolled, as most ports write them, so the audit walks every one.
"""

import argparse
import time

import jax
import llama

import jnpu


def audit(soc: str, layers: int = 80) -> jnpu.Report:
    config = llama.Config(layers, width=8192, hidden=28672, heads=64, kv_heads=8, vocabulary=128256)

    def model(weights: llama.Weights, tokens: jax.Array) -> jax.Array:
        return llama.forward(config, weights, tokens, unroll=True)[0]

    tokens = jax.ShapeDtypeStruct((4, 16), "int32")
    device = jnpu.Device(soc, level=1)
    weights = llama.weight_shapes(config)
    return jnpu.audit(
        model, weights, tokens, device=device, in_axes=(None, 0), length_axes=(None, 1)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", type=int, nargs="?", default=80)
    options = parser.parse_args()
    for soc in ("ascend910b", "ascend950"):
        start = time.perf_counter()
        report = audit(soc, options.layers)
        elapsed = time.perf_counter() - start
        print(f"{report}\n\nAudited in {elapsed:.1f} s.\n")


if __name__ == "__main__":
    main()
