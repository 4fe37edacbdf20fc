"""`record` and `overflows`, beside `emulate` of the same call."""

import functools
from typing import Any

import jax.numpy as jnp
from harness import A2, report
from small_model import SMALL_MODEL, llama

import jnpu


def _beside_emulate(name: str, fn: Any, *args: Any, device: jnpu.Device = A2) -> None:
    emulated = functools.partial(jnpu.emulate(fn, device), *args)
    for analysis in (jnpu.record, jnpu.overflows):
        watched = functools.partial(analysis, fn, *args, device=device)
        report(f"{analysis.__name__}, {name}, beside emulate", watched, emulated)


def values() -> None:
    forward = functools.partial(llama.forward, SMALL_MODEL)
    weights = llama.random_weights(SMALL_MODEL, jnp.bfloat16)
    for batch, length in ((8, 32), (1, 32)):
        cache = llama.empty_cache(SMALL_MODEL, batch, length)
        args = weights, jnp.ones((batch, length), int), cache, jnp.int32(0)
        _beside_emulate(f"JAX, {batch} x {length}", forward, *args)


def torch_values() -> None:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="bfloat16"
    )
    prompts = torch.arange(100, 356).view(8, 32)
    for batch in (8, 1):
        _beside_emulate(f"PyTorch, {batch} x 32", model, prompts[:batch])
    _beside_emulate("PyTorch, 310P", model.half(), prompts, device=jnpu.Device("310p", 1))
