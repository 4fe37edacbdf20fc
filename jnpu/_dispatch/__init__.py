"""Decides what becomes of each step of a program. `emulate`, `audit` and `routes` all ask here."""
