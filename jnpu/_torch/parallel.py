"""Linear layers that compute what several ranks would."""

import copy
import fnmatch
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from .._errors import ArgumentError, UnmodelledOpError
from .rules.attention import own
from .session import sessions
from .tensor import NpuTensor

# MultiheadAttention only reads the weights of this one.
_NEVER_CALLED = nn.modules.linear.NonDynamicallyQuantizableLinear


class _Parallel(nn.Linear):
    """Shares the parameters of the layer that it replaces."""

    def __init__(self, layer: nn.Linear, ranks: int) -> None:
        self.__setstate__(vars(layer))
        self.ranks = ranks

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, ranks={self.ranks}"

    def on_all_ranks(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        now = sessions.entered
        if now and now.watching:
            return now.watching.as_one_matmul(
                lambda: self.on_all_ranks(x), x, self.weight, self.bias
            )
        return self.on_all_ranks(x)


class ColumnParallelLinear(_Parallel):
    """Each rank computes some of the outputs, and nothing is added across ranks."""

    def on_all_ranks(self, x: Tensor) -> Tensor:
        biases = [None] * self.ranks if self.bias is None else self.bias.chunk(self.ranks)
        parts = zip(self.weight.chunk(self.ranks), biases)
        return torch.cat([nn.functional.linear(x, weight, bias) for weight, bias in parts], -1)


class RowParallelLinear(_Parallel):
    """Each rank takes a part of K and rounds its result. Rank 0 has the bias."""

    def on_all_ranks(self, x: Tensor) -> Tensor:
        biases = [self.bias, *[None] * (self.ranks - 1)]
        parts = zip(x.chunk(self.ranks, -1), self.weight.chunk(self.ranks, 1), biases)
        partial_results = torch.stack([nn.functional.linear(*part) for part in parts])
        if not isinstance(partial_results, NpuTensor):
            raise ArgumentError('Ranks are summed by the chip: use .to("npu"), or jnpu.emulate.')
        return own.all_reduce(partial_results)


def _own_plan(model: nn.Module) -> dict[str, str]:
    """transformers gathers the plans of a model's parts in `tp_plan`."""
    plan = getattr(model, "tp_plan", None) or getattr(model, "_tp_plan", None)
    if not plan:
        raise ArgumentError(
            f"{type(model).__name__} has no tp_plan. Name its layers, as in "
            "plan={'*.up': 'colwise', '*.down': 'rowwise'}."
        )
    return dict(plan)


def _cut(layer: nn.Linear, path: str, style: str, ranks: int) -> nn.Linear:
    if type(layer).forward is not nn.Linear.forward or isinstance(layer, _NEVER_CALLED):
        raise UnmodelledOpError(
            f"{path} is a {type(layer).__name__}, and not a plain Linear layer."
        )
    by_rows = "rowwise" in style
    size = layer.in_features if by_rows else layer.out_features
    if size % ranks:
        raise ArgumentError(
            f"{path} is cut along {size} features, which {ranks} ranks cannot share."
        )
    return (RowParallelLinear if by_rows else ColumnParallelLinear)(layer, ranks)


def tensor_parallel(model: nn.Module, ranks: int, plan: Mapping[str, str] | None) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"tensor_parallel takes a torch.nn.Module, not {type(model).__name__}.")
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    twin = copy.deepcopy(model, shared)
    modules = dict(twin.named_modules())
    for pattern, style in (_own_plan(model) if plan is None else plan).items():
        cuts = "colwise" in style or "rowwise" in style
        paths = [path for path in modules if path and fnmatch.fnmatchcase(path, pattern)]
        layers = [path for path in paths if isinstance(modules[path], nn.Linear)]
        if plan is not None and not (cuts and layers):
            raise ArgumentError(
                f"plan has {pattern!r}: {style!r}, but needs patterns that match Linear layers, "
                "and the styles 'colwise' and 'rowwise'."
            )
        parameters = fnmatch.filter(dict(twin.named_parameters()), pattern)
        if plan is None and cuts and parameters and ranks > 1:
            raise UnmodelledOpError(
                f"The model's tp_plan cuts {parameters[0]}, which is no Linear layer. Pass plan= "
                "to cut only those."
            )
        for path in layers if cuts and ranks > 1 else ():
            twin.set_submodule(path, _cut(modules[path], path, style, ranks))
    return twin
