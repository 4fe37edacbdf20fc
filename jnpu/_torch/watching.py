"""Shows the device's ops to a watcher, and runs them in the host's own arithmetic if asked."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._chips.device import without_saturation
from .._dispatch.launch import Launch
from .._errors import UnmodelledOpError
from .._source import current_line
from .._values.executed import Executed, Site, Watcher, Weight
from . import arrays, private, session
from .dispatch import Arguments, Keywords, host_of, map_tensors, tensors_in
from .places import Places
from .rules.attention import own
from .session import Session, target_of

# A bias does not make a layer another op, and neither does cutting it among ranks.
_KINDS = {"mm": "matmul", "addmm": "matmul", "_to_copy": "cast"}


def _host_attention(q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool, scale: Any) -> Tensor:
    options = {"is_causal": causal, "scale": scale, "enable_gqa": True}
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, **options)


def _host_attention_backward(cotangent: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    with private.with_autograd():
        operands = [x.clone().requires_grad_() for x in (q, k, v)]
        return torch.autograd.grad(_host_attention(*operands, *rest), operands, cotangent)


_ON_THE_HOST: dict[private.Op, Callable[..., Any]] = {
    own.attention.default: _host_attention,
    own.attention_backward.default: _host_attention_backward,
    own.all_reduce.default: lambda ranks: ranks.sum(0),
}


class Watching:
    """One watcher's view of a session.

    Attributes:
        on_host: whether PyTorch's CPU kernels take the place of the rules.
    """

    def __init__(self, watcher: Watcher, on_host: bool = False) -> None:
        self.watcher = watcher
        self.on_host = on_host
        self._places = Places()
        self._caller = current_line()
        self._weights: dict[int, Tensor] = {}
        self._within: list[Launch] | None = None

    def note_weight(self, host: Tensor) -> None:
        self._weights[host.untyped_storage().data_ptr()] = host

    def _shown(self, x: Tensor) -> Any:
        host = host_of(x)
        values = arrays.to_numpy(host)
        if host.untyped_storage().data_ptr() not in self._weights:
            return values
        return Weight(values, (host.data_ptr(), values.shape, values.strides, private.version(x)))

    def run_on_host(self, op: private.Op, args: Arguments, kwargs: Keywords) -> Any:
        if not callable(op):
            raise UnmodelledOpError(f"{op.name} has no form on the host. Give a device.")
        args, kwargs = map_tensors(host_of, (args, kwargs))
        with private.without_view_tracking(), torch.autocast("cpu", enabled=False):
            kernel: Any = _ON_THE_HOST.get(op, op)
            return kernel(*args, **kwargs)

    def show(
        self,
        op: private.Op,
        launches: Sequence[Launch],
        operands: Any,
        results: Any,
        run_again: Callable[[Session], Any],
    ) -> None:
        """`run_again` gives the results as another session would."""
        if self._within is not None:
            self._within += launches
            return
        now = session.current()
        source, scope, backward = self._places.now(now.scope)
        if not self.watcher.wants(scope):
            return
        name = private.base_name(op) if callable(op) else op.name
        site = Site(_KINDS.get(name, name), source, scope, backward).seen_from(self._caller)

        def unsaturated() -> list[Any]:
            return list(map(self._shown, tensors_in(run_again(_without_saturation(now)))))

        inputs, outputs = (list(map(self._shown, tensors_in(each))) for each in (operands, results))
        self.watcher.see(Executed(site, launches, inputs, outputs, unsaturated))

    def as_one_matmul(self, compute: Callable[[], Tensor], x: Tensor, *parameters: Any) -> Tensor:
        """Shows a Linear layer that is cut among ranks as the whole layer would be shown."""
        if not self.watcher.matches_ops:
            return compute()
        launches = self._within = []
        try:
            result = compute()
        finally:
            self._within = None
        weight, bias = parameters
        with torch.no_grad():
            operands = [bias, x.reshape(-1, x.shape[-1]), weight.t()]
            rows = result.reshape(-1, result.shape[-1])
        with private.without_torch_function():
            self.show(torch.ops.aten.mm.default, launches, operands, rows, lambda _: rows)
        return result


@functools.cache
def _overflowing(target: session.Target) -> session.Target:
    settings = dataclasses.replace(target.settings, device=without_saturation(target.device))
    return target_of(settings, target.compatible)


def _without_saturation(now: Session) -> Session:
    """A copy, so that a racing op takes no key from the run."""
    return dataclasses.replace(now, target=lambda scope: _overflowing(now.target(scope)))


@contextlib.contextmanager
def watching_the_card(watcher: Watcher) -> Iterator[None]:
    now = session.current()
    now.watching = Watching(watcher)
    try:
        with now.following_modules():
            yield
    finally:
        now.watching = None
