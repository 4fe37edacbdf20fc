"""The selfcheck's PyTorch model: a step of training, and the next forward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

WEIGHT_SHAPES = ((40, 48), (48, 48), (48,), (48, 1, 3))


def _loss(weights: Sequence[Tensor], tokens: Tensor) -> Tensor:
    embedding, mix, gamma, taps = weights
    x = functional.layer_norm(functional.embedding(tokens, embedding), gamma.shape, gamma)
    x = functional.conv1d(x.mT, taps, padding=1, groups=len(taps)).mT
    with torch.autocast("npu", torch.bfloat16):
        heads = functional.linear(x, mix / 8, gamma).unflatten(-1, (2, -1)).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        logits = functional.linear(functional.gelu(mixed.transpose(1, 2).flatten(2)), embedding / 8)
    return functional.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())


def train(weights: Sequence[Tensor], tokens: Tensor) -> list[Tensor]:
    trained = [weight.requires_grad_() for weight in weights]
    optimiser = torch.optim.AdamW(trained, lr=0.01)
    with torch.enable_grad():
        _loss(trained, tokens).backward()
    optimiser.step()
    return [*trained, _loss(trained, tokens)]
