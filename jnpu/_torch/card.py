"""`torch.npu`: what a script asks of its card. There is one, and nothing ever waits for it."""

import contextlib
import dataclasses
import functools
import os
import time
import types
from collections.abc import Iterator
from typing import Any

import torch

from .. import npu
from . import session
from .sampling import default_generator
from .tensor import NPU, the_card

_MEMORY = 64 * 2**30  # Nominal: jnpu does not model memory.


@dataclasses.dataclass
class Precision:
    """`torch.npu.matmul` or `torch.npu.conv`."""

    allow_hf32: bool


matmul = Precision(allow_hf32=False)
conv = Precision(allow_hf32=True)


class Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        self._time = 0.0

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        """The host's milliseconds, which say nothing of a card's."""
        return 1000 * (end._time - self._time)

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def wait(self, stream: Any = None) -> None:
        pass


class Stream:
    def __init__(self, *_: Any, **__: Any) -> None:
        self.device = the_card()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    query = Event.query
    synchronize = Event.synchronize
    wait_event = wait_stream = Event.wait


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _is_installed() -> bool:
    return session.sessions.installed is not None


def _soc() -> Any:
    return session.current().target("").device.soc


def _set_device(device: Any) -> None:
    index = device if isinstance(device, int) else torch.device(device).index
    if index is not None and index > 0:
        raise RuntimeError(f"Invalid device {device}: jnpu emulates one card, {the_card()}.")


@contextlib.contextmanager
def _on_device(device: Any) -> Iterator[None]:
    _set_device(device or 0)
    yield


def _properties(device: Any = None) -> types.SimpleNamespace:
    soc = _soc()
    cores = {"cube_core_num": soc.cube_cores, "vector_core_num": soc.vector_cores}
    return types.SimpleNamespace(name=soc.name, total_memory=_MEMORY, **cores)


def _capability(device: Any = None) -> tuple[int, ...] | None:
    given = os.environ.get("TORCH_NPU_DEVICE_CAPABILITY")
    return tuple(map(int, given.split("."))) if given else None


def _manual_seed(seed: int) -> None:
    default_generator.manual_seed(seed)


def _set_rng_state(state: torch.Tensor, device: Any = NPU) -> None:
    default_generator.set_state(state)


def _amp() -> types.ModuleType:
    amp = types.ModuleType("torch.npu.amp")

    def autocast(
        enabled: bool = True, dtype: Any = torch.float16, cache_enabled: bool = True
    ) -> Any:
        return torch.autocast(NPU, dtype, enabled, cache_enabled)

    vars(amp).update(autocast=autocast, GradScaler=functools.partial(torch.amp.GradScaler, NPU))
    return amp


# fmt: off
_WITHOUT_EFFECT = (
    "init", "synchronize", "empty_cache", "set_compile_mode", "set_stream",
    "reset_peak_memory_stats", "reset_max_memory_allocated", "set_per_process_memory_fraction",
)
_MEMORY_COUNTERS = (
    "memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved",
)
# fmt: on


@functools.cache
def module() -> types.ModuleType:
    card = types.ModuleType("torch.npu", __doc__)
    names = vars(card)
    names.update(dict.fromkeys(_WITHOUT_EFFECT, _nothing))
    names.update(dict.fromkeys(_MEMORY_COUNTERS, lambda device=None: 0))
    names.update({name: getattr(npu, name) for name in npu.SWITCHES})
    names.update(
        _initialized=True,  # Or checkpointing would not replay the generator.
        is_available=_is_installed,
        is_initialized=_is_installed,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: int(_is_installed()),
        current_device=lambda: 0,
        set_device=_set_device,
        device=_on_device,
        get_device_name=lambda device=None: _soc().name,
        get_device_properties=_properties,
        get_device_capability=_capability,
        is_bf16_supported=lambda *_: _soc().formats.bfloat16,
        mem_get_info=lambda device=None: (_MEMORY, _MEMORY),
        manual_seed=_manual_seed,
        manual_seed_all=_manual_seed,
        seed=default_generator.seed,
        seed_all=default_generator.seed,
        initial_seed=default_generator.initial_seed,
        get_rng_state=lambda device=NPU: default_generator.get_state(),
        set_rng_state=_set_rng_state,
        get_rng_state_all=lambda: [default_generator.get_state()],
        set_rng_state_all=lambda states: _set_rng_state(states[0]),
        Event=Event,
        Stream=Stream,
        stream=contextlib.nullcontext,
        current_stream=Stream,
        default_stream=Stream,
        is_current_stream_capturing=lambda: False,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        amp=_amp(),
        matmul=matmul,
        conv=conv,
        config=types.SimpleNamespace(allow_internal_format=False),
    )
    return card
