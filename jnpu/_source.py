"""Finds the user's own line in a traceback."""

import contextlib
import functools
import os
import sys
import sysconfig
from collections.abc import Iterator
from typing import Any, Self

from jax.extend import source_info_util

from ._compat import first_frame
from ._errors import Error

_LIBRARIES = (
    *("jax", "jaxlib", "jnpu", "chex", "flax", "equinox", "optax", "haiku"),
    *("einops", "torch"),
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = (sysconfig.get_path("purelib") + os.sep, sysconfig.get_path("platlib") + os.sep)


def _short_path(file: str) -> str:
    """An installed file from its package on, and any other relative to the working directory."""
    for folder in ("site-packages", "dist-packages"):
        _, found, inside = file.rpartition(f"{os.sep}{folder}{os.sep}")
        if found:
            return inside
    if not os.path.isabs(file):
        return file
    return _relative(file, os.getcwd())


@functools.lru_cache(maxsize=1024)
def _relative(file: str, folder: str) -> str:
    on_one_drive = os.path.splitdrive(file)[0] == os.path.splitdrive(folder)[0]
    return os.path.relpath(file, folder) if on_one_drive else file


class Source(str):
    """A line of the user's code: the string `model.py:41 (attention)`, with its parts."""

    file: str
    line: int
    function: str

    def __new__(cls, file: str, line: int, function: str) -> Self:
        source = super().__new__(cls, f"{_short_path(file)}:{line} ({function})")
        source.file = file
        source.line = line
        source.function = function
        return source

    @property
    def shown_file(self) -> str:
        return self.removesuffix(f":{self.line} ({self.function})")

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self.file, self.line, self.function)


UNKNOWN = Source("<unknown>", 0, "?")


def is_inside(file: str, package: str) -> bool:
    folders = getattr(sys.modules.get(package), "__path__", ())
    return any(file.startswith(folder + os.sep) for folder in folders)


@functools.cache
def _is_users(file: str) -> bool:
    # The models that ship in transformers are what its users call their model; its helpers are not.
    if is_inside(file, "transformers"):
        return is_inside(file, "transformers.models")
    if file.startswith((_STANDARD_LIBRARY, "<frozen")) and not file.startswith(_INSTALLED):
        return False
    return not any(is_inside(file, package) for package in _LIBRARIES)


def _file_or_cell(file: str) -> str:
    """In a notebook, `In[3]` instead of the kernel's temporary file."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    named = shell and shell.compile.format_code_name(file)
    return named[1] if named else file


def user_line(traceback: Any) -> Source:
    """The innermost frame that belongs to no library."""
    found = first_frame(traceback, _is_users) if traceback else None
    if found is None:
        return UNKNOWN
    code, line = found
    return Source(_file_or_cell(code.co_filename), line, code.co_name)


def current_line() -> Source:
    """The user's line that is being run, or whose traced equation is."""
    return user_line(source_info_util.current().traceback)


def with_line(error: Error, source: Source) -> Error:
    """`error`, with the user's line at the end of its message unless it names one already."""
    if source != UNKNOWN and "\n  at " not in str(error):
        error.args = (f"{error}\n  at {source}",)
    return error


@contextlib.contextmanager
def located() -> Iterator[None]:
    """Adds the user's line to a jnpu error that passes through."""
    try:
        yield
    except Error as error:
        with_line(error, current_line())
        raise
