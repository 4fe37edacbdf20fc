"""What both front ends report of each op that they have run."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._dispatch.launch import Launch
from .._source import UNKNOWN, Source


class Site(NamedTuple):
    """Where an op stands in the user's code. It is the same on every chip, and on the host.

    Attributes:
        kind: JAX's primitive, or PyTorch's op.
    """

    kind: str
    source: Source
    scope: str
    backward: bool

    @property
    def place(self) -> str:
        line = "" if self.source == UNKNOWN else f"at {self.source}"
        scope = f"in {self.scope}" if self.scope else ""
        return f"{line} {scope}".strip() + (", backward" if self.backward else "")

    def seen_from(self, caller: Source) -> "Site":
        """An op with no line of the user's would take the call's, which differs each time."""
        return self._replace(source=UNKNOWN) if self.source == caller else self


class Executed(NamedTuple):
    """One op. Its arrays may be views that change once the watcher returns.

    Attributes:
        launches: what the chip was asked to run. There are none on the host.
        inputs: a `Weight` stands for a parameter that is large, and the same in most runs.
        unsaturated: computes the outputs again, as if the chip overflowed to inf.
    """

    site: Site
    launches: Sequence[Launch]
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    unsaturated: Callable[[], Sequence[Any]]

    @property
    def name(self) -> str:
        """As an audit would call it."""
        return next((launch.name for launch in self.launches if launch.claims), self.site.kind)


@dataclasses.dataclass(frozen=True)
class Weight:
    """`identity` is equal for as long as the values stay the same."""

    values: np.ndarray
    identity: object

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.values


class Watcher:
    """Is shown each op that computes floats, in order."""

    matches_ops = False
    """Whether ops must keep the shapes that the user gave them, at some cost in speed."""

    def wants(self, scope: str) -> bool:
        return True

    def expect(self, size: int) -> None:
        """Where it is known before the run, the bytes of the results that it will show."""

    def see(self, op: Executed) -> None:
        raise NotImplementedError
