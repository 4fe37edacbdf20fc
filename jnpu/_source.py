"""Finds the user's own line in a traceback."""

import contextlib
import functools
import os
import sys
import sysconfig
from collections.abc import Iterator
from typing import Any

from jax.extend import source_info_util

from ._errors import Error

_LIBRARIES = (
    "jax",
    "jaxlib",
    "jnpu",
    "chex",
    "flax",
    "equinox",
    "optax",
    "haiku",
    "einops",
    "torch",
    "torchax",
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = (sysconfig.get_path("purelib") + os.sep, sysconfig.get_path("platlib") + os.sep)


class Source(str):
    """A line of the user's code: the string `model.py:41 (attention)`, with its parts as attributes."""

    file: str
    line: int
    function: str

    def __new__(cls, file: str, line: int, function: str) -> "Source":
        source = super().__new__(
            cls, f"{file.removeprefix(os.getcwd() + os.sep)}:{line} ({function})"
        )
        source.file, source.line, source.function = file, line, function
        return source

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self.file, self.line, self.function)


UNKNOWN = Source("<unknown>", 0, "?")


def _inside(file: str, package: str) -> bool:
    return any(
        file.startswith(folder + os.sep)
        for folder in getattr(sys.modules.get(package), "__path__", ())
    )


@functools.cache
def _is_library(file: str) -> bool:
    # The models that ship in transformers are what its users call their model; its helpers are not.
    if _inside(file, "transformers"):
        return not _inside(file, "transformers.models")
    standard = file.startswith((_STANDARD_LIBRARY, "<frozen")) and not file.startswith(_INSTALLED)
    return standard or any(_inside(file, package) for package in _LIBRARIES)


def _cell_name(file: str) -> str | None:
    """In a notebook, `In[3]` instead of the kernel's temporary file."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    named = shell and shell.compile.format_code_name(file)
    return named[1] if named else None


def user_line(traceback: Any) -> Source:
    """The innermost frame that belongs to no library."""
    codes, offsets = traceback.raw_frames() if traceback else ((), ())
    for code, offset in zip(codes, offsets):
        if not _is_library(code.co_filename):
            return Source(
                _cell_name(code.co_filename) or code.co_filename,
                traceback.code_addr2line(code, offset),
                code.co_name,
            )
    return UNKNOWN


@contextlib.contextmanager
def located() -> Iterator[None]:
    """Adds the user's line to a jnpu error that passes through."""
    try:
        yield
    except Error as error:
        source = user_line(source_info_util.current().traceback)
        if source != UNKNOWN and "\n  at " not in str(error):
            error.args = (f"{error}\n  at {source}",)
        raise
