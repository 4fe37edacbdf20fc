"""The exit statuses of the `jnpu` command."""

import enum


class Status(enum.IntEnum):
    OK = 0
    FOUND = 1  # Findings, or differences.
    ERROR = 2
    # As a shell reports SIGINT and SIGPIPE.
    INTERRUPTED = 130
    BROKEN_PIPE = 141
