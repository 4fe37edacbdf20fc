"""Random ops on the device, drawn through `jnpu.random.Generator`.

Uniform and normal values follow the chip's published streams, and so do Bernoulli draws on the 950
family. How the other samplers use those is assumed.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from ..random import Generator
from . import arrays, private, session
from .copies import copy_
from .dispatch import composite, host_of
from .rules.table import aten
from .tensor import NpuTensor, the_card

_DEFAULT_SEED = 67280421310721
_UNIFORM_BITS = 23
# An op is handed a new Python object for the same generator.
_generators: "weakref.WeakValueDictionary[int, NpuGenerator]" = weakref.WeakValueDictionary()


class NpuGenerator(private.Generator):
    """What `torch.Generator("npu")` gives."""

    stream = Generator(_DEFAULT_SEED)

    def __new__(cls) -> "NpuGenerator":
        generator = super().__new__(cls, "cpu")
        _generators[private.identity(generator)] = generator
        return generator

    @property
    def device(self) -> torch.device:
        return the_card()

    def manual_seed(self, seed: int) -> "NpuGenerator":
        self.stream = Generator(int(seed) % 2**64)
        return self

    def seed(self) -> int:
        return self.manual_seed(super().seed()).initial_seed()

    def initial_seed(self) -> int:
        return self.stream.seed

    def get_state(self) -> Tensor:
        words = np.array([self.stream.seed, self.stream.offset], np.uint64)
        return torch.from_numpy(words.view(np.uint8))

    def set_state(self, state: Tensor) -> "NpuGenerator":
        self.stream = Generator(*map(int, state.numpy().view(np.uint64)))
        return self


default_generator = NpuGenerator()

Sampler = Callable[..., tuple[jax.Array, Generator]]


def _draw(sample: Sampler, like: Tensor, generator: Any, *parameters: Any) -> Tensor:
    """Values of the shape and the dtype of `like`."""
    now = session.current()
    generator = (
        default_generator if generator is None else _generators.get(private.identity(generator))
    )
    if generator is None:
        raise RuntimeError("Expected a 'npu' device type for generator but found 'cpu'")
    shape, dtype = arrays.spec_of(like)
    device = now.target(now.scope).device

    def as_array(parameter: Any) -> Any:
        if not torch.is_tensor(parameter):
            return parameter
        wide = parameter.float().expand(shape)
        return now.tracing.value_of(wide) if now.tracing else arrays.to_numpy(host_of(wide)).copy()

    given = map(as_array, parameters)
    values, following = sample(generator.stream, shape, *given, device=device, dtype=dtype)
    if now.tracing:
        return now.tracing.tensor_of(values)
    generator.stream = following
    return NpuTensor(arrays.copied(values))


@composite(aten.uniform_.default)
def _uniform(x: Tensor, low: float = 0, high: float = 1, generator: Any = None) -> Tensor:
    return copy_(x, _draw(Generator.uniform, x, generator, low, high)) if x.numel() else x


@composite(aten.normal_.default)
def _normal(x: Tensor, mean: Any = 0, std: Any = 1, generator: Any = None) -> Tensor:
    return copy_(x, _draw(Generator.normal, x, generator, mean, std)) if x.numel() else x


@composite(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
def _normal_of_tensors(mean: Any, std: Any = 1, generator: Any = None) -> Tensor:
    like, *_ = torch.broadcast_tensors(*filter(torch.is_tensor, (mean, std)))
    return _normal(torch.empty_like(like), mean, std, generator)


@composite(aten.bernoulli_.float, aten.bernoulli_.Tensor)
def _bernoulli(x: Tensor, p: Any = 0.5, generator: Any = None) -> Tensor:
    like = x.new_empty(x.shape, dtype=torch.bool)
    return copy_(x, _draw(Generator.bernoulli, like, generator, p)) if x.numel() else x


@composite(aten.bernoulli.default)
def _bernoulli_of_tensor(p: Tensor, generator: Any = None) -> Tensor:
    return _bernoulli(torch.empty_like(p), p, generator)


@composite(aten.bernoulli.p)
def _bernoulli_like(x: Tensor, p: float, generator: Any = None) -> Tensor:
    return _bernoulli(torch.empty_like(x), p, generator)


@composite(aten.native_dropout.default)
def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    kept = torch.ones_like(x, dtype=torch.bool)
    if train is False:
        return x.clone(), kept
    _bernoulli(kept, 1 - p)
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


def _fractions(shape: Sequence[int], generator: Any) -> Tensor:
    return _uniform(torch.empty(shape, dtype=torch.float32, device=the_card()), generator=generator)


@composite(aten.exponential_.default)
def _exponential(x: Tensor, rate: float = 1, generator: Any = None) -> Tensor:
    # Half a step up, so that no value is zero.
    fractions = _fractions(x.shape, generator) + 2.0 ** -(_UNIFORM_BITS + 2)
    return copy_(x, torch.log(fractions.clamp(max=1 - 2.0**-24)) * (-1 / rate))


def _most_whole_numbers(dtype: torch.dtype) -> int:
    """How many the dtype holds exactly, from 0 up."""
    if dtype.is_floating_point:
        return int(2 / torch.finfo(dtype).eps) + 1
    return 2 if dtype == torch.bool else torch.iinfo(dtype).max + 1


@composite(getattr(aten.random_, "from"))
def _integers(x: Tensor, low: int, high: int | None, generator: Any = None) -> Tensor:
    """The remainder of 62 random bits."""
    high = _most_whole_numbers(x.dtype) if high is None else high
    with session.current().unheard():
        return copy_(x, _random_bits(x.shape, generator) % min(high - low, 2**62) + low)


def _random_bits(shape: Sequence[int], generator: Any) -> Tensor:
    words = (_fractions((3, *shape), generator) * 2**21).long()
    return (words[0] // 2 * 2**21 + words[1]) * 2**21 + words[2]


@composite(aten.random_.to, aten.random_.default)
def _integers_from_zero(x: Tensor, high: int | None = None, generator: Any = None) -> Tensor:
    return _integers(x, 0, high, generator)


@composite(aten.randperm.generator_out)
def _permutation(count: int, generator: Any = None, *, out: NpuTensor) -> Tensor:
    keys = _integers(torch.empty(count, dtype=torch.int64, device=the_card()), 0, None, generator)
    out.become(keys.argsort(stable=True).to(out.dtype))
    return out


@composite(aten.multinomial.default)
def _multinomial(
    weights: Tensor, count: int, replacement: bool = False, generator: Any = None
) -> Tensor:
    """The largest weights over exponential draws or, with replacement, by running totals."""
    weights = weights.float()
    is_valid = (weights >= 0).all() & weights.isfinite().all() & (weights > 0).any(-1).all()
    if not session.current().tracing and not is_valid:
        raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")
    if count == 1 or not replacement:
        waits = _exponential(torch.empty_like(weights), generator=generator)
        return (weights / waits).topk(count).indices
    totals = weights.cumsum(-1)
    drawn = _fractions((*weights.shape[:-1], count), generator) * totals[..., -1:]
    return torch.searchsorted(totals, drawn, right=True).clamp(max=weights.shape[-1] - 1)
