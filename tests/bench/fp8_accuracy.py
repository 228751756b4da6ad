"""What FP8 costs a trained model: perplexity and top-token agreement against its bf16 weights, through the daemon.

    python -m tests.bench.fp8_accuracy MODEL... [--text FILE] [--tokens 4096] [--prompt-tokens 1024] [--backend cuda]

Without --text it scores the Python language reference (Python Software Foundation), as this Python's pydoc holds it.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from tests.support.daemon import Daemon, Settings

WEIGHTS, KV = {"model.quantization": "fp8"}, {"model.kv_dtype": "fp8"}
MODES: dict[str, Settings] = {"bf16": {}, "FP8 weights": WEIGHTS, "FP8 KV": KV, "both": WEIGHTS | KV}
# The chapters that are mostly prose.
TOPICS = ("execmodel", "objects", "types")


@dataclass(frozen=True)
class Scores:
    """For each token but the first of a prompt."""

    logprobs: np.ndarray
    top_tokens: np.ndarray

    @property
    def perplexity(self) -> float:
        return math.exp(-self.logprobs.mean())

    def cost(self, base: Scores) -> tuple[float, float]:
        """The relative rise in perplexity, and its standard error if tokens are taken as independent."""
        losses = base.logprobs - self.logprobs
        return math.expm1(losses.mean()), float(losses.std() / math.sqrt(len(losses)))

    def agreement(self, base: Scores) -> float:
        return float((self.top_tokens == base.top_tokens).mean())


def default_text() -> str:
    paragraphs = [paragraph for topic in TOPICS for paragraph in topics[topic].split("\n\n")]
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)


def score(daemon: Daemon, text: str, tokens: int, prompt_tokens: int) -> Scores:
    ids = daemon.post("/tokenize", {"model": daemon.model_name, "prompt": text}).ok()["tokens"]
    if len(ids) < tokens:
        raise ValueError(f"the text has {len(ids)} tokens, and {tokens} are to be scored")
    logprobs, top_tokens = [], []
    for first in range(0, tokens, prompt_tokens):
        reply = daemon.complete(ids[first : min(first + prompt_tokens, tokens)], max_tokens=0, echo=True, logprobs=1)
        found = reply["choices"][0]["logprobs"]
        logprobs += found["token_logprobs"][1:]
        top_tokens += [max(top, key=top.get) for top in found["top_logprobs"][1:]]
    return Scores(np.array(logprobs), np.array(top_tokens))


def measure(
    model: str, text: str, tokens: int, prompt_tokens: int, backend: str, modes: Iterable[str] = MODES
) -> dict[str, Scores]:
    scores = {}
    for mode in modes:
        with Daemon(
            model,
            {"scheduler.max_sequences": 1, "model.max_context": prompt_tokens + 1, **MODES[mode]},
            backend=backend,
        ) as daemon:
            scores[mode] = score(daemon, text, tokens, prompt_tokens)
    return scores


def report(model: str, scores: dict[str, Scores]) -> str:
    base = scores["bf16"]
    lines = [f"{model}, {len(base.logprobs)} tokens", f"{'':12}{'perplexity':>12}{'change':>18}{'same top token':>16}"]
    for mode, found in scores.items():
        change = "{:+.2%} ± {:.2%}".format(*found.cost(base))
        lines.append(f"{mode:12}{found.perplexity:12.3f}{change:>18}{found.agreement(base):16.1%}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a folder or a hub id")
    parser.add_argument("--text", type=Path, help="a file in UTF-8")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--prompt-tokens", type=int, default=1024, help="the tokens of one request")
    parser.add_argument("--backend", choices=("cpu", "cuda"), default="cpu")
    options = parser.parse_args()
    text = options.text.read_text(encoding="utf-8-sig") if options.text else default_text()
    for model in options.models:
        print(report(model, measure(model, text, options.tokens, options.prompt_tokens, options.backend)), flush=True)


if __name__ == "__main__":
    main()
