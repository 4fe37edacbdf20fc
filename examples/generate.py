"""Generates text with SmolLM2 on an emulated chip, and checks whether a prompt's neighbours change it.

python examples/generate.py [--model NAME_OR_FOLDER] [--soc ascend910b toy] [--tokens 24]

Real chips cut no matmul at this model's widths (K <= 1536), so there only the sum over the
vocabulary depends on the batch. `toy`, which is not a real chip, shows what a wide model suffers.
"""

import argparse
from typing import Any

import jax.numpy as jnp
import llama
import numpy as np

import jnpu

PROMPT = "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n"


def greedy(
    device: jnpu.Device,
    config: llama.Config,
    weights: Any,
    prompts: np.ndarray,
    steps: int,
    slots: int,
) -> np.ndarray:
    """The log-probabilities `[batch, steps, vocabulary]` from which each new token is picked."""
    model, cache = (
        jnpu.emulate(llama.forward, device),
        jnpu.emulate(llama.empty_cache, device)(config, len(prompts), slots, weights["norm"].dtype),
    )
    tokens, start, history = prompts, 0, []
    for _ in range(steps):
        log_probabilities, cache = model(config, weights, tokens, cache, jnp.int32(start))
        history.append(np.asarray(log_probabilities)[:, -1])
        start, tokens = start + tokens.shape[1], history[-1].argmax(-1)[:, None]
    return np.stack(history, 1)


def variations(
    device: jnpu.Device, config: llama.Config, weights: Any, prompt: np.ndarray, steps: int
) -> dict[str, np.ndarray]:
    """One prompt's log-probabilities, computed in four ways."""
    model, rng, slots = (
        jnpu.emulate(llama.forward, device),
        np.random.default_rng(0),
        len(prompt) + steps,
    )
    alone = greedy(device, config, weights, prompt[None], steps, slots)[0]
    batch, row = rng.integers(config.vocabulary, size=(8, len(prompt))), rng.integers(1, 8)
    batch[row] = prompt
    whole = np.concatenate([prompt, alone[:-1].argmax(-1)])
    return {
        "alone": alone,
        "among 7 neighbours": greedy(device, config, weights, batch, steps, slots)[row],
        "with spare cache slots": greedy(device, config, weights, prompt[None], steps, slots + 300)[
            0
        ],
        "as one prefill": np.asarray(model(config, weights, whole[None])[0])[0, -steps:],
    }


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=llama.SMOLLM2)
    parser.add_argument("--soc", nargs="+", default=["ascend910b", "toy"])
    parser.add_argument("--tokens", type=int, default=24)
    options = parser.parse_args()
    folder = llama.locate(options.model)
    (config, weights), tokenizer = (
        llama.load(folder),
        Tokenizer.from_file(str(folder / "tokenizer.json")),
    )
    prompt = np.array(tokenizer.encode(PROMPT).ids)
    for device in (jnpu.Device(soc, level) for soc in options.soc for level in (1, 3)):
        results = variations(device, config, weights, prompt, options.tokens)
        alone = results.pop("alone")
        print(f"{device}: {tokenizer.decode(alone.argmax(-1).tolist())!r}")
        for name, other in results.items():
            changed = np.flatnonzero(alone.argmax(-1) != other.argmax(-1))
            comparable = (
                changed[0] + 1 if len(changed) else None
            )  # Later steps continue another text.
            result = jnpu.compare(alone[:comparable], other[:comparable])
            tokens = f"token {changed[0]} is the first to change" if len(changed) else "same tokens"
            print(
                f"  {name}: "
                + ("equal bits" if result else f"largest gap {result.max_abs:.2g}, {tokens}")
            )


if __name__ == "__main__":
    main()
