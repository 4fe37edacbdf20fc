"""Analyses that look at values: recordings, their comparison, and overflows."""
