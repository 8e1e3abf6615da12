"""Perplexity on Caravan's kernels and on llama.cpp's, and how far each is from the F16 model."""

import argparse
import tomllib
from importlib.resources import files
from pathlib import Path

import numpy as np

from benchmarks.limits import require_kernels
from caravan import Context, LlamaBatch, Model
from caravan.store.resolve import resolve_model

_PASSAGE_TOKENS = 512
_QUANTS = ["Q8_0", "Q6_K", "Q5_K_M", "Q5_0", "Q4_K_M", "Q4_0", "IQ4_XS", "BF16"]


def sample_text() -> str:
    """The load generator's prose and code."""
    texts = tomllib.loads((files("caravan.cli.bench") / "prompts.toml").read_text("utf-8"))
    prose = [paragraph for handbook in texts["handbooks"] for paragraph in handbook["paragraphs"]]
    return "\n\n".join([*prose, *texts["edits"]["code"]])


def predict(path: Path, kernels: str, text: str, **options: object) -> tuple[np.ndarray, float]:
    """The logprobs after every token of the text, and its perplexity."""
    with Model(path, kernels=kernels) as model, Context(model, **options) as context:
        tokens, rows = model.tokenize(text), []
        for start in range(0, len(tokens) - 1, _PASSAGE_TOKENS):
            batch = LlamaBatch(_PASSAGE_TOKENS)
            batch.add_sequence(tokens[:-1][start : start + _PASSAGE_TOKENS], 0, logits_all=True)
            context.clear()
            logits = context.decode_batch(batch)
            logits -= logits.max(axis=1, keepdims=True)
            rows.append(logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))
    logprobs = np.concatenate(rows)
    return logprobs, float(np.exp(-logprobs[np.arange(len(logprobs)), tokens[1:]].mean()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("quants", nargs="*", default=_QUANTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    require_kernels()
    text = sample_text()
    exact, perplexity = predict(resolve_model(f"{options.model}:F16"), "stock", text)
    print(f"F16 on llama.cpp's kernels: perplexity {perplexity:.3f} over {len(exact)} tokens")
    print(f"{'':8}{'perplexity: stock':>18}{'ours':>9}{'change':>9}{'KL: stock':>12}{'ours':>9}")
    for quant in options.quants:
        path = resolve_model(f"{options.model}:{quant}")
        perplexities, distances = [], []
        for kernels in ("stock", "caravan"):
            logprobs, perplexity = predict(path, kernels, text)
            perplexities.append(perplexity)
            distances.append((np.exp(exact) * (exact - logprobs)).sum(axis=1).mean())
        stock, ours = perplexities
        print(
            f"{quant:8}{stock:18.3f}{ours:9.3f}{ours / stock - 1:+9.2%}"
            f"{distances[0]:12.5f}{distances[1]:9.5f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
