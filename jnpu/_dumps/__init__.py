"""Dumps on disk: reading them, comparing two, and replaying one."""
