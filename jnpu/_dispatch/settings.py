"""The arguments of `emulate`, `audit` and `routes` that shape a program."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Literal, Self

from jax import lax
from jax.extend.core import Primitive, primitives

from .._chips.device import Device, checked_device, checked_level
from .._errors import ArgumentError, suggestion
from .._walk.frames import Frame
from .exact import EXACT, FOREIGN
from .rules import RULES
from .site import Rule

PrimitiveOrName = Primitive | str
Sharding = Literal["ranks", "host"]
"""Whether an array's shards stand for the ranks of a cluster of chips, or are only the host's."""


@functools.cache
def _jax_primitives() -> frozenset[str]:
    exported = [x for module in (primitives, lax, lax.linalg) for x in vars(module).values()]
    return frozenset(x.name for x in exported if isinstance(x, Primitive)) | {
        *RULES,
        *EXACT,
        *FOREIGN,
    }


def _name(primitive: PrimitiveOrName) -> str:
    return str(getattr(primitive, "name", primitive))


def _delimited(path: str) -> str:
    """JAX joins scopes with slashes, and PyTorch joins modules with dots."""
    return f"/{path.replace('.', '/')}/"


def is_in_scope(scope: str, name: str) -> bool:
    """Whether `name`, which may be a path, is a part of the path `scope`."""
    return _delimited(name) in _delimited(scope)


@dataclasses.dataclass(frozen=True)
class Settings:
    """Checked and hashable.

    Attributes:
        spelt: the primitives in `host` and `rules` that were given by name, and so may be misspelt.
        ops_are_rules: whether calls of jnpu's ops come from a front end's rules, not from the user.
    """

    device: Device
    levels: tuple[tuple[str, int], ...]
    host: frozenset[str]
    rules: tuple[tuple[str, Rule], ...]
    spelt: frozenset[str]
    sharding: Sharding
    ops_are_rules: bool = False

    @classmethod
    def of(
        cls,
        device: Device,
        levels: Mapping[str, int] | None = None,
        host: PrimitiveOrName | Iterable[PrimitiveOrName] = (),
        rules: Mapping[PrimitiveOrName, Rule] | None = None,
        sharding: Sharding = "ranks",
    ) -> Self:
        if sharding not in ("ranks", "host"):
            raise ArgumentError(f"sharding={sharding!r} is not defined. Use 'ranks' or 'host'.")
        soc = checked_device(device).soc
        if not all(isinstance(table, Mapping | None) for table in (levels, rules)):
            raise ArgumentError("levels and rules are dicts, such as levels={'attn': 3}.")
        levels = levels or {}
        rules = rules or {}
        hosted = [host] if isinstance(host, str | Primitive) else list(host)
        return cls(
            device,
            levels=tuple((str(name), checked_level(level, soc)) for name, level in levels.items()),
            host=frozenset(map(_name, hosted)),
            rules=tuple((_name(primitive), rule) for primitive, rule in rules.items()),
            spelt=frozenset(_name(x) for x in (*hosted, *rules) if not isinstance(x, Primitive)),
            sharding=sharding,
        )

    def level_in(self, scope: str) -> int | None:
        """The level of the innermost name in `levels` that matches; of two, the longer path."""
        path = _delimited(scope)
        matches = [
            (path.rfind(_delimited(name)) + len(name), len(name), level)
            for name, level in self.levels
            if _delimited(name) in path
        ]
        return max(matches)[-1] if matches else None

    def overrides(self, primitive: str) -> bool:
        """Whether the user has given this primitive a rule or left it to the host."""
        return primitive in self.host or any(primitive == name for name, _ in self.rules)

    def check_names(self, frame: Frame) -> None:
        """A misspelt scope or primitive would be ignored, so it is an error."""
        if self.levels:
            self.check_scopes({node.scope for node in frame.walk()})
        if not self.spelt <= _jax_primitives():
            known = _jax_primitives() | {node.name for node in frame.walk()}
            for name in sorted(self.spelt - known):
                used = ", ".join(sorted({node.name for node in frame.walk() if not node.frames}))
                raise ArgumentError(
                    f"{'host' if name in self.host else 'rules'} names {name!r}, which is no "
                    f"primitive.{suggestion(name, known)} The function uses: {used}."
                )

    def check_scopes(self, scopes: set[str]) -> None:
        for name, _ in self.levels:
            if not any(is_in_scope(scope, name) for scope in scopes):
                known = {part for scope in scopes for part in _delimited(scope).split("/")}
                raise ArgumentError(
                    f"levels names {name!r}, but no op runs in such a jax.named_scope or module."
                    + suggestion(name, known)
                )
