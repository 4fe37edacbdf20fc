"""Finds what makes a result depend on the run, the batch or the length, by comparing plans."""
