"""Trains a small classifier three times at each level, and hashes the weights.

The embedding's gradient races on a 910B at level 0, so no two runs agree. At level 1 all do.
"""

import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jnpu

Weights = dict[str, Any]


def loss(weights: Weights, tokens: jax.Array, labels: jax.Array) -> jax.Array:
    logits = jnp.tanh(weights["embedding"][tokens].mean(1)) @ weights["output"]
    return -jax.nn.log_softmax(logits)[jnp.arange(len(labels)), labels].mean()


def train(weights: Weights, tokens: jax.Array, labels: jax.Array) -> tuple[Weights, jax.Array]:
    def step(weights: Weights, batch: tuple[jax.Array, jax.Array]) -> tuple[Weights, jax.Array]:
        value, gradient = jax.value_and_grad(loss)(weights, *batch)
        return jax.tree.map(lambda w, g: w - 2 * g, weights, gradient), value

    return jax.lax.scan(step, weights, (tokens, labels))


def main() -> None:
    rng = np.random.default_rng(0)
    weights = {
        name: rng.normal(0, 0.3, shape)
        for name, shape in (("embedding", (50, 32)), ("output", (32, 2)))
    }
    tokens = rng.integers(50, size=(200, 64, 8))
    labels = (tokens.mean(-1) > 24.5).astype(int)
    for level in (0, 1):
        for run in range(3):
            trained, losses = jnpu.emulate(train, jnpu.Device("ascend910b", level), key=run)(
                weights, tokens, labels
            )
            digest = hashlib.sha256(
                b"".join(np.asarray(w).tobytes() for w in trained.values())
            ).hexdigest()
            print(
                f"level {level}, run {run}: loss {losses[0]:.3f} -> {losses[-1]:.3f}, weights {digest[:16]}"
            )


if __name__ == "__main__":
    main()
