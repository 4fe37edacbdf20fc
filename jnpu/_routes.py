"""`jnpu.routes`: which ops of a function leave the AI Core."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

from ._chips.device import Device
from ._dispatch.dispatch import dispatch
from ._dispatch.launch import Launch
from ._dispatch.settings import Settings
from ._from_torch import Traceable, as_traceable
from ._source import Source
from ._walk.trace import as_jit_takes_it, split_call, trace


class Placement(NamedTuple):
    """Where one op runs. `engine` is that of its `Launch`."""

    op: str
    dtypes: tuple[str, ...]
    engine: str
    source: Source
    reason: str = ""

    @classmethod
    def of(cls, launch: Launch) -> Self:
        route = launch.route
        if route is None:
            dtypes = tuple(dict.fromkeys(str(spec.dtype) for spec in launch.inputs))
            reason = str(launch.error) if launch.engine == "refused" else ""
            return cls(launch.name, dtypes, launch.engine, launch.source, reason)
        name = launch.name if route.op == "other" else route.op
        dtypes = tuple(map(str, route.dtypes))
        return cls(name, dtypes, launch.engine, launch.source, route.refusal or "")

    def __str__(self) -> str:
        text = f"{self.engine}: {self.op}({', '.join(self.dtypes)}) at {self.source}"
        return f"{text}. {self.reason}" if self.reason else text


class Placements(list[Placement]):
    """A list that prints one op to a line."""

    @classmethod
    def of(cls, launches: Iterable[Launch]) -> Self:
        """Each distinct placement once."""
        return cls(dict.fromkeys(map(Placement.of, launches)))

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "No op falls to the AI CPU or is refused."


def routes(
    fn: Callable[..., Any],
    /,
    *args: Any,
    device: Device,
    kwargs: Mapping[str, Any] | None = None,
    everything: bool = False,
) -> Placements:
    """Lists each op that would fall to the AI CPU or be refused, with its dtype and line.

    JAX has promoted the operands by the time jnpu sees them: `int32 / int32` arrives as two casts
    and a float32 division.

    Args:
        fn: a JAX function, a PyTorch module, or a function from `from_torch`.
        args, kwargs: its inputs. Only shapes and dtypes are needed.
        device: the chip.
        everything: whether to list the ops on the AI Core too.

    Example:
        >>> import jax, jnpu
        >>> keys = jax.ShapeDtypeStruct((256,), "int32")
        >>> [entry[:3] for entry in jnpu.routes(jax.numpy.sort, keys, device=jnpu.Device("910b"))]
        [('sort', ('int32',), 'aicpu')]
    """
    with as_traceable(Traceable(fn, args, dict(kwargs or {}), Settings.of(device))) as given:
        call, arrays = split_call(given.fn, given.args, given.kwargs)
        frame = trace(call, list(map(as_jit_takes_it, arrays))).frame
        launches = dispatch(frame, given.settings).launches()
    return Placements.of(launch for launch in launches if everything or launch.engine != "aicore")
