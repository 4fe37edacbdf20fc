"""Finds what breaks run, position or batch consistency, by comparing plans."""
