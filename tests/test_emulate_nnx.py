import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal

from jnpu import ArgumentError, Device, emulate

nnx = pytest.importorskip(
    "flax.nnx", reason="this Flax does not support this JAX", exc_type=ImportError
)
pytestmark = pytest.mark.usefixtures("everyday_promotion")
DEVICE, X = Device("ascend950", 1), normal(0, 4, 6)


def test_a_flax_nnx_module_is_a_function():
    model = nnx.Sequential(
        nnx.Linear(6, 8, rngs=nnx.Rngs(0)), nnx.gelu, nnx.LayerNorm(8, rngs=nnx.Rngs(0))
    )
    np.testing.assert_allclose(emulate(model, DEVICE)(X), model(X), 1e-4, 1e-4)


def test_a_new_emulate_sees_changed_weights():
    class Scaler:
        def apply(self, x):
            return x * self.scale

    plain, module = Scaler(), nnx.Linear(6, 2, rngs=nnx.Rngs(0))
    for scale in (1.0, 2.0):
        plain.scale, module.kernel[...] = scale, jnp.full((6, 2), scale)
        np.testing.assert_array_equal(emulate(plain.apply, DEVICE)(X), X * scale)
        np.testing.assert_allclose(emulate(module.__call__, DEVICE)(X), module(X), 1e-5)


def test_state_that_would_be_lost_is_an_error():
    norm = nnx.BatchNorm(6, rngs=nnx.Rngs(0))
    with pytest.raises(ArgumentError, match="would be lost"):
        emulate(norm, DEVICE)(X)
    _, updated = emulate(lambda norm, x: (norm(x), norm), DEVICE)(norm, X)
    np.testing.assert_allclose(updated.mean[...], X.mean(0) / 100, 1e-4)
