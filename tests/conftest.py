"""Runs strict: a stray promotion in an emulator is a wrong answer."""

import os

import jax
import pytest
from hypothesis import HealthCheck, settings

import jnpu

# Workers and subprocesses share one GPU, if there is one.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Commands that run in processes of their own leave no cache in the home folder.
os.environ.setdefault("JAX_ENABLE_COMPILATION_CACHE", "false")

# Plain JAX is a yardstick in some tests, and on a GPU it would multiply in TF32.
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def everyday_promotion():
    """For users' and libraries' code, which is not written for the strict settings."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def card():
    """Installs a chip as PyTorch's "npu" device. Afterwards the switches are off again."""
    yield jnpu.npu.install
    jnpu.npu.install("ascend910b", level=0)
    jnpu.npu.use_compatible_impl(False)
