"""Generates text with SmolLM2 on an emulated chip, and checks whether other prompts change it.

python examples/generate.py [--model NAME_OR_FOLDER] [--soc ascend910b toy] [--tokens 24]

Real chips cut no matmul at this model's widths (K <= 1536), so there only the sum over the
vocabulary depends on the batch. `toy`, which is not a real chip, shows what a wide model suffers.
"""

import argparse

import jax.numpy as jnp
import llama
import numpy as np

import jnpu

PROMPT = "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n"


def greedy(
    device: jnpu.Device,
    config: llama.Config,
    weights: llama.Weights,
    prompts: np.ndarray,
    steps: int,
    slots: int,
) -> np.ndarray:
    """The log-probabilities `[batch, steps, vocabulary]` from which each new token is picked."""
    model = jnpu.emulate(llama.forward, device)
    empty_cache = jnpu.emulate(llama.empty_cache, device)
    cache = empty_cache(config, len(prompts), slots, weights["norm"].dtype)
    tokens = prompts
    start = 0
    history = []
    for _ in range(steps):
        log_probabilities, cache = model(config, weights, tokens, cache, jnp.int32(start))
        latest = np.asarray(log_probabilities)[:, -1]
        history.append(latest)
        start += tokens.shape[1]
        tokens = latest.argmax(-1, keepdims=True)
    return np.stack(history, axis=1)


def variations(
    device: jnpu.Device,
    config: llama.Config,
    weights: llama.Weights,
    prompt: np.ndarray,
    steps: int,
) -> dict[str, np.ndarray]:
    """One prompt's log-probabilities, computed in four ways."""
    slots = len(prompt) + steps
    (alone,) = greedy(device, config, weights, prompt[None], steps, slots)

    rng = np.random.default_rng(0)
    batch = rng.integers(config.vocabulary, size=(8, len(prompt)))
    row = rng.integers(1, 8)
    batch[row] = prompt
    among_neighbours = greedy(device, config, weights, batch, steps, slots)[row]

    (with_spare_slots,) = greedy(device, config, weights, prompt[None], steps, slots + 300)

    whole_text = np.concatenate([prompt, alone[:-1].argmax(-1)])
    prefill, _ = jnpu.emulate(llama.forward, device)(config, weights, whole_text[None])
    return {
        "alone": alone,
        "among 7 neighbours": among_neighbours,
        "with spare cache slots": with_spare_slots,
        "as one prefill": np.asarray(prefill)[0, -steps:],
    }


def difference(alone: np.ndarray, other: np.ndarray) -> str:
    """Says how two sets of log-probabilities `[steps, vocabulary]` differ."""
    changed = np.flatnonzero(alone.argmax(-1) != other.argmax(-1))
    if len(changed):
        steps = changed[0] + 1  # Later steps continue another text.
        tokens = f"token {changed[0]} is the first to change"
    else:
        steps = len(alone)
        tokens = "same tokens"
    result = jnpu.compare(alone[:steps], other[:steps])
    if result.equal:
        return "equal bits"
    return f"largest gap {result.max_abs:.2g}, {tokens}"


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=llama.SMOLLM2)
    parser.add_argument("--soc", nargs="+", default=["ascend910b", "toy"])
    parser.add_argument("--tokens", type=int, default=24)
    options = parser.parse_args()

    folder = llama.locate(options.model)
    config, weights = llama.load(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = np.array(tokenizer.encode(PROMPT).ids)
    devices = [jnpu.Device(soc, level) for soc in options.soc for level in (1, 3)]
    for device in devices:
        results = variations(device, config, weights, prompt, options.tokens)
        alone = results.pop("alone")
        text = tokenizer.decode(alone.argmax(-1).tolist())
        print(f"{device}: {text!r}")
        for name, other in results.items():
            print(f"  {name}: {difference(alone, other)}")


if __name__ == "__main__":
    main()
