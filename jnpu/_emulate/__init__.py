"""Runs any JAX function on an emulated chip."""
