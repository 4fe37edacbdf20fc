"""Arithmetic whose bits do not depend on the host. Traced only with 64-bit types on."""
