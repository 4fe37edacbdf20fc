"""Tracing and traversing jaxprs. Callers supply the rules."""
