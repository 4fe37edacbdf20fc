"""Runs any JAX function on an emulated chip, by rewriting its primitives into jnpu's ops."""
