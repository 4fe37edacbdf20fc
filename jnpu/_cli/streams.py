"""Standard output, which carries the command's report and nothing else."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator

_STDOUT_FD = 1
_STDERR_FD = 2


def _flush() -> None:
    print(end="", flush=True)  # Unlike sys.stdout.flush(), it works where there is no stdout.


@contextlib.contextmanager
def utf8_stdout() -> Iterator[None]:
    """Writes UTF-8 whatever the locale. A write that fails raises here, and not at exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        yield
    finally:
        try:
            _flush()
        except OSError:
            # Python flushes again at exit, and would fail again on what is left.
            os.dup2(os.open(os.devnull, os.O_WRONLY), _STDOUT_FD)
            raise


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Diverts what Python prints, and what extensions and child processes write."""
    _flush()
    original = os.dup(_STDOUT_FD)
    os.dup2(_STDERR_FD, _STDOUT_FD)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        _flush()  # Code that held on to the stream, such as a log handler, may have written to it.
        os.dup2(original, _STDOUT_FD)
        os.close(original)
