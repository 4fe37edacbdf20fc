"""Which kind of host a kernel is being lowered for. That picks its layout, and never its bits."""

import contextlib
import contextvars
from collections.abc import Iterator

_cpu = contextvars.ContextVar("lowering for a CPU", default=True)


def on_cpu() -> bool:
    """A CPU wants blocks that stay in cache. Other hosts want few kernels, each on large arrays."""
    return _cpu.get()


@contextlib.contextmanager
def lowering_for(cpu: bool) -> Iterator[None]:
    token = _cpu.set(cpu)
    try:
        yield
    finally:
        _cpu.reset(token)
