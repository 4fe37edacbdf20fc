"""Keeps compiled kernels on disk, so that a command starts faster the second time."""

import os
from pathlib import Path

import jax


def keep_compilations() -> None:
    """In `~/.cache/jnpu`, unless JAX's own settings name another folder or turn the cache off."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        jax.config.update("jax_compilation_cache_dir", str(caches / "jnpu"))
    # A model has many kernels, and few of them reach JAX's default of a second.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
