"""Chips as data: descriptors, their files, and the `Device` that adds a level and options."""
