"""Trains a small classifier three times at each level, and hashes the weights.

The embedding's gradient races on a 910B at level 0, so no two runs agree. At level 1 all do.
"""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np

import jnpu

Weights = dict[str, jax.Array]


def loss(weights: Weights, tokens: jax.Array, labels: jax.Array) -> jax.Array:
    features = jnp.tanh(weights["embedding"][tokens].mean(1))
    log_probabilities = jax.nn.log_softmax(features @ weights["output"])
    return -log_probabilities[jnp.arange(len(labels)), labels].mean()


def train(weights: Weights, tokens: jax.Array, labels: jax.Array) -> tuple[Weights, jax.Array]:
    def step(weights: Weights, batch: tuple[jax.Array, jax.Array]) -> tuple[Weights, jax.Array]:
        value, gradient = jax.value_and_grad(loss)(weights, *batch)
        return jax.tree.map(lambda w, g: w - 2 * g, weights, gradient), value

    return jax.lax.scan(step, weights, (tokens, labels))


def digest(weights: Weights) -> str:
    raw = b"".join(np.asarray(weight).tobytes() for weight in weights.values())
    return hashlib.sha256(raw).hexdigest()[:16]


def main() -> None:
    rng = np.random.default_rng(0)
    weights = {"embedding": rng.normal(0, 0.3, (50, 32)), "output": rng.normal(0, 0.3, (32, 2))}
    tokens = rng.integers(50, size=(200, 64, 8))  # [steps, batch, length]
    labels = (tokens.mean(-1) > 24.5).astype(int)
    for level in (0, 1):
        device = jnpu.Device("ascend910b", level)
        for run in range(3):
            trained, losses = jnpu.emulate(train, device, key=run)(weights, tokens, labels)
            progress = f"loss {losses[0]:.3f} -> {losses[-1]:.3f}"
            print(f"level {level}, run {run}: {progress}, weights {digest(trained)}")


if __name__ == "__main__":
    main()
