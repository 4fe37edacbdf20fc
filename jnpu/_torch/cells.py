"""The value of a tensor in JAX's program, which has no views and no writes in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from jax import Array


class Cell:
    """A tensor's own storage.

    Attributes:
        known: whether the tensor's host holds its values.
        made_by: the name of the op that made it.
        chosen_by: masks of unknown values that picked its elements, as they do for `nonzero`.
        columns: for the result of `nonzero`, its coordinates, which the audit can follow singly.
    """

    def __init__(self, value: Array, known: bool = False, made_by: str = "") -> None:
        self.root = self
        self.version = 0
        self.known = known
        self.made_by = made_by
        self.chosen_by: tuple[Array, ...] = ()
        self.columns: Sequence[Array] = ()
        self._value = value

    def read(self) -> Array:
        return self._value

    def write(self, value: Array) -> None:
        self._value = value
        self.version += 1


class View(Cell):
    """Takes its part of a base again after a write, and writes through to it."""

    def __init__(
        self,
        value: Array,
        base: Cell,
        take: Callable[[Array], Array],
        put: Callable[[Array, Array], Array],
    ) -> None:
        super().__init__(value)
        self.root = base.root
        self.version = base.root.version
        self._base = base
        self._take = take
        self._put = put

    def read(self) -> Array:
        if self.version != self.root.version:
            self._value = self._take(self._base.read())
            self.version = self.root.version
        return self._value

    def write(self, value: Array) -> None:
        self._base.write(self._put(self._base.read(), value))
        self._value = value
        self.version = self.root.version
